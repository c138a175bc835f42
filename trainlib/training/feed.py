"""From a batch as read to the estimator's arguments, on the device, with its weight."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainlib.arguments import arguments_of, overrides
from trainlib.data.stream import Batch
from trainlib.errors import check_callable
from trainlib.estimator import Estimator
from trainlib.runtime.device import Placement
from trainlib.tree import children


class Weighted(NamedTuple):
    kwargs: Mapping[str, Any]
    weight: float
    size: int | None


class Feed:
    def __init__(
        self,
        estimator: Estimator[Any],
        batch_map: Callable[..., Any] | None,
        trainer: object,
        placement: Placement,
        pin: bool = True,
    ) -> None:
        self._estimator, self._placement = estimator, placement
        self._pin = pin and placement.device.type == "cuda"
        self._map = estimator._as_kwargs if batch_map is None else _unary(batch_map, trainer)
        self.counts_items = not overrides(estimator, Estimator, "batch_weight")
        self._weight_arguments = arguments_of(estimator, "batch_weight")

    def kwargs(self, data: Any) -> dict[str, Any]:
        mapped = self._map(data)
        if not isinstance(mapped, Mapping):
            raise TypeError(
                f"the estimator takes a batch by name, but this one is a {type(mapped).__name__}; "
                'pass a batch_map that returns a mapping, such as lambda b: {"inputs": b[0]}'
            )
        return self._placement.batch(mapped, self._pin)

    def __call__(self, batch: Batch) -> Weighted:
        kwargs = self.kwargs(batch.data)
        given = None
        if not self.counts_items and batch.size != 0:
            given = self._estimator.batch_weight(**self._weight_arguments.pick(kwargs))
        if given is None:
            given = _shared_length(kwargs) if batch.size is None else batch.size
            return Weighted(kwargs, given, batch.size)
        if (isinstance(given, Tensor) and given.numel() != 1) or not 0 <= float(given) < math.inf:
            raise ValueError(f"batch_weight must give one finite number, 0 or more, not {given!r}")
        return Weighted(kwargs, float(given), batch.size)


def _unary(batch_map: Callable[..., Any], trainer: object) -> Callable[[Any], Any]:
    check_callable("batch_map", batch_map)
    try:
        signature = inspect.signature(batch_map)
    except ValueError:  # A built-in, such as dict.
        return batch_map
    for second in list(signature.parameters.values())[1:2]:
        positional = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        if positional and (second.default is second.empty or second.name == "trainer"):
            return lambda batch: batch_map(batch, trainer)
    return batch_map


def _shared_length(kwargs: Mapping[str, Any]) -> int:
    lengths = dict(_lengths(kwargs, ""))
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"cannot count the items of a batch whose fields have the lengths {lengths}; "
            "define batch_weight on the estimator"
        )
    return next(iter(lengths.values()))


def _lengths(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, Tensor | np.ndarray | list):
        if getattr(value, "ndim", 1):
            yield path, len(value)
    elif isinstance(value, tuple) and value and all(isinstance(each, str) for each in value):
        yield path, len(value)  # How torch's DataLoader batches text.
    else:
        for key, child in (children(value) or {}).items():
            yield from _lengths(child, f"{path}.{key}" if path else str(key))
