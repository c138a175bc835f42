"""The training loader for a user's `DataLoader`, whose sampler draws the indices of each pass."""

from collections.abc import Iterator
from itertools import accumulate, chain, pairwise, tee
from typing import Any

import numpy as np

from trainlib.checkpoint.schema import LoaderState
from trainlib.data.dataset import BatchRequest
from trainlib.data.fingerprint import digest
from trainlib.data.loading.dataloaders import Drawn, Sampling, as_positions
from trainlib.data.loading.loader import Batch, BatchOrigin, Loader, StepBatches
from trainlib.data.loading.workers import BatchReader
from trainlib.data.order import ceil_div
from trainlib.data.source import BatchContext
from trainlib.distributed.comm import Communicator
from trainlib.distributed.guard import Share
from trainlib.utils.plain import InMemory
from trainlib.utils.rng import fold_in


class _Draws:
    """Asks the sampler for one pass after another, each under its own seed.

    A sampler that may be endless is asked for a part at a time, and each part counts as a pass.

    Attributes:
        count: The passes that have been drawn.
        latest: The batches of the latest pass.
        has_ended: Whether the sampler ran out in that pass.
        batches_before: Those that it had given in earlier parts since it started.
    """

    def __init__(self, sampling: Sampling, seed: int, multiple: int) -> None:
        self.count, self.batches_before, self.has_ended = 0, 0, True
        self.latest: Drawn = []
        self.loader = sampling.loader
        self._sampling, self._seed, self._multiple = sampling, seed, multiple
        self._starts = 0
        self._indices: Iterator[Any] = iter(())

    def of_pass(self, number: int) -> Drawn:
        """A sampler with a state of its own first goes through the passes before this one."""
        while self.count <= number:
            if self.count and self.has_ended and self._is_whole_and_stateless():
                self.count = self._starts = number
            self.batches_before = 0 if self.has_ended else self.batches_before + len(self.latest)
            if self.has_ended:
                self._indices = self._sampling.start_pass(self._starts, self._seed)
                self._starts += 1
            seed = fold_in(self._seed, "sampler", self.count)
            self.latest, self.has_ended = self._sampling.draw(self._indices, seed, self._multiple)
            self.count += 1
        return self.latest

    def _is_whole_and_stateless(self) -> bool:
        return not self.batches_before and self._sampling.has_no_state


