"""`SequenceDataset`, and the adoption of torch's own datasets."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from trainlib.data.arrays import ArrayDataset
from trainlib.data.base import BatchedDataset, I, Positions
from trainlib.data.joined import Joined

T_co = TypeVar("T_co", covariant=True)


class Indexed(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


class SequenceDataset(BatchedDataset[I, I]):
    """The items of a list or of any map-style dataset, through `__getitems__` if it has one."""

    def __init__(self, items: Indexed[I] | Dataset[I]) -> None:
        if not is_indexed(items) or isinstance(items, Mapping) or hasattr(items, "to_numpy"):
            raise TypeError(
                f"SequenceDataset needs a list or a map-style dataset, not {type(items).__name__}"
            )
        self._source: Any = items

    def __len__(self) -> int:
        return len(self._source)

    def read(self, indices: Sequence[int]) -> Sequence[I]:
        if read_many := getattr(self._source, "__getitems__", None):
            items: Sequence[I] = read_many(list(indices))
            return items
        return [self._source[index] for index in indices]

    def _identity(self) -> Hashable:
        return id(self._source)

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        in_memory = type(self._source) in (list, tuple, range, Tensor, np.ndarray)
        return super()._fingerprint(positions, may_read or in_memory)


def is_indexed(data: object) -> bool:
    if isinstance(data, IterableDataset):
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def adopted(data: Any) -> BatchedDataset[Any, Any]:
    """A map-style dataset as a `BatchedDataset`, seeing through torch's own wrappers."""
    if isinstance(data, BatchedDataset):
        return data
    if type(data) is TensorDataset:
        return ArrayDataset(*data.tensors)
    if type(data) is Subset:
        return adopted(data.dataset).subset(data.indices)
    if type(data) is ConcatDataset:
        return Joined([adopted(part)._view() for part in data.datasets])
    return SequenceDataset(data)
