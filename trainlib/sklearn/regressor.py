"""The regressor, for one target or several."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from trainlib.data.tables.values import check_float_cast
from trainlib.sklearn.base import TrainlibEstimator, check_same_targets, weights_of


class TrainlibRegressor(RegressorMixin, TrainlibEstimator):  # type: ignore[misc]
    """A network that scikit-learn can use as any regressor, for one target or several.

    It has the parameters of `TrainlibClassifier` but for `class_weight`. Its `loss` is
    "squared_error" by default, or "absolute_error", or a function of the outputs and the targets,
    which both have a column for each target and are in the targets' own units. torch's MSE and L1
    losses equal the named ones. With its Poisson loss, the predictions are positive rates.

    Attributes:
        module_: The trained network with its preprocessing, on the CPU.
        history_: A row for each epoch of the last fit.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train the network. `y` has a number for each row, or a row of numbers.

        Rows with the same value in `groups` are held out together or not at all.
        """
        rows = self._checked_rows(X, y, sample_weight, groups, y_numeric=True)
        if self._is_warm():
            check_same_targets(rows.y.shape[1:], self._target_shape)
        self._target_shape: tuple[int, ...] = rows.y.shape[1:]
        targets = rows.y.reshape(len(rows.y), -1).astype(np.float64)
        check_float_cast(targets, "y")
        weights = weights_of(sample_weight, len(targets))
        losses = {"squared_error": F.mse_loss, "absolute_error": F.l1_loss}
        self._fit(rows, targets.astype(np.float32), weights, targets.shape[1], losses)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Values in the shape of the `y` that it was fitted on."""
        outputs = self._outputs(X)
        return outputs.reshape(len(outputs), *self._target_shape).numpy()
