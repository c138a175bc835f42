"""`ShardedDataset`: items stored in batches on disk."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trainlib.data.arrays import ArrayDataset
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.fingerprint import digest
from trainlib.data.frames import is_frame
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import (
    ClassesByField,
    DataSource,
    MultipartSource,
    Positions,
    ShardLayout,
    check_same_classes,
)
from trainlib.data.values import warning_once
from trainlib.errors import check_callable, check_count
from trainlib.rng import seeded

S = TypeVar("S")


class ShardedDataset(MultipartSource[I], BatchedDataset[I, I]):
    """Data larger than memory, loaded a shard at a time.

    A shuffled epoch takes the shards in random order, `cache_size` at a time, and shuffles the
    items of those together, so it loads each shard once.

    Args:
        shards: Anything that names a shard, such as paths.
        load: Gives a shard's contents: a tuple or mapping of arrays, a list of items, or a dataset.
        lengths: Each shard's item count. Without it, every shard is loaded once to count.
        cache_size: The most shards held in memory, in each process.
    """

    def __init__(
        self,
        shards: Sequence[S],
        load: Callable[[S], Any],
        *,
        lengths: Sequence[int] | None = None,
        cache_size: int = 8,
    ) -> None:
        check_callable("load", load)
        if isinstance(shards, str | os.PathLike) or not (named := list(shards)):
            raise ValueError(f"shards must list at least one shard, not {shards!r}")
        # Users' pickles hold these attribute names.
        self._shards: list[Any] = named
        self._load: Callable[[Any], Any] = load
        self._room = check_count("cache_size", cache_size)
        self._cache: OrderedDict[int, DataSource] = OrderedDict()
        self._of_columns = False  # Whether the shard loaded last is read by a plain gather.
        self._classes: ClassesByField = {}
        if lengths is None:
            lengths = [len(self._cached(number)) for number in range(len(named))]
        if len(lengths) != len(named):
            raise ValueError(f"lengths has {len(lengths)} entries for {len(named)} shards")
        super().__init__([check_count("each length", length, 0) for length in lengths])

    def _details(self) -> str:
        return f" in {len(self._shards):,} shards"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": OrderedDict()}

    def _cached(self, number: int) -> DataSource:
        """A shard's contents. Loading them evicts the shard that was used least recently."""
        if number not in self._cache:
            while len(self._cache) >= self._room:
                self._cache.popitem(last=False)
            shard = self._shards[number]
            with warning_once(self):
                part = self._open(shard)
            classes = part._classes_by_field()
            check_same_classes(self._classes, classes, f"shard {shard!r} and earlier ones")
            self._classes = self._classes or classes
            self._cache[number] = part
            self._of_columns = part._is_plain_gather()
        self._cache.move_to_end(number)
        return self._cache[number]

    def _open(self, shard: Any) -> DataSource:
        with seeded(0):  # Whether a shard was cached must not change later random draws.
            contents = self._load(shard)
        if not isinstance(contents, tuple | Mapping):
            if is_frame(contents) or not is_map_style(contents):
                raise TypeError(
                    f"load gave a {type(contents).__name__} for shard {shard!r}; return a tuple or "
                    "mapping of arrays, a list of items, or a dataset such as from_frame gives"
                )
            return as_view(contents)
        arrays = ArrayDataset(*(contents if isinstance(contents, tuple) else [contents]))
        if arrays.classes:
            raise TypeError(
                f"shard {shard!r} has text in field {next(iter(arrays.classes))!r}, which each "
                "shard would number differently; turn it into numbers in load"
            )
        return arrays

    def _part(self, number: int) -> DataSource:
        part = self._cached(number)
        expected = self._starts[number + 1] - self._starts[number]
        if len(part) != expected:
            raise ValueError(
                f"shard {self._shards[number]!r} holds {len(part)} items, not {expected}; "
                "correct its entry in lengths"
            )
        return part

    def _can_join_batches(self) -> bool:
        return self._of_columns

    def _shard_layout(self) -> ShardLayout:
        numbers = np.arange(len(self._shards), dtype=np.int32)
        return ShardLayout(np.repeat(numbers, np.diff(self._starts)), cache_size=self._room)

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        # Directories are left out, because the data may be mounted elsewhere after a requeue.
        names = [os.path.basename(s) if isinstance(s, str) else s for s in self._shards]
        names = [name for name in names if isinstance(name, str | int | os.PathLike)]
        first_item = super()._fingerprint(positions[:1], may_read)
        return digest([self._starts, names, first_item])
