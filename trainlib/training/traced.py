"""The tensor work of a step, written so that `torch.compile` captures it as one graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.estimator import Estimator
from trainlib.training.gradients import clip_factor, norm_of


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
) -> tuple[Any, list[Any], list[Any]]:
    """The losses, each optimizer's gradients and, if `adams` are given to update, its row."""
    result: Any = _under(autocast, lambda: estimator.loss(**arguments))
    if isinstance(result, tuple | list):
        pairs = zip(result, parameters, strict=True)
        found = [_gradients(loss, own, factor) for loss, own in pairs]
        result = losses = [_detached(loss) for loss in result]
    elif result is None or isinstance(result, Tensor):
        shared, found = _gradients(result, [p for own in parameters for p in own], factor), []
        for own in parameters:
            found.append(shared[: len(own)])
            shared = shared[len(own) :]
        result = _detached(result)
        losses = [result] * len(parameters)
    else:
        assert adams is not None, "a loss that yields needs its updates in the graph"
        return _in_turn(result, autocast, parameters, adams, halted)
    if adams is None:
        return result, found, []
    rows = [_update(*each, halted) for each in zip(adams, found, losses, strict=True)]
    return result, found, rows


def _in_turn(
    turns: Iterator[Any],
    autocast: tuple[str, torch.dtype] | None,
    parameters: Sequence[list[Tensor]],
    adams: Sequence[list[AdamGroup]],
    halted: Tensor | None,
) -> tuple[Any, list[Any], list[Any]]:
    losses, found, rows = [], [], []
    for own, groups in zip(parameters, adams, strict=True):
        loss = _under(autocast, lambda: next(turns))
        losses.append(_detached(loss))
        found.append(_gradients(loss, own, None))
        rows.append(_update(groups, found[-1], losses[-1], halted))
    assert not _under(autocast, lambda: list(turns)), "more losses than optimizers"
    return losses, found, rows


def _under(autocast: tuple[str, torch.dtype] | None, function: Callable[[], Any]) -> Any:
    if autocast is None:
        return function()
    with torch.autocast(*autocast, cache_enabled=False):
        return function()


def _detached(loss: Tensor | None) -> Tensor | None:
    return None if loss is None else loss.detach().clone()  # It may be a weight, about to move.


def _gradients(loss: Tensor | None, parameters: list[Tensor], factor: Tensor | None) -> list[Any]:
    if loss is None or not parameters:
        return [None] * len(parameters)
    torch._assert(loss.ndim == 0, "a loss must be a scalar")
    if factor is not None:  # A loss that is not finite must reach other processes' gradients too.
        loss = loss * (factor + loss.detach().float() * 0)
    return list(torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True))


@torch.no_grad()
def _update(
    groups: list[AdamGroup], gradients: list[Any], loss: Any, halted: Tensor | None
) -> Tensor | None:
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return None
    norm = norm_of(present)
    row = torch.stack([norm, loss.to(norm.dtype)])
    one = torch.ones_like(norm)
    go = one if halted is None else one * ((norm + loss).isfinite() & (halted == 0))
    for group in groups:
        count = len(group.parameters)
        own, gradients = gradients[:count], gradients[count:]
        factor = clip_factor(norm, group.numbers[5].to(norm.dtype)) if group.clips else one
        for index, gradient in enumerate(own):
            if gradient is not None:
                _adam(group, index, gradient, -factor if group.maximize else factor, go)
    return row


def _adam(group: AdamGroup, index: int, gradient: Tensor, factor: Tensor, go: Tensor) -> None:
    """The arithmetic of `torch.optim.Adam` on `factor * gradient`, applied if `go` is 1."""
    lr, beta1, beta2, eps, decay, _ = group.numbers.unbind()
    before = (group.parameters[index], group.means[index], group.squares[index], group.steps[index])
    weight, mean, square, step = before
    step = step + 1
    decay = 1 - lr * decay if group.decay == "decoupled" else decay
    size, correction = lr / (1 - beta1**step), (1 - beta2**step).rsqrt()
    # Stacked, or the compiler would work each of these out again for every element.
    scalars = [size, correction, 1 - beta1, 1 - beta2, eps, decay, factor, go]
    stacked = torch.stack([scalar.to(weight.dtype) for scalar in scalars])
    size, correction, pull1, pull2, eps, decay, factor, go = stacked.unbind()
    gradient = gradient * factor
    if group.decay == "coupled":
        gradient = gradient + decay * weight
    elif group.decay == "decoupled":
        weight = weight * decay
    mean = mean + (gradient - mean) * pull1
    square = square + (gradient * gradient - square) * pull2
    weight = weight - size * mean / (square.sqrt() * correction + eps)
    for old, new in zip(before, (weight, mean, square, step), strict=True):
        old.copy_(torch.where(go > 0, new, old))
