"""Which of a session's checkpoints are kept, and which of those keep their training state."""

from collections.abc import Collection
from contextlib import suppress

from trainlib.checkpoint.format import STATE, CheckpointName, name_of_epoch
from trainlib.checkpoint.paths import FILE_ERRORS
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.storage import Storage
from trainlib.errors import SessionError, logger

_KEPT_WITH_STATE = 2  # One to resume from, and one to fall back to.


class KeptCheckpoints:
    """The checkpoints in a storage, as their one writer knows them.

    They are listed once per call of `train`, so that a save costs the same in a long session.

    Attributes:
        spared: Those with the last weights of a call, which a script that is run again will need.
    """

    def __init__(self, storage: Storage) -> None:
        self.names: list[CheckpointName] = []
        self.spared: Collection[CheckpointName | None] = ()
        self._storage = storage
        self._with_state: list[CheckpointName] = []
        self._has_listed = False
        self._unconfirmed: list[CheckpointName] = []  # A save that seemed to fail may have arrived.

    def list_afresh(self) -> None:
        """Call it on taking the lock."""
        names = self._storage.names()
        if self._has_listed and names[-1:] > max(self.names[-1:], self._unconfirmed):
            raise SessionError(
                f"another trainer has saved {names[-1]} in {self._storage.directory} "
                "since this one did; make a new Trainer and pass resume_latest=True"
            )
        self.names, self._has_listed = names, True
        self._with_state = self._storage.names_with(STATE)

    def confirm(self) -> None:
        """Call it before giving up the lock: a save may have been cut off just after its commit."""
        if self._unconfirmed:
            with suppress(*FILE_ERRORS):
                self.names, self._unconfirmed = self._storage.names(), []

    def next_name(self, point: SavePoint) -> CheckpointName:
        serial = max([self._storage.first_free_serial, *(n.serial + 1 for n in self.names[-1:])])
        number = point.step if point.kind == "step" else point.epoch
        self._unconfirmed = [CheckpointName(serial, point.kind, number)]
        return self._unconfirmed[0]

    def add(self, name: CheckpointName, has_state: bool) -> None:
        self.names.append(name)
        self._unconfirmed = []
        if has_state:
            self._with_state.append(name)

    def set_aside(self, damaged: Collection[CheckpointName]) -> None:
        for name in damaged:
            self._storage.set_aside(name)
            self.names.remove(name)
        self._with_state = [each for each in self._with_state if each not in damaged]

    def prune(self, keep_last: int | None, best_epochs: Collection[int]) -> None:
        """Call it only once the newest checkpoint is durable."""
        superseded = self._with_state[:-_KEPT_WITH_STATE]
        unwanted = {name for name in superseded if name.kind == "step"}
        if keep_last is not None:
            unwanted |= _epochs_to_drop(self.names, keep_last, best_epochs)
        unwanted = {name for name in unwanted if name not in self.spared}
        recent = self._with_state[-_KEPT_WITH_STATE:]
        self._with_state = [name for name in recent if name not in unwanted]
        try:
            for name in set(superseded) - unwanted:
                self._storage.delete_state(name)
            for name in unwanted:
                self.names.remove(name)
                self._storage.delete(name)
        except FILE_ERRORS as error:
            logger.warning("cannot prune old checkpoints: %s", error)


def _epochs_to_drop(
    names: list[CheckpointName], keep_last: int, best_epochs: Collection[int]
) -> set[CheckpointName]:
    epochs = [name for name in names if name.kind in ("epoch", "partial")]
    # An epoch that was cut short and taken up again counts once.
    numbers = {*sorted({name.number for name in epochs})[-keep_last:], *best_epochs}
    kept = {names[-1], *(name_of_epoch(epochs, number) for number in numbers)}
    return {name for name in epochs if name not in kept}
