"""What the loop needs of a kind of step."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

from trainlib.model.batch_weighing import MicroBatch
from trainlib.step.output import StepOutput

StepInput: TypeAlias = tuple[list[MicroBatch], float]
"""A step's micro-batches, and their weight over all ranks."""


class Step(Protocol):
    """Computes losses and gradients, and updates the parameters. It counts nothing."""

    def run(self, read: Callable[[], StepInput | None], max_steps: int) -> Iterator[StepOutput]:
        """Take up to `max_steps` steps, and give the output of each.

        No hook, log point or save is due before the last of them, so a kind may take several
        before it gives the first output. `read` gives None where the steps must end.
        """

    def close(self) -> None:
        """Let go of gradients and process groups."""
