"""The names of some data's columns and classes, and how other data is arranged to match them.

A model takes columns by position and classes by number. But each frame has its own order of
columns, and numbers only the classes that it holds.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trainlib.data.tables.categories import Categories, united
from trainlib.data.tables.values import as_number, spelling_key
from trainlib.errors import listed

if TYPE_CHECKING:
    from trainlib.data.dataset import DatasetView

# A pair is taken as inputs and labels, so a field may go by either key.
_OTHER_KEY: dict[Any, Any] = {0: "inputs", 1: "labels", "inputs": 0, "labels": 1}
_NO_HEADER = re.compile(r"(column_)?\d+")  # As pandas and polars name the columns of such a file.


@dataclass(frozen=True)
class Features:
    """What the numbers in each field stand for. It is false if nothing has a name.

    Attributes:
        classes: For each field of class numbers, the label of each number.
        columns: For each field from a frame, the name of its column, or a list of their names.
        text_fields: The fields of text or categories to which the user has given no order, so
            that their numbers mean nothing as quantities.
        varied_fields: The fields that the parts of a sum take from wholly different columns.
        changed_fields: The fields that a transform or the batch map has changed on their way to
            the weights, which therefore do not take those columns as they are.
        are_windows: Whether the items are windows of an array, whose columns may name its series.
        categories: For each field that has categorical columns, those of each of its columns.
        keeps_missing: The fields in which a missing value or an unseen category is NaN.
    """

    classes: dict[Any, list[Any]] = field(default_factory=dict)
    columns: dict[Any, Any] = field(default_factory=dict)
    text_fields: frozenset[Any] = field(default=frozenset(), compare=False)
    varied_fields: frozenset[Any] = field(default=frozenset(), compare=False)
    are_windows: bool = field(default=False, compare=False)
    changed_fields: frozenset[Any] = field(default=frozenset(), compare=False)
    categories: dict[Any, Categories] = field(default_factory=dict)
    keeps_missing: frozenset[Any] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.classes or self.columns)

    @staticmethod
    def of(view: DatasetView) -> Features:
        """Return those of the view's source, before any transform, as JSON can hold them."""
        own = view._features()
        columns = {key: names for key, names in own.columns.items() if key not in own.varied_fields}
        return replace(own, classes=plain_names(own.classes), columns=plain_names(columns))

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Features:
        return Features(
            dict(record.get("classes", ())),
            dict(record.get("columns", ())),
            categories=dict(record.get("categories", ())),
            keeps_missing=frozenset(record.get("keeps_missing", ())),
        )

    def to_record(self) -> dict[str, Any]:
        """Return lists of pairs, since JSON's keys would turn a tuple's field 0 into text."""
        by_key = {"classes": self.classes, "columns": self.columns}
        record = {key: [list(pair) for pair in each.items()] for key, each in by_key.items()}
        if self.categories:
            record["categories"] = [list(pair) for pair in self.categories.items()]
        if self.keeps_missing:
            record["keeps_missing"] = sorted(self.keeps_missing, key=str)
        return record

    def align(self, view: DatasetView, label: str, unread: Collection[Any] = ()) -> DatasetView:
        """Return `view` with its source's columns and classes arranged as these are, by name.

        It is the same object if nothing changes. `label` names the data in errors, and the fields
        in `unread` are left alone.
        """
        if not self:
            return view
        own, classes, keys = view._features(), {}, {}
        for key in own.columns | own.classes:
            known = self._counterpart(key, own)
            if key in unread or known in unread:
                continue
            place = f"field {key!r} of {label}"
            if key in own.columns and known in self.columns:
                self._check_columns(known, own.columns[key], own.are_windows, place)
                keys[key] = known
            if known in self.classes:
                classes[key] = _with_unused_classes(self.classes[known], view, key, place)
            elif known in self.columns and key in own.text_fields:
                raise ValueError(
                    f"{place} holds the classes {listed(own.classes[key])}, where the training "
                    "data held numbers; convert it to those numbers"
                )
        return view._with_features(replace(self.columns_of(keys), classes=classes))

    def columns_of(self, keys: Mapping[Any, Any]) -> Features:
        """Return all but the classes of some fields. `keys` maps each one's new key to its own."""
        return Features(
            columns={new: self.columns[key] for new, key in keys.items() if key in self.columns},
            categories={new: self.categories[k] for new, k in keys.items() if k in self.categories},
            keeps_missing=frozenset(new for new, key in keys.items() if key in self.keeps_missing),
        )

    def _counterpart(self, key: Any, other: Features) -> Any:
        """Return the key here of the field that `other` calls `key`, or None."""
        names = _spellings(other.columns.get(key, []))
        namesakes = [each for each, own in self.columns.items() if _spellings(own) == names]
        by_key = [
            each for each in (key, _OTHER_KEY.get(key)) if each in self.columns | self.classes
        ]
        if len(names) > 1 and namesakes and key not in namesakes:
            return namesakes[0]
        return next(iter(by_key or namesakes), None)

    def _check_columns(self, key: Any, given: Any, are_windows: bool, place: str) -> None:
        names, wanted = _as_list(given), _as_list(self.columns[key])
        places = places_by_name(wanted, names)
        if None not in places or not (_has_header(names) and _has_header(wanted)):
            return
        if len(names) == len(wanted) == places.count(None):
            # A target may have any name, and so may another series, but not another field's.
            is_target = len(names) == 1 and key not in (0, "inputs", "known", "static")
            is_swapped = any(_spellings(names) == _spellings(own) for own in self.columns.values())
            if (is_target or are_windows) and not is_swapped:
                return
        lacking = [name for name, at in zip(wanted, places, strict=True) if at is None]
        added = [names[at] for at in sorted(set(range(len(names))).difference(places))]
        raise ValueError(
            f"{place} lacks the training data's {listed(lacking)}"
            f"{f' and has {listed(added)} instead' if added else ''}; build it from "
            f"[{listed(wanted)}], and rename any column that holds the same under another name"
        )

    def united(self, other: Features, what: str) -> Features:
        """Return the features of a sum: the first part's order of columns, and every class."""
        classes, varied = other.classes | self.classes, self.varied_fields | other.varied_fields
        text_fields = self.text_fields | other.text_fields
        categories = other.categories | self.categories
        for key in self.columns.keys() & other.columns.keys():
            own, theirs = _as_list(self.columns[key]), _as_list(other.columns[key])
            places = places_by_name(own, theirs)
            if key in categories and len(own) == len(theirs):
                categories[key] = self._united_categories(other, key, what)
            if None not in places and len(own) == len(theirs):
                continue
            if places.count(None) < len(own) and _has_header(own):
                raise ValueError(
                    f"{what} have different columns in field {key!r}, [{listed(own)}] and "
                    f"[{listed(theirs)}]; list the same, and rename any that hold the same"
                )
            varied |= {key}
        for key in self.classes.keys() & other.classes.keys():
            # An order that the user has given comes first. Without one, text is sorted as ever.
            first, second = sorted((self, other), key=lambda each: key in each.text_fields)
            classes[key] = _extended(first.classes[key], second.classes[key])
            if key not in first.text_fields:
                text_fields -= {key}
            elif len(classes[key]) > len(first.classes[key]):
                classes[key].sort(key=lambda name: (isinstance(name, str), plain_name(name)))
        return Features(
            classes,
            other.columns | self.columns,
            text_fields,
            varied,
            self.are_windows or other.are_windows,
            categories=categories,
            keeps_missing=self.keeps_missing | other.keeps_missing,
        )

    def _united_categories(self, other: Features, key: Any, what: str) -> Categories:
        names = self.columns[key]
        own, theirs = (each.categories.get(key) or [None] * len(names) for each in (self, other))
        order = column_order(other.columns[key], names) or range(len(names))
        return [
            united(each, theirs[at], f"column {name!r} of {what}")
            for name, each, at in zip(names, own, order, strict=True)
        ]

    def shared_with(self, other: Features) -> Features:
        """Return the columns of those fields for which `other` has the same ones, in any order."""
        theirs = {key: _spellings(names) for key, names in other.columns.items()}
        shared = (
            key for key, names in self.columns.items() if _spellings(names) == theirs.get(key)
        )
        return self.columns_of({key: key for key in shared})

    def with_keys(self, keys: Mapping[Any, Any]) -> Features:
        """Return the features of the fields in `keys`, each under the new key that it maps to."""
        return replace(
            self.columns_of({new: key for key, new in keys.items()}),
            classes={keys[key]: names for key, names in self.classes.items() if key in keys},
            text_fields=frozenset(keys[key] for key in self.text_fields if key in keys),
            varied_fields=frozenset(keys[key] for key in self.varied_fields if key in keys),
            are_windows=self.are_windows,
        )


