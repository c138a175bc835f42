"""The categorical columns of a matrix: their codes, and how those of other data are renumbered."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainlib.data.tables.values import as_number, spelling_key
from trainlib.errors import listed, logger

Categories: TypeAlias = list[list[Any] | None]
"""For each column of a matrix, the category of each code. None for a column of quantities."""

_FEWEST_TO_JUDGE = 20
_BOOLEANS = {"0": ("false", "f", "no", "n"), "1": ("true", "t", "yes", "y")}


def renumbered(
    codes: NDArray[Any],
    own: Sequence[Any] | None,
    known: Sequence[Any] | None,
    label: str,
    keeps_unseen: bool,
) -> NDArray[Any]:
    """Return a column whose codes stand for the `own` categories, with codes for the `known` ones.

    Without `own`, it holds the categories themselves, which are numbers.
    """
    if own == known:
        return codes
    if known is None:
        raise ValueError(
            f"{label} is categorical, where the training data held quantities; convert it to "
            "numbers, and leave it out of categorical=[...]"
        )
    present, result = ~np.isnan(codes), codes.copy()
    held, inverse = np.unique(codes[present], return_inverse=True)
    names = held.tolist() if own is None else [own[int(code)] for code in held]
    places = places_among(names, known, label)
    if None in places and not keeps_unseen:
        unseen = [name for name, at in zip(names, places, strict=True) if at is None]
        raise ValueError(
            f"{label} holds {listed(unseen)}, not among the training data's categories "
            f"{listed(known)}; drop those rows, or train on an ordered categorical that lists them "
            'all. A table may also be trained with ArrayDataset.from_frame(..., missing="keep")'
        )
    result[present] = np.array(places, float)[inverse]
    # Ids, which seldom repeat, are expected to be new.
    if known and set(places) == {None} and present.sum() >= max(_FEWEST_TO_JUDGE, 2 * len(names)):
        _report_all_unseen(names, known, label)
    return result


def _report_all_unseen(names: Sequence[Any], known: Sequence[Any], label: str) -> None:
    """New shops or months may be meant, but not numbers for text, or text for numbers."""
    if len(names) == 1:
        return
    fact = f"{label} holds {listed(names, 5)}, and none of the training data's {listed(known, 5)}"
    own, theirs = ({as_number(name) is None for name in each} for each in (names, known))
    if own.isdisjoint(theirs):
        raise ValueError(f"{fact}; write its categories as they were in training")
    logger.warning("%s, so all its rows are scored as unseen", fact)


def places_among(names: Sequence[Any], known: Sequence[Any], label: str) -> list[int | None]:
    """Return the place of each name among the `known` ones, or None where it is absent.

    Letter case, spaces, a final period and the way that a number is written make no difference.
    """
    exact = {name: at for at, name in enumerate(known)}
    if all(name in exact for name in names):
        return [exact[name] for name in names]
    spellings: dict[Any, list[Any]] = {}
    for name in known:
        spellings.setdefault(_meaning(name), []).append(name)
    for digit, words in _BOOLEANS.items() if _are_booleans(known) else ():
        same = [name for name in known if spelling_key(name) in words]
        spellings |= dict.fromkeys([Decimal(digit), *words], same)
    places: list[int | None] = []
    for name in names:
        matches = [name] if name in exact else spellings.get(_meaning(name), [])
        if len(matches) > 1:
            raise ValueError(
                f"{label} holds {name!r}, which may be any of the categories {listed(matches)}; "
                "spell it as one of them"
            )
        places.append(exact[matches[0]] if matches else None)
    return places


def without_other_spellings(names: Sequence[Any]) -> list[Any]:
    """Return the names with one spelling of each word, such as of "Paris" and "paris".

    Those of a code, such as "Aa" or "mRNA", all stay, since its letter case may have a meaning.
    """
    kept: dict[Any, Any] = {}
    for name in names:
        text = " ".join(str(name).split())
        cases = (text.lower(), text.upper(), text.title(), text.capitalize())
        is_word = isinstance(name, str) and len(text) > 2 and text in cases
        kept.setdefault(spelling_key(name).rstrip(".") if is_word else (name,), name)
    return list(kept.values())


def united(own: list[Any] | None, other: list[Any] | None, label: str) -> list[Any] | None:
    """Return the categories of a column that two datasets share: the first's, and then the rest."""
    if own is None and other is None:
        return None
    if own is None or other is None:
        raise ValueError(f"{label} is categorical in only some; list it in categorical= for all")
    places = places_among(other, own, label)
    return [*own, *(name for name, at in zip(other, places, strict=True) if at is None)]


def _are_booleans(names: Sequence[Any]) -> bool:
    return tuple(sorted(map(spelling_key, names))) in zip(*_BOOLEANS.values(), strict=True)


def _meaning(name: Any) -> Any:
    text = "".join(filter(str.isprintable, spelling_key(name))).replace(" ", "").rstrip(".,;")
    # A reader gives 7, 7.0 or "07", and True or "TRUE", as the column's other cells decide.
    text = {"false": "0", "true": "1"}.get(text, text)
    if (number := as_number(text)) is None:
        return text
    return Decimal(text) if number.is_integer() else float(np.float32(number))  # It may be cast.
