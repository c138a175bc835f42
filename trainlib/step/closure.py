"""The step for an optimizer that evaluates the loss itself, such as LBFGS or SAM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from trainlib.model.batch_weighing import MicroBatch
from trainlib.optim.optimizers import NamedOptimizer
from trainlib.step.eager import EagerStep
from trainlib.step.output import StepOutput
from trainlib.utils import torch_compat
from trainlib.utils.tree import private_copy


class ClosureStep(EagerStep):
    """An evaluation is an eager step short of `optimizer.step`. The first one is reported."""

    def _run(self, microbatches: Sequence[MicroBatch], total_weight: float) -> StepOutput:
        (optimizer,) = self._optimizers
        evaluate_once, own_caller = super()._run, self._caller
        outputs: list[StepOutput] = []

        def closure() -> Tensor:
            outputs.append(evaluate_once(microbatches, total_weight))
            (update,) = outputs[-1].updates
            update.applied &= bool(update.losses)  # A batch with no items has none.
            if not update.applied:
                raise _NoUsableLoss
            return update.mean_loss() * update.weight if self._is_sum else update.mean_loss()

        try:
            with _undone_on_error(optimizer) as weights:
                if optimizer.starts_from_gradients:
                    primed = _primed(closure, optimizer.parameters(), weights)
                    self._caller = own_caller.without_records()
                    optimizer.optimizer.step(primed)  # type: ignore[arg-type]
                else:
                    optimizer.optimizer.step(closure)  # type: ignore[arg-type]
        except _NoUsableLoss:
            outputs[-1].recorded = outputs[0].recorded
            return outputs[-1]
        finally:
            self._caller = own_caller
        return outputs[0]

    def _step_optimizer(self, optimizer: NamedOptimizer) -> None:
        """Nothing: this runs inside the optimizer's own `step`."""


class _NoUsableLoss(Exception):
    """Leaves an optimizer's closure after a loss that was None or not finite."""


@contextmanager
def _undone_on_error(optimizer: NamedOptimizer) -> Iterator[list[Tensor]]:
    """The optimizer moves the weights before it knows whether the step will be sound."""
    weights = [parameter.detach().clone() for parameter in optimizer.parameters()]
    state = {key: private_copy(value) for key, value in optimizer.optimizer.state.items()}
    try:
        yield weights
    except BaseException:
        with torch.no_grad():
            torch_compat.foreach_copy_(optimizer.parameters(), weights)
        optimizer.optimizer.state.clear()
        optimizer.optimizer.state.update(state)
        raise


def _primed(
    closure: Callable[[], Tensor], parameters: list[Tensor], weights: list[Tensor]
) -> Callable[[], Tensor]:
    """Evaluate now, since some versions of SAM expect gradients before they call their closure.

    Others begin with that call. They get this evaluation again, which spares them a third pass.
    """
    unused = [closure()]
    gradients = [private_copy(parameter.grad) for parameter in parameters]

    def primed_closure() -> Tensor:
        loss = unused.pop() if unused else None
        if loss is None or not all(map(torch.equal, parameters, weights)):
            return closure()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss

    return primed_closure
