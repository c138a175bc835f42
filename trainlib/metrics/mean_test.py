"""Tell whether a number is a mean over items, from a few batches of a pass.

A mean has the same value on two batches together as on each apart. That proves little of batches
that are alike, such as the first two of sorted data. So the test takes those that lie furthest
apart: the first and the last, and those with the lowest and the highest value.
"""

import math
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainlib.distributed.comm import Communicator
from trainlib.metrics.accumulator import is_number, unnested
from trainlib.metrics.items import NotComparable, concatenated, selected
from trainlib.utils.tree import HALF_DTYPES, leaves, map_tensors, to_cpu

MOST_BYTES = 2**26
_MOST_PAIRS = 3
_REPEATS = 4
_FLOAT32 = 1e-6  # The relative rounding of a mean.
_PADDINGS = (0, -1, -100, 255)


class Sample(NamedTuple):
    """A batch, or the start of a large one, and the numbers that it has given in the pass."""

    data: Any
    items: int
    values: Mapping[str, Any]


class Samples:
    """The batches of a pass that can be evidence. Their numbers are read late, and in bulk.

    Attributes:
        count: How many were added.
        kept: All of them, until they have grown large.
    """

    def __init__(self) -> None:
        self.count = 0
        self.kept: list[Sample] = []
        self._bytes = 0

    def add(self, data: Any, items: int, values: Mapping[str, Any]) -> None:
        self.count += 1
        if (size := size_in_bytes(data)) > MOST_BYTES // 2:
            fewer = min(items, max(2, items * (MOST_BYTES // 2) // size))
            try:
                data, items = selected(data, range(fewer), items), fewer
            except NotComparable:
                return
        self.kept.append(Sample(data, items, values))
        self._bytes += size
        if self._bytes > MOST_BYTES:
            self.kept, self._bytes = self.far_apart(), 0

    def far_apart(self) -> list[Sample]:
        kept = _read(self.kept)
        return [kept[i] for i in sorted({i for pair in _pairs(kept) for i in pair})]

    def of_all_ranks(self, comm: Communicator) -> list[Sample]:
        """Those that lie far apart on any rank, since each rank may have a class of its own."""
        own = self.far_apart()
        if comm.world_size == 1:
            return own
        sent = pickle.dumps([])
        with suppress(Exception):  # A batch may hold anything.
            sent = pickle.dumps(to_cpu(own))
        return [sample for each in comm.all_gather(sent) for sample in pickle.loads(each)]


def numbers_in(values: Collection[tuple[str, Any]]) -> dict[str, Any]:
    """By name, the values that an evaluation would average and that claim to be means."""
    return {
        name: value
        for name, value in unnested(values, unwrap=False)
        if is_number(value) and math.prod(getattr(value, "shape", ())) == 1
    }


def size_in_bytes(data: Any) -> int:
    tensors = (each for each in leaves(data) if isinstance(each, Tensor))
    return sum(each.numel() * each.element_size() for each in tensors)


def as_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors, with one read for all that are on a device."""
    numbers = list(values)
    remote = [i for i, each in enumerate(values) if isinstance(each, Tensor) and not each.is_cpu]
    if remote:
        read = torch.stack([values[i].reshape(()).float() for i in remote]).tolist()
        for index, number in zip(remote, read, strict=True):
            numbers[index] = number
    return [float(each.item() if hasattr(each, "item") else each) for each in numbers]


def _read(samples: list[Sample]) -> list[Sample]:
    numbers = iter(as_floats([value for each in samples for value in each.values.values()]))
    return [each._replace(values={name: next(numbers) for name in each.values}) for each in samples]


def _pairs(samples: list[Sample], names: Collection[str] | None = None) -> list[tuple[int, int]]:
    """The first and the last, and then the extremes of each number that varies."""
    pairs = [(0, len(samples) - 1)] if samples else []
    for name in dict.fromkeys(name for each in samples for name in each.values):
        if names is None or name in names:
            values = np.array([each.values.get(name, math.nan) for each in samples])
            values = np.where(np.isnan(values), -math.inf, values)
            if values.min() < values.max():
                pairs.append((int(values.argmax()), int(values.argmin())))
    return list({frozenset(pair): pair for pair in pairs}.values())[:_MOST_PAIRS]


def _joinable(samples: list[Sample], pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Two that are padded to lengths of their own are each paired with itself, to be divided."""
    found = []
    for one, other in pairs:
        try:
            concatenated(*(selected(samples[i].data, [], samples[i].items) for i in (one, other)))
            found.append((one, other))
        except Exception:  # A batch may hold anything.
            found += [(one, one), (other, other)]
    return list(dict.fromkeys(found))


class Gap(NamedTuple):
    """A number for two sets of items: the mean of its two values, and its value on both at once."""

    apart: float
    together: float

    def describe(self, name: str) -> str:
        return (
            f"{name!r} is not a mean over items, so it cannot be averaged over batches: the same "
            f"items give {self.together:.5g} in one batch and {self.apart:.5g} in two"
        )


class Verdict(NamedTuple):
    """What a test has found.

    Attributes:
        faults: The numbers that are no means.
        cleared: Those that have varied enough for the test to tell.
        over_items: Those that are means with the items for weights, and not with those measured.
    """

    faults: dict[str, Gap]
    cleared: set[str]
    over_items: set[str]


class MeanTest(NamedTuple):
    """Compares the numbers of two batches with those of their union.

    Attributes:
        measure: From a batch and its items to its numbers and its weight.
        tolerance: The relative error that rounding may cause.
        runs_model: Whether `measure` runs the model, whose rounding may then change a prediction.
        allows_tokens: Whether a mean over what is not padding passes, whatever the weights are.
    """

    measure: Callable[[Any, int], tuple[Mapping[str, Any], float]]
    device: torch.device
    tolerance: float
    runs_model: bool
    allows_tokens: bool

    def __call__(self, samples: list[Sample], names: Collection[str]) -> Verdict:
        verdict = Verdict({}, set(), set())
        for one, other in _joinable(samples, _pairs(samples, names)):
            # These batches are not the user's, so it is no fault if the code refuses them.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                parts = self._parts(samples[one], samples[other])
                found = self._compared(parts, names)
                verdict.faults.update(self._repeatable(found.faults, parts))
                verdict.cleared.update(found.cleared, found.faults)
                verdict.over_items.update(found.over_items)
            if verdict.faults:
                break
        return verdict

    def _parts(self, one: Sample, other: Sample) -> list[Sample]:
        """Two that fit into one batch. Their sizes differ, or a mean over classes might pass."""

        def part(sample: Sample, start: int, stop: int) -> Sample:
            data = selected(sample.data, range(start, stop), sample.items)
            return Sample(map_tensors(lambda each: each.to(self.device), data), stop - start, {})

        if one is not other:
            fewer = other.items - other.items // 3 * (one.items == other.items)
            return [part(one, 0, one.items), part(other, 0, fewer)]
        if one.items < 4:  # Many models cannot take a single item.
            raise NotComparable("a batch is too small to divide")
        cut = max(2, one.items // 3)
        return [part(one, 0, cut), part(one, cut, one.items)]

    def _compared(self, parts: list[Sample], names: Collection[str]) -> Verdict:
        """Compare the numbers of the two parts with those of their union."""
        union, sizes = concatenated(parts[0].data, parts[1].data), [each.items for each in parts]
        (first, weight), (second, other_weight) = (self.measure(p.data, p.items) for p in parts)
        whole, _ = self.measure(union, sum(sizes))
        verdict = Verdict({}, set(), set())
        for name in set(names).intersection(first, second, whole):
            *values, together = as_floats([first[name], second[name], whole[name]])
            if not math.isfinite(together):
                continue
            margin = self._margin([*values, together], [weight, other_weight], whole[name])
            if abs(values[0] - values[1]) > margin:
                verdict.cleared.add(name)
            apart, by_items = _mean(values, (weight, other_weight)), _mean(values, sizes)
            # Both may lie within the margin, and only one of them is right.
            if abs(by_items - together) + _FLOAT32 * abs(together) < abs(apart - together) / 4:
                apart, margin = by_items, self._margin([*values, together], sizes, whole[name])
                verdict.over_items.add(name)
            if abs(apart - together) <= margin:
                continue
            counts = _token_counts(union, sizes[0]) if self.allows_tokens else ()
            if not any(abs(_mean(values, each) - together) <= margin for each in counts):
                verdict.faults[name] = Gap(apart, together)
        return verdict

    def _margin(self, values: list[float], weights: Sequence[float], example: Any) -> float:
        """How far a true mean may be off. `values` are those of the parts, and of the union."""
        finite = np.array(values)[np.isfinite(values)]
        scale = np.abs(finite).max()
        is_half = getattr(example, "dtype", None) in HALF_DTYPES
        margin = (3e-2 if is_half else self.tolerance) * scale + 1e-7
        for step in (1e-1, 1e-2, 1e-3, 1e-4):  # The user may have rounded them.
            if step < scale / 20 and _are_whole(finite / step, 1e-6):
                margin = max(margin, step)
                break
        total = sum(weights)
        for unit in (100, 1) if self.runs_model and total else ():  # An accuracy, in % or not.
            if scale <= unit and _are_whole(np.multiply(values, [*weights, total]) / unit, 1e-3):
                return float(max(margin, unit * (1.5 / total + 0.02) * bool(scale)))
        return float(margin)

    def _repeatable(self, gaps: dict[str, Gap], parts: list[Sample]) -> dict[str, Gap]:
        """Noise, and rounding, come out otherwise when the items are in another order."""
        for seed in range(_REPEATS):
            if not gaps:
                break
            orders = [np.random.default_rng(seed).permutation(p.items).tolist() for p in parts]
            shuffled = [
                p._replace(data=selected(p.data, order, p.items))
                for p, order in zip(parts, orders, strict=True)
            ]
            again = self._compared(shuffled[:: -1 if seed % 2 else 1], gaps).faults
            gaps = {name: gaps[name] for name in again if _are_alike(gaps[name], again[name])}
        return gaps


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    terms = [value * weight for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms) / sum(weights) if terms else math.nan


def _are_whole(values: Any, tolerance: float) -> bool:
    return bool((np.abs(values - np.round(values)) <= tolerance).all())


def _are_alike(one: Gap, other: Gap) -> bool:
    if not math.isfinite(one.apart):
        return not math.isfinite(other.apart)
    moved = abs(one.apart - other.apart) + abs(one.together - other.together)
    return moved <= abs(one.apart - one.together) / 4


def _token_counts(batch: Any, cut: int) -> Iterator[tuple[float, float]]:
    """For each way in which `batch` may mark padding, the tokens before and after item `cut`."""
    for tensor in leaves(batch):
        if not isinstance(tensor, Tensor) or not tensor.ndim or not tensor.numel():
            continue
        rows = tensor.reshape(len(tensor), -1)
        is_vector, is_whole = rows.shape[1] == 1, not tensor.is_floating_point()
        # In a vector of labels 0 is a class, and what leaves that out is a recall.
        paddings = [-100, *([-1] if (rows == 0).any() else [])] if is_vector else [*_PADDINGS]
        if is_whole and not is_vector:
            paddings += rows[:, -1].unique()[:64].tolist()
        counts = [(rows != each).sum(1) for each in paddings] + [(rows == rows).sum(1)]
        if not is_vector:
            counts += [(each - 1).clamp(min=0) for each in counts]  # The next token is predicted.
        elif is_whole and rows.min() > 0:
            counts.append(rows[:, 0])  # Lengths.
        for each in counts:
            yield float(each[:cut].sum()), float(each[cut:].sum())
