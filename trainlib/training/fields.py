"""What the fields of the training data stand for, and a check that other data agrees.

Each frame numbers the classes that it has, so one that lacks a class shifts those after it.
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
        for field, own in self.classes.items():
            theirs = other.classes.get(field, [])
            if own[: len(theirs)] == theirs[: len(own)]:
                continue
            message = (
                f"{label} numbers the classes of field {field!r} as [{listed(theirs)}], but the "
                f"training data as [{listed(own)}]; build it with from_frame(..., "
                "classes=train.classes)"
            )
            is_sure = self.is_final and other.is_final and isinstance(field, str)
            if is_sure and any(field in each.names for each in arguments):
                raise ValueError(message)
            if not is_sure or any(each.takes_all for each in arguments):
                logger.warning("%s, unless the model does not use these numbers", message)


def _plain(by_field: Mapping[Any, Any]) -> dict[Any, Any]:
    def label(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, str | int | float) else str(value)  # Such as an interval.

    return {
        label(field): list(map(label, each)) if isinstance(each, list) else label(each)
        for field, each in by_field.items()
    }
