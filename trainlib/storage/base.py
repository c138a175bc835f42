"""What a place for a session's files must provide. Nothing here knows what the files mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from trainlib.storage.layout import STATE, CheckpointName, is_state_file
from trainlib.storage.lock import taken_over
from trainlib.storage.paths import AnyPath

Checksums: TypeAlias = dict[str, dict[str, int]]
"""For each file, its "bytes" and "crc32"."""


class Storage(ABC):
    """A session's directory, with a subdirectory for each checkpoint. Reading needs no lock.

    Attributes:
        first_free_serial: No new checkpoint may have a lower serial number.
    """

    directory: AnyPath
    first_free_serial = 1

    def guarded_directory(self) -> AnyPath:
        """`directory` for writing. In a bucket it refuses changes once the lease is lost."""
        return self.directory

    def path(self, name: CheckpointName) -> AnyPath:
        return self.directory / str(name)

    @abstractmethod
    def names(self) -> list[CheckpointName]:
        """Oldest first."""

    @abstractmethod
    def listing(self) -> dict[CheckpointName, dict[str, int]]:
        """Return the `sizes` of each of `names`."""

    def state_sizes(self) -> dict[CheckpointName, int]:
        """Return the bytes of the training state, for each checkpoint that still has one."""
        return {
            name: sum(size for file, size in sizes.items() if is_state_file(file))
            for name, sizes in self.listing().items()
            if STATE in sizes
        }

    @abstractmethod
    def sizes(self, name: CheckpointName) -> dict[str, int]:
        """Of each file in a checkpoint's directory."""

    # The directory, and its one writer.

    @abstractmethod
    def create(self) -> bool:
        """Make the directory, and say whether it is new."""

    @abstractmethod
    def check_writable(self) -> None: ...

    def check_commits(self) -> None:
        """For the one writer. Raise if no checkpoint could ever be committed here."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the directory with all that is in it, as far as that can be done."""

    @abstractmethod
    def lock(self) -> None:
        """Become the one writer, and clear away what a killed one has left."""

    @abstractmethod
    def unlock(self) -> None: ...

    @abstractmethod
    def is_locked(self) -> bool:
        """Whether a trainer is writing there now. Asking does not disturb it."""

    @abstractmethod
    def is_taken_over(self) -> bool:
        """Whether another writer is known to have replaced this one. It never waits for a store."""

    def refuse_if_taken_over(self) -> None:
        if self.is_taken_over():
            raise taken_over(self.directory)

    @abstractmethod
    def replace_text(self, file: str, text: str) -> None:
        """A reader sees the old text or the new, never a part."""

    @abstractmethod
    def append_text(self, file: str, text: str) -> bool:
        """False if there is nothing to append to, or the storage cannot."""

    # Checkpoints.

    @abstractmethod
    def draft(self, name: CheckpointName) -> AnyPath:
        """The directory in which a checkpoint is written, ready for any rank's files."""

    @abstractmethod
    def commit(
        self, name: CheckpointName, about: Mapping[str, Any], write: Callable[[], Checksums]
    ) -> None:
        """Call `write` and add a manifest. The checkpoint then exists whole, or not at all."""

    @abstractmethod
    def delete_state(self, name: CheckpointName) -> None:
        """Leave the checkpoint its weights alone."""

    @abstractmethod
    def delete(self, name: CheckpointName) -> None: ...

    @abstractmethod
    def set_aside(self, name: CheckpointName) -> None:
        """Take a damaged checkpoint out of the session without destroying it."""
