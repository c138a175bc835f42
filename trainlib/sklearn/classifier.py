"""The classifier, for labels of any type or several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from torch import nn

from trainlib.callback import Callback
from trainlib.data.tables.frames import factorize, series_field
from trainlib.data.tables.values import check_spellings
from trainlib.errors import listed
from trainlib.options import Location
from trainlib.sklearn.base import TrainlibEstimator, check_same_targets, weights_of
from trainlib.sklearn.losses import Loss


class TrainlibClassifier(ClassifierMixin, TrainlibEstimator):  # type: ignore[misc]
    """A network that scikit-learn can use as any classifier, for labels of any type or several.

    ```python
    model = TrainlibClassifier(module__dropout=0.2).fit(frame, labels)
    model.predict_proba(next_week)
    ```

    It writes no files unless it is given directories. Parameters that are not listed here are
    those of `Trainer` and of its `train`.

    Args:
        module: A class or function that is called with `n_features` and `n_outputs`, and makes a
            network that gives a logit for each class. By default an MLP, with the settings
            `hidden=(128, 128)` and `dropout=0.1`, whose weights are averaged over recent steps.
        optimizer: As for `Supervised`: a name in `torch.optim`, a class or a factory.
        lr: By default the optimizer's own, or 3e-3 for the default module with Adam.
        val_frac: The fraction that is held out to stop early, after which the best epoch's weights
            are kept. With 0, training ends when its own loss has stopped falling. "auto" is 0.15,
            or 0 without `scoring` if there are under 200 rows or `stop_after_epochs` is None.
        scoring: A scorer or its name, such as "roc_auc", to stop on in place of the loss.
        loss: "log_loss", or a function or module of the logits and the targets.
        preprocess: Whether a `TableEncoder` comes before the module, and a regressor's outputs are
            scaled to its targets. "auto" does so for the default module, and for a table with
            categories or missing values.
        warm_start: Whether `fit` goes on from the last fit's weights, columns and classes.
        class_weight: A mapping from labels to weights, or "balanced", with which every class has
            the same total weight, `sample_weight` included.
        random_state: Fixes the first weights, the split and all randomness in training.
        **settings: Named as in `module__dropout=0.2` and `optimizer__weight_decay=0.01`.

    Attributes:
        module_: The trained network with its preprocessing, on the CPU.
        history_: A row for each epoch of the last fit.
        classes_: The label of each column of `predict_proba`.
    """

    def __init__(
        self,
        module: Callable[..., nn.Module] | None = None,
        *,
        optimizer: Any = "Adam",
        lr: float | None = None,
        batch_size: int = 200,
        max_epochs: int = 200,
        val_frac: float | Literal["auto"] = "auto",
        stop_after_epochs: int | None = 10,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        dataloader_kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
        device: Any = None,
        precision: Any = "fp32",
        chkpt_dir: Location | None = None,
        tblog_dir: Location | None = None,
        verbose: bool = False,
        random_state: Any = None,
        scoring: str | Callable[..., float] | None = None,
        loss: str | Loss | None = None,
        preprocess: bool | Literal["auto"] = "auto",
        warm_start: bool = False,
        class_weight: str | Mapping[Any, float] | None = None,
        **settings: Any,
    ) -> None:
        # scikit-learn finds the parameters in this signature, so it cannot be inherited.
        given = dict(locals())
        shared = {name: given[name] for name in TrainlibEstimator._get_param_names()}
        super().__init__(**shared, **settings)
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train the network. `y` has a label for each row, or a 0/1 column for each label.

        Rows with the same value in `groups` are held out together or not at all.
        """
        rows = self._checked_rows(X, y, sample_weight, groups)
        check_classification_targets(y := rows.y)
        is_multilabel = y.ndim == 2 and y.shape[1] > 1
        if is_multilabel and (odd := set(np.unique(y).tolist()) - {0, 1}):
            raise ValueError(
                f"a y of several columns must hold only 0 and 1, not {listed(odd, 3)}; encode it "
                "with MultiLabelBinarizer, or wrap the classifier in MultiOutputClassifier"
            )
        y = y if is_multilabel else column_or_1d(y, warn=True)
        weights = weights_of(sample_weight, len(y))
        if self.class_weight == "balanced":
            weights = _balanced(weights, y)
        elif self.class_weight is not None:
            weights = weights_of(weights * compute_sample_weight(self.class_weight, y), len(y))
        if is_multilabel:
            targets, classes = y.astype(np.float32), np.arange(y.shape[1])
        else:
            targets, names = factorize(y, "y")
            check_spellings(names, "y", "number them with LabelEncoder")
            classes = np.array(names, y.dtype)
        if not self._is_warm():
            if len(classes) == 1:
                raise ValueError(
                    f"y has one class, {listed(names)}; a classifier needs two or more"
                )
            self.classes_, self._is_multilabel = classes, is_multilabel
        elif is_multilabel or self._is_multilabel:
            check_same_targets(y.shape[1:], self.classes_.shape if self._is_multilabel else ())
        else:
            targets, _ = series_field(y, "y of a warm start", self.classes_.tolist())
        loss = F.binary_cross_entropy_with_logits if is_multilabel else F.cross_entropy
        strata = None if is_multilabel else y
        self._fit(rows, targets, weights, len(self.classes_), {"log_loss": loss}, strata)
        return self

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """The logarithm of `predict_proba`."""
        logits = self._outputs(X)
        return (F.logsigmoid(logits) if self._is_multilabel else logits.log_softmax(1)).numpy()

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """For each row, the probability of each of `classes_`."""
        probabilities: NDArray[Any] = np.exp(self.predict_log_proba(X))
        return probabilities

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable label of each row."""
        logits = self._outputs(X).numpy()
        labels: NDArray[Any]
        labels = (
            (logits > 0).astype(int) if self._is_multilabel else self.classes_[logits.argmax(1)]
        )
        return labels


def _balanced(weights: NDArray[np.float64], y: NDArray[Any]) -> NDArray[np.float64]:
    """Return the weights scaled so that those of every class have the same sum."""
    result = weights.copy()
    for column in y.reshape(len(y), -1).T:
        codes, _ = factorize(column, "y")
        totals = np.bincount(codes, weights)
        result *= totals.mean() / np.where(totals > 0, totals, 1)[codes]
    return result
