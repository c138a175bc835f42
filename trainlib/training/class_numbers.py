"""Check that data to be scored numbers its classes as the training data did.

Each frame numbers the classes that it has, so one that lacks a class shifts those after it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from trainlib.arguments import arguments_of
from trainlib.data.dataset import DatasetView
from trainlib.data.inputs import DataInput
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import ClassesByField
from trainlib.errors import listed, logger
from trainlib.estimator import Estimator


class ClassNumbers(NamedTuple):
    """What the class numbers of some data stand for.

    Attributes:
        is_final: No transform, collate function or batch map could renumber or drop a field.
    """

    by_field: ClassesByField
    is_final: bool

    @staticmethod
    def of(given: DataInput, has_batch_map: bool) -> "ClassNumbers":
        source: Any = given.data
        is_final = not has_batch_map
        if isinstance(source, DataLoader) and is_map_style(source.dataset):
            source, is_final = as_view(source.dataset), False
        if not isinstance(source, DatasetView):
            return ClassNumbers({}, False)
        while isinstance(source, DatasetView):
            source, is_final = source._source, is_final and source._only_selects()
        return ClassNumbers(source._classes_by_field(), is_final)

    def check(
        self, other: "ClassNumbers", label: str, estimator: Estimator[Any], methods: Sequence[str]
    ) -> None:
        """Refuse `other` if `methods` would get wrong numbers from it, and warn if they might."""
        arguments = [arguments_of(estimator, method) for method in methods]
        for field, own in self.by_field.items():
            theirs = other.by_field.get(field, [])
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
