"""Reach the tensors inside any object, such as a graph or a key-value cache."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from trainlib.utils.tree import DEEPEST, children, nesting_error, rebuild

# Never opened. An item may refer to its dataset, which is no part of the batch.
_CLOSED = (str, bytes, int, float, type(None), np.ndarray, type, Dataset, DataLoader)


def attributes(value: Any) -> dict[str, Any]:
    """What an object keeps in its `__dict__` and its slots."""
    if isinstance(value, _CLOSED) or inspect.ismodule(value) or inspect.isroutine(value):
        return {}
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if inspect.ismemberdescriptor(slot):
                    with suppress(AttributeError):  # The slot is empty.
                        found[name] = slot.__get__(value)
    return found


class ObjectMover:
    """Copies one value to `device`, by calling `move` on the leaves in it, at any depth.

    The original is left as it was, and shares with the copy the objects that hold no leaf.
    """

    def __init__(
        self, is_leaf: Callable[[Any], bool], move: Callable[[Any], Any], device: torch.device
    ) -> None:
        self._is_leaf, self._move, self._device = is_leaf, move, device
        self._depth = 0
        # Both are by id, and hold the original so that its id is not used again.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._without_leaves: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _CLOSED):
            return value
        if id(value) not in self._copies:
            if self._depth == DEEPEST:
                raise nesting_error("a batch or an output")
            self._depth += 1
            self._note(value, self._copied(value))
            self._depth -= 1
        return self._copies[id(value)][1]

    def _note(self, value: Any, result: Any) -> None:
        self._copies[id(value)], self._copies[id(result)] = (value, result), (result, result)

    def _copied(self, value: Any) -> Any:
        if self._is_leaf(value):
            return self._move(value)
        if isinstance(value, deque):
            return deque(map(self, value), value.maxlen)
        if not isinstance(value, dict | list | tuple) and self._holds_leaves(attributes(value)):
            result = self._shallow_copy(value)
            self._note(value, result)  # Now, since its parts may refer back to it.
        elif isinstance(value, Mapping | list | tuple):
            result = rebuild(value, {k: self(each) for k, each in (children(value) or {}).items()})
        else:
            return value
        if result is not value:  # The copy of an enum's member is that member.
            self._move_attributes(result)
        return result

    def _shallow_copy(self, value: Any) -> Any:
        try:
            return copy.copy(value)
        except Exception as error:
            raise TypeError(
                f"cannot move the tensors of a {type(value).__name__} to {self._device}, because "
                "it cannot be copied; put them in a dict, a tuple or a dataclass"
            ) from error

    def _move_attributes(self, result: Any) -> None:
        for name, old in attributes(result).items():
            if isinstance(old, torch.device):  # An object may note where its tensors are.
                object.__setattr__(result, name, self._device)
            elif self._holds_leaves(old):
                object.__setattr__(result, name, self(old))

    def _holds_leaves(self, root: Any) -> bool:
        waiting, seen = deque([root]), {}
        while waiting:
            value = waiting.popleft()
            if isinstance(value, _CLOSED) or id(value) in seen or id(value) in self._without_leaves:
                continue
            if self._is_leaf(value):
                return True
            seen[id(value)] = value
            waiting.extend(attributes(value).values())
            if isinstance(value, dict | list | tuple | deque):
                waiting.extend(value.values() if isinstance(value, dict) else value)
        self._without_leaves.update(seen)
        return False
