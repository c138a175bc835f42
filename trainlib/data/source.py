"""The internal interface through which data is read, and its concatenation.

Views, splits and loaders are written against `DataSource`. `BatchedDataset` adds the public
methods on top of it, so those methods can use everything here without an import cycle.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, final

import numpy as np
import torch
from numpy.typing import NDArray

from trainlib.data.collation.collate import collate
from trainlib.data.collation.rows import StoredRows, can_stack, stack_rows
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.tables.features import Features
from trainlib.data.tables.frame_library import library_of, take_rows
from trainlib.data.tables.frames import column_values
from trainlib.utils.rng import seeded
from trainlib.utils.tree import join, map_tensors

T = TypeVar("T")

# What a user may pass to choose items: whole numbers, which may be negative, or a boolean mask.
Indices: TypeAlias = Sequence[int] | NDArray[Any] | torch.Tensor
# Indices that have been checked, so that each is at least 0 and below the length.
Positions: TypeAlias = NDArray[np.int64]
# A model's outputs by name, each with a row for each item.
Outputs: TypeAlias = dict[str, NDArray[Any]]

# Gathering from one part of a sum costs about as much as reading this many rows one by one.
_ROWS_PER_GATHER = 8


class BatchContext(NamedTuple):
    """Where a loader stands when it reads a batch. A read from outside a loader has no context.

    Attributes:
        items_before: The items that the loader has served before this batch, over all epochs.
        shuffle_seed: The seed of the loader's shuffle, or None if it reads in order.
    """

    items_before: int
    shuffle_seed: int | None


class ShardLayout(NamedTuple):
    """How items are stored on disk, so that a shuffle can load each shard only once.

    Attributes:
        shard_of_item: Each item's shard, or -1 for an item that is not in a shard.
        cache_size: How many shards fit in memory at once.
    """

    shard_of_item: NDArray[np.int32]
    cache_size: int


class TargetTimes(NamedTuple):
    """When the targets of windows are: each one's first and last, as places in sorted `times`.

    `step` is the shortest that any of their series takes.
    """

    times: NDArray[Any]
    first: Positions
    last: Positions
    step: Any


class WindowRows(NamedTuple):
    """The rows of a series that some windows hold.

    Attributes:
        series: Equal for two series in the same memory, whose rows are then counted alike.
        first, stop: For each window, its first row and the one after its last.
        first_target: For each window, the row at which its targets begin.
    """

    series: Hashable
    first: Positions
    stop: Positions
    first_target: Positions


class RootSource(NamedTuple):
    """A source that holds items of its own, and the origin id of its first item."""

    first_id: int
    source: DataSource


# The root sources met so far, by their identity and in the order of their ids.
Roots: TypeAlias = dict[Hashable, RootSource]


class DataSource(ABC):
    """Items that can be read by position, and what splitting and shuffling must know of them.

    Users' datasets inherit these methods, which is why they are private although the whole
    package calls them. The defaults suit a source that holds its own items.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    def _as_positions(self, indices: Indices) -> Positions:
        """Check a user's indices, and resolve negative numbers and masks."""
        given = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        size = len(self)
        if given.dtype == bool and given.shape == (size,):
            return np.flatnonzero(given)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be whole numbers, or a mask of {size} booleans, "
                f"not {given.dtype} of shape {given.shape}"
            )
        positions = given.astype(np.int64)
        outside = positions[(positions < -size) | (positions >= size)]
        if outside.size:
            raise IndexError(f"index {outside[0]} is outside a dataset of {size} items")
        positions[positions < 0] += size
        return positions

    @abstractmethod
    def _items_at(self, positions: Positions, context: BatchContext | None) -> Sequence[Any]:
        """The items at `positions`, in that order."""

    @abstractmethod
    def _field_at(self, field: int | str, positions: Positions) -> Any:
        """One field's values at `positions`, before any transform."""

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        """The items at `positions`, as one batch."""
        return self._collate(self._items_at(positions, context))

    def _collate(self, items: Sequence[Any]) -> Any:
        return collate(items)

    def _is_plain_gather(self) -> bool:
        """Whether reading only indexes arrays into new tensors and runs none of the user's code.

        Such a read needs no seeding, and its result can be changed in place without a copy.
        """
        return False

    def _stored_rows(self) -> StoredRows | None:
        """The arrays that a plain gather reads, if each item is one row of them."""
        return None

    def _features(self) -> Features:
        """The names of the columns and classes, before any transform."""
        return Features()

    def _with_features(self, features: Features) -> DataSource:
        """The same items with the columns and classes of `features`. It is `self` if they are."""
        return self

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        """The classes that these items hold in one field."""
        return set()

    def _checksum(self, positions: Positions) -> str | None:
        """Of all that these items hold, where a fingerprint samples. None but for arrays."""
        return None

    def _identity(self) -> Hashable:
        """A value that is equal for two sources that hold the same items."""
        return id(self)

    def _origin_ids(self, roots: Roots) -> Positions:
        """A number for each item, which is equal only for copies of the same stored item.

        Each root source gets a range of ids when it is first met, and is added to `roots`.
        """
        last = next(reversed(roots.values()), None)
        next_id = 0 if last is None else last.first_id + len(last.source)
        root = roots.setdefault(self._identity(), RootSource(next_id, self))
        return np.arange(root.first_id, root.first_id + len(self))

    def _window_overlap(self) -> int | None:
        """How many later windows have time steps in common with each. None if not windows."""
        return None

    def _rows_of(self, positions: Positions) -> WindowRows | None:
        """The rows that these windows hold. None unless this is a root source of windows."""
        return None

    def _target_times(self) -> TargetTimes | None:
        """None unless the items are windows that know their times."""
        return None

    def _with_own_origins(self) -> DataSource:
        """These windows as releases cut them before series shared their origins, or `self`."""
        return self

    def _forecast_frame(self, positions: Positions, outputs: Outputs) -> Any:
        """A frame of these windows' series and times, with `outputs` as their predictions."""
        raise TypeError("to_frame needs windows from WindowDataset.from_frame, or a view of them")

    def _shard_layout(self) -> ShardLayout | None:
        return None

    def _viewed_source(self) -> DataSource:
        """The source behind a view. Anything else is its own source."""
        return self

    def _sources_for_splits(self, splits: Sequence[Positions], seed: int) -> Sequence[DataSource]:
        """The source that each split should read its positions from.

        This is the source itself, unless a `ZippedDataset` in it must divide its other datasets.
        """
        return [self] * len(splits)

    def _without_post_transforms(self) -> DataSource:
        """This source with no `post_transform` in its views. It is `self` if there was none."""
        return self

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        """A cheap hash of the items at `positions`. Costly reads happen only if `may_read`."""
        if not may_read:
            return digest(len(self))
        with seeded(0):
            return digest([len(self), self._items_at(sample_positions(positions, 4), None)])


