"""`BatchedDataset`, the base of every dataset, and the views that its methods return."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import TypeVar

from trainlib.data.collation.rows import StoredRows
from trainlib.data.fingerprint import digest_positions
from trainlib.data.source import (
    BatchContext,
    ConcatSource,
    DataSource,
    Indices,
    Outputs,
    Positions,
    Roots,
    ShardLayout,
)
from trainlib.data.splitting.split import Key, Splitter, balanced_positions, field_of, scan_items
from trainlib.data.tables.features import Features
from trainlib.data.transforms import Transform, TransformChain, read_transformed, with_empty_caches
from trainlib.errors import check_callable
from trainlib.utils.rng import fold_in, seeded
from trainlib.utils.text import printable
from trainlib.utils.tree import map_tensors, private_copy, widened

I = TypeVar("I", default=Any)
B = TypeVar("B", default=I)
T = TypeVar("T")
U = TypeVar("U")


class BatchedDataset(Dataset[I], DataSource, ABC, Generic[I, B]):
    """A map-style dataset of items `I` that reads many at once and hands out batches `B`.

    A subclass gives `__len__` and `read`. Every other method returns a light view and leaves its
    parent alone.

    A *key* (`stratify`, `groups`, `by`) is a field's index or name, a function of the item, an
    array with one value per item, or a list of such keys.

    Attributes:
        post_transform: One more per-item transform, applied last. Assigning it changes this
            dataset alone. `train_transform` and `val_transform` replace it.
    """

    post_transform: Transform[I] | None = None

    if TYPE_CHECKING:  # Not at run time, where a subclass may have its own by these names.
        classes: Any
        columns: Any

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Sequence[I]:
        """The items at `indices`, in that order."""

    def read_field(self, field: int | str, indices: Sequence[int]) -> Any:
        """One field's values at `indices`, before any transform.

        Splitting and balancing read keys through this. Override it if your source can give a
        label without decoding the item.
        """
        return scan_items(self, np.asarray(indices), lambda item: field_of(item, field))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} items{printable(self._details())}>"

    def _details(self) -> str:
        """What its repr says after the number of items."""
        return ""

    def __getitem__(self, index: int) -> I:
        item: I = self._view()._items_at(self._as_positions([index]), None)[0]
        return item

    def __getitems__(self, indices: Indices) -> list[I]:
        """Many items in one read, which is how a plain `DataLoader` asks for a batch."""
        return list(self._view()._items_at(self._as_positions(indices), None))

    def batch(self, indices: Indices) -> B:
        """The items at `indices`, transformed and collated."""
        positions = self._as_positions(indices)
        source = self if self.post_transform is None else self._view()
        batch: B = source._batch_at(positions, None)
        return batch

    @property
    def indices(self) -> Positions:
        """The position in the source of each item."""
        return np.arange(len(self))

    def subset(self, indices: Indices) -> BatchedDataset[I, B]:
        """The items at `indices`, or where a boolean mask is true."""
        return self._view()._select(self._as_positions(indices))

    def split(
        self,
        fracs: Sequence[float],
        *,
        stratify: Key | None = None,
        groups: Key | None = None,
        shuffle: bool = True,
        gap: int = 0,
        seed: int = 0,
    ) -> tuple[BatchedDataset[I, B], ...]:
        """Disjoint views that cover the data, less any gap. Copies of an item stay together.

        Args:
            fracs: Each part's fraction of the items; they sum to 1.
            stratify: A key whose classes are divided in proportion.
            groups: A key whose groups are never divided.
            shuffle: False cuts the data in order.
            gap: Items dropped between neighbouring parts; needs `shuffle=False`.
            seed: The only source of the split's randomness.
        """

        def divide(view: DatasetView) -> list[list[Positions]]:
            return [Splitter(view, stratify, groups, shuffle, gap, seed).split(fracs)]

        return self._view()._divided(divide, seed)[0]

    def kfold(
        self,
        k: int,
        *,
        stratify: Key | None = None,
        groups: Key | None = None,
        shuffle: bool = True,
        gap: int = 0,
        seed: int = 0,
        test_length: int | None = None,
    ) -> list[tuple[BatchedDataset[I, B], BatchedDataset[I, B]]]:
        """`k` pairs of `(train, val)`, with the options of `split`.

        Args:
            test_length: For windows, validate on the last `k` blocks of so many times. A fold's
                validation windows have all their targets in its block.
        """

        def divide(view: DatasetView) -> Iterable[Sequence[Positions]]:
            return Splitter(view, stratify, groups, shuffle, gap, seed).folds(k, test_length)

        return [(train, val) for train, val in self._view()._divided(divide, seed)]

    def to_frame(self, outputs: Tensor | ArrayLike | Mapping[str, Tensor | ArrayLike]) -> Any:
        """For windows from a frame, put what `predict` gave for them in a frame of that library.

        It has a row for each window and time of its horizon, with the series' columns, the time
        column, `origin` (the last time of the lookback), `prediction`, and `target` if it is known.
        Several targets give columns such as `prediction_units`.

        Args:
            outputs: Of shape `(windows, horizon)`, with a further axis for several targets. A last
                axis of quantiles or classes gives `prediction_0` and so on. The keys of a dict of
                such outputs take the place of `prediction`.
        """
        arrays = {}
        for key, each in (
            outputs if isinstance(outputs, Mapping) else {"prediction": outputs}
        ).items():
            if isinstance(each, Mapping | tuple):
                raise TypeError(
                    f"outputs has a {type(each).__name__}; pass one tensor, or a dict of tensors"
                )
            values = widened(each).numpy(force=True) if isinstance(each, Tensor) else each
            arrays[str(key)] = values = np.asarray(values)
            if len(self) == 0 or values.shape[:1] != (len(self),):
                raise ValueError(
                    f"{key} has the shape {values.shape}, for {len(self)} windows; call to_frame "
                    "on the very view that was given to predict"
                )
        return self._forecast_frame(np.arange(len(self)), arrays)

    def balance(
        self,
        by: Key,
        *,
        strategy: Literal["oversample", "undersample"] = "oversample",
        min_size: int | None = None,
        max_size: int | None = None,
        seed: int = 0,
    ) -> BatchedDataset[I, B]:
        """Bring every class to the size of the largest, or with "undersample" the smallest.

        That size is held within `min_size` and `max_size`: a smaller class is repeated to reach
        it, and a larger one is cut.
        """
        view = self._view()
        return view._select(balanced_positions(view, by, strategy, min_size, max_size, seed))

    @overload
    def with_transform(
        self: BatchedDataset[T, T], fn: Callable[[T], U], *, cache: bool = False
    ) -> BatchedDataset[U, U]: ...
    @overload
    def with_transform(
        self, fn: Callable[[I], I], *, cache: bool = False
    ) -> BatchedDataset[I, B]: ...
    def with_transform(
        self, fn: Callable[[Any], Any], *, cache: bool = False
    ) -> BatchedDataset[Any, Any]:
        """Apply `fn` to each item: on every read, or with `cache` only on the first."""
        check_callable("a transform", fn)
        view = self._view()
        return view._with(transforms=(*view._transforms, (fn, {} if cache else None)))

    def with_batch_transform(self, fn: Callable[[B], U]) -> BatchedDataset[I, U]:
        """Apply `fn` to each batch, so that augmentation stays vectorised."""
        check_callable("a batch transform", fn)
        view = self._view()
        return view._with(batch_transforms=(*view._batch_transforms, fn))

    def with_collate(self, fn: Callable[[Sequence[I]], U]) -> BatchedDataset[I, U]:
        """Make batches with `fn` in place of stacking."""
        check_callable("a collate function", fn)
        return self._view()._with(collate_fn=fn)

    def __add__(self, other: BatchedDataset[I, B]) -> BatchedDataset[I, B]:  # type: ignore[override]
        """This dataset's items, then the other's."""
        if not isinstance(other, BatchedDataset):
            raise TypeError(f"cannot add a {type(other).__name__}; wrap it in a SequenceDataset")
        return _concatenate(self._view(), other._view())

    def __radd__(self, other: Literal[0]) -> BatchedDataset[I, B]:
        """`sum(datasets)` starts from 0."""
        return self._view() if isinstance(other, int) and other == 0 else NotImplemented

    def _view(self) -> DatasetView:
        """A new view of all the items, which the caller may change."""
        return DatasetView(self, self.post_transform)

    def _items_at(self, positions: Positions, context: BatchContext | None) -> Sequence[Any]:
        items = self.read(positions.tolist())
        if len(items) != len(positions):
            raise ValueError(
                f"{type(self).__name__}.read gave {len(items)} items for {len(positions)} indices"
            )
        return items

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        return self.read_field(field, positions.tolist())


class BatchRequest(NamedTuple):
    """One batch to read. It holds all that the result depends on, so any worker can serve it."""

    positions: Positions
    context: BatchContext
    seed: int


class DatasetView(BatchedDataset[Any, Any]):
    """A selection of a source's items, and what is done to them on the way to a batch.

    Views never nest: a view of a view is another view of the same source.
    """

    def __init__(self, source: DataSource, post_transform: Transform[Any] | None = None) -> None:
        self._source = source
        self._selected: Positions | None = None  # None selects every item.
        self._selected_of_own_origins: Positions | None = None
        self._transforms: TransformChain = ()
        self._collate_fn: Callable[[Any], Any] | None = None
        self._batch_transforms: tuple[Callable[[Any], Any], ...] = ()
        self.post_transform = post_transform

    def __len__(self) -> int:
        return len(self._source if self._selected is None else self._selected)

    def __repr__(self) -> str:
        steps = {
            "a transform": self._transforms_items(),
            "a collate function": self._collate_fn is not None,
            "a batch transform": self._batch_transforms,
        }
        additions = " and ".join(name for name, is_present in steps.items() if is_present)
        return f"<{len(self):,} items of {self._source!r}{additions and f', with {additions}'}>"

    # Cached, and so no bar to a script that assigns these to a view.

    @cached_property
    def classes(self) -> Any:
        """Those of the source, before any transform."""
        own = getattr(self._source, "classes", None)
        return copy.deepcopy(self._features().classes) if own is None else own

    @cached_property
    def columns(self) -> Any:
        own = getattr(self._source, "columns", None)
        return copy.deepcopy(self._features().columns) if own is None else own

    def __getitem__(self, index: int | BatchRequest) -> Any:
        """One item, or for a loader's request a whole batch, read under the request's seed."""
        if not isinstance(index, BatchRequest):
            return super().__getitem__(index)
        with seeded(fold_in(index.seed, index.context.items_before)):
            return self._batch_at(index.positions, index.context)

    def read(self, indices: Sequence[int]) -> Sequence[Any]:
        return self._items_at(self._as_positions(indices), None)

    def read_field(self, field: int | str, indices: Sequence[int]) -> Any:
        return self._field_at(field, self._as_positions(indices))

    @property
    def indices(self) -> Positions:
        if self._selected is None:
            return super().indices
        read_only = self._selected.view()
        read_only.flags.writeable = False
        return read_only

    def _view(self) -> DatasetView:
        return copy.copy(self)

    def _with(self, **changes: Any) -> DatasetView:
        """A copy with some private attributes replaced, named without their underscore."""
        view = self._view()
        vars(view).update({f"_{name}": value for name, value in changes.items()})
        return view

    def _with_source(self, source: DataSource) -> DatasetView:
        """This view of a variant of its source, whose items may differ from the cached ones."""
        if source is self._source:
            return self
        return self._with(source=source, transforms=with_empty_caches(self._transforms))

    def _with_post_transform(self, transform: Transform[Any]) -> DatasetView:
        """A copy in which `transform` replaces every `post_transform`, the parts' included."""
        view = self._without_post_transforms()._view()
        view.post_transform = transform
        return view

    def _without_post_transforms(self) -> DatasetView:
        view = self._with_source(self._source._without_post_transforms())
        if view.post_transform is not None:
            view = view._view()
            view.post_transform = None
        return view

    def _select(self, positions: Positions) -> DatasetView:
        return self._with(selected=self._in_source(positions), selected_of_own_origins=None)

    def _divided(
        self, divide: Callable[[DatasetView], Iterable[Sequence[Positions]]], seed: int
    ) -> list[tuple[DatasetView, ...]]:
        """The views of each split that `divide` gives. They also know an older session's parts."""
        results = [self._select_splits(splits, seed) for splits in divide(self)]
        if (older := self._with_own_origins()) is not self:
            with suppress(ValueError):  # Then no session was trained on those parts.
                for view, split in zip(chain(*results), chain(*divide(older)), strict=True):
                    view._selected_of_own_origins = older._in_source(split)
        return results

    def _with_own_origins(self) -> DatasetView:
        if self._selected is not None and self._selected_of_own_origins is None:
            return self
        view = self._with_source(self._source._with_own_origins())
        return self if view is self else view._with(selected=self._selected_of_own_origins)

    def _splitter(self, how: Mapping[str, Any], legacy_split: bool) -> Splitter:
        """`how` holds keywords of `split`. `legacy_split` cuts the data as release 0.1.0 did."""
        defaults = {"stratify": None, "groups": None, "shuffle": True, "gap": 0, "seed": 0}
        return Splitter(self, **{**defaults, **how}, legacy_split=legacy_split)

    def _select_splits(self, splits: Sequence[Positions], seed: int) -> tuple[DatasetView, ...]:
        views = self._sources_for_splits(splits, seed)
        return tuple(view._select(split) for view, split in zip(views, splits, strict=True))

    def _sources_for_splits(self, splits: Sequence[Positions], seed: int) -> list[DatasetView]:
        sources = self._source._sources_for_splits([self._in_source(s) for s in splits], seed)
        return [self._with_source(source) for source in sources]

    def _in_source(self, positions: Positions) -> Positions:
        return positions if self._selected is None else self._selected[positions]

    def _transforms_items(self) -> bool:
        return bool(self._transforms) or self.post_transform is not None

    def _only_selects(self) -> bool:
        return (
            not self._transforms_items() and not self._batch_transforms and self._collate_fn is None
        )

    def _items_at(self, positions: Positions, context: BatchContext | None) -> Sequence[Any]:
        in_source = self._in_source(positions)
        if self._only_selects():
            return self._source._items_at(in_source, context)
        items = read_transformed(self._source, self._transforms, in_source, context)
        if self.post_transform is None:
            return items
        return [self.post_transform(item) for item in items]

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        # This runs on every training step, so it tests attributes rather than calling methods.
        if self._transforms or self.post_transform is not None or self._collate_fn is not None:
            return self._collate(self._items_at(positions, context))
        source = self._source
        in_source = positions if self._selected is None else self._selected[positions]
        method = getattr(source, "batch", None)
        if method is None or getattr(method, "__func__", None) is BatchedDataset.batch:
            batch = source._batch_at(in_source, context)
        else:
            batch = method(in_source.tolist())  # The user's dataset overrides `batch`.
        if not self._batch_transforms:
            return batch
        return self._transform_batch(batch if source._is_plain_gather() else private_copy(batch))

    def _collate(self, items: Sequence[Any]) -> Any:
        collate = self._source._collate if self._collate_fn is None else self._collate_fn
        return self._transform_batch(collate(items))

    def _transform_batch(self, batch: Any) -> Any:
        for transform in self._batch_transforms:
            batch = transform(batch)
        return batch

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        try:
            return self._source._field_at(field, self._in_source(positions))
        except ValueError:
            if not self._transforms_items():
                raise
        # The source lacks the field, but a transform may add it.
        return scan_items(self, positions, lambda item: field_of(item, field))

    def _is_plain_gather(self) -> bool:
        return self._only_selects() and self._source._is_plain_gather()

    def _stored_rows(self) -> StoredRows | None:
        rows = self._source._stored_rows()
        return None if rows is None else rows._replace(chosen=self._selected)

    def _features(self) -> Features:
        return self._source._features()

    def _with_features(self, features: Features) -> DatasetView:
        return self._with_source(self._source._with_features(features))

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        return self._source._classes_at(field, self._in_source(positions))

    def _origin_ids(self, roots: Roots) -> Positions:
        ids = self._source._origin_ids(roots)
        return ids if self._selected is None else ids[self._selected]

    def _forecast_frame(self, positions: Positions, outputs: Outputs) -> Any:
        return self._source._forecast_frame(self._in_source(positions), outputs)

    def _shard_layout(self) -> ShardLayout | None:
        layout = self._source._shard_layout()
        if layout is None or self._selected is None:
            return layout
        return ShardLayout(layout.shard_of_item[self._selected], layout.cache_size)

    def _viewed_source(self) -> DataSource:
        return self._source

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        in_source = self._in_source(positions)
        return digest_positions(in_source) + self._source._fingerprint(in_source, may_read)

    def _checksum(self, positions: Positions) -> str | None:
        return self._source._checksum(self._in_source(positions))


