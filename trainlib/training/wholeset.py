"""Take the state out of torchmetrics objects, and compute from the states of several passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.tree import flattened, map_tensors, to_cpu

State = dict[str, dict[str, Any]]


def is_metric(value: object) -> bool:
    return isinstance(value, nn.Module) and hasattr(value, "compute") and hasattr(value, "reset")


def _members(metric: Any) -> dict[str, Any]:
    """The objects that hold state: the metric, or those in a collection or wrapper."""
    return {name: each for name, each in metric.named_modules() if hasattr(each, "_reductions")}


def state_of(metric: Any) -> State:
    return {name: to_cpu(member.metric_state) for name, member in _members(metric).items()}


def computed(name: str, metric: Any, states: Sequence[State]) -> list[tuple[str, float]]:
    """What `metric` gives for the union of `states`. It is left reset."""
    members = _members(metric)
    # Its own exchange between processes would hang if one of them had no batch.
    synced = {key: member._to_sync for key, member in members.items()}
    try:
        for key, member in members.items():
            _load(member, [state[key] for state in states])
            member._to_sync = False
        return flattened(name, metric.compute())
    finally:
        for key, member in members.items():
            member._to_sync = synced[key]
        metric.reset()


def _load(member: Any, states: Sequence[Mapping[str, Any]]) -> None:
    for field, reduce in member._reductions.items():
        parts = map_tensors(lambda t: t.to(member.device), [state[field] for state in states])
        if not isinstance(parts[0], Tensor):
            value: Any = [each for part in parts for each in part]
        elif len(parts) == 1:
            value = parts[0]
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":
            value = reduce(parts)
        else:
            value = torch.stack(parts) if reduce is None else reduce(torch.stack(parts))
        setattr(member, field, value)
    member._update_count, member._computed = len(states), None
