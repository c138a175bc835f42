"""Keep non-finite updates out of the weights, without making the host wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.errors import NonFiniteError
from trainlib.estimator import Estimator
from trainlib.runtime.precision import LossScale
from trainlib.training.optimizers import Slot

_MOST_UNREAD = 256
_LARGEST_BUFFER = 2**16


def reads_are_free(device: torch.device) -> bool:
    return device.type == "cpu"


class Guard:
    """`flag` turns 1 on the device when a loss or norm is not finite.

    Where reading it would stall the device, it stays up and makes every fused update skip itself
    until `check` finds it.
    """

    def __init__(
        self, mode: str, estimator: Estimator[Any], device: torch.device, scale: LossScale
    ) -> None:
        self.enabled = mode != "ignore" or scale.enabled
        self._mode, self._scale, self._link = mode, scale, estimator._link
        self.flag = torch.zeros((), dtype=torch.float32, device=device)
        self._one = torch.ones_like(self.flag)
        self._in_memory = self.flag.numpy() if device.type == "cpu" else None
        self._may_wait = mode == "raise" and not scale.enabled and not reads_are_free(device)
        self._unread: list[tuple[str, int, int, Tensor]] = []
        self._statistics = _Statistics(estimator if self.enabled else nn.Module())

    def waits(self, slot: Slot) -> bool:
        return self._may_wait and slot.stepper.can_skip

    def inspect(self, row: Tensor) -> None:
        """Raise the flag if `row` is not finite."""
        if self.enabled:
            single = row if row.dtype is torch.float32 else row.float()
            torch._amp_foreach_non_finite_check_and_unscale_([single], self.flag, self._one)

    def allows(self, slot: Slot, row: Tensor) -> bool:
        """Whether to go on with the update whose norm and losses are the inspected `row`."""
        if not self.enabled:
            return True
        self._unread.append((slot.name, self._link.epoch + 1, self._link.step + 1, row))
        return self.waits(slot) or self._read()

    def begin_step(self) -> None:
        if len(self._unread) >= _MOST_UNREAD:
            self.check()
        if not self._unread:
            self._statistics.keep()

    def undo_statistics(self) -> None:
        self._statistics.restore()

    def check(self) -> None:
        if self._unread:
            self._read()

    def _read(self) -> bool:
        unread, self._unread = self._unread, []
        if not (self.flag if self._in_memory is None else self._in_memory):
            return True
        self.flag.zero_()
        if self._mode != "raise" or self._scale.can_shrink:
            return False
        self._statistics.restore()
        name, epoch, step, row = next(e for e in unread if not e[3].float().isfinite().all())
        norm, *losses = row.tolist()
        bad = [loss for loss in losses if not math.isfinite(loss)]
        cause = f"the loss is {bad[0]}" if bad else f"the gradient's norm is {norm}"
        raise NonFiniteError(
            f"{cause} for optimizer {name!r} in epoch {epoch}, step {step}; the update was not "
            "applied. Check the data and lr, or pass on_nonfinite='skip'"
        )


class _Statistics:
    """A copy of the buffers that a bad forward pass would poison, such as BatchNorm's.

    Large buffers are masks and tables; copying those at each step would cost more than it saves.
    """

    def __init__(self, root: nn.Module) -> None:
        self._places = [
            (module._buffers, name)
            for module in root.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            and (nn.parameter.is_lazy(buffer) or buffer.numel() <= _LARGEST_BUFFER)
        ]
        self._copies: list[Tensor] = []

    def _buffers(self) -> list[Any]:
        found = (buffers[name] for buffers, name in self._places)
        return [each for each in found if each is not None and not nn.parameter.is_lazy(each)]

    def _fits(self, buffers: list[Tensor]) -> bool:
        return bool(buffers) and [b.shape for b in buffers] == [c.shape for c in self._copies]

    def keep(self) -> None:
        if self._places:
            with torch.no_grad():
                if self._fits(buffers := self._buffers()):
                    torch._foreach_copy_(self._copies, buffers)
                else:
                    self._copies = [buffer.clone() for buffer in buffers]

    def restore(self) -> None:
        if self._fits(buffers := self._buffers()):
            with torch.no_grad():
                torch._foreach_copy_(buffers, self._copies)
