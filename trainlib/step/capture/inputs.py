"""The memory from which a captured step reads its batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainlib.step.capture.tracing import NotCapturable
from trainlib.step.protocol import StepInput
from trainlib.utils.arguments import Arguments
from trainlib.utils.devices import is_one_block
from trainlib.utils.torch_dispatch import is_plain_cpu_tensor
from trainlib.utils.tree import map_tensors

_ALIGNMENT = 64  # BLAS may round otherwise at another.
_SCALARS = (type(None), bool, int, float, str)


def layout_of(step_input: StepInput, loss: Arguments, tensors: list[Tensor]) -> list[Any] | None:
    """Give all that `loss` can see of a step's batch but its tensors, which are added to a list.

    It is None for a step whose loss is scaled, left out or watched.
    """
    microbatches, total_weight = step_input
    if len(microbatches) != 1:
        return None
    (batch,) = microbatches
    is_whole = batch.weight == total_weight > 0 and batch.items != 0
    if not is_whole or batch.watch is not None or batch.exact_weight is not None:
        return None
    layout: list[Any] = []
    _flatten(loss.pick(batch.kwargs), tensors, layout)
    return layout


def _flatten(batch: Any, tensors: list[Tensor], layout: list[Any]) -> None:
    kind = type(batch)
    if kind is dict or kind is tuple or kind is list:
        layout += kind, tuple(batch) if kind is dict else len(batch)
        for each in batch.values() if kind is dict else batch:
            if type(each) is Tensor and each.layout is torch.strided and not each.is_nested:
                tensors.append(each)
                layout += each.shape, each.dtype, each.stride(), each.data_ptr() % _ALIGNMENT
                layout += each.requires_grad, each.is_cpu
            else:
                _flatten(each, tensors, layout)
    else:
        layout += (kind, repr(batch)) if kind in _SCALARS else (object(),)  # Equal to nothing.


def aliases_of(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the same memory in new containers and tensors, which a `loss` is free to change."""
    aliases: Mapping[str, Any] = map_tensors(_alias, batch)
    return aliases


def _alias(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def refuse_if_reshaped(before: Mapping[str, Any], tensors: list[Tensor]) -> None:
    """A batch's tensors may be the user's own, and serve again in the next epoch."""
    earlier: list[Tensor] = []
    _flatten(before, earlier, [])
    for old, new in zip(earlier, tensors, strict=True):
        if not old.is_set_to(new):
            raise NotCapturable("it changes its batch in place")


class BatchBuffers:
    """A copy of a batch, whose tensors are laid out in memory as that batch's are.

    Attributes:
        tensors: Those in `batch`, in the order of `layout_of`.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.batch: Mapping[str, Any] = map_tensors(_copy_with_layout, batch)
        self.tensors: list[Tensor] = []
        _flatten(self.batch, self.tensors, [])

    def fill(self, tensors: list[Tensor]) -> None:
        for buffer, tensor in zip(self.tensors, tensors, strict=True):
            buffer.copy_(tensor)


def _copy_with_layout(tensor: Tensor) -> Tensor:
    overlaps = 0 in tensor.stride() and not is_one_block(tensor)
    if tensor.requires_grad or not is_plain_cpu_tensor(tensor) or overlaps:
        raise NotCapturable("its batch holds a tensor that cannot be copied")
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.new_empty(offset + max(span, 0))
    return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)
