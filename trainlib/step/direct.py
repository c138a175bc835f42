"""Call a compiled graph without dynamo, in the steps after one whose guards have passed."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from trainlib.model.losses import Recorded
from trainlib.step.capture.tracing import NotCapturable


class GraphCall(NamedTuple):
    """One call of a compiled graph by dynamo, and the Python code that the graph was made from."""

    function: Callable[..., Sequence[Any]]
    code: Sequence[CodeType]
    arguments: Sequence[Any]
    outputs: Sequence[Any]


class DirectCall:
    """Repeats a call on other batches, and finds each result at the same place among its outputs.

    Attributes:
        layout: That of the batches that it can take.
    """

    def __init__(
        self,
        call: GraphCall,
        batch: list[Tensor],
        layout: list[Any],
        result: Any,
        recorded: Recorded,
    ) -> None:
        """`result` is what `traced_step` has made of the call's outputs."""
        self.layout = layout
        self._function, self._arguments = call.function, list(call.arguments)
        in_batch = {id(tensor): index for index, tensor in enumerate(batch)}
        if len(in_batch) < len(batch):
            raise NotCapturable("a batch holds a tensor twice")
        places = enumerate(map(id, call.arguments))
        self._inputs = [(place, in_batch[each]) for place, each in places if each in in_batch]
        outputs = {id(each): index for index, each in enumerate(call.outputs)}

        def place_of(value: object) -> int | None:
            if value is not None and id(value) not in outputs:
                raise NotCapturable("a result is made outside the graph")
            return None if value is None else outputs[id(value)]

        losses, _, stats = result
        self._losses = [(owner, place_of(loss)) for owner, loss in losses if loss is not None]
        self._stats = list(map(place_of, stats))
        self._recorded = [(name, place_of(value)) for name, value in recorded]

    def __call__(self, batch: list[Tensor]) -> tuple[Any, Recorded]:
        for place, index in self._inputs:
            self._arguments[place] = batch[index]
        outputs: Any = self._function(*self._arguments)
        losses = [(owner, outputs[place]) for owner, place in self._losses]
        stats = [None if place is None else outputs[place] for place in self._stats]
        return (losses, outputs, stats), [(name, outputs[place]) for name, place in self._recorded]
