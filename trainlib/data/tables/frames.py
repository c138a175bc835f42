"""Columns of pandas and polars frames, and text, as NumPy arrays. Imports neither library."""

import datetime
import math
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.tables.values import (
    as_number,
    check_float_cast,
    check_integer_cast,
    check_mask,
    check_not_quantities,
    check_spellings,
    first_non_number,
    spelling_key,
)
from trainlib.errors import listed, nearest

TIMES = (datetime.date, datetime.time, datetime.timedelta)
ONE_COLUMN = (str, int, np.integer)


def is_frame(data: object) -> bool:
    # The type is checked, because a user's dataset may well have an attribute named `columns`.
    return hasattr(type(data), "columns") and hasattr(type(data), "to_numpy")


def as_array(column: Any) -> NDArray[Any]:
    values = np.asarray(column.to_numpy() if hasattr(column, "to_numpy") else column)
    if values.dtype.kind == "U" and isinstance(column, list | tuple):
        # In an array of strings, a NaN among the text would become "nan".
        return np.array(column, dtype=object)
    return values


def column_values(column: Any, label: str) -> NDArray[Any]:
    """The values by position, whatever the index. A missing value is an error."""
    if isinstance(column, Tensor):
        return (column.double() if column.is_floating_point() else column).numpy(force=True)
    if hasattr(column, "isna"):
        refuse_rows(np.asarray(column.isna()), label, "missing")
    elif hasattr(column, "is_null"):
        refuse_rows(column.is_null().to_numpy(), label, "missing")
    check_mask(column, label)
    values = as_array(column)
    if values.dtype == object and values.size:
        values = _objects_to_numbers(values, label)
    if values.dtype.kind == "f":
        refuse_rows(~np.isfinite(values), label, "NaN or infinite")
    return values


def _objects_to_numbers(values: NDArray[Any], label: str) -> NDArray[Any]:
    """Objects as a numeric array, if they are numbers or rows of numbers."""
    kinds = set(map(type, values.flat))
    if kinds == {str}:
        return values
    refuse_rows(np.vectorize(is_missing, otypes=[bool])(values), label, "missing")
    if not all(issubclass(kind, Number | np.bool_ | np.ndarray | list) for kind in kinds):
        return values
    try:
        values = np.array(values.tolist())
    except ValueError:
        raise ValueError(
            f"{label} has rows of unequal length; pad them, or use a SequenceDataset"
        ) from None
    # Numbers that NumPy has no type for, such as `Decimal`, are still objects here.
    return values.astype(float) if values.dtype.hasobject else values


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def refuse_rows(bad: NDArray[Any], label: str, what: str, may_keep: bool = False) -> None:
    if bad.any():
        other_way = ', or train with ArrayDataset.from_frame(..., missing="keep")' * may_keep
        raise ValueError(
            f"{label} has {int(bad.sum())} {what} values, the first at position "
            f"{np.argwhere(bad)[0][0]}; fill them in or drop those rows{other_way}"
        )


def factorize(values: NDArray[Any], label: str) -> tuple[NDArray[np.int64], Sequence[Any]]:
    """Each value's rank among the distinct values, and those values in order.

    Text that differs only in its Unicode form is one value.
    """
    if values.dtype.kind in "biu" and values.size:
        least, span = int(values.min()), int(values.max()) - int(values.min())
        if span <= 4 * len(values) and abs(least) < 2**62:  # Counting is linear; sorting is not.
            shifted = values.astype(np.int64) - least
            present = np.bincount(shifted) > 0
            distinct = (np.flatnonzero(present) + least).astype(values.dtype)
            return (np.cumsum(present) - 1)[shifted], distinct.tolist()
    if values.dtype.kind not in "OUST":
        distinct, codes = np.unique(values, return_inverse=True)
        return codes.astype(np.int64), distinct.tolist()
    items = values.tolist()
    try:
        names = sorted(set(items))
    except TypeError as error:
        has_numbers = any(as_number(item) is not None for item in items)
        reason = first_non_number(values) if has_numbers else error
        raise TypeError(f"{label} mixes values that cannot be compared: {reason}") from None
    merged = _without_other_forms(names)
    return _encode(items, merged, label), merged


def _composed(name: Any) -> Any:
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def _without_other_forms(names: Sequence[Any]) -> Sequence[Any]:
    return list({_composed(name): name for name in names}.values())


def _encode(items: list[Any], names: Sequence[Any], label: str) -> NDArray[np.int64]:
    """Return each item's place in `names`. Another spelling will do, if only one name has it."""
    code_of = {name: code for code, name in enumerate(names)}
    if others := set(items) - code_of.keys():
        keys = [spelling_key(name) for name in names]
        counts = Counter(keys)
        loose = {key: code for code, key in enumerate(keys) if counts[key] == 1}
        composed = {_composed(name): code for code, name in enumerate(names)}
        for item in sorted(others, key=str):
            if (code := composed.get(_composed(item), loose.get(spelling_key(item)))) is None:
                raise ValueError(f"{label} holds {item!r}, not among the classes {listed(names)}")
            code_of[item] = code
    return np.fromiter(map(code_of.__getitem__, items), np.int64, len(items))


