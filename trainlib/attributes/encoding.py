"""An attribute's value as plain data that remembers its type, and a checksum that follows it.

An encoded value is a scalar, or a tuple whose first item names its kind.
"""

import datetime
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.attributes.members import (
    SCALARS,
    attributes_of,
    has_state_dict,
    is_record,
)
from trainlib.errors import CheckpointError
from trainlib.utils.plain import (
    GENERATORS,
    generator_state,
    is_ordinary,
    raw_bytes,
    set_generator_state,
)
from trainlib.utils.tree import CHECKED_DEPTH, check_nesting

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict, deque, Counter)}
_AS_THEY_ARE = (torch.dtype, torch.device, torch.Size, range)
_DEEPEST = 32  # It also ends a value that holds itself.


class Unsavable(Exception):
    """Its argument is the part of a value that has no encoding."""


def checksum(value: Any, depth: int = 0, seen: dict[int, Any] | None = None) -> object:
    """Equal for equal data. An object that cannot be looked into goes by its identity."""
    if type(value) in SCALARS:
        return type(value), value if value == value else "nan"
    if isinstance(value, Tensor) and is_ordinary(value):
        data = raw_bytes(value.detach().resolve_conj().resolve_neg()).cpu().numpy()
        return value.shape, value.dtype, zlib.crc32(data.data)
    if _is_array(value):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if depth == _DEEPEST:
        return id(value)
    seen = {} if seen is None else seen
    if id(value) in seen:  # As in a graph, whose paths are too many to follow.
        return "seen", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    inner = partial(checksum, depth=depth + 1, seen=seen)
    if isinstance(value, dict):
        return inner(list(value)), inner(list(value.values()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        is_flat = SCALARS.issuperset(map(type, value))
        return list(value) if is_flat else list(map(inner, value))
    if _is_generator(value):
        return inner(generator_state(value))
    if has_state_dict(value) and not isinstance(value, nn.Module):
        return inner(value.state_dict())
    if isinstance(value, count):
        return repr(value)
    if isinstance(value, Iterator) and not hasattr(value, "fileno"):
        # Most do not tell where they are, and so are taken to have moved.
        return getattr(value, "__length_hint__", object)()
    return id(value)


def encoded(value: Any, reference: Callable[[Any], Any], depth: int = 0) -> Any:
    """`reference` gives the encoding of an object that a new run will have too, or else None."""

    def each_of(items: Any) -> list[Any]:
        return [encoded(each, reference, depth + 1) for each in items]

    kind = type(value)
    if kind in SCALARS:
        return ("large", hex(value)) if kind is int and value.bit_length() > 1024 else value
    if depth == _DEEPEST:
        raise Unsavable(value)
    if (known := reference(value)) is not None:
        return known
    if depth == CHECKED_DEPTH:
        try:
            check_nesting(value)
        except ValueError:
            raise Unsavable(value) from None
    if isinstance(value, Tensor) and kind in (Tensor, nn.Parameter):
        is_part = is_ordinary(value) and value.untyped_storage().nbytes() > value.nbytes
        return "tensor", value.detach().clone() if is_part else value.detach(), value.is_cpu
    if _is_array(value):
        return "array", np.asarray(value), isinstance(value, np.generic)
    if kind in _COLLECTIONS.values():
        return "collection", kind.__name__, each_of(value)
    if kind is deque:
        return "deque", value.maxlen, each_of(value)
    if kind in _MAPPINGS.values():
        return "mapping", kind.__name__, each_of(value), each_of(value.values())
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        name = value.default_factory.__name__
        return "defaultdict", name, each_of(value), each_of(value.values())
    if _is_generator(value):
        return "generator", _generator_name(value), *each_of([generator_state(value)])
    if isinstance(value, _AS_THEY_ARE):
        return "plain", value
    if isinstance(value, Path | datetime.datetime):
        return "path" if isinstance(value, Path) else "time", str(value)
    if kind is datetime.timedelta:
        return "duration", value.days, value.seconds, value.microseconds
    if isinstance(value, Enum):
        return "enum", name_of(kind), value.name
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", name_of(kind), each_of(value)
    if is_record(kind) and not isinstance(value, nn.Module):
        attributes = attributes_of(value)
        return "record", name_of(kind), list(attributes), each_of(attributes.values())
    raise Unsavable(value)


def decoded(data: Any, resolve: Callable[[Any], Any], device: torch.device) -> Any:
    """Undo `encoded`. `resolve` gives the object that a reference stands for."""

    def each_of(items: list[Any]) -> list[Any]:
        return [decoded(each, resolve, device) for each in items]

    match data:
        case ("reference", path):
            return resolve(path)
        case ("large", digits):
            return int(digits, 16)
        case ("tensor", tensor, is_on_cpu):
            return tensor.to("cpu" if is_on_cpu else device, copy=True)
        case ("array", array, is_scalar):
            return array[()] if is_scalar else array.copy()
        case ("collection", name, items):
            return _COLLECTIONS[name](each_of(items))
        case ("deque", length, items):
            return deque(each_of(items), length)
        case ("mapping", name, keys, items):
            return _MAPPINGS[name](dict(zip(each_of(keys), each_of(items), strict=True)))
        case ("defaultdict", name, keys, items):
            return defaultdict(_FACTORIES[name], zip(each_of(keys), each_of(items), strict=True))
        case ("generator", name, state):
            set_generator_state(generator := _new_generator(name), *each_of([state]))
            return generator
        case ("plain", value):
            return value
        case ("path", text):
            return Path(text)
        case ("time", text):
            return datetime.datetime.fromisoformat(text)
        case ("duration", *parts):
            return datetime.timedelta(*parts)
        case ("enum", name, member):
            return _class_named(name, lambda kind: issubclass(kind, Enum))[member]
        case ("namedtuple", name, items):
            return tuple.__new__(
                _class_named(name, lambda k: hasattr(k, "_fields")), each_of(items)
            )
        case ("record", name, keys, items):
            record = (kind := _class_named(name, is_record)).__new__(kind)
            for key, item in zip(keys, each_of(items), strict=True):
                object.__setattr__(record, key, item)
            return record
    return data


def name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".replace("__mp_main__", "__main__")


def _class_named(name: str, is_allowed: Callable[[type], bool]) -> Any:
    """The newest such class that the program has defined. A checkpoint never causes an import."""
    classes, seen = [object], set[int]()
    for kind in classes:
        classes += [each for each in type.__subclasses__(kind) if id(each) not in seen]
        seen.update(map(id, type.__subclasses__(kind)))
    for kind in reversed(classes):
        if name.endswith(kind.__name__) and name_of(kind) == name and is_allowed(kind):
            return kind
    raise CheckpointError(f"the checkpoint holds a {name}; define or import that class first")


def _is_array(value: Any) -> bool:
    is_in_memory = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_in_memory and not value.dtype.hasobject and not value.dtype.names


def _is_generator(value: Any) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def _generator_name(generator: Any) -> tuple[str, str]:
    if isinstance(generator, torch.Generator):
        return "torch", str(generator.device)
    if isinstance(generator, np.random.Generator):
        return "numpy", type(generator.bit_generator).__name__
    return "python" if isinstance(generator, random.Random) else "RandomState", ""


def _new_generator(name: tuple[str, str]) -> Any:
    library, variant = name
    if library == "torch":
        return torch.Generator(variant)
    if library == "numpy":
        kinds: Any = np.random.BitGenerator.__subclasses__()
        return np.random.Generator({each.__name__: each for each in kinds}[variant]())
    return random.Random() if library == "python" else np.random.RandomState()