class MultipartSource(DataSource, Generic[T]):
    """Parts laid end to end: the base of `ConcatSource` and `ShardedDataset`.

    A batch reads each part once, and then puts the items back in the order that was asked for.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *lengths])

    @abstractmethod
    def _part(self, number: int) -> DataSource: ...

    def __len__(self) -> int:
        return int(self._starts[-1])

    @final
    def read(self, indices: Sequence[int]) -> Sequence[T]:
        """The items at `indices`, in that order."""
        return self._items_at(self._as_positions(indices), None)

    def _part_numbers(self, positions: Positions) -> Positions:
        return np.searchsorted(self._starts, positions, "right") - 1

    def _group_by_part(self, positions: Positions) -> Iterator[tuple[int, Positions]]:
        """For each part that is needed: its number, and the entries of `positions` in it."""
        part_of = self._part_numbers(positions)
        order = np.argsort(part_of, kind="stable")
        numbers, firsts = np.unique(part_of[order], return_index=True)
        entries = dict(zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False))
        # Parts come in order of first use, so that a batch is done with the shards in the cache
        # before it loads others in their place.
        for number in numbers[np.argsort(order[firsts])].tolist():
            yield number, entries[number]

    def _read_parts(
        self, positions: Positions, read: Callable[[DataSource, Positions], Any]
    ) -> tuple[list[Any], Positions]:
        """What `read` gives for each part, and the index that restores the order asked for."""
        results = []
        inverse = np.empty(len(positions), np.int64)
        done = 0
        for number, entries in self._group_by_part(positions):
            results.append(read(self._part(number), positions[entries] - self._starts[number]))
            inverse[entries] = np.arange(done, done + len(entries))
            done += len(entries)
        return results, inverse

    def _items_at(self, positions: Positions, context: BatchContext | None) -> Sequence[Any]:
        results, inverse = self._read_parts(positions, lambda part, at: part._items_at(at, context))
        items = [item for result in results for item in result]
        return [items[index] for index in inverse.tolist()]

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        if len(positions) == 0 or not self._can_join_batches():
            return super()._batch_at(positions, context)
        batches, inverse = self._read_parts(positions, lambda part, at: part._batch_at(at, context))
        index = torch.from_numpy(inverse)
        return map_tensors(lambda tensor: tensor[index], join(batches))

    def _can_join_batches(self) -> bool:
        """Whether the parts' batches are plain tensors, which `torch.cat` can join."""
        return self._is_plain_gather()

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        def read(part: DataSource, in_part: Positions) -> Any:
            return column_values(part._field_at(field, in_part), f"field {field!r}")

        results, inverse = self._read_parts(positions, read)
        return np.concatenate(results or [[]])[inverse]

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        held, _ = self._read_parts(positions, lambda part, at: part._classes_at(field, at))
        return set().union(*held)


