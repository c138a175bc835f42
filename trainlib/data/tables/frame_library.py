"""Make frames and columns with the library of the user's own, which is pandas or polars."""

import sys
from collections.abc import Sequence
from typing import Any

from trainlib.data.tables.frames import is_categorical


def library_of(data: Any) -> Any:
    return sys.modules["pandas" if hasattr(data, "iloc") else "polars"]


def take_rows(data: Any, positions: Any) -> Any:
    """Return the rows of a frame or a column by position, with no index of their own."""
    return data.iloc[positions].reset_index(drop=True) if hasattr(data, "iloc") else data[positions]


def column_like(column: Any, values: Sequence[Any]) -> Any:
    """Return a column of the same type. Its categories would not hold new values, and are lost."""
    return library_of(column).Series(values, dtype=None if is_categorical(column) else column.dtype)
