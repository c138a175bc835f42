"""What the loop needs of a kind of step."""

from collections.abc import Iterator
from typing import Protocol, TypeAlias

from trainlib.model.batch_weighing import MicroBatch
from trainlib.step.output import StepOutput

StepInput: TypeAlias = tuple[list[MicroBatch], float]
"""A step's micro-batches, and their weight over all ranks."""

LONGEST_RUN = 128
"""The most steps that rely on one check of guards. Another thread may change what they watch."""


class Read(Protocol):
    """Gives the next step's input, or None where the steps must end."""

    def __call__(self, reused: MicroBatch | None = None) -> StepInput | None:
        """If no code of the user's has run since, `reused` may be filled again and given back."""


class Step(Protocol):
    """Computes losses and gradients, and updates the parameters. It counts nothing."""

    def run(self, read: Read, max_steps: int) -> Iterator[StepOutput]:
        """Take up to `max_steps` steps, and give the output of each.

        No hook, log point or save is due before the last of them, so a kind need not check again
        what those may change. An output is valid until the next is asked for.
        """

    def close(self) -> None:
        """Let go of gradients and process groups."""
