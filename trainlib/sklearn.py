"""A classifier and a regressor for scikit-learn's pipelines, searches and cross-validation."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from trainlib.callback import Callback
from trainlib.data.arrays import ArrayDataset
from trainlib.data.tables.frames import factorize
from trainlib.data.tables.values import check_float_cast, check_spellings
from trainlib.errors import NonFiniteError, listed, nearest
from trainlib.model.runner import ModelRunner, Pass
from trainlib.options import Monitor
from trainlib.supervised import Supervised
from trainlib.trainer import Location, Trainer
from trainlib.utils.rng import seeded

__all__ = ["TrainlibClassifier", "TrainlibRegressor"]

_PREFIX = "module__"
# These types are kept until it is known whether the module takes floats or indices.
_INPUT = {
    "accept_sparse": "csr",
    "allow_nd": True,
    "dtype": ["float32", "float64", "int32", "int64"],
}
_PASSED_TO_TRAIN = (
    *("lr", "batch_size", "max_epochs", "val_frac", "stop_after_epochs"),
    *("max_grad_norm", "accumulate", "dataloader_kwargs"),
)


def _mlp(
    n_features: int, n_outputs: int, hidden: Sequence[int] = (100,), dropout: float = 0.0
) -> nn.Module:
    widths, layers = [n_features, *np.atleast_1d(hidden).astype(int).tolist()], nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
    return layers.append(nn.Linear(widths[-1], n_outputs))


class _TrainlibEstimator(BaseEstimator):  # type: ignore[misc]
    """What the classifier and the regressor share: their parameters, training and prediction."""

    _takes_indices = False  # Whether the module needs whole numbers, as an embedding does.

    def __init__(
        self,
        module: Callable[..., nn.Module] | None = None,
        *,
        optimizer: Any = "Adam",
        lr: float | None = None,
        batch_size: int = 200,
        max_epochs: int = 200,
        val_frac: float = 0.0,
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
        **module_settings: Any,
    ) -> None:
        given = dict(locals())
        for name in _TrainlibEstimator._get_param_names():
            setattr(self, name, given[name])
        self.__dict__.update({k: v for k, v in module_settings.items() if k.startswith(_PREFIX)})
        # scikit-learn wants no error before `fit`.
        self._unknown = {k: v for k, v in module_settings.items() if not k.startswith(_PREFIX)}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name.startswith(_PREFIX)}
        return {**super().get_params(deep), **own, **self._unknown}

    def set_params(self, **params: Any) -> Self:
        self.__dict__.update({k: params.pop(k) for k in list(params) if k.startswith(_PREFIX)})
        _refuse_optimizer_settings(params)
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def _fit(
        self,
        X: Any,
        targets: NDArray[Any],
        weights: NDArray[Any],
        n_outputs: int,
        losses: Callable[[Tensor, Tensor], Tensor],
        strata: NDArray[Any] | None = None,
    ) -> None:
        """`losses` gives the loss of each item."""
        params = self.get_params(deep=False)
        seed = int(check_random_state(self.random_state).randint(2**31))
        settings = {k.removeprefix(_PREFIX): v for k, v in params.items() if k.startswith(_PREFIX)}
        with seeded(seed):
            module = self._new_module(X, n_outputs, settings)
            self._takes_indices = self.module is not None and _needs_indices(module, X)
        if not self._takes_indices and not sparse.issparse(X) and X.dtype != np.float32:
            check_float_cast(X, "X")
        loss = partial(_weighted_mean, losses, n_outputs)
        trainer: Trainer[Any, Any] = Trainer(
            Supervised(module, loss, optimizer=self.optimizer),
            *(self.device, self.chkpt_dir, self.tblog_dir),
            seed=seed,
            precision=self.precision,
            callbacks=copy.deepcopy(self.callbacks or ()),
            verbose=bool(self.verbose),
        )
        options = {name: params[name] for name in _PASSED_TO_TRAIN}
        if self.val_frac:
            options["dataset_split_kwargs"] = {"stratify": strata, "seed": seed}
            options["restore_best"] = "always"
        else:  # As scikit-learn's own networks do, it ends when the loss has stopped falling.
            options["monitor"] = Monitor("train/loss", min_delta=1e-4)
            options["restore_best"] = "never"
        inputs, read = _inputs_of(X, self._takes_indices)
        dataset = ArrayDataset(inputs, targets, weights / weights.mean())
        try:
            trainer.train(dataset, lambda b: {"inputs": read(b[0]), "labels": b[1:]}, **options)
        except NonFiniteError as error:  # Its own advice names an option that is not offered here.
            cause = str(error).partition(";")[0]
            raise NonFiniteError(f"{cause}; scale the data, or lower lr") from None
        module.zero_grad()
        self.module_, self.history_ = module.cpu().eval(), trainer.history

    def _new_module(self, X: Any, n_outputs: int, settings: Mapping[str, Any]) -> nn.Module:
        _refuse_optimizer_settings(self._unknown)
        for name in self._unknown:
            raise TypeError(
                f"unknown parameter {name!r} ({nearest(name, self._get_param_names())}); "
                f"a setting of the module is given as {_PREFIX}{name}"
            )
        if isinstance(self.module, nn.Module):
            raise TypeError(
                "module must be a class or a function that makes the network from n_features and "
                "n_outputs, so that each fit starts afresh, and not a network that is already made"
            )
        if self.module is None and X.ndim != 2:
            raise ValueError(f"the default module takes a table, and X has the shape {X.shape}")
        build: Callable[..., nn.Module] = self.module or _mlp
        return build(n_features=X.shape[1], n_outputs=n_outputs, **settings)

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        inputs, read = _inputs_of(
            validate_data(self, X, reset=False, **_INPUT), self._takes_indices
        )
        estimator = Supervised(copy.deepcopy(self.module_), F.mse_loss)  # It goes to the device.
        runner = ModelRunner(estimator, self.device, self.precision)
        runner.place()
        # In float32 a row's last digits depend on its batch. A user's module may need that type.
        is_exact = self.module is None and (runner.device.type, self.precision) == ("cpu", "fp32")
        dtype = torch.float64 if is_exact else torch.float32
        if is_exact:
            estimator.double()
        dtype = torch.int64 if self._takes_indices else dtype
        how = Pass(lambda batch: {"inputs": read(batch[0]).to(dtype)})
        outputs: Tensor = runner.predict(ArrayDataset(inputs), {"batch_size": self.batch_size}, how)
        return outputs.reshape(len(inputs), -1).double()


class TrainlibClassifier(ClassifierMixin, _TrainlibEstimator):  # type: ignore[misc]
    """A network that scikit-learn can use as any classifier, for labels of any type or several.

    ```python
    model = make_pipeline(StandardScaler(), TrainlibClassifier(module__dropout=0.1))
    model.fit(X, y).predict_proba(X_new)
    ```

    It writes no files unless it is given directories. Parameters that are not listed here are
    those of `Trainer` and of its `train`.

    Args:
        module: A class or function that is called with `n_features` and `n_outputs`, and makes a
            network that gives a logit for each class. By default an MLP, with the settings
            `hidden=(100,)` and `dropout=0.0`.
        optimizer: As for `Supervised`: a name in `torch.optim`, a class or a factory.
        lr: By default the optimizer's own, which for Adam is 1e-3.
        val_frac: The fraction that is held out to stop early, after which the best epoch's weights
            are kept. With 0, training ends when its own loss has stopped falling.
        class_weight: A mapping from labels to weights, or "balanced", with which every class has
            the same total weight, `sample_weight` included.
        random_state: Fixes the first weights, the split and all randomness in training.
        **module_settings: For `module`, named as in `module__dropout=0.1`.

    Attributes:
        module_: The trained network, on the CPU.
        history_: A row for each epoch.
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
        val_frac: float = 0.0,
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
        class_weight: str | Mapping[Any, float] | None = None,
        **module_settings: Any,
    ) -> None:
        # scikit-learn finds the parameters in this signature, so it cannot be inherited.
        given = dict(locals())
        shared = {name: given[name] for name in _TrainlibEstimator._get_param_names()}
        super().__init__(**shared, **module_settings)
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network. `y` has a label for each row, or a 0/1 column for each label."""
        X, y = validate_data(self, X, y, multi_output=True, **_INPUT)
        y = y.toarray() if sparse.issparse(y) else y
        check_classification_targets(y)
        self._is_multilabel = y.ndim == 2 and y.shape[1] > 1
        if self._is_multilabel and (odd := set(np.unique(y).tolist()) - {0, 1}):
            raise ValueError(
                f"a y of several columns must hold only 0 and 1, not {listed(odd, 3)}; encode it "
                "with MultiLabelBinarizer, or wrap the classifier in MultiOutputClassifier"
            )
        y = y if self._is_multilabel else column_or_1d(y, warn=True)
        weights = _weights_of(sample_weight, len(y))
        if self.class_weight == "balanced":
            weights = _balanced(weights, y)
        elif self.class_weight is not None:
            weights = _weights_of(weights * compute_sample_weight(self.class_weight, y), len(y))
        if self._is_multilabel:
            self.classes_ = np.arange(y.shape[1])
            self._fit(X, y.astype(np.float32), weights, y.shape[1], _loss_by_label)
        else:
            codes, names = factorize(y, "y")
            check_spellings(names, "y", "number them with LabelEncoder")
            self.classes_ = np.array(names, y.dtype)
            losses = partial(F.cross_entropy, reduction="none")
            self._fit(X, codes, weights, len(self.classes_), losses, strata=y)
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


class TrainlibRegressor(RegressorMixin, _TrainlibEstimator):  # type: ignore[misc]
    """A network that scikit-learn can use as any regressor, for one target or several.

    It minimises the squared error, and has the parameters of `TrainlibClassifier` but for
    `class_weight`. Scale targets that are far from 1 with `TransformedTargetRegressor`.

    Attributes:
        module_: The trained network, on the CPU.
        history_: A row for each epoch.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network. `y` has a number for each row, or a row of numbers."""
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUT)
        y = y.toarray() if sparse.issparse(y) else y
        self._target_shape = y.shape[1:]
        targets = y.reshape(len(y), -1).astype(np.float64)
        check_float_cast(targets, "y")
        targets = targets.astype(np.float32)
        self._fit(X, targets, _weights_of(sample_weight, len(y)), targets.shape[1], _squared_error)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Values in the shape of the `y` that it was fitted on."""
        outputs = self._outputs(X)
        return outputs.reshape(len(outputs), *self._target_shape).numpy()


