"""A copy of the estimator on each rank, with gradients averaged by DistributedDataParallel.

DDP hooks into `forward`, so wrapping the estimator would miss `loss`. Each optimizer has a wrapper
of its own instead, around a module that holds only its parameters and returns the loss it is given.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainlib.distributed.comm import has_gathered
from trainlib.distributed.groups import process_group
from trainlib.distributed.strategy import (
    DataParallelStrategy,
    GradientReducer,
    StopFlags,
    backward_for_others,
    reached_parameters,
    scaled_backward,
    with_nan_gradient_if_non_finite,
)
from trainlib.utils.torch_compat import has_backend

# Up to so many bytes for a rank to send, gloo's ring spends its time waiting for messages.
_MOST_EXCHANGED = 2**19


class DDPStrategy(DataParallelStrategy):
    """Every rank holds all the weights and all the optimizer state."""

    def prepare(self) -> None:
        if self.device.type == "cuda" and has_backend("nccl"):
            _refuse_sparse(self.estimator)
        _refuse_sharded(self.estimator)
        super().prepare()
        self.broadcast_initial([*self.estimator.parameters(), *self.estimator.buffers()])

    def reducer(
        self, parameters: Callable[[], list[Tensor]], stop: StopFlags, spread_nan: bool
    ) -> GradientReducer:
        return _DDPReducer(self, parameters, stop, spread_nan)


class _AttachUnused(torch.autograd.Function):
    """Puts parameters in a loss's graph with no gradient, so that DDP never waits for one."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (gradients[0], *[None] * ctx.count)


