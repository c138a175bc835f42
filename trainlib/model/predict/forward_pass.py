"""The outputs of `forward` for a batch, or for all of some data."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from operator import length_hint
from typing import Any

import torch
from torch import Tensor

from trainlib.attributes.preserve import preserve_module_state
from trainlib.data.dataset import DatasetView
from trainlib.data.loading.inputs import DataInput
from trainlib.data.loading.loader import Batch
from trainlib.distributed.comm import Communicator
from trainlib.model.batch_objects import ObjectMover
from trainlib.model.batches import BatchPreparer
from trainlib.model.losses import EstimatorCaller
from trainlib.model.predict import resizing
from trainlib.model.predict.joining import Joiner, Measured
from trainlib.model.predict.output_rows import OutputRows
from trainlib.utils.rng import CPU, seeded
from trainlib.utils.tree import check_nesting, leaves


class ForwardPass:
    """Runs `forward` on batches. Use it inside `evaluating`."""

    def __init__(self, caller: EstimatorCaller, prepare: BatchPreparer, comm: Communicator) -> None:
        self._caller = caller
        self._prepare = prepare
        self._comm = comm
        self._modules = {id(module): module for module in caller.estimator.modules()}

    def output(self, data: Any) -> Any:
        """`forward`'s output for one batch, on the CPU and no longer in autocast's dtype."""
        return self._on_cpu(self._caller.call("forward", self._prepare.kwargs(data)), {})

    def predict(self, batches: Iterable[Batch], given: DataInput) -> Any:
        """`batches` are this rank's of the data `given`."""
        view = given.data if isinstance(given.data, DatasetView) else None
        rows = None  # Outputs that go to other ranks are copied in any case.
        if self._comm.world_size == 1:
            items = None if view is None else len(view)
            rows = OutputRows(items, length_hint(given.data), self._caller.precision.dtype)
        outputs: list[Any] = []
        counts: list[int | None] = []
        first: tuple[Mapping[str, Any], int | None, int] | None = None
        for batch in batches:
            kwargs = self._prepare.kwargs(batch.data)
            output = self._caller.call("forward", kwargs)
            axis = 0 if first is None else first[2]
            count = batch.size or batch.sampled or self._length(kwargs, axis)
            outputs.append(self._copied(output, count, rows))
            if first is None:
                if view is None and (axis := self._input_axis(batch, kwargs, outputs[0])):
                    count = batch.sampled or self._length(kwargs, axis)
                first = self._arguments(kwargs), count, axis
            counts.append(count)
        of_each_rank = self._comm.all_gather((outputs, counts))
        outputs, counts = (list(chain(*each)) for each in zip(*of_each_rank, strict=True))
        if not outputs:
            raise ValueError("the data gave no batch")
        # It runs only if the shapes leave a doubt, and then on all ranks, which see the same ones.
        measure = cache(partial(self._measure, view, first))
        return Joiner(counts, getattr(given, "places", None)).join(outputs, measure)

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

    def _copied(self, output: Any, items: int | None, rows: OutputRows | None) -> Any:
        if rows and type(output) is Tensor:  # The usual case, which needs no walk.
            place = rows.place(output, items)
            return self._on_cpu(output, {}) if place is None else place.copy_(output)
        check_nesting(output, "the output of forward")
        return self._on_cpu(output, rows.places_for(output, items) if rows else {})

    # Measuring where the items are.

    def _arguments(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        return dict(self._caller.arguments["forward"].pick(kwargs))

    def _length(self, kwargs: Mapping[str, Any], axis: int) -> int | None:
        field = resizing.leading_field(self._arguments(kwargs))
        return None if field is None else resizing.length(field, axis)

    def _input_axis(self, batch: Batch, kwargs: Mapping[str, Any], output: Any) -> int:
        """The axis on which the inputs of a batch that the user has made hold its items."""
        field = resizing.leading_field(arguments := self._arguments(kwargs))
        if not isinstance(field, Tensor) or field.is_nested:
            return 0
        if field.ndim < (3 if field.is_floating_point() else 2):  # It is no sequence.
            return 0
        labels = (len(each) for each in leaves(kwargs) if getattr(each, "ndim", None) == 1)
        known = batch.sampled or next(labels, None)
        if field.shape[:2].count(known) == 1:
            return field.shape.index(known)
        return resizing.input_axis(self._forward_unseen, arguments, output)

    def _device(self) -> torch.device:
        return next((each.device for each in self._caller.estimator.parameters()), CPU)

    def _forward_unseen(self, kwargs: Mapping[str, Any]) -> Any:
        with preserve_module_state(self._caller.estimator), seeded(0, self._device()):
            return self._on_cpu(self._caller.call("forward", kwargs), {})

    def _measure(
        self, view: DatasetView | None, first: tuple[Mapping[str, Any], int | None, int] | None
    ) -> Measured:
        """The outputs for two and for three copies of one item, if any rank can make them."""

        def copies(count: int) -> Any:
            if view is not None:
                with seeded(0, self._device()):
                    return self._prepare.kwargs(view.batch([0] * count))
            assert first is not None and first[1] is not None
            return resizing.copies_of_last(first[0], first[1], first[2], count)

        measured = None
        with suppress(Exception):  # These are not the user's batches, so the model may refuse them.
            measured = [self._forward_unseen(copies(count)) for count in resizing.SIZES]
        return next(filter(None, self._comm.all_gather(measured)), None)
