"""Progress on standard output: a bar in a terminal or notebook, plain lines anywhere else."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from trainlib.callback import Callback
from trainlib.checkpoint.history import brief
from trainlib.errors import is_pruning, logger, warn_unwritten
from trainlib.estimator import modules_in_eval_mode
from trainlib.reporting.columns import select, split
from trainlib.reporting.matrices import separate
from trainlib.reporting.streams import write
from trainlib.reporting.terminal import ProgressBar, clear_bars, columns, is_interactive, say
from trainlib.utils.text import clock, printable, wrapped

if TYPE_CHECKING:
    from torch import Tensor

    from trainlib.trainer import Trainer

SECONDS_BETWEEN_LINES = 60.0
_REDRAW_SECONDS = 0.1
_MOST_VALUES = 16


def console(summarize_every: int, compile_seconds: Callable[[], float]) -> Callback:
    """`compile_seconds` gives the time spent on compiling, which says nothing of the time left."""
    return (Bar if is_interactive() else Lines)(summarize_every, compile_seconds)


def _from_here(path: str) -> str:
    with suppress(OSError, ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


def _losses(values: Mapping[str, Tensor]) -> list[str]:
    names = [name for name in values if name == "loss" or name.startswith("loss_")]
    return [f"{name} {brief(float(values[name].detach()))}" for name in names[:3]]


class Lines(Callback):
    """A summary at the start, every few epochs and at the end, and a line after a silent minute."""

    def __init__(self, summarize_every: int, compile_seconds: Callable[[], float]) -> None:
        self._every = summarize_every
        self._compile_seconds = compile_seconds
        self._compiled_before = compile_seconds()
        self._unsaid: list[str] = []
        self._start: tuple[float, float] | None = None
        self._modes_said: dict[str, str] = {}
        self._has_failed = False
        self._due = 0.0  # When to look at a step next.

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        facts = trainer.facts
        self._options = facts["options"]
        self._start = (time.monotonic(), self._share_done(trainer) or 0.0)
        parts = [f"Training {facts['estimator']}", f"{facts['parameters']:,} parameters"]
        if (trainable := facts["trainable_parameters"]) != facts["parameters"]:
            parts.append(f"{trainable:,} trainable ({trainable / facts['parameters']:.2%})")
        parts.append(f"on {facts['device']}")
        parts += [f"{facts['processes']} processes"] if facts["processes"] > 1 else []
        parts += [f"from step {trainer.step}"] if trainer.step else []
        self._say(parts)
        if in_eval := modules_in_eval_mode(trainer.estimator):
            self._say(["in eval mode", *_first_modules(in_eval)])
        sizes = facts["sizes"].items()
        self._say(["items", *(f"{k} {'unknown' if n is None else f'{n:,}'}" for k, n in sizes)])
        self._say_directories(trainer)

    def wants_step(self) -> bool:
        """Say whether to call `on_step_end`, which reads from the device."""
        return time.monotonic() >= self._due

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        step = f"step {trainer.step}" + (f"/{trainer.total_steps}" if trainer.total_steps else "")
        epoch = self._epoch(trainer.epoch + 1)
        self._say([epoch, step, *_losses(values), *self._time_left(trainer)])

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        self._say_modes(trainer)
        shown, monitors = select(row), trainer.facts["monitors"]
        names, matrices = separate(shown)
        names += [name for name in monitors if name in shown and name not in names]
        # Monitors and losses first, and values by class ("recall_3") last.
        names.sort(key=lambda n: (n not in monitors and "/loss" not in n) * (1 + n[-1].isdigit()))
        parts = [self._epoch(int(row["epoch"]))]
        parts += [f"{name} {brief(row[name])}" for name in names[:_MOST_VALUES]]
        parts += [f"and {len(names) - _MOST_VALUES} more"] if len(names) > _MOST_VALUES else []
        parts += dict.fromkeys(f"{split(n)[1]} [{each.size}]" for n, each in matrices.items())
        parts += [*self._stagnation(trainer), *self._time_left(trainer)] if row["epoch"] else []
        self._unsaid = parts
        if row["epoch"] % self._every == 0:
            self._say_row()

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        if self._start is None:
            return
        self._say_row()
        verb = self._ending(trainer) if error is None else f"Ended by {type(error).__name__}"
        verb = "Pruned" if is_pruning(error) else verb
        elapsed = clock(time.monotonic() - self._start[0])
        self._say([f"{verb} after epoch {trainer.epoch}", f"step {trainer.step}", f"in {elapsed}"])
        if trainer.best_epoch is not None:
            row = trainer.history[trainer.best_epoch]
            scores = [f"{n} {brief(row[n])}" for n in trainer.facts["monitors"][:1] if n in row]
            self._say([f"best epoch {trainer.best_epoch}", *scores])
        if error is None or trainer.step:
            self._say_directories(trainer)

    def _say(self, parts: list[str]) -> None:
        self._print(wrapped(parts, sys.maxsize))
        self._due = time.monotonic() + SECONDS_BETWEEN_LINES

    def _print(self, text: str) -> None:
        clear_bars()
        self._write(sys.stdout, text + "\n")

    def _write(self, stream: TextIO, text: str) -> None:
        if (error := write(text, stream)) and not self._has_failed:
            self._has_failed = True
            warn_unwritten("the console", error)

    def _ending(self, trainer: Trainer[Any, Any]) -> str:
        if self._share_done(trainer) == 1:
            return "Finished"
        return "Stopped early" if self._is_stagnant(trainer) else "Stopped"

    def _is_stagnant(self, trainer: Trainer[Any, Any]) -> bool:
        return bool((trainer.stagnation or 0) >= (self._options["stop_after_epochs"] or math.inf))

    def _say_row(self) -> None:
        if self._unsaid:
            self._say(self._unsaid)
            self._unsaid = []

    def _say_modes(self, trainer: Trainer[Any, Any]) -> None:
        """Not at the very start, since a metric object gives its mode when it is first computed."""
        modes = dict(trainer.facts.get("monitor_modes", {}))
        if modes != self._modes_said:
            words = {"min": "lower", "max": "higher"}
            self._say(["monitors", *(f"{n} ({words[m]} is better)" for n, m in modes.items())])
            self._modes_said = modes

    def _say_directories(self, trainer: Trainer[Any, Any]) -> None:
        session = trainer.session
        directories = {"checkpoints": session.chkpt_dir, "TensorBoard logs": session.tblog_dir}
        for label, directory in directories.items():
            if directory is not None:
                self._print(printable(f"{label}  {_from_here(directory)}"))

    def _epoch(self, epoch: int) -> str:
        most = self._options["max_epochs"]
        return f"epoch {epoch}" if most is None else f"epoch {epoch}/{most}"

    def _stagnation(self, trainer: Trainer[Any, Any]) -> list[str]:
        count, most = trainer.stagnation, self._options["stop_after_epochs"]
        if count is None:
            return []
        return [f"stagnant {count}" if most is None else f"stagnant {count}/{most}"]

    def _share_done(self, trainer: Trainer[Any, Any]) -> float | None:
        counts = (
            (trainer.step, trainer.total_steps or self._options["max_steps"]),
            (trainer.epoch, self._options["max_epochs"]),
        )
        shares = [done / total for done, total in counts if total]
        return min(1.0, max(shares)) if shares else None

    def _time_left(self, trainer: Trainer[Any, Any]) -> list[str]:
        share = self._share_done(trainer)
        if self._start is None or share is None or not self._start[1] < share < 1:
            return []
        if self._is_stagnant(trainer):
            return []
        compiling = self._compile_seconds() - self._compiled_before
        pace = (time.monotonic() - self._start[0] - compiling) / (share - self._start[1])
        return [f"{clock(pace * (1 - share))} left"]


class Bar(Lines):
    """The same lines, above one bar for the whole run."""

    def __init__(self, summarize_every: int, compile_seconds: Callable[[], float]) -> None:
        super().__init__(summarize_every, compile_seconds)
        self._bar = ProgressBar(lambda text: self._write(sys.stdout, text))
        self._losses: list[str] = []

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        self._losses = _losses(values)
        self._draw(trainer, trainer.epoch + 1)
        self._due = time.monotonic() + _REDRAW_SECONDS

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        super().on_epoch_end(trainer, row)
        if not self._unsaid:
            self._draw(trainer, trainer.epoch)

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        self._bar.close()
        super().on_train_end(trainer, error)

    def _say(self, parts: list[str]) -> None:
        self._print(wrapped(parts, columns() - 1))

    def _draw(self, trainer: Trainer[Any, Any], epoch: int) -> None:
        # Most wanted first: a narrow terminal loses them from the end.
        parts = [self._epoch(epoch), *self._losses[:1], *self._time_left(trainer)]
        parts += [*self._stagnation(trainer), *self._losses[1:], f"step {trainer.step}"]
        self._bar.draw(wrapped(parts, columns() - 1).partition("\n")[0], self._share_done(trainer))


class _Messages(logging.Handler):
    """Speaks only where the user has set up no handler of their own."""

    def emit(self, record: logging.LogRecord) -> None:
        inherited = logger.propagate and logger.parent is not None and logger.parent.hasHandlers()
        if inherited or any(
            type(h) not in (_Messages, logging.NullHandler) for h in logger.handlers
        ):
            return
        is_warning = record.levelno >= logging.WARNING
        text = "\n".join(map(printable, self.format(record).split("\n")))
        prefix = f"trainlib {record.levelname.lower()}" if is_warning else "trainlib"
        say(f"{prefix}: {text}", sys.stderr if is_warning else sys.stdout)


class _SharedMessages:
    """The logger's setup, which the first of overlapping calls makes and the last undoes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            if self._calls > 1:
                return
            if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
                logger.setLevel(logging.INFO)
                self._undo.callback(logger.setLevel, logging.NOTSET)
            logger.addHandler(handler := _Messages())
            self._undo.callback(logger.removeHandler, handler)
            logger.addFilter(clear_bars)
            self._undo.callback(logger.removeFilter, clear_bars)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._undo.close()


_messages = _SharedMessages()


def messages_shown() -> AbstractContextManager[None]:
    """Show the logger's INFO and above, unless the user has given it a level."""
    return _messages


def _first_modules(names: list[str]) -> list[str]:
    """Of many modules the first six, with the parent that all share said once."""
    if len(names) <= 6:
        return names
    parent = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071 (They are no paths.)
    shown = [name.removeprefix(f"{parent}.") for name in names[:6]]
    return [*shown, f"and {len(names) - 6} more" + (f", all in {parent}" if parent else "")]
