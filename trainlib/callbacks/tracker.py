"""What all experiment trackers share: one run for each session, and no row lost in an outage."""

from __future__ import annotations

import json
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainlib.callback import Callback
from trainlib.callbacks import sender
from trainlib.checkpoint.finding import storage_at
from trainlib.checkpoint.history import History
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.writer import is_taken_over
from trainlib.errors import is_pruning, logger
from trainlib.reporting.columns import scalars
from trainlib.reporting.facts import settings
from trainlib.reporting.matrices import separate
from trainlib.storage.base import Storage
from trainlib.storage.layout import (
    EMA_WEIGHTS,
    MANIFEST,
    WEIGHTS,
    is_own_file,
    is_state_file,
    name_of_epoch,
)
from trainlib.storage.paths import FILE_ERRORS, AnyPath, local_copy, reading
from trainlib.utils.background import BackgroundQueue

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

SECONDS_TO_OPEN = 10.0  # Usually enough for the script's own hooks to find the run open.
SECONDS_TO_END = 60.0
_MOST_WAITING_POINTS = 10_000
_SLOWEST_UPLOAD = 2**20  # Bytes per second.


class _Delivery:
    """How much of one session its run has received.

    Rows arrive after the checkpoint that follows them, so it also keeps a receipt of its own,
    beside the checkpoints. Without that a resume would send the last rows twice.

    Attributes:
        points: Those of the step log that wait to be sent. Unlike rows, they are in no history.
        replaced: The ids of runs that were not found again. A checkpoint may still name one.
    """

    def __init__(self, session: str | None) -> None:
        self.session = session
        self.parent: str | None = None  # A fork in another directory may have its parent's name.
        self.key = secrets.token_hex(4)
        self.run_id: str | None = None
        self.replaced: list[str] = []
        self.sent_step = self.sent_point_step = -1
        self.points: deque[Mapping[str, float]] = deque(maxlen=_MOST_WAITING_POINTS)
        self._receipt: AnyPath | None = None
        self._home = Session("", None, None)

    def read_receipt(self, home: Session, last_step: int) -> None:
        """Rows after `last_step` are from a run that was lost, and will be made and sent again."""
        self._home, directory = home, home.chkpt_path
        self._receipt = None if directory is None else directory / f"tracker-{self.key}.json"
        if self._receipt is not None:
            with (
                suppress(FileNotFoundError, ValueError, KeyError, TypeError),
                reading(self._receipt),
            ):
                receipt = json.loads(self._receipt.read_bytes())
                if self.run_id in (replaced := receipt.get("replaced", [])):
                    self.move_to(receipt["run_id"])
                if self.run_id in (None, receipt["run_id"]):
                    self.run_id, self.replaced = receipt["run_id"], replaced
                    self.sent_step = max(self.sent_step, min(receipt["sent_step"], last_step))
                    self.sent_point_step = max(self.sent_point_step, receipt["sent_point_step"])

    def move_to(self, run_id: str) -> None:
        """Go on in another run, which has had nothing yet."""
        self.replaced += [] if self.run_id is None else [self.run_id]
        self.sent_step = self.sent_point_step = -1
        self.run_id = run_id

    def write_receipt(self) -> None:
        if self._receipt is not None and not is_taken_over(self._home):
            with suppress(*FILE_ERRORS):
                names = ("run_id", "replaced", "sent_step", "sent_point_step")
                receipt = {name: getattr(self, name) for name in names}
                self._receipt.write_bytes(json.dumps(receipt).encode())


