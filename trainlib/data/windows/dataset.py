"""`WindowDataset`: sliding windows over one series, or over the many of a frame."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from typing_extensions import TypeVar

from trainlib.data.arrays import Column, Field, features_of
from trainlib.data.collation.rows import StoredRows
from trainlib.data.dataset import BatchedDataset
from trainlib.data.fingerprint import digest, sample_positions
from trainlib.data.lazy import LazyArray
from trainlib.data.source import BatchContext, Outputs, Positions, TargetTimes, WindowRows
from trainlib.data.tables.features import Features
from trainlib.data.tables.frame_library import take_rows
from trainlib.data.tables.frames import (
    ONE_COLUMN,
    check_fields,
    column_values,
    is_categorical,
    is_frame,
    is_missing,
)
from trainlib.data.windows.forecast_frame import forecast_frame
from trainlib.data.windows.future import future_of
from trainlib.data.windows.panel import Cutting, Panel, panel_of
from trainlib.errors import check_choice, check_count, check_names, listed

Columns: TypeAlias = str | Sequence[str]
P = TypeVar("P", default=Tensor)


class WindowDataset(BatchedDataset[tuple[P, Tensor], tuple[P, Tensor]]):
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
    _covariates: Mapping[str, Column] = {}  # Under "known" and "static".
    _has_targets = True

    def __init__(
        self: "WindowDataset[Tensor]",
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
        series: Columns | None = None,
        inputs: Columns,
        targets: Columns,
        known: Columns | None = None,
        static: Columns | None = None,
        categorical: Sequence[str] = (),
        lookback: int,
        horizon: int = 1,
        stride: int = 1,
        gaps: Literal["skip", "ignore"] = "skip",
        origins: Literal["shared", "own"] = "shared",
    ) -> "WindowDataset[Any]":
        """Windows of every series in a long pandas or polars frame, whose rows may be in any order.

        Its splits and folds cut at one time for all series, so that every validation target is
        later than every training target.

        Args:
            time: The column of dates or numbers that orders the rows.
            series: The column or columns that name each row's series, if there are several.
            inputs: The columns of `past`. A list gives floats, with a last axis for the columns.
            targets: The same for `future`.
            known: Columns whose values over the horizon are known beforehand, such as holidays.
            static: Columns that have one value for each series. With these or `known`, an item's
                inputs are a dict of "past", and of "known" and "static" if they are given.
            categorical: Columns of the inputs and covariates that become codes.
            gaps: "skip" leaves out the windows that cross a gap in time, which nights, weekends
                and holidays are not. "ignore" takes the rows as they come.
            origins: With a `stride`, "shared" cuts the windows of all series at the same times, and
                "own" counts from each series' first row.
        """
        if not is_frame(frame):
            raise TypeError(
                f"from_frame needs a pandas or polars DataFrame, not {type(frame).__name__}"
            )
        for name, count in {"lookback": lookback, "horizon": horizon, "stride": stride}.items():
            check_count(name, count)
        check_choice("gaps", gaps, ("skip", "ignore"))
        check_choice("origins", origins, ("shared", "own"))
        how = Cutting(lookback, horizon, stride, gaps, origins)
        panel = panel_of(frame, time, _as_list(series), how)
        covariates = {k: v for k, v in (("known", known), ("static", static)) if _as_list(v)}
        check_fields(frame, (inputs, targets, *covariates.values()))
        if leaked := [name for name in _as_list(known) if name in _as_list(targets)]:
            raise ValueError(
                f"column {leaked[0]!r} is both a target and known, so the model would be given "
                "what it is to forecast; list it in inputs for its past values"
            )
        check_names("column in categorical", coded := _as_list(categorical), list(frame.columns))
        _check_ends(frame, _as_list(targets), panel)
        past = _column(frame, inputs, panel.order, coded)
        future = _column(frame, targets, panel.order, [])
        if past.classes is not None and inputs not in coded:
            _refuse_text(past, frame[inputs], f"column {inputs!r}")
        dataset = WindowDataset(np.empty((lookback + horizon, 0)), lookback, horizon, stride=stride)
        dataset._series, dataset._targets, dataset._panel = past, future, panel
        dataset._covariates = {
            key: _column(frame, names, panel.order, coded) for key, names in covariates.items()
        }
        if "static" in covariates:
            _check_static(dataset._covariates["static"], panel)
        return dataset

    def future(self, known: Any = None) -> Self:
        """One window for each series, which ends at its last row, to give to `predict`.

        Its targets are NaN. A series whose last rows make no lookback is left out with a warning.

        Args:
            known: A frame with the time column, the series' columns and the `known` ones, and with
                the rows of the horizon. Without the series' columns, a row holds for all series.
                It is also needed where the next times follow no rule, as with holidays.
        """
        if self._panel is None or not self._has_targets:
            raise TypeError("future needs windows that WindowDataset.from_frame has given")
        if known is not None and not is_frame(known):
            raise TypeError(f"known must be a pandas or polars frame, not {type(known).__name__}")
        names = _as_list(self._covariates["known"].names) if "known" in self._covariates else []
        if known is None and names:
            raise ValueError(
                f"the model needs {listed(names)} over the horizon; pass a frame of those rows, as "
                "future(known=frame)"
            )
        horizon = self._span - self._lookback
        panel, past_rows, known_rows = future_of(self._panel, self._lookback, horizon, known, names)
        # The horizon's rows repeat the last one, except in the columns that are read there.
        rows = np.pad(past_rows, ((0, 0), (0, horizon)), "edge").ravel()
        result = self._with_panel(panel)
        result._series = self._series._with(values=self._series.values[rows], _given=rows)
        unknown = np.full((len(rows), *self._targets.values.shape[1:]), np.nan)
        result._targets = self._targets._with(values=unknown, classes=None)
        result._has_targets = False
        result._covariates = covariates = {
            key: column._with(values=column.values[rows])
            for key, column in self._covariates.items()
        }
        if known_rows is not None and "known" in covariates:
            given = take_rows(known, known_rows.ravel())
            covariates["known"] = _with_horizons(covariates["known"], given, self._span, horizon)
        return result

    def _with_panel(self, panel: Panel) -> Self:
        result = copy.copy(self)
        for cached in ("target_rows", "classes"):
            vars(result).pop(cached, None)
        result._panel = panel
        return result

    def _columns_by_field(self) -> dict[Any, Column]:
        """By the key of its field, each column that an item's values come from."""
        return {0: self._series, 1: self._targets, **self._covariates}

    @cached_property  # And so no bar to a subclass that has an attribute of this name.
    def classes(self) -> dict[Any, list[Any]]:
        """For field 0, 1, "known" or "static", what its class numbers stand for, if it has any."""
        return self._features().classes

    @cached_property
    def columns(self) -> dict[Any, Any]:
        """For each of those fields, if it was made from a frame, the names of its columns."""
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
            count = len(np.unique(self._panel.series_of(self._panel.starts)))
            extent = f"{count:,} series over {len(self._panel.times):,} times"
            if count == 0:
                extent = f"only for future(), since no series has {self._span} rows without a gap"
        return f": lookback {self._lookback}, horizon {horizon}, {extent}"

    def read(self, indices: Sequence[int]) -> Sequence[tuple[P, Tensor]]:
        inputs, targets = self._windows(self._as_positions(indices))
        if self._covariates:
            inputs = [{k: v[at] for k, v in inputs.items()} for at in range(len(targets))]
        return list(zip(inputs, targets, strict=True))

    def _first_steps(self, positions: Positions) -> Positions:
        return positions * self._stride if self._panel is None else self._panel.starts[positions]

    def _windows(self, positions: Positions) -> tuple[Any, Tensor]:
        steps = self._steps_by_field(positions)
        past, targets = _gather(self._series, steps[0]), _gather(self._targets, steps[1])
        covariates = {key: _gather(column, steps[key]) for key, column in self._covariates.items()}
        return {"past": past, **covariates} if covariates else past, targets

    def _steps_by_field(self, positions: Positions) -> dict[Any, Positions]:
        """By the key of each field, the rows that these windows hold in it."""
        steps = self._first_steps(positions)[:, None] + np.arange(self._span)
        past, future = steps[:, : self._lookback], steps[:, self._lookback :]
        return {0: past, 1: future, "known": future, "static": steps[:, 0]}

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
        return replace(features_of(self._columns_by_field()), are_windows=self._panel is None)

    def _with_features(self, features: Features) -> Self:
        columns = {
            key: column.aligned(features, key) for key, column in self._columns_by_field().items()
        }
        if columns == self._columns_by_field():
            return self
        result = copy.copy(self)
        result._series, result._targets = columns.pop(0), columns.pop(1)
        result._covariates = columns
        return result

    def _classes_at(self, field: Any, positions: Positions) -> set[Any]:
        return self._columns_by_field()[field].classes_at(
            np.unique(self._steps_by_field(positions)[field])
        )

    def _rows_of(self, positions: Positions) -> WindowRows:
        series, offset = self._series.place_in_memory()
        first = self._first_steps(positions) + offset
        return WindowRows(series, first, first + self._span, first + self._lookback)

    def _target_times(self) -> TargetTimes | None:
        if (panel := self._panel) is None:
            return None
        first, last = panel.starts + self._lookback, panel.starts + self._span - 1
        step = np.delete(np.diff(panel.times[panel.ranks]), panel.stops[:-1] - 1).min()
        return TargetTimes(panel.times, panel.ranks[first], panel.ranks[last], step)

    def _with_own_origins(self) -> Self:
        if (panel := self._panel) is None or panel.own_starts is None:
            return self
        return self._with_panel(panel._replace(starts=panel.own_starts, own_starts=None))

    def _forecast_frame(self, positions: Positions, outputs: Outputs) -> Any:
        if self._panel is None:
            return super()._forecast_frame(positions, outputs)
        rows = self._steps_by_field(positions)[1]
        return forecast_frame(self._panel, rows, outputs, self._targets, self._has_targets)

    def _identity(self) -> Hashable:
        return (self._series.identity(), self._span, self._stride)

    def _window_overlap(self) -> int:
        return (self._span - 1) // self._stride

    def _fingerprint(self, positions: Positions, may_read: bool) -> str:
        return digest(self._windows(sample_positions(positions, 8)))

    def _checksum(self, positions: Positions) -> str:
        steps = np.arange(len(self._series))
        return digest([column.checksum(steps) for column in self._columns_by_field().values()])


