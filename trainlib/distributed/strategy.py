"""How an estimator and its gradients are spread over processes. This base has just one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from trainlib.distributed.comm import Processes
from trainlib.runtime.device import Placement
from trainlib.runtime.signals import Halt

T = TypeVar("T")


class Reducer:
    """Takes one optimizer's gradients. With several processes, it leaves their average."""

    def backward(
        self, loss: Tensor | None, scale: float, retain: bool = False, closing: float | None = None
    ) -> None:
        """Add the gradient of `scale * loss`.

        `closing` is this process's weight for the step, if no other backward pass will follow.
        """
        if loss is not None:
            scaled = loss if scale == 1 else loss.to(_at_least_float(loss)) * scale
            scaled.backward(retain_graph=retain)

    def settle(self, weight: float) -> float:
        """Finish the gradients, and give the weight behind them over all processes."""
        return weight

    def release(self) -> None:
        """Let go of process groups."""


def _at_least_float(loss: Tensor) -> torch.dtype:
    return torch.promote_types(loss.dtype, torch.float32)  # A loss scale overflows fp16.


def spreading(loss: Tensor) -> Tensor:
    """`loss`, with a NaN gradient if it is not finite, so that every process finds out."""
    return loss * (loss.detach() * 0 + 1)


def leaves_of(loss: Tensor) -> set[int] | None:
    """The ids of the tensors that `loss` will give a gradient; None if the graph hides some."""
    if loss.grad_fn is None:
        return None
    found, seen = set(), {None}
    pending: list[Any] = [loss.grad_fn]
    for node in pending:
        if children := node.next_functions:
            if isinstance(node, BackwardCFunction) and hasattr(node, "run_function"):
                return None  # Reentrant activation checkpointing.
            for child, _ in children:
                if child not in seen:
                    seen.add(child)
                    pending.append(child)
        elif hasattr(node, "variable"):
            found.add(id(node.variable))
    return found


class Strategy:
    sharded = False

    def __init__(self, estimator: nn.Module, placement: Placement, processes: Processes) -> None:
        self.estimator = estimator
        self.placement = placement
        self.processes = processes

    def prepare(self) -> None:
        """Put the estimator on its device, the same in every process."""
        self.placement.module(self.estimator)
        if self.processes.size > 1:
            self._broadcast([*self.estimator.parameters(), *self.estimator.buffers()])

    def _broadcast(self, tensors: list[Tensor]) -> None:
        refuse_lazy(tensors, "training in several processes")
        shapes = self.processes.gather([tuple(tensor.shape) for tensor in tensors])
        for rank, theirs in enumerate(shapes):
            if theirs != shapes[0]:
                main, other = next(p for p in zip_longest(shapes[0], theirs) if p[0] != p[1])
                raise ValueError(
                    f"a weight or buffer has the shape {main} in process 0 and {other} in process "
                    f"{rank}; build the same estimator in every process"
                )
        self.processes.broadcast(tensors)

    def reducer(self, parameters: Callable[[], list[Tensor]], halt: Halt, spread: bool) -> Reducer:
        return Reducer()

    def call(self, function: Callable[[], T]) -> T:
        """Run code that uses the estimator's weights for training."""
        return function()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """A block in which each process may use the estimator on its own."""
        yield

    def local(self, gradients: list[Tensor]) -> list[Tensor]:
        """The parts of `gradients` that this process holds."""
        return gradients

    def total_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def whole(self, state: T) -> T:
        """`state` with every tensor in one piece, to be saved."""
        return state

    def like(self, value: Any, target: Any) -> Any:
        """A whole tensor, laid out as `target` is."""
        return value


def refuse_lazy(tensors: Sequence[Tensor], purpose: str) -> None:
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ValueError(f"{purpose} needs lazy layers to be built; call the model once first")
