"""Refuse values that would not arrive in a tensor as they were meant."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainlib.errors import listed

_FEW_CLASSES = 20
_MOST_SPELLINGS = 10_000  # More names are ids, some of which differ only in letter case by chance.
# As a spreadsheet shows a number: "1,200", "$ 5.00", "(3)", "12%", "<0.1" or "1e-3".
_QUANTITY = re.compile(r"(?i)[-+\u2212(<>~$€£¥.,\s]*\d[\d.,'\u2019\s]*(e[-+]?\d+)?[-)%$€£¥\s]*")
_MISSING = re.compile(
    r"(?i)[-?.*\u2013\u2014]*|\W*(na|n\W+a|nan|null|none|missing|inf)\W*|#\S+[!?]"
)


def as_number(value: Any) -> float | None:
    """The finite number that a value is, or that it spells."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def spelling_key(name: Any) -> str:
    """Return a name without its letter case, its stray spaces and its choice of Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def first_non_number(values: NDArray[Any]) -> str:
    """For an error: the value that keeps an array from being numeric."""
    for index, value in enumerate(values.flat):
        if values.dtype.kind not in "OUST" or as_number(value) is None:
            shown = repr(value.item()) if isinstance(value, np.character) else repr(value)
            return f"it holds {shown} at position {index // (values.size // len(values))}"
    return f"it holds numbers as text, such as {listed(values.ravel()[:3].tolist())}"


def check_not_quantities(
    names: Sequence[Any], counts: NDArray[Any], label: str, way_out: str
) -> None:
    """Refuse text that is a column of numbers, as one "?" or one "1,200" in a file makes it.

    `counts` gives the rows of each name. Small whole numbers, as in "1", "2", "3+", are classes.
    """
    texts = {str(name).strip(): count for name, count in zip(names, counts, strict=True)}
    missing = [text for text in texts if _MISSING.fullmatch(text)]
    numbers = [text for text in texts if _QUANTITY.fullmatch(text)]
    words = sorted(texts.keys() - {*missing, *numbers})
    if len(numbers) <= len(words) and sum(map(texts.__getitem__, numbers)) <= sum(counts) / 2:
        return
    if (words or not missing) and _are_class_labels(numbers, bool(words), sum(counts)):
        return
    odd = [*missing, *words, *(text for text in numbers[1:] if as_number(text) is None)]
    raise ValueError(
        f"{label} holds numbers as text, such as {numbers[0]!r}"
        f"{f', and also {listed(odd, 5)}' if odd else ''}; convert it to numbers, or if these are "
        f"classes, {way_out}"
    )


def _are_class_labels(numbers: Sequence[str], has_words: bool, rows: int) -> bool:
    if not all(re.fullmatch(r"[-+<>]?\d+(\.0)?", text) for text in numbers):
        return False
    values = [float(text.lstrip("<>")) for text in numbers]
    is_few = len(values) <= _FEW_CLASSES
    if is_few and max(map(abs, values)) < 100:
        return True
    is_counted = max(values) - min(values) < 2 * len(values)
    is_padded = any(re.match(r"0\d", text) for text in numbers)  # As postal codes are.
    return not has_words and (is_counted or is_padded or (is_few and rows >= 2 * len(values)))


def check_spellings(names: Sequence[Any], label: str, way_out: str = "number them") -> None:
    """Refuse names that differ only in letter case or spaces, which may be one name or several."""
    is_alphabet = len(names) > 26 and all(len(str(name)) == 1 for name in names)
    if is_alphabet or len(names) > _MOST_SPELLINGS:
        return
    spellings: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            spellings.setdefault(spelling_key(name), []).append(name)
    if similar := [name for each in spellings.values() if len(each) > 1 for name in each]:
        raise ValueError(
            f"{label} has values that differ only in letter case or spaces, {listed(similar)}; "
            f"spell them alike, or if they do differ, {way_out}"
        )


def check_mask(values: object, label: str) -> None:
    """Refuse masked values, unless they are NaN, which a tensor can hold."""
    if isinstance(values, np.ma.MaskedArray) and not values.dtype.names:
        hidden = values.data[np.ma.getmaskarray(values)]
        if (numbers := hidden[hidden == hidden]).size:
            raise ValueError(
                f"{label} has {hidden.size} masked values, and a tensor has no mask, so "
                f"{numbers[0]} would be read as data; use .filled(value), or drop those rows"
            )


def check_integer_cast(values: NDArray[Any], label: str) -> None:
    """Refuse values that int64 cannot hold."""
    if values.dtype == np.uint64 and values.size and (largest := int(values.max())) >= 2**63:
        raise ValueError(
            f"{label} holds {largest}, which becomes {largest - 2**64} in int64; number such ids "
            "from 0 first"
        )


def check_float_cast(values: NDArray[Any], label: str, least_merged: int = 2) -> None:
    """Refuse a column to which torch's default float would do more than round its values.

    That is an overflow, or the loss of half its distinct values, if it has `least_merged` of them.
    """
    if values.size == 0:
        return
    limits = torch.finfo(torch.get_default_dtype())
    # Only a column that is very large, very small or very narrow is looked at closely.
    low = np.atleast_1d(np.fmin.reduce(values)).astype(np.float64)
    high = np.atleast_1d(np.fmax.reduce(values)).astype(np.float64)
    size = np.maximum(-low, high)
    with np.errstate(all="ignore"):
        spread = (high - low) / size
    # A spread below 1e-12 is the noise of float64's own arithmetic, and a column that stays near 0
    # or 1 among others is a saturated one, as of probabilities.
    is_narrow = (spread > 1e-12) & (spread < 100 * limits.eps) & (size > 2)
    is_narrow |= (size > 0) & (size.max() < limits.tiny)
    for index in np.argwhere(is_narrow | (size > 2 / limits.eps)):
        column = values if values.ndim == 1 else values[(slice(None), *index)]
        if change := _change_in_cast(column, least_merged):
            place = "" if values.ndim == 1 else f" in column {', '.join(map(str, index))}"
            raise ValueError(
                f"{label} holds {change} in {limits.dtype}{place}; subtract an offset or rescale "
                "first, or give it as a tensor of the type that you want"
            )


def _change_in_cast(column: NDArray[Any], least_merged: int) -> str | None:
    exact = np.unique(column[np.isfinite(column)])
    cast = torch.from_numpy(exact.astype(np.float64)).to(torch.get_default_dtype()).double().numpy()
    if (overflows := np.isinf(cast)).any():
        return f"{exact[overflows][0]}, which becomes {cast[overflows][0]}"
    merged = np.flatnonzero(cast[1:] == cast[:-1])
    if len(exact) < least_merged or 2 * len(merged) < len(exact):
        return None
    # Values that differ only by the noise of float64's own arithmetic are one value.
    if exact.dtype.kind == "f" and np.allclose(exact[merged], exact[merged + 1], 1e-14, 0):
        return None
    return f"{exact[merged[0]]} and {exact[merged[0] + 1]}, which both become {cast[merged[0]]}"
