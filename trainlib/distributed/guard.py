"""Turn a collective of the user's that the ranks do not call alike into an error on all of them.

A batch that does not divide evenly gives the ranks other shapes, or leaves one with no batch. An
`all_gather` in `loss` would then abort the process or wait for ever. So before each of the user's
collectives, and before each of trainlib's, the ranks tell one another what they are about to do.
That goes on past the first step only in a run that has such collectives.
"""

import inspect
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.utils.tree import leaves

# Methods of a process group, under the names of each version of torch. The first argument of these
# has the same shapes on all ranks, and that of the others need not.
_OF_ONE_SHAPE = ("allgather", "all_gather_single", "allreduce", "broadcast", "reduce")
_EXCHANGES = ("alltoall", "alltoall_base", "all_to_all_single")
_OTHERS = (*_EXCHANGES, "reduce_scatter", "reduce_scatter_single", "gather", "scatter", "barrier")
_LIBRARIES = ("trainlib.", "torch.distributed.fsdp", "torch.distributed.tensor")
_PASSING_ON = ("torch.distributed.", "torch.overrides", "torch.utils._contextlib")
_NOTHING = "none"


class CollectiveGuard:
    """Compares the ranks' next collectives. Every rank must call its methods at the same points.

    Attributes:
        calls: The user's collectives so far.
    """

    def __init__(self, before: Callable[[], None], group: Callable[[], Any]) -> None:
        """`before` is called ahead of each check of the user's. `group` gives one on the host."""
        self._before, self._group = before, group
        self._is_watching = self._is_alert = self._has_seen_one = self._are_all_here = False
        self.calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block in which this thread's collectives are checked."""
        thread = threading.get_ident()

        def checked(name: str, method: Any) -> Any:
            @wraps(method)
            def call(group: Any, *args: Any, **kwargs: Any) -> Any:
                is_whole = threading.get_ident() == thread and group.size() == dist.get_world_size()
                if is_whole and not (caller := _caller()).startswith(_LIBRARIES):
                    self._check(_described(name, args), caller)
                return method(group, *args, **kwargs)

            return call

        # torch has no hook on collectives, and a dispatch mode would slow every operation.
        with ExitStack() as stack:
            for name in (*_OF_ONE_SHAPE, *_OTHERS):
                if (method := vars(dist.ProcessGroup).get(name)) is not None:
                    setattr(dist.ProcessGroup, name, checked(name, method))
                    stack.callback(setattr, dist.ProcessGroup, name, method)
            self._is_watching = self._is_alert = True
            try:
                yield
            finally:
                self._is_watching = self._is_alert = self._has_seen_one = False

    @contextmanager
    def alert(self) -> Iterator[None]:
        """A block in which a rank may have no batch before it has seen any collective."""
        was_alert, self._is_alert = self._is_alert, self._is_watching
        try:
            yield
        finally:
            self._is_alert = was_alert or self._has_seen_one

    def relax(self) -> None:
        """Call it after a training step."""
        self._is_alert = self._has_seen_one

    def before_own_collective(self) -> None:
        self._are_all_here = False
        if self._is_alert:
            self._compare(_NOTHING)

    def _check(self, call: str, caller: str) -> None:
        self.calls += 1
        # SyncBatchNorm's shapes always agree, so only its first call can find a rank absent.
        if not (caller.startswith("torch.nn.modules.") and self._are_all_here):
            self._is_alert = self._has_seen_one = self._are_all_here = True
            self._before()
            self._compare(call)

    def refuse_dummy_batch(self, is_dummy: bool) -> None:
        """Call it after a loss that has made a collective, which would count a dummy's items."""
        self._compare("none, for want of items," if is_dummy else "one that counts its items")

    def _compare(self, own: str) -> None:
        group = self._group()
        sent = torch.full((group.size(),), zlib.crc32(own.encode()), device="cpu")
        dist.all_to_all_single(codes := torch.empty_like(sent), sent, group=group)
        if torch.equal(codes, sent):
            return
        calls = [own] * group.size()
        dist.all_gather_object(calls, own, group=group)
        other = next(rank for rank, each in enumerate(calls) if each != calls[0])
        raise ValueError(
            f"your code's next collective is {calls[0]} in process 0 and {calls[other]} in process "
            f"{other}, which would hang or abort. That happens when a batch does not divide evenly "
            f"among the {len(calls)} processes. In training, use a batch_size that does and "
            "drop_last=True; evaluate on a number of items that does, or call no collective unless "
            "self.training, since Pooled and torchmetrics cover all ranks already"
        )


def _described(name: str, args: tuple[Any, ...]) -> str:
    tensors = leaves(args[:1] if name in _OF_ONE_SHAPE else ())
    shapes = [tuple(each.shape) for each in tensors if isinstance(each, Tensor)]
    return f"{name} of {', '.join(map(str, shapes))}" if shapes else name


def _caller() -> str:
    """The module that has called the wrapper that asks, through torch's own functions."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame := frame.f_back:
        module: str = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "__torch_function__":  # A mode passes the call on.
            continue
        if module.startswith(_LIBRARIES) or not module.startswith(_PASSING_ON):
            return module
    return ""
