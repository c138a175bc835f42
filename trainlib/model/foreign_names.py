"""Refuse methods that another trainer would call, and whose work would be left undone here."""

import inspect
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from types import CodeType
from typing import Any

from trainlib.callback import Callback
from trainlib.errors import nearest
from trainlib.estimator import Estimator

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_CALLBACK_NAMES = {
    **{name: name for name in _HOOKS},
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
    **dict.fromkeys(("configure_optimizers", "configure_optimizer", "optimizer"), "optimizers"),
    **dict.fromkeys(("configure_schedulers", "configure_scheduler", "scheduler"), "schedulers"),
    **dict.fromkeys(("training_step", "train_step"), "loss"),
    **dict.fromkeys(("validation_step", "test_step"), "metrics"),
    "predict_step": "forward",
    "on_train_epoch_end": "epoch_step",
}
_ANY_HOOK = re.compile(r"on_.*(train|valid|eval|test|epoch|batch|step|fit).*_(start|begin|end)$")
_REPORTING_HOOK = re.compile(r"valid|test|predict|checkpoint|exception")
_FRAMEWORKS = ("torch", "trainlib", "lightning", "pytorch_lightning")


def refuse_foreign_names(estimator: Estimator[Any], callbacks: Sequence[Callback]) -> None:
    """A method may stay if the user's own code calls it, or if trainlib's is there as well."""
    own, of_callbacks = _methods(estimator), list(map(_methods, callbacks))
    # A method that names itself, as in a call of `super()`, is not in use for that.
    everyones = [pair for methods in (own, *of_callbacks) for pair in methods.items()]
    used = {name for caller, method in everyones for name in _names(method) if name != caller}
    # A callback may hand its hook on to the estimator's method of the same name.
    handed_on = {name for methods in of_callbacks for m in methods.values() for name in _names(m)}
    serves_lightning = {"training_step", "configure_optimizers"} <= own.keys()
    for name in sorted(own.keys() - used - handed_on):
        ours, hook = _ESTIMATOR_NAMES.get(name), _CALLBACK_NAMES.get(name)
        if ours and (ours in own or ours in _names(own[name])):
            continue
        if serves_lightning and name != "configure_optimizers":
            has_callback = any(hook in methods for methods in of_callbacks)
            if has_callback or _only_reports(name, own[name]):
                continue
        if ours or hook:
            _refuse(estimator, name, f"trainlib's name for it is {ours or f'Callback.{hook}'}")
        elif _ANY_HOOK.match(name):
            _refuse(estimator, name, "hooks are epoch_step and the methods of a Callback")
    for callback, methods in zip(callbacks, of_callbacks, strict=True):
        for name in sorted(methods.keys() - used - set(_HOOKS)):
            if (hook := _CALLBACK_NAMES.get(name)) is not None:
                if hook not in methods:
                    _refuse(callback, name, f"trainlib's name for it is {hook}")
            elif _ANY_HOOK.match(name) or get_close_matches(name, _HOOKS, cutoff=0.9):
                _refuse(callback, name, nearest(name, _HOOKS))


def _refuse(owner: object, name: str, advice: str) -> None:
    raise TypeError(
        f"{type(owner).__name__}.{name} would never be called; {advice}. Rename it, call it from "
        "there, or remove it"
    )


def _only_reports(name: str, method: Any) -> bool:
    names = set(_names(method))
    logs = not method.__code__.co_names or bool(names & {"log", "log_dict", "print"})
    return logs or bool(_REPORTING_HOOK.search(name))


def _methods(owner: object) -> dict[str, Any]:
    """Those that the user has written."""
    classes = [c for c in type(owner).__mro__ if c.__module__.partition(".")[0] not in _FRAMEWORKS]
    members = {name: each for kind in reversed(classes) for name, each in vars(kind).items()}
    unwrapped = {name: inspect.unwrap(each) for name, each in members.items() if callable(each)}
    return {name: each for name, each in unwrapped.items() if inspect.isfunction(each)}


def _names(code: Any) -> Iterator[str]:
    """What a function refers to, and its strings, which may be for `getattr`."""
    code = getattr(code, "__code__", code)
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant
