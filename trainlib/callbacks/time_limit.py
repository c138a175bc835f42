"""Stop a call of `train` after some time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from trainlib.callback import Callback
from trainlib.errors import check_number, logger
from trainlib.utils.text import clock

if TYPE_CHECKING:
    from torch import Tensor

    from trainlib.trainer import Trainer


class TimeLimit(Callback):
    """Call `Trainer.stop` once a call of `train` has run for this long. All ranks stop together.

    The step or evaluation under way is finished and then saved, so leave time for that.

    Args:
        limit: Seconds, or a `timedelta`. Each call of `train` has the whole of it.

    Attributes:
        has_expired: Whether it has stopped the latest call.
    """

    def __init__(self, limit: float | timedelta) -> None:
        seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
        self._seconds = check_number("limit", seconds)
        self._deadline = math.inf
        self.has_expired = False

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        self._deadline, self.has_expired = monotonic() + self._seconds, False

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        self._stop_if_due(trainer)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        self._stop_if_due(trainer)

    def _stop_if_due(self, trainer: Trainer[Any, Any]) -> None:
        if monotonic() >= self._deadline:
            logger.info("the time limit of %s is reached", clock(self._seconds))
            self._deadline, self.has_expired = math.inf, True
            trainer.stop()
