"""Serve requests for batches, in this process or in workers."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import DataLoader
from typing_extensions import TypedDict

from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.errors import check_count, check_names
from trainlib.runtime.signals import SIGNALS


class LoaderOptions(TypedDict, total=False):
    """The part of `DataLoader`'s arguments that `dataloader_kwargs` takes."""

    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    shuffle: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    prefetch_factor: int | None
    persistent_workers: bool


_FOR_WORKERS = ("timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


def check_loader_options(options: Mapping[str, Any]) -> None:
    for name in ("sampler", "batch_sampler", "generator"):
        if name in options:
            raise ValueError(f"dataloader_kwargs cannot hold {name}; pass a DataLoader as the data")
    if "batch_size" in options:
        raise ValueError("pass batch_size as an option of its own, not in dataloader_kwargs")
    check_names("key in dataloader_kwargs", options, LoaderOptions.__annotations__)
    check_count("num_workers", options.get("num_workers", 0), 0)


def loader_of(
    view: DatasetView, requests: Iterable[BatchRequest], options: Mapping[str, Any]
) -> DataLoader[Any]:
    workers = options.get("num_workers", 0)
    passed = (*_FOR_WORKERS, "persistent_workers") if workers else ()
    return DataLoader(
        view,
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=options.get("pin_memory", False),
        generator=torch.Generator(),  # Without one, each pass would draw from the global one.
        **{name: options[name] for name in passed if name in options},
    )


class Reader:
    """Workers start at the first read and live until `close`."""

    def __init__(self, view: DatasetView, options: Mapping[str, Any]) -> None:
        self._view = view
        self._options = options
        self._requests: Iterable[BatchRequest] = ()
        self._loader: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self._requests)  # The reader is its loader's sampler.

    def read(self, requests: Iterable[BatchRequest]) -> Iterator[Any]:
        view = self._view
        if not self._options.get("num_workers"):
            if view._is_plain_gather():  # Nothing random runs, so seeding would only cost time.
                return (view._batch_at(request.positions, request.context) for request in requests)
            return map(view.__getitem__, requests)
        self._requests = requests
        if self._loader is None:
            start = partial(_start_worker, self._options.get("worker_init_fn"))
            options = {**self._options, "worker_init_fn": start, "persistent_workers": True}
            self._loader = loader_of(view, self, options)
        return iter(self._loader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # Left to the collector, workers would live as long as any traceback that passed through.
        iterator: Any = getattr(self._loader, "_iterator", None)
        self._loader, self._requests = None, ()
        if iterator is not None:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()
                worker.join()


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    # Terminals and schedulers signal the whole group, and the trainer needs its workers to save.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if then is not None:
        then(worker)
