"""Tell what the user has passed as data: a map-style dataset, a loader, or other batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from trainlib.data.contents import sample_of, spread
from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest, has_objects, objects_part, without_objects
from trainlib.data.loading.dataloaders import LoaderSource, Sampling, as_positions, can_take_apart
from trainlib.data.loading.item_keys import ItemKeys, holder_of, may_change_in_training, sources_in
from trainlib.data.sequence import as_view, is_map_style
from trainlib.data.source import Positions
from trainlib.data.tables.features import Features
from trainlib.data.tables.frames import is_frame
from trainlib.errors import listed

_OBJECTS_SAMPLED = 32  # More than of other data, because folds share their first and last items.
_MOST_BATCHES_SUMMED = 10_000

# Training may change objects in place, as when a graph caches its degrees. They are still the same
# data, so this maps their fingerprint after a call of `train` to the one before it.
_before_training: dict[str, str] = {}


class DataInput(NamedTuple):
    """A dataset with how to batch it, a loader's sampling, or batches that are taken as they come.

    Attributes:
        max_batches: For an iterable, how many of its batches to score.
        loader: The user's `DataLoader` over map-style data, if that is what was given.
        places: For a prediction whose batches are out of order, where each item belongs.
    """

    data: DatasetView | Sampling | Iterable[Any]
    batch_size: int
    dataloader_kwargs: Mapping[str, Any]
    max_batches: int | None = None
    loader: DataLoader[Any] | None = None
    places: Positions | None = None

    def has_own_batching(self) -> bool:
        """Whether trainlib's options, and not a loader of the user's, say how it is batched."""
        return isinstance(self.data, DatasetView) and self.loader is None

    def whole_dataset(self) -> DatasetView | None:
        """Return the dataset that the batches are taken from, if it is map-style."""
        if isinstance(self.data, Sampling):
            return self.data.view
        if isinstance(self.data, DatasetView):
            return self.data
        return None if self.loader is None else as_view(self.loader.dataset)

    def items(self) -> DatasetView | None:
        """Return the items that can be in its batches, if they are known."""
        data = self.data
        if isinstance(data, DatasetView):
            return data
        if self.loader is None:
            return None
        sampling = data if isinstance(data, Sampling) else Sampling(self.loader)
        positions = sampling.positions()
        return None if positions is None else sampling.view._select(positions)

    def features(self) -> Features:
        view = self.whole_dataset()
        return Features() if view is None else Features.of(view)

    def has_transforms(self) -> bool:
        """Whether code of the user's stands between the fields of its source and its batches."""
        view, loader = self.whole_dataset(), self.loader
        if view is None or (loader is not None and loader.collate_fn is not default_collate):
            return True
        views = [each for each in sources_in(view) if isinstance(each, DatasetView)]
        return any(
            v._transforms or v.post_transform or v._collate_fn or v._batch_transforms for v in views
        )

    def text_fields(self) -> dict[Any, list[Any]]:
        """Return the classes of each field whose batches hold the class numbers of text."""
        own = self.features()
        if not own.text_fields or self.has_transforms():
            return {}
        return {key: own.classes[key] for key in own.text_fields & own.classes.keys()}

    def aligned(self, features: Features, label: str, unread: Iterable[Any] = ()) -> "DataInput":
        """Return it with its columns and classes taken by name. It is `self` if they agree."""
        view = self.whole_dataset()
        if view is None or not features:
            return self
        checked = self.items() or view  # A class that no item of its own holds does not matter.
        source = features.align(checked, label, set(unread))._source
        if source is checked._source:
            return self
        if isinstance(self.data, DatasetView):
            return self._replace(data=view._with_source(source))
        if not isinstance(self.data, Sampling):
            raise ValueError(
                f"{label} has its columns or classes in another order than the training data, and "
                f"a {type(self.data).__name__} makes its own batches; pass its dataset, or build "
                "that with the training data's columns and classes"
            )
        sampling = copy.copy(self.data)
        sampling.view = view._with_source(source)
        return self._replace(data=sampling)

    def with_own_origins(self) -> "DataInput":
        """Return it with the windows of releases in which series shared no origins, or `self`."""
        view = self.data
        if not isinstance(view, DatasetView) or (older := view._with_own_origins()) is view:
            return self
        return self._replace(data=older)

    def limited_to(self, count: int, takes_first: bool = False) -> "DataInput":
        """Return `count` batches: a fixed random sample, or of a stream the first ones."""
        data, rng = self.data, np.random.default_rng(0)
        if takes_first and isinstance(data, DatasetView) and self.loader is None:
            first = np.arange(min(len(data), count * self.batch_size))
            return self._replace(data=data._select(first))
        if takes_first:
            return self._replace(data=self.loader or data, max_batches=count)
        if isinstance(data, Sampling) and data.fixed is not None:
            sampling, chosen = copy.copy(data), np.sort(rng.permutation(len(data.fixed))[:count])
            sampling.fixed = [data.fixed[number] for number in chosen.tolist()]
            return self._replace(data=sampling)
        if isinstance(data, list | tuple) and type(data) in (list, tuple):
            chosen = np.sort(rng.permutation(len(data))[:count])
            return self._replace(data=[data[number] for number in chosen.tolist()])
        if not isinstance(data, DatasetView):
            return self._replace(max_batches=count)
        if len(data) <= count * self.batch_size:
            return self
        chosen = rng.choice(len(data), count * self.batch_size, replace=False)
        return self._replace(data=data._select(np.sort(chosen)))

    def each_item_once(self) -> "DataInput":
        """Return it as `predict` reads it: every item of a loader, with its place in the order."""
        if not isinstance(sampling := self.data, Sampling) or sampling.fixed is None:
            return self
        size, sampler = len(sampling.view), sampling.item_sampler
        if type(sampler) in (WeightedRandomSampler, RandomSampler):
            return _as_items(sampling, np.arange(size))
        if sampling.gives_ready_batches or sampling.positions() is None:
            batches = sampling.fixed if sampling.positions() is None else sorted(sampling.fixed)
        else:
            unseen = dict.fromkeys(range(size), True)
            batches = [[key for key in each if unseen.pop(key, False)] for each in sampling.fixed]
            if getattr(sampling.batcher, "drop_last", False) and _covers_all(sampling):
                batches += [[key] for key in unseen]
        sampling = copy.copy(sampling)
        sampling.fixed = list(filter(None, batches))
        drawn = as_positions(list(chain.from_iterable(sampling.fixed)), size)
        if drawn is None or (np.diff(drawn) >= 0).all():
            return self._replace(data=sampling)
        return self._replace(data=sampling, places=np.argsort(np.argsort(drawn)))

    # Recognising the data.

    def functions(self) -> list[Any]:
        """Return the user's code that makes its batches: transforms, collation and a sampler."""
        view, loader = self.whole_dataset(), self.loader
        found: list[Any] = []
        if loader is not None:
            found += [loader.collate_fn, type(loader.sampler), type(loader.batch_sampler)]
            if isinstance(sampler := loader.sampler, WeightedRandomSampler):
                found.append({"weights": sampler.weights, "replacement": sampler.replacement})
        for source in () if view is None else sources_in(view):
            if isinstance(source, DatasetView):
                found += [transform for transform, _ in source._transforms]
                found += [source.post_transform, source._collate_fn, *source._batch_transforms]
            elif not isinstance(source, LoaderSource):  # Such as a torchvision dataset's transform.
                holder = holder_of(source)
                found += [getattr(type(holder), name, None) for name in ("__getitem__", "read")]
                found += filter(callable, getattr(holder, "__dict__", {}).values())
        return list({id(each): each for each in found if each is not None}.values())

    def checksum(self, keys: ItemKeys) -> str:
        """Return a hash of all its values that are in memory."""
        found = self._checksum(keys)
        return _before_training.get(found, found)

    def fingerprint(self, may_read: bool) -> str:
        """Return a hash of its positions and of a sample, which reads items only if `may_read`."""
        found = self._fingerprint(may_read)
        return _before_training.get(found, found)

    @contextmanager
    def identity_kept(self, fingerprint: str, may_read: bool) -> Iterator[None]:
        """What the block does to the data's objects does not make it other data."""
        view = self.whole_dataset()
        is_open = view is not None and may_change_in_training(view)
        checksum = self.checksum(ItemKeys()) if is_open else None
        before = self.fingerprint(may_read) if has_objects(fingerprint) else None
        try:
            yield
        finally:
            with suppress(Exception):  # The block may have failed because reading does.
                if checksum is not None and (after := self._checksum(ItemKeys())) != checksum:
                    _before_training[after] = checksum
                if before is not None:
                    after = self._fingerprint(may_read)
                    if after != before and without_objects(after) == without_objects(before):
                        _before_training[after] = before

    def _checksum(self, keys: ItemKeys) -> str:
        if (view := self.items() or self.whole_dataset()) is not None:
            return keys.checksum(view)
        # A slice, since a subclass may have an order of its own that needs the epoch.
        batches = self.data[:] if isinstance(self.data, list | tuple) else ()
        return without_objects(digest(sample_of(batches, _MOST_BATCHES_SUMMED)))

    def _fingerprint(self, may_read: bool) -> str:
        return self._fingerprint_of_all(may_read) + str(self.max_batches or "")

    def _fingerprint_of_all(self, may_read: bool) -> str:
        data = self.data
        if self.loader is None:
            if isinstance(data, DatasetView):
                return _fingerprint_of_items(data, may_read)
            is_list = isinstance(data, list | tuple)
            return _fingerprint_of_batches(data) if is_list else digest(None)  # type: ignore[arg-type]
        view = self.whole_dataset()
        assert view is not None
        view = view._source.items if isinstance(view._source, LoaderSource) else view
        if isinstance(sampler := self.loader.sampler, SubsetRandomSampler):
            view = view.subset(sampler.indices)._view()
        with suppress(Exception):  # The dataset may take only its sampler's own keys.
            return _fingerprint_of_items(view, may_read)
        return _fingerprint_of_items(view, may_read=False)


