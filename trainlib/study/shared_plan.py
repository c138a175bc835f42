"""Sending a study's plan to its workers, without a copy of the data for each member."""

import io
import pickle
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.study.member import Plan
from trainlib.utils.plain import is_ordinary, raw_bytes

_SMALLEST_SHARED = 2**20  # joblib maps arrays of more bytes than this into its workers.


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
