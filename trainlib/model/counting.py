"""Count the items of a batch that the user has made."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainlib.errors import logger
from trainlib.model.batch_objects import attributes
from trainlib.utils.tree import CHECKED_DEPTH, check_nesting, children


class Field(NamedTuple):
    """A part of a batch. An object of the user's own class has no shape."""

    path: str
    value: Any
    shape: tuple[int, ...]


class ItemCounter:
    """Counts the batches of an iterable, from their fields and from what a loader has sampled.

    The fields come first, because a collate function may drop items or make several of one.
    """

    def __init__(self, warns: bool = True) -> None:
        self._rows_are_items: bool | None = None  # What batches of several items have shown.
        self._warns = warns

    def count(self, kwargs: Mapping[str, Any], data: Any, sampled: int | None) -> int | None:
        """`kwargs` is what the batch map has made of `data`, for which a loader drew `sampled`."""
        length = _length_of_tensors(kwargs)
        if length is not None and sampled in (None, length):
            return length
        found = list(fields(kwargs))
        arrays = [each for each in found if each.shape]
        lengths = {each.shape[0] for each in arrays}
        if len(lengths) == 1:
            (length,) = lengths
            if sampled is None or sampled == length:
                return length
            if not self._has_rows_as_items(arrays, sampled):
                return sampled
            self._warn_if_unsure(arrays, length, sampled)
            return length
        declared = {_declared_count(each.value) for each in found} - {None}
        if len(declared) == 1:
            return declared.pop()
        if sampled is not None:
            return sampled
        if (of_data := _declared_count(data)) is not None:
            return of_data
        of_objects = {_object_length(each.value) for each in found} - {None}
        return of_objects.pop() if len(of_objects) == 1 and not lengths else None

    def _has_rows_as_items(self, arrays: list[Field], sampled: int) -> bool:
        """For fields of one length other than `sampled`: false if it counts time steps or nodes."""
        if sampled > 1 and not self._rows_are_items:
            has_index = any(_is_graph_index(each.value, sampled) for each in arrays)
            self._rows_are_items = not (has_index or _is_time_first(arrays, sampled))
        if self._rows_are_items is not None:
            return self._rows_are_items
        # One item shows less: labels may be all 0 as its index is, and images have one channel.
        has_index = any(each.path == "batch" and _is_graph_index(each.value, 1) for each in arrays)
        has_images = any(len(each.shape) == 4 for each in arrays)
        return not has_index and (has_images or not _is_time_first(arrays, 1))

    def _warn_if_unsure(self, arrays: list[Field], length: int, sampled: int) -> None:
        is_ragged = length > sampled and length % sampled > 0
        may_be_time_first = sampled > 1 and any(each.shape[1:2] == (sampled,) for each in arrays)
        if (is_ragged or may_be_time_first) and self._warns:
            self._warns = False
            logger.warning(
                "a batch of %d items has fields of length %d, so its loss is taken to be a mean "
                "over %d values; if it is not, define batch_weight on the estimator",
                sampled,
                length,
                length,
            )


def cannot_count(kwargs: Mapping[str, Any]) -> ValueError:
    lengths = {
        path: shape[0] if shape else type(value).__name__ for path, value, shape in fields(kwargs)
    }
    return ValueError(
        f"cannot count the items of a batch whose fields have the lengths {lengths}; "
        "define batch_weight on the estimator"
    )


def _length_of_tensors(kwargs: Mapping[str, Any]) -> int | None:
    """The quick way for the usual batch: nothing but tensors, all of one length."""
    length = None
    for value in kwargs.values():
        if type(value) is not Tensor or not value.ndim:
            return None
        own = value.size(0)
        if own != length and length is not None:
            return None
        length = own
    return length


def fields(value: Any, path: str = "", depth: int = 0) -> Iterator[Field]:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield Field(path, value, _shape_of(value))
    elif isinstance(value, list):
        # Of items that are lists, torch's DataLoader makes a list with one tensor for each entry.
        inner = _shape_of(value[0])[:1] if value and isinstance(value[0], Tensor) else ()
        yield Field(path, value, (len(value), *inner))
    elif isinstance(value, tuple) and value and all(isinstance(each, str) for each in value):
        yield Field(path, value, (len(value),))  # How torch's DataLoader batches text.
    elif (contents := children(value)) is None:
        if not isinstance(value, str | int | float | None):
            yield Field(path, value, ())
    elif type(value) not in (dict, tuple) and (count := _declared_count(value)) is not None:
        yield Field(path, value, (count,))
    else:
        if depth == CHECKED_DEPTH:
            check_nesting(value, "the batch")
        for key, child in contents.items():
            yield from fields(child, f"{path}.{key}" if path else str(key), depth + 1)


def _shape_of(array: Any) -> tuple[int, ...]:
    """Of a nested tensor, only the length."""
    return (array.size(0),) if getattr(array, "is_nested", False) else tuple(array.shape)


def _declared_count(value: Any) -> int | None:
    """The number of items that a packed sequence, a batch of graphs or the like says it has."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    # In a mapping or a dataclass, `batch_size` is a field like any other.
    for name in ("num_graphs", "batch_size") if children(value) is None else ("num_graphs",):
        with suppress(Exception):  # It may be a property that only some objects can compute.
            if isinstance(count := getattr(value, name), Integral):
                return int(count)
    return None


def _object_length(value: Any) -> int | None:
    if hasattr(type(value), "node_stores"):  # One graph of torch_geometric; `len` counts its keys.
        return 1
    with suppress(TypeError):
        return len(value)
    if shape := getattr(value, "shape", None):  # A sparse matrix of SciPy's has no `len`.
        return int(shape[0])
    lengths = {each.shape[0] for each in fields(attributes(value)) if each.shape}
    return lengths.pop() if len(lengths) == 1 else None


def _is_time_first(arrays: list[Field], items: int) -> bool:
    """Whether every field has the items on axis 1. An attention mask has time on both."""
    second = {each.shape[1:2] for each in arrays}
    return (items,) in second and second <= {(items,), arrays[0].shape[:1]}


def _is_graph_index(value: Any, graphs: int) -> bool:
    """Whether it runs 0, 0, 1, 1, 1, 2, ... over the nodes of that many graphs."""
    if not isinstance(value, Tensor) or value.dtype is not torch.int64 or value.ndim != 1:
        return False
    return bool(value.cpu().unique_consecutive().tolist() == list(range(graphs)))
