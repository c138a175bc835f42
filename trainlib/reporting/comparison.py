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
from trainlib.utils.config import flat_config
from trainlib.utils.text import byte_count, fitted_table, table

_APART = "Groups are scored by other metrics or on other data, so each is ranked on its own."
_MODELS = "The models differ in their layers, settings or code; Trainer(config=...) can say how."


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


def differing_settings(places: Sequence[Place]) -> list[dict[str, Any]]:
    """Return the settings in which any two differ, of the calls that made their scores."""
    epochs = [p.score.epoch if p.score else p.session.scored_row.get("epoch") for p in places]
    pairs = zip(places, epochs, strict=True)
    return _differing([place.session.record_at(epoch) for place, epoch in pairs])


def _differing(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    known = list(map(_settings_of, records))

    def differs(key: str) -> bool:
        # That SGD has no betas, or that a script does not import a package, is no news.
        is_optional = key.startswith(("optimizer", "packages.", "data.", "eps", "loss"))
        values = (own.get(key) for own in known if own)
        return len({repr(each) for each in values if each is not None or not is_optional}) > 1

    keys = list(filter(differs, dict.fromkeys(key for own in known for key in own)))
    found = [{key: own.get(key) for key in keys if key != "session_name"} for own in known]
    # A hash of the model says little, and is shown only where nothing else tells two apart.
    told = [repr({**own, "seed": None}) for own in found]
    models = [record.get("model") for record in records]
    if len(set(zip(told, models, strict=True))) > len(set(told)):
        return [{**own, "model": model} for own, model in zip(found, models, strict=True)]
    return found


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    if not record:
        return {}
    flat = flat_config(settings(record), "")
    flat.pop("start_from", None)  # "parent" says it.
    flat["loss"] = record.get("loss")
    if record.get("trainable_parameters", flat.get("parameters")) != flat.get("parameters"):
        flat["trainable_parameters"] = record["trainable_parameters"]
    packages = record.get("packages", {}).items()
    flat |= {f"packages.{k}": v for k, v in packages if f"versions.{k}" not in flat}
    return flat | {f"data.{k}": v for k, v in record.get("data", {}).items()}


def calls_table(session: SessionReport, width: int) -> str:
    """A row for each call of `train`, if there were several, with what sets it apart."""
    if len(calls := session.calls) < 2:
        return ""
    found = _differing([{**session.record, **call} for call in calls])
    rows = [
        {"call": number, "from epoch": call["epoch"], "from step": call.get("step"), **own}
        for number, (call, own) in enumerate(zip(calls, found, strict=True), 1)
    ]
    return _table_of(rows, width)


def _table_of(rows: Sequence[Mapping[str, Any]], width: int) -> str:
    return fitted_table([list(rows[0]), *([*map(cell, row.values())] for row in rows)], width)


def comparison(places: Sequence[Place], width: int) -> str:
    """A row for each session: the scores that matter most, what sets it apart, and the rest."""
    sessions = [place.session for place in places]
    rows: list[dict[str, Any]] = []
    names = select(name for each in sessions for name in separate(each.scores)[0])
    first = [place.score.metric for place in places if place.score]
    first += [name for name in names if any(name in each.labelled for each in sessions)]
    for place, own in zip(places, differing_settings(places), strict=True):
        session, values = place.session, {k: v.value for k, v in place.session.scores.items()}
        row: dict[str, Any] = {"name": session.name}
        row |= {"group": place.group} if _has_groups(places) else {}
        row |= {name: values.get(name) for name in first} | own
        row |= {"state": session.state, "scored epoch": session.scored_row.get("epoch")}
        rows.append(row | {name: values.get(name) for name in names})
    notes = [_APART] * _has_groups(places) + [_MODELS] * ("model" in rows[0])
    return "\n".join([_table_of(rows, width), *notes])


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
