"""What a device can do. The rest of trainlib asks here, and does not go by a device's name."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from trainlib.errors import logger

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@cache
def has_streams(device: torch.device) -> bool:
    """Whether copies to it can be queued behind its work, from pinned memory."""
    return device.type not in ("cpu", "meta") and hasattr(torch.get_device_module(device), "Stream")


def reads_are_free(device: torch.device) -> bool:
    """Whether Python gets a tensor's numbers without waiting for the device."""
    return device.type == "cpu"


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def bf16_support(device: torch.device) -> str:
    """One of "native", "emulated" and "none". A device that does not tell is taken to have it."""
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if is_supported is None or is_supported(including_emulation=False):
        return "native"
    return "emulated" if is_supported() else "none"


def described(device: torch.device) -> str:
    """Such as "cuda:0 (NVIDIA H100)"."""
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(device) if get_name is None else f"{device} ({get_name(device)})"


def peak_memory_mib(device: torch.device) -> float | None:
    get_peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return None if get_peak is None else get_peak(device) / 2**20


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """A block in which `.cuda()`, new streams and custom kernels go to `device`."""
    is_only_one = device.type == "cpu" or torch.accelerator.device_count() == 1
    return nullcontext() if is_only_one else torch.accelerator.device_index(device.index)


def moved(tensor: Tensor, device: torch.device, pin: bool = False) -> Tensor:
    """`tensor.to(device)`, without waiting for the device, and in a dtype that the device has."""
    if tensor.dtype in _NARROWER and not has_float64(device):
        _note_narrowing(device.type)
        tensor = tensor.to(_NARROWER[tensor.dtype])
    # A copy towards the host must block, or it would be read before it arrives.
    if not has_streams(device):
        return tensor.to(device)
    if pin and tensor.is_cpu and is_dense(tensor):
        # torch cannot pin elements that overlap, as those of `expand` and `unfold` do.
        tensor = (tensor if is_one_block(tensor) else tensor.contiguous()).pin_memory()
    return tensor.to(device, non_blocking=True)


def together(tensors: Sequence[Tensor], device: torch.device | None = None) -> list[Tensor]:
    """All on one device: by default an accelerator that any is on, so that nothing is read back.

    torch lets a scalar on the CPU take part in arithmetic on a device, but not in `stack`.
    """
    if device is None:
        device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
    return [each if each.device == device else moved(each, device) for each in tensors]


@cache
def _note_narrowing(device_type: str) -> None:
    logger.info("%s has no float64, so such tensors arrive there as float32", device_type)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_one_block(tensor: Tensor) -> bool:
    """Whether its elements fill one block of memory, in whatever order, and each has its own."""
    if tensor.is_contiguous():
        return True
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()
