"""Read requested batches from a dataset, in this process or in `DataLoader` workers."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainlib import torch_compat
from trainlib.data.dataset import BatchRequest, DatasetView

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)
"""The signals on which a trainer saves and stops. SLURM sends SIGUSR1, which Windows lacks."""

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
        restarts_workers: The user has asked for new workers in each epoch, which then see the
            dataset as it is by then. The owner of the reader calls `close` to get them.
    """

    def __init__(self, view: DatasetView, options: Mapping[str, Any]) -> None:
        self._view = view
        self._options = options
        is_persistent = options.get("persistent_workers", True)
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
        return iter(self._dataloader)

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


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    # Terminals and schedulers signal the whole group, and the trainer needs its workers to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if then is not None:
        then(worker)
