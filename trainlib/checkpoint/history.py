"""One row of numbers per epoch."""

from __future__ import annotations

import math
import textwrap
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch

from trainlib.checkpoint.schema import HistoryState
from trainlib.errors import nearest
from trainlib.utils.text import html_table

_COUNTERS = ("epoch", "step")


class History(Sequence[dict[str, float]]):
    """A session's rows, one per epoch from 0. `pandas.DataFrame(history)` gives a table.

    `history[3]` is a row, with the names that were measured in that epoch.
    `history["val/loss"]` is a column, with NaN where nothing was measured.

    Attributes:
        name: The session's name.
        best_epoch: The best epoch by the first monitor, or None.
    """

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
        return list(dict.fromkeys(name for layout in self._layouts for name in layout))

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
            if key not in self.names:
                raise KeyError(f"the history has no column {key!r}; {nearest(key, self.names)}")
            return [row.get(key, math.nan) for row in self]
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        names, start = self._layouts[self._layout_of[key]], self._starts[key]
        values = zip(names, self._values[start : start + len(names)], strict=True)
        return {name: int(value) if name in _COUNTERS else value for name, value in values}

    def __contains__(self, value: object) -> bool:
        return value in self.names if isinstance(value, str) else super().__contains__(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        names = textwrap.shorten(", ".join(self.names), 400)  # A matrix has a name for each cell.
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
        if layout not in self._layouts:
            self._layouts.append(layout)
        self._layout_of.append(self._layouts.index(layout))
        self._starts.append(len(self._values))
        self._values.extend(values)


class HistoryRecorder:
    """Adds rows to a `History`, and saves and restores it. Users see only the history itself."""

    def __init__(self, name: str) -> None:
        self.rows = History(name=name)

    def append(self, row: Mapping[str, float]) -> None:
        self.rows._append(row)

    def state_dict(self) -> HistoryState:
        return _packed(self.rows)

    def load_state_dict(self, state: HistoryState) -> None:
        history = self.rows
        history._layouts = list(state["layouts"])
        history._layout_of = array("q", state["layout_of"].numpy().tobytes())
        history._starts = array("q", state["starts"].numpy().tobytes())
        history._values = array("d", state["values"].numpy().tobytes())


def first_rows(state: HistoryState, count: int, *more: Mapping[str, float]) -> HistoryState:
    """The state of a history with the first `count` rows of this one, and then `more`."""
    whole = HistoryRecorder("")
    whole.load_state_dict(state)
    return _packed(History([*whole.rows[:count], *more]))


def _packed(history: History) -> HistoryState:
    return {
        "layouts": list(history._layouts),
        "layout_of": torch.from_numpy(np.array(history._layout_of)),
        "starts": torch.from_numpy(np.array(history._starts)),
        "values": torch.from_numpy(np.array(history._values)),
    }


def brief(value: float) -> str:
    """Four significant digits, so that a small loss reads 1.2e-05 and never 0.00."""
    return str(value) if isinstance(value, int) else f"{value:.4g}"
