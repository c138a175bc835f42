"""A long frame of many series, laid out so that each window is a run of neighbouring rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import Positions
from trainlib.data.tables.frame_library import take_rows
from trainlib.data.tables.frames import column_values, factorize, frame_column
from trainlib.data.tables.times import (
    ambiguity_error,
    date_readings,
    first_non_date,
    lacks_century,
    shown,
)
from trainlib.data.tables.values import check_spellings
from trainlib.data.windows.gaps import find_gaps, find_strays
from trainlib.errors import listed, logger

_MOST_CALENDARS = 8


class Panel(NamedTuple):
    """The rows of a frame in order of series and then of time, and where its windows begin.

    Attributes:
        time, series: The names of the frame's columns that say when a row is, and whose.
        order: For each of these rows, its position in the frame.
        ranks: For each of these rows, the place of its time in `times`.
        times: The distinct times of all series, in order.
        stamps: Those times as the frame has them, in a column of its library.
        starts: For each window, its first row.
        own_starts: The same with `origins="own"`, if that gives other windows.
        stops: For each series, the row after its last.
        since_gap: For each series, the first row after its last gap.
        keys: A frame with a row for each series, if there are columns to name them.
    """

    time: Any
    series: list[Any]
    order: Positions
    ranks: Positions
    times: NDArray[Any]
    stamps: Any
    starts: Positions
    own_starts: Positions | None
    stops: Positions
    since_gap: Positions
    keys: Any
    skips_gaps: bool

    def series_of(self, rows: Positions) -> Positions:
        return np.searchsorted(self.stops, rows, "right")

    def names(self, series: Positions) -> list[Any]:
        if not self.series:
            return [()] * len(series)
        codes, names = read_series(take_rows(self.keys, series), self.series)
        return [names[code] for code in codes.tolist()]

    def whose(self, code: Any) -> str:
        """Return the words for one series in an error."""
        return f"the series {self.names(np.array([code]))[0]!r}" if self.series else "the frame"


class Cutting(NamedTuple):
    """How windows are cut from each series. These are arguments of `from_frame`."""

    lookback: int
    horizon: int
    stride: int
    gaps: str
    origins: str


def panel_of(frame: Any, time: Any, series: list[Any], how: Cutting) -> Panel:
    """Lay out the windows of a frame."""
    column, span = frame_column(frame, time), how.lookback + how.horizon
    times, firsts, ranks = np.unique(read_times(column, time), True, True)
    codes, names = read_series(frame, series)
    order = np.lexsort((ranks, codes))
    codes, ranks = codes[order], ranks[order].astype(np.int64)
    if (repeats := np.flatnonzero((np.diff(codes) == 0) & (np.diff(ranks) == 0))).size:
        whose = f"the series {names[codes[repeats[0]]]!r}" if series else "the frame"
        raise ValueError(
            f"{whose} has several rows at the time {shown(times[ranks[repeats[0]]])}; keep one "
            "of them, or name the column that tells them apart with series="
        )
    lengths = np.bincount(codes, minlength=len(names))
    _report_short(names, lengths, how)
    stops, skips_gaps = np.cumsum(lengths), how.gaps == "skip"
    if skips_gaps and (strays := find_strays(times, ranks, codes)).size:
        one, other = map(shown, times[ranks[strays[0] : strays[0] + 2]])
        whose = f"the series {names[codes[strays[0]]]!r}" if series else "the frame"
        raise ValueError(
            f"{whose} has rows at {one} and at {other}, far closer than its others, and each would "
            'count as a step; drop one, or pass gaps="ignore" to take the rows as they come'
        )
    is_gap = find_gaps(times, ranks, codes) if skips_gaps else np.zeros(len(codes) - 1, bool)
    since_gap = stops - lengths
    np.maximum.at(since_gap, codes[1:][is_gap], np.flatnonzero(is_gap) + 1)

    place = np.arange(len(codes)) - (stops - lengths)[codes]
    possible = np.flatnonzero(place + span <= lengths[codes])
    starts = own_starts = possible[place[possible] % how.stride == 0]
    if how.origins == "shared" and how.stride > 1:
        clock = _shared_clock(ranks, codes, place, lengths[codes] >= span)
        before_origin = how.lookback - 1
        starts = possible[(clock[possible + before_origin] - before_origin) % how.stride == 0]
    has_future = bool((stops - since_gap >= how.lookback).any())
    starts = _without_gaps(starts, span, is_gap, times[ranks], time, has_future)
    own_starts = own_starts[_crosses_no_gap(own_starts, span, is_gap)]
    return Panel(
        time=time,
        series=series,
        order=order,
        ranks=ranks,
        times=times,
        stamps=take_rows(column, firsts),
        starts=starts,
        own_starts=None if np.array_equal(starts, own_starts) else own_starts,
        stops=stops,
        since_gap=since_gap,
        keys=take_rows(frame[series], order[stops - 1]) if series else None,
        skips_gaps=skips_gaps,
    )


def read_series(frame: Any, columns: list[Any]) -> tuple[Positions, Sequence[Any]]:
    """Return the number of each row's series, and their names: tuples, for several columns."""
    codes = np.zeros(len(frame), np.int64)
    names: list[tuple[Any, ...]] = [()]
    for name in columns:
        label = f"column {name!r}"
        own, values = factorize(column_values(frame_column(frame, name), label), label)
        check_spellings(values, label)
        codes, pairs = factorize(codes * len(values) + own, label)
        names = [(*names[pair // len(values)], values[pair % len(values)]) for pair in pairs]
    return codes, [each[0] for each in names] if len(columns) == 1 else names


def _shared_clock(
    ranks: Positions, codes: Positions, place: Positions, is_used: NDArray[np.bool_]
) -> Positions:
    """Return each row's count of steps since the first time of the series with its calendar.

    Series keep one calendar if most of their steps are those of all their times together. Any other
    series counts its own rows, as `place` does.
    """
    clock, rows = place.copy(), np.flatnonzero(is_used)
    for _ in range(_MOST_CALENDARS):
        own = codes[rows]
        is_next = np.diff(factorize(ranks[rows], "times")[0], prepend=0) == 1
        keeps_it = (2 * np.bincount(own, is_next & (place[rows] > 0)) >= np.bincount(own))[own]
        clock[rows[keeps_it]] = factorize(ranks[rows[keeps_it]], "times")[0]
        if keeps_it.all() or not keeps_it.any():
            break
        rows = rows[~keeps_it]
    return clock


def _crosses_no_gap(starts: Positions, span: int, is_gap: NDArray[np.bool_]) -> NDArray[np.bool_]:
    gaps_before = np.concatenate([[0], np.cumsum(is_gap)])
    return np.asarray(gaps_before[starts + span - 1] == gaps_before[starts])


def _without_gaps(
    starts: Positions,
    span: int,
    is_gap: NDArray[np.bool_],
    times: NDArray[Any],
    column: Any,
    has_future: bool,
) -> Positions:
    """Return the `starts` of those windows that cross no gap. `times` are those of the rows."""
    kept: Positions = starts[_crosses_no_gap(starts, span, is_gap)]
    if len(kept) == len(starts):
        return kept
    at = int(is_gap.argmax())
    before, after = map(shown, times[at : at + 2])
    found = f"column {column!r} has {is_gap.sum()} gaps, the first from {before} to {after}"
    if len(kept) == 0 and not has_future:
        raise ValueError(
            f"{found}, and every window of {span} rows crosses one; fill in those rows, or pass "
            'gaps="ignore" to take the rows as they come'
        )
    logger.info("%s; %d of %d windows are left out", found, len(starts) - len(kept), len(starts))
    return kept


def _report_short(names: Sequence[Any], lengths: Positions, how: Cutting) -> None:
    span = how.lookback + how.horizon
    if lengths.max(initial=0) < max(how.lookback, 2):  # A lookback alone is enough for `future`.
        raise ValueError(
            f"the longest series has {lengths.max(initial=0)} rows, and a window needs {span}; "
            "shorten lookback or horizon"
        )
    if short := [names[code] for code in np.flatnonzero(lengths < span).tolist()]:
        logger.info(
            "%d series have fewer than the %d rows of a window, and are left out: %s",
            *(len(short), span, listed(short)),
        )


def read_times(column: Any, name: Any) -> NDArray[Any]:
    """Return a column as dates, durations or numbers. Text would sort by its letters."""
    label = f"column {name!r}"
    values = column_values(column, label)
    if len(readings := date_readings(values)) > 1:
        raise ambiguity_error(label, values, readings)
    if readings or values.dtype.kind in "iufm" or values.size == 0:
        return readings[0] if readings else values
    if hasattr(values[0], "hour"):  # Times of day.
        return np.array([f"1970-01-01T{each}" for each in values], "datetime64[us]")
    try:
        return column_values(values.astype(np.float64), label)
    except (TypeError, ValueError):
        text = first_non_date(values)
        fault = "is no date such as 2024-01-31, or is not written as the others are"
        raise ValueError(
            f"{label} holds {text!r}, whose century is not known; write the years with four digits"
            if lacks_century(text)
            else f"{label} holds {text!r}, which {fault}; convert it to dates or numbers first, as "
            "pandas.to_datetime does"
        ) from None
