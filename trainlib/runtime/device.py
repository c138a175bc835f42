"""Choose a device, and move batches to it."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.tree import children, rebuild


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device asked for, or the best one present. Under torchrun, this process's own."""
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
            index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
        chosen = torch.device(chosen.type, index)
        if index < count:
            return chosen
    raise ValueError(f"device {str(chosen)!r} is not present; this machine has {present}")


class Placement:
    """Where tensors go, and in which memory layout."""

    def __init__(self, device: torch.device, channels_last: bool) -> None:
        self.device = device
        self.channels_last = channels_last

    def module(self, module: nn.Module) -> None:
        module.to(self.device)
        for tensor in module.parameters() if self.channels_last else ():
            if not nn.parameter.is_lazy(tensor) and tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)

    def batch(self, batch: Mapping[str, Any], pin: bool) -> dict[str, Any]:
        return {key: self._moved(value, pin) for key, value in batch.items()}

    def _moved(self, value: Any, pin: bool) -> Any:
        if isinstance(value, Tensor):
            if value.device != self.device:
                if pin and value.is_cpu and not value.is_sparse:
                    value = value.pin_memory()
                # A copy towards the host must block, or it would be read before it arrives.
                value = value.to(self.device, non_blocking=self.device.type == "cuda")
            if self.channels_last and value.ndim == 4:
                value = value.to(memory_format=torch.channels_last)
            return value
        if callable(getattr(value, "to", None)):  # A PackedSequence keeps a part on the host.
            return value.to(self.device)
        contents = children(value)
        if contents is None:
            return value
        return rebuild(value, {key: self._moved(child, pin) for key, child in contents.items()})
