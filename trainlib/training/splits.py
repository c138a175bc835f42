"""Divide the user's data into the part that is trained on and the sets that are evaluated."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainlib.data.dataset import DatasetView
from trainlib.data.inputs import DataInput, data_input
from trainlib.data.iterable import IterableLoader
from trainlib.data.loader import IndexedLoader, Loader
from trainlib.data.order import ceil_div
from trainlib.data.split import key_for_subset
from trainlib.distributed.comm import Communicator
from trainlib.distributed.strategy import Strategy
from trainlib.errors import logger
from trainlib.estimator import Estimator
from trainlib.fields import Fields
from trainlib.options import Monitor, Options

_NEED_ITEMS = (
    "batch_size",
    "dataset_split_kwargs",
    "dataset_balance_kwargs",
    "train_transform",
    "train_batch_transform",
)


class DataSplits(NamedTuple):
    """The data of one call of `train`.

    Attributes:
        eval_sets: By label, such as "val" or "train_eval".
        monitors: Those of the options, or by default the loss on "val" if there is such a set.
        val_fingerprint: Of the data that the monitors can read.
    """

    train: DataInput
    eval_sets: dict[str, DataInput]
    monitors: Sequence[Monitor]
    train_fingerprint: str
    val_fingerprint: str

    def sizes(self) -> dict[str, int | None]:
        inputs = {"train": self.train, **self.eval_sets}
        return {
            k: len(v.data) if isinstance(v.data, DatasetView) else None for k, v in inputs.items()
        }

    def checked_fields(self, estimator: Estimator[Any], has_batch_map: bool) -> Fields:
        """The training data's, after a check that each evaluation set agrees with them."""
        fields = Fields.of(self.train, has_batch_map)
        if not fields.has_names:
            return fields
        for label, each in self.eval_sets.items():
            other = Fields.of(each, has_batch_map)
            fields.check(other, f"the data of {label!r}", estimator, ("loss", "metrics"))
        return fields

    def training_loader(self, accumulate: int, seed: int, strategy: Strategy) -> Loader:
        data, batch_size, dataloader_kwargs, _ = self.train
        comm, dummies = strategy.comm, strategy.needs_dummy_batches
        if isinstance(data, DatasetView):
            return IndexedLoader(
                data, batch_size, dataloader_kwargs, accumulate, seed, comm, dummies
            )
        return IterableLoader(data, accumulate, comm, dummies)


def split_data(dataset: Any, options: Options, comm: Communicator, has_metrics: bool) -> DataSplits:
    """Divide and fingerprint the data of a call. Without metrics, "train_eval" is left out."""
    with_train_eval = has_metrics or options.eval_train == "all"
    train, eval_sets = split_inputs(dataset, options, comm.world_size, with_train_eval)
    monitors = options.monitor
    if "monitor" not in options.given and "val" in eval_sets:
        monitors = [Monitor("val/loss")]
    scored = [
        eval_sets[label] for label in (["val"] if "val" in eval_sets else options.aux_loaders)
    ]

    def fingerprints() -> tuple[str, str]:
        # No training item is read for this, so that a resume reads none that it skips.
        of_val = "".join(each.fingerprint(may_read=True) for each in scored)
        return train.fingerprint(may_read=False), of_val

    return DataSplits(train, eval_sets, monitors, *comm.on_main(fingerprints))


def split_inputs(
    dataset: Any, options: Options, world_size: int, with_train_eval: bool
) -> tuple[DataInput, dict[str, DataInput]]:
    """The training data and the evaluation sets: split first, then balanced and transformed."""

    def as_input(data: Any, label: str, for_training: bool = False) -> DataInput:
        batch_size, loading = options.batch_size, options.dataloader_kwargs
        return data_input(data, label, batch_size, loading, world_size, for_training)

    train = as_input(dataset, "the training data", for_training=True)
    eval_sets = {} if options.val_data is None else {"val": as_input(options.val_data, "val_data")}
    eval_sets |= {label: as_input(data, repr(label)) for label, data in options.aux_loaders.items()}
    # On several ranks a DataLoader may have become a view. The same options are refused for it.
    if not isinstance(train.data, DatasetView) or hasattr(dataset, "batch_sampler"):
        _refuse_options_for_items(options, eval_sets)
        return train, _for_evaluation(eval_sets, options)
    view = train.data
    if options.val_data is None and options.val_frac > 0:
        fracs = [1 - options.val_frac, options.val_frac]
        view, val = (part._view() for part in view.split(fracs, **options.dataset_split_kwargs))
        eval_sets = {"val": train._replace(data=val), **eval_sets}
    if with_train_eval and options.eval_train != "none":
        eval_sets["train_eval"] = train._replace(data=_train_eval_items(view, options))
    if options.dataset_balance_kwargs:
        given = dict(options.dataset_balance_kwargs)
        key = key_for_subset(given.pop("by"), train.data.indices, view.indices)
        view = view.balance(key, **given)._view()
    if options.train_transform is not None:
        view = view._with_post_transform(options.train_transform)
    if options.train_batch_transform is not None:
        view = view.with_batch_transform(options.train_batch_transform)._view()
    return train._replace(data=view), _for_evaluation(eval_sets, options)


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
        if transform is not None and isinstance(each.data, DatasetView):
            eval_sets[label] = each._replace(data=each.data._with_post_transform(transform))
        elif transform is not None and label == "val":
            raise ValueError("val_transform needs items, but val_data is an iterable of batches")
    if (most := options.max_eval_batches) is not None:
        return {label: each.first_batches(most) for label, each in eval_sets.items()}
    return eval_sets


def _refuse_options_for_items(options: Options, eval_sets: dict[str, DataInput]) -> None:
    refused = [name for name in _NEED_ITEMS if name in options.given]
    if any(isinstance(each.data, DatasetView) for each in eval_sets.values()):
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
