"""Even out class sizes by repeating or dropping items."""

from typing import Any

import numpy as np

from trainlib.data.allotment import sorted_by
from trainlib.data.base import BatchedDataset, Key, Positions
from trainlib.data.keys import classes_of
from trainlib.errors import check_choice, check_count


def balanced(
    dataset: BatchedDataset[Any, Any],
    by: Key,
    strategy: str,
    min_size: int | None,
    max_size: int | None,
    seed: int,
) -> Positions:
    """Positions in their first order, with the copies of an item side by side."""
    check_choice("strategy", strategy, ("oversample", "undersample"))
    least = 1 if min_size is None else check_count("min_size", min_size)
    most = None if max_size is None else check_count("max_size", max_size, least)
    rng = np.random.default_rng(check_count("seed", seed, 0))
    if len(dataset) == 0:
        raise ValueError("the dataset is empty, so it cannot be balanced")
    codes = classes_of(dataset, by, "by").codes
    counts = np.bincount(codes)
    target = np.clip(counts.max() if strategy == "oversample" else counts.min(), least, most)
    # Every item is repeated equally often, and the remainder is drawn without replacement.
    rounds, extra = np.divmod(target, counts)
    order = sorted_by(codes, rng.permutation(len(codes)))
    rank = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    repeats = np.empty(len(codes), np.int64)
    repeats[order] = np.repeat(rounds, counts) + (rank < np.repeat(extra, counts))
    return np.repeat(np.arange(len(codes)), repeats)
