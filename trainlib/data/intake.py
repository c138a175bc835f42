"""Sort whatever the user passes as data into a view or ready-made batches."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest
from trainlib.data.frames import is_frame
from trainlib.data.sequence import as_view, is_map_style
from trainlib.distributed.comm import Processes
from trainlib.errors import logger


class Source(NamedTuple):
    """Data, and how to read it if it is a view."""

    data: DatasetView | Iterable[Any]
    batch_size: int
    options: Mapping[str, Any]

    def fingerprint(self, may_read: bool) -> str:
        data: Any = self.data
        if isinstance(data, DataLoader) and is_map_style(data.dataset):
            sampler, data = data.sampler, as_view(data.dataset)
            if isinstance(sampler, SubsetRandomSampler):
                data = data.subset(sampler.indices)
        if isinstance(data, DatasetView):
            return data._fingerprint(np.arange(len(data)), may_read)
        return digest([len(data), data[:1], data[-1:]] if isinstance(data, list | tuple) else None)


def source_of(
    data: Any,
    label: str,
    batch_size: int,
    options: Mapping[str, Any],
    processes: Processes,
    training: bool = False,
) -> Source:
    kind = type(data).__name__
    if isinstance(data, Tensor | np.ndarray | Mapping | str) or is_frame(data):
        raise TypeError(f"{label} is a {kind}, not a dataset; wrap arrays in an ArrayDataset")
    if isinstance(data, DataLoader) and processes.size > 1:
        if (shared := _shared_out(data, training)) is not None:
            return shared
        if not isinstance(data.sampler, DistributedSampler):
            logger.warning(
                "%s: each process reads its own DataLoader in full; make sure that its sampler "
                "or dataset gives each process other items",
                label,
            )
    if isinstance(data, list | tuple) or not is_map_style(data):
        if not isinstance(data, Iterable):
            raise TypeError(f"{label} must be a dataset or an iterable of batches, not a {kind}")
        return Source(data, batch_size, options)
    view = as_view(data)
    if len(view) == 0:
        raise ValueError(f"{label} is empty")
    if options.get("collate_fn") is not None:
        view = view._with(collate_fn=options["collate_fn"])
    return Source(view, batch_size, options)


def _shared_out(loader: DataLoader[Any], training: bool) -> Source | None:
    """A plain DataLoader as a view, so that processes divide its items and none is read twice."""
    sampler: Any = loader.sampler
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
        return None
    shuffled = type(sampler) is RandomSampler and not sampler.replacement
    # A DistributedSampler pads its last batch, which would count some items twice in a score.
    padded = type(sampler) is DistributedSampler and not training
    if not (shuffled or padded or type(sampler) is SequentialSampler) or not loader.batch_size:
        return None
    dataset: Any = loader.dataset
    if not padded and len(sampler) != len(dataset):
        return None
    names = ("num_workers", "pin_memory", "drop_last", "timeout", "worker_init_fn")
    options = {name: getattr(loader, name) for name in (*names, "multiprocessing_context")}
    view = as_view(dataset)._with(collate_fn=loader.collate_fn, batch_steps=())
    batch_size = loader.batch_size * (sampler.num_replicas if padded else 1)
    return Source(view, batch_size, {**options, "shuffle": shuffled})
