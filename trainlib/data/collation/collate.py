"""Stack items into a batch of the same shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.collation.graphs import GraphList, is_graph
from trainlib.data.tables.values import check_float_cast, check_mask
from trainlib.utils.tree import CHECKED_DEPTH, check_nesting, children, rebuild

_NUMBERS = (bool, int, float, np.number, np.bool_)


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A tensor of an array that nothing else holds. float64 becomes torch's default float."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    tensor = torch.from_numpy(array)
    tensor = tensor.to(torch.get_default_dtype()) if array.dtype == np.float64 else tensor
    # BLAS may round differently at another alignment, and NumPy's varies from run to run.
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


def collate(items: Sequence[Any], path: str = "item", depth: int = 0) -> Any:
    """Stack numbers, arrays and tensors field by field. Anything else becomes a list."""
    if len(items) == 0:
        raise ValueError("a batch needs at least one item")
    first = items[0]
    if 0 < sum(item is None for item in items) < len(items):
        return list(items)
    if isinstance(first, Tensor):
        items = [item if isinstance(item, Tensor) else torch.tensor(item) for item in items]
        _check_same(path, "shapes", {tuple(item.shape) for item in items})
        return torch.stack(items)
    if is_graph(first):
        return GraphList(items)
    if isinstance(first, _NUMBERS):
        return _stack_numbers(items, path)
    if _is_numeric_array(first, path):
        _check_same(path, "shapes", {np.shape(item) for item in items})
        return _stack_numbers(items, path)
    # A list inside an item holds its objects, such as boxes, and not fields.
    if children(first) is None or (isinstance(first, list) and path != "item"):
        return None if all(item is None for item in items) else list(items)
    if depth == CHECKED_DEPTH:
        check_nesting(first, path)
    contents = [children(item) or {} for item in items]
    _check_same(path, "fields", {tuple(sorted(map(str, each))) for each in contents})
    fields = {
        key: collate([c[key] for c in contents], f"{path}[{key!r}]", depth + 1)
        for key in contents[0]
    }
    return rebuild(first, fields)


def _stack_numbers(items: Sequence[Any], path: str) -> Tensor:
    if isinstance(items[0], np.ma.MaskedArray):
        check_mask(np.ma.stack(items), path)
    array = np.array(items)
    # This runs for every batch, so only large values, beyond float32's whole numbers, are checked.
    if array.dtype == np.float64 and np.abs(array).max(initial=0) > 2**24:
        check_float_cast(array, path, least_merged=8)  # A few items may be close by chance.
    return as_tensor(array)


def _is_numeric_array(value: Any, path: str) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    if not isinstance(value, list) or not value:
        return False
    return path != "item" and all(isinstance(each, _NUMBERS) for each in value)


def _check_same(path: str, what: str, found: set[tuple[Any, ...]]) -> None:
    if len(found) > 1:
        one, other = sorted(found)[:2]
        raise ValueError(
            f"cannot stack {path}: it has the {what} {one} and {other} in one batch; "
            "pad or list them in a function given to with_collate"
        )
