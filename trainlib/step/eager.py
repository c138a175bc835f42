"""One step: forward and backward on each micro-batch, then one update for each optimizer."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainlib.data.loading.loader import Loader
from trainlib.distributed.guard import EVERY_RANK, Share
from trainlib.distributed.strategy import GradientReducer, Strategy
from trainlib.errors import NonFiniteError
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.batches import BatchPreparer
from trainlib.model.losses import EstimatorCaller, IndexedLoss, LossGenerator, Recorded
from trainlib.model.precision import LossScale
from trainlib.optim.optimizers import NamedOptimizer, OptimizerList
from trainlib.step.diagnosis import Diagnosis
from trainlib.step.nonfinite import NonFiniteGuard
from trainlib.step.output import StepOutput, Update
from trainlib.step.protocol import Read
from trainlib.utils.torch_compat import profiled

_IN_HOOKS = Share(EVERY_RANK)


class StepParts(NamedTuple):
    """What every kind of step is made of. There is one reducer for each optimizer."""

    caller: EstimatorCaller
    optimizers: OptimizerList
    reducers: Sequence[GradientReducer]
    guard: NonFiniteGuard
    loss_scale: LossScale
    strategy: Strategy
    gradient_hooks: Sequence[Callable[[Optimizer], None]]
    loader: Loader
    prepare: BatchPreparer


class Suspended(NamedTuple):
    """One micro-batch's `loss` generator, paused at a yield while an optimizer steps."""

    generator: LossGenerator
    microbatch: MicroBatch
    recorded: Recorded


