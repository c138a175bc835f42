"""What the user implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, get_args, get_origin

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from typing_extensions import TypedDict, TypeVar, Unpack

from trainlib.arguments import Arguments, overrides
from trainlib.errors import check_callable


class EstimatorKwargs(TypedDict):
    """Base of a batch's type. Declare one key for each argument that the estimator takes."""


class OptimizerKwargs(TypedDict):
    """What `Estimator.optimizers` receives from `Trainer.train`."""

    lr: float
    eps: float


K = TypeVar("K", bound=EstimatorKwargs, default=Any)


class Pooled:
    """A metric of the whole pass: `fn` is called once, on the tensors of all batches joined.

    ```python
    Pooled(sklearn.metrics.f1_score, labels, logits.argmax(1))
    ```
    """

    def __init__(self, fn: Callable[..., Any], *tensors: Tensor) -> None:
        check_callable("Pooled's first argument", fn)
        if not tensors:
            raise TypeError("Pooled needs at least one tensor after the function")
        self.fn = fn
        self.tensors = tensors


class WholeSetMetric(Protocol):
    """The part of a torchmetrics `Metric` or `MetricCollection` that ends a pass."""

    def compute(self) -> Any: ...
    def reset(self) -> None: ...


Value: TypeAlias = float | Tensor | Pooled | WholeSetMetric | Mapping[str, "Value"]
Metrics: TypeAlias = Mapping[str, Value]
"""Names and values: numbers, one-element tensors, torchmetrics objects or `Pooled`."""

Losses: TypeAlias = Tensor | Sequence[Tensor | None] | Iterator[Tensor | None] | None
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


@dataclass(frozen=True)
class Schedule:
    """A torch scheduler and when it advances. Made by `per_step` and `per_epoch`."""

    scheduler: LRScheduler
    every_step: bool
    monitor: str | None = None


def per_step(scheduler: LRScheduler) -> Schedule:
    """Advance `scheduler` after each update that its optimizer applies."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau needs a measured value; wrap it in per_epoch")
    return Schedule(scheduler, every_step=True)


def per_epoch(scheduler: LRScheduler, monitor: str | None = None) -> Schedule:
    """Advance `scheduler` after each epoch.

    A plateau scheduler is given the history column `monitor`, else the first monitor's value.
    """
    if monitor is not None and not isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(f"{type(scheduler).__name__} reads no value; drop monitor={monitor!r}")
    return Schedule(scheduler, every_step=False, monitor=monitor)


class Progress(NamedTuple):
    """How many steps and epochs have finished."""

    step: int
    epoch: int


class Link:
    """What passes between an estimator and its trainer: progress in, recorded values out.

    It is plain data, so that an estimator can be copied and pickled. Pickles name this class.
    """

    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.recorded: list[tuple[str, Value]] | None = None


# Methods that take keys of the batch, and how many other parameters come first.
BATCH_METHODS = {"loss": 0, "metrics": 0, "batch_weight": 0, "epoch_write": 3}


class Estimator(nn.Module, ABC, Generic[K]):
    """A model together with its loss, metrics and optimizers.

    `K` is the type of a batch. `forward`, `loss`, `metrics`, `batch_weight` and `epoch_write`
    receive the keys of the batch that they name, or all of them if they take `**kwargs`.
    """

    _batch_type: ClassVar[object] = None

    def __init__(self) -> None:
        super().__init__()
        self._link = Link()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._batch_type = batch_type = _batch_type_of(cls)
        keys = [*getattr(batch_type, "__required_keys__", ())]
        keys += getattr(batch_type, "__optional_keys__", ())
        if not keys:
            return
        for name, skip in BATCH_METHODS.items():
            method = getattr(cls, name).__get__(cls)
            arguments = Arguments(method, f"{cls.__name__}.{name}", skip)
            arguments.check(sorted(keys), getattr(batch_type, "__name__", "the batch type"))

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output."""

    @abstractmethod
    def loss(self, *args: Any, **kwargs: Any) -> Losses:
        """The mean loss over the batch, with zero dimensions.

        Return one tensor to step every optimizer on it. Yield one loss per optimizer to step
        each before the next is computed. Return a tuple to take every gradient before any step.
        `None` in place of a loss leaves the batch out of that loss.
        """

    def metrics(self, *args: Any, **kwargs: Any) -> Metrics:
        """Values to measure in evaluation."""
        return {}

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizers:
        """An optimizer, a tuple of them, or a mapping from names. One Adam by default."""
        return torch.optim.Adam(self.parameters(), **kwargs)

    def schedulers(self, *args: Any, **kwargs: Any) -> Sequence[Schedule]:
        """Schedulers wrapped in `per_step` or `per_epoch`.

        Name any of the parameters `optimizers` (a tuple), `total_steps` and `total_epochs`.
        A total that cannot be known is None.
        """
        return ()

    def batch_weight(self, *args: Any, **kwargs: Any) -> float | Tensor | None:
        """What losses and scalar metrics are a mean over, such as tokens. None counts items."""
        return None

    def epoch_step(self) -> None:
        """Called after each training epoch, before its evaluation."""

    def epoch_write(self, *args: Any, **kwargs: Any) -> None:
        """Write to TensorBoard: `epoch_write(writer, step, group, ...)`.

        Called once per evaluation set, with its first batch and the global step.
        """

    def record(self, **values: Value) -> None:
        """Log values from inside `loss`, with no second forward pass."""
        recorded = self._link.recorded
        if recorded is not None:
            for name, value in values.items():
                # A copy, because an update may change the tensor before it is read.
                kept = value.detach().clone() if isinstance(value, Tensor) else value
                recorded.append((name, kept))

    @property
    def progress(self) -> Progress:
        """The steps and epochs finished so far, for ramps and update ratios."""
        return Progress(self._link.step, self._link.epoch)

    def _measures(self) -> bool:
        """Whether evaluating it gives anything but losses."""
        return overrides(self, Estimator, "metrics") or overrides(self, Estimator, "epoch_write")

    def _as_kwargs(self, batch: Any) -> Any:
        """The batch map used when the caller gives none."""
        return batch


def _batch_type_of(cls: type[Estimator[Any]]) -> object:
    """The `K` that `cls` was declared with, through any generic classes in between."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin: Any = get_origin(base)
        if isinstance(origin, type) and issubclass(origin, Estimator):
            given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=False))
            inherited = K if origin is Estimator else origin._batch_type
            return given.get(inherited, inherited)
    return cls._batch_type


@contextmanager
def modes_kept(root: nn.Module) -> Iterator[None]:
    """After the block, every submodule is in the train or eval mode that it was in before."""
    before = [(module, module.training) for module in root.modules()]
    try:
        yield
    finally:
        root.train(before[0][1])  # Through `train`, which a module may have overridden.
        for module, training in before:
            module.training = training
