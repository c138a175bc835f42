"""The order of an epoch's items, as a function of the seed and the epoch's number alone.

A checkpoint stores only a position in this order, so every random draw here is part of the
checkpoint format.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import DataSource, Positions, ShardLayout
from trainlib.utils.rng import fold_in


def ceil_div(a: int, b: int) -> int:
    """`a / b` rounded up, without a detour through floats."""
    return -(-a // b)


def epoch_order(source: DataSource, seed: int | None, epoch: int) -> Positions:
    """Every position once: shuffled, or ascending if `seed` is None.

    Sharded data is shuffled within one buffer of shards after another, where a buffer is as many
    shards as fit in memory, so that each shard is loaded once.
    """
    if seed is None:
        return np.arange(len(source))
    rng = np.random.default_rng(fold_in(seed, "order", epoch))
    layout = source._shard_layout()
    if layout is None or layout.shard_of_item.max() < 0:
        return rng.permutation(len(source))
    buffer_of_item = _assign_buffers(layout, rng)
    del layout  # Data larger than memory has so many items that each array of them matters.
    sizes = np.bincount(buffer_of_item)
    order = np.argsort(buffer_of_item, kind="stable")
    for items in np.split(order, np.cumsum(sizes)[:-1]):
        rng.shuffle(items)
    return order


def _assign_buffers(layout: ShardLayout, rng: np.random.Generator) -> NDArray[Any]:
    """Each item's buffer. Whole shards are dealt out at random, and so are items in no shard."""
    shard_of_item = layout.shard_of_item
    unsharded = shard_of_item < 0
    shards = rng.permutation(np.flatnonzero(np.bincount(shard_of_item[~unsharded])))
    buffers = ceil_div(len(shards), layout.cache_size)
    buffer_of_shard = np.zeros(shard_of_item.max() + 1, np.min_scalar_type(buffers))
    buffer_of_shard[shards] = np.arange(len(shards)) % buffers
    buffer_of_item = buffer_of_shard[shard_of_item]
    buffer_of_item[unsharded] = rng.integers(buffers, size=int(unsharded.sum()))
    return buffer_of_item
