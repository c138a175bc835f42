"""One step's forward and backward passes, recorded and ready to be replayed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.losses import Recorded
from trainlib.step.capture.guards import Guards
from trainlib.step.capture.inputs import BatchBuffers, aliases_of
from trainlib.step.capture.recording import MemoryBackup, Recording, tensors_in
from trainlib.step.capture.replay import Kernel, bind
from trainlib.step.capture.tracing import NotCapturable
from trainlib.step.eager import EagerStep, StepParts
from trainlib.step.output import StepOutput
from trainlib.utils.plain import raw_bytes
from trainlib.utils.torch_dispatch import call_all, storage_id

Gradients = list[tuple[Tensor, Tensor | None]]
_OwnedLoss = tuple[int | None, Tensor]  # With its optimizer's index, or None if it is for all.


class Stage(NamedTuple):
    """What comes before one optimizer's update, and the memory in which it leaves its results."""

    kernels: list[Kernel]
    losses: list[_OwnedLoss]
    gradients: Gradients

    def is_for(self, parameters: list[Tensor]) -> bool:
        return list(map(id, parameters)) == [id(each) for each, _ in self.gradients]


class _DryStep(EagerStep):
    """Takes a step's gradients, and calls `at_update` in place of each update."""

    def __init__(self, parts: StepParts, at_update: Callable[[int], None] | None = None) -> None:
        super().__init__(parts)
        self._at_update, self._is_sum = at_update, False

    def take(self, microbatch: MicroBatch) -> StepOutput:
        own = microbatch._replace(kwargs=aliases_of(microbatch.kwargs))
        return self._run([own], own.weight)

    def _update(self, index: int, output: StepOutput, has_later_losses: bool) -> None:
        if self._at_update is not None:
            self._at_update(index)


class Capture:
    """The kernels of a step but for its updates. They are right while `guards` hold.

    Attributes:
        stages: One for each optimizer.
        gradients: Each parameter with its gradient as a step leaves it.
        recorded: What `loss` passes to `record`.
        is_interleaved: Whether any kernel comes after an update, as with a `loss` that yields.
        draws: Whether any kernel draws random numbers.
    """

    def __init__(self, parts: StepParts, microbatch: MicroBatch, guards: Guards) -> None:
        """Record a step on a copy of `microbatch`. That changes nothing, even if it is refused."""
        self.guards, self._parts = guards, parts
        self.buffers = BatchBuffers(parts.caller.arguments["loss"].pick(microbatch.kwargs))
        self._parameters = [
            each for optimizer in parts.optimizers for each in optimizer.parameters()
        ]
        recording = Recording(self.buffers.tensors, guards.tensors)
        ends: list[int] = []
        gradients: list[Gradients] = []

        def at_update(index: int) -> None:
            ends.append(len(recording.calls))
            gradients.append([(p, p.grad) for p in parts.optimizers[index].parameters()])

        with self._on_trial(recording.backup):
            with recording.active():
                step = _DryStep(parts, at_update)
                output = step.take(microbatch._replace(kwargs=self.buffers.batch))
            self.gradients = [(each, each.grad) for each in self._parameters]
            recording.backup.restore()
            self._refuse_other_leaves(recording)
            ends.append(len(recording.calls))  # A generator may go on after its last loss.
            with torch.inference_mode():
                pieces = [
                    bind(recording.calls[start:end], recording.written)
                    for start, end in zip([0, *ends], ends, strict=False)
                ]
        self.stages = list(map(Stage, pieces, _losses_by_stage(output), gradients))
        self.last_kernels, self.is_interleaved = pieces[-1], any(pieces[1:])
        self.has_buffers = any(True for _ in parts.caller.estimator.buffers())
        self.draws = any(torch.Tag.nondeterministic_seeded in c.op.tags for c in recording.calls)
        self.recorded: Recorded = output.recorded[0][0]
        self._outer, self._results = recording.outer, self._results_of(output, self.gradients)
        if not all(isinstance(value, Tensor | int | float) for _, value in self.recorded):
            raise NotCapturable("it records something other than tensors and numbers")

    def _refuse_other_leaves(self, recording: Recording) -> None:
        """Nothing drops their gradients, which would go on adding up in the capture's memory."""
        own, used = set(self._parameters), set(map(storage_id, recording.outer))
        for tensor in self.guards.tensors:
            if tensor.requires_grad and tensor not in own and storage_id(tensor) in used:
                raise NotCapturable("a tensor requires a gradient and is in no optimizer")

    @contextmanager
    def _on_trial(self, backup: MemoryBackup) -> Iterator[None]:
        gradients = [(each, each.grad) for each in self._parameters]
        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                yield
            if not self.guards.hold():  # A hook, or a skipped update, has undone that so far.
                raise NotCapturable("it changes what it reads")
        finally:
            backup.restore()
            if not self.guards.hold():
                self.guards.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient

    @staticmethod
    def _results_of(output: StepOutput, gradients: Gradients) -> list[Tensor]:
        losses = [update.losses for update in output.updates]
        return tensors_in([losses, output.recorded, [gradient for _, gradient in gradients]])

    def compare(self, microbatch: MicroBatch) -> tuple[float, float]:
        """Try the batch in `buffers` both ways, and give the seconds of eager torch and of replay.

        It raises `NotCapturable` if any bit differs.
        """
        own = microbatch._replace(
            kwargs=self._parts.caller.arguments["loss"].pick(microbatch.kwargs)
        )
        backup, step = MemoryBackup(self._outer), _DryStep(self._parts)
        kernels = [kernel for stage in self.stages for kernel in stage.kernels] + self.last_kernels
        with self._on_trial(backup):
            output, eager_seconds = _timed(partial(step.take, own))
            gradients = [(each, each.grad) for each in self._parameters]
            wanted = [*backup.current(), *map(Tensor.clone, self._results_of(output, gradients))]
            backup.restore()
            _, seconds = _timed(partial(call_all, kernels))
            found = [*backup.current(), *self._results]
            if len(found) != len(wanted) or not all(map(_are_identical, found, wanted)):
                raise NotCapturable("its replay gives other bits")
        return eager_seconds, seconds


def _losses_by_stage(output: StepOutput) -> list[list[_OwnedLoss]]:
    stages: list[list[_OwnedLoss]] = [[] for _ in output.updates]
    for index, update in enumerate(output.updates):
        if update.terms and update.terms[0][0] != "loss":
            stages[index].append((index, update.losses[0]))
        elif update.terms and index == 0:  # One loss for all.
            stages[0].append((None, update.losses[0]))
    return stages


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = perf_counter()
    return function(), perf_counter() - started


def _are_identical(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(raw_bytes(one.detach().contiguous()), raw_bytes(other.detach().contiguous()))
