"""Tell a gap in a series from a pause that its calendar explains, such as a night or a weekend."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import Positions

_HOUR, _DAY = 3600.0, 86400.0
_NIGHT = 6 * _HOUR  # The shortest.
_MOST_HOLIDAYS = 3  # Working days in a row, as at Christmas.


def find_gaps(times: NDArray[Any], ranks: Positions, series: Positions) -> NDArray[np.bool_]:
    """Return, for each row but the last, whether its series lacks rows before the next one.

    Args:
        times: The distinct dates or numbers of all series, in order.
        ranks: For each row, the place of its time. Rows are in order of series and then of time.
        series: For each row, the number of its series.
    """
    is_dated = times.dtype.kind == "M"
    clock = _clock(times)
    is_inside, steps = np.diff(series) == 0, np.diff(clock[ranks])
    own = steps[is_inside]
    step = np.quantile(own, 0.25, method="lower")
    # The tolerance is that of months. Where few steps are alike, the times were never meant to be
    # even, and only an outage stands out.
    if np.isclose(own, step, rtol=0.11, atol=0).mean() < 0.3:
        return np.asarray(is_inside & (steps > 10 * np.quantile(own, 0.9, method="lower")))
    is_gap: NDArray[np.bool_] = is_inside & (steps > 1.5 * step)
    is_gap[is_inside] &= ~_is_even(own, series[1:][is_inside])
    before, after = ranks[:-1][is_gap], ranks[1:][is_gap]
    if is_dated and step < _DAY * 0.9:
        since_1970 = (times[0] - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        is_gap[is_gap] = ~_is_daily_pause(clock + since_1970, step, before, after)
    elif step <= 3 * _DAY if is_dated else step == 1:  # Numbers may count days too.
        days = np.rint(clock / _DAY if is_dated else clock).astype(np.int64)
        # A day on which another series has a row is no holiday.
        is_gap[is_gap] = ~(_are_days_off(days, before, after) & (after - before == 1))
    return is_gap


def find_strays(times: NDArray[Any], ranks: Positions, series: Positions) -> Positions:
    """Return the rows that are followed far too soon, in series that otherwise step evenly."""
    is_inside, steps = np.diff(series) == 0, np.diff(_clock(times)[ranks])
    steps, own = steps / np.median(steps[is_inside]), series[1:]
    is_short, is_usual = is_inside & (steps <= 0.5), is_inside & (np.abs(steps - 1) < 0.11)
    short, usual, count = (np.bincount(own, each) for each in (is_short, is_usual, is_inside))
    return np.flatnonzero(is_short & ((usual > 0.7 * count) & (short <= 0.05 * count))[own])


def _clock(times: NDArray[Any]) -> NDArray[np.float64]:
    """Return the seconds since the first time, or for numbers the difference."""
    elapsed = times - times[0]
    return np.asarray(elapsed / (np.timedelta64(1, "s") if times.dtype.kind in "mM" else 1), float)


def _is_even(steps: NDArray[Any], series: Positions) -> NDArray[np.bool_]:
    """Return, for each step, whether all of its series' are alike. Each may have its own rate."""
    firsts = np.flatnonzero(np.diff(series, prepend=-1))
    is_even = np.maximum.reduceat(steps, firsts) <= 1.5 * np.minimum.reduceat(steps, firsts)
    counts = np.diff(firsts, append=len(steps))
    return np.repeat(is_even & (counts > 1), counts)


def _are_days_off(days: Positions, before: Positions, after: Positions) -> NDArray[np.bool_]:
    """Return whether only weekends and holidays lie between each pair of places in `days`.

    Data that has every day of the week has no holidays.
    """
    counts = np.bincount((np.unique(days) + 3) % 7, minlength=7)  # NumPy's day 0 is a Thursday.
    is_open = (counts > counts.max() / 10) | (np.ptp(days) < 8)
    first, last = (days[each].astype("datetime64[D]") for each in (before, after))
    missed = np.busday_count(first + 1, last, is_open.tolist())
    return np.asarray(missed <= (0 if is_open.all() else _MOST_HOLIDAYS))


def _is_daily_pause(
    seconds: NDArray[Any], step: float, before: Positions, after: Positions
) -> NDArray[np.bool_]:
    """Return whether each pair of places in `seconds` spans a night, a daily break or days off."""
    days = (seconds // _DAY).astype(np.int64)
    most_days = max(2, len(np.unique(days)) / 2)
    lengths, pauses = seconds[after] - seconds[before], np.diff(seconds)
    # A break is known by the time of day at which it begins, and by its length.
    key = np.rint(seconds[before] % _DAY / step) * 1j + np.rint(lengths / step)
    breaks, counts = np.unique(key[np.unique(before, return_index=True)[1]], return_counts=True)
    is_break: NDArray[np.bool_] = np.isin(key, breaks[counts >= most_days])
    closures = pauses[pauses >= max(_NIGHT, 4 * step)]
    has_weekends = len(np.unique(days % 7)) < 7 <= np.ptp(days)
    if len(closures) < (1 if has_weekends else most_days):
        return is_break
    # Apart from whole days, a closure is as long as the others. The clocks may have changed by an
    # hour, or a day may have ended a few hours early.
    excess = (lengths - np.median(closures % _DAY) + _HOUR) % _DAY
    is_closure = (lengths >= _NIGHT) & (excess <= 5 * _HOUR)
    return np.asarray(is_break | (is_closure & _are_days_off(days, before, after)))
