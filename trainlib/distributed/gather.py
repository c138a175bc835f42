"""`gather`: join the ranks' rows of a batch, with gradients.

Each rank puts its rows in their place among zeros, and the ranks add those up. The backward pass
adds up the gradients in the same way. So a rank with no part in the batch only has to send zeros,
which it does from wherever it waits; see `CollectiveGuard`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from trainlib.distributed.comm import connect, scope
from trainlib.distributed.guard import EVERY_RANK, CollectiveGuard, Share, SumOfRows


def gather(tensor: Tensor) -> Tensor:
    """Return the rows of all ranks, in the batch's order, with gradients.

    Ranks may have unequal rows or none. In one process, and in `predict`, it is the tensor itself.
    Outside `loss` and `metrics`, every rank must call it.

    ```python
    a, b = gather(self(x)), gather(self(y))
    return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))
    ```
    """
    if scope.world_size == 1 or scope.share is None:
        return tensor
    may_compile = "torch._dynamo" in sys.modules
    result: Tensor = (torch.compiler.disable(_gather) if may_compile else _gather)(tensor)
    return result


def _gather(tensor: Tensor) -> Tensor:
    assert scope.share is not None
    if has_torch_function((tensor,)):  # A mode then sees one operation.
        return handle_torch_function(gather, (tensor,), tensor)
    if scope.world_size is None:  # There has been no trainer yet.
        connect(tensor.device)
        return gather(tensor)
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        given = "one with no dimensions" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"gather joins the rows of a tensor, not {given}")
    share = Share(EVERY_RANK) if scope.share.batch == EVERY_RANK else scope.share
    share.gathers += 1
    if share.batch is None or torch.jit.is_tracing():  # The main rank alone traces a graph.
        return tensor
    return _joined(tensor[:0] if share.is_dummy else tensor, share)


def _joined(own: Tensor, share: Share) -> Tensor:
    assert scope.guard is not None and share.batch is not None
    shape = own.shape[1:]
    text = f"gather {share.gathers} of batch {share.batch + 1} ({own.dtype} rows of {tuple(shape)})"
    call = SumOfRows(text, share.batch, len(own), shape, own.dtype, own.device.type)
    rows, rank = scope.guard.before_gather(call), torch.distributed.get_rank()
    before, after = (own.new_zeros(sum(some), *shape) for some in (rows[:rank], rows[rank + 1 :]))
    add: Any = _Sum
    result: Tensor = add.apply(torch.cat([before, own, after]), call, scope.guard)
    return result


class _Sum(torch.autograd.Function):
    """An all-reduce that has been announced. Its gradient is another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: SumOfRows, guard: CollectiveGuard) -> Tensor:
        ctx.call, ctx.guard = call, guard
        return call.run(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call._replace(text=f"the backward pass of {ctx.call.text}")
        ctx.guard.before_gather(call)
        add: Any = _Sum
        return add.apply(gradients[0], call, ctx.guard), None, None


@contextmanager
def without_gathering() -> Iterator[None]:
    """A block in which `gather` gives its tensor, so that one rank alone may run the estimator."""
    outer, scope.share = scope.share, None
    try:
        yield
    finally:
        scope.share = outer
