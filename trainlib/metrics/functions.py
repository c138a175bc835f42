"""Give each metric function of `Supervised` its value for the whole set."""

import math
import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.attributes.object_backup import ObjectBackup
from trainlib.distributed.comm import Communicator
from trainlib.estimator import Pooled
from trainlib.metrics.accumulator import MetricAccumulator, unnested
from trainlib.metrics.items import NotComparable, concatenated, selected
from trainlib.metrics.mean_test import (
    MOST_BYTES,
    MeanTest,
    Sample,
    Samples,
    Verdict,
    as_floats,
    numbers_in,
    size_in_bytes,
)
from trainlib.utils.tree import leaves, map_tensors, private_copy, to_cpu

_MOST_BYTES_IN_DOUBT = 2**30
_SMALL_SET = 2**18  # In bytes.


class FunctionResult(NamedTuple):
    """What a metric function has made of one batch. The evaluation may call it on other items.

    Attributes:
        value: Its result, or the exception that it has raised.
    """

    arguments: tuple[Any, Any]
    value: Any


class MetricFunction:
    """One function in one pass. It is averaged if it is a mean over items, and pooled otherwise.

    That is known only at the end, so its arguments are kept while they are small. If they grow
    large, the batches so far must decide: the outputs of a mean may be too large to keep.
    """

    def __init__(self, name: str, function: Callable[..., Any], device: torch.device) -> None:
        self._name, self._function, self._device = name, function, device
        self._samples = Samples()
        self._arguments: list[tuple[Any, Any]] | None = []  # None once it is taken for a mean.
        self._shapes: set[tuple[Any, ...]] = set()
        self._bytes, self._next_test = 0, float(MOST_BYTES)
        self._columns: set[str] = set()
        self._error: Exception | None = None

    def add(self, result: FunctionResult, weight: float, metrics: MetricAccumulator) -> None:
        numbers = {}
        if isinstance(result.value, Exception):
            if self._arguments is None:
                raise result.value
            self._error, self._next_test = result.value, math.inf
        else:
            values = [(self._name, result.value)]
            metrics.add(values, weight, "metrics")
            self._columns.update(name for name, _ in unnested(values))
            if not (numbers := numbers_in(values)):
                return  # The function has said itself how its batches are to be joined.
        arguments, tensors = result.arguments, _tensors(result.arguments)
        self._shapes.add(tuple(each.shape[1:] for each in tensors if not each.is_nested))
        self._bytes += size_in_bytes(arguments)
        if self._bytes <= MOST_BYTES:
            arguments = private_copy(arguments)  # A loader may use its memory again.
        self._samples.add(arguments, _rows(arguments), numbers)
        if self._bytes > self._next_test:
            self._decide_early()
        if self._arguments is not None:
            self._arguments.append(arguments if self._bytes <= MOST_BYTES else to_cpu(arguments))

    def _decide_early(self) -> None:
        verdict = self._test(self._samples.far_apart(), allows_tokens=True)
        self._next_test = math.inf if verdict.faults else 2 * self._bytes
        if not verdict.faults and (verdict.cleared or self._bytes > _MOST_BYTES_IN_DOUBT):
            self._arguments, self._next_test = None, math.inf

    def finish(self, metrics: MetricAccumulator, comm: Communicator) -> None:
        """If it is no mean, replace its sums in `metrics` by a `Pooled`. All ranks take part."""
        if comm.world_size == 1 and self._agrees_with_whole():
            return
        own = self._samples.count, self._arguments is not None, self._shapes, bool(self._error)
        counts, have_all, shapes, have_failed = zip(*comm.all_gather(own), strict=True)
        samples = self._samples.of_all_ranks(comm)
        can_pool = all(have_all) and len(set().union(*shapes)) <= 1 and _has_items(samples)
        is_finite = all(math.isfinite(v) for each in samples for v in each.values.values())
        verdict = Verdict({}, set(), set())
        if sum(counts) < 2 and is_finite and not any(have_failed):
            return
        if not can_pool or (is_finite and not any(have_failed)):
            verdict = comm.on_main(lambda: self._test(samples, allows_tokens=not can_pool))
        if can_pool and (verdict.faults or not verdict.cleared):
            self._pool(metrics)
        elif self._error is not None:
            raise self._error
        elif verdict.faults:
            name, gap = min(verdict.faults.items())
            why = "differ in shape" if all(have_all) else "were too large to keep until that showed"
            raise ValueError(
                f"{gap.describe(name)}, and its outputs {why}. Let it return Pooled(function, "
                "*tensors), or give a torchmetrics object. If it is meant to depend on its batch, "
                "let it return BatchMean(value)"
            )

    def _agrees_with_whole(self) -> bool:
        """Whether the batches' mean is the value of the whole set, if that is small."""
        samples = self._samples.kept
        is_whole = len(samples) == len(self._arguments or ()) > 1 and len(self._shapes) == 1
        if self._error is not None or self._bytes > _SMALL_SET or not is_whole:
            return False
        objects, counts = ObjectBackup(self._function), [each.items for each in samples]
        try:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                whole = self._function(*reduce(concatenated, (each.data for each in samples)))
                numbers = numbers_in([(self._name, whole)])
                for name in samples[0].values:
                    values = [each.values[name] for each in samples]
                    *parts, value = as_floats([*values, numbers[name]])
                    mean = sum(map(operator.mul, parts, counts)) / sum(counts)
                    if not math.isclose(mean, value, rel_tol=1e-6):
                        return False
                return True
        finally:
            objects.restore()
        return False

    def _pool(self, metrics: MetricAccumulator) -> None:
        function = self._function
        if self._bytes <= MOST_BYTES:  # It may use tensors of its own that are on the device.
            function = partial(_on_device, function, self._device)
        metrics.forget(self._columns)
        for arguments in self._arguments or ():
            metrics.add([(self._name, Pooled(function, *arguments))], 1, "metrics")

    def _test(self, samples: list[Sample], allows_tokens: bool) -> Verdict:
        def measure(arguments: Any, items: int) -> tuple[dict[str, Any], float]:
            try:
                return numbers_in([(self._name, self._function(*private_copy(arguments)))]), items
            finally:
                objects.restore()

        objects = ObjectBackup(self._function)
        names = {name for each in samples for name in each.values}
        return MeanTest(measure, self._device, 1e-4, False, allows_tokens)(samples, names)


def _on_device(function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    return function(*map_tensors(lambda each: each.to(device), arguments))


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in leaves(value) if isinstance(each, Tensor) and each.ndim]


def _rows(arguments: tuple[Any, Any]) -> int:
    """Count the labels, and not the batch's items: graphs may have a row for each node."""
    labels = arguments[1]
    if isinstance(labels, list):
        return len(labels)
    return next((each.size(0) for each in _tensors(arguments[::-1])), 0)


def _has_items(samples: list[Sample]) -> bool:
    """Whether the output and the labels have an entry for each item, and so can be joined."""
    try:
        for sample in samples[:1]:
            selected(sample.data, [], sample.items)
    except NotComparable:
        return False
    return bool(samples)
