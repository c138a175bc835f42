"""Collect the outputs of `predict` where they will stay, so that joining them copies nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainlib.tree import children


class OutputRows:
    """For each tensor in `forward`'s output, one block with room for the rows of all batches.

    Memory that has not been written to takes no room, so a block may be larger than it need be.
    """

    def __init__(self, items: int | None, batches: int) -> None:
        """The items of all the data if they are known, and otherwise its batches, or 0."""
        self._items, self._batches = items, batches
        self._blocks: dict[object, tuple[Tensor, int]] = {}  # Each with the rows that are in use.

    def places_for(
        self, output: Any, items: int | None, autocast_dtype: torch.dtype | None
    ) -> dict[int, Tensor]:
        """By their ids, where those of a batch's tensors can go that have a row for each item."""
        places = {}
        for path, tensor in _plain_tensors(output, ()):
            if tensor.shape[:1] != (items,) or id(tensor) in places:
                continue
            rows, dtype = (
                len(tensor),
                torch.float32 if tensor.dtype is autocast_dtype else tensor.dtype,
            )
            if path not in self._blocks:
                shape = (self._items or self._batches * rows, *tensor.shape[1:])
                self._blocks[path] = torch.empty(shape, dtype=dtype, device="cpu"), 0
            block, used = self._blocks[path]
            place = block[used : used + rows]
            if place.shape == tensor.shape and place.dtype is dtype:
                places[id(tensor)], self._blocks[path] = place, (block, used + rows)
        return places


def _plain_tensors(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[object, Tensor]]:
    if type(value) is Tensor:
        if value.layout is torch.strided and not (value.is_nested or value.is_quantized):
            yield path, value
    elif not isinstance(value, list):  # A list holds items, each of its own shape.
        for key, child in (children(value) or {}).items():
            yield from _plain_tensors(child, (*path, key))


def as_one_block(tensors: Sequence[Tensor]) -> Tensor | None:
    """The rows of all `tensors`, with no copy, if they follow one another in one block."""
    first, end = tensors[0], 0
    for each in tensors:
        if each.layout is not torch.strided or not each.ndim or not each.is_contiguous():
            return None
        in_block = each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not in_block or each.storage_offset() != end or each.shape[1:] != first.shape[1:]:
            return None
        end += each.numel()
    shape = (sum(map(len, tensors)), *first.shape[1:])
    return first.as_strided((end,), (1,)).view(shape).detach() if end else None
