"""Running members through joblib: sharing the data, the cores and the GPUs between jobs."""

import io
import itertools
import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.errors import SessionError
from trainlib.storage.lock import Lock
from trainlib.study.grid import Member
from trainlib.study.member import Outcome, Plan
from trainlib.utils.plain import is_ordinary, raw_bytes

_SMALLEST_SHARED = 2**20  # joblib maps arrays of more bytes than this into its workers.

# Random number generators belong to the process, so threads of a worker take turns.
_one_at_a_time = threading.RLock()


class _Origin(NamedTuple):
    """The process in which the study runs, and a name for this call of `train`."""

    host: str
    pid: int
    token: str

    @property
    def slots(self) -> Path:
        return Path(tempfile.gettempdir(), f"trainlib-study-{self.token}")


def outcomes(plan: Plan, members: Sequence[Member], n_jobs: int) -> Iterator[tuple[int, Outcome]]:
    """Each member's index and outcome, as they finish."""
    import joblib  # Here, because it is slow to import.

    parcel, origin = SharedPlan(plan), _Origin(socket.gethostname(), os.getpid(), uuid.uuid4().hex)
    # joblib itself limits each worker's threads to its share of the cores.
    parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1, mmap_mode="c")
    try:
        yield from parallel(
            joblib.delayed(_run)(parcel, origin, *job) for job in enumerate(members)
        )
    finally:
        shutil.rmtree(origin.slots, ignore_errors=True)


def _run(parcel: "SharedPlan", origin: _Origin, index: int, member: Member) -> tuple[int, Outcome]:
    is_here = socket.gethostname() == origin.host
    if is_here and os.getppid() == origin.pid:
        _end_with_parent()
    device = parcel.plan.trainer_arguments.get("device")
    with _one_at_a_time:
        if (is_here and os.getpid() == origin.pid) or (count := _cards_to_share(device)) < 2:
            return index, parcel.plan.run(member, device)
        with own_slot(origin.slots) as slot:
            return index, parcel.plan.run(member, slot % count)


@cache
def _end_with_parent() -> None:
    """A worker that outlived a killed study would keep the next run out of its session."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _cards_to_share(device: Any) -> int:
    """The accelerators of this machine, unless the user has named one device."""
    is_open = device is None or (isinstance(device, str) and device != "cpu" and ":" not in device)
    return torch.accelerator.device_count() if is_open and torch.accelerator.is_available() else 0


_last_slot = [0]


@contextmanager
def own_slot(directory: Path) -> Iterator[int]:
    """A low number that no other process of this machine has now. A worker keeps its own."""
    for slot in itertools.chain(_last_slot, itertools.count()):
        (directory / str(slot)).mkdir(parents=True, exist_ok=True)
        with suppress(SessionError):
            lock = Lock(directory / str(slot))
            break
    _last_slot[0] = slot
    try:
        yield slot
    finally:
        lock.release()


class SharedPlan:
    """A plan that is pickled once, with its large tensors and arrays beside it as NumPy arrays.

    joblib shares such arrays with its workers, where it would copy a tensor for each member.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @cached_property
    def _packed(self) -> tuple[NDArray[np.uint8], list[NDArray[Any]]]:
        import cloudpickle

        arrays: list[NDArray[Any]] = []
        seen: dict[int, tuple[Any, tuple[Any, ...]]] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            """Puts a reference in the place of each large tensor or array."""

            def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
                if id(value) not in seen and (array := _shareable(value)) is not None:
                    like = (value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else ()
                    seen[id(value)] = value, (len(arrays), *like)
                    arrays.append(array)
                return seen[id(value)][1] if id(value) in seen else None

        Pickler(content := io.BytesIO()).dump(self.plan)
        return np.frombuffer(content.getvalue(), np.uint8), arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, self._packed

    def __sizeof__(self) -> int:
        """Dask sends a large argument to its workers once, and a small one with every task."""
        return _SMALLEST_SHARED


def _shareable(value: Any) -> NDArray[Any] | None:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value if value.nbytes > _SMALLEST_SHARED else None
    is_data = type(value) is Tensor and is_ordinary(value) and not value.requires_grad
    if is_data and value.is_cpu and value.nbytes > _SMALLEST_SHARED:
        array: NDArray[Any] = raw_bytes(value).numpy()
        return array
    return None


def _unpacked(content: NDArray[np.uint8], arrays: list[NDArray[Any]]) -> SharedPlan:
    @cache
    def restored(index: int, *like: Any) -> Any:
        array = np.asarray(arrays[index])
        if not like:
            return array
        dtype, shape = like
        return torch.from_numpy(np.require(array, requirements="W")).view(dtype).view(shape)

    class Unpickler(pickle.Unpickler):
        """Reads what the study's own process has sent."""

        def persistent_load(self, reference: tuple[Any, ...]) -> Any:
            return restored(*reference)

    return SharedPlan(Unpickler(io.BytesIO(content.tobytes())).load())
