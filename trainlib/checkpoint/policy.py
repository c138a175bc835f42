"""Where a session stands when it is saved, and the options that say when that is."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import NamedTuple, Self

from trainlib.checkpoint.schema import Best

SHORTEST_WITHIN_EPOCHS = timedelta(minutes=1)  # A large model could do little else but save.


class SavePolicy(NamedTuple):
    """The options `chkpt_every`, as epochs or as a period, and `chkpt_every_steps`."""

    every_epochs: int | None = None
    every_steps: int | None = None
    period: timedelta | None = None

    @classmethod
    def of(cls, every: int | timedelta | None, every_steps: int | None) -> Self:
        if isinstance(every, timedelta):
            return cls(None, every_steps, every)
        return cls(every, every_steps)

    @property
    def has_clock_within_epochs(self) -> bool:
        return self.period is not None and self.period >= SHORTEST_WITHIN_EPOCHS

    def is_due_after_step(self, step: int) -> bool:
        return self.every_steps is not None and step % self.every_steps == 0

    def is_due_after_epoch(self, point: "SavePoint") -> bool:
        """Say whether it is, whatever the clock says. By the clock, a best epoch waits."""
        by_epochs = self.every_epochs is not None and point.epoch % self.every_epochs == 0
        by_score = point.is_best and self.period is None
        return by_score or by_epochs or self.is_due_after_step(point.step)


class SavePoint(NamedTuple):
    """Where a session stands, as far as that decides whether and under what name it is saved.

    Attributes:
        kind: "step" within an epoch, "epoch" after one, "partial" after one that was cut short.
        best_epochs: Those that are, or may again become, some monitor's best.
    """

    kind: str
    epoch: int
    step: int
    bests: Mapping[str, Best]
    best_epochs: Collection[int]

    @property
    def position(self) -> tuple[int, bool]:
        """The step, and whether its epoch has been recorded. Each position is saved only once."""
        return self.step, self.kind != "step"

    @property
    def is_best(self) -> bool:
        return self.kind != "step" and self.epoch in self.best_epochs
