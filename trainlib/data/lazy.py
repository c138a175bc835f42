"""Arrays that stay in a file or a store, such as h5py's and zarr's. Imports neither library."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.errors import optional_import


def is_lazy_array(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(value, "shape")


def lazy_or_labels(array: Any) -> Any:
    """Numbers are left where they are. Text is read now, because it must be numbered."""
    if array.ndim and np.dtype(array.dtype).kind in "biufc":
        return LazyArray(array)
    is_h5py_text = hasattr(array, "asstr") and array.dtype.kind in "OS"
    return np.asarray((array.asstr() if is_h5py_text else array)[...])


class LazyArray:
    """Reads the rows that it is asked for, in any order and with repeats, in one request."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype, self.ndim = tuple(array.shape), np.dtype(array.dtype), array.ndim
        self._file = os.path.abspath(array.file.filename) if hasattr(array, "file") else None

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, positions: NDArray[np.int64]) -> NDArray[Any]:
        rows, inverse = np.unique(positions, return_inverse=True)  # h5py needs them to ascend.
        if rows.size == 0:
            return np.empty((0, *self.shape[1:]), self.dtype)
        is_range = rows[-1] - rows[0] == len(rows) - 1
        values = self._array[slice(int(rows[0]), int(rows[-1]) + 1) if is_range else rows]
        return np.asarray(values)[inverse]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._array[...], dtype)

    def __deepcopy__(self, memo: object) -> "LazyArray":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """h5py's objects cannot be pickled, so another process opens the file for itself."""
        if self._file is None:
            return LazyArray, (self._array,)
        if self._array.file.mode != "r" or not os.path.isfile(self._file):
            raise ValueError(
                f"other processes cannot read {self._array.name} of {self._file}; close the file, "
                "and open it by its path with mode 'r'"
            )
        return _reopened, (self._file, self._array.name)


def _reopened(file: str, name: str) -> LazyArray:
    return LazyArray(optional_import("h5py", "this dataset").File(file, "r")[name])
