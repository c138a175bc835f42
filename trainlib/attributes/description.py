"""Describe models and functions by what decides their results, alike in every process.

Descriptions leave out what differs between two runs of one script, such as paths and times.
"""

import dis
import hashlib
import inspect
import sys
import sysconfig
import zlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, lru_cache, partial
from numbers import Real
from types import CodeType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from trainlib.estimator import is_metric_object
from trainlib.utils.torch_compat import batch_norm_base, uncompiled_name

_DEEPEST, _LONGEST_LIST = 5, 32
_LARGEST_SETTING = 1e9  # A larger number is a time or an id.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_NAMESPACES = (Namespace, SimpleNamespace)
_ONLY_REPORT = ("metrics", "epoch_write", "extra_repr", "__repr__")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Description:
    """Collects the settings and the code of some objects.

    Attributes:
        settings: By path, numbers, short words, and the names of classes and functions.
        code: By path, a hash of each of the user's functions. It has no comments or line numbers,
            but it differs between versions of Python.
    """

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.code: dict[str, str] = {}
        self._seen: set[int] = set()

    def add_model(self, root: nn.Module, prefix: str = "") -> None:
        modules = [pair for pair in _modules(root) if id(pair[1]) not in self._seen]
        self._seen.update(id(module) for _, module in modules)
        for name, module in modules:
            path = prefix + name
            if (kind := kind_of(module)).__module__.startswith("torch.nn.modules"):
                self.settings[path] = "" if kind is batch_norm_base() else module.extra_repr()
            else:
                self._add_object(path, module, depth=1)
            for key, parameter in module.named_parameters(recurse=False):
                self.settings[f"{path}.{key} trains"] = str(parameter.requires_grad)

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        if value is None or depth > _DEEPEST:
            return
        if isinstance(value, str | Enum):
            if not isinstance(value, str) or (value.isidentifier() and "device" not in path):
                self.settings[path] = str(value)
        elif isinstance(value, Real):
            with suppress(OverflowError):  # No float holds it.
                if not abs(float(value)) > _LARGEST_SETTING:
                    self.settings[path] = repr(float(value))
        elif isinstance(value, Tensor):
            if "weight" in path.rpartition(".")[2].rpartition(" ")[2] and _is_weighting(value):
                self.settings[path] = _summary(value)
        elif isinstance(value, list | tuple | dict):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            for key, each in pairs if len(value) <= _LONGEST_LIST else ():
                if isinstance(key, int | str):
                    self.add(f"{path}[{key}]", each, depth + 1)
        elif isinstance(value, partial):
            self.add(path, [value.func, value.args, value.keywords], depth)
        elif inspect.isroutine(value) or inspect.isclass(value):
            self._add_function(path, value, depth)
        elif is_metric_object(value) or id(value) in self._seen:
            return
        elif isinstance(value, nn.Module):
            self.settings[f"{path} layers"] = f"{kind_of(value).__name__} {layers_of(value)}"
            self.add_model(value, f"{path}.")
        elif callable(value) or is_dataclass(value) or isinstance(value, _NAMESPACES):
            self._seen.add(id(value))
            self.settings[path] = type(value).__name__ if is_library(type(value)) else ""
            self._add_object(path, value, depth + 1)

    def _add_object(self, path: str, value: object, depth: int) -> None:
        is_foreign = is_library(kind_of(value))
        for name, each in getattr(value, "__dict__", {}).items():
            is_private = name.startswith("_") and is_foreign and not callable(each)
            if name not in _MODULE_INTERNALS and not is_private and "fsdp" not in name:
                self.add(f"{path}.{name}", each, depth)
        for kind in type(value).__mro__:
            if not is_library(kind) and id(kind) not in self._seen:
                self._seen.add(id(kind))
                for name, method in vars(kind).items():
                    if inspect.isfunction(method) and name not in _ONLY_REPORT:
                        self._add_function(f"{path}.{name}", method, depth)

    def _add_function(self, path: str, given: Any, depth: int) -> None:
        function = inspect.unwrap(getattr(given, "__func__", given))
        if (getattr(function, "__module__", None) or "").startswith("trainlib.distributed"):
            return  # A strategy has put it there.
        if not inspect.isfunction(function) or is_library(function):
            self.settings[path] = getattr(function, "__name__", "")
            return
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        code = function.__code__
        self.code[path] = _hash_of(code)
        self.add(f"{path} defaults", [function.__defaults__, function.__kwdefaults__], depth)
        used = {name: function.__globals__.get(name) for name in names_in(code)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                used[name] = cell.cell_contents
        for name, value in used.items():
            # Lists and objects that a function uses are mostly its records, and no settings.
            if isinstance(value, Real | Tensor) or (callable(value) and not inspect.isclass(value)):
                self.add(f"{path} uses {name}", value, depth + 1)


def layers_of(root: nn.Module) -> str:
    """Return a line for each submodule of torch's or of a library's, with its path and class."""
    kinds = ((path, kind_of(module)) for path, module in _modules(root) if path)
    lines = [f"{path} {kind.__name__}" for path, kind in kinds if is_library(kind)]
    for path, module in _modules(root):
        functions = {k: v for k, v in vars(module).items() if inspect.isroutine(v)}
        names = {k: v.__name__ for k, v in functions.items() if _is_activation(k, v)}
        lines += [f"{path}.{key} {name}".lstrip(".") for key, name in names.items()]
        # These are in the state dict, so a resume would put the old ones back.
        for key, buffer in module.named_buffers(recurse=False):
            if _weighs_loss(module, key) and _is_weighting(buffer):
                lines.append(f"{path}.{key} {_summary(buffer)}".lstrip("."))
    return "\n".join(lines)


def _weighs_loss(module: nn.Module, name: str) -> bool:
    is_loss = type(module).__name__.endswith("Loss")
    return "weight" in name and (is_loss or name.startswith(("class", "pos", "loss", "label")))


def _is_weighting(tensor: Tensor) -> bool:
    """Whether it may hold a weight for each class or item, and is no layer's."""
    return (
        type(tensor) is Tensor and tensor.ndim <= 1 and not (tensor.requires_grad or tensor.is_meta)
    )


def _summary(tensor: Tensor) -> str:
    """Return its first values, and a hash of all. They are rounded, so that no cast matters."""
    values = tensor.flatten().bfloat16().float().cpu()
    shown = ",".join(f"{each:.3g}" for each in values[:4].tolist())
    more = f",...{zlib.crc32(values.numpy().tobytes()):08x}" if len(values) > 4 else ""
    return f"[{shown}{more}]"


def kind_of(value: object) -> type:
    """Return the class that the script gave it, whatever building or sharding has made of that."""
    if isinstance(value, batch_norm_base()):
        return batch_norm_base()
    wrappers = ("torch.distributed", "torch.nn.utils.parametrize")
    kind = next(each for each in type(value).__mro__ if not each.__module__.startswith(wrappers))
    return getattr(kind, "cls_to_become", None) or kind


def _is_activation(name: str, function: Any) -> bool:
    return "loss" not in name and (getattr(function, "__module__", "") or "").startswith("torch")


def _modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield all that take part in training: no metric objects, and no wrappers of torch.compile."""
    metrics = (each for each in root.modules() if each is not root and is_metric_object(each))
    left_out = {inner for metric in metrics for inner in metric.modules()}
    for path, module in root.named_modules():
        if module not in left_out and not type(module).__module__.startswith("torch._dynamo"):
            yield uncompiled_name(path), module


def is_library(value: Any) -> bool:
    return _is_library_module(getattr(value, "__module__", None) or "builtins")


@cache
def _is_library_module(name: str) -> bool:
    if name.partition(".")[0] in ("trainlib", "torch", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_LIBRARIES)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


@lru_cache(1024)
def _hash_of(code: CodeType) -> str:
    """Return a hash of the instructions, with each constant in place of its number."""
    steps = []
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            steps.append(_hash_of(each.argval))
        elif isinstance(each.argval, frozenset):
            steps.append(repr(sorted(map(repr, each.argval))))
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            argument = None if each.opcode in dis.hasjrel else each.arg
            if each.opcode in dis.hasname:
                argument = each.argval
            elif each.opcode in dis.hasconst and each.arg is not None:
                argument = code.co_consts[each.arg]
            steps.append(f"{each.opname} {argument!r}")
    return hashlib.blake2b("\n".join(steps).encode(errors="replace"), digest_size=8).hexdigest()
