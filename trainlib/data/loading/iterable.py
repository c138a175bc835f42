"""The loader for batches that the user makes: a list, a stream or any other iterable."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, TypeAlias

from trainlib.checkpoint.schema import LoaderState
from trainlib.data.fingerprint import digest
from trainlib.data.loading.dataloaders import epoch_holders
from trainlib.data.loading.loader import Batch, Loader, StepBatches, peek_on_all_ranks
from trainlib.data.loading.sampled import with_item_counts
from trainlib.data.loading.workers import WorkerShield
from trainlib.data.order import ceil_div
from trainlib.distributed.comm import Communicator
from trainlib.distributed.guard import Share
from trainlib.errors import logger
from trainlib.utils.plain import InMemory
from trainlib.utils.rng import fold_in, get_rng_state, seeded, set_rng_state

_Pairs: TypeAlias = Iterator[tuple[Any, int | None]]  # A batch, and the items sampled for it.


class IterableLoader(Loader):
    """Each rank reads its own iterable, and a pass lasts until all of them have run out.

    If all ranks have the same batches, they take them in turns. A list is resumed by position, and
    anything else through its own `state_dict`, or else by reading up to where it was.
    """

    def __init__(
        self,
        source: Any,
        is_same_data: bool,
        accumulate: int,
        seed: int,
        comm: Communicator,
        with_dummies: bool,
    ) -> None:
        """`is_same_data` speaks for a list. A stream shows that only when it is read."""
        # A subclass of list may have an order of its own.
        self.can_seek = all(comm.all_gather(type(source) in (list, tuple)))
        if self.can_seek and is_same_data and comm.world_size > 1:
            source = source[comm.data_rank :: comm.data_size]
        self._source, self._seed = source, seed
        self._has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._shield = WorkerShield(source)
        self._accumulate = accumulate
        self._comm = comm
        self._with_dummies = with_dummies
        self._iterator: _Pairs | None = None
        self._read_ahead: list[Any] = []  # Taken from the source, but not yet trained on.
        self._step_length = 0  # The most batches that any rank has in the step that was read.
        self._is_uneven = False  # Whether some rank has fewer.
        self._dummy: list[Any] = []  # The latest batch, if this rank may need to repeat it.
        self._was_restored = self._must_catch_up = False
        self._first_batch = ""  # A hash of the batch with which this rank began the pass.
        self._turns = 1  # The ranks that take the stream's batches in turns.
        lengths = comm.all_gather(_length(source))
        self._source_length = None if None in lengths else max(each or 0 for each in lengths)

    @cached_property
    def _length(self) -> int | None:
        if self._source_length and self._comm.world_size > 1 and not self.can_seek:
            self._fill_step()  # This shows whether the ranks take turns.
        return self._source_length and ceil_div(self._source_length, self._turns)

    @cached_property
    def steps_per_pass(self) -> int | None:  # type: ignore[override]
        return None if self._length is None else ceil_div(self._length, self._accumulate)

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
        batches = [Batch(data, None, False, items, Share(n)) for n, (data, items) in enumerate(own)]
        if self._is_uneven:
            self._comm.expect_idle_rank()
        if self._with_dummies:
            self._dummy = [own[-1][0]] if own else self._dummy
            if not self._dummy:
                raise ValueError("strategy='fsdp' needs at least one batch on every rank")
            lacking = range(len(own), self._step_length)
            batches += [Batch(self._dummy[0], 0, True, None, Share(n, True)) for n in lacking]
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
            taken = self.offset + len(self._read_ahead)
            self._iterator = self._caught_up() if self._must_catch_up else self._start_pass(taken)
        for pair in islice(self._iterator, max(0, self._accumulate - len(self._read_ahead))):
            if not (self.offset or self._read_ahead or self.can_seek or self._has_state):
                self._first_batch = digest(pair[0])
            self._read_ahead.append(pair)
        own_length = min(len(self._read_ahead), self._accumulate)
        lengths = self._comm.all_gather(own_length)
        self._step_length, self._is_uneven = max(lengths), len(set(lengths)) > 1

    def _start_pass(self, taken: int) -> _Pairs:
        """Return this rank's batches, of which the source is past the first `taken`."""
        for holder in epoch_holders(self._source):
            holder.set_epoch(self.passes)
        if self._comm.world_size == 1 or self.can_seek:
            with self._shield.starting():
                return with_item_counts(self._source, taken)
        # What has been read from these cannot be read again, so only this step's batch is.
        most = 1 if self._has_state or isinstance(self._source, Iterator) else 2
        with self._seeded_for_all_ranks(taken), self._shield.starting():
            pairs = with_item_counts(self._source, taken * self._turns)
            pairs, is_same = peek_on_all_ranks(pairs, self._comm, most)
        self._turns = self._comm.data_size if is_same else 1
        return self._in_turns(pairs, taken) if is_same else pairs

    def _seeded_for_all_ranks(self, number: int) -> Any:
        """A stream that shuffles is then still seen to be the same on every rank.

        A generator that draws random batches already gives each rank its own.
        """
        if isinstance(self._source, Iterator):
            return nullcontext()
        return seeded(fold_in(self._seed, "stream", self.passes, number))

    def _in_turns(self, pairs: _Pairs, taken: int) -> _Pairs:
        for number in count(taken + 1):
            with self._seeded_for_all_ranks(number):
                of_all_ranks = list(islice(pairs, self._turns))
            if len(of_all_ranks) <= self._comm.rank:
                return
            yield of_all_ranks[self._comm.rank]

    def _caught_up(self) -> _Pairs:
        """Return the rest of a pass that was interrupted, from a source that starts it again."""
        self._must_catch_up, before = False, get_rng_state()
        pairs = self._start_pass(0)
        first = list(islice(pairs, 1))
        is_same = all(digest(batch) == self._first_batch for batch, _ in first)
        if all(self._comm.all_gather(is_same)):
            logger.info("reading the training data up to batch %d, where it was", self.offset)
            for _ in islice(pairs, self.offset - 1):
                pass
            set_rng_state(before)
            return pairs
        if not isinstance(self._source, Iterator):  # Else it is new data, or random throughout.
            logger.warning(
                "the training data begins otherwise than it did, so the rest of this pass may "
                "repeat items; to resume it exactly, give it state_dict and load_state_dict"
            )
        if self._source_length is not None:  # The pass keeps its length, as schedules expect.
            left = ceil_div(self._source_length, self._turns) - self.offset
            return islice(chain(first, pairs), max(0, left))
        return chain(first, pairs)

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
            "first_batch": self._first_batch,
            "in_memory": InMemory((self._source, list(self._read_ahead))),
        }

    def load_state_dict(self, state: LoaderState) -> None:
        super().load_state_dict(state)
        source, in_memory = self._source, state.get("in_memory")
        is_own_kind = in_memory is not None and isinstance(in_memory.value, tuple)
        earlier_source, read_ahead = in_memory.value if in_memory and is_own_kind else (None, [])
        self._first_batch = state.get("first_batch", "")
        if self.can_seek and "source" in state:  # That key is absent if the world size has changed.
            self._iterator = with_item_counts(islice(source, self.offset, None))
            self._dummy = list(source[-1:])
        elif earlier_source is source and isinstance(source, Iterator):
            self._read_ahead = list(read_ahead)  # The iterator is where the last call left it.
        elif state.get("source") is not None and self._has_state:
            source.load_state_dict(state["source"])
            self._read_ahead, self._was_restored = list(read_ahead), True
            if lost := state.get("read_ahead", 0) - len(read_ahead):
                logger.warning(
                    "the checkpoint is from a failed step, and lacks its %d batches", lost
                )
        else:
            self._must_catch_up = self.offset > 0


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None
