"""Run a function in real gloo processes, with the environment that torchrun gives its workers.

They are forked from a server that has imported torch once, so a launch takes under a second.
"""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from kit.processes import CONTEXT

SECONDS = 90


def rank():
    return int(os.environ.get("RANK", 0))


def _work(function, arguments, environment, out):
    gc.freeze()  # A collection would visit, and so copy, all that the server has imported.
    with suppress(AttributeError, OSError):  # On Linux. With few cores, it saves a tenth.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # For DataLoader's workers.
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks")
    warnings.filterwarnings("ignore", "Grad strides do not match")  # DDP, on a double backward.
    faulthandler.dump_traceback_later(SECONDS - 1)  # Shows where a process hangs.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        result = function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    out.write_bytes(pickle.dumps(result))
    # Staying alive shows that the others were woken by more than the end of a process.
    while not (out.parent / "leave").exists():
        time.sleep(0.01)
    os._exit(0)


def launch(size, function, *arguments, may_die=False):
    """What `function` returns in each process. With `may_die`, the exit code of one that ended."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(size)}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with tempfile.TemporaryDirectory() as directory:
        outs = [Path(directory, str(number)) for number in range(size)]
        environments = [{**shared, "RANK": out.name, "LOCAL_RANK": out.name} for out in outs]
        workers = [
            CONTEXT.Process(target=_work, args=(function, arguments, *own))
            for own in zip(environments, outs, strict=True)
        ]
        for worker in workers:
            worker.start()
        pairs, deadline = list(zip(workers, outs, strict=True)), time.monotonic() + SECONDS
        try:
            while busy := [out.name for w, out in pairs if w.is_alive() and not out.exists()]:
                assert time.monotonic() < deadline, f"processes {busy} hang"
                assert may_die or not any(worker.exitcode for worker in workers), "a process failed"
                time.sleep(0.01)
            Path(directory, "leave").touch()
            for worker in workers:
                worker.join(SECONDS)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        assert may_die or not any(worker.exitcode for worker in workers), "a process failed"
        return [pickle.loads(out.read_bytes()) if out.exists() else w.exitcode for w, out in pairs]
