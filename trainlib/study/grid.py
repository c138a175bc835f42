"""A study's points and members, and the names of their sessions."""

import inspect
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from trainlib.errors import check_callable, check_count, listed, nearest
from trainlib.options import TrainOptions
from trainlib.reporting.study_record import NOT_SCORES, point_key
from trainlib.utils.config import plain_value
from trainlib.utils.redaction import redacted

Grid: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

TRAIN_DATA = "train_data"
_LONGEST_LABEL = 120
_MOST_MEMBERS = 100_000


class Point(NamedTuple):
    """One combination of the grid's values.

    Attributes:
        plain: The values as JSON holds them.
    """

    values: Mapping[str, Any]
    plain: Mapping[str, Any]
    for_build: Mapping[str, Any]
    for_train: Mapping[str, Any]


class Member(NamedTuple):
    """One point, seed and fold. The fold is None in a study that has none.

    Attributes:
        saved_name: The name in study.json, of a member that was read from there.
    """

    point: Point
    seed: int
    fold: int | None
    saved_name: str | None = None

    @property
    def name(self) -> str:
        """That of its session. It depends on nothing else in the grid, so the grid may grow."""
        if self.saved_name is not None:
            return self.saved_name
        plain = self.point.plain
        text = ",".join(f"{key}={plain[key]}" for key in sorted(plain))
        label = re.sub(r"[^\w.=,+-]+", "_", text, flags=re.ASCII)[:_LONGEST_LABEL]
        has_text = any(isinstance(value, str) for value in plain.values())
        if label != text or has_text:  # "1" is not 1, and some disks take "Adam" for "adam".
            label += f"-{zlib.crc32(point_key(plain).encode()):08x}"
        fold = "" if self.fold is None else f"fold={self.fold}"
        return ",".join(filter(None, [label, f"seed={self.seed}", fold]))


def check_size(**counts: int) -> None:
    if math.prod(counts.values()) > _MOST_MEMBERS:
        factors = " x ".join(f"{count:,} {what}" for what, count in counts.items() if count > 1)
        raise ValueError(
            f"a study has at most {_MOST_MEMBERS:,} members, and this one has at least {factors}; "
            "use fewer. seeds=7 is a count, and seeds=[7] is one seed"
        )


def _within_limit(values: Iterable[Any]) -> list[Any]:
    """All of them, or enough to show that they are too many. They may have no end."""
    return list(itertools.islice(values, _MOST_MEMBERS + 1))


def seeds_of(given: int | Iterable[int]) -> list[int]:
    if not isinstance(given, Iterable):
        check_size(seeds=check_count("seeds", given))
        return list(range(given))
    seeds = [check_count("each seed", seed, 0) for seed in _within_limit(given)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {seeds}")
    return seeds


def wants_train_data(build: Callable[..., Any]) -> bool:
    return TRAIN_DATA in inspect.signature(build).parameters


def points_of(grid: Grid | None, build: Callable[..., Any], seeds: int) -> list[Point]:
    check_callable("build", build)
    if hasattr(build, "state_dict") and not isinstance(build, type):
        raise TypeError(
            "a Study needs a function or a class that makes a new estimator for each member, "
            f"not a {type(build).__name__} that is already made"
        )
    points = [
        _point(values, build) for values in _combinations({} if grid is None else grid, seeds)
    ]
    seen: set[str] = set()
    for point in points:
        if (key := point_key(point.plain)) in seen:
            raise ValueError(
                f"two points of the grid are both recorded as {key}; a function or a class is "
                "known by its name, so give each a name of its own, or choose it in build"
            )
        seen.add(key)
    # Values that tell the points apart are being compared, and so are settings and no secrets.
    hidden = [each._replace(plain=redacted(each.plain)) for each in points]
    return hidden if len({point_key(each.plain) for each in hidden}) == len(points) else points


def find_point(points: Sequence[Point], given: Mapping[str, Any]) -> Point:
    """Return the one point that has these values, and perhaps more."""
    if not isinstance(given, Mapping):
        raise TypeError(f"point must be a mapping of the grid's values, as best is, not {given!r}")
    wanted = plain_value(given, "point")
    found = [each for each in points if plain_value(each.values, "point") == wanted] or [
        each for each in points if all(pair in each.plain.items() for pair in wanted.items())
    ]
    if len(found) != 1:
        raise ValueError(
            f"{len(found) or 'no'} points of the grid have the values {redacted(wanted)}; give one "
            f"of {listed([each.plain for each in found or points], 5)}"
        )
    return found[0]


def _combinations(grid: Grid, seeds: int) -> list[Mapping[str, Any]]:
    if not isinstance(grid, Mapping):
        if not (isinstance(grid, Sequence) and all(isinstance(each, Mapping) for each in grid)):
            raise TypeError(f"grid must be a mapping of lists, or a list of points, not {grid!r}")
        check_size(points=len(grid), seeds=seeds)
        found = list(grid)
    else:
        for key, values in grid.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise TypeError(f"grid[{key!r}] must list its values, as in [{values!r}]")
        lists = [_within_limit(values) for values in grid.values()]
        check_size(points=math.prod(map(len, lists)), seeds=seeds)
        found = [dict(zip(grid, each, strict=True)) for each in itertools.product(*lists)]
    if not found:
        raise ValueError("the grid has no point, because one of its lists is empty")
    return found


def _point(values: Mapping[str, Any], build: Callable[..., Any]) -> Point:
    signature, options = inspect.signature(build), TrainOptions.__annotations__
    parameters = signature.parameters.values()
    named = [
        each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for_build, for_train = {}, {}
    for key, value in values.items():
        if key in (*NOT_SCORES, "runs", TRAIN_DATA):
            raise ValueError(f"the study sets {key!r} itself, so it cannot be a key of the grid")
        if key in named or (takes_all and key not in options):
            for_build[key] = value
        elif key in options:
            for_train[key] = value
        else:
            raise TypeError(
                f"the grid's key {key!r} is neither a parameter of build nor an option of train; "
                f"{nearest(key, [*named, *options])}"
            )
    try:
        signature.bind(**for_build, **{TRAIN_DATA: None} if TRAIN_DATA in named else {})
    except TypeError as error:
        raise TypeError(f"build cannot be called for the point {dict(values)}: {error}") from None
    return Point(dict(values), plain_value(values, "the grid's point"), for_build, for_train)
