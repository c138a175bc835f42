"""Decide which of a session's checkpoints go, and which of the others lose their training state."""

from collections.abc import Collection
from typing import NamedTuple

from trainlib.storage.layout import CheckpointName

_KEPT_WITH_STATE = 2  # One to resume from, and one to fall back to.


class Retention(NamedTuple):
    """What a call of `train` keeps, beside the best epochs.

    Attributes:
        spared: Those with the last weights of a call, which a script that is run again will need.
    """

    keep_last: int | None = None
    spared: Collection[CheckpointName | None] = ()

    def to_prune(
        self,
        names: list[CheckpointName],
        with_state: list[CheckpointName],
        best_epochs: Collection[int],
    ) -> tuple[set[CheckpointName], set[CheckpointName]]:
        """Return the checkpoints to delete, and those that keep only their weights."""
        superseded = set(with_state[:-_KEPT_WITH_STATE])
        unwanted = {name for name in superseded if name.kind == "step"}
        if self.keep_last is not None:
            unwanted |= _epochs_to_drop(names, self.keep_last, best_epochs)
        unwanted = {name for name in unwanted if name not in self.spared}
        return unwanted, superseded - unwanted


def _epochs_to_drop(
    names: list[CheckpointName], keep_last: int, best_epochs: Collection[int]
) -> set[CheckpointName]:
    epochs = [name for name in names if name.kind in ("epoch", "partial")]
    # An epoch that was cut short and taken up again counts once.
    numbers = {*sorted({name.number for name in epochs})[-keep_last:], *best_epochs}
    # As in `name_of_epoch`, the newest whole epoch stands for its number, else the newest partial.
    of_number = {name.number: name for name in sorted(epochs, key=lambda n: n.kind == "epoch")}
    kept = {names[-1], *map(of_number.get, numbers)}
    return {name for name in epochs if name not in kept}
