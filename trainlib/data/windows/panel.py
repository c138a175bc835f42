"""A long frame of many series, laid out so that each window is a run of neighbouring rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import Positions
from trainlib.data.tables.frames import column_values, factorize, frame_column
from trainlib.data.tables.times import ambiguity_error, date_readings, first_non_date
from trainlib.data.tables.values import check_spellings
from trainlib.data.windows.gaps import find_gaps
from trainlib.errors import listed, logger


class Panel(NamedTuple):
    """The rows of a frame in order of series and then of time, and where its windows begin.

    Attributes:
        order: For each of these rows, its position in the frame.
        ranks: For each of these rows, the place of its time in `times`.
        times: The distinct times of all series, in order.
        starts: For each window, its first row.
        series: How many have a window.
    """

    order: Positions
    ranks: Positions
    times: NDArray[Any]
    starts: Positions
    series: int


def panel_of(frame: Any, time: Any, series: Any, span: int, stride: int, gaps: str) -> Panel:
    """Lay out the windows of a frame. `span` is the number of rows in one."""
    times, ranks = np.unique(_times(frame, time), return_inverse=True)
    names: Sequence[Any] = [None]
    codes = np.zeros(len(ranks), np.int64)
    if series is not None:
        label = f"column {series!r}"
        codes, names = factorize(column_values(frame_column(frame, series), label), label)
        check_spellings(names, label)
    order = np.lexsort((ranks, codes))
    codes, ranks = codes[order], ranks[order].astype(np.int64)
    if (repeats := np.flatnonzero((np.diff(codes) == 0) & (np.diff(ranks) == 0))).size:
        whose = "the frame" if series is None else f"the series {names[codes[repeats[0]]]!r}"
        raise ValueError(
            f"{whose} has several rows at the time {times[ranks[repeats[0]]]}; keep one of them, "
            "or name the column that tells them apart with series="
        )
    lengths = np.bincount(codes, minlength=len(names))
    _report_short(names, lengths, span)
    place = np.arange(len(codes)) - (np.cumsum(lengths) - lengths)[codes]
    starts = np.flatnonzero((place % stride == 0) & (place + span <= lengths[codes]))
    if gaps == "skip":
        is_gap = find_gaps(times, ranks, codes)
        starts = _without_gaps(starts, span, is_gap, times[ranks], time)
    return Panel(order, ranks, times, starts, len(np.unique(codes[starts])))


def _without_gaps(
    starts: Positions, span: int, is_gap: NDArray[np.bool_], times: NDArray[Any], column: Any
) -> Positions:
    """Return the `starts` of those windows that cross no gap. `times` are those of the rows."""
    gaps_before = np.concatenate([[0], np.cumsum(is_gap)])
    kept: Positions = starts[gaps_before[starts + span - 1] == gaps_before[starts]]
    if len(kept) == len(starts):
        return kept
    at = int(is_gap.argmax())
    found = (
        f"column {column!r} has {is_gap.sum()} gaps, the first from {times[at]} to {times[at + 1]}"
    )
    if len(kept) == 0:
        raise ValueError(
            f"{found}, and every window of {span} rows crosses one; fill in those rows, or pass "
            'gaps="ignore" to take the rows as they come'
        )
    logger.info("%s; %d of %d windows are left out", found, len(starts) - len(kept), len(starts))
    return kept


def _report_short(names: Sequence[Any], lengths: Positions, span: int) -> None:
    if lengths.max(initial=0) < span:
        raise ValueError(
            f"the longest series has {lengths.max(initial=0)} rows, and a window needs {span}; "
            "shorten lookback or horizon"
        )
    if short := [names[code] for code in np.flatnonzero(lengths < span).tolist()]:
        logger.info(
            "%d series have fewer than the %d rows of a window, and are left out: %s",
            *(len(short), span, listed(short)),
        )


def _times(frame: Any, name: Any) -> NDArray[Any]:
    """Return a column as dates, durations or numbers. Text would sort by its letters."""
    label = f"column {name!r}"
    values = column_values(frame_column(frame, name), label)
    if len(readings := date_readings(values)) > 1:
        raise ambiguity_error(label, values, readings)
    if readings or values.dtype.kind in "iufm" or values.size == 0:
        return readings[0] if readings else values
    if hasattr(values[0], "hour"):  # Times of day.
        return np.array([f"1970-01-01T{each}" for each in values], "datetime64[us]")
    try:
        return column_values(values.astype(np.float64), label)
    except (TypeError, ValueError):
        raise ValueError(
            f"{label} holds {first_non_date(values)!r}, which is no date such as 2024-01-31, or is "
            "not written as the others are; convert it to dates or numbers first, as "
            "pandas.to_datetime does"
        ) from None