def _as_list(columns: Any) -> list[Any]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, ONE_COLUMN) else list(columns)


def _column(frame: Any, names: Any, order: Positions | None, coded: list[Any]) -> Column:
    for name in _as_list(names):  # A table's error would advise keeping the missing values.
        column_values(frame[name], f"column {name!r}")
    return Column.of_frame(frame, names, None, order, coded)


def _check_ends(frame: Any, targets: list[Any], panel: Panel) -> None:
    for name in targets:
        lasts = take_rows(frame[name], panel.order[panel.stops - 1]).to_list()
        if any(is_empty := list(map(is_missing, lasts))):
            raise ValueError(
                f"column {name!r} is missing in the last row of {panel.whose(is_empty.index(True))}"
                "; drop such rows, and if they are to be forecast, pass them to future(known=rows)"
            )


def _check_static(column: Column, panel: Panel) -> None:
    series = panel.series_of(np.arange(len(column)))
    values = column.values.reshape(len(column), -1)
    if (changes := np.argwhere(values != values[panel.stops[series] - 1])).size:
        row, at = changes[0]
        names = _as_list(column.names)
        raise ValueError(
            f"column {names[at % len(names)]!r} is static, but changes within "
            f"{panel.whose(series[row])}; list it in inputs, or in known if it is known beforehand"
        )


