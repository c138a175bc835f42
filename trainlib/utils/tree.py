"""Work on the leaves of nested tuples, lists, mappings and dataclasses, keeping their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.bfloat16, torch.float16)
_USUAL_LEAVES = frozenset({Tensor, int, float, str, bool, type(None)})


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


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    contents = children(value)
    if contents is None:
        return fn(value)
    return rebuild(value, {key: map_leaves(fn, child) for key, child in contents.items()})


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> Iterator[Any]:
    contents = children(value)
    if contents is None:
        yield value
    else:
        for child in contents.values():
            yield from leaves(child)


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


def flattened(name: str, value: Any) -> list[tuple[str, float]]:
    """A number as it is; a vector or mapping as `name_0`, `name_1`, ... or `name_key`."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    contents = children(value)
    if contents is not None:
        return [pair for key, each in contents.items() for pair in flattened(f"{name}_{key}", each)]
    if not isinstance(value, Real | np.bool_):
        raise TypeError(f"{name!r} must come to numbers, not a {type(value).__name__}")
    return [(name, float(value))]
