"""The options of `Trainer.train`: their meanings, types, defaults and checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from torch.utils.data import Dataset
from typing_extensions import TypedDict

from trainlib.checkpoint.finding import check_session_name
from trainlib.checkpoint.parent import StartFrom
from trainlib.data.splitting.split import Key
from trainlib.errors import check_callable, check_choice, check_count, check_names, check_number
from trainlib.utils.directions import mode_by_name

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Dataset[Any] | Iterable[Any]
GradNormLimits: TypeAlias = float | Sequence[float | None] | Mapping[str, float | None] | None


@dataclass(frozen=True)
class Monitor:
    """A history column that decides the best epoch and early stopping.

    Attributes:
        name: The column, such as "val/loss".
        mode: Whether lower ("min") or higher ("max") is better. NaN never improves. If it is not
            given, a torchmetrics object's `higher_is_better` decides; else the name of a usual
            score, such as loss, MAE, accuracy or F1. Any other column needs it.
        min_delta: By how much a score must beat the best to count.
        compute: Makes the column from the rest of the row.
        keep: How many of its best epochs are always saved, and spared by `keep_last`.
    """

    name: str
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0
    compute: Callable[[Mapping[str, float]], float] | None = None
    keep: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a monitor's name must be a string, not {self.name!r}")
        if self.mode is not None:
            check_choice("mode", self.mode, ("min", "max"))
        check_number("min_delta", self.min_delta)
        check_count("keep", self.keep)
        if self.compute is not None:
            check_callable("compute", self.compute)

    def _assumed_mode(self) -> Literal["min", "max"]:
        """Its mode until a metric object gives one, or its column turns out to have none."""
        return self.mode or mode_by_name(self.name) or "min"


class LoaderOptions(TypedDict, total=False):
    """The part of `DataLoader`'s arguments that `dataloader_kwargs` takes."""

    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    shuffle: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    prefetch_factor: int | None
    persistent_workers: bool


class SplitOptions(TypedDict, total=False):
    """Arguments of `BatchedDataset.split`."""

    stratify: Key | None
    groups: Key | None
    shuffle: bool
    gap: int
    seed: int


class BalanceOptions(TypedDict, total=False):
    """Arguments of `BatchedDataset.balance`."""

    by: Key
    strategy: Literal["oversample", "undersample"]
    min_size: int | None
    max_size: int | None
    seed: int


class PassOptions(TypedDict, total=False):
    """The keyword arguments of `Trainer.evaluate` and `Trainer.predict`."""

    batch_size: int
    """Items per batch, over all ranks. 256 by default."""
    dataloader_kwargs: LoaderOptions | None
    """`DataLoader` arguments, such as `num_workers`."""
    ema: bool
    """Use the EMA of the weights, which training with `ema_decay` has kept."""


class EvaluateOptions(PassOptions, total=False):
    """The keyword arguments of `Trainer.evaluate`."""

    label: str | None
    """Also record the scores under this label, such as "test", in the session that the weights are
    from. `trainlib ls` and `compare` then show them."""


class DataOptions(TypedDict, total=False):
    """The options that decide which batches are read."""

    val_data: Data | None
    """Validation data, in place of a split. An iterable of batches is never split, so needs it."""
    dataset_split_kwargs: SplitOptions | None
    """Arguments of `BatchedDataset.split` for the validation split, such as `stratify`."""
    dataset_balance_kwargs: BalanceOptions | None
    """Arguments of `BatchedDataset.balance`, which is applied to the training part alone."""
    train_transform: Callable[[Any], Any] | None
    """Applied to each training item, in place of the dataset's `post_transform`."""
    val_transform: Callable[[Any], Any] | None
    """Applied to each item of every evaluation set, in place of its `post_transform`."""
    train_batch_transform: Callable[[Any], Any] | None
    """Applied to each training batch, before the batch map."""
    dataloader_kwargs: LoaderOptions | None
    """`DataLoader` arguments, such as `num_workers`. `shuffle` and `drop_last` are for training."""


