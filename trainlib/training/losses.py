"""Call the estimator's methods, and make sense of the three forms of `loss`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from trainlib.arguments import arguments_of
from trainlib.estimator import BATCH_METHODS, Estimator
from trainlib.runtime.precision import Precision

_END = object()


class Caller:
    """Calls by name and under autocast. `through` is the strategy's way of running model code."""

    def __init__(
        self,
        estimator: Estimator[Any],
        precision: Precision,
        through: Callable[[Callable[[], Any]], Any] = lambda function: function(),
    ) -> None:
        self.estimator, self.precision, self.through = estimator, precision, through
        methods = {"forward": 0, **BATCH_METHODS}
        self.arguments = {name: arguments_of(estimator, name, n) for name, n in methods.items()}

    def call(self, name: str, batch: Mapping[str, Any], *first: Any) -> Any:
        method = self.estimator if name == "forward" else getattr(self.estimator, name)
        bound = partial(method, *first, **self.arguments[name].pick(batch))
        if self.precision.dtype is None or name == "epoch_write":
            return self.through(bound)
        with self.precision.autocast():
            return self.through(bound)

    def losses(
        self, batch: Mapping[str, Any], count: Callable[[], int]
    ) -> "Tensor | list[Tensor | None] | Turns | None":
        """`count` gives the number of optimizers."""
        result = self.call("loss", batch)
        if isinstance(result, Tensor) or result is None:
            return checked(result)
        if isinstance(result, Iterator):
            return Turns(result, self, count())
        if isinstance(result, tuple | list):
            if len(result) != count():
                raise _miscounted("returned", len(result), count())
            return [checked(loss) for loss in result]
        return checked(result)


def checked(loss: object) -> Tensor | None:
    if loss is None or (isinstance(loss, Tensor) and loss.ndim == 0):
        return loss
    if isinstance(loss, Tensor):
        raise ValueError(
            f"a loss must be a scalar, not of shape {tuple(loss.shape)}; take its mean"
        )
    raise TypeError(
        f"a loss must be a tensor or None, not a {type(loss).__name__}; "
        "to log its terms, pass them to self.record and return their sum"
    )


def _miscounted(verb: str, got: int, wanted: int) -> ValueError:
    return ValueError(
        f"loss {verb} {got} losses for {wanted} optimizers; give one for each, or None to skip one"
    )


class Turns:
    """A `loss` that yields. Its grad mode and autocast are its own while it is suspended.

    A `with no_grad()` or `autocast` around a yield would otherwise leak into the update.
    """

    def __init__(self, generator: Iterator[object], caller: Caller, count: int) -> None:
        self._generator, self._through, self._count = generator, caller.through, count
        self._device = caller.precision.device_type
        self._taken = 0
        self._modes = self._current()
        if caller.precision.dtype is not None:
            self._modes = (self._modes[0], True, caller.precision.dtype, False)

    def next(self) -> Tensor | None:
        loss = self._advance()
        if loss is _END:
            raise _miscounted("yielded", self._taken, self._count)
        self._taken += 1
        return checked(loss)

    def finish(self) -> None:
        """Run whatever follows the last yield."""
        if extra := sum(1 for _ in islice(iter(self._advance, _END), 100)):
            raise _miscounted("yielded", self._taken + extra, self._count)

    def close(self) -> None:
        """End it now. Left to the collector, its `with` blocks would change the caller's modes."""
        self._inside(getattr(self._generator, "close", lambda: None))

    def _advance(self) -> object:
        return self._inside(partial(self._through, partial(next, self._generator, _END)))

    def _inside(self, function: Callable[[], object]) -> object:
        outer = self._current()
        self._install(self._modes)
        try:
            return function()
        finally:
            self._modes = self._current()
            self._install(outer)
            torch.clear_autocast_cache()  # It would serve the weights from before the step.

    def _current(self) -> tuple[bool, bool, torch.dtype, bool]:
        return (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(self._device),
            torch.get_autocast_dtype(self._device),
            torch.is_autocast_cache_enabled(),
        )

    def _install(self, modes: tuple[bool, bool, torch.dtype, bool]) -> None:
        torch.set_grad_enabled(modes[0])
        torch.set_autocast_enabled(self._device, modes[1])
        torch.set_autocast_dtype(self._device, modes[2])
        torch.set_autocast_cache_enabled(modes[3])
