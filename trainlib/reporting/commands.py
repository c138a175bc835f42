"""What each command of `trainlib` does, given the arguments that cli.py has parsed."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainlib.checkpoint import cleanup, whole_weights
from trainlib.checkpoint.finding import find_session, sessions_in
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.session import Session
from trainlib.errors import SessionError, listed
from trainlib.reporting.columns import scalars, select
from trainlib.reporting.comparison import (
    best_first,
    calls_table,
    comparison,
    differing_settings,
    listing,
)
from trainlib.reporting.facts import settings
from trainlib.reporting.matrices import Matrix, cell_text, separate
from trainlib.reporting.plot import plot_history
from trainlib.reporting.ranking import Place, direction_of, full_name, ranked
from trainlib.reporting.rows import Rows, cell
from trainlib.reporting.session_report import SessionReport
from trainlib.reporting.study_record import is_study, read_study, studies_in
from trainlib.reporting.terminal import columns, say
from trainlib.storage.paths import local_path, to_path
from trainlib.utils.redaction import redacted, redacted_text
from trainlib.utils.text import byte_count, fitted_table, printable, table


class Result(NamedTuple):
    """What a command gives: data for `--json`, the same as text, and the exit status."""

    data: Any
    text: str
    status: int = 0


def find_sessions(options: argparse.Namespace) -> list[SessionReport]:
    """The sessions that the arguments name. Studies are put in `options.studies`."""
    root, studies = to_path(options.dir), []
    if not options.sessions and not root.is_dir():
        raise SessionError(f"there is no directory {root}; pass your trainer's chkpt_dir")
    paths, directories = [], [] if options.sessions else [root]
    for path in map(to_path, options.sessions):
        places = [root / str(path), path] if isinstance(path, Path) else [path]
        if study := next(filter(is_study, places), None):
            studies.append(study)
            continue
        try:
            paths.append(find_session(root, path))
        except SessionError:
            if not path.is_dir():
                raise
            directories.append(path)
    options.unnamed_studies = [each for directory in directories for each in studies_in(directory)]
    paths += [each for directory in directories for each in sessions_in(directory)]
    if options.command == "verify" or (
        options.command not in ("ls", "prune") and not paths and not studies
    ):
        studies += options.unnamed_studies
    if options.command not in ("compare", "plot"):
        paths += [member for study in studies for member in sessions_in(study)]
    options.studies = [
        read_study(each) for each in studies if options.command in ("compare", "plot")
    ]
    reports = [SessionReport(path) for path in dict.fromkeys(paths)]
    if len({report.name for report in reports}) < len(reports):
        for report in reports:
            report.name = report.history.name = redacted_text(str(report.path))
    return reports


def _some(sessions: list[SessionReport], options: argparse.Namespace) -> list[SessionReport]:
    if not sessions and not options.studies:
        raise SessionError(f"there is no session in {', '.join(options.sessions) or options.dir}")
    return sessions


def _best(bests: Mapping[str, Any]) -> list[str]:
    return [f"{name} {brief(b['value'])} (epoch {b['epoch']})" for name, b in bests.items()]


def _faults(sessions: Sequence[SessionReport]) -> str:
    return "".join(f"\n{printable(fault)}" for session in sessions for fault in session.faults)


def _places(sessions: list[SessionReport], options: argparse.Namespace) -> list[Place]:
    if options.since is not None:
        sessions = [each for each in sessions if each.time and each.time >= options.since]
    places = ranked(sessions, options.metric, options.mode)
    return [each for each in places if options.top is None or 0 < (each.rank or 0) <= options.top]


def _summary(place: Place) -> dict[str, Any]:
    score = place.score and {key: getattr(place.score, key) for key in ("metric", "value", "epoch")}
    return {**place.session.summary(), "score": score, "group": place.group, "rank": place.rank}


def ls(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    places = _places(sessions, options)
    if (order := options.sort or ("name" if options.json else "score")) == "name":
        places.sort(key=lambda place: sessions.index(place.session))
    elif order == "time":
        places.sort(key=lambda place: str(place.session.record.get("time", "")))
    lines = [listing(places) + _faults(sessions)] if places else []
    for study in options.unnamed_studies:
        lines.append(
            printable(f"{study} is a study; see `trainlib compare {study}`, or `ls` of it")
        )
    data = [{**_summary(place), "bytes": place.session.size} for place in places]
    return Result(data, "\n".join(lines) or "no sessions")


def show(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    if len(_some(sessions, options)) > 1:
        raise SessionError(f"name one session of {len(sessions)}; `trainlib ls` lists them")
    (session,) = sessions
    summary, checkpoints, history = session.summary(), session.checkpoints(), session.history
    names = ["epoch", "step", *select(history.names, options.metric)] if len(history) else []
    alone, matrices = separate(names[2:])
    rows = list(history)
    if options.metric:
        rows = [{name: row[name] for name in names if name in row} for row in rows]
    head = [[key, cell(summary[key])] for key in ("name", "path", "state", "epoch", "step", "time")]
    head += [["best", best] for best in _best(session.bests)]
    head += [["scored", Place(session, each).text()] for each in session.labelled.values()]
    head += [[key, session.record[key]] for key in ("command",) if key in session.record]
    saved = [["checkpoint", "size", "holds"]]
    for each in checkpoints:
        holds = "weights, resume state" if each["resumable"] else "weights"
        saved.append([each["name"], byte_count(each["bytes"]), holds])
    parts = [
        table(head) + _faults(sessions),
        table([*settings(session.record).items()]),
        calls_table(session, columns()),
        _history_table(rows, alone),
        *(_matrix_table(name, matrix, history) for name, matrix in matrices.items()),
        table(saved) if checkpoints else "no checkpoints",
    ]
    info = session.record if session.faults else Session.at(session.path).info
    data = {**info, **summary, "history": rows, "checkpoints": checkpoints}
    return Result(data, "\n\n".join(filter(None, parts)))


def _history_table(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> str:
    names = ["epoch", "step", *names]
    lines = [[cell(row.get(name)) for name in names] for row in rows]
    return fitted_table([names, *lines], columns(), keys=2) if rows else ""


def _matrix_table(name: str, matrix: Matrix, history: History) -> str:
    row = matrix.row_to_show(history)
    title = printable(f"{name} [{matrix.size}] at epoch {row['epoch']}")
    if not matrix.is_small:
        return f"{title}: `trainlib plot` draws it, and --json gives its cells"
    lines = [[index, *map(cell_text, line)] for index, line in enumerate(matrix.values(row))]
    return f"{title}\n{table([['', *matrix.headings], *lines])}"


def compare(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    if options.studies and sessions:
        raise SessionError("compare studies with one another, or sessions; `plot` takes both")
    if options.studies:
        return _compare_points(options)
    if not (places := _places(_some(sessions, options), options)):
        return Result([], "no sessions")
    text = comparison(places, columns()) + _faults(sessions)
    places.sort(
        key=lambda place: sessions.index(place.session)
    )  # JSON has them as they were given.
    data = []
    for place, own in zip(places, differing_settings(places), strict=True):
        row, labelled = place.session.scored_row, place.session.labelled
        scores = scalars(row) | {name: each.value for name, each in labelled.items()}
        data.append({**_summary(place), "options": own, "scored_epoch": row.get("epoch")})
        data[-1]["scores"] = scores
    return Result(data, text)


def _compare_points(options: argparse.Namespace) -> Result:
    is_alone, points = len(options.studies) == 1, Rows()
    for study in options.studies:
        rows = redacted(study.summary())
        points += [row if is_alone else {"study": study.name, **row} for row in rows]
    members = [member for study in options.studies for member in study.members]
    modes = {member.monitor: member.mode for member in members if member.monitor}
    shown = points
    if metric := options.metric or (next(iter(modes)) if len(modes) == 1 else None):
        metric = full_name(metric, [name for member in members for name in member.scores or ()])
        mode = options.mode or direction_of(metric, modes.get(metric))
        shown = best_first(points, metric, mode)
    shown = Rows(shown[: options.top])
    return Result(list(shown if options.top else points), shown.numbered(columns()))


def prune(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    data: list[dict[str, Any]] = []
    rows, notes = [["session", "checkpoints", "size"]], []
    for report in _some(sessions, options):
        session, time = Session.at(report.path), report.time
        if options.older_than and not (time and time < options.older_than):
            continue
        if report.state == "damaged" or session.storage.is_locked():
            notes.append(
                f"{report.name} is {'damaged' if report.faults else 'running'}, and is left alone"
            )
            continue
        # A study predicts with the best weights of its members.
        keep = options.keep | {"best"} if is_study(report.path.parent) else options.keep
        if sizes := (cleanup.prune if options.yes else cleanup.unwanted)(session, keep):
            names, total = list(map(str, sizes)), sum(sizes.values())
            data.append({"name": report.name, "checkpoints": names, "bytes": total})
            rows.append([report.name, listed(names, 3), byte_count(total)])
    freed = byte_count(sum(each["bytes"] for each in data))
    verdict = f"freed {freed}" if options.yes else f"would free {freed}; add --yes to delete them"
    lines = [*([table(rows)] if data else []), *map(printable, notes)]
    return Result(data, "\n".join([*lines, verdict if data else "nothing to prune"]))


def plot(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    for fault in _faults(_some(sessions, options)).splitlines()[1:]:
        say(fault, sys.stderr)
    histories = [session.history for session in sessions if len(session.history)]
    for study in options.studies:
        histories += study.curves(with_name=len(options.studies) + len(sessions) > 1)
    plot_history(*histories, metrics=options.metric, x=options.x, path=options.output)
    data = {"path": options.output, "sessions": [history.name for history in histories]}
    return Result(data, printable(f"wrote {options.output}"))


def verify(sessions: list[SessionReport], options: argparse.Namespace) -> Result:
    reports = [session.verify() for session in _some(sessions, options)]
    lines = []
    for report in reports:
        verdict = "DAMAGED" if report["faults"] else "sound"
        lines.append(f"{report['name']}: {verdict} (checkpoints: {report['checkpoints']})")
        lines += [f"  {fault}" for fault in report["faults"]]
    is_damaged = any(report["faults"] for report in reports)
    return Result(reports, "\n".join(map(printable, lines)), int(is_damaged))


def join(options: argparse.Namespace) -> Result:
    epoch = int(options.epoch) if (options.epoch or "").isdecimal() else options.epoch
    if isinstance(epoch, str) and epoch not in ("best", "latest"):
        raise ValueError(f"--epoch takes a number, best or latest, not {epoch!r}")
    output = local_path(options.output, "the joined file")
    omitted = whole_weights.join(to_path(options.dir), options.source, epoch, output)
    text = f"wrote {options.output}"
    if omitted:
        text += f", without the {len(omitted)} frozen weights that the checkpoint leaves out"
    return Result({"path": options.output, "omitted": omitted}, printable(text))
