"""A copy of the estimator in each process, with gradients averaged by DistributedDataParallel.

Wrapping the estimator would miss `loss`. Each optimizer has a wrapper of its own instead, around
a module that holds only its parameters and passes on the loss that it is given.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainlib.distributed.comm import own_group
from trainlib.distributed.strategy import Reducer, Strategy, leaves_of, spreading
from trainlib.runtime.signals import Halt


class Replicated(Strategy):
    def reducer(self, parameters: Callable[[], list[Tensor]], halt: Halt, spread: bool) -> Reducer:
        return _Averager(self, parameters, halt, spread)


class _Tie(torch.autograd.Function):
    """Puts parameters in a loss's graph with no gradient, so that DDP never waits for one."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (gradients[0], *[None] * ctx.count)


class _Holder(nn.Module):
    def __init__(self, parameters: list[Tensor], sparse: list[nn.Module]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only from a module that it can see is sparse.
        self.sparse = nn.ModuleList(sparse)
        inside = {id(parameter) for parameter in self.sparse.parameters()}
        self.dense = nn.ParameterList(p for p in parameters if id(p) not in inside)

    def forward(self, loss: Tensor, unreached: list[Tensor]) -> Any:
        tie: Any = _Tie
        return tie.apply(loss, *unreached) if unreached else loss


class _Averager(Reducer):
    """Beside DDP's reduction runs one ballot: weights, parameters in use, and wishes to halt."""

    def __init__(
        self, strategy: Strategy, parameters: Callable[[], list[Tensor]], halt: Halt, spread: bool
    ) -> None:
        self._strategy, self._all, self._halt, self._spread = strategy, parameters, halt, spread
        self._parameters: list[Tensor] = []
        self._wrapper: DistributedDataParallel | None = None
        self._ballot: Callable[[], Sequence[float]] | None = None

    def backward(
        self, loss: Tensor | None, scale: float, retain: bool = False, closing: float | None = None
    ) -> None:
        if loss is None:
            return
        loss = spreading(loss) if self._spread else loss
        reached = None if closing is None else leaves_of(loss)
        if closing is None or reached is None:
            super().backward(loss, scale, retain)
        else:  # The last backward pass overlaps with the reduction.
            self._reduce(loss, scale, reached, closing)

    def settle(self, weight: float) -> float:
        if self._ballot is None:
            self._reduce(None, 1, set(), weight)
        assert self._ballot is not None
        sums, self._ballot = self._ballot(), None
        parameters = self._all()
        for parameter, users in zip(parameters, sums[1:], strict=False):
            if not users:
                parameter.grad = None  # As in one process: no momentum, no weight decay.
        self._halt.decide(sums[1 + 2 * len(parameters) :])
        return sums[0]

    def release(self) -> None:
        self._wrapper, self._ballot, self._parameters = None, None, []

    def _reduce(self, loss: Tensor | None, scale: float, reached: set[int], weight: float) -> None:
        parameters = self._all()
        for parameter in () if weight else parameters:
            parameter.grad = None  # Left by the turn of another optimizer that shares it.
        used = [id(p) in reached or p.grad is not None for p in parameters]
        flags = [bool(weight) and p.requires_grad for p in parameters]
        votes = [weight, *used, *flags, *self._halt.votes()]
        self._ballot = self._strategy.processes.start_sum(votes)
        if weight:
            self._average(loss, scale, reached, list(compress(parameters, flags)))
            return
        # `loss` may freeze and unfreeze parameters, and may not have run here. Follow the others.
        trainable = list(compress(parameters, self._ballot()[1 + len(parameters) :]))
        frozen = [parameter for parameter in trainable if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        self._average(None, 1, reached, trainable)
        for parameter in frozen:
            parameter.requires_grad_(False)

    def _average(
        self, loss: Tensor | None, scale: float, reached: set[int], trainable: list[Tensor]
    ) -> None:
        if not trainable:
            super().backward(loss, scale)
            return
        if list(map(id, trainable)) != list(map(id, self._parameters)):
            self._wrap(trainable)  # DDP never notices a parameter that is unfrozen later.
        self._pass_through(loss, scale, [p for p in trainable if id(p) not in reached])

    def _pass_through(self, loss: Tensor | None, scale: float, unreached: list[Tensor]) -> None:
        assert self._wrapper is not None
        for weight in self._wrapper.module.sparse.parameters():
            if weight.grad is None and any(weight is parameter for parameter in unreached):
                weight.grad = _no_rows(weight)
        root = self._parameters[0].new_zeros(()).real if loss is None else loss
        super().backward(self._wrapper(root, unreached), scale)

    def _wrap(self, parameters: list[Tensor]) -> None:
        self._wrapper, self._parameters = None, parameters
        own = set(map(id, parameters))
        sparse: list[nn.Module] = [
            module
            for module in self._strategy.estimator.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and id(module.weight) in own
        ]
        # Put aside first: a new DDP moves gradients into its buckets, which the next pass fills.
        kept = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        holder = _Holder(parameters, sparse)
        self._wrapper = DistributedDataParallel(
            holder, process_group=own_group("device"), init_sync=False, gradient_as_bucket_view=True
        )
        # DDP lays its buckets out anew after one pass, which changes the order of its sums.
        # Spending that pass here makes the first step after a resume round like any other.
        touches = [parameter.sum().real.float() for parameter in holder.dense]
        loss = torch.stack(touches).sum() if touches else None
        self._pass_through(loss, 1, list(holder.sparse.parameters()))
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient


def _no_rows(weight: Tensor) -> Tensor:
    """A sparse gradient of zero."""
    empty = torch.zeros_like(weight[:0]).to_sparse(1)
    return empty.sparse_resize_(weight.shape, 1, weight.ndim - 1)
