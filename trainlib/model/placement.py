"""Choose a device, and move batches to it."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainlib.model.batch_objects import ObjectMover
from trainlib.utils.devices import is_dense, moved
from trainlib.utils.tree import CHECKED_DEPTH, check_nesting, children, rebuild


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device asked for, or the best one present. Under torchrun, this rank's own."""
    best = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if best else 0
    present = ", ".join(["cpu", *(f"{best}:{index}" for index in range(count))])
    try:
        chosen = torch.device(device if device is not None else best or "cpu")
    except RuntimeError:
        raise ValueError(f"{device!r} is not a device; this machine has {present}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if best is not None and chosen.type == best.type:
        index: int | None = chosen.index
        if index is None:
            index = _own_index(count)
        chosen = torch.device(chosen.type, index)
        if index < count:
            return chosen
    raise ValueError(f"device {str(chosen)!r} is not present; this machine has {present}")


def _own_index(count: int) -> int:
    """Which of the `count` visible devices is this process's."""
    if count == 1:  # A scheduler may show each task its own device alone.
        return 0
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    current = torch.accelerator.current_device_index()
    if current == 0 and dist.is_available() and dist.is_initialized():  # No device has been set.
        return int(os.environ.get("SLURM_LOCALID", dist.get_rank() % count))
    return current


def weights_to_channels_last(module: nn.Module) -> None:
    for tensor in module.parameters():
        if not nn.parameter.is_lazy(tensor) and tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def to_device(
    value: Any, device: torch.device, channels_last: bool, pin: bool, depth: int = 0
) -> Any:
    """A batch, or a part of one, with its tensors on `device`."""
    if isinstance(value, Tensor):
        if value.device != device:
            value = moved(value, device, pin)
        if channels_last and value.ndim == 4 and is_dense(value):
            value = value.to(memory_format=torch.channels_last)
        return value
    if _has_to(value):  # A PackedSequence keeps a part on the host.
        result = value.to(device)
        return value if result is None else result  # It may work in place.
    contents = children(value)
    if contents is not None:
        if depth == CHECKED_DEPTH:
            check_nesting(value, "the batch")
        parts = {
            key: to_device(each, device, channels_last, pin, depth + 1)
            for key, each in contents.items()
        }
        return rebuild(value, parts)
    if isinstance(value, str | int | float) or device.type == "cpu":
        return value
    move = partial(to_device, device=device, channels_last=channels_last, pin=pin)
    return ObjectMover(_has_to, move, device)(value)


def _has_to(value: Any) -> bool:
    return callable(getattr(value, "to", None))
