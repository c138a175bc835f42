"""The training stream of a map-style dataset, in which a batch is a function of its position."""

from collections.abc import Iterator, Mapping
from itertools import tee
from typing import Any, NamedTuple, Self

from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.data.order import epoch_order
from trainlib.data.reader import Reader
from trainlib.data.source import BatchContext
from trainlib.distributed.comm import Processes
from trainlib.rng import fold_in


class Cursor(NamedTuple):
    """Passes finished, and items (or ready-made batches) of the next one that were trained on."""

    turn: int = 0
    offset: int = 0


class Batch(NamedTuple):
    """A batch as read. `size` is None if it was ready-made, and 0 if it only stands in for one."""

    data: Any
    size: int | None


class Step(NamedTuple):
    """This process's batches for one step, the items over all processes, and where it ends."""

    batches: list[Batch]
    items: int | None
    after: Cursor


class Plan(NamedTuple):
    requests: list[BatchRequest]
    sizes: list[int]
    items: int
    after: Cursor


class IndexedStream:
    """An endless run of steps. The caller moves `cursor` once a step has been trained on."""

    def __init__(
        self,
        view: DatasetView,
        batch_size: int,
        accumulate: int,
        seed: int,
        options: Mapping[str, Any],
        processes: Processes,
        stand_ins: bool = False,
    ) -> None:
        self.cursor = Cursor()
        self._view, self._batch_size, self._span = view, batch_size, batch_size * accumulate
        self._seed = fold_in(seed, "read")
        self._shuffle = seed if options.get("shuffle", True) else None
        self._processes, self._stand_ins = processes, stand_ins
        self._usable = len(view) - (len(view) % batch_size if options.get("drop_last") else 0)
        if self._usable == 0:
            raise ValueError(
                f"drop_last leaves nothing of {len(view)} training items at "
                f"batch_size={batch_size}; lower the batch size"
            )
        self._reader = Reader(view, options)
        self._steps: Iterator[Step] | None = None

    def steps_left(self, offset: int) -> int:
        """Steps from `offset` to the end of a pass."""
        return max(0, -(-(self._usable - offset) // self._span))

    def take(self) -> Step | None:
        """The next step; None once, if the pass has ended and no step said so."""
        if self.cursor.offset >= self._usable:  # Resumed with a larger batch and drop_last.
            self.cursor = Cursor(self.cursor.turn + 1)
            return None
        if self._steps is None:
            self._steps = self._read(self.cursor)
        return next(self._steps)

    def _read(self, cursor: Cursor) -> Iterator[Step]:
        plans, ahead = tee(self._endless(cursor))
        batches = self._reader.read(request for plan in ahead for request in plan.requests)
        for plan in plans:
            yield Step([Batch(next(batches), size) for size in plan.sizes], plan.items, plan.after)

    def _endless(self, cursor: Cursor) -> Iterator[Plan]:
        while True:
            yield from self.plan(cursor)
            cursor = Cursor(cursor.turn + 1)

    def plan(self, cursor: Cursor) -> Iterator[Plan]:
        """The steps from `cursor` to the end of its pass, with nothing read."""
        order = epoch_order(self._view, self._shuffle, cursor.turn)
        served = cursor.turn * len(order)
        for start in range(cursor.offset, self._usable, self._span):
            stop = min(start + self._span, self._usable)
            requests, sizes = [], []
            for first in range(start, stop, self._batch_size):
                count = min(self._batch_size, stop - first)
                low, high = self._processes.share(count)
                if high > low or self._stand_ins:
                    sizes.append(high - low)
                    low, high = (low, high) if high > low else (0, min(2, count))
                    context = BatchContext(served + first + low, self._shuffle)
                    requests.append(
                        BatchRequest(order[first + low : first + high], context, self._seed)
                    )
            after = Cursor(cursor.turn + 1) if stop == self._usable else Cursor(cursor.turn, stop)
            yield Plan(requests, sizes, stop - start, after)

    def state_dict(self) -> dict[str, Any]:
        return self.cursor._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor = Cursor(state["turn"], state["offset"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._steps = None
        self._reader.__exit__()
