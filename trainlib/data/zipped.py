"""`ZippedDataset`: several sources in one batch."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any, final, overload

import numpy as np
from torch.utils.data import Dataset
from typing_extensions import TypeVar

from trainlib.data.base import BatchedDataset, Blocks, Place, Positions, Root
from trainlib.data.fingerprint import digest
from trainlib.data.order import order_of
from trainlib.data.sequence import adopted
from trainlib.data.view import View
from trainlib.errors import check_count
from trainlib.rng import fold_in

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
        self._parts = [adopted(dataset)._view() for dataset in datasets]
        ratios = [1] * len(datasets) if ratios is None else ratios
        self._ratios = [check_count("each ratio", ratio) for ratio in ratios]
        if len(ratios) != len(datasets):
            raise ValueError(f"ratios has {len(ratios)} entries for {len(datasets)} datasets")
        for number, part in enumerate(self._parts):
            if len(part) == 0:
                raise ValueError(f"dataset {number} of the ZippedDataset is empty")
        self._orders: dict[int, tuple[tuple[int | None, int], Positions]] = {}

    def __len__(self) -> int:
        return len(self._parts[0])

    @final
    def read(self, indices: Sequence[int]) -> Sequence[tuple[Any, ...]]:
        return self._items(self._checked(indices), None)

    def _drawn(
        self, number: int, positions: Positions, place: Place | None
    ) -> tuple[Positions, Positions]:
        """The positions in one dataset that go with a batch, and how many go with each item."""
        if number == 0:
            return positions, np.ones(len(positions), np.int64)
        at = positions if place is None else place.start + np.arange(len(positions))
        starts = at * self._ratios[number] // self._ratios[0]
        counts = (at + 1) * self._ratios[number] // self._ratios[0] - starts
        counts[:1] += counts.sum() == 0  # A short batch still needs something of each dataset.
        served = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        turns, drawn = np.divmod(served, len(self._parts[number]))
        if place is not None and place.seed is not None:
            for turn in np.unique(turns).tolist():
                drawn[turns == turn] = self._order(number, place.seed, turn)[drawn[turns == turn]]
        return drawn, counts

    def _order(self, number: int, seed: int, turn: int) -> Positions:
        if number not in self._orders or self._orders[number][0] != (seed, turn):
            order = order_of(self._parts[number], fold_in(seed, "zipped", number), turn)
            self._orders[number] = ((seed, turn), order)
        return self._orders[number][1]

    def _items(self, positions: Positions, place: Place | None) -> Sequence[Any]:
        columns = []
        for number, part in enumerate(self._parts):
            drawn, counts = self._drawn(number, positions, place)
            items = list(part._items(drawn, None))
            if self._ratios[number] != self._ratios[0]:
                ends = np.cumsum(counts)
                items = [items[end - count : end] for end, count in zip(ends, counts, strict=True)]
            columns.append(items)
        return list(zip(*columns, strict=True))

    def _collate(self, items: Sequence[Any]) -> Any:
        columns = zip(self._parts, self._ratios, zip(*items, strict=True), strict=True)
        return tuple(
            part._collate(column if ratio == self._ratios[0] else [i for c in column for i in c])
            for part, ratio, column in columns
        )

    def _gather(self, positions: Positions, place: Place | None) -> Any:
        return tuple(
            part._gather(self._drawn(number, positions, place)[0], None)
            for number, part in enumerate(self._parts)
        )

    def _field(self, field: int | str, positions: Positions) -> Any:
        return self._parts[0]._field(field, positions)

    def _columnar(self) -> bool:
        # With other ratios, the rows of a batch are not its items.
        return len(set(self._ratios)) == 1 and all(part._columnar() for part in self._parts)

    def _origins(self, roots: dict[Hashable, Root]) -> Positions:
        return self._parts[0]._origins(roots)

    def _blocks(self) -> tuple[Blocks, int] | None:
        return self._parts[0]._blocks()

    def _of(self, parts: Sequence[View]) -> ZippedDataset[B]:
        other = copy.copy(self)
        other._parts, other._orders = list(parts), {}
        return other

    def _without_post(self) -> ZippedDataset[B]:
        if not any(part._has_post() for part in self._parts):
            return self
        return self._of([part._with_post(None) for part in self._parts])

    def _apart(self, parts: Sequence[Positions], seed: int) -> Sequence[ZippedDataset[B]]:
        """Divide the other datasets too. An item that several hold goes to one side in all."""
        shares = np.array([len(part) for part in parts]) / max(1, sum(map(len, parts)))
        if not shares.any():
            return [self] * len(parts)
        roots: dict[Hashable, Root] = {}
        origins = [part._origins(roots) for part in self._parts]
        side_of = np.full(max(each.max() for each in origins) + 1, -1)
        side_of[origins[0]] = len(parts)  # What the first drops in a gap, the others drop too.
        for side, part in enumerate(parts):
            side_of[origins[0][part]] = side
        columns = [[self._parts[0]] * len(parts)]
        for number, (other, own) in enumerate(zip(self._parts[1:], origins[1:], strict=True), 1):
            free = np.flatnonzero(side_of[own] < 0)
            if free.size < np.count_nonzero(shares):
                side_of[own[free]] = shares.argmax()
            else:
                side_of[own[free]] = len(parts)
                for side, piece in enumerate(other.subset(free).split(shares.tolist(), seed=seed)):
                    side_of[piece._origins(roots)] = side
            pieces = [other._select(np.flatnonzero(side_of[own] == s)) for s in range(len(parts))]
            if any(share and not len(piece) for share, piece in zip(shares, pieces, strict=True)):
                raise ValueError(
                    f"dataset {number} of the ZippedDataset has no item left for one part; "
                    "split the datasets first, then zip the parts"
                )
            columns.append(pieces)
        return [self._of(row) for row in zip(*columns, strict=True)]

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        others = [part._fingerprint(np.arange(len(part)), may_read) for part in self._parts[1:]]
        return digest([self._parts[0]._fingerprint(positions, may_read), others, self._ratios])
