"""Under FSDP, a process with no items still runs `loss`, on a batch that must count for nothing."""

from collections.abc import Callable
from typing import Any

from trainlib.training.losses import Caller
from trainlib.training.wholeset import is_metric
from trainlib.tree import leaves, private_copy


def muted(caller: Caller) -> Caller:
    """A caller that drops what is recorded, and undoes updates of torchmetrics objects."""
    estimator, link = caller.estimator, caller.estimator._link

    def through(function: Callable[[], Any]) -> Any:
        modules: list[Any] = list(estimator.modules())
        metrics = [module for module in modules if hasattr(module, "_reductions")]
        states = [private_copy(metric.metric_state) for metric in metrics]
        dropped: list[tuple[str, Any]] = []
        kept, link.recorded = link.recorded, dropped
        try:
            result = caller.through(function)
        finally:
            link.recorded = kept
            for metric, state in zip(metrics, states, strict=True):
                for field, value in state.items():
                    setattr(metric, field, value)
        for name, value in dropped:
            if any(is_metric(each) and id(each) not in map(id, modules) for each in leaves(value)):
                raise ValueError(
                    f"strategy='fsdp' cannot record the metric {name!r} unless it is a submodule; "
                    "keep it in an attribute of the estimator, or in an nn.ModuleDict"
                )
        return result

    return Caller(estimator, caller.precision, through)
