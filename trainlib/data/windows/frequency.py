"""Find the times that follow a series' last one, by the rule that its own times keep."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.tables.times import shown
from trainlib.data.windows.gaps import find_gaps

_DAY = np.timedelta64(1, "D")
Times = NDArray[Any]


def week_of(times: Times) -> Any:
    """Return the length of a week in the unit of these times. Plain numbers may count days."""
    return 7 * _DAY if times.dtype.kind in "mM" else 7


def times_after(history: Times, last: Any, count: int, all_times: Times) -> Times:
    """Return the `count` times after `last`, which is among the sorted times of `history`.

    `all_times` are those of every series, which tell a missing row from a holiday.

    Raises:
        ValueError: With the reason, as the end of a sentence about the history.
    """
    if len(history) < 2:
        raise ValueError("has only one time")
    if history.dtype.kind == "M" and (in_month := _monthly_rule(history)):
        step = np.diff(history.astype("datetime64[M]")).min()
        return in_month(last.astype("datetime64[M]") + step * np.arange(1, count + 1))
    if (is_pause := _pauses(history)) is None:
        raise ValueError("has times that are not evenly spaced")
    if is_pause.any():
        return _by_weekly_rule(history, is_pause, last, count, all_times)
    step = np.diff(history).min()
    if history.dtype.kind != "f":
        return np.asarray(last + step * np.arange(1, count + 1))
    step = np.ptp(history) / np.rint(np.ptp(history) / step)  # One step has more rounding in it.
    return np.array([float(f"{last + step * n:.14g}") for n in range(1, count + 1)])


def runs_day_and_night(history: Times) -> bool:
    """Whether these dates come several times a day, evenly and with no pause."""
    if len(history) < 2 or np.diff(history).min() > np.timedelta64(12, "h"):
        return False
    return (is_pause := _pauses(history)) is not None and not is_pause.any()


def _pauses(history: Times) -> NDArray[np.bool_] | None:
    """Return which steps are long and yet no gaps, or None unless all are multiples of one."""
    steps = np.diff(history)
    if not steps.min().astype(bool):  # A local hour comes twice when the clocks go back.
        return None
    multiples = steps / steps.min()
    if not np.allclose(multiples, multiples.round(), rtol=0, atol=1e-3):
        return None
    is_long: NDArray[np.bool_] = multiples > 1.5
    if is_long.any():
        is_long &= ~find_gaps(history, np.arange(len(history)), np.zeros(len(history), np.int64))
    return is_long


def _monthly_rule(history: Times) -> Callable[[Times], Times] | None:
    """Return a function from months to their times, if the history has one time in a month."""
    months, days = history.astype("datetime64[M]"), history.astype("datetime64[D]")
    steps = np.diff(months).astype(np.int64)
    if steps.min() == 0 or (steps % steps.min()).any():
        return None
    time_of_day, day_of_month = history[0] - days[0], (days - _first_day(months)).max()
    rules: list[Callable[[Times], Times]] = [
        lambda at: _last_day(at) + time_of_day,
        lambda at: np.minimum(_first_day(at) + day_of_month, _last_day(at)) + time_of_day,
        lambda at: np.busday_offset(_last_day(at), 0, "backward") + time_of_day,
        lambda at: np.busday_offset(_first_day(at), 0, "forward") + time_of_day,
    ]
    return next((rule for rule in rules if np.array_equal(rule(months), history)), None)


def _first_day(months: Times) -> Times:
    return months.astype("datetime64[D]")


def _last_day(months: Times) -> Times:
    return _first_day(months + 1) - _DAY


def _by_weekly_rule(
    history: Times, is_pause: NDArray[np.bool_], last: Any, count: int, all_times: Times
) -> Times:
    """Go on with the same times in every week, as business days and office hours do."""
    week, elapsed = week_of(history), history - history[0]
    if elapsed[-1] < week or is_pause.sum() < 2:
        raise ValueError("has pauses, and is too short to show when they recur")
    slots = np.unique(elapsed % week)

    def number_of(since_first: Any) -> Any:
        return since_first // week * len(slots) + np.searchsorted(slots, since_first % week)

    # A holiday is one for all series, and comes again within a year.
    is_holiday = is_pause & (np.diff(np.searchsorted(all_times, history)) == 1)
    is_holiday &= elapsed[-1] - elapsed[1:] < 56 * week
    if (skips := np.flatnonzero(is_holiday & (np.diff(number_of(elapsed)) > 1))).size:
        raise ValueError(
            f"has pauses that do not recur each week, such as holidays, the first after "
            f"{shown(history[skips[0]])}"
        )
    numbers = int(number_of(last - history[0])) + np.arange(1, count + 1)
    return np.asarray(history[0] + numbers // len(slots) * week + slots[numbers % len(slots)])
