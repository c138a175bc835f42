"""`compile="auto"`: replay a captured step wherever that gives the same bits in less time.

Two eager steps are traced to show that their Python changes nothing and reads only what can be
guarded. The kernels of the second are recorded, and compared with the next few eager steps. From
then on a step whose guards hold runs those kernels and the usual update. Any other is eager.
"""

import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor

from trainlib.errors import TrainlibError, first_line, logger
from trainlib.model.batch_weighing import MicroBatch
from trainlib.optim.kernels import has_direct_kernel
from trainlib.step.capture.capture import Capture, Gradients
from trainlib.step.capture.guards import Guards
from trainlib.step.capture.inputs import aliases_of, layout_of, refuse_if_reshaped
from trainlib.step.capture.reachable import guards_for
from trainlib.step.capture.tracing import CodeTrace, NotCapturable
from trainlib.step.eager import EagerStep, StepParts
from trainlib.step.output import StepOutput
from trainlib.step.protocol import LONGEST_RUN, Read, StepInput
from trainlib.utils import torch_dispatch
from trainlib.utils.torch_dispatch import call_all

FEWEST_STEPS = 200
STEPS_THAT_PAY = 100  # For a capture, which costs as much as about 40 eager steps.
LONGEST_STEP_SECONDS = 0.03  # In a longer one, Python's share is small.
MOST_RELATIVE_TIME = 0.95
COMPARISONS = 3
FIRST_PAUSE = 16  # Steps from a failed attempt to the next. Each pause is four times the last.
_MOST_MISSES = 4


class Outlook(NamedTuple):
    """What the call knows of the steps to come.

    Attributes:
        last_step: The step at its limits, or None if that is unknown.
        is_quiet: Whether none of the user's code runs between two steps of a run.
    """

    last_step: int | None
    is_quiet: bool


def can_capture(parts: StepParts) -> bool:
    is_alone_on_cpu = parts.strategy.comm.world_size == 1 and parts.guard.reads_are_free
    has_own_zero_grad = any(each.has_own_zero_grad for each in parts.optimizers)
    return is_alone_on_cpu and not parts.loss_scale.enabled and not has_own_zero_grad


class _Traced(NamedTuple):
    """An eager step's code, the guards on what that reads, and the layout of its batch."""

    trace: CodeTrace
    guards: Guards
    layout: list[Any]