class TrainOptions(DataOptions, total=False):
    """The keyword arguments of `Trainer.train`. Use it to type options kept in a variable.

    Options hold for one call, except that an omitted `lr` or `eps` stays as it was in the session.
    """

    lr: float
    """The learning rate that `Estimator.optimizers` is given. In a new session its own default, or
    else 1e-3."""
    eps: float
    """The `eps` that `Estimator.optimizers` is given. Likewise its own default, or else 1e-8."""
    max_grad_norm: GradNormLimits
    """Clip each optimizer's gradients to this norm; or one limit each, in order or by name."""
    max_epochs: int | None
    """The session's total of epochs, or None for no limit. 10, unless `max_steps` is given."""
    max_steps: int | None
    """The session's total of steps. A step is one update of every optimizer."""
    steps_per_epoch: int | None
    """Make an epoch this many steps long, rather than one pass over the data."""
    batch_size: int
    """Items per batch, over all ranks. 256 by default."""
    accumulate: int
    """Micro-batches per step, 1 by default. The update is that of one batch so much larger."""
    val_frac: float | None
    """The fraction held out for validation, 0.1 by default. 0 or None holds out none."""
    allow_overlap: bool
    """Let validation hold items that these weights have trained on, as after pretraining on all
    of them. By default that is an error."""
    val_every: int
    """Epochs between evaluations, 1 by default. The last epoch is always evaluated."""
    max_eval_batches: int | None
    """Score only so many batches of each evaluation set: a fixed random sample, or the first ones
    of a stream. By default, all."""
    aux_loaders: Mapping[str, Data] | Sequence[Data] | None
    """More evaluation sets: a mapping from labels to data, or a list of data."""
    aux_loader_labels: Sequence[str] | None
    """The labels for a list of `aux_loaders`; by default "aux_0", "aux_1" and so on."""
    eval_train: Literal["sample", "all", "none"]
    """The training items that are scored as "train_eval". By default a tenth of an epoch's."""
    stop_after_epochs: int | None
    """Stop after this many evaluations in a row with no improvement; None never. By default 5, or
    None with a scheduler, with `max_steps` or with several losses."""
    monitor: Monitor | str | Sequence[Monitor | str]
    """The columns that decide the best epoch, "val/loss" by default. The first stops training."""
    restore_best: Literal["on_stop", "always", "never"]
    """When the call ends by loading the best weights. By default, after an early stop."""
    ema_decay: float | Callable[[int], float] | None
    """Keep an EMA of the weights with this decay, as `trainer.ema`, and score it as "val_ema". For
    a warm-up, give a function of the number of steps before the one that is being averaged in."""
    on_nonfinite: Literal["raise", "skip", "ignore"]
    """For a NaN or infinite loss or gradient: raise (the default), skip the update, or apply it."""
    summarize_every: int
    """Epochs between the console's summary lines, 1 by default."""
    log_every_steps: int | None
    """Steps between `step/` points in TensorBoard and trackers, 50 by default; None never."""
    summary_writer: SummaryWriter | None
    """Your own TensorBoard writer, in place of the session's. It is left open."""
    chkpt_every: int | timedelta | None
    """Epochs between checkpoints, 1 by default, or the time between them. A best epoch and the last
    are always saved; by the clock, the best weights wait in memory for the next checkpoint."""
    chkpt_every_steps: int | None
    """Also save every so many steps, to bound what a kill within an epoch can cost."""
    keep_last: int | None
    """Keep only this many epochs' checkpoints, and each monitor's best. By default, all. With 1,
    a resume may have nothing to fall back to if the newest is damaged."""
    session_name: str | None
    """The session's directory under `chkpt_dir` and `tblog_dir`. By default, made from the time."""
    resume_latest: bool
    """Go on from the session's newest checkpoint, if there is one. Without `session_name`, take
    the newest session that has the same estimator, data, seed and settings."""
    start_from: Location | tuple[Location, int | Literal["best", "latest"]] | None
    """Start a new session from a point of another, with all its state and history: a session's
    name or directory and an epoch, as in `("baseline", 3)`, or the path of a checkpoint."""
    restart_schedule: bool
    """Start this call's schedulers at their own step 0, with the steps and epochs that are left as
    their totals. By default they go on from the session's step."""