def _covers_all(sampling: Sampling) -> bool:
    """Whether a batch sampler that drops short batches was meant for the whole dataset."""
    inner = getattr(sampling.batcher, "sampler", None)
    return not hasattr(inner, "__len__") or len(inner) == len(sampling.view)  # type: ignore[arg-type]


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
    for_training: bool = False,
) -> DataInput:
    """Check `data`, and turn a map-style dataset into a view. `label` names it in messages."""
    kind = type(data).__name__
    if kind.endswith("DatasetDict") and isinstance(data, Mapping):  # Hugging Face's.
        raise TypeError(f"{label} is a {kind}; pass one of its splits, {listed(data)}")
    if is_frame(data):
        raise TypeError(
            f"{label} is a {kind}, not a dataset; make one with ArrayDataset.from_frame"
        )
    if isinstance(data, Tensor | np.ndarray | Mapping | str):
        raise TypeError(f"{label} is a {kind}, not a dataset; wrap arrays in an ArrayDataset")
    if can_take_apart(data):
        sampling = Sampling(data)
        if for_training:
            return DataInput(sampling, data.batch_size or batch_size, sampling.options, loader=data)
        return _for_evaluation(sampling)
    if isinstance(data, list | tuple) or not is_map_style(data):
        if not isinstance(data, Iterable):
            raise TypeError(f"{label} must be a dataset or an iterable of batches, not a {kind}")
        loader = data if isinstance(data, DataLoader) and is_map_style(data.dataset) else None
        return DataInput(data, batch_size, dataloader_kwargs, loader=loader)
    view = as_view(data)
    if len(view) == 0:
        raise ValueError(f"{label} is empty: {view!r}")
    if dataloader_kwargs.get("collate_fn") is not None:
        view = view._with(collate_fn=dataloader_kwargs["collate_fn"])
    return DataInput(view, batch_size, dataloader_kwargs)


