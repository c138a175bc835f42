"""Best weights that cannot go to disk."""

from collections.abc import Collection, Mapping
from typing import Any

from trainlib.tree import to_cpu


class WeightsInMemory:
    """By epoch, copies on the CPU of the files of weights that a checkpoint would hold."""

    def __init__(self) -> None:
        self.epochs: dict[int, dict[str, Any]] = {}

    def keep(self, epoch: int, files: Mapping[str, Any], best_epochs: Collection[int]) -> None:
        """Add one, after dropping those that are no longer among the best."""
        self.epochs = {each: kept for each, kept in self.epochs.items() if each in best_epochs}
        self.epochs[epoch] = to_cpu(files)

    def read(self, epoch: int, *files: str) -> dict[str, Any]:
        return {file: value for file, value in self.epochs[epoch].items() if file in files}

    def forget(self, epoch: int) -> None:
        self.epochs.pop(epoch, None)
