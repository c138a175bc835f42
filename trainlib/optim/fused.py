"""Run torch's stock optimizers on their fused kernels, where that is safe."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from trainlib.errors import logger
from trainlib.utils import torch_compat
from trainlib.utils.devices import is_one_block

_NO_STATE: dict[str, Any] = {}
_FUSABLE = (Adam, AdamW, SGD, Adagrad)


def fuse(optimizer: Optimizer) -> None:
    """Turn `fused` on in each parameter group, unless the optimizer's author has made a choice."""
    kind = type(optimizer)
    if kind not in _FUSABLE:
        return
    for group in optimizer.param_groups:
        is_chosen = group.get("fused") is not None or group.get("foreach") is not None
        # With dampening, SGD's first step differs from one on a momentum of zero.
        is_special = any(group.get(key) for key in ("differentiable", "capturable", "dampening"))
        if not (is_chosen or is_special) and all(_can_fuse(p, kind) for p in group["params"]):
            group["fused"] = True
            for parameter in filter(optimizer.state.__contains__, group["params"]):
                state = optimizer.state[parameter]
                if isinstance(state.get("step"), Tensor):  # Adagrad makes it early, on the CPU.
                    state["step"] = state["step"].to(parameter.device)


@cache
def _has_kernel(kind: Any, device: torch.device) -> bool:
    """Whether the device has a fused kernel that steps, and that skips a step when told to."""
    if device.type == "cpu":
        return True
    weight = nn.Parameter(torch.ones(1, dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    has_moved = []
    try:
        optimizer = kind([weight], lr=0.1, fused=True)
        for skip in (1.0, 0.0):
            optimizer.grad_scale, optimizer.found_inf = None, weight.new_full((), skip)
            with torch.no_grad():
                inspect.unwrap(kind.step)(optimizer)  # Unwrapped, so that no global hook sees it.
            has_moved.append(weight.item() != 1)
    except (RuntimeError, AssertionError):
        return False
    return has_moved == [False, True]


def _can_fuse(parameter: Tensor, kind: type) -> bool:
    if not _has_kernel(kind, parameter.device):
        return False
    if parameter.dtype not in (torch.float32, torch.float64):
        return False
    if nn.parameter.is_lazy(parameter):  # It is dense once built, and a resume must choose alike.
        return True
    if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
        return False
    return parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)


def make_safe(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Before each fused step, since a hook may have given a parameter or its state another layout.

    The kernels walk through memory, and check nothing. They refuse sparse gradients.
    """
    states = optimizer.state
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            group["fused"] = None
            return
        is_usual, size = parameter.is_contiguous() and gradient.is_contiguous(), parameter.shape
        for name, value in states.get(parameter, _NO_STATE).items():
            if name != "step" and isinstance(value, Tensor):
                is_usual = is_usual and value.is_contiguous() and value.shape == size
        if not is_usual and not align(parameter, states.get(parameter, {})):
            logger.info(
                "%s steps without its fused kernel from here on, because a parameter is now a "
                "slice of another tensor, or has changed its shape",
                type(optimizer).__name__,
            )
            group["fused"] = None
            return


def align(parameter: Tensor, state: dict[str, Any]) -> bool:
    """Give the gradient and the state the parameter's strides. False if that cannot be done."""
    tensors = {k: v for k, v in state.items() if k != "step" and isinstance(v, Tensor)}
    has_changed_shape = any(each.shape != parameter.shape for each in tensors.values())
    if has_changed_shape or not is_one_block(parameter):
        return False
    assert parameter.grad is not None
    parameter.grad = with_strides_of(parameter, parameter.grad)
    state.update({name: with_strides_of(parameter, each) for name, each in tensors.items()})
    return True


def with_strides_of(parameter: Tensor, tensor: Tensor) -> Tensor:
    """Fused kernels assume that a parameter, its gradient and its state have the same strides."""
    if tensor.shape != parameter.shape or tensor.is_sparse or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


def can_skip_on(device: torch.device, optimizer: Optimizer) -> bool:
    """Whether a step can be made to depend on a flag that stays on `device`."""
    kind = type(optimizer)
    if kind not in _FUSABLE or torch_compat.step_is_replaced(optimizer):
        return False
    for group in optimizer.param_groups:
        if not group["fused"] or group.get("dampening"):
            return False
        if any(parameter.device != device for parameter in group["params"]):
            return False
    return _has_kernel(kind, device)


def step_optimizer(optimizer: Any, skip: Tensor | None) -> None:
    """`optimizer.step()`, unless `skip` holds 1."""
    if isinstance(optimizer, SGD):
        _start_momentum(optimizer)
    if skip is None:
        optimizer.step()
        return
    optimizer.grad_scale, optimizer.found_inf = None, skip  # As `torch.amp.GradScaler` does.
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def _start_momentum(optimizer: SGD) -> None:
    """Fused SGD fails when only some parameters have momentum, or its first step is skipped."""
    for group in optimizer.param_groups:
        if group.get("fused") and group["momentum"] and not group["dampening"]:
            for p in group["params"]:
                if p.grad is not None and "momentum_buffer" not in optimizer.state[p]:
                    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
