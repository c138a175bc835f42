"""The options of `Trainer.train`: their types, defaults and checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from torch.utils.data import Dataset
from typing_extensions import TypedDict

from trainlib.checkpoint.store import check_name
from trainlib.data.reader import LoaderOptions, check_loader_options
from trainlib.data.split import Key
from trainlib.errors import check_callable, check_choice, check_count, check_names, check_number
from trainlib.training.monitor import Monitor

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Data: TypeAlias = Dataset[Any] | Iterable[Any]
Limits: TypeAlias = float | Sequence[float | None] | Mapping[str, float | None] | None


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
    dataloader_kwargs: LoaderOptions | None
    ema: bool


class DataOptions(TypedDict, total=False):
    """The options that decide which batches are read."""

    val_data: Data | None
    dataset_split_kwargs: SplitOptions | None
    dataset_balance_kwargs: BalanceOptions | None
    train_transform: Callable[[Any], Any] | None
    val_transform: Callable[[Any], Any] | None
    train_batch_transform: Callable[[Any], Any] | None
    dataloader_kwargs: LoaderOptions | None


class TrainOptions(DataOptions, total=False):
    """The keyword arguments of `Trainer.train`, for options that are kept in a variable."""

    lr: float
    eps: float
    max_grad_norm: Limits
    max_epochs: int | None
    max_steps: int | None
    steps_per_epoch: int | None
    batch_size: int
    accumulate: int
    val_frac: float
    val_every: int
    aux_loaders: Mapping[str, Data] | Sequence[Data] | None
    aux_loader_labels: Sequence[str] | None
    eval_train: Literal["sample", "all", "none"]
    stop_after_epochs: int | None
    monitor: Monitor | str | Sequence[Monitor | str]
    restore_best: Literal["on_stop", "always", "never"]
    ema_decay: float | None
    on_nonfinite: Literal["raise", "skip", "ignore"]
    summarize_every: int
    summary_writer: SummaryWriter | None
    chkpt_every: int | None
    chkpt_every_steps: int | None
    keep_last: int | None
    session_name: str | None
    resume_latest: bool


_COUNTS = ("batch_size", "accumulate", "val_every", "summarize_every")
_OPTIONAL_COUNTS = (
    *("max_epochs", "max_steps", "steps_per_epoch", "stop_after_epochs"),
    *("chkpt_every", "chkpt_every_steps", "keep_last"),
)
_CHOICES = {
    "eval_train": ("sample", "all", "none"),
    "restore_best": ("on_stop", "always", "never"),
    "on_nonfinite": ("raise", "skip", "ignore"),
}
_RESERVED_GROUPS = ("train", "train_eval", "val", "val_ema", "time", "memory")


@dataclass
class Options:
    """Checked options. `given` tells a default from the same value passed on purpose."""

    given: frozenset[str]
    lr: float = 1e-3
    eps: float = 1e-8
    max_grad_norm: Limits = None
    max_epochs: int | None = 10
    max_steps: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int = 256
    accumulate: int = 1
    val_frac: float = 0.1
    val_data: Any = None
    val_every: int = 1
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
    ema_decay: float | None = None
    on_nonfinite: str = "raise"
    summarize_every: int = 1
    summary_writer: Any = None
    chkpt_every: int | None = 1
    chkpt_every_steps: int | None = None
    keep_last: int | None = None
    session_name: str | None = None
    resume_latest: bool = False

    @staticmethod
    def parse(passed: Mapping[str, Any]) -> Options:
        check_names("option", passed, TrainOptions.__annotations__)
        limits = ("max_epochs", "stop_after_epochs", "chkpt_every")  # For these, None means none.
        values = {k: v for k, v in passed.items() if v is not None or k in limits}
        if "monitor" in values:
            values["monitor"] = _monitors(values["monitor"])
        aux = _labelled(values.pop("aux_loaders", {}), values.pop("aux_loader_labels", None))
        if "max_steps" in values:
            values.setdefault("max_epochs", None)
        options = Options(frozenset(values) & frozenset(passed), aux_loaders=aux, **values)
        options._check()
        return options

    def _check(self) -> None:
        for name in (*_COUNTS, *_OPTIONAL_COUNTS):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in ("train_transform", "val_transform", "train_batch_transform"):
            if name in self.given:
                check_callable(name, getattr(self, name))
        self.lr, self.eps = check_number("lr", self.lr), check_number("eps", self.eps)
        self.val_frac = check_number("val_frac", self.val_frac, below=1)
        if self.ema_decay is not None:
            self.ema_decay = check_number("ema_decay", self.ema_decay, below=1)
        if self.session_name is not None:
            check_name(self.session_name)
        check_loader_options(self.dataloader_kwargs)
        split, balance = self.dataset_split_kwargs, self.dataset_balance_kwargs
        check_names("key in dataset_split_kwargs", split, SplitOptions.__annotations__)
        check_names("key in dataset_balance_kwargs", balance, BalanceOptions.__annotations__)
        if "dataset_balance_kwargs" in self.given and "by" not in balance:
            raise TypeError("dataset_balance_kwargs needs 'by', the key whose classes to balance")

    def described(self) -> dict[str, Any]:
        """The options as plain values, for a record that people read."""
        hidden = ("given", "summary_writer", "session_name", "resume_latest")
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name not in hidden}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Monitor):
        return f"{value.mode} {value.name}" + (f" by {value.min_delta}" if value.min_delta else "")
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()} or None
    if isinstance(value, list | tuple) and len(value) <= 8:
        return [_plain(each) for each in value] or None
    return getattr(value, "__qualname__", type(value).__name__)


def _monitors(given: Any) -> list[Monitor]:
    several = given if isinstance(given, list | tuple) else [given]
    monitors = [each if isinstance(each, Monitor) else Monitor(each) for each in several]
    names = [monitor.name for monitor in monitors]
    if len(set(names)) < len(names):
        raise ValueError(f"monitors must have different names, not {names}")
    return monitors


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
        if not isinstance(label, str) or not label or label in _RESERVED_GROUPS:
            raise ValueError(
                f"{label!r} cannot label aux_loaders; use text not in {_RESERVED_GROUPS}"
            )
    return dict(data)
