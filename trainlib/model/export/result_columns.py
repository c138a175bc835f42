"""Turn a model's output into the columns of a result: labels and probabilities, or values."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainlib.errors import TrainlibError, listed
from trainlib.metrics.loss_functions import Output

_UNNAMED = "prediction"


def result_columns(
    values: NDArray[Any], output: Output, columns: Any, classes: list[Any] | None
) -> dict[Any, NDArray[Any]]:
    """`values` has a row for each item. `columns` names the label, or lists several, if known."""
    width, label = values.shape[1], _UNNAMED if columns is None else columns
    if isinstance(columns, list) and len(columns) != width:
        raise TrainlibError(f"the model has {width} outputs for the labels {listed(columns)}")
    if output == "values":
        if not isinstance(label, list):
            label = [label] if width == 1 else [f"{label}_{at}" for at in range(width)]
        return dict(zip(label, values.T, strict=True))
    if (rows := np.flatnonzero(np.isnan(values).any(1))).size:
        raise TrainlibError(
            f"the model gives NaN for {rows.size} rows, the first at position {rows[0]}, so they "
            "have no class; fill in their missing values, or train a model with a TableEncoder"
        )
    if output == "logits":
        logits = torch.from_numpy(values)
        is_binary = width == 1 or isinstance(columns, list)
        values = (logits.sigmoid() if is_binary else logits.softmax(1)).numpy()
    elif (outside := values[np.abs(values - 0.5) > 0.501]).size:
        raise TrainlibError(
            f"the model gives {outside[0]:.3g}, which is no probability; export it again with "
            'output="logits"'
        )
    if isinstance(columns, list):  # Each label is 0 or 1.
        labels = dict(zip(columns, (values > 0.5).astype(np.int64).T, strict=True))
        return labels | _probabilities(columns, values)
    values = np.hstack([1 - values, values]) if width == 1 else values
    classes = classes or list(range(values.shape[1]))
    if len(classes) != values.shape[1]:
        raise TrainlibError(f"the model has {width} outputs for the classes {listed(classes)}")
    names = np.array(classes, object if any(isinstance(each, str) for each in classes) else None)
    return {label: names[values.argmax(1)], **_probabilities(classes, values)}


def _probabilities(names: list[Any], values: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {f"probability_{name}": each for name, each in zip(names, values.T, strict=True)}
