"""Choose positions by the keys that the user gives: splits, folds and class balancing.

A split never puts an item, its copies or its group on both sides.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainlib.data.source import DataSource, Positions, Roots
from trainlib.data.splitting import coverage, partition
from trainlib.data.splitting.partition import Fractions, IntArray
from trainlib.data.splitting.time_split import TimeSplitter
from trainlib.data.tables.frames import column_values, factorize
from trainlib.data.tables.times import ambiguity_error, date_readings
from trainlib.data.tables.values import check_spellings
from trainlib.errors import check_choice, check_count, check_number, listed, logger, nearest
from trainlib.utils.rng import seeded
from trainlib.utils.tree import children

# What `stratify`, `groups` and `by` take: a field, a function of the item, or a value per item.
OneKey: TypeAlias = int | str | Callable[[Any], Any] | ArrayLike
Key: TypeAlias = OneKey | Sequence[OneKey]

MOST_FOLDS = 10_000  # Each fold holds the positions of all the items.
_SCAN_BATCH_SIZE = 256
# A longer list is taken to hold one value per item.
_MAX_KEYS = 8
# A key with no more values than this may be classes, even if they are not whole numbers.
_FEW_CLASSES = 20
# Seconds since 1970 in this century, or their thousandths, millionths or billionths.
_TIMESTAMPS = [(0.9e9 * 1000**power, 4.1e9 * 1000**power) for power in range(4)]


class Splitter:
    """Assigns each item of a dataset to one part of a split, or to one fold.

    A *unit* is a set of items that must stay together: a group, or the copies of one item.
    """

    def __init__(
        self,
        source: DataSource,
        stratify: Key | None,
        groups: Key | None,
        shuffle: bool,
        gap: int,
        seed: int,
        legacy_split: bool = False,
    ) -> None:
        """`legacy_split` repeats an older session's split, which knew of no dates or sums."""
        self._size = len(source)
        self._shuffle = shuffle
        self._gap = check_count("gap", gap, 0)
        self._rng = np.random.default_rng(check_count("seed", seed, 0))
        if self._size == 0:
            raise ValueError(f"the dataset is empty, so it cannot be split: {source!r}")
        roots: Roots = {}
        self._origin_ids = source._origin_ids(roots)
        self._roots = list(roots.values())
        self._has_windows = any(root.source._window_overlap() is not None for root in self._roots)
        if self._has_windows and (stratify is not None or groups is not None):
            raise ValueError("windows overlap and are split in time; drop stratify and groups")
        is_timed = any(root.source._target_times() is not None for root in self._roots)
        self._by_time = (
            TimeSplitter.by_times(self._roots, self._origin_ids, gap) if is_timed else None
        )
        if gap and not self._has_windows and (shuffle or stratify is not None):
            raise ValueError(f"gap={gap} needs a split in order: shuffle=False and no stratify")
        self._strata = None if stratify is None else encode_key(source, stratify, "stratify")
        if self._has_windows and not is_timed and not legacy_split:
            self._check_series_agree()
        self._units = None
        if np.bincount(self._origin_ids).max() > 1:
            self._units = factorize(self._origin_ids, "copies")[0]
        self._by_date = None
        if groups is not None:
            key = encode_key(source, groups, "groups")
            codes = key.codes
            self._units = codes if self._units is None else _merge_units(codes, self._units)
            if not shuffle and not legacy_split and (order := _date_order(key)) is not None:
                # From here on the items stand in order of date, until `_positions` puts them back.
                self._by_date = order
                self._origin_ids, self._units = self._origin_ids[order], self._units[order]
                if (strata := self._strata) is not None:
                    columns = [column[order] for column in strata.columns]
                    self._strata = EncodedKey(strata.codes[order], columns)

    def _positions(self, mask: NDArray[np.bool_]) -> Positions:
        return np.flatnonzero(mask) if self._by_date is None else np.sort(self._by_date[mask])

    def _check_series_agree(self) -> None:
        """Each series of a sum is cut on its own, which is right only if all are cut alike."""
        ids = np.unique(self._origin_ids)
        firsts = np.searchsorted(ids, [root.first_id for root in self._roots])
        extents: dict[Any, set[tuple[int, int]]] = {}
        counts = set()
        for (first_id, source), own in zip(self._roots, np.split(ids, firsts[1:]), strict=True):
            if own.size and (rows := source._rows_of(own[[0, -1]] - first_id)) is not None:
                extents.setdefault(rows.series, set()).add((int(rows.first[0]), int(rows.stop[1])))
                counts.add(own.size)
        if any(a[1] > b[0] for each in extents.values() for a, b in pairwise(sorted(each))):
            cause = "share rows in memory"
        elif len(counts) > 1:
            cause = f"are of unequal length, with {min(counts)} and {max(counts)} windows"
        else:
            return
        raise ValueError(
            f"the series of this sum {cause}, so a split would validate one on times that another "
            "is trained on; put them in one frame for WindowDataset.from_frame, or if they are "
            "unrelated, split each and add up the parts, and give train its val_data"
        )

    def split(self, fracs: Sequence[float]) -> list[Positions]:
        """The positions of each part."""
        if not hasattr(fracs, "__len__"):
            raise TypeError(f"fracs must list each part's share, such as [0.8, 0.2], not {fracs!r}")
        fractions = np.array([check_number("each fraction", frac) for frac in fracs])
        total = fractions.sum()
        if abs(total - 1) > 1e-6:
            raise ValueError(f"fractions must sum to 1, but {list(fracs)} sum to {total:g}")
        if self._by_time is not None:
            return self._by_time.split(fractions)
        parts = self._partition(fractions, self._gap)
        return [self._positions(parts == part) for part in range(len(fractions))]

    def folds(
        self, k: int, test_length: int | None = None
    ) -> Iterator[tuple[Positions, Positions]]:
        """The training and validation positions of each fold."""
        check_fold_limit(check_count("k", k, 2 if test_length is None else 1))
        if test_length is not None:
            by_time = self._by_time or TimeSplitter.by_rows(
                self._roots, self._origin_ids, self._gap
            )
            yield from by_time.last_blocks(k, check_count("test_length", test_length))
            return
        if self._by_time is not None:
            yield from self._by_time.folds(k)
            return
        if self._has_windows:
            # Each fold trains on all that comes before its validation part, earlier gaps included.
            parts = self._partition(np.ones(k + 1), self._gap)
            for fold in range(1, k + 1):
                yield np.flatnonzero(np.abs(parts) < fold), np.flatnonzero(parts == fold)
            return
        parts = self._partition(np.ones(k), 0)
        for fold in range(k):
            val = np.flatnonzero(parts == fold)
            train = self._positions(~self._within_gap(val) if self._gap else parts != fold)
            if train.size == 0:
                raise ValueError(f"gap={self._gap} leaves fold {fold} nothing to train on")
            yield train, self._positions(parts == fold)

    def _within_gap(self, positions: Positions) -> NDArray[np.bool_]:
        """A mask of the items that are at most `gap` items away from any of `positions`."""
        # Copies that stand side by side count as one item.
        ranks = np.cumsum(np.diff(self._origin_ids, prepend=self._origin_ids[0]) != 0)
        # Each position's range adds 1 where it begins and takes it away where it ends.
        edges = np.zeros(self._size + 1, np.int64)
        np.add.at(edges, np.maximum(ranks[positions] - self._gap, 0), 1)
        np.add.at(edges, np.minimum(ranks[positions] + self._gap + 1, self._size), -1)
        covering: IntArray = np.cumsum(edges)[ranks]
        return covering > 0

    def _partition(self, fractions: Fractions, gap: int) -> IntArray:
        """Each item's part, or a negative number for an item in a gap."""
        if self._has_windows:
            return self._partition_windows(fractions, gap)
        if self._units is None:
            _check_enough(self._size, "items", fractions)
        else:
            _check_enough(int(self._units.max()) + 1, "groups or distinct items", fractions)
        if self._units is None and gap:
            return _partition_in_order(self._size, fractions, gap)
        classes = np.zeros(self._size, np.int64) if self._strata is None else self._strata.codes
        if self._units is None:
            order = self._rng.permutation(self._size) if self._shuffle else np.arange(self._size)
            parts = partition.partition_items(classes, fractions, order, self._rng)
        elif self._shuffle:
            parts = partition.partition_groups(self._units, classes, fractions, self._rng)
            parts = coverage.cover_by_moving(parts, self._units, classes, fractions, self._rng)
        else:
            parts = self._partition_units_in_order(self._units, classes, fractions, gap)
        self._log_small_classes(parts, fractions)
        return parts

    def _partition_units_in_order(
        self, units: IntArray, classes: IntArray, fractions: Fractions, gap: int
    ) -> IntArray:
        order = np.argsort(np.unique(units, return_index=True)[1])
        unit_classes = partition.majority_classes(units, classes)
        part_of = partition.cut_groups(np.bincount(units), unit_classes, fractions, order)
        if self._strata is not None:
            present = _parts_by_class(classes, part_of[units], fractions)
            shifted = coverage.cover_in_order(part_of, unit_classes, fractions, order, present)
            if _parts_by_class(classes, shifted[units], fractions).sum() > present.sum():
                part_of = shifted
        parts = part_of[units]
        if gap:
            for part in range(1, len(fractions)):
                parts[self._within_gap(np.flatnonzero(parts == part)) & (parts < part)] = -1
        if not np.isin(np.flatnonzero(fractions), parts).all():
            raise ValueError(
                f"{len(order)} whole groups in order leave a part empty at the fractions "
                f"{fractions.tolist()} and gap={gap}; change the fractions, or shuffle"
            )
        return parts

    def _partition_windows(self, fractions: Fractions, gap: int) -> IntArray:
        """Cut each series in time order, and drop the windows that would span a cut."""
        parts = np.full(self._size, -1)
        order = np.argsort(self._origin_ids, kind="stable")
        starts = np.searchsorted(self._origin_ids[order], [root.first_id for root in self._roots])
        for (_, source), in_root in zip(self._roots, np.split(order, starts[1:]), strict=True):
            if in_root.size:
                ranks, distinct = factorize(self._origin_ids[in_root], "windows")
                dropped = gap + (source._window_overlap() or 0)
                parts[in_root] = _partition_in_order(len(distinct), fractions, dropped)[ranks]
        return parts

    def _log_small_classes(self, parts: IntArray, fractions: Fractions) -> None:
        if self._strata is None:
            return
        present = _parts_by_class(self._strata.codes, parts, fractions)
        small = np.flatnonzero(~present[:, fractions > 0].all(axis=1))
        if small.size:
            logger.info(
                "stratify: %d of %d classes have too few items or groups to reach every part, "
                "such as %s",
                small.size,
                len(present),
                listed([self._strata.value_of(code) for code in small[:5]]),
            )


