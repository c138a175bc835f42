"""Mend a stratified split of groups in which some part lacks a class.

Splits are part of the checkpoint format, so one that lacks no class is never changed.
"""

import numpy as np
from numpy.typing import NDArray

from trainlib.data.splitting.partition import Fractions, IntArray, count_classes

_MAX_CANDIDATES = 32  # Groups that are compared for one move.
_MAX_IDLE_MOVES = 200  # Moves in a row that bring no improvement.


def cover_by_moving(
    parts: IntArray,
    groups: IntArray,
    classes: IntArray,
    fractions: Fractions,
    rng: np.random.Generator,
) -> IntArray:
    """Each item's part, after groups have moved to the parts that lack one of their classes.

    A group of several classes may leave a new hole behind, so this is a search that keeps the best
    split it meets.
    """
    n_classes = int(classes.max()) + 1
    counts = count_classes(parts, classes, len(fractions), n_classes)
    if counts[fractions > 0].all():
        return parts
    pairs, pair_sizes = np.unique(groups * n_classes + classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, n_classes)
    needed = np.outer(fractions > 0, _can_reach_all(np.bincount(pair_classes), fractions))
    part_of = np.empty(groups.max() + 1, np.int64)
    part_of[groups] = parts
    holes = np.argwhere(needed & (counts == 0))
    best, most_filled, idle = part_of.copy(), np.count_nonzero(counts), 0
    while len(holes) and idle < _MAX_IDLE_MOVES:
        part, lacking = holes[rng.integers(len(holes))]
        # After a move that did not help, chance must have a say, or the next would take it back.
        most = 2 if idle else _MAX_CANDIDATES
        candidates = rng.permutation(pair_groups[pair_classes == lacking])[:most]
        table = np.zeros((len(candidates), n_classes), np.int64)
        for row, group in zip(table, candidates, strict=True):
            own = slice(*np.searchsorted(pair_groups, [group, group + 1]))
            row[pair_classes[own]] = pair_sizes[own]
        chosen = _best_move(table, part_of[candidates], part, counts, fractions)
        counts[part_of[candidates[chosen]]] -= table[chosen]
        counts[part] += table[chosen]
        part_of[candidates[chosen]] = part
        holes, idle = np.argwhere(needed & (counts == 0)), idle + 1
        if np.count_nonzero(counts) > most_filled and counts[fractions > 0].any(axis=1).all():
            best, most_filled, idle = part_of.copy(), np.count_nonzero(counts), 0
    return best[groups]


def _best_move(
    table: IntArray,
    origins: IntArray,
    part: int,
    counts: IntArray,
    fractions: Fractions,
) -> int:
    """The group to move to `part`: it leaves the fewest holes, and then the most even split.

    `table` has each candidate's items by class, and `counts` each part's.
    """
    held = table > 0
    opened = (held & (counts[origins] == table)).sum(axis=1)
    filled = (held & (counts[part] == 0)).sum(axis=1)
    totals = counts.sum(axis=0)
    excess = counts - np.outer(fractions / fractions.sum(), totals)
    added_error = ((excess[part] - excess[origins] + table) * table / totals).sum(axis=1)
    return int(np.lexsort((added_error, opened - filled))[0])


def cover_in_order(
    part_of: IntArray,
    group_classes: IntArray,
    fractions: Fractions,
    order: IntArray,
    present: NDArray[np.bool_],
) -> IntArray:
    """Each group's part, after the cuts through a class have shifted so that no part is skipped.

    `present` says which parts hold each class.
    """
    part_of, used = part_of.copy(), np.flatnonzero(fractions)
    has_enough = _can_reach_all(np.bincount(group_classes, minlength=len(present)), fractions)
    for lacking in np.flatnonzero(has_enough & ~present[:, used].all(axis=1)):
        own = order[group_classes[order] == lacking]
        rank = -1
        for done, group in enumerate(own):
            # At most one part further than the group before, and far enough to reach the last.
            rank = min(int(np.searchsorted(used, part_of[group])), rank + 1)
            rank = max(rank, len(used) - (len(own) - done))
            part_of[group] = used[rank]
    return part_of


def _can_reach_all(groups_by_class: IntArray, fractions: Fractions) -> NDArray[np.bool_]:
    """Which classes have a group for each part, and are owed half a group by the smallest."""
    shares = fractions[fractions > 0] / fractions.sum()
    enough: NDArray[np.bool_] = groups_by_class >= max(len(shares), 0.5 / shares.min() - 1e-6)
    return enough
