"""What a way of training on several ranks must provide. The base classes serve one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from trainlib.distributed.comm import Communicator, GroupCommunicator
from trainlib.distributed.meta import is_on_meta, materialise
from trainlib.utils import torch_compat

T = TypeVar("T")

Feature: TypeAlias = Literal["ema", "tuple of losses", "export", "tracing", "rehearsal"]
"""What a strategy may refuse."""


class StopFlags(Protocol):
    """Requests to stop. They travel with a reducer's all-reduce, which saves one of their own."""

    def flags(self) -> Sequence[float]: ...
    def agree(self, sums: Sequence[float]) -> None: ...


class GradientReducer:
    """Runs the backward passes for one optimizer. On several ranks it averages the gradients."""

    def backward(
        self,
        loss: Tensor | None,
        scale: float,
        retain_graph: bool = False,
        final_weight: float | None = None,
    ) -> None:
        """Add the gradient of `scale * loss`. A scale of 0 means that the loss does not count.

        `final_weight` is this rank's weight for the step, if no other backward pass will follow.
        """
        if loss is not None and scale:
            scaled_backward(loss, scale, retain_graph)

    def finish(self, weight: float) -> float:
        """Complete the reduction. From this rank's weight for the step, give that of all ranks."""
        return weight

    def close(self) -> None:
        """Let go of process groups and of what a failed step has left."""


class Strategy:
    """Owns how an estimator's weights, gradients and saved state are spread over the ranks."""

    needs_dummy_batches = False
    """Whether a rank that has no items in a step must run `loss` all the same."""
    can_differentiate_alone = True
    """Whether gradients can be taken within `without_collectives`."""

    def __init__(self, estimator: nn.Module, device: torch.device, comm: Communicator) -> None:
        self.estimator = estimator
        self.device = device
        self.comm = comm

    def prepare(self) -> None:
        """Put the estimator on its device, with the same weights on every rank."""
        if is_on_meta(self.estimator):
            materialise(self.estimator, self.device, self.comm)
        self.estimator.to(self.device)

    def refusal(self, feature: Feature) -> str | None:
        """Why this strategy cannot do `feature`, or None if it can."""
        return None

    def require(self, feature: Feature) -> None:
        if reason := self.refusal(feature):
            raise ValueError(reason)

    def reducer(
        self, parameters: Callable[[], list[Tensor]], stop: StopFlags, spread_nan: bool
    ) -> GradientReducer:
        """With `spread_nan`, a non-finite loss on one rank gives NaN gradients on all."""
        return GradientReducer()

    def run_training_code(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call code of the estimator's whose result will be differentiated."""
        return function(*args, **kwargs)

    def sync_buffers(self) -> None:
        """Give every rank the main rank's buffers."""

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """A block in which each rank may run the estimator as often as it likes."""
        yield

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return torch_compat.total_norm(gradients)

    def gradient_norm_on_host(self, gradients: list[Tensor]) -> float:
        return torch_compat.total_norm_on_host(gradients)

    def scale_gradients(self, gradients: list[Tensor], factor: float | Tensor) -> None:
        if isinstance(factor, Tensor) and not factor.is_cpu:
            # An optimizer may also hold a scalar that is no parameter, and so stayed on the CPU.
            for gradient in [each for each in gradients if each.is_cpu]:
                gradient.mul_(factor.cpu())
            gradients = [each for each in gradients if not each.is_cpu]
        torch_compat.foreach_mul_(gradients, factor)

    def is_sharded(self, tensor: Tensor) -> bool:
        """Whether each rank holds a part of it."""
        return False

    def sharded_parameters(self) -> dict[torch.Size, Tensor]:
        """For each shape, one of the estimator's sharded parameters."""
        return {each.shape: each for each in self.estimator.parameters() if self.is_sharded(each)}

    def local_part(self, tensor: Tensor) -> Tensor:
        return tensor

    def host_copy(self, tensor: Tensor) -> Tensor:
        """A copy that takes no room on the device. Of a sharded tensor it is sharded, and does."""
        if self.is_sharded(tensor):
            return tensor.detach().clone()
        return tensor.detach().to("cpu", copy=True)

    def gather(self, tensor: Tensor) -> Tensor | None:
        """A copy of a sharded tensor in one piece, on the main rank's CPU. The others get None."""
        raise NotImplementedError

    def scatter_like(self, value: Any, target: Any) -> Any:
        """A saved value, spread over the ranks as `target` is."""
        return value


class DataParallelStrategy(Strategy):
    """What DDP and FSDP have in common: every rank trains the same model on other items."""

    comm: GroupCommunicator

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        with self.comm.guard.alert():
            yield

    def sync_buffers(self) -> None:
        self.comm.broadcast(self.estimator.buffers())

    def broadcast_initial(self, tensors: list[Tensor]) -> None:
        refuse_lazy(tensors, "training in several processes")
        shapes = self.comm.all_gather([tuple(tensor.shape) for tensor in tensors])
        for rank, theirs in enumerate(shapes):
            if theirs != shapes[0]:
                main, other = next(p for p in zip_longest(shapes[0], theirs) if p[0] != p[1])
                raise ValueError(
                    f"a weight or buffer has the shape {main} in process 0 and {other} in process "
                    f"{rank}; build the same estimator in every process"
                )
        self.comm.broadcast(tensors)


def scaled_backward(loss: Tensor, scale: float, retain_graph: bool = False) -> None:
    if scale != 1:
        # At least float32, because the loss scale itself overflows fp16.
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
    torch_compat.backward(loss, retain_graph)


def with_nan_gradient_if_non_finite(loss: Tensor) -> Tensor:
    """A loss can be NaN while its gradient is finite, and other ranks see only gradients."""
    return loss * (loss.detach() * 0 + 1)


def reached_parameters(loss: Tensor) -> set[int] | None:
    """The ids of the tensors that `loss` will give a gradient; None if the graph hides some."""
    if loss.grad_fn is None:
        return None
    found = set()
    for node in _nodes_behind(loss):
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        elif torch_compat.is_reentrant_checkpoint(node):
            return None
    return found


def _nodes_behind(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def backward_for_others(loss: Tensor, retain_graph: bool = False) -> None:
    """Pass on what other ranks' losses send through `gather`, for a loss that has no weight."""

    def without_nan(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else g.nan_to_num() for g in gradients)

    # A mean over nothing is NaN, and stays so when multiplied by its weight of zero.
    with ExitStack() as hooks:
        for node in _nodes_behind(loss):
            hooks.callback(node.register_hook(without_nan).remove)
        scaled_backward(loss, 0, retain_graph)


def refuse_lazy(tensors: Sequence[Tensor], purpose: str) -> None:
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ValueError(f"{purpose} needs lazy layers to be built; call the model once first")