def check_fold_limit(count: int) -> None:
    if count > MOST_FOLDS:
        raise ValueError(f"there are more than {MOST_FOLDS:,} folds, which is the limit; use fewer")


def _parts_by_class(classes: IntArray, parts: IntArray, fractions: Fractions) -> NDArray[np.bool_]:
    """A table of which parts hold each class."""
    present = np.zeros((classes.max() + 1, len(fractions)), bool)
    present[classes, parts] = True
    return present


def _check_enough(count: int, what: str, fractions: Fractions, dropped: int = 0) -> None:
    parts = int((fractions > 0).sum())
    if count - dropped < parts:
        gaps = f" with {dropped} dropped between them" if dropped else ""
        raise ValueError(f"{count} {what} are too few for {parts} parts{gaps}; add data")


def _partition_in_order(count: int, fractions: Fractions, gap: int) -> IntArray:
    """Each item's part. An item in the gap before part `p` gets `-p`."""
    used = np.flatnonzero(fractions)
    dropped = gap * (len(used) - 1)
    _check_enough(count, "items", fractions, dropped)
    sizes = partition.part_sizes(count - dropped, fractions[used])
    # Gaps and parts alternate. The first part has no gap before it.
    numbers = np.column_stack([-used, used]).ravel()
    lengths = np.column_stack([np.full(len(used), gap), sizes]).ravel()
    return np.repeat(numbers[1:], lengths[1:])


