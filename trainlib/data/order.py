"""The order of a pass, as a function of the seed and the pass's number alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.base import BatchedDataset, Blocks, Positions
from trainlib.rng import fold_in


def order_of(dataset: BatchedDataset[Any, Any], seed: int | None, turn: int) -> Positions:
    """Every position once; in sequence if `seed` is None."""
    if seed is None:
        return np.arange(len(dataset))
    rng = np.random.default_rng(fold_in(seed, "order", turn))
    found = dataset._blocks()
    if found is None or found[0].max() < 0:
        return rng.permutation(len(dataset))
    rounds = _rounds(*found, rng)
    del found  # For data larger than memory, every number kept per item counts.
    sizes = np.bincount(rounds)
    order = np.argsort(rounds, kind="stable")
    for items in np.split(order, np.cumsum(sizes)[:-1]):
        rng.shuffle(items)
    return order


def _rounds(blocks: Blocks, room: int, rng: np.random.Generator) -> NDArray[Any]:
    """Each item's round. Blocks are dealt into rounds that fit in memory."""
    loose = blocks < 0
    used = rng.permutation(np.flatnonzero(np.bincount(blocks[~loose])))
    count = -(-len(used) // room)
    round_of = np.zeros(blocks.max() + 1, np.min_scalar_type(count))
    round_of[used] = np.arange(len(used)) % count
    rounds = round_of[blocks]
    rounds[loose] = rng.integers(count, size=int(loose.sum()))
    return rounds
