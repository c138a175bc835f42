"""Which items a member trains on, stops by, and is scored on."""

from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trainlib.data.dataset import BatchedDataset, DatasetView
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.loading.trained_on import count_shared
from trainlib.data.source import Indices, Positions, Roots
from trainlib.data.splitting.split import (
    MOST_FOLDS,
    Key,
    check_fold_limit,
    encode_key,
    key_for_subset,
)
from trainlib.errors import listed
from trainlib.options import Options

Data: TypeAlias = BatchedDataset[Any, Any]
Folds: TypeAlias = int | Iterable[tuple[Indices, Indices] | tuple[Data, ...]] | None


class Fold(NamedTuple):
    """`test` is held out of training and validation alike. Without folds there is none."""

    known: Data
    test: Data | None


def folds_of(
    dataset: DatasetView, folds: Folds, options: Mapping[str, Any], legacy_split: bool = False
) -> list[Fold]:
    """`legacy_split` gives the folds of release 0.1.0, for a study that it has begun."""
    how = options.get("dataset_split_kwargs") or {}
    if folds is None:
        return [Fold(dataset, None)]
    if isinstance(folds, Integral):
        found = dataset._splitter(how, legacy_split).folds(int(folds))
        return [Fold(*dataset._select_splits(each, how.get("seed", 0))) for each in found]
    if not isinstance(folds, Iterable):
        advice = "; pass what its split(X, y) gives" if hasattr(folds, "split") else ""
        raise TypeError(
            "folds must be None, a number, or pairs of training and test parts or indices, "
            f"not {type(folds).__name__}{advice}"
        )
    check_fold_limit(len(given := list(islice(folds, MOST_FOLDS + 1))))
    pairs = [(_positions_of(a, dataset), _positions_of(b, dataset)) for a, b in given]
    if not pairs:
        raise ValueError("folds is empty; a generator gives its pairs only once, so make it a list")
    for number, (train, test) in enumerate(pairs):
        if not len(train) or not len(test):
            raise ValueError(f"fold {number} has no item to train on, or none to test on")
    if not (legacy_split or options.get("allow_overlap")):
        _refuse_leaks(dataset, pairs, how.get("groups"))
    if isinstance(given[0][0], BatchedDataset):  # A zip divides its other datasets too.
        return [Fold(*dataset._select_splits(pair, how.get("seed", 0))) for pair in pairs]
    return [Fold(dataset._select(train), dataset._select(test)) for train, test in pairs]


def _positions_of(part: Indices | Data, dataset: DatasetView) -> Positions:
    if not isinstance(part, BatchedDataset):
        return dataset._as_positions(part)
    view, roots = part._view(), Roots()
    own, theirs = (each._source._origin_ids(roots) for each in (dataset, view))
    is_part = np.array_equal(own, theirs) and np.isin(view.indices, dataset.indices).all()
    if not is_part or any(step not in _steps_of(dataset) for step in _steps_of(view)):
        raise ValueError(
            "folds has a dataset that is no plain part of the study's data; take the parts from "
            "that data's own kfold, split or subset, and give transforms to the whole"
        )
    distinct, firsts = np.unique(dataset.indices, return_index=True)
    if len(distinct) < len(dataset):  # Copies of an item stay together.
        return np.flatnonzero(np.isin(dataset.indices, view.indices))
    return firsts[np.searchsorted(distinct, view.indices)]


def _steps_of(view: DatasetView) -> list[Any]:
    """Return the functions that it applies to items and batches."""
    steps = [fn for fn, _ in view._transforms] + [view.post_transform, view._collate_fn]
    return [step for step in (*steps, *view._batch_transforms) if step is not None]


def _refuse_leaks(
    dataset: DatasetView, pairs: list[tuple[Positions, Positions]], key: Key | None
) -> None:
    groups, keys = None if key is None else encode_key(dataset, key, "groups"), ItemKeys()
    way_out = "If that is meant, pass allow_overlap=True"
    for number, (train, test) in enumerate(pairs):
        if count := count_shared(dataset._select(train), dataset._select(test), keys):
            raise ValueError(
                f"fold {number} has {count} items, copies of them or rows of windows in both its "
                "parts; pass a number as folds, which keeps copies together and windows apart. "
                f"{way_out}"
            )
        if groups and (divided := np.intersect1d(groups.codes[train], groups.codes[test])).size:
            names = listed([groups.value_of(code) for code in divided[:3]])
            raise ValueError(
                f"fold {number} has {divided.size} groups in both its parts, such as {names}, so "
                "its test score would not be one for new groups; pass a number as folds, or split "
                f"with GroupKFold. {way_out}"
            )


def training_part(
    whole: Data, fold: Fold, given: Mapping[str, Any], legacy_split: bool
) -> tuple[Data, dict[str, Any]]:
    """What a member trains on, and the options for that, with validation split off already.

    A key that is an array has a value for each item of `whole`, and is cut to fit each part.
    """
    parsed, options, train = Options.parse(given), dict(given), fold.known
    split_kwargs = dict(options.pop("dataset_split_kwargs", None) or {})
    if parsed.val_data is None and parsed.val_frac > 0:
        for name in split_kwargs.keys() & {"stratify", "groups"}:
            split_kwargs[name] = key_for_subset(split_kwargs[name], whole.indices, train.indices)
        fractions = [1 - parsed.val_frac, parsed.val_frac]
        parts = (view := train._view())._splitter(split_kwargs, legacy_split).split(fractions)
        train, options["val_data"] = view._select_splits(parts, split_kwargs.get("seed", 0))
    if balance := options.get("dataset_balance_kwargs"):
        key = key_for_subset(balance["by"], whole.indices, train.indices)
        options["dataset_balance_kwargs"] = {**balance, "by": key}
    return train, options


def as_scored(data: Data, options: Mapping[str, Any]) -> Data:
    """The data as validation would see it."""
    transform = options.get("val_transform")
    return data if transform is None else data._view()._with_post_transform(transform)
