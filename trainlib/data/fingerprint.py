"""Cheap hashes that tell one dataset from another, in any process.

Sessions store them to find the run to resume, so they are part of the on-disk format.
"""

import hashlib
import os
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainlib.tree import leaves


def sample_positions(positions: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Up to `count` of `positions`, evenly spread."""
    return positions[np.linspace(0, len(positions) - 1, min(count, len(positions)), dtype=int)]


def digest_positions(positions: NDArray[np.int64]) -> str:
    """A checksum of which items are selected, and in what order."""
    return f"{zlib.crc32(np.ascontiguousarray(positions, dtype='<i8').data):08x}"


def digest(value: Any) -> str:
    """A hash of the numbers, text and arrays in `value`. Other objects count by type alone."""
    hasher = hashlib.blake2b(digest_size=8)
    for leaf in leaves(value):
        hasher.update(_bytes_of(leaf) + b"\0")
    return hasher.hexdigest()


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor) and not leaf.is_sparse:
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
    if isinstance(leaf, os.PathLike):
        leaf = os.path.basename(leaf)  # The data may be mounted elsewhere after a requeue.
    if isinstance(leaf, str | bytes | int | float):
        return ascii(leaf).encode()
    if hasattr(leaf, "__array_interface__") and not np.asarray(leaf).dtype.hasobject:
        return np.asarray(leaf).tobytes()
    return type(leaf).__name__.encode()
