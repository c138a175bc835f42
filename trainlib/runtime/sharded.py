"""The estimator's weights and optimizer state divided among processes, by FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from trainlib.nested import map_tensors
from trainlib.runtime.signals import Halt
from trainlib.runtime.strategy import Reducer, Strategy, spreading

T = TypeVar("T")


class Sharded(Strategy):
    sharded = True

    def prepare(self) -> None:
        estimator: Any = self.estimator
        if isinstance(estimator, FSDPModule):
            return
        _refuse_unshardable(estimator)
        if not self._units():  # Else the user has chosen the units, and seen to their weights.
            self._broadcast_weights()
            mesh = init_device_mesh(self.placement.device.type, (self.processes.size,))
            for block in _blocks(estimator):
                fully_shard(block, mesh=mesh)
            fully_shard(estimator, mesh=mesh)
        else:
            fully_shard(estimator)
        # Registering `loss` itself would gather nothing for a generator, whose body runs later.
        estimator._run_gathered = _run
        register_fsdp_forward_method(estimator, "_run_gathered")

    def _units(self) -> list[Any]:
        return [module for module in self.estimator.modules() if isinstance(module, FSDPModule)]

    def reshard(self) -> None:
        for unit in self._units():
            unit.reshard()

    def reducer(self, parameters: Callable[[], list[Tensor]], halt: Halt, spread: bool) -> Reducer:
        return _Scatterer(self, halt, spread)

    def call(self, function: Callable[[], T]) -> T:
        estimator: Any = self.estimator
        result: T = estimator._run_gathered(function)
        return result

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Holds all the weights on each device, so that no forward pass waits for the others."""
        estimator: Any = self.estimator
        blocks = self._units()[1:]
        with torch.no_grad():
            self.call(lambda: None)  # FSDP sets itself up in the root's first call.
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        estimator.unshard()
        try:
            yield
        finally:
            for block in blocks:
                block.set_reshard_after_forward(True, recurse=False)
            self.reshard()

    def local(self, gradients: list[Tensor]) -> list[Tensor]:
        return [g.to_local() if isinstance(g, DTensor) else g for g in gradients]

    def total_norm(self, local_norm: Tensor) -> Tensor:
        square = local_norm.square()
        dist.all_reduce(square)
        return square.sqrt()

    def whole(self, state: T) -> T:
        result: T = map_tensors(
            lambda t: t.full_tensor().cpu() if isinstance(t, DTensor) else t, state
        )
        return result

    def like(self, value: Any, target: Any) -> Any:
        if isinstance(target, DTensor) and getattr(value, "shape", None) == target.shape:
            return distribute_tensor(
                value, target.device_mesh, target.placements, src_data_rank=None
            )
        return value


def _run(*arguments: Any) -> Any:
    return arguments[-1]()


class _Scatterer(Reducer):
    """FSDP reduces in every backward pass, so all processes must make the same passes."""

    def __init__(self, strategy: Sharded, halt: Halt, spread: bool) -> None:
        self._strategy, self._halt, self._spread = strategy, halt, spread

    def backward(
        self, loss: Tensor | None, scale: float, retain: bool = False, closing: float | None = None
    ) -> None:
        processes = self._strategy.processes
        (count,) = processes.sum([loss is not None])
        if 0 < count < processes.size:
            raise ValueError(
                f"strategy='fsdp' cannot skip a loss on {processes.size - int(count)} of "
                f"{processes.size} processes alone; give such batches a batch_weight of 0"
            )
        if loss is not None:
            super().backward(spreading(loss) if self._spread and scale else loss, scale)

    def settle(self, weight: float) -> float:
        self._strategy.reshard()  # Weights gathered for a skipped loss would go stale.
        total, *votes = self._strategy.processes.sum([weight, *self._halt.votes()])
        self._halt.decide(votes)
        return total


def _refuse_unshardable(estimator: nn.Module) -> None:
    for name, parameter in estimator.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(
                f"strategy='fsdp' cannot shard the scalar {name!r}; give it shape (1,)"
            )
    for name, module in estimator.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise ValueError(f"strategy='fsdp' cannot shard the sparse embedding {name!r}")


def _blocks(estimator: nn.Module) -> list[nn.Module]:
    """The members of the outermost ModuleLists, such as a transformer's layers, if not tied."""
    uses = Counter(id(p) for _, p in estimator.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
                inside = Counter(id(p) for _, p in child.named_parameters(remove_duplicate=False))
                if inside and all(uses[key] == count for key, count in inside.items()):
                    yield child
            else:
                yield from search(child)

    return list(search(estimator))