class _ParameterHolder(nn.Module):
    """The module that DDP wraps: one optimizer's parameters, and a `forward` that does no work."""

    def __init__(self, parameters: list[Tensor], sparse: list[nn.Module]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only from a module that it can see is sparse.
        self.sparse = nn.ModuleList(sparse)
        inside = {id(parameter) for parameter in self.sparse.parameters()}
        self.dense = nn.ParameterList(p for p in parameters if id(p) not in inside)

    def forward(self, loss: Tensor, unused: list[Tensor]) -> Any:
        attach: Any = _AttachUnused
        return attach.apply(loss, *unused) if unused else loss


class _DDPReducer(GradientReducer):
    """Averages one optimizer's gradients over the ranks, in the step's last backward pass.

    One extra all-reduce per step carries the batch weight, a flag for each parameter that is used,
    a flag for each that is trainable, and the stop requests.
    """

    def __init__(
        self,
        strategy: DDPStrategy,
        parameters: Callable[[], list[Tensor]],
        stop: StopFlags,
        spread_nan: bool,
    ) -> None:
        self._strategy = strategy
        self._parameters = parameters
        self._stop = stop
        self._spread_nan = spread_nan
        self._ddp: DistributedDataParallel | None = None
        self._wrapped: list[Tensor] = []
        self._has_passed_on = False  # Whether a loss with no weight has left gradients.
        self._wait_for_flags: Callable[[], Sequence[float]] | None = None

    def backward(
        self,
        loss: Tensor | None,
        scale: float,
        retain_graph: bool = False,
        final_weight: float | None = None,
    ) -> None:
        if loss is None:
            return
        if not scale:
            if has_gathered() and loss.requires_grad:
                backward_for_others(loss, retain_graph)
                self._has_passed_on = True
            return
        if self._spread_nan:
            loss = with_nan_gradient_if_non_finite(loss)
        # A rank that is reducing already could not join the backward pass of another's `gather`.
        reached = None if final_weight is None or has_gathered() else reached_parameters(loss)
        if final_weight is None or reached is None:
            scaled_backward(loss, scale, retain_graph)
        else:  # The last backward pass overlaps with the reduction.
            self._reduce(loss, scale, reached, final_weight)

    def finish(self, weight: float) -> float:
        if self._wait_for_flags is None:
            self._reduce(None, 1, set(), weight)
        assert self._wait_for_flags is not None
        sums, self._wait_for_flags = self._wait_for_flags(), None
        parameters = self._parameters()
        for parameter, users in zip(parameters, sums[1:], strict=False):
            if not users:
                parameter.grad = None  # As in one process: no momentum, no weight decay.
        self._stop.agree(sums[1 + 2 * len(parameters) :])
        self._has_passed_on = False
        return sums[0]

    def close(self) -> None:
        self._ddp, self._wait_for_flags, self._wrapped = None, None, []

    def _reduce(self, loss: Tensor | None, scale: float, reached: set[int], weight: float) -> None:
        parameters = self._parameters()
        if not weight and not self._has_passed_on:
            for parameter in parameters:
                parameter.grad = None  # Left by another optimizer that shares the parameter.
        used = [id(p) in reached or p.grad is not None for p in parameters]
        trainable = [bool(weight) and p.requires_grad for p in parameters]
        message = [weight, *used, *trainable, *self._stop.flags()]
        self._wait_for_flags = self._strategy.comm.start_all_reduce(message)
        if weight:
            self._average(loss, scale, reached, list(compress(parameters, trainable)))
            return
        # `loss` may freeze and unfreeze parameters, and it has not run here, so follow the others.
        theirs = list(compress(parameters, self._wait_for_flags()[1 + len(parameters) :]))
        frozen_here = [parameter for parameter in theirs if not parameter.requires_grad]
        for parameter in frozen_here:
            parameter.requires_grad_(True)
        self._average(None, 1, reached, theirs)
        for parameter in frozen_here:
            parameter.requires_grad_(False)

    def _average(
        self, loss: Tensor | None, scale: float, reached: set[int], trainable: list[Tensor]
    ) -> None:
        if not trainable:
            super().backward(loss, scale)
            return
        if list(map(id, trainable)) != list(map(id, self._wrapped)):
            self._wrap(trainable)  # DDP never notices a parameter that is unfrozen later.
        self._backward_through_ddp(loss, scale, [p for p in trainable if id(p) not in reached])

    def _backward_through_ddp(
        self, loss: Tensor | None, scale: float, unused: list[Tensor]
    ) -> None:
        assert self._ddp is not None
        for weight in self._ddp.module.sparse.parameters():
            if weight.grad is None and any(weight is parameter for parameter in unused):
                weight.grad = _sparse_zeros_like(weight)
        root = self._wrapped[0].new_zeros(()).real if loss is None else loss
        scaled_backward(self._ddp(root, unused), scale)

    def _wrap(self, parameters: list[Tensor]) -> None:
        self._ddp, self._wrapped = None, parameters
        own = set(map(id, parameters))
        sparse: list[nn.Module] = [
            module
            for module in self._strategy.estimator.modules()
            if _is_sparse(module) and id(module.weight) in own
        ]
        # A new DDP moves existing gradients into its buckets, which the next pass would overwrite.
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        holder = _ParameterHolder(parameters, sparse)
        self._ddp = DistributedDataParallel(
            holder,
            process_group=process_group("device"),
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        size = sum(each.nbytes for each in parameters) * (self._strategy.comm.world_size - 1)
        if size <= _MOST_EXCHANGED and not sparse and _is_on_gloo(parameters):
            self._ddp.register_comm_hook(process_group("device"), _average_in_one_round)
        # DDP rebuilds its buckets after one pass, which changes the order of its sums.
        # Spending that pass here makes the first step after a resume round like any other.
        sums = [parameter.sum().real.float() for parameter in holder.dense]
        loss = torch.stack(sums).sum() if sums else None
        self._backward_through_ddp(loss, 1, list(holder.sparse.parameters()))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def _is_on_gloo(parameters: list[Tensor]) -> bool:
    is_real_on_cpu = all(each.is_cpu and each.is_floating_point() for each in parameters)
    return is_real_on_cpu and has_backend("gloo", process_group("device"))


def _average_in_one_round(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Each rank sends its gradients to all the others, and all add them up in the same order."""
    own, size = bucket.buffer(), group.size()
    sent = own.expand(size, -1) / size
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    result = torch.futures.Future[Tensor]()
    result.set_result(torch.sum(received, 0, out=own))
    return result


def _is_sparse(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


def _refuse_sparse(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if _is_sparse(module) and module.get_parameter("weight").requires_grad:
            raise ValueError(
                f"{name} has sparse=True, and NCCL cannot all-reduce sparse gradients; make it "
                "dense, or call torch.distributed.init_process_group('gloo') before the Trainer"
            )


def _refuse_sharded(root: nn.Module) -> None:
    for name, parameter in root.named_parameters():
        if hasattr(parameter, "device_mesh"):  # Importing DTensor is slow.
            raise ValueError(
                f"{name} is sharded already. After fully_shard, pass strategy='fsdp'; tensor "
                "parallelism is not supported, since each process gets other items"
            )


def _sparse_zeros_like(weight: Tensor) -> Tensor:
    empty = torch.zeros_like(weight[:0]).to_sparse(1)
    return empty.sparse_resize_(weight.shape, 1, weight.ndim - 1)
