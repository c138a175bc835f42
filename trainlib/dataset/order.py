"""The order of a pass, as a function of the seed and the pass's number alone."""

from typing import Any

import numpy as np

from trainlib.dataset.allotment import sorted_by
from trainlib.dataset.base import BatchedDataset, Positions
from trainlib.runtime.randomness import derive


def order_of(dataset: BatchedDataset[Any, Any], seed: int | None, turn: int) -> Positions:
    """Every position once; in sequence if `seed` is None."""
    if seed is None:
        return np.arange(len(dataset))
    rng = np.random.default_rng(derive(seed, "order", turn))
    order = rng.permutation(len(dataset))
    found = dataset._blocks()
    if found is None or found[0].max() < 0:
        return order
    # Blocks are dealt into rounds that fit in memory, and items mix within a round.
    blocks, room = found
    used = rng.permutation(np.flatnonzero(np.bincount(blocks[blocks >= 0])))
    count = -(-len(used) // room)
    round_of = np.zeros(blocks.max() + 1, np.int64)
    round_of[used] = np.arange(len(used)) % count
    rounds = round_of[blocks]
    rounds[blocks < 0] = rng.integers(count, size=int((blocks < 0).sum()))
    return sorted_by(rounds, order)
