"""`compile=True`: hand a step's tensor work to one compiled graph, as far as that is safe.

Dynamo guards on every Python value that the loss reads and replays its side effects, so the graph
is never stale. Whatever it cannot capture whole runs as it would without `compile`.
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainlib.errors import NonFiniteError, first_line
from trainlib.metrics.mean_probe import on_trial
from trainlib.metrics.watch import TargetError
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.evaluate import evaluating, losses_and_records
from trainlib.model.losses import LossGenerator
from trainlib.optim.fused import with_strides_of
from trainlib.optim.kernels import is_plain_adam, start_state
from trainlib.optim.optimizers import NamedOptimizer
from trainlib.step.capture.guards import Guards
from trainlib.step.capture.inputs import layout_of
from trainlib.step.capture.reachable import guards_for
from trainlib.step.capture.tracing import CodeTrace, NotCapturable
from trainlib.step.compiler import Compiler
from trainlib.step.direct import DirectCall, GraphCall
from trainlib.step.eager import EagerStep, StepParts
from trainlib.step.graph import OWN_BACKWARD, AdamGroup
from trainlib.step.output import StepOutput
from trainlib.step.protocol import LONGEST_RUN, Read
from trainlib.utils import torch_compat
from trainlib.utils.devices import has_float64, has_streams
from trainlib.utils.torch_compat import profiled

_MOST_ATTEMPTS = 8


class CompiledStep(EagerStep):
    """A step whose forward and backward passes, and if possible its updates, are one graph.

    It falls back to the eager step for whatever the graph does not cover.
    """

    def __init__(
        self, parts: StepParts, compiler: Compiler, accumulate: int, full_size: int, is_quiet: bool
    ) -> None:
        """Micro-batches with fewer than `full_size` items run eagerly, which saves a graph.

        `is_quiet` says that none of the user's code runs between two steps of a run.
        """
        super().__init__(parts)
        self._compiler = compiler
        self._full_size = full_size
        precision = self._caller.precision
        self._autocast = precision.dtype and (precision.device_type, precision.dtype)
        self._factor = torch.ones_like(self._guard.flag)
        self._last_gradients: object = None
        self._accumulate = accumulate
        self._loss_yields = inspect.isgeneratorfunction(inspect.unwrap(parts.caller.estimator.loss))
        self._why_never = _why_never(parts.caller.estimator)
        self._all_adams = list(map(_AdamGroups, self._optimizers))
        self._attempts_left = _MOST_ATTEMPTS if is_quiet else 0  # To call the graph directly.
        self._guarded: tuple[object, Guards] | None = None  # A graph, and what its code reads.
        self._result: Any = None  # Of the graph, in the latest step.
        # How the step under way runs.
        self._reasons: tuple[str | None, str | None] | None = None
        self._adams: list[_AdamGroups] | None = None
        self._summary: str | None = None
        self._is_eager = True

    def run(self, read: Read, max_steps: int) -> Iterator[StepOutput]:
        """Dynamo checks its guards for the first step, and the rest call its graph directly."""
        direct, arguments = None, self._caller.arguments["loss"]
        reused = None
        for _ in range(min(max_steps, LONGEST_RUN)):
            if (step_input := read(reused)) is None:
                return
            reused = None
            batch: list[Tensor] = []
            may_repeat = max_steps > 1 and self._attempts_left
            layout = layout_of(step_input, arguments, batch) if may_repeat else None
            if direct is not None and layout == direct.layout:
                (reused,) = step_input[0]
                yield self._take_directly(direct, batch, step_input[0])
                continue
            held = self._guarded if layout and self._guarded and self._guarded[1].hold() else None
            output = self._take(*step_input)
            call, result, self._result, direct = (
                self._compiler.take_call(),
                self._result,
                None,
                None,
            )
            # A step that was not finite has put back the buffers that it assigned.
            if layout and call and result and not output.non_finite and self._is_pure(call, held):
                with suppress(NotCapturable):
                    direct = DirectCall(call, batch, layout, result, output.recorded[0][0])
            yield output

    def _is_pure(self, call: GraphCall, held: tuple[object, Guards] | None) -> bool:
        """Whether the graph's code has left alone all that it reads, and so has the loop."""
        if held is not None and held[0] is call.function and held[1].hold():
            self._attempts_left = _MOST_ATTEMPTS
            return True
        self._attempts_left -= 1
        with suppress(Exception):
            trace = CodeTrace.of_whole(call.code)
            self._guarded = call.function, guards_for(self._caller.estimator, trace)
        return False

    def _take_directly(
        self, direct: DirectCall, batch: list[Tensor], microbatches: Sequence[MicroBatch]
    ) -> StepOutput:
        (microbatch,) = microbatches
        output = StepOutput(self._optimizers, microbatches, microbatch.weight)
        self._guard.begin_step()
        try:
            result, recorded = direct(batch)
            output.recorded.append((recorded, microbatch.metric_weight))
            self._note_result(result, microbatch, output)
        except BaseException:
            self._guard.undo_buffers()
            raise
        if output.non_finite:
            self._guard.undo_buffers()
        return output

    def _run(self, microbatches: Sequence[MicroBatch], total_weight: float) -> StepOutput:
        if microbatches and microbatches[0].watch is not None:
            self._watch_apart(microbatches[0])
        if not self._compiler.has_given_up:  # At every step, since a callback may add a hook.
            why_not_updates = self._why_not_updates()
            reasons = self._why_eager(why_not_updates), why_not_updates
            if reasons != self._reasons:
                self._reasons = reasons
                self._choose_path(*reasons)
        return super()._run(microbatches, total_weight)

    def _watch_apart(self, microbatch: MicroBatch) -> None:
        """No watch can look into a graph, so it gets a pass of its own, as in an evaluation."""
        estimator, watch = self._caller.estimator, microbatch.watch
        assert watch is not None
        caller = self._caller.under(watch).without_records()
        try:
            with on_trial(estimator), evaluating(estimator, self._strategy, seed=0):
                losses_and_records(caller, microbatch.kwargs, lambda: len(self._optimizers))
        except TargetError:
            raise
        except Exception:  # A loss need not run in eval mode, and a real fault will show itself.
            return
        self._is_sum |= watch.gave_sum

    def _choose_path(self, why_eager: str | None, why_not_updates: str | None) -> None:
        self._is_eager = why_eager is not None
        self._adams = None if why_not_updates else self._all_adams
        self._summary = "forward, backward, clipping and update run as one graph"
        if why_not_updates:
            self._summary = (
                f"forward and backward run as one graph; the update does not, as {why_not_updates}"
            )
        if why_eager is not None:
            self._compiler.say_once(f"steps run eagerly, because {why_eager}")
        elif not self._loss_yields:
            self._optimizers.refuse_shared_parameters()

    def _why_not_updates(self) -> str | None:
        if self._accumulate > 1:
            return "gradients are accumulated"
        if self._is_sum:
            return "the loss is a sum"
        if self._strategy.comm.world_size > 1:
            return "gradients are averaged over ranks"
        if self._gradient_hooks:
            return "a callback reads the gradients"
        if self._loss_scale.enabled:
            return "fp16 scales the loss"
        if not all(is_plain_adam(each.optimizer) for each in self._optimizers):
            return "an optimizer has hooks, or is not a plain Adam or AdamW"
        return None

    def _why_eager(self, why_not_updates: str | None) -> str | None:
        if self._why_never is not None:
            return self._why_never
        if why_not_updates and self._loss_yields:
            return f"loss yields between updates, and {why_not_updates}"
        for optimizer in self._optimizers:
            for parameter in optimizer.parameters():
                if is_lazy(parameter):
                    return "the model has lazy layers that are not built yet"
                if torch_compat.has_gradient_hooks(parameter):
                    return "a parameter has a gradient hook, which a graph would not call"
        return None

    def _forward_backward(
        self, microbatch: MicroBatch, is_last: bool, output: StepOutput
    ) -> LossGenerator | None:
        """Run forward and backward as one graph. For plain Adam, the graph also updates."""
        if self._is_eager or not self._suits_graph(microbatch):
            return super()._forward_backward(microbatch, is_last, output)
        trainable = [[p for p in each.parameters() if p.requires_grad] for each in self._optimizers]
        try:
            result = self._run_graph(microbatch, trainable, output.total_weight)
        except torch_compat.capture_errors() as error:
            # The graph has not run. If the fault is in the loss, it will show itself eagerly.
            self._compiler.give_up(f"the step cannot be captured: {_cause(error)}")
            self._is_eager = True
            return super()._forward_backward(microbatch, is_last, output)
        if self._summary is not None:
            self._compiler.say_once(self._summary, self._compiler.seconds)
            self._summary = None
        self._note_result(result, microbatch, output)
        if self._adams is None:
            _accumulate(trainable, result[1])
        else:
            self._result = result
        return None

    def _note_result(self, result: Any, microbatch: MicroBatch, output: StepOutput) -> None:
        losses, gradients, stats = result
        for index, loss in losses:
            if loss is not None:
                output.add_loss(index, loss, microbatch, self._is_sum)
        if self._adams is not None:
            # Freeing them all at once makes malloc hand pages back and fault them in each step.
            self._last_gradients = gradients
            self._note_updates(stats, output)

    def _suits_graph(self, microbatch: MicroBatch) -> bool:
        if not microbatch.metric_weight or not microbatch.weight:
            return False
        if any(each.has_stepped for each in self._optimizers):
            return False
        return microbatch.size is None or microbatch.size >= self._full_size

    @profiled("trainlib.forward")
    def _run_graph(
        self, microbatch: MicroBatch, trainable: list[list[Tensor]], total_weight: float
    ) -> Any:
        factor, adams, skip = None, None, None
        if self._adams is None:
            factor = self._factor.fill_(self._loss_factor(microbatch.weight, total_weight))
            if microbatch.correction is not None:
                factor *= microbatch.correction
        else:
            adams = [each.current() for each in self._adams]
            skip = self._guard.flag if self._guard.enabled else None
        estimator = self._caller.estimator
        arguments = self._caller.arguments["loss"].pick(microbatch.kwargs)
        return self._compiler(
            estimator,
            arguments,
            self._autocast,
            trainable,
            factor,
            adams,
            skip,
            microbatch.exact_weight,
        )

    def _note_updates(self, stats: list[Tensor | None], output: StepOutput) -> None:
        """The graph has applied each update that was finite, and has left no `.grad` to update."""
        for update, own in zip(output.updates, stats, strict=True):
            update.norm_and_losses = own
            if own is not None and self._guard.reads_are_free:
                update.norm_and_losses = own.tolist()
        try:
            for update in output.updates:
                if update.norm_and_losses is not None:
                    update.applied = self._guard.allows(update, output, self._diagnose)
                    output.non_finite |= not update.applied
        except NonFiniteError:
            for optimizer, own in zip(self._optimizers, stats, strict=True):
                optimizer.has_stepped = own is not None and bool(own.isfinite().all())
            raise


