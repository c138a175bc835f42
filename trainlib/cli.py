"""The `trainlib` command: its arguments, its output and its exit status."""

import argparse
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from trainlib.errors import TrainlibError
from trainlib.reporting import commands
from trainlib.reporting.terminal import say
from trainlib.storage.layout import to_json
from trainlib.utils.text import printable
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


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "join":
            result = commands.join(options)
        else:
            result = options.run(commands.find_sessions(options), options)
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
    parsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for run, about in (
        (commands.ls, "list sessions, the best first, with their state, epochs and best score"),
        (commands.show, "give one session's options, history and checkpoints"),
        (commands.compare, "rank sessions, or a study's points, and show the settings that differ"),
        (commands.plot, "draw learning curves to a picture"),
        (commands.verify, "check every checkpoint's checksums, and exit with 1 on damage"),
        (commands.prune, "list the checkpoints that can go, and with --yes delete them"),
    ):
        command = parsers.add_parser(run.__name__, help=about, description=about)
        command.set_defaults(run=run)
        command.add_argument(
            "sessions",
            nargs="*",
            metavar="SESSION",
            help="a session or a study, or a directory of them (default: all in DIR)",
        )
        command.add_argument("-d", "--dir", default="chkpt", help=_ABOUT_DIR)
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if run in (commands.show, commands.plot):
            about = "loss, val/loss or a group such as grad_norm/; may be repeated"
            command.add_argument("-m", "--metric", action="append", help=f"only this: {about}")
        if run in (commands.ls, commands.compare):
            about = "rank by this score, such as val/accuracy or test/loss (default: the monitor)"
            command.add_argument("-m", "--metric", help=about)
            about = "whether a lower or a higher one is better, if its name does not say"
            command.add_argument("--mode", choices=("min", "max"), help=about)
            command.add_argument("--top", type=_count, metavar="N", help="only the best N")
            about = f"only sessions written to since {_WHEN}"
            command.add_argument("--since", type=_moment, metavar="WHEN", help=about)
    _add_prune_options(parsers.choices["prune"])
    parsers.choices["ls"].add_argument(
        "--sort", choices=("score", "name", "time"), help="by default score, and with --json name"
    )
    plot = parsers.choices["plot"]
    plot.add_argument("-o", "--output", default="history.png", help="(default: history.png)")
    plot.add_argument("-x", choices=("epoch", "step"), default="epoch", help="(default: epoch)")
    _add_join(parsers)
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


def _add_join(parsers: Any) -> None:
    about = "write a checkpoint's weights as one plain state dict, even if it is in shards"
    command = parsers.add_parser("join", help=about, description=about)
    command.add_argument(
        "source", help="a checkpoint's directory, or a session's name or directory"
    )
    command.add_argument(
        "-o", "--output", required=True, help="the file to write, such as model.pt"
    )
    command.add_argument("-d", "--dir", default="chkpt", help=_ABOUT_DIR)
    command.add_argument("--epoch", help="of a session: a number, best or latest (default: latest)")
    command.add_argument("--json", action="store_true", help="print JSON, for scripts")
