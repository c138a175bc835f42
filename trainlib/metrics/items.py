"""Make new batches from the items of others, for the probes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.utils.tree import children, rebuild


class NotComparable(Exception):
    """A probe cannot be made on this model or data. The message says why."""


def selected(value: Any, order: Sequence[int], items: int) -> Any:
    """A batch of these items of another, which has `items` in all."""
    if isinstance(value, Tensor) and value.ndim:
        if value.layout is torch.strided and not value.is_nested and len(value) == items:
            return value[torch.from_numpy(np.asarray(order, np.int64))]
    elif type(value) is list and len(value) == items:
        return [value[index] for index in order]
    elif value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    elif isinstance(value, tuple) and len(value) == items and isinstance(value[0], str):
        return tuple(value[index] for index in order)  # How torch's DataLoader batches text.
    elif not isinstance(value, list) and (contents := children(value)) is not None:
        return rebuild(value, {key: selected(each, order, items) for key, each in contents.items()})
    raise NotComparable("a batch cannot be taken apart into its items")


def concatenated(one: Any, other: Any) -> Any:
    """One batch of the items of two that `selected` has made."""
    if isinstance(one, Tensor) and one.ndim:
        if one.shape[1:] == other.shape[1:]:
            return torch.cat([one, other])
    elif isinstance(one, list) or (isinstance(one, tuple) and one and isinstance(one[0], str)):
        return one + other
    elif (contents := children(one)) is not None:
        theirs = children(other) or {}
        return rebuild(
            one, {key: concatenated(each, theirs[key]) for key, each in contents.items()}
        )
    elif one == other:
        return one
    raise NotComparable("the items of two batches do not fit into one")
