"""Warnings about values that would not survive the way into a tensor.

Each message takes the name of the field or column as its first argument.
"""

import logging
import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainlib.errors import listed, logger

_MAX_SORTED_COLUMNS = 64  # Of one array. The rest of an image would only repeat the message.


@contextmanager
def warning_once(owner: object) -> Iterator[None]:
    """For a dataset that checks values as it reads: each field gets each warning only once."""

    def is_new(record: logging.LogRecord) -> bool:
        given = vars(owner).setdefault("warnings_given", set())
        count = len(given)
        given.add((str(record.msg), *map(str, list(record.args or ())[:1])))
        return len(given) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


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


def warn_of_numbers_as_classes(codes: NDArray[np.int64], names: Sequence[Any], label: str) -> None:
    """One "?" in a file makes a column of numbers text, and text is numbered as classes."""
    numbers = [as_number(name) for name in names]
    if numbers == list(range(len(names))):
        return  # Each class gets the number that it spells.
    is_number = np.array([number is not None for number in numbers])
    if 2 * is_number.sum() <= len(names) and 2 * is_number[codes].sum() <= len(codes):
        return
    odd = [name for name, number in zip(names, numbers, strict=True) if number is None]
    logger.warning(
        "%s holds numbers as text%s, so it becomes class numbers: %r becomes %d; convert it to "
        "numbers, or if these are classes, list them in from_frame(..., classes=...)",
        label,
        f", and also {listed(odd, 5)}" if odd else "",
        names[int(is_number.argmax())],
        is_number.argmax(),
    )


def warn_of_similar_classes(
    names: Sequence[Any],
    label: str,
    what: str = "classes",
    advice: str = "spell them alike, or if they do differ, list the classes in "
    "from_frame(..., classes=...)",
) -> None:
    if len(names) > 26 and all(len(str(name)) == 1 for name in names):
        return  # In an alphabet, "a" and "A" are meant to differ.
    spellings: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            spellings.setdefault(" ".join(name.split()).casefold(), []).append(name)
    similar = [name for each in spellings.values() if len(each) > 1 for name in each]
    if similar:
        logger.warning(
            "%s has %s that differ only in letter case or spaces, %s; %s",
            *(label, what, listed(similar), advice),
        )


def warn_of_mask(values: object, label: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and not values.dtype.names and values.mask.any():
        logger.warning(
            "%s has %d masked values, and a tensor has no mask, so what lies beneath is read, such "
            "as %s; use .filled(value), or drop those rows",
            label,
            values.mask.sum(),
            values.data[values.mask][0],
        )


def warn_of_integer_cast(values: NDArray[Any], label: str) -> None:
    """Before a cast to int64."""
    if values.dtype == np.uint64 and values.size and (largest := int(values.max())) >= 2**63:
        logger.warning(
            "%s holds %d, which becomes %d in int64; number such ids from 0 first",
            label,
            largest,
            largest - 2**64,
        )


def warn_of_float_cast(values: NDArray[Any], label: str) -> None:
    """Before a cast to torch's default float, if that does more than round a column's values."""
    if values.size == 0:
        return
    limits = torch.finfo(torch.get_default_dtype())
    # Only a column that is very large, very small or very narrow is looked at closely.
    low = np.atleast_1d(np.fmin.reduce(values)).astype(np.float64)
    high = np.atleast_1d(np.fmax.reduce(values)).astype(np.float64)
    size = np.maximum(-low, high)
    with np.errstate(all="ignore"):
        spread = (high - low) / size
    # A spread below 1e-12 is the noise of float64's own arithmetic.
    is_narrow = (spread > 1e-12) & ((spread < 100 * limits.eps) | (size < limits.tiny))
    for index in np.argwhere(is_narrow | (size > 2 / limits.eps))[:_MAX_SORTED_COLUMNS]:
        column = values if values.ndim == 1 else values[(slice(None), *index)]
        if change := _change_in_cast(column, is_narrow[tuple(index)]):
            place = "" if values.ndim == 1 else f" in column {', '.join(map(str, index))}"
            logger.warning(
                "%s holds %s in %s%s; subtract an offset or rescale first",
                label,
                change,
                limits.dtype,
                place,
            )
            return


def _change_in_cast(column: NDArray[Any], is_narrow: bool) -> str | None:
    """An overflow, or two values that become one although their difference matters."""
    exact = np.unique(column[np.isfinite(column)])
    cast = torch.from_numpy(exact.astype(np.float64)).to(torch.get_default_dtype()).double().numpy()
    if (overflows := np.isinf(cast)).any():
        return f"{exact[overflows][0]}, which becomes {cast[overflows][0]}"
    merged = np.flatnonzero(cast[1:] == cast[:-1])
    if merged.size and (is_narrow or not (exact % 1).any()):
        first = merged[0]
        return f"{exact[first]} and {exact[first + 1]}, which both become {cast[first]}"
    return None
