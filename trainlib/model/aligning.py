"""Give data the columns and classes that the weights know, wherever the estimator reads them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainlib.data.fingerprint import digest
from trainlib.data.loading.inputs import DataInput
from trainlib.data.tables.features import Features, places_by_name, with_other_keys
from trainlib.estimator import Estimator
from trainlib.model.provenance import Provenance
from trainlib.utils.arguments import arguments_of
from trainlib.utils.rng import seeded
from trainlib.utils.tree import children, leaves, private_copy, rebuild


class Aligner:
    """Arranges data by name. A field that cannot be arranged is an error only if it is read."""

    def __init__(
        self,
        estimator: Estimator[Any],
        methods: Sequence[str],
        to_kwargs: Callable[[Any], Mapping[str, Any]],
    ) -> None:
        """`methods` are those that will get the batches, after `to_kwargs` has mapped them."""
        self._estimator, self._methods, self._to_kwargs = estimator, methods, to_kwargs

    def __call__(self, given: DataInput, features: Features, label: str) -> DataInput:
        try:
            return given.aligned(features, label)
        except ValueError:
            if not (unread := self._unread_fields(given)):
                raise
        return given.aligned(features, label, unread)

    def for_training(self, given: DataInput, known: Provenance) -> tuple[DataInput, Features]:
        """Return the training data, and the features of the weights once they have trained on it.

        Wholly other columns or classes are a new task, and so are the classes of a new head.
        """
        own, classes, columns = given.features(), {}, dict(known.features.columns)
        for key, names in known.features.classes.items():
            places = places_by_name(new := own.classes.get(key, names), names)
            if not known.is_altered and any(at is not None for at in places):
                added = [name for name, at in zip(new, places, strict=True) if at is None]
                classes[key] = [*names, *added]
            else:
                columns.pop(key, None)
        for key, names in own.columns.items():
            if isinstance(old := columns.get(key), list) and isinstance(names, list):
                lacking = places_by_name(old, names).count(None)
                is_resized = known.is_altered and len(old) != len(names)
                if lacking == len(old) or is_resized:
                    del columns[key]
            elif isinstance(old, str) and places_by_name([old], [names]) == [None]:
                del columns[key]
        wanted = known.features.columns_of({key: key for key in columns})
        given = self(given, replace(wanted, classes=classes), "the training data")
        own = given.features() if classes or columns else own
        kept = {key: names for key, names in columns.items() if isinstance(names, list)}
        if not own:
            return given, own
        return given, Features(
            own.classes | classes,
            own.columns | kept,
            categories=own.categories | wanted.categories,
            keeps_missing=own.keeps_missing | wanted.keeps_missing,
        )

    def _unread_fields(self, given: DataInput) -> list[Any]:
        """Return the fields whose values make no difference to the estimator's arguments."""
        view, features, unread = given.items(), given.features(), []
        with suppress(Exception):  # A batch that cannot be made shows its fault when it is needed.
            assert view is not None
            with seeded(0):
                batch = view.batch([0])
            fields, expected = children(batch) or {}, self._arguments(batch)
            for key in fields.keys() & (features.classes | features.columns):
                if isinstance(value := fields[key], Tensor):
                    with suppress(Exception):
                        if self._arguments(rebuild(batch, {**fields, key: value + 1})) == expected:
                            unread.append(key)
        return unread

    def _arguments(self, batch: Any) -> str:
        with seeded(0):
            kwargs = self._to_kwargs(private_copy(batch))
        return digest([arguments_of(self._estimator, name).pick(kwargs) for name in self._methods])


def changed_fields(
    estimator: Estimator[Any], unmapped: Any, kwargs: Mapping[str, Any]
) -> frozenset[Any]:
    """Return the fields of a batch that the batch map has not passed on to `kwargs` as they were.

    If it has computed an input of `forward`, that may stand for any of them, and so all are given.
    """

    def values_in(tree: Any) -> list[Tensor]:
        dense = (t for t in leaves(tree) if isinstance(t, Tensor) and t.layout is torch.strided)
        return [each.detach().flatten().float().nan_to_num().cpu() for each in dense]

    def are_among(values: list[Tensor], others: list[Tensor]) -> bool:
        return all(any(torch.equal(each, other) for other in others) for each in values)

    fields, mapped = children(unmapped) or {0: unmapped}, values_in(kwargs)
    if not are_among(values_in(arguments_of(estimator, "forward").pick(kwargs)), values_in(fields)):
        return frozenset(with_other_keys(fields))
    changed = (key for key, value in fields.items() if not are_among(values_in(value), mapped))
    return frozenset(with_other_keys(changed))
