"""Metrics over a pass: weighted means, `Pooled` values and metric objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.checkpoint.schema import MetricObjectState, MetricsState, Sums, ValueSource
from trainlib.distributed.comm import Communicator
from trainlib.errors import logger
from trainlib.estimator import PATH_END, BatchMean, Pooled, is_metric_object
from trainlib.metrics.nesting import column_names
from trainlib.metrics.objects import (
    can_merge,
    computed,
    computed_empty,
    declared_modes,
    load_metric_state,
    metric_state,
    named_metric_objects,
    quick_metric_state,
)
from trainlib.metrics.watch import FIELD, OUTPUT, Watch, pairs_all_items
from trainlib.utils.devices import reads_are_free
from trainlib.utils.plain import InMemory
from trainlib.utils.tree import CHECKED_DEPTH, check_nesting, flattened, join, to_cpu, widened

Term: TypeAlias = tuple[str, float | Tensor]
"""The name of a mean, and the weight that one value has in it, which may be on the device."""
Scalars: TypeAlias = list[float] | Tensor
"""A few numbers: on the host, or in a vector that may be on the device."""
Columns: TypeAlias = list[tuple[str, float]]

_MOST_UNREAD = 1024
_SOURCE_WORDS = {
    "loss": "a loss",
    "trainer": "the trainer",
    "record": "record",
    "metrics": "metrics",
}


class MetricAccumulator:
    """Collects the values of one pass over some data, and computes their results over all ranks.

    Tensors wait on the device and are read in bulk. A metric object keeps its own state.

    Attributes:
        values: Results that are final as they stand, such as the latest learning rate.
        modes: For computed results, "min" or "max" where a metric object says which is better.
        recent: If it is not None, each mean's sums go here too. `clear` leaves them.
    """

    def __init__(self, estimator: nn.Module, comm: Communicator) -> None:
        self._estimator = estimator
        self._comm = comm
        self._pooled_functions: dict[str, Callable[..., Any]] = {}
        self._objects: dict[str, Any] = {}
        self.modes: dict[str, str] = {}
        self.over_whole_pass: set[str] = set()  # Results that claim to be no mean over items.
        self.recent: Sums | None = None
        self._in_use: set[str] = set()  # The objects that hold a part of this pass right now.
        self.clear()

    def clear(self) -> None:
        while self._in_use:
            self._objects[self._in_use.pop()].reset()
        self._sources: dict[str, ValueSource] = {}
        self._unread: list[tuple[Sequence[Term], Scalars]] = []
        self._shapes: dict[str, torch.Size] = {}
        self._marks: dict[str, dict[str, Any]] = {}
        self._sums: Sums = {}
        self._pooled: dict[str, list[Any]] = {}
        self._parts: dict[str, list[dict[str, Any]]] = {}  # States that are not in their objects.
        self.values: dict[str, float] = {}

    # Adding.

    def reserve(self, name: str, source: ValueSource) -> None:
        """Refuse a name that another source uses."""
        if self._sources.setdefault(name, source) != source:
            first, second = _SOURCE_WORDS[self._sources[name]], _SOURCE_WORDS[source]
            raise ValueError(f"{name!r} is a name from both {first} and {second}; rename one")

    def add(
        self, values: Iterable[tuple[str, Any]], weight: float | Tensor, source: ValueSource
    ) -> None:
        """Add one batch's values, of any kind."""
        for name, value in unnested(values, unwrap=False):
            self.reserve(name, source)
            if isinstance(value, BatchMean):
                self.over_whole_pass.add(name)
                self.add([(name, value.value)], weight, source)
            elif isinstance(value, Pooled):
                self._pooled_functions[name] = value.fn
                self._pooled.setdefault(name, []).append(to_cpu(value.tensors))
            elif is_metric_object(value):
                self._objects[name] = value
                self._in_use.add(name)
                if self._parts.get(name) and not can_merge(value):
                    raise _cannot_resume(name)
            elif isinstance(weight, Tensor) or weight:
                self._add_numbers(name, _as_tensor(name, value), weight, source)

    def forget(self, names: Iterable[str]) -> None:
        """Drop all that was added under these names."""
        self.sum_unread()
        for name in names:
            for table in (self._sources, self._sums, self._pooled):
                table.pop(name, None)

    def _add_numbers(
        self, name: str, value: Tensor, weight: float | Tensor, source: ValueSource
    ) -> None:
        shape = value.shape if value.numel() != 1 else torch.Size()
        if shape and source != "record":
            raise ValueError(
                f"{name!r} has the shape {tuple(shape)}, not one element; take its mean, "
                "or use Pooled or torchmetrics for a result per class"
            )
        if (before := self._shapes.setdefault(name, shape)) != shape:
            raise ValueError(
                f"{name!r} had the shape {tuple(before)} and now has {tuple(shape)}; "
                "if it holds one value for each item, record its mean"
            )
        if not shape and reads_are_free(value.device):
            self.add_scalars([(name, weight)], [value.item()])
            return
        names = element_names(name, value)
        for each in names:
            self.reserve(each, source)
        self.add_scalars([(each, weight) for each in names], value.detach().flatten().clone())

    def add_scalars(self, terms: Sequence[Term], numbers: Scalars) -> None:
        """Add one number to each of the reserved `terms`. A tensor must not change afterwards."""
        self._unread.append((terms, numbers))
        if len(self._unread) >= _MOST_UNREAD:
            self.sum_unread()

    def sum_unread(self) -> None:
        by_kind: dict[Any, list[Tensor]] = {}
        for _, numbers in self._unread:
            if not isinstance(numbers, list):
                by_kind.setdefault((numbers.device, numbers.dtype), []).append(numbers)
        read = {kind: iter(torch.cat(vectors).tolist()) for kind, vectors in by_kind.items()}
        counts = [w for terms, _ in self._unread for _, w in terms if isinstance(w, Tensor)]
        weights = iter(torch.stack(counts).tolist() if counts else ())
        # Added one by one in double precision, so that when they are read makes no difference.
        targets = [self._sums] if self.recent is None else [self._sums, self.recent]
        for terms, numbers in self._unread:
            on_host = numbers if isinstance(numbers, list) else read[numbers.device, numbers.dtype]
            for (name, given), number in zip(terms, on_host, strict=False):
                weight = next(weights) if isinstance(given, Tensor) else given
                for sums in targets if weight else ():  # A mean over nothing is NaN.
                    total, total_weight = sums.get(name, (0.0, 0.0))
                    sums[name] = (total + number * weight, total_weight + weight)
        self._unread.clear()

    # Leaving out a step that is skipped. By then its `loss` has updated the metric objects.

    def mark(self) -> None:
        """Note what the metric objects hold before a step."""
        self._marks = {name: quick_metric_state(self._objects[name]) for name in self._in_use}

    def discard(self, values: Iterable[tuple[str, Any]]) -> None:
        """Instead of `add`: take the metric objects back to the latest `mark`."""
        for name, value in unnested(values):
            if name not in self._marks and is_metric_object(value):
                value.reset()
        for name, state in self._marks.items():
            load_metric_state(self._objects[name], [state])

    # Sharing the metric objects with evaluations and with the user's script.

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
        own_state = self._plain_state()
        own_columns = self._compute_unmergeable(own_state["objects"])
        states, columns = zip(*self._comm.all_gather((own_state, own_columns)), strict=True)
        state = merged(states)
        of_whole_pass = self._one_for_all_ranks(columns) | self._compute_pooled_and_objects(state)
        sources, results = state["sources"], dict[str, float]()
        for name in sorted(sources, key=lambda name: sources[name] != "loss"):
            total, weight = state["sums"].get(name, (0.0, 0.0))
            pairs = [(name, total / weight)] if weight else of_whole_pass.get(name, [])
            for key, value in pairs:
                if key in results or (key != name and key in sources):
                    raise ValueError(f"{name!r} gives {key!r}, which is taken; rename one")
                results[key] = value
        names = column_names(results, taken=sources)
        self.modes.update({names[key]: self.modes[key] for key in names.keys() & self.modes})
        self.over_whole_pass.update(names[key] for key in results if key not in state["sums"])
        results = {names[key]: value for key, value in results.items()}
        if losses := [value for name, value in results.items() if sources.get(name) == "loss"]:
            results.pop("loss", None)
            results = {"loss": sum(losses), **results}
        return {**results, **state["values"]}

    def _compute_pooled_and_objects(self, state: MetricsState) -> dict[str, Columns]:
        """Each is computed once, by the lowest rank that has its function or its object."""
        names = [*state["pooled"], *state["objects"]]
        if not names:
            return {}
        known = self._comm.all_gather([*self._pooled_functions, *self._objects])
        own, modes = {}, dict[str, str]()
        for name in names:
            ranks = [rank for rank, theirs in enumerate(known) if name in theirs]
            own_name = name.rpartition(PATH_END)[2]
            if not ranks and not any(own_name in key for key in state["values"]):
                logger.info("%r is left out of this epoch: no step followed the resume", own_name)
            elif ranks[:1] == [self._comm.rank] and name in state["pooled"]:
                tensors = widened(join(state["pooled"][name], allow_ragged=True))
                own[name] = flattened(name, _call_pooled(self._pooled_functions[name], tensors))
            elif ranks[:1] == [self._comm.rank]:
                own[name] = computed(name, self._objects[name], state["objects"][name]["parts"])
                modes |= declared_modes(name, self._objects[name], dict(own[name]))
        results = {}
        for their_results, their_modes in self._comm.all_gather((own, modes)):
            results.update(their_results)
            self.modes.update(their_modes)
        return results

    def _compute_unmergeable(self, objects: dict[str, MetricObjectState]) -> dict[str, Columns]:
        """Take out of `objects` those whose states cannot be merged, and compute them here."""
        own = {}
        for name in sorted(objects.keys() & self._objects.keys()):
            if not can_merge(metric := self._objects[name]):
                parts = objects.pop(name)["parts"]
                if len(parts) > 1:
                    raise _cannot_resume(name)
                own[name] = computed(name, metric, parts)
                self.modes.update(declared_modes(name, metric, dict(own[name])))
        return own

    def _one_for_all_ranks(self, columns: Sequence[Mapping[str, Columns]]) -> dict[str, Columns]:
        """The results of objects that cannot be merged. Their `compute` must join the ranks."""
        results = {}
        for name in dict.fromkeys(name for own in columns for name in own):
            found = [own[name] for own in columns if name in own]
            results[name] = found[0]
            if len(found) == len(columns) > 1 and len(set(map(repr, found))) == 1:
                # That may be chance. If it is not, they agree even when one rank has seen nothing.
                metric = self._objects[name]
                if self._comm.is_main:
                    again: Columns | None = computed_empty(name, metric)
                else:
                    again = computed(name, metric, self._plain_state()["objects"][name]["parts"])
                found = self._comm.all_gather(again)  # type: ignore[arg-type]
            if len(set(map(repr, found))) > 1:
                raise ValueError(
                    f"each process has its own {name.rpartition(PATH_END)[2]!r}, and trainlib "
                    "cannot know how to join them; use Pooled, derive the object from "
                    "torchmetrics.Metric, or let its compute all-reduce its state"
                )
        return results

    # Saving.

    def _plain_state(self) -> MetricsState:
        self.sum_unread()
        parts = {name: list(each) for name, each in self._parts.items() if each}
        for name in sorted(self._in_use):
            parts.setdefault(name, []).append(metric_state(self._objects[name]))
        known = named_metric_objects(self._estimator) if parts else {}
        paths = {id(each): path for path, each in reversed(known.items())}
        objects: dict[str, MetricObjectState] = {
            name: {"module": paths.get(id(self._objects.get(name)), ""), "parts": each}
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
        found = named_metric_objects(self._estimator) if own["objects"] else {}
        for name, saved in own["objects"].items():
            self._parts[name] = saved["parts"]
            if saved["module"] in found:
                self._objects[name] = found[saved["module"]]
            elif name not in self._objects and (moved := _moved_into(found, name, saved)):
                self._objects[name] = moved[0]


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


def _call_pooled(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    pairs = [(a, b) for a in tensors for b in tensors if pairs_all_items(a, b)]
    if not pairs:
        return function(*tensors)
    watch = Watch()
    watch.mark(tensors, FIELD)
    watch.mark(pairs[0][0], OUTPUT)
    return watch.call(function, *tensors)


def _moved_into(found: Mapping[str, Any], name: str, saved: MetricObjectState) -> list[Any]:
    """The object for a state that has no path, if it cannot be merged in later.

    The user may have put it under its own name since. Earlier releases saved None for a plain
    attribute, which is then the only one of its kind.
    """
    own = {path: each for path, each in found.items() if not can_merge(each)}
    if name in own:
        return [own[name]]
    return [*own.values()] if saved["module"] is None and len(own) == 1 else []


def _cannot_resume(name: str) -> ValueError:
    name = name.rpartition(PATH_END)[2]
    return ValueError(
        f"the metric object {name!r} cannot go on from where this epoch was interrupted; keep it "
        f"in the estimator's attribute {name!r}, and resume with as many processes as before"
    )


def unnested(
    values: Iterable[tuple[str, Any]], unwrap: bool = True, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """The entries of mappings and lists as values of their own, named `name_key` or `name_0`.

    With `unwrap`, a `BatchMean` gives its value.
    """
    for name, value in values:
        if isinstance(value, Tensor) or not isinstance(value, Mapping | list | tuple | BatchMean):
            yield name, value
        elif isinstance(value, BatchMean):
            yield from unnested([(name, value.value)]) if unwrap else [(name, value)]
        else:
            if depth == CHECKED_DEPTH:
                check_nesting(value, "a metric")
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from unnested(
                ((f"{name}_{key}", each) for key, each in entries), unwrap, depth + 1
            )


def is_number(value: object) -> bool:
    """Whether it is a number, or an array or tensor of them."""
    return isinstance(value, Tensor | Real | np.bool_ | np.ndarray)


def element_names(name: str, value: Tensor) -> list[str]:
    if value.numel() == 1:
        return [name]
    return ["_".join(map(str, (name, *index))) for index in np.ndindex(*value.shape)]


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not is_number(value):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}; give a number, a one-element tensor, "
            "a torchmetrics object or Pooled"
        )
    return torch.tensor(value, dtype=torch.float64, device="cpu")
