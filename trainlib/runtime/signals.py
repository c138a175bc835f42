"""Requests to end a run early, from a signal or from `Trainer.stop`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

# SLURM sends SIGUSR1 ahead of a time limit. Windows has no such signal.
SIGNALS = tuple(getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n))
# torchrun passes on a signal that its workers have had already, from the terminal or the scheduler.
_ECHO_SECONDS = 2.0


class Halt:
    """A request is only noted when it arrives. It counts once `decide` has seen it.

    Processes add up their `votes`, so that all of them halt at the same step.
    """

    def __init__(self) -> None:
        self.asked = False
        self.received: int | None = None
        self.decided = False
        self.signal: int | None = None
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()
        self._deaf_until = 0.0

    def votes(self) -> list[float]:
        return [self.asked, *(self.received == number for number in SIGNALS)]

    def decide(self, votes: Sequence[float]) -> None:
        if any(votes):
            self.decided = True
            sent = (number for number, vote in zip(SIGNALS, votes[1:], strict=True) if vote)
            self.signal = self.signal or next(sent, None)

    def exception(self) -> BaseException | None:
        """What callbacks are told that the run ended with."""
        if self.signal is None:
            return None
        return (
            KeyboardInterrupt() if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
        )

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note signals during the block, and afterwards end as the one received would have."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            self._step_aside()
        if number := self.signal or self.received:
            self._end(number)

    def _handle(self, number: int, frame: object) -> None:
        if time.monotonic() < self._deaf_until:
            return
        # A forked child inherits this handler, and whoever made it must be able to terminate it.
        terminated_child = number == signal.SIGTERM and os.getpid() != self._process
        if self.received is not None or terminated_child:  # A second signal does not wait.
            self._step_aside()
            self._end(number)
        self.received = number
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._deaf_until = time.monotonic() + _ECHO_SECONDS

    def _step_aside(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    def _end(self, number: int) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(number)
        # The earlier handler returned, but the caller must not take the run for finished.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