class CapturedStep(EagerStep):
    """An eager step that captures itself where enough steps remain, and is then replayed."""

    def __init__(self, parts: StepParts, outlook: Outlook) -> None:
        super().__init__(parts)
        self._outlook = outlook
        self._arguments = parts.caller.arguments["loss"]
        self._next_attempt, self._pause = self._link.step + 2, FIRST_PAUSE
        self._quickest = math.inf  # The seconds of an eager step.
        self._trace: CodeTrace | None = None  # While a step is traced.
        self._traced: _Traced | None = None
        self._capture: Capture | None = None
        self._times: list[tuple[float, float]] = []
        self._replays = self._misses = 0
        self._is_checked = False  # Whether nothing can have changed since the latest replay.
        self._lends_gradients = False  # Whether `.grad` is the capture's own memory.

    def run(self, read: Read, max_steps: int) -> Iterator[StepOutput]:
        reused = None  # The micro-batch whose tensors are the capture's own.
        try:
            for left in reversed(range(min(max_steps, LONGEST_RUN))):
                if (step_input := read(reused)) is None:
                    return
                is_filled = reused is not None and step_input[0][0] is reused
                if self._capture is not None and (is_filled or self._fill(step_input)):
                    output = self._replay(self._capture, step_input[0])
                    if not is_filled:
                        reused = self._reusable(self._capture, step_input[0][0])
                    if not left:  # A hook may follow, and keep what it sees.
                        self._end_run(output)
                    yield output
                else:
                    reused = None
                    self._end_run()
                    yield self._take_and_attempt(step_input)
        finally:
            self._end_run()

    def close(self) -> None:
        self._end_run()
        self._capture = self._traced = None
        super().close()

    # Replaying.

    def _fill(self, step_input: StepInput) -> bool:
        """Copy the step's batch into the capture, if that can take this step."""
        capture, traced = self._capture, self._traced
        assert capture is not None and traced is not None
        tensors: list[Tensor] = []
        is_suited = layout_of(step_input, self._arguments, tensors) == traced.layout
        if not (is_suited and (self._is_checked or self._still_holds(capture))):
            self._misses += 1
            if self._misses == _MOST_MISSES:
                self._give_up("what it reads has changed")
            return False
        self._misses = 0
        capture.buffers.fill(tensors)
        return len(self._times) == COMPARISONS or self._compare(capture, step_input[0][0])

    def _reusable(self, capture: Capture, latest: MicroBatch) -> MicroBatch | None:
        is_proven = self._is_checked and len(self._times) == COMPARISONS
        return latest._replace(kwargs=capture.buffers.batch) if is_proven else None

    def _still_holds(self, capture: Capture) -> bool:
        for stage, optimizer in zip(capture.stages, self._optimizers, strict=True):
            if not stage.is_for(optimizer.parameters()):
                return False
        # The user's code must not run between two stages.
        return capture.guards.hold() and (not capture.is_interleaved or self._updates_directly())

    def _updates_directly(self) -> bool:
        """Whether the updates are kernels alone, which keep no gradient for later."""
        return not self._gradient_hooks and all(
            has_direct_kernel(each.optimizer) for each in self._optimizers
        )

    def _replay(self, capture: Capture, microbatches: Sequence[MicroBatch]) -> StepOutput:
        (microbatch,) = microbatches
        output = StepOutput(self._optimizers, microbatches, microbatch.weight)
        output.recorded.append((capture.recorded, microbatch.metric_weight))
        is_checked = self._is_checked
        lends = self._lends_gradients = is_checked or self._updates_directly()
        if capture.has_buffers:
            self._guard.begin_step()
        elif capture.draws:
            self._guard.note_generators()
        try:
            for index, (kernels, losses, gradients) in enumerate(capture.stages):
                call_all(kernels)
                for owner, loss in losses:
                    output.add_loss(owner, loss, microbatch, self._is_sum)
                if not is_checked:
                    if capture.is_interleaved:
                        _assign(gradients, copies=False)
                    elif index == 0:  # All at once, since a hook may look at any optimizer's.
                        _assign(capture.gradients, copies=not lends)
                    self._optimizers[index].reuse_gradients(lends and self._outlook.is_quiet)
                self._update(index, output, has_later_losses=False)
            if capture.last_kernels:
                call_all(capture.last_kernels)
        except BaseException as error:
            self._guard.undo_buffers()
            _explain(error)
            raise
        if output.non_finite:
            self._guard.undo_buffers()
        self._is_checked = lends and self._outlook.is_quiet
        self._replays += 1
        return output

    def _end_run(self, output: StepOutput | None = None) -> None:
        """Put copies in the place of all that the next replay would overwrite."""
        if self._lends_gradients and self._capture is not None:
            _assign(self._capture.gradients, copies=True)
            for each in self._optimizers:
                each.reuse_gradients(False)
        self._is_checked = self._lends_gradients = False
        if output is not None:
            output.copy_tensors()

    # Capturing.

    def _take_and_attempt(self, step_input: StepInput) -> StepOutput:
        """Take an eager step, and with it one step towards a capture if that is due."""
        layout, tensors = None, list[Tensor]()
        if self._capture is None and self._link.step >= self._next_attempt and self._would_pay():
            layout = layout_of(step_input, self._arguments, tensors)
        if layout is None:
            started = perf_counter()
            output = self._take(*step_input)
            self._quickest = min(self._quickest, perf_counter() - started)
            return output
        first, batch = self._traced, self._arguments.pick(step_input[0][0].kwargs)
        before = aliases_of(batch)
        starts_alike = first is not None and first.layout == layout and first.guards.hold()
        self._trace = trace = CodeTrace()
        try:
            with trace.following():
                output = self._take(*step_input)
        finally:
            self._trace = None
        try:
            if first is None:
                self._traced = _Traced(trace, guards_for(self._caller.estimator, trace), layout)
            elif starts_alike and first.guards.hold() and first.trace.covers(trace):
                refuse_if_reshaped(before, tensors)
                microbatch = step_input[0][0]._replace(kwargs=before)
                self._capture = Capture(self._parts, microbatch, first.guards)
            else:
                raise NotCapturable("what it reads changes from step to step")
        except Exception as error:  # The step itself has succeeded, and so can the next.
            self._give_up(first_line(error))
        return output

    def _update(self, index: int, output: StepOutput, has_later_losses: bool) -> None:
        if self._trace is None:
            return super()._update(index, output, has_later_losses)
        with self._trace.paused():
            return super()._update(index, output, has_later_losses)

    def _would_pay(self) -> bool:
        step, last_step = self._link.step, self._outlook.last_step
        steps_left = step if last_step is None else last_step - step
        is_worth_it = steps_left >= FEWEST_STEPS and self._quickest <= LONGEST_STEP_SECONDS
        return is_worth_it and not torch_dispatch.is_observed()

    def _compare(self, capture: Capture, microbatch: MicroBatch) -> bool:
        try:
            self._times.append(capture.compare(microbatch))
            eager, replayed = map(min, zip(*self._times, strict=True))
            if len(self._times) == COMPARISONS and replayed > MOST_RELATIVE_TIME * eager:
                raise NotCapturable("its replay is no faster")
        except Exception as error:  # If the fault is in the step, it will show itself eagerly.
            self._give_up(first_line(error))
            return False
        if len(self._times) == COMPARISONS:
            logger.debug("steps are replayed from step %d", self._link.step + 1)
        return True

    def _give_up(self, reason: str) -> None:
        logger.debug("step %d is not replayed, because %s", self._link.step + 1, reason)
        self._end_run()
        has_paid = self._replays >= STEPS_THAT_PAY
        self._next_attempt = self._link.step + (0 if has_paid else self._pause)
        self._pause = FIRST_PAUSE if has_paid else 4 * self._pause
        self._capture = self._traced = None
        self._times, self._replays, self._misses = [], 0, 0


def _assign(gradients: Gradients, copies: bool) -> None:
    for parameter, gradient in gradients:
        parameter.grad = gradient.clone() if copies and gradient is not None else gradient


def _explain(error: BaseException) -> None:
    if isinstance(error, RuntimeError | IndexError) and not isinstance(error, TrainlibError):
        error.add_note("This step was replayed. With compile=False the traceback shows your code.")
