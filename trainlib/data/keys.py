"""Turn what the user passes as `stratify`, `groups` or `by` into one class number per item."""

from collections.abc import Callable, Mapping, Sized
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.base import BatchedDataset, Key, Positions
from trainlib.data.frames import column_values, factorize
from trainlib.errors import nearest
from trainlib.rng import seeded
from trainlib.tree import children

_CHUNK = 256


class Classes(NamedTuple):
    """Each item's class, numbered from 0, and the columns that the classes came from."""

    codes: Positions
    columns: list[NDArray[Any]]

    def name(self, code: int) -> Any:
        item = int(np.argmax(self.codes == code))
        values = tuple(column[item : item + 1].tolist()[0] for column in self.columns)
        return values[0] if len(values) == 1 else values


def field_of(item: Any, field: Any) -> Any:
    fields = children(item) or {}
    if isinstance(field, str) and field in getattr(item, "_fields", ()):
        return getattr(item, field)
    if isinstance(field, Integral) and not isinstance(item, Mapping) and int(field) < 0:
        field = int(field) + len(fields)
    if field not in fields:
        raise ValueError(f"the items have no field {field!r}; {nearest(field, fields)}")
    return fields[field]


def scan(dataset: BatchedDataset[Any, Any], positions: Positions, fn: Callable[[Any], Any]) -> Any:
    """`fn` of each item, holding few items at a time."""
    values = []
    with seeded(0):  # A split depends on its own seed alone, even if reading is random.
        for start in range(0, len(positions), _CHUNK):
            for item in dataset._items(positions[start : start + _CHUNK], None):
                value = fn(item)
                values.append(value.tolist() if isinstance(value, Tensor | np.ndarray) else value)
    return values


def classes_of(dataset: BatchedDataset[Any, Any], key: Key, option: str) -> Classes:
    columns = _columns(dataset, key, option)
    codes, _ = factorize(columns[0], option)
    for column in columns[1:]:
        more, names = factorize(column, option)
        codes, _ = factorize(codes * len(names) + more, option)
    return Classes(codes, columns)


def narrowed(key: Any, whole: BatchedDataset[Any, Any], part: BatchedDataset[Any, Any]) -> Any:
    """A key written for the view `whole`, as a key for one part of its split."""
    if isinstance(key, list | tuple) and _is_several(key, len(whole)):
        return [narrowed(each, whole, part) for each in key]
    if isinstance(key, str) or not isinstance(key, Sized) or len(key) != len(whole):
        return key
    place = np.empty(whole.indices.max() + 1, np.int64)
    place[whole.indices] = np.arange(len(whole))
    return column_values(key, "by")[place[part.indices]]


def _columns(dataset: BatchedDataset[Any, Any], key: Any, option: str) -> list[NDArray[Any]]:
    size = len(dataset)
    if isinstance(key, list | tuple) and _is_several(key, size):
        return [column for each in key for column in _columns(dataset, each, option)]
    if isinstance(key, Integral | str):
        key = dataset._view()._field(key if isinstance(key, str) else int(key), np.arange(size))
    elif callable(key):
        key = scan(dataset._view(), np.arange(size), key)
    values = column_values(key, option)
    if values.ndim == 0 or len(values) != size:
        count = len(values) if values.ndim else 1
        raise ValueError(f"{option} has {count} values for {size} items; give one per item")
    return list(values.reshape(size, -1).T)


def _is_several(keys: list[Any] | tuple[Any, ...], size: int) -> bool:
    """Whether a list holds keys rather than one value per item."""
    if len(keys) == size or not 0 < len(keys) <= 8:
        return False
    return all(
        isinstance(key, Integral | str) or callable(key) or hasattr(key, "__len__") for key in keys
    )
