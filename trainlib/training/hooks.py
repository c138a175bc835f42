"""Calling the callbacks' hooks, and saving the callbacks' state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from trainlib.callback import Callback
from trainlib.distributed.comm import Communicator
from trainlib.errors import logger
from trainlib.step.output import StepOutput
from trainlib.utils.arguments import overrides


class CallbackList:
    """Calls each hook on every callback that overrides it, with the trainer as its first argument.

    It lives for one call of `train`, and is the only part of the loop that refers to the trainer.
    The reporters, which are trainlib's own callbacks, start first and end last.
    """

    def __init__(
        self,
        reporters: Sequence[Callback],
        callbacks: Sequence[Callback],
        trainer: Any,
        comm: Communicator,
    ) -> None:
        def bound(name: str, owners: Sequence[Callback]) -> list[Callable[..., None]]:
            overriding = [owner for owner in owners if overrides(owner, Callback, name)]
            return [partial(getattr(owner, name), trainer) for owner in overriding]

        in_order = [*reporters, *callbacks]
        self._train_start = bound("on_train_start", in_order)
        self._gradients = bound("on_gradients", in_order)
        glancing = [each for each in reporters if hasattr(each, "wants_step")]
        self._glancing: list[Any] = glancing  # They only look at a step, and only now and then.
        self._trainer = trainer
        self._step_end = bound(
            "on_step_end", [*(r for r in reporters if r not in glancing), *callbacks]
        )
        self.has_step_hooks = bool(self._step_end or self._gradients)
        self._step_log = bound("on_step_log", in_order)
        self.wants_step_log = any(comm.all_gather(bool(self._step_log)))  # All ranks make a point.
        self._evaluate = bound("on_evaluate", in_order)
        self._epoch_end = bound("on_epoch_end", in_order)
        self._train_end = bound("on_train_end", callbacks)
        self._reporters_end = bound("on_train_end", reporters[::-1])
        self._comm = comm

    @property
    def gradient_hooks(self) -> Sequence[Callable[[Optimizer], None]]:
        """The `on_gradients` hooks, which the step calls."""
        return self._gradients

    def on_train_start(self) -> None:
        for hook in self._train_start:
            hook()

    def on_step_end(self, output: StepOutput) -> None:
        for reporter in self._glancing:
            if reporter.wants_step():
                reporter.on_step_end(self._trainer, output.values())
        if self._step_end:
            values = output.values()
            for hook in self._step_end:
                hook(values)

    def on_step_log(self, point: Mapping[str, float]) -> None:
        for hook in self._step_log:
            hook(point)

    def on_evaluate(self, row: dict[str, float]) -> None:
        for hook in self._evaluate:
            hook(row)

    def on_epoch_end(self, row: Mapping[str, float]) -> None:
        for hook in self._epoch_end:
            hook(row)

    def on_train_end(self, error: BaseException | None) -> None:
        """Each hook runs even if an earlier one raises."""
        try:
            _call_all(self._train_end, error)
        except BaseException:
            _call_all(self._reporters_end, error)
            raise
        with self._comm.long_task() if error is None else nullcontext():  # Logs may be uploaded.
            _call_all(self._reporters_end, error)


def _call_all(hooks: Sequence[Callable[..., None]], error: BaseException | None) -> None:
    with ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook, error)


def _keyed(callbacks: Iterable[Any]) -> dict[str, Any]:
    """A later run's callbacks are matched by class name, and by their order within a class."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        kind = type(callback).__name__
        earlier = sum(key.partition("#")[0] == kind for key in keyed)
        keyed[f"{kind}#{earlier}"] = callback
    return keyed


class CallbackStates:
    """The state of the callbacks that have `state_dict` and `load_state_dict`.

    Attributes:
        without_state: The user's other callbacks, by key.
    """

    def __init__(self, callbacks: Sequence[Any]) -> None:
        def has_state(callback: object) -> bool:
            return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")

        self._by_key = _keyed(filter(has_state, callbacks))
        users = (
            each for each in callbacks if type(each).__module__.partition(".")[0] != "trainlib"
        )
        self.without_state = _keyed(each for each in users if not has_state(each))

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._by_key.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, saved in state.items():
            if key in self._by_key:
                self._by_key[key].load_state_dict(saved)
            else:
                logger.info("the checkpoint has state for a callback that is absent: %s", key)
