"""How many items a user's `DataLoader` has put into each batch. The batch itself may not show."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from trainlib.data.loading.dataloaders import Sampling
from trainlib.utils import torch_compat
from trainlib.utils.tree import private_copy

# The copies of loaders with persistent workers, which must live as long as the loaders do.
_copies: WeakKeyDictionary[DataLoader[Any], DataLoader[Any]] = WeakKeyDictionary()


class KeptBatches:
    """Some batches of an iterable, with their counts. Each pass over them gives fresh copies."""

    def __init__(self, pairs: Iterable[tuple[Any, int | None]]) -> None:
        kept = [(private_copy(batch), count) for batch, count in pairs]
        self._batches, self.counts = [pair[0] for pair in kept], [pair[1] for pair in kept]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return map(private_copy, self._batches)


def with_item_counts(source: Any, start: int = 0) -> Iterator[tuple[Any, int | None]]:
    """One pass over `source`: each batch, and the items sampled for it if that can be known.

    `start` is the number of the first batch, for a source that has been restored inside a pass.
    """
    counts: Iterator[int | None] = repeat(None)
    if isinstance(source, KeptBatches):
        counts = iter(source.counts)
    elif isinstance(source, Sampling):
        return source.first_pass()
    elif isinstance(source, DataLoader):
        if (sizes := _regular_sizes(source)) is not None:
            counts = chain(islice(sizes, start, None), counts)
        elif source.batch_sampler is not None and (counting := _counting_copy(source)) is not None:
            return iter(counting)
    return zip(source, counts, strict=False)


def _regular_sizes(loader: DataLoader[Any]) -> Iterator[int] | None:
    """The sizes of the batches, if they follow from the sampler's length."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is not BatchSampler or isinstance(loader.dataset, IterableDataset):
        return None
    if not getattr(loader, "in_order", True) or not hasattr(sampler.sampler, "__len__"):
        return None
    items: Any = sampler.sampler
    try:
        full, rest = divmod(len(items), sampler.batch_size)
    except (TypeError, NotImplementedError):
        return None
    return chain(repeat(sampler.batch_size, full), [rest] if rest else [])


def _counting_copy(loader: DataLoader[Any]) -> DataLoader[Any] | None:
    """A loader like this one whose batches come with their counts. The user's is left alone."""
    copied = _copies.get(loader) if loader.persistent_workers else None
    if copied is None and not hasattr(loader, "state_dict"):
        copied = torch_compat.loader_with_collate(loader, _CountingCollate(loader.collate_fn))
        if copied is not None and loader.persistent_workers:
            _copies[loader] = copied
    return copied


class _CountingCollate:
    """Gives the number of items beside their batch. A class, so that workers can unpickle it."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, items: Any) -> tuple[Any, int | None]:
        # `__getitems__` may give a finished batch in place of a list of items.
        count = len(items) if isinstance(items, list) else None
        return self._collate(items), count
