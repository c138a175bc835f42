"""Decide which of a session's checkpoints go, and which of the others lose their training state."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from trainlib.checkpoint.settings import KeepState
from trainlib.storage.layout import CheckpointName

BYTES_OF_OLDER_STATE = 2**30
_NEWEST_WITH_STATE = 2  # One to resume from, and one to fall back to.


class Retention(NamedTuple):
    """What a call of `train` keeps, beside the best epochs.

    Attributes:
        spared: Those with the last weights of a call, which a script that is run again will need.
    """

    keep_last: int | None = None
    keep_state: KeepState = "auto"
    spared: Collection[CheckpointName | None] = ()

    def to_prune(
        self,
        names: list[CheckpointName],
        state_sizes: Mapping[CheckpointName, int],
        best_epochs: Collection[int],
    ) -> tuple[set[CheckpointName], set[CheckpointName]]:
        """Return the checkpoints to delete, and those that keep only their weights.

        `state_sizes` has the bytes of the training state of each that has one, oldest first.
        """
        how = self.keep_state
        newest = _NEWEST_WITH_STATE if how == "auto" else len(state_sizes) if how == "all" else how
        older = list(state_sizes)[:-newest]
        unwanted = {name for name in older if name.kind == "step"}
        if self.keep_last is not None:
            unwanted |= _epochs_to_drop(names, self.keep_last, best_epochs)
        unwanted = {name for name in unwanted if name not in self.spared}
        older = [name for name in older if name not in unwanted]
        if how != "auto":
            return unwanted, set(older)
        return unwanted, _thinned_out([n for n in older if n.kind != "manual"], state_sizes)


def _thinned_out(
    names: list[CheckpointName], sizes: Mapping[CheckpointName, int]
) -> set[CheckpointName]:
    """Return those to take out so that the rest fit. Each leaves the smallest gap that it can."""
    kept, dropped = list(names), set()
    excess = sum(map(sizes.__getitem__, kept)) - BYTES_OF_OLDER_STATE
    while excess > 0:
        places = [0, *(name.serial for name in kept), max(sizes).serial]
        name = kept.pop(min(range(len(kept)), key=lambda at: places[at + 2] - places[at]))
        dropped.add(name)
        excess -= sizes[name]
    return dropped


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
