"""`ArrayDataset`: tensors, arrays, memory maps and data frames."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar, overload

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainlib.arguments import overrides
from trainlib.data.base import BatchedDataset, I, Place, Positions
from trainlib.data.columns import Column
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.frames import frame_field, is_frame
from trainlib.data.keys import field_of
from trainlib.errors import check_names

M = TypeVar("M", bound=Mapping[str, object])
Field: TypeAlias = Tensor | ArrayLike


class ArrayDataset(BatchedDataset[I, I]):
    """Fields of equal length, read with one gather per field per batch.

    `ArrayDataset(x, y)` gives tuples, and `ArrayDataset({"inputs": x, "labels": y})` gives
    mappings. Tensors and arrays are not copied. NumPy's float64 arrives as torch's default
    float, and text as class numbers.
    """

    @overload
    def __init__(
        self: ArrayDataset[dict[str, Tensor]], fields: Mapping[str, NDArray[Any]], /
    ) -> None: ...
    @overload
    def __init__(self: ArrayDataset[M], fields: M, /) -> None: ...  # pyright: ignore
    @overload
    def __init__(self: ArrayDataset[tuple[Tensor]], a: Field, /) -> None: ...
    @overload
    def __init__(self: ArrayDataset[tuple[Tensor, Tensor]], a: Field, b: Field, /) -> None: ...
    @overload
    def __init__(
        self: ArrayDataset[tuple[Tensor, Tensor, Tensor]], a: Field, b: Field, c: Field, /
    ) -> None: ...
    @overload
    def __init__(
        self: ArrayDataset[tuple[Tensor, ...]],
        a: Field,
        b: Field,
        c: Field,
        d: Field,
        /,
        *more: Field,
    ) -> None: ...
    def __init__(self, *fields: Any) -> None:
        self._named = len(fields) == 1 and isinstance(fields[0], Mapping)
        given = dict(fields[0]) if self._named else dict(enumerate(fields))
        if not given:
            raise ValueError("ArrayDataset needs at least one field")
        self._columns = {key: Column(value, f"field {key!r}") for key, value in given.items()}
        lengths = {key: len(column) for key, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"fields need one row per item, but their lengths are {lengths}")
        self._size = next(iter(lengths.values()))
        # A subclass that reads in its own way must not be bypassed.
        self._direct = not overrides(self, ArrayDataset, "read")

    @staticmethod
    def from_frame(
        frame: Any,
        /,
        *,
        classes: Mapping[Any, Sequence[Any]] | None = None,
        **fields: str | Sequence[str],
    ) -> ArrayDataset[Any]:
        """Named fields from the columns of a pandas or polars frame, by position.

        A list of columns gives a float matrix. One column gives a vector, of class numbers if it
        is text, boolean or categorical. Pass another dataset's `classes` to number them alike.

        ```python
        ArrayDataset.from_frame(frame, inputs=["age", "income"], labels="churned")
        ```
        """
        if not is_frame(frame):
            raise TypeError(
                f"from_frame needs a pandas or polars DataFrame, not {type(frame).__name__}"
            )
        classes = classes or {}
        check_names("field in classes", classes, fields)
        read = {key: frame_field(frame, names, classes.get(key)) for key, names in fields.items()}
        dataset = ArrayDataset({key: values for key, (values, _) in read.items()})
        for key, (_, names) in read.items():
            dataset._columns[key].classes = names
        return dataset

    @property
    def classes(self) -> dict[Any, list[Any]]:
        """For each field of class numbers, what the numbers stand for."""
        return {key: list(c.classes) for key, c in self._columns.items() if c.classes is not None}

    def to(self, device: torch.device | str) -> Self:
        """A dataset that keeps its fields on `device` and gathers batches there."""
        moved = copy.copy(self)
        moved._columns = {key: column.to(device) for key, column in self._columns.items()}
        return moved

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Sequence[int]) -> Sequence[I]:
        positions = self._checked(indices)
        rows = zip(*(c.gather(positions).unbind() for c in self._columns.values()), strict=True)
        items: list[Any] = [self._shaped(row) for row in rows]
        return items

    def read_field(self, field: int | str, indices: Sequence[int]) -> Any:
        if not self._direct:
            return super().read_field(field, indices)
        return self._keys(field, self._checked(indices))

    def _shaped(self, values: Sequence[Any]) -> Any:
        return dict(zip(self._columns, values, strict=True)) if self._named else tuple(values)

    def _gather(self, positions: Positions, place: Place | None) -> Any:
        if not self._direct:
            return super()._gather(positions, place)
        return self._shaped([column.gather(positions) for column in self._columns.values()])

    def _field(self, field: int | str, positions: Positions) -> Any:
        if self._direct and not overrides(self, ArrayDataset, "read_field"):
            return self._keys(field, positions)  # Spares a list of every position.
        return super()._field(field, positions)

    def _keys(self, field: int | str, positions: Positions) -> Any:
        return field_of(self._shaped(list(self._columns.values())), field).keys(positions)

    def _columnar(self) -> bool:
        return self._direct and not overrides(self, BatchedDataset, "batch")

    def _numbering(self) -> dict[Any, list[Any]]:
        return self.classes

    def _identity(self) -> Hashable:
        return tuple(column.identity() for column in self._columns.values())

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        rows = sample_positions(positions, 32)
        return digest([column.gather(rows) for column in self._columns.values()])
