"""A user's `DataLoader` over map-style data, taken apart into its sampler and its reading.

trainlib asks the sampler for indices and reads the batches itself. It can then count them, divide
them among ranks, and resume at any batch without reading the ones before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from trainlib.data.dataset import DatasetView
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import BatchContext, DataSource, Positions, Roots
from trainlib.data.tables.features import Features
from trainlib.utils import torch_compat
from trainlib.utils.rng import fold_in, seeded

Drawn: TypeAlias = list[list[Any]]
"""For each batch, its indices. A sampler may use any keys that its dataset takes."""

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "prefetch_factor"),
    *("multiprocessing_context", "persistent_workers"),
)


def can_take_apart(data: object) -> bool:
    """Whether it is a `DataLoader` whose batches are what torch makes of a sampler's indices."""
    if not isinstance(data, DataLoader) or not is_map_style(data.dataset):
        return False
    return torch_compat.loader_with_collate(data, data.collate_fn) is not None


def epoch_holders(source: Any) -> list[Any]:
    """Return whatever wants to be told the number of the pass, such as a `DistributedSampler`."""
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers = [getattr(holder, "sampler", None) for holder in (source, batch_sampler)]
    holders = [source, getattr(source, "dataset", None), batch_sampler, *samplers]
    holders += [getattr(each, "sampler", None) for each in samplers]
    return list({id(each): each for each in holders if hasattr(each, "set_epoch")}.values())


class LoaderSource(DataSource):
    """Reads and collates the items of a loader's dataset exactly as the loader would.

    Attributes:
        takes: "items" if the dataset is asked for each item, "lists" if it is asked for a list of
            indices at once, and "batches" if each index stands for a ready batch.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], takes: str) -> None:
        self.dataset, self.collate, self.takes = dataset, collate, takes

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def items(self) -> DatasetView:
        return as_view(self.dataset)

    def _items_at(self, positions: Any, context: BatchContext | None) -> Any:
        keys = positions.tolist() if isinstance(positions, np.ndarray) else positions
        if self.takes != "items":
            return self.dataset[keys if self.takes == "lists" else keys[0]]
        if read_many := getattr(self.dataset, "__getitems__", None):
            return read_many(keys)
        return [self.dataset[key] for key in keys]

    def _collate(self, items: Sequence[Any]) -> Any:
        return self.collate(items)

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        return self.items._field_at(field, positions)

    def _features(self) -> Features:
        return self.items._features()

    def _with_features(self, features: Features) -> "LoaderSource":
        aligned = self.items._with_features(features)
        return self if aligned is self.items else LoaderSource(aligned, self.collate, self.takes)

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        return self.items._classes_at(field, positions)

    def _origin_ids(self, roots: Roots) -> Positions:
        return self.items._origin_ids(roots)


class Sampling:
    """Which items a user's `DataLoader` puts into which batch.

    Attributes:
        view: All of its dataset. A batch of it is what the loader would give.
        options: The loader's settings for workers, as `dataloader_kwargs` would give them.
        fixed: The batches, if they have been drawn once for all passes, as for an evaluation.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.batcher: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        takes = "items"
        if loader.batch_sampler is None:
            takes = "lists" if isinstance(loader.sampler, BatchSampler) else "batches"
        self.gives_ready_batches = takes == "batches"
        self.view = DatasetView(LoaderSource(loader.dataset, loader.collate_fn, takes))
        self.options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        self.options["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
        self.fixed: Drawn | None = None

    @property
    def item_sampler(self) -> Any:
        """The sampler of single indices, or None if a batch sampler of the user's hides it."""
        if self.gives_ready_batches:
            return self.batcher
        return self.batcher.sampler if type(self.batcher) is BatchSampler else None

    @property
    def has_no_state(self) -> bool:
        """Whether the indices of a pass follow from the global generators and its number alone."""
        sampler = self.item_sampler
        is_known = type(sampler) in (*_TORCH_SAMPLERS, *_LISTS)
        return is_known and getattr(sampler, "generator", None) is None

    @property
    def has_distributed_sampler(self) -> bool:
        return isinstance(self.item_sampler, DistributedSampler)

    def length(self) -> int | None:
        """Return the batches in a pass, if the sampler says."""
        with suppress(TypeError, NotImplementedError):
            return len(self.batcher if self.fixed is None else self.fixed)
        return None

    def positions(self) -> Positions | None:
        """Return the items that can be drawn, in their natural order, if that is known."""
        sampler, size = self.item_sampler, len(self.view)
        if self.fixed is not None:
            drawn = as_positions([key for batch in self.fixed for key in batch], size)
            return None if drawn is None else np.unique(drawn)
        if type(sampler) is SubsetRandomSampler:
            return as_positions(sampler.indices, size)
        if type(sampler) is WeightedRandomSampler:
            return np.flatnonzero(sampler.weights.cpu().numpy())
        if type(sampler) in _TORCH_SAMPLERS:
            return np.arange(min(size, len(getattr(sampler, "data_source", self.view))))
        return as_positions(sampler, size) if type(sampler) in _LISTS else None

    def start_pass(self, number: int, seed: int) -> Iterator[Any]:
        for holder in epoch_holders(self.loader):
            holder.set_epoch(number)
        with seeded(fold_in(seed, "start sampler", number)):
            indices: Iterator[Any] = iter(self.batcher)
            # torch draws its workers' seed here, which moves a generator that the sampler shares.
            torch.empty((), dtype=torch.int64, device="cpu").random_(
                generator=self.loader.generator
            )
        return indices

    def draw(self, indices: Iterator[Any], seed: int, multiple: int = 1) -> tuple[Drawn, bool]:
        """Return the rest of a pass, or a part if it may be endless, and whether it has ended.

        The number of batches in a part is a `multiple` of that number.
        """
        batches: Drawn = []
        room = 4 * len(self.view) + 2**16
        with seeded(seed):
            for batch in indices:
                if self.gives_ready_batches:
                    batch = [batch]
                batches.append(batch.tolist() if hasattr(batch, "tolist") else list(batch))
                room -= len(batches[-1]) or 1
                if room < 0 and len(batches) % multiple == 0:
                    return batches, False
        return batches, True

    def first_pass(self) -> Iterator[tuple[Any, int | None]]:
        """Yield each batch, read in this process, with the number of items drawn for it."""
        for keys in self.fixed or self.draw(self.start_pass(0, seed=0), seed=0)[0]:
            batch = self.view._source._batch_at(keys, None)  # type: ignore[arg-type]
            yield batch, None if self.gives_ready_batches else len(keys)

    def draw_for_evaluation(self) -> Drawn:
        """Return one pass. Of a sampler that has no length and does not end, return its start."""
        indices, batches = self.start_pass(0, seed=0), Drawn()
        while True:
            more, has_ended = self.draw(indices, seed=len(batches))
            batches += more
            if has_ended or self.length() is None:
                return batches


def as_positions(keys: Any, size: int) -> Positions | None:
    """Return a sampler's keys as positions, or None if they are anything else."""
    with suppress(ValueError, TypeError):
        found = np.asarray(keys)
        if found.ndim == 1 and found.dtype.kind in "iu" and ((found >= 0) & (found < size)).all():
            return found.astype(np.int64)
    return None


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """The user's code in a worker expects to find its own dataset in `get_worker_info()`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset._source.dataset)
    if then is not None:
        then(worker)
