"""What the fields of the training data stand for, and a check that other data agrees.

Each frame numbers the classes that it has, so one that lacks a class shifts those after it. And a
model takes columns by position, so a frame that has them in another order is scored wrongly.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from trainlib.arguments import arguments_of
from trainlib.data.dataset import DatasetView
from trainlib.data.inputs import DataInput
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import ClassesByField, ColumnsByField
from trainlib.errors import listed, logger
from trainlib.estimator import Estimator


class Fields(NamedTuple):
    """The classes and the columns of some data's fields, as JSON can hold them.

    Attributes:
        is_final: No transform, collate function or batch map could renumber or drop a field.
    """

    classes: ClassesByField
    columns: ColumnsByField
    is_final: bool

    @property
    def has_names(self) -> bool:
        return bool(self.classes or self.columns)

    @staticmethod
    def of(given: DataInput, has_batch_map: bool) -> "Fields":
        source: Any = given.data
        is_final = not has_batch_map
        if isinstance(source, DataLoader) and is_map_style(source.dataset):
            source, is_final = as_view(source.dataset), False
        if not isinstance(source, DatasetView):
            return Fields({}, {}, False)
        while isinstance(source, DatasetView):
            source, is_final = source._source, is_final and source._only_selects()
        return Fields(
            _plain(source._classes_by_field()), _plain(source._columns_by_field()), is_final
        )

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Fields":
        """From what session.json holds."""
        classes, columns = (dict(record.get(key, ())) for key in ("classes", "columns"))
        return Fields(classes, columns, bool(record.get("fields_are_final")))

    def to_record(self) -> dict[str, Any]:
        """As pairs, since the fields of a tuple have numbers for names, which JSON's keys lose."""
        pairs = {"classes": list(self.classes.items()), "columns": list(self.columns.items())}
        return {**pairs, "fields_are_final": self.is_final}

    def check(
        self, other: "Fields", label: str, estimator: Estimator[Any], methods: Sequence[str]
    ) -> None:
        """Refuse `other` if `methods` would get wrong numbers from it, and warn if they might."""
        arguments = [arguments_of(estimator, method) for method in methods]

        def is_read(field: Any) -> bool | None:
            """None if that cannot be told."""
            if not (self.is_final and other.is_final and isinstance(field, str)):
                return None
            if any(field in each.names for each in arguments):
                return True
            return None if any(each.takes_all for each in arguments) else False

        for field, names in self.columns.items():
            # No error, because a model may be meant to get columns swapped, or shifted in time.
            if _are_misplaced(other.columns.get(field), names) and is_read(field) is not False:
                logger.warning("%s", _about_columns(label, field, other.columns[field], names))
        for field, own in self.classes.items():
            theirs = other.classes.get(field, [])
            if own[: len(theirs)] == theirs[: len(own)]:
                continue
            message = (
                f"{label} numbers the classes of field {field!r} as [{listed(theirs)}], but the "
                f"training data as [{listed(own)}]; build it with from_frame(..., "
                "classes=train.classes)"
            )
            if is_read(field):
                raise ValueError(message)
            if is_read(field) is None:
                logger.warning("%s, unless the model does not use these numbers", message)


def _are_misplaced(names: Any, trained: Any) -> bool:
    """Whether two lists of columns differ, although they have a name in common."""
    if not isinstance(names, list) or not isinstance(trained, list):
        return False
    if not all(isinstance(name, str) for name in names):  # A frame with no header numbers them.
        return names != trained and set(names) == set(trained)
    new, old = ([str(name).strip().casefold() for name in each] for each in (names, trained))
    return new != old and not set(new).isdisjoint(old)


def _about_columns(label: str, field: Any, names: list[Any], trained: list[Any]) -> str:
    changes = []
    if lacking := [name for name in trained if name not in names]:
        changes.append(f"lacks the training data's {listed(lacking)}")
    if added := [name for name in names if name not in trained]:
        changes.append(f"adds {listed(added)}")
    change = " and ".join(changes) or "has the training data's columns in another order"
    return (
        f"field {field!r} of {label} {change}, and a model takes columns by position; "
        f"build it from [{listed(trained)}]"
    )


def _plain(by_field: Mapping[Any, Any]) -> dict[Any, Any]:
    def label(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, str | int | float) else str(value)  # Such as an interval.

    return {
        label(field): list(map(label, each)) if isinstance(each, list) else label(each)
        for field, each in by_field.items()
    }
