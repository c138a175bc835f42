"""What the user calls."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from trainlib.callback import Callback
from trainlib.callbacks.console_progress import ConsoleProgress
from trainlib.callbacks.defaults import DefaultReporters
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.settings import CheckpointKwargs, CheckpointSettings
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.loading.loader import plain_dataloaders
from trainlib.data.sequence import ExternalData, NamedData, PairDataset, TorchDataset
from trainlib.diagnostics.benchmark import Timings, benchmark
from trainlib.diagnostics.check import CheckReport, check
from trainlib.diagnostics.find_lr import RangeTest, find_lr
from trainlib.diagnostics.rehearsal import Rehearsal
from trainlib.errors import check_choice, check_count, check_names
from trainlib.estimator import Estimator, K
from trainlib.model.aligning import Aligner
from trainlib.model.batches import bind_trainer
from trainlib.model.foreign_names import refuse_foreign_names
from trainlib.model.runner import ModelRunner, Pass
from trainlib.optim.optimizers import loss_suffixes_of
from trainlib.options import (
    DataOptions,
    EvaluateOptions,
    Location,
    Options,
    PassOptions,
    TrainOptions,
)
from trainlib.step.compiler import Compiler
from trainlib.storage.paths import AnyPath, absolute, local_path, to_path
from trainlib.supervised import SupervisedBatch
from trainlib.training.call_data import CallData
from trainlib.training.facts import evaluate_and_record
from trainlib.training.resume.live_session import TrainerSettings
from trainlib.training.resume.selector import SessionSelector
from trainlib.training.run import Run
from trainlib.training.signals import StopRequest
from trainlib.training.splits import as_inputs, completed, divided
from trainlib.training.state import Overrides, TrainState
from trainlib.utils.config import plain_config
from trainlib.utils.rng import draw_seed
from trainlib.utils.text import printable

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

B = TypeVar("B")


class Trainer(Generic[I, K]):
    """Trains, evaluates, saves and exports one estimator. `I` is the type of a dataset's items.

    Args:
        estimator: It is moved to the device and trained in place.
        device: None takes the best one present.
        chkpt_dir: Holds a directory of checkpoints per session; None turns them off. It may be a
            URL, such as "s3://bucket/runs".
        tblog_dir: The same for TensorBoard logs.
        seed: Fixes the order of the data and all randomness in training. None draws a seed from
            torch's generator, so `torch.manual_seed` fixes a run.
        precision: "bf16" and "fp16" use autocast; "fp16" also scales the loss. Weights in half
            precision are stepped through float32 master values, except with "bf16-true".
        compile: "auto" replays a small model's steps with none of their Python, where that is
            faster and changes no bit. True compiles them, which may change their rounding. False
            always runs them eagerly.
        channels_last: Keep four-dimensional weights and batches in that memory format.
        strategy: Under torchrun, "auto" replicates the estimator and "fsdp" shards it.
        callbacks: Run in this order.
        verbose: Show progress on the console.
        config: Your own settings, such as dropout and width: a mapping, a dataclass, a `Namespace`
            or an OmegaConf object. They are stored and logged with each session.
        chkpt_kwargs: How checkpoints are written; each key is explained in `CheckpointKwargs`.
    """

    def __init__(
        self,
        estimator: Estimator[K],
        device: torch.device | str | int | None = None,
        chkpt_dir: Location | None = "chkpt/",
        tblog_dir: Location | None = "tblog/",
        *,
        seed: int | None = None,
        precision: Literal["fp32", "bf16", "bf16-true", "fp16"] = "fp32",
        compile: bool | Literal["auto"] = "auto",
        channels_last: bool = False,
        strategy: Literal["auto", "fsdp"] = "auto",
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
        config: object = None,
        chkpt_kwargs: CheckpointKwargs | None = None,
    ) -> None:
        if not isinstance(estimator, Estimator):
            raise TypeError(
                f"a Trainer needs an Estimator, not {type(estimator).__name__}; "
                "wrap a plain module in Supervised(model, loss_fn)"
            )
        callbacks = tuple(callbacks)
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be instances of Callback, not {callback!r}")
        refuse_foreign_names(estimator, callbacks)
        seed = None if seed is None else check_count("seed", seed, 0)
        config = {} if config is None else plain_config(config)
        check_choice("strategy", strategy, ("auto", "fsdp"))
        if compile not in ("auto", True, False):
            raise ValueError(f"compile must be 'auto', True or False, not {compile!r}")
        compiles = bool(compile) and compile != "auto"
        if strategy == "fsdp" and (compiles or channels_last):
            option = "compile" if compiles else "channels_last"
            raise ValueError(f"strategy='fsdp' cannot take {option}=True")
        chkpt_settings = CheckpointSettings.parse(chkpt_kwargs)
        chkpt_settings.check_against(strategy, has_directory=chkpt_dir is not None)
        directories = [_directory(each, chkpt_settings) for each in (chkpt_dir, tblog_dir)]
        self._estimator = estimator
        self._runner = runner = ModelRunner(
            estimator,
            device,
            precision,
            channels_last,
            strategy,
            chkpt_settings.sharded,
            ConsoleProgress() if verbose else None,
        )
        described = {"precision": precision, "compile": compile, "channels_last": channels_last}
        self._settings = TrainerSettings(
            callbacks, seed, {**described, "strategy": strategy}, config, chkpt_settings
        )
        self._sessions = SessionSelector(runner, self._settings, *directories)
        self._reporters = DefaultReporters(runner.strategy, verbose)
        self._compiler = Compiler(runner.device) if compiles else None
        self._run: weakref.ref[Run] | None = None
        with runner.comm.failing_together():
            runner.place()

    def __repr__(self) -> str:
        parts = [f"{self._runner.name} on {self.device}"]
        if self.session.name:
            parts.append(f"session {self.session.name!r} at epoch {self.epoch}, step {self.step}")
        if self._state is not None:
            bests = self._state.early_stopping.bests.items()
            parts += [f"best {name} {brief(b['value'])} at epoch {b['epoch']}" for name, b in bests]
        return printable(f"<{type(self).__name__} of {'; '.join(parts)}>")

    @overload
    def train(
        self,
        dataset: BatchedDataset[I, B],
        batch_map: Callable[[B, Self], K],
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self,
        dataset: BatchedDataset[I, B],
        batch_map: Callable[[B], K],
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self,
        dataset: BatchedDataset[I, K] | NamedData,
        batch_map: None = None,
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self: Trainer[I, SupervisedBatch],
        dataset: PairDataset[I] | ExternalData[I],
        batch_map: None = None,
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self,
        dataset: ExternalData[I],
        batch_map: Callable[[Any, Self], K],
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self,
        dataset: ExternalData[I],
        batch_map: Callable[[Any], K],
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    def train(
        self, dataset: Any, batch_map: Callable[..., Any] | None = None, **options: Any
    ) -> Estimator[Any]:
        """Train, in the current session or a new one, and return the estimator.

        Args:
            dataset: A `BatchedDataset`, any map-style torch dataset, or an iterable of batches.
            batch_map: `(batch)` or `(batch, trainer)` to the estimator's arguments. Omit it when
                batches are those already.
            **options: The keys of `TrainOptions`, each of which is explained there.
        """
        self._refuse_while_training("train")
        parsed = self._parsed(options)
        data = self._call_data(dataset, batch_map, parsed)
        self._new_run().fit(data, batch_map, parsed, Overrides())
        return self._estimator

    def _parsed(self, options: Mapping[str, Any]) -> Options:
        own = {name: self._estimator._default_of(name) for name in ("lr", "eps")}
        return Options.parse(options).with_defaults(own)

    def _call_data(self, dataset: Any, batch_map: Any, options: Options) -> CallData:
        prepare = self._runner.batch_preparer(bind_trainer(batch_map, self), options)
        align = Aligner(self._estimator, ("loss", "metrics"), prepare.kwargs)
        return CallData(dataset, options, align, self._runner.comm, self._estimator._measures())

    def _new_run(self) -> Run:
        callbacks, reporters = self._settings.callbacks, self._reporters
        is_auto = self._settings.described["compile"] == "auto"
        run = Run(self, self._runner, self._sessions, callbacks, reporters, self._compiler, is_auto)
        self._run = weakref.ref(run)  # A cycle would hold the model's memory for longer.
        return run

    def check(
        self,
        dataset: BatchedDataset[I, Any] | ExternalData[I],
        batch_map: Callable[..., K] | None = None,
        **options: Unpack[TrainOptions],
    ) -> CheckReport:
        """Rehearse `train` on copies: a few steps, some of each evaluation, a save and a resume.

        It takes `train`'s arguments and changes nothing. An error that `train` would meet is
        raised now. Print the result for a summary of the model and its `problems`.
        """
        saves, logs = (each is not None for each in self._sessions.directories)
        return check(self._rehearsal("check", dataset, batch_map, options), logs, saves)

    def find_lr(
        self,
        dataset: BatchedDataset[I, Any] | ExternalData[I],
        batch_map: Callable[..., K] | None = None,
        *,
        min_lr: float = 1e-7,
        max_lr: float = 10,
        steps: int = 100,
        **options: Unpack[TrainOptions],
    ) -> RangeTest:
        """Train a copy while `lr` rises from `min_lr` to `max_lr`, and suggest a rate.

        It takes `train`'s arguments and changes nothing. Schedulers are left out.
        """
        rehearsal = self._rehearsal("find_lr", dataset, batch_map, options)
        return find_lr(rehearsal, min_lr, max_lr, steps)

    def benchmark(
        self,
        dataset: BatchedDataset[I, Any] | ExternalData[I],
        batch_map: Callable[..., K] | None = None,
        **options: Unpack[TrainOptions],
    ) -> Timings:
        """Time a copy under each `precision`, `channels_last`, `num_workers` and `compile`.

        It takes `train`'s arguments and changes nothing. The result's `fastest` holds keywords for
        `Trainer`. Compiling can take minutes.
        """
        return benchmark(self._rehearsal("benchmark", dataset, batch_map, options))

    def _rehearsal(
        self, name: str, dataset: Any, batch_map: Any, options: Mapping[str, Any]
    ) -> Rehearsal:
        self._refuse_while_training(name)
        parsed = self._parsed(options)
        data = self._call_data(dataset, batch_map, parsed)
        start = parsed.start_from and self._sessions.start_of(parsed.start_from)

        def new_run(*arguments: Any, **settings: Any) -> Run:
            trainer = Trainer(*arguments, **settings)
            if start is not None:
                trainer._sessions.load_model(start, None, None, ema=False)
            return trainer._new_run()

        return Rehearsal(
            self._runner,
            self._settings,
            new_run,
            partial(data.splits, self._sessions.provenance_for(parsed)),
            batch_map,
            replace(parsed, start_from=None),
            originals=[dataset, batch_map, options],
        )

    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, B],
        batch_map: Callable[[B, Self], K],
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, B],
        batch_map: Callable[[B], K],
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, K] | NamedData,
        batch_map: None = None,
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self: Trainer[I, SupervisedBatch],
        data: PairDataset[I] | ExternalData[I],
        batch_map: None = None,
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: ExternalData[I],
        batch_map: Callable[[Any, Self], K],
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: ExternalData[I],
        batch_map: Callable[[Any], K],
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, float]: ...
    def evaluate(
        self, data: Any, batch_map: Callable[..., Any] | None = None, **options: Any
    ) -> dict[str, float]:
        """Losses, recorded values and metrics over all of `data`, by name.

        The options are `batch_size`, `dataloader_kwargs`, `ema=True` for the EMA, and a `label`,
        such as "test", under which the session records the scores.
        """
        check_names("option", options, EvaluateOptions.__annotations__)
        label, how = options.pop("label", None), self._pass(batch_map)
        if label is None:
            return self._runner.evaluate(data, options, how)
        origin = self._sessions.origin_of_weights(how.is_within_train)
        return evaluate_and_record(self._runner, data, options, how, label, origin)

    @overload
    def predict(
        self,
        data: BatchedDataset[Any, B],
        batch_map: Callable[[B, Self], Mapping[str, object]],
        **options: Unpack[PassOptions],
    ) -> Any: ...
    @overload
    def predict(
        self,
        data: BatchedDataset[Any, B],
        batch_map: Callable[[B], Mapping[str, object]] | None = None,
        **options: Unpack[PassOptions],
    ) -> Any: ...
    @overload
    def predict(
        self,
        data: ExternalData[Any],
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        **options: Unpack[PassOptions],
    ) -> Any: ...
    def predict(
        self, data: Any, batch_map: Callable[..., Any] | None = None, **options: Any
    ) -> Any:
        """The outputs of `forward`, joined in order on the CPU.

        It needs only the keys that `forward` names, and takes `evaluate`'s options but `label`.
        """
        return self._runner.predict(data, options, self._pass(batch_map))

    def predict_batches(
        self,
        data: BatchedDataset[Any, Any] | ExternalData[Any],
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        **options: Unpack[PassOptions],
    ) -> Iterator[Any]:
        """`predict`, a batch at a time and in order, so that memory does not grow with the data."""
        return self._runner.predict_batches(data, options, self._pass(batch_map))

    def get_batch_outputs(
        self, batch: Any, batch_map: Callable[..., Mapping[str, object]] | None = None
    ) -> Any:
        """The output for one batch (the first, if it is a tuple), in eval mode, on the CPU."""
        output = self._runner.batch_outputs(batch, self._pass(batch_map))
        return output[0] if isinstance(output, tuple) else output

    def get_batch_metrics(
        self, batch: Any, batch_map: Callable[..., K] | None = None
    ) -> dict[str, float]:
        """What `evaluate` would give for this one batch."""
        return self._runner.batch_metrics(batch, self._pass(batch_map))

    @staticmethod
    def get_dataloaders(
        dataset: BatchedDataset[Any, B] | TorchDataset[Any],
        batch_size: int,
        val_frac: float | None = 0.1,
        *,
        seed: int | None = None,
        **options: Unpack[DataOptions],
    ) -> tuple[DataLoader[B], DataLoader[B]]:
        """The training and validation batches of a single-process run with this seed.

        Each iteration of the first is the next epoch. With no validation the second is empty.
        """
        check_names("option", options, DataOptions.__annotations__)
        parsed = Options.parse({"batch_size": batch_size, "val_frac": val_frac, **options})
        seed = draw_seed() if seed is None else seed
        division = divided(as_inputs(dataset, parsed), parsed)
        train, eval_sets = completed(division, parsed, with_train_eval=False)
        return plain_dataloaders(train, eval_sets.get("val"), seed)

    def save_model(self) -> str:
        """Save the session as it stands in a new checkpoint, and give its path.

        Its weights are never pruned, and by default it keeps its state for `start_from`.
        """
        with self._runner.failing_together(self._stop is not None):
            return self._sessions.save_model()

    def load_model(
        self,
        epoch: int | Location = "latest",
        *,
        session: Location | None = None,
        monitor: str | None = None,
        ema: bool = False,
    ) -> None:
        """Load weights, with their columns and classes. Optimizers and counters stay as they are.

        Args:
            epoch: A number, "best", "latest", or the path of a checkpoint or any state dict.
            session: A name or a directory; by default the current session, else the only one.
            monitor: Whose best, by name; by default the first monitor's.
            ema: Load the EMA's weights.
        """
        name = None if session is None else os.fspath(session)
        with self._runner.failing_together(self._stop is not None):
            self._sessions.load_model(epoch, name, monitor, ema)

    def checkpoint_path(self, epoch: int | Literal["best", "latest"]) -> str | None:
        """The directory of one of the current session's checkpoints, or None if there is none."""
        session = self._sessions.current
        if session is None:
            return None
        return session.checkpointer.path_of(self.best_epoch if epoch == "best" else epoch)

    def export(
        self,
        path: Location,
        batch: Any,
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        *,
        output: Literal["logits", "probabilities", "values"] | None = None,
        dynamic_axes: Mapping[str, Iterable[int]] | None = None,
    ) -> None:
        """Write `forward` as `.pt2`, `.onnx` or `.pt`, or the weights as `.safetensors`.

        `batch` is an example. The file takes any batch size, and is checked against the
        estimator before it is put in place. Only the main rank writes.

        Args:
            output: What `forward` gives, which `trainlib.load` needs to score a frame. It is known
                for `Supervised` with torch's usual losses.
            dynamic_axes: Further axes that may have any length, as in `{"inputs": [1]}`.
        """
        self._runner.strategy.require("export")
        file, how = local_path(path, "an export"), self._pass(batch_map)
        self._runner.export(file, batch, how, output, dynamic_axes)

    def reset(self) -> None:
        """Make the next `train` start a new session. The weights are kept."""
        self._refuse_while_training("reset")
        self._sessions.reset()

    def stop(self) -> None:
        """End `train` after the current step, and save. The next call goes on from there."""
        if self._stop is not None:
            self._stop.request()

    @property
    def estimator(self) -> Estimator[K]:
        """The estimator that was given, never a wrapper."""
        return self._estimator

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the `config` that was given, as plain JSON data with "***" for each secret."""
        return copy.deepcopy(self._settings.config)

    @property
    def ema(self) -> Estimator[K] | None:
        """With `ema_decay`, an estimator that has the averaged weights. It shares frozen ones."""
        return self._state.ema.model if self._state and self._state.ema else None

    @property
    def epoch(self) -> int:
        """Epochs finished in this session."""
        return self._state.progress.epoch if self._state else 0

    @property
    def step(self) -> int:
        """Steps finished in this session."""
        return self._state.progress.step if self._state else 0

    @property
    def total_steps(self) -> int | None:
        """The steps that the session will have at its limits, if that can be known."""
        return self._state.totals.total_steps if self._state else None

    @property
    def best_epoch(self) -> int | None:
        """The best epoch by the first monitor."""
        return self.history.best_epoch

    @property
    def stagnation(self) -> int | None:
        """Evaluations in a row with no improvement; None if they cannot stop the run."""
        state = self._state
        if state is None or not state.early_stopping.monitors or state.patience() is None:
            return None
        return state.early_stopping.stagnation

    @property
    def history(self) -> History:
        """One row per epoch of this session."""
        return self._state.history.rows if self._state else History()

    @property
    def session(self) -> Session:
        """The current session. Its name is empty until there is one."""
        current = self._sessions.current
        return current.on_disk if current else Session("", None, None)

    @property
    def facts(self) -> Mapping[str, Any]:
        """What session.json says of the latest call: options, seed, versions, device and sizes."""
        return self._sessions.current.facts if self._sessions.current else {}

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The optimizers of the latest call, in the order of their losses."""
        return tuple(each.optimizer for each in self._state.optimizers) if self._state else ()

    @property
    def writer(self) -> SummaryWriter | None:
        """The TensorBoard writer, during `train` and on the main rank."""
        return self._reporters.writer

    @property
    def device(self) -> torch.device:
        """Where this process trains."""
        return self._runner.device

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one process that prints and writes."""
        return self._runner.comm.is_main

    @property
    def _state(self) -> TrainState | None:
        return self._sessions.current.state if self._sessions.current else None

    @property
    def _stop(self) -> StopRequest | None:
        """It is there for as long as `train` runs."""
        run = self._run and self._run()
        return run.stop if run else None

    def _refuse_while_training(self, name: str) -> None:
        if self._stop is not None:
            raise RuntimeError(f"{name}() cannot be called during train(); call stop() first")

    def _pass(self, batch_map: Any) -> Pass:
        how = Pass(bind_trainer(batch_map, self), is_within_train=self._stop is not None)
        if (state := self._state) is None:
            suffixes = partial(loss_suffixes_of, self._estimator)
            return how._replace(seed=self._settings.seed or 0, loss_suffixes=suffixes)
        return how._replace(
            seed=state.settings.seed, weights=state.paused, loss_suffixes=state.loss_suffixes
        )


def _directory(location: Location | None, settings: CheckpointSettings) -> AnyPath | None:
    return None if location is None else absolute(to_path(location, settings.storage_options))
