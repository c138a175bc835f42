"""`WindowDataset`: sliding windows over a series."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from trainlib.data.arrays import Column, Field
from trainlib.data.dataset import BatchedDataset
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.rows import StoredRows
from trainlib.data.source import BatchContext, Positions
from trainlib.errors import check_count


class WindowDataset(BatchedDataset[tuple[Tensor, Tensor]]):
    """Items `(past, future)` cut from a series as they are read, with no stored copies.

    Its splits and folds are in time order, and drop the windows that would overlap.

    Args:
        series: Time along the first dimension.
        lookback: Time steps in `past`.
        horizon: Time steps in `future`, which follows at once.
        stride: Time steps between the starts of neighbouring windows.
        targets: A series of the same length to take `future` from.
    """

    def __init__(
        self,
        series: Field,
        lookback: int,
        horizon: int = 1,
        *,
        stride: int = 1,
        targets: Field | None = None,
    ) -> None:
        self._series = Column(series, "series")
        self._targets = self._series if targets is None else Column(targets, "targets")
        self._lookback = check_count("lookback", lookback)
        self._span = lookback + check_count("horizon", horizon, 0)
        self._stride = check_count("stride", stride)
        steps = len(self._series)
        if len(self._targets) != steps:
            raise ValueError(f"series has {steps} time steps but targets has {len(self._targets)}")
        if steps < self._span:
            raise ValueError(
                f"a series of {steps} time steps is too short for lookback={lookback} "
                f"and horizon={horizon}"
            )

    def __len__(self) -> int:
        return (len(self._series) - self._span) // self._stride + 1

    def _details(self) -> str:
        horizon = self._span - self._lookback
        return f": lookback {self._lookback}, horizon {horizon}, {len(self._series):,} time steps"

    def read(self, indices: Sequence[int]) -> Sequence[tuple[Tensor, Tensor]]:
        return list(zip(*self._windows(self._as_positions(indices)), strict=True))

    def _windows(self, positions: Positions) -> tuple[Tensor, Tensor]:
        steps = positions[:, None] * self._stride + np.arange(self._span)
        past, future = steps[:, : self._lookback], steps[:, self._lookback :]
        return _gather_windows(self._series, past), _gather_windows(self._targets, future)

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        if self._is_plain_gather():
            return self._windows(positions)
        return super()._batch_at(positions, context)

    def _is_plain_gather(self) -> bool:
        return type(self) is WindowDataset  # A subclass may read in its own way.

    def _stored_rows(self) -> StoredRows:
        past = _all_windows(self._series.values, self._lookback)
        future = _all_windows(self._targets.values[self._lookback :], self._span - self._lookback)
        return StoredRows([past[:: self._stride], future[:: self._stride]])

    def _identity(self) -> Hashable:
        return (self._series.identity(), self._span, self._stride)

    def _window_overlap(self) -> int:
        return (self._span - 1) // self._stride

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        return digest(self._windows(sample_positions(positions, 8)))


def _gather_windows(column: Column, steps: Positions) -> Tensor:
    """The column's values at `steps`, a matrix with the time steps of one window in each row."""
    rows = column.gather(steps.ravel())
    return rows.reshape(*steps.shape, *rows.shape[1:])


def _all_windows(values: Any, size: int) -> Any:
    """A view of `values` with a window in each row."""
    if isinstance(values, Tensor):
        return values.unfold(0, size, 1).movedim(-1, 1)
    return np.moveaxis(sliding_window_view(values, size, axis=0), -1, 1)
