"""Which epoch is the best, and how long ago the score last improved."""

import math
from collections.abc import Collection, Mapping, Sequence

from trainlib.checkpoint.schema import Best, BestScores, EarlyStoppingState, Row
from trainlib.errors import NonFiniteError, logger, nearest
from trainlib.options import Monitor
from trainlib.utils.directions import mode_by_name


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
        self.modes = {monitor.name: str(monitor._assumed_mode()) for monitor in monitors}
        self._declared: dict[str, str] = {}  # By column, the modes that metric objects give.
        self._knows_history = False  # Whether those cover every column of the loaded history.
        self.bests: dict[str, Best] = {}
        self._leaders: dict[str, list[Best]] = {}
        self.stagnation = 0
        self.val_data_changed = False
        self._val_fingerprint = val_fingerprint
        self._before_cut: BestScores | None = None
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
        self._declared.update(modes)
        for name in self.modes:
            mode = self.mode_of(name) or self.modes[name]
            if mode != self.modes[name] and name in self.bests:
                del self.bests[name]
                self._leaders.pop(name, None)
                logger.info("%r now has mode=%r, so its best starts anew", name, mode)
                self._before_cut = None
            self.modes[name] = mode

    def stated_mode(self, column: str) -> str | None:
        """The mode that a monitor or a metric object gives a column."""
        given = (each.mode for each in self.monitors if each.name == column and each.mode)
        return next(given, None) or self._declared.get(column)

    def mode_of(self, column: str) -> str | None:
        """Whether a column is to be minimised or maximised, if anything says so."""
        return self.stated_mode(column) or mode_by_name(column)

    def check_modes(self, columns: Collection[str]) -> None:
        """Refuse a monitor whose direction is unknown although these have been measured."""
        for monitor in self.monitors:
            name = monitor.name
            # What training records is in the validation's columns too, and there it comes first.
            twin = name if name in columns else name.replace("train/", "val/", 1)
            is_measured = twin in columns or monitor.compute is not None
            if is_measured and self.mode_of(name) is None and twin not in self._declared:
                raise ValueError(
                    f"it is not known whether a higher or a lower {name!r} is better; give its "
                    f"mode, as in monitor=Monitor({name!r}, mode='max') or mode='min'"
                )

    def check_loaded_modes(self, history: Sequence[Row]) -> None:
        """For a call that goes on, and so has no evaluation before its first step."""
        self.check_modes(history[-1] if history and self._knows_history else ())

    def check_has_score(self, row: Row, history: Sequence[Row], is_last: bool) -> None:
        """Raise if the first monitor has never been finite, and there is no hope that it will be.

        A score such as a correlation may be undefined for some epochs. A loss never is.
        """
        if not self.monitors or not row["epoch"] or self.best_epoch is not None:
            return
        name = self.monitors[0].name
        first, value = history[0].get(name, 0.0), row.get(name, math.nan)
        is_hopeless = name.endswith("/loss") and math.isnan(first) and math.isnan(value)
        if name in row and not math.isfinite(value) and (is_last or is_hopeless):
            raise NonFiniteError(
                f"the monitor {name!r} is {value} in epoch {row['epoch']}, and has never been "
                "finite in training, so no epoch is the best; look for NaN or infinite values in "
                "the data that it is measured on, or monitor another column"
            )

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
        if not self._has_checked_names:
            self.check_modes(row)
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

    def _standing(self) -> BestScores:
        leaders = dict(self._leaders)
        return {"bests": dict(self.bests), "stagnation": self.stagnation, "leaders": leaders}

    def state_dict(self) -> EarlyStoppingState:
        return {
            "monitors": [[name, mode] for name, mode in self.modes.items()],
            "declared": dict(self._declared),
            "declares_all": True,
            "val_fingerprint": self._val_fingerprint,
            "standing": self._standing(),
            "before_cut": self._before_cut,
        }

    def load_state_dict(self, state: EarlyStoppingState) -> None:
        """Scores carry over only for the same monitor on the same data."""
        self.val_data_changed = state["val_fingerprint"] != self._val_fingerprint
        self._take_modes(state.get("declared", {}))
        self._knows_history = state.get("declares_all", False)
        own = self.state_dict()["monitors"]
        old = [] if self.val_data_changed else state["monitors"]
        kept = [name for name, mode in own if [name, mode] in old]

        def carried(standing: BestScores) -> BestScores:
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
            logger.info("the %s changed, so best and patience start anew for %s", what, lost)


def check_measured(name: str, row: Mapping[str, float], reader: str) -> None:
    """Refuse a name that is absent from the first row that could hold it."""
    if name not in row and (row["epoch"] > 0 or not _needs_training(name)):
        raise ValueError(f"{reader} reads {name!r}, which is not measured; {nearest(name, row)}")


def _needs_training(name: object) -> bool:
    return str(name).startswith(("train/", "time/"))
