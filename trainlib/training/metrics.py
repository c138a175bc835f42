"""Metrics over a pass: weighted means, `Pooled` values and torchmetrics objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from trainlib import torch_compat
from trainlib.checkpoint.schema import MetricObjectState, MetricsState, ValueSource
from trainlib.distributed.comm import Communicator
from trainlib.errors import logger
from trainlib.estimator import Pooled
from trainlib.plain import InMemory
from trainlib.tree import flattened, join, map_tensors, to_cpu

Term: TypeAlias = tuple[str, float]
"""The name of a mean, and the weight that one value has in it."""
Scalars: TypeAlias = list[float] | Tensor
"""A few numbers: on the host, or in a vector that may be on the device."""

_MOST_UNREAD = 1024
_SOURCE_WORDS = {
    "loss": "a loss",
    "trainer": "the trainer",
    "record": "record",
    "metrics": "metrics",
}


class MetricAccumulator:
    """Collects the values of one pass over some data, and computes their results over all ranks.

    Tensors wait on the device and are read in bulk. A torchmetrics object keeps its own state.

    Attributes:
        values: Results that are final as they stand, such as the latest learning rate.
        modes: For computed results, "min" or "max" where a metric object says which is better.
    """

    def __init__(self, estimator: nn.Module, comm: Communicator) -> None:
        self._estimator = estimator
        self._comm = comm
        self._pooled_functions: dict[str, Callable[..., Any]] = {}
        self._objects: dict[str, Any] = {}
        self.modes: dict[str, str] = {}
        self._in_use: set[str] = set()  # The objects that hold a part of this pass right now.
        self.clear()

    def clear(self) -> None:
        while self._in_use:
            self._objects[self._in_use.pop()].reset()
        self._sources: dict[str, ValueSource] = {}
        self._unread: list[tuple[Sequence[Term], Scalars]] = []
        self._sums: dict[str, tuple[float, float]] = {}
        self._pooled: dict[str, list[Any]] = {}
        self._parts: dict[str, list[dict[str, Any]]] = {}  # States that are not in their objects.
        self.values: dict[str, float] = {}

    # Adding.

    def reserve(self, name: str, source: ValueSource) -> None:
        """Refuse a name that another source uses."""
        if self._sources.setdefault(name, source) != source:
            first, second = _SOURCE_WORDS[self._sources[name]], _SOURCE_WORDS[source]
            raise ValueError(f"{name!r} is a name from both {first} and {second}; rename one")

    def add(self, values: Iterable[tuple[str, Any]], weight: float, source: ValueSource) -> None:
        """Add one batch's values, of any kind."""
        for name, value in values:
            if isinstance(value, Mapping):
                self.add(((f"{name}_{key}", each) for key, each in value.items()), weight, source)
                continue
            self.reserve(name, source)
            if isinstance(value, Pooled):
                self._pooled_functions[name] = value.fn
                self._pooled.setdefault(name, []).append(to_cpu(value.tensors))
            elif is_metric_object(value):
                self._objects[name] = value
                self._in_use.add(name)
            elif weight:
                self.add_scalars([(name, weight)], _as_vector(name, value))

    def add_scalars(self, terms: Sequence[Term], numbers: Scalars) -> None:
        """Add one number to each of the reserved `terms`. A tensor must not change afterwards."""
        self._unread.append((terms, numbers))
        if len(self._unread) >= _MOST_UNREAD:
            self._sum_unread()

    def _sum_unread(self) -> None:
        by_kind: dict[Any, list[Tensor]] = {}
        for _, numbers in self._unread:
            if not isinstance(numbers, list):
                by_kind.setdefault((numbers.device, numbers.dtype), []).append(numbers)
        read = {kind: iter(torch.cat(vectors).tolist()) for kind, vectors in by_kind.items()}
        # Added one by one in double precision, so that when they are read makes no difference.
        for terms, numbers in self._unread:
            on_host = numbers if isinstance(numbers, list) else read[numbers.device, numbers.dtype]
            for (name, weight), number in zip(terms, on_host, strict=False):
                total, total_weight = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = (total + number * weight, total_weight + weight)
        self._unread.clear()

    # Sharing the torchmetrics objects with evaluations and with the user's script.

    def object_names(self) -> list[str]:
        return sorted(self._objects)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The block in which the pass goes on. Outside it the objects are reset."""
        self._fill_objects(self._objects)
        try:
            yield
        finally:
            self._empty_objects()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which another pass may use the objects."""
        emptied = self._empty_objects()
        try:
            yield
        finally:
            self._fill_objects(emptied)

    def _empty_objects(self) -> list[str]:
        names = sorted(self._in_use)
        for name in names:  # All are read before any is reset, since two may share a metric.
            self._parts.setdefault(name, []).append(metric_state(self._objects[name]))
        for name in names:
            self._objects[name].reset()
        self._in_use.clear()
        return names

    def _fill_objects(self, names: Iterable[str]) -> None:
        for name in names:
            if self._parts.get(name):
                load_metric_state(self._objects[name], [self._parts[name].pop()])
                self._in_use.add(name)

    # Results.

    def compute(self) -> dict[str, float]:
        """The results over all ranks. More values may be added afterwards."""
        state = merged(self._comm.all_gather(self._plain_state()))
        of_whole_pass = self._compute_pooled_and_objects(state)
        sources, results = state["sources"], dict[str, float]()
        for name in sorted(sources, key=lambda name: sources[name] != "loss"):
            total, weight = state["sums"].get(name, (0.0, 0.0))
            pairs = [(name, total / weight)] if weight else of_whole_pass.get(name, [])
            for key, value in pairs:
                if key in results or (key != name and key in sources):
                    raise ValueError(f"{name!r} gives {key!r}, which is taken; rename one")
                results[key] = value
        if losses := [value for name, value in results.items() if sources.get(name) == "loss"]:
            results.pop("loss", None)
            results = {"loss": sum(losses), **results}
        return {**results, **state["values"]}

    def _compute_pooled_and_objects(self, state: MetricsState) -> dict[str, Any]:
        """Each is computed once, by the lowest rank that has its function or its object."""
        names = [*state["pooled"], *state["objects"]]
        if not names:
            return {}
        known = self._comm.all_gather([*self._pooled_functions, *self._objects])
        own, modes = {}, dict[str, str]()
        for name in names:
            ranks = [rank for rank, theirs in enumerate(known) if name in theirs]
            if not ranks and not any(key.startswith(name) for key in state["values"]):
                logger.warning("%r is left out of this epoch: no step followed the resume", name)
            elif ranks[:1] == [self._comm.rank] and name in state["pooled"]:
                tensors = join(state["pooled"][name])
                own[name] = flattened(name, self._pooled_functions[name](*tensors))
            elif ranks[:1] == [self._comm.rank]:
                own[name] = self._compute_object(name, state["objects"][name]["parts"])
                modes |= _declared_modes(name, self._objects[name], dict(own[name]))
        results = {}
        for their_results, their_modes in self._comm.all_gather((own, modes)):
            results.update(their_results)
            self.modes.update(their_modes)
        return results

    def _compute_object(self, name: str, parts: list[dict[str, Any]]) -> list[tuple[str, float]]:
        metric = self._objects[name]
        before = metric_state(metric)
        try:
            load_metric_state(metric, parts)
            # Its own exchange between ranks would hang if one of them had no batch.
            with torch_compat.metrics_unsynced(metric):
                return flattened(name, metric.compute())
        finally:
            load_metric_state(metric, [before])

    # Saving.

    def _plain_state(self) -> MetricsState:
        self._sum_unread()
        parts = {name: list(each) for name, each in self._parts.items() if each}
        for name in sorted(self._in_use):
            parts.setdefault(name, []).append(metric_state(self._objects[name]))
        modules = (
            {module: name for name, module in self._estimator.named_modules()} if parts else {}
        )
        objects: dict[str, MetricObjectState] = {
            name: {"module": modules.get(self._objects.get(name)), "parts": each}
            for name, each in parts.items()
        }
        return {
            "sources": dict(self._sources),
            "sums": dict(self._sums),
            "pooled": {name: list(each) for name, each in self._pooled.items()},
            "objects": objects,
            "values": dict(self.values),
        }

    def state_dict(self) -> MetricsState:
        known = dict(self._pooled_functions), dict(self._objects)
        return {**self._plain_state(), "in_memory": InMemory(known)}

    def load_state_dict(self, state: MetricsState) -> None:
        self.clear()
        own = merged([state])
        self._sources, self._sums = own["sources"], own["sums"]
        self._pooled, self.values = own["pooled"], own["values"]
        if known := state.get("in_memory"):
            self._pooled_functions, self._objects = map(dict, known.value)
        modules = dict(self._estimator.named_modules()) if own["objects"] else {}
        for name, saved in own["objects"].items():
            self._parts[name] = saved["parts"]
            if is_metric_object(module := modules.get(saved["module"] or "")):
                self._objects[name] = module


