"""Turn a collective of the user's that the ranks do not call alike into an error on all of them.

A batch that does not divide evenly gives the ranks other shapes, or leaves one with no batch. An
`all_gather` in `loss` would then abort the process or wait for ever. So before each of the user's
collectives, and before each of trainlib's, the ranks tell one another what they are about to do.
That goes on past the first step only in a run that has such collectives, or while a rank is idle.

`trainlib.gather` is announced in the same way, and a rank that has no part in its batch joins in.
"""

import inspect
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.distributed.groups import process_group
from trainlib.utils.tree import leaves

# Methods of a process group, under the names of each version of torch. The first argument of these
# has the same shapes on all ranks, and that of the others need not.
_OF_ONE_SHAPE = ("allgather", "all_gather_single", "allreduce", "broadcast", "reduce")
_EXCHANGES = ("alltoall", "alltoall_base", "all_to_all_single")
_OTHERS = (*_EXCHANGES, "reduce_scatter", "reduce_scatter_single", "gather", "scatter", "barrier")
_LIBRARIES = ("trainlib.", "torch.distributed.fsdp", "torch.distributed.tensor")
_PASSING_ON = ("torch.distributed.", "torch.overrides", "torch.utils._contextlib")
_NOTHING = "none"

EVERY_RANK = -1
"""In place of a batch's number, for code that all ranks run, such as a callback."""


@dataclass
class Share:
    """One rank's part of a batch.

    Attributes:
        batch: The number, within a step or a pass, under which the other ranks hold the rest. None
            if the batch was cut with no regard to `gather`, and must be read again if that is used.
        gathers: The calls of `gather` so far.
    """

    batch: int | None
    is_dummy: bool = False
    gathers: int = 0


class SumOfRows(NamedTuple):
    """An all-reduce of `gather`'s, with all that another rank needs in order to send zeros.

    Attributes:
        rows: Those that this rank has given.
    """

    text: str
    batch: int
    rows: int
    row_shape: torch.Size
    dtype: torch.dtype
    device_type: str

    def run(self, tensor: Tensor) -> Tensor:
        # Not every backend adds booleans and short integers. Beside zeros, their bytes will do.
        has_sum = tensor.is_floating_point() or tensor.is_complex()
        sent = tensor if has_sum else tensor.view(-1).view(torch.uint8)
        dist.all_reduce(sent, group=process_group("host" if tensor.is_cpu else "device"))
        return tensor

    def send_zeros(self, rows: int) -> None:
        self.run(torch.zeros(rows, *self.row_shape, dtype=self.dtype, device=self.device_type))


class CollectiveGuard:
    """Compares the ranks' next collectives. Every rank must call its methods at the same points.

    Attributes:
        calls: The user's collectives so far.
        batches: The numbers of those that this rank has begun in the step or pass under way.
    """

    def __init__(self, before: Callable[[], None], group: Callable[[], Any]) -> None:
        """`before` is called ahead of each check of the user's. `group` gives one on the host."""
        self._before, self._group = before, group
        self._is_watching = self._is_alert = self._has_seen_one = self._are_all_here = False
        self.calls = 0
        self.batches: set[int | None] = set()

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

    def expect_idle_rank(self) -> None:
        """Call it before a training step in which some rank lacks a batch that another has."""
        self._is_alert = self._is_watching

    def relax(self) -> None:
        """Call it after a training step. A `loss` may still gather after its last yield."""
        self.before_own_collective()
        self._is_alert = self._has_seen_one

    def before_own_collective(self) -> None:
        self._are_all_here = False
        if self._is_alert:
            self._compare(_NOTHING)

    def before_gather(self, call: SumOfRows) -> list[int]:
        """Wait until all ranks are ready for `call`, and return the rows of each."""
        self._is_alert = self._has_seen_one = self._is_watching
        self._before()
        return self._compare(call.text, call)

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

    def _compare(self, own: str, call: SumOfRows | None = None) -> list[int]:
        """Send zeros to the gathers of other batches until it is this rank's turn."""
        group = self._group()
        message = [zlib.crc32(own.encode()), 0 if call is None else call.rows]
        sent = torch.tensor([message] * group.size(), device="cpu")
        while True:
            dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
            codes, rows = received.T.tolist()
            if len(set(codes)) == 1:
                return list(rows)
            plans = [_Plan(own, call, self.batches)] * group.size()
            dist.all_gather_object(plans, plans[0], group=group)
            chosen = _next_gather(plans)
            rows = [n * (each.text == chosen.text) for n, each in zip(rows, plans, strict=True)]
            if chosen.text == own:
                return list(rows)
            self._has_seen_one = self._is_watching
            chosen.send_zeros(sum(rows))
            self._before()


class _Plan(NamedTuple):
    """What a rank is about to do, and the batches that it has a part in."""

    text: str
    call: SumOfRows | None
    batches: set[int | None]


def _next_gather(plans: list[_Plan]) -> SumOfRows:
    """Return the earliest at which all ranks that have a part in its batch have arrived."""
    calls = sorted((each.call for each in plans if each.call), key=lambda call: call.batch)
    for call in calls:
        needed = (each for each in plans if call.batch in (EVERY_RANK, *each.batches))
        if all(each.text == call.text for each in needed):
            return call
    other = next(rank for rank, each in enumerate(plans) if each.text != plans[0].text)
    advice = (
        f"That happens when a batch does not divide evenly among the {len(plans)} processes. "
        "Use trainlib.gather, which takes any batch. For other collectives, use a batch_size that "
        "does and drop_last=True, and call them only if self.training"
    )
    if calls:
        advice = (
            "Every process that has items must gather the same tensors, padded to one shape, and "
            "its loss must use them"
        )
    raise ValueError(
        f"your code's next collective is {plans[0].text} in process 0 and {plans[other].text} in "
        f"process {other}, which would hang or abort. {advice}"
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