def _refuse_optimizer_settings(params: Mapping[str, Any]) -> None:
    """skorch takes these, and so people try them."""
    for name in params:
        if name.startswith("optimizer__"):
            raise TypeError(
                f"unknown parameter {name!r}; give the optimizer with its settings, as in "
                f"optimizer=partial(torch.optim.AdamW, {name.removeprefix('optimizer__')}=...), "
                "and in a search a list of those"
            )


def _needs_indices(module: nn.Module, X: Any) -> bool:
    """Return whether `X` holds whole numbers, which the module does not take as floats."""
    if sparse.issparse(X) or (X[:1000] % 1).any():
        return False
    for dtype in (torch.float32, torch.int64):
        # Any other fault of the module shows in training, with its own traceback.
        with suppress(Exception), torch.no_grad():
            copy.deepcopy(module).cpu().eval()(torch.tensor(np.array(X[:2]), dtype=dtype))
            return dtype == torch.int64
    return False


def _inputs_of(X: Any, as_indices: bool) -> tuple[NDArray[Any], Callable[[Tensor], Tensor]]:
    """A dataset's field, and how a batch of it becomes inputs. Sparse rows are made dense there."""
    if as_indices and (X % 1).any():
        raise ValueError(f"the module takes whole numbers, and X holds {X[X % 1 != 0][0]}")
    X = check_array(X, **{**_INPUT, "dtype": np.int64 if as_indices else np.float32})
    if sparse.issparse(X):
        return np.arange(X.shape[0]), lambda rows: torch.from_numpy(X[rows.numpy()].toarray())
    return X, lambda batch: batch


def _weights_of(given: Any, count: int) -> NDArray[np.float64]:
    if given is None or np.isscalar(given):
        given = np.full(count, 1.0 if given is None else given)
    weights: NDArray[np.float64] = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and there are {count} rows")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample weights cannot be negative, and at least one must be non-zero")
    return weights


def _balanced(weights: NDArray[np.float64], y: NDArray[Any]) -> NDArray[np.float64]:
    """Return the weights scaled so that those of every class have the same sum."""
    result = weights.copy()
    for column in y.reshape(len(y), -1).T:
        codes, _ = factorize(column, "y")
        totals = np.bincount(codes, weights)
        result *= totals.mean() / np.where(totals > 0, totals, 1)[codes]
    return result


def _weighted_mean(
    losses: Callable[[Tensor, Tensor], Tensor], n_outputs: int, output: Tensor, labels: Any
) -> Tensor:
    targets, weights = labels
    if output.numel() != len(targets) * n_outputs:
        raise ValueError(
            f"the module has given the shape {tuple(output.shape)} for {len(targets)} rows; "
            f"it must give n_outputs={n_outputs} values for each"
        )
    return torch.mean(losses(output.reshape(len(targets), n_outputs), targets) * weights)


def _loss_by_label(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().mean(1)