class EagerStep:
    """Takes one step at a time, in plain torch.

    In this file a *weight* is a batch weight: what a loss is a mean over, such as items or tokens.
    Each loss is scaled by its fraction of the step's weight, so accumulating gradients gives what
    one large batch would. A loss that is a sum over the items is not scaled.
    """

    def __init__(self, parts: StepParts) -> None:
        self._parts = parts
        self._caller = parts.caller
        self._optimizers = parts.optimizers
        self._reducers = parts.reducers
        self._guard = parts.guard
        self._loss_scale = parts.loss_scale
        self._strategy = parts.strategy
        self._comm = parts.strategy.comm
        self._gradient_hooks = parts.gradient_hooks
        self._link = parts.caller.estimator._link
        self._is_sum = parts.caller.estimator._sums_loss()
        self._may_share_parameters = len(parts.optimizers) > 1

    def run(self, read: Read, max_steps: int) -> Iterator[StepOutput]:
        for _ in range(max_steps):
            if (step_input := read()) is None:
                return
            yield self._take(*step_input)

    def _take(self, microbatches: Sequence[MicroBatch], total_weight: float) -> StepOutput:
        """`total_weight` is that of the step's micro-batches over all ranks."""
        self._guard.begin_step()
        try:
            with self._comm.sharing_batches(is_step=True):
                output = self._run(microbatches, total_weight)
        except BaseException:
            self._guard.undo_buffers()  # The next call runs this step again.
            raise
        if output.non_finite:
            self._guard.undo_buffers()
        if self._loss_scale.enabled:
            self._loss_scale.update(output.non_finite)
        if self._link.step == 0 and self._comm.world_size == 1:
            _refuse_losses_without_gradients(output)
        return output

    def close(self) -> None:
        self._link.recorded = None
        for optimizer, reducer in zip(self._optimizers, self._reducers, strict=True):
            optimizer.drop_gradients()
            reducer.close()

    def _run(self, microbatches: Sequence[MicroBatch], total_weight: float) -> StepOutput:
        output = StepOutput(self._optimizers, microbatches, total_weight)
        suspended: list[Suspended] = []
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        try:
            for microbatch in microbatches:
                recorded: Recorded = []
                self._work_on(microbatch, recorded)
                output.recorded.append((recorded, microbatch.metric_weight))
                generator = self._forward_backward(
                    microbatch, microbatch is microbatches[-1], output
                )
                if generator is not None:
                    suspended.append(Suspended(generator, microbatch, recorded))
            for index in range(len(self._optimizers)):
                if suspended:
                    self._backward_next_yields(index, suspended, output)
                self._comm.work_on(_IN_HOOKS)
                self._update(index, output, has_later_losses=bool(suspended))
            for each in suspended:
                self._work_on(each.microbatch, each.recorded)
                each.generator.finish()
        finally:
            self._link.recorded = None
            for each in suspended:
                each.generator.close()
        return output

    def _work_on(self, microbatch: MicroBatch, recorded: Recorded) -> None:
        self._link.recorded = recorded
        self._comm.work_on(microbatch.share)

    # Gradients.

    def _forward_backward(
        self, microbatch: MicroBatch, is_last: bool, output: StepOutput
    ) -> LossGenerator | None:
        """Take the gradients of the losses that `loss` returns. Give its generator if it yields."""
        losses, generator = self._forward(microbatch)
        if generator is not None:
            return generator
        if self._may_share_parameters:
            self._optimizers.refuse_shared_parameters()
            self._may_share_parameters = False
        if len(losses) > 1:
            self._backward_each(losses, microbatch, output)
        else:
            is_final = is_last and len(self._optimizers) == 1
            self._backward(*losses[0], microbatch, output, is_final)
        return None

    @profiled("trainlib.forward")
    def _forward(self, microbatch: MicroBatch) -> tuple[list[IndexedLoss], LossGenerator | None]:
        caller = self._caller.without_records() if microbatch.is_dummy else self._caller
        if (watch := microbatch.watch) is None:
            return caller.losses(microbatch.kwargs, lambda: len(self._optimizers))
        result = caller.under(watch).losses(microbatch.kwargs, lambda: len(self._optimizers))
        self._is_sum |= watch.gave_sum
        return result

    @profiled("trainlib.backward")
    def _backward(
        self,
        index: int | None,
        loss: Tensor | None,
        microbatch: MicroBatch,
        output: StepOutput,
        is_final: bool = False,
        retain_graph: bool = False,
    ) -> None:
        """Add the gradient of optimizer `index`'s loss, or with None of a loss that all share.

        A shared loss takes one backward pass, through the first optimizer's reducer. `is_final`
        says that this optimizer gets no other backward pass in this step.
        """
        weight = microbatch.weight
        if loss is not None and weight and (loss.requires_grad or microbatch.items != 0):
            if not loss.requires_grad:
                raise ValueError(
                    "the loss has no gradient: it was detached, made under no_grad, or depends on "
                    "no trainable parameter. To skip a batch, give None"
                )
            loss = zero_if_uncounted(loss, microbatch.exact_weight)
            output.add_loss(index, loss.detach(), microbatch, self._is_sum)
            if microbatch.correction is not None:
                loss = loss * microbatch.correction
        elif weight:
            loss = None
        final_weight = output.updates[index or 0].weight if is_final else None
        scale = self._loss_factor(weight, output.total_weight)
        # In one process this is `(loss * scale).backward()`.
        self._reducers[index or 0].backward(loss, scale, retain_graph, final_weight)

    def _loss_factor(self, weight: float, total_weight: float) -> float:
        if not weight:
            return 0.0
        if self._is_sum:
            weight = total_weight
        # Times the world size, because the ranks' gradients are averaged and not summed.
        return weight * self._comm.world_size / total_weight * self._loss_scale.value

    def _backward_each(
        self, losses: list[IndexedLoss], microbatch: MicroBatch, output: StepOutput
    ) -> None:
        """For a tuple of losses: each gives gradients to its own optimizer's parameters alone."""
        self._strategy.require("tuple of losses")
        for index, (_, loss) in enumerate(losses):
            # `backward(inputs=...)` would give nothing under reentrant activation checkpointing,
            # so the others' gradients are put aside while this loss reaches them too.
            others = [each for each in self._optimizers if each is not self._optimizers[index]]
            kept = [(p, p.grad) for each in others for p in each.parameters()]
            for each in others:
                each.drop_gradients()
            has_later = any(later is not None for _, later in losses[index + 1 :])
            self._backward(index, loss, microbatch, output, retain_graph=has_later)
            for parameter, gradient in kept:
                parameter.grad = gradient

    def _backward_next_yields(
        self, index: int, suspended: list[Suspended], output: StepOutput
    ) -> None:
        """Take optimizer `index`'s loss from every micro-batch, before any goes on to the next."""
        self._optimizers[index].zero_grad()  # Earlier losses have reached these parameters too.
        for each in suspended:
            self._work_on(each.microbatch, each.recorded)
            loss = self._forward_to_next_yield(each.generator)
            try:
                self._backward(index, loss, each.microbatch, output, is_final=each is suspended[-1])
            except RuntimeError as error:
                _explain_stale_graph(error, index)
                raise

    @profiled("trainlib.forward")
    def _forward_to_next_yield(self, generator: LossGenerator) -> Tensor | None:
        return generator.next_loss()

    # Updates.

    @profiled("trainlib.update")
    def _update(self, index: int, output: StepOutput, has_later_losses: bool) -> None:
        """Finish one optimizer's gradients, check and clip them, and step."""
        update = output.updates[index]
        optimizer, strategy = update.optimizer, self._strategy
        weight = self._reducers[index].finish(update.weight)
        gradients = optimizer.prepare_gradients()
        if not gradients or not weight:
            return
        # Unscale first, because the clipping limit is in true gradient units. Also rescale to the
        # true weight: a loss of None has added none, and `total_weight` may be a count of items.
        factor = output.total_weight / weight / self._loss_scale.value
        if factor != 1:
            strategy.scale_gradients(gradients, factor)
        if self._gradient_hooks and not optimizer.has_stepped:
            gradients = self._call_gradient_hooks(optimizer)
            if not gradients:
                return
        if optimizer.max_grad_norm is None and self._guard.reads_are_free:
            stats = [strategy.gradient_norm_on_host(gradients), *map(Tensor.item, update.losses)]
            update.norm_and_losses = stats
        else:  # To clip, or to check on the device, the norm must be a tensor.
            norm = strategy.gradient_norm(gradients)
            update.norm_and_losses = self._guard.norm_and_losses(norm, update.losses)
        if not self._guard.allows(update, output, self._diagnose):
            output.non_finite = True
            return
        if optimizer.max_grad_norm is not None:
            strategy.scale_gradients(gradients, clip_factor(norm, optimizer.max_grad_norm))
        self._step_optimizer(optimizer)
        update.applied = True
        if has_later_losses:
            # Fused kernels do not bump tensor versions, by which autograd rejects stale graphs.
            torch.autograd.graph.increment_version(optimizer.parameters())

    def _diagnose(self, error: NonFiniteError, update: Update, output: StepOutput) -> None:
        parts, index = self._parts, output.updates.index(update)
        diagnosis = Diagnosis(
            parts.caller, parts.strategy, parts.optimizers, parts.loader, parts.prepare, index
        )
        diagnosis.explain(error, output.microbatches, self._guard.generators())

    def _call_gradient_hooks(self, optimizer: NamedOptimizer) -> list[Tensor]:
        """Gives the gradients as the hooks have left them."""
        for hook in self._gradient_hooks:
            hook(optimizer.optimizer)
        return optimizer.prepare_gradients()

    def _step_optimizer(self, optimizer: NamedOptimizer) -> None:
        # Replay an optimizer that stepped before an exception interrupted this same step.
        if not optimizer.has_stepped:
            optimizer.step(self._guard.skip_flag(optimizer))


