"""Requests to end a call of `train` early, from a signal or from `Trainer.stop`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from trainlib.data.loading.workers import STOP_SIGNALS
from trainlib.distributed.comm import Communicator
from trainlib.distributed.watchdog import ECHO_SECONDS


class StopRequest:
    """Notes a request when it arrives, and lets the loop act on it at a safe point.

    The ranks all-reduce their flags, so that all of them stop at the same step.

    Attributes:
        received: The signal that this rank has received.
        signal: The signal that the ranks have agreed to stop for.
    """

    def __init__(self, comm: Communicator | None = None, has_step_hooks: bool = False) -> None:
        """`has_step_hooks` says whether any callback of the user's has an `on_step_end`."""
        self.received: int | None = None
        self.signal: int | None = None
        self._comm = comm or Communicator()
        self._flags = [0.0] * (1 + len(STOP_SIGNALS))  # For `Trainer.stop`, then for each signal.
        self._is_agreed = False
        self._has_step_hooks = has_step_hooks
        self._earlier_handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._ignore_until = 0.0

    def request(self) -> None:
        self._flags[0] = 1.0

    def flags(self) -> Sequence[float]:
        return self._flags

    def agree(self, sums: Sequence[float]) -> None:
        """Take note of the flags of all ranks, added up."""
        if any(sums):
            self._is_agreed = True
            sent = (number for number, count in zip(STOP_SIGNALS, sums[1:], strict=True) if count)
            self.signal = self.signal or next(sent, None)

    def poll(self) -> bool:
        """Whether any rank wants to stop. Every rank must call it."""
        self.agree(self._comm.all_reduce(self._flags))
        return self._is_agreed

    def poll_after_step(self, is_logged: bool) -> bool:
        if self._comm.world_size == 1:
            return any(self._flags) and self.poll()
        # Unless a hook has run since, the flags have travelled with the step's gradients.
        return self.poll() if self._has_step_hooks or is_logged else self._is_agreed

    def exception(self) -> BaseException | None:
        """What callbacks are told that the call has ended with."""
        return None if self.signal is None else _exception_for(self.signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note signals during the block, and afterwards end as the one received would have."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            self._restore_handlers()
        if number := self.signal or self.received:
            _pass_on(number)

    def _handle(self, number: int, frame: object) -> None:
        # A closing terminal and its shell both send SIGHUP, and nobody is there to insist.
        is_second_hangup = self.received is not None and signal.Signals(number).name == "SIGHUP"
        if is_second_hangup or time.monotonic() < self._ignore_until:
            return
        # A forked child inherits this handler, and whoever made it must be able to terminate it.
        is_terminated_child = number == signal.SIGTERM and os.getpid() != self._process
        if self.received is not None or is_terminated_child:  # A second signal does not wait.
            self._restore_handlers()
            _pass_on(number)
        self.received = number
        self._flags[1 + STOP_SIGNALS.index(number)] = 1.0
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._ignore_until = time.monotonic() + ECHO_SECONDS

    def _restore_handlers(self) -> None:
        while self._earlier_handlers:
            signal.signal(*self._earlier_handlers.popitem())


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _pass_on(number: int) -> NoReturn:
    """Give the signal to the handler that was there before."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if threading.current_thread() is threading.main_thread():
        signal.raise_signal(number)
    # That handler has returned, but the caller must not take the training for finished.
    raise _exception_for(number)
