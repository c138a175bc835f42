"""The kinds of data that a trainer takes, as a type checker sees them."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor
from torch.utils.data import ConcatDataset

from trainlib.data.base import BatchedDataset, I

T_co = TypeVar("T_co", covariant=True)


class TorchDataset(Protocol[T_co]):
    """Any torch `Dataset` but a `BatchedDataset`, which must match its batch map exactly."""

    def __getitem__(self, index: Any, /) -> T_co: ...
    def __add__(self, other: Any, /) -> ConcatDataset[Any]: ...


Foreign: TypeAlias = TorchDataset[I] | Iterable[Any]
Pairs: TypeAlias = BatchedDataset[I, tuple[Tensor, Tensor]] | BatchedDataset[I, tuple[Any, Any]]