_COUNTS = ("batch_size", "accumulate", "val_every", "summarize_every")
_OPTIONAL_COUNTS = (
    "max_epochs",
    "max_steps",
    "steps_per_epoch",
    "stop_after_epochs",
    "chkpt_every",
    "chkpt_every_steps",
    "keep_last",
    "log_every_steps",
    "max_eval_batches",
)
_CHOICES = {
    "eval_train": ("sample", "all", "none"),
    "restore_best": ("on_stop", "always", "never"),
    "on_nonfinite": ("raise", "skip", "ignore"),
}
_OFF_IF_NONE = ("max_epochs", "stop_after_epochs", "chkpt_every", "log_every_steps")
_BELONGS_ELSEWHERE = {
    **dict.fromkeys(
        ("weight_decay", "momentum", "betas"),
        "it is a setting of the optimizer, so give it in Estimator.optimizers, or as in "
        "Supervised(..., optimizer=partial(torch.optim.AdamW, weight_decay=0.01)). To record it "
        "with the session, add it to Trainer(config=...)",
    ),
    "optimizer": "return it from Estimator.optimizers, or pass it to Supervised",
    **dict.fromkeys(("scheduler", "warmup_steps"), "make a schedule in Estimator.schedulers"),
    **dict.fromkeys(
        ("device", "seed", "precision", "compile", "callbacks", "config", "chkpt_dir", "verbose"),
        "it is an argument of Trainer({}=...)",
    ),
    "chkpt_kwargs": "it is an argument of Trainer(chkpt_kwargs=...)",
    **dict.fromkeys(
        ("num_workers", "shuffle", "drop_last", "collate_fn", "pin_memory"),
        "it goes in dataloader_kwargs={{{!r}: ...}}",
    ),
}
_RESERVED_LABELS = ("train", "train_eval", "val", "val_ema", "time", "memory")


@dataclass
class Options:
    """`TrainOptions`, checked and with their defaults. `given` names those that were passed."""

    given: frozenset[str]
    lr: float = 1e-3
    eps: float = 1e-8
    max_grad_norm: GradNormLimits = None
    max_epochs: int | None = 10
    max_steps: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int = 256
    accumulate: int = 1
    val_frac: float = 0.1
    val_data: Any = None
    allow_overlap: bool = False
    val_every: int = 1
    max_eval_batches: int | None = None
    dataset_split_kwargs: Mapping[str, Any] = field(default_factory=dict)
    dataset_balance_kwargs: Mapping[str, Any] = field(default_factory=dict)
    train_transform: Callable[[Any], Any] | None = None
    val_transform: Callable[[Any], Any] | None = None
    train_batch_transform: Callable[[Any], Any] | None = None
    dataloader_kwargs: Mapping[str, Any] = field(default_factory=dict)
    aux_loaders: Mapping[str, Any] = field(default_factory=dict)
    eval_train: str = "sample"
    stop_after_epochs: int | None = 5
    monitor: Sequence[Monitor] = ()
    restore_best: str = "on_stop"
    ema_decay: float | Callable[[int], float] | None = None
    on_nonfinite: str = "raise"
    summarize_every: int = 1
    log_every_steps: int | None = 50
    summary_writer: Any = None
    chkpt_every: int | timedelta | None = 1
    chkpt_every_steps: int | None = None
    keep_last: int | None = None
    session_name: str | None = None
    resume_latest: bool = False
    start_from: StartFrom | None = None
    restart_schedule: bool = False

    @staticmethod
    def parse(passed: Mapping[str, Any]) -> Options:
        for name in passed.keys() & _BELONGS_ELSEWHERE:
            raise TypeError(f"unknown option {name!r}; {_BELONGS_ELSEWHERE[name].format(name)}")
        check_names("option", passed, TrainOptions.__annotations__)
        values = {k: v for k, v in passed.items() if v is not None or k in _OFF_IF_NONE}
        if "val_frac" in passed:
            values.setdefault("val_frac", 0)
        if "monitor" in values:
            values["monitor"] = _monitors(values["monitor"])
        if "start_from" in values:
            values["start_from"] = StartFrom.parse(values["start_from"])
        aux = _labelled(values.pop("aux_loaders", {}), values.pop("aux_loader_labels", None))
        if "max_steps" in values:
            values.setdefault("max_epochs", None)
        options = Options(frozenset(values) & frozenset(passed), aux_loaders=aux, **values)
        options._check()
        return options

    def with_defaults(self, defaults: Mapping[str, object]) -> Options:
        """With the estimator's own `lr` and `eps`, where it has one and the call has given none."""
        own: dict[str, Any] = {
            name: check_number(name, value)
            for name, value in defaults.items()
            if name not in self.given and isinstance(value, float | int)
        }
        return replace(self, **own)

    def _check(self) -> None:
        for name in (*_COUNTS, *_OPTIONAL_COUNTS):
            if name == "chkpt_every" and isinstance(self.chkpt_every, timedelta):
                check_number("the seconds of chkpt_every", self.chkpt_every.total_seconds())
            elif getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        if self.resume_latest not in (False, True):
            raise TypeError(
                f"resume_latest must be True or False, not {self.resume_latest!r}; to train on "
                "from an earlier epoch, pass start_from=(session, epoch)"
            )
        for name in ("allow_overlap", "restart_schedule"):
            if getattr(self, name) not in (False, True):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in ("train_transform", "val_transform", "train_batch_transform"):
            if name in self.given:
                check_callable(name, getattr(self, name))
        self.lr, self.eps = check_number("lr", self.lr), check_number("eps", self.eps)
        self.val_frac = check_number("val_frac", self.val_frac, below=1)
        if callable(self.ema_decay):
            check_number("ema_decay(0)", self.ema_decay(0), below=1)
        elif self.ema_decay is not None:
            self.ema_decay = check_number("ema_decay", self.ema_decay, below=1)
        if self.session_name is not None:
            check_session_name(self.session_name)
        _check_loader_options(self.dataloader_kwargs)
        split, balance = self.dataset_split_kwargs, self.dataset_balance_kwargs
        check_names("key in dataset_split_kwargs", split, SplitOptions.__annotations__)
        check_names("key in dataset_balance_kwargs", balance, BalanceOptions.__annotations__)
        if "dataset_balance_kwargs" in self.given and "by" not in balance:
            raise TypeError("dataset_balance_kwargs needs 'by', the key whose classes to balance")

    def described(self) -> dict[str, Any]:
        """The options as plain values, for a record that people read."""
        hidden = ("given", "summary_writer", "session_name", "resume_latest")
        return {
            f.name: described_value(getattr(self, f.name))
            for f in fields(self)
            if f.name not in hidden
        }


