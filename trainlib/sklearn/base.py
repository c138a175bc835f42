"""What the classifier and the regressor share: their parameters, training and prediction."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing, check_array, check_random_state, check_X_y
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor, nn

from trainlib.callback import Callback
from trainlib.data.arrays import ArrayDataset, Column, features_of
from trainlib.data.tables.features import Features, plain_name, plain_names
from trainlib.data.tables.frames import column_values, is_frame
from trainlib.data.tables.matrices import categorical_columns, found_columns, frame_tensors
from trainlib.data.tables.values import check_float_cast
from trainlib.errors import NonFiniteError, check_choice, check_names, check_number, listed, nearest
from trainlib.estimator import Pooled
from trainlib.model.provenance import note_features
from trainlib.model.runner import ModelRunner, Pass
from trainlib.model.table_encoder import TableEncoder
from trainlib.options import Location, Monitor
from trainlib.sklearn.holdout import Keys, Mask, Sides, keys_of
from trainlib.sklearn.losses import POISSON, SCALE_FREE, Loss, WeightedLoss, kind_of
from trainlib.sklearn.network import Rates, Unscale, mlp
from trainlib.supervised import Supervised, optimizer_factory
from trainlib.trainer import Trainer
from trainlib.utils.rng import fold_in, seeded

_PREFIXES = ("module__", "optimizer__")
# These types are kept until it is known whether the module takes floats or indices.
_INPUT = {
    "accept_sparse": "csr",
    "allow_nd": True,
    "dtype": ["float32", "float64", "int32", "int64"],
    "ensure_all_finite": "allow-nan",
}
_PASSED_TO_TRAIN = (
    *("lr", "batch_size", "max_epochs", "stop_after_epochs"),
    *("max_grad_norm", "accumulate", "dataloader_kwargs"),
)
_VAL_FRAC, _FEWEST_ROWS_TO_SPLIT, _DEFAULT_LR = 0.15, 200, 3e-3
_BINS, _MOST_BINS = 16, 2048  # For each column, and for all together.


class _Rows(NamedTuple):
    """What `fit` was given, after its checks.

    Attributes:
        inputs: The matrix, with codes for the categories that `column` names.
        given: `X`, `y` and `sample_weight` as a scorer wants them.
    """

    inputs: Any
    column: Column | None
    y: NDArray[Any]
    groups: Any
    given: tuple[Any, Any, Any]


class TrainlibEstimator(BaseEstimator):  # type: ignore[misc]
    """Fits a network to checked rows. A subclass turns `y` into targets, and outputs into `y`."""

    _takes_indices = False  # Whether the module needs whole numbers, as an embedding does.
    _has_encoder = False
    _features: Mapping[str, Any] = {}  # A record of the columns that it was fitted on.
    _seeds: tuple[int, ...] = ()  # One for each fit of this module.
    _row_shape: tuple[int, ...] | None = None
    _sides = Sides()
    _built_with: Mapping[str, str] | None = None
    module_: nn.Module
    # Older pickles lack these parameters.
    scoring: Any = None
    loss: Any = None
    preprocess: Any = "auto"
    warm_start = False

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
        **settings: Any,
    ) -> None:
        given = dict(locals())
        for name in TrainlibEstimator._get_param_names():
            setattr(self, name, given[name])
        self.__dict__.update({k: v for k, v in settings.items() if k.startswith(_PREFIXES)})
        # scikit-learn wants no error before `fit`.
        self._unknown = {k: v for k, v in settings.items() if not k.startswith(_PREFIXES)}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name.startswith(_PREFIXES)}
        return {**super().get_params(deep), **own, **self._unknown}

    def set_params(self, **params: Any) -> Self:
        self.__dict__.update({k: params.pop(k) for k in list(params) if k.startswith(_PREFIXES)})
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = bool(self.preprocess)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def export(self, path: Location) -> None:
        """Write a `.pt2` or `.onnx` file with which `trainlib.load` scores a raw frame.

        A model that was fitted on an array knows no columns, and its file takes arrays.
        """
        check_is_fitted(self)
        estimator = Supervised(copy.deepcopy(self.module_), F.mse_loss)
        features, is_classifier = Features.from_record(self._features), hasattr(self, "classes_")
        if is_classifier and not self._is_multilabel:
            features = replace(features, classes={"labels": list(map(plain_name, self.classes_))})
        elif is_classifier:
            features.columns.setdefault("labels", self.classes_.tolist())
        note_features(estimator, features)
        dtype = torch.int64 if self._takes_indices else torch.float32
        batch = {"inputs": torch.zeros(1, *self._row_shape or [self.n_features_in_], dtype=dtype)}
        trainer: Trainer[Any, Any] = Trainer(estimator, "cpu", None, None, verbose=False)
        trainer.export(path, batch, output="logits" if is_classifier else "values")

    def _is_warm(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "module_")

    def _checked_rows(self, X: Any, y: Any, sample_weight: Any, groups: Any, **how: Any) -> _Rows:
        """Check the data, and unless this is a warm start, learn its columns."""
        self._check_parameters()
        is_warm = self._is_warm()
        if not is_warm:
            self.__dict__.pop("module_", None)  # If this fit fails, it would not match the columns.
        column = None
        if is_warm:
            inputs = self._as_fitted(X)
        elif is_frame(X):
            coded = categorical_columns(X) if self.preprocess else ()
            column = Column.of_frame(
                X, list(X.columns), None, categorical=coded, keeps_missing=True
            )
            inputs = column.values
        else:
            inputs = X
        # scikit-learn would make floats of pandas' nullable integers and booleans.
        values = column_values(y, "y") if hasattr(y, "iloc") else y
        inputs, values = check_X_y(
            inputs, values, multi_output=True, estimator=self, **_INPUT, **how
        )
        check_consistent_length(values, groups)
        if not is_warm:
            validate_data(self, X if is_frame(X) else inputs, skip_check_array=True)
            self._has_encoder, self._row_shape = (
                self._needs_encoder(inputs, column),
                inputs.shape[1:],
            )
            self._features = _features_of(column, y, self._has_encoder).to_record()
        values = values.toarray() if sparse.issparse(values) else values
        given = X if is_frame(X) else inputs, values, sample_weight
        return _Rows(inputs, column, values, groups, given)

    def _check_parameters(self) -> None:
        for name in self._unknown:
            raise TypeError(
                f"unknown parameter {name!r} ({nearest(name, self._get_param_names())}); "
                f"a setting of the module is given as module__{name}"
            )
        if isinstance(self.module, nn.Module):
            raise TypeError(
                "module must be a class or a function that makes the network from n_features and "
                "n_outputs, so that each fit starts afresh, and not a network that is already made"
            )
        if self.preprocess not in ("auto", True, False):
            raise ValueError(f'preprocess must be "auto", True or False, not {self.preprocess!r}')
        if self.lr is not None and "lr" in self._settings_of("optimizer__"):
            raise ValueError("lr and optimizer__lr are one setting; give only lr")
        if self.scoring is not None and not self.val_frac:
            raise ValueError("scoring needs rows that are held out, and val_frac is 0; raise it")
        if self._is_warm() and self._built_with is not None:
            changed = self._built_with.items() ^ self._module_settings().items()
            if changed:
                name, _ = min(changed)
                raise ValueError(
                    f"{name} has changed since the last fit, and a warm start keeps that fit's "
                    "module; set it back, or set warm_start=False to start afresh"
                )

    def _module_settings(self) -> dict[str, str]:
        """Return them as text without addresses, which stays equal through a copy or a pickle."""
        own = {k: v for k, v in vars(self).items() if k == "module" or k.startswith("module__")}
        return {name: re.sub(r" at 0x\w+", "", repr(value)) for name, value in own.items()}

    def _needs_encoder(self, X: Any, column: Column | None) -> bool:
        is_table = X.ndim == 2 and not sparse.issparse(X)
        if self.preprocess == "auto":
            has_categories = column is not None and column.categories is not None
            return is_table and (self.module is None or has_categories or bool(np.isnan(X).any()))
        if self.preprocess and not is_table:
            raise ValueError("preprocess=True needs a dense table; set it to False for this X")
        return bool(self.preprocess)

    def _as_fitted(self, X: Any) -> Any:
        """Return `X` as a matrix whose columns and categories are those of the first fit."""
        features = Features.from_record(self._features)
        if is_frame(X) and "inputs" in features.columns:
            if self._has_encoder:
                return frame_tensors(X, features, ["inputs"])["inputs"].numpy()
            return check_array(X[found_columns(X, features.columns["inputs"])], **_INPUT)
        if features.categories:
            raise TypeError(
                f"it was fitted on a frame with categories, so X must be a DataFrame with the "
                f"columns {listed(features.columns['inputs'])}, not a {type(X).__name__}"
            )
        return validate_data(self, X, reset=False, **_INPUT)

    def _settings_of(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in vars(self).items() if k.startswith(prefix)}

    def _fit(
        self,
        rows: _Rows,
        targets: NDArray[Any],
        weights: NDArray[Any],
        n_outputs: int,
        named_losses: Mapping[str, Loss],
        strata: NDArray[Any] | None = None,
    ) -> None:
        """The first of the `named_losses` is the default."""
        seed = int(check_random_state(self.random_state).randint(2**31))
        earlier = self._seeds if self._is_warm() else ()
        seeds = (*earlier, fold_in(seed, len(earlier)) if earlier else seed)
        sides, keys = (
            self._sides if self._is_warm() else Sides(),
            keys_of(rows.inputs, targets, rows.groups),
        )
        is_held = self._held_out(
            sides, keys, {"stratify": strata, "groups": rows.groups, "seed": seeds[0]}
        )
        with seeded(seed):
            module = (
                self.module_
                if self._is_warm()
                else self._new_module(rows, targets, weights * ~is_held, n_outputs)
            )
        inputs, read = self._inputs_of(rows.inputs, is_training=True)
        fields = [inputs, targets, weights / weights.mean()]
        metrics: dict[str, Any] = {}
        if self.scoring is not None:
            fields.append(np.arange(len(targets)))
            score = partial(self._score_of_rows, module, rows.given)
            metrics["score"] = lambda _, labels: Pooled(score, labels[2])
        loss = self._loss(module, named_losses, n_outputs, bool(np.ptp(weights)))
        trainer: Trainer[Any, Any] = Trainer(
            Supervised(module.train(), loss, metrics=metrics, optimizer=self._optimizer()),
            *(self.device, self.chkpt_dir, self.tblog_dir),
            seed=seeds[-1],
            precision=self.precision,
            callbacks=copy.deepcopy(self.callbacks or ()),
            verbose=bool(self.verbose),
        )
        data = ArrayDataset(*fields)
        options = self._options(data.subset(is_held) if is_held.any() else None)
        try:
            trainer.train(
                data.subset(~is_held), lambda b: {"inputs": read(b[0]), "labels": b[1:]}, **options
            )
        except NonFiniteError as error:  # Its own advice names an option that is not offered here.
            cause = str(error).partition(";")[0]
            raise NonFiniteError(f"{cause}; scale the data, or lower lr") from None
        module.zero_grad()
        self.module_, self.history_, self._seeds = module.cpu().eval(), trainer.history, seeds
        self._sides, self._built_with = sides.after(keys, is_held), self._module_settings()

    def _held_out(self, sides: Sides, keys: Keys, split: Mapping[str, Any]) -> Mask:
        is_held = np.zeros(len(keys), bool)
        if (val_frac := self.val_frac) == "auto":
            stops_early = self.stop_after_epochs is not None and len(keys) >= _FEWEST_ROWS_TO_SPLIT
            val_frac = _VAL_FRAC if stops_early or self.scoring is not None else 0
        if not val_frac:
            return is_held
        check_number("val_frac", val_frac, below=1)
        is_held[ArrayDataset(is_held).split([1 - val_frac, val_frac], **split)[1].indices] = True
        is_held = sides.kept(keys, is_held)
        is_needed = self.val_frac != "auto" or self.scoring is not None
        if is_held.all() or (is_needed and not is_held.any()):
            raise ValueError(
                "a warm start keeps each row and group on its side of the earlier split, and these "
                "are all on one side; add new rows, or set val_frac=0 or warm_start=False"
            )
        return is_held

    def _new_module(
        self, rows: _Rows, targets: NDArray[Any], weights: NDArray[Any], n_outputs: int
    ) -> nn.Module:
        """Its statistics come from the rows that have `weights`, which are 0 for held-out ones."""
        X, layers, weights = rows.inputs, list[nn.Module](), weights_of(weights, len(weights))
        if self.module is None and X.ndim != 2:
            raise ValueError(f"the default module takes a table, and X has the shape {X.shape}")
        width = X.shape[1]
        if self._has_encoder:
            field: Any = X if rows.column is None else rows.column
            encoder = TableEncoder(
                data := ArrayDataset(field), bins=min(_BINS, _MOST_BINS // width)
            )
            encoder._fit_if_new(data.subset(weights > 0))
            layers.append(encoder)
            width = encoder.out_features
        build: Callable[..., nn.Module] = self.module or mlp
        layers.append(build(n_features=width, n_outputs=n_outputs, **self._settings_of("module__")))
        is_default = self.module is None and self.preprocess == "auto"
        if kind_of(self.loss) in POISSON:
            layers.append(Rates(targets, weights))
        elif isinstance(self, RegressorMixin) and (self._has_encoder or is_default):
            layers.append(Unscale(targets, weights))
        is_bare = self.module is not None and not self._has_encoder
        self._takes_indices = is_bare and _needs_indices(layers[0], X)
        return nn.Sequential(*layers) if len(layers) > 1 else layers[0]

    def _loss(
        self, module: nn.Module, named: Mapping[str, Loss], n_outputs: int, has_weights: bool
    ) -> WeightedLoss:
        """Squared and absolute errors compare standard scores, and others the targets' units."""
        if isinstance(loss := next(iter(named)) if self.loss is None else self.loss, str):
            check_choice("loss", loss, named)
            loss = named[loss]
        units = (each.scale.clone() for each in module.children() if isinstance(each, Unscale))
        unit = next(units, None) if kind_of(loss) in SCALE_FREE else None
        return WeightedLoss(loss, n_outputs, has_weights, unit)

    def _optimizer(self) -> Callable[..., Any]:
        factory, settings = optimizer_factory(self.optimizer), self._settings_of("optimizer__")
        taken = inspect.signature(factory).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            check_names("setting of the optimizer", settings, taken)
        return partial(factory, **settings) if settings else factory

    def _options(self, val_data: Any) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _PASSED_TO_TRAIN}
        has_own_rate = self.lr is not None or "lr" in self._settings_of("optimizer__")
        is_adam = optimizer_factory(self.optimizer) is torch.optim.Adam
        if self.module is None and is_adam and not has_own_rate:
            options["lr"] = _DEFAULT_LR
        if val_data is None:  # As scikit-learn's networks do, it ends when the loss stops falling.
            monitor = Monitor("train/loss", min_delta=1e-4)
            return options | {"val_frac": 0, "monitor": monitor, "restore_best": "never"}
        group = "val_ema" if self.module is None else "val"
        is_scored = self.scoring is not None
        return options | {
            "val_data": val_data,
            "allow_overlap": True,  # `Sides` knows the rows, whatever their weights and positions.
            "ema_decay": _ema_decay if self.module is None else None,
            "monitor": Monitor(f"{group}/score", "max") if is_scored else f"{group}/loss",
            "eval_train": "none",
            "restore_best": "always",
        }

    def _score_of_rows(self, module: nn.Module, given: Sequence[Any], rows: Any) -> float:
        """Return `scoring` of some rows that `fit` was given, with the weights as they are now."""
        X, y, weights = given
        at, current = torch.as_tensor(rows).cpu().numpy(), copy.copy(self)
        current.module_ = module
        more = {} if weights is None else {"sample_weight": weights_of(weights, len(y))[at]}
        scorer = check_scoring(current, self.scoring)
        score = float(scorer(current, _safe_indexing(X, at), y[at], **more))
        if np.isnan(score) and hasattr(self, "classes_") and len(np.unique(y[at])) == 1:
            raise ValueError(
                f"scoring={self.scoring!r} is undefined, since the {len(at)} held-out rows are all "
                "of one class; raise val_frac, or leave scoring out to stop on the loss"
            )
        return score

    def _inputs_of(
        self, X: Any, is_training: bool = False
    ) -> tuple[NDArray[Any], Callable[[Tensor], Tensor]]:
        """Return a dataset's field, and how a batch of it becomes dense inputs."""
        if not self._has_encoder and np.isnan(X.data if sparse.issparse(X) else X).any():
            raise ValueError(
                "X holds NaN, which the module cannot take; fill those in, or fit on a dense table "
                "with preprocess=True"
            )
        if self._takes_indices and (X % 1).any():
            raise ValueError(f"the module takes whole numbers, and X holds {X[X % 1 != 0][0]}")
        if is_training and not self._takes_indices and not sparse.issparse(X):
            check_float_cast(X, "X")
        X = check_array(X, **{**_INPUT, "dtype": np.int64 if self._takes_indices else np.float32})
        if sparse.issparse(X):
            return np.arange(X.shape[0]), lambda rows: torch.from_numpy(X[rows.numpy()].toarray())
        return X, lambda batch: batch

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        inputs, read = self._inputs_of(self._as_fitted(X))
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


def _features_of(column: Column | None, y: Any, keeps_missing: bool) -> Features:
    """Return the names of the inputs' columns and categories, and of the columns of `y`."""
    features = Features() if column is None else features_of({"inputs": column})
    names = list(y.columns) if is_frame(y) else [getattr(y, "name", None)]
    if names not in ([None], [""]):
        features.columns["labels"] = names if len(names) > 1 else names[0]
    return replace(
        features,
        columns=plain_names(features.columns),
        keeps_missing=features.keeps_missing if keeps_missing else frozenset(),
    )


def check_same_targets(shape: tuple[int, ...], fitted: tuple[int, ...]) -> None:
    if shape != fitted:
        raise ValueError(
            f"a row of y has the shape {shape}, and had {fitted} in the last fit; set "
            "warm_start=False to start afresh"
        )


def _ema_decay(steps: int) -> float:
    return min(0.99, steps / (steps + 9))  # So that the first, random weights are soon forgotten.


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


def weights_of(given: Any, count: int) -> NDArray[np.float64]:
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
