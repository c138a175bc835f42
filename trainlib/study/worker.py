"""A job's side of a study: its signals, its GPU, and its end when the study's process has gone."""

import itertools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainlib.checkpoint.finding import storage_at
from trainlib.data.loading.workers import STOP_SIGNALS
from trainlib.errors import SessionError
from trainlib.storage.lock import Lock
from trainlib.study.control import StopFile, attempt
from trainlib.study.grid import Member
from trainlib.study.member import Outcome, Plan
from trainlib.study.shared_plan import SharedPlan

# Random number generators belong to the process, so threads of a worker take turns.
_one_at_a_time = threading.RLock()
_last_slot = [0]


class Origin(NamedTuple):
    """The process in which the study runs, and a name for the jobs that it has sent out at once."""

    pid: int
    token: str

    @property
    def scratch(self) -> Path:
        return Path(tempfile.gettempdir(), f"trainlib-study-{self.token}")

    def stop_file(self, plan: Plan) -> StopFile:
        return StopFile(plan.directory() or self.scratch, self.token)


def run_job(
    shared: SharedPlan, origin: Origin, index: int, member: Member
) -> tuple[int, Outcome | BaseException]:
    """An exception that ends the study is returned, since joblib would kill the other members."""
    plan = shared.plan
    stop, device = origin.stop_file(plan), plan.trainer_arguments.get("device")
    with _one_at_a_time, ExitStack() as stack:
        directory = plan.directory() or origin.scratch
        while not stop.is_set() and storage_at(directory / member.name).is_locked():
            time.sleep(0.5)  # On a cluster, a job that was given up may still be saving it.
        if stop.was_set:
            return index, Outcome(None, is_paused=True)
        # Dask itself sends a dead worker's job to another worker, and then to two more.
        if stack.enter_context(attempt(directory, member.name, origin.token)):
            return index, Outcome.of_death("so has the one that took its place")
        if len(cards := _cards_to_share(device)) > 1:
            device = stack.enter_context(own_card(origin.scratch, cards))
        try:
            return index, plan.run(member, device, stop)
        except SystemExit as error:
            return index, Outcome.of_death(f"it has exited with {error.code}")
        except BaseException as error:
            stop.set()  # A backend with no generator returns nothing until all jobs have ended.
            return index, error


def start_worker(study: int, then: Callable[..., None] | None, arguments: Any) -> None:
    """Tie a worker of loky's to the study's process. `then` is the user's own initializer."""
    worker = os.getpid()

    def exit_with_study() -> None:  # It would keep the next run out of its member's session.
        while os.getppid() == study:
            time.sleep(0.1)
        os._exit(1)

    def exit_if_forked(number: int, frame: object) -> None:
        if os.getpid() != worker:
            os._exit(128 + number)

    threading.Thread(target=exit_with_study, daemon=True).start()
    # A whole group gets the signal, and if one worker dies of it, loky kills those that are saving.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, exit_if_forked)
    if then is not None:
        then(*arguments or ())


def _cards_to_share(device: Any) -> list[str]:
    """The machine's names for this process's accelerators, unless the user has named a device."""
    is_open = device is None or (isinstance(device, str) and device != "cpu" and ":" not in device)
    count = torch.accelerator.device_count() if is_open and torch.accelerator.is_available() else 0
    # Dask-CUDA shows all cards to every worker, each with another one first.
    visible = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return visible if len(visible) == count else [str(index) for index in range(count)]


@contextmanager
def own_card(directory: Path, cards: Sequence[str]) -> Iterator[int]:
    """The index of a card that the fewest jobs of this machine have now. A worker keeps its own."""
    for slot in itertools.chain(_last_slot, itertools.count()):
        turn, index = divmod(slot, len(cards))
        (place := directory / f"{cards[index]}-{turn}").mkdir(parents=True, exist_ok=True)
        with suppress(SessionError):
            lock = Lock(place)
            break
    _last_slot[0] = slot
    try:
        yield index
    finally:
        lock.release()