def _merge_units(groups: IntArray, copies: IntArray) -> IntArray:
    """Each item's unit, where groups that hold copies of the same item become one unit."""
    units = groups
    while True:
        before = units
        for codes in (copies, groups):
            lowest = np.full(codes.max() + 1, len(units))
            np.minimum.at(lowest, codes, units)
            units = lowest[codes]
        if np.array_equal(units, before):
            return factorize(units, "groups")[0]


def balanced_positions(
    source: DataSource,
    by: Key,
    strategy: str,
    min_size: int | None,
    max_size: int | None,
    seed: int,
) -> Positions:
    """Positions that give every class the same size. They ascend, so copies are side by side."""
    check_choice("strategy", strategy, ("oversample", "undersample"))
    least = 1 if min_size is None else check_count("min_size", min_size)
    most = None if max_size is None else check_count("max_size", max_size, least)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    if len(source) == 0:
        raise ValueError("the dataset is empty, so it cannot be balanced")
    key = encode_key(source, by, "by")
    classes = key.codes
    _refuse_continuous(key)
    counts = np.bincount(classes)
    target = np.clip(counts.max() if strategy == "oversample" else counts.min(), least, most)
    # A class's items are repeated equally often, and the remainder is drawn without replacement.
    copies, extra = np.divmod(target, counts)
    order = partition.stable_sort_by(classes, rng.permutation(len(classes)))
    rank_in_class = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    repeats = np.empty(len(classes), np.int64)
    repeats[order] = np.repeat(copies, counts) + (rank_in_class < np.repeat(extra, counts))
    return np.repeat(np.arange(len(classes)), repeats)


