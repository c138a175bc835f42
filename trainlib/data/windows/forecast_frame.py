"""Put a model's outputs for some windows in a long frame, with a row for each time forecast."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.arrays import Column
from trainlib.data.source import Outputs, Positions
from trainlib.data.tables.frame_library import library_of, take_rows
from trainlib.data.windows.panel import Panel


def forecast_frame(
    panel: Panel, rows: Positions, outputs: Outputs, targets: Column, has_targets: bool
) -> Any:
    """`rows` has, for each window, the panel's rows that it forecasts."""
    names = targets.names if isinstance(targets.names, list) else [targets.names]
    horizon, flat = rows.shape[1], rows.ravel()
    series = panel.series_of(flat)
    columns = [(name, take_rows(panel.keys[name], series)) for name in panel.series]
    columns += [
        (panel.time, take_rows(panel.stamps, panel.ranks[flat])),
        ("origin", take_rows(panel.stamps, panel.ranks[np.repeat(rows[:, 0] - 1, horizon)])),
    ]
    for key, output in outputs.items():
        columns += _named(key, _by_row(output, horizon, len(names)), names)
    if has_targets:
        values = targets.key_values(flat)
        values = values if targets.classes is None else np.array(values.tolist())
        is_named = values.size == len(flat) * len(names)  # A cell may hold several values.
        columns += _named(
            "target", values.reshape(len(flat), len(names) if is_named else 1, -1), names
        )
    name, count = Counter(name for name, _ in columns).most_common(1)[0]
    if count > 1:
        raise ValueError(f"to_frame adds a column {name!r}, so rename the frame's or the output's")
    return library_of(panel.stamps).DataFrame(dict(columns))


def _by_row(outputs: NDArray[Any], horizon: int, targets: int) -> NDArray[Any]:
    """Return the axes (row, target, quantile). A horizon of one needs no axis of its own."""
    shape = outputs.shape[1:]
    if horizon == 1 and shape[:1] != (1,):
        shape = (1, *shape)
    axes = (horizon, targets) if targets > 1 or shape[1:-1] == (1,) else (horizon,)
    if shape[: len(axes)] != axes or len(shape) > len(axes) + 1:
        raise ValueError(
            f"outputs has the shape {outputs.shape}, and these windows need "
            f"{(len(outputs), *axes)}, and any quantiles as a further axis; reshape them"
        )
    return outputs.reshape(len(outputs) * horizon, targets, -1)


def _named(kind: str, values: NDArray[Any], names: list[Any]) -> list[tuple[Any, Any]]:
    """Several targets go by their names, and several quantiles by their numbers."""
    _, targets, quantiles = values.shape
    return [
        (kind + f"_{names[at]}" * (targets > 1) + f"_{n}" * (quantiles > 1), values[:, at, n])
        for at, n in np.ndindex(targets, quantiles)
    ]
