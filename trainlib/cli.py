"""The `trainlib` command: list, show, compare, plot, verify and join. It changes no session."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainlib.checkpoint.finding import find_session, sessions_in
from trainlib.checkpoint.history import History, brief
from trainlib.checkpoint.whole_weights import join
from trainlib.errors import SessionError, TrainlibError
from trainlib.reporting.columns import scalars, select
from trainlib.reporting.facts import settings
from trainlib.reporting.matrices import Matrix, cell_text, separate
from trainlib.reporting.plot import plot_history
from trainlib.reporting.rows import Rows
from trainlib.reporting.session_report import SessionReport
from trainlib.reporting.study_record import is_study, read_study, studies_in
from trainlib.reporting.terminal import say
from trainlib.storage.layout import to_json
from trainlib.storage.paths import local_path, to_path
from trainlib.utils.redaction import redacted, redacted_text
from trainlib.utils.text import printable, table
from trainlib.version import VERSION

_WIDTH = 100
_ABOUT_DIR = "the directory or URL in which names are found (default: chkpt)"
_EXAMPLES = """examples:
  trainlib ls
  trainlib show baseline --json
  trainlib compare baseline wider
  trainlib plot baseline wider -o curves.png
  trainlib verify runs/chkpt
  trainlib ls s3://bucket/chkpt
  trainlib join baseline --epoch best -o model.pt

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
        description="Look at training sessions. Nothing is changed, so they may be running.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trainlib {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for run, about in (
        (_ls, "list sessions, the best first, with their state, epochs and best score"),
        (_show, "give one session's options, history and checkpoints"),
        (
            _compare,
            "show the options that differ between sessions, or a study's points, and scores",
        ),
        (_plot, "draw learning curves to a picture"),
        (_verify, "check every checkpoint's checksums, and exit with 1 on damage"),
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
    commands.choices["ls"].add_argument(
        "--sort", choices=("score", "name", "time"), help="by default score, and with --json name"
    )
    plot = commands.choices["plot"]
    plot.add_argument("-o", "--output", default="history.png", help="(default: history.png)")
    plot.add_argument("-x", choices=("epoch", "step"), default="epoch", help="(default: epoch)")
    _add_join(commands)
    return parser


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
    if options.command == "verify" or (options.command != "ls" and not paths and not studies):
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


def _cell(value: object) -> str:
    return "-" if value is None else brief(value) if isinstance(value, float) else str(value)


def _best(bests: Mapping[str, Any]) -> list[str]:
    return [f"{name} {brief(b['value'])} (epoch {b['epoch']})" for name, b in bests.items()]


def _faults(sessions: Sequence[SessionReport]) -> str:
    return "".join(f"\n{printable(fault)}" for session in sessions for fault in session.faults)


def _time_of(session: SessionReport) -> str:
    return str(session.record.get("time", ""))


def _ls(sessions: list[SessionReport], options: argparse.Namespace) -> _Result:
    order = options.sort or ("name" if options.json else "score")
    if order != "name":
        sessions = sorted(sessions, key=SessionReport.rank if order == "score" else _time_of)
    summaries = [session.summary() for session in sessions]
    rows = [["session", "state", "epochs", "steps", "best"]]
    for each in summaries:
        cells = [_cell(each[key]) for key in ("name", "state", "epoch", "step")]
        rows.append([*cells, *(_best(each["best"])[:1] or ["-"])])
    lines = [table(rows) + _faults(sessions)] if sessions else []
    for study in options.unnamed_studies:
        lines.append(printable(f"{study} is a study; give it to `trainlib compare` or `ls`"))
    return _Result(summaries, "\n".join(lines) or "no sessions")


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
    head = [
        [key, _cell(summary[key])] for key in ("name", "path", "state", "epoch", "step", "time")
    ]
    head += [["best", best] for best in _best(session.bests)]
    saved = [["checkpoint", "size", "holds"]]
    for each in checkpoints:
        holds = "weights, resume state" if each["resumable"] else "weights"
        saved.append([each["name"], f"{each['bytes'] / 2**20:.2f} MiB", holds])
    parts = [
        table(head) + _faults(sessions),
        table([*settings(session.record).items()]),
        *_history_tables(rows, alone),
        *(_matrix_table(name, matrix, history) for name, matrix in matrices.items()),
        table(saved) if checkpoints else "no checkpoints",
    ]
    data = {**session.record, **summary, "history": rows, "checkpoints": checkpoints}
    return _Result(data, "\n\n".join(filter(None, parts)))


def _history_tables(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> list[str]:
    """As many tables as it takes to keep the lines short. Each starts with the epoch and step."""
    if not rows:
        return []

    def column(name: str) -> list[str]:
        return [name, *(_cell(row.get(name)) for row in rows)]

    counters = [column("epoch"), column("step")]
    blocks = [list(counters)]
    for each in map(column, names):
        width = sum(max(map(len, cells)) + 2 for cells in (*blocks[-1], each))
        if width > _WIDTH and blocks[-1] != counters:
            blocks.append(list(counters))
        blocks[-1].append(each)
    return [table(list(zip(*block, strict=True))) for block in blocks]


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
        is_alone, points = len(options.studies) == 1, Rows()
        for study in options.studies:
            rows = redacted(study.summary())
            points += [row if is_alone else {"study": study.name, **row} for row in rows]
        return _Result(list(points), repr(points))
    known = [settings(session.record) for session in _some(sessions, options)]
    keys = dict.fromkeys(key for each in known for key in each if key != "session_name")
    differing = [key for key in keys if len({repr(each.get(key)) for each in known if each}) > 1]
    data = []
    for session, own in zip(sessions, known, strict=True):
        rows = [row for row in session.history if row.get("epoch") == session.history.best_epoch]
        row = (rows or session.history[-1:] or [{}])[0]
        changed = {key: own.get(key) for key in differing}
        scores = {"scored_epoch": row.get("epoch"), "scores": scalars(row)}
        data.append({**session.summary(), "options": changed, **scores})
    lines = [[key, *(_cell(each[key]) for each in data)] for key in ("name", "state", "epoch")]
    lines += [[key, *(own.get(key, "-") for own in known)] for key in differing]
    lines.append(["scores at epoch", *(_cell(each["scored_epoch"]) for each in data)])
    for name in select([name for each in data for name in separate(each["scores"])[0]]):
        lines.append([name, *(_cell(each["scores"].get(name)) for each in data)])
    return _Result(data, table(lines) + _faults(sessions))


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
