"""A study on disk, and the means over its members that tables and plots show.

A study is a directory of sessions with a study.json. Each finished member has a result.json.
"""

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from trainlib.checkpoint.finding import check_session_name
from trainlib.checkpoint.history import History
from trainlib.checkpoint.session import Session
from trainlib.errors import SessionError, check_choice
from trainlib.storage.paths import AnyPath, is_dir, is_file

PLAN, RESULT = "study.json", "result.json"
STUDY_FORMAT = 1
NOT_SCORES = ("seed", "fold", "session", "best_epoch", "error")


class MemberRecord(NamedTuple):
    """One member's point, as plain data, and what is known of it.

    Attributes:
        scores: None unless it has finished.
    """

    point: Mapping[str, Any]
    scores: Mapping[str, float] | None
    history: History


class StudyRecord(NamedTuple):
    """What `trainlib compare` and `plot_history` need of a study."""

    name: str
    members: Sequence[MemberRecord]

    def by_point(self) -> list[list[MemberRecord]]:
        groups: dict[str, list[MemberRecord]] = {}
        for member in self.members:
            groups.setdefault(point_key(member.point), []).append(member)
        return list(groups.values())

    def summary(self) -> list[dict[str, Any]]:
        """A row for each point: its members that have finished, and their mean scores."""
        rows = []
        for members in self.by_point():
            finished = [each.scores for each in members if each.scores is not None]
            row = {**members[0].point, "runs": len(finished)}
            for name, (mean, spread) in _means(finished).items():
                row |= {name: mean, f"{name}_std": spread}
            rows.append(row)
        return rows

    def curves(self, with_name: bool) -> list["MeanHistory"]:
        """For each point that has begun, labelled by what sets it apart from the others."""
        groups = self.by_point()
        keys = dict.fromkeys(key for members in groups for key in members[0].point)
        varied = [k for k in keys if len({repr(each[0].point.get(k)) for each in groups}) > 1]
        found = []
        for members in groups:
            point = members[0].point
            parts = [f"{key}={point[key]}" for key in varied if key in point]
            label = ", ".join([self.name, *parts] if with_name or not parts else parts)
            if histories := [each.history for each in members if len(each.history)]:
                found.append(MeanHistory(histories, label))
        return found


class MeanHistory(History):
    """The mean of several histories, for as long as at least half of them go on.

    Attributes:
        lows, highs: A standard deviation to either side, but within the histories' own range.
    """

    def __init__(self, histories: Sequence[History], name: str) -> None:
        means: list[dict[str, float]] = []
        self.lows: list[dict[str, float]] = []
        self.highs: list[dict[str, float]] = []
        for index in range(statistics.median_high(map(len, histories))):
            rows = [each[index] for each in histories if index < len(each)]
            row = _means(rows)
            counters = {key: round(row[key][0]) for key in ("epoch", "step")}
            means.append({key: mean for key, (mean, _) in row.items()} | counters)
            low, high = {}, {}
            for key, (mean, spread) in row.items():
                values = [each[key] for each in rows if key in each]
                low[key] = max(mean - spread, min(values))
                high[key] = min(mean + spread, max(values))
            self.lows.append(low)
            self.highs.append(high)
        super().__init__(means, name)


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, tuple[float, float]]:
    """For each name, its mean and its sample standard deviation."""
    result = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        mean = sum(values) / len(values)
        squares = sum((value - mean) * (value - mean) for value in values)
        result[name] = mean, math.sqrt(squares / (len(values) - 1)) if values[1:] else math.nan
    return result


def point_key(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def is_study(path: AnyPath) -> bool:
    return is_file(path / PLAN)


def studies_in(root: AnyPath) -> list[AnyPath]:
    inside: Iterable[AnyPath] = root.iterdir() if is_dir(root) else ()
    return sorted(filter(is_study, inside), key=lambda path: path.name)


def read_plan(study: AnyPath) -> dict[str, Any]:
    with _parsed(study / PLAN) as plan:
        _require(plan, format=int)
        if plan["format"] > STUDY_FORMAT:
            raise SessionError(
                f"{study / PLAN} has format {plan['format']}, and this trainlib reads up to "
                f"{STUDY_FORMAT}; upgrade trainlib"
            )
        _require(plan, settings=dict, members=dict)
        for name, about in plan["members"].items():
            check_session_name(name)
            _require(about, point=dict)
        return plan


def read_result(session: AnyPath) -> dict[str, Any] | None:
    """None if the member has not finished."""
    if not is_file(session / RESULT):
        return None
    with _parsed(session / RESULT) as result:
        _require(result, best_epoch=int | None, monitor=str | None, mode=str | None, scores=dict)
        _require({"identity": {}, **result}, identity=dict)  # Release 0.1.0 wrote none.
        if result["best_epoch"] is not None:
            check_choice("mode", result["mode"], ("min", "max"))
            check_choice("monitor", result["monitor"], result["scores"])
        return {**result, "scores": {key: float(value) for key, value in result["scores"].items()}}


def read_study(study: AnyPath) -> StudyRecord:
    members = []
    for name, about in read_plan(study)["members"].items():
        result = read_result(study / name)
        history = Session.at(study / name).history if is_dir(study / name) else History()
        members.append(MemberRecord(about["point"], result and result["scores"], history))
    return StudyRecord(study.name, members)


@contextmanager
def _parsed(file: AnyPath) -> Iterator[dict[str, Any]]:
    """Give the file's content to a block that checks it, and name the file in any error."""
    try:
        yield json.loads(file.read_bytes())
    except OSError as error:  # The file may well be sound.
        raise SessionError(f"cannot read {file}: {error}") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise SessionError(
            f"cannot read {file}: {error}; mend it, or delete it to have it made anew"
        ) from error


def _require(content: object, **types: Any) -> None:
    for key, kind in types.items():
        if not isinstance(content, dict) or key not in content:
            raise ValueError(f"it lacks {key!r}")
        if not isinstance(content[key], kind):
            raise ValueError(f"its {key!r} cannot be a {type(content[key]).__name__}")
