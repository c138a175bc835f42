"""`ArrayDataset` and its columns: tensors, arrays, memory maps and data frames."""

from __future__ import annotations

import copy
import difflib
import math
import mmap
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypeVar, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainlib.data.collation.collate import as_tensor
from trainlib.data.collation.rows import StoredRows
from trainlib.data.contents import spread
from trainlib.data.dataset import BatchedDataset, I
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.lazy import LazyArray, is_lazy_array, lazy_or_labels
from trainlib.data.source import BatchContext, Positions
from trainlib.data.splitting.split import field_of
from trainlib.data.tables.categories import Categories, renumbered
from trainlib.data.tables.features import (
    Features,
    column_order,
    places_by_name,
    spell_other_numbers,
)
from trainlib.data.tables.frames import (
    ONE_COLUMN,
    as_array,
    check_fields,
    has_own_order,
    is_frame,
    series_field,
)
from trainlib.data.tables.matrices import read_matrix
from trainlib.data.tables.values import as_number, check_float_cast, check_mask
from trainlib.errors import check_choice, check_names, listed
from trainlib.utils.arguments import overrides
from trainlib.utils.devices import moved

M = TypeVar("M", bound=Mapping[str, object])
Field: TypeAlias = Tensor | ArrayLike

_MOST_VALUES_SUMMED, _VALUES_SUMMED_AT_ONCE = 50_000_000, 2**22
_MAPPED_ROWS_CHECKED = 32  # Making a dataset of a memory map must not read it whole.


class ArrayDataset(BatchedDataset[I, I]):
    """Fields of equal length, read with one gather per field per batch.

    `ArrayDataset(x, y)` gives tuples, and `ArrayDataset({"inputs": x, "labels": y})` gives
    mappings. Tensors and arrays are not copied. NumPy's float64 arrives as torch's default
    float, and text as class numbers. Memory maps and h5py and zarr arrays are read as needed.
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
        self._columns = {
            key: value if isinstance(value, Column) else Column(value, f"field {key!r}")
            for key, value in given.items()
        }
        lengths = {key: len(column) for key, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"fields need one row per item, but their lengths are {lengths}")
        self._size = next(iter(lengths.values()))
        # Batches come straight from the columns, unless that would bypass a subclass's `read`.
        self._direct = not overrides(self, ArrayDataset, "read")

    @staticmethod
    def from_frame(
        frame: Any,
        /,
        *,
        classes: Mapping[Any, Sequence[Any]] | None = None,
        categorical: Sequence[str] = (),
        missing: Literal["error", "keep"] = "error",
        **fields: str | Sequence[str],
    ) -> ArrayDataset[Any]:
        """Named fields from the columns of a pandas or polars frame, by position.

        A list of columns gives a float matrix. One column gives a vector, of class numbers if it
        is text, boolean or categorical. Pass another dataset's `classes` to number them alike;
        it may name fields that this one lacks.

        ```python
        ArrayDataset.from_frame(frame, inputs=["age", "income"], labels="churned")
        ```

        Args:
            categorical: Columns of the lists that become codes in their matrix.
            missing: With "keep", a matrix has NaN for a missing value, and for a category that the
                training data lacked. A field of one column, such as the labels, must be complete.
        """
        if not is_frame(frame):
            raise TypeError(
                f"from_frame needs a pandas or polars DataFrame, not {type(frame).__name__}"
            )
        check_fields(frame, fields.values())
        classes = classes or {}
        check_choice("missing", missing, ("error", "keep"))
        coded = {categorical} if isinstance(categorical, ONE_COLUMN) else set(categorical)
        lists = [names for names in fields.values() if not isinstance(names, ONE_COLUMN)]
        if outside := coded.difference(*lists):
            raise ValueError(
                f"categorical names {listed(sorted(outside, key=str))}, which no field lists; "
                "add such columns to a list, as in inputs=[...]"
            )
        columns = {
            key: Column.of_frame(frame, names, classes.get(key), None, coded, missing == "keep")
            for key, names in fields.items()
        }
        # An unknown name is a typo if it is close to that of a field left to number itself.
        unlisted = [k for k, c in columns.items() if c.classes is not None and k not in classes]
        typos = [key for key in classes if difflib.get_close_matches(str(key), unlisted)]
        check_names("field in classes", typos, fields)
        return ArrayDataset(columns)

    @property
    def classes(self) -> dict[Any, list[Any]]:
        """For each field of class numbers, what the numbers stand for."""
        return self._features().classes

    @cached_property  # And so no bar to a subclass that has an attribute of this name.
    def columns(self) -> dict[Any, Any]:
        """For each field that was made from a frame, its column's name or a list of their names."""
        return self._features().columns

    def to(self, device: torch.device | str) -> Self:
        """A dataset that keeps its fields on `device` and gathers batches there."""
        result = copy.copy(self)
        result._columns = {key: column.to(device) for key, column in self._columns.items()}
        return result

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Sequence[int]) -> Sequence[I]:
        positions = self._as_positions(indices)
        rows = zip(*(c.gather(positions).unbind() for c in self._columns.values()), strict=True)
        items: list[Any] = [self._as_item(row) for row in rows]
        return items

    def read_field(self, field: int | str, indices: Sequence[int]) -> Any:
        if not self._direct:
            return super().read_field(field, indices)
        return self._key_values(field, self._as_positions(indices))

    def _as_item(self, values: Sequence[Any]) -> Any:
        """One value per field, in the mapping or tuple that an item is."""
        return dict(zip(self._columns, values, strict=True)) if self._named else tuple(values)

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        if not self._direct:
            return super()._batch_at(positions, context)
        index = torch.from_numpy(positions)
        fields = [column.gather(positions, index) for column in self._columns.values()]
        return dict(zip(self._columns, fields, strict=True)) if self._named else tuple(fields)

    def _field_at(self, field: int | str, positions: Positions) -> Any:
        if self._direct and not overrides(self, ArrayDataset, "read_field"):
            # Going through `read_field` would build a Python list of every position.
            return self._key_values(field, positions)
        return super()._field_at(field, positions)

    def _key_values(self, field: int | str, positions: Positions) -> Any:
        column = field_of(self._as_item(list(self._columns.values())), field)
        return column.key_values(positions)

    def _is_plain_gather(self) -> bool:
        return self._direct and not overrides(self, BatchedDataset, "batch")

    def _stored_rows(self) -> StoredRows:
        arrays = [column.values for column in self._columns.values()]
        return StoredRows(arrays, tuple(self._columns) if self._named else None)

    def _features(self) -> Features:
        return features_of(self._columns)

    def _with_features(self, features: Features) -> Self:
        columns = {key: column.aligned(features, key) for key, column in self._columns.items()}
        if columns == self._columns:
            return self
        result = copy.copy(self)
        result._columns = columns
        return result

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        return self._columns[field].classes_at(positions) if field in self._columns else set()

    def _details(self) -> str:
        fields = [
            f"{key} {each}" if self._named else str(each) for key, each in self._columns.items()
        ]
        return f": {', '.join(fields)}"

    def _identity(self) -> Hashable:
        return tuple(column.identity() for column in self._columns.values())

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        rows = sample_positions(positions, 32)
        return digest([column.gather(rows) for column in self._columns.values()])

    def _checksum(self, positions: Positions) -> str:
        return digest([column.checksum(positions) for column in self._columns.values()])


