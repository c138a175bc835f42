"""The ready-made estimator for `(inputs, labels)` batches."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from trainlib.arguments import overrides
from trainlib.errors import check_callable, nearest
from trainlib.estimator import Estimator, EstimatorKwargs, Metrics, OptimizerKwargs, Value


class SupervisedBatch(EstimatorKwargs):
    """The batch type of `Supervised`."""

    inputs: Any
    labels: Any


class Supervised(Estimator[SupervisedBatch]):
    """Train a plain `nn.Module` on `(inputs, labels)` batches, with no batch map.

    Args:
        model: Called on the inputs.
        loss_fn: `(output, labels)` to the mean loss.
        metrics: Names to functions of `(output, labels)`, or to torchmetrics objects.
        optimizer: A class, a factory, or a name in `torch.optim`; Adam by default. It is called
            with the parameters, `lr`, and `eps` if it names one.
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
        self.model = model
        self.loss_fn = loss_fn
        self._make_optimizer = _optimizer_factory(optimizer or "Adam")
        self._scored: list[tuple[Any, Any]] = []
        self._metrics: dict[str, Any] = {}
        for name, metric in (metrics or {}).items():
            check_callable(f"metric {name!r}", metric)
            # A copy of its own, so that an object given twice is not updated twice.
            self._metrics[name] = copy.deepcopy(metric) if hasattr(metric, "compute") else metric
        # Registered so that they follow the model to its device.
        self._metric_modules = nn.ModuleList(
            metric for metric in self._metrics.values() if isinstance(metric, nn.Module)
        )

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def loss(self, inputs: Any, labels: Any) -> Tensor:
        output = self(inputs)
        if self._metrics and not self.training and self._link.recorded is not None:
            self._scored[:] = [(inputs, output)]  # The trainer calls `metrics` next.
        return self.loss_fn(output, labels)

    def metrics(self, inputs: Any, labels: Any) -> Metrics:
        values = {}
        seen, output = self._scored.pop() if self._scored else (None, None)
        if self._metrics and seen is not inputs:
            output = self(inputs)
        for name, metric in self._metrics.items():
            if hasattr(metric, "compute"):
                metric.update(output, labels)
                values[name] = metric
            else:
                values[name] = metric(output, labels)
        return values

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizer:
        eps = inspect.signature(self._make_optimizer).parameters.get("eps")
        # Adafactor's eps is a pair, and a partial's keywords are the user's own choice.
        preset = getattr(self._make_optimizer, "keywords", {})
        if eps is None or isinstance(eps.default, tuple) or "eps" in preset:
            return self._make_optimizer(self.parameters(), lr=kwargs["lr"])
        return self._make_optimizer(self.parameters(), **kwargs)

    def _measures(self) -> bool:
        own = any(overrides(self, Supervised, name) for name in ("metrics", "epoch_write"))
        return own or bool(self._metrics)

    def _as_kwargs(self, batch: Any) -> Any:
        match batch:
            case tuple((inputs, labels)) | list((inputs, labels)):
                return {"inputs": inputs, "labels": labels}
            case tuple((inputs,)) | list((inputs,)) | (Tensor() as inputs):
                return {"inputs": inputs}
        return batch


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
