"""Lay out the windows that end at each series' last row, and the times that follow them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainlib.data.source import Positions
from trainlib.data.tables.features import places_by_name
from trainlib.data.tables.frame_library import column_like, take_rows
from trainlib.data.tables.frames import frame_column
from trainlib.data.tables.times import spelled_like
from trainlib.data.windows.frequency import Times, runs_day_and_night, times_after, week_of
from trainlib.data.windows.gaps import find_gaps
from trainlib.data.windows.panel import Panel, read_series, read_times
from trainlib.errors import listed, logger


class Future(NamedTuple):
    """A panel with one window for each series, and where its values come from.

    Attributes:
        past_rows: For each window, the rows of its lookback in the earlier panel.
        known_rows: For each window, the rows of its horizon in the frame `known`, if there is one.
    """

    panel: Panel
    past_rows: Positions
    known_rows: Positions | None


def future_of(panel: Panel, lookback: int, horizon: int, known: Any) -> Future:
    """`known` is a frame that holds the times of the horizon, or None to infer them."""
    series = _with_lookback(panel, lookback)
    if known is None:
        known_rows = None
        added, places = _inferred_times(panel, series, horizon)
    else:
        added, places = _given_times(panel, known)
    # Read as one column, since a few dates alone may be ambiguous.
    stamps = column_like(panel.stamps, [*panel.stamps.to_list(), *added])
    times, firsts, ranks = np.unique(read_times(stamps, panel.time), True, True)
    past_ranks, future_ranks = ranks[panel.ranks], ranks[len(panel.stamps) + places]
    if known is not None:
        series, known_rows = _rows_in(known, future_ranks, panel, past_ranks, series, horizon)
        future_ranks = future_ranks[known_rows]
        _check_follow(panel, times, past_ranks, series, future_ranks)
    past_rows = panel.stops[series, None] + np.arange(-lookback, 0)
    span = lookback + horizon
    beyond = np.full((len(series), horizon), len(panel.order))  # The frame has no such row.
    result = panel._replace(
        order=np.hstack([panel.order[past_rows], beyond]).ravel(),
        ranks=np.hstack([past_ranks[past_rows], future_ranks]).ravel(),
        times=times,
        stamps=take_rows(stamps, firsts),
        starts=span * np.arange(len(series)),
        own_starts=None,
        stops=span * np.arange(1, len(series) + 1),
        since_gap=span * np.arange(len(series)),
        keys=take_rows(panel.keys, series) if panel.series else None,
    )
    return Future(result, past_rows, known_rows)


def _with_lookback(panel: Panel, lookback: int) -> Positions:
    """Return the series whose last rows fill a lookback."""
    has_lookback = panel.stops - panel.since_gap >= lookback
    if not has_lookback.any():
        raise ValueError(
            f"every series has a gap among its last {lookback} rows; fill in those rows, or pass "
            'gaps="ignore" to from_frame to take the rows as they come'
        )
    _report_left_out(
        panel, np.flatnonzero(~has_lookback), f"do not end with {lookback} rows without a gap"
    )
    return np.flatnonzero(has_lookback)


def _report_left_out(panel: Panel, series: Positions, reason: str) -> None:
    if series.size:
        names = listed(panel.names(series))
        logger.info("%d series %s, and get no forecast: %s", len(series), reason, names)


def _zone_of(column: Any) -> Any:
    return getattr(take_rows(column, [0]).to_list()[0], "tzinfo", None)


def _inferred_times(panel: Panel, series: Positions, horizon: int) -> tuple[list[Any], Positions]:
    """Return new values of the time column, and for each series the places of its own in them."""
    times, zone = panel.times, _zone_of(panel.stamps)
    times = times.astype(np.int64) if times.dtype.kind in "iu" else times
    # Days and office hours keep to the local clock when that changes. Plain hours do not.
    local = times
    if zone is not None:
        local = np.array([t.replace(tzinfo=None) for t in panel.stamps.to_list()], times.dtype)
    found: dict[bytes, int] = {}
    added, numbers, firsts = [], [], np.concatenate([[0], panel.stops])
    for code in series.tolist():
        own = panel.ranks[firsts[code] : firsts[code + 1]]
        if (key := own.tobytes()) not in found:
            found[key] = len(found)
            # A new series may not yet have met a weekend, which the others know of.
            is_new = times[own[-1]] - times[own[0]] < 3 * week_of(times)
            rows = slice(None) if is_new and own[-1] - own[0] < len(own) else own
            is_local = zone is not None and not runs_day_and_night(times[rows])
            clock = local if is_local else times
            try:
                added.append((times_after(clock[rows], clock[own[-1]], horizon), is_local))
            except ValueError as reason:
                raise ValueError(
                    f"the times that follow in column {panel.time!r} are not known, since "
                    f"{panel.whose(code)} {reason}; give them in a frame, as future(known=frame)"
                ) from None
        numbers.append(found[key])
    places = horizon * np.array(numbers)[:, None] + np.arange(horizon)
    new, are_local = zip(*added, strict=True)
    return _spelled(panel, np.concatenate(new), np.repeat(are_local, horizon)), places


def _spelled(panel: Panel, times: Times, are_local: Any = False) -> list[Any]:
    values = spelled_like(panel.stamps.to_list(), panel.times, times, are_local)
    if values is None:
        raise ValueError(
            f"column {panel.time!r} holds {panel.stamps.to_list()[-1]!r}, and later times cannot "
            "be written in that way; convert it to dates first, as pandas.to_datetime does"
        )
    return values


def _given_times(panel: Panel, known: Any) -> tuple[list[Any], Positions]:
    """Return the times of `known` as the time column would hold them, and each row's place."""
    given = frame_column(known, panel.time)
    if len(given) == 0:
        raise ValueError("known has no rows; it needs those of each series' horizon")
    own, theirs = (take_rows(each, [0]).to_list()[0] for each in (panel.stamps, given))
    places = np.arange(len(given))
    if _zone_of(panel.stamps) is None and type(own) is type(theirs) and _zone_of(given) is None:
        return given.to_list(), places
    times, places = np.unique(read_times(given, panel.time), return_inverse=True)
    is_alike = len({each.dtype.kind == "M" for each in (times, panel.times)}) == 1
    if not is_alike or (_zone_of(panel.stamps) is None) != (_zone_of(given) is None):
        raise ValueError(
            f"column {panel.time!r} of known holds {theirs!r}, where the frame's holds {own!r}; "
            "give both the same type and time zone"
        )
    return _spelled(panel, times), places


