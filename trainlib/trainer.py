"""What the user calls."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from trainlib import torch_compat
from trainlib.arguments import overrides
from trainlib.callback import Callback
from trainlib.callbacks.console import console, messages_shown
from trainlib.callbacks.console_meter import ConsoleMeter
from trainlib.callbacks.tensorboard import TensorBoard
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.paths import AnyPath, absolute, local_path, to_path
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.settings import CheckpointKwargs, CheckpointSettings
from trainlib.config import plain_config
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.features import Features
from trainlib.data.loader import plain_dataloaders
from trainlib.data.sequence import ExternalData, NamedData, PairDataset, TorchDataset
from trainlib.devices import as_current
from trainlib.diagnostics.benchmark import Timings, benchmark
from trainlib.diagnostics.check import CheckReport, check
from trainlib.diagnostics.find_lr import RangeTest, find_lr
from trainlib.diagnostics.rehearsal import Rehearsal
from trainlib.distributed.comm import connect
from trainlib.distributed.ddp import DDPStrategy
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_choice, check_count, check_names
from trainlib.estimator import Estimator, K
from trainlib.export import export
from trainlib.meter import Meter
from trainlib.options import DataOptions, Options, PassOptions, TrainOptions
from trainlib.rng import draw_seed
from trainlib.supervised import SupervisedBatch
from trainlib.training.aligning import Aligner, changed_fields
from trainlib.training.batches import BatchPreparer, bind_trainer
from trainlib.training.call_data import CallData
from trainlib.training.closure_step import ClosureStep
from trainlib.training.compile import CompiledStep
from trainlib.training.compiler import Compiler
from trainlib.training.device import resolve_device, weights_to_channels_last
from trainlib.training.evaluation import EpochEvaluator
from trainlib.training.foreign_names import refuse_foreign_names
from trainlib.training.hooks import CallbackList
from trainlib.training.interrupts import StopRequest
from trainlib.training.loop import fit
from trainlib.training.losses import EstimatorCaller
from trainlib.training.passes import Passes
from trainlib.training.precision import Precision
from trainlib.training.provenance import Provenance
from trainlib.training.selector import SessionSelector
from trainlib.training.session import TrainerSetup, TrainingSession
from trainlib.training.splits import DataSplits, as_inputs, completed, divided
from trainlib.training.state import TrainState
from trainlib.training.step import Step, StepParts
from trainlib.tree import private_copy

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

B = TypeVar("B")
Location: TypeAlias = str | os.PathLike[str]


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
        compile: Capture as much of a training step as is safe in one compiled graph.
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
        compile: bool = False,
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
        self._callbacks = tuple(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be instances of Callback, not {callback!r}")
        refuse_foreign_names(estimator, self._callbacks)
        seed = None if seed is None else check_count("seed", seed, 0)
        config = {} if config is None else plain_config(config)
        check_choice("strategy", strategy, ("auto", "fsdp"))
        if strategy == "fsdp" and (compile or channels_last):
            option = "compile" if compile else "channels_last"
            raise ValueError(f"strategy='fsdp' cannot take {option}=True")
        chkpt_settings = CheckpointSettings.parse(chkpt_kwargs)
        chkpt_settings.check_against(strategy, has_directory=chkpt_dir is not None)
        directories = [_directory(each, chkpt_settings) for each in (chkpt_dir, tblog_dir)]
        device = resolve_device(device)
        self._estimator = estimator
        self._precision = Precision(precision, device)
        self._channels_last = channels_last
        self._verbose = verbose
        self._strategy = _strategy_named(strategy, estimator, device, chkpt_settings.sharded)
        self._comm = self._strategy.comm
        self._compiler = Compiler(device) if compile else None
        settings = {"precision": precision, "compile": compile, "channels_last": channels_last}
        setup = TrainerSetup(
            estimator,
            type(estimator).__name__,  # Taken now, because FSDP renames the class.
            self._callbacks,
            self._strategy,
            self._precision,
            seed,
            {**settings, "strategy": strategy},
            config,
            ConsoleMeter() if verbose and self.is_main else Meter(),
            chkpt_settings,
        )
        self._selector = SessionSelector(setup, *directories)
        self._stop: StopRequest | None = None  # Set for as long as `train` runs.
        self._tensorboard: TensorBoard | None = None
        with self._comm.failing_together():
            self._place_estimator()

    def __repr__(self) -> str:
        parts = [f"{self._selector.setup.estimator_name} on {self.device}"]
        if self.session.name:
            parts.append(f"session {self.session.name!r} at epoch {self.epoch}, step {self.step}")
        if self._state is not None:
            bests = self._state.early_stopping.bests.items()
            parts += [f"best {name} {brief(b['value'])} at epoch {b['epoch']}" for name, b in bests]
        return f"<{type(self).__name__} of {'; '.join(parts)}>"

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
        self._train(self._call_data(dataset, batch_map, parsed), batch_map, parsed)
        return self._estimator

    def _parsed(self, options: Mapping[str, Any]) -> Options:
        own = {name: self._estimator._default_of(name) for name in ("lr", "eps")}
        return Options.parse(options).with_defaults(own)

    def _call_data(self, dataset: Any, batch_map: Any, options: Options) -> CallData:
        prepare = self._selector.setup.batch_preparer(self._bound(batch_map), options)
        align = Aligner(self._estimator, ("loss", "metrics"), prepare.kwargs)
        return CallData(dataset, options, align, self._comm, self._estimator._measures())

    def _train(self, given: CallData | DataSplits, batch_map: Any, options: Options) -> None:
        """A rehearsal calls this too, with a small part of the data that is split already."""
        selector = self._selector
        prepare = selector.setup.batch_preparer(self._bound(batch_map), options)
        with self._training() as stop:
            with self._comm.failing_together():
                self._place_estimator()  # Again, since the script may have changed it meanwhile.
                known = selector.provenance_for(options)
                if isinstance(given, CallData):
                    given.variants(known)  # This may take long, and a signal must not wait for it.
            with (
                stop.listening(),
                self._comm.failing_together(),
                selector.select(given, known, batch_map, options) as (session, state, data),
            ):
                if state is not None:  # Otherwise the session has done this call already.
                    self._run_loop(session, state, data, prepare, stop)

    def _run_loop(
        self,
        session: TrainingSession,
        state: TrainState,
        data: DataSplits,
        prepare: BatchPreparer,
        stop: StopRequest,
    ) -> None:
        reporters, meter = self._reporters(session, state, prepare), self._selector.setup.meter
        callbacks = CallbackList(reporters, self._callbacks, self, self._comm)
        prepare.text_fields = data.train.text_fields()
        if data.features.columns:
            prepare.on_first_batch = partial(self._selector.note_changed_fields, data)
        step = self._build_step(state, data, callbacks, stop)
        evaluate = EpochEvaluator(
            data, prepare, self._strategy, self._precision, stop, lambda: self.writer, meter
        )
        with session.running(state, data, callbacks, stop), closing(step), closing(evaluate):
            fit(state, prepare, step, evaluate, callbacks, session.checkpoints, stop)

    def _build_step(
        self, state: TrainState, data: DataSplits, callbacks: CallbackList, stop: StopRequest
    ) -> Step:
        strategy, optimizers, guard = self._strategy, state.optimizers, state.guard
        caller = EstimatorCaller(self._estimator, self._precision, strategy.run_training_code)
        reducers = [strategy.reducer(each.parameters, stop, guard.enabled) for each in optimizers]
        hooks = callbacks.gradient_hooks
        parts = StepParts(caller, optimizers, reducers, guard, state.loss_scale, strategy, hooks)
        if optimizers[0].needs_closure:
            return ClosureStep(parts)
        if self._compiler is None:
            return Step(parts)
        full_size = min(data.train.batch_size, data.sizes()["train"] or 0) // self._comm.world_size
        return CompiledStep(parts, self._compiler, state.options.accumulate, full_size)

    def _reporters(
        self, session: TrainingSession, state: TrainState, prepare: BatchPreparer
    ) -> list[Callback]:
        reporters: list[Callback] = []
        writer, self._tensorboard = state.options.summary_writer, None
        if self.is_main and (writer or self.session.tblog_dir):
            take_example = None if self._strategy.refusal("tracing") else prepare.take_example
            purge_step, point = session.first_step_to_log, state.step_log.latest
            self._tensorboard = TensorBoard(writer, purge_step, point, take_example)
            reporters.append(self._tensorboard)
        if self.is_main and self._verbose:
            compiler, every = self._compiler, state.options.summarize_every
            reporters.append(console(every, lambda: compiler.seconds if compiler else 0.0))
        return reporters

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
        saves, logs = (each is not None for each in self._selector.directories)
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
        parsed, selector = self._parsed(options), self._selector
        data, known = self._call_data(dataset, batch_map, parsed), selector.provenance_for(parsed)
        originals = [dataset, batch_map, options]
        return Rehearsal(
            selector.setup, Trainer, lambda: data.splits(known), batch_map, parsed, originals
        )

    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, B],
        batch_map: Callable[[B, Self], K],
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, B],
        batch_map: Callable[[B], K],
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: BatchedDataset[I, K] | NamedData,
        batch_map: None = None,
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self: Trainer[I, SupervisedBatch],
        data: PairDataset[I] | ExternalData[I],
        batch_map: None = None,
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self,
        data: ExternalData[I],
        batch_map: Callable[[Any, Self], K],
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self, data: ExternalData[I], batch_map: Callable[[Any], K], **options: Unpack[PassOptions]
    ) -> dict[str, float]: ...
    def evaluate(
        self, data: Any, batch_map: Callable[..., Any] | None = None, **options: Any
    ) -> dict[str, float]:
        """Losses, recorded values and metrics over all of `data`, by name.

        The options are `batch_size`, `dataloader_kwargs`, and `ema=True` for the EMA.
        """
        return self._passes(batch_map).evaluate(data, options)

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

        It needs only the keys that `forward` names, and takes the options of `evaluate`.
        """
        return self._passes(batch_map).predict(data, options)

    def predict_batches(
        self,
        data: BatchedDataset[Any, Any] | ExternalData[Any],
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        **options: Unpack[PassOptions],
    ) -> Iterator[Any]:
        """`predict`, a batch at a time and in order, so that memory does not grow with the data."""
        return self._passes(batch_map).predict_batches(data, options)

    def get_batch_outputs(
        self, batch: Any, batch_map: Callable[..., Mapping[str, object]] | None = None
    ) -> Any:
        """The output for one batch (the first, if it is a tuple), in eval mode, on the CPU."""
        output = self._passes(batch_map).batch_outputs(batch)
        return output[0] if isinstance(output, tuple) else output

    def get_batch_metrics(
        self, batch: Any, batch_map: Callable[..., K] | None = None
    ) -> dict[str, float]:
        """What `evaluate` would give for this one batch."""
        return self._passes(batch_map).batch_metrics(batch)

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

        Its weights are never pruned. As with any checkpoint, it can be resumed from only while it
        is one of the newest two.
        """
        with self._failing_together():
            return self._selector.save_model()

    def load_model(
        self,
        epoch: int | Location = "latest",
        *,
        session: Location | None = None,
        monitor: str | None = None,
        ema: bool = False,
    ) -> None:
        """Load weights, and nothing else, into the estimator.

        Args:
            epoch: A number, "best", "latest", or the path of a checkpoint or any state dict.
            session: A name or a directory; by default the current session, else the only one.
            monitor: Whose best, by name; by default the first monitor's.
            ema: Load the EMA's weights.
        """
        name = None if session is None else os.fspath(session)
        with self._failing_together():
            self._selector.load_model(epoch, name, monitor, ema)

    def checkpoint_path(self, epoch: int | Literal["best", "latest"]) -> str | None:
        """The directory of one of the current session's checkpoints, or None if there is none."""
        session = self._selector.current
        if session is None:
            return None
        return session.checkpoints.path_of(self.best_epoch if epoch == "best" else epoch)

    def export(
        self,
        path: Location,
        batch: Any,
        batch_map: Callable[..., Mapping[str, object]] | None = None,
    ) -> None:
        """Write `forward` as `.pt2`, `.onnx` or `.pt`, or the weights as `.safetensors`.

        `batch` is an example. The file takes any batch size, and is checked against the
        estimator before it is put in place. Only the main rank writes.
        """
        self._strategy.require("export")
        file = local_path(path, "an export")
        if self._state is not None:
            self._state.check_finite()
            self._state.optimizers.to_evaluation_point()
        if self.is_main:
            unmapped = private_copy(batch)
            kwargs = self._selector.setup.batch_preparer(self._bound(batch_map)).kwargs(batch)
            features = self._selector.weights.features()
            changed = features.changed_fields | changed_fields(self._estimator, unmapped, kwargs)
            columns = {key: names for key, names in features.columns.items() if key not in changed}
            export(self._estimator, file, kwargs, {"classes": features.classes, "columns": columns})

    def reset(self) -> None:
        """Make the next `train` start a new session. The weights are kept."""
        self._refuse_while_training("reset")
        self._selector.reset()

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
        return copy.deepcopy(self._selector.setup.config)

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
        current = self._selector.current
        return current.checkpoints.session if current else Session("", None, None)

    @property
    def facts(self) -> Mapping[str, Any]:
        """What session.json says of the latest call: options, seed, versions, device and sizes."""
        return self._selector.current.facts if self._selector.current else {}

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The optimizers of the latest call, in the order of their losses."""
        return tuple(each.optimizer for each in self._state.optimizers) if self._state else ()

    @property
    def writer(self) -> SummaryWriter | None:
        """The TensorBoard writer, during `train` and on the main rank."""
        return self._tensorboard.writer if self._tensorboard else None

    @property
    def device(self) -> torch.device:
        """Where this process trains."""
        return self._strategy.device

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one process that prints and writes."""
        return self._comm.is_main

    @property
    def _state(self) -> TrainState | None:
        return self._selector.current.state if self._selector.current else None

    def _assume_features(self, features: Features) -> None:
        """Say which columns and classes the weights take, where no checkpoint has brought them."""
        self._selector.weights.provenance = Provenance(features)

    def _refuse_while_training(self, name: str) -> None:
        if self._stop is not None:
            raise RuntimeError(f"{name}() cannot be called during train(); call stop() first")

    @contextmanager
    def _training(self) -> Iterator[StopRequest]:
        """Set the process up for one call of `train`."""
        has_step_hooks = any(overrides(each, Callback, "on_step_end") for each in self._callbacks)
        with ExitStack() as stack:
            stack.enter_context(as_current(self.device))
            if self._verbose and self.is_main:
                stack.enter_context(messages_shown())
            if self._compiler is not None:
                stack.enter_context(torch_compat.dynamo_settings())
            self._stop = StopRequest(self._comm, has_step_hooks)
            try:
                yield self._stop
            finally:
                self._stop = None

    def _failing_together(self) -> AbstractContextManager[None]:
        # Within `train`, a callback may catch the error, and the process groups must outlive it.
        return nullcontext() if self._stop is not None else self._comm.failing_together()

    def _place_estimator(self) -> None:
        if self._channels_last:
            weights_to_channels_last(self._estimator)
        self._strategy.prepare()

    def _bound(self, batch_map: Any) -> Callable[[Any], Any] | None:
        return None if batch_map is None else bind_trainer(batch_map, self)

    def _passes(self, batch_map: Any) -> Passes:
        setup, features = self._selector.setup, self._selector.weights.features()
        return Passes(setup, self._state, features, self._bound(batch_map), self._failing_together)


def _strategy_named(
    name: str, estimator: Estimator[Any], device: torch.device, sharded: bool
) -> Strategy:
    """The strategy that suits how the script was launched."""
    comm = connect(device)
    if comm.world_size == 1:
        return Strategy(estimator, device, comm)
    if name == "fsdp":
        from trainlib.distributed.fsdp import FSDPStrategy  # Here, because it is slow to import.

        return FSDPStrategy(estimator, device, comm, stays_sharded=sharded)
    return DDPStrategy(estimator, device, comm)


def _directory(location: Location | None, settings: CheckpointSettings) -> AnyPath | None:
    return None if location is None else absolute(to_path(location, settings.storage_options))
