"""What the user calls."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from trainlib.callback import Callback
from trainlib.callbacks.console import console, messages_shown
from trainlib.callbacks.tensorboard import TensorBoard
from trainlib.checkpoint.history import History
from trainlib.checkpoint.store import Session
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.intake import source_of
from trainlib.data.passes import Pass
from trainlib.data.sequence import ExternalData, PairDataset, TorchDataset
from trainlib.data.stream import Batch
from trainlib.distributed.comm import Processes
from trainlib.distributed.launch import strategy_named
from trainlib.errors import check_count, check_names
from trainlib.estimator import Estimator, K
from trainlib.export import export
from trainlib.runtime.device import Placement, resolve_device
from trainlib.runtime.precision import Precision
from trainlib.runtime.signals import Halt
from trainlib.supervised import SupervisedBatch
from trainlib.training.driver import Driver
from trainlib.training.evaluation import Evaluation, evaluating
from trainlib.training.feed import Feed
from trainlib.training.losses import Caller
from trainlib.training.optimizers import named_optimizers, suffixes_of
from trainlib.training.options import DataOptions, Options, PassOptions, TrainOptions
from trainlib.training.parts import divide, loaders_of
from trainlib.training.run import Job, Run, draw_seed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from trainlib.training.compiled import Compiler

B = TypeVar("B")
Location: TypeAlias = str | os.PathLike[str]


class Trainer(Generic[I, K]):
    """Trains, evaluates, saves and exports one estimator. `I` is the type of a dataset's items.

    Args:
        estimator: It is moved to the device and trained in place.
        device: None takes the best one present.
        chkpt_dir: Holds a directory of checkpoints per session; None turns them off.
        tblog_dir: The same for TensorBoard logs.
        seed: Fixes the order of the data and all randomness in training. None draws a seed from
            torch's generator, so `torch.manual_seed` fixes a run.
        precision: "bf16" and "fp16" use autocast; "fp16" also scales the loss.
        compile: Capture as much of a training step as is safe in one compiled graph.
        channels_last: Keep four-dimensional weights and batches in that memory format.
        strategy: Under torchrun, "auto" replicates the estimator and "fsdp" shards it.
        callbacks: Run in this order.
        verbose: Show progress on the console.
    """

    def __init__(
        self,
        estimator: Estimator[K],
        device: torch.device | str | int | None = None,
        chkpt_dir: Location | None = "chkpt/",
        tblog_dir: Location | None = "tblog/",
        *,
        seed: int | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        compile: bool = False,
        channels_last: bool = False,
        strategy: Literal["auto", "fsdp"] = "auto",
        callbacks: Iterable[Callback] = (),
        verbose: bool = True,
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
        self._estimator, self._verbose = estimator, verbose
        self._seed = None if seed is None else check_count("seed", seed, 0)
        placement = Placement(resolve_device(device), channels_last)
        self._precision = Precision(precision, placement.device)
        self._strategy = strategy_named(strategy, estimator, placement, compile)
        self._processes = self._strategy.processes
        self._compiler = _compiler(placement.device) if compile else None
        roots = _absolute(chkpt_dir), _absolute(tblog_dir)
        settings = {"precision": precision, "compile": compile, "channels_last": channels_last}
        self._driver = Driver(estimator, self._strategy, roots, {**settings, "strategy": strategy})
        self._halt: Halt | None = None
        self._board: TensorBoard | None = None
        with self._processes.together():
            self._strategy.prepare()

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
        dataset: BatchedDataset[I, K] | ExternalData[I],
        batch_map: None = None,
        **options: Unpack[TrainOptions],
    ) -> Estimator[K]: ...
    @overload
    def train(
        self: Trainer[I, SupervisedBatch],
        dataset: PairDataset[I],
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
            options: See `TrainOptions`. They hold for this call, except that an omitted `lr` or
                `eps` stays as it was in the session.
        """
        self._refuse_while_training("train")
        settings, estimator = Options.parse(options), self._estimator
        with ExitStack() as stack:
            if self._verbose and self.is_main:
                stack.enter_context(messages_shown())
            if self._compiler is not None:
                stack.enter_context(self._compiler.configured())
            self._halt = halt = Halt()
            stack.callback(setattr, self, "_halt", None)
            feed = self._feed(batch_map, settings.dataloader_kwargs)
            train_eval = estimator._measures() or settings.eval_train == "all"
            with self._processes.together():
                data = divide(dataset, settings, self._processes, train_eval)
            with halt.listening(), self._processes.together():
                self._strategy.prepare()
                given = (self._strategy, self._precision, self._callbacks, self._seed)
                job = Job(self, estimator, *given, settings, data, feed, halt)
                self._driver.train(job, self._equip)
        return estimator

    def _equip(self, run: Run) -> None:
        options, counters = run.options, run.counters
        self._board = None
        if self.is_main and (options.summary_writer or run.keeper.session.tblog_dir):
            # A row that is still to come, or is to be made anew, must replace any on disk.
            rewritten = not run.history or counters.row is not None or run.reopened

            def example() -> Mapping[str, Any] | None:
                batch, run.example = run.example, None
                return None if self._strategy.sharded else batch

            self._board = TensorBoard(
                options.summary_writer, counters.step + (not rewritten), example
            )
            run.reporters.append(self._board)
        if self.is_main and self._verbose:
            run.reporters.append(console(options.summarize_every))
        if self._compiler is not None:
            items = run.job.data.sizes()["train"] or 0
            full = min(run.job.data.train.batch_size, items) // self._processes.size
            self._compiler.attach(run.update, options.accumulate, full)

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
        data: BatchedDataset[I, K] | ExternalData[I],
        batch_map: None = None,
        **options: Unpack[PassOptions],
    ) -> dict[str, float]: ...
    @overload
    def evaluate(
        self: Trainer[I, SupervisedBatch],
        data: PairDataset[I],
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

        The options are `batch_size`, `dataloader_kwargs`, and `ema=True` for the average.
        """
        with self._passing(data, batch_map, options) as (evaluation, batches):
            return evaluation.score(batches, "the data")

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
        with self._passing(data, batch_map, options) as (evaluation, batches):
            return evaluation.predict(batches)

    def get_batch_outputs(
        self, batch: Any, batch_map: Callable[..., Mapping[str, object]] | None = None
    ) -> Any:
        """The output for one batch (the first, if it is a tuple), in eval mode, on the CPU."""
        with self._evaluation(self._feed(batch_map), Processes()) as evaluation:
            output = evaluation.output(batch)
        return output[0] if isinstance(output, tuple) else output

    def get_batch_metrics(
        self, batch: Any, batch_map: Callable[..., K] | None = None
    ) -> dict[str, float]:
        """What `evaluate` would give for this one batch."""
        with self._evaluation(self._feed(batch_map), Processes()) as evaluation:
            return evaluation.score([Batch(batch, 1)], "the batch")

    @staticmethod
    def get_dataloaders(
        dataset: BatchedDataset[Any, B] | TorchDataset[Any],
        batch_size: int,
        val_frac: float = 0.1,
        *,
        seed: int | None = None,
        **options: Unpack[DataOptions],
    ) -> tuple[DataLoader[B], DataLoader[B]]:
        """The training and validation batches of a single-process run with this seed.

        Each iteration of the first is the next epoch. With no validation the second is empty.
        """
        check_names("option", options, DataOptions.__annotations__)
        settings = Options.parse({"batch_size": batch_size, "val_frac": val_frac, **options})
        return loaders_of(dataset, settings, draw_seed() if seed is None else seed)

    def save_model(self) -> str:
        """Save the run as it stands in a new checkpoint that is never pruned. Gives its path."""
        with self._together():
            return self._driver.save()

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
            ema: Load the averaged weights.
        """
        with self._together():
            self._driver.load(epoch, None if session is None else os.fspath(session), monitor, ema)

    def checkpoint_path(self, epoch: int | Literal["best", "latest"]) -> str | None:
        """The directory of one of the current session's checkpoints, or None if there is none."""
        return self._driver.checkpoint_path(epoch)

    def export(
        self,
        path: Location,
        batch: Any,
        batch_map: Callable[..., Mapping[str, object]] | None = None,
    ) -> None:
        """Write `forward` as `.pt2`, `.onnx` or `.pt`, or the weights as `.safetensors`.

        `batch` is an example. The file takes any batch size, and is checked against the
        estimator before it is put in place. Only the main process writes.
        """
        if self._strategy.sharded:
            raise ValueError("strategy='fsdp' cannot export; load_model in one process and export")
        if self.is_main:
            export(self._estimator, Path(path), self._feed(batch_map).kwargs(batch))

    def reset(self) -> None:
        """Make the next `train` start a new session. The weights are kept."""
        self._refuse_while_training("reset")
        self._driver.reset()

    def stop(self) -> None:
        """End `train` after the current step, and save. The next call goes on from there."""
        if self._halt is not None:
            self._halt.asked = True

    @property
    def estimator(self) -> Estimator[K]:
        """The estimator that was given, never a wrapper."""
        return self._estimator

    @property
    def ema(self) -> Estimator[K] | None:
        """The averaged copy of the estimator, with `ema_decay`."""
        run = self._driver.run
        return run.average.model if run and run.average else None

    @property
    def epoch(self) -> int:
        """Epochs finished in this session."""
        return self._driver.run.counters.epoch if self._driver.run else 0

    @property
    def step(self) -> int:
        """Steps finished in this session."""
        return self._driver.run.counters.step if self._driver.run else 0

    @property
    def total_steps(self) -> int | None:
        """The steps that the session will have at its limits, if that can be known."""
        return self._driver.run.total_steps if self._driver.run else None

    @property
    def best_epoch(self) -> int | None:
        """The best epoch by the first monitor."""
        return self.history.best_epoch

    @property
    def stagnation(self) -> int | None:
        """Evaluations in a row with no improvement; None if they cannot stop the run."""
        run = self._driver.run
        counts = run is not None and run.scoreboard.monitors and run.patience is not None
        return run.scoreboard.stagnation if run and counts else None

    @property
    def history(self) -> History:
        """One row per epoch of this session."""
        return self._driver.run.history if self._driver.run else History()

    @property
    def session(self) -> Session:
        """The current session. Its name is empty until there is one."""
        return self._driver.keeper.session if self._driver.keeper else Session("", None, None)

    @property
    def facts(self) -> Mapping[str, Any]:
        """What session.json says of the latest call: options, seed, versions, device and sizes."""
        return self._driver.facts

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The optimizers of the latest call, in the order of their losses."""
        return tuple(slot.optimizer for slot in self._driver.run.slots) if self._driver.run else ()

    @property
    def writer(self) -> SummaryWriter | None:
        """The TensorBoard writer, during `train` and on the main process."""
        return self._board.writer if self._board else None

    @property
    def device(self) -> torch.device:
        """Where this process trains."""
        return self._strategy.placement.device

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self._processes.is_main

    def _refuse_while_training(self, name: str) -> None:
        if self._halt is not None:
            raise RuntimeError(f"{name}() cannot be called during train(); call stop() first")

    def _together(self) -> Any:
        # Within `train`, a callback may catch the error, and the run's groups must outlive it.
        return ExitStack() if self._halt is not None else self._processes.together()

    def _feed(self, batch_map: Any, loading: Mapping[str, Any] | None = None) -> Feed:
        pin = (loading or {}).get("pin_memory", True)
        return Feed(self._estimator, batch_map, self, self._strategy.placement, pin)

    @contextmanager
    def _evaluation(
        self, feed: Feed, processes: Processes, ema: bool = False
    ) -> Iterator[Evaluation]:
        run, estimator = self._driver.run, self.ema if ema else self._estimator
        if estimator is None:
            raise ValueError("ema=True needs an average, and the last train() had no ema_decay")

        @cache
        def suffixes() -> Sequence[str]:
            if run is not None:
                return [slot.suffix for slot in run.slots]
            return suffixes_of(list(named_optimizers(estimator, Options.lr, Options.eps)))

        if run is not None:
            run.tally.park()  # The epoch under way may be using the same metric objects.
        with evaluating(estimator, self._strategy, run.counters.seed if run else self._seed or 0):
            yield Evaluation(Caller(estimator, self._precision), feed, processes, suffixes)

    @contextmanager
    def _passing(
        self, data: Any, batch_map: Any, options: Mapping[str, Any]
    ) -> Iterator[tuple[Evaluation, Pass]]:
        check_names("option", options, PassOptions.__annotations__)
        settings = Options.parse({key: value for key, value in options.items() if key != "ema"})
        processes, loading = self._processes, settings.dataloader_kwargs
        source = source_of(data, "the data", settings.batch_size, loading, processes)
        context = self._evaluation(
            self._feed(batch_map, loading), processes, options.get("ema", False)
        )
        with self._together(), Pass(*source, processes) as batches, context as evaluation:
            yield evaluation, batches


def _absolute(directory: Location | None) -> Path | None:
    return None if directory is None else Path(directory).expanduser().absolute()


def _compiler(device: torch.device) -> Compiler:
    from trainlib.training.compiled import Compiler

    return Compiler(device)
