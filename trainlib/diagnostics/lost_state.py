"""Find what a resume would lose, by comparing the attributes of an unbroken and a resumed run."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from trainlib.callback import Callback
from trainlib.diagnostics.samples import GENERATORS, generator_state
from trainlib.estimator import is_metric_object

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

Contents: TypeAlias = list[Any]
"""The numbers, text and tensors in some value."""

_OF_EVERY_MODULE = {*vars(nn.Module()), "_link"}
_OF_EVERY_OPTIMIZER = {"defaults", "state", "param_groups"}
_OPAQUE = (nn.Module, nn.Parameter, Optimizer, Callback, Dataset, DataLoader, type)
_DEEPEST, _MOST_COMPARED = 4, 4096


class Moment(NamedTuple):
    """What a run holds at one point: its state dict, and by name all that is not in one."""

    weights: Contents
    attributes: dict[str, Contents]

    @staticmethod
    def of(trainer: Trainer[Any, Any], callbacks: Sequence[Callback]) -> Moment:
        estimator = trainer.estimator
        named = dict(_attributes_of_modules(estimator))
        for owner in (*trainer.optimizers, *callbacks):
            for name, value in vars(owner).items():
                if not isinstance(owner, Optimizer) or _is_own_attribute(name):
                    named.setdefault(f"{type(owner).__name__}.{name}", []).append(value)
        attributes = {name: list(_contents(value, 0)) for name, value in named.items()}
        return Moment(list(_contents(estimator.state_dict(), 0)), attributes)


def _is_own_attribute(name: str) -> bool:
    return name not in _OF_EVERY_OPTIMIZER and not name.startswith(("_optimizer_", "_opt_"))


def _attributes_of_modules(root: nn.Module) -> Iterator[tuple[str, list[Any]]]:
    saved = root.state_dict().keys()
    metrics = {
        inner for each in root.modules() if is_metric_object(each) for inner in each.modules()
    }
    for path, module in root.named_modules(prefix=type(root).__name__):
        if module is root or module not in metrics:
            for name in vars(module).keys() - _OF_EVERY_MODULE:
                yield f"{path}.{name}", [vars(module)[name]]
            for name, buffer in module.named_buffers(prefix=path, recurse=False):
                if name.partition(".")[2] not in saved:
                    yield name, [buffer]


def _contents(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, _OPAQUE) or is_metric_object(value) or depth > _DEEPEST:
        return
    if isinstance(value, GENERATORS):
        yield str(
            np.asarray(state).tobytes()
            if isinstance(state := generator_state(value), Tensor)
            else state
        )
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        yield from _contents(torch.tensor(np.asarray(value, np.float64)), depth)
    elif isinstance(value, Tensor):
        # One with a graph is an activation that has been kept, and is made anew at each step.
        if value.grad_fn is None and value.layout is torch.strided and not value.is_nested:
            yield from _sampled(value)
    elif value is None or isinstance(value, bool | int | float | str):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque | set):
        yield len(value)
        items = value.values() if isinstance(value, Mapping) else value
        for each, _ in zip(
            () if isinstance(value, set) else items, range(_MOST_COMPARED), strict=False
        ):
            yield from _contents(each, depth + 1)
    elif not (inspect.ismodule(value) or inspect.isroutine(value) or hasattr(value, "find_lr")):
        for each in getattr(value, "__dict__", {}).values():
            yield from _contents(each, depth + 2)


def _sampled(tensor: Tensor) -> Iterator[Any]:
    if not nn.parameter.is_lazy(tensor) and not tensor.is_meta and not tensor.is_quantized:
        flat = tensor.detach().flatten()
        yield tuple(tensor.shape)
        yield flat[:: 1 + len(flat) // _MOST_COMPARED].to("cpu", copy=True)


def _are_alike(one: Contents | None, other: Contents | None, tolerance: float) -> bool:
    if one is None or other is None or len(one) != len(other):
        return one is other
    for a, b in zip(one, other, strict=True):
        if isinstance(a, float) and isinstance(b, float):
            a, b = torch.tensor(a, dtype=torch.float64), torch.tensor(b, dtype=torch.float64)
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            if type(a) is not type(b) or a != b:
                return False
        elif (
            a.dtype != b.dtype
            or a.shape != b.shape
            or not torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        ):
            return False
    return True


class Comparison(NamedTuple):
    """An unbroken run at the break and at its end, and another that is stopped and resumed."""

    at_break: Moment
    at_end: Moment
    stopped: Moment
    resumed: Moment
    resumed_at_end: Moment
    tolerance: float

    def is_repeatable(self) -> bool:
        return _are_alike(self.at_break.weights, self.stopped.weights, self.tolerance)

    def weights_differ(self) -> bool:
        ends = self.at_end.weights, self.resumed_at_end.weights
        return self.is_repeatable() and not _are_alike(*ends, 10 * self.tolerance)

    def lost_attributes(self) -> list[str]:
        """A clock differs between any two runs, and a cache is soon the same again."""

        def differs(name: str, one: Moment, other: Moment) -> bool:
            pair = one.attributes.get(name), other.attributes.get(name)
            return not _are_alike(*pair, self.tolerance)

        not_restored = [
            name
            for name in sorted(self.stopped.attributes)
            if differs(name, self.stopped, self.resumed)
            and not differs(name, self.stopped, self.at_break)
        ]
        lasting = [name for name in not_restored if differs(name, self.at_end, self.resumed_at_end)]
        # A flag such as `is_initialised` is set again, but by then it has done its harm.
        return not_restored if self.weights_differ() else lasting
