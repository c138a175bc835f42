"""Lay out the windows that end at each series' last row, and the times that follow them."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import Positions
from trainlib.data.tables.categories import places_among
from trainlib.data.tables.frame_library import column_like, take_rows
from trainlib.data.tables.frames import column_values, factorize, frame_column
from trainlib.data.tables.times import shown, spelled_like
from trainlib.data.tables.values import spelling_key
from trainlib.data.windows.frequency import Times, runs_day_and_night, times_after, week_of
from trainlib.data.windows.gaps import find_gaps
from trainlib.data.windows.panel import Panel, read_times
from trainlib.errors import listed, logger

_HAVE_ENDED = "end before the others and lack their next rows in known"


class Future(NamedTuple):
    """A panel with one window for each series, and where its values come from.

    Attributes:
        past_rows: For each window, the rows of its lookback in the earlier panel.
        known_rows: For each window, the rows of its horizon in the frame `known`, if there is one.
    """

    panel: Panel
    past_rows: Positions
    known_rows: Positions | None


def future_of(
    panel: Panel, lookback: int, horizon: int, known: Any, covariates: Collection[Any]
) -> Future:
    """`known` is a frame with the times and `covariates` of the horizon, or None to infer times."""
    series = _with_lookback(panel, lookback)
    if known is None:
        known_rows = None
        added, places = _inferred_times(panel, series, horizon)
    else:
        added, places = _given_times(panel, known)
        _check_series_columns(known, panel, covariates)
    # Read as one column, since a few dates alone may be ambiguous.
    stamps = column_like(panel.stamps, [*panel.stamps.to_list(), *added])
    times, firsts, ranks = np.unique(read_times(stamps, panel.time), True, True)
    past_ranks, future_ranks = ranks[panel.ranks], ranks[len(panel.stamps) + places]
    if known is not None:
        series, known_rows = _rows_in(known, future_ranks, panel, past_ranks, series, horizon)
        follows = _follows(panel, times, past_ranks, series, future_ranks[known_rows])
        _report_left_out(panel.names(series[~follows]), _HAVE_ENDED)
        series, known_rows = series[follows], known_rows[follows]
        future_ranks = future_ranks[known_rows]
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
    reason = f"do not end with {lookback} rows without a gap"
    _report_left_out(panel.names(np.flatnonzero(~has_lookback)), reason)
    return np.flatnonzero(has_lookback)


def _report_left_out(names: Sequence[Any], reason: str) -> None:
    if names:
        logger.warning("%d series %s, and get no forecast: %s", len(names), reason, listed(names))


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
                added.append((times_after(clock[rows], clock[own[-1]], horizon, clock), is_local))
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


def _check_series_columns(known: Any, panel: Panel, covariates: Collection[Any]) -> None:
    """Refuse a frame that names its series elsewhere, which would pass for a calendar."""
    others = [
        each for each in known.columns if each not in (panel.time, *panel.series, *covariates)
    ]
    for name in (name for name in panel.series if name not in known.columns):
        if name in getattr(getattr(known, "index", None), "names", ()):
            frame_column(known, name)  # Its error says what to do.
        own = set(map(spelling_key, panel.keys[name].to_list()))
        for other in others:
            texts = {spelling_key(each) for each in known[other].to_list() if isinstance(each, str)}
            is_alike = get_close_matches(spelling_key(name), [spelling_key(other)], cutoff=0.7)
            if is_alike or 2 * len(texts & own) > len(texts):
                raise ValueError(
                    f"known has no column {name!r}, and its {other!r} seems to name the series; "
                    "rename it, or if the rows hold for all series, drop it"
                )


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
    code_of, codes = _series_codes(known, panel)
    code_of, lasts = code_of[series], past_ranks[panel.stops[series] - 1]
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
    is_short = available < horizon
    if (short := np.flatnonzero(is_short & (lasts == lasts.max()))).size:
        raise ValueError(
            f"known has {available[short[0]]} rows after the last of "
            f"{panel.whose(series[short[0]])}, and the horizon needs {horizon}; add the others"
        )
    _report_left_out(panel.names(series[is_short]), _HAVE_ENDED)
    return series[~is_short], order[firsts[~is_short, None] + np.arange(horizon)]


def _series_codes(known: Any, panel: Panel) -> tuple[Positions, Positions]:
    """Return a number for each series and for each row of `known`, equal where the names are."""
    shared = [name for name in panel.series if name in known.columns]
    codes = np.zeros(len(panel.stops) + len(known), np.int64)
    for name in shared:
        label = f"column {name!r} of known"
        (own, names), (rows, given) = (
            factorize(column_values(frame_column(each, name), label), label)
            for each in (panel.keys, known)
        )
        found = enumerate(places_among(given, names, label), len(names))
        places = np.array([new if at is None else at for new, at in found])[rows]
        codes = factorize(codes * (len(names) + len(given)) + np.r_[own, places], label)[0]
    own, rows = np.split(codes, [len(panel.stops)])
    distinct, firsts = np.unique(rows, return_index=True)
    if (new := firsts[~np.isin(distinct, own)]).size:
        names = list(zip(*(take_rows(known[name], new).to_list() for name in shared), strict=True))
        names = [each[0] for each in names] if len(shared) == 1 else names
        _report_left_out(names, "are in known but have no history")
    return own, rows


def _follows(
    panel: Panel, times: Times, past_ranks: Positions, series: Positions, ranks: Positions
) -> NDArray[np.bool_]:
    """Return whether each horizon follows its series at that series' own pace.

    That is an error for the series that reach the latest time. The others may have ended.
    """
    lasts = past_ranks[panel.stops - 1]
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
    is_odd &= is_new
    if (odd := np.flatnonzero(is_odd & (lasts[codes[1:]] == lasts[series].max()))).size:
        before, after = map(shown, times[ranks[odd[0] : odd[0] + 2]])
        raise ValueError(
            f"with the rows of known, {panel.whose(codes[odd[0]])} steps from {before} to {after}, "
            "unlike its earlier rows; known needs one row for each time of the horizon"
        )
    return ~np.isin(series, codes[1:][is_odd])