def with_other_keys(keys: Iterable[Any]) -> list[Any]:
    """Return the keys of some fields, and any other key by which one of them may go."""
    return [each for key in keys for each in (key, _OTHER_KEY.get(key, key))]


def places_by_name(names: Sequence[Any], among: Sequence[Any]) -> list[int | None]:
    """Return the place of each name in `among`, or None where it is absent.

    Names that differ in letter case or spaces match if neither list has another such spelling.
    """
    if list(names) == list(among):
        return list(range(len(names)))
    exact = {plain_name(name): at for at, name in enumerate(among)}
    places = [exact.get(plain_name(name)) for name in names]
    if None not in places:
        return places
    keys, other_keys = ([spelling_key(name) for name in each] for each in (names, among))
    counts, other_counts = Counter(keys), Counter(other_keys)
    loose = {key: at for at, key in enumerate(other_keys) if counts[key] == other_counts[key] == 1}
    return [loose.get(key) if at is None else at for key, at in zip(keys, places, strict=True)]


def column_order(names: Any, wanted: Any) -> list[int] | None:
    """Return the places in `names` of the `wanted` columns, or None if they stay as they are."""
    if not isinstance(names, list) or wanted is None:
        return None
    places = [at for at in places_by_name(_as_list(wanted), names) if at is not None]
    is_by_name = len(places) == len(_as_list(wanted)) and (
        len(places) == len(names) or _has_header(names)
    )
    return places if is_by_name and places != list(range(len(names))) else None


