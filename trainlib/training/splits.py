"""Divide the user's data into the part that is trained on and the sets that are evaluated."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainlib.data.dataset import DatasetView
from trainlib.data.loading.dataloaders import Sampling
from trainlib.data.loading.drawn import DrawnLoader
from trainlib.data.loading.inputs import DataInput, data_input
from trainlib.data.loading.iterable import IterableLoader
from trainlib.data.loading.loader import IndexedLoader, Loader
from trainlib.data.loading.trained_on import TrainedOn
from trainlib.data.order import ceil_div
from trainlib.data.sequence import as_view
from trainlib.data.splitting.split import key_for_subset
from trainlib.data.tables.features import Features
from trainlib.distributed.strategy import Strategy
from trainlib.errors import logger
from trainlib.options import Monitor, Options

_NEED_ITEMS = (
    "batch_size",
    "dataset_split_kwargs",
    "dataset_balance_kwargs",
    "train_transform",
    "train_batch_transform",
)


class DataFingerprints(NamedTuple):
    """Hashes of the training data and of the data that the monitors can read.

    A fingerprint covers the positions of the items and a sample of them. A checksum covers all the
    values that are in memory.
    """

    train_fingerprint: str
    val_fingerprint: str
    train_checksum: str
    val_checksum: str


class DataSplits(NamedTuple):
    """The data of one call of `train`.

    Attributes:
        eval_sets: By label, such as "val" or "train_eval".
        monitors: Those of the options, or by default the loss on "val" if there is such a set.
        train_fingerprint: While it stays the same, a pass over the data goes on.
        val_fingerprint: While it stays the same, scores can be compared.
        requested: Of the data that the call would have with new weights. It identifies the call.
        features, trained_on: Those of the weights once they have trained on it.
        is_same_data: Whether all ranks hold the same training data, which is then divided.
        leak: The error for a call that would train with it, since its validation is not clean.
    """

    train: DataInput
    eval_sets: dict[str, DataInput]
    monitors: Sequence[Monitor]
    train_fingerprint: str
    val_fingerprint: str
    requested: DataFingerprints
    features: Features
    trained_on: TrainedOn
    is_same_data: bool
    leak: str | None

    def sizes(self) -> dict[str, int | None]:
        inputs = {"train": self.train, **self.eval_sets}
        return {
            k: len(v.data) if isinstance(v.data, DatasetView) else None for k, v in inputs.items()
        }

    def training_loader(self, accumulate: int, seed: int, strategy: Strategy) -> Loader:
        data, batch_size, dataloader_kwargs = self.train[:3]
        comm, dummies = strategy.comm, strategy.needs_dummy_batches
        if isinstance(data, DatasetView):
            return IndexedLoader(
                data, batch_size, dataloader_kwargs, accumulate, seed, comm, dummies
            )
        if isinstance(data, Sampling):
            return DrawnLoader(data, self.is_same_data, accumulate, seed, comm, dummies)
        return IterableLoader(data, self.is_same_data, accumulate, seed, comm, dummies)


class Division(NamedTuple):
    """The data after it is split, and before it is balanced and transformed.

    Attributes:
        whole: The dataset, if the trainer has split it itself.
    """

    train: DataInput
    eval_sets: dict[str, DataInput]
    whole: DatasetView | None = None


def as_inputs(dataset: Any, options: Options) -> Division:
    """Return the data as it was given, after a check that the options suit it."""
    as_input = partial(
        data_input, batch_size=options.batch_size, dataloader_kwargs=options.dataloader_kwargs
    )
    train = as_input(dataset, "the training data", for_training=True)
    eval_sets = {} if options.val_data is None else {"val": as_input(options.val_data, "val_data")}
    eval_sets |= {label: as_input(data, repr(label)) for label, data in options.aux_loaders.items()}
    if not isinstance(train.data, DatasetView):
        _refuse_options_for_items(options, eval_sets)
    return Division(train, eval_sets)


def divided(given: Division, options: Options, legacy_split: bool = False) -> Division:
    """Split off the validation data, if that is asked for.

    `legacy_split` cuts it as release 0.1.0 did, so that its sessions resume with their own split.
    """
    whole = given.train.data
    if not isinstance(whole, DatasetView) or options.val_data is not None or not options.val_frac:
        return given
    how = options.dataset_split_kwargs
    parts = whole._splitter(how, legacy_split).split([1 - options.val_frac, options.val_frac])
    return with_parts(given, whole, *whole._select_splits(parts, how.get("seed", 0)))


def with_parts(
    given: Division, whole: DatasetView, train: DatasetView, val: DatasetView
) -> Division:
    others = {label: each for label, each in given.eval_sets.items() if label != "val"}
    eval_sets = {"val": given.train._replace(data=val), **others}
    return Division(given.train._replace(data=train), eval_sets, whole)


def completed(
    division: Division, options: Options, with_train_eval: bool, legacy_split: bool = False
) -> tuple[DataInput, dict[str, DataInput]]:
    """Return the training data and the evaluation sets, balanced, sampled and transformed."""
    train, eval_sets = division.train, dict(division.eval_sets)
    if isinstance(view := train.data, DatasetView):
        if with_train_eval and options.eval_train != "none":
            eval_sets["train_eval"] = train._replace(data=_train_eval_items(view, options))
        if options.dataset_balance_kwargs:
            given = dict(options.dataset_balance_kwargs)
            whole = view if division.whole is None else division.whole
            key = key_for_subset(given.pop("by"), whole.indices, view.indices)
            view = view.balance(key, **given)._view()
        if options.train_transform is not None:
            view = view._with_post_transform(options.train_transform)
        if options.train_batch_transform is not None:
            view = view.with_batch_transform(options.train_batch_transform)._view()
        train = train._replace(data=view)
    eval_sets = _for_evaluation(eval_sets, options)
    if (most := options.max_eval_batches) is not None:
        eval_sets = {k: each.limited_to(most, legacy_split) for k, each in eval_sets.items()}
    return train, eval_sets


def _train_eval_items(view: DatasetView, options: Options) -> DatasetView:
    """All of the training items, or a fixed sample a tenth the size of an epoch."""
    if options.eval_train == "all":
        return view
    chosen = np.random.default_rng(0).choice(len(view), ceil_div(len(view), 10), replace=False)
    if options.steps_per_epoch is not None:
        epoch_size = options.steps_per_epoch * options.accumulate * options.batch_size
        chosen = chosen[: ceil_div(epoch_size, 10)]
    return view._select(np.sort(chosen))


def _for_evaluation(eval_sets: dict[str, DataInput], options: Options) -> dict[str, DataInput]:
    transform = options.val_transform
    for label, each in eval_sets.items():
        if isinstance(each.data, Iterator):
            raise ValueError(
                f"the data of {label!r} is a {type(each.data).__name__}, which can be read only "
                "once, and it is needed for every evaluation; pass a list or a DataLoader"
            )
        if transform is not None and each.has_own_batching():
            eval_sets[label] = each._replace(
                data=as_view(each.data)._with_post_transform(transform)
            )
        elif transform is not None and label == "val":
            raise ValueError("val_transform needs items, but val_data is an iterable of batches")
    return eval_sets


def _refuse_options_for_items(options: Options, eval_sets: dict[str, DataInput]) -> None:
    refused = [name for name in _NEED_ITEMS if name in options.given]
    if any(each.has_own_batching() for each in eval_sets.values()):
        refused = [name for name in refused if name != "batch_size"]
    elif options.dataloader_kwargs:
        refused.append("dataloader_kwargs")
    if "val_frac" in options.given and options.val_frac and options.val_data is None:
        refused.append("val_frac")
    if "eval_train" in options.given and options.eval_train != "none":
        refused.append("eval_train")
    if refused:
        raise ValueError(
            f"{refused[0]} needs a map-style dataset, but the training data is an iterable of "
            "batches; drop it and validate with val_data, or pass the items (a list goes in "
            "SequenceDataset)"
        )
    if options.val_data is None and "val_frac" not in options.given:
        logger.info("an iterable of batches is not split; pass val_data to validate")
