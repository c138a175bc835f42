"""Messages between ranks that need no collective, so that a thread may send and await them."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

CLOSED = "closed"  # The key that is set in the store when a rank has failed.


class Mailbox:
    """Holds each rank's latest message. This base serves one process, which needs none."""

    def post(self, subject: str, message: object = None) -> None:
        """Replace this rank's message."""

    def collect(self, rank: int, subject: str, check: Callable[[], None] = lambda: None) -> Any:
        """Wait for that rank's message on `subject`, calling `check` meanwhile.

        It raises `ConnectionError` if the run has broken up.
        """


class StoreMailbox(Mailbox):
    """Keeps the messages in a process group's store."""

    def __init__(self, store: Any, name: str, rank: int) -> None:
        self._store, self._name, self._rank = store, name, rank

    def post(self, subject: str, message: object = None) -> None:
        with suppress(RuntimeError):  # The store has died with its host, so nobody is waiting.
            self._store.set(f"{self._name}/{self._rank}", pickle.dumps((subject, message)))

    def collect(self, rank: int, subject: str, check: Callable[[], None] = lambda: None) -> Any:
        # It polls, because a thread that waits in the store keeps all other threads out of it.
        key, pause = f"{self._name}/{rank}", 0.001
        with suppress(RuntimeError):
            while True:
                is_closed = self._store.check([CLOSED])
                if self._store.check([key]):
                    found, message = pickle.loads(self._store.get(key))
                    if found == subject:
                        return message
                if is_closed:
                    break
                check()
                time.sleep(pause)
                pause = min(2 * pause, 0.1)
        raise ConnectionError(f"the run has ended before process {rank} had written its part")
