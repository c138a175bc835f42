"""What the user implements."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeAlias,
    cast,
    get_args,
    get_origin,
)
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from typing_extensions import TypedDict, TypeVar, Unpack

from trainlib.errors import check_callable
from trainlib.utils.arguments import Arguments, overrides
from trainlib.utils.text import printable
from trainlib.utils.torch_compat import new_optimizer
from trainlib.utils.tree import map_tensors


class EstimatorKwargs(TypedDict):
    """Base of a batch's type. Declare one key for each argument that the estimator takes."""


class OptimizerKwargs(TypedDict):
    """What `Estimator.optimizers` receives from `Trainer.train`."""

    lr: float
    eps: float


K = TypeVar("K", bound=EstimatorKwargs, default=Any)
P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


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


@dataclass(frozen=True)
class BatchMean:
    """A number that depends on its batch by design, and is meant as a mean over the batches.

    ```python
    BatchMean((similarities.argmax(1) == torch.arange(len(similarities))).float().mean())
    ```
    """

    value: float | Tensor


class WholeSetMetric(Protocol):
    """The part of a metric object, such as a torchmetrics `Metric`, that ends a pass."""

    def compute(self) -> Any: ...
    def reset(self) -> None: ...


def is_metric_object(value: object) -> bool:
    return hasattr(value, "compute") and hasattr(value, "reset")


Value: TypeAlias = (
    float
    | Tensor
    | BatchMean
    | Pooled
    | WholeSetMetric
    | Mapping[str, "Value"]
    | Sequence[float | Tensor]
)
Metrics: TypeAlias = Mapping[str, Value]
"""Names and values: numbers, one-element tensors, torchmetrics objects, `Pooled` or `BatchMean`."""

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

    Attributes:
        outer: While this estimator runs inside another, that one's link, which is used instead.
        path: Its name as a submodule there.
        is_adapted: Whether the weights have been adapted, trained or loaded, and so are not new.
    """

    outer: "Link | None" = None
    path = ""
    is_adapted = False

    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.recorded: list[tuple[str, Value]] | None = None


# It is no attribute of a link, because a copy of an estimator is in no trainer.
links_in_use: WeakSet[Link] = WeakSet()
"""The links of the estimators that a trainer is training or scoring right now."""


class _HasForward(Protocol[P, R_co]):
    """Lets a call of an estimator have the type of its `forward`."""

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


PATH_END = "\x1f"  # Between an inner estimator's path and a name that it records.

# Methods that take keys of the batch, and how many other parameters come first.
BATCH_METHODS = {"loss": 0, "metrics": 0, "batch_weight": 0, "epoch_write": 3}


class _MethodOrLayer:
    """A method that gives way to a layer of its name. Python would otherwise find it first."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        layers = {} if module is None else vars(module).get("_modules", {})
        return layers.get(self._method.__name__, self._method.__get__(module, owner))


