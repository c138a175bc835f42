"""Put back what a trial call of the user's code has changed in lists, arrays and helper objects."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from operator import is_
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.attributes.description import is_library, names_in
from trainlib.attributes.members import SCALARS, is_harmless, is_users, members
from trainlib.estimator import is_metric_object
from trainlib.utils.plain import GENERATORS, generator_state, is_ordinary, set_generator_state

_LARGEST_ARRAY = 2**20  # A larger one is data or a table, and costly to copy.
_LONGEST_ENTERED = 1024  # The items of a longer container are records, which are only added to.


class ObjectBackup:
    """All that some code can reach through its attributes, its closures and its globals.

    A module's own attributes and buffers are left to `ModuleBackup`.
    """

    def __init__(self, root: object) -> None:
        self._restorers: list[Callable[[], object]] = []
        seen, waiting = {id(root): root}, [root]
        while waiting:
            value = waiting.pop()
            for each in self._saved(value):
                if type(each) not in SCALARS and id(each) not in seen:
                    seen[id(each)] = each
                    waiting.append(each)

    @torch.no_grad()
    def restore(self) -> None:
        """It may be called any number of times."""
        for restore in self._restorers:
            restore()

    def _saved(self, value: Any) -> list[Any]:
        """Note how to put one value back, and return the values that it leads to."""
        keep = self._restorers.append
        if isinstance(value, FunctionType):
            return [] if is_library(value) else self._variables_of(value)
        if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            if value.flags.writeable and value.size <= _LARGEST_ARRAY:
                keep(partial(np.copyto, value, value.copy()))
        elif isinstance(value, Tensor):
            if _is_tally(value):
                keep(partial(_put_back, value, value.clone()))
        elif isinstance(value, GENERATORS):
            keep(partial(set_generator_state, value, generator_state(value)))
        elif isinstance(value, dict | list | deque | set) and _is_plain_container(value):
            contents = dict(value) if isinstance(value, dict) else list(value)
            keep(partial(_refill, value, contents))
            items = list(contents.values() if isinstance(contents, dict) else contents)
            return items if len(items) <= _LONGEST_ENTERED else []
        elif not is_harmless(value) and not (
            isinstance(value, nn.Module) and is_metric_object(value)
        ):
            kind: Any = type(value)
            inside = list((members(value, is_saved_module=True) or {}).values())
            if isinstance(value, nn.Module):
                inside += value.children()
            elif inside and hasattr(value, "__dict__") and not isinstance(value, partial):
                keep(partial(_refill, vars(value), dict(vars(value))))
            return [*inside, *_class_members(kind)] if is_users(kind) else inside
        return []

    def _variables_of(self, function: FunctionType) -> list[Any]:
        scope = function.__globals__
        used = {name: scope[name] for name in names_in(function.__code__) if name in scope}
        self._restorers.append(partial(scope.update, used))
        found = list(used.values())
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
                self._restorers.append(partial(_rebind, cell, cell.cell_contents))
        return found


def writes_to_files(owner: object, method: Callable[..., Any]) -> bool:
    """Whether a method opens a file or uses an open one. What it writes cannot be taken back."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    if not isinstance(function, FunctionType):
        return False
    names = set(names_in(function.__code__))
    used = [function.__globals__.get(name) for name in names]
    used += [vars(owner).get(name) for name in names]
    used += inspect.getclosurevars(function).nonlocals.values()
    files = [each for each in used if isinstance(each, IOBase) and not each.closed]
    is_open = any(each.writable() and each not in (sys.stdout, sys.stderr) for each in files)
    return is_open or not names.isdisjoint({"open", "writerow", "writerows", "to_csv"})


def _class_members(kind: type) -> Iterator[Any]:
    """Yield the methods and class attributes that the user has written."""
    for base in kind.__mro__:
        if not is_library(base):
            yield from (each for name, each in vars(base).items() if not name.startswith("__"))


def _is_plain_container(value: object) -> bool:
    return type(value).__module__ in ("builtins", "collections")


def _is_tally(tensor: Tensor) -> bool:
    is_free = type(tensor) is Tensor and is_ordinary(tensor) and not tensor.requires_grad
    is_writable = is_free and not tensor.is_inference() and tensor.is_contiguous()
    return is_writable and tensor.numel() <= _LARGEST_ARRAY // 16


def _put_back(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)


def _refill(container: Any, contents: Any) -> None:
    pairs = [(container, contents)]
    if isinstance(container, dict):
        pairs.append((container.values(), contents.values()))
    if len(container) == len(contents) and all(all(map(is_, *pair)) for pair in pairs):
        return  # Unchanged, and so left alone: another thread may be reading it.
    container.clear()
    if isinstance(container, dict):
        for key, each in contents.items():  # A `Counter`'s `update` would add.
            container[key] = each
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _rebind(cell: CellType, value: object) -> None:
    cell.cell_contents = value