class EncodedKey(NamedTuple):
    """A key's values as numbers.

    Attributes:
        codes: For each item, the rank of its value among the key's distinct values.
        columns: The values themselves. A list of keys gives several columns.
    """

    codes: IntArray
    columns: list[NDArray[Any]]

    def value_of(self, code: int) -> Any:
        item = int(np.argmax(self.codes == code))
        values = tuple(column[item : item + 1].tolist()[0] for column in self.columns)
        return values[0] if len(values) == 1 else values


def encode_key(source: DataSource, key: Key, option: str) -> EncodedKey:
    """Read a key's value for every item. `option` names the argument in error messages."""
    columns = _key_columns(source, key, option)
    codes, _ = factorize(columns[0], option)
    for column in columns[1:]:
        column_codes, distinct = factorize(column, option)
        codes, _ = factorize(codes * len(distinct) + column_codes, option)
    return EncodedKey(codes, columns)


def _refuse_continuous(key: EncodedKey) -> None:
    """Balancing takes each distinct value as a class, which would leave such a key as it is."""
    count, size = int(key.codes.max()) + 1, len(key.codes)
    has_fractions = any(each.dtype.kind == "f" and (each % 1).any() for each in key.columns)
    if count > _FEW_CLASSES and (has_fractions or count > 0.9 * size):
        raise ValueError(
            f"by: the key is continuous, with {count} distinct values in {size} items, such as "
            f"{listed([key.value_of(code) for code in range(3)])}, and each would count as a "
            "class; put them in bins first, as pandas.cut does"
        )


