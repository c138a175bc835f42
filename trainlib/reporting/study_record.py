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
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.session import Session
from trainlib.errors import SessionError, check_choice
from trainlib.storage.paths import AnyPath, is_dir, is_file

PLAN, RESULT = "study.json", "result.json"
STUDY_FORMAT = 1
NOT_SCORES = ("seed", "fold", "session", "best_epoch", "error")
_MOST_NAMED, _NAMED_OF_MANY = 8, 5  # Points in a plot.


class MemberRecord(NamedTuple):
    """One member's point, as plain data, and what is known of it.

    Attributes:
        scores: None unless it has finished.
        monitor, mode: The score by which its best epoch was chosen, and "min" or "max".
    """

    point: Mapping[str, Any]
    scores: Mapping[str, float] | None
    history: History
    monitor: str | None = None
    mode: str | None = None

    @staticmethod
    def of(
        point: Mapping[str, Any], result: Mapping[str, Any] | None, history: History
    ) -> "MemberRecord":
        if result is None:
            return MemberRecord(point, None, history)
        return MemberRecord(point, result["scores"], history, result["monitor"], result["mode"])


class StudyRecord(NamedTuple):
    """What `trainlib compare` and `plot_history` need of a study."""

    name: str
    members: Sequence[MemberRecord]

    def by_point(self) -> list[list[MemberRecord]]:
        groups: dict[str, list[MemberRecord]] = {}
        for member in self.members:
            groups.setdefault(point_key(member.point), []).append(member)
        return list(groups.values())

    def monitors(self) -> set[str | None]:
        """Return those of the members that have finished. A ranking needs exactly one."""
        return {each.monitor for each in self.members if each.scores is not None}

    def ranking(self) -> dict[int, float]:
        """Return each point's mean of the monitor, best first, by its place in `by_point()`.

        A point is left out if a member has not finished, or if its mean is not finite.
        """
        monitor, *others = self.monitors() or [None]
        if monitor is None or others:
            return {}
        means, signed = {}, {}
        for index, members in enumerate(self.by_point()):
            mean = sum((each.scores or {}).get(monitor, math.nan) for each in members) / len(
                members
            )
            if math.isfinite(mean):
                means[index], signed[index] = mean, -mean if members[0].mode == "max" else mean
        return {index: means[index] for index in sorted(signed, key=signed.__getitem__)}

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
        """Return one for each point that has begun, labelled by what sets it apart from the others.

        Of many points the best few come first, with their scores, and the rest are in the
        background.
        """
        groups, ranking = self.by_point(), self.ranking()
        labels = _labels([members[0].point for members in groups])
        order = dict.fromkeys(range(len(groups)))
        if is_many := len(groups) > _MOST_NAMED:
            order = dict.fromkeys(ranking) | order
        found: list[MeanHistory] = []
        for index in order:
            label = ", ".join(filter(None, [self.name * with_name, labels[index]])) or self.name
            if histories := [each.history for each in groups[index] if len(each.history)]:
                is_best = len(groups) > 1 and index == next(iter(ranking), None)
                if is_many and index in ranking:
                    score = f"{groups[index][0].monitor} {brief(ranking[index])}"
                    label += f" ({'best, ' * is_best}{score})"
                curve = MeanHistory(histories, label)
                curve.is_best = is_best
                curve.is_background = is_many and len(found) >= _NAMED_OF_MANY
                found.append(curve)
        return found


def _labels(points: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the values that vary, with three digits, or as many more as tell the points apart."""
    keys = dict.fromkeys(key for point in points for key in point)
    varied = [key for key in keys if len({repr(point.get(key)) for point in points}) > 1]

    def label(point: Mapping[str, Any], digits: int) -> str:
        own = {key: point[key] for key in varied if key in point}
        short = {k: f"{v:.{digits}g}" for k, v in own.items() if isinstance(v, float)}
        return ", ".join(f"{key}={value}" for key, value in (own | short).items())

    most = len({label(point, 17) for point in points})
    by_digits = ([label(point, digits) for point in points] for digits in range(3, 18))
    return next(labels for labels in by_digits if len(set(labels)) == most)


class MeanHistory(History):
    """The mean of several histories, for as long as at least half of them go on.

    Attributes:
        lows, highs: A standard deviation to either side, but within the histories' own range.
        is_best, is_background: Whether a plot makes it stand out, or draws it in grey.
    """

    is_best = is_background = False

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
        members.append(MemberRecord.of(about["point"], result, history))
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
