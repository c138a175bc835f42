"""Which epoch is the best, and how long ago the score last improved."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainlib.errors import check_callable, check_choice, check_number, logger, nearest


@dataclass(frozen=True)
class Monitor:
    """A history column that decides the best epoch and early stopping.

    Attributes:
        name: The column, such as "val/loss".
        mode: Whether lower ("min") or higher ("max") is better. NaN never improves.
        min_delta: By how much a score must beat the best to count.
        compute: Makes the column from the rest of the row.
    """

    name: str
    mode: Literal["min", "max"] = "min"
    min_delta: float = 0
    compute: Callable[[Mapping[str, float]], float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a monitor's name must be a string, not {self.name!r}")
        check_choice("mode", self.mode, ("min", "max"))
        check_number("min_delta", self.min_delta)
        if self.compute is not None:
            check_callable("compute", self.compute)


def check_measured(name: str, row: Mapping[str, float], reader: str) -> None:
    """Refuse a name that is absent from the first row that could hold it."""
    if name not in row and (row["epoch"] > 0 or not _needs_training(name)):
        raise ValueError(f"{reader} reads {name!r}, which is not measured; {nearest(name, row)}")


def _needs_training(name: object) -> bool:
    return str(name).startswith(("train/", "time/"))


class Scoreboard:
    def __init__(self, monitors: Sequence[Monitor], data: str) -> None:
        self.monitors = monitors
        self.stagnation = 0
        self.bests: dict[str, dict[str, Any]] = {}
        self._data = data
        self._checked = False

    @property
    def best_epoch(self) -> int | None:
        best = self.bests.get(self.monitors[0].name) if self.monitors else None
        return best["epoch"] if best else None

    def best_epochs(self) -> set[int]:
        return {best["epoch"] for best in self.bests.values()}

    def complete(self, row: dict[str, float]) -> None:
        """Add the computed columns, and check that every monitor has something to read."""
        for monitor in self.monitors:
            if monitor.compute is not None:
                if monitor.name in row:
                    raise ValueError(f"{monitor.name!r} is measured already; name it otherwise")
                try:
                    row[monitor.name] = float(monitor.compute(row))
                except KeyError as error:
                    if row["epoch"] > 0 or not _needs_training(error.args[0]):
                        raise
            elif not self._checked:
                check_measured(monitor.name, row, "the monitor (set with monitor=)")
        self._checked = row["epoch"] > 0

    def observe(self, row: Mapping[str, float]) -> None:
        epoch = int(row["epoch"])
        if epoch == 0 or not self.monitors:
            return
        bests = {}
        for monitor in self.monitors:
            value, best = row.get(monitor.name, math.nan), self.bests.get(monitor.name)
            sign = 1 if monitor.mode == "max" else -1
            gain = sign * (value - best["value"]) if best else math.inf
            if math.isfinite(value) and gain > monitor.min_delta:
                best = {"epoch": epoch, "value": value}
            if best:
                bests[monitor.name] = best
        self.bests = bests
        self.stagnation = 0 if self.best_epoch == epoch else self.stagnation + 1

    def state_dict(self) -> dict[str, Any]:
        rules = [[monitor.name, monitor.mode] for monitor in self.monitors]
        return {"rules": rules, "data": self._data, "bests": self.bests, "stale": self.stagnation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rules = self.state_dict()["rules"]
        same_data = state["data"] == self._data
        kept = [rule[0] for rule in rules if same_data and rule in state["rules"]]
        self.bests = {name: state["bests"][name] for name in kept if name in state["bests"]}
        self.stagnation = state["stale"] if same_data and rules[:1] == state["rules"][:1] else 0
        if lost := [name for name in state["bests"] if name not in self.bests]:
            what = "monitor" if same_data else "validation data"
            logger.warning("the %s changed, so best and patience start anew for %s", what, lost)
