"""A 64-bit key for each item of a dataset, by which the item is known again in any process.

Keys of arrays in memory come from all of their values. Other data is known by its position.
"""

import hashlib
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.arrays import ArrayDataset, Column
from trainlib.data.combine import ZippedDataset
from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest, has_objects
from trainlib.data.loading.dataloaders import LoaderSource
from trainlib.data.sequence import SequenceDataset
from trainlib.data.source import ConcatSource, DataSource, Positions, Roots
from trainlib.data.tables.values import spelling_key
from trainlib.data.windows.dataset import WindowDataset
from trainlib.utils.plain import is_ordinary, raw_bytes
from trainlib.utils.rng import fold_in

Keys: TypeAlias = NDArray[np.uint64]

_VALUES_AT_ONCE = 2**18
_MOST_VALUES_FROM_DISK = 50_000_000
_MOST_ITEMS_OF_A_LIST = 100_000  # Each takes a few Python calls.
_MOST_DUPLICATES = 0.1  # Of the rows. With more, an equal row elsewhere may well be another item.


class Part(NamedTuple):
    """The items of a view that come from one root source.

    Attributes:
        entries: Where they are in the view.
        positions: Where they are in the source.
    """

    source: DataSource
    entries: Positions
    positions: Positions


def parts_of(view: DataSource) -> Iterator[Part]:
    roots: Roots = {}
    ids = view._origin_ids(roots)
    if len(roots) == 1:
        yield Part(next(iter(roots.values())).source, np.arange(len(ids)), ids)
        return
    order = np.argsort(ids, kind="stable")
    cuts = np.searchsorted(ids[order], [root.first_id for root in roots.values()])
    for root, entries in zip(roots.values(), np.split(order, cuts[1:]), strict=True):
        if entries.size:
            yield Part(root.source, entries, ids[entries] - root.first_id)


def mixed(keys: NDArray[Any], salt: int = 0) -> Keys:
    """Return a hash of each number. This is the last step of the SplitMix64 generator."""
    result = keys.astype(np.uint64) + np.uint64(salt % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        result ^= result >> np.uint64(shift)
        result *= np.uint64(factor)
    result ^= result >> np.uint64(31)
    return result


class UnreadSources:
    """Numbers the sources whose items are never read for a key, in the order of their first use.

    Two such datasets of one class and length look alike, and a script that is run again uses its
    datasets in the same order.
    """

    def __init__(self) -> None:
        self._by_kind: dict[str, list[weakref.ref[Any]]] = {}

    def name_of(self, source: DataSource) -> int:
        holder = holder_of(source)
        alike = self._by_kind.setdefault(kind := f"{type(holder).__name__} {len(source)}", [])
        if type(holder).__weakrefoffset__ == 0:  # A list, of which a sample costs little.
            return fold_in(kind, source._fingerprint(np.arange(len(source)), may_read=False))
        if all(each() is not holder for each in alike):
            alike.append(weakref.ref(holder))
        return fold_in(kind, [each() is holder for each in alike].index(True))


class ItemKeys:
    """Hashes each root source once. Make a new one whenever the data may have changed."""

    def __init__(self, unread: UnreadSources | None = None) -> None:
        self._unread = unread or UnreadSources()
        # By identity. The source is held so that its identity is not used again.
        self._rows: dict[Hashable, tuple[DataSource, Keys | None]] = {}
        self._lasting: dict[Hashable, Keys] = {}

    def _rows_of(self, source: DataSource) -> Keys | None:
        key = id(source) if isinstance(source, WindowDataset) else source._identity()
        if key not in self._rows:
            self._rows[key] = source, _row_hashes(source)
        return self._rows[key][1]

    def checksum(self, view: DataSource) -> str:
        """Return a hash of all the values of these items that are in memory."""
        hasher = hashlib.blake2b(digest_size=8)
        zips = (each for each in sources_in(view) if isinstance(each, ZippedDataset))
        for each in (view, *(part for zipped in zips for part in zipped._parts[1:])):
            for source, _, positions in parts_of(each):
                if (rows := self._rows_of(source)) is not None:
                    own = rows if isinstance(source, WindowDataset) else rows[positions]
                    hasher.update(own.data)
        return hasher.hexdigest()

    def name_of(self, source: DataSource) -> int:
        """Return a number that is equal for two root sources that hold the same items."""
        if (rows := self._rows_of(source)) is None:
            return self._unread.name_of(source)
        return fold_in(hashlib.blake2b(rows.data, digest_size=8).hexdigest())

    def lasting(self, source: DataSource) -> Keys:
        """Return a key for each item of a root source, or for each row of a series.

        A key stays the same when rows are added, and if possible when the array is cut or shuffled.
        """
        rows = self._rows_of(source)
        if rows is None:
            steps = len(source._series if isinstance(source, WindowDataset) else source)
            return mixed(np.arange(steps), self.name_of(source))
        if id(rows) not in self._lasting:
            repeats = _earlier_copies(rows)
            if isinstance(source, WindowDataset) or (repeats > 0).mean() > _MOST_DUPLICATES:
                repeats = mixed(np.arange(len(rows)), int(mixed(rows[:32]).sum()))
            self._lasting[id(rows)] = mixed(rows + repeats)
        return self._lasting[id(rows)]


def dated_keys(source: DataSource) -> Keys | None:
    """For windows from a frame, return two keys for each row, which hold within this process.

    The first is of its series' name and its time. The second is of those and its target.
    """
    if not isinstance(source, WindowDataset) or (panel := source._panel) is None:
        return None
    names = [hash(spelling_key(name)) for name in panel.names(np.arange(len(panel.stops)))]
    kind = panel.times.dtype.kind
    times = panel.times.astype(f"{kind}8[us]") if kind in "mM" else panel.times
    keys = mixed(times.astype(np.float64).view(np.uint64))[panel.ranks]
    keys = mixed(keys + mixed(np.repeat(names, np.diff(panel.stops, prepend=0))))
    targets = source._targets.values.reshape(len(keys), -1).sum(1).astype(np.float32)
    return np.stack([keys, mixed(keys + targets.view(np.uint32))], axis=1)


def may_change_in_training(view: DataSource) -> bool:
    """Whether a checksum covers the attributes of a user's dataset, which may be its counters."""
    return any(
        not isinstance(holder_of(part.source), ArrayDataset | WindowDataset | list | tuple)
        and bool(_attribute_columns(holder_of(part.source), len(part.source)))
        for part in parts_of(view)
    )


def sources_in(source: DataSource) -> Iterator[DataSource]:
    """Yield it, and every view, sum, zip and root source that it reads from."""
    yield source
    inner: Sequence[DataSource] = ()
    if isinstance(source, DatasetView):
        inner = [source._source]
    elif isinstance(source, LoaderSource):
        inner = [source.items]
    elif isinstance(source, ConcatSource | ZippedDataset):
        inner = source._parts
    for each in inner:
        yield from sources_in(each)


def holder_of(source: DataSource) -> Any:
    """Return the user's own object behind a root source."""
    return source._source if isinstance(source, SequenceDataset) else source


def _earlier_copies(rows: Keys) -> Keys:
    """Return for each row how many equal ones come before it."""
    counts, ordered = np.zeros(len(rows), np.uint64), np.sort(rows)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        copies = np.flatnonzero(np.isin(rows, repeated))
        copies = copies[np.argsort(rows[copies], kind="stable")]
        counts[copies] = np.arange(len(copies)) - np.searchsorted(rows[copies], rows[copies])
    return counts


def _row_hashes(source: DataSource) -> Keys | None:
    """Return a hash of each stored row, or None if the rows are not cheap to read."""
    if isinstance(source, ArrayDataset | WindowDataset):
        is_series = isinstance(source, WindowDataset)
        own: Any = source
        columns = own._columns_by_field() if is_series else own._columns
        hashes = [_of_column(each) for each in columns.values()]
    else:
        hashes = [_of_values(each) for each in _attribute_columns(holder_of(source), len(source))]
    if not hashes or any(each is None for each in hashes):
        return None
    result = np.zeros(len(hashes[0]), np.uint64)  # type: ignore[arg-type]
    for each in hashes:
        result = mixed(result + each)  # type: ignore[operator]
    return result


def _attribute_columns(holder: Any, size: int) -> list[Any]:
    """Return a list itself, or the arrays, frames and file names in a dataset of the user's."""
    if isinstance(holder, list | tuple):
        is_plain = 0 < size <= _MOST_ITEMS_OF_A_LIST and not has_objects(digest(holder[0]))
        return [holder] if is_plain else []
    found = []
    for value in [holder] if _is_array(holder) else getattr(holder, "__dict__", {}).values():
        if hasattr(type(value), "select_dtypes"):
            value = value.select_dtypes("number").to_numpy(float)
        is_names = isinstance(value, list) and 0 < len(value) <= _MOST_ITEMS_OF_A_LIST
        is_names = is_names and isinstance(value[0], str | os.PathLike)
        if (is_names or _is_array(value)) and len(value) == size > 1:
            found.append(value)
    # Labels alone would make a dataset that reads its inputs from disk look like any other.
    return found if any(isinstance(each, list) or each.ndim > 1 for each in found) else []


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):  # Shared memory is how workers report to their parent.
        return is_ordinary(value) and value.ndim > 0 and not (value.is_cpu and value.is_shared())
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biufc"


