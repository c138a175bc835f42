"""Cheap hashes that tell one dataset from another, in any process.

Sessions store them to find the run to resume, so they are part of the on-disk format.

Release 0.1.0 hashed numbers, text and dense arrays, and knew any other object by its type alone.
That hash is unchanged. A second one, of what such objects hold, follows it as `<objects:...>`, so
that the release's fingerprint of some data is today's with those parts left out.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.contents import contents, spread
from trainlib.utils.tree import leaves

_OBJECTS_PART = re.compile(r"<objects:[0-9a-f]{16}>")


def sample_positions(positions: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Up to `count` of `positions`, evenly spread."""
    return positions[spread(len(positions), count)]


def digest_positions(positions: NDArray[np.int64]) -> str:
    """A checksum of which items are selected, and in what order."""
    return f"{zlib.crc32(np.ascontiguousarray(positions, dtype='<i8').data):08x}"


def digest(value: Any) -> str:
    """A hash of the numbers, text, arrays and objects in `value`, which may hold other digests."""
    plain, objects = [], []
    for leaf in leaves(value):
        if isinstance(leaf, str) and has_objects(leaf):
            objects.append(leaf)
            leaf = without_objects(leaf)
        found = _bytes_of(leaf)
        if found is None and leaf is not None:
            objects.append(leaf)
        plain.append(type(leaf).__name__.encode() if found is None else found)
    return _hashed(plain) + (objects_part(objects) if objects else "")


def objects_part(value: Any) -> str:
    """A part of a fingerprint that `without_objects` leaves out."""
    return f"<objects:{_hashed(contents(value))}>"


def has_objects(fingerprint: str) -> bool:
    return _OBJECTS_PART.search(fingerprint) is not None


def without_objects(fingerprint: str) -> str:
    """The fingerprint that release 0.1.0 gave the same data."""
    return _OBJECTS_PART.sub("", fingerprint)


def _hashed(parts: Iterable[bytes]) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part + b"\0")
    return hasher.hexdigest()


def _bytes_of(leaf: Any) -> bytes | None:
    """None for anything but a number, text or a dense array."""
    if isinstance(leaf, Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
            return None
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
    if isinstance(leaf, os.PathLike):
        leaf = os.path.basename(leaf)  # The data may be mounted elsewhere after a requeue.
    if isinstance(leaf, str | bytes | int | float):
        return ascii(leaf).encode()
    if hasattr(leaf, "__array_interface__") and not np.asarray(leaf).dtype.hasobject:
        return np.asarray(leaf).tobytes()
    return None
