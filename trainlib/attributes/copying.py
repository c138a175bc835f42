"""Copy any module, including those that `copy.deepcopy` refuses or copies wrongly."""

import copy
from collections import ChainMap
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn

from trainlib.utils.tree import reachable_leaves

M = TypeVar("M", bound=nn.Module)


def copy_module(root: M, replaced: dict[int, Any] | None = None) -> M:
    """A deep copy, in which the objects with the ids in `replaced` become the values given there.

    Attributes that cannot be copied, such as locks and open files, are shared.
    """
    memo = dict(replaced or {})
    parts = {id(each): each for each in (*root.modules(), *root.parameters(), *root.buffers())}
    cells: list[tuple[CellType, CellType]] = []
    for module in root.modules():
        for value in reachable_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # Such as a kept attention map.
                memo.setdefault(id(value), value.detach().clone())
            elif isinstance(value, FunctionType) and id(value) not in memo:
                memo[id(value)] = _with_new_cells(value, parts, cells)
    attempt = dict(memo)
    try:
        result = copy.deepcopy(root, attempt)
    except Exception:
        attempt = memo | {id(each): each for each in _not_copyable(root, memo | parts)}
        result = copy.deepcopy(root, attempt)
    for old, new in cells:
        new.cell_contents = attempt.get(id(old.cell_contents), old.cell_contents)
    return result


def _with_new_cells(
    function: FunctionType, parts: dict[int, Any], cells: list[tuple[CellType, CellType]]
) -> FunctionType:
    """deepcopy shares functions, so a `lambda` that uses `self` would go on using the original."""
    closure = tuple(
        CellType() if _holds(cell, parts) else cell for cell in function.__closure__ or ()
    )
    pairs = [
        pair
        for pair in zip(function.__closure__ or (), closure, strict=True)
        if pair[0] is not pair[1]
    ]
    if not pairs:
        return function
    cells += pairs
    result = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def _holds(cell: CellType, parts: dict[int, Any]) -> bool:
    return cell != CellType() and id(cell.cell_contents) in parts


def _not_copyable(root: nn.Module, shared: dict[int, Any]) -> list[Any]:
    found = []
    for module in root.modules():
        for attribute in vars(module).values():
            if (error := _error_in_copy(attribute, shared)) is RecursionError:
                found.append(attribute)
            elif error is not None:
                found += [v for v in reachable_leaves(attribute) if _error_in_copy(v, shared)]
    return found


def _error_in_copy(value: Any, shared: dict[int, Any]) -> type[Exception] | None:
    memo: Any = ChainMap({}, shared)  # A copy of it for each value would take quadratic time.
    try:
        copy.deepcopy(value, memo)
    except Exception as error:
        return type(error)
    return None
