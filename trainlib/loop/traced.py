"""The tensor work of a step, written so that `torch.compile` captures it as one graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
        return result, found
    return result, [_update(*each, halted) for each in zip(adams, found, losses, strict=True)]


def _in_turn(
    turns: Iterator[Any],
    autocast: tuple[str, torch.dtype] | None,
    parameters: Sequence[list[Tensor]],
    adams: Sequence[list[AdamGroup]],
    halted: Tensor | None,
) -> tuple[Any, list[Any]]:
    losses, rows = [], []
    for own, groups in zip(parameters, adams, strict=True):
        loss = _under(autocast, lambda: next(turns))
        losses.append(_detached(loss))
        rows.append(_update(groups, _gradients(loss, own, None), losses[-1], halted))
    assert not _under(autocast, lambda: list(turns)), "more losses than optimizers"
    return losses, rows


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
