"""Read a frame's columns as a model takes them, with their categories and missing values."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.tables.categories import Categories, renumbered, without_other_spellings
from trainlib.data.tables.features import Features, places_by_name, plain_name
from trainlib.data.tables.frames import (
    TIMES,
    as_array,
    check_fields,
    has_own_order,
    is_categorical,
    is_frame,
    is_missing,
    numeric_column,
    refuse_rows,
    series_field,
)
from trainlib.data.tables.values import (
    check_float_cast,
    check_not_quantities,
    check_spellings,
    spelling_key,
)
from trainlib.errors import listed, nearest


def read_matrix(
    frame: Any, names: Sequence[Any], categorical: Collection[Any], keeps_missing: bool
) -> tuple[NDArray[np.float64], Categories | None]:
    """Return some columns as a matrix, and their categories if any of them is `categorical`."""
    if len(names) == 0:
        raise ValueError("a field needs at least one column")
    columns, categories = [], Categories()
    for name in names:
        label, own = f"column {name!r}", None
        if name in categorical:
            values, own = _codes(frame[name], label, keeps_missing)
            if not has_own_order(frame[name]):
                spelt, own = own, without_other_spellings(own)
                check_spellings(own, label, "make it an ordered categorical or a polars Enum")
                values = renumbered(values, spelt, own, label, keeps_unseen=False)
        else:
            values = numeric_column(frame[name], label, keeps_missing)
            check_float_cast(values, label)
        columns.append(values)
        categories.append(own)
    matrix = _stacked(columns)
    if all(own is None for own in categories):
        return matrix, None
    if matrix.shape[1] != len(names):
        raise ValueError(
            f"one of the columns {listed(names)} holds several values in a cell; make it a field "
            "of its own, apart from the categorical ones"
        )
    return matrix, categories


def categorical_columns(frame: Any) -> list[Any]:
    """Return the columns that hold text or have a categorical type. Numbers as text are refused."""
    check_fields(frame, [frame.columns])
    found = []
    for name in frame.columns:
        values = as_array(frame[name])
        # An empty column may hold anything in later rows.
        if is_categorical(frame[name]) or all(map(is_missing, values)):
            found.append(name)
        elif _has_text(values):
            found.append(name)
            # As text, since one "?" makes a spreadsheet's reader give text among the numbers.
            held = Counter(str(each).strip() for each in values.tolist() if not is_missing(each))
            del held[""]
            counts, way_out = np.array(list(held.values())), "give it a categorical type"
            check_not_quantities(list(held), counts, f"column {name!r}", way_out)
    return found


def _has_text(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "OUT" and any(isinstance(each, str) for each in values)


def frame_tensors(frame: Any, features: Features, fields: Iterable[Any]) -> dict[Any, Tensor]:
    """Return these fields of a raw frame, as weights that have the `features` take them.

    Columns are found by name, and others are ignored. Each row is read without regard to the rest,
    so a long frame may be given in slices.
    """
    if not is_frame(frame):
        raise TypeError(f"expected a pandas or polars DataFrame, not {type(frame).__name__}")
    tensors = {}
    for key in fields:
        if isinstance(wanted := features.columns[key], list):
            names = found_columns(frame, wanted)
            known = features.categories.get(key) or [None] * len(names)
            columns = [
                _as_known(frame[name], f"column {name!r}", own, key in features.keeps_missing)
                for name, own in zip(names, known, strict=True)
            ]
            values = _stacked(columns)
        else:
            [name] = found_columns(frame, [wanted])
            label = f"column {name!r}"
            values, classes = series_field(frame[name], label, features.classes.get(key))
            if classes is not None and key not in features.classes:
                values = numeric_column(frame[name], label).astype(np.int64)
        dtype = torch.get_default_dtype() if values.dtype.kind == "f" else None
        tensors[key] = torch.as_tensor(values, dtype=dtype)
    return tensors


def _stacked(columns: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    return np.column_stack([each.astype(np.float64, copy=False) for each in columns])


def found_columns(frame: Any, wanted: list[Any]) -> list[Any]:
    """Return the frame's own names for the `wanted` columns."""
    own = list(frame.columns)
    places = places_by_name(wanted, own)
    if lacking := [name for name, at in zip(wanted, places, strict=True) if at is None]:
        raise ValueError(
            f"the frame lacks the training data's {listed(lacking)}; {nearest(lacking[0], own)}"
        )
    names = [own[at] for at in places if at is not None]
    check_fields(frame, [names])
    return names


def _as_known(column: Any, label: str, known: list[Any] | None, keeps: bool) -> NDArray[Any]:
    if known is not None:
        codes, own = _codes(column, label, keeps)
        return renumbered(codes, own, known, label, keeps)
    values = numeric_column(column, label, keeps)
    refuse_rows(
        np.abs(values.astype(float)) > torch.finfo(torch.get_default_dtype()).max,
        label,
        "overflowing",
    )
    return values


def _codes(column: Any, label: str, keeps_missing: bool) -> tuple[NDArray[np.float64], list[Any]]:
    """Return the column's codes and its categories, which are sorted unless its type lists them."""
    items = column.to_list()
    try:
        held = [each for each in dict.fromkeys(items) if not is_missing(each) and str(each).strip()]
    except TypeError:
        raise TypeError(f"{label} must hold one text or number in each cell") from None
    if times := [each for each in held if isinstance(each, TIMES)]:
        raise TypeError(f"{label} holds times, such as {times[0]}; turn them into numbers first")
    if has_own_order(column):
        names = list(map(_category, column.dtype.categories.to_list()))
    else:
        names = sorted(set(map(_category, held)), key=_sort_key)
    places = {name: at for at, name in enumerate(names)}
    code_of = {each: places[_category(each)] for each in held}
    codes = np.array([code_of.get(each, np.nan) for each in items], np.float64)
    if not keeps_missing:
        refuse_rows(np.isnan(codes), label, "missing", may_keep=True)
    return codes, names


def _sort_key(name: Any) -> tuple[Any, ...]:
    return (True, spelling_key(name), name) if isinstance(name, str) else (False, name)


def _category(value: Any) -> Any:
    """Return it as JSON holds it. One missing cell makes floats of a column's whole numbers."""
    name = plain_name(value)
    if isinstance(name, float) and name.is_integer():
        return int(name)
    return name.strip() if isinstance(name, str) else name
