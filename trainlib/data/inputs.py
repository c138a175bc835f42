"""Tell what the user has passed as data: a map-style dataset, or an iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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

from trainlib.data.contents import sample_of, spread
from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest, has_objects, objects_part, without_objects
from trainlib.data.frames import is_frame
from trainlib.data.sequence import as_view, is_map_style
from trainlib.errors import listed, logger

_OBJECTS_SAMPLED = 32  # More than of other data, because folds share their first and last items.

# Training may change objects in place, as when a graph caches its degrees. They are still the same
# data, so this maps their fingerprint after a call of `train` to the one before it.
_before_training: dict[str, str] = {}


class DataInput(NamedTuple):
    """A dataset with how to batch it, or an iterable whose batches are taken as they come.

    Attributes:
        max_batches: For an iterable, how many of its batches to score.
    """

    data: DatasetView | Iterable[Any]
    batch_size: int
    dataloader_kwargs: Mapping[str, Any]
    max_batches: int | None = None

    def first_batches(self, count: int) -> "DataInput":
        if not isinstance(self.data, DatasetView):
            return self._replace(max_batches=count)
        if len(self.data) <= count * self.batch_size:
            return self
        return self._replace(data=self.data._select(np.arange(count * self.batch_size)))

    def fingerprint(self, may_read: bool) -> str:
        found = self._fingerprint(may_read)
        return _before_training.get(found, found)

    def checksum(self) -> str | None:
        """Of the whole of its arrays, or of its list of batches. It is blind to other data."""
        data: Any = self.data
        if isinstance(data, DataLoader) and is_map_style(data.dataset):
            data = as_view(data.dataset)
        if isinstance(data, DatasetView):
            return data._checksum(np.arange(len(data)))
        return without_objects(digest(data)) if isinstance(data, list | tuple) else None

    @contextmanager
    def fingerprint_kept(self, may_read: bool) -> Iterator[None]:
        """What the block does to the data's objects leaves its fingerprint as it is."""
        before = self.fingerprint(may_read)
        try:
            yield
        finally:
            if has_objects(before):
                with suppress(Exception):  # The block may have failed because reading does.
                    after = self._fingerprint(may_read)
                    if after != before and without_objects(after) == without_objects(before):
                        _before_training[after] = before

    def _fingerprint(self, may_read: bool) -> str:
        return self._fingerprint_of_all(may_read) + str(self.max_batches or "")

    def _fingerprint_of_all(self, may_read: bool) -> str:
        data: Any = self.data
        if isinstance(data, DataLoader) and is_map_style(data.dataset):
            sampler, data = data.sampler, as_view(data.dataset)
            if isinstance(sampler, SubsetRandomSampler):
                data = data.subset(sampler.indices)
            elif isinstance(sampler, BatchSampler):  # The dataset may take only lists of indices.
                with suppress(Exception):
                    return _fingerprint_of_items(data, may_read)
                may_read = False
        if isinstance(data, DatasetView):
            return _fingerprint_of_items(data, may_read)
        return _fingerprint_of_batches(data) if isinstance(data, list | tuple) else digest(None)


def _fingerprint_of_items(view: DatasetView, may_read: bool) -> str:
    found = view._fingerprint(np.arange(len(view)), may_read)
    if not has_objects(found):
        return found
    positions = spread(len(view), _OBJECTS_SAMPLED)
    return found + objects_part([view._fingerprint(np.array([at]), False) for at in positions])


def _fingerprint_of_batches(batches: list[Any] | tuple[Any, ...]) -> str:
    found = digest([len(batches), batches[:1], batches[-1:]])
    if not has_objects(found):
        return found
    return found + objects_part(list(map(objects_part, sample_of(batches, _OBJECTS_SAMPLED))))


def data_input(
    data: Any,
    label: str,
    batch_size: int,
    dataloader_kwargs: Mapping[str, Any],
    world_size: int,
    for_training: bool = False,
) -> DataInput:
    """Check `data`, and turn a map-style dataset into a view. `label` names it in messages."""
    kind = type(data).__name__
    if kind.endswith("DatasetDict") and isinstance(data, Mapping):  # Hugging Face's.
        raise TypeError(f"{label} is a {kind}; pass one of its splits, {listed(data)}")
    if isinstance(data, Tensor | np.ndarray | Mapping | str) or is_frame(data):
        raise TypeError(f"{label} is a {kind}, not a dataset; wrap arrays in an ArrayDataset")
    if isinstance(data, DataLoader) and world_size > 1:
        if (divisible := _as_divisible(data, for_training)) is not None:
            return divisible
        if not isinstance(data.sampler, DistributedSampler):
            logger.warning(
                "%s: each rank reads its own DataLoader in full; make sure that its sampler "
                "or dataset gives each rank other items",
                label,
            )
    if isinstance(data, list | tuple) or not is_map_style(data):
        if not isinstance(data, Iterable):
            raise TypeError(f"{label} must be a dataset or an iterable of batches, not a {kind}")
        return DataInput(data, batch_size, dataloader_kwargs)
    view = as_view(data)
    if len(view) == 0:
        raise ValueError(f"{label} is empty")
    if dataloader_kwargs.get("collate_fn") is not None:
        view = view._with(collate_fn=dataloader_kwargs["collate_fn"])
    return DataInput(view, batch_size, dataloader_kwargs)


def _as_divisible(loader: DataLoader[Any], for_training: bool) -> DataInput | None:
    """A plain DataLoader as a dataset, so that the ranks can divide its items."""
    sampler: Any = loader.sampler
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
        return None
    is_shuffled = type(sampler) is RandomSampler and not sampler.replacement
    # A DistributedSampler pads its last batch, which would count some items twice in a score.
    is_padded = type(sampler) is DistributedSampler and not for_training
    if (
        not (is_shuffled or is_padded or type(sampler) is SequentialSampler)
        or not loader.batch_size
    ):
        return None
    dataset: Any = loader.dataset
    if not is_padded and len(sampler) != len(dataset):
        return None
    names = ("num_workers", "pin_memory", "drop_last", "timeout", "worker_init_fn")
    starting = ("multiprocessing_context", "persistent_workers")
    options = {name: getattr(loader, name) for name in (*names, *starting)}
    view = as_view(dataset)._with(collate_fn=loader.collate_fn, batch_steps=())
    batch_size = loader.batch_size * (sampler.num_replicas if is_padded else 1)
    return DataInput(view, batch_size, {**options, "shuffle": is_shuffled})
