"""A thread that runs jobs in order, so that a slow disk or server never holds up training."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from trainlib.utils.client_rng import isolate_clients

Job: TypeAlias = Callable[[], None]

_check: ContextVar[Job] = ContextVar("check", default=lambda: None)


@contextmanager
def cancelled_by(check: Job) -> Iterator[None]:
    """A block whose waits for a store end once `check` raises. No signal reaches a thread."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def raise_if_cancelled() -> None:
    _check.get()()


class BackgroundQueue:
    """Runs jobs in order. One that fails is tried again, after ever longer pauses, until `finish`.

    A `ThreadPoolExecutor` would refuse a trainer whose thread outlives the main one.

    Attributes:
        error: What the latest attempt has raised, if it has failed.
    """

    def __init__(
        self,
        name: str,
        on_outage: Callable[[Exception], None] = lambda error: None,
        longest_pause: float = 60.0,
        after: "BackgroundQueue | None" = None,
    ) -> None:
        """It starts once `after` has ended, which may still be waiting for an answer."""
        self.error: Exception | None = None
        self._on_outage, self._longest_pause = on_outage, longest_pause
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

    @property
    def has_failed(self) -> bool:
        return self.error is not None

    def put(self, job: Job, capacity: int | None = None) -> bool:
        """False, with nothing done, if `capacity` jobs are waiting already."""
        with self._changed:
            if capacity is not None and len(self._jobs) >= capacity:
                return False
            self._jobs.append(job)
            self._changed.notify()
        return True

    def finish(self, *last_jobs: Job) -> None:
        """From now on nothing is tried twice. `last_jobs` follow the queue, whatever its fate."""
        with self._changed:
            self._last_jobs = list(last_jobs)
            self._changed.notify()

    def join(self, seconds: float | None = None) -> None:
        """After `finish`: wait for the last job, or for so long."""
        self._thread.join(seconds)

    def abandon(self) -> None:
        """After `finish`: start no further job."""
        self._is_abandoned = True

    def _work(self, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        pause = min(1.0, self._longest_pause)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._last_jobs is not None)
                if not self._jobs:
                    break
                is_last_attempt = self._last_jobs is not None
            if self._attempt(self._jobs[0]):
                self._jobs.popleft()
                pause = min(1.0, self._longest_pause)
            elif is_last_attempt:
                break
            else:
                with self._changed:
                    self._changed.wait_for(lambda: self._last_jobs is not None, pause)
                pause = min(2 * pause, self._longest_pause)
        self._jobs.clear()
        while self._last_jobs:
            self._attempt(self._last_jobs.pop(0))

    def _attempt(self, job: Job) -> bool:
        if self._is_abandoned:
            return False
        try:
            isolate_clients()
            job()
        except Exception as error:
            if self.error is None:
                self._on_outage(error)
            self.error = error
        else:
            self.error = None
        return not self.has_failed
