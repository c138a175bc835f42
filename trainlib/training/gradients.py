"""Arithmetic on one optimizer's gradients. None of it reads a value back from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gradients_of(parameters: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Dense tensors through which to measure and scale the gradients, and if any is sparse."""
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
    if torch.compiler.is_compiling():  # In this form the compiler can fuse it.
        return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    return norm


def clip_factor(norm: Tensor, limit: float | Tensor) -> Tensor:
    """As in `torch.nn.utils.clip_grad_norm_`."""
    return (limit / (norm + 1e-6)).clamp(max=1.0)
