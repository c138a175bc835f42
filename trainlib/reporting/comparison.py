"""The tables of `trainlib ls` and `trainlib compare`."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from trainlib.reporting.columns import select
from trainlib.reporting.facts import settings
from trainlib.reporting.matrices import separate
from trainlib.reporting.ranking import Place
from trainlib.reporting.rows import Rows, cell
from trainlib.reporting.session_report import SessionReport
from trainlib.utils.text import byte_count, fitted_table, table

_APART = "Groups are scored by other metrics or on other data, so each is ranked on its own."


def listing(places: Sequence[Place]) -> str:
    rows = [["session", "state", "epochs", "steps", "score", "written", "size", "group"]]
    for place in places:
        session, summary = place.session, place.session.summary()
        rows.append([cell(summary[key]) for key in ("name", "state", "epoch", "step")])
        rows[-1] += [place.text(), _date(session.time), byte_count(session.size), cell(place.group)]
    if _has_groups(places):
        return f"{table(rows)}\n{_APART}"
    return table([row[:-1] for row in rows])


def _has_groups(places: Sequence[Place]) -> bool:
    return any((place.group or 1) > 1 for place in places)


def _date(time: datetime | None) -> str:
    return "-" if time is None else f"{time.astimezone():%Y-%m-%d %H:%M}"


def differing_settings(sessions: Sequence[SessionReport]) -> list[dict[str, Any]]:
    """Return for each session the settings in which any two differ."""
    known = [_settings_of(each.record) for each in sessions]

    def differs(key: str) -> bool:
        # That SGD has no betas, or that a script does not import a package, is no news.
        is_optional = key.startswith(("optimizer", "packages.", "data.", "eps"))
        values = (own.get(key) for own in known if own)
        return len({repr(each) for each in values if each is not None or not is_optional}) > 1

    keys = list(filter(differs, dict.fromkeys(key for own in known for key in own)))
    return [{key: own.get(key) for key in keys if key != "session_name"} for own in known]


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    flat = settings(record)
    flat.pop("start_from", None)  # "parent" says it.
    packages = record.get("packages", {}).items()
    flat |= {f"packages.{k}": v for k, v in packages if f"versions.{k}" not in flat}
    return flat | {f"data.{k}": v for k, v in record.get("data", {}).items()}


def comparison(places: Sequence[Place], width: int) -> str:
    """A row for each session: the scores that matter most, what sets it apart, and the rest."""
    sessions = [place.session for place in places]
    rows: list[dict[str, Any]] = []
    names = select(name for each in sessions for name in separate(each.scores)[0])
    first = [place.score.metric for place in places if place.score]
    first += [name for name in names if any(name in each.labelled for each in sessions)]
    for place, own in zip(places, differing_settings(sessions), strict=True):
        session, values = place.session, {k: v.value for k, v in place.session.scores.items()}
        row: dict[str, Any] = {"name": session.name}
        row |= {"group": place.group} if _has_groups(places) else {}
        row |= {name: values.get(name) for name in first} | own
        row |= {"state": session.state, "scored epoch": session.scored_row.get("epoch")}
        rows.append(row | {name: values.get(name) for name in names})
    text = fitted_table([list(rows[0]), *([*map(cell, row.values())] for row in rows)], width)
    return f"{text}\n{_APART}" if _has_groups(places) else text


def best_first(points: Rows, metric: str, mode: str) -> Rows:
    """Sort a study's points, with that column first. Points that are unfinished come last."""
    most = {row.get("study"): row["runs"] for row in sorted(points, key=lambda row: row["runs"])}

    def key(row: Mapping[str, Any]) -> tuple[int, float]:
        value = row.get(metric, math.nan)
        if math.isnan(value):
            return 2, 0.0
        return row["runs"] < most[row.get("study")], -value if mode == "max" else value

    ordered = sorted(points, key=key)
    return Rows({metric: row[metric], **row} if metric in row else row for row in ordered)
