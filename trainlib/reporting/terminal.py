"""Standard output as a place for lines and for one progress bar at a time."""

import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, TextIO

from trainlib.reporting.streams import write

_bars: list[Any] = []


def is_interactive() -> bool:
    return _in_terminal() or _in_notebook()


def _in_terminal() -> bool:
    with suppress(AttributeError, OSError, ValueError):  # There is no stdout, or it is closed.
        return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))


def columns() -> int:
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return shutil.get_terminal_size((100, 24)).columns


def clear_bars(record: object = None) -> bool:
    """A cleared bar comes back at its next redraw, below whatever was written meanwhile."""
    for bar in tuple(_bars):  # Another thread may be adding or removing its own.
        bar.clear()
    return True


def say(text: str, stream: TextIO | None = None) -> None:
    clear_bars()
    write(text + "\n", stream or sys.stdout)


class ProgressBar:
    """One line that is redrawn in place."""

    def __init__(
        self, show: Callable[[str], object] = lambda text: write(text, sys.stdout)
    ) -> None:
        self._show = show
        self._bar: Any = None

    def draw(self, text: str, share: float | None) -> None:
        """The share that is done gets a bar before the text, if there is room."""
        if self._bar is None:
            clear_bars()
            file = SimpleNamespace(write=self._show, encoding=getattr(sys.stdout, "encoding", None))
            self._bar = _bar_type()(total=1.0, file=file, leave=False, bar_format=" ", position=0)
            _bars.append(self._bar)
        width = columns() - 1
        has_room = share is not None and width - len(text) >= 12
        self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if has_room else "{desc}"
        self._bar.ncols, self._bar.n, self._bar.desc = width, share or 0.0, text
        self._bar.refresh()

    def close(self, leave: bool = False) -> None:
        """Erase it, or with `leave` let its last state stay as a line."""
        if (bar := self._bar) is not None:
            _bars[:] = [each for each in _bars if each is not bar]  # tqdm compares by position.
            bar.leave = leave
            bar.close()
            self._bar = None


@cache
def _bar_type() -> Any:
    from tqdm import tqdm

    # tqdm's defaults would start a thread, and fix multiprocessing's start method for the user.
    kind: Any = type("QuietBar", (tqdm,), {"monitor_interval": 0})
    kind.set_lock(threading.RLock())
    return kind