def _rows_in(
    known: Any,
    ranks: Positions,
    panel: Panel,
    past_ranks: Positions,
    series: Positions,
    horizon: int,
) -> tuple[Positions, Positions]:
    """Return the series that go on, and for each the rows of `known` that follow its last.

    Where `known` lacks a column of the series, as a calendar does, its rows hold for all of them.
    """
    shared = [name for name in panel.series if name in known.columns]
    codes, names = read_series(known, shared)
    code_of = _codes_among(names, panel, shared)[series]
    lasts = past_ranks[panel.stops[series] - 1]
    has_ended = (code_of < 0) & (lasts < lasts.max())
    _report_left_out(panel, series[has_ended], "have ended, and are not in known")
    series, code_of, lasts = series[~has_ended], code_of[~has_ended], lasts[~has_ended]

    count = int(max(ranks.max(), lasts.max())) + 1
    order = np.lexsort((ranks, codes))
    keys = (codes * count + ranks)[order]
    if (repeats := np.flatnonzero(np.diff(keys) == 0)).size:
        when = take_rows(known[panel.time], order[repeats[:1]]).to_list()[0]
        raise ValueError(
            f"known has several rows at the time {when}; keep one for each series"
            f"{f', which the columns {listed(panel.series)} name' if panel.series else ''}"
        )
    firsts = np.searchsorted(keys, code_of * count + lasts, "right")
    available = np.searchsorted(keys, (code_of + 1) * count) - firsts
    if (short := np.flatnonzero(available < horizon)).size:
        raise ValueError(
            f"known has {available[short[0]]} rows after the last of "
            f"{panel.whose(series[short[0]])}, and the horizon needs {horizon}; add the others"
        )
    return series, order[firsts[:, None] + np.arange(horizon)]


def _codes_among(names: Sequence[Any], panel: Panel, columns: list[Any]) -> Positions:
    """Return each series' place in `names`, which are values of these columns, or -1."""
    if not columns:
        return np.zeros(len(panel.stops), np.int64)
    codes, own = read_series(panel.keys, columns)
    return np.array([-1 if at is None else at for at in places_by_name(own, names)])[codes]


def _check_follow(
    panel: Panel, times: Times, past_ranks: Positions, series: Positions, ranks: Positions
) -> None:
    """Refuse a horizon that does not follow its series at that series' own pace."""
    past_codes = np.repeat(np.arange(len(panel.stops)), np.diff(panel.stops, prepend=0))
    codes = np.concatenate([past_codes, np.repeat(series, ranks.shape[1])])
    order = np.argsort(codes, kind="stable")
    codes, ranks = codes[order], np.concatenate([past_ranks, ranks.ravel()])[order]
    is_new, is_inside = order[1:] >= len(past_ranks), np.diff(codes) == 0
    steps = np.diff(times[ranks])
    # Even times have a usual step, which months keep to within a tenth or two.
    shortest, usual = np.quantile(steps[is_inside & ~is_new], [0, 0.25], method="lower")
    is_odd = is_inside & (steps < 0.8 * shortest) & (shortest > 0.8 * usual)
    if panel.skips_gaps:
        is_odd |= find_gaps(times, ranks, codes)
    if (odd := np.flatnonzero(is_odd & is_new)).size:
        before, after = times[ranks[odd[0] : odd[0] + 2]]
        raise ValueError(
            f"with the rows of known, {panel.whose(codes[odd[0]])} steps from {before} to {after}, "
            "unlike its earlier rows; known needs one row for each time of the horizon"
        )
