"""The training stream of batches that the user made: a `DataLoader` or any other iterable."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Self

from trainlib.data.stream import Batch, Cursor, Step
from trainlib.distributed.comm import Processes
from trainlib.errors import logger


class ReadyStream:
    """Each process reads its own source. A pass lasts until all of them have run out."""

    def __init__(self, source: Any, accumulate: int, processes: Processes, stand_ins: bool) -> None:
        self.cursor = Cursor()
        self._source, self._accumulate = source, accumulate
        self._processes, self._stand_ins = processes, stand_ins
        self._iterator: Iterator[Any] | None = None
        self._latest: list[Any] = []
        self._restored = False
        lengths = processes.gather(_length(source))
        self._length = None if None in lengths else max(each or 0 for each in lengths)

    def steps_left(self, offset: int) -> int | None:
        if self._length is None:
            return None
        return max(0, -(-(self._length - offset) // self._accumulate))

    def take(self) -> Step | None:
        """The next step; None once, if the pass has ended and no step said so."""
        turn, offset = self.cursor
        if self._iterator is None:
            for holder in _epoch_holders(self._source):
                holder.set_epoch(turn)
            self._iterator = iter(self._source)
        data = list(islice(self._iterator, self._accumulate))
        most = max(self._processes.gather(len(data)))
        restored, self._restored = self._restored, False
        if most < self._accumulate:
            self._iterator = None
        if most == 0:
            if offset == 0 and restored:  # Its saved state was the end of the pass before.
                return self.take()
            if offset == 0:
                raise ValueError(self._why_empty(turn))
            self.cursor = Cursor(turn + 1)
            return None
        batches = [Batch(each, None) for each in data]
        if self._stand_ins:
            self._latest = data[-1:] or self._latest
            if not self._latest:
                raise ValueError("strategy='fsdp' needs at least one batch on every process")
            batches += [Batch(self._latest[0], 0)] * (most - len(data))
        after = Cursor(turn + 1) if self._iterator is None else Cursor(turn, offset + most)
        return Step(batches, None, after)

    def _why_empty(self, turn: int) -> str:
        if turn == 0:
            return "the training data gave no batch"
        return (
            f"the training data gave no batch in pass {turn + 1}: a {type(self._source).__name__} "
            "that can be read only once is used up. Pass something that starts anew on each "
            "iter(), such as a list or a DataLoader, or an endless one with steps_per_epoch"
        )

    def _owner(self) -> list[int]:
        return [os.getpid(), id(self._source)]

    def state_dict(self) -> dict[str, Any]:
        own = self._source.state_dict() if hasattr(self._source, "state_dict") else None
        sources = self._processes.gather({"state": own, "owner": self._owner()})
        return {**self.cursor._asdict(), "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor = Cursor(state["turn"], state["offset"])
        sources = state.get("sources", ())
        mine = sources[self._processes.rank] if len(sources) == self._processes.size else {}
        if mine.get("owner") == self._owner() and isinstance(self._source, Iterator):
            return  # The very same iterator is still where it was.
        if mine.get("state") is not None and hasattr(self._source, "load_state_dict"):
            self._source.load_state_dict(mine["state"])
            self._restored = True
        elif self.cursor.offset and self.steps_left(self.cursor.offset) == 0:
            self._iterator = iter(())
        elif self.cursor.offset:
            logger.warning(
                "the training data cannot be restored to batch %d (that needs state_dict and "
                "load_state_dict, and the same number of processes), so the pass restarts",
                self.cursor.offset,
            )
            self.cursor = Cursor(self.cursor.turn)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._iterator, self._latest = None, []


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def _epoch_holders(source: Any) -> list[Any]:
    """Whatever wants to be told the pass's number, such as a `DistributedSampler`."""
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers = [getattr(holder, "sampler", None) for holder in (source, batch_sampler)]
    holders = [source, getattr(source, "dataset", None), batch_sampler, *samplers]
    return list({id(each): each for each in holders if hasattr(each, "set_epoch")}.values())
