"""Tell whether the process that made a lease or a temporary directory has ended."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainlib.utils.rng import fold_in


def machine() -> str:
    """Equal for processes that see each other's ids. Containers with one host name may not."""
    space = ""
    if sys.platform == "linux":
        try:
            space = Path("/proc/sys/kernel/random/boot_id").read_text()
            space += os.readlink("/proc/self/ns/pid")
        except OSError:
            space = os.urandom(8).hex()  # Then no process is known to be a neighbour.
    return f"{fold_in(socket.gethostname(), space):016x}"


def has_ended(pid: int) -> bool:
    """For a process of this `machine`. One that was killed keeps its id until it is reaped."""
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return not psutil.pid_exists(pid)


@contextmanager
def scratch_directory(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A temporary directory. Those that killed processes have left in `parent` are removed."""
    prefix, parent = f"{prefix}-{machine()}-", parent or Path(tempfile.gettempdir())
    for path in parent.glob(f"{prefix}*"):
        pid = path.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and has_ended(int(pid)):
            shutil.rmtree(path, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as directory:
        yield Path(directory)
