"""Notice probabilities that are given to a loss which expects logits, for `check`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LOG_SOFTMAX = (F.log_softmax, torch.log_softmax, Tensor.log_softmax)
# The nodes of autograd that only move, pick or cast values.
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Index"),
    *("Permute", "Transpose", "ToCopy", "Clone", "Alias"),
)


def misplaced_activation(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """Return what is wrong with this call of a torch function, if it is such a mistake."""
    scores = args[0] if args else None
    if not isinstance(scores, Tensor) or not scores.requires_grad or scores.is_nested:
        return None
    if func is F.binary_cross_entropy_with_logits and _is_from_sigmoid(scores):
        return (
            "Binary cross entropy with logits gets the output of a sigmoid, and applies one again, "
            "so it can never predict less than 0.5; remove the sigmoid before the loss."
        )
    axis: int | None = int(scores.ndim > 1)
    if func in _LOG_SOFTMAX:
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
    if func in (F.cross_entropy, *_LOG_SOFTMAX) and _are_probabilities(scores, axis):
        return (
            f"{func.__name__} gets probabilities, as from a softmax, and applies a softmax again, "
            "which flattens the gradients; give it the logits."
        )
    # Without a reduction, it is also a way to pick each label's probability, as in a focal loss.
    if func is F.nll_loss and kwargs["reduction"] != "none" and _are_probabilities(scores, axis):
        return "nll_loss gets probabilities, and expects their logarithms; use log_softmax."
    return None


def _are_probabilities(scores: Tensor, axis: int | None) -> bool:
    """Judge by the values, so that a softmax counts however it is computed or reshaped."""
    if axis is None or not scores.numel() or not 0 <= scores.min() < scores.max():
        return False
    return bool((scores.sum(axis) - 1).abs().max() < max(1e-4, 2 * torch.finfo(scores.dtype).eps))


def _is_from_sigmoid(scores: Tensor) -> bool:
    node = scores.grad_fn
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("SigmoidBackward")
