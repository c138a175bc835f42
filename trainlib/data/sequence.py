"""Data that is not a `BatchedDataset`: its types, `SequenceDataset`, and torch's own datasets."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from trainlib.data.arrays import ArrayDataset
from trainlib.data.dataset import BatchedDataset, DatasetView, I
from trainlib.data.source import ConcatSource, Positions
from trainlib.data.tables.values import check_mask

T_co = TypeVar("T_co", covariant=True)


class TorchDataset(Protocol[T_co]):
    """Any torch `Dataset` but a `BatchedDataset`, which must match its batch map exactly."""

    def __getitem__(self, index: Any, /) -> T_co: ...
    def __add__(self, other: Any, /) -> ConcatDataset[Any]: ...


# Data whose batch type a type checker cannot know: a torch dataset, or an iterable of batches.
ExternalData: TypeAlias = TorchDataset[I] | Iterable[Any]
# Such data whose items or batches have names, so that it needs no batch map.
NamedData: TypeAlias = TorchDataset[Mapping[str, object]] | Iterable[Mapping[str, object]]
# A dataset whose batches are pairs of inputs and labels.
PairDataset: TypeAlias = (
    BatchedDataset[I, tuple[Tensor, Tensor]] | BatchedDataset[I, tuple[Any, Any]]
)


class MapStyle(Protocol[T_co]):
    """Anything with a length whose items are read by index, such as a list."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


class SequenceDataset(BatchedDataset[I, I]):
    """The items of a list or of any map-style dataset, through `__getitems__` if it has one."""

    def __init__(self, items: MapStyle[I] | Dataset[I]) -> None:
        if not is_map_style(items) or isinstance(items, Mapping) or hasattr(items, "to_numpy"):
            raise TypeError(
                f"SequenceDataset needs a list or a map-style dataset, not {type(items).__name__}"
            )
        check_mask(items, "the array")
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

    def _details(self) -> str:
        return f" from a {type(self._source).__name__}"


def is_map_style(data: object) -> bool:
    """Whether `data` is read by index, rather than by iterating over it."""
    if isinstance(data, IterableDataset):
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def as_view(data: Any) -> DatasetView:
    """A new view of any map-style dataset."""
    return _as_batched(data)._view()


def _as_batched(data: Any) -> BatchedDataset[Any, Any]:
    """Torch's own wrappers are unwrapped, so that batches are read whole and copies are known."""
    if isinstance(data, BatchedDataset):
        return data
    if type(data) is TensorDataset:
        return ArrayDataset(*data.tensors)
    if type(data) is Subset:
        return _as_batched(data.dataset).subset(data.indices)
    if type(data) is ConcatDataset:
        total = ConcatSource([as_view(part) for part in data.datasets])
        total._features()  # Parts that do not fit are refused now, and not in a worker.
        return DatasetView(total)
    return SequenceDataset(data)
