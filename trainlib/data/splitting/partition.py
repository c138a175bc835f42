"""The arithmetic of a split: which part each item, or each group of items, goes to.

Classes, groups and parts are all numbered from 0. A resumed run computes its split again, so
every result here, and every random draw, is part of the checkpoint format.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

IntArray: TypeAlias = NDArray[np.int64]
# The relative size of each part. They need not sum to 1.
Fractions: TypeAlias = NDArray[np.float64]

# Up to this many groups are placed one at a time. Any others are first cut in bulk, for speed.
_MAX_GREEDY_GROUPS = 1024


def part_sizes(total: int, fractions: Fractions) -> IntArray:
    """Whole sizes that sum to `total`, with at least one item for each fraction above zero."""
    exact = total * fractions / fractions.sum()
    sizes: IntArray = np.floor(exact + 1e-9).astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: total - sizes.sum()]] += 1
    for part in np.flatnonzero((sizes == 0) & (fractions > 0)):
        sizes[sizes.argmax()] -= 1
        sizes[part] = 1
    return sizes


def stable_sort_by(codes: IntArray, order: IntArray) -> IntArray:
    """`order` sorted by `codes[order]`. Entries with equal codes keep their order."""
    narrow = codes.astype(np.min_scalar_type(codes.max()))  # NumPy radix-sorts small integers.
    return order[np.argsort(narrow[order], kind="stable")]


def partition_items(
    classes: IntArray, fractions: Fractions, order: IntArray, rng: np.random.Generator
) -> IntArray:
    """Each item's part. Part sizes are exact, and each class is within one item of its fraction."""
    counts = np.bincount(classes)
    sizes = part_sizes(len(classes), fractions)
    # Equal folds may differ in size by one item. Weighting by those sizes would let a class's
    # count differ by two between folds.
    weights = sizes if np.ptp(fractions) else np.ones_like(sizes)
    quota, remainder = np.divmod(np.outer(counts, weights), weights.sum())
    for part, size in enumerate(sizes):
        # Classes with the most items left go first, which always leaves a way to finish.
        left = counts - quota.sum(axis=1)
        ranking = np.lexsort((rng.random(len(counts)), -remainder[:, part], -left))
        quota[ranking[: size - quota[:, part].sum()], part] += 1
    parts = np.empty(len(classes), np.int64)
    part_of_quota = np.tile(np.arange(len(sizes)), len(counts))
    parts[stable_sort_by(classes, order)] = np.repeat(part_of_quota, quota.ravel())
    return parts


def cut_groups(
    sizes: IntArray, group_classes: IntArray, fractions: Fractions, order: IntArray
) -> IntArray:
    """Each group's part, or -1 for a group that is not in `order`.

    The groups of each class are laid end to end in `order`, and that line is cut at the fractions.
    A group goes to the part in which its middle lies.
    """
    ranked = stable_sort_by(group_classes, order)
    classes = group_classes[ranked]
    totals = np.bincount(classes, sizes[ranked])
    before = (np.cumsum(totals) - totals)[classes]
    middles = (np.cumsum(sizes[ranked]) - sizes[ranked] / 2 - before) / totals[classes]
    parts = np.full(len(sizes), -1)
    parts[ranked] = np.searchsorted(np.cumsum(fractions / fractions.sum())[:-1], middles, "right")
    return parts


def majority_classes(groups: IntArray, classes: IntArray) -> IntArray:
    """Each group's most common class."""
    n_classes = int(classes.max()) + 1
    result = np.zeros(groups.max() + 1, np.int64)
    if n_classes > 1:
        pairs, counts = np.unique(groups * n_classes + classes, return_counts=True)
        ranked = pairs[np.argsort(counts, kind="stable")]
        # A group is written once for each of its classes, and the most common one comes last.
        result[ranked // n_classes] = ranked % n_classes
    return result


def partition_groups(
    groups: IntArray, classes: IntArray, fractions: Fractions, rng: np.random.Generator
) -> IntArray:
    """Each item's part. Groups stay whole, and classes follow the fractions as far as they can."""
    sizes = np.bincount(groups)
    n_classes = int(classes.max()) + 1
    order = rng.permutation(len(sizes))
    largest_first = stable_sort_by(sizes.max() - sizes, order)
    if len(sizes) <= _MAX_GREEDY_GROUPS:
        greedy = largest_first
        parts = np.full(len(sizes), -1)
    else:
        # The largest groups need care, and the smallest make up for what the bulk cut missed.
        half = _MAX_GREEDY_GROUPS // 2
        greedy = np.concatenate([largest_first[:half], largest_first[-half:]])
        bulk = order[~np.isin(order, greedy)]
        parts = cut_groups(sizes, majority_classes(groups, classes), fractions, bulk)

    greedy_index = np.full(len(sizes), -1)
    greedy_index[greedy] = np.arange(len(greedy))
    group_counts = count_classes(greedy_index[groups], classes, len(greedy), n_classes)
    totals = np.bincount(classes)
    wanted = np.outer(part_sizes(len(groups), fractions) / len(groups), totals)
    missing = wanted - count_classes(parts[groups], classes, len(fractions), n_classes)
    attempts = [
        _place_greedily(group_counts, missing.copy(), totals, fractions > 0, rng)
        for _ in range(min(32, 2 * _MAX_GREEDY_GROUPS // len(greedy)))
    ]
    _, parts[greedy] = min(attempts, key=lambda attempt: attempt[0])
    return parts[groups]


def count_classes(bins: IntArray, classes: IntArray, n_bins: int, n_classes: int) -> IntArray:
    """A table of how many items of each class are in each bin. Items in bin -1 are left out."""
    cells = (bins * n_classes + classes)[bins >= 0]
    return np.bincount(cells, minlength=n_bins * n_classes).reshape(n_bins, n_classes)


def _place_greedily(
    group_counts: IntArray,
    missing: NDArray[np.float64],
    totals: IntArray,
    open_parts: NDArray[np.bool_],
    rng: np.random.Generator,
) -> tuple[float, list[int]]:
    """One random attempt to place the groups in order. Gives its error and each group's part.

    Args:
        group_counts: The items of each class in each group.
        missing: The items of each class that each part still needs. It is changed in place.
        totals: The items of each class in the whole dataset.
        open_parts: Which parts have a fraction above zero.
        rng: Chooses among the parts that a group fits in.
    """
    chosen: list[int] = []
    empty = open_parts.copy()
    for group in group_counts:
        # The last groups must go to parts that have none yet.
        allowed = empty if len(group_counts) - len(chosen) <= empty.sum() else open_parts
        need = missing @ (group / totals) + missing.sum(axis=1) * group.sum() / totals.sum()
        fits = allowed & (need > 0) & ((missing + 0.5 >= group) | (group == 0)).all(axis=1)
        if fits.any():
            # The choice is random, or else the largest part would get all of the large groups.
            odds = np.cumsum(need * fits)
            part = int(np.searchsorted(odds, rng.random() * odds[-1], "right"))
        else:
            part = int(np.where(allowed, need, -np.inf).argmax())
        missing[part] -= group
        empty[part] = False
        chosen.append(part)
    class_error = (missing**2 / totals).sum()
    size_error = (missing.sum(axis=1) ** 2).sum() / totals.sum()
    return float(class_error + size_error), chosen