def _concatenate(left: DatasetView, right: DatasetView) -> DatasetView:
    """`left + right`. Each keeps its per-item transforms, and the sum makes the batches."""
    _check_can_concatenate(left, right)
    sides = []
    for view in (left, right):
        source = view._source
        is_whole = view._selected is None and not view._transforms_items()
        if is_whole and isinstance(source, ConcatSource):
            sides.append(source)  # A long sum stays flat rather than becoming a deep tree.
        else:
            sides.append(ConcatSource([view._with(collate_fn=None, batch_transforms=())]))
    total = DatasetView(sides[0].followed_by(sides[1]))
    return total._with(collate_fn=left._collate_fn, batch_transforms=left._batch_transforms)


def _check_can_concatenate(left: DatasetView, right: DatasetView) -> None:
    if (left._collate_fn, left._batch_transforms) != (right._collate_fn, right._batch_transforms):
        raise ValueError(
            "these datasets have different collate functions or batch transforms, and a batch "
            "will mix their items; add them first, then call with_collate or with_batch_transform"
        )
    if left._is_plain_gather() and right._is_plain_gather() and len(left) and len(right):
        left_dims = map_tensors(lambda field: field.ndim - 1, left.batch([0]))
        right_dims = map_tensors(lambda field: field.ndim - 1, right.batch([0]))
        if left_dims != right_dims:
            raise ValueError(
                f"these datasets' items differ in their fields or in those fields' dimensions, "
                f"{left_dims} and {right_dims}; give both the same fields"
            )
