"""Find items with the same values on both sides of a split, for `check`."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from trainlib.checkpoint.files import bytes_of
from trainlib.data.dataset import DatasetView
from trainlib.data.loading.dataloaders import LoaderSource
from trainlib.utils.plain import is_ordinary
from trainlib.utils.tree import leaves

_MOST_BYTES = 2**28  # Of each side, so that lazy data is not read in full.
_MOST_ITEMS = 50_000
_READ_AT_ONCE = 64
_MOST_COPIES = 5


def duplicates(train: DatasetView, val: DatasetView) -> tuple[list[int], int]:
    """The positions in `val` of items that equal a training item, and how many were compared.

    Where training items recur many times, their values are too coarse to tell them apart, as a few
    categories are, and none counts.
    """
    known, theirs = Counter(_digests(train)), list(_digests(val))
    is_coarse = known.total() > _MOST_COPIES * len(known)
    return [at for at, each in enumerate(theirs) if each in known and not is_coarse], len(theirs)


def _digests(view: DatasetView) -> Iterator[bytes]:
    if isinstance(view._source, LoaderSource):  # It may read a batch where an item is wanted.
        view = view._source.items._select(view.indices)
    view, size = view._without_post_transforms(), 0
    for start in range(0, min(len(view), _MOST_ITEMS), _READ_AT_ONCE):
        for item in view.read(range(start, min(start + _READ_AT_ONCE, len(view)))):
            content = b"|".join(map(_content, leaves(item)))
            size += len(content)
            yield hashlib.blake2b(content, digest_size=16).digest()
        if size > _MOST_BYTES:
            return


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor) and is_ordinary(leaf):
        return bytes(bytes_of(leaf))
    if isinstance(leaf, str | bytes | int | float | np.generic | None):
        return repr(leaf).encode()
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "tobytes"):  # An image, say.
        return bytes(leaf.tobytes())
    raise TypeError(f"items of the type {type(leaf).__name__} cannot be compared")
