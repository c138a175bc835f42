"""`BatchedDataset`: what every source and view can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset
from typing_extensions import TypeVar

from trainlib.data.collate import collate
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.errors import check_callable
from trainlib.rng import seeded

if TYPE_CHECKING:
    from trainlib.data.view import View
    from trainlib.transform import Transform

I = TypeVar("I", default=Any)
B = TypeVar("B", default=I)
T = TypeVar("T")
U = TypeVar("U")

Positions: TypeAlias = NDArray[np.int64]
Blocks: TypeAlias = NDArray[np.int32]
Indices: TypeAlias = Sequence[int] | NDArray[Any] | torch.Tensor
OneKey: TypeAlias = int | str | Callable[[Any], Any] | ArrayLike
Key: TypeAlias = OneKey | Sequence[OneKey]


class Place(NamedTuple):
    """Where a batch stands in a stream: the items served before it, and the shuffle's seed."""

    start: int
    seed: int | None


class Root(NamedTuple):
    """A source that holds items of its own, and the number given to its first item."""

    first: int
    source: BatchedDataset[Any, Any]


class BatchedDataset(Dataset[I], ABC, Generic[I, B]):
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
        from trainlib.data.keys import field_of, scan

        return scan(self, np.asarray(indices), lambda item: field_of(item, field))

    def __getitem__(self, index: int) -> I:
        item: I = self._view()._items(self._checked([index]), None)[0]
        return item

    def __getitems__(self, indices: Indices) -> list[I]:
        """Many items in one read, which is how a plain `DataLoader` asks for a batch."""
        return list(self._view()._items(self._checked(indices), None))

    def batch(self, indices: Indices) -> B:
        """The items at `indices`, transformed and collated."""
        positions = self._checked(indices)
        reader = self if self.post_transform is None else self._view()
        batch: B = reader._gather(positions, None)
        return batch

    @property
    def indices(self) -> Positions:
        """The position in the source of each item."""
        return np.arange(len(self))

    def subset(self, indices: Indices) -> BatchedDataset[I, B]:
        """The items at `indices`, or where a boolean mask is true."""
        return self._view()._select(self._checked(indices))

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
            fracs: Each part's share; they sum to 1.
            stratify: A key whose classes are shared out in proportion.
            groups: A key whose groups are never divided.
            shuffle: False cuts the data in order.
            gap: Items dropped between neighbouring parts; needs `shuffle=False`.
            seed: The only source of the split's randomness.
        """
        from trainlib.data.splitting import Splitter

        parts = Splitter(self, stratify, groups, shuffle, gap, seed).split(fracs)
        return self._view()._select_apart(parts, seed)

    def kfold(
        self,
        k: int,
        *,
        stratify: Key | None = None,
        groups: Key | None = None,
        shuffle: bool = True,
        gap: int = 0,
        seed: int = 0,
    ) -> list[tuple[BatchedDataset[I, B], BatchedDataset[I, B]]]:
        """`k` pairs of `(train, val)`, with the options of `split`."""
        from trainlib.data.splitting import Splitter

        folds = Splitter(self, stratify, groups, shuffle, gap, seed).folds(k)
        pairs = (self._view()._select_apart(fold, seed) for fold in folds)
        return [(train, val) for train, val in pairs]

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
        from trainlib.data.balancing import balanced

        return self._view()._select(balanced(self, by, strategy, min_size, max_size, seed))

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
        return view._with(steps=(*view._steps, (fn, {} if cache else None)))

    def with_batch_transform(self, fn: Callable[[B], U]) -> BatchedDataset[I, U]:
        """Apply `fn` to each batch, so that augmentation stays vectorised."""
        check_callable("a batch transform", fn)
        view = self._view()
        return view._with(batch_steps=(*view._batch_steps, fn))

    def with_collate(self, fn: Callable[[Sequence[I]], U]) -> BatchedDataset[I, U]:
        """Make batches with `fn` in place of stacking."""
        check_callable("a collate function", fn)
        return self._view()._with(collate_fn=fn)

    def __add__(self, other: BatchedDataset[I, B]) -> BatchedDataset[I, B]:  # type: ignore[override]
        """This dataset's items, then the other's."""
        from trainlib.data.joined import joined

        return joined(self, other)

    # What follows is how views and streams talk to sources. Positions are already checked.

    def _view(self) -> View:
        from trainlib.data.view import View

        return View(self)

    def _checked(self, indices: Indices) -> Positions:
        found = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        size = len(self)
        if found.dtype == bool and found.shape == (size,):
            return np.flatnonzero(found)
        if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be whole numbers, or a mask of {size} booleans, "
                f"not {found.dtype} of shape {found.shape}"
            )
        positions = found.astype(np.int64)
        if (outside := positions[(positions < -size) | (positions >= size)]).size:
            raise IndexError(f"index {outside[0]} is outside a dataset of {size} items")
        positions[positions < 0] += size
        return positions

    def _items(self, positions: Positions, place: Place | None) -> Sequence[Any]:
        items = self.read(positions.tolist())
        if len(items) != len(positions):
            raise ValueError(
                f"{type(self).__name__}.read gave {len(items)} items for {len(positions)} indices"
            )
        return items

    def _collate(self, items: Sequence[Any]) -> Any:
        return collate(items)

    def _gather(self, positions: Positions, place: Place | None) -> Any:
        return self._collate(self._items(positions, place))

    def _field(self, field: int | str, positions: Positions) -> Any:
        return self.read_field(field, positions.tolist())

    def _columnar(self) -> bool:
        """Whether a batch is a gather of fresh tensors that runs none of the user's code."""
        return False

    def _identity(self) -> Hashable:
        """Equal for two sources that hold the same items."""
        return id(self)

    def _origins(self, roots: dict[Hashable, Root]) -> Positions:
        """A number for each item that only its copies share. `roots` collects the sources met."""
        last = next(reversed(roots.values()), None)
        first = 0 if last is None else last.first + len(last.source)
        root = roots.setdefault(self._identity(), Root(first, self))
        return np.arange(root.first, root.first + len(self))

    def _numbering(self) -> dict[Any, list[Any]]:
        """For each field of class numbers, what the numbers stand for."""
        return {}

    def _overlap(self) -> int | None:
        """For items in time order, how many of the next ones share data with each."""
        return None

    def _blocks(self) -> tuple[Blocks, int] | None:
        """Each item's block on disk (-1 for none), and how many blocks fit in memory."""
        return None

    def _apart(self, parts: Sequence[Positions], seed: int) -> Sequence[BatchedDataset[Any, Any]]:
        """The source that each part of a split should read."""
        return [self] * len(parts)

    def _without_post(self) -> BatchedDataset[Any, Any]:
        """This source with no `post_transform` in the datasets that it is made of."""
        return self

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        """A cheap mark of the items at `positions`. Reads a few only if `may_read`."""
        if not may_read:
            return digest(len(self))
        with seeded(0):
            return digest([len(self), self._items(sample_positions(positions, 4), None)])
