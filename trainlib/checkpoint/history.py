"""One row of numbers per epoch."""

from __future__ import annotations

import math
import textwrap
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import torch

from trainlib.checkpoint.schema import HistoryState
from trainlib.errors import nearest
from trainlib.utils.text import html_table, printable

_COUNTERS = ("epoch", "step")


class History(Sequence[dict[str, float]]):
    """A session's rows, one per epoch from 0. `pandas.DataFrame(history)` gives a table.

    `history[3]` is a row, with the names that were measured in that epoch.
    `history["val/loss"]` is a column, with NaN where nothing was measured.

    Attributes:
        name: The session's name.
        best_epoch: The best epoch by the first monitor, or None.
        parent: For a fork, the `session`, `epoch` and `step` that it started from. Else None.
    """

    parent: Mapping[str, Any] | None = None

    def __init__(self, rows: Iterable[Mapping[str, float]] = (), name: str = "") -> None:
        self.name = name
        self.best_epoch: int | None = None
        # Flat arrays, so that saving a long history costs a copy and not a walk.
        self._layouts: list[tuple[str, ...]] = []
        self._layout_of = array("q")
        self._starts = array("q")
        self._values = array("d")
        for row in rows:
            self._append(row)

    @property
    def names(self) -> list[str]:
        """Every column's name, in order of first appearance."""
        return list(self._names)

    # Indexes of `_layouts`. They are made on demand, since the pickles of releases lack them.

    @cached_property
    def _names(self) -> dict[str, None]:
        return dict.fromkeys(name for layout in self._layouts for name in layout)

    @cached_property
    def _layout_numbers(self) -> dict[tuple[str, ...], int]:
        return {layout: number for number, layout in enumerate(self._layouts)}

    @cached_property
    def _offsets(self) -> list[dict[str, int]]:
        return [{name: at for at, name in enumerate(layout)} for layout in self._layouts]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, key: int) -> dict[str, float]: ...
    @overload
    def __getitem__(self, key: slice) -> list[dict[str, float]]: ...
    @overload
    def __getitem__(self, key: str) -> list[float]: ...
    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return self._column(key)
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        names, start = self._layouts[self._layout_of[key]], self._starts[key]
        values = zip(names, self._values[start : start + len(names)], strict=True)
        return {name: int(value) if name in _COUNTERS else value for name, value in values}

    def _column(self, name: str) -> list[float]:
        if name not in self._names:
            raise KeyError(f"the history has no column {name!r}; {nearest(name, self._names)}")
        kind = int if name in _COUNTERS else float
        offsets = (self._offsets[number].get(name) for number in self._layout_of)
        return [
            math.nan if offset is None else kind(self._values[start + offset])
            for start, offset in zip(self._starts, offsets, strict=True)
        ]

    def __contains__(self, value: object) -> bool:
        return value in self._names if isinstance(value, str) else super().__contains__(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        # A matrix has a name for each cell.
        names = textwrap.shorten(printable(", ".join(self.names[:400])), 400)
        return f"<History of {len(self)} rows: {names}>"

    def _repr_html_(self) -> str:
        names, bold = self.names, None
        rows: list[Sequence[str]] = [names]
        for index in range(len(self)):
            if len(self) <= 40 or not 10 <= index < len(self) - 10 or index == self.best_epoch:
                row = self[index]
                bold = len(rows) if index == self.best_epoch else bold
                rows.append([brief(row[name]) if name in row else "" for name in names])
            elif rows[-1] != ["…"]:
                rows.append(["…"])
        return html_table(rows, bold)

    def _append(self, row: Mapping[str, float]) -> None:
        layout, values = tuple(row), array("d", row.values())
        if layout not in self._layout_numbers:
            self._layout_numbers[layout] = len(self._layouts)
            self._names.update(dict.fromkeys(layout))
            self._offsets.append({name: at for at, name in enumerate(layout)})
            self._layouts.append(layout)
        self._layout_of.append(self._layout_numbers[layout])
        self._starts.append(len(self._values))
        self._values.extend(values)


class HistoryRecorder:
    """Adds rows to a `History`, and saves and restores it. Users see only the history itself."""

    def __init__(self, name: str) -> None:
        self.rows = History(name=name)

    def append(self, row: Mapping[str, float]) -> None:
        self.rows._append(row)

    def state_dict(self) -> HistoryState:
        return packed(self.rows)

    def load_state_dict(self, state: HistoryState) -> None:
        self.rows = unpacked(state, self.rows.name)


def first_rows(state: HistoryState, count: int, *more: Mapping[str, float]) -> HistoryState:
    """The state of a history with the first `count` rows of this one, and then `more`."""
    return packed(History([*unpacked(state)[:count], *more]))


def packed(history: History, first: int = 0) -> HistoryState:
    """The state of a history that has this one's rows from `first` on."""
    layout_of, start = history._layout_of[first:], history._starts[first] if first else 0
    numbers = {old: new for new, old in enumerate(dict.fromkeys(layout_of))}
    return {
        "layouts": [history._layouts[old] for old in numbers],
        "layout_of": torch.from_numpy(np.array([numbers[old] for old in layout_of], np.int64)),
        "starts": torch.from_numpy(np.array(history._starts[first:]) - start),
        "values": torch.from_numpy(np.array(history._values[start:])),
    }


def unpacked(state: HistoryState, name: str = "") -> History:
    history = History(name=name)
    history._layouts = list(state["layouts"])
    history._layout_of = array("q", state["layout_of"].numpy().tobytes())
    history._starts = array("q", state["starts"].numpy().tobytes())
    history._values = array("d", state["values"].numpy().tobytes())
    return history


def brief(value: float) -> str:
    """Four significant digits, so that a small loss reads 1.2e-05 and never 0.00."""
    return str(value) if isinstance(value, int) else f"{value:.4g}"
