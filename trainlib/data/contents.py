"""What any object holds, as bytes that are the same in every process."""

import functools
import inspect
import os
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# An object may refer to a whole corpus, so only so much of it is looked at.
_MOST_VALUES = 8192
_MOST_ENTRIES = 32  # Of one list of objects.
_MOST_ELEMENTS = 65536  # Of one array, or one list of numbers or text.

_SCALARS = (str, bytes, int, float, complex, type(None))
# An item may refer to these, but they are not data, and they change as training goes on.
_NOT_DATA = (
    nn.Module,
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    torch.device,
)


def contents(root: Any) -> Iterator[bytes]:
    """The values in `root`, nearest first, so that one large part cannot crowd out the others."""
    waiting: deque[tuple[Any, tuple[int, ...]]] = deque([(root, ())])
    seen: list[Any] = []  # Kept alive, so that no id is used twice.
    while waiting and len(seen) < _MOST_VALUES:
        value, ancestors = waiting.popleft()
        seen.append(value)
        if id(value) in ancestors:
            continue
        try:
            own, parts = _opened(value)
        except Exception:  # Such as a lock or a file, which cannot be pickled either.
            own, parts = type(value).__name__.encode(), ()
        yield own
        ancestors = (*ancestors, id(value))
        waiting.extend((part, ancestors) for part in parts[: _MOST_VALUES - len(waiting)])


def spread(count: int, most: int) -> NDArray[np.int64]:
    """Up to `most` positions below `count`, evenly spread."""
    return np.linspace(0, count - 1, min(count, most), dtype=np.int64)


def sample_of(values: Sequence[Any], most: int) -> Sequence[Any]:
    if len(values) <= most:
        return values
    return [values[index] for index in spread(len(values), most).tolist()]


def _opened(value: Any) -> tuple[bytes, Sequence[Any]]:
    """A value's own bytes, and the values inside it."""
    if isinstance(value, os.PathLike):
        value = os.path.basename(value)
    if type(value) in _SCALARS:
        return ascii(value).encode(), ()
    if isinstance(value, Tensor):
        return _opened_tensor(value.detach())
    if isinstance(value, np.ndarray | np.generic):
        return _opened_array(np.asarray(value))
    if type(value) in (list, tuple):
        return _opened_list(value)
    if type(value) in (set, frozenset):  # Its order differs between processes.
        return ascii([len(value), sorted(map(ascii, filter(_is_plain, value)))]).encode(), ()
    if type(value) is dict:
        pairs = list(value.items())
        if all(map(_is_plain, value)):  # It may have been filled from a set.
            pairs.sort(key=lambda pair: ascii(pair[0]))
        return b"dict", ([key for key, _ in pairs], [each for _, each in pairs])
    name = type(value).__name__.encode()
    if isinstance(value, (*_NOT_DATA, type)) or inspect.isroutine(value):
        return name, ()
    return name, _state(value)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _SCALARS


def _opened_list(values: Sequence[Any]) -> tuple[bytes, Sequence[Any]]:
    sample = sample_of(values, _MOST_ELEMENTS)
    scalars = [each for each in sample if type(each) in _SCALARS]
    others = [each for each in sample if type(each) not in _SCALARS]
    return ascii([len(values), scalars]).encode(), sample_of(others, _MOST_ENTRIES)


def _opened_tensor(tensor: Tensor) -> tuple[bytes, Sequence[Any]]:
    if tensor.is_nested:
        return b"nested", [list(tensor.unbind())]
    shape = ascii(tuple(tensor.shape)).encode()
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse().coalesce()
        return shape, (entries.indices(), entries.values())
    if tensor.numel() > _MOST_ELEMENTS:
        tensor = tensor.flatten()[torch.from_numpy(spread(tensor.numel(), _MOST_ELEMENTS))]
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy has no bfloat16.
        tensor = tensor.float()
    return shape + tensor.numpy(force=True).tobytes(), ()


def _opened_array(array: NDArray[Any]) -> tuple[bytes, Sequence[Any]]:
    shape = ascii(array.shape).encode()
    if array.size > _MOST_ELEMENTS:
        array = array.flat[spread(array.size, _MOST_ELEMENTS)]
    if array.dtype.hasobject:
        return shape, [array.ravel().tolist()]
    return shape + array.tobytes(), ()


def _state(value: Any) -> list[Any]:
    """What pickle would store, so that a class can leave things out with `__getstate__`."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    _, arguments, state, entries, pairs = (*reduced, None, None, None)[:5]
    if type(state) is dict:
        state = {key: each for key, each in state.items() if not _is_cache(type(value), key)}
    return [arguments, state, list(entries or ()), dict(pairs or ())]


def _is_cache(kind: type, name: Any) -> bool:
    return isinstance(getattr(kind, str(name), None), functools.cached_property)
