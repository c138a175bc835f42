"""Divide the user's data into the part that is trained on and the groups that are evaluated."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from trainlib.data.dataset import DatasetView
from trainlib.data.intake import Source, source_of
from trainlib.data.passes import InOrder, Shuffled
from trainlib.data.reader import loader_of
from trainlib.data.split import key_for_subset
from trainlib.data.stream import IndexedStream
from trainlib.distributed.comm import Processes
from trainlib.errors import logger
from trainlib.training.options import Options

_NEED_ITEMS = (
    *("batch_size", "dataset_split_kwargs", "dataset_balance_kwargs"),
    *("train_transform", "train_batch_transform"),
)


class Parts(NamedTuple):
    train: Source
    groups: dict[str, Source]

    def sizes(self) -> dict[str, int | None]:
        sources = {"train": self.train, **self.groups}
        return {
            k: len(s.data) if isinstance(s.data, DatasetView) else None for k, s in sources.items()
        }


def divide(dataset: Any, options: Options, processes: Processes, train_eval: bool) -> Parts:
    """Split first, then balance and transform each part on its own."""

    def source(data: Any, label: str, training: bool = False) -> Source:
        loading = options.dataloader_kwargs
        return source_of(data, label, options.batch_size, loading, processes, training)

    train = source(dataset, "the training data", training=True)
    held_out = {} if options.val_data is None else {"val": source(options.val_data, "val_data")}
    held_out |= {label: source(data, repr(label)) for label, data in options.aux_loaders.items()}
    if not isinstance(train.data, DatasetView) or hasattr(dataset, "batch_sampler"):
        _check_ready_made(options, held_out)
        return Parts(train, _for_evaluation(held_out, options))
    view = train.data
    if options.val_data is None and options.val_frac > 0:
        fracs = [1 - options.val_frac, options.val_frac]
        view, val = (part._view() for part in view.split(fracs, **options.dataset_split_kwargs))
        held_out = {"val": train._replace(data=val), **held_out}
    if train_eval and options.eval_train != "none":
        held_out["train_eval"] = train._replace(data=_sample(view, options.eval_train))
    if options.dataset_balance_kwargs:
        given = dict(options.dataset_balance_kwargs)
        by = key_for_subset(given.pop("by"), train.data.indices, view.indices)
        view = view.balance(by, **given)._view()
    if options.train_transform is not None:
        view = view._with_post_transform(options.train_transform)
    if options.train_batch_transform is not None:
        view = view.with_batch_transform(options.train_batch_transform)._view()
    return Parts(train._replace(data=view), _for_evaluation(held_out, options))


def loaders_of(
    dataset: Any, options: Options, seed: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """The batches that one process would train and validate on."""
    alone = Processes()
    (train, batch_size, loading), groups = divide(dataset, options, alone, train_eval=False)
    val = groups["val"].data if "val" in groups else None
    if not isinstance(train, DatasetView) or not isinstance(val, DatasetView | None):
        raise TypeError("get_dataloaders needs map-style datasets, not ready-made batches")
    val = train._select(np.arange(0)) if val is None else val
    shuffled = Shuffled(IndexedStream(train, batch_size, 1, seed, loading, alone))
    in_order = InOrder(len(val), batch_size, alone)
    return loader_of(train, shuffled, loading), loader_of(val, in_order, loading)


def _sample(view: DatasetView, how: str) -> DatasetView:
    if how == "all":
        return view
    chosen = np.random.default_rng(0).choice(len(view), -(-len(view) // 10), replace=False)
    return view._select(np.sort(chosen))


def _for_evaluation(groups: dict[str, Source], options: Options) -> dict[str, Source]:
    for label, source in groups.items():
        if isinstance(source.data, Iterator):
            raise ValueError(
                f"the data of {label!r} is a {type(source.data).__name__}, which can be read only "
                "once, and it is needed for every evaluation; pass a list or a DataLoader"
            )
        if options.val_transform is not None and isinstance(source.data, DatasetView):
            groups[label] = source._replace(
                data=source.data._with_post_transform(options.val_transform)
            )
        elif options.val_transform is not None and label == "val":
            raise ValueError("val_transform needs items, but val_data is ready-made batches")
    return groups


def _check_ready_made(options: Options, held_out: dict[str, Source]) -> None:
    refused = [name for name in _NEED_ITEMS if name in options.given]
    if any(isinstance(source.data, DatasetView) for source in held_out.values()):
        refused = [name for name in refused if name != "batch_size"]
    elif options.dataloader_kwargs:
        refused.append("dataloader_kwargs")
    if "val_frac" in options.given and options.val_frac and options.val_data is None:
        refused.append("val_frac")
    if "eval_train" in options.given and options.eval_train != "none":
        refused.append("eval_train")
    if refused:
        raise ValueError(
            f"{refused[0]} needs a map-style dataset, but the training data is ready-made batches; "
            "drop it and validate with val_data, or pass the items (a list goes in SequenceDataset)"
        )
    if options.val_data is None and "val_frac" not in options.given:
        logger.info("ready-made batches are not split; pass val_data to validate")
