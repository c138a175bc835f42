"""The ready-made estimator for `(inputs, labels)` batches."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import ReadOnly, Unpack

from trainlib.arguments import overrides
from trainlib.errors import check_callable, logger, nearest
from trainlib.estimator import Estimator, EstimatorKwargs, Metrics, OptimizerKwargs, Value
from trainlib.loss_functions import (
    BroadcastWatch,
    differ_by_last_axis,
    is_elementwise,
    is_mean_over_classes,
    mean_denominator,
    setting,
)
from trainlib.rng import CPU
from trainlib.tree import widened

T = TypeVar("T")


class SupervisedBatch(EstimatorKwargs):
    """The batch type of `Supervised`."""

    # Read-only, so that checkers tell it from a user's type with the same keys, which needs a map.
    inputs: ReadOnly[Any]
    labels: ReadOnly[Any]


class Supervised(Estimator[SupervisedBatch]):
    """Train a plain `nn.Module` on `(inputs, labels)` batches, with no batch map.

    Args:
        model: Called on the inputs.
        loss_fn: `(output, labels)` to the mean loss.
        metrics: Names to functions of `(output, labels)`, or to torchmetrics objects.
        optimizer: A class, a factory, or a name in `torch.optim`; Adam by default. It is called
            with the parameters, and with `lr` and `eps` if it takes them. A rate that a factory
            or a `partial` has is used unless `train` gives one.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        metrics: Mapping[str, Callable[[Any, Any], Value]] | None = None,
        optimizer: Callable[..., Optimizer] | str | None = None,
    ) -> None:
        super().__init__()
        check_callable("loss_fn", loss_fn)
        if setting(loss_fn, "reduction") == "sum":
            logger.warning(
                "loss_fn has reduction='sum', so the reported loss, and gradients that are "
                "accumulated or shared by ranks, depend on the batch size; use 'mean'"
            )
        self.model = model
        self.loss_fn = loss_fn
        self._make_optimizer = _optimizer_factory(optimizer or "Adam")
        self._scored: list[tuple[Any, Any]] = []
        self._watched: set[str] = set()
        self._metrics: dict[str, Any] = {}
        for name, metric in (metrics or {}).items():
            check_callable(f"metric {name!r}", metric)
            # A copy of its own, so that an object given twice is not updated twice.
            self._metrics[name] = copy.deepcopy(metric) if hasattr(metric, "compute") else metric
        # Registered so that they follow the model to its device.
        self._metric_modules = nn.ModuleList(
            metric for metric in self._metrics.values() if isinstance(metric, nn.Module)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_watched": set(), **state}  # An older pickle lacks it.
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def loss(self, inputs: Any, labels: Any) -> Tensor:
        output = self(inputs)
        if self._metrics and not self.training and self._link.recorded is not None:
            self._scored[:] = [(inputs, output)]  # The trainer calls `metrics` next.
        if not differ_by_last_axis(output, labels):
            return self.loss_fn(output, labels)
        if is_elementwise(self.loss_fn):
            return self.loss_fn(output, labels.reshape(output.shape))
        return self._call_watched("loss_fn", self.loss_fn, output, labels)

    def metrics(self, inputs: Any, labels: Any) -> Metrics:
        values = {}
        seen, output = self._scored.pop() if self._scored else (None, None)
        if self._metrics and seen is not inputs:
            output = self(inputs)
        with _without_autocast():
            output = widened(output)
            for name, metric in self._metrics.items():
                is_object = hasattr(metric, "compute")
                function = metric.update if is_object else metric
                result = self._call_watched(f"the metric {name!r}", function, output, labels)
                values[name] = metric if is_object else result
        return values

    def _call_watched(
        self, name: str, function: Callable[[Any, Any], T], output: Any, labels: Any
    ) -> T:
        """`function(output, labels)`. The first time that it could, see whether it broadcasts."""
        may_broadcast = differ_by_last_axis(output, labels) and labels.numel() > 1
        if not may_broadcast or torch.compiler.is_compiling() or name in self._watched:
            return function(output, labels)
        self._watched.add(name)
        with BroadcastWatch() as watch:
            result = function(output, labels)
        if watch.has_seen:
            logger.warning(
                "%s pairs every output with every label, because the shapes %s and %s broadcast; "
                "give both one shape",
                *(name, tuple(output.shape), tuple(labels.shape)),
            )
        return result

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizer:
        taken = inspect.signature(self._make_optimizer).parameters
        given = {}
        if "lr" in taken or any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            given["lr"] = kwargs["lr"]
        # Adafactor's eps is a pair, and a partial's keywords are the user's own choice.
        is_preset = "eps" in getattr(self._make_optimizer, "keywords", {})
        if "eps" in taken and not isinstance(taken["eps"].default, tuple) and not is_preset:
            given["eps"] = kwargs.get("eps", taken["eps"].default)
        return self._make_optimizer(self.parameters(), **given)

    def _default_lr(self) -> object:
        factory = self._make_optimizer
        if overrides(self, Supervised, "optimizers"):
            return super()._default_lr()
        if inspect.isfunction(factory):  # A class's default is not the user's choice.
            return getattr(inspect.signature(factory).parameters.get("lr"), "default", None)
        return getattr(factory, "keywords", {}).get("lr")

    def _weighs_losses(self) -> bool:
        return is_mean_over_classes(self.loss_fn) and not overrides(self, Supervised, "loss")

    def _loss_weight(self, batch: Mapping[str, Any]) -> float | None:
        return mean_denominator(self.loss_fn, batch.get("labels"))

    def _measures(self) -> bool:
        own = any(overrides(self, Supervised, name) for name in ("metrics", "epoch_write"))
        return own or bool(self._metrics)

    def _as_kwargs(self, batch: Any) -> Any:
        if type(batch) is tuple and len(batch) == 2:  # The usual cases, and `match` is slow.
            return {"inputs": batch[0], "labels": batch[1]}
        if type(batch) is tuple and len(batch) == 1:
            return {"inputs": batch[0]}
        match batch:
            case tuple((inputs, labels)) | list((inputs, labels)):
                return {"inputs": inputs, "labels": labels}
            case tuple((inputs,)) | list((inputs,)) | (Tensor() as inputs):
                return {"inputs": inputs}
        return batch


@contextmanager
def _without_autocast() -> Iterator[None]:
    device_types = {"cpu", (torch.accelerator.current_accelerator() or CPU).type}
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, device_types):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _optimizer_factory(optimizer: Callable[..., Optimizer] | str) -> Callable[..., Optimizer]:
    if not isinstance(optimizer, str):
        check_callable("optimizer", optimizer)
        return optimizer
    known = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and Optimizer in kind.__mro__[1:]
    }
    if optimizer.lower() not in known:
        raise ValueError(f"torch.optim has no {optimizer!r}; {nearest(optimizer.lower(), known)}")
    return known[optimizer.lower()]
