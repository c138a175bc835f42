"""The outputs of `forward` for a batch, or for all of some data."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.data.dataset import DatasetView
from trainlib.data.inputs import DataInput
from trainlib.data.loader import Batch
from trainlib.distributed.comm import Communicator
from trainlib.rng import CPU
from trainlib.training.batches import BatchPreparer
from trainlib.training.counting import ItemCounter, fields
from trainlib.training.joining import Layout, join_outputs
from trainlib.training.losses import EstimatorCaller
from trainlib.training.objects import ObjectMover
from trainlib.training.output_rows import OutputRows
from trainlib.tree import leaves


class Predictor:
    """Runs `forward` on batches. Use it inside `evaluating`."""

    def __init__(self, caller: EstimatorCaller, prepare: BatchPreparer, comm: Communicator) -> None:
        self._caller = caller
        self._prepare = prepare
        self._comm = comm
        self._counter = ItemCounter(warns=False)
        self._modules = {id(module): module for module in caller.estimator.modules()}
        self._rnns = [each for each in self._modules.values() if isinstance(each, nn.RNNBase)]

    def output(self, data: Any) -> Any:
        """`forward`'s output for one batch, on the CPU and no longer in autocast's dtype."""
        return self._on_cpu(self._caller.call("forward", self._prepare.kwargs(data)), {})

    def predict(self, batches: Iterable[Batch], given: DataInput) -> Any:
        """`batches` are this rank's of the data `given`."""
        rows = None  # Outputs that go to other ranks are copied in any case.
        if self._comm.world_size == 1:
            items = len(given.data) if isinstance(given.data, DatasetView) else None
            rows = OutputRows(items, length_hint(given.data), self._caller.precision.dtype)
        outputs: list[Any] = []
        layouts: list[Layout] = []
        for batch in batches:
            output, layout = self._output_and_layout(batch, rows)
            outputs.append(output)
            layouts.append(layout)
        of_each_rank = self._comm.all_gather((outputs, layouts))
        outputs, layouts = (list(chain(*each)) for each in zip(*of_each_rank, strict=True))
        if not outputs:
            raise ValueError("the data gave no batch")
        return join_outputs(outputs, layouts)

    def _on_cpu(self, output: Any, places: Mapping[int, Tensor]) -> Any:
        """A copy that shares no tensor with the graph, the model or the batch."""

        def is_leaf(value: Any) -> bool:
            return isinstance(value, Tensor) or id(value) in self._modules

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):  # The output refers to the model, which stays.
                return leaf
            if id(leaf) in places:
                return places[id(leaf)].copy_(leaf)
            tensor = leaf.detach().to("cpu", copy=True)
            return tensor.float() if tensor.dtype is self._caller.precision.dtype else tensor

        return move(output) if type(output) is Tensor else ObjectMover(is_leaf, move, CPU)(output)

    def _output_and_layout(self, batch: Batch, rows: OutputRows | None) -> tuple[Any, Layout]:
        kwargs = self._prepare.kwargs(batch.data)
        items = batch.size or self._counter.count(kwargs, batch.data, batch.sampled)
        output, results = self._forward(kwargs)
        if rows and type(output) is Tensor:  # The usual case, which needs no walk.
            place = rows.place(output, items)
            copied = self._on_cpu(output, {}) if place is None else place.copy_(output)
        else:
            copied = self._on_cpu(output, rows.places_for(output, items) if rows else {})
        if batch.size is None:
            if results and batch.sampled is None:
                items = _items_seen_by_rnn(kwargs, results) or items
            results += _time_first_inputs(kwargs, items)
        results = results and [each for each in results if each.size(1) == items]
        if not results:
            return copied, _items_first(items)
        pairs = zip(leaves(output), leaves(copied), strict=False)
        return copied, Layout(items, [copy for leaf, copy in pairs if _is_like(leaf, results)])

    def _forward(self, kwargs: Mapping[str, Any]) -> tuple[Any, list[Tensor]]:
        """The output, and what RNNs gave with items on axis 1: states, and time-first sequences."""
        found: list[Tensor] = []
        if not self._rnns:
            return self._caller.call("forward", kwargs), found

        def collect(rnn: Any, inputs: Any, output: Any) -> None:
            if isinstance(output, tuple):
                given = leaves(output[1:] if rnn.batch_first else output)
                found.extend(each for each in given if isinstance(each, Tensor) and each.ndim == 3)

        hooks = [rnn.register_forward_hook(collect) for rnn in self._rnns]
        try:
            return self._caller.call("forward", kwargs), found
        finally:
            for hook in hooks:
                hook.remove()


@lru_cache(1)  # An object for each of many small batches would keep the collector busy.
def _items_first(items: int | None) -> Layout:
    return Layout(items, [])


def _items_seen_by_rnn(kwargs: Mapping[str, Any], results: list[Tensor]) -> int | None:
    """With no loader and no labels to go by, the length of a batch may be its time steps."""
    shapes = [each.shape for each in fields(kwargs)]
    if any(len(shape) == 1 for shape in shapes):
        return None
    sizes = {each.shape[:2] for each in results}
    return next((shape[1] for shape in shapes if shape[:2] in sizes), None)


def _time_first_inputs(kwargs: Mapping[str, Any], items: int | None) -> Iterator[Tensor]:
    for _, value, shape in fields(kwargs):
        if not isinstance(value, Tensor) or shape[0] == items or shape[1:2] != (items,):
            continue
        # A matrix of floats may as well have a row for each node of a graph.
        if len(shape) > 2 or (items != 1 and not value.is_floating_point()):
            yield value


def _is_like(output: Any, time_first: list[Tensor]) -> bool:
    """Whether it starts with the same two sizes as one of these. If those are equal, it is one."""
    if not isinstance(output, Tensor) or output.is_nested:
        return False
    alike = [each for each in time_first if each.shape[:2] == output.shape[:2]]
    if alike and output.size(0) != output.size(1):
        return True
    return any(
        output is each or (len(each) > 1 and torch.equal(output.to(each), each)) for each in alike
    )
