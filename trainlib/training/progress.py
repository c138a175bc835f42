"""How far a session has come, and how far a call of `train` may take it."""

from dataclasses import dataclass, field
from enum import Enum

from trainlib.checkpoint.schema import ProgressState, Row
from trainlib.data.order import ceil_div
from trainlib.optim.schedulers import Totals


class Phase(Enum):
    """Where the loop stands in an epoch. It goes through these in order."""

    TRAINING = "training"
    STEPS_DONE = "steps done"  # The estimator's `epoch_step` is still to run.
    AWAITING_EVALUATION = "awaiting evaluation"
    BETWEEN_EPOCHS = "between epochs"


@dataclass
class TrainProgress:
    """A session's counters.

    Attributes:
        epoch: Epochs whose training has finished. The latest may still await its evaluation.
        step: Steps finished.
        epoch_steps: Steps finished in the epoch under way.
        cut_short: `max_steps` has ended the latest epoch early. Its counts and sums are kept, so
            that a call with a higher limit can take it up again.
        seconds: Time spent in the steps of the epoch under way.
        data_seconds: The part of that time spent waiting for batches.
        row: The training columns of the epoch that awaits its evaluation.
    """

    phase: Phase = Phase.AWAITING_EVALUATION
    epoch: int = 0
    step: int = 0
    epoch_steps: int = 0
    cut_short: bool = False
    seconds: float = 0.0
    data_seconds: float = 0.0
    row: Row = field(default_factory=lambda: {"epoch": 0, "step": 0})

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self.phase in (Phase.TRAINING, Phase.STEPS_DONE))

    def state_dict(self) -> ProgressState:
        return {
            "phase": self.phase.value,
            "epoch": self.epoch,
            "step": self.step,
            "epoch_steps": self.epoch_steps,
            "cut_short": self.cut_short,
            "seconds": self.seconds,
            "data_seconds": self.data_seconds,
            "row": dict(self.row),
        }

    def load_state_dict(self, state: ProgressState) -> None:
        vars(self).update(state, phase=Phase(state["phase"]))


@dataclass(frozen=True)
class Limits:
    """The options that say how long to train. The first two count over the whole session."""

    max_epochs: int | None
    max_steps: int | None
    steps_per_epoch: int | None

    def reached(self, progress: TrainProgress) -> str | None:
        """The name of the limit that the session has reached, if any."""
        if self.max_epochs is not None and progress.epoch >= self.max_epochs:
            return "max_epochs"
        if self.max_steps is not None and progress.step >= self.max_steps:
            return "max_steps"
        return None

    def are_exceeded(self, progress: TrainProgress) -> bool:
        """Whether a call with higher limits has taken the session past these."""
        if self.max_steps is not None and progress.step > self.max_steps:
            return True
        return self.max_epochs is not None and progress.epochs_begun > self.max_epochs

    def totals(
        self, progress: TrainProgress, steps_per_pass: int | None, left_in_pass: int | None
    ) -> Totals:
        steps, epochs = self.max_steps, self.max_epochs
        epoch_length = self.steps_per_epoch or steps_per_pass
        if not epoch_length:
            return Totals(steps, epochs)
        if progress.phase is Phase.STEPS_DONE:
            left_in_epoch = 0
        elif self.steps_per_epoch:
            left_in_epoch = max(0, epoch_length - progress.epoch_steps)
        else:
            left_in_epoch = left_in_pass or 0
        if not left_in_epoch and progress.phase is Phase.BETWEEN_EPOCHS:
            left_in_epoch = epoch_length
        epoch_end = progress.step + left_in_epoch
        if epochs is not None:
            at_last_epoch = epoch_end + (epochs - progress.epoch - 1) * epoch_length
            steps = at_last_epoch if steps is None else min(steps, at_last_epoch)
            steps = max(progress.step, steps)
        if steps is not None:
            epochs = progress.epoch + 1 + ceil_div(steps - epoch_end, epoch_length)
        return Totals(steps, epochs)
