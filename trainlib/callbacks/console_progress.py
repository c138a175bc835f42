"""The console's line for an evaluation, a prediction or a save that takes a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from trainlib.reporting.task_progress import TaskProgress
from trainlib.reporting.terminal import ProgressBar, is_interactive, say
from trainlib.utils.text import clock, printable

# Seconds before a task is first shown, and then between updates.
_INTERACTIVE_PAUSES = (1.0, 0.2)
_LOG_PAUSES = (15.0, 60.0)


class ConsoleProgress(TaskProgress):
    """Says nothing of a short task. A long one gets a line, redrawn in place where it can be."""

    @contextmanager
    def task(self, label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
        line = _Line(printable(label), total, unit)
        try:
            yield line.advance
        finally:
            line.bar.close()


class _Line:
    """One task's progress."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._redraws = is_interactive()
        delay, self._pause = _INTERACTIVE_PAUSES if self._redraws else _LOG_PAUSES
        self._started = monotonic()
        self._due = self._started + delay
        self._done = 0
        self.bar = ProgressBar()

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := monotonic()) < self._due:
            return
        self._due = now + self._pause
        text = self._text(now - self._started)
        if self._redraws:
            self.bar.draw(text, None)
        else:
            say(text)

    def _text(self, seconds: float) -> str:
        size, unit = (2**20, "MiB") if self._unit == "bytes" else (1, self._unit)
        done, total = self._done, self._total
        if total is None or not 0 < done <= total:
            return f"{self._label}  {done // size:,} {unit}"
        left = clock(seconds * (total - done) / done)
        return f"{self._label}  {done // size:,}/{total // size:,} {unit}  {left} left"
