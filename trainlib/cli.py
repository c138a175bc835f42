"""The `trainlib` command: ls, show, compare, plot, verify, join and prune."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from trainlib.checkpoint import cleanup
from trainlib.checkpoint.finding import find_session, sessions_in
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.whole_weights import join
from trainlib.errors import SessionError, TrainlibError, listed
from trainlib.reporting.columns import scalars, select
from trainlib.reporting.comparison import best_first, comparison, differing_settings, listing
from trainlib.reporting.facts import settings
from trainlib.reporting.matrices import Matrix, cell_text, separate
from trainlib.reporting.plot import plot_history
from trainlib.reporting.ranking import Place, direction_of, full_name, ranked
from trainlib.reporting.rows import Rows, cell
from trainlib.reporting.session_report import SessionReport
from trainlib.reporting.study_record import is_study, read_study, studies_in
from trainlib.reporting.terminal import columns, say
from trainlib.storage.layout import to_json
from trainlib.storage.paths import local_path, to_path
from trainlib.utils.redaction import redacted, redacted_text
from trainlib.utils.text import byte_count, fitted_table, printable, table
from trainlib.version import VERSION

_WHEN = "a date such as 2026-03-01, or an age such as 30m, 12h, 7d or 2w"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_ABOUT_DIR = "the directory or URL in which names are found (default: chkpt)"
_EXAMPLES = """examples:
  trainlib ls
  trainlib ls --since 7d --metric test/accuracy
  trainlib show baseline --json
  trainlib compare baseline wider
  trainlib plot baseline wider -o curves.png
  trainlib verify runs/chkpt
  trainlib ls s3://bucket/chkpt
  trainlib join baseline --epoch best -o model.pt
  trainlib prune --older-than 30d --yes

exit status: 0 done, 1 verify found damage, 2 the command could not be carried out"""


class _Result(NamedTuple):
    """What a command gives: data for `--json`, the same as text, and the exit status."""

    data: Any
    text: str
    status: int = 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "join":
            result = _join(options)
        else:
            result = options.run(_found(options), options)
    except (TrainlibError, ValueError, ImportError, OSError) as error:
        say(printable(f"trainlib {options.command}: {error}"), sys.stderr)
        return 2
    say(to_json(result.data, indent=1).rstrip() if options.json else result.text)
    return result.status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainlib",
        description="Look at training sessions. They may be running; only prune changes any.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trainlib {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for run, about in (
        (_ls, "list sessions, the best first, with their state, epochs and best score"),
        (_show, "give one session's options, history and checkpoints"),
        (_compare, "rank sessions, or a study's points, and show the settings that differ"),
        (_plot, "draw learning curves to a picture"),
        (_verify, "check every checkpoint's checksums, and exit with 1 on damage"),
        (_prune, "list the checkpoints that can go, and with --yes delete them"),
    ):
        command = commands.add_parser(run.__name__[1:], help=about, description=about)
        command.set_defaults(run=run)
        command.add_argument(
            "sessions",
            nargs="*",
            metavar="SESSION",
            help="a session or a study, or a directory of them (default: all in DIR)",
        )
        command.add_argument("-d", "--dir", default="chkpt", help=_ABOUT_DIR)
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if run in (_show, _plot):
            about = "loss, val/loss or a group such as grad_norm/; may be repeated"
            command.add_argument("-m", "--metric", action="append", help=f"only this: {about}")
        if run in (_ls, _compare):
            about = "rank by this score, such as val/accuracy or test/loss (default: the monitor)"
            command.add_argument("-m", "--metric", help=about)
            about = "whether a lower or a higher one is better, if its name does not say"
            command.add_argument("--mode", choices=("min", "max"), help=about)
            command.add_argument("--top", type=_count, metavar="N", help="only the best N")
            about = f"only sessions written to since {_WHEN}"
            command.add_argument("--since", type=_moment, metavar="WHEN", help=about)
    _add_prune_options(commands.choices["prune"])
    commands.choices["ls"].add_argument(
        "--sort", choices=("score", "name", "time"), help="by default score, and with --json name"
    )
    plot = commands.choices["plot"]
    plot.add_argument("-o", "--output", default="history.png", help="(default: history.png)")
    plot.add_argument("-x", choices=("epoch", "step"), default="epoch", help="(default: epoch)")
    _add_join(commands)
    return parser


def _add_prune_options(command: argparse.ArgumentParser) -> None:
    about = "best, latest or both; what save_model wrote always stays (default: best,latest)"
    command.add_argument("--keep", type=_kinds, default="best,latest", help=about)
    about = f"only sessions last written to before {_WHEN}"
    command.add_argument("--older-than", type=_moment, metavar="WHEN", help=about)
    command.add_argument("--yes", action="store_true", help="delete them")


def _kinds(text: str) -> set[str]:
    if not (kinds := {each.strip() for each in text.lower().split(",")}) <= {"best", "latest"}:
        raise argparse.ArgumentTypeError(f"give best, latest or best,latest, not {text!r}")
    return kinds


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a number from 1, not {text!r}")
    return int(text)


def _moment(text: str) -> datetime:
    """A date with no time zone is in local time."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.strip().lower()):
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"give {_WHEN}, not {text!r}") from None


