"""Exceptions, the logger, and the checks that many error messages share."""

import difflib
import importlib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

from trainlib.utils.redaction import escaped, redacted_text

logger = logging.getLogger("trainlib")
_on_warning: ContextVar[Callable[[str], bool] | None] = ContextVar("on_warning", default=None)


def _prepare_record(record: logging.LogRecord) -> bool:
    text = redacted_text(record.getMessage())
    lines = text.split("\n") if "\n" in str(record.msg) else [text]  # Only ours may have several.
    if (shown := "\n".join(map(escaped, lines))) != record.getMessage():
        record.msg, record.args = shown, ()
    on_warning = _on_warning.get()
    return on_warning is None or (record.levelno >= logging.WARNING and on_warning(shown))


logger.addFilter(_prepare_record)


@contextmanager
def only_warnings(on_warning: Callable[[str], bool]) -> Iterator[None]:
    """A block of runs that the user has not asked for one by one, and that therefore say less.

    This thread logs only warnings, and of those only the ones for which `on_warning` gives True.
    """
    token = _on_warning.set(on_warning)
    try:
        yield
    finally:
        _on_warning.reset(token)


class TrainlibError(Exception):
    """Base of trainlib's own errors. Bad arguments raise `ValueError` or `TypeError` instead."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted_text(each) if isinstance(each, str) else each for each in args))


class _OneLineError(TrainlibError):
    """Its message has paths and names from outside, which stay text."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.args = tuple(escaped(each) if isinstance(each, str) else each for each in self.args)


class CheckpointError(_OneLineError):
    """A checkpoint cannot be written, found, trusted or loaded into this estimator."""


class SessionError(_OneLineError):
    """A session cannot be created, found or locked."""


class NonFiniteError(_OneLineError):
    """A loss or gradient was NaN or infinite. The update was not applied.

    Attributes:
        indices: The items at fault, or else all of the batch, as positions in the dataset behind
            any split or subset. Empty if they are unknown, as for a stream.
        source: Where the value first appeared, such as "field 'x'", "module 'encoder.2'", "loss"
            or "backward operation SqrtBackward0". None if that is unknown.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.indices: list[int] = []
        self.source: str | None = None


def warn_unwritten(output: object, error: object) -> None:
    """Report a failure to write a log or another output on which no result depends."""
    logger.warning("cannot write to %s (%s); training goes on", output, str(error))


def is_pruning(error: BaseException | None) -> bool:
    """Whether it is Optuna's way of giving up a trial, which is no failure."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


def nearest(name: object, known: Iterable[object]) -> str:
    """The end of a message about an unknown name: the closest known one, else all of them."""
    names = [str(each) for each in known]
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"known names: {listed(names)}"


def listed(values: Collection[object], most: int = 12) -> str:
    """Values for a message, quoted and cut short."""
    shown = ", ".join(repr(value) for value, _ in zip(values, range(most), strict=False))
    return f"{shown} and {len(values) - most} more" if len(values) > most else shown or "none"


def first_line(error: Exception) -> str:
    """An error of another library's, short enough to go inside a message."""
    line = redacted_text(str(error)).strip().partition("\n")[0]
    return escaped(line[:200]) or type(error).__name__


def check_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_number(name: str, value: object, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {listed(choices)}, not {value!r}")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")


def check_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"unknown {what} {name!r}; {nearest(name, known)}")


def optional_import(module: str, purpose: str) -> Any:
    """Import an extra on first use, or name the package to install."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
