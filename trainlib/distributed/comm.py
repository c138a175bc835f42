"""Communication between the ranks of a run.

Every wait is a collective. So it ends at once if another rank dies, since its sockets close, and at
the process group's timeout if that rank is frozen or out of reach.
"""

from __future__ import annotations

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.distributed.groups import (
    GroupName,
    close_groups,
    process_group,
    release_groups_held_by,
    start_default_group,
)
from trainlib.distributed.guard import EVERY_RANK, CollectiveGuard, Share
from trainlib.distributed.watchdog import watching_signals
from trainlib.errors import logger
from trainlib.utils import torch_compat
from trainlib.utils.plain import raw_bytes

T = TypeVar("T")

_GRACE_SECONDS = 1.0
_HEARTBEAT_SECONDS = 0.5
_MOST_SENT_DIRECTLY = 4096
_CLOSED = "closed"  # The key that is set in the store when a rank has failed.


class GatherScope:
    """What `gather` knows of its caller. It is one for the process, as autograd has own threads.

    Attributes:
        world_size: None until the first `connect`.
        share: The batch whose code is running. None if the ranks are not to be joined.
    """

    def __init__(self) -> None:
        self.world_size: int | None = None
        self.guard: CollectiveGuard | None = None
        self.share: Share | None = Share(EVERY_RANK)


scope = GatherScope()


