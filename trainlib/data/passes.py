"""Single passes in order, as evaluation and prediction make them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.data.reader import Reader
from trainlib.data.source import BatchContext
from trainlib.data.stream import Batch, Cursor, IndexedStream
from trainlib.distributed.comm import Processes


class InOrder:
    """The requests of one pass. Each process takes a run of items, so results join in order."""

    def __init__(self, size: int, batch_size: int, processes: Processes) -> None:
        low, self._high = processes.share(size)
        self._starts = range(low, self._high, -(-batch_size // processes.size))

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[BatchRequest]:
        for start in self._starts:
            stop = min(start + self._starts.step, self._high)
            # One seed for all passes, so that a random transform does not move the score.
            yield BatchRequest(np.arange(start, stop), BatchContext(start, None), 0)


class Shuffled:
    """The requests of a training stream, a new pass on each iteration."""

    def __init__(self, stream: IndexedStream) -> None:
        self._stream = stream
        self._turn = 0

    def __len__(self) -> int:
        return self._stream.steps_left(0)

    def __iter__(self) -> Iterator[BatchRequest]:
        self._turn += 1
        for plan in self._stream.plan(Cursor(self._turn - 1)):
            yield from plan.requests


class Pass:
    """This process's batches of some data, anew on each iteration."""

    def __init__(
        self,
        data: DatasetView | Iterable[Any],
        batch_size: int,
        options: Mapping[str, Any],
        processes: Processes,
    ) -> None:
        self._data = data
        self._reader = None
        if isinstance(data, DatasetView):
            self._reader = Reader(data, options)
            self._requests = InOrder(len(data), batch_size, processes)

    def __iter__(self) -> Iterator[Batch]:
        if self._reader is None:
            assert not isinstance(self._data, DatasetView)
            return (Batch(data, None) for data in self._data)
        sizes = (len(request.positions) for request in self._requests)
        return map(Batch, self._reader.read(self._requests), sizes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._reader is not None:
            self._reader.__exit__()
