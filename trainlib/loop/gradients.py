"""Arithmetic on one optimizer's gradients. None of it reads a value back from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gradients_of(parameters: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Dense tensors through which the gradients can be measured and scaled, and if any is sparse."""
    found, sparse = [], False
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None:
            if gradient.is_sparse:  # Repeated rows must be summed before they are squared.
                parameter.grad = gradient = gradient.coalesce()
                gradient, sparse = gradient._values(), True
            found.append(gradient)
    return found, sparse


def norm_of(gradients: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    return norm


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """As in `torch.nn.utils.clip_grad_norm_`."""
    return (limit / (norm + 1e-6)).clamp(max=1.0)
