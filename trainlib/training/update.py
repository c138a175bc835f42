"""One step: the only update routine, for every form of `loss` and every option."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from trainlib.distributed.strategy import Strategy
from trainlib.runtime.fused import laid_out_as
from trainlib.runtime.precision import LossScale
from trainlib.runtime.signals import Halt
from trainlib.runtime.spans import span
from trainlib.training import gradients
from trainlib.training.feed import Weighted
from trainlib.training.guard import Guard
from trainlib.training.losses import Caller, Turns
from trainlib.training.optimizers import Slot, Slots
from trainlib.training.outcome import Outcome, Share
from trainlib.training.refusals import explain_stale_graph, refuse_shared, refuse_unreached
from trainlib.training.standin import muted
from trainlib.tree import private_copy


class _Abandoned(Exception):
    """Leaves an optimizer's closure after a non-finite evaluation."""


class Update:
    """Each loss is weighted by its batch's share of the step, so accumulation is exact."""

    def __init__(
        self,
        caller: Caller,
        slots: Slots,
        strategy: Strategy,
        guard: Guard,
        scale: LossScale,
        halt: Halt,
        hooks: Sequence[Callable[[Any], None]],
    ) -> None:
        self.caller, self.slots, self.strategy = caller, slots, strategy
        self.guard, self.scale, self.hooks = guard, scale, hooks
        self.capture: Callable[[Weighted, float, Outcome], bool] | None = None
        self._reducers = [strategy.reducer(slot.parameters, halt, guard.enabled) for slot in slots]
        self._link = caller.estimator._link
        self._disjoint = False

    def __call__(self, batches: Sequence[Weighted], total: float) -> Outcome:
        """`total` is the weight of the step's batches over all processes."""
        self.guard.begin_step()
        with ExitStack() as cleanup:
            if self.slots[0].needs_closure:
                outcome = self._search(batches, total, cleanup)
            else:
                outcome = self._start(batches, total, cleanup)
                for index in range(len(self.slots)):
                    self._take_turn(index, outcome)
                    with span("trainlib.update"):
                        self._apply(outcome.shares[index], index, outcome)
                self._finish(outcome)
        if outcome.skipped:
            self.guard.undo_statistics()
        if self.scale.enabled:
            self.scale.update(outcome.skipped)
        if self._link.step == 0 and self.strategy.processes.size == 1:
            refuse_unreached(outcome)
        return outcome

    def release(self) -> None:
        self.capture = None
        for slot, reducer in zip(self.slots, self._reducers, strict=True):
            slot.clear()
            reducer.release()

    def _start(self, batches: Sequence[Weighted], total: float, cleanup: ExitStack) -> Outcome:
        """Call `loss` on each batch. Returned losses give gradients now; yielded ones wait."""
        outcome = Outcome(self.slots, total)
        for slot in self.slots:
            slot.clear()
        for batch in batches:
            self._link.recorded = outcome.recording(batch.weight)
            if self.capture is not None and self.capture(batch, total, outcome):
                continue
            with span("trainlib.forward"):
                caller = muted(self.caller) if batch.size == 0 else self.caller
                result = caller.losses(batch.kwargs, self.slots.__len__)
            if isinstance(result, Turns):
                outcome.waiting.append(
                    (batch, cleanup.enter_context(closing(result)), self._link.recorded)
                )
                continue
            if len(self.slots) > 1 and not self._disjoint:
                refuse_shared(self.slots)
                self._disjoint = True
            if isinstance(result, list) and len(result) > 1:
                self._simultaneous(result, batch.weight, outcome)
            else:
                loss = result[0] if isinstance(result, list) else result
                last = batch is batches[-1] and len(self.slots) == 1
                self._backward(loss, None, batch.weight, outcome, last)
        return outcome

    def _backward(
        self,
        loss: Tensor | None,
        index: int | None,
        weight: float,
        outcome: Outcome,
        last: bool = False,
        retain: bool = False,
    ) -> None:
        """Add the gradient of optimizer `index`'s loss, or with None of one that all share."""
        if loss is not None and weight:
            if not loss.requires_grad:
                raise ValueError(
                    "the loss has no gradient: it was detached, made under no_grad, or depends on "
                    "no trainable parameter. To skip a batch, give None"
                )
            outcome.add(index, loss.detach(), weight)
        elif not self.strategy.sharded:  # There, every process must join each backward pass.
            return
        closing_weight = outcome.shares[index or 0].weight if last else None
        with span("trainlib.backward"):
            scale = self.loss_factor(weight, outcome.total)
            self._reducers[index or 0].backward(loss, scale, retain, closing_weight)

    def loss_factor(self, weight: float, total: float) -> float:
        # Processes average their gradients, so each counts its share that many times.
        return weight * self.strategy.processes.size / total * self.scale.value if weight else 0.0

    def _simultaneous(self, losses: list[Tensor | None], weight: float, outcome: Outcome) -> None:
        if self.strategy.sharded:
            raise ValueError("strategy='fsdp' cannot take a tuple of losses; yield them instead")
        for index, loss in enumerate(losses):
            # `backward(inputs=...)` would give nothing under reentrant activation checkpointing,
            # so the others' gradients are put aside while this loss reaches them too.
            others = [
                p for i, slot in enumerate(self.slots) if i != index for p in slot.parameters()
            ]
            kept = [parameter.grad for parameter in others]
            for parameter in others:
                parameter.grad = None
            more = any(later is not None for later in losses[index + 1 :])
            self._backward(loss, index, weight, outcome, retain=more)
            for parameter, gradient in zip(others, kept, strict=True):
                parameter.grad = gradient

    def _take_turn(self, index: int, outcome: Outcome) -> None:
        """Advance every batch's generator for one optimizer, before any moves on to the next."""
        if outcome.waiting:
            self.slots[index].clear()  # Earlier losses reached these parameters too.
        for batch, turns, recorded in outcome.waiting:
            self._link.recorded = recorded
            with span("trainlib.forward"):
                loss = turns.next()
            try:
                self._backward(loss, index, batch.weight, outcome, turns is outcome.waiting[-1][1])
            except RuntimeError as error:
                explain_stale_graph(error, index)
                raise

    def _finish(self, outcome: Outcome) -> None:
        for _, turns, recorded in outcome.waiting:
            self._link.recorded = recorded
            turns.finish()
        self._link.recorded = None

    def _apply(self, share: Share, index: int, outcome: Outcome) -> None:
        slot = share.slot
        if share.applied or not self._prepare(share, index, outcome):
            return
        slot.stepper.step(self.guard.flag if self.guard.waits(slot) else None)
        share.applied = True
        if outcome.waiting:
            # A fused step leaves no trace, and a graph from before it would be silently wrong.
            torch.autograd.graph.increment_version(slot.parameters())

    def _prepare(self, share: Share, index: int, outcome: Outcome) -> bool:
        """Make the gradients true means, show, check and clip them. False if not to be applied."""
        slot, parameters = share.slot, share.slot.parameters()
        weight = self._reducers[index].settle(share.weight)
        found, sparse = gradients.gradients_of(parameters)
        if share.skipped or not found or not weight:
            return False
        if sparse:
            slot.stepper.allow_sparse()
        # Skipped losses leave less than the whole weight. The limit is in unscaled units.
        if (factor := outcome.total / weight / self.scale.value) != 1:
            torch._foreach_mul_(self.strategy.local(found), factor)
        if self.hooks:
            for hook in self.hooks:
                hook(slot.optimizer)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad = laid_out_as(parameter.grad, parameter)
            if not (found := gradients.gradients_of(parameters)[0]):
                return False
        found = self.strategy.local(found)
        norm = self.strategy.total_norm(gradients.norm_of(found))
        share.row = torch.stack([norm, *share.losses])
        # Processes must decide alike. They share the norm, and a bad loss has spread to it.
        self.guard.inspect(share.row if self.strategy.processes.size == 1 else share.row[:1])
        share.skipped = not self.guard.allows(slot, share.row)
        if slot.limit is not None and not share.skipped:
            torch._foreach_mul_(found, gradients.clip_factor(norm, slot.limit))
        return not share.skipped

    def _search(self, batches: Sequence[Weighted], total: float, cleanup: ExitStack) -> Outcome:
        """Step an optimizer that evaluates the loss as often as it likes. The first one counts."""
        slot, tries = self.slots[0], []

        def closure() -> Tensor:
            tries.append(outcome := self._start(batches, total, cleanup))
            self._take_turn(0, outcome)
            self._finish(outcome)
            if not self._prepare(outcome.shares[0], 0, outcome):
                raise _Abandoned
            return outcome.shares[0].mean()

        before = _Snapshot(slot)
        try:
            slot.optimizer.step(closure)  # type: ignore[arg-type]
        except BaseException as error:
            before.restore()
            if not isinstance(error, _Abandoned):
                raise
            return tries[-1]
        tries[0].shares[0].applied = True
        return tries[0]


class _Snapshot:
    """A closure's optimizer moves the weights before it knows that the step is sound."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._weights = [parameter.detach().clone() for parameter in slot.parameters()]
        self._state = {key: private_copy(value) for key, value in slot.optimizer.state.items()}

    def restore(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._slot.parameters(), self._weights)
        self._slot.optimizer.state.clear()
        self._slot.optimizer.state.update(self._state)