class Tracker(Callback, ABC):
    """Sends a session's options, history, step log and best weights.

    Its abstract methods run in a thread, and must not draw from the global random number
    generators, which training is using.
    """

    def __init__(self) -> None:
        self._delivery = _Delivery(None)
        self._sender: BackgroundQueue | None = None
        self._is_open = False
        self._is_in_call = False
        self._upload_seconds = 0.0

    @property
    def run_id(self) -> str | None:
        """The run's id in the tracker, or None before it has begun."""
        return self._delivery.run_id

    @run_id.setter
    def run_id(self, value: str | None) -> None:
        self._delivery.run_id = value

    def state_dict(self) -> dict[str, Any]:
        names = ("run_id", "session", "sent_step", "sent_point_step", "key", "parent")
        points = list(self._delivery.points.copy())  # First, since the thread may be sending.
        return {**{name: getattr(self._delivery, name) for name in names}, "points": points}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._delivery = delivery = _Delivery(state["session"])
        delivery.run_id, delivery.sent_step = state["run_id"], state["sent_step"]
        delivery.key, delivery.parent = state.get("key", delivery.key), state.get("parent")
        delivery.sent_point_step = state.get("sent_point_step", -1)
        delivery.points.extend(state.get("points", ()))

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        parent = (trainer.history.parent or {}).get("path")
        if (trainer.session.name, parent) != (self._delivery.session, self._delivery.parent):
            self._delivery = _Delivery(trainer.session.name)
            self._delivery.parent = parent
        if not trainer.is_main:
            return
        last_step = int(trainer.history[-1]["step"]) if len(trainer.history) else -1
        self._delivery.read_receipt(trainer.session, last_step)
        self._is_open, self._is_in_call = False, True
        self._sender = queue = sender.start(type(self).__name__, after=self._sender)
        queue.put(partial(self._begin, self._delivery, settings(trainer.facts), trainer.step))
        queue.put(partial(self._send_points, self._delivery))
        self._queue_rows(trainer)
        sender.wait_until(lambda: self._is_open or queue.has_failed, lambda: SECONDS_TO_OPEN, 0)

    def on_step_log(self, trainer: Trainer[Any, Any], point: Mapping[str, float]) -> None:
        if self._is_in_call and self._sender is not None:
            self._delivery.points.append(point)
            # If the queue is full, a later job will send it.
            self._sender.put(partial(self._send_points, self._delivery), sender.CAPACITY)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if self._is_in_call:
            self._queue_rows(trainer)

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        queue, delivery, history = self._sender, self._delivery, trainer.history
        if queue is None or not self._is_in_call:
            return
        self._is_in_call, self._upload_seconds = False, 0.0
        directory = None if is_taken_over(trainer.session) else trainer.session.chkpt_path
        queue.finish(
            partial(self._send_rest, delivery, history, len(history)),
            partial(self._send_weights, directory, trainer.best_epoch),
            partial(self._end, None if is_pruning(error) else error),
        )
        faults = []
        if not sender.wait_at_end(
            queue, lambda: SECONDS_TO_END + self._upload_seconds, trainer, error
        ):
            queue.abandon()
            faults.append("has not finished in time, so its run may stay open")
        if unsent := len(_rows_after(history, len(history), delivery.sent_step)):
            rows = f"the last {unsent} rows of the history"
            faults.append(f"has not sent {rows}; it will if the session trains on")
        if faults:
            logger.warning("%s %s", type(self).__name__, ", and ".join(faults))

    def _queue_rows(self, trainer: Trainer[Any, Any]) -> None:
        """If the queue is full, a later job will send them."""
        assert self._sender is not None
        job = partial(self._send_rows, self._delivery, trainer.history, len(trainer.history))
        self._sender.put(job, sender.CAPACITY)

    # The jobs. Each is given its delivery, since it may end after another session has begun.

    def _begin(self, delivery: _Delivery, options: dict[str, Any], step: int) -> None:
        run_id = self._open(delivery.session or "", delivery.run_id)
        if run_id != delivery.run_id:
            if delivery.run_id is not None:
                message = "%s cannot go on with the run %s, so the run %s gets the whole history"
                logger.info(message, type(self).__name__, delivery.run_id, run_id)
            delivery.move_to(run_id)
        delivery.write_receipt()
        self._describe(options, step)
        self._is_open = delivery is self._delivery

    def _send_rows(self, delivery: _Delivery, history: History, count: int) -> None:
        """Of the first `count`, since training may be in the middle of adding another."""
        for index in _rows_after(history, count, delivery.sent_step):
            row = history[index]
            if row["step"] > delivery.sent_step:
                self._log({"epoch": row["epoch"], **scalars(row)}, int(row["step"]))
                delivery.sent_step = int(row["step"])
                delivery.write_receipt()

    def _send_points(self, delivery: _Delivery) -> None:
        while delivery.points:
            point = delivery.points[0]
            if point["step"] > delivery.sent_point_step:  # A resume makes lost steps again.
                self._log({n: point[n] for n in separate(scalars(point))[0]}, int(point["step"]))
                delivery.sent_point_step = int(point["step"])
                delivery.write_receipt()
            else:
                delivery.points.popleft()

    def _send_rest(self, delivery: _Delivery, history: History, count: int) -> None:
        if self._is_open:
            self._send_rows(delivery, history, count)
            self._send_points(delivery)

    def _send_weights(self, directory: AnyPath | None, epoch: int | None) -> None:
        if not self._is_open or directory is None or epoch is None:
            return
        if sizes := _files_of_weights(storage_at(directory), epoch):
            self._upload_seconds = sum(sizes.values()) / _SLOWEST_UPLOAD
            with ExitStack() as copies:
                self._upload([copies.enter_context(local_copy(file)) for file in sizes], epoch)

    def _end(self, error: BaseException | None) -> None:
        if self._is_open:
            self._close(error)

    @abstractmethod
    def _open(self, name: str, run_id: str | None) -> str:
        """Continue the run `run_id`, or start one if there is no such run. Gives its id."""

    @abstractmethod
    def _describe(self, options: dict[str, Any], step: int) -> None: ...

    @abstractmethod
    def _log(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _upload(self, files: list[Path], epoch: int | None) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> None: ...


def _files_of_weights(storage: Storage, epoch: int) -> dict[AnyPath, int]:
    """What `load_model` needs of an epoch's checkpoint, with the size of each file."""
    if (name := name_of_epoch(storage.names(), epoch)) is None:
        return {}
    sizes = storage.sizes(name)
    files = [file for file in sorted(sizes) if is_own_file(file) and not is_state_file(file)]
    if set(files) <= {MANIFEST, WEIGHTS, EMA_WEIGHTS}:  # Each of these state dicts is whole.
        files = [file for file in (WEIGHTS, EMA_WEIGHTS) if file in sizes]
    return {storage.path(name) / file: sizes[file] for file in files}


def _rows_after(history: History, count: int, step: int) -> range:
    """Return the places of those among the first `count` rows that come after a step."""
    return range(bisect_right(history, step, hi=count, key=lambda row: int(row["step"])), count)