class Column:
    """One field of an array-backed dataset, with a row for each item.

    Tensors and numeric arrays are shared with the caller and never copied whole. Text and
    categories are stored as class numbers, and `classes` lists the label of each number.

    Attributes:
        names: The frame's column that it was made from, or a list of such columns.
        has_order: Whether the user has chosen the order of the classes.
        categories: Those of each of its columns, if any is categorical.
        keeps_missing: Whether a missing value or an unseen category is NaN.
    """

    names: Any = None
    has_order = False
    categories: Categories | None = None
    keeps_missing = False

    def __init__(self, given: Any, label: str, is_checked: bool = False) -> None:
        self.classes: Sequence[Any] | None = None
        values = given
        if is_frame(given):
            check_fields(given, [given.columns])
            values, _ = read_matrix(given, list(given.columns), (), False)
            is_checked, self.names = True, list(given.columns)
        elif hasattr(given, "to_numpy"):
            values, self.classes = series_field(given, label)
            self.has_order = has_own_order(given)
            name = getattr(given, "name", None)
            is_checked, self.names = True, None if name == "" else name
        elif is_lazy_array(given):
            values = lazy_or_labels(given)
        elif not isinstance(given, Tensor | np.ndarray):
            values = _from_list(given, label)
        if values.ndim == 0:
            raise ValueError(f"{label} is a single value; it needs one row per item")
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biufc":
            values, self.classes = series_field(values, label)
        elif not isinstance(values, Tensor) and not is_checked:
            _check_array(values, label)
        self.values: Any = values.detach() if isinstance(values, Tensor) else values
        # Holding the caller's object keeps Python from reusing its `id`, which is the identity.
        self._given = given

    @staticmethod
    def of_frame(
        frame: Any,
        names: Any,
        classes: Sequence[Any] | None,
        order: Positions | None = None,
        categorical: Collection[Any] = (),
        keeps_missing: bool = False,
    ) -> Column:
        """From one of a frame's columns or a list of them, with its rows in `order`.

        `check_fields` must have seen the names.
        """
        facts: dict[str, Any]
        if isinstance(names, ONE_COLUMN) and names in categorical and classes is None:
            codes, categories = read_matrix(frame, [names], categorical, False)
            assert categories is not None
            values: NDArray[Any] = codes[:, 0].astype(np.int64)
            facts = {
                "names": names,
                "classes": categories[0],
                "has_order": has_own_order(frame[names]),
            }
        elif isinstance(names, ONE_COLUMN):
            values, found = series_field(frame[names], f"column {names!r}", classes)
            has_order = found is not None and (classes is not None or has_own_order(frame[names]))
            facts = {"names": names, "classes": found, "has_order": has_order}
        elif classes is not None:
            raise ValueError(f"classes apply to a field of one column, not to {listed(names)}")
        else:
            values, categories = read_matrix(frame, names, categorical, keeps_missing)
            facts = {"names": list(names), "categories": categories, "keeps_missing": keeps_missing}
        column = Column(values if order is None else values[order], repr(names), is_checked=True)
        return column._with(**facts)

    def __len__(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        if self.classes is not None:
            return f"{len(self.classes):,} classes"
        return f"{str(self.values.dtype).removeprefix('torch.')}{list(self.values.shape[1:]) or ''}"

    def identity(self) -> Hashable:
        return id(self._given)

    def place_in_memory(self) -> tuple[Hashable, int]:
        """Return a value that is equal for slices of one array, and the row at which this begins.

        A frame's column is copied, so it is known by the memory that it was copied from.
        """
        given = self._given
        if hasattr(given, "to_numpy"):
            given = given.to_numpy()
            if not np.may_share_memory(given, self._given.to_numpy()):
                return self.identity(), 0
        if isinstance(given, Tensor):
            start, size = given.untyped_storage().data_ptr(), given.element_size()
            offset, step = given.storage_offset() * size, given.stride(0) * size
        elif isinstance(given, np.ndarray):
            root = given
            while isinstance(root.base, np.ndarray):
                root = root.base
            start, step = root.ctypes.data, given.strides[0]
            offset = given.ctypes.data - start
        else:
            return self.identity(), 0
        row, within_row = divmod(int(offset), step or 1)
        return (start, step, within_row), row

    def gather(self, positions: Positions, index: Tensor | None = None) -> Tensor:
        """The rows at `positions`, as a new tensor. `index` is those positions as a tensor."""
        values = self.values
        if not isinstance(values, Tensor):
            # `take` is faster than indexing, but it first copies the whole of a strided array.
            flags = getattr(values, "flags", None)
            contiguous = flags is not None and flags.c_contiguous and flags.aligned
            rows = values.take(positions, 0) if contiguous else values[positions]
            return as_tensor(np.ascontiguousarray(rows))
        if index is None:
            index = torch.from_numpy(positions)
        if not values.is_cpu:
            index = moved(index, values.device)
        return values.index_select(0, index)

    def checksum(self, positions: Positions) -> str | None:
        """Of every one of these rows. None if they are so large that this would be slow."""
        size = len(positions) * math.prod(self.values.shape[1:])
        if size > _MOST_VALUES_SUMMED:
            return None
        count = 1 + size // _VALUES_SUMMED_AT_ONCE
        return digest([digest(self.gather(rows)) for rows in np.array_split(positions, count)])

    def key_values(self, positions: Positions) -> Any:
        """Values to split or balance by: text stays text, and float64 keeps all of its digits."""
        if isinstance(self.values, Tensor):
            values = self.gather(positions)
        else:
            values = self.values[positions]
        if self.classes is None:
            return values
        names = np.fromiter(self.classes, object, len(self.classes))
        return names[values.cpu().numpy() if isinstance(values, Tensor) else values]

    def to(self, device: torch.device | str) -> Column:
        values = self.values
        if not isinstance(values, Tensor):
            values = as_tensor(np.array(values))
        return self._with(values=moved(values, torch.device(device)))

    def classes_at(self, positions: Positions) -> set[Any]:
        if self.classes is None:
            return set()
        return {self.classes[code] for code in self.gather(positions).unique().tolist()}

    def aligned(self, features: Features, key: Any) -> Column:
        """Return it with the columns or classes of the field `key`, or itself if it has them.

        Only what came from a frame or from text has names, so no memory map is copied.
        """
        column = self
        if (order := column_order(self.names, features.columns.get(key))) is not None:
            if self.values.shape[1] != len(self.names):
                raise ValueError(
                    f"field {key!r} has columns that hold several values in a cell, so they cannot "
                    f"be reordered; build it from [{listed(features.columns[key])}]"
                )
            values = self.values
            values = values[:, order] if isinstance(values, Tensor) else values.take(order, 1)
            categories = self.categories and [self.categories[at] for at in order]
            names = [self.names[at] for at in order]
            column = self._with(values=values, names=names, categories=categories)
        if isinstance(self.names, list) and key in features.columns:
            keeps_unseen = self.keeps_missing or key in features.keeps_missing
            column = column._with_categories(features.categories.get(key), keeps_unseen)
        return column._renumbered(features.classes[key]) if key in features.classes else column

    def _with_categories(self, categories: Categories | None, keeps_unseen: bool) -> Column:
        own, known = (each or [None] * len(self.names) for each in (self.categories, categories))
        if own == known or len(own) != len(known):
            return self
        is_tensor = isinstance(self.values, Tensor)
        values = np.array(self.values.numpy(force=True) if is_tensor else self.values)
        for at, name in enumerate(self.names):
            label = f"column {name!r}"
            values[:, at] = renumbered(values[:, at], own[at], known[at], label, keeps_unseen)
        result = torch.from_numpy(values).to(self.values.device) if is_tensor else values
        return self._with(values=result, categories=categories)

    def _renumbered(self, classes: Sequence[Any]) -> Column:
        if self.classes is not None:
            own, codes = self.classes, self.values
            places = places_by_name(own, classes)
            if places == list(range(len(own))):
                return self
        elif self.names is not None and self.values.ndim == 1 and spell_other_numbers(classes):
            # One file's classes "3", "5" and "7" are another's numbers.
            distinct, codes = torch.as_tensor(self.values).unique(return_inverse=True)
            own = distinct.tolist()
            places = places_by_name(own, [as_number(name) for name in classes])
        else:
            return self
        if None in places:
            raise ValueError(
                f"column {self.names!r} holds {own[places.index(None)]!r}, not among the classes "
                f"{listed(classes)}; drop those rows, or train on a categorical that lists it"
            )
        codes = torch.as_tensor(codes)
        values = torch.tensor(places, device=codes.device)[codes]
        is_tensor = isinstance(self.values, Tensor)
        return self._with(values=values if is_tensor else values.numpy(), classes=list(classes))

    def _with(self, **changes: Any) -> Column:
        # `copy.copy` would go through `__getstate__`, which drops the identity.
        result = object.__new__(Column)
        vars(result).update(vars(self), **changes)
        return result

    def __getstate__(self) -> dict[str, Any]:
        """A memory map travels to a spawned worker as its file's name, not its contents."""
        state = {key: value for key, value in vars(self).items() if key != "_given"}
        root = _memory_map_behind(self.values)
        if root is not None and root.mode != "c" and os.path.isfile(root.filename or ""):
            values = self.values
            start = root.offset + values.ctypes.data - root.ctypes.data
            state["values"] = (root.filename, values.shape, values.dtype, start, values.strides)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self.values, tuple):
            path, shape, dtype, start, strides = self.values
            self.values = np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)
        self._given = self.values


