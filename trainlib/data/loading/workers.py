"""Read requested batches from a dataset, in this process or in `DataLoader` workers."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from trainlib.data.collation.rows import read_adjacent
from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.utils import torch_compat

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name))
"""The signals on which a trainer saves and stops. SLURM sends SIGUSR1. Windows has two."""

_NEED_WORKERS = (
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def dataloader_over(
    view: DatasetView,
    requests: Iterable[BatchRequest],
    options: Mapping[str, Any],
    generator: torch.Generator | None = None,
) -> DataLoader[Any]:
    """A `DataLoader` whose sampler asks for whole batches. `options` is `dataloader_kwargs`."""
    workers = options.get("num_workers", 0)
    return DataLoader(
        view,
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=options.get("pin_memory", False),
        # Without a generator, each pass would draw from the global one.
        generator=generator or torch.Generator(),
        **{name: options[name] for name in _NEED_WORKERS if workers and name in options},
    )


class BatchReader:
    """Serves requests for batches. Its workers start at the first read and live until `close`.

    Attributes:
        restarts_workers: As in torch, each epoch gets new workers unless the user asks otherwise,
            so that they see the dataset as it is by then. The owner calls `close` to get them.
    """

    def __init__(self, view: DatasetView, options: Mapping[str, Any]) -> None:
        self._view = view
        self._options = options
        is_persistent = options.get("persistent_workers", False)
        self.restarts_workers = bool(options.get("num_workers")) and not is_persistent
        self._worker_seeds = torch.Generator()  # Kept, so that new workers get new seeds.
        self._sampler = _Sampler()
        self._dataloader: DataLoader[Any] | None = None

    def read(self, requests: Iterable[BatchRequest]) -> Iterator[Any]:
        view = self._view
        if not self._options.get("num_workers"):
            if view._is_plain_gather():  # Nothing random runs, so seeding would only cost time.
                return (view._batch_at(positions, context) for positions, context, _ in requests)
            return map(view.__getitem__, requests)
        self._sampler.requests = requests
        if self._dataloader is None:
            start = partial(_start_worker, self._options.get("worker_init_fn"))
            options = {**self._options, "worker_init_fn": start, "persistent_workers": True}
            self._dataloader = dataloader_over(view, self._sampler, options, self._worker_seeds)
        with _able_to_start_workers():
            return iter(self._dataloader)

    def read_adjacent(self, requests: Iterable[BatchRequest], starts: range) -> Iterator[Any]:
        """As `read`, for requests that follow one another from `starts` and may be read ahead."""
        view = self._view
        is_plain = view._is_plain_gather() and not self._options.get("num_workers")
        if is_plain and (stored := view._stored_rows()) is not None:
            return read_adjacent(stored, partial(view._batch_at, context=None), starts)
        return self.read(requests)

    def close(self) -> None:
        # Left to the collector, workers would live as long as any traceback that passed through.
        dataloader, self._dataloader, self._sampler.requests = self._dataloader, None, ()
        if dataloader is not None:
            torch_compat.kill_workers(dataloader)


class _Sampler:
    """Gives a `DataLoader` with persistent workers other requests on each iteration."""

    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.requests)


def _unchanged(batch: Any) -> Any:
    return batch


# For each of the user's loaders, how many readers need its workers, in memory that these can see.
_readers: WeakKeyDictionary[DataLoader[Any], Any] = WeakKeyDictionary()


class WorkerShield:
    """Keeps the workers of the user's `DataLoader` alive through a signal, until `close`.

    Persistent workers outlive the training, and must then die of a signal as any others do.
    """

    def __init__(self, source: object) -> None:
        self._loader = source if isinstance(source, DataLoader) and source.num_workers else None
        self._is_raised = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The block in which a pass over the loader begins."""
        if (loader := self._loader) is None:
            yield
            return
        if loader not in _readers:
            _readers[loader] = multiprocessing.RawValue("i", 0)
        if not self._is_raised:
            _readers[loader].value += 1
            self._is_raised = True
        own = loader.worker_init_fn
        loader.worker_init_fn = partial(_start_worker, own, readers=_readers[loader])
        try:
            with _able_to_start_workers():
                yield
        finally:
            loader.worker_init_fn = own

    def close(self) -> None:
        if self._loader is not None and self._is_raised:
            _readers[self._loader].value -= 1
            self._is_raised = False


@contextmanager
def _able_to_start_workers() -> Iterator[None]:
    """Let a job of joblib's or Dask's start workers, as a script would.

    torch cannot use loky's start method. A daemon may have no children, but ours exit with it.
    """
    process, method = multiprocessing.current_process(), multiprocessing.get_start_method(True)
    if not (is_daemon := process.daemon) and method != "loky":
        yield
        return
    process.daemon = False
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    try:
        yield
    finally:
        process.daemon = is_daemon
        multiprocessing.set_start_method(method, force=True)


def _start_worker(then: Callable[[int], None] | None, worker: int, readers: Any = None) -> None:
    def exit_unless_needed(number: int, frame: object) -> None:
        if not readers.value:
            os._exit(0)

    # Terminals and schedulers signal the whole group, and the trainer needs the workers to save.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_IGN if readers is None else exit_unless_needed)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if then is not None:
        then(worker)


def _exit_with_parent() -> None:
    """torch's own watch is not enough: a worker may be stuck in sending a batch to nobody."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(0)
