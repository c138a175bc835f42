"""What `Trainer.evaluate`, `predict` and their kin do: passes over data that update nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache
from itertools import islice
from typing import Any

from trainlib.data.features import Features
from trainlib.data.inputs import DataInput, data_input
from trainlib.data.loader import Batch, EvalLoader
from trainlib.distributed.comm import Communicator
from trainlib.errors import check_names
from trainlib.options import Options, PassOptions
from trainlib.training.aligning import Aligner
from trainlib.training.batches import BatchPreparer
from trainlib.training.counting import ItemCounter
from trainlib.training.evaluation import Evaluator, evaluating
from trainlib.training.losses import EstimatorCaller
from trainlib.training.optimizers import build_optimizers, column_suffixes
from trainlib.training.prediction import Predictor
from trainlib.training.session import TrainerSetup
from trainlib.training.state import TrainState


class Passes:
    """Runs a trainer's estimator on data, as it stands now. It is made anew for each call."""

    def __init__(
        self,
        setup: TrainerSetup,
        state: TrainState | None,
        features: Features,
        batch_map: Callable[[Any], Any] | None,
        failing_together: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`features` are the columns and classes that the weights take."""
        self._setup = setup
        self._state = state
        self._features = features
        self._batch_map = batch_map
        self._failing_together = failing_together
        self._comm = setup.strategy.comm

    def evaluate(self, data: Any, options: Mapping[str, Any]) -> dict[str, float]:
        given, prepare = self._checked(data, options, ("loss", "metrics"))
        with (
            self._batches_of(given, "evaluating") as batches,
            self._evaluating(options.get("ema", False)) as caller,
        ):
            return self._evaluator(caller, prepare, self._comm).score(batches, "the data")

    def predict(self, data: Any, options: Mapping[str, Any]) -> Any:
        given, prepare = self._checked(data, options, ("forward",))
        given = given.each_item_once()
        with (
            self._batches_of(given, "predicting") as batches,
            self._evaluating(options.get("ema", False), fixed_rng=False) as caller,
        ):
            return Predictor(caller, prepare, self._comm).predict(batches, given)

    def predict_batches(self, data: Any, options: Mapping[str, Any]) -> Iterator[Any]:
        """Checks its arguments now, and not only when the first batch is asked for."""
        given, prepare = self._checked(data, options, ("forward",))
        if (given := given.each_item_once()).places is not None:
            raise ValueError(
                "this loader's sampler gives the items out of order, and predict_batches cannot "
                "put them back; use predict, or a loader that reads in order"
            )
        with self._evaluating(ema := options.get("ema", False)):
            return self._outputs_in_turn(given, prepare, ema)

    def _outputs_in_turn(
        self, given: DataInput, prepare: BatchPreparer, ema: bool
    ) -> Iterator[Any]:
        with closing(EvalLoader(given, self._comm, in_turns=True)) as loader:
            batches = iter(loader)
            while True:
                # Anew for each batch, so that the caller's code between them runs in its own modes.
                with self._failing_together(), self._evaluating(ema, fixed_rng=False) as caller:
                    predictor = Predictor(caller, prepare, self._comm)
                    own = [predictor.output(batch.data) for batch in islice(batches, 1)]
                    outputs = [output for each in self._comm.all_gather(own) for output in each]
                if not outputs:
                    return
                yield from outputs

    def batch_outputs(self, batch: Any) -> Any:
        with self._evaluating(fixed_rng=False) as caller:
            prepare = self._setup.batch_preparer(self._batch_map)
            return Predictor(caller, prepare, Communicator()).output(batch)

    def batch_metrics(self, batch: Any) -> dict[str, float]:
        with self._evaluating() as caller:
            prepare = self._setup.batch_preparer(self._batch_map)
            evaluator = self._evaluator(caller, prepare, Communicator())
            items = ItemCounter(warns=False).count({"batch": batch}, batch, None)
            return evaluator.score([Batch(batch, items or 1)], "the batch")

    def _checked(
        self, data: Any, options: Mapping[str, Any], methods: Sequence[str]
    ) -> tuple[DataInput, BatchPreparer]:
        """`methods` are those of the estimator that will get the batches."""
        check_names("option", options, PassOptions.__annotations__)
        parsed = Options.parse({key: value for key, value in options.items() if key != "ema"})
        loading = parsed.dataloader_kwargs
        given = data_input(data, "the data", parsed.batch_size, loading)
        prepare = self._setup.batch_preparer(self._batch_map, parsed)
        align = Aligner(self._setup.estimator, methods, prepare.kwargs)
        given = align(given, self._features, "the data")
        prepare.text_fields = given.text_fields()
        return given, prepare

    @contextmanager
    def _batches_of(self, given: DataInput, label: str) -> Iterator[Iterator[Batch]]:
        with (
            self._failing_together(),
            closing(EvalLoader(given, self._comm)) as loader,
            self._setup.meter.following(loader, label) as batches,
        ):
            yield batches

    @contextmanager
    def _evaluating(self, ema: bool = False, fixed_rng: bool = True) -> Iterator[EstimatorCaller]:
        state, setup = self._state, self._setup
        weights: AbstractContextManager[None] = nullcontext()
        if state is not None:
            state.check_finite()
            state.optimizers.to_evaluation_point()
        if ema:
            if state is None or state.ema is None:
                raise ValueError("ema=True needs an EMA, and the last train() had no ema_decay")
            weights = state.ema.swapped_in()
        seed = state.settings.seed if state else setup.seed or 0
        # An epoch that is under way may be using the same metric objects.
        paused = state.metrics.paused() if state else nullcontext()
        in_eval = evaluating(setup.estimator, setup.strategy, seed if fixed_rng else None)
        with paused, weights, in_eval:
            yield EstimatorCaller(setup.estimator, setup.precision)

    def _evaluator(
        self, caller: EstimatorCaller, prepare: BatchPreparer, comm: Communicator
    ) -> Evaluator:
        @cache
        def loss_suffixes() -> Sequence[str]:
            if self._state is not None:
                return [each.suffix for each in self._state.optimizers]
            optimizers = build_optimizers(caller.estimator, Options.lr, Options.eps)
            return column_suffixes(list(optimizers))

        return Evaluator(caller, prepare, comm, loss_suffixes)
