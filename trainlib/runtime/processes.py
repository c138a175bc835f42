"""The processes of a run, and the small things that they tell each other."""

from __future__ import annotations

import atexit
import gc
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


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

    def share(self, count: int) -> tuple[int, int]:
        # BatchNorm cannot train on a single item, so a process takes at least two, or none.
        busy = max(1, min(self.size, count // 2))
        return -(-count * min(self.rank, busy) // busy), -(
            -count * min(self.rank + 1, busy) // busy
        )

    def start_sum(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = dist.all_reduce(tensor, group=own_group("host"), async_op=True)

        def result() -> list[float]:
            work.wait()
            return tensor.tolist()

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
        on_host, on_device = [], []
        for tensor in tensors:
            (on_host if tensor.is_cpu else on_device).append(tensor.detach())
        for name, some in (("host", on_host), ("device", on_device)):
            if some:
                dist._broadcast_coalesced(own_group(name), some, 2**26, 0)

    @contextmanager
    def together(self) -> Iterator[None]:
        own_group("host"), own_group("device")
        try:
            yield
        except BaseException as error:
            # The others may be waiting for this process. Closing its sockets wakes them, even if
            # the user catches the error and lives on; the sockets close with the last reference.
            traceback.clear_frames(error.__traceback__)
            while _groups:
                dist.destroy_process_group(_groups.popitem()[1])
            gc.collect()
            raise


_groups: dict[str, Any] = {}
_parent: list[Any] = []


def own_group(name: str) -> Any:
    """The group "device" for gradients, or "host", on gloo so that it never waits for a GPU."""
    if _parent != [id(dist.group.WORLD)]:  # The user has made a new default group.
        _parent[:] = [id(dist.group.WORLD)]
        _groups.clear()
    if name not in _groups:
        _groups[name] = dist.new_group(backend="gloo" if name == "host" else None)
    return _groups[name]


def _start_group(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the dead workers' addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.PrefixStore(f"trainlib/{attempt}", store),
        rank=rank,
        world_size=size,
    )
    atexit.register(_end_group)


def _end_group() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
