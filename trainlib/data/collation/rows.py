"""Quicker ways to read datasets whose items are rows of arrays.

A long sum of datasets reads row by row, since gathering from each and joining the results costs far
more when each gives only one row. An evaluation reads many small batches at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.collation.collate import as_tensor
from trainlib.utils.plain import is_ordinary

_BYTES_READ_AT_ONCE = 2**19


class StoredRows(NamedTuple):
    """The arrays whose rows are a dataset's items.

    Attributes:
        names: The fields' names, or None if an item is a tuple.
        chosen: The row of each item, or None if it is the item's own position.
    """

    arrays: Sequence[Any]
    names: tuple[Any, ...] | None = None
    chosen: NDArray[np.int64] | None = None

    def layout(self) -> Any:
        """Equal for two datasets whose rows can be stacked as they are."""
        kinds = [(a.dtype, a.shape[1:], getattr(a, "device", None)) for a in self.arrays]
        return self.names, [tuple(map(str, kind)) for kind in kinds]


def can_stack(parts: Sequence[StoredRows]) -> bool:
    # Subclasses, such as masked arrays, index in their own ways.
    types = {type(array) for part in parts for array in part.arrays}
    layout = parts[0].layout()
    return types <= {Tensor, np.ndarray, np.memmap} and all(p.layout() == layout for p in parts)


def stack_rows(parts: Sequence[StoredRows], positions: Sequence[int]) -> Any:
    """A batch whose items are each at one of `positions`, in the part that goes with it."""
    places = [
        (part.arrays, at if part.chosen is None else part.chosen.item(at))
        for part, at in zip(parts, positions, strict=True)
    ]
    fields = []
    for field, first in enumerate(parts[0].arrays):
        rows = [arrays[field][row] for arrays, row in places]
        is_tensor = isinstance(first, Tensor)
        fields.append(torch.stack(rows) if is_tensor else as_tensor(np.array(rows, first.dtype)))
    names = parts[0].names
    return tuple(fields) if names is None else dict(zip(names, fields, strict=True))


def read_adjacent(
    stored: StoredRows, gather: Callable[[NDArray[np.int64]], Any], starts: range
) -> Iterator[Any]:
    """The batches that begin at `starts`. `gather` gives the items at some positions as one."""
    split_copy: Any = torch.split_copy
    can_slice = stored.chosen is None and all(map(is_ordinary, stored.arrays))
    start, size, count = starts.start, starts.step, 1
    while start < starts.stop:
        stop = min(start + count * size, starts.stop)
        if can_slice and count > 1:
            fields = [array[start:stop] for array in stored.arrays]
        else:
            rows = gather(np.arange(start, stop))
            fields = list(rows.values() if stored.names else rows)
        # Copies, because a batch may be changed in place, and one that is kept must hold no other.
        columns = [split_copy(each, size) if count > 1 else [each] for each in fields]
        for batch in zip(*columns, strict=True):
            yield dict(zip(stored.names, batch, strict=True)) if stored.names else batch
        if start == starts.start and all(map(is_ordinary, fields)):
            count = max(1, _BYTES_READ_AT_ONCE // (sum(each.nbytes for each in fields) or 1))
        start = stop
