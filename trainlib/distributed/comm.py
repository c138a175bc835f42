"""The processes of a run, and the small things that they tell each other."""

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
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.errors import logger

T = TypeVar("T")

_GRACE_SECONDS = 1.0
_MOST_SENT_DIRECTLY = 4096


class Processes:
    """One process on its own. `Processes.launched` finds the others, if there are any."""

    rank = 0
    size = 1

    @staticmethod
    def launched(device: torch.device) -> Processes:
        if not dist.is_available():
            return Processes()
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _start_group(device)
        return Group() if dist.is_initialized() and dist.get_world_size() > 1 else Processes()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> tuple[int, int]:
        """The start and stop of this process's run of `count` items."""
        return 0, count

    def start_sum(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        """Begin adding `values` over all processes. The function returned waits for the sums."""
        return lambda: values

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        return values

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main process. Every process gets its result, or its exception."""
        return action()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main process's."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all processes run. If it fails in one, the others' waits fail too."""
        yield


class Group(Processes):
    """Works in groups of its own, so that the default group stays as the user left it."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        logger.addFilter(_from_main)

    def share(self, count: int) -> tuple[int, int]:
        # BatchNorm cannot train on a single item, so a process takes at least two, or none.
        busy = max(1, min(self.size, count // 2))
        start, stop = (-(-count * min(rank, busy) // busy) for rank in (self.rank, self.rank + 1))
        return start, stop

    def start_sum(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        group, direct = own_group("host"), self.size * len(values) <= _MOST_SENT_DIRECTLY
        sent = np.array([values] * (self.size if direct else 1), np.float64)
        if direct:  # One round of messages, where gloo's all-reduce goes twice round a ring.
            rows = np.empty_like(sent)
            tensors = torch.from_numpy(rows), torch.from_numpy(sent)
            work = dist.all_to_all_single(*tensors, group=group, async_op=True)
        else:
            rows = sent
            work = dist.all_reduce(torch.from_numpy(rows), group=group, async_op=True)

        def result() -> list[float]:
            work.wait()
            sums: list[float] = rows.sum(0).tolist()
            return sums

        return result

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        return self.start_sum(values)()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=own_group("host"))
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        result, failure = outcome
        dist.broadcast_object_list(outcome, src=0, group=own_group("host"))
        if not self.is_main:
            result, failure = outcome
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        on_host: list[Tensor] = []
        on_device: list[Tensor] = []
        for tensor in tensors:
            (on_host if tensor.is_cpu else on_device).append(_as_bytes(tensor.detach()))
        for name, some in (("host", on_host), ("device", on_device)):
            if some:
                dist._broadcast_coalesced(own_group(name), some, 2**26, 0)

    @contextmanager
    def together(self) -> Iterator[None]:
        own_group("host"), own_group("device")
        try:
            yield
            self.sum([0])  # None goes on before the files are written, or if another failed late.
        except BaseException as error:
            self._leave(error)
            raise

    def _leave(self, error: BaseException) -> None:
        """Close the groups' sockets. That wakes the others, even if the user catches the error."""
        store = own_group("host").get_group_store()
        with suppress(RuntimeError):  # The store may have died with its host.
            cause = f"Process {self.rank} failed first, with {type(error).__name__}: {error}"
            first = store.compare_set("cause", "", cause.encode(errors="replace")).decode()
            if store.check(["closed"]):
                error.add_note(first)
            # If all are about to raise this same error, closing now would give them another.
            store.add("failed", 1)
            deadline = time.monotonic() + _GRACE_SECONDS
            while store.add("failed", 0) < self.size and time.monotonic() < deadline:
                if store.check(["closed"]):
                    break
                time.sleep(0.005)
            store.set("closed", "")
        _close_groups()
        # A socket closes with the last reference to its group, and frames hold some.
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        gc.collect()


def _as_bytes(tensor: Tensor) -> Tensor:
    """A view, where there is one. Each dtype would need a broadcast of its own."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _from_main(record: logging.LogRecord) -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


# By default group, because the user may destroy theirs and make another.
_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def own_group(name: str) -> Any:
    """The group "device" for gradients, or "host", on gloo so that it never waits for a GPU."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    if name not in groups:
        groups[name] = dist.new_group(backend="gloo" if name == "host" else None)
    return groups[name]


def _close_groups() -> None:
    for group in _groups.pop(dist.group.WORLD, {}).values():
        if "nccl" in dist.get_backend(group):
            group.abort()  # An orderly end would wait for reductions that can never finish.
        dist.destroy_process_group(group)


def _start_group(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the dead workers' addresses.
    attempt = _name_attempt(dist.PrefixStore("trainlib", store), rank, size)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.PrefixStore(attempt, store),
        rank=rank,
        world_size=size,
    )
    atexit.register(_end_group)


def _name_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A new name that all agree on. torchrun's count of restarts may differ between nodes."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{own}/heard/{other}"])]:
        for other in waiting:  # The question may be a dead worker's, until its successor asks.
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


def _end_group() -> None:
    _groups.clear()
    # After an uncaught exception, the others may never join an orderly end.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
