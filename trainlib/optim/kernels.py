"""Call the fused kernels of Adam and SGD directly, which spares the Python in `optimizer.step`.

The optimizer's state and the result are the same.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from trainlib.optim.fused import align
from trainlib.utils import torch_compat
from trainlib.utils.torch_compat import KernelTensors

_ADAM_STATE = ("exp_avg", "exp_avg_sq")


def has_direct_kernel(optimizer: Optimizer) -> bool:
    """Whether a step is the arithmetic of fused Adam, AdamW or SGD, and nothing else."""
    if type(optimizer) not in (Adam, AdamW, SGD) or torch_compat.step_is_customised(optimizer):
        return False
    for group in optimizer.param_groups:
        if not group["fused"] or group.get("amsgrad") or group.get("dampening"):
            return False
    return True


def is_plain_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) is not SGD and has_direct_kernel(optimizer)


def _moments_of(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    if type(optimizer) is not SGD:
        return _ADAM_STATE
    return ("momentum_buffer",) if group["momentum"] else ()


def start_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
    """Give a parameter the state that its optimizer's first step would start from."""
    for name in _moments_of(optimizer, group):
        state = optimizer.state[parameter]
        if not state and type(optimizer) is not SGD:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        if state.get(name) is None:
            state[name] = torch.zeros_like(parameter)


def kernel_tensors(optimizer: Optimizer, may_start: bool = False) -> list[KernelTensors] | None:
    """For each group that has gradients, the kernel's arguments, checked as `make_safe` would.

    None if `optimizer.step` is needed, or if there is state to create and not `may_start`.
    """
    if not has_direct_kernel(optimizer):
        return None
    found, states = [], optimizer.state
    for group in optimizer.param_groups:
        rows, is_on_cpu, names = [], True, _moments_of(optimizer, group)
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                return None
            if may_start:
                start_state(optimizer, group, parameter)
            state = states.get(parameter, {})
            is_usual, shape = (
                parameter.is_contiguous() and gradient.is_contiguous(),
                parameter.shape,
            )
            for name in names:
                if (moment := state.get(name)) is None:
                    return None
                is_usual = is_usual and moment.is_contiguous() and moment.shape == shape
            if not is_usual and not align(parameter, state):
                return None
            rows.append((parameter, parameter.grad, state.get("step"), *map(state.get, names)))
            is_on_cpu &= gradient.is_cpu
        # The CPU's kernel takes one tensor after another, and so does not mind mixed dtypes.
        is_mixed = not is_on_cpu and len({(row[1].dtype, row[1].device) for row in rows}) > 1
        if is_mixed or isinstance(group["lr"], Tensor):
            return None
        if rows:
            parameters, gradients, steps, *moments = zip(*rows, strict=True)
            found.append(KernelTensors(group, parameters, gradients, steps, moments))
    return found
