"""Cheap child processes, forked from a server that has imported the slow packages once."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
# A process has one server, so there is one list for all tests.
CONTEXT.set_forkserver_preload(
    [
        *("pytest", "trainlib", "trainlib.distributed.ddp", "trainlib.distributed.fsdp"),
        *("torch._dynamo", "torch.utils.tensorboard", "torchmetrics", "sklearn.metrics"),
        "tensorboard.backend.event_processing.event_accumulator",
    ]
)