def merged(states: Sequence[MetricsState]) -> MetricsState:
    """One state for the batches of all these. It shares no list or dict with them."""
    result: MetricsState = {"sources": {}, "sums": {}, "pooled": {}, "objects": {}, "values": {}}
    for state in states:
        result["sources"].update(state["sources"])
        result["values"].update(state["values"])
        for name, (total, weight) in state["sums"].items():
            before = result["sums"].get(name, (0.0, 0.0))
            result["sums"][name] = (before[0] + total, before[1] + weight)
        for name, tensors in state["pooled"].items():
            result["pooled"].setdefault(name, []).extend(tensors)
        for name, saved in state["objects"].items():
            own = result["objects"].setdefault(name, {"module": saved["module"], "parts": []})
            own["parts"].extend(saved["parts"])
    return result


def _as_vector(name: str, value: Any) -> Tensor:
    if isinstance(value, Real | np.bool_ | np.ndarray):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}; give a number, a one-element tensor, "
            "a torchmetrics object or Pooled"
        )
    if value.numel() != 1:
        raise ValueError(
            f"{name!r} has the shape {tuple(value.shape)}, not one element; take its mean, "
            "or use Pooled or torchmetrics for a result per class"
        )
    return value.detach().reshape(1).clone()


# The torchmetrics adapter.


def is_metric_object(value: object) -> bool:
    return isinstance(value, nn.Module) and hasattr(value, "compute") and hasattr(value, "reset")


def _declared_modes(name: str, metric: Any, columns: Iterable[str]) -> dict[str, str]:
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


def metric_state(root: nn.Module) -> dict[str, Any]:
    """A copy, on the CPU, of the state of every torchmetrics object in `root`."""
    return {
        name: {"states": to_cpu(each.metric_state), "counters": torch_compat.metric_counters(each)}
        for name, each in torch_compat.stateful_metrics(root).items()
    }


def load_metric_state(root: nn.Module, parts: Sequence[Mapping[str, Any]]) -> None:
    """Give the objects in `root` the state of all the batches that these `metric_state`s saw."""
    for name, metric in torch_compat.stateful_metrics(root).items():
        states = {
            field: _reduced([part[name]["states"][field] for part in parts], reduce, metric.device)
            for field, reduce in torch_compat.metric_reductions(metric).items()
        }
        torch_compat.set_metric_state(metric, states, parts[-1][name]["counters"])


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
