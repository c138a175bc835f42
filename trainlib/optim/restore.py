"""Carry an optimizer's saved settings and state over to one that has been built anew."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainlib.checkpoint.schema import OptimizerState
from trainlib.optim import fused
from trainlib.utils.torch_compat import uncompiled_name
from trainlib.utils.tree import leaves, map_tensors

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# How an optimizer runs is decided anew for each call; `load_state_dict` would bring the old back.
_NOT_CARRIED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def allow_adding_again(optimizer: Optimizer) -> None:
    """A hook that does not know of the resume may add its group again. The restored one stays."""
    reference = weakref.ref(optimizer)  # The optimizer holds the function below.

    def add_param_group(param_group: dict[str, Any]) -> None:
        owner, given = reference(), param_group["params"]
        assert owner is not None
        if isinstance(given, Iterator):
            param_group["params"] = given = list(given)
        wanted = {id(each) for each in leaves(given) if isinstance(each, Tensor)}
        if all(set(map(id, group["params"])) != wanted for group in owner.param_groups):
            type(owner).add_param_group(owner, param_group)

    vars(optimizer)["add_param_group"] = add_param_group


def states_by_key(saved: OptimizerState) -> dict[str, dict[str, Any]]:
    """Each parameter's saved state, such as Adam's "step", "exp_avg" and "exp_avg_sq"."""
    states, groups = saved["state_dict"]["state"], saved["state_dict"]["param_groups"]
    return {
        key: states[index]
        for keys, group in zip(saved["keys"], groups, strict=True)
        for key, index in zip(keys, group["params"], strict=True)
        if index in states
    }


def carry_groups(
    groups: list[dict[str, Any]],
    keys: list[list[str]],
    initial_groups: list[dict[str, Any]],
    saved: OptimizerState,
) -> list[float]:
    """Give each group the settings of the saved one that had its parameters.

    Returns the factor by which each group's rates were scaled.
    """
    old_number_of = {key: number for number, names in enumerate(saved["keys"]) for key in names}
    old_groups, old_initial = saved["state_dict"]["param_groups"], saved["initial_groups"]
    factors: list[float] = []
    for number, group in enumerate(groups):
        old = next((old_number_of[key] for key in keys[number] if key in old_number_of), None)
        factor = 1.0
        if number >= len(initial_groups):  # A group that a hook added follows the first one.
            factor = factors[0]
            group.update({key: group[key] * factor for key in _RATES if key in group})
        elif old is not None and old < len(old_initial):
            factor = _carry_settings(
                group, initial_groups[number], old_groups[old], old_initial[old]
            )
        factors.append(factor)
    return factors


def key_of(name: str, parameter: Tensor) -> str:
    return f"{uncompiled_name(name)}{[] if is_lazy(parameter) else list(parameter.shape)}"


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, because a scheduler writes into a rate that is a tensor."""
    pairs = ((key, value) for key, value in group.items() if key not in _NOT_CARRIED)
    return {key: value.tolist() if isinstance(value, Tensor) else value for key, value in pairs}


def keep_in_group(group: dict[str, Any], keep: Sequence[bool]) -> None:
    for key in ("params", "param_names"):
        if key in group:
            group[key][:] = [each for each, kept in zip(group[key], keep, strict=True) if kept]


def _carry_settings(
    group: dict[str, Any],
    initial: Mapping[str, Any],
    old_group: Mapping[str, Any],
    old_initial: Mapping[str, Any],
) -> float:
    """Keep what training has changed in a group, except where its author has changed it since.

    Rates are scaled as the author has scaled `lr`, and that factor is returned.
    """
    factor: float | None = initial["lr"] / old_initial["lr"] if old_initial.get("lr") else None
    for key, value in old_group.items():
        if key in _RATES:
            if factor is not None and value is not None:
                group[key] = value * factor
        elif key not in _NOT_CARRIED and initial.get(key) == old_initial.get(key):
            group[key] = value
    return 1.0 if factor is None else factor


def torch_can_load(value: object) -> bool:
    """`Optimizer.load_state_dict` rebuilds every iterable, which ruins text, arrays and deques."""
    if isinstance(value, dict):
        return all(map(torch_can_load, value.values()))
    if isinstance(value, list | tuple):
        return all(map(torch_can_load, value))
    return value is None or isinstance(value, Tensor | Number)


def finish_loading(loaded: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor) -> None:
    """Add what torch could not load, and lay each tensor out as its parameter is."""
    for name, value in saved.items():
        if isinstance(value, deque):
            items = map_tensors(lambda tensor: tensor.to(parameter.device), list(value))
            loaded[name] = deque(items, value.maxlen)
        elif not torch_can_load(value):
            loaded[name] = map_tensors(lambda tensor: tensor.to(parameter.device), value)
        elif isinstance(loaded.get(name), Tensor):
            loaded[name] = fused.with_strides_of(parameter, loaded[name])