def _add_join(commands: Any) -> None:
    about = "write a checkpoint's weights as one plain state dict, even if it is in shards"
    command = commands.add_parser("join", help=about, description=about)
    command.add_argument(
        "source", help="a checkpoint's directory, or a session's name or directory"
    )
    command.add_argument(
        "-o", "--output", required=True, help="the file to write, such as model.pt"
    )
    command.add_argument("-d", "--dir", default="chkpt", help=_ABOUT_DIR)
    command.add_argument("--epoch", help="of a session: a number, best or latest (default: latest)")
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _found(options: argparse.Namespace) -> list[SessionReport]:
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


def _ls(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
    places = _places(sessions, options)
    if (order := options.sort or ("name" if options.json else "score")) == "name":
        places.sort(key=lambda place: sessions.index(place.session))
    elif order == "time":
        places.sort(key=lambda place: str(place.session.record.get("time", "")))
    lines = [listing(places) + _faults(sessions)] if places else []
    for study in options.unnamed_studies:
        lines.append(printable(f"{study} is a study; give it to `trainlib compare` or `ls`"))
    data = [{**_summary(place), "bytes": place.session.size} for place in places]
    return _Result(data, "\n".join(lines) or "no sessions")


def _show(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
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
        _history_table(rows, alone),
        *(_matrix_table(name, matrix, history) for name, matrix in matrices.items()),
        table(saved) if checkpoints else "no checkpoints",
    ]
    info = session.record if session.faults else Session.at(session.path).info
    data = {**info, **summary, "history": rows, "checkpoints": checkpoints}
    return _Result(data, "\n\n".join(filter(None, parts)))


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


def _compare(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
    if options.studies and sessions:
        raise SessionError("compare studies with one another, or sessions; `plot` takes both")
    if options.studies:
        return _compare_points(options)
    if not (places := _places(_some(sessions, options), options)):
        return _Result([], "no sessions")
    text = comparison(places, columns()) + _faults(sessions)
    places.sort(
        key=lambda place: sessions.index(place.session)
    )  # JSON has them as they were given.
    data = []
    for place, own in zip(places, differing_settings([p.session for p in places]), strict=True):
        row, labelled = place.session.scored_row, place.session.labelled
        scores = scalars(row) | {name: each.value for name, each in labelled.items()}
        data.append({**_summary(place), "options": own, "scored_epoch": row.get("epoch")})
        data[-1]["scores"] = scores
    return _Result(data, text)


def _compare_points(options: argparse.Namespace) -> _Result:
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
    return _Result(list(shown if options.top else points), shown.numbered(columns()))


def _prune(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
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
    return _Result(data, "\n".join([*lines, verdict if data else "nothing to prune"]))


def _plot(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
    for fault in _faults(_some(sessions, options)).splitlines()[1:]:
        say(fault, sys.stderr)
    histories = [session.history for session in sessions if len(session.history)]
    for study in options.studies:
        histories += study.curves(with_name=len(options.studies) + len(sessions) > 1)
    plot_history(*histories, metrics=options.metric, x=options.x, path=options.output)
    data = {"path": options.output, "sessions": [history.name for history in histories]}
    return _Result(data, printable(f"wrote {options.output}"))


def _verify(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
    reports = [session.verify() for session in _some(sessions, options)]
    lines = []
    for report in reports:
        verdict = "DAMAGED" if report["faults"] else "sound"
        lines.append(f"{report['name']}: {verdict} (checkpoints: {report['checkpoints']})")
        lines += [f"  {fault}" for fault in report["faults"]]
    is_damaged = any(report["faults"] for report in reports)
    return _Result(reports, "\n".join(map(printable, lines)), int(is_damaged))


def _join(options: argparse.Namespace) -> _Result:
    epoch = int(options.epoch) if (options.epoch or "").isdecimal() else options.epoch
    if isinstance(epoch, str) and epoch not in ("best", "latest"):
        raise ValueError(f"--epoch takes a number, best or latest, not {epoch!r}")
    output = local_path(options.output, "the joined file")
    omitted = join(to_path(options.dir), options.source, epoch, output)
    text = f"wrote {options.output}"
    if omitted:
        text += f", without the {len(omitted)} frozen weights that the checkpoint leaves out"
    return _Result({"path": options.output, "omitted": omitted}, printable(text))
