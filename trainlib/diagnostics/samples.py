"""Take a little of the user's data, and leave it as it was."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CellType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from trainlib.data.dataset import DatasetView
from trainlib.data.loading.inputs import DataInput
from trainlib.data.loading.sampled import KeptBatches, with_item_counts
from trainlib.utils import torch_compat
from trainlib.utils.tree import leaves

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MOST_OBJECTS_SEARCHED = 5000


def sample(given: DataInput, batches: int) -> DataInput:
    """About so many batches. Of a dataset they are drawn from all of it, and end as it does."""
    if not isinstance(view := given.data, DatasetView):
        return given._replace(data=_first_batches(view, min(batches, given.max_batches or batches)))
    count = min(len(view), batches * given.batch_size + len(view) % given.batch_size)
    if view._shard_layout() is not None:  # A draw would load every shard.
        return given._replace(data=view._select(np.arange(count)))
    chosen = np.random.default_rng(0).choice(len(view), count, replace=False)
    return given._replace(data=view._select(np.sort(chosen)))


def _first_batches(source: Any, count: int) -> KeptBatches:
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        before = copy.deepcopy(source.state_dict())
        try:
            return KeptBatches(islice(with_item_counts(source), count))
        finally:
            source.load_state_dict(before)
    if isinstance(source, Iterator):
        raise ValueError(
            f"a rehearsal would use up batches of this {type(source).__name__}, which can be read "
            "only once; pass a list of batches taken from another one"
        )
    if isinstance(source, DataLoader):  # So that persistent workers are not left half way.
        source = torch_compat.loader_with_collate(source, source.collate_fn) or source
    return KeptBatches(islice(with_item_counts(source), count))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _plain_state(state: Any) -> list[Any]:
    return [each.tolist() if hasattr(each, "tolist") else each for each in leaves(state)]


class GeneratorBackup:
    """The states of the generators that loaders, datasets and functions keep for themselves."""

    def __init__(self, roots: Iterable[object]) -> None:
        found = [each for each in _reachable(roots) if isinstance(each, GENERATORS)]
        usable = [each for each in found if not isinstance(each, random.SystemRandom)]
        shared = _reachable([random.random, np.random.rand, torch.default_generator])
        usable = [each for each in usable if not any(each is other for other in shared)]
        self._states = [(each, generator_state(each)) for each in usable]

    def used(self) -> list[str]:
        """The types of those that have been drawn from since."""
        return [
            f"{type(each).__module__.partition('.')[0]}.{type(each).__name__}"
            for each, state in self._states
            if _plain_state(generator_state(each)) != _plain_state(state)
        ]

    def restore(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _reachable(roots: Iterable[object]) -> Iterable[object]:
    """The nearest of the objects that these refer to."""
    waiting, seen = deque[Any](roots), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS_SEARCHED:
        value = waiting.popleft()
        if id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple):
            waiting.extend(islice(value.values() if isinstance(value, dict) else value, 100))
        elif inspect.isfunction(value):
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            waiting.extend(each for each in named if isinstance(each, GENERATORS))
            waiting.extend([*(value.__closure__ or ()), value.__defaults__])
        elif isinstance(value, CellType):
            waiting.extend([] if value == CellType() else [value.cell_contents])
        elif isinstance(value, partial):
            waiting.extend([value.func, value.args, value.keywords])
        elif hasattr(type(value), "__self__"):  # A method, which may be built in.
            waiting.extend([value.__self__, getattr(value, "__func__", None)])
        else:
            waiting.append(getattr(value, "__dict__", None))
    return seen.values()