class DrawnLoader(Loader):
    """Reads the batches that the sampler has drawn. Its `offset` counts batches.

    If all ranks draw the same from the same data, each takes a share of every batch. Otherwise the
    user has divided the data, and each rank reads its own until all have run out.
    """

    can_seek = True

    def __init__(
        self,
        sampling: Sampling,
        is_same_data: bool,
        accumulate: int,
        seed: int,
        comm: Communicator,
        with_dummies: bool,
    ) -> None:
        self._sampling, self._is_same_data = sampling, is_same_data
        self._accumulate, self._seed = accumulate, seed
        self._comm, self._with_dummies = comm, with_dummies
        self._draws = _Draws(sampling, seed, accumulate * comm.data_size)
        self._reader = BatchReader(sampling.view, sampling.options)
        self._batches: Drawn | None = None  # Of the pass under way.
        self._starts: list[int] = []  # For each of those, the items before it.
        self._count = self._fewest = 0  # The most and fewest batches of any rank in this pass.
        self._is_shared = True
        self._steps: Iterator[StepBatches] | None = None
        lengths = comm.all_gather(sampling.length())
        self._length = None if None in lengths else max(each or 0 for each in lengths)
        takes_turns = sampling.gives_ready_batches and not sampling.has_distributed_sampler
        self._turns = comm.data_size if takes_turns and is_same_data else 1
        self.steps_per_pass = self._steps_after(0)

    def _steps_after(self, batches: int) -> int | None:
        if self._length is None:
            return None
        return max(0, ceil_div(ceil_div(self._length, self._turns) - batches, self._accumulate))

    def steps_left(self) -> int | None:
        draws = self._draws
        if self._batches is not None and draws.has_ended:
            return ceil_div(self._count - self.offset, self._accumulate)
        before = draws.batches_before + (len(draws.latest) if self._batches is None else 0)
        return self._steps_after(self.offset + (0 if draws.has_ended else before // self._turns))

    def read_step(self) -> StepBatches | None:
        if self._batches is None:
            self._plan(self._own_batches())
        if self.offset >= self._count:
            if not self.offset and not self._draws.batches_before:
                raise ValueError(
                    f"the training data gave no batch in pass {self.passes + 1}; its sampler must "
                    "start anew on each iter(), and drop_last must leave a batch"
                )
            self._end_pass()
            return None
        if self._steps is None:
            self._steps = self._read_rest()
        if self._idles_a_rank(self.offset, min(self.offset + self._accumulate, self._count)):
            self._comm.expect_idle_rank()
        return next(self._steps)

    def _idles_a_rank(self, start: int, stop: int) -> bool:
        shared = (self._batches or [])[start:stop] if self._is_shared else []
        return stop > self._fewest or any(self._comm.idles_a_rank(len(each)) for each in shared)

    def step_origins(self) -> list[BatchOrigin]:
        view, origins = self._sampling.view, []
        source: Any = view._source
        for request, _ in self._planned(self.offset):
            positions = as_positions(request.positions, len(view))
            indices = [] if positions is None else source.items.indices[positions].tolist()
            origins.append(BatchOrigin(view, request, indices))
        return origins

    def advance(self) -> bool:
        self.offset += self._accumulate
        if self.offset < self._count:
            return False
        self._end_pass()
        return self._draws.has_ended

    def end_epoch(self) -> None:
        if self._reader.restarts_workers:
            self.close()

    def close(self) -> None:
        self._steps = None
        self._reader.close()

    def _end_pass(self) -> None:
        # The next is drawn only when it begins, so that it sees what hooks do to the sampler.
        self._batches = self._steps = None
        self._next_pass()

    def _own_batches(self) -> Drawn:
        """Draw this pass, and find out whether the ranks share its batches."""
        batches, comm = self._draws.of_pass(self.passes), self._comm
        if comm.world_size == 1:
            return batches
        items = sorted(map(repr, chain.from_iterable(batches)))
        self._is_shared = self._is_same_data and len(set(comm.all_gather(digest(str(items))))) == 1
        if self._is_shared and len(set(comm.all_gather(digest(repr(batches))))) > 1:
            batches = comm.on_main(lambda: batches)  # Each rank had its own order of all items.
        if self._is_shared and self._sampling.gives_ready_batches:
            self._is_shared = False
            return batches[comm.data_rank :: comm.data_size]
        return batches

    def _plan(self, batches: Drawn) -> None:
        self._batches, self._starts = batches, [0, *accumulate(map(len, batches))]
        counts = self._comm.all_gather(len(batches))
        self._count, self._fewest = max(counts), min(counts)

    def _planned(self, first: int) -> list[tuple[BatchRequest, Share]]:
        numbers = range(first, min(first + self._accumulate, self._count))
        return list(filter(None, map(self._request, numbers)))

    def _read_rest(self) -> Iterator[StepBatches]:
        # Two iterators over one plan, because workers take requests before their steps come.
        steps, ahead = tee(map(self._planned, range(self.offset, self._count, self._accumulate)))
        read = self._reader.read(request for step in ahead for request, _ in step)
        for step in steps:
            yield StepBatches([self._batch(next(read), *each) for each in step], None)

    def _request(self, number: int) -> tuple[BatchRequest, Share] | None:
        """Return what this rank reads of one batch, which may be only a dummy."""
        assert self._batches is not None
        own = self._batches[number : number + 1]
        low, high = 0, len(own[0]) if own else 0
        if self._is_shared:
            low, high = self._comm.own_range(high)
        is_idle = not own or (low == high and bool(own[0]))
        if is_idle and not self._with_dummies:
            return None
        keys: Any = (own or self._batches)[0][:2] if is_idle else own[0][low:high]
        reader = 0 if self._is_shared else self._comm.data_rank
        context = BatchContext(self._starts[min(number, len(self._batches))] + low, None)
        seed = fold_in(self._seed, self.passes, reader)
        return BatchRequest(keys, context, seed), Share(number, is_idle)

    def _batch(self, data: Any, request: BatchRequest, share: Share) -> Batch:
        if share.is_dummy or len(request.positions) == 0:
            return Batch(data, 0, share.is_dummy, None, share)
        sampled = None if self._sampling.gives_ready_batches else len(request.positions)
        return Batch(data, None, False, sampled, share)

    def state_dict(self) -> LoaderState:
        state = super().state_dict()
        if self._batches is not None and self.offset:
            done = min(self.offset, len(self._batches))
            state["drawn"] = {"items": self._starts[done]}
            if not self._sampling.has_no_state:  # It may not draw the same again.
                state["drawn"] |= self._saved_indices(self._batches)
        return {**state, "in_memory": InMemory(self._draws)}

    def _saved_indices(self, batches: Drawn) -> dict[str, Any]:
        indices = as_positions(list(chain.from_iterable(batches)), len(self._sampling.view))
        return {} if indices is None else {"indices": indices, "starts": np.array(self._starts)}

    def load_state_dict(self, state: LoaderState) -> None:
        super().load_state_dict(state)
        earlier = in_memory.value if (in_memory := state.get("in_memory")) else None
        if isinstance(earlier, _Draws) and earlier.loader is self._sampling.loader:
            self._draws = earlier  # Its sampler is where the last call left it.
        if not self.offset:
            if self.passes and self._length is not None and not self._draws.count:
                self._draws.of_pass(self.passes - 1)
            return
        batches, saved = self._own_batches(), state.get("drawn")
        if saved is not None:
            if "indices" in saved and saved["indices"].tolist() != [*chain.from_iterable(batches)]:
                most = max(map(len, batches), default=1)  # The batch size may have been lowered.
                batches = _cut(saved["indices"].tolist(), saved["starts"].tolist(), most)
            batches, done = _with_boundary(batches, self.offset, saved["items"])
            self.offset = max(self._comm.all_gather(done))
        self._plan(batches)


def _cut(indices: list[int], starts: list[int], most: int) -> Drawn:
    return [
        indices[start : min(start + most, stop)]
        for first, stop in pairwise(starts)
        for start in range(first, max(stop, first + 1), most)
    ]


def _with_boundary(batches: Drawn, offset: int, items: int) -> tuple[Drawn, int]:
    """Return batches of which some begins after `items`, and how many come before that one."""
    starts = [0, *accumulate(map(len, batches))]
    if starts[min(offset, len(batches))] == items:
        return batches, offset
    number = int(np.searchsorted(starts, items, "right")) - 1
    if number < len(batches) and (inside := items - starts[number]):
        halves = [batches[number][:inside], batches[number][inside:]]
        return [*batches[:number], *halves, *batches[number + 1 :]], number + 1
    return batches, number