class ConcatSource(MultipartSource[Any]):
    """The source behind `a + b` and torch's `ConcatDataset`. Users only hold views of it."""

    def __init__(self, parts: Sequence[DataSource]) -> None:
        super().__init__([len(part) for part in parts])
        self._parts = list(parts)

    def followed_by(self, other: ConcatSource) -> ConcatSource:
        """The parts of both. No part is visited, or a long sum would take quadratic time."""
        total = ConcatSource([])
        total._parts = self._parts + other._parts
        total._starts = np.concatenate([self._starts, other._starts[1:] + len(self)])
        total._are_plain = self._are_plain and other._are_plain
        total._united = self._united.united(other._united, "these datasets")
        return total

    def __repr__(self) -> str:
        return f"a sum of {len(self._parts):,} datasets"

    def __getstate__(self) -> dict[str, Any]:
        # `_rows` would send memory maps whole.
        return {"_parts": self._parts, "_starts": self._starts, "_united": self._united}

    @cached_property
    def _are_plain(self) -> bool:
        return all(part._is_plain_gather() for part in self._parts)

    @cached_property
    def _united(self) -> Features:
        united = Features()
        for part in self._parts:
            united = united.united(part._features(), "these datasets")
        return united

    @cached_property
    def _aligned(self) -> dict[int, DataSource]:
        """The parts that have been read, with the columns and classes of the whole sum."""
        return {}

    @cached_property
    def _rows(self) -> list[StoredRows] | None:
        """Each part's arrays, if rows of any of them can be stacked into a batch."""
        parts = map(self._part, range(len(self._parts)))
        rows = [stored for part in parts if (stored := part._stored_rows())]
        return rows if len(rows) == len(self._parts) and can_stack(rows) else None

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        if self._are_plain and len(positions) > 1:
            part_of = self._part_numbers(positions)
            numbers = part_of.tolist()
            if len(set(numbers)) * _ROWS_PER_GATHER > len(numbers) and (rows := self._rows):
                in_part = positions - self._starts[part_of]
                return stack_rows([rows[number] for number in numbers], in_part.tolist())
        return super()._batch_at(positions, context)

    def _part(self, number: int) -> DataSource:
        if number not in self._aligned:
            self._aligned[number] = self._parts[number]._with_features(self._united)
        return self._aligned[number]

    def _with_parts(self, parts: Sequence[DataSource]) -> ConcatSource:
        if all(map(operator.is_, parts, self._parts)):
            return self
        other = ConcatSource(parts)
        other._united = self._united
        return other

    def _collate(self, items: Sequence[Any]) -> Any:
        # A batch mixes the parts' items, so no part's collate function or batch transform applies.
        return self._parts[0]._viewed_source()._collate(items)

    def _is_plain_gather(self) -> bool:
        return self._are_plain

    def _features(self) -> Features:
        return self._united

    def _with_features(self, features: Features) -> ConcatSource:
        own = [self._part(number) for number in range(len(self._parts))]
        parts = [part._with_features(features) for part in own]
        return self if all(map(operator.is_, parts, own)) else ConcatSource(parts)

    def _origin_ids(self, roots: Roots) -> Positions:
        return np.concatenate([part._origin_ids(roots) for part in self._parts])

    def _with_own_origins(self) -> ConcatSource:
        return self._with_parts([part._with_own_origins() for part in self._parts])

    def _forecast_frame(self, positions: Positions, outputs: Outputs) -> Any:
        frames, windows = [], []
        for number, entries in self._group_by_part(positions):
            in_part = positions[entries] - self._starts[number]
            own = {key: values[entries] for key, values in outputs.items()}
            frames.append(self._part(number)._forecast_frame(in_part, own))
            windows.append(np.repeat(entries, len(frames[-1]) // len(entries)))
        order = np.argsort(np.concatenate(windows), kind="stable")
        return take_rows(library_of(frames[0]).concat(frames), order)

    def _shard_layout(self) -> ShardLayout | None:
        shard_of_item = np.full(len(self), -1, np.int32)
        cache_sizes = []
        first_shard = 0
        for start, part in zip(self._starts, self._parts, strict=False):
            layout = part._shard_layout() if len(part) else None
            if layout is None:
                continue
            shards = layout.shard_of_item
            shard_of_item[start : start + len(part)] = np.where(
                shards < 0, -1, shards + first_shard
            )
            first_shard += int(shards.max()) + 1
            cache_sizes.append(layout.cache_size)
        return ShardLayout(shard_of_item, min(cache_sizes)) if cache_sizes else None

    def _sources_for_splits(self, splits: Sequence[Positions], seed: int) -> list[ConcatSource]:
        grouped = [(split, dict(self._group_by_part(split))) for split in splits]
        by_part = []
        for number, (start, part) in enumerate(zip(self._starts, self._parts, strict=False)):
            in_part = [split[entries.get(number, slice(0))] - start for split, entries in grouped]
            by_part.append(part._sources_for_splits(in_part, seed))
        return [self._with_parts(parts) for parts in zip(*by_part, strict=True)]

    def _without_post_transforms(self) -> ConcatSource:
        return self._with_parts([part._without_post_transforms() for part in self._parts])

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        of_parts, _ = self._read_parts(positions, lambda part, at: part._fingerprint(at, may_read))
        return digest(of_parts)

    def _checksum(self, positions: Positions) -> str:
        return digest(self._read_parts(positions, lambda part, at: part._checksum(at))[0])