def _check_loader_options(options: Mapping[str, Any]) -> None:
    for name in ("sampler", "batch_sampler", "generator"):
        if name in options:
            raise ValueError(f"dataloader_kwargs cannot hold {name}; pass a DataLoader as the data")
    if "batch_size" in options:
        raise ValueError("pass batch_size as an option of its own, not in dataloader_kwargs")
    check_names("key in dataloader_kwargs", options, LoaderOptions.__annotations__)
    check_count("num_workers", options.get("num_workers", 0), 0)


def described_value(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, timedelta | StartFrom):
        return str(value)
    if isinstance(value, Monitor):
        margin = f" by {value.min_delta}" if value.min_delta else ""
        return f"{value._assumed_mode()} {value.name}{margin}" + (
            f", keep {value.keep}" * (value.keep > 1)
        )
    if isinstance(value, Mapping):
        return {str(key): described_value(each) for key, each in value.items()} or None
    if isinstance(value, list | tuple) and len(value) <= 8:
        return [described_value(each) for each in value] or None
    return getattr(value, "__qualname__", type(value).__name__)


def _monitors(given: Any) -> list[Monitor]:
    is_several = isinstance(given, Sequence) and not isinstance(given, str)
    monitors = [_monitor(each) for each in (given if is_several else [given])]
    names = [monitor.name for monitor in monitors]
    if len(set(names)) < len(names):
        raise ValueError(f"monitors must have different names, not {names}")
    return monitors


def _monitor(given: Any) -> Monitor:
    """From a name, or from a mapping such as a configuration file gives."""
    if isinstance(given, Mapping):
        check_names("key of a monitor", given, [each.name for each in fields(Monitor)])
        return Monitor(**given)
    return given if isinstance(given, Monitor) else Monitor(given)


def check_label(label: str) -> None:
    check_session_name(label, "label")
    if label in _RESERVED_LABELS:
        raise ValueError(f"the history has columns under {label!r} already; give another label")


def _labelled(data: Any, labels: Sequence[str] | None) -> dict[str, Any]:
    if isinstance(data, list | tuple):
        labels = [f"aux_{index}" for index in range(len(data))] if labels is None else labels
        if isinstance(labels, str) or not len(set(labels)) == len(labels) == len(data):
            raise ValueError(f"{len(data)} aux_loaders need as many different labels, not {labels}")
        data = dict(zip(labels, data, strict=True))
    elif not isinstance(data, Mapping):
        raise TypeError(f"aux_loaders must be a mapping or a list, not {type(data).__name__}")
    elif labels is not None:
        raise ValueError("aux_loader_labels goes with a list of aux_loaders")
    for label in data:
        if not isinstance(label, str) or not label or label in _RESERVED_LABELS:
            raise ValueError(
                f"{label!r} cannot label aux_loaders; use text not in {_RESERVED_LABELS}"
            )
    return dict(data)
