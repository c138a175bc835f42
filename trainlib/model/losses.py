"""Call the estimator's methods on a batch, and tell the three forms of `loss` apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trainlib.estimator import BATCH_METHODS, Estimator, is_metric_object
from trainlib.metrics.objects import metric_objects_kept
from trainlib.metrics.watch import Watch
from trainlib.model.full_precision import outputs_widened
from trainlib.model.precision import Precision
from trainlib.utils.arguments import arguments_of
from trainlib.utils.tree import leaves

Recorded: TypeAlias = list[tuple[str, Any]]
IndexedLoss: TypeAlias = tuple[int | None, Tensor | None]
"""The index of an optimizer, or None for all of them, and its loss."""

_END = object()


def classify_losses(
    result: Any, count_optimizers: Callable[[], int]
) -> tuple[list[IndexedLoss], Iterator[Any] | None]:
    """From what `loss` gave: the losses that are ready now, or else the iterator of later ones."""
    if result is None or isinstance(result, Tensor):
        return [(None, checked_loss(result))], None
    if isinstance(result, tuple | list):
        if len(result) != count_optimizers():
            raise _miscounted("returned", len(result), count_optimizers())
        return [(index, checked_loss(loss)) for index, loss in enumerate(result)], None
    if isinstance(result, Iterator):
        return [], result
    raise _not_a_loss(result)


def checked_loss(loss: object) -> Tensor | None:
    if loss is None:
        return None
    if not isinstance(loss, Tensor):
        raise _not_a_loss(loss)
    if loss.ndim:
        raise ValueError(
            f"a loss must be a scalar, not of shape {tuple(loss.shape)}; take its mean"
        )
    return loss


def _not_a_loss(value: object) -> TypeError:
    return TypeError(
        f"a loss must be a tensor or None, not a {type(value).__name__}; "
        "to log its terms, pass them to self.record and return their sum"
    )


def _miscounted(verb: str, got: int, wanted: int) -> ValueError:
    return ValueError(
        f"loss {verb} {got} losses for {wanted} optimizers; give one for each, or None to skip one"
    )


def _call_directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class EstimatorCaller:
    """Calls an estimator's methods under autocast, each with the keys of the batch that it names.

    Attributes:
        run: Makes the call. In training it is `Strategy.run_training_code`.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        precision: Precision,
        run: Callable[..., Any] = _call_directly,
    ) -> None:
        self.estimator = estimator
        self.precision = precision
        self.run = run
        methods = {"forward": 0, **BATCH_METHODS}
        self.arguments = {name: arguments_of(estimator, name, n) for name, n in methods.items()}

    def call(self, name: str, batch: Mapping[str, Any], *first: Any) -> Any:
        own_name = "_metrics_in_pass" if name == "metrics" else name
        method = self.estimator if name == "forward" else getattr(self.estimator, own_name)
        kwargs = self.arguments[name].pick(batch)
        if self.precision.dtype is None or name == "epoch_write":
            return self.run(method, *first, **kwargs)
        outputs = outputs_widened(self.estimator) if name == "metrics" else nullcontext()
        with self.precision.autocast(), outputs:
            return self.run(method, *first, **kwargs)

    def losses(
        self, batch: Mapping[str, Any], count_optimizers: Callable[[], int]
    ) -> tuple[list[IndexedLoss], LossGenerator | None]:
        """Call `loss`. Gives the losses that it has returned, or the generator if it yields."""
        try:
            ready, later = classify_losses(self.call("loss", batch), count_optimizers)
        except IndexError as error:
            if str(error).startswith("Target "):  # torch's words for a class that has no output.
                error.add_note(
                    "Classes are numbered from 0, and each needs an output. For labels such as 1 "
                    'to 3, use from_frame(..., classes={"labels": [1, 2, 3]})'
                )
            raise
        return ready, None if later is None else LossGenerator(later, self, count_optimizers())

    def under(self, watch: Watch | None) -> EstimatorCaller:
        """A caller whose calls are watched, if there is a `watch`."""
        if watch is None:
            return self
        return EstimatorCaller(self.estimator, self.precision, partial(self.run, watch.call))

    def without_records(self) -> EstimatorCaller:
        """A caller that drops what is recorded, and undoes updates of metric objects."""
        return EstimatorCaller(self.estimator, self.precision, self._run_without_trace)

    def _run_without_trace(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        link = self.estimator._link
        dropped: list[tuple[str, Any]] = []
        kept, link.recorded = link.recorded, dropped
        try:
            with metric_objects_kept(self.estimator) as metrics:
                result = self.run(function, *args, **kwargs)
        finally:
            link.recorded = kept
        undone = set(map(id, metrics))
        for name, value in dropped:
            if any(is_metric_object(each) and id(each) not in undone for each in leaves(value)):
                raise ValueError(
                    f"strategy='fsdp' cannot record the metric {name!r} unless it is a submodule, "
                    "and neither can an optimizer with needs_closure; keep it in an attribute of "
                    "the estimator, or in an nn.ModuleDict"
                )
        return result


class _AutogradModes(NamedTuple):
    """The thread's settings that `no_grad` and `autocast` change."""

    grad: bool
    autocast: bool
    autocast_dtype: torch.dtype
    autocast_cache: bool

    @staticmethod
    def current(device_type: str) -> _AutogradModes:
        return _AutogradModes(
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_cache_enabled(),
        )

    def install(self, device_type: str) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_enabled(device_type, self.autocast)
        torch.set_autocast_dtype(device_type, self.autocast_dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)


class LossGenerator:
    """A `loss` that yields one loss for each optimizer.

    Its grad mode and autocast are kept apart from the caller's. A `with no_grad()` or `autocast`
    around a yield would otherwise leak into the update.
    """

    def __init__(self, generator: Iterator[object], caller: EstimatorCaller, count: int) -> None:
        self._generator = generator
        self._run = caller.run
        self._count = count
        self._taken = 0
        self._device_type = caller.precision.device_type
        self._modes = _AutogradModes.current(self._device_type)
        if caller.precision.dtype is not None:
            self._modes = _AutogradModes(self._modes.grad, True, caller.precision.dtype, False)

    def next_loss(self) -> Tensor | None:
        loss = self._advance()
        if loss is _END:
            raise _miscounted("yielded", self._taken, self._count)
        self._taken += 1
        return checked_loss(loss)

    def finish(self) -> None:
        """Run whatever follows the last yield."""
        if extra := sum(1 for _ in islice(iter(self._advance, _END), 100)):
            raise _miscounted("yielded", self._taken + extra, self._count)

    def close(self) -> None:
        """End it now. Left to the collector, its `with` blocks would change the caller's modes."""
        if hasattr(self._generator, "close"):
            self._in_own_modes(self._generator.close)

    def _advance(self) -> object:
        return self._in_own_modes(self._run, next, self._generator, _END)

    def _in_own_modes(self, function: Callable[..., object], *args: object) -> object:
        outer = _AutogradModes.current(self._device_type)
        self._modes.install(self._device_type)
        try:
            return function(*args)
        finally:
            self._modes = _AutogradModes.current(self._device_type)
            outer.install(self._device_type)
            torch.clear_autocast_cache()  # It would serve the weights from before the step.
