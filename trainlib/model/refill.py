"""Gather a step's batch into the tensors of the step before, which a replay reads in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.data.collation.rows import StoredRows
from trainlib.data.loading.loader import Loader
from trainlib.estimator import Estimator
from trainlib.model.batch_weighing import MicroBatch
from trainlib.utils.plain import is_ordinary


class Refill:
    """Serves one micro-batch again and again, with the next items in it. No batch map may apply."""

    def __init__(self, microbatch: MicroBatch, loader: Loader, estimator: Estimator[Any]) -> None:
        self.microbatch, self._loader = microbatch, loader
        self._loss_weight = estimator._loss_weight if estimator._weighs_losses() else None
        self._stored: StoredRows | None = None
        self._pairs: list[tuple[Any, Tensor]] = []
        if (stored := loader.stored_rows()) is not None:
            arrays = stored.arrays
            fields = dict(zip(stored.names, arrays, strict=True)) if stored.names else tuple(arrays)
            by_name = estimator._as_kwargs(fields)
            self._pairs = [(by_name[name], each) for name, each in microbatch.kwargs.items()]
            self._stored = stored if all(_fits(*pair) for pair in self._pairs) else None

    def __call__(self) -> bool:
        """Give False if the next step has another size or weight, and must be read as usual."""
        if self._stored is None:
            return False
        microbatch, rows = self.microbatch, self._loader.next_rows(self._stored)
        if len(rows) != microbatch.size:
            return False
        index = torch.from_numpy(rows)
        for array, tensor in self._pairs:
            if isinstance(array, Tensor):
                torch.index_select(array, 0, index, out=tensor)
            else:
                tensor.copy_(torch.from_numpy(array[rows]))
        weight = None if self._loss_weight is None else self._loss_weight(microbatch.kwargs)
        return weight is None or bool(weight == microbatch.weight)


def _fits(array: Any, tensor: Any) -> bool:
    if is_ordinary(array):
        return bool(array.is_cpu and array.dtype == tensor.dtype and tensor.is_contiguous())
    return type(array) in (np.ndarray, np.memmap) and array.dtype.isnative