def features_of(columns: Mapping[Any, Column]) -> Features:
    classes = {key: list(c.classes) for key, c in columns.items() if c.classes is not None}
    names = {key: copy.copy(c.names) for key, c in columns.items() if c.names is not None}
    # Booleans, and the classes "0", "1" and "2", get the numbers that they spell.
    text_fields = frozenset(
        key
        for key, own in classes.items()
        if not columns[key].has_order and any(as_number(n) != at for at, n in enumerate(own))
    )
    return Features(
        classes,
        names,
        text_fields,
        categories={key: c.categories for key, c in columns.items() if c.categories},
        keeps_missing=frozenset(key for key, c in columns.items() if c.keeps_missing),
    )


def _memory_map_behind(values: Any) -> Any:
    root = values
    while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
        root = root.base
    return root if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) else None


def _check_array(values: Any, label: str) -> None:
    check_mask(values, label)
    if values.dtype.kind == "f" and values.dtype.itemsize == 8:
        if isinstance(values, LazyArray) or _memory_map_behind(values) is not None:
            values = values[spread(len(values), _MAPPED_ROWS_CHECKED)]
        check_float_cast(np.asarray(values), label)


def _from_list(given: Any, label: str) -> Any:
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(
            f"{label} must be a tensor, array, column or list, not {type(given).__name__}"
        )
    if given and isinstance(given[0], np.ma.MaskedArray):
        for row in given:
            check_mask(row, label)
    try:
        return as_array(given)
    except ValueError:
        raise ValueError(f"{label} has rows of unequal length; use a SequenceDataset") from None
