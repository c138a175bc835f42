"""Put sessions in order by a score, among those whose scores can be compared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trainlib.checkpoint.history import brief
from trainlib.errors import nearest
from trainlib.reporting.session_report import Score, SessionReport
from trainlib.utils.directions import mode_by_name


class Place(NamedTuple):
    """A session's place in a ranking.

    Attributes:
        group: From 1. Sessions share one if they have the same metric, measured on the same data.
        rank: From 1, within its group. Both are None if it has no score.
    """

    session: SessionReport
    score: Score | None
    group: int | None = None
    rank: int | None = None

    def text(self) -> str:
        if (score := self.score) is None:
            return "-"
        epoch = "" if score.epoch is None else f" (epoch {score.epoch})"
        return f"{score.metric} {brief(score.value)}{epoch}"


def ranked(sessions: Sequence[SessionReport], metric: str | None, mode: str | None) -> list[Place]:
    """Return the largest group first, and each with its best first.

    Without a `metric`, each session has the score of its own first monitor.
    """
    if metric is not None and sessions:
        metric = full_name(metric, [name for each in sessions for name in each.scores])
        stated = (each.modes[metric] for each in sessions if metric in each.modes)
        mode = mode or direction_of(metric, next(stated, None))
    groups: dict[tuple[object, ...], list[tuple[float, SessionReport, Score]]] = {}
    unscored = []
    for session in sessions:
        name = metric or next(iter(session.bests), "")
        score = session.scores.get(name)
        if score is None or math.isnan(score.value):
            unscored.append(Place(session, score))
            continue
        is_max = (mode or session.modes.get(name)) == "max"
        members = groups.setdefault((name, is_max, score.basis), [])
        members.append((-score.value if is_max else score.value, session, score))
    return [
        Place(session, score, group, rank)
        for group, members in enumerate(sorted(groups.values(), key=len, reverse=True), 1)
        for rank, (_, session, score) in enumerate(sorted(members, key=lambda each: each[0]), 1)
    ] + unscored


def full_name(metric: str, known: Sequence[str]) -> str:
    """A name without a group, such as "accuracy", is the validation's."""
    for name in (metric, f"val/{metric}"):
        if name in known:
            return name
    raise ValueError(f"no run has the score {metric!r}; {nearest(metric, dict.fromkeys(known))}")


def direction_of(metric: str, stated: str | None) -> str:
    if (mode := stated or mode_by_name(metric)) is None:
        raise ValueError(
            f"it is not known whether a higher or a lower {metric!r} is better; add --mode max or "
            "--mode min"
        )
    return mode
