"""Joining the default process group, and making and closing trainlib's own groups."""

import atexit
import sys
import time
import traceback
import uuid
from typing import Any, Literal, TypeAlias, get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from trainlib.utils import torch_compat

GroupName: TypeAlias = Literal["host", "device", "background"]
"""The group "device" is for gradients. The others are on gloo, and never wait for a GPU: "host" is
for the training thread's messages, and "background" for those of a save that runs beside it."""

# trainlib's groups for each default group, because the user may destroy theirs and make another.
_groups: WeakKeyDictionary[Any, dict[GroupName, Any]] = WeakKeyDictionary()


def process_group(name: GroupName) -> Any:
    """Return one of trainlib's groups. The first call makes them, and is a collective itself."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    if not groups:
        for each in get_args(GroupName):
            backend = None if each == "device" else "gloo"
            groups[each] = dist.new_group(backend=backend, timeout=torch_compat.chosen_timeout())
    return groups[name]


def close_groups() -> None:
    for group in _groups.pop(dist.group.WORLD, {}).values():
        if torch_compat.has_backend("nccl", group):
            group.abort()  # An orderly end would wait for reductions that can never finish.
        dist.destroy_process_group(group)


def release_groups_held_by(error: BaseException) -> None:
    """A socket closes with the last reference to its group, and a traceback's frames hold some."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__


def start_default_group(device: torch.device) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the dead workers' addresses.
    prefix = _agree_on_prefix(dist.PrefixStore("trainlib", store), rank, size)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.PrefixStore(prefix, store),
        rank=rank,
        world_size=size,
    )
    atexit.register(_end_default_group)


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """A key prefix for this launch alone. torchrun's restart count may differ between nodes."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        name: str = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    waiting, deadline = list(range(1, size)), time.monotonic() + store.timeout.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"{own}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"process {waiting[0]} has not joined within {store.timeout}")
        # The key may hold a dead worker's id, so keep answering until the new one has heard.
        for other in waiting:
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


def _end_default_group() -> None:
    _groups.clear()
    # After an uncaught exception, the others may never join an orderly end.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
