"""Work on the leaves of nested tuples, lists, mappings and dataclasses, keeping their types."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.bfloat16, torch.float16)
_USUAL_LEAVES = frozenset({Tensor, int, float, str, bool, type(None)})
DEEPEST = 200  # Python's own limit is met at some 300 levels.
_MOST_REPEATS = 10**6
CHECKED_DEPTH = 8  # A walk that gets so deep calls `check_nesting`, and so a usual one never does.


def children(value: Any) -> dict[Any, Any] | None:
    """A container's contents by key, position or field name; None for a leaf."""
    if type(value) in _USUAL_LEAVES or isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, contents: dict[Any, Any]) -> Any:
    """A container of `like`'s type that holds `contents`."""
    if type(like) is dict:
        return contents
    if isinstance(like, tuple | list):
        kind: Any = type(like)
        return kind(*contents.values()) if hasattr(like, "_fields") else kind(contents.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return contents
    result = copy.copy(like)
    for key, value in contents.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # The dataclass may be frozen.
    return result


def check_nesting(root: Any, name: str = "a batch, an output or a state") -> None:
    """Refuse a value that a walk would never finish. It looks into each container only once."""
    known: dict[int, tuple[int, int, Any]] = {}  # Levels, containers, and the value itself.
    outer: set[int] = set()
    references = 1

    def measure(value: Any) -> tuple[int, int, Any]:
        nonlocal references
        inside = dict(enumerate(value)) if isinstance(value, deque) else children(value)
        if inside is None:
            return 0, 0, value
        if id(value) in outer or len(outer) == DEEPEST:
            raise nesting_error(name, holds_itself=id(value) in outer)
        outer.add(id(value))
        others = (each for each in inside.values() if type(each) not in _USUAL_LEAVES)
        parts = [known.get(id(each)) or measure(each) for each in others]
        outer.remove(id(value))
        references += len(parts)
        levels = 1 + max((part[0] for part in parts), default=0)
        known[id(value)] = levels, 1 + sum(part[1] for part in parts), value
        return known[id(value)]

    levels, containers, _ = measure(root)
    if levels > DEEPEST:
        raise nesting_error(name)
    if containers > references + _MOST_REPEATS:
        raise ValueError(
            f"{name} refers to the same lists or dicts so often that a copy would have "
            f"{containers:,} of them, and the limit is {_MOST_REPEATS:,}; refer to them by number"
        )


def nesting_error(name: str, holds_itself: bool = False) -> ValueError:
    return ValueError(
        f"{name} {'holds itself' if holds_itself else 'is nested too deep'}, and the limit is "
        f"{DEEPEST} levels of lists, dicts and objects; refer to the inner parts by number"
    )


def map_leaves(fn: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    contents = children(value)
    if contents is None:
        return fn(value)
    if depth == CHECKED_DEPTH:
        check_nesting(value)
    return rebuild(value, {key: map_leaves(fn, each, depth + 1) for key, each in contents.items()})


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    contents = children(value)
    if contents is None:
        yield value
        return
    if depth == CHECKED_DEPTH:
        check_nesting(value)
    for child in contents.values():
        yield from leaves(child, depth + 1)


def reachable_leaves(root: Any) -> Iterator[Any]:
    """The leaves of a value of any shape, such as a graph. Each container is entered only once."""
    waiting, seen = [root], {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        if (contents := children(value)) is None:
            yield value
        else:
            seen[id(value)] = value
            waiting += contents.values()


def to_cpu(value: Any) -> Any:
    """A copy on the CPU that shares nothing with the graph, the model or the batch."""
    return map_tensors(_copy_to_cpu, value)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return nn.UninitializedParameter()
    return tensor.detach().to("cpu", copy=True)


def widened(value: Any) -> Any:
    """With its half-precision tensors in float32. Without any, it is the same object."""
    if not any(isinstance(leaf, Tensor) and leaf.dtype in HALF_DTYPES for leaf in leaves(value)):
        return value
    return map_tensors(lambda each: each.float() if each.dtype in HALF_DTYPES else each, value)


def private_copy(value: Any) -> Any:
    # deepcopy of a tensor's row would copy the whole tensor behind it.
    return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x), value)


def join(parts: Sequence[Any], allow_ragged: bool = False) -> Any:
    """Join batches along their items. A list holds items; other containers hold fields.

    With `allow_ragged`, tensors whose items differ in shape give a list with a tensor for each.
    """
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray):
        tensors = [torch.as_tensor(part) for part in parts]
        try:
            return join_tensors(tensors)
        except ValueError:
            if not allow_ragged:
                raise
        rank = max(each.ndim for each in tensors)
        return [item for each in tensors for item in (each if each.ndim == rank else [each])]
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if children(first) is None:
        return None if first is None else list(parts)
    contents = [children(part) or {} for part in parts]
    fields = {key: join([each[key] for each in contents], allow_ragged) for key in contents[0]}
    return rebuild(first, fields)


def join_tensors(tensors: list[Tensor], axis: int = 0, where: str = "") -> Tensor:
    """Join batches that have their items on `axis`. `where` names them in the message."""
    # squeeze() leaves a batch of one item with a dimension too few.
    rank = max(1, *(tensor.ndim for tensor in tensors))
    tensors = [tensor if tensor.ndim == rank else tensor.unsqueeze(axis) for tensor in tensors]
    shapes = {(*tensor.shape[:axis], *tensor.shape[axis + 1 :]) for tensor in tensors}
    if len(shapes) > 1:
        raise ValueError(
            f"cannot join batches whose items have the shapes {sorted(shapes)[:2]}{where}; "
            "pad them to one shape, or give a list with one entry per item"
        )
    return torch.cat(tensors, axis)


def flattened(name: str, value: Any, depth: int = 0) -> list[tuple[str, float]]:
    """A number as it is; a vector or mapping as `name_0`, `name_1`, ... or `name_key`."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    contents = children(value)
    if contents is not None:
        if depth == CHECKED_DEPTH:
            check_nesting(value, "a metric")
        parts = (flattened(f"{name}_{key}", each, depth + 1) for key, each in contents.items())
        return [pair for part in parts for pair in part]
    if not isinstance(value, Real | np.bool_):
        raise TypeError(f"{name!r} must come to numbers, not a {type(value).__name__}")
    return [(name, float(value))]
