"""The tensor work of a step, written so that `torch.compile` captures it as one graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.estimator import Estimator
from trainlib.model.losses import IndexedLoss, checked_loss, classify_losses
from trainlib.step.eager import clip_factor, zero_if_uncounted

OWN_BACKWARD = "loss calls backward() itself"


class AdamGroup(NamedTuple):
    """An Adam parameter group. `numbers` is a tensor, so that a new rate needs no new graph.

    Its parameters are not here, since dynamo checks in Python that a tensor given twice is one.
    """

    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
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
    loss_factor: Tensor | None,
    adams: Sequence[list[AdamGroup]] | None,
    skip: Tensor | None,
    count: Tensor | None,
) -> tuple[list[IndexedLoss], list[Any], list[Any]]:
    """Gives the losses, each optimizer's gradients and, if it has updated `adams`, their stats.

    After an update only gradients on the CPU are given, since a device would have to copy them.

    `skip` is the non-finite guard's flag, or None to apply the updates unchecked. `count` is the
    micro-batch's `exact_weight`.
    """
    result = _under(autocast, lambda: estimator.loss(**arguments))
    if count is not None:
        result = zero_if_uncounted(result, count)
    ready, later = classify_losses(result, lambda: len(parameters))
    if adams is not None:
        _refuse_own_backward(parameters)
    if later is not None:
        assert adams is not None, "a loss that yields needs its updates in the graph"
        return _yielded_in_order(later, autocast, parameters, adams, skip)
    if ready[0][0] is None:  # One loss for all the optimizers, and so one backward pass.
        flat = _gradients(ready[0][1], [p for own in parameters for p in own], loss_factor)
        gradients = []
        for own in parameters:
            gradients.append(flat[: len(own)])
            flat = flat[len(own) :]
    else:
        gradients = [
            _gradients(loss, parameters[i], loss_factor) for i, (_, loss) in enumerate(ready)
        ]
    losses = [(index, _detached(loss)) for index, loss in ready]
    if adams is None:
        return losses, gradients, []
    stats = [
        _update(groups, parameters[i], gradients[i], losses[i if len(losses) > 1 else 0][1], skip)
        for i, groups in enumerate(adams)
    ]
    return losses, _on_cpu(gradients), stats


def _yielded_in_order(
    generator: Iterator[Any],
    autocast: tuple[str, torch.dtype] | None,
    parameters: Sequence[list[Tensor]],
    adams: Sequence[list[AdamGroup]],
    skip: Tensor | None,
) -> tuple[list[IndexedLoss], list[Any], list[Any]]:
    losses: list[IndexedLoss] = []
    gradients, stats = [], []
    for index, groups in enumerate(adams):
        loss = checked_loss(_under(autocast, lambda: next(generator)))
        _refuse_own_backward(parameters)
        losses.append((index, _detached(loss)))
        gradients.append(_gradients(loss, parameters[index], None))
        stats.append(_update(groups, parameters[index], gradients[-1], losses[-1][1], skip))
    assert not _under(autocast, lambda: list(generator)), "more losses than optimizers"
    return losses, _on_cpu(gradients), stats


def _on_cpu(gradients: list[list[Any]]) -> list[Any]:
    return [each for own in gradients for each in own if each is not None and each.is_cpu]


def _refuse_own_backward(parameters: Sequence[list[Tensor]]) -> None:
    """The graph's update does not read `.grad`. Raising here ends the capture before it runs."""
    if any(parameter.grad is not None for own in parameters for parameter in own):
        raise RuntimeError(OWN_BACKWARD)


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
    if factor is not None:  # A loss that is not finite must reach other ranks' gradients too.
        loss = loss * (factor + loss.detach().float() * 0)
    return list(torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True))


@torch.no_grad()
def _update(
    groups: list[AdamGroup],
    parameters: list[Tensor],
    gradients: list[Any],
    loss: Any,
    skip: Tensor | None,
) -> Tensor | None:
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return None
    # In this form the compiler can fuse the norm.
    norm = torch.stack([gradient.square().sum() for gradient in present]).sum().sqrt()
    stats = torch.stack([norm, loss.to(norm.dtype)])
    one = torch.ones_like(norm)
    applies = one if skip is None else one * ((norm + loss).isfinite() & (skip == 0))
    start = 0
    for group in groups:
        factor = clip_factor(norm, group.numbers[5].to(norm.dtype)) if group.clips else one
        factor = -factor if group.maximize else factor
        for index in range(len(group.steps)):
            if (gradient := gradients[start + index]) is not None:
                _adam(group, index, parameters[start + index], gradient, factor, applies)
        start += len(group.steps)
    return stats


def _adam(
    group: AdamGroup,
    index: int,
    parameter: Tensor,
    gradient: Tensor,
    factor: Tensor,
    applies: Tensor,
) -> None:
    """The arithmetic of `torch.optim.Adam` on `factor * gradient`, applied if `applies` is 1."""
    lr, beta1, beta2, eps, decay, _ = group.numbers.unbind()
    before = parameter, group.exp_avgs[index], group.exp_avg_sqs[index], group.steps[index]
    weight, exp_avg, exp_avg_sq, step = before
    step = step + 1
    decay = 1 - lr * decay if group.decay == "decoupled" else decay
    size, correction = lr / (1 - beta1**step), (1 - beta2**step).rsqrt()
    # Stacked, or the compiler would work each of these out again for every element.
    scalars = [size, correction, 1 - beta1, 1 - beta2, eps, decay, factor, applies]
    stacked = torch.stack([scalar.to(weight.dtype) for scalar in scalars])
    size, correction, lerp1, lerp2, eps, decay, factor, applies = stacked.unbind()
    gradient = gradient * factor
    if group.decay == "coupled":
        gradient = gradient + decay * weight
    elif group.decay == "decoupled":
        weight = weight * decay
    exp_avg = exp_avg + (gradient - exp_avg) * lerp1
    exp_avg_sq = exp_avg_sq + (gradient * gradient - exp_avg_sq) * lerp2
    weight = weight - size * exp_avg / (exp_avg_sq.sqrt() * correction + eps)
    for old, new in zip(before, (weight, exp_avg, exp_avg_sq, step), strict=True):
        old.copy_(torch.where(applies > 0, new, old))
