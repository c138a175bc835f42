"""Mixed precision: autocast, and the loss scale that fp16 needs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from trainlib.errors import check_choice, logger
from trainlib.utils.devices import bf16_support

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "bf16-true": None}


class Precision:
    """The dtype that autocast uses on a device. `dtype` is None if autocast is off.

    Attributes:
        keeps_masters: Whether weights in half precision are stepped through float32 values.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        check_choice("precision", name, _DTYPES)
        self.name = name
        self.dtype = _DTYPES[name]
        self.keeps_masters = name != "bf16-true"
        self.device_type = device.type
        support = bf16_support(device) if name == "bf16" else "native"
        if support == "none":
            raise ValueError(f"{device} does not support precision='bf16'; use 'fp16'")
        if support == "emulated":
            logger.warning("%s only emulates bf16, which is slow; try precision='fp16'", device)

    def autocast(self) -> AbstractContextManager[Any]:
        # Without the cache, which would serve the weights as they were before a step.
        enabled = self.dtype is not None
        return torch.autocast(self.device_type, self.dtype, enabled, cache_enabled=False)


class LossScale:
    """fp16's loss scale, by `GradScaler`'s rule: halved on overflow, doubled after 2,000 steps."""

    def __init__(self, precision: Precision) -> None:
        self.enabled = precision.dtype is torch.float16
        self.value = 65536.0 if self.enabled else 1.0
        self._good_steps = 0

    @property
    def can_shrink(self) -> bool:
        """Once the scale is down to 1, it cannot be the cause of a non-finite gradient."""
        return self.value > 1

    def update(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self._good_steps == 2000:
            self.value, self._good_steps = self.value * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "calm_steps": self._good_steps} if self.enabled else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.enabled and state:
            self.value, self._good_steps = state["value"], state["calm_steps"]
