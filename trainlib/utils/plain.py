"""State as the plain data that `torch.load(weights_only=True)` reads, so loading runs no code."""

import random
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.utils.tree import CHECKED_DEPTH, check_nesting

T = TypeVar("T")

_AS_IS = {type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size}
_SCALARS = _AS_IS | {int}
_MOST_BITS = 2000  # Of an integer. torch writes one of 256 bytes, but cannot read it.
_TAG = "__trainlib__"

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class InMemory(Generic[T]):
    """A piece of state, such as a function, that passes from one call of `train` to the next.

    It cannot go to disk, and a checkpoint holds None in its place.
    """

    value: T


class Shards:
    """Stands in a file for a tensor whose parts the ranks have written to files of their own.

    Attributes:
        parts: Each one's "file" and "offset" in bytes, and its "start" and "shape" in the tensor.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, parts: list[Any]) -> None:
        self.shape, self.dtype, self.parts = torch.Size(shape), dtype, parts

    def to_plain(self) -> dict[str, Any]:
        return {_TAG: "shards", "shape": [*self.shape], "dtype": self.dtype, "parts": self.parts}


class HostCopies:
    """A `store` that gives each tensor on the CPU, so that its file loads on any machine.

    A tensor that is there already is shared, unless a function to `copy` dense tensors is given.
    """

    def __init__(self, copy: Callable[[Tensor], Tensor] | None = None) -> None:
        self._copy = copy
        self._copies: dict[object, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if (tensor.is_cpu and self._copy is None) or tensor.is_meta:
            return tensor.detach()
        if not is_ordinary(tensor):
            return tensor.detach().to("cpu", copy=True)
        # Tied weights share one copy. The original is held so that its address is not used again.
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._copies:
            self._copies[key] = tensor, (self._copy or Tensor.cpu)(tensor.detach())
        return self._copies[key][1]


def is_ordinary(tensor: Any) -> bool:
    """Whether it is an ordinary tensor, which its shape, dtype and bytes describe in full."""
    is_strided = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def raw_bytes(tensor: Tensor) -> Tensor:
    """Its values in row-major order, as flat uint8. Of a contiguous tensor this is a view."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def to_plain(
    value: Any, path: str = "state", store: Callable[[Tensor], Any] = Tensor.detach, depth: int = 0
) -> Any:
    """A copy of the containers, with each tensor as `store` gives it. `path` is for errors."""
    if type(value) in _AS_IS:
        return value
    if type(value) is int:
        return value if value.bit_length() <= _MOST_BITS else {_TAG: "int", "hex": hex(value)}
    if depth == CHECKED_DEPTH:
        check_nesting(value, path)
    if type(value) is dict:  # Most of a snapshot, and so ahead of the slower tests.
        return _plain_mapping(value, path, store, depth + 1)
    if type(value) in (list, tuple) and _are_plain(value):
        return value[:]
    if isinstance(value, Tensor):
        return {_TAG: "unbuilt"} if nn.parameter.is_lazy(value) else store(value)
    if isinstance(value, InMemory):
        return None
    if type(value) is bytes:
        return value or {_TAG: "no bytes"}  # Empty bytes are pickled as a call that torch refuses.
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return to_plain(item, path, store)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_TAG: "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if isinstance(value, deque):
        items = to_plain(list(value), path, store, depth)
        return {_TAG: "deque", "items": items, "maxlen": value.maxlen}
    if isinstance(value, range):
        return {_TAG: "range", "bounds": to_plain([value.start, value.stop, value.step])}
    if isinstance(value, array):
        return {_TAG: "typed list", "typecode": value.typecode, "items": value.tolist()}
    if isinstance(value, Mapping):
        return _mapping_like(value, _plain_mapping(value, path, store, depth + 1))
    if isinstance(value, Set):
        return {_plain_key(each, path) for each in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = [to_plain(each, path, store, depth + 1) for each in value]
        return tuple(items) if isinstance(value, tuple) else items
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold; "
        "use tensors, arrays, numbers, text, and lists or dicts of them"
    )


def _are_plain(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    return max(map(int.bit_length, values)) <= _MOST_BITS if kinds == {int} else kinds <= _AS_IS


def _plain_mapping(
    mapping: Mapping[Any, Any], path: str, store: Callable[[Tensor], Any], depth: int
) -> dict[Any, Any]:
    items = {}
    for key, value in mapping.items():
        key = key if type(key) is str else _plain_key(key, path)
        if type(value) in _AS_IS or (type(value) is int and value.bit_length() <= _MOST_BITS):
            items[key] = value
        else:
            items[key] = to_plain(value, f"{path}[{key!r}]", store, depth)
    return {_TAG: "pairs", "items": list(items.items())} if _TAG in items else items


def _plain_key(key: Any, path: str) -> Any:
    try:
        hash(plain := to_plain(key, path))
    except TypeError:
        raise TypeError(
            f"{path} has a {type(key).__name__} as a key or in a set, which a checkpoint cannot "
            f"hold; use text, numbers of up to {_MOST_BITS} bits, and tuples of them"
        ) from None
    return plain


def from_plain(value: Any) -> Any:
    """Undo `to_plain`."""
    if type(value) in (list, tuple):
        return type(value)(each if type(each) in _SCALARS else from_plain(each) for each in value)
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "array":
            return value["data"].numpy().view(value["dtype"]).reshape(value["shape"])
        case "unbuilt":  # Of a lazy layer that had not run yet.
            return nn.UninitializedParameter()
        case "shards":
            return Shards(value["shape"], value["dtype"], value["parts"])
        case "no bytes":
            return b""
        case "deque":
            return deque(from_plain(value["items"]), value["maxlen"])
        case "range":
            return range(*from_plain(value["bounds"]))
        case "int":
            return int(value["hex"], 16)
        case "pairs":  # Of a mapping that has the tag among its own keys.
            return _mapping_like(value, dict(from_plain(value["items"])))
        case "typed list":
            return array(value["typecode"], value["items"])
    return _mapping_like(value, {key: from_plain(each) for key, each in value.items()})


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if not isinstance(original, Counter | OrderedDict):
        return items
    result = Counter(items) if isinstance(original, Counter) else OrderedDict(items)
    vars(result).update(vars(original))  # A state dict has its modules' versions in an attribute.
    return result
