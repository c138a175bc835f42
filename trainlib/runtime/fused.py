"""Run torch's stock optimizers on their fused kernels, where that is safe."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_DEVICES = {Adam: ("cpu", "cuda"), AdamW: ("cpu", "cuda"), SGD: ("cpu", "cuda"), Adagrad: ("cpu",)}

_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def fuse(optimizer: Optimizer) -> None:
    """Turn `fused` on, unless the optimizer's author has made a choice."""
    devices = _DEVICES.get(type(optimizer), ())
    for group in optimizer.param_groups if devices else ():
        chosen = group.get("fused") is not None or group.get("foreach") is not None
        # With dampening, SGD's first step differs from one on a momentum of zero.
        special = any(group.get(key) for key in ("differentiable", "capturable", "dampening"))
        if not (chosen or special) and all(_fits(p, devices) for p in group["params"]):
            group["fused"] = True


def _fits(parameter: Tensor, devices: Iterable[str]) -> bool:
    if parameter.device.type not in devices or parameter.dtype not in (
        torch.float32,
        torch.float64,
    ):
        return False
    if nn.parameter.is_lazy(parameter):  # Dense once built, and a resume must choose alike.
        return True
    if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
        return False
    return parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)


def laid_out_as(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Fused kernels walk memory in step, and are silently wrong if strides differ."""
    if tensor.shape != parameter.shape or tensor.is_sparse or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


class Stepper:
    """Steps one optimizer. For Adam it calls the kernel directly, which spares a small model
    the Python of `optimizer.step`; the state and the result are the same."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._stock = type(optimizer) in _DEVICES and not _replaced_step(optimizer)

    @property
    def can_skip(self) -> bool:
        """Whether a step can be made to depend on a flag that stays on the device."""
        groups = self._optimizer.param_groups
        return self._stock and all(g["fused"] and not g.get("dampening") for g in groups)

    @property
    def is_bare_adam(self) -> bool:
        """Whether a step is Adam's arithmetic and nothing else."""
        optimizer: Any = self._optimizer
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if hooked or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return False
        if not (self._stock and isinstance(optimizer, Adam)):
            return False
        return all(group["fused"] and not group["amsgrad"] for group in optimizer.param_groups)

    def allow_sparse(self) -> None:
        for group in self._optimizer.param_groups:
            if group.get("fused") and any(_has_sparse_grad(p) for p in group["params"]):
                group["fused"] = None

    def step(self, skip: Tensor | None = None) -> None:
        """Update the parameters, unless `skip` holds 1."""
        optimizer: Any = self._optimizer
        if self.is_bare_adam and self._step_adam(skip):
            return
        if isinstance(optimizer, SGD):
            self._start_momentum()
        if skip is None:
            optimizer.step()
            return
        optimizer.grad_scale, optimizer.found_inf = None, skip
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def _start_momentum(self) -> None:
        # Fused SGD fails when only some parameters have momentum, or its first step is skipped.
        for group in self._optimizer.param_groups:
            if group.get("fused") and group["momentum"] and not group["dampening"]:
                for p in group["params"]:
                    if p.grad is not None and "momentum_buffer" not in self._optimizer.state[p]:
                        self._optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)

    def _step_adam(self, skip: Tensor | None) -> bool:
        """False, with nothing done, if `optimizer.step` has state to create or tensors to sort."""
        work = []
        for group in self._optimizer.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                states = [self._optimizer.state[p] for p in parameters]
                kinds = {(p.dtype, p.device) for p in parameters}
                if not all(states) or len(kinds) > 1 or isinstance(group["lr"], Tensor):
                    return False
                work.append((group, parameters, states))
        for group, parameters, states in work:
            steps = [state["step"] for state in states]
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            with torch.no_grad():
                if steps[0].is_cpu:  # There, a plain 1 is made into a tensor once for each step.
                    torch._foreach_add_(steps, _ONE, alpha=1.0)
                else:
                    torch._foreach_add_(steps, 1)
                kernel(
                    parameters,
                    [p.grad for p in parameters],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=skip,
                )
                if skip is not None:
                    torch._foreach_sub_(steps, [skip] * len(steps))
        return True


def _has_sparse_grad(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse


def _replaced_step(optimizer: Optimizer) -> bool:
    """A scheduler also wraps `step`, but only to note that it was called."""
    own = vars(optimizer).get("step")
    return own is not None and not hasattr(own, "_wrapped_by_lr_sched")
