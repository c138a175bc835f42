"""Cheap child processes, forked from a server that has imported the slow packages once."""

import gc
import multiprocessing
import os
import socket
import sys
import time

from kit.devices import current_device, use_device

CONTEXT = multiprocessing.get_context("forkserver")
# A process has one server, so there is one list for all tests.
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "trainlib", "trainlib.distributed.ddp", "trainlib.distributed.fsdp"),
        *("torch._dynamo", "torch.utils.tensorboard", "torchmetrics", "sklearn.metrics"),
        "tensorboard.backend.event_processing.event_accumulator",
    ]
)


def _child(device, function, args, kwargs):
    gc.freeze()  # A collection would visit, and so copy, all that the server has imported.
    use_device(device)
    multiprocessing.set_start_method("fork", force=True)
    os.setpgid(0, 0)  # So that a test may signal the child's whole group.
    function(*args, **kwargs)


def start(function, *args, **kwargs):
    process = CONTEXT.Process(target=_child, args=(current_device(), function, args, kwargs))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        process.join()
        raise TimeoutError("the child process hangs")
    return process.exitcode


def in_child(function, *args, **kwargs):
    """Run `function` in a process of its own, and give the exit code."""
    return finish(start(function, *args, **kwargs))


def child_environment(**variables):
    """Give the environment in which a new interpreter imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
