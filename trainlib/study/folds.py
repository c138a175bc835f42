"""Which items a member trains on, stops by, and is scored on."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trainlib.data.dataset import BatchedDataset
from trainlib.data.source import Indices, Roots
from trainlib.data.split import Key, encode_key, key_for_subset
from trainlib.errors import listed, logger
from trainlib.options import Options

Folds: TypeAlias = int | Iterable[tuple[Indices, Indices]] | None
Data: TypeAlias = BatchedDataset[Any, Any]


class Fold(NamedTuple):
    """`test` is held out of training and validation alike. Without folds there is none."""

    known: Data
    test: Data | None


def folds_of(dataset: Data, folds: Folds, split_kwargs: Mapping[str, Any]) -> list[Fold]:
    if folds is None:
        return [Fold(dataset, None)]
    if isinstance(folds, Integral):
        return [Fold(*pair) for pair in dataset.kfold(int(folds), **split_kwargs)]
    if not isinstance(folds, Iterable):
        advice = "; pass what its split(X, y) gives" if hasattr(folds, "split") else ""
        raise TypeError(
            "folds must be None, a number, or pairs of training and test indices, "
            f"not {type(folds).__name__}{advice}"
        )
    pairs = list(folds)
    found = [_given_fold(dataset, number, *pair) for number, pair in enumerate(pairs)]
    if not found:
        raise ValueError("folds is empty; a generator gives its pairs only once, so make it a list")
    if (groups := split_kwargs.get("groups")) is not None:
        _warn_of_divided_groups(dataset, pairs, groups)
    if any(_looks_ahead(fold.known, fold.test) for fold in found if fold.test is not None):
        logger.warning(
            "a fold trains on windows that are later than some it tests, and neighbouring windows "
            "share rows, so its test score may be too good; pass a number for rolling origins"
        )
    return found


def _warn_of_divided_groups(dataset: Data, pairs: list[tuple[Indices, Indices]], key: Key) -> None:
    """No error, because folds in time may be meant to have the same groups on both sides."""
    groups = encode_key(dataset, key, "groups")
    for number, pair in enumerate(pairs):
        train, test = (groups.codes[dataset._as_positions(part)] for part in pair)
        if (divided := np.intersect1d(train, test)).size:
            logger.warning(
                "fold %d has %d groups in both its parts, such as %s, so its test score is not "
                "one for new groups; pass a number as folds, or split with GroupKFold",
                *(number, divided.size, listed([groups.value_of(code) for code in divided[:3]])),
            )
            return


def _looks_ahead(train: Data, test: Data) -> bool:
    """Whether `train` has a window that is later than one in `test` of the same dataset."""
    roots: Roots = {}
    ids = [part._origin_ids(roots) for part in (train, test)]
    for first, source in roots.values():
        if source._window_overlap() is not None:
            known, held = (each[(first <= each) & (each < first + len(source))] for each in ids)
            times = source._target_times()
            when = np.arange(len(source)) if times is None else times.first
            if known.size and held.size and when[known - first].max() > when[held - first].min():
                return True
    return False


def _given_fold(dataset: Data, number: int, train: Indices, test: Indices) -> Fold:
    fold = Fold(dataset.subset(train), held_out := dataset.subset(test))
    if not len(fold.known) or not len(held_out):
        raise ValueError(f"fold {number} has no item to train on, or none to test on")
    if (shared := np.intersect1d(fold.known.indices, held_out.indices)).size:
        raise ValueError(
            f"fold {number} has {shared.size} items, or copies of them, in both its parts; "
            "pass a number as folds, which keeps copies together"
        )
    return fold


def training_part(whole: Data, fold: Fold, given: Mapping[str, Any]) -> tuple[Data, dict[str, Any]]:
    """What a member trains on, and the options for that, with validation split off already.

    A key that is an array has a value for each item of `whole`, and is cut to fit each part.
    """
    parsed, options, train = Options.parse(given), dict(given), fold.known
    split_kwargs = dict(options.pop("dataset_split_kwargs", None) or {})
    if parsed.val_data is None and parsed.val_frac > 0:
        for name in split_kwargs.keys() & {"stratify", "groups"}:
            split_kwargs[name] = key_for_subset(split_kwargs[name], whole.indices, train.indices)
        fractions = [1 - parsed.val_frac, parsed.val_frac]
        train, options["val_data"] = train.split(fractions, **split_kwargs)
    if balance := options.get("dataset_balance_kwargs"):
        key = key_for_subset(balance["by"], whole.indices, train.indices)
        options["dataset_balance_kwargs"] = {**balance, "by": key}
    return train, options


def as_scored(data: Data, options: Mapping[str, Any]) -> Data:
    """The data as validation would see it."""
    transform = options.get("val_transform")
    return data if transform is None else data._view()._with_post_transform(transform)
