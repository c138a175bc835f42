"""A thread that talks to a server, so that a slow or absent one never holds up training."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from trainlib.data.workers import STOP_SIGNALS
from trainlib.errors import logger

Job: TypeAlias = Callable[[], None]

CAPACITY = 1000
_LONGEST_PAUSE = 60.0
_POLL_SECONDS = 0.01
SECONDS_AFTER_SIGNAL = 10.0  # Schedulers and torchrun allow about 30 before they kill.


class Sender:
    """Runs jobs in order. One that fails is tried again, after ever longer pauses, until `finish`.

    Attributes:
        has_failed: Whether the latest attempt has failed.
    """

    def __init__(self, name: str, after: "Sender | None") -> None:
        """It starts once `after` has ended, which may still be waiting for an answer."""
        self.has_failed = False
        self._name = name
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._last_jobs: list[Job] | None = None  # Set by `finish`.
        self._is_abandoned = False
        self._thread: threading.Thread = threading.Thread(
            target=self._work, args=(after and after._thread,), name=name, daemon=True
        )
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def put(self, job: Job) -> bool:
        """False, with nothing done, if the queue is full."""
        with self._changed:
            if len(self._jobs) >= CAPACITY:
                return False
            self._jobs.append(job)
            self._changed.notify()
        return True

    def finish(self, *last_jobs: Job) -> None:
        """From now on nothing is tried twice. `last_jobs` follow the queue, whatever its fate."""
        with self._changed:
            self._last_jobs = list(last_jobs)
            self._changed.notify()

    def abandon(self) -> None:
        """After `finish`: start no further job."""
        self._is_abandoned = True

    def _work(self, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        pause = 1.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._last_jobs is not None)
                if not self._jobs:
                    break
                is_last_attempt = self._last_jobs is not None
            if self._attempt(self._jobs[0]):
                self._jobs.popleft()
                pause = 1.0
            elif is_last_attempt:
                break
            else:
                with self._changed:
                    self._changed.wait_for(lambda: self._last_jobs is not None, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._jobs.clear()
        while self._last_jobs:
            self._attempt(self._last_jobs.pop(0))

    def _attempt(self, job: Job) -> bool:
        if self._is_abandoned:
            return False
        try:
            job()
        except Exception as error:
            if not self.has_failed:  # Once for each outage.
                kind = type(error).__name__
                logger.warning("%s failed (%s: %s); training goes on", self._name, kind, error)
            self.has_failed = True
        else:
            self.has_failed = False
        return not self.has_failed


def wait_until(is_done: Callable[[], bool], seconds: Callable[[], float], grace: float) -> bool:
    """Whether it was done within `seconds()`. After a signal to stop, only `grace` more pass."""
    started = time.monotonic()
    with _signals_noted() as times:
        while not is_done():
            now = time.monotonic()
            if now > started + seconds() or (times and now > times[0] + grace):
                return False
            time.sleep(_POLL_SECONDS)
    return True


@contextmanager
def _signals_noted() -> Iterator[list[float]]:
    """Gives the times at which signals to stop arrive. Their handlers run as usual."""
    times: list[float] = []
    handlers: dict[int, Callable[..., object]] = {}

    def note(number: int, frame: object) -> None:
        times.append(time.monotonic())
        handlers[number](number, None)

    if threading.current_thread() is threading.main_thread():
        for number in map(int, STOP_SIGNALS):
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, note)
    try:
        yield times
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is note:
                signal.signal(number, handler)
