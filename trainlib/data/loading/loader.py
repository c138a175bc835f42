"""Loaders: the batches of each training step in a resumable order, and those of an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, count, islice, tee
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from trainlib.checkpoint.schema import LoaderState
from trainlib.data.collation.rows import StoredRows
from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.data.fingerprint import digest, without_objects
from trainlib.data.loading.dataloaders import Sampling
from trainlib.data.loading.inputs import DataInput
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.loading.sampled import with_item_counts
from trainlib.data.loading.workers import BatchReader, WorkerShield, dataloader_over
from trainlib.data.order import ceil_div, epoch_order
from trainlib.data.source import BatchContext, Positions
from trainlib.distributed.comm import Communicator
from trainlib.distributed.guard import Share
from trainlib.utils.rng import fold_in, seeded


class Batch(NamedTuple):
    """A batch as it was read.

    Attributes:
        size: Its items; None if it came from an iterable of batches.
        is_dummy: This rank has no items here, and gets a batch only to keep in step with the
            others. Its size is then 0.
        sampled: The items that the user's `DataLoader` drew for it, if that is known.
        share: Its place in a batch that several ranks hold; None if it is the whole.
    """

    data: Any
    size: int | None
    is_dummy: bool = False
    sampled: int | None = None
    share: Share | None = None


class StepBatches(NamedTuple):
    """This rank's batches for one step, and the step's items over all ranks if that is known."""

    batches: list[Batch]
    items: int | None


class BatchOrigin(NamedTuple):
    """How a batch was read.

    Attributes:
        indices: Its items' positions behind all views. Empty if a sampler's keys are no positions.
    """

    view: DatasetView
    request: BatchRequest
    indices: list[int]

    def without(self, rows: list[int]) -> Batch:
        """Read it again, without these of its items."""
        positions = np.delete(self.request.positions, rows)
        return Batch(self.view[self.request._replace(positions=positions)], len(positions))


class Loader(ABC):
    """Training data as an endless run of steps, pass after pass.

    Reading a step does not move the saved position; `advance` does, once it has been trained on.

    Attributes:
        passes: Passes over the data that have finished.
        offset: How much of the next pass has been trained on: items, or an iterable's batches.
        steps_per_pass: None if that is unknown.
        can_seek: Whether any position can be restored with no help from the data.
        is_plain_gather: Whether reading runs none of the user's code.
    """

    passes = 0
    offset = 0
    steps_per_pass: int | None
    can_seek: bool
    is_plain_gather = False

    @abstractmethod
    def steps_left(self) -> int | None:
        """In the pass under way."""

    @abstractmethod
    def read_step(self) -> StepBatches | None:
        """The next step. None, once, if the pass turns out to have ended with the step before."""

    @abstractmethod
    def advance(self) -> bool:
        """Move past the step that was read last. Tells whether it is known to end its pass."""

    @abstractmethod
    def close(self) -> None:
        """End any workers."""

    def step_origins(self) -> list[BatchOrigin]:
        """For each batch of the step that was read last, how. Empty for an iterable of batches."""
        return []

    def stored_rows(self) -> StoredRows | None:
        """The arrays behind the data, if each step is one gather from them."""
        return None

    def next_rows(self, stored: StoredRows) -> Positions:
        """In place of `read_step`: the next step's rows in those arrays."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Called after an epoch's last step, before the hooks that may change the data."""

    def state_dict(self) -> LoaderState:
        return {"passes": self.passes, "offset": self.offset}

    def load_state_dict(self, state: LoaderState) -> None:
        self.passes, self.offset = state["passes"], state["offset"]

    def _next_pass(self) -> None:
        self.passes, self.offset = self.passes + 1, 0


class _PlannedStep(NamedTuple):
    """What to read for one step. A size of 0 marks a dummy batch."""

    requests: list[BatchRequest]
    sizes: list[int]
    items: int


class IndexedLoader(Loader):
    """For a map-style dataset. Each batch is a function of the seed and of its position."""

    can_seek = True
    steps_per_pass: int

    def __init__(
        self,
        view: DatasetView,
        batch_size: int,
        dataloader_kwargs: Mapping[str, Any],
        accumulate: int,
        seed: int,
        comm: Communicator,
        with_dummies: bool,
    ) -> None:
        self._view = view
        self._batch_size, self._step_size = batch_size, batch_size * accumulate
        self._read_seed = fold_in(seed, "read")
        self._shuffle_seed = seed if dataloader_kwargs.get("shuffle", True) else None
        self._comm = comm
        self._with_dummies = with_dummies
        dropped = len(view) % batch_size if dataloader_kwargs.get("drop_last") else 0
        self._pass_size = len(view) - dropped
        if self._pass_size == 0:
            raise ValueError(
                f"drop_last leaves nothing of {len(view)} training items at "
                f"batch_size={batch_size}; lower the batch size"
            )
        self.steps_per_pass = ceil_div(self._pass_size, self._step_size)
        self._reader = BatchReader(view, dataloader_kwargs)
        self.is_plain_gather = view._is_plain_gather()
        self._steps: Iterator[StepBatches] | None = None
        # The usual small job, whose steps need no plan.
        is_whole = accumulate == comm.world_size == 1 and not dataloader_kwargs.get("num_workers")
        self._is_direct = self.is_plain_gather and is_whole
        self._order: tuple[int, Positions] | None = None  # A pass's number, and its order.

    def steps_left(self) -> int:
        return max(0, ceil_div(self._pass_size - self.offset, self._step_size))

    def read_step(self) -> StepBatches | None:
        if self.offset >= self._pass_size:  # Resumed with a larger batch and `drop_last`.
            self._next_pass()
            return None
        if self._is_direct:
            positions = self._next_positions()
            context = BatchContext(self.passes * len(self._view) + self.offset, self._shuffle_seed)
            batch = Batch(self._view._batch_at(positions, context), len(positions))
            return StepBatches([batch], len(positions))
        if self._steps is None:
            self._steps = self._read_from(self.passes, self.offset)
        return next(self._steps)

    def _next_positions(self) -> Positions:
        if self._order is None or self._order[0] != self.passes:
            self._order = self.passes, epoch_order(self._view, self._shuffle_seed, self.passes)
        return self._order[1][self.offset : min(self.offset + self._batch_size, self._pass_size)]

    def step_origins(self) -> list[BatchOrigin]:
        view, requests = self._view, next(self.plan_pass(self.passes, self.offset)).requests
        return [BatchOrigin(view, each, view.indices[each.positions].tolist()) for each in requests]

    def stored_rows(self) -> StoredRows | None:
        return self._view._stored_rows() if self._is_direct else None

    def next_rows(self, stored: StoredRows) -> Positions:
        positions = self._next_positions()
        return positions if stored.chosen is None else stored.chosen[positions]

    def advance(self) -> bool:
        self.offset += self._step_size
        if self.offset < self._pass_size:
            return False
        self._next_pass()
        return True

    def end_epoch(self) -> None:
        if self._reader.restarts_workers:
            self.close()  # This also drops the batches that were read ahead.

    def close(self) -> None:
        self._steps = self._order = None
        self._reader.close()

    def _read_from(self, first_pass: int, offset: int) -> Iterator[StepBatches]:
        # Two iterators over one plan, because workers take requests before their steps come.
        steps, read_ahead = tee(self._plan_from(first_pass, offset))
        batches = self._reader.read(request for step in read_ahead for request in step.requests)
        for _, sizes, items in steps:
            if self._comm.idles_a_rank(items % self._batch_size or self._batch_size):
                self._comm.expect_idle_rank()
            own = [  # A rank that has any batches lacks at most the last.
                Batch(next(batches), size, size == 0, None, Share(number, size == 0))
                for number, size in enumerate(sizes)
            ]
            yield StepBatches(own, items)

    def _plan_from(self, first_pass: int, offset: int) -> Iterator[_PlannedStep]:
        for number in count(first_pass):
            steps = self.plan_pass(number, offset if number == first_pass else 0)
            # Many at a time, which is quicker than planning each one between two steps.
            while planned := list(islice(steps, 64)):
                yield from planned

    def plan_pass(self, number: int, offset: int = 0) -> Iterator[_PlannedStep]:
        """The steps from `offset` to the end of a pass, with nothing read."""
        order = epoch_order(self._view, self._shuffle_seed, number)
        earlier_items = number * len(order)
        for step_start in range(offset, self._pass_size, self._step_size):
            step_stop = min(step_start + self._step_size, self._pass_size)
            requests, sizes = [], []
            for start in range(step_start, step_stop, self._batch_size):
                batch_size = min(self._batch_size, step_stop - start)
                low, high = self._comm.own_range(batch_size)
                if low == high and not self._with_dummies:
                    continue
                sizes.append(high - low)
                if low == high:  # A dummy batch has two items, which BatchNorm needs.
                    low, high = 0, min(2, batch_size)
                context = BatchContext(earlier_items + start + low, self._shuffle_seed)
                positions = order[start + low : start + high]
                requests.append(BatchRequest(positions, context, self._read_seed))
            yield _PlannedStep(requests, sizes, step_stop - step_start)


def is_same_on_all_ranks(
    given: DataInput, comm: Communicator, label: str, keys: ItemKeys | None = None
) -> bool:
    """Whether the ranks hold the same data, which is then divided. A dataset must be the same."""
    if comm.world_size == 1:
        return True
    own = without_objects(given.fingerprint(may_read=False)), given.checksum(keys or ItemKeys())
    if len(set(comm.all_gather(own))) == 1:
        return True
    if given.has_own_batching():
        raise ValueError(
            f"{label} differs between the ranks, as it does after a split with no seed. trainlib "
            "divides a dataset among them, so build the same one on each, with a fixed seed; for "
            "data that you have divided yourself, pass a DataLoader"
        )
    return given.loader is not None and Sampling(given.loader).has_distributed_sampler


class EvalLoader:
    """This rank's batches of some data, in order and anew on each iteration.

    Each rank takes a run of the items or batches, or with `in_turns` every so many batches. Data
    that differs between the ranks has been divided already, and each reads all of its own.

    `gather` needs the batches of one process instead, each divided among the ranks. Once it is used
    on a run of items, the pass therefore starts again in that way, and so do all later ones.
    """

    def __init__(self, given: DataInput, comm: Communicator, in_turns: bool = False) -> None:
        self._data, self._max_batches = given.data, given.max_batches
        self._comm, self._batch_size = comm, given.batch_size
        self._is_from_loader = given.loader is not None
        self._reader: BatchReader | None = None
        self._requests: _RequestsInOrder | list[BatchRequest] = []
        self._shield = WorkerShield(data := given.data)
        self._is_own_data = False
        self._divides_batches = False
        if not isinstance(data, DatasetView | Sampling) and type(data) not in (list, tuple):
            return
        is_same = is_same_on_all_ranks(given, comm, "the data to evaluate or predict")
        batches: Any = data
        if isinstance(data, Sampling):
            batches = data.fixed or data.draw_for_evaluation()
            is_same &= len(set(comm.all_gather(digest(repr(batches))))) == 1
        if not is_same:
            comm, self._is_own_data = Communicator(), True
        if isinstance(data, DatasetView):
            self._reader = BatchReader(data, given.dataloader_kwargs)
            self._requests = _RequestsInOrder(len(data), given.batch_size, comm, in_turns)
            return
        numbers = range(*comm.own_range(len(batches)))
        if in_turns:
            numbers = range(comm.data_rank, len(batches), comm.data_size)
        if isinstance(data, Sampling):
            self._reader = BatchReader(data.view, given.dataloader_kwargs)
            self._requests = [BatchRequest(batches[n], BatchContext(n, None), 0) for n in numbers]
        elif comm.world_size > 1:
            self._data = [batches[number] for number in numbers]

    def __length_hint__(self) -> int:
        if self._reader is not None:
            return len(self._requests)
        lengths = filter(None, (length_hint(self._data), self._max_batches))
        return min(lengths, default=0)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._read_stream() if self._reader is None else self._read_pass(self._reader)
        if self._is_own_data:
            return _numbered(batches)
        if self._comm.world_size > 1 and isinstance(self._data, DatasetView):
            return self._divided_if_gathered(batches, self._data)
        return batches

    def _divided_if_gathered(self, batches: Iterator[Batch], view: DatasetView) -> Iterator[Batch]:
        share = Share(None)
        for batch in batches if not self._divides_batches else ():
            yield batch._replace(share=share)
            if share.gathers:
                self._requests = list(_divided_batches(len(view), self._batch_size, self._comm))
                self._divides_batches = True
                break
        if self._divides_batches and self._reader is not None:
            yield from _numbered(self._read_pass(self._reader))

    def _read_stream(self) -> Iterator[Batch]:
        may_be_same = self._comm.world_size > 1 and type(self._data) not in (list, tuple)
        # One seed for all ranks, so that a stream that shuffles is still seen to be the same.
        with self._shield.starting(), seeded(0) if may_be_same else nullcontext():
            pairs: Iterator[Any] = islice(with_item_counts(self._data), self._max_batches)
            if may_be_same:
                pairs, is_same = peek_on_all_ranks(pairs, self._comm)
                self._is_own_data = not is_same
                # To divide a stream, each rank would have to read all of it in any case.
                pairs = islice(pairs, 0 if is_same and not self._comm.is_main else None)
        return (Batch(data, None, False, items) for data, items in pairs)

    def _read_pass(self, reader: BatchReader) -> Iterator[Batch]:
        requests = self._requests
        if isinstance(requests, _RequestsInOrder) and not self._is_from_loader:
            if requests.are_adjacent:
                batches = reader.read_adjacent(requests, requests.starts)
            else:
                batches = reader.read(requests)
            yield from map(Batch, batches, requests.sizes())
        elif not self._is_from_loader:
            yield from map(Batch, reader.read(requests), (len(r.positions) for r in requests))
        else:  # The user's collate function may drop items, or make several of one.
            are_ready = isinstance(self._data, Sampling) and self._data.gives_ready_batches
            for data, request in zip(reader.read(requests), requests, strict=True):
                yield Batch(data, None, False, None if are_ready else len(request.positions))
        if reader.restarts_workers:
            reader.close()

    def close(self) -> None:
        self._shield.close()
        if self._reader is not None:
            self._reader.close()


def _numbered(batches: Iterator[Batch]) -> Iterator[Batch]:
    return (batch._replace(share=Share(number)) for number, batch in enumerate(batches))


def _divided_batches(size: int, batch_size: int, comm: Communicator) -> Iterator[BatchRequest]:
    for first in range(0, size, batch_size):
        start, stop = (first + at for at in comm.own_range(min(batch_size, size - first)))
        if start < stop:
            yield BatchRequest(np.arange(start, stop), BatchContext(start, None), seed=0)


def peek_on_all_ranks(
    pairs: Iterator[Any], comm: Communicator, batches: int = 2
) -> tuple[Iterator[Any], bool]:
    """Return a stream as it was, and whether it begins with the same batches on every rank."""
    first = list(islice(pairs, batches))
    is_same = len(set(comm.all_gather(digest([batch for batch, _ in first])))) == 1
    return chain(first, pairs), is_same


class _RequestsInOrder:
    """This rank's part of one pass for evaluation.

    Attributes:
        are_adjacent: Whether the batches are a run of items, which may be read ahead.
    """

    def __init__(
        self, size: int, batch_size: int, comm: Communicator, in_turns: bool = False
    ) -> None:
        self.are_adjacent = not in_turns
        self._size = ceil_div(batch_size, comm.data_size)
        self.starts = range(*comm.own_range(size), self._size)
        if in_turns:
            self.starts = range(comm.data_rank * self._size, size, comm.data_size * self._size)

    def __len__(self) -> int:
        return len(self.starts)

    def sizes(self) -> list[int]:
        return [min(self._size, self.starts.stop - start) for start in self.starts]

    def __iter__(self) -> Iterator[BatchRequest]:
        for start in self.starts:
            stop = min(start + self._size, self.starts.stop)
            # One seed for all passes, so that a random transform does not move the score.
            yield BatchRequest(np.arange(start, stop), BatchContext(start, None), seed=0)


class _TrainingRequests:
    """The requests of an `IndexedLoader`, a further pass on each iteration."""

    def __init__(self, loader: IndexedLoader) -> None:
        self._loader = loader
        self._passes = 0

    def __len__(self) -> int:
        return self._loader.steps_per_pass

    def __iter__(self) -> Iterator[BatchRequest]:
        self._passes += 1
        for step in self._loader.plan_pass(self._passes - 1):
            yield from step.requests


def plain_dataloaders(
    train: DataInput, val: DataInput | None, seed: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """The batches that one process would train and validate on, as torch's own loaders."""
    (view, batch_size, options), comm = train[:3], Communicator()
    val_view = None if val is None else val.data
    if not isinstance(view, DatasetView) or not isinstance(val_view, DatasetView | None):
        raise TypeError("get_dataloaders needs map-style datasets, not iterables of batches")
    if val_view is None:
        val_view = view._select(np.arange(0))
    shuffled = _TrainingRequests(IndexedLoader(view, batch_size, options, 1, seed, comm, False))
    in_order = _RequestsInOrder(len(val_view), batch_size, comm)
    return dataloader_over(view, shuffled, options), dataloader_over(val_view, in_order, options)
