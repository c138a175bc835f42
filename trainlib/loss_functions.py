"""What `Supervised` knows of torch's own losses: the shapes they want, and what they average."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    *(F.soft_margin_loss, F.hinge_embedding_loss),
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
_OVER_CLASSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)


def _kind(loss_fn: object) -> object:
    if isinstance(loss_fn, partial):
        return loss_fn.func
    return type(loss_fn) if isinstance(loss_fn, nn.Module) else loss_fn


def setting(loss_fn: object, name: str, default: Any = None) -> Any:
    """A setting of a loss module, or a keyword of a `partial`."""
    if isinstance(loss_fn, partial):
        return loss_fn.keywords.get(name, default)
    return getattr(loss_fn, name, default)


def is_elementwise(loss_fn: object) -> bool:
    return _kind(loss_fn) in _ELEMENTWISE


def differ_by_last_axis(one: object, other: object) -> bool:
    """Whether these are tensors such as `(N, 1)` and `(N,)`, which broadcast to `(N, N)`."""
    if not isinstance(one, Tensor) or not isinstance(other, Tensor) or one.numel() != other.numel():
        return False
    return one.shape == (*other.shape, 1) or other.shape == (*one.shape, 1)


def is_mean_over_classes(loss_fn: object) -> bool:
    return _kind(loss_fn) in _OVER_CLASSES and setting(loss_fn, "reduction", "mean") == "mean"


def mean_denominator(loss_fn: object, labels: object) -> float | None:
    """What cross entropy divides by: the class weights of the labels that it does not ignore.

    None stands for the number of items, as with labels that are probabilities.
    """
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    weights, ignored = setting(loss_fn, "weight"), setting(loss_fn, "ignore_index", -100)
    if weights is None and labels.is_cpu:
        return _count_others(labels, ignored)
    if weights is None:  # Reading the device at every step is too dear for the plainest case.
        return None if labels.ndim == 1 and ignored == -100 else float((labels != ignored).sum())
    # A label that is out of range is for the loss to complain of.
    classes = labels.long().clamp(0, len(weights) - 1)
    counted = weights.to(labels.device)[classes] * (labels != ignored)
    return float(counted.cpu().double().sum())  # Not every device has float64.


def _count_others(labels: Tensor, ignored: int) -> int:
    """Runs at every step, where a list is quickest for a few labels and NumPy for many."""
    if labels.ndim == 1 and labels.numel() <= 512:
        values = labels.tolist()
        return len(values) - values.count(ignored)
    return int(np.count_nonzero(labels.numpy() != ignored))


class BroadcastWatch(TorchFunctionMode):
    """Notes whether code pairs every row of an `(N, 1)` tensor with every one of an `(N,)`."""

    def __init__(self) -> None:
        self.has_seen = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.has_seen |= broadcasts(func, args, result)
        return result


def broadcasts(func: Callable[..., Any], args: Sequence[Any], result: object) -> bool:
    """Whether this call of torch's has set an `(N, 1)` tensor against an `(N,)`."""
    if len(args) < 2 or not differ_by_last_axis(*args[:2]) or args[0].numel() <= 1:
        return False
    is_square = isinstance(result, Tensor) and result.numel() > args[0].numel()
    return is_square or func in (*_ELEMENTWISE, torch.broadcast_tensors)
