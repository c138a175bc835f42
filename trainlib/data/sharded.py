"""`ShardedDataset`: items stored in batches on disk."""

import copy
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from trainlib.data.arrays import ArrayDataset
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.fingerprint import digest
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import DataSource, MultipartSource, Positions, ShardLayout
from trainlib.data.tables.features import Features
from trainlib.data.tables.frames import is_frame
from trainlib.errors import check_callable, check_count
from trainlib.utils.rng import seeded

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

    _united: Features | None = None  # What every shard is aligned to, once that is known.
    _original: "ShardedDataset[I] | None" = None  # Of a copy that has other features.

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
        self._shards: list[Any] = named
        self._load: Callable[[Any], Any] = load
        self._cache_size = check_count("cache_size", cache_size)
        self._cache: OrderedDict[int, DataSource] = OrderedDict()
        self._aligned: set[int] = set()  # Those in it with the whole's columns and classes.
        self._last_was_plain = False  # Whether the shard loaded last is read by a plain gather.
        if lengths is None:
            lengths = self._read_all()
        if len(lengths) != len(named):
            raise ValueError(f"lengths has {len(lengths)} entries for {len(named)} shards")
        super().__init__([check_count("each length", length, 0) for length in lengths])

    def _details(self) -> str:
        return f" in {len(self._shards):,} shards"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": OrderedDict(), "_aligned": set()}

    def _cached(self, number: int) -> DataSource:
        """A shard's contents. Loading them evicts the shard that was used least recently."""
        if number not in self._cache:
            while len(self._cache) >= self._cache_size:
                self._cache.popitem(last=False)
            self._aligned.discard(number)
            self._cache[number] = self._open(self._shards[number])
            self._last_was_plain = self._cache[number]._is_plain_gather()
        self._cache.move_to_end(number)
        return self._cache[number]

    def _read_all(self) -> list[int]:
        """Load every shard, to learn the features of them all. Return their lengths."""
        united, lengths = Features(), []
        for number, shard in enumerate(self._shards):
            part = self._cached(number)
            united = united.united(part._features(), f"shard {shard!r} and earlier ones")
            lengths.append(len(part))
        self._united = united
        return lengths

    def _features(self) -> Features:
        # These must not depend on which shard a worker or a resumed run happens to read first.
        if self._united is None:
            if self._cache and not any(part._features() for part in self._cache.values()):
                self._united = Features()
            elif (first := self._cached(0)._features()).text_fields or first.categories:
                self._read_all()
            else:
                self._united = first
        return self._united or Features()

    def _with_features(self, features: Features) -> Self:
        own = self._features() if features else features
        classes = {key: features.classes.get(key, names) for key, names in own.classes.items()}
        known = features.columns_of({key: key for key in own.columns})
        others = own.columns_of({key: key for key in own.columns if key not in known.columns})
        wanted = Features(
            features.classes | classes,
            own.columns | known.columns,
            own.text_fields,
            categories=others.categories | known.categories,
            keeps_missing=own.keeps_missing | known.keeps_missing,
        )
        if wanted == own:
            return self
        result = copy.copy(self)
        result._united, result._original = wanted, self._original or self
        return result

    def _identity(self) -> Hashable:
        return id(self if self._original is None else self._original)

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
        return ArrayDataset(*(contents if isinstance(contents, tuple) else [contents]))

    def _part(self, number: int) -> DataSource:
        part = self._cached(number)
        expected = self._starts[number + 1] - self._starts[number]
        if len(part) != expected:
            raise ValueError(
                f"shard {self._shards[number]!r} holds {len(part)} items, not {expected}; "
                "correct its entry in lengths"
            )
        if number not in self._aligned and (own := part._features()):
            # This refuses a shard with other columns, if it is seen now for the first time.
            first = (self._original or self)._features()
            first.united(own, f"the first shard and shard {self._shards[number]!r}")
            part = self._cache[number] = self._cached(number)._with_features(self._features())
        self._aligned.add(number)
        return part

    def _can_join_batches(self) -> bool:
        return self._last_was_plain

    def _shard_layout(self) -> ShardLayout:
        numbers = np.arange(len(self._shards), dtype=np.int32)
        return ShardLayout(np.repeat(numbers, np.diff(self._starts)), cache_size=self._cache_size)

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        # Directories are left out, because the data may be mounted elsewhere after a requeue.
        names = [os.path.basename(s) if isinstance(s, str) else s for s in self._shards]
        names = [name for name in names if isinstance(name, str | int | os.PathLike)]
        first_item = super()._fingerprint(positions[:1], may_read)
        return digest([self._starts, names, first_item])
