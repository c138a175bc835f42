"""Run `forward` on another number of items, to measure which axes hold the items."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from trainlib.utils.tree import children, leaves, private_copy, rebuild

Field: TypeAlias = Tensor | PackedSequence | list[Any]
Forward: TypeAlias = Callable[[Mapping[str, Any]], Any]
"""Gives the output for a mapped batch, and leaves no mark."""

SIZES = (2, 3)  # Not 1, which `squeeze` removes.


def leading_field(arguments: Mapping[str, Any]) -> Field | None:
    """The first of `forward`'s arguments that has a length."""
    for value in arguments.values():
        if isinstance(value, list | PackedSequence) or (isinstance(value, Tensor) and value.ndim):
            return value
        if (found := leading_field(children(value) or {})) is not None:
            return found
    return None


def length(field: Field, axis: int) -> int:
    if isinstance(field, PackedSequence):
        return int(field.batch_sizes[0])
    return len(field) if isinstance(field, list) else field.size(axis)


def copies_of_last(value: Any, items: int, axis: int, count: int) -> Any:
    """A batch of `count` copies of the last of its `items`, which are on `axis` where they can be.

    Copies of one item have the same lengths and padding, so nothing changes but their number.
    """
    if isinstance(value, Tensor) and value.ndim:
        for each in (axis, 1 - axis):
            if value.shape[each : each + 1] == (items,):
                return value.index_select(
                    each, torch.full((count,), items - 1, device=value.device)
                )
    elif isinstance(value, PackedSequence):
        return pack_sequence(unpack_sequence(value)[-1:] * count)
    elif isinstance(value, list) and len(value) == items:
        return [private_copy(value[-1]) for _ in range(count)]
    elif type(value) is tuple and len(value) == items and isinstance(value[0], str):
        return value[-1:] * count  # How torch's DataLoader batches text.
    elif isinstance(value, Tensor | str | int | float | None):
        return value
    elif (contents := children(value)) is not None:
        parts = {key: copies_of_last(each, items, axis, count) for key, each in contents.items()}
        return rebuild(value, parts)
    # To cut only some fields could send an index out of range, which on a GPU ends the process.
    raise ValueError("the batch cannot be taken apart into its items")


def input_axis(forward: Forward, arguments: Mapping[str, Any], output: Any) -> int:
    """For a batch whose shapes allow both: 1 if it is measured to be time-first, and else 0.

    An item gives the same output wherever it stands, and a time step does not.
    """
    field = leading_field(arguments)
    assert field is not None
    whole = [each for each in leaves(output) if isinstance(each, Tensor)]

    def matches(axis: int) -> int:
        with suppress(Exception):
            items = length(field, axis)
            part = forward(copies_of_last(arguments, items, axis, 2))
            tensors = (each for each in leaves(part) if isinstance(each, Tensor))
            return sum(_repeats_last(*pair, items) for pair in zip(whole, tensors, strict=True))
        return 0

    on_first = matches(0)
    return int(on_first < len(whole) and matches(1) > on_first)


def _repeats_last(whole: Tensor, part: Tensor, items: int) -> bool:
    """Whether `part` is two copies of the last entry of `whole`, on an axis of length `items`."""
    if whole.layout is not torch.strided or whole.is_nested or not whole.numel():
        return False
    tolerance = 1e-2 * float(whole.double().nan_to_num(0, 0, 0).abs().max())  # Enough for bf16.
    axes = [axis for axis, size in enumerate(whole.shape) if size == items]
    for last in (whole.index_select(axis, torch.tensor([items - 1] * 2)) for axis in axes):
        if last.shape == part.shape and last.double().allclose(part.double(), 0, tolerance, True):
            return True
    return False
