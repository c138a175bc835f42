"""`WindowDataset`: sliding windows over one series, or over the many of a frame."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from trainlib.data.arrays import Column, Field, features_of
from trainlib.data.collation.rows import StoredRows
from trainlib.data.dataset import BatchedDataset
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.lazy import LazyArray
from trainlib.data.source import BatchContext, Positions, TargetTimes, WindowRows
from trainlib.data.tables.features import Features
from trainlib.data.tables.frames import check_fields, is_categorical, is_frame
from trainlib.data.windows.panel import Panel, panel_of
from trainlib.errors import check_choice, check_count, listed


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

    _panel: Panel | None = None  # Of a dataset that was made from a frame.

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
        _refuse_text(self._series, series, "series")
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

    @staticmethod
    def from_frame(
        frame: Any,
        /,
        *,
        time: str,
        series: str | None = None,
        inputs: str | Sequence[str],
        targets: str | Sequence[str],
        lookback: int,
        horizon: int = 1,
        stride: int = 1,
        gaps: Literal["skip", "ignore"] = "skip",
    ) -> "WindowDataset":
        """Windows of every series in a long pandas or polars frame, whose rows may be in any order.

        Its splits and folds cut at one time for all series, so that every validation target is
        later than every training target.

        Args:
            time: The column of dates or numbers that orders the rows.
            series: The column that names each row's series, if there are several.
            inputs: The columns of `past`. A list gives floats, with a last axis for the columns.
            targets: The same for `future`.
            gaps: "skip" leaves out the windows that cross a gap in time, which nights, weekends
                and holidays are not. "ignore" takes the rows as they come.
        """
        if not is_frame(frame):
            raise TypeError(
                f"from_frame needs a pandas or polars DataFrame, not {type(frame).__name__}"
            )
        span = check_count("lookback", lookback) + check_count("horizon", horizon)
        check_choice("gaps", gaps, ("skip", "ignore"))
        panel = panel_of(frame, time, series, span, check_count("stride", stride), gaps)
        check_fields(frame, (inputs, targets))
        past, future = (
            Column.of_frame(frame, names, None, panel.order) for names in (inputs, targets)
        )
        if past.classes is not None:
            _refuse_text(past, frame[inputs], f"column {inputs!r}")
        dataset = WindowDataset(np.empty((len(past), 0)), lookback, horizon, stride=stride)
        dataset._series, dataset._targets, dataset._panel = past, future, panel
        return dataset

    @cached_property  # And so no bar to a subclass that has an attribute of this name.
    def classes(self) -> dict[Any, list[Any]]:
        """For field 0 or 1, if it holds class numbers, what the numbers stand for."""
        return self._features().classes

    @cached_property
    def columns(self) -> dict[Any, Any]:
        """For field 0 or 1, if it was made from a frame, the names of its columns."""
        return self._features().columns

    @cached_property
    def target_rows(self) -> Positions:
        """For each window, the position of its first target in the given frame or series."""
        rows = self._first_steps(np.arange(len(self))) + self._lookback
        return rows if self._panel is None else self._panel.order[rows]

    def __len__(self) -> int:
        if self._panel is not None:
            return len(self._panel.starts)
        return (len(self._series) - self._span) // self._stride + 1

    def _details(self) -> str:
        horizon = self._span - self._lookback
        extent = f"{len(self._series):,} time steps"
        if self._panel is not None:
            extent = f"{self._panel.series:,} series over {len(self._panel.times):,} times"
        return f": lookback {self._lookback}, horizon {horizon}, {extent}"

    def read(self, indices: Sequence[int]) -> Sequence[tuple[Tensor, Tensor]]:
        return list(zip(*self._windows(self._as_positions(indices)), strict=True))

    def _first_steps(self, positions: Positions) -> Positions:
        return positions * self._stride if self._panel is None else self._panel.starts[positions]

    def _windows(self, positions: Positions) -> tuple[Tensor, Tensor]:
        steps = self._first_steps(positions)[:, None] + np.arange(self._span)
        past, future = steps[:, : self._lookback], steps[:, self._lookback :]
        return _gather_windows(self._series, past), _gather_windows(self._targets, future)

    def _batch_at(self, positions: Positions, context: BatchContext | None) -> Any:
        if self._is_plain_gather():
            return self._windows(positions)
        return super()._batch_at(positions, context)

    def _is_plain_gather(self) -> bool:
        return type(self) is WindowDataset  # A subclass may read in its own way.

    def _stored_rows(self) -> StoredRows | None:
        columns = self._series.values, self._targets.values
        if self._panel is not None or any(isinstance(each, LazyArray) for each in columns):
            return None
        past = _all_windows(self._series.values, self._lookback)
        future = _all_windows(self._targets.values[self._lookback :], self._span - self._lookback)
        return StoredRows([past[:: self._stride], future[:: self._stride]])

    def _features(self) -> Features:
        return replace(features_of({0: self._series, 1: self._targets}), are_windows=True)

    def _with_features(self, features: Features) -> Self:
        series, targets = self._series.aligned(features, 0), self._targets.aligned(features, 1)
        if series is self._series and targets is self._targets:
            return self
        result = copy.copy(self)
        result._series, result._targets = series, targets
        return result

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        column = self._targets if field else self._series
        offsets = np.arange(self._lookback, self._span) if field else np.arange(self._lookback)
        return column.classes_at(np.unique(self._first_steps(positions)[:, None] + offsets))

    def _rows_of(self, positions: Positions) -> WindowRows:
        series, offset = self._series.place_in_memory()
        first = self._first_steps(positions) + offset
        return WindowRows(series, first, first + self._span, first + self._lookback)

    def _target_times(self) -> TargetTimes | None:
        if (panel := self._panel) is None:
            return None
        first, last = panel.starts + self._lookback, panel.starts + self._span - 1
        return TargetTimes(panel.times, panel.ranks[first], panel.ranks[last])

    def _identity(self) -> Hashable:
        return (self._series.identity(), self._span, self._stride)

    def _window_overlap(self) -> int:
        return (self._span - 1) // self._stride

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        return digest(self._windows(sample_positions(positions, 8)))

    def _checksum(self, positions: Positions) -> str:
        steps = np.arange(len(self._series))
        return digest([self._series.checksum(steps), self._targets.checksum(steps)])


def _refuse_text(column: Column, given: Any, label: str) -> None:
    """A series is never numbered unasked, since a model would take the ranks for its values."""
    if not is_categorical(given) and any(isinstance(name, str) for name in column.classes or ()):
        raise ValueError(
            f"{label} holds text, such as {listed(column.classes or (), 3)}; convert it to "
            "numbers, or if these are classes, to a categorical column"
        )


def _gather_windows(column: Column, steps: Positions) -> Tensor:
    """The column's values at `steps`, a matrix with the time steps of one window in each row."""
    rows = column.gather(steps.ravel())
    return rows.reshape(*steps.shape, *rows.shape[1:])


def _all_windows(values: Any, size: int) -> Any:
    """A view of `values` with a window in each row."""
    if isinstance(values, Tensor):
        return values.unfold(0, size, 1).movedim(-1, 1)
    return np.moveaxis(sliding_window_view(values, size, axis=0), -1, 1)
