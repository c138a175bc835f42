"""Guard all that a step's Python can read, or refuse the step.

Python code does the same twice if it starts from the same state and calls nothing that has a state
of its own. From the estimator, this follows every name that the traced code uses. What it finds
must be plain data, tensors, Python code, or C code that is known to be pure: anything else, such
as a clock, a file, an iterator or a generator of random numbers, is refused.
"""

import builtins
import re
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, call
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.estimator import Link
from trainlib.step.capture.guards import Guards
from trainlib.step.capture.tracing import CodeTrace, NotCapturable, role_of, with_nested
from trainlib.utils import torch_dispatch
from trainlib.utils.torch_compat import has_gradient_hooks

MOST_OBJECTS = 20_000

_CONSTANTS = (
    *(NoneType, type(...), bool, int, float, complex, str, bytes, range, slice, np.ufunc),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_CONTAINERS = (tuple, frozenset, list, set, dict, OrderedDict, torch.Size)
_PURE_TYPES = frozenset(
    (*_CONSTANTS, *_CONTAINERS, object, SimpleNamespace, partial, np.float32, np.float64)
) | {super, enumerate, zip, map, filter, reversed, type}
_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in """abs all any callable divmod getattr hasattr isinstance issubclass iter len max
    min next pow round sorted sum""".split()  # noqa: SIM905
)
_PLAIN_DUNDERS = {"__class__", "__name__", "__qualname__", "__init__", "__new__", "__call__"}
_UNGUARDED = {"tolist", "numpy", "data_ptr", "untyped_storage", "register_hook"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_DUNDER = re.compile(r"__\w+__")
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


def guards_for(root: nn.Module, trace: CodeTrace) -> Guards:
    """Guard what the traced code can reach from `root`, or raise `NotCapturable`."""
    return _Walk(trace).guard(root)


class _Walk:
    """Visits each reachable object once."""

    def __init__(self, trace: CodeTrace) -> None:
        self._trace, self._guards = trace, Guards()
        self._names_in = trace.names()
        self._own_names = set[str]().union(*(each.attributes for each in self._names_in.values()))
        if "__setattr__" in self._own_names:
            raise NotCapturable("it sets an attribute")
        for name in self._own_names - _PLAIN_DUNDERS:
            if _DUNDER.fullmatch(name) or name in _UNGUARDED:
                raise NotCapturable(f"it uses {name}")
        self._names = self._own_names.union(*(code.co_names for code in trace.trusted))
        self._names |= {"loss", *_MODULE_TABLES, *(code.co_name for code in trace.trusted)}
        self._computes_names = any(
            each.globals & {"getattr", "hasattr"} for each in self._names_in.values()
        )
        self._unreached = set(self._names_in)

    def guard(self, root: nn.Module) -> Guards:
        pending: list[Any] = [root]
        seen: dict[int, object] = {}
        while pending:
            value = pending.pop()
            if type(value) not in _CONSTANTS and id(value) not in seen:
                seen[id(value)] = value
                pending += self._parts_of(value)
            if len(seen) + len(pending) > MOST_OBJECTS:
                raise NotCapturable("it can reach too many objects")
        for code in self._unreached:
            raise NotCapturable(f"{code.co_qualname} runs, and it is not known from where")
        self._watch_trusted_globals()
        return self._guards

    def _parts_of(self, value: Any) -> Iterator[Any]:
        """Watch an object, and yield those that the code can get from it."""
        kind = type(value)
        if kind is FunctionType:
            yield from self._parts_of_function(value)
        elif isinstance(value, ModuleType):
            yield from self._parts_of_module(value)
        elif isinstance(value, type):
            yield from self._parts_of_class(value)
        elif kind is MethodType:
            yield from (value.__self__, value.__func__)
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield from (value.fget, value.fset)
        elif kind is weakref.ref:
            yield self._guards.watch(call, value)
        elif kind is BuiltinFunctionType:
            yield _owner_of_pure(value)
        elif isinstance(value, Tensor):
            yield from self._parts_of_tensor(value)
        elif not _is_pure_descriptor(value) and not isinstance(value, np.number | PurePath):
            yield from self._parts_of_instance(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        code, guards = function.__code__, self._guards
        if code in self._trace.framework:
            raise NotCapturable(f"it calls trainlib's {code.co_qualname}")
        yield from self._named(vars(function), self._own_names)
        if code in self._names_in:
            for name in _FUNCTION_PARTS:
                part = guards.watch(attrgetter(name), function)
                yield None if part is code else part
            yield from map(guards.watch_cell, function.__closure__ or ())
            for inner in with_nested(code):
                self._unreached.discard(inner)
                for name in self._names_in[inner].globals if inner in self._names_in else ():
                    value = guards.watch_name(function.__globals__, name)
                    yield value if name in function.__globals__ else vars(builtins).get(name)
        elif code in self._trace.trusted:  # A decorator of torch's may hold the user's function.
            cells = (cell.cell_contents for cell in function.__closure__ or ())
            yield from (each for each in cells if _is_users_callable(each))

    def _parts_of_module(self, module: ModuleType) -> Iterator[Any]:
        if self._computes_names and module.__name__.partition(".")[0] not in ("torch", "math"):
            raise NotCapturable(f"it may take any attribute of {module.__name__}")
        return self._named(vars(module), self._own_names)

    def _parts_of_class(self, kind: type) -> Iterator[Any]:
        if _is_pure_class(kind) or issubclass(kind, BaseException):
            return
        namespace, is_trusted = vars(kind), role_of(str(kind.__module__)) == "trusted"
        is_in_c = type(namespace.get("__new__")) is BuiltinFunctionType
        if is_in_c or kind.__module__ == "builtins" or namespace.get("__slots__"):
            raise NotCapturable(f"it uses a {kind.__name__}")
        yield from kind.__bases__
        if role_of(str(type(kind).__module__)) != "trusted":
            yield type(kind)
        self._guards.watch_size(namespace)  # It may gain a method that it has inherited so far.
        for name, value in namespace.items():
            if _DUNDER.fullmatch(name):  # Python calls these without naming them.
                is_used = callable(value) and (name in self._names or not is_trusted)
            else:
                is_used = name in self._names or (self._computes_names and not is_trusted)
            if is_used and name not in ("_abc_impl", "_batch_type"):
                yield self._guards.watch_name(namespace, name, kind)

    def _parts_of_tensor(self, tensor: Tensor) -> Iterator[Any]:
        if not torch_dispatch.is_plain_cpu_tensor(tensor):
            raise NotCapturable(f"it uses a {type(tensor).__name__} that is not dense on the CPU")
        if has_gradient_hooks(tensor):
            raise NotCapturable("a parameter has a gradient hook")
        self._guards.watch_tensor(tensor)
        return self._named(vars(tensor), self._own_names)

    def _parts_of_instance(self, value: Any) -> Iterator[Any]:
        if type(value) not in _CONTAINERS:
            yield self._guards.watch(type, value)
        if isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        if isinstance(value, _CONTAINERS):
            if len(value) > MOST_OBJECTS:
                raise NotCapturable("it can reach too many objects")
            if isinstance(value, list | dict | set):
                self._guards.watch_contents(value)
            yield from chain(value, value.values() if isinstance(value, dict) else ())
        if type(value) not in _CONTAINERS and hasattr(value, "__dict__"):
            namespace = self._guards.watch(vars, value)
            takes_all = self._computes_names and not isinstance(value, Link)
            yield from self._named(namespace, set(namespace) if takes_all else self._names)

    def _named(self, namespace: dict[str, Any], names: set[str]) -> Iterator[Any]:
        self._guards.watch_size(namespace)  # A new name may hide another, or be asked for.
        return (self._guards.watch_name(namespace, name) for name in names & namespace.keys())

    def _watch_trusted_globals(self) -> None:
        """Global hooks are kept in these, and a script may replace a function of torch's."""
        guards = self._guards
        for code, namespace in self._trace.trusted.items():
            for name in namespace.keys() & code.co_names:
                value = guards.watch_name(namespace, name)
                if isinstance(value, dict):
                    guards.watch_size(value)
                elif isinstance(value, ModuleType):
                    for inner in vars(value).keys() & code.co_names:
                        guards.watch_name(vars(value), inner)
        for name in self._own_names & set(dir(Tensor)):
            guards.watch_name(vars(Tensor), name, Tensor)


def _is_users_callable(value: object) -> bool:
    is_function = isinstance(value, FunctionType | MethodType | partial)
    return is_function or isinstance(value, nn.Module)


def _owner_of_pure(function: BuiltinFunctionType) -> object:
    """Return the object whose method a C function is, or None if it is a pure function."""
    owner = function.__self__
    if owner is not None and not isinstance(owner, ModuleType):
        return owner
    is_math = function.__module__ == "math"
    if is_math or function in _PURE_BUILTINS or torch_dispatch.is_stateless_c_function(function):
        return None
    raise NotCapturable(f"it calls {function.__qualname__}")


def _is_pure_descriptor(value: object) -> bool:
    """Whether it is a method of a pure type or of tensors, or a field of a named tuple."""
    owner = getattr(value, "__objclass__", None) if type(value).__module__ == "builtins" else None
    return (owner is not None and _is_pure_class(owner)) or type(value).__name__ == "_tuplegetter"


def _is_pure_class(kind: type) -> bool:
    is_torchs = issubclass(Tensor, kind) or torch_dispatch.is_stateless_c_class(kind)
    return is_torchs or kind in _PURE_TYPES