def spell_other_numbers(classes: Sequence[Any]) -> bool:
    """Whether the classes are named by numbers, and not by their own class numbers."""
    numbers = [as_number(name) for name in classes]
    return None not in numbers and numbers != list(range(len(classes)))


def _with_unused_classes(known: list[Any], view: DatasetView, key: Any, place: str) -> list[Any]:
    """Return the `known` classes, and then those that the source lists but no item holds."""
    classes = _extended(known, view._features().classes.get(key, []))
    if len(classes) > len(known):
        held = view._classes_at(key, np.arange(len(view)))
        if unknown := [name for name in classes[len(known) :] if name in held]:
            raise ValueError(
                f"{place} holds {listed(unknown)}, not among the training data's classes "
                f"{listed(known)}; drop those rows, or train on a categorical column that "
                "lists them all"
            )
    return classes


def _extended(names: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    places = places_by_name(others, names)
    return [*names, *(name for name, at in zip(others, places, strict=True) if at is None)]


def _as_list(names: Any) -> list[Any]:
    return names if isinstance(names, list) else [names]


def _spellings(names: Any) -> set[str]:
    return set(map(spelling_key, _as_list(names)))


def _has_header(names: Sequence[Any]) -> bool:
    return not all(_NO_HEADER.fullmatch(str(name)) for name in names)


def plain_name(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    return name if isinstance(name, str | int | float) else str(name)  # Such as an interval.


def plain_names(by_field: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        plain_name(key): [*map(plain_name, each)] if isinstance(each, list) else plain_name(each)
        for key, each in by_field.items()
    }
