"""Warn of methods that another trainer would call, and that trainlib never will."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from torch import nn

from trainlib.callback import Callback
from trainlib.errors import logger, nearest
from trainlib.estimator import Estimator

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_CALLBACK_NAMES = {
    **dict.fromkeys(("on_fit_start", "on_train_begin"), "on_train_start"),
    **dict.fromkeys(("on_before_optimizer_step", "on_after_backward"), "on_gradients"),
    **dict.fromkeys(("on_train_batch_end", "on_batch_end"), "on_step_end"),
    **dict.fromkeys(("on_validation_end", "on_validation_epoch_end"), "on_evaluate"),
    "on_log": "on_step_log",
    "on_train_epoch_end": "on_epoch_end",
    **dict.fromkeys(("on_fit_end", "on_exception"), "on_train_end"),
    "on_save_checkpoint": "state_dict",
    "on_load_checkpoint": "load_state_dict",
}
_ESTIMATOR_NAMES = {
    **{name: f"a callback's {name}" for name in _HOOKS},
    **{name: f"a callback's {ours}" for name, ours in _CALLBACK_NAMES.items()},
    "configure_optimizers": "optimizers",
    **dict.fromkeys(("training_step", "train_step"), "loss"),
    **dict.fromkeys(("validation_step", "test_step"), "metrics"),
    "predict_step": "forward",
    "on_train_epoch_end": "epoch_step",
}


def warn_of_foreign_names(estimator: Estimator[Any], callbacks: Sequence[Callback]) -> None:
    _warn(estimator, Estimator, _ESTIMATOR_NAMES, callers=[estimator, *callbacks])
    for callback in callbacks:
        _warn(callback, Callback, _CALLBACK_NAMES, callers=[callback])


def _warn(owner: object, base: type, ours: Mapping[str, str], callers: Sequence[object]) -> None:
    # A method that the user's own code calls, as `loss` may call `training_step`, is in use.
    used = {
        name
        for caller in callers
        for method in _methods(caller).values()
        for name in _names_in(method.__code__)
    }
    for name in _methods(owner):
        if hasattr(base, name) or name in used:
            continue
        if name in ours:
            advice = f"trainlib's name for it is {ours[name]}"
        elif name.startswith("on_") and base is Callback:
            advice = nearest(name, _HOOKS)
        else:
            continue
        logger.warning("%s.%s is never called; %s", type(owner).__name__, name, advice)


def _methods(owner: object) -> dict[str, Any]:
    classes = [each for each in reversed(type(owner).__mro__) if each not in nn.Module.__mro__]
    members = {name: each for kind in classes for name, each in vars(kind).items()}
    unwrapped = {name: inspect.unwrap(each) for name, each in members.items() if callable(each)}
    return {name: each for name, each in unwrapped.items() if inspect.isfunction(each)}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
