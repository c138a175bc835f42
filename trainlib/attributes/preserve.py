"""Put a module back as it was, after work that must leave no mark on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainlib.estimator import is_metric_object
from trainlib.utils import torch_compat

# Larger tensors that do not train are masks, tables and frozen weights, and costly to copy.
_LARGEST_COPIED = 2**16
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


class ModuleBackup:
    """What running a module can change: its attributes, its buffers, and its lazy layers.

    Small frozen parameters count as buffers, since people keep statistics in them. Lists and other
    objects that are changed in place are not covered, and neither are metric objects.
    """

    @torch.no_grad()
    def __init__(self, root: nn.Module, parameters: Iterable[Tensor] = ()) -> None:
        """The values of `parameters` are copied as well."""
        self._modules: list[tuple[nn.Module, type, dict[str, Any], dict[str, Any]]] = []
        tensors = dict.fromkeys(parameters)
        metrics = (each for each in root.modules() if each is not root and is_metric_object(each))
        left_out = {module for metric in metrics for module in metric.modules()}
        for module in root.modules():
            if module in left_out:
                continue
            attributes = dict(vars(module))
            if not isinstance(module, torch.jit.ScriptModule):
                tables = {name: attributes[name].copy() for name in _TABLES if name in attributes}
                self._modules.append((module, type(module), attributes, tables))
            others = [each for each in attributes.values() if isinstance(each, Tensor)]
            others += module.parameters(recurse=False)
            tensors |= dict.fromkeys(filter(_may_hold_state, others))
            tensors |= dict.fromkeys(module.buffers(recurse=False))
        self._lazy: list[tuple[Any, type, Tensor]] = [
            (each, type(each), each.data) for each in tensors if is_lazy(each)
        ]
        self._values = [(each, each.data, each.clone()) for each in tensors if _is_dense(each)]

    @torch.no_grad()
    def restore(self) -> None:
        for module, kind, attributes, tables in self._modules:
            if type(module) is not kind:  # A lazy layer changes its class when it is built.
                object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
            for name, contents in tables.items():  # In place, because hooks' handles hold them.
                attributes[name].clear()
                attributes[name].update(contents)
        for tensor, kind, data in self._lazy:
            if not is_lazy(tensor):
                tensor.grad, tensor.data, tensor.__class__ = None, data, kind
        for tensor, data, value in self._values:
            tensor.data = data
            _put_back(tensor, value)


def _may_hold_state(tensor: Tensor) -> bool:
    return is_lazy(tensor) or (not tensor.requires_grad and tensor.numel() <= _LARGEST_COPIED)


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.is_leaf and not tensor.is_inference() and not tensor.is_meta


def _put_back(tensor: Tensor, value: Tensor) -> None:
    # An expanded tensor cannot be written to, and so has not been.
    if 0 not in tensor.stride() or tensor.is_contiguous():
        tensor.copy_(value)


@contextmanager
def preserve_module_state(root: nn.Module, parameters: Iterable[Tensor] = ()) -> Iterator[None]:
    backup = ModuleBackup(root, parameters)
    try:
        yield
    finally:
        backup.restore()


class BufferBackup:
    """The small buffers alone, such as BatchNorm's. It is cheap enough to save at every step."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._tables: list[tuple[Any, list[tuple[str, Tensor | None]]]] = []
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._kinds: list[object] = []
        self._with_lazy_layers: ModuleBackup | None = None

    def save(self) -> None:
        tables = torch_compat.buffer_tables(self._root)  # Anew, since a hook may add a buffer.
        if tables or self._tables:
            self._tables = [(table, list(table.items())) for table in tables]
            self._copy([b for _, items in self._tables for _, b in items if b is not None])

    @torch.no_grad()
    def _copy(self, buffers: list[Tensor]) -> None:
        self._with_lazy_layers = ModuleBackup(self._root) if any(map(is_lazy, buffers)) else None
        self._buffers = [b for b in buffers if not is_lazy(b) and b.numel() <= _LARGEST_COPIED]
        kinds: list[object] = [(buffer.shape, buffer.dtype) for buffer in self._buffers]
        if kinds != self._kinds:
            self._copies, self._kinds = [buffer.clone() for buffer in self._buffers], kinds
            return
        # A GPU copies a list in one kernel only if it is all of one dtype.
        for dtype in {buffer.dtype for buffer in self._buffers}:
            chosen = [buffer.dtype is dtype for buffer in self._buffers]
            targets, sources = compress(self._copies, chosen), compress(self._buffers, chosen)
            torch_compat.foreach_copy_(list(targets), list(sources))

    @torch.no_grad()
    def restore(self) -> None:
        if self._with_lazy_layers is not None:
            self._with_lazy_layers.restore()
        for table, items in self._tables:
            for name, buffer in items:
                table[name] = buffer
        for buffer, value in zip(self._buffers, self._copies, strict=True):
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            elif buffer.layout is not torch.strided:
                buffer.copy_(value)
            elif not buffer.is_inference():
                _put_back(buffer, value)
