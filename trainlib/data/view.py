"""A choice of a source's items, and what is done to them on the way to a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainlib.arguments import overrides
from trainlib.data.base import BatchedDataset, Blocks, Place, Positions, Root
from trainlib.data.fingerprint import digest_positions
from trainlib.data.keys import field_of, scan
from trainlib.rng import fold_in, reseed, seeded
from trainlib.tree import private_copy

Function = Callable[[Any], Any]
# A per-item transform, and its results by position in the source if it is cached.
Stage = tuple[Function, dict[int, Any] | None]


class Request(NamedTuple):
    """One batch to read. It holds all that the result depends on, so any worker can serve it."""

    positions: Positions
    place: Place
    seed: int


class View(BatchedDataset[Any, Any]):
    """Views never nest: a view of a view is another view of the same source."""

    def __init__(self, source: BatchedDataset[Any, Any]) -> None:
        self._source = source
        self._chosen: Positions | None = None
        self._steps: tuple[Stage, ...] = ()
        self._collate_fn: Function | None = None
        self._batch_steps: tuple[Function, ...] = ()
        self.post_transform = source.post_transform

    def __len__(self) -> int:
        return len(self._source if self._chosen is None else self._chosen)

    def __repr__(self) -> str:
        return f"<{len(self)} items of a {type(self._source).__name__}>"

    def __getitem__(self, index: int | Request) -> Any:
        if not isinstance(index, Request):
            return super().__getitem__(index)
        with seeded(fold_in(index.seed, index.place.start)):
            return self._gather(index.positions, index.place)

    def read(self, indices: Sequence[int]) -> Sequence[Any]:
        return self._items(self._checked(indices), None)

    def read_field(self, field: int | str, indices: Sequence[int]) -> Any:
        return self._field(field, self._checked(indices))

    @property
    def indices(self) -> Positions:
        if self._chosen is None:
            return super().indices
        shown = self._chosen.view()
        shown.flags.writeable = False
        return shown

    def _view(self) -> View:
        return copy.copy(self)

    def _with(self, **changes: Any) -> View:
        view = self._view()
        vars(view).update({f"_{name}": value for name, value in changes.items()})
        return view

    def _over(self, source: BatchedDataset[Any, Any]) -> View:
        """This view of a variant of its source, whose items the caches no longer hold."""
        if source is self._source:
            return self._view()
        steps: list[Stage] = [(fn, None if cache is None else {}) for fn, cache in self._steps]
        return self._with(source=source, steps=tuple(steps))

    def _has_post(self) -> bool:
        return self.post_transform is not None or self._source._without_post() is not self._source

    def _with_post(self, transform: Function | None) -> View:
        view = self._over(self._source._without_post())
        view.post_transform = transform
        return view

    def _in_source(self, positions: Positions) -> Positions:
        return positions if self._chosen is None else self._chosen[positions]

    def _select(self, positions: Positions) -> View:
        return self._with(chosen=self._in_source(positions))

    def _select_apart(self, parts: Sequence[Positions], seed: int) -> tuple[View, ...]:
        chosen = [self._in_source(part) for part in parts]
        sources = self._source._apart(chosen, seed)
        return tuple(self._over(s)._with(chosen=c) for s, c in zip(sources, chosen, strict=True))

    def _transforms_items(self) -> bool:
        return bool(self._steps) or self.post_transform is not None

    def _plain(self) -> bool:
        return not self._transforms_items() and not self._batch_steps and self._collate_fn is None

    def _items(self, positions: Positions, place: Place | None) -> Sequence[Any]:
        in_source = self._in_source(positions)
        if self._plain():
            return self._source._items(in_source, place)
        items = self._transformed(in_source, place, len(self._steps))
        return items if self.post_transform is None else [self.post_transform(i) for i in items]

    def _transformed(
        self, in_source: Positions, place: Place | None, depth: int, for_cache: bool = False
    ) -> Sequence[Any]:
        """Items after the first `depth` transforms, as copies that the next may alter."""
        if depth == 0:
            items = self._source._items(in_source, place)
            return items if self._source._columnar() else [private_copy(item) for item in items]
        fn, cache = self._steps[depth - 1]
        if cache is None and not for_cache:
            return [fn(item) for item in self._transformed(in_source, place, depth - 1)]
        wanted = in_source.tolist()
        if cache is None:
            return self._seeded_by_item(wanted, depth)
        if missing := sorted({position for position in wanted if position not in cache}):
            with seeded(0):
                items = self._seeded_by_item(missing, depth)
            cache.update(zip(missing, map(private_copy, items), strict=True))
        return [private_copy(cache[position]) for position in wanted]

    def _seeded_by_item(self, in_source: list[int], depth: int) -> list[Any]:
        """Items to be cached, which must not depend on the worker or epoch that reads first."""
        fn, results = self._steps[depth - 1][0], []
        items = self._transformed(np.array(in_source), None, depth - 1, for_cache=True)
        for position, item in zip(in_source, items, strict=True):
            reseed(fold_in("cached", depth, position))
            results.append(fn(item))
        return results

    def _collate(self, items: Sequence[Any]) -> Any:
        collate = self._source._collate if self._collate_fn is None else self._collate_fn
        return self._finished(collate(items))

    def _finished(self, batch: Any) -> Any:
        for fn in self._batch_steps:
            batch = fn(batch)
        return batch

    def _gather(self, positions: Positions, place: Place | None) -> Any:
        if self._collate_fn is not None or self._transforms_items():
            return self._collate(self._items(positions, place))
        source, in_source = self._source, self._in_source(positions)
        if overrides(source, BatchedDataset, "batch"):
            batch = source.batch(in_source.tolist())
        else:
            batch = source._gather(in_source, place)
        if not self._batch_steps:
            return batch
        return self._finished(batch if source._columnar() else private_copy(batch))

    def _field(self, field: int | str, positions: Positions) -> Any:
        try:
            return self._source._field(field, self._in_source(positions))
        except ValueError:
            if not self._transforms_items():
                raise
        return scan(self, positions, lambda item: field_of(item, field))  # A transform adds it.

    def _columnar(self) -> bool:
        return self._plain() and self._source._columnar()

    def _numbering(self) -> dict[Any, list[Any]]:
        # A transform may renumber the classes.
        return {} if self._transforms_items() else self._source._numbering()

    def _origins(self, roots: dict[Hashable, Root]) -> Positions:
        origins = self._source._origins(roots)
        return origins if self._chosen is None else origins[self._chosen]

    def _blocks(self) -> tuple[Blocks, int] | None:
        found = self._source._blocks()
        if found is None or self._chosen is None:
            return found
        return found[0][self._chosen], found[1]

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        in_source = self._in_source(positions)
        return digest_positions(in_source) + self._source._fingerprint(in_source, may_read)
