"""What a save in the background needs: host memory for the copy, and a write that can be ended."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainlib.distributed.groups import release_groups_held_by
from trainlib.utils.background import BackgroundQueue, cancelled_by

_SMALL_COPY = 64 * 2**20
_SMALLEST_BUFFER = 2**16  # The allocator itself reuses smaller ones.
# By controller, in cgroups version 2 and 1: the file with the limit, and the statistic of its use.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


class HostBuffers:
    """Memory that is kept from save to save, since fresh pages cost more than the copy does."""

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = {}
        self._used: dict[int, list[Tensor]] = defaultdict(list)
        self._reserving: threading.Thread | None = None

    def reserve(self, sizes: Sequence[int]) -> None:
        """Touch memory for tensors of these sizes in a thread, ahead of the first copy."""

        def touch(used: dict[int, list[Tensor]]) -> None:
            for size in sizes:
                if size >= _SMALLEST_BUFFER and used is self._used:  # Not since released.
                    used[size].append(torch.from_numpy(np.ones(size, np.uint8)))

        if sum(sizes) > _SMALL_COPY and not self._used and self._reserving is None:
            self._reserving = threading.Thread(target=touch, args=(self._used,), daemon=True)
            self._reserving.start()

    def _join(self) -> None:
        if self._reserving is not None:
            self._reserving.join()
            self._reserving = None

    def has_room_for(self, size: int) -> bool:
        """Whether a copy of `size` bytes is small beside the free memory."""
        self._join()
        held = sum(length * len(buffers) for length, buffers in self._used.items())
        return size <= _SMALL_COPY or 4 * size <= free_memory() + held

    def reuse(self) -> None:
        """The copies made so far are no longer needed."""
        self._join()
        self._free, self._used = self._used, defaultdict(list)

    def release(self) -> None:
        self._free, self._used = {}, defaultdict(list)
        self._join()

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if size < _SMALLEST_BUFFER:
            return tensor.to("cpu", copy=True)
        free = self._free.get(size)
        # NumPy asks the system for huge pages, and torch does not.
        buffer = free.pop() if free else torch.from_numpy(np.empty(size, np.uint8))
        self._used[size].append(buffer)
        strides = torch.empty_like(tensor, device="meta").stride()
        return buffer.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes left under the machine's limit, and that of a container or a SLURM job."""
    import psutil  # Here, because only large models need it.

    free = int(psutil.virtual_memory().available)
    for directory, limit, field in _memory_cgroups(root):
        with suppress(OSError, ValueError, KeyError):  # It is not mounted, or has no limit.
            used = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))[field]
            free = min(free, int((directory / limit).read_text()) - int(used))
    return free


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield this process's cgroups and all above them, since any of those may have the limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            for each in Path(own), *Path(own).parents:
                directory = root / "sys/fs/cgroup" / controller / each.relative_to("/")
                yield directory, *_CGROUP_FILES[controller]


class _Cancelled(KeyboardInterrupt):
    """Ends a write in the thread as a second Ctrl-C ends one in the foreground."""


class BackgroundWrite:
    """One write in the background.

    `write` is given a function to call with each amount written.

    Attributes:
        error: What has ended it, if it has failed.
    """

    def __init__(
        self,
        queue: BackgroundQueue,
        write: Callable[[Callable[[int], None]], None],
        on_failure: Callable[[], None],
    ) -> None:
        self.error: BaseException | None = None
        self._written = 0
        self._is_cancelled = False
        self._done = threading.Event()
        queue.put(partial(self._run, write, on_failure))

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def _run(
        self, write: Callable[[Callable[[int], None]], None], on_failure: Callable[[], None]
    ) -> None:
        try:
            with cancelled_by(partial(self._advance, 0)):
                write(self._advance)
        except BaseException as error:
            release_groups_held_by(error)
            self.error = error
            on_failure()
        finally:
            self._done.set()

    def _advance(self, amount: int) -> None:
        if self._is_cancelled:
            raise _Cancelled
        self._written += amount

    def join(self, show: Callable[[int], None]) -> None:
        """If the wait is interrupted, the write ends too, and leaves no checkpoint."""
        shown = 0
        try:
            while not self._done.wait(0.1):
                written = self._written
                show(written - shown)
                shown = written
        except BaseException:
            self._is_cancelled = True
            self._done.wait()
            raise
