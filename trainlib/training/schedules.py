"""Advance the estimator's schedulers, and put them back where they were in a later call."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainlib.arguments import arguments_of
from trainlib.checkpoint.plain import plain
from trainlib.estimator import Estimator, Schedule
from trainlib.training.monitor import Monitor, check_measured
from trainlib.training.optimizers import Slots

_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr")


class Schedules:
    """Saved together with the optimizers, because schedulers must exist before those are loaded."""

    def __init__(
        self,
        estimator: Estimator[Any],
        slots: Slots,
        totals: Mapping[str, int | None],
        monitors: Sequence[Monitor],
        history: Sequence[Mapping[str, float]],
    ) -> None:
        self._slots, self._history = slots, history
        optimizers = tuple(slot.optimizer for slot in slots)
        arguments = arguments_of(estimator, "schedulers")
        given = arguments.pick({"optimizers": optimizers, **totals})
        try:
            made: Any = estimator.schedulers(**given)
        except (TypeError, ValueError) as error:
            if unknown := [name for name, value in given.items() if value is None]:
                error.add_note(f"{unknown[0]} is None; max_steps and steps_per_epoch can fix it")
            raise
        self._all: list[Schedule] = list(made) if isinstance(made, list | tuple) else [made]
        for schedule in self._all:
            _check(schedule, optimizers)
            # Whether an update was applied is known here; torch's own warning would misfire.
            vars(schedule.scheduler.optimizer)["_opt_called"] = True
        self._columns = [_column(schedule, monitors) for schedule in self._all]
        self._counts = [0] * len(self._all)
        asked = [given.get(name) for name in totals]
        self._shape = [_shape(schedule, asked) for schedule in self._all]

    def after_update(self, optimizer: Optimizer) -> None:
        for index, schedule in enumerate(self._all):
            if schedule.every_step and schedule.scheduler.optimizer is optimizer:
                self._advance(index)

    def check(self, row: Mapping[str, float]) -> None:
        for column in self._columns if row["epoch"] <= 1 else ():
            if column is not None:
                check_measured(column, row, "the plateau scheduler")

    def after_epoch(self, row: Mapping[str, float]) -> None:
        for index, schedule in enumerate(self._all):
            if not schedule.every_step:
                self._advance(index, row)

    def _advance(self, index: int, row: Mapping[str, float] | None = None) -> None:
        scheduler: Any = self._all[index].scheduler
        column = self._columns[index]
        if column is None:
            scheduler.step()
        elif row is not None and column in row:  # Not every epoch is evaluated.
            scheduler.step(row[column])
        self._counts[index] += 1

    def forget_scores(self) -> None:
        for schedule in self._all:
            if isinstance(schedule.scheduler, ReduceLROnPlateau):
                schedule.scheduler._reset()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": self._slots.state_dict(),
            "shape": self._shape,
            "counts": list(self._counts),
            "states": [_savable(schedule.scheduler.state_dict()) for schedule in self._all],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["shape"] != self._shape:
            self._replay(state)
            rescheduled = [schedule.scheduler.optimizer for schedule in self._all]
            self._slots.load_state_dict(state["optimizers"], rescheduled)
            return
        factors = self._slots.load_state_dict(state["optimizers"])
        self._counts = list(state["counts"])
        for schedule, saved in zip(self._all, state["states"], strict=True):
            scheduler = schedule.scheduler
            scaled = _scaled(saved, factors.get(id(scheduler.optimizer)))
            scheduler.load_state_dict({**scheduler.state_dict(), **scaled})

    def _replay(self, state: Mapping[str, Any]) -> None:
        """Walk the new schedules to where the old ones were. One that is new starts now."""
        old = [shape["kind"] for shape in state["shape"]]
        targets = [
            state["counts"][index] if old[index : index + 1] == [shape["kind"]] else 0
            for index, shape in enumerate(self._shape)
        ]
        for row in [*self._history[1:], None]:
            for index, schedule in enumerate(self._all):
                due = targets[index] if row is None else min(targets[index], row["step"])
                while schedule.every_step and self._counts[index] < due:
                    self._advance(index)
            for index, schedule in enumerate(self._all):
                # A schedule that began late has seen only the last epochs.
                seen = row is not None and row["epoch"] >= len(self._history) - targets[index]
                if seen and not schedule.every_step:
                    self._advance(index, row)


def _check(schedule: object, optimizers: Sequence[Optimizer]) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedulers gave a {type(schedule).__name__}; wrap each in per_step or per_epoch"
        )
    if getattr(schedule.scheduler, "optimizer", None) not in optimizers:
        raise ValueError(
            f"{type(schedule.scheduler).__name__} is not on an optimizer that is being trained; "
            "build it on the `optimizers` argument of schedulers"
        )


def _column(schedule: Schedule, monitors: Sequence[Monitor]) -> str | None:
    """The history column that a plateau scheduler reads."""
    scheduler = schedule.scheduler
    if not isinstance(scheduler, ReduceLROnPlateau) or schedule.monitor is not None:
        return schedule.monitor
    if not monitors:
        raise ValueError("ReduceLROnPlateau has nothing to read; validate, or name a monitor")
    if scheduler.mode != monitors[0].mode:
        raise ValueError(
            f"ReduceLROnPlateau has mode={scheduler.mode!r}, but the monitor {monitors[0].name!r} "
            f"has mode={monitors[0].mode!r}; match them, or name a column in per_epoch"
        )
    return monitors[0].name


def _savable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Functions and the like are left out: the scheduler is built anew with them."""
    kept = {}
    for key, value in state.items():
        with suppress(TypeError):
            kept[key] = plain(value)
    return kept


def _shape(schedule: Schedule, totals: Sequence[int | None]) -> dict[str, Any]:
    """All that a new scheduler was built with but its rates: totals, milestones, factors."""
    scheduler = schedule.scheduler
    groups = len(scheduler.optimizer.param_groups)
    settings = repr([groups, totals, _scaled(_savable(scheduler.state_dict()), [0.0] * groups)])
    kind = [type(scheduler).__name__, schedule.every_step]
    return {"kind": kind, "settings": zlib.crc32(settings.encode())}


def _scaled(state: Mapping[str, Any], factors: Sequence[float] | None) -> dict[str, Any]:
    result = dict(state)
    for key in _RATE_LISTS if factors else ():
        if key in state and factors:
            result[key] = [rate * factor for rate, factor in zip(state[key], factors, strict=False)]
    if "_schedulers" in state:
        result["_schedulers"] = [_scaled(inner, factors) for inner in state["_schedulers"]]
    return result
