"""`ZippedDataset`: several datasets combined side by side in one batch.

Datasets combined end to end, as in `a + b`, are a `ConcatSource` in `source.py`.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, final, overload

import numpy as np
from torch.utils.data import Dataset
from typing_extensions import TypeVar

from trainlib.data.dataset import BatchedDataset, DatasetView
from trainlib.data.fingerprint import digest
from trainlib.data.order import epoch_order
from trainlib.data.sequence import as_view
from trainlib.data.source import BatchContext, Positions, Roots, ShardLayout
from trainlib.data.tables.features import Features
from trainlib.errors import check_count
from trainlib.utils.rng import fold_in

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
B = TypeVar("B", default=tuple[Any, ...])


class ZippedDataset(BatchedDataset[Any, B]):
    """A batch is a tuple with one batch from each dataset.

    The first dataset sets the length, the batch size and the keys of a split. The others cycle,
    each in its own order, and a split divides them too.

    Args:
        datasets: Two or more. Each keeps its own transforms and collate function.
        ratios: Relative batch sizes: `(1, 7)` draws seven of the second for one of the first.
            In a single item, a dataset whose ratio is not the first's appears as a list.
    """

    @overload
    def __init__(
        self: ZippedDataset[tuple[T, U]],
        a: BatchedDataset[Any, T],
        b: BatchedDataset[Any, U],
        /,
        *,
        ratios: Sequence[int] | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: ZippedDataset[tuple[T, U, V]],
        a: BatchedDataset[Any, T],
        b: BatchedDataset[Any, U],
        c: BatchedDataset[Any, V],
        /,
        *,
        ratios: Sequence[int] | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: ZippedDataset[tuple[Any, ...]],
        *datasets: Dataset[Any],
        ratios: Sequence[int] | None = None,
    ) -> None: ...
    def __init__(self, *datasets: Dataset[Any], ratios: Sequence[int] | None = None) -> None:
        if len(datasets) < 2:
            raise ValueError(f"ZippedDataset needs at least two datasets, not {len(datasets)}")
        self._parts = [as_view(dataset) for dataset in datasets]
        for number, part in enumerate(self._parts[1:], 1):
            # Their classes stay as they are, since each dataset may be for a task of its own.
            if own := part._features():
                self._parts[number] = part._with_features(self._features().shared_with(own))
        ratios = [1] * len(datasets) if ratios is None else ratios
        self._ratios = [check_count("each ratio", ratio) for ratio in ratios]
        if len(ratios) != len(datasets):
            raise ValueError(f"ratios has {len(ratios)} entries for {len(datasets)} datasets")
        for number, part in enumerate(self._parts):
            if len(part) == 0:
                raise ValueError(f"dataset {number} of the ZippedDataset is empty")
        # Each dataset's latest shuffled order, after the seed and cycle that it was made for.
        self._orders: dict[int, tuple[tuple[int | None, int], Positions]] = {}

    def __len__(self) -> int:
        return len(self._parts[0])

    def _details(self) -> str:
        lengths = " and ".join(f"{len(part):,}" for part in self._parts)
        return f": {lengths} items, drawn {':'.join(map(str, self._ratios))}"

    @final
    def read(self, indices: Sequence[int]) -> Sequence[tuple[Any, ...]]:
        return self._items_at(self._as_positions(indices), None)

    def _draw(
        self, number: int, positions: Positions, context: BatchContext | None
    ) -> tuple[Positions, Positions]:
        """The positions in one dataset that go with a batch, and how many go with each item.

        In a loader, the other datasets are endless streams that advance with the items served.
        Outside one, they follow the positions in the first dataset.
        """
        if number == 0:
            return positions, np.ones(len(positions), np.int64)
        served = positions if context is None else context.items_before + np.arange(len(positions))
        starts = served * self._ratios[number] // self._ratios[0]
        counts = (served + 1) * self._ratios[number] // self._ratios[0] - starts
        if counts.sum() == 0:
            counts[:1] = 1  # A short batch still needs something of each dataset.
        in_stream = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        cycles, drawn = np.divmod(in_stream, len(self._parts[number]))
        if context is not None and context.shuffle_seed is not None:
            for cycle in np.unique(cycles).tolist():
                order = self._order(number, context.shuffle_seed, cycle)
                in_cycle = cycles == cycle
                drawn[in_cycle] = order[drawn[in_cycle]]
        return drawn, counts

    def _order(self, number: int, seed: int, cycle: int) -> Positions:
        """The shuffled order of one cycle through one dataset."""
        if number not in self._orders or self._orders[number][0] != (seed, cycle):
            order = epoch_order(self._parts[number], fold_in(seed, "zipped", number), cycle)
            self._orders[number] = ((seed, cycle), order)
        return self._orders[number][1]

    def _items_at(self, positions: Positions, context: BatchContext | None) -> Sequence[Any]:
        by_part = []
        for number, part in enumerate(self._parts):
            drawn, counts = self._draw(number, positions, context)
            items = list(part._items_at(drawn, None))
            if self._ratios[number] != self._ratios[0]:
                ends = np.cumsum(counts)
                items = [items[end - count : end] for end, count in zip(ends, counts, strict=True)]
            by_part.append(items)
        return list(zip(*by_part, strict=True))

    def _collate(self, items: Sequence[Any]) -> Any:
        batches = []
        by_part = zip(*items, strict=True)
        for part, ratio, entries in zip(self._parts, self._ratios, by_part, strict=True):
            if ratio == self._ratios[0]:
                batches.append(part._collate(entries))
            else:
                batches.append(part._collate([item for entry in entries for item in entry]))
        return tuple(batches)

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        batches = []
        for number, part in enumerate(self._parts):
            drawn, _ = self._draw(number, positions, context)
            batches.append(part._batch_at(drawn, None))
        return tuple(batches)

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        return self._parts[0]._field_at(field, positions)

    def _is_plain_gather(self) -> bool:
        # With unequal ratios, a batch's tensors do not have one row for each item.
        return len(set(self._ratios)) == 1 and all(part._is_plain_gather() for part in self._parts)

    def _keys(self, number: int) -> dict[Any, Any]:
        """Map one dataset's fields to keys of the whole. The first's keep theirs, as in a split."""
        own = self._parts[number]._features()
        return {key: f"{number}/{key}" if number else key for key in own.columns | own.classes}

    def _features(self) -> Features:
        united = Features()
        for number, part in enumerate(self._parts):
            united = united.united(part._features().with_keys(self._keys(number)), "these datasets")
        return united

    def _with_features(self, features: Features) -> ZippedDataset[B]:
        parts = []
        for number, part in enumerate(self._parts):
            own_keys = {key: own for own, key in self._keys(number).items()}
            parts.append(part._with_features(features.with_keys(own_keys)))
        return self._with_parts(parts)

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        for number, part in enumerate(self._parts):
            for own, key in self._keys(number).items():
                if key == field:
                    return part._classes_at(own, np.arange(len(part)) if number else positions)
        return set()

    def _origin_ids(self, roots: Roots) -> Positions:
        return self._parts[0]._origin_ids(roots)

    def _shard_layout(self) -> ShardLayout | None:
        return self._parts[0]._shard_layout()

    def _with_parts(self, parts: Sequence[DatasetView]) -> ZippedDataset[B]:
        if all(new is old for new, old in zip(parts, self._parts, strict=True)):
            return self
        other = copy.copy(self)
        other._parts = list(parts)
        other._orders = {}
        return other

    def _without_post_transforms(self) -> ZippedDataset[B]:
        return self._with_parts([part._without_post_transforms() for part in self._parts])

    def _sources_for_splits(self, splits: Sequence[Positions], seed: int) -> list[ZippedDataset[B]]:
        """Divide the other datasets too. An item that several hold goes to one split in all."""
        sizes = np.array([len(split) for split in splits])
        if not sizes.any():
            return [self] * len(splits)
        fractions = sizes / sizes.sum()
        unassigned, dropped = -1, len(splits)
        roots: Roots = {}
        ids_by_part = [part._origin_ids(roots) for part in self._parts]
        split_of_id = np.full(max(ids.max() for ids in ids_by_part) + 1, unassigned)
        # Items that the first dataset drops in a gap are dropped from the others too.
        split_of_id[ids_by_part[0]] = dropped
        for index, split in enumerate(splits):
            split_of_id[ids_by_part[0][split]] = index

        by_part = [[self._parts[0]] * len(splits)]
        for number in range(1, len(self._parts)):
            part, ids = self._parts[number], ids_by_part[number]
            free = np.flatnonzero(split_of_id[ids] == unassigned)
            if free.size < np.count_nonzero(fractions):
                split_of_id[ids[free]] = fractions.argmax()
            else:
                split_of_id[ids[free]] = dropped
                for index, own in enumerate(part.subset(free).split(fractions.tolist(), seed=seed)):
                    split_of_id[own._origin_ids(roots)] = index
            split_of_item = split_of_id[ids]
            views = [part._select(np.flatnonzero(split_of_item == i)) for i in range(len(splits))]
            if any(size and len(view) == 0 for size, view in zip(sizes, views, strict=True)):
                raise ValueError(
                    f"dataset {number} of the ZippedDataset has no item left for one part; "
                    "split the datasets first, then zip the parts"
                )
            by_part.append(views)
        return [self._with_parts(parts) for parts in zip(*by_part, strict=True)]

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        others = [part._fingerprint(np.arange(len(part)), may_read) for part in self._parts[1:]]
        return digest([self._parts[0]._fingerprint(positions, may_read), others, self._ratios])

    def _checksum(self, positions: Positions) -> str:
        others = [part._checksum(np.arange(len(part))) for part in self._parts[1:]]
        return digest([self._parts[0]._checksum(positions), others])
