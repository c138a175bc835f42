"""The loader for batches that the user makes: a `DataLoader`, a list or any other iterable."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainlib.checkpoint.schema import LoaderState
from trainlib.data.loader import Batch, Loader, StepBatches
from trainlib.data.order import ceil_div
from trainlib.data.sampled import with_item_counts
from trainlib.data.workers import WorkerShield
from trainlib.distributed.comm import Communicator
from trainlib.errors import logger
from trainlib.plain import InMemory


class IterableLoader(Loader):
    """Each rank reads its own iterable, and a pass lasts until all of them have run out.

    A list is resumed by position, and anything else through its own `state_dict`, if it has one.
    """

    def __init__(
        self, source: Any, accumulate: int, comm: Communicator, with_dummies: bool
    ) -> None:
        self._source = source
        self._shield = WorkerShield(source)
        self._accumulate = accumulate
        self._comm = comm
        self._with_dummies = with_dummies
        # Both hold pairs of a batch and the items sampled for it.
        self._iterator: Iterator[tuple[Any, int | None]] | None = None
        self._read_ahead: list[Any] = []  # Taken from the source, but not yet trained on.
        self._step_length = 0  # The most batches that any rank has in the step that was read.
        self._dummy: list[Any] = []  # The latest batch, if this rank may need to repeat it.
        self._was_restored = False
        is_list = type(source) in (list, tuple)  # A subclass may have an order of its own.
        lengths, lists = zip(*comm.all_gather((_length(source), is_list)), strict=True)
        self.can_seek = all(lists)
        self._length = None if None in lengths else max(lengths)
        self.steps_per_pass = None if self._length is None else ceil_div(self._length, accumulate)

    def steps_left(self) -> int | None:
        if self._length is None:
            return None
        return max(0, ceil_div(self._length - self.offset, self._accumulate))

    def read_step(self) -> StepBatches | None:
        was_restored, self._was_restored = self._was_restored, False
        self._fill_step()
        if self._step_length == 0:
            self._iterator = None
            if self.offset > 0:
                self._next_pass()
                return None
            if was_restored:  # The source's saved state was the end of the pass before.
                return self.read_step()
            raise ValueError(self._why_empty())
        own = self._read_ahead[: self._accumulate]
        batches = [Batch(data, None, False, sampled) for data, sampled in own]
        if self._with_dummies:
            self._dummy = [own[-1][0]] if own else self._dummy
            if not self._dummy:
                raise ValueError("strategy='fsdp' needs at least one batch on every rank")
            batches += [Batch(self._dummy[0], 0, is_dummy=True)] * (self._step_length - len(own))
        return StepBatches(batches, None)

    def advance(self) -> bool:
        del self._read_ahead[: self._accumulate]
        self.offset += self._step_length
        has_ended = self._step_length < self._accumulate
        if not has_ended and self.offset == self._length:
            self._fill_step()  # A length is only a promise, so ask the source whether it is done.
            has_ended = self._step_length == 0
        if has_ended:
            self._iterator = None
            self._next_pass()
        return has_ended

    def close(self) -> None:
        self._shield.close()
        self._iterator, self._dummy = None, []

    def _fill_step(self) -> None:
        if self._iterator is None:
            for holder in _epoch_holders(self._source):
                holder.set_epoch(self.passes)
            with self._shield.starting():
                self._iterator = with_item_counts(self._source, self.offset + len(self._read_ahead))
        for pair in islice(self._iterator, max(0, self._accumulate - len(self._read_ahead))):
            self._read_ahead.append(pair)
        own_length = min(len(self._read_ahead), self._accumulate)
        self._step_length = max(self._comm.all_gather(own_length))

    def _why_empty(self) -> str:
        if self.passes == 0:
            return "the training data gave no batch"
        return (
            f"the training data gave no batch in pass {self.passes + 1}: a "
            f"{type(self._source).__name__} that can be read only once is used up. Pass something "
            "that starts anew on each iter(), such as a list or a DataLoader, or an endless one "
            "with steps_per_epoch"
        )

    def state_dict(self) -> LoaderState:
        return {
            **super().state_dict(),
            "source": self._source.state_dict() if hasattr(self._source, "state_dict") else None,
            "read_ahead": len(self._read_ahead),
            "in_memory": InMemory((self._source, list(self._read_ahead))),
        }

    def load_state_dict(self, state: LoaderState) -> None:
        super().load_state_dict(state)
        source, in_memory = self._source, state.get("in_memory")
        earlier_source, read_ahead = in_memory.value if in_memory else (None, [])
        if self.can_seek and "source" in state:  # That key is absent if the world size has changed.
            self._iterator = with_item_counts(islice(source, self.offset, None))
            self._dummy = list(source[-1:])
        elif earlier_source is source and isinstance(source, Iterator):
            self._read_ahead = list(read_ahead)  # The iterator is where the last call left it.
        elif state.get("source") is not None and hasattr(source, "load_state_dict"):
            source.load_state_dict(state["source"])
            self._read_ahead, self._was_restored = list(read_ahead), True
            if lost := state.get("read_ahead", 0) - len(read_ahead):
                logger.warning(
                    "the checkpoint was saved inside a step, so %d batches that the training data "
                    "had given by then are skipped",
                    lost,
                )
        elif self.offset and self.steps_left() == 0:
            self._iterator = iter(())
        elif self.offset:
            logger.warning(
                "the training data cannot be restored to batch %d (that needs a list, or "
                "state_dict and load_state_dict, and the same world size), so the pass restarts",
                self.offset,
            )
            self.offset = 0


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
