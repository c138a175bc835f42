"""Which epoch is the best, and how long ago the score last improved."""

import math
from collections.abc import Mapping, Sequence

from trainlib.checkpoint.schema import Best, EarlyStoppingState, Row, Standing
from trainlib.errors import logger, nearest
from trainlib.options import Monitor


class EarlyStopping:
    """Follows the monitors through the evaluations of a session.

    Attributes:
        modes: Each monitor's "min" or "max", by name.
        bests: Each monitor's best, by name.
        stagnation: Evaluations in a row in which the first monitor has not improved.
        val_data_changed: Whether the state that was loaded had scores on other data.
    """

    def __init__(self, monitors: Sequence[Monitor], val_fingerprint: str) -> None:
        self.monitors = monitors
        self.modes = {monitor.name: str(monitor.mode) for monitor in monitors}
        self._declared: dict[str, str] = {}
        self.bests: dict[str, Best] = {}
        self._leaders: dict[str, list[Best]] = {}
        self.stagnation = 0
        self.val_data_changed = False
        self._val_fingerprint = val_fingerprint
        self._before_cut: Standing | None = None
        self._has_checked_names = False

    @property
    def best_epoch(self) -> int | None:
        best = self.bests.get(self.monitors[0].name) if self.monitors else None
        return best["epoch"] if best else None

    def best_epochs(self) -> set[int]:
        """Those to keep now, or again if an epoch that was cut short is taken up."""
        epochs = set()
        for standing in filter(None, (self._standing(), self._before_cut)):
            for monitor in self.monitors:
                if best := standing["bests"].get(monitor.name):
                    # With a `min_delta`, the best need not have the top score.
                    ranked = [best, *standing.get("leaders", {}).get(monitor.name, ())]
                    epochs.update(
                        [*dict.fromkeys(each["epoch"] for each in ranked)][: monitor.keep]
                    )
        return epochs

    def declare(self, label: str, modes: Mapping[str, str]) -> None:
        """Take the modes that a pass's metric objects give, for monitors that were given none."""
        self._take_modes({f"{label}/{name}": mode for name, mode in modes.items()})

    def _take_modes(self, modes: Mapping[str, str]) -> None:
        for monitor in self.monitors:
            name = monitor.name
            if name not in modes or not monitor._is_inferred():
                continue
            if modes[name] != self.modes[name] and name in self.bests:
                del self.bests[name]
                self._leaders.pop(name, None)
                logger.warning("%r now has mode=%r, so its best starts anew", name, modes[name])
                self._before_cut = None
            self.modes[name] = self._declared[name] = modes[name]

    def with_computed_columns(self, row: Row) -> Row:
        """Add the monitors' own columns, and check that every monitor has something to read."""
        row = dict(row)
        for monitor in self.monitors:
            if monitor.compute is not None:
                if monitor.name in row:
                    raise ValueError(f"{monitor.name!r} is measured already; name it otherwise")
                try:
                    row[monitor.name] = float(monitor.compute(row))
                except KeyError as error:
                    if row["epoch"] > 0 or not _needs_training(error.args[0]):
                        raise
            elif not self._has_checked_names:
                check_measured(monitor.name, row, "the monitor (set with monitor=)")
        self._has_checked_names = row["epoch"] > 0
        return row

    def observe(self, row: Mapping[str, float], is_cut_short: bool) -> None:
        epoch = int(row["epoch"])
        if epoch == 0 or not self.monitors:
            return
        self._before_cut = self._standing() if is_cut_short else None
        bests = {}
        for monitor in self.monitors:
            value, best = row.get(monitor.name, math.nan), self.bests.get(monitor.name)
            sign = 1 if self.modes[monitor.name] == "max" else -1
            gain = sign * (value - best["value"]) if best else math.inf
            if math.isfinite(value) and monitor.keep > 1:
                self._rank(monitor, {"epoch": epoch, "value": value}, sign)
            if math.isfinite(value) and gain > monitor.min_delta:
                best = {"epoch": epoch, "value": value}
            if best:
                bests[monitor.name] = best
        self.bests = bests
        self.stagnation = 0 if self.best_epoch == epoch else self.stagnation + 1

    def _rank(self, monitor: Monitor, score: Best, sign: int) -> None:
        best = self.bests.get(monitor.name)
        scores = [*(self._leaders.get(monitor.name) or ([best] if best else [])), score]
        scores.sort(key=lambda each: -sign * each["value"])
        self._leaders[monitor.name] = scores[: monitor.keep]

    def _standing(self) -> Standing:
        leaders = dict(self._leaders)
        return {"bests": dict(self.bests), "stagnation": self.stagnation, "leaders": leaders}

    def state_dict(self) -> EarlyStoppingState:
        return {
            "monitors": [[name, mode] for name, mode in self.modes.items()],
            "declared": dict(self._declared),
            "val_fingerprint": self._val_fingerprint,
            "standing": self._standing(),
            "before_cut": self._before_cut,
        }

    def load_state_dict(self, state: EarlyStoppingState) -> None:
        """Scores carry over only for the same monitor on the same data."""
        self.val_data_changed = state["val_fingerprint"] != self._val_fingerprint
        self._take_modes(state.get("declared", {}))
        own = self.state_dict()["monitors"]
        old = [] if self.val_data_changed else state["monitors"]
        kept = [name for name, mode in own if [name, mode] in old]

        def carried(standing: Standing) -> Standing:
            bests = {name: standing["bests"][name] for name in kept if name in standing["bests"]}
            leaders = standing.get("leaders", {})
            return {
                "bests": bests,
                "leaders": {name: leaders[name] for name in kept if name in leaders},
                "stagnation": standing["stagnation"] if own[:1] == old[:1] else 0,
            }

        standing = carried(state["standing"])
        self.bests, self.stagnation = standing["bests"], standing["stagnation"]
        self._leaders = standing.get("leaders", {})
        self._before_cut = state["before_cut"] and carried(state["before_cut"])
        if lost := [name for name in state["standing"]["bests"] if name not in self.bests]:
            what = "validation data" if self.val_data_changed else "monitor"
            logger.warning("the %s changed, so best and patience start anew for %s", what, lost)


def check_measured(name: str, row: Mapping[str, float], reader: str) -> None:
    """Refuse a name that is absent from the first row that could hold it."""
    if name not in row and (row["epoch"] > 0 or not _needs_training(name)):
        raise ValueError(f"{reader} reads {name!r}, which is not measured; {nearest(name, row)}")


def _needs_training(name: object) -> bool:
    return str(name).startswith(("train/", "time/"))
