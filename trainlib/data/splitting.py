"""Splits and folds that never put an item, its copies or its group on both sides."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from trainlib.data import allotment
from trainlib.data.allotment import Shares
from trainlib.data.base import BatchedDataset, Key, Positions, Root
from trainlib.data.frames import factorize
from trainlib.data.keys import classes_of
from trainlib.errors import check_count, check_number, listed, logger


class Splitter:
    """Gives each item a part. A *unit* is what must stay whole: a group, or an item's copies."""

    def __init__(
        self,
        dataset: BatchedDataset[Any, Any],
        stratify: Key | None,
        groups: Key | None,
        shuffle: bool,
        gap: int,
        seed: int,
    ) -> None:
        self.size, self.shuffle, self.gap = len(dataset), shuffle, check_count("gap", gap, 0)
        self.rng = np.random.default_rng(check_count("seed", seed, 0))
        if self.size == 0:
            raise ValueError("the dataset is empty, so it cannot be split")
        self.roots: dict[Hashable, Root] = {}
        self.origins = dataset._origins(self.roots)
        self.timed = any(root.source._overlap() is not None for root in self.roots.values())
        if self.timed and (stratify is not None or groups is not None):
            raise ValueError("windows overlap and are split in time; drop stratify and groups")
        if gap and not self.timed and (shuffle or stratify is not None):
            raise ValueError(f"gap={gap} needs a split in order: shuffle=False and no stratify")
        self.classes = None if stratify is None else classes_of(dataset, stratify, "stratify")
        self.units = None
        if np.bincount(self.origins).max() > 1:
            self.units = factorize(self.origins, "copies")[0]
        if groups is not None:
            codes = classes_of(dataset, groups, "groups").codes
            self.units = codes if self.units is None else _merged(codes, self.units)

    def split(self, fracs: Sequence[float]) -> list[Positions]:
        if not hasattr(fracs, "__len__"):
            raise TypeError(f"fracs must list each part's share, such as [0.8, 0.2], not {fracs!r}")
        shares = np.array([check_number("each fraction", frac) for frac in fracs])
        if abs(shares.sum() - 1) > 1e-6:
            raise ValueError(f"fractions must sum to 1, but {list(fracs)} sum to {shares.sum():g}")
        parts = self._allot(shares, self.gap)
        return [np.flatnonzero(parts == part) for part in range(len(shares))]

    def folds(self, k: int) -> Iterator[tuple[Positions, Positions]]:
        check_count("k", k, 2)
        if self.timed:  # Each fold trains on all that comes before its validation block.
            parts = self._allot(np.ones(k + 1), self.gap)
            for fold in range(1, k + 1):
                yield np.flatnonzero(np.abs(parts) < fold), np.flatnonzero(parts == fold)
            return
        parts = self._allot(np.ones(k), 0)
        for fold in range(k):
            val = np.flatnonzero(parts == fold)
            train = np.flatnonzero(~self._near(val) if self.gap else parts != fold)
            if train.size == 0:
                raise ValueError(f"gap={self.gap} leaves fold {fold} nothing to train on")
            yield train, val

    def _near(self, positions: Positions) -> Any:
        """A mask of the items within the gap of `positions`."""
        # Copies that stand side by side count as one item.
        at = np.cumsum(np.diff(self.origins, prepend=self.origins[0]) != 0)
        marks = np.zeros(self.size + 1, np.int64)
        np.add.at(marks, np.maximum(at[positions] - self.gap, 0), 1)
        np.add.at(marks, np.minimum(at[positions] + self.gap + 1, self.size), -1)
        return np.cumsum(marks)[at] > 0

    def _allot(self, shares: Shares, gap: int) -> Positions:
        """Each item's part, or a negative number in a gap."""
        if self.timed:
            return self._in_time(shares, gap)
        count = self.size if self.units is None else int(self.units.max()) + 1
        _check_enough(count, "items" if self.units is None else "groups or distinct items", shares)
        codes = np.zeros(self.size, np.int64) if self.classes is None else self.classes.codes
        if self.units is None and gap:
            return _in_order(self.size, shares, gap)
        if self.units is None:
            order = self.rng.permutation(self.size) if self.shuffle else np.arange(self.size)
            parts = allotment.allot_items(codes, shares, order, self.rng)
        elif self.shuffle:
            parts = allotment.allot_groups(self.units, codes, shares, self.rng)
        else:
            parts = self._units_in_order(self.units, codes, shares, gap)
        self._name_small_classes(parts, shares)
        return parts

    def _units_in_order(
        self, units: Positions, codes: Positions, shares: Shares, gap: int
    ) -> Positions:
        order = np.argsort(np.unique(units, return_index=True)[1])
        kinds = allotment.main_classes(units, codes)
        parts = allotment.cut_groups(np.bincount(units), kinds, shares, order)[units]
        for part in range(1, len(shares)) if gap else ():
            parts[self._near(np.flatnonzero(parts == part)) & (parts < part)] = -1
        if not np.isin(np.flatnonzero(shares), parts).all():
            raise ValueError(
                f"{len(order)} whole groups in order leave a part empty at the shares "
                f"{shares.tolist()} and gap={gap}; change the shares, or shuffle"
            )
        return parts

    def _in_time(self, shares: Shares, gap: int) -> Positions:
        parts = np.full(self.size, -1)
        for first, source in self.roots.values():
            mine = (self.origins >= first) & (self.origins < first + len(source))
            if mine.any():
                ranks, distinct = factorize(self.origins[mine], "windows")
                dropped = gap + (source._overlap() or 0)
                parts[mine] = _in_order(len(distinct), shares, dropped)[ranks]
        return parts

    def _name_small_classes(self, parts: Positions, shares: Shares) -> None:
        if self.classes is None:
            return
        present = np.zeros((self.classes.codes.max() + 1, len(shares)), bool)
        present[self.classes.codes, parts] = True
        if (small := np.flatnonzero(~present[:, shares > 0].all(axis=1))).size:
            logger.warning(
                "stratify: %d of %d classes have too few items or groups to reach every part, "
                "such as %s",
                small.size,
                len(present),
                listed([self.classes.name(code) for code in small[:5]]),
            )


def _check_enough(count: int, what: str, shares: Shares, dropped: int = 0) -> None:
    parts = int((shares > 0).sum())
    if count - dropped < parts:
        gaps = f" with {dropped} dropped between them" if dropped else ""
        raise ValueError(f"{count} {what} are too few for {parts} parts{gaps}; add data")


def _in_order(count: int, shares: Shares, gap: int) -> Positions:
    """Each item's part, or in a gap, minus the number of the part that follows."""
    used = np.flatnonzero(shares)
    dropped = gap * (len(used) - 1)
    _check_enough(count, "items", shares, dropped)
    sizes = allotment.part_sizes(count - dropped, shares[used])
    marks = np.column_stack([-used, used]).ravel()
    lengths = np.column_stack([np.full(len(used), gap), sizes]).ravel()
    return np.repeat(marks[1:], lengths[1:])


def _merged(groups: Positions, copies: Positions) -> Positions:
    """Units that keep both whole: groups that hold copies of one item become one."""
    labels = groups
    while True:
        before = labels
        for codes in (copies, groups):
            least = np.full(codes.max() + 1, len(labels))
            np.minimum.at(least, codes, labels)
            labels = least[codes]
        if np.array_equal(labels, before):
            return factorize(labels, "groups")[0]
