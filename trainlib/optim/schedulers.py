"""Advance the estimator's schedulers, and put them back where they were in a later call."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainlib.attributes.changes import ChangedAttributes
from trainlib.checkpoint.schema import SchedulerState
from trainlib.estimator import Estimator, Schedule
from trainlib.metrics.early_stopping import EarlyStopping, check_measured
from trainlib.optim.optimizers import OptimizerList
from trainlib.options import Monitor
from trainlib.utils import torch_compat
from trainlib.utils.arguments import arguments_of
from trainlib.utils.plain import to_plain
from trainlib.utils.rng import CPU
from trainlib.utils.tree import map_leaves

_LEFT_OUT = object()


class Totals(NamedTuple):
    """The steps and epochs that a session will have at its limits; None if that is unknown."""

    total_steps: int | None
    total_epochs: int | None


class _Scheduler:
    """One torch scheduler, with when it advances and how often it has.

    Attributes:
        column: The history column that a plateau scheduler reads; None for any other.
        initial: All that it was built with but its rates, such as milestones and totals.
        helpers: Follows the objects in it that its state dict cannot hold.
    """

    def __init__(
        self, schedule: Schedule, column: str | None, totals: list[int | None], estimator: nn.Module
    ) -> None:
        self.scheduler: Any = schedule.scheduler
        self.every_step = schedule.every_step
        self.column = column
        self.follows_monitor = column is not None and schedule.monitor is None
        self.was_told_max = column is not None and getattr(self.scheduler, "mode", None) == "max"
        self.count = 0
        self.kind: list[Any] = [type(self.scheduler).__name__, self.every_step]
        groups = len(self.scheduler.optimizer.param_groups)
        state = _savable(self.scheduler.state_dict())
        state = map_leaves(_as_python, _with_rates_scaled(state, [0.0] * groups))
        self.initial = {"groups": groups, "totals": totals, "state": state}
        roots = {str(number): each for number, each in enumerate(_helpers(vars(self.scheduler)))}
        device = next((each.device for each in estimator.parameters()), CPU)
        self.helpers = ChangedAttributes(roots, estimator, device)
        if roots:
            self.helpers.start([*estimator.modules(), self.scheduler, self.scheduler.optimizer])

    def advance(self, row: Mapping[str, float] | None = None) -> None:
        if self.column is None:
            self.scheduler.step()
        elif row is not None and self.column in row:  # Not every epoch is evaluated.
            self.scheduler.step(row[self.column])
        self.count += 1


class Schedulers:
    """The schedulers of one call of `train`. They are restored after their optimizers.

    If a later call builds them as they were, they get their saved state. If it builds them
    otherwise, such as with more `total_steps`, the new ones are stepped up to the same point.
    """

    def __init__(
        self,
        estimator: Estimator[Any] | None,
        optimizers: OptimizerList,
        totals: Totals,
        start: tuple[int, int],
        position: tuple[int, int],
        stopping: EarlyStopping,
        history: Sequence[Mapping[str, float]],
    ) -> None:
        """With no estimator to ask, there are none. They count from `start`.

        That and `position`, where the session stands, are each a step and an epoch.
        """
        self._elapsed = position[0] - start[0], position[1] - start[1]
        self._first_step = start[0]
        self._optimizers = optimizers
        self._history = history
        self._stopping = stopping
        self._all: list[_Scheduler] = []
        if estimator is not None:
            own = (
                total and max(1, total - done) for total, done in zip(totals, start, strict=True)
            )
            self._build(estimator, Totals(*own))
        self.per_step = [each for each in self._all if each.every_step]
        self._per_epoch = [each for each in self._all if not each.every_step]
        scheduled = {each.scheduler.optimizer for each in self._all}
        self._first_groups = {each: list(map(dict, each.param_groups)) for each in scheduled}

    def _build(self, estimator: Estimator[Any], totals: Totals) -> None:
        torch_optimizers = tuple(each.optimizer for each in self._optimizers)
        offered = {"optimizers": torch_optimizers, **totals._asdict()}
        arguments = arguments_of(estimator, "schedulers").pick(offered)
        try:
            built: Any = estimator.schedulers(**arguments)
        except (TypeError, ValueError) as error:
            if unknown := [name for name, value in arguments.items() if value is None]:
                error.add_note(f"{unknown[0]} is None; max_steps and steps_per_epoch can fix it")
            raise
        totals_used = [arguments.get(name) for name in Totals._fields]
        for schedule in built if isinstance(built, list | tuple) else [built]:
            _check(schedule, torch_optimizers)
            torch_compat.silence_step_order_warning(schedule.scheduler.optimizer)
            column = _column_of(schedule, self._stopping.monitors)
            self._all.append(_Scheduler(schedule, column, totals_used, estimator))
            self._follow_column(self._all[-1], is_measured=False)

    def __iter__(self) -> Iterator[Any]:
        return (each.scheduler for each in self._all)

    def __len__(self) -> int:
        return len(self._all)

    def after_update(self, optimizer: Optimizer) -> None:
        for each in self.per_step:
            if each.scheduler.optimizer is optimizer:
                each.advance()

    def after_epoch(self, row: Mapping[str, float]) -> None:
        for each in self._per_epoch if row["step"] > self._first_step else ():
            each.advance(row)

    def check_columns(self, row: Mapping[str, float]) -> None:
        for each in self._per_epoch:
            if each.column is not None and row["epoch"] <= 1:
                check_measured(each.column, row, "the plateau scheduler")
            self._follow_column(each, is_measured=each.column in row)

    def _follow_column(self, each: _Scheduler, is_measured: bool) -> None:
        """Turn a plateau scheduler the way of its column. "min" may be just torch's default."""
        if each.column is None:
            return
        stopping = self._stopping
        stated, mode = stopping.stated_mode(each.column), stopping.mode_of(each.column)
        if not each.was_told_max:
            if (mode or "min") != each.scheduler.mode:
                torch_compat.set_plateau_mode(each.scheduler, mode or "min")
        # Until its column has been measured, a metric object may yet overrule the name.
        elif stated == "min" or (mode == "min" and is_measured and each.follows_monitor):
            raise ValueError(
                f"ReduceLROnPlateau has mode='max', but its column {each.column!r} has "
                "mode='min'; match them, or name another column in per_epoch"
            )

    def forget_scores(self) -> None:
        for each in self._all:
            if isinstance(each.scheduler, ReduceLROnPlateau):
                torch_compat.reset_plateau(each.scheduler)

    def state_dict(self) -> list[SchedulerState]:
        return [
            {
                "kind": each.kind,
                "initial": each.initial,
                "count": each.count,
                "state": _savable(each.scheduler.state_dict()),
                "helpers": each.helpers.state_dict(),
            }
            for each in self._all
        ]

    def load_state_dict(self, states: Sequence[SchedulerState]) -> None:
        factors = {each.optimizer: each.lr_factors for each in self._optimizers}
        if len(states) > len(self._all):
            self._undo_dropped_schedules()
        saved_schedules = [(each["kind"], each["initial"]) for each in states]
        are_same = saved_schedules == [(each.kind, each.initial) for each in self._all]
        # Steps also bring back what could not be saved, such as the place of an iterator.
        are_same &= not any("lost" in entry for s in states for entry in s.get("helpers", ()))
        # An optimizer that has taken over no state has no factors, and the old rates are not its.
        if not are_same or not all(factors[each.scheduler.optimizer] for each in self._all):
            self._step_up_to(states)
            return
        for each, saved in zip(self._all, states, strict=True):
            each.count = saved["count"]
            each.helpers.load_state_dict(saved.get("helpers", ()))
            _load_into(
                each.scheduler,
                _with_rates_scaled(saved["state"], factors[each.scheduler.optimizer]),
            )

    def _undo_dropped_schedules(self) -> None:
        """The rate at which a schedule has ended, often 0, is not what the call asks for."""
        for each in self._optimizers:
            groups = each.optimizer.param_groups
            was_scheduled = not self._all or "initial_lr" in groups[0]
            if was_scheduled and each.optimizer not in self._first_groups:
                for group, built in zip(groups, each.initial_groups, strict=False):
                    for key in {"initial_lr", "max_lr", "min_lr"} - built.keys():
                        group.pop(key, None)
                    group.update(built)

    def _step_up_to(self, states: Sequence[SchedulerState]) -> None:
        """Step each scheduler as often as the saved one of its kind.

        One that is new starts now, unless it was built for the totals, which count from the start.
        """
        steps, epochs = self._elapsed
        targets = {
            each: (steps if each.every_step else epochs) if any(each.initial["totals"]) else 0
            for each in self._all
        }
        for each, saved in zip(self._all, states, strict=False):
            if saved["kind"] == each.kind:
                targets[each] = saved["count"]
        added_groups = {}
        for optimizer, first_groups in self._first_groups.items():
            for group, first in zip(optimizer.param_groups, first_groups, strict=False):
                group.clear()
                group.update(first)
            # A group that a hook has added did not exist in the early steps, and keeps its rate.
            added_groups[optimizer] = optimizer.param_groups[len(first_groups) :]
            del optimizer.param_groups[len(first_groups) :]
        for row in self._history[1:]:
            for each in self.per_step:
                while each.count < min(targets[each], row["step"] - self._first_step):
                    each.advance()
            for each in self._per_epoch:
                # A scheduler that began late has seen only the last epochs.
                if row["epoch"] >= len(self._history) - targets[each]:
                    each.advance(row)
        for each in self.per_step:
            while each.count < targets[each]:
                each.advance()
        for optimizer, groups in added_groups.items():
            optimizer.param_groups.extend(groups)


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
    if not isinstance(schedule.scheduler, ReduceLROnPlateau):
        try:
            inspect.signature(schedule.scheduler.step).bind()
        except TypeError as error:
            raise TypeError(
                f"{type(schedule.scheduler).__name__}.step is called with no arguments, and is "
                f"{error}; give its rates as a function to LambdaLR, or wrap it in a scheduler "
                "that counts its own steps"
            ) from None


