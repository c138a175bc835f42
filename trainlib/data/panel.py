"""A long frame of many series, laid out so that each window is a run of neighbouring rows."""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlib.data.frames import column_values, factorize, frame_column
from trainlib.data.source import Positions
from trainlib.data.values import warn_of_similar_classes
from trainlib.errors import listed, logger

_MOST_GAPS = 0.1  # Of the steps between times. With more, the times were never meant to be even.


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


def panel_of(frame: Any, time: Any, series: Any, span: int, stride: int) -> Panel:
    """`span` is the number of rows in a window."""
    times, ranks = np.unique(_times(frame, time), return_inverse=True)
    names: Sequence[Any] = [None]
    codes = np.zeros(len(ranks), np.int64)
    if series is not None:
        label = f"column {series!r}"
        codes, names = factorize(column_values(frame_column(frame, series), label), label)
        warn_of_similar_classes(names, label, "names of series", "spell them alike")
    order = np.lexsort((ranks, codes))
    codes, ranks = codes[order], ranks[order].astype(np.int64)
    is_same_series, steps = np.diff(codes) == 0, np.diff(ranks)
    if (repeats := np.flatnonzero(is_same_series & (steps == 0))).size:
        whose = "the frame" if series is None else f"the series {names[codes[repeats[0]]]!r}"
        raise ValueError(
            f"{whose} has several rows at the time {times[ranks[repeats[0]]]}; keep one of them, "
            "or name the column that tells them apart with series="
        )
    lengths = np.bincount(codes, minlength=len(names))
    _report_short(names, lengths, span)
    if gapped := [names[code] for code in np.unique(codes[1:][is_same_series & (steps > 1)])]:
        logger.warning(
            "the series %s lack times that others have, and their windows run across the gaps; "
            "fill in those rows if a step must always be as long",
            listed(gapped, 5),
        )
    _warn_of_shared_gaps(times, ranks[:-1][is_same_series & (steps == 1)], time)
    place = np.arange(len(codes)) - (np.cumsum(lengths) - lengths)[codes]
    starts = np.flatnonzero((place % stride == 0) & (place + span <= lengths[codes]))
    return Panel(order, ranks, times, starts, int((lengths >= span).sum()))


def _warn_of_shared_gaps(times: NDArray[Any], followed: Positions, column: Any) -> None:
    """`followed` are the places in `times` from which some series goes on to the next one.

    Long steps that come at even intervals, as nights and weekends do, are taken to be meant.
    """
    if len(times) < 2:
        return
    try:
        steps = np.diff(times)
        long = np.flatnonzero(steps > 1.5 * _median(steps))
        while _recur_evenly(long):
            long = np.flatnonzero(steps > 1.5 * _median(steps[long]))
    except TypeError:  # Periods and times of day, say, have an order but no such distances.
        return
    gaps = np.intersect1d(long, followed)
    if gaps.size and len(long) <= _MOST_GAPS * len(steps):
        logger.warning(
            "column %r is evenly spaced but for %d gaps, the first from %s to %s, and windows run "
            "across them; fill in those rows if a step must always be as long",
            *(column, gaps.size, times[gaps[0]], times[gaps[0] + 1]),
        )


def _median(values: NDArray[Any]) -> Any:
    return np.sort(values)[len(values) // 2]  # `np.median` does not take every kind of duration.


def _recur_evenly(places: Positions) -> bool:
    apart = np.diff(places)
    return len(apart) > 1 and np.isclose(apart, _median(apart), rtol=0.25).mean() > 0.6


def _report_short(names: Sequence[Any], lengths: Positions, span: int) -> None:
    if lengths.max(initial=0) < span:
        raise ValueError(
            f"the longest series has {lengths.max(initial=0)} rows, and a window needs {span}; "
            "shorten lookback or horizon"
        )
    if short := [names[code] for code in np.flatnonzero(lengths < span).tolist()]:
        logger.warning(
            "%d series have fewer than the %d rows of a window, and are left out: %s",
            *(len(short), span, listed(short)),
        )


def _times(frame: Any, name: Any) -> NDArray[Any]:
    """Values that sort in time order. Text would sort by its letters, so it is parsed."""
    values = column_values(frame_column(frame, name), f"column {name!r}")
    if not isinstance(next(iter(values), None), str):
        return values
    texts, inverse = np.unique(values.astype(str), return_inverse=True)
    try:
        return np.array([datetime.datetime.fromisoformat(text.strip()) for text in texts.tolist()])[
            inverse
        ]
    except ValueError as error:
        raise ValueError(
            f"column {name!r} holds text that is no date such as 2024-01-31 ({error}); convert it "
            "to dates or numbers first, as pandas.to_datetime does"
        ) from None
