"""The arithmetic of a split: which part each item, or each group of items, goes to."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.base import Positions

Shares = NDArray[np.float64]

# So many groups are placed one at a time; any others are cut in bulk first.
_PLACED_SINGLY = 1024


def part_sizes(total: int, shares: Shares) -> Positions:
    """Whole sizes that sum to `total`, with at least one item for each share above zero."""
    exact = total * shares / shares.sum()
    sizes: Positions = np.floor(exact + 1e-9).astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: total - sizes.sum()]] += 1
    for part in np.flatnonzero((sizes == 0) & (shares > 0)):
        sizes[sizes.argmax()] -= 1
        sizes[part] = 1
    return sizes


def sorted_by(codes: Positions, order: Positions) -> Positions:
    """`order`, regrouped by code without disturbing it within a code."""
    narrow = codes.astype(np.min_scalar_type(codes.max()))  # NumPy radix-sorts small integers.
    return order[np.argsort(narrow[order], kind="stable")]


def allot_items(
    classes: Positions, shares: Shares, order: Positions, rng: np.random.Generator
) -> Positions:
    """Each item's part. Part sizes are exact, and each class is within one item of its share."""
    counts, sizes = np.bincount(classes), part_sizes(len(classes), shares)
    # Folds differ in size by one; following that would put some classes two apart.
    weights = sizes if np.ptp(shares) else np.ones_like(sizes)
    quota, remainder = np.divmod(np.outer(counts, weights), weights.sum())
    for part, size in enumerate(sizes):
        # Classes with the most items left go first, which always leaves a way to finish.
        left = counts - quota.sum(axis=1)
        ranking = np.lexsort((rng.random(len(counts)), -remainder[:, part], -left))
        quota[ranking[: size - quota[:, part].sum()], part] += 1
    parts = np.empty(len(classes), np.int64)
    in_turn = np.tile(np.arange(len(sizes)), len(counts))
    parts[sorted_by(classes, order)] = np.repeat(in_turn, quota.ravel())
    return parts


def cut_groups(sizes: Positions, kinds: Positions, shares: Shares, order: Positions) -> Positions:
    """The part of each group in `order`, cutting each kind where its running size says."""
    ranked = sorted_by(kinds, order)
    totals = np.bincount(kinds[ranked], sizes[ranked])
    before = (np.cumsum(totals) - totals)[kinds[ranked]]
    middles = (np.cumsum(sizes[ranked]) - sizes[ranked] / 2 - before) / totals[kinds[ranked]]
    parts = np.full(len(sizes), -1)
    parts[ranked] = np.searchsorted(np.cumsum(shares / shares.sum())[:-1], middles, "right")
    return parts


def main_classes(groups: Positions, classes: Positions) -> Positions:
    """Each group's commonest class."""
    width = int(classes.max()) + 1
    result = np.zeros(groups.max() + 1, np.int64)
    if width > 1:
        pairs, counts = np.unique(groups * width + classes, return_counts=True)
        ranked = pairs[np.argsort(counts, kind="stable")]
        result[ranked // width] = ranked % width  # The last write, the commonest, stays.
    return result


def allot_groups(
    groups: Positions, classes: Positions, shares: Shares, rng: np.random.Generator
) -> Positions:
    """Each item's part, with whole groups, as near to the shares of each class as they allow."""
    sizes, width = np.bincount(groups), int(classes.max()) + 1
    order = rng.permutation(len(sizes))
    by_size = sorted_by(sizes.max() - sizes, order)
    singly, parts = by_size, np.full(len(sizes), -1)
    if len(sizes) > _PLACED_SINGLY:
        # The largest need care, and the smallest make up for what the bulk cut missed.
        singly = np.concatenate([by_size[: _PLACED_SINGLY // 2], by_size[-_PLACED_SINGLY // 2 :]])
        bulk = order[~np.isin(order, singly)]
        parts = cut_groups(sizes, main_classes(groups, classes), shares, bulk)
    row_of = np.full(len(sizes), -1)
    row_of[singly] = np.arange(len(singly))
    contents = _table(row_of[groups], classes, len(singly), width)
    totals = np.bincount(classes)
    wanted = np.outer(part_sizes(len(groups), shares) / len(groups), totals)
    room = wanted - _table(parts[groups], classes, len(shares), width)
    attempts = min(32, 2 * _PLACED_SINGLY // len(singly))
    tries = [_place(contents, room.copy(), totals, shares > 0, rng) for _ in range(attempts)]
    parts[singly] = min(tries, key=lambda attempt: attempt[0])[1]
    return parts[groups]


def _table(rows: Positions, columns: Positions, height: int, width: int) -> Positions:
    cells = (rows * width + columns)[rows >= 0]
    return np.bincount(cells, minlength=height * width).reshape(height, width)


def _place(
    contents: Positions,
    room: NDArray[Any],
    totals: Positions,
    open_parts: NDArray[np.bool_],
    rng: np.random.Generator,
) -> tuple[float, list[int]]:
    """One attempt, largest group first: its error, and each group's part."""
    chosen: list[int] = []
    empty = open_parts.copy()
    for group in contents:
        allowed = empty if len(contents) - len(chosen) <= empty.sum() else open_parts
        need = room @ (group / totals) + room.sum(axis=1) * group.sum() / totals.sum()
        fits = allowed & (need > 0) & ((room + 0.5 >= group) | (group == 0)).all(axis=1)
        if fits.any():
            # At random, or the largest part would get all of the large groups.
            odds = np.cumsum(need * fits)
            part = int(np.searchsorted(odds, rng.random() * odds[-1], "right"))
        else:
            part = int(np.where(allowed, need, -np.inf).argmax())
        room[part] -= group
        empty[part] = False
        chosen.append(part)
    return float((room**2 / totals).sum() + (room.sum(axis=1) ** 2).sum() / totals.sum()), chosen
