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
        places: dict[int, Tensor] = {}
        for path, tensor in _plain_tensors(output, ()):
            if id(tensor) not in places:
                place = self.place_for(path, tensor, items, autocast_dtype)
                if place is not None:
                    places[id(tensor)] = place
        return places

    def place_for(
        self, path: object, tensor: Tensor, items: int | None, autocast_dtype: torch.dtype | None
    ) -> Tensor | None:
        shape, dtype = tensor.shape, tensor.dtype
        if not shape or (rows := shape[0]) != items:
            return None
        if dtype is autocast_dtype:
            dtype = torch.float32
        if path not in self._blocks:
            size = (self._items or self._batches * rows, *shape[1:])
            self._blocks[path] = torch.empty(size, dtype=dtype, device="cpu"), 0
        block, used = self._blocks[path]
        place = block[used : used + rows]
        if place.shape != shape or place.dtype is not dtype:
            return None
        self._blocks[path] = block, used + rows
        return place


def is_plain_tensor(value: Any) -> bool:
    is_strided = type(value) is Tensor and value.layout is torch.strided
    return is_strided and not (value.is_nested or value.is_quantized)


def _plain_tensors(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[object, Tensor]]:
    if type(value) is Tensor:
        if is_plain_tensor(value):
            yield path, value
    elif not isinstance(value, list):  # A list holds items, each of its own shape.
        for key, child in (children(value) or {}).items():
            yield from _plain_tensors(child, (*path, key))


def as_one_block(tensors: Sequence[Tensor]) -> Tensor | None:
    """The rows of all `tensors`, with no copy, if they follow one another in one block."""
    first, end, rows = tensors[0], 0, 0
    for each in tensors:
        if each.layout is not torch.strided or not each.ndim or not each.is_contiguous():
            return None
        in_block = each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not in_block or each.storage_offset() != end or each.shape[1:] != first.shape[1:]:
            return None
        end, rows = end + each.numel(), rows + each.shape[0]
    shape = (rows, *first.shape[1:])
    return first.as_strided((end,), (1,)).view(shape).detach() if end else None