def _with_horizons(column: Column, frame: Any, span: int, horizon: int) -> Column:
    """Return it with the frame's rows, in order, as the last `horizon` rows of every `span`."""
    check_fields(frame, [column.names])
    categories = zip(_as_list(column.names), column.categories or (), strict=False)
    coded = [name for name, own in categories if own is not None]
    given = _column(frame, column.names, None, coded if column.classes is None else [column.names])
    if column.classes is None and given.classes not in (None, [False, True]):
        raise ValueError(
            f"column {column.names!r} of known holds the classes {listed(given.classes or ())}, "
            "where the frame's holds numbers; convert it to numbers"
        )
    # A short history may lack a category that the weights know. Its own keep their codes.
    both = replace(features_of({0: column}), text_fields=frozenset())
    if coded or column.classes is not None:
        both = both.united(features_of({0: given}), "the frame and known")
    column, given = column.aligned(both, 0), given.aligned(both, 0)
    shape = column.values.shape
    past = column.values.reshape(-1, span, *shape[1:])[:, : span - horizon]
    values = np.concatenate([past, given.values.reshape(-1, horizon, *shape[1:])], axis=1)
    return column._with(values=values.reshape(shape), classes=both.classes.get(0))


def _refuse_text(column: Column, given: Any, label: str) -> None:
    """A series is never numbered unasked, since a model would take the ranks for its values."""
    if not is_categorical(given) and any(isinstance(name, str) for name in column.classes or ()):
        raise ValueError(
            f"{label} holds text, such as {listed(column.classes or (), 3)}; convert it to "
            "numbers, or if these are classes, to a categorical column"
        )


def _gather(column: Column, steps: Positions) -> Tensor:
    """The column's values at `steps`, which has the time steps of one window in each row."""
    rows = column.gather(steps.ravel())
    return rows.reshape(*steps.shape, *rows.shape[1:])


def _all_windows(values: Any, size: int) -> Any:
    """A view of `values` with a window in each row."""
    if isinstance(values, Tensor):
        return values.unfold(0, size, 1).movedim(-1, 1)
    return np.moveaxis(sliding_window_view(values, size, axis=0), -1, 1)
