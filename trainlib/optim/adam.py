"""Call fused Adam's kernel directly, which spares a small model the Python in `optimizer.step`.

The optimizer's state and the result are the same.
"""

from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from trainlib.optim.fused import align
from trainlib.utils import torch_compat
from trainlib.utils.torch_compat import AdamTensors


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether a step is the arithmetic of fused Adam or AdamW, and nothing else."""
    if type(optimizer) not in (Adam, AdamW) or torch_compat.step_is_customised(optimizer):
        return False
    for group in optimizer.param_groups:  # noqa: SIM110 (a loop is faster, and this runs each step)
        if not group["fused"] or group["amsgrad"]:
            return False
    return True


def adam_tensors(optimizer: Optimizer) -> list[AdamTensors] | None:
    """For each group that has gradients, the kernel's arguments, checked as `make_safe` would.

    None if `optimizer.step` is needed: it may have state to create, or tensors to sort by kind.
    """
    if not is_plain_adam(optimizer):
        return None
    found, states = [], optimizer.state
    for group in optimizer.param_groups:
        rows, is_on_cpu = [], True
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse or not (state := states.get(parameter)):
                return None
            average, square = state["exp_avg"], state["exp_avg_sq"]
            if not (
                parameter.is_contiguous()
                and gradient.is_contiguous()
                and average.is_contiguous()
                and square.is_contiguous()
                and parameter.shape == average.shape == square.shape
            ):
                if not align(parameter, state):
                    return None
                gradient, average, square = parameter.grad, state["exp_avg"], state["exp_avg_sq"]
            rows.append((parameter, gradient, average, square, state["step"]))
            is_on_cpu &= gradient.is_cpu
        # The CPU's kernel takes one tensor after another, and so does not mind mixed dtypes.
        is_mixed = not is_on_cpu and len({(row[1].dtype, row[1].device) for row in rows}) > 1
        if is_mixed or isinstance(group["lr"], Tensor):
            return None
        if rows:
            found.append(AdamTensors(group, *zip(*rows, strict=True)))
    return found
