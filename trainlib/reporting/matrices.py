"""Matrix metrics, which a history holds as a column per cell: `name_0_0`, `name_0_1`, ..."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

from trainlib.checkpoint.history import History, brief

_INDEX = re.compile(r"0|[1-9][0-9]*")


class Matrix(NamedTuple):
    """The columns that make one metric.

    Attributes:
        cells: The columns, in row-major order.
        shape: Two sizes, or three for a stack such as a multilabel confusion matrix.
    """

    cells: list[str]
    shape: tuple[int, ...]

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def headings(self) -> list[str]:
        """Of the columns of `values`."""
        return [",".join(map(str, index)) for index in product(*map(range, self.shape[1:]))]

    @property
    def is_small(self) -> bool:
        """Whether there is room to write out its numbers."""
        return self.shape[0] <= 20 and math.prod(self.shape[1:]) <= 12

    def values(self, row: Mapping[str, float]) -> list[list[float]]:
        """Each matrix of a stack takes one line."""
        flat, width = [row.get(cell, math.nan) for cell in self.cells], math.prod(self.shape[1:])
        return [flat[start : start + width] for start in range(0, len(flat), width)]

    def row_to_show(self, history: History) -> dict[str, float]:
        """That of the best epoch, else the last that has this matrix."""
        rows = (row for row in reversed(history) if self.cells[0] in row)
        last = next(rows)
        return next((row for row in rows if row["epoch"] == history.best_epoch), last)


def separate(columns: Iterable[str]) -> tuple[list[str], dict[str, Matrix]]:
    """The columns that stand alone, and by name the matrices that the others fill."""
    alone, matrices = dict.fromkeys(columns), {}
    for rank in (3, 2):
        for name, cells in _by_stem(alone, rank).items():
            shape = tuple(max(axis) + 1 for axis in zip(*cells, strict=True))
            if min(shape) > 1 and math.prod(shape) == len(cells):
                matrices[name] = Matrix([cells[index] for index in sorted(cells)], shape)
                for cell in cells.values():
                    del alone[cell]
    return list(alone), matrices


def _by_stem(columns: Iterable[str], rank: int) -> dict[str, dict[tuple[int, ...], str]]:
    """The columns that end in `rank` indices, by what comes before those."""
    found: dict[str, dict[tuple[int, ...], str]] = {}
    for column in columns:
        stem, *index = column.rsplit("_", rank)
        if len(index) == rank and all(map(_INDEX.fullmatch, index)):
            found.setdefault(stem, {})[tuple(map(int, index))] = column
    return found


def cell_text(value: float) -> str:
    """A count in full, and any other number briefly."""
    is_count = float(value).is_integer() and abs(value) < 1e7
    return (
        str(int(value)) if is_count else f"{value:.3f}" if 1e-3 <= abs(value) < 1 else brief(value)
    )
