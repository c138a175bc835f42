"""Let a signal end a rank's wait, even inside a collective.

Python runs a signal's handler only between bytecodes, so a rank that waits for a frozen one would
ignore every signal until the group's timeout. The wakeup descriptor hears of them regardless.

The first signal asks for a save, which needs every rank. So it ends the wait only once a rank has
lost its pulse, which a rank that is merely busy keeps. The second signal ends it in any case.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from trainlib.distributed.groups import process_group

ECHO_SECONDS = 2.0  # A launcher passes on a signal that its workers have had already.
SECONDS_TO_ACT = 5.0
PULSE_SECONDS = 5.0
_MISSED_BEATS = 12

_is_watching = False


class _Pulse:
    """A thread that counts up in the ranks' store, and after a signal reads the others' counts."""

    def __init__(self) -> None:
        group = process_group("host")
        self._store, self._rank, self._size = group.get_group_store(), group.rank(), group.size()
        self._heard: dict[int, tuple[int, float]] = {}  # By rank, its count and when that was new.
        self.has_ended = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        with suppress(RuntimeError):  # The store has died with its host.
            while not self.has_ended.wait(PULSE_SECONDS):
                self._store.add(f"pulse/{self._rank}", 1)
                for rank, (known, _) in list(self._heard.items()):
                    if (count := self._store.add(f"pulse/{rank}", 0)) != known:
                        self._heard[rank] = count, time.monotonic()

    def silent_rank(self) -> int | None:
        """Return a rank that has not been heard for long. Listening begins with the first call."""
        self._heard = self._heard or dict.fromkeys(range(self._size), (0, time.monotonic()))
        rank = min(self._heard, key=lambda each: self._heard[each][1])
        is_silent = time.monotonic() - self._heard[rank][1] > _MISSED_BEATS * PULSE_SECONDS
        return rank if is_silent else None


@contextmanager
def watching_signals() -> Iterator[None]:
    """A block in which SIGINT and SIGTERM have a handler that the second of them removes."""
    global _is_watching
    pulse = _Pulse()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    if is_main_thread := threading.current_thread() is threading.main_thread():
        if (earlier := signal.set_wakeup_fd(writer.fileno())) != -1:  # An event loop needs its own.
            signal.set_wakeup_fd(earlier)
        _is_watching = earlier == -1
    handlers = {int(each): signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    threading.Thread(target=_watch, args=(reader, handlers, pulse), daemon=True).start()
    try:
        yield
    finally:
        pulse.has_ended.set()
        if is_main_thread:
            _stop_watching()
        writer.shutdown(socket.SHUT_WR)  # A forked worker may still have it open.
        writer.close()


def _watch(reader: socket.socket, handlers: dict[int, object], pulse: _Pulse) -> None:
    first: tuple[int, float] | None = None  # The first signal, and when it came.
    reader.settimeout(PULSE_SECONDS)
    with reader:
        while True:
            if first and (rank := pulse.silent_rank()) is not None:
                _end(first[0], f"process {rank} does not answer, so this one ends without saving")
            try:
                if not (received := reader.recv(1)):
                    return
            except TimeoutError:
                continue
            if (number := received[0]) not in handlers:
                continue
            first = first or (number, time.monotonic())
            if time.monotonic() > first[1] + ECHO_SECONDS:
                time.sleep(SECONDS_TO_ACT)
                if signal.getsignal(number) is handlers[number]:
                    _end(number, "a second signal ends the wait for another process")
                return


def _end(number: int, reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    os._exit(128 + number)


def _stop_watching() -> None:
    global _is_watching
    if _is_watching:
        _is_watching = False
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):  # A signal to a worker is not one to its rank.
    os.register_at_fork(after_in_child=_stop_watching)
