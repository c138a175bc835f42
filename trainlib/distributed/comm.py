"""Communication between the ranks of a run, and joining the process group."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.distributed.guard import CollectiveGuard
from trainlib.distributed.mailbox import CLOSED, Mailbox, StoreMailbox
from trainlib.errors import logger
from trainlib.utils import torch_compat
from trainlib.utils.plain import raw_bytes

T = TypeVar("T")

_GRACE_SECONDS = 1.0
_MOST_SENT_DIRECTLY = 4096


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

    def mailbox(self, name: str) -> Mailbox:
        return Mailbox()

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main rank. Every rank gets its result, or its exception."""
        return action()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main rank's."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block that all ranks run. If it fails on one, the others fail instead of waiting."""
        yield


def connect(device: torch.device) -> Communicator:
    """Join the other ranks, if the script was launched with any."""
    if not dist.is_available():
        return Communicator()
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size <= 1:
        _warn_of_separate_tasks()
        return Communicator()
    if device.type != "cpu":  # For good, since NCCL uses the current device in the script too.
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        _start_group(device)
    return GroupCommunicator()


def _warn_of_separate_tasks() -> None:
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        logger.warning(
            "srun has started %d tasks, and they are %d separate runs, because nothing has joined "
            "them; to train one model on all, start one task for each node, running torchrun",
            *(tasks, tasks),
        )


class GroupCommunicator(Communicator):
    """Communicates in process groups of its own, so the default one stays as the user left it."""

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.guard = CollectiveGuard(self._serve_others, partial(process_group, "host"))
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

    def all_reduce(self, values: Sequence[float]) -> Sequence[float]:
        return self.start_all_reduce(values)()

    def start_all_reduce(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        group = self._host_group()
        if self.world_size * len(values) <= _MOST_SENT_DIRECTLY:
            # One round of messages, where gloo's all-reduce goes twice round a ring.
            sent = np.array([values] * self.world_size, np.float64)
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

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._host_group())
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size if self.is_main else None
        dist.gather_object(value, values, dst=0, group=self._host_group())
        return values or []

    def mailbox(self, name: str) -> Mailbox:
        return StoreMailbox(process_group("host").get_group_store(), name, self.rank)

    def on_main(self, action: Callable[[], T]) -> T:
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = action()
            except Exception as error:
                message[1] = error
        result, failure = message
        dist.broadcast_object_list(message, src=0, group=self._host_group())
        if not self.is_main:
            result, failure = message
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        self._host_group()
        by_group: dict[str, list[Tensor]] = {}
        for tensor in tensors:
            name = "host" if tensor.is_cpu else "device"
            by_group.setdefault(name, []).append(_as_bytes(tensor.detach()))
        for name, some in by_group.items():
            torch_compat.broadcast_coalesced(some, process_group(name))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        # Making a group is a collective itself, so both are made while all ranks are here.
        process_group("host")
        process_group("device")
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
        store = process_group("host").get_group_store()
        with suppress(RuntimeError):  # The store may have died with its host.
            cause = f"Process {self.rank} failed first, with {type(error).__name__}: {error}"
            first = store.compare_set("cause", "", cause.encode(errors="replace")).decode()
            if store.check([CLOSED]):
                error.add_note(first)
            # If all are about to raise this same error, closing now would give them another.
            store.add("failed", 1)
            deadline = time.monotonic() + _GRACE_SECONDS
            while store.add("failed", 0) < self.world_size and time.monotonic() < deadline:
                if store.check([CLOSED]):
                    break
                time.sleep(0.005)
            store.set(CLOSED, "")
        _close_groups()
        # A socket closes with the last reference to its group, and frames hold some.
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        gc.collect()


def _as_bytes(tensor: Tensor) -> Tensor:
    """A view of the bytes, if there is one, since each dtype needs a broadcast of its own."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return tensor
    return raw_bytes(tensor)


def _from_main(record: logging.LogRecord) -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


# trainlib's groups for each default group, because the user may destroy theirs and make another.
_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def process_group(name: str) -> Any:
    """The group "device", for gradients, or "host", which is on gloo and never waits for a GPU."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    if name not in groups:
        backend = "gloo" if name == "host" else None
        groups[name] = dist.new_group(backend=backend, timeout=torch_compat.chosen_timeout())
    return groups[name]


def _close_groups() -> None:
    for group in _groups.pop(dist.group.WORLD, {}).values():
        if "nccl" in dist.get_backend(group):
            group.abort()  # An orderly end would wait for reductions that can never finish.
        dist.destroy_process_group(group)


def _start_group(device: torch.device) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the dead workers' addresses.
    prefix = _agree_on_prefix(dist.PrefixStore("trainlib", store), rank, size)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.PrefixStore(prefix, store),
        rank=rank,
        world_size=size,
    )
    atexit.register(_end_group)


def _agree_on_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A key prefix for this launch alone. torchrun's restart count may differ between nodes."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{own}/heard/{other}"])]:
        # The key may hold a dead worker's id, so keep answering until the new one has heard.
        for other in waiting:
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


def _end_group() -> None:
    _groups.clear()
    # After an uncaught exception, the others may never join an orderly end.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
