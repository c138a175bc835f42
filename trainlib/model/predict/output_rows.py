"""Collect the outputs of `predict` where they will stay, so that joining them copies nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainlib.utils.tree import children

_CUT_AT_ONCE = 64  # Views that are made in one call, which is quicker than a slice for each batch.


class OutputRows:
    """For each tensor in `forward`'s output, one block with room for the rows of all batches.

    Memory that has not been written to takes no room, so a block may be larger than it need be.
    """

    def __init__(self, items: int | None, batches: int, autocast_dtype: torch.dtype | None) -> None:
        """The items of all the data if they are known, and otherwise its batches, or 0."""
        self._items, self._batches, self._autocast_dtype = items, batches, autocast_dtype
        self._blocks: dict[object, _Block] = {}

    def places_for(self, output: Any, items: int | None) -> dict[int, Tensor]:
        """By their ids, where those of a batch's tensors can go that have a row for each item."""
        places = {}
        for path, tensor in _tensors(output, ()):
            if id(tensor) not in places and (place := self.place(tensor, items, path)) is not None:
                places[id(tensor)] = place
        return places

    def place(self, tensor: Tensor, items: int | None, path: object = ()) -> Tensor | None:
        """Where one tensor can go. With no `path` it is the whole output."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        shape, dtype = tensor.shape, tensor.dtype
        if not shape or shape[0] != items:
            return None
        if dtype is self._autocast_dtype:
            dtype = torch.float32
        if path not in self._blocks:
            whole = (self._items or self._batches * shape[0], *shape[1:])
            self._blocks[path] = _Block(torch.empty(whole, dtype=dtype, device="cpu"))
        return self._blocks[path].take(shape, dtype)


class _Block:
    """Hands out its rows in turn."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._dtype, self._used = tensor, tensor.dtype, 0
        self._shape: torch.Size | None = None
        self._ready: list[Tensor] = []  # The next places of that shape, the first of them last.

    def take(self, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        if dtype is not self._dtype:
            return None
        if shape != self._shape or not self._ready:
            count = min(_CUT_AT_ONCE, (len(self._tensor) - self._used) // max(shape[0], 1))
            if not count or shape[1:] != self._tensor.shape[1:]:
                return None
            rows = self._tensor[self._used : self._used + count * shape[0]]
            self._shape, self._ready = shape, [*reversed(rows.view(count, *shape).unbind())]
        self._used += shape[0]
        return self._ready.pop()


def _tensors(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[object, Tensor]]:
    if type(value) is Tensor:
        yield path, value
    elif not isinstance(value, list):  # A list holds items, each of its own shape.
        for key, child in (children(value) or {}).items():
            yield from _tensors(child, (*path, key))


def as_one_block(tensors: Sequence[Tensor]) -> Tensor | None:
    """The rows of all `tensors`, with no copy, if they follow one another in one block."""
    first, rows = tensors[0], 0
    if first.layout is not torch.strided or not first.ndim or first.storage_offset():
        return None
    address, row_shape = first.data_ptr(), first.shape[1:]
    for each in tensors:
        if each.layout is not torch.strided or not each.is_contiguous():
            return None
        shape = each.shape
        if not shape or shape[1:] != row_shape or each.dtype is not first.dtype:
            return None
        if each.data_ptr() != address:
            return None
        address, rows = address + each.nbytes, rows + shape[0]
    if not 0 < address - first.data_ptr() <= first.untyped_storage().nbytes():
        return None  # Tensors of their own may happen to be neighbours.
    return first.as_strided((rows * row_shape.numel(),), (1,)).view(rows, *row_shape).detach()
