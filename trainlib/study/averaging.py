"""The mean of several members' outputs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainlib.utils.tree import leaves, map_leaves


def mean_by_item(outputs: Iterable[tuple[Any, Tensor]], size: int) -> Any:
    """Each output comes with the item of each of its rows. An item that none covers gets NaN."""
    totals: list[Tensor] = []
    counts, first = torch.zeros(size), None
    for output, items in outputs:
        tensors = [_checked(leaf, len(items)) for leaf in leaves(output) if leaf is not None]
        if not totals:
            first = output
            totals = [torch.zeros(size, *each.shape[1:], dtype=torch.float64) for each in tensors]
        for total, tensor in zip(totals, tensors, strict=True):
            total.index_add_(0, items, tensor.double())
        counts.index_add_(0, items, torch.ones(len(items)))
    means = (total / counts.view(-1, *[1] * (total.ndim - 1)) for total in totals)
    return map_leaves(lambda leaf: None if leaf is None else next(means).to(leaf.dtype), first)


def rows_in(output: Any) -> int:
    return next((len(leaf) for leaf in leaves(output) if isinstance(leaf, Tensor)), 0)


def _checked(leaf: Any, rows: int) -> Tensor:
    if not isinstance(leaf, Tensor) or not leaf.is_floating_point() or len(leaf) != rows:
        found = (
            f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
        )
        raise TypeError(
            f"to be averaged, outputs must be float tensors with a row for each of {rows} items, "
            f"such as logits, and forward has given a {found}; combine estimators() yourself"
        )
    return leaf
