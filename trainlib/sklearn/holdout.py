"""Know a fit's rows again, so that a warm start validates on none that it has learnt."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from trainlib.data.tables.frames import column_values
from trainlib.utils.rng import fold_in

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]


class Sides(NamedTuple):
    """The keys of the rows and groups that a module has trained on, and of those held out."""

    trained: Keys = np.zeros(0, np.uint64)
    held: Keys = np.zeros(0, np.uint64)

    def kept(self, keys: Keys, is_held: Mask) -> Mask:
        """Return `is_held` with the known rows, and the rest of their groups, on their old side."""
        units = keys[:, -1]
        was_trained, was_held = (np.isin(units, units[np.isin(keys, k).any(1)]) for k in self)
        result: Mask = (is_held | was_held) & ~was_trained
        return result

    def after(self, keys: Keys, is_held: Mask) -> "Sides":
        return Sides(np.union1d(self.trained, keys[~is_held]), np.union1d(self.held, keys[is_held]))


def keys_of(X: Any, targets: NDArray[Any], groups: Any) -> Keys:
    """Return for each row a hash of its values, and then one of its group if there are groups."""
    rows: Iterable[Any] = (row.astype(np.float32) for row in X)
    if sparse.issparse(X):
        rows = X @ np.random.default_rng(0).random((X.shape[1], 1))
    keys, copies = [], Counter[str]()
    for row, target in zip(rows, targets, strict=True):
        copies[key := hashlib.sha256(row.tobytes() + target.tobytes()).hexdigest()[:16]] += 1
        keys.append(fold_in(key, copies[key]))  # Rows that are merely equal may be on both sides.
    if groups is None:
        return np.array([keys], np.uint64).T
    return np.array([keys, [*map(fold_in, column_values(groups, "groups").tolist())]], np.uint64).T