def _of_values(values: Any) -> Keys | None:
    if not isinstance(values, list | tuple):
        is_tensor = isinstance(values, Tensor)
        return _of_rows(
            values, lambda at: values[at] if is_tensor else torch.from_numpy(np.array(values[at]))
        )
    # Without their directories, because the data may be mounted elsewhere after a requeue.
    items = (os.path.basename(each) if _is_path(each) else each for each in values)
    return np.array([int(digest(each)[:16], 16) for each in items], np.uint64)


def _is_path(value: object) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _of_column(column: Column) -> Keys | None:
    values = column.values
    if not (isinstance(values, np.ndarray) or is_ordinary(values)):
        return None
    return _of_rows(values, lambda at: column.gather(np.arange(at.start, at.stop)))


def _of_rows(values: Any, read: Callable[[slice], Tensor]) -> Keys | None:
    """Hash each row as a sum of its 32-bit words, each multiplied by a random number of its own."""
    count, width = len(values), math.prod(values.shape[1:])
    if _is_on_disk(values) and count * width > _MOST_VALUES_FROM_DISK:
        return None
    hashes, step = np.zeros(count, np.uint64), max(1, _VALUES_AT_ONCE // max(width, 1))
    for start in range(0, count if width else 0, step):
        rows = read(at := slice(start, min(start + step, count))).detach().cpu()
        words = raw_bytes(rows.resolve_conj()).numpy().reshape(len(rows), -1)
        words = words if words.shape[1] % 4 else words.view(np.uint32)
        hashes[at] = np.einsum("ij,j->i", words, _multipliers(words.shape[1]))
    return hashes


def _is_on_disk(values: Any) -> bool:
    while isinstance(values, np.ndarray) and not isinstance(values, np.memmap):
        values = values.base
    return isinstance(values, np.memmap)


@cache
def _multipliers(count: int) -> Keys:
    return mixed(np.arange(1, count + 1)) | np.uint64(1)
