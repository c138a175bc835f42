"""Rows of results that print as a table."""

import math
from typing import Any

from trainlib.checkpoint.history import brief
from trainlib.utils.text import fitted_table, html_table, table


class Rows(list[dict[str, Any]]):
    """A list of dicts, which `pandas.DataFrame` takes. A mean prints beside its `<name>_std`."""

    def _cells(self) -> list[list[str]]:
        names = dict.fromkeys(name for row in self for name in row)
        spreads = {f"{name}_std" for name in names}
        shown = [n for n in names if n not in spreads and any(r.get(n) is not None for r in self)]
        return [shown, *([_cell(row, name) for name in shown] for row in self)]

    def __repr__(self) -> str:
        return table(self._cells()) if self else "[]"

    def numbered(self, width: int) -> str:
        """As text that fits a terminal."""
        names, *rows = self._cells()
        lines = [[str(number), *row] for number, row in enumerate(rows, 1)]
        return fitted_table([["#", *names], *lines], width)

    def _repr_html_(self) -> str:
        return html_table(self._cells())


def cell(value: object) -> str:
    return "-" if value is None else brief(value) if isinstance(value, float) else str(value)


def _cell(row: dict[str, Any], name: str) -> str:
    value, spread = row.get(name), row.get(f"{name}_std", math.nan)
    if not isinstance(value, float):
        return "-" if name not in row else str(value)
    return brief(value) if math.isnan(spread) else f"{brief(value)} ± {spread:.2g}"
