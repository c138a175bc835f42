"""The points of `log_every_steps`: means over the steps since the point before."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter

from trainlib.checkpoint.schema import Row, StepLogState, Sums
from trainlib.distributed.comm import Communicator
from trainlib.metrics.accumulator import MetricAccumulator
from trainlib.metrics.nesting import column_names
from trainlib.model.batch_weighing import MicroBatch
from trainlib.optim.optimizers import NamedOptimizer


class StepLog:
    """Counts the items, seconds and rates of recent steps. `MetricAccumulator` sums the rest.

    A point's steps may lie on both sides of an epoch's end or of a resume.

    Attributes:
        latest: The point that was made last.
    """

    def __init__(self, metrics: MetricAccumulator, comm: Communicator, logs_weight: bool) -> None:
        self._metrics = metrics
        self._comm = comm
        self._logs_weight = logs_weight
        self.latest: Row | None = None
        self._start_anew()

    def _start_anew(self) -> None:
        self._items: float | None = 0  # None once a batch could not be counted.
        self._weight = self._seconds = 0.0
        self._rates: Sums = {}
        self._metrics.recent = {}

    def add(
        self, microbatches: Sequence[MicroBatch], rates: Mapping[str, float], seconds: float
    ) -> None:
        self._seconds += seconds
        for each in microbatches:
            self._weight += each.weight
            if self._items is not None:
                self._items = None if each.items is None else self._items + each.items
        for name, rate in rates.items():
            total, count = self._rates.get(name, (0.0, 0))
            self._rates[name] = total + rate, count + 1

    def point(
        self, step: int, optimizers: Sequence[NamedOptimizer], wait: Callable[[], None]
    ) -> Row:
        """The means over all ranks. `wait` returns when the device has done the steps."""
        started = perf_counter()
        wait()
        self._metrics.sum_unread()
        self._seconds += perf_counter() - started
        states = self._comm.all_gather(self.state_dict())
        means = _means(each["sums"] for each in states)
        losses = [means[name] for name in {"loss", *(o.loss_name for o in optimizers)} & {*means}]
        if losses:
            means["loss"] = sum(sorted(losses))
        means |= _means([self._rates])
        means = dict(zip(column_names(means, taken=means).values(), means.values(), strict=True))
        if seconds := max(each["seconds"] for each in states):
            counts = [each["items"] for each in states if each["items"] is not None]
            if len(counts) == len(states):
                means["items_per_second"] = sum(counts) / seconds
            if self._logs_weight:
                means["weight_per_second"] = sum(each["weight"] for each in states) / seconds
        self._start_anew()
        self.latest = {"step": step, **{f"step/{name}": mean for name, mean in means.items()}}
        return dict(self.latest)

    def state_dict(self) -> StepLogState:
        self._metrics.sum_unread()
        return {
            "sums": dict(self._metrics.recent or {}),
            "rates": dict(self._rates),
            "items": self._items,
            "weight": self._weight,
            "seconds": self._seconds,
            "latest": self.latest,
        }

    def load_state_dict(self, state: StepLogState) -> None:
        self._metrics.recent, self._rates = dict(state["sums"]), dict(state["rates"])
        self._items, self._weight = state["items"], state["weight"]
        self._seconds, self.latest = state["seconds"], state["latest"]


def _means(of_each_rank: Iterable[Sums]) -> Row:
    joined: Sums = {}
    for sums in of_each_rank:
        for name, (total, weight) in sums.items():
            before = joined.get(name, (0.0, 0.0))
            joined[name] = before[0] + total, before[1] + weight
    return {name: total / weight for name, (total, weight) in joined.items() if weight}
