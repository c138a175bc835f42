"""Start a tracker's thread, and wait for it no longer than a signal allows."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainlib.data.loading.workers import STOP_SIGNALS
from trainlib.errors import logger
from trainlib.utils.background import BackgroundQueue

CAPACITY = 1000
_POLL_SECONDS = 0.01
SECONDS_AFTER_SIGNAL = 10.0  # Schedulers and torchrun allow about 30 before they kill.


def start(name: str, after: BackgroundQueue | None) -> BackgroundQueue:
    """Start a tracker's queue, which warns once of each outage."""

    def warn(error: Exception) -> None:
        logger.warning("%s failed (%s: %s); training goes on", name, type(error).__name__, error)

    return BackgroundQueue(name, warn, after=after)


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


def wait_at_end(
    queue: BackgroundQueue, seconds: Callable[[], float], trainer: Any, error: BaseException | None
) -> bool:
    """Whether a queue has ended in time. It gets less if the call was interrupted by a signal."""
    is_interrupted = error is not None and not isinstance(error, Exception)

    def allowed() -> float:
        # The signal may also have come since, as while another callback was waiting.
        is_signalled = trainer._stop is not None and trainer._stop.received is not None
        return SECONDS_AFTER_SIGNAL if is_interrupted or is_signalled else seconds()

    return wait_until(lambda: not queue.is_running, allowed, SECONDS_AFTER_SIGNAL)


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