def _why_never(estimator: nn.Module) -> str | None:
    if any(getattr(module, "sparse", False) is True for module in estimator.modules()):
        return "the model has sparse gradients"
    return None


class _AdamGroups:
    """An optimizer's own state tensors, in the form that the graph takes."""

    def __init__(self, optimizer: NamedOptimizer) -> None:
        self._optimizer = optimizer.optimizer
        self._max_grad_norm = optimizer.max_grad_norm
        self._groups: list[AdamGroup] = []
        self._made_for: object = None
        self._numbers: list[object] = []

    def current(self) -> list[AdamGroup]:
        groups = self._optimizer.param_groups
        if self._contents() != self._made_for:
            self._groups = [self._make_group(group) for group in groups]
            self._made_for = self._contents()  # The groups keep the state's tensors alive.
            self._numbers = [None] * len(groups)
        for index, group in enumerate(groups):
            numbers = [float(group["lr"]), *map(float, group["betas"]), group["eps"]]
            numbers += [group["weight_decay"], self._max_grad_norm or 0.0]
            if numbers != self._numbers[index]:
                self._numbers[index] = numbers
                held = self._groups[index].numbers
                held.copy_(torch.tensor(numbers, dtype=held.dtype), has_streams(held.device))
        return self._groups

    def _contents(self) -> list[object]:
        """A hook may freeze a layer, assign new moments or turn weight decay on."""
        states, found = self._optimizer.state, list[object]()
        for group in self._optimizer.param_groups:
            found += _decay_kind(group), group["maximize"]
            for parameter in group["params"]:
                if parameter.requires_grad:
                    found.append(id(parameter))
                    found += map(id, states[parameter].values())
        return found

    def _make_group(self, group: dict[str, Any]) -> AdamGroup:
        parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
        for parameter in parameters:
            start_state(self._optimizer, group, parameter)
        states = [self._optimizer.state[parameter] for parameter in parameters]
        device = group["params"][0].device
        dtype = torch.float64 if has_float64(device) else torch.float32
        return AdamGroup(
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            steps=[state["step"] for state in states],
            numbers=torch.zeros(6, dtype=dtype, device=device),
            decay=_decay_kind(group),
            maximize=group["maximize"],
            clips=self._max_grad_norm is not None,
        )


def _decay_kind(group: dict[str, Any]) -> str:
    if not group["weight_decay"]:
        return "none"
    return "decoupled" if group["decoupled_weight_decay"] else "coupled"


def _cause(error: Exception) -> str:
    return OWN_BACKWARD if OWN_BACKWARD in str(error) else first_line(error)


def _accumulate(parameters: list[list[Tensor]], gradients: list[list[Tensor | None]]) -> None:
    """Add the graph's gradients to `.grad`, as a backward pass would."""
    seen = set()
    pairs = zip(itertools.chain(*parameters), itertools.chain(*gradients), strict=True)
    for parameter, gradient in pairs:
        if gradient is None:
            continue
        if parameter.grad is not None:
            parameter.grad += gradient
            continue
        # Two parameters may be handed one tensor, and clipping would then scale it twice.
        storage = gradient.untyped_storage().data_ptr()
        parameter.grad = with_strides_of(
            parameter, gradient.clone() if storage in seen else gradient
        )
        seen.add(storage)
