"""Guards: a quick test that all that a step's Python can read is as it was."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import attrgetter, call, is_, is_not, setitem
from types import CellType
from typing import Any

from torch import Tensor

from trainlib.utils import torch_dispatch
from trainlib.utils.torch_compat import has_gradient_hooks

_SCALARS = (bool, int, float, str)
_SHAPE, _DTYPE, _REQUIRES_GRAD = map(attrgetter, ("shape", "dtype", "requires_grad"))


class _Probes:
    """Functions of one argument, and what they gave. Python's own loops would be too slow."""

    def __init__(self) -> None:
        self.functions: list[Callable[[Any], Any]] = []
        self.arguments: list[Any] = []
        self.results: list[Any] = []

    def add(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self.functions.append(function)
        self.arguments.append(argument)
        self.results.append(result := function(argument))
        return result


class Guards:
    """Watches bindings, containers and the layout of tensors, but not the values in tensors.

    Attributes:
        tensors: Those that are watched.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._same, self._equal = _Probes(), _Probes()
        self._bindings: set[tuple[int, object]] = set()
        self._undo: list[Callable[[], object]] = []
        self._equal.add(call, torch_dispatch.dispatch_settings)

    def hold(self) -> bool:
        same, equal = self._same, self._equal
        try:
            if list(map(call, equal.functions, equal.arguments)) != equal.results:
                return False
            now = list(map(call, same.functions, same.arguments))
        except (RuntimeError, ValueError):  # A tensor has become sparse, or a cell empty.
            return False
        if all(map(is_, now, same.results)):
            return True
        changed = compress(zip(now, same.results, strict=True), map(is_not, now, same.results))
        return all(type(a) is type(b) in _SCALARS and repr(a) == repr(b) for a, b in changed)

    def restore(self) -> None:
        """Put back the attributes, globals, cells and containers, after code that was cut short."""
        for undo in self._undo:
            undo()

    def watch(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Watch for `function(argument)` to give another object, and return the present one."""
        return self._same.add(function, argument)

    def watch_size(self, container: Any) -> None:
        self._equal.add(len, container)

    def watch_name(self, namespace: Mapping[str, Any], name: str, owner: object = None) -> Any:
        """Watch a name, which may be unbound. A class's namespace comes with its `owner`."""
        if (key := (id(owner or namespace), name)) in self._bindings:
            return namespace.get(name)
        self._bindings.add(key)
        if name not in namespace:
            self._same.add(namespace.__contains__, name)
            return None
        value = self._same.add(namespace.get, name)
        self._undo.append(partial(_rebind, namespace, name, value, owner))
        return value

    def watch_cell(self, cell: CellType) -> Any:
        with suppress(ValueError):  # It is empty.
            self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
            return self._same.add(attrgetter("cell_contents"), cell)
        return None

    def watch_contents(self, container: list[Any] | dict[Any, Any] | set[Any]) -> None:
        self.watch_size(container)
        if isinstance(container, list):
            self._undo.append(partial(setitem, container, slice(None), container[:]))
            for index in range(len(container)):
                self._same.add(partial(list.__getitem__, container), index)
            return
        self._undo.append(partial(_refill, container, container.copy()))
        if container:
            self._equal.add(tuple, container)  # The keys, in their order.
        if isinstance(container, dict):
            get = dict.get.__get__(container)
            for key in container:
                self._same.add(get, key)

    def watch_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        for function in (Tensor.data_ptr, Tensor.stride, _SHAPE):
            self._equal.add(function, tensor)
        self._same.add(_DTYPE, tensor)
        if self._same.add(_REQUIRES_GRAD, tensor):
            self._same.add(has_gradient_hooks, tensor)
        if tensor.is_leaf:
            self._undo.append(partial(setattr, tensor, "data", tensor.data))
            self._undo.append(partial(tensor.requires_grad_, tensor.requires_grad))


def _rebind(namespace: Any, name: str, value: object, owner: object) -> None:
    if namespace.get(name) is not value:
        setattr(owner, name, value) if owner else namespace.update({name: value})


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    container.update(contents)
