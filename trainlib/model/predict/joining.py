"""Join the outputs of several batches by item. Items are not always on the first axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from trainlib.model.predict.output_rows import as_one_block
from trainlib.model.predict.resizing import SIZES
from trainlib.utils.tree import children, leaves, rebuild

Measured: TypeAlias = list[Any] | None
"""An output for each of `SIZES` copies of one item; None if no such batches can be run."""

Measure: TypeAlias = Callable[[], Measured]


class Joiner:
    """Makes one value from each batch's. What has no items to join by gives a list, by batch.

    Args:
        counts: The items of each batch; None where they cannot be counted.
        places: For each item in turn, its position in the result, if that is another.
    """

    def __init__(self, counts: Sequence[int | None], places: np.ndarray | None) -> None:
        self._counts = list(counts)
        self._order = None
        if places is not None and (np.diff(places) < 0).any():
            self._order = np.argsort(places, kind="stable")
        self._stays_as_it_is = len(counts) == 1 and self._order is None

    def join(self, parts: Sequence[Any], measure: Measure, path: str = "output") -> Any:
        first = parts[0]
        if any(part is None for part in parts):
            return None if all(part is None for part in parts) else list(parts)
        if isinstance(first, np.ndarray) and first.dtype.kind not in "biufc":
            joined = np.concatenate([np.atleast_1d(part) for part in parts])
            return np.array(self._items([joined], path), joined.dtype)
        if isinstance(first, Tensor | np.ndarray):
            return self._join_tensors(list(map(torch.as_tensor, parts)), measure, path)
        if isinstance(first, PackedSequence):
            sequences = self._items([unpack_sequence(part) for part in parts], path)
            return pack_sequence(sequences, enforce_sorted=False)
        if children(first) is None:
            return list(parts)
        if self._holds_items(parts, measure):
            return self._items(parts, path)
        return self._join_fields(parts, measure, path)

    def _items(self, parts: Sequence[Any], path: str) -> list[Any]:
        items = [item for part in parts for item in part]
        if self._order is None:
            return items
        return [items[row] for row in self._rows_in_order(list(map(len, parts)), path)]

    def _rows_in_order(self, lengths: Sequence[int], path: str) -> np.ndarray:
        """`lengths` are those of the batches. An item may have several rows, if all have."""
        assert self._order is not None
        each, rest = divmod(sum(lengths), len(self._order))
        if rest or (len(lengths) > 1 and lengths != [each * (n or 0) for n in self._counts]):
            raise ValueError(
                f"{path} has {sum(lengths)} rows for {len(self._order)} items, so it cannot be put "
                "in the dataset's order; give a list with one entry for each item, or predict "
                "with a loader that reads the items in order"
            )
        return (self._order[:, None] * each + np.arange(each)).flatten()

    def _join_fields(self, parts: Sequence[Any], measure: Measure, path: str) -> Any:
        contents = [children(part) or {} for part in parts]
        for other in contents:
            if other.keys() != contents[0].keys():
                raise ValueError(
                    f"cannot join {path}: it has the fields {list(contents[0])} in one batch and "
                    f"{list(other)} in another; give every batch the same, or a list of its items"
                )
        joined = {}
        for key in contents[0]:
            fields = [each[key] for each in contents]
            joined[key] = self.join(fields, partial(_field_of, measure, key), f"{path}[{key!r}]")
        return rebuild(parts[0], joined)

    def _holds_items(self, parts: Sequence[Any], measure: Measure) -> bool:
        """Whether these are sequences of items, rather than of fields such as layers."""
        is_list, lengths = isinstance(parts[0], list), [len(children(part) or ()) for part in parts]
        if not is_list and (type(parts[0]) is not tuple or lengths != self._counts):
            return False
        if len(set(lengths)) > 1 or (is_list and (self._stays_as_it_is or not lengths[0])):
            return True
        if all(isinstance(each, str) for part in parts for each in part):
            return True
        if not self._stays_as_it_is and (measured := measure()) is not None:
            return len({len(children(each) or ()) for each in measured}) > 1
        are_layers = lengths != self._counts and all(
            isinstance(each, Tensor) and not each.is_nested and count in each.shape
            for part, count in zip(parts, self._counts, strict=True)
            for each in leaves(part)
        )
        return is_list and not are_layers

    def _join_tensors(self, tensors: list[Tensor], measure: Measure, path: str) -> Any:
        first = tensors[0]
        if first.is_nested:
            items = self._items([each.unbind() for each in tensors], path)
            return torch.nested.nested_tensor(items, layout=first.layout)
        if first.layout in (torch.sparse_csr, torch.sparse_csc):  # torch.cat takes only COO.
            joined = self._join_tensors([each.to_sparse() for each in tensors], measure, path)
            return joined.to_sparse(layout=first.layout) if isinstance(joined, Tensor) else joined
        axes, rank = (
            ([0], first.ndim) if self._stays_as_it_is else self._axes(tensors, measure, path)
        )
        if len(axes) > 1:  # It sets a batch's items against one another.
            return tensors
        axis = axes[0] if axes else 0
        # squeeze() leaves a batch of one item with a dimension too few.
        tensors = [each if each.ndim >= max(rank, 1) else each.unsqueeze(axis) for each in tensors]
        lengths = [each.size(axis) for each in tensors]
        if len({(*each.shape[:axis], *each.shape[axis + 1 :]) for each in tensors}) > 1:
            if lengths != self._counts:
                return tensors
            # Copies, since a view would hold its whole batch, in a pickle too.
            return self._items([[x.clone() for x in each.unbind(axis)] for each in tensors], path)
        if axis or (joined := as_one_block(tensors)) is None:
            joined = torch.cat(tensors, axis)
        if self._order is None or not axes:
            return joined
        return joined.index_select(axis, torch.from_numpy(self._rows_in_order(lengths, path)))

    def _axes(self, tensors: list[Tensor], measure: Measure, path: str) -> tuple[list[int], int]:
        """The axes that follow the number of items, and how many axes there are in all."""
        rank = max(each.ndim for each in tensors)
        sized = {(each.shape, n) for each, n in zip(tensors, self._counts, strict=True)}
        # For each axis, its lengths as multiples of the items.
        ratios = [
            {shape[axis] / n if n else 0 for shape, n in sized if len(shape) == rank}
            for axis in range(rank)
        ]
        exact = [axis for axis in range(rank) if ratios[axis] == {1}]
        possible = [axis for axis in range(rank) if all(each % 1 == 0 for each in ratios[axis])]
        is_varied = len({n for shape, n in sized if len(shape) == rank}) > 1
        if (exact and is_varied) or exact == possible == [0]:
            return exact, rank
        measured = measure() or []
        shapes = [each.shape for each in measured if isinstance(each, Tensor | np.ndarray)]
        if shapes[1:] and len(shapes[0]) == len(shapes[1]) >= rank:
            pairs = enumerate(zip(*shapes, strict=True))
            return [i for i, (a, b) in pairs if a and a * SIZES[1] == b * SIZES[0]], len(shapes[0])
        if len(exact) > 1 and rank > 2:
            raise ValueError(
                f"{path} has the shape {tuple(tensors[0].shape)} for {self._counts[0]} items, and "
                "forward cannot be run on another number of them to show their axis; use another "
                "batch size, give a list with one entry for each item, or use predict_batches"
            )
        return exact[:1] or ([0] if rank else []), rank


def _field_of(measure: Measure, key: Any) -> Measured:
    measured = measure()
    return measured and [(children(each) or {}).get(key) for each in measured]
