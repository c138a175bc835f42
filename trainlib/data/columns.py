"""One field of an array-backed dataset, read with a single gather."""

import mmap
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.data.base import Positions
from trainlib.data.collate import as_tensor
from trainlib.data.frames import as_array, frame_field, is_frame, series_field


class Column:
    """Tensors and numeric arrays are shared with the caller, never copied whole."""

    def __init__(self, given: Any, label: str) -> None:
        self.classes: Sequence[Any] | None = None
        values = given
        if is_frame(given):
            values, _ = frame_field(given, list(given.columns))
        elif hasattr(given, "to_numpy"):
            values, self.classes = series_field(given, label)
        elif not isinstance(given, Tensor | np.ndarray):
            values = _from_list(given, label)
        if values.ndim == 0:
            raise ValueError(f"{label} is a single value; it needs one row per item")
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biufc":
            values, self.classes = series_field(values, label)
        self.values: Any = values.detach() if isinstance(values, Tensor) else values
        self._given = given  # Kept alive, so that nothing else takes its identity.

    def __len__(self) -> int:
        return len(self.values)

    def identity(self) -> Hashable:
        return id(self._given)

    def gather(self, positions: Positions) -> Tensor:
        values = self.values
        if not isinstance(values, Tensor):
            # take is faster, but it first copies the whole of a strided array.
            whole = values.flags.c_contiguous and values.flags.aligned
            rows = values.take(positions, 0) if whole else values[positions]
            return as_tensor(np.ascontiguousarray(rows))
        index = torch.from_numpy(positions)
        if not values.is_cpu:
            index = index.to(values.device, non_blocking=values.is_cuda)
        return values.index_select(0, index)

    def keys(self, positions: Positions) -> Any:
        """Values for splitting: text as text, and float64 with all of its digits."""
        values = (
            self.gather(positions) if isinstance(self.values, Tensor) else self.values[positions]
        )
        if self.classes is None:
            return values
        names = np.fromiter(self.classes, object, len(self.classes))
        return names[values.cpu().numpy() if isinstance(values, Tensor) else values]

    def to(self, device: torch.device | str) -> "Column":
        moved = object.__new__(Column)
        values = (
            self.values if isinstance(self.values, Tensor) else as_tensor(np.array(self.values))
        )
        vars(moved).update(vars(self), values=values.to(device))
        return moved

    def __getstate__(self) -> dict[str, Any]:
        """A memory map travels to a spawned worker as its file's name, not its contents."""
        state = {"classes": self.classes, "values": self.values}
        root = self.values
        while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
            root = root.base
        mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        if mapped and root.mode != "c" and os.path.isfile(root.filename or ""):
            values = self.values
            start = root.offset + values.ctypes.data - root.ctypes.data
            state["values"] = (root.filename, values.shape, values.dtype, start, values.strides)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.classes, self.values = state["classes"], state["values"]
        if isinstance(self.values, tuple):
            path, shape, dtype, start, strides = self.values
            self.values = np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)
        self._given = self.values


def _from_list(given: Any, label: str) -> Any:
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(
            f"{label} must be a tensor, array, column or list, not {type(given).__name__}"
        )
    try:
        return as_array(given)
    except ValueError:
        raise ValueError(f"{label} has rows of unequal length; use a SequenceDataset") from None