def zero_if_uncounted(loss: Tensor, count: Tensor | None) -> Tensor:
    """A mean over no labels is NaN. Where only the device knows their count, it becomes 0."""
    return loss if count is None else torch.where(count > 0, loss, 0)


def clip_factor(norm: Tensor, limit: float | Tensor) -> Tensor:
    """As in `torch.nn.utils.clip_grad_norm_`."""
    return (limit / (norm + 1e-6)).clamp(max=1.0)


def _refuse_losses_without_gradients(output: StepOutput) -> None:
    """In the first step, a loss that reaches none of its parameters is taken for a mistake."""

    def is_unreached(update: Update) -> bool:
        if not update.terms or update.norm_and_losses is not None:
            return False
        if not any(update.losses):  # A constant 0 is how many people skip a batch.
            return False
        if update.terms[0][0] == "loss":  # One loss for all may well miss some of the optimizers.
            return all(each.norm_and_losses is None for each in output.updates)
        return any(parameter.requires_grad for parameter in update.optimizer.parameters())

    if names := [update.optimizer.name for update in output.updates if is_unreached(update)]:
        raise ValueError(
            f"the loss gives no gradient to any parameter of optimizer {names[0]!r}; "
            "check that losses and optimizers are in the same order, or give None to skip one"
        )


def _explain_stale_graph(error: RuntimeError, index: int) -> None:
    if index and any(sign in str(error) for sign in ("a second time", "an inplace operation")):
        raise RuntimeError(
            f"loss {index} was yielded from a graph that an earlier optimizer has used or changed. "
            "With yield, each optimizer steps before the generator goes on, so run the forward "
            "pass again (or detach). To share one graph, return the losses as a tuple"
        ) from error