def _date_order(key: EncodedKey) -> Positions | None:
    """Return the items in order of date, or None if the key is no date or is met in that order."""
    values = key.columns[0]
    readings = date_readings(values)
    is_timestamp = values.dtype.kind in "iuf" and any(
        low <= values.min() and values.max() <= high for low, high in _TIMESTAMPS
    )
    if is_timestamp or values.dtype.kind == "m":
        readings = [values]
    orders = [np.lexsort((key.codes, dates)) for dates in readings]
    if len(orders) > 1 and not np.array_equal(orders[0], orders[1]):
        raise ambiguity_error("groups", values, readings)
    if not readings:
        return None
    met = readings[0][np.sort(np.unique(key.codes, return_index=True)[1])]
    return orders[0] if (met[1:] < met[:-1]).any() else None


def key_for_subset(key: Any, whole: Positions, subset: Positions) -> Any:
    """A key written for a dataset, as a key for a subset of it. Both are given by `.indices`."""
    if _is_list_of_keys(key, len(whole)):
        return [key_for_subset(each, whole, subset) for each in key]
    if isinstance(key, str) or not isinstance(key, Sized) or len(key) != len(whole):
        return key
    position_in_whole = np.empty(whole.max() + 1, np.int64)
    position_in_whole[whole] = np.arange(len(whole))
    return column_values(key, "by")[position_in_whole[subset]]


def field_of(item: Any, field: Any) -> Any:
    """One field of a tuple, named tuple, list, mapping or dataclass, by its index or name."""
    fields = children(item) or {}
    if isinstance(field, str) and field in getattr(item, "_fields", ()):
        return getattr(item, field)
    if isinstance(field, Integral) and not isinstance(item, Mapping) and int(field) < 0:
        field = int(field) + len(fields)
    if field not in fields:
        raise ValueError(f"the items have no field {field!r}; {nearest(field, fields)}")
    return fields[field]


def scan_items(source: DataSource, positions: Positions, fn: Callable[[Any], Any]) -> list[Any]:
    """`fn` of each item at `positions`, with few items in memory at a time."""
    values = []
    with seeded(0):  # A split depends on its own seed alone, even if reading is random.
        for start in range(0, len(positions), _SCAN_BATCH_SIZE):
            for item in source._items_at(positions[start : start + _SCAN_BATCH_SIZE], None):
                value = fn(item)
                values.append(value.tolist() if isinstance(value, Tensor | np.ndarray) else value)
    return values


def _key_columns(source: DataSource, key: Any, option: str) -> list[NDArray[Any]]:
    size = len(source)
    if _is_list_of_keys(key, size):
        return [column for each in key for column in _key_columns(source, each, option)]
    if is_field := isinstance(key, Integral | str):
        key = source._field_at(key if isinstance(key, str) else int(key), np.arange(size))
    elif callable(key):
        key = scan_items(source, np.arange(size), key)
    values = column_values(key, option)
    if values.ndim == 0 or len(values) != size:
        count = len(values) if values.ndim else 1
        raise ValueError(f"{option} has {count} values for {size} items; give one per item")
    # A field of arrays was checked when it was numbered, and to stratify, any classes will do.
    is_checked = option == "stratify" or (is_field and source._features().classes)
    columns = list(values.reshape(size, -1).T)
    if values.dtype.kind in "OUT" and not is_checked:
        for column in columns:
            check_spellings(factorize(column, option)[1], option)
    return columns


def _is_list_of_keys(key: Any, size: int) -> bool:
    """Whether `key` lists several keys, rather than one value for each of `size` items."""
    if not isinstance(key, list | tuple) or len(key) == size or not 0 < len(key) <= _MAX_KEYS:
        return False
    return all(
        isinstance(each, Integral | str) or callable(each) or hasattr(each, "__len__")
        for each in key
    )
