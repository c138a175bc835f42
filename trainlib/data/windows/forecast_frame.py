"""Put a model's outputs for some windows in a long frame, with a row for each time forecast."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.arrays import Column
from trainlib.data.source import Positions
from trainlib.data.tables.frame_library import library_of, take_rows
from trainlib.data.windows.panel import Panel


def forecast_frame(
    panel: Panel, rows: Positions, outputs: NDArray[Any], targets: Column, has_targets: bool
) -> Any:
    """`rows` has, for each window, the panel's rows that it forecasts."""
    names = targets.names if isinstance(targets.names, list) else [targets.names]
    horizon, flat = rows.shape[1], rows.ravel()
    series = panel.series_of(flat)
    columns = [(name, take_rows(panel.keys[name], series)) for name in panel.series]
    columns += [
        (panel.time, take_rows(panel.stamps, panel.ranks[flat])),
        ("origin", take_rows(panel.stamps, panel.ranks[np.repeat(rows[:, 0] - 1, horizon)])),
        *_named("prediction", _by_row(outputs, horizon, len(names)), names),
    ]
    if has_targets:
        values = targets.key_values(flat)
        values = values if targets.classes is None else np.array(values.tolist())
        columns += _named("target", values.reshape(len(flat), -1), names)
    name, count = Counter(name for name, _ in columns).most_common(1)[0]
    if count > 1:
        raise ValueError(f"to_frame adds a column {name!r}, so rename the frame's own of that name")
    return library_of(panel.stamps).DataFrame(dict(columns))


def _by_row(outputs: NDArray[Any], horizon: int, targets: int) -> NDArray[Any]:
    """Return a row for each window and time. A horizon of one needs no axis of its own."""
    shape = outputs.shape[1:]
    if horizon == 1 and shape[:1] != (1,):
        shape = (1, *shape)
    if shape[:1] != (horizon,) or len(shape) > 2 or (targets > 1 and shape[1:] != (targets,)):
        wanted = (len(outputs), horizon, targets)[: 2 + (targets > 1)]
        raise ValueError(
            f"outputs has the shape {outputs.shape}, and these windows need {wanted}, with the "
            "horizon as the second axis; reshape them"
        )
    return outputs.reshape(len(outputs) * horizon, -1)


def _named(kind: str, values: NDArray[Any], names: list[Any]) -> list[tuple[Any, Any]]:
    """Several values are named for the targets or, as the quantiles of one are, numbered."""
    if values.shape[1] == 1:
        return [(kind, values[:, 0])]
    suffixes = names if len(names) == values.shape[1] else range(values.shape[1])
    return [(f"{kind}_{suffix}", each) for suffix, each in zip(suffixes, values.T, strict=True)]