def _unless_layer(method: R) -> R:
    return cast(R, _MethodOrLayer(method))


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

    def __setattr__(self, name: str, value: Any) -> None:
        # torch keeps these in tables of its own, which Python searches only after the class.
        is_hidden = name in vars(Estimator) and not (
            name == "adapt" and isinstance(value, nn.Module)
        )
        if isinstance(value, nn.Module | nn.Parameter) and is_hidden:
            raise TypeError(
                f"self.{name} cannot hold a {type(value).__name__}, because Estimator.{name} "
                "would hide it; give the attribute another name"
            )
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __call__(self: _HasForward[P, R], *args: P.args, **kwargs: P.kwargs) -> R: ...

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

    if TYPE_CHECKING:  # This signature lets an override name only the parameters that it wants.

        def optimizers(self, *args: Any, **kwargs: Any) -> Optimizers:
            """An optimizer, a tuple of them, or a mapping from names. One Adam by default."""
            raise NotImplementedError

    else:

        def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizers:
            """An optimizer, a tuple of them, or a mapping from names. One Adam by default."""
            return new_optimizer(torch.optim.Adam, self.parameters(), **kwargs)

    def schedulers(self, *args: Any, **kwargs: Any) -> Sequence[Schedule]:
        """Schedulers wrapped in `per_step` or `per_epoch`.

        Name any of the parameters `optimizers` (a tuple), `total_steps` and `total_epochs`.
        A total that cannot be known is None.
        """
        return ()

    def batch_weight(self, *args: Any, **kwargs: Any) -> float | Tensor | None:
        """What losses and scalar metrics are a mean over, such as tokens. None counts items."""
        return None

    @_unless_layer
    def adapt(self, train_data: Any) -> None:
        """Learn from the training part before the first step. By default, fit the `TableEncoder`s.

        It runs once, on new weights: never on a resume, nor after a state dict has been loaded.
        `train_data` is a dataset, or else the loader or iterable that `train` was given.
        """
        for module in self.modules():
            if fit_if_new := getattr(type(module), "_fit_if_new", None):
                fit_if_new(module, train_data)

    def epoch_step(self) -> None:
        """Called after each training epoch, before its evaluation."""

    def epoch_write(self, *args: Any, **kwargs: Any) -> None:
        """Write to TensorBoard: `epoch_write(writer, step, group, ...)`.

        Called once per evaluation set, with its first batch and the global step.
        """

    def record(self, **values: Value) -> None:
        """Log values from inside `loss`, with no second forward pass."""
        link, prefix = self._link, ""
        if link.outer is not None:
            link, prefix = link.outer, link.path + PATH_END
        if link.recorded is not None:
            for name, value in values.items():
                # A copy, because an update may change the tensor before it is read.
                kept = _copy(value) if isinstance(value, Tensor) else map_tensors(_copy, value)
                link.recorded.append((prefix + name, kept))
        elif not torch.compiler.is_compiling() and link in links_in_use and not _is_part_of_loss():
            names = printable(", ".join(values))
            raise RuntimeError(
                f"record({names}) works only inside loss, so it would be lost here; "
                "return the value from metrics, or add it to the row in Callback.on_evaluate"
            )

    @property
    def progress(self) -> Progress:
        """The steps and epochs finished so far, for ramps and update ratios."""
        link = self._link.outer or self._link
        return Progress(link.step, link.epoch)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._link.is_adapted = True
        super()._load_from_state_dict(*args, **kwargs)

    def _default_of(self, name: str) -> object:
        """The `lr` or `eps` that the estimator has chosen for a `train` that gives none, if any."""
        return getattr(inspect.signature(self.optimizers).parameters.get(name), "default", None)

    def _sums_loss(self) -> bool:
        """Whether its loss is known to be a sum over the items, before it has run."""
        return False

    def _weighs_losses(self) -> bool:
        """Whether its loss may be a mean over something other than its metrics are."""
        return False

    def _loss_weight(self, batch: Mapping[str, Any]) -> float | Tensor | None:
        """If so, that weight for one batch. None counts items."""
        return None

    def _metric_functions(self) -> Mapping[str, Callable[..., Any]]:
        """By name, the functions behind its metrics, which an evaluation may call on any items."""
        return {}

    def _metrics_in_pass(self, *args: Any, **kwargs: Any) -> Mapping[str, object]:
        """`metrics`, with a `FunctionResult` for each of those functions."""
        return self.metrics(*args, **kwargs)

    def _measures(self) -> bool:
        """Whether evaluating it gives anything but losses."""
        return overrides(self, Estimator, "metrics") or overrides(self, Estimator, "epoch_write")

    def _as_kwargs(self, batch: Any) -> Any:
        """The batch map used when the caller gives none."""
        return batch


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _is_part_of_loss() -> bool:
    """Whether `record` was reached through `loss`, `forward`, or a method that those call.

    Anyone may call these, and what they record is logged when the trainer itself calls them.
    """
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("loss", "forward"):
            return True
        owner = frame.f_locals.get("self") if "self" in code.co_varnames else None
        if isinstance(owner, Estimator) and code.co_name in _methods_of_loss(type(owner)):
            return True
        frame = frame.f_back
    return False


def _methods_of_loss(cls: type) -> list[str]:
    """The names that `loss` and `forward` use, directly or through other methods."""
    names = ["loss", "forward"]
    for name in names:
        if inspect.isfunction(method := getattr(cls, name, None)):
            names += set(inspect.unwrap(method).__code__.co_names).difference(names)
    return names


def _batch_type_of(cls: type[Estimator[Any]]) -> object:
    """The `K` that `cls` was declared with, through any generic classes in between."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin: Any = get_origin(base)
        if isinstance(origin, type) and issubclass(origin, Estimator):
            given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=False))
            inherited = K if origin is Estimator else origin._batch_type
            return given.get(inherited, inherited)
    return cls._batch_type


def modules_in_eval_mode(root: nn.Module) -> list[str]:
    """The names of the outermost submodules that are in eval mode."""
    if not root.training:
        return [type(root).__name__]
    found: list[str] = []
    for name, module in root.named_modules():
        if not module.training and not (found and name.startswith(f"{found[-1]}.")):
            found.append(name)
    return found


@contextmanager
def modes_kept(root: nn.Module) -> Iterator[None]:
    """After the block, every submodule is in the train or eval mode that it was in before."""
    before = [(module, module.training) for module in root.modules()]
    try:
        yield
    finally:
        root.train(before[0][1])  # Through `train`, which a module may have overridden.
        for module, training in before:
            if module.training != training:  # To set a module's attribute is slow.
                module.training = training
