"""Datasets made of parts laid end to end: `a + b`, and the base of `ShardedDataset`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, final

import numpy as np
import torch

from trainlib.data.base import BatchedDataset, Blocks, I, Place, Positions, Root
from trainlib.data.fingerprint import digest
from trainlib.data.frames import column_values
from trainlib.data.view import View
from trainlib.errors import listed
from trainlib.tree import join, map_tensors


class Parted(BatchedDataset[I, I]):
    """Reads each part once per batch, and puts the items back in the order asked."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *lengths])

    @abstractmethod
    def _part(self, number: int) -> BatchedDataset[Any, Any]: ...

    def __len__(self) -> int:
        return int(self._starts[-1])

    @final
    def read(self, indices: Sequence[int]) -> Sequence[I]:
        return self._items(self._checked(indices), None)

    def _route(self, positions: Positions) -> Iterator[tuple[int, Positions, Positions]]:
        """For each part touched: its number, the places in the batch, and the positions in it."""
        owners = np.searchsorted(self._starts, positions, "right") - 1
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        places = dict(zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False))
        # In order of first use: a batch finishes with the cached shards before it loads others.
        for number in numbers[np.argsort(order[firsts])].tolist():
            yield number, places[number], positions[places[number]] - self._starts[number]

    def _collect(
        self, positions: Positions, read: Callable[[BatchedDataset[Any, Any], Positions], Any]
    ) -> tuple[list[Any], Positions]:
        """What `read` gives for each part, and the index that restores the order asked."""
        results, back, done = [], np.empty(len(positions), np.int64), 0
        for number, places, inside in self._route(positions):
            results.append(read(self._part(number), inside))
            back[places] = np.arange(done, done + len(places))
            done += len(places)
        return results, back

    def _items(self, positions: Positions, place: Place | None) -> Sequence[Any]:
        results, back = self._collect(positions, lambda part, inside: part._items(inside, place))
        items = [item for result in results for item in result]
        return [items[index] for index in back.tolist()]

    def _gather(self, positions: Positions, place: Place | None) -> Any:
        if len(positions) == 0 or not self._gathers():
            return super()._gather(positions, place)
        results, back = self._collect(positions, lambda part, inside: part._gather(inside, place))
        index = torch.from_numpy(back)
        return map_tensors(lambda tensor: tensor[index], join(results))

    def _gathers(self) -> bool:
        """Whether the parts hold columns, so that their batches can be joined."""
        return self._columnar()

    def _field(self, field: int | str, positions: Positions) -> Any:
        def read(part: BatchedDataset[Any, Any], inside: Positions) -> Any:
            return column_values(part._field(field, inside), f"field {field!r}")

        results, back = self._collect(positions, read)
        return np.concatenate(results or [[]])[back]


class Joined(Parted[Any]):
    def __init__(self, parts: Sequence[View]) -> None:
        super().__init__([len(part) for part in parts])
        self._parts = list(parts)

    def _part(self, number: int) -> View:
        return self._parts[number]

    def _collate(self, items: Sequence[Any]) -> Any:
        return self._parts[0]._source._collate(items)

    def _columnar(self) -> bool:
        return all(part._columnar() for part in self._parts)

    def _numbering(self) -> dict[Any, list[Any]]:
        return {key: names for part in self._parts for key, names in part._numbering().items()}

    def _origins(self, roots: dict[Hashable, Root]) -> Positions:
        return np.concatenate([part._origins(roots) for part in self._parts])

    def _blocks(self) -> tuple[Blocks, int] | None:
        blocks, rooms, first = np.full(len(self), -1, np.int32), [], 0
        for start, part in zip(self._starts, self._parts, strict=False):
            if len(part) and (found := part._blocks()):
                blocks[start : start + len(part)] = np.where(found[0] < 0, -1, found[0] + first)
                first += int(found[0].max()) + 1
                rooms.append(found[1])
        return (blocks, min(rooms)) if rooms else None

    def _apart(self, parts: Sequence[Positions], seed: int) -> Sequence[Joined]:
        columns = []
        for start, view in zip(self._starts, self._parts, strict=False):
            inside = [p[(p >= start) & (p < start + len(view))] - start for p in parts]
            sources = view._source._apart([view._in_source(each) for each in inside], seed)
            columns.append([view if s is view._source else view._over(s) for s in sources])
        rows = [list(row) for row in zip(*columns, strict=True)]
        return [self if row == self._parts else Joined(row) for row in rows]

    def _without_post(self) -> Joined:
        if not any(part._has_post() for part in self._parts):
            return self
        return Joined([part._with_post(None) for part in self._parts])

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        marks, _ = self._collect(positions, lambda part, at: part._fingerprint(at, may_read))
        return digest(marks)


def joined(left: BatchedDataset[Any, Any], right: object) -> View:
    """`left + right`. Each keeps its per-item transforms; they must make batches alike."""
    if not isinstance(right, BatchedDataset):
        raise TypeError(f"cannot add a {type(right).__name__}; wrap it in a SequenceDataset")
    one, other = left._view(), right._view()
    if (one._collate_fn, one._batch_steps) != (other._collate_fn, other._batch_steps):
        raise ValueError(
            "these datasets have different collate functions or batch transforms, and a batch "
            "will mix their items; add them first, then call with_collate or with_batch_transform"
        )
    check_numbering(one._numbering(), other._numbering(), "these datasets")
    if one._columnar() and other._columnar() and len(one) and len(other):
        first, second = (_layout(view.batch([0])) for view in (one, other))
        if first != second:
            raise ValueError(
                f"these datasets' items differ in their fields or in those fields' dimensions, "
                f"{first} and {second}; give both the same fields"
            )
    parts: list[View] = []
    for view in (one, other):
        bare = view._with(collate_fn=None, batch_steps=())
        whole = bare._chosen is None and not bare._transforms_items()
        # Flattened, so that a long sum does not become a deep tree.
        parts += bare._source._parts if whole and isinstance(bare._source, Joined) else [bare]
    return View(Joined(parts))._with(collate_fn=one._collate_fn, batch_steps=one._batch_steps)


def check_numbering(one: dict[Any, list[Any]], other: dict[Any, list[Any]], what: str) -> None:
    for field in one.keys() & other.keys():
        if one[field] != other[field]:
            raise ValueError(
                f"{what} number the classes of field {field!r} differently, [{listed(one[field])}] "
                f"and [{listed(other[field])}]; give both the same from_frame(..., classes=...)"
            )


def _layout(batch: Any) -> Any:
    return map_tensors(lambda tensor: tensor.ndim - 1, batch)
