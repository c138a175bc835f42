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

T = TypeVar("T")

_AS_IS = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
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
    value: Any, path: str = "state", store: Callable[[Tensor], Any] = Tensor.detach
) -> Any:
    """A copy of the containers, with each tensor as `store` gives it. `path` is for errors."""
    if type(value) in _AS_IS:
        return value
    if type(value) is dict:  # Most of a snapshot, and so ahead of the slower tests.
        return _plain_items(value, path, store)
    if type(value) in (list, tuple) and _AS_IS.issuperset(map(type, value)):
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
        return {_TAG: "deque", "items": to_plain(list(value), path, store), "maxlen": value.maxlen}
    if isinstance(value, range):
        return {_TAG: "range", "bounds": [value.start, value.stop, value.step]}
    if isinstance(value, array):
        return {_TAG: "typed list", "typecode": value.typecode, "items": value.tolist()}
    if isinstance(value, Mapping):
        return _mapping_like(value, _plain_items(value, path, store))
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, Set) else list
        return kind(each if type(each) in _AS_IS else to_plain(each, path, store) for each in value)
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold; "
        "use tensors, arrays, numbers, text, and lists or dicts of them"
    )


def _plain_items(
    mapping: Mapping[Any, Any], path: str, store: Callable[[Tensor], Any]
) -> dict[Any, Any]:
    items = {}
    for key, value in mapping.items():
        plain = value if type(value) in _AS_IS else to_plain(value, f"{path}[{key!r}]", store)
        items[key if type(key) in _AS_IS else to_plain(key, path)] = plain
    return items


def from_plain(value: Any) -> Any:
    """Undo `to_plain`."""
    if type(value) in (list, tuple):
        return type(value)(each if type(each) in _AS_IS else from_plain(each) for each in value)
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
            return range(*value["bounds"])
        case "typed list":
            return array(value["typecode"], value["items"])
    return _mapping_like(value, {key: from_plain(each) for key, each in value.items()})


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if not isinstance(original, Counter | OrderedDict):
        return items
    result = Counter(items) if isinstance(original, Counter) else OrderedDict(items)
    vars(result).update(vars(original))  # A state dict has its modules' versions in an attribute.
    return result