def _for_evaluation(sampling: Sampling) -> DataInput:
    """A loader that only shuffles, pads or drops a last batch gives each item once, in order."""
    sampler, positions = sampling.item_sampler, sampling.positions()
    resamples = type(sampler) is WeightedRandomSampler or (
        type(sampler) is RandomSampler
        and (sampler.replacement or sampler.num_samples != len(sampler.data_source))
    )
    if positions is not None and not resamples and not sampling.gives_ready_batches:
        return _as_items(sampling, positions)
    if positions is not None and not resamples:
        sampling.fixed = [[key] for key in positions.tolist()]
    else:
        sampling.fixed = sampling.draw_for_evaluation()
    size = max(map(len, sampling.fixed), default=1)
    return DataInput(sampling, size, sampling.options, loader=sampling.loader)


def _as_items(sampling: Sampling, positions: Positions) -> DataInput:
    if sampling.gives_ready_batches:
        sampling = copy.copy(sampling)
        sampling.fixed = [[key] for key in positions.tolist()]
        return DataInput(sampling, 1, sampling.options, loader=sampling.loader)
    sampler, batch_size = sampling.item_sampler, sampling.batcher.batch_size
    if type(sampler) is DistributedSampler:  # Its batch size is that of one rank.
        batch_size *= sampler.num_replicas
    view = sampling.view._select(positions)
    return DataInput(view, batch_size, sampling.options, loader=sampling.loader)