class Communicator:
    """The collectives that trainlib needs. In this base, for one process, they cost nothing."""

    rank = 0
    world_size = 1
    before_collective: Callable[[], None] | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_size(self) -> int:
        """Into how many parts the data is divided. Ranks that split a model would share one."""
        return self.world_size

    @property
    def data_rank(self) -> int:
        """Which of those parts this rank reads."""
        return self.rank

    def own_range(self, count: int) -> tuple[int, int]:
        """The start and stop of this rank's part of `count` items."""
        return 0, count

    def idles_a_rank(self, count: int) -> bool:
        """Whether some rank's part of `count` items is empty."""
        return False

    def expect_idle_rank(self) -> None:
        """All ranks call it before a training step in which one lacks a batch that another has."""

    def sharing_batches(self, is_step: bool = False) -> AbstractContextManager[None]:
        """The block of a pass or of a training step, in which `work_on` may be called."""
        return nullcontext()

    def work_on(self, share: Share | None) -> None:
        """Tell `gather` which batch's code runs from now on."""

    def has_user_collectives(self) -> bool:
        """Whether the user's code has called any, so that all ranks must run it equally often."""
        return False

    def all_reduce(self, values: Sequence[float]) -> Sequence[float]:
        """The sum of each value over all ranks."""
        return values

    def start_all_reduce(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        """Begin an `all_reduce`. The function that is returned waits for its result."""
        return lambda: values

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the main rank, and an empty list on the others."""
        return [value]

    def in_background(self, check: Callable[[], None]) -> Communicator:
        """A communicator for one other thread. It calls `check` while it waits for a long task."""
        return self

    def long_task(self) -> AbstractContextManager[None]:
        """A block with no collectives that may outlast the group's timeout. All leave together."""
        return nullcontext()

    def interruptible(self) -> AbstractContextManager[None]:
        """A block in which a second signal ends the process, even inside a collective."""
        return nullcontext()

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main rank, as a long task. All get its result, or its exception."""
        return action()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main rank's."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block that all ranks run. If it fails on one, the others fail instead of waiting."""
        yield


def connect(device: torch.device) -> Communicator:
    """Join the other ranks, if the script was launched with any."""
    scope.world_size = launched_world_size()
    if scope.world_size == 1:
        _warn_of_separate_tasks()
        return Communicator()
    if device.type != "cpu":  # For good, since NCCL uses the current device in the script too.
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        start_default_group(device)
    return GroupCommunicator()


def launched_world_size() -> int:
    if not dist.is_available():
        return 1
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    return max(size, 1)


def _warn_of_separate_tasks() -> None:
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        logger.warning(
            "srun has started %d tasks, and they are %d separate runs, because nothing has joined "
            "them; to train one model on all, start one task for each node, running torchrun",
            *(tasks, tasks),
        )


class _HostCommunicator(Communicator):
    """The collectives of plain values, over one gloo group."""

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._check = check

    def _host_group(self) -> Any:
        """Return the group for the next collective."""
        raise NotImplementedError

    def all_reduce(self, values: Sequence[float]) -> Sequence[float]:
        return self.start_all_reduce(values)()

    def start_all_reduce(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        return _start_sum(values, self._host_group())

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._host_group())
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size if self.is_main else None
        dist.gather_object(value, values, dst=0, group=self._host_group())
        return values or []

    @contextmanager
    def long_task(self) -> Iterator[None]:
        # The ranks count those that are busy, over and over. For a busy one, a thread answers.
        group, is_done = self._host_group(), threading.Event()

        def beat(group: Any) -> None:
            with suppress(RuntimeError):  # A rank has died, as the next count will find too.
                while not is_done.wait(_HEARTBEAT_SECONDS):
                    _start_sum([1], group)()

        heartbeat = threading.Thread(target=beat, args=(group,), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            is_done.set()
            heartbeat.join()
        while _start_sum([0], group)()[0]:
            self._check()

    def on_main(self, action: Callable[[], T]) -> T:
        message: list[Any] = [None, None]
        with self.long_task():
            try:
                message[0] = action() if self.is_main else None
            except Exception as error:
                message[1] = error
        result, failure = message
        dist.broadcast_object_list(message, src=0, group=self._host_group())
        if not self.is_main:
            result, failure = message
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]


def _start_sum(values: Sequence[float], group: Any) -> Callable[[], Sequence[float]]:
    if group.size() * len(values) <= _MOST_SENT_DIRECTLY:
        # One round of messages, where gloo's all-reduce goes twice round a ring.
        sent = np.array([values] * group.size(), np.float64)
        received = np.empty_like(sent)
        tensors = torch.from_numpy(received), torch.from_numpy(sent)
        work = dist.all_to_all_single(*tensors, group=group, async_op=True)
    else:
        received = np.array([values], np.float64)
        work = dist.all_reduce(torch.from_numpy(received), group=group, async_op=True)

    def wait() -> list[float]:
        work.wait()
        sums: list[float] = received.sum(0).tolist()
        return sums

    return wait


class _BackgroundCommunicator(_HostCommunicator):
    """Has a group of its own, since collectives are paired by their order alone."""

    def _host_group(self) -> Any:
        return process_group("background")


class GroupCommunicator(_HostCommunicator):
    """Communicates in process groups of its own, so the default one stays as the user left it."""

    def __init__(self) -> None:
        super().__init__()
        self.guard = CollectiveGuard(self._serve_others, partial(process_group, "host"))
        scope.guard = self.guard
        logger.addFilter(_from_main)

    def _serve_others(self) -> None:
        if self.before_collective is not None:
            self.before_collective()

    def _host_group(self) -> Any:
        self._serve_others()
        self.guard.before_own_collective()
        return process_group("host")

    def own_range(self, count: int) -> tuple[int, int]:
        # BatchNorm cannot train on a single item, so a rank takes at least two, or none.
        busy = max(1, min(self.data_size, count // 2))

        def start_of(rank: int) -> int:
            return (count * min(rank, busy) + busy - 1) // busy  # Rounded up.

        return start_of(self.data_rank), start_of(self.data_rank + 1)

    def idles_a_rank(self, count: int) -> bool:
        return count // 2 < self.data_size

    def expect_idle_rank(self) -> None:
        self.guard.expect_idle_rank()

    @contextmanager
    def sharing_batches(self, is_step: bool = False) -> Iterator[None]:
        outer = scope.guard, scope.share, self.guard.batches
        scope.guard, self.guard.batches = self.guard, set()
        try:
            yield
            if is_step:
                self.guard.relax()
        finally:
            scope.guard, scope.share, self.guard.batches = outer

    def work_on(self, share: Share | None) -> None:
        scope.share = share
        if share is not None:
            self.guard.batches.add(share.batch)

    def has_user_collectives(self) -> bool:
        return self.guard.calls > 0

    def in_background(self, check: Callable[[], None]) -> Communicator:
        return _BackgroundCommunicator(check)

    def interruptible(self) -> AbstractContextManager[None]:
        return watching_signals()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        self._host_group()
        by_group: dict[GroupName, list[Tensor]] = {}
        for tensor in tensors:
            name: GroupName = "host" if tensor.is_cpu else "device"
            by_group.setdefault(name, []).append(_as_bytes(tensor.detach()))
        for name, some in by_group.items():
            torch_compat.broadcast_coalesced(some, process_group(name))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        # Making the groups is a collective itself, so they are made while all ranks are here.
        process_group("host")
        try:
            with self.guard.watching():
                yield
                # A barrier: no rank goes on before the files are written, or if another failed.
                self.all_reduce([0])
        except BaseException as error:
            self._leave(error)
            raise

    def _leave(self, error: BaseException) -> None:
        """Close the groups' sockets. That wakes the others, even if the user catches the error."""
        vars(error).setdefault(
            "trainlib_failed_at", time.time()
        )  # The others may raise before this rank.
        store = process_group("host").get_group_store()
        with suppress(RuntimeError):  # The store may have died with its host.
            cause = f"Process {self.rank} failed first, with {type(error).__name__}: {error}"
            first = store.compare_set("cause", "", cause.encode(errors="replace")).decode()
            if store.check([_CLOSED]):
                error.add_note(first)
            # If all are about to raise this same error, closing now would give them another.
            store.add("failed", 1)
            deadline = time.monotonic() + _GRACE_SECONDS
            while store.add("failed", 0) < self.world_size and time.monotonic() < deadline:
                if store.check([_CLOSED]):
                    break
                time.sleep(0.005)
            store.set(_CLOSED, "")
        close_groups()
        release_groups_held_by(error)
        gc.collect()


def failure_time(error: BaseException | None) -> float:
    """When an exception, or one that has led to it, made this rank leave the others."""
    if error is None:
        return time.time()
    return float(vars(error).get("trainlib_failed_at") or failure_time(error.__context__))


def has_gathered() -> bool:
    """Whether the batch whose code is running has given rows to `gather`."""
    return scope.share is not None and scope.share.gathers > 0


def _as_bytes(tensor: Tensor) -> Tensor:
    """A view of the bytes, if there is one, since each dtype needs a broadcast of its own."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return tensor
    return raw_bytes(tensor)


def _from_main(record: logging.LogRecord) -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
