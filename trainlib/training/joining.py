"""Join the outputs of several batches by item. Items are not always on the first axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from trainlib.errors import logger
from trainlib.training.output_rows import as_one_block
from trainlib.tree import children, join_tensors, leaves, rebuild


class Layout(NamedTuple):
    """What is known of where the items are in one batch's output.

    Attributes:
        items: None if they cannot be counted.
        time_first: The output's tensors that an RNN or an input shows to have them on axis 1.
    """

    items: int | None
    time_first: list[Tensor]


def join_outputs(parts: Sequence[Any], layouts: Sequence[Layout], path: str = "output") -> Any:
    """One value from each batch's. What has no items to join by gives a list, by batch."""
    first = parts[0]
    if any(part is None for part in parts):
        return None if all(part is None for part in parts) else list(parts)
    if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
        return np.concatenate([np.atleast_1d(part) for part in parts])
    if isinstance(first, Tensor | np.ndarray):
        return _join_tensors(list(map(torch.as_tensor, parts)), layouts, path)
    if isinstance(first, PackedSequence):
        sequences = [each for part in parts for each in unpack_sequence(part)]
        return pack_sequence(sequences, enforce_sorted=False)
    if children(first) is None:
        return list(parts)
    if not _holds_items(parts, [layout.items for layout in layouts]):
        try:
            return _join_fields(parts, layouts, path)
        except ValueError as error:
            if not isinstance(first, list):
                raise
            logger.warning("%s is a list of every batch's entries in turn: %s", path, error)
    return [item for part in parts for item in part]


def _join_fields(parts: Sequence[Any], layouts: Sequence[Layout], path: str) -> Any:
    contents = [children(part) or {} for part in parts]
    for other in contents:
        if other.keys() != contents[0].keys():
            raise ValueError(
                f"cannot join {path}: it has the fields {list(contents[0])} in one batch and "
                f"{list(other)} in another; give every batch the same, or a list of its items"
            )
    joined = {
        key: join_outputs([each[key] for each in contents], layouts, f"{path}[{key!r}]")
        for key in contents[0]
    }
    return rebuild(parts[0], joined)


def _holds_items(parts: Sequence[Any], counts: list[int | None]) -> bool:
    """Whether these are sequences of items, rather than of fields such as layers."""
    if type(parts[0]) is not tuple and not isinstance(parts[0], list):
        return False
    lengths = [len(part) for part in parts]
    if isinstance(parts[0], tuple):
        is_text = all(isinstance(each, str) for part in parts for each in part)
        return lengths == counts and (is_text or len(set(lengths)) > 1)
    if lengths == counts or len(set(lengths)) > 1 or set(counts) == {1} or not lengths[0]:
        return True
    return not all(
        isinstance(each, Tensor)
        and not each.is_nested
        and count in each.shape[: 2 if each.ndim > 2 else 1]
        for part, count in zip(parts, counts, strict=True)
        for each in leaves(part)
    )


def _join_tensors(tensors: list[Tensor], layouts: Sequence[Layout], path: str) -> Tensor:
    first = tensors[0]
    if first.is_nested:
        items = [item for each in tensors for item in each.unbind()]
        return torch.nested.nested_tensor(items, layout=first.layout)
    if first.layout in (torch.sparse_csr, torch.sparse_csc):  # torch.cat takes only COO.
        joined = _join_tensors([each.to_sparse() for each in tensors], layouts, path)
        return joined.to_sparse(layout=first.layout)
    axis = _item_axis(tensors, layouts, path) if len(tensors) > 1 else 0
    if axis == 0 and (block := as_one_block(tensors)) is not None:
        return block
    return join_tensors(tensors, axis, f" in {path}, on axis {axis}")


def _item_axis(tensors: list[Tensor], layouts: Sequence[Layout], path: str) -> int:
    """The axis whose length is the number of items in every batch; if there is none, the first."""
    counts = [layout.items for layout in layouts]
    rank = max(each.ndim for each in tensors)
    fitting = [axis for axis in range(rank) if _has_lengths(tensors, counts, axis, rank)]
    is_time_first = [
        layout.time_first and any(each is known for known in layout.time_first)
        for each, layout in zip(tensors, layouts, strict=True)
    ]
    if all(is_time_first) or (any(is_time_first) and 0 not in fitting):
        return 1
    if not fitting:  # It has a row for each node or token, say.
        return 0
    if len(set(counts)) > 1:  # An axis that follows the batch's size is no coincidence.
        return fitting[0]
    items = counts[0] or 1
    axis, is_sure = _guess_axis(tensors, fitting, items)
    if not is_sure:
        logger.warning(
            "%s has the shape %s for %d items, which does not show their axis. It is joined on "
            "axis %d; if that is wrong, use a batch size that leaves a smaller last batch",
            path,
            tuple(tensors[0].shape),
            items,
            axis,
        )
    return axis


def _has_lengths(tensors: list[Tensor], counts: list[int | None], axis: int, rank: int) -> bool:
    return all(
        # squeeze() leaves a batch of one item with a dimension too few.
        each.size(axis) == count if each.ndim == rank else count == 1
        for each, count in zip(tensors, counts, strict=True)
    )


def _guess_axis(tensors: list[Tensor], fitting: list[int], items: int) -> tuple[int, bool]:
    """For batches of one size, where an axis may fit by chance: the axis, and if it is sure."""
    may_be_time_first = tensors[0].ndim == 3 and 1 in fitting
    if fitting[0] == 0:
        return 0, items == 1 or not may_be_time_first
    rows = {len(each) for each in tensors}
    if len(rows) > 1 or items == 1:  # Rows of nodes, or time steps that were not padded.
        return 0, not may_be_time_first
    if rows.pop() % items:
        return fitting[0], True
    # Each item may have given several rows, as in `logits.view(-1, classes)`.
    return int(may_be_time_first), False
