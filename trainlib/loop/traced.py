"""The tensor work of a step, written so that `torch.compile` captures it as one graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.estimator import Estimator
from trainlib.loop.gradients import clip_factor, norm_of


class AdamGroup(NamedTuple):
    """One parameter group. `numbers` is a tensor, so that a new rate needs no new graph."""

    parameters: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]
    numbers: Tensor  # lr, beta1, beta2, eps, weight decay, clipping limit
    decay: str  # "none", "coupled" or "decoupled"
    maximize: bool
    clips: bool


def traced_step(
    estimator: Estimator[Any],
    arguments: Mapping[str, Any],
    autocast: tuple[str, torch.dtype] | None,
    parameters: Sequence[list[Tensor]],
    factor: Tensor | None,
    adams: Sequence[list[AdamGroup]] | None,
    halted: Tensor | None,
) -> tuple[Any, list[Any]]:
    """The losses and, for each optimizer, its gradients; or with `adams`, its row once updated."""
    if autocast is None:
        result: Any = estimator.loss(**arguments)
    else:
        with torch.autocast(*autocast, cache_enabled=False):
            result = estimator.loss(**arguments)
    if isinstance(result, tuple | list):
        pairs = zip(result, parameters, strict=True)
        found = [_gradients(loss, own, factor) for loss, own in pairs]
        result = losses = [None if loss is None else loss.detach() for loss in result]
    else:
        shared, found = _gradients(result, [p for own in parameters for p in own], factor), []
        for own in parameters:
            found.append(shared[: len(own)])
            shared = shared[len(own) :]
        result = None if result is None else result.detach()
        losses = [result] * len(parameters)
    if adams is None:
        return result, found
    with torch.no_grad():
        return result, [_update(*each, halted) for each in zip(adams, found, losses, strict=True)]


def _gradients(loss: Tensor | None, parameters: list[Tensor], factor: Tensor | None) -> list[Any]:
    if loss is None or not parameters:
        return [None] * len(parameters)
    torch._assert(loss.ndim == 0, "a loss must be a scalar")
    if factor is not None:  # A loss that is not finite must reach other processes' gradients too.
        loss = loss * (factor + loss.detach().float() * 0)
    return list(torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True))


def _update(
    groups: list[AdamGroup], gradients: list[Any], loss: Any, halted: Tensor | None
) -> Tensor | None:
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return None
    norm = norm_of(present)
    row = torch.stack([norm, loss.to(norm.dtype)])
    go = None if halted is None else (norm + loss).isfinite() & (halted == 0)
    for group in groups:
        count = len(group.parameters)
        own, gradients = gradients[:count], gradients[count:]
        factor = clip_factor(norm, group.numbers[5].to(norm.dtype)) if group.clips else None
        for index, gradient in enumerate(own):
            if gradient is not None:
                _adam(group, index, gradient if factor is None else gradient * factor, go)
    return row


def _adam(group: AdamGroup, index: int, gradient: Tensor, go: Tensor | None) -> None:
    """The arithmetic of `torch.optim.Adam`, which the compiler can fuse with what precedes it."""
    lr, beta1, beta2, eps, decay, _ = group.numbers.unbind()
    before = (group.parameters[index], group.means[index], group.squares[index], group.steps[index])
    weight, mean, square, step = before
    kind = weight.dtype
    gradient = -gradient if group.maximize else gradient
    if group.decay == "coupled":
        gradient = gradient + decay.to(kind) * weight
    elif group.decay == "decoupled":
        weight = weight * (1 - lr * decay).to(kind)
    step = step + 1
    mean = mean + (gradient - mean) * (1 - beta1).to(kind)
    square = square * beta2.to(kind) + gradient * gradient * (1 - beta2).to(kind)
    # Stacked, or the compiler would work out the powers again for every element.
    size, correction = torch.stack([lr / (1 - beta1**step), (1 - beta2**step).rsqrt()]).to(kind)
    weight = weight - size * mean / (square.sqrt() * correction + eps.to(kind))
    for old, new in zip(before, (weight, mean, square, step), strict=True):
        old.copy_(new if go is None else torch.where(go, new, old))