def _column_of(schedule: Schedule, monitors: Sequence[Monitor]) -> str | None:
    if schedule.monitor is not None or not isinstance(schedule.scheduler, ReduceLROnPlateau):
        return schedule.monitor
    if not monitors:
        raise ValueError("ReduceLROnPlateau has nothing to read; validate, or name a monitor")
    return monitors[0].name


# A scheduler's state dict is its attributes, whatever they are: numbers, functions, or schedulers.


def _has_own_state(value: object) -> bool:
    """Whether it is an inner scheduler, or a helper that saves itself as one does."""
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return is_stateful and not isinstance(value, nn.Module | Optimizer | type)


def _savable(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """`value` as plain data. Functions and the like are left out, since they are built anew."""
    if _has_own_state(value):
        if id(value) in outer:  # An inner scheduler that refers back to an outer one.
            return _LEFT_OUT
        return _savable(value.state_dict(), (*outer, id(value)))
    if type(value) is dict:
        items = {key: _savable(each, outer) for key, each in value.items()}
        return {key: each for key, each in items.items() if each is not _LEFT_OUT}
    if type(value) in (list, tuple):
        members = [_savable(each, outer) for each in value]
        return type(value)(None if each is _LEFT_OUT else each for each in members)
    try:
        to_plain(value)
    except (TypeError, ValueError):
        return _LEFT_OUT
    return copy.deepcopy(value)


def _helpers(value: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """The objects that `_savable` leaves out, in inner schedulers too."""
    if type(value) in (dict, list, tuple):
        for each in value.values() if type(value) is dict else value:
            yield from _helpers(each, outer)
    elif _has_own_state(value):
        if id(value) not in outer:
            yield from _helpers(getattr(value, "__dict__", {}), (*outer, id(value)))
    elif not isinstance(value, Optimizer) and _savable(value) is _LEFT_OUT:
        yield value


def _load_into(scheduler: Any, saved: Mapping[str, Any]) -> None:
    scheduler.load_state_dict(_overlaid(scheduler.state_dict(), saved))


def _overlaid(fresh: Any, saved: Any) -> Any:
    """Undo `_savable`: the saved values, with what was left out taken from a new scheduler."""
    if _has_own_state(fresh):
        if saved is not None:
            _load_into(fresh, saved)
        return fresh
    if type(fresh) is dict and type(saved) is dict:
        return fresh | {key: _overlaid(fresh.get(key), each) for key, each in saved.items()}
    if type(fresh) in (list, tuple) and type(saved) is type(fresh) and len(saved) == len(fresh):
        return type(fresh)(map(_overlaid, fresh, saved))
    was_left_out = saved is None and _savable(fresh) is _LEFT_OUT
    return fresh if was_left_out else saved


def _with_rates_scaled(state: Any, factors: Sequence[float]) -> Any:
    """A saved state with each group's rates scaled, in inner schedulers too."""
    if type(state) in (list, tuple):
        return type(state)(_with_rates_scaled(each, factors) for each in state)
    if type(state) is not dict:
        return state
    result = {key: _with_rates_scaled(each, factors) for key, each in state.items()}
    for key in torch_compat.SCHEDULER_RATE_LISTS:
        if isinstance(rates := state.get(key), list):
            scaled = [rate * factor for rate, factor in zip(rates, factors, strict=False)]
            result[key] = scaled + rates[len(scaled) :]
    return result


def _as_python(value: Any) -> Any:
    """So that `==` can compare two states."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
