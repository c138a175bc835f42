"""`launch`: run a function on local ranks, which torchrun's own process launcher starts and ends.

The function and what comes of it pass through files in a private directory. The ranks are new
interpreters that do not import the script, so a notebook's code will do.
"""

import io
import linecache
import marshal
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import torch
import torch.distributed as dist

from trainlib.distributed.comm import failure_time, launched_world_size
from trainlib.errors import check_callable, check_count
from trainlib.training.signals import StopRequest

R = TypeVar("R")
Args = TypeVarTuple("Args")

_HOST = "127.0.0.1"
_GRACE_SECONDS = 3  # For the ranks to end by themselves once one has failed, and again at SIGTERM.
_POLL_SECONDS = 0.05
_SECONDS_TO_NOTICE = 0.5  # A rank's peers may feel its death before the launcher sees it.


class _Failure(NamedTuple):
    """How a rank has failed. The earliest is the cause of the others."""

    time: float
    error: BaseException
    trace: str | None = None


class RankTraceback(Exception):
    """Shows where in a rank an exception was raised."""


def launch(fn: Callable[[*Args], R], n: int, *args: *Args) -> R:
    """Run `fn(*args)` on `n` ranks of this machine, and return rank 0's result.

    A `Trainer` that `fn` makes joins the ranks. If they fail, the first exception is raised here.
    Ctrl-C and SIGTERM are passed on to them, and so save as they do in one process.

    ```python
    scores = launch(train_and_evaluate, 4, config)
    ```
    """
    import cloudpickle

    check_callable("launch's first argument", fn)
    check_count("n", n)
    if (size := launched_world_size()) > 1:
        raise ValueError(f"this is one of {size} ranks already; call the function without launch")
    job, stop = _pickled_job(fn, args), StopRequest()
    with stop.listening(), tempfile.TemporaryDirectory(prefix="trainlib-launch-") as name:
        directory = Path(name)
        (directory / "job").write_bytes(job)
        deaths = _run_ranks(directory, n, stop)
        failures = [cloudpickle.loads(each.read_bytes()) for each in directory.glob("*.failure")]
        if stop.received is None:
            failures += deaths
        else:  # Only a failure to save is news.
            failures = [each for each in failures if isinstance(each.error, Exception)]
        if failures:
            _, error, trace = min(failures, key=lambda each: each.time)
            raise error from (None if trace is None else RankTraceback(trace))
        if stop.received is None:
            result: R = cloudpickle.loads((directory / "result").read_bytes())
    return result


def _pickled_job(fn: object, args: object) -> bytes:
    """It keeps the code's file names and a notebook's cells, for the ranks' tracebacks."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Leaves code as it is, where cloudpickle would drop its file name."""

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    cells = {name: each for name, each in list(linecache.cache.items()) if each[1:2] == (None,)}
    Pickler(content := io.BytesIO()).dump((sys.argv, sys.orig_argv, cells, fn, args))
    return content.getvalue()


def _run_ranks(directory: Path, n: int, stop: StopRequest) -> list[_Failure]:
    """Return once no rank is left, with a failure for one that has died without an exception."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    listener = socket.create_server((_HOST, 0))  # The store's own would be on every interface.
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    code = f"__import__('importlib').import_module({__name__!r})._run_rank()"
    commands = dict.fromkeys(range(n), ("-u", "-c", code, directory, os.getpid()))
    environments = {rank: _environment(rank, n, store.port) for rank in range(n)}
    handlers = {each: signal.getsignal(each) for each in signal.valid_signals()}
    logs = DefaultLogsSpecs(str(directory))
    ranks = start_processes("trainlib", sys.executable, commands, environments, logs)
    try:
        for number, handler in handlers.items():  # Those that torch has set would cut a save short.
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
        return _wait(ranks, directory, stop)
    finally:
        ranks.close(timeout=_GRACE_SECONDS)


def _environment(rank: int, n: int, port: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    values = {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), n),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": port,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, torch.get_num_threads() // n)),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    return {name: str(value) for name, value in values.items()}


def _wait(ranks: Any, directory: Path, stop: StopRequest) -> list[_Failure]:
    deadline, is_signalled = float("inf"), False
    while (now := time.time()) < deadline:
        if (result := ranks.wait(0)) is not None:  # If one has died, this ends the others.
            dead = sorted(result.failures.values(), key=lambda r: r.exitcode == -signal.SIGTERM)
            return [_Failure(now - _SECONDS_TO_NOTICE, _death_of(each)) for each in dead[:1]]
        if stop.received is not None and not is_signalled:
            is_signalled = True
            for pid in ranks.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(pid, stop.received)
        if not is_signalled and any(directory.glob("*.failure")):
            deadline = min(deadline, now + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return []


def _death_of(rank: Any) -> RuntimeError:
    cause = rank.signal_name() if rank.exitcode < 0 else f"exit code {rank.exitcode}"
    return RuntimeError(f"rank {rank.local_rank} has died, with {cause}")


# In a rank.


def _run_rank() -> None:
    import cloudpickle

    directory, launcher, rank = Path(sys.argv[1]), int(sys.argv[2]), os.environ["RANK"]
    threading.Thread(target=_end_with_launcher, args=(launcher, directory), daemon=True).start()
    try:
        job = cloudpickle.loads((directory / "job").read_bytes())
        sys.argv, sys.orig_argv, cells, fn, args = job
        linecache.cache.update(cells)
        if getattr(fn, "__module__", None) == "__main__":  # Plain pickle looks for classes there.
            vars(sys.modules["__main__"]).update(getattr(fn, "__globals__", {}))
        result = fn(*args)
        if rank == "0":
            (directory / "result").write_bytes(cloudpickle.dumps(result))
    except BaseException as error:
        trace = f"in rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        failure = _Failure(failure_time(error), _portable(error), trace)
        with suppress(FileNotFoundError):  # The launcher has gone.
            (draft := directory / f"{rank}.draft").write_bytes(cloudpickle.dumps(failure))
            draft.rename(draft.with_suffix(".failure"))
        # An orderly end would wait for the others, and at any other code torch would end them.
        os._exit(0)


def _portable(error: BaseException) -> Any:
    """Return what will be unpickled as this exception, even if its class takes other arguments."""
    import cloudpickle

    class Rebuilt:
        """Is unpickled without a call of `__init__`."""

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_exception, (type(error), error.args), vars(error)

    for each in (error, Rebuilt()):
        with suppress(Exception):
            if str(cloudpickle.loads(cloudpickle.dumps(each))) == str(error):
                return each
    with suppress(Exception):  # It holds something that cannot be pickled.
        return cloudpickle.loads(cloudpickle.dumps(type(error)(str(error))))
    return RuntimeError(f"{type(error).__name__}: {error}")


def _new_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def _end_with_launcher(launcher: int, directory: Path) -> None:
    while os.getppid() == launcher:
        time.sleep(2 * _POLL_SECONDS)
    shutil.rmtree(directory, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)  # A trainer saves first.
