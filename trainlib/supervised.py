"""The ready-made estimator for `(inputs, labels)` batches."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import ReadOnly, Unpack

from trainlib.attributes.preserve import preserve_module_state
from trainlib.errors import check_callable, nearest
from trainlib.estimator import (
    Estimator,
    EstimatorKwargs,
    Metrics,
    OptimizerKwargs,
    Value,
    is_metric_object,
)
from trainlib.metrics.functions import FunctionResult
from trainlib.metrics.loss_functions import (
    is_elementwise,
    is_mean_over_classes,
    mean_denominator,
    setting,
)
from trainlib.metrics.watch import (
    FIELD,
    OUTPUT,
    TargetError,
    Watch,
    differ_by_unit_axes,
    pairs_all_items,
    unwatched,
)
from trainlib.utils.arguments import overrides
from trainlib.utils.rng import CPU, seeded
from trainlib.utils.torch_compat import new_optimizer
from trainlib.utils.tree import widened


class SupervisedBatch(EstimatorKwargs):
    """The batch type of `Supervised`."""

    # Read-only, so that checkers tell it from a user's type with the same keys, which needs a map.
    inputs: ReadOnly[Any]
    labels: ReadOnly[Any]


class Supervised(Estimator[SupervisedBatch]):
    """Train a plain `nn.Module` on `(inputs, labels)` batches, with no batch map.

    Args:
        model: Called on the inputs.
        loss_fn: `(output, labels)` to the mean loss, or to the sum if it has `reduction="sum"`.
        metrics: Names to functions of `(output, labels)`, or to torchmetrics objects. Each gives
            its value for the whole set.
        optimizer: A class, a factory, or a name in `torch.optim`; Adam by default. It is called
            with the parameters, and with `lr` and `eps` if it takes them. Its own defaults for
            those hold unless `train` gives others.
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
        if isinstance(loss_fn, type) and issubclass(loss_fn, nn.Module):
            raise TypeError(f"loss_fn is a class; pass an instance, {loss_fn.__name__}()")
        self._make_optimizer = optimizer_factory(optimizer or "Adam")
        self._scored: list[tuple[Any, Any]] = []
        self._label_fits: dict[str, tuple[bool, bool]] = {}
        self._metrics: dict[str, Any] = {}
        for name, metric in (metrics or {}).items():
            check_callable(f"metric {name!r}", metric)
            if _takes_labels_first(metric):
                metric = partial(_with_labels_first, metric)
            # A copy of its own, so that an object given twice is not updated twice.
            self._metrics[name] = copy.deepcopy(metric) if hasattr(metric, "compute") else metric
        # Registered so that they follow the model to its device.
        self._metric_modules = nn.ModuleList(
            metric for metric in self._metrics.values() if isinstance(metric, nn.Module)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_label_fits": {}, **state}  # An older pickle lacks it.
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def loss(self, inputs: Any, labels: Any) -> Tensor:
        output = self(inputs)
        if self._metrics and not self.training and self._link.recorded is not None:
            self._scored[:] = [(inputs, output)]  # The trainer calls `metrics` next.
        return self.loss_fn(output, self._fitted_labels("", self.loss_fn, output, labels))

    def metrics(self, inputs: Any, labels: Any) -> Metrics:
        return self._measured(inputs, labels, lambda function, *arguments: function(*arguments))

    def _metric_functions(self) -> Mapping[str, Callable[..., Any]]:
        return {name: each for name, each in self._metrics.items() if not hasattr(each, "compute")}

    def _metrics_in_pass(self, **batch: Any) -> Mapping[str, object]:
        if overrides(self, Supervised, "metrics"):
            return self.metrics(**batch)
        return self._measured(batch["inputs"], batch["labels"], _attempted)

    def _measured(self, inputs: Any, labels: Any, call: Callable[..., Any]) -> dict[str, Any]:
        values = {}
        seen, output = self._scored.pop() if self._scored else (None, None)
        if self._metrics and seen is not inputs:
            output = self(inputs)
        with _without_autocast():
            output = widened(output)
            for name, metric in self._metrics.items():
                fitted = self._fitted_labels(name, metric, output, labels)
                if hasattr(metric, "compute"):
                    metric.update(output, fitted)
                    values[name] = metric
                else:
                    values[name] = call(metric, output, fitted)
        return values

    def _fitted_labels(self, name: str, function: Any, output: Any, labels: Any) -> Any:
        """Labels that match the output one for one, in its shape and dtype if `function` needs it.

        A function of the user's may squeeze the output itself, so it is tried out first.
        """
        if not isinstance(output, Tensor) or not isinstance(labels, Tensor) or output.is_nested:
            return labels
        if output.shape == labels.shape:
            if labels.is_floating_point():
                return labels
        elif output.numel() != labels.numel() or not differ_by_unit_axes(output, labels):
            return labels
        if is_elementwise(function):
            return _fitted(labels, output, True, True)
        case = f"{name} {output.ndim} {labels.ndim} {labels.dtype}"
        if case not in self._label_fits and labels.shape[:1] in ((), (1,)):
            case += " single"  # One item cannot show whether more would be broadcast.
        if case not in self._label_fits and not torch.compiler.is_compiling():
            self._label_fits |= unwatched(partial(_first_fit, case, function, output, labels))
        return _fitted(labels, output, *self._label_fits.get(case, (False, False)))

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizer:
        taken = inspect.signature(self._make_optimizer).parameters
        given = {}
        if "lr" in taken or any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            given["lr"] = kwargs["lr"]
        # Adafactor's eps is a pair, and a partial's keywords are the user's own choice.
        is_preset = "eps" in getattr(self._make_optimizer, "keywords", {})
        if "eps" in taken and not isinstance(taken["eps"].default, tuple) and not is_preset:
            given["eps"] = kwargs.get("eps", taken["eps"].default)
        return new_optimizer(self._make_optimizer, self.parameters(), **given)

    def _default_of(self, name: str) -> object:
        if overrides(self, Supervised, "optimizers"):
            return super()._default_of(name)
        return _own_default(self._make_optimizer, name)

    def _sums_loss(self) -> bool:
        is_sum = setting(self.loss_fn, "reduction") == "sum"
        return is_sum and not overrides(self, Supervised, "loss")

    def _weighs_losses(self) -> bool:
        return is_mean_over_classes(self.loss_fn) and not overrides(self, Supervised, "loss")

    def _loss_weight(self, batch: Mapping[str, Any]) -> float | Tensor | None:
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


def _takes_labels_first(metric: Callable[..., Any]) -> bool:
    """Whether its first parameter is `y_true`, as in scikit-learn and Keras."""
    with suppress(TypeError, ValueError):  # It may have no signature.
        return list(inspect.signature(metric).parameters)[:1] == ["y_true"]
    return False


def _with_labels_first(metric: Callable[[Any, Any], Value], output: Any, labels: Any) -> Value:
    return metric(labels, output)


def _attempted(function: Callable[[Any, Any], Value], output: Any, labels: Any) -> FunctionResult:
    """An AUC warns or raises on a batch of one class, which is no fault of the whole set."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return FunctionResult((output, labels), function(output, labels))
    except TargetError:
        raise
    except Exception as error:
        return FunctionResult((output, labels), error)


def _fitted(labels: Tensor, output: Tensor, reshapes: bool, casts: bool) -> Tensor:
    if casts and not labels.is_floating_point():
        labels = labels.to(torch.promote_types(output.dtype, torch.float32))
    return labels.reshape(output.shape) if reshapes else labels


def _first_fit(
    case: str, function: Any, output: Tensor, labels: Tensor
) -> dict[str, tuple[bool, bool]]:
    """The least change of the labels with which `function` neither raises nor broadcasts."""
    for fit in ((False, False), (True, False), (False, True), (True, True)):
        own_output, own_labels = output.detach().clone(), _fitted(labels, output, *fit).clone()
        watch = Watch()
        watch.mark(own_output, OUTPUT)
        watch.mark(own_labels, FIELD)
        with suppress(Exception), _on_trial(function, output.device) as tried:
            if is_metric_object(result := watch.call(tried, own_output, own_labels)):
                result.reset()
            if any(pairs_all_items(*pair) for pair in combinations(watch.left_torch, 2)):
                continue  # NumPy would broadcast them as well.
            return {case: fit}
    return {}


@contextmanager
def _on_trial(function: Any, device: torch.device) -> Iterator[Callable[..., Any]]:
    """Gives a loss or metric to call in a block that leaves no mark on it."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), seeded(0, device):
        if hasattr(function, "compute"):
            function = copy.deepcopy(function).update
        elif isinstance(function, nn.Module):
            stack.enter_context(preserve_module_state(function))
        yield function


def _own_default(factory: Callable[..., Optimizer], name: str) -> object:
    """What the optimizer takes for a setting that it is not given."""
    taken = inspect.signature(factory).parameters
    if name in taken:
        return taken[name].default
    if any(each.kind is each.VAR_KEYWORD for each in taken.values()):  # It hands them on.
        with suppress(Exception):
            return factory([nn.Parameter(torch.zeros(1, 1))]).defaults.get(name)
    return None


@contextmanager
def _without_autocast() -> Iterator[None]:
    device_types = {"cpu", (torch.accelerator.current_accelerator() or CPU).type}
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, device_types):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def optimizer_factory(optimizer: Callable[..., Optimizer] | str) -> Callable[..., Optimizer]:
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
