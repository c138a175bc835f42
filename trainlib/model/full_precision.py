"""Give metrics float32 values, whatever precision the model runs in.

A sigmoid in bfloat16 rounds every logit above 6 to 1, and a ranking metric then sees only ties.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from trainlib.metrics.objects import metric_objects_in
from trainlib.model.precision import Precision
from trainlib.utils.tree import HALF_DTYPES, widened


@contextmanager
def metric_updates_widened(estimator: nn.Module, precision: Precision) -> Iterator[None]:
    """A block in which the estimator's metric objects are updated in float32."""
    with ExitStack() as stack:
        if precision.dtype is not None or _has_half_weights(estimator):
            for metric in metric_objects_in(estimator):
                if hasattr(metric, "update") and not _has_half_weights(metric):
                    attributes = getattr(metric, "__dict__", {})
                    if "update" in attributes:
                        stack.callback(attributes.update, update=attributes["update"])
                    else:
                        stack.callback(attributes.pop, "update")
                    attributes["update"] = partial(_update, metric.update, precision.device_type)
        yield


def _update(update: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return update(*widened(args), **widened(kwargs))


@contextmanager
def outputs_widened(estimator: nn.Module) -> Iterator[None]:
    """Under autocast: a block in which `self(x)` and `self.child(x)` give float32.

    Only the outermost call is changed, so `forward` runs as it does in training.
    """
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(module: nn.Module, inputs: Any, output: Any) -> Any:
        nonlocal depth
        depth -= 1
        return None if depth else widened(output)

    with ExitStack() as stack:
        if not _has_half_weights(estimator):  # Such a layer might refuse a float32 input.
            for module in (estimator, *estimator.children()):
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _has_half_weights(module: object) -> bool:
    return isinstance(module, nn.Module) and any(
        p.dtype in HALF_DTYPES for p in module.parameters()
    )
