"""Requests to a store through its fsspec driver: tried again in an outage, and never endless."""

import asyncio
import inspect
import math
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeAlias, TypeVar

from trainlib.errors import CheckpointError, SessionError, first_line, logger
from trainlib.utils.background import raise_if_cancelled
from trainlib.utils.client_rng import isolate_clients
from trainlib.utils.redaction import unless_secret

T = TypeVar("T")
Call: TypeAlias = Callable[..., Any]
"""Calls the driver's method whose name is the first argument."""

ANSWER_SECONDS = 10.0  # A request that is not tried again has so long.
_SECONDS_GIVEN_UP = 60.0  # So long, a request is tried only once, or an error would take ages.
_SLOWEST_BYTES_PER_SECOND = 50_000
_POLL_SECONDS = 0.1
_LARGE_BYTES = 2**21


class RemoteError(CheckpointError):
    """A store or a file system has failed, or has refused. It says nothing of what that holds."""


class RefusalError(RemoteError):
    """Waiting would not help."""


class Connection:
    """A file system of fsspec's."""

    def __init__(self, system: Any) -> None:
        named = system.protocol
        self.protocols = {named} if isinstance(named, str) else set(named)
        self._system = self._for_transfers = system
        if system.async_impl:
            # A client of its own, since the parts of a large file take all connections of theirs.
            options = {**system.storage_options, "use_listings_cache": False}
            self._system = type(system)(*system.storage_args, **options)
        self._impatient_until = 0.0

    def request(
        self,
        url: str,
        key: str,
        action: Callable[[Call], T],
        retry_seconds: float,
        size: int = 0,
        guard: Callable[[], None] | None = None,
    ) -> T:
        """Of the driver's errors, only `FileNotFoundError` passes.

        Args:
            url: For messages.
            key: What the driver calls it.
            action: One try.
            retry_seconds: For how long to try again.
            size: The bytes that it moves.
            guard: Raises unless the store may be changed within the next `ANSWER_SECONDS`.
        """
        deadline, pause = _Deadline(max(retry_seconds, ANSWER_SECONDS), size), 0.0
        if time.monotonic() < self._impatient_until:
            deadline, retry_seconds = _Deadline(ANSWER_SECONDS / 4, size), 0.0
        while True:
            # One connection may hang alone. And no retry of the driver's may outlast the guard.
            longest = ANSWER_SECONDS if guard else math.inf if pause else 3 * ANSWER_SECONDS
            try:
                if guard is not None:
                    guard()
                result = action(partial(self._call, key, deadline, longest))
            except (FileNotFoundError, SessionError, RefusalError):
                raise
            except Exception as error:
                cause = unless_secret(error)
                if _is_refusal(error):
                    raise RefusalError(f"cannot use {url}: {first_line(error)}") from cause
                if deadline.silence() >= retry_seconds:
                    if retry_seconds:
                        self._impatient_until = time.monotonic() + _SECONDS_GIVEN_UP
                    raise RemoteError(f"cannot reach {url}: {first_line(error)}") from cause
                if not pause:
                    message = "cannot reach %s (%s); trying again for up to %.0f s"
                    logger.warning(message, url, first_line(error), retry_seconds)
            else:
                self._impatient_until = 0.0
                return result
            pause = min(2 * pause or 0.25, 5.0)
            deadline.wait(Future(), pause)

    def _call(
        self,
        key: str,
        deadline: "_Deadline",
        longest: float,
        method: str,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Make one call of the driver's. Unless it moves much, it has `longest` seconds."""
        longest += deadline.size / _SLOWEST_BYTES_PER_SECOND
        is_large = deadline.size > _LARGE_BYTES
        system = self._for_transfers if deadline.size else self._system
        future = _start(system, method, args, kwargs)
        probe: Future[Any] = Future()
        try:
            while not deadline.wait(future, deadline.seconds / 4 if is_large else longest):
                if deadline.has_passed() or not is_large:
                    raise TimeoutError("the store does not answer")
                # Drivers report no progress within a part. Is the line slow, or the store gone?
                probe.cancel()
                probe = _start(self._system, "info", [key], {})
                probe.add_done_callback(deadline.extend_if_answered)
            return future.result()
        finally:
            future.cancel()
            probe.cancel()


class _Deadline:
    """It passes after `seconds` of silence. Signs of life put it off, as far as `size` warrants."""

    def __init__(self, seconds: float, size: int) -> None:
        self.seconds, self.size = seconds, size
        self._heard = time.monotonic()
        self._last_extension = self._heard + size / _SLOWEST_BYTES_PER_SECOND

    def silence(self) -> float:
        return time.monotonic() - self._heard

    def has_passed(self) -> bool:
        return self.silence() >= self.seconds

    def extend_if_answered(self, probe: Future[Any]) -> None:
        if not probe.cancelled() and isinstance(probe.exception(), FileNotFoundError | None):
            self._heard = max(self._heard, min(time.monotonic(), self._last_extension))

    def wait(self, future: Future[Any], seconds: float) -> bool:
        """Whether it is done within so many seconds, and before the deadline."""
        started = before = time.monotonic()
        while not wait([future], _POLL_SECONDS).done:
            raise_if_cancelled()
            now = time.monotonic()
            if now - before > ANSWER_SECONDS:  # This process was suspended, and not the store.
                self._heard += now - before
                started += now - before
            if now - started >= seconds or self.has_passed():
                return False
            before = now
        return True


def _start(system: Any, method: str, args: Any, kwargs: dict[str, Any]) -> Future[Any]:
    """Cancelling it ends the call of an asynchronous driver. Any other is left to its thread."""
    isolate_clients()
    system.invalidate_cache()  # Other processes write there too.
    coroutine = getattr(system, f"_{method}", None)
    if system.async_impl and inspect.iscoroutinefunction(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine(*args, **kwargs), system.loop)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(getattr(system, method)(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="trainlib request", daemon=True).start()
    return future


def _is_refusal(error: Exception) -> bool:
    """Each driver has its own classes for missing credentials, and gcsfs only a word for a 403."""
    return (
        isinstance(error, PermissionError | ValueError | TypeError | NotImplementedError)
        or re.search("Credential|Authent|Validation", type(error).__name__) is not None
        or str(error).startswith("Forbidden")
        or any(getattr(error, name, None) in (401, 403) for name in ("code", "status_code"))
    )
