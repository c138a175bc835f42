"""An estimator on a device, ready to be evaluated, to predict and to be exported."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils.data import Dataset

from trainlib.data.loading.inputs import DataInput, data_input
from trainlib.data.loading.loader import Batch, EvalLoader
from trainlib.data.tables.frames import is_frame
from trainlib.distributed.comm import Communicator, connect
from trainlib.distributed.ddp import DDPStrategy
from trainlib.distributed.gather import without_gathering
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_names
from trainlib.estimator import Estimator
from trainlib.metrics.loss_functions import Output
from trainlib.model.aligning import Aligner
from trainlib.model.batches import BatchPreparer
from trainlib.model.counting import ItemCounter
from trainlib.model.evaluate import Evaluator, evaluating
from trainlib.model.export.example import DynamicAxes
from trainlib.model.export.exporter import export
from trainlib.model.export.metadata import describe
from trainlib.model.losses import EstimatorCaller
from trainlib.model.placement import resolve_device, weights_to_channels_last
from trainlib.model.precision import Precision
from trainlib.model.predict.forward_pass import ForwardPass
from trainlib.model.provenance import ProvenanceTracker
from trainlib.options import Options, PassOptions
from trainlib.reporting.task_progress import TaskProgress
from trainlib.utils.rng import seeded
from trainlib.utils.tree import private_copy

BatchMap: TypeAlias = Callable[[Any], Any] | None


def weights_as_they_are(ema: bool) -> AbstractContextManager[None]:
    if ema:
        raise ValueError("ema=True needs an EMA, and the last train() had no ema_decay")
    return nullcontext()


class Pass(NamedTuple):
    """How one pass over data is to run.

    Attributes:
        weights: Gives the block in which the estimator has its own weights, or with True the EMA's.
        loss_suffixes: Names the losses. It is called only if there is one for each optimizer.
        is_within_train: A callback has asked for the pass, and may catch its error.
    """

    batch_map: BatchMap = None
    seed: int = 0
    weights: Callable[[bool], AbstractContextManager[None]] = weights_as_they_are
    loss_suffixes: Callable[[], Sequence[str]] = tuple
    is_within_train: bool = False


class ModelRunner:
    """Runs an estimator on its device, in its precision and over its ranks. It trains nothing.

    Attributes:
        name: That of the estimator's class, which FSDP would rename.
        provenance: What is known of the data that the weights were trained on.
        meter: Shows the progress of long tasks.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        device: torch.device | str | int | None = None,
        precision: str = "fp32",
        channels_last: bool = False,
        strategy: str = "auto",
        stays_sharded: bool = False,
        meter: TaskProgress | None = None,
    ) -> None:
        """Call `place` before the first pass."""
        self.estimator, self.name = estimator, type(estimator).__name__
        self.device = resolve_device(device)
        self.precision = Precision(precision, self.device)
        self.channels_last = channels_last
        self.strategy = _strategy_named(strategy, estimator, self.device, stays_sharded)
        self.comm = self.strategy.comm
        self.provenance = ProvenanceTracker(estimator, self.strategy)
        self.meter = meter if meter is not None and self.comm.is_main else TaskProgress()

    def place(self) -> None:
        """Move the estimator to its device and ranks. Repeat it after the script has changed it."""
        if self.channels_last:
            weights_to_channels_last(self.estimator)
        self.strategy.prepare()

    def batch_preparer(self, batch_map: BatchMap, options: Options | None = None) -> BatchPreparer:
        pin = options.dataloader_kwargs.get("pin_memory", True) if options else True
        scales_loss = self.precision.dtype is torch.float16
        return BatchPreparer(
            self.estimator, batch_map, self.strategy, self.channels_last, pin, scales_loss
        )

    def failing_together(self, is_within_train: bool) -> AbstractContextManager[None]:
        # Within `train`, a callback may catch the error, and the process groups must outlive it.
        return nullcontext() if is_within_train else self.comm.failing_together()

    def evaluate(self, data: Any, options: Mapping[str, Any], how: Pass) -> dict[str, float]:
        given, prepare = self._checked(data, options, how, ("loss", "metrics"))
        with (
            self._batches_of(given, how, "evaluating") as batches,
            self._evaluating(how, options.get("ema", False), how.seed) as caller,
        ):
            evaluator = Evaluator(caller, prepare, self.comm, cache(how.loss_suffixes))
            return evaluator.score(batches, "the data")

    def predict(self, data: Any, options: Mapping[str, Any], how: Pass) -> Any:
        given, prepare = self._checked(data, options, how, ("forward",))
        given = given.each_item_once()
        with (
            self._batches_of(given, how, "predicting") as batches,
            self._evaluating(how, options.get("ema", False)) as caller,
        ):
            return ForwardPass(caller, prepare, self.comm).predict(batches, given)

    def predict_batches(self, data: Any, options: Mapping[str, Any], how: Pass) -> Iterator[Any]:
        """Checks its arguments now, and not only when the first batch is asked for."""
        given, prepare = self._checked(data, options, how, ("forward",))
        if (given := given.each_item_once()).places is not None:
            raise ValueError(
                "this loader's sampler gives the items out of order, and predict_batches cannot "
                "put them back; use predict, or a loader that reads in order"
            )
        with self._evaluating(how, ema := options.get("ema", False)):
            return self._outputs_in_turn(given, prepare, how, ema)

    def _outputs_in_turn(
        self, given: DataInput, prepare: BatchPreparer, how: Pass, ema: bool
    ) -> Iterator[Any]:
        with closing(EvalLoader(given, self.comm, in_turns=True)) as loader:
            batches = iter(loader)
            while True:
                # Anew for each batch, so that the caller's code between them runs in its own modes.
                with (
                    self.failing_together(how.is_within_train),
                    self._evaluating(how, ema) as caller,
                ):
                    forward = ForwardPass(caller, prepare, self.comm)
                    own = [forward.output(batch.data) for batch in islice(batches, 1)]
                    outputs = [output for each in self.comm.all_gather(own) for output in each]
                if not outputs:
                    return
                yield from outputs

    def batch_outputs(self, batch: Any, how: Pass) -> Any:
        with self._evaluating(how) as caller:
            prepare = self.batch_preparer(how.batch_map)
            return ForwardPass(caller, prepare, Communicator()).output(batch)

    def batch_metrics(self, batch: Any, how: Pass) -> dict[str, float]:
        with self._evaluating(how, seed=how.seed) as caller:
            prepare = self.batch_preparer(how.batch_map)
            evaluator = Evaluator(caller, prepare, Communicator(), cache(how.loss_suffixes))
            items = ItemCounter(warns=False).count({"batch": batch}, batch, None)
            return evaluator.score([Batch(batch, items or 1)], "the batch")

    def export(
        self,
        file: Path,
        batch: Any,
        how: Pass,
        output: Output | None = None,
        dynamic_axes: DynamicAxes | None = None,
    ) -> None:
        """Write the file on the main rank."""
        if how.batch_map is None and (is_frame(batch) or isinstance(batch, Dataset)):
            raise TypeError(
                f"export needs an example batch, not a {type(batch).__name__}; pass "
                "data.batch([0]) of the dataset that was trained on"
            )
        with how.weights(False), without_gathering():
            if self.comm.is_main:
                to_kwargs = self.batch_preparer(how.batch_map).kwargs
                with seeded(0):  # The batch map may draw random numbers, and is called many times.
                    features, kwargs = self.provenance.features(), to_kwargs(private_copy(batch))
                    about = describe(self.estimator, features, batch, to_kwargs, output)
                export(self.estimator, file, kwargs, about, dynamic_axes)

    def _checked(
        self, data: Any, options: Mapping[str, Any], how: Pass, methods: Sequence[str]
    ) -> tuple[DataInput, BatchPreparer]:
        """`methods` are those of the estimator that will get the batches."""
        check_names("option", options, PassOptions.__annotations__)
        parsed = Options.parse({key: value for key, value in options.items() if key != "ema"})
        given = data_input(data, "the data", parsed.batch_size, parsed.dataloader_kwargs)
        prepare = self.batch_preparer(how.batch_map, parsed)
        align = Aligner(self.estimator, methods, prepare.kwargs)
        given = align(given, self.provenance.features(), "the data")
        prepare.text_fields = given.text_fields()
        return given, prepare

    @contextmanager
    def _batches_of(self, given: DataInput, how: Pass, label: str) -> Iterator[Iterator[Batch]]:
        with (
            self.failing_together(how.is_within_train),
            closing(EvalLoader(given, self.comm)) as loader,
            self.meter.following(loader, label) as batches,
        ):
            yield batches

    @contextmanager
    def _evaluating(
        self, how: Pass, ema: bool = False, seed: int | None = None
    ) -> Iterator[EstimatorCaller]:
        with how.weights(ema), evaluating(self.estimator, self.strategy, seed):
            yield EstimatorCaller(self.estimator, self.precision)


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
