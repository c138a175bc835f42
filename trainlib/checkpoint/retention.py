"""Which of a session's checkpoints are kept, and which of those keep their training state."""

from collections.abc import Collection

from trainlib.checkpoint.format import STATE, CheckpointName, name_of_epoch
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.storage import LocalStorage
from trainlib.errors import SessionError, logger

_KEPT_WITH_STATE = 2  # One to resume from, and one to fall back to.


class KeptCheckpoints:
    """The checkpoints in a storage, as their one writer knows them.

    They are listed once per call of `train`, so that a save costs the same in a long session.
    """

    def __init__(self, storage: LocalStorage) -> None:
        self.names: list[CheckpointName] = []
        self._storage = storage
        self._with_state: list[CheckpointName] = []
        self._has_listed = False

    def list_afresh(self) -> None:
        """Call it on taking the lock."""
        names = self._storage.names()
        if self._has_listed and names[-1:] > self.names[-1:]:
            raise SessionError(
                f"another trainer has saved {names[-1]} in {self._storage.directory} "
                "since this one did; make a new Trainer and pass resume_latest=True"
            )
        self.names, self._has_listed = names, True
        self._with_state = [name for name in names if self._storage.has_file(name, STATE)]

    def next_name(self, point: SavePoint) -> CheckpointName:
        serial = self.names[-1].serial + 1 if self.names else 1
        number = point.step if point.kind == "step" else point.epoch
        return CheckpointName(serial, point.kind, number)

    def add(self, name: CheckpointName, has_state: bool) -> None:
        self.names.append(name)
        if has_state:
            self._with_state.append(name)

    def set_aside(self, name: CheckpointName) -> None:
        self._storage.set_aside(name)
        self.names.remove(name)
        self._with_state = [each for each in self._with_state if each != name]

    def prune(self, keep_last: int | None, best_epochs: Collection[int]) -> None:
        """Call it only once the newest checkpoint is durable."""
        superseded = self._with_state[:-_KEPT_WITH_STATE]
        unwanted = {name for name in superseded if name.kind == "step"}
        if keep_last is not None:
            unwanted |= _epochs_to_drop(self.names, keep_last, best_epochs)
        recent = self._with_state[-_KEPT_WITH_STATE:]
        self._with_state = [name for name in recent if name not in unwanted]
        try:
            for name in set(superseded) - unwanted:
                self._storage.delete_file(name, STATE)
            for name in unwanted:
                self.names.remove(name)
                self._storage.delete(name)
        except OSError as error:
            logger.warning("cannot prune old checkpoints: %s", error)


def _epochs_to_drop(
    names: list[CheckpointName], keep_last: int, best_epochs: Collection[int]
) -> set[CheckpointName]:
    epochs = [name for name in names if name.kind in ("epoch", "partial")]
    # An epoch that was cut short and taken up again counts once.
    numbers = {*sorted({name.number for name in epochs})[-keep_last:], *best_epochs}
    kept = {names[-1], *(name_of_epoch(epochs, number) for number in numbers)}
    return {name for name in epochs if name not in kept}
