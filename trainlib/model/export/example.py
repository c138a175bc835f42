"""The example batch of an export, at the other sizes at which it is traced and checked."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trainlib.errors import nearest
from trainlib.utils.tree import children, leaves, map_tensors

Inputs: TypeAlias = tuple[Any, ...]
DynamicAxes: TypeAlias = Mapping[str, Iterable[int]]

_TRACED_SIZE = 3  # torch would take a size of 1 for a constant.


class Axis(NamedTuple):
    """One axis of the input tensor that has this flat name."""

    tensor: str
    number: int


Lengths: TypeAlias = Mapping[Axis, int]


class Example:
    """The tensors that `forward` takes, and which of their axes may have any length.

    Attributes:
        batch_axes: The first axis of each tensor that is as long as the first tensor.
        free_axes: The others that the user has named.
    """

    def __init__(self, arguments: Mapping[str, Any], dynamic_axes: DynamicAxes | None) -> None:
        self.names, self.inputs = list(arguments), tuple(arguments.values())
        self.tensors = named_tensors(arguments)
        lengths = {name: len(tensor) for name, tensor in self.tensors.items() if tensor.ndim}
        self.batch_size = next(iter(lengths.values()), None)
        self.batch_axes = [Axis(name, 0) for name, n in lengths.items() if n == self.batch_size]
        named = dict.fromkeys(self._named_axes({} if dynamic_axes is None else dynamic_axes))
        self.free_axes = [axis for axis in named if axis not in self.batch_axes]
        if 0 in map(self.length, self.batch_axes + self.free_axes):
            raise ValueError("the example batch is empty; export needs at least one item")

    def _named_axes(self, given: DynamicAxes) -> Iterator[Axis]:
        if not isinstance(given, Mapping) or not all(
            isinstance(each, Iterable) for each in given.values()
        ):
            raise TypeError(f'dynamic_axes must be like {{"inputs": [1]}}, not {given!r}')
        for name, numbers in given.items():
            if name not in self.tensors:
                raise ValueError(
                    f"dynamic_axes names {name!r}, which is no tensor that forward takes; "
                    f"{nearest(name, self.tensors)}"
                )
            rank = self.tensors[name].ndim
            for number in numbers:
                if not isinstance(number, Integral) or not -rank <= number < rank:
                    raise ValueError(
                        f"dynamic_axes names axis {number!r} of {name!r}, whose shape is "
                        f"{list(self.tensors[name].shape)}"
                    )
                yield Axis(name, number % rank)

    def length(self, axis: Axis) -> int:
        return self.tensors[axis.tensor].shape[axis.number]

    def traced(self) -> Inputs:
        lengths = {axis: max(self.length(axis), _TRACED_SIZE) for axis in self.free_axes}
        return self.resized(lengths | dict.fromkeys(self.batch_axes, _TRACED_SIZE))

    def resized(self, lengths: Lengths) -> Inputs:
        """Return new tensors: one tensor passed for two inputs would be traced as one input."""
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        for axis, length in lengths.items():
            repeated = torch.arange(length) % self.length(axis)
            tensors[axis.tensor] = tensors[axis.tensor].index_select(axis.number, repeated)
        return tuple(filled(self.inputs, (tensor.contiguous() for tensor in tensors.values())))

    def variations(self, sizes: Sequence[int]) -> list[Lengths]:
        """Give the batch each of the `sizes`, and then the free axes those and some more.

        Only `forward` knows which axes belong together, as those of tokens and their mask do. So
        each changes alone, with all of its length, and with all others.
        """
        found: list[Lengths] = [dict.fromkeys(self.batch_axes, size) for size in sizes]
        for axis in self.free_axes:
            own = self.length(axis)
            alike = [each for each in self.free_axes if self.length(each) == own]
            for group in ([axis], alike, self.free_axes):
                for length in (*sizes, own + 1, 2 * own):
                    lengths = {each: self.length(each) + length - own for each in group}
                    if lengths not in found and min(lengths.values()) > 0:
                        found.append(lengths)
        return found

    def count_values(self, lengths: Lengths) -> int:
        return sum(
            math.prod(lengths.get(Axis(name, at), own) for at, own in enumerate(tensor.shape))
            for name, tensor in self.tensors.items()
        )

    def describe(self, lengths: Lengths) -> str:
        """Return words for a message, such as "a batch of 5"."""
        free = [(axis, n) for axis, n in lengths.items() if axis in self.free_axes]
        parts = [f"a length of {n} on axis {axis.number} of {axis.tensor!r}" for axis, n in free]
        return " and ".join(parts) or f"a batch of {next(iter(lengths.values()), self.batch_size)}"


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def filled(like: Any, tensors: Iterable[Any]) -> Any:
    """Return `like` with these in the places of its tensors."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), like)


def named_tensors(contents: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Give each a flat name: `inputs`, or `inputs_0` and `inputs_mask` where they nest."""
    found: dict[str, Tensor] = {}
    for key, value in contents.items():
        name, inner = f"{prefix}{key}", children(value)
        named = {name: value} if inner is None else named_tensors(inner, f"{name}_")
        for name, leaf in named.items():
            while name in found:  # An argument may be named as another's part is.
                name += "_"
            found[name] = leaf
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, Tensor)}
