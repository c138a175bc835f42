"""Objects with `compute` and `reset`: copying their state, and merging it for torchmetrics'."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.estimator import is_metric_object
from trainlib.utils import torch_compat
from trainlib.utils.plain import to_plain
from trainlib.utils.tree import children, flattened, map_tensors, private_copy, to_cpu

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def can_merge(metric: object) -> bool:
    """Whether its states over different batches can be joined. Only torchmetrics says how."""
    return isinstance(metric, nn.Module) and bool(torch_compat.stateful_metrics(metric))


def metric_objects_in(root: nn.Module) -> list[Any]:
    """The metric objects among a module's submodules and their attributes."""
    found = (each for module in root.modules() for each in (module, *vars(module).values()))
    return [each for each in found if each is not root and is_metric_object(each)]


def named_metric_objects(root: nn.Module) -> dict[str, Any]:
    """By their paths, the same and those in the attributes that are lists or dicts."""
    found: dict[str, Any] = dict(root.named_modules())
    for path, module in list(found.items()):
        for name in vars(module).keys() - _MODULE_INTERNALS:
            value, own_path = vars(module)[name], f"{path}.{name}".lstrip(".")
            inner = children(value) if isinstance(value, dict | list | tuple) else None
            found |= {own_path: value} | {f"{own_path}.{k}": v for k, v in (inner or {}).items()}
    return {path: each for path, each in found.items() if path and is_metric_object(each)}


@contextmanager
def metric_objects_kept(root: nn.Module) -> Iterator[list[Any]]:
    """Gives a module's metric objects, and undoes what the block does to them."""
    before = [(each, quick_metric_state(each)) for each in metric_objects_in(root)]
    try:
        yield [each for each, _ in before]
    finally:
        for metric, state in before:
            load_metric_state(metric, [state])


def declared_modes(name: str, metric: Any, columns: Iterable[str]) -> dict[str, str]:
    """By `higher_is_better`, the modes of the columns that an object or a collection gives."""
    members = {name: metric}
    if isinstance(metric, nn.ModuleDict):
        members = {f"{name}_{key}": member for key, member in metric.items()}
    modes = {}
    for prefix in sorted(members, key=len):  # "f1_macro" has the last word, after "f1".
        is_higher = getattr(members[prefix], "higher_is_better", None)
        for column in columns:
            if column == prefix or column.startswith(f"{prefix}_"):
                modes[column] = is_higher
    return {key: "max" if each else "min" for key, each in modes.items() if each is not None}


def computed(name: str, metric: Any, parts: Sequence[Mapping[str, Any]]) -> list[tuple[str, float]]:
    """The columns that `metric` gives for the batches of these states. It is left as it was."""
    before = quick_metric_state(metric)
    try:
        load_metric_state(metric, parts)
        if not can_merge(metric):
            return flattened(name, metric.compute())
        # Its own exchange between ranks would hang if one of them had no batch.
        with torch_compat.metrics_unsynced(metric):
            return flattened(name, metric.compute())
    finally:
        load_metric_state(metric, [before])


def computed_empty(name: str, metric: Any) -> list[tuple[str, float]] | None:
    """What `metric` gives after a reset, or None if it raises. It is left as it was."""
    before = quick_metric_state(metric)
    try:
        metric.reset()
        return flattened(name, metric.compute())
    except Exception:
        return None
    finally:
        load_metric_state(metric, [before])


def metric_state(metric: Any) -> dict[str, Any]:
    """A copy of the state that can be saved, and that shares nothing with the object."""
    if can_merge(metric):
        return _declared_state(metric, to_cpu)
    return {
        path: {name: private_copy(each) for name, each in attributes.items() if _is_plain(each)}
        for path, attributes in _attributes(metric).items()
    }


def quick_metric_state(metric: Any) -> dict[str, Any]:
    """A copy that is cheap enough for every step. It stays on the device, and shares list items."""
    if can_merge(metric):
        return _declared_state(metric, _shallow_copies)
    return {path: _shallow_copies(attributes) for path, attributes in _attributes(metric).items()}


def load_metric_state(metric: Any, parts: Sequence[Mapping[str, Any]]) -> None:
    """Give it the state of all the batches that these states saw, or else that of the last."""
    if can_merge(metric):
        for name, each in torch_compat.stateful_metrics(metric).items():
            states = {
                field: _reduced(
                    [part[name]["states"][field] for part in parts], reduce, each.device
                )
                for field, reduce in torch_compat.metric_reductions(each).items()
            }
            torch_compat.set_metric_state(each, states, parts[-1][name]["counters"])
        return
    for path, holder in _holders(metric).items():
        for name, value in _shallow_copies(parts[-1].get(path, {})).items():
            now = getattr(holder, name, None)
            is_moved = isinstance(value, Tensor) and isinstance(now, Tensor) and not now.is_cpu
            setattr(holder, name, value.to(now.device) if is_moved else value)  # type: ignore[union-attr]


# torchmetrics declares its states, and how to join them.


def _declared_state(root: nn.Module, copy: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        name: {"states": copy(each.metric_state), "counters": torch_compat.metric_counters(each)}
        for name, each in torch_compat.stateful_metrics(root).items()
    }


def _reduced(values: list[Any], reduce: Callable[[Any], Any] | None, device: torch.device) -> Any:
    """Join several values of one state as torchmetrics joins those of several ranks."""
    values = map_tensors(lambda tensor: tensor.to(device, copy=True), values)
    if not isinstance(values[0], Tensor):
        return [each for value in values for each in value]
    if len(values) == 1:
        return values[0]
    if reduce is None:
        return torch.stack(values)
    return reduce(
        values if getattr(reduce, "__name__", "") == "dim_zero_cat" else torch.stack(values)
    )


# The state of any other object is its attributes, and those of the helpers that it can reset.


def _holders(metric: Any, path: str = "", outer: tuple[int, ...] = ()) -> dict[str, Any]:
    found = {path: metric}
    inner = dict(metric.named_children()) if isinstance(metric, nn.Module) else {}
    for name, value in (getattr(metric, "__dict__", {}) | inner).items():
        if hasattr(value, "reset") and not isinstance(value, type) and id(value) not in outer:
            found |= _holders(value, f"{path}.{name}", (*outer, id(metric)))
    return found


def _attributes(metric: Any) -> dict[str, dict[str, Any]]:
    result = {}
    for path, holder in _holders(metric).items():
        result[path] = own = dict(getattr(holder, "__dict__", {}))
        if isinstance(holder, nn.Module):
            result[path] = {
                name: each for name, each in own.items() if name not in _MODULE_INTERNALS
            }
            result[path].update(holder.named_buffers(recurse=False))
    return result


def _shallow_copies(values: Mapping[str, Any]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return value.copy() if hasattr(value, "copy") and hasattr(value, "__len__") else value

    return {name: copied(value) for name, value in values.items()}


def _is_plain(value: object) -> bool:
    try:
        to_plain(value)
    except (TypeError, ValueError):
        return False
    return True