def series_field(
    series: Any, label: str, classes: Sequence[Any] | None = None
) -> tuple[NDArray[Any], Sequence[Any] | None]:
    """One column as numbers, and its classes if it is text, boolean or categorical."""
    values = column_values(series, label)
    first = next(iter(values.flat), None)
    if values.dtype.kind in "mM" or isinstance(first, TIMES):
        raise TypeError(f"{label} holds times, such as {first}; turn them into numbers first")
    if values.dtype.kind in "cV" or (values.dtype.kind in "OUST" and values.ndim > 1):
        odd = f" ({first_non_number(values)})" if values.dtype.kind in "OUST" else ""
        raise TypeError(
            f"{label} holds {values.dtype} of shape {values.shape}{odd}; give real numbers, "
            "or one label per item"
        )
    if classes is not None:
        return _encode(values.tolist(), classes, label), list(classes)
    # A pandas categorical and a polars Enum list their classes in their type.
    declared = getattr(getattr(series, "dtype", None), "categories", None)
    if declared is not None and hasattr(declared, "to_list"):
        names = _without_other_forms(declared.to_list())
        codes = _encode(values.tolist(), names, label)
    elif values.dtype == bool and values.ndim == 1:
        return values.astype(np.int64), [False, True]  # True is 1 even where no row is False.
    elif values.dtype.kind in "OUST":
        codes, names = factorize(values, label)
    elif values.dtype.kind in "biu":
        check_integer_cast(values, label)
        return values.astype(np.int64), None
    else:
        check_float_cast(values, label)
        return values.astype(np.float64), None
    if not has_own_order(series):
        counts = np.bincount(codes, minlength=len(names))
        held = [name for name, count in zip(names, counts, strict=True) if count]
        way_out = "make it an ordered categorical or a polars Enum"
        # Categories that are all numbers were asked for. Among others, they are what a file gave.
        if not is_categorical(series) or any(as_number(name) is None for name in held):
            check_not_quantities(held, counts[counts > 0], label, way_out)
        check_spellings(held, label, way_out)
    return codes, names


def is_categorical(series: Any) -> bool:
    return type(getattr(series, "dtype", None)).__name__.startswith(("Categorical", "Enum"))


def has_own_order(series: Any) -> bool:
    """Whether a column's classes come in an order that the user has declared."""
    dtype = getattr(series, "dtype", None)
    return bool(getattr(dtype, "ordered", False)) or type(dtype).__name__ == "Enum"


def frame_column(frame: Any, name: Any) -> Any:
    _check_names(frame, [name])
    return frame[name]


def check_fields(frame: Any, fields: Iterable[Any]) -> None:
    """Check the columns of all fields at once, since to list a wide frame's takes long."""
    lists = ([each] if isinstance(each, ONE_COLUMN) else each for each in fields)
    _check_names(frame, (name for names in lists for name in names))


def _check_names(frame: Any, names: Iterable[Any]) -> None:
    """Refuse a name unless the frame has exactly one such column."""
    counts = Counter(list(frame.columns))
    for name in names:
        if not isinstance(name, Hashable) or name not in counts:
            advice, index = nearest(name, counts), getattr(frame, "index", None)
            if name in list(getattr(index, "names", ())):
                advice = "it is in the index, so call reset_index() first"
            elif hasattr(index, "day_of_week"):
                advice += " (reset_index() makes a column of the dates in its index)"
            raise ValueError(f"the frame has no column {name!r}; {advice}")
        if counts[name] > 1:
            raise ValueError(f"the frame has {counts[name]} columns named {name!r}; rename them")


def numeric_column(column: Any, label: str, keeps_missing: bool = False) -> NDArray[Any]:
    """Return a column of a matrix. Where `keeps_missing`, a missing value is NaN."""
    values = as_array(column)
    absent = (
        np.vectorize(is_missing, [bool])(values) if values.dtype == object else values != values
    )
    if not keeps_missing:
        refuse_rows(absent, label, "missing", may_keep=True)
    if absent.all():  # Its type is then whatever the file's reader has guessed.
        return np.full(len(values), np.nan)
    if absent.any():
        values = np.where(absent, values[~absent][:1], values)
    values = column_values(values, label)
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"{label} is not numeric ({first_non_number(values)}); convert it to numbers, or if "
            "it holds categories, train with it in from_frame(..., categorical=[...])"
        )
    return np.where(absent, np.nan, values) if absent.any() else values
