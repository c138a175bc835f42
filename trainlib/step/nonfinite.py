"""Keep non-finite updates out of the weights, without making the host wait for the device."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainlib.attributes.preserve import BufferBackup
from trainlib.distributed.comm import Communicator
from trainlib.errors import NonFiniteError
from trainlib.estimator import Estimator
from trainlib.metrics.accumulator import Scalars
from trainlib.model.precision import LossScale
from trainlib.optim.fused import can_skip_on
from trainlib.optim.optimizers import NamedOptimizer
from trainlib.step.output import StepOutput, Update
from trainlib.utils import torch_compat
from trainlib.utils.devices import reads_are_free, together

_MOST_UNREAD = 256
_CHECK_AT_ONCE = "TRAINLIB_CHECK_EVERY_STEP"


class NonFiniteGuard:
    """Decides from a gradient norm and its losses whether an update may be applied.

    It reads them at once where that is free or needed. Otherwise it defers: `flag` turns 1 on the
    device, and makes every fused update skip itself until `check` reads it and raises.
    """

    def __init__(
        self,
        on_nonfinite: str,
        estimator: Estimator[Any],
        loss_scale: LossScale,
        device: torch.device,
        comm: Communicator,
    ) -> None:
        self.enabled = on_nonfinite != "ignore" or loss_scale.enabled
        self.may_skip = on_nonfinite == "skip" or loss_scale.enabled
        self.flag = torch.zeros((), dtype=torch.float32, device=device)
        self._one = torch.ones_like(self.flag)
        self._device, self._is_on_cpu = device, device.type == "cpu"
        self._raises = on_nonfinite == "raise"
        self._loss_scale = loss_scale
        self._link = estimator._link
        # Ranks must decide alike, so they look only at the norm, which a bad loss has spread to.
        self._checked_count = None if comm.world_size == 1 else 1
        self.reads_are_free = reads_are_free(device)
        reads_now = self.reads_are_free or os.environ.get(_CHECK_AT_ONCE, "0") not in ("", "0")
        self._may_defer = self._raises and not loss_scale.enabled and not reads_now
        self._generators: tuple[int, Tensor, Tensor | None] | None = None  # From before a step.
        self._unread: list[tuple[str, Tensor]] = []  # Each deferred update's place and stats.
        self._buffers = BufferBackup(estimator)  # From before the latest step.
        self._sound_buffers = BufferBackup(estimator)  # From before the first unread one.
        self._backup_step: int | None = None

    def begin_step(self) -> None:
        if len(self._unread) >= _MOST_UNREAD:
            self.check()
        if self.enabled:
            self._buffers.save()
            self._backup_step = self._link.step
            if self._may_defer and not self._unread:
                self._sound_buffers.save()
            self.note_generators()

    def note_generators(self) -> None:
        """Keep torch's, so that a step that fails can be run again with the same random numbers."""
        if self._raises and not self._may_defer:
            device, of_device = self._device, None
            if not self._is_on_cpu:
                of_device = torch.get_device_module(device).get_rng_state(device)
            self._generators = self._link.step, torch.default_generator.get_state(), of_device

    def generators(self) -> dict[str, Tensor]:
        """Those from before this step, under the keys of `get_rng_state`."""
        if self._generators is None or self._generators[0] != self._link.step:
            return {}
        _, of_host, of_device = self._generators
        return {"torch": of_host} | ({} if of_device is None else {self._device.type: of_device})

    def undo_buffers(self) -> None:
        """Put the buffers back as they were before this step, if a copy of that moment exists."""
        if self._backup_step == self._link.step:
            self._buffers.restore()

    def skip_flag(self, optimizer: NamedOptimizer) -> Tensor | None:
        """The flag that `optimizer`'s step must obey, if the check of its updates is deferred."""
        is_deferred = self._may_defer and can_skip_on(self._device, optimizer.optimizer)
        return self.flag if is_deferred else None

    def norm_and_losses(self, norm: Tensor, losses: Sequence[Tensor]) -> Scalars:
        """A gradient norm and its losses: on the host if that is free, else on the device."""
        if self.reads_are_free:
            return [norm.item(), *map(Tensor.item, losses)]
        return torch.stack(together([norm, *losses], self._device))

    def allows(
        self,
        update: Update,
        output: StepOutput,
        explain: Callable[[NonFiniteError, Update, StepOutput], None],
    ) -> bool:
        """Whether to go on with an update. `explain` adds to the error, if that comes at once."""
        optimizer, stats = update.optimizer, update.norm_and_losses
        if not self.enabled or stats is None:
            return True
        if not isinstance(stats, list):
            if self.skip_flag(optimizer) is not None:
                checked = stats[: self._checked_count].float()
                torch_compat.flag_non_finite_(checked, self.flag, self._one)
                self._unread.append((self._place(optimizer), stats))
                return True
            self.check()
        numbers: list[float] = stats if isinstance(stats, list) else stats.tolist()
        if all(map(math.isfinite, numbers[: self._checked_count])):
            return True
        if self._raises and not self._loss_scale.can_shrink:
            error = _error(self._place(optimizer), numbers)
            self.undo_buffers()
            explain(error, update, output)
            raise error
        return False

    def check(self) -> None:
        """Raise for the first deferred update that was not finite."""
        unread, self._unread = self._unread, []
        if unread and self.flag:
            self.flag.zero_()
            self._sound_buffers.restore()
            self._backup_step = None
            place, stats = next(each for each in unread if not each[1].float().isfinite().all())
            error = _error(place, stats.tolist())
            error.add_note(
                "This was noticed late, and no update since then has been applied either. To be "
                f"told the items and the module at fault, set {_CHECK_AT_ONCE}=1 in the "
                "environment, and train again with the same seed, or with resume_latest=True."
            )
            raise error

    def _place(self, optimizer: NamedOptimizer) -> str:
        link = self._link
        return f"optimizer {optimizer.name!r} in epoch {link.epoch + 1}, step {link.step + 1}"


def _error(place: str, stats: list[float]) -> NonFiniteError:
    norm, *losses = stats
    bad = [loss for loss in losses if not math.isfinite(loss)]
    cause = f"the loss is {bad[0]}" if bad else f"the gradient's norm is {norm}"
    return NonFiniteError(
        f"{cause} for {place}; the update was not applied. Check the data and lr, or pass "
        "on_nonfinite='skip'"
    )
