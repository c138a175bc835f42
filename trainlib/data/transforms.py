"""The type of a transform, and how a chain of per-item transforms is applied and cached."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from trainlib.data.source import BatchContext, DataSource, Positions
from trainlib.utils.rng import fold_in, reseed, seeded
from trainlib.utils.tree import private_copy

T = TypeVar("T")

# Per-item transforms in the order in which they apply. Each is paired with its cache, which holds
# results by position in the source, or with None if it runs on every read.
TransformChain: TypeAlias = tuple[tuple[Callable[[Any], Any], dict[int, Any] | None], ...]


class Transform(Protocol[T]):
    """A function from an item, or a batch, to one of the same type.

    It may work in place, because it is given a copy. Randomness from the global generators of
    torch, NumPy and `random` is seeded by the batch's position in the run.
    """

    def __call__(self, value: T, /) -> T: ...


def read_transformed(
    source: DataSource,
    chain: TransformChain,
    positions: Positions,
    context: BatchContext | None,
    for_cache: bool = False,
) -> Sequence[Any]:
    """The source's items after `chain`, as copies that the caller may change in place.

    `for_cache` says that the results feed a cached transform further along the chain.
    """
    if not chain:
        items = source._items_at(positions, context)
        return items if source._is_plain_gather() else [private_copy(item) for item in items]
    transform, cache = chain[-1]
    if cache is None and not for_cache:
        inputs = read_transformed(source, chain[:-1], positions, context)
        return [transform(item) for item in inputs]
    wanted = positions.tolist()
    if cache is None:
        return _read_seeded_per_item(source, chain, wanted)
    if missing := sorted({position for position in wanted if position not in cache}):
        with seeded(0):
            items = _read_seeded_per_item(source, chain, missing)
        cache.update(zip(missing, map(private_copy, items), strict=True))
    return [private_copy(cache[position]) for position in wanted]


def with_empty_caches(chain: TransformChain) -> TransformChain:
    return tuple((transform, None if cache is None else {}) for transform, cache in chain)


def _read_seeded_per_item(
    source: DataSource, chain: TransformChain, positions: list[int]
) -> list[Any]:
    """Items on their way to a cache, which must not depend on which worker or epoch reads first."""
    transform, _ = chain[-1]
    inputs = read_transformed(source, chain[:-1], np.array(positions), None, for_cache=True)
    results = []
    for position, item in zip(positions, inputs, strict=True):
        reseed(fold_in("cached", len(chain), position))
        results.append(transform(item))
    return results
