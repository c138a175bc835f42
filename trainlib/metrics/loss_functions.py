"""What `Supervised` knows of torch's own losses: the shapes they want, and what they average."""

from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

REGRESSION = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.poisson_nll_loss, F.gaussian_nll_loss),
)
ELEMENTWISE = (
    *REGRESSION,
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    *(F.soft_margin_loss, F.hinge_embedding_loss),
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
)
_OVER_CLASSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)

Output: TypeAlias = Literal["logits", "probabilities", "values"]
_LOSSES_OF: dict[Output, tuple[object, ...]] = {
    # NLL takes log probabilities, whose softmax is right too.
    "logits": (*_OVER_CLASSES, F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    "probabilities": (F.binary_cross_entropy, nn.BCELoss),
    "values": (
        *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
        *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    ),
}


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
    return _kind(loss_fn) in ELEMENTWISE


def output_for(loss_fn: object) -> Output | None:
    """Return what the loss takes a model's output for, or None if that is not known."""
    return next((each for each, losses in _LOSSES_OF.items() if _kind(loss_fn) in losses), None)


def is_over_classes(loss_fn: object) -> bool:
    return _kind(loss_fn) in _OVER_CLASSES


def is_mean_over_classes(loss_fn: object) -> bool:
    return is_over_classes(loss_fn) and setting(loss_fn, "reduction", "mean") == "mean"


def mean_denominator(loss_fn: object, labels: object) -> float | Tensor | None:
    """What cross entropy divides by: the class weights of the labels that it does not ignore.

    For labels on a device it is a tensor there. None stands for the number of items, as with
    labels that are probabilities.
    """
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    weights, ignored = setting(loss_fn, "weight"), setting(loss_fn, "ignore_index", -100)
    if weights is None:
        return _count_others(labels, ignored) if labels.is_cpu else (labels != ignored).sum()
    # A label that is out of range is for the loss to complain of.
    classes = labels.long().clamp(0, len(weights) - 1)
    counted: Tensor = weights.to(labels.device)[classes] * (labels != ignored)
    return float(counted.double().sum()) if labels.is_cpu else counted.float().sum()


def _count_others(labels: Tensor, ignored: int) -> int:
    """Runs at every step, where a list is quickest for a few labels and NumPy for many."""
    if labels.ndim == 1 and labels.numel() <= 512:
        values = labels.tolist()
        return len(values) - values.count(ignored)
    return int(np.count_nonzero(labels.numpy() != ignored))
