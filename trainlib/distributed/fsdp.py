"""The estimator's weights and optimizer state divided among processes, by FSDP2."""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from trainlib.distributed.comm import Processes
from trainlib.distributed.strategy import Reducer, Strategy, leaves_of, spreading
from trainlib.runtime.device import Placement
from trainlib.runtime.signals import Halt
from trainlib.tree import leaves, map_tensors

T = TypeVar("T")


class Sharded(Strategy):
    sharded = True

    def __init__(self, estimator: nn.Module, placement: Placement, processes: Processes) -> None:
        super().__init__(estimator, placement, processes)
        self._units: dict[str, Any] = {}
        self._gathered = self._stuck = False
        # FSDP swaps other parameters in while a unit runs, the same ones each time.
        self.swapped_in: dict[str, list[Tensor]] = {}

    def prepare(self) -> None:
        if self._units:
            self.reshard()
            return
        estimator: Any = self.estimator
        if hasattr(estimator, "_run_gathered"):
            raise ValueError(
                "strategy='fsdp' cannot share an estimator between trainers; keep the first one"
            )
        _refuse_unshardable(estimator)
        tensors = [*estimator.parameters(), *estimator.buffers()]
        self._broadcast([tensor for tensor in tensors if not isinstance(tensor, DTensor)])
        own_meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
        if own_meshes:  # The user has chosen the units.
            mesh = own_meshes[0]
        else:
            mesh = init_device_mesh(self.placement.device.type, (self.processes.size,))
            for block in _blocks(estimator):
                fully_shard(block, mesh=mesh)
        root: Any = estimator
        if not isinstance(estimator, FSDPModule):
            fully_shard(estimator, mesh=mesh)
        _keep_whole(root, True)  # `loss` may go on after `forward`, and after a gradient penalty.
        # FSDP fears for its hook on `forward`'s output, but the one on the loss does that work.
        warnings.filterwarnings("ignore", rf".* \({type(root).__name__}\) returned a view tensor")
        # Registering `loss` itself would gather nothing for a generator, whose body runs later.
        root._run_gathered = _run
        register_fsdp_forward_method(root, "_run_gathered")
        self._units = {name: m for name, m in root.named_modules() if isinstance(m, FSDPModule)}
        for name, unit in list(self._units.items())[1:]:
            unit.register_forward_pre_hook(partial(self._before_gathering, name), prepend=True)
            unit.register_forward_pre_hook(partial(self._after_gathering, name))
            unit.register_forward_hook(partial(self._after_running, name))

    def meet(self, place: str) -> None:
        """FSDP pairs its exchanges by order alone, and would join the shards of other blocks."""
        mark, processes = zlib.crc32(place.encode()) % 2**20, self.processes
        total, squares = processes.sum([mark, mark**2])
        if (total, squares) != (processes.size * mark, processes.size * mark**2):
            places = processes.gather(place)
            other = next(rank for rank, each in enumerate(places) if each != places[0])
            raise ValueError(
                f"strategy='fsdp' needs all processes to run the same blocks and skip the same "
                f"losses, but process 0 came to {places[0]} and process {other} to "
                f"{places[other]}; to leave a batch out, give it a batch_weight of 0, and for "
                "other branches choose the blocks yourself with fully_shard"
            )

    def _before_gathering(self, name: str, *_: object) -> None:
        if not self._gathered:
            self.meet(f"the block {name!r}" if name else "the start of a loss")

    def _after_gathering(self, name: str, *_: object) -> None:
        if not self._gathered and name not in self.swapped_in:
            parameters = self._units[name].parameters()
            self.swapped_in[name] = [p for p in parameters if not isinstance(p, DTensor)]

    def _after_running(self, name: str, unit: nn.Module, inputs: Any, output: Any) -> None:
        for leaf in () if self._gathered else leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(partial(_refuse_double_backward, name))

    def reshard(self) -> None:
        for unit in self._units.values():
            unit.reshard()

    def reducer(self, parameters: Callable[[], list[Tensor]], halt: Halt, spread: bool) -> Reducer:
        return _Scatterer(self, halt, spread)

    def call(self, function: Callable[[], T]) -> T:
        def inside() -> T:
            self._after_gathering("")
            return function()

        self._before_gathering("")
        with self.recovering():
            result: T = self._units[""]._run_gathered(inside)
        if not isinstance(result, Tensor):  # No update follows to put the shards back.
            self.reshard()
        return result

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Left in the middle of a pass, FSDP would show the next optimizers its gathered copies."""
        if self._stuck:
            raise ValueError(
                f"with torch {torch.__version__}, strategy='fsdp' cannot go on after an exception "
                "in the model; build the estimator anew and pass resume_latest=True"
            )
        try:
            yield
        except BaseException:
            self._stuck = not hasattr(FSDPModule, "reset_iter_state")
            if not self._stuck:
                self._units[""].reset_iter_state()
            raise

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Holds all the weights on each device, so that no forward pass waits for the others."""
        if self._gathered:
            yield
            return
        root, *blocks = self._units.values()
        with torch.no_grad():
            self.call(lambda: None)  # FSDP sets itself up in the root's first call.
        for block in blocks:
            _keep_whole(block, True)
            block.unshard()
        root.unshard()
        self._gathered = True
        try:
            yield
        finally:
            self._gathered = False
            for block in blocks:
                _keep_whole(block, False)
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


def _keep_whole(unit: Any, keep: bool) -> None:
    unit.set_reshard_after_forward(not keep, recurse=False)
    unit.set_reshard_after_backward(not keep, recurse=False)


def _refuse_double_backward(name: str, gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # The second pass would read weights that FSDP has freed.
        raise ValueError(
            f"strategy='fsdp' cannot take a gradient penalty (create_graph=True) through the "
            f"block {name!r}; keep that part of the model out of nn.ModuleList"
        )


def _run(*arguments: Any) -> Any:
    return arguments[-1]()


class _Scatterer(Reducer):
    """FSDP reduces in every backward pass, so all processes must make the same passes."""

    def __init__(self, strategy: Sharded, halt: Halt, spread: bool) -> None:
        self._strategy, self._halt, self._spread = strategy, halt, spread

    def backward(
        self, loss: Tensor | None, scale: float, retain: bool = False, closing: float | None = None
    ) -> None:
        self._strategy.meet("a skipped loss" if loss is None else "a backward pass")
        if loss is None:
            return
        self._fill_unreached(leaves_of(loss))
        with self._strategy.recovering(), ExitStack() as hooks:
            # A mean over nothing is NaN, and stays so when multiplied by its weight of zero.
            for parameter in () if scale else chain(*self._strategy.swapped_in.values()):
                if parameter.requires_grad:
                    hooks.callback(parameter.register_hook(torch.zeros_like).remove)
            super().backward(spreading(loss) if self._spread else loss, scale)

    def _fill_unreached(self, reached: set[int] | None) -> None:
        """FSDP reduces the gradients that exist, so the same ones must exist in every process."""
        strategy, units = self._strategy, self._strategy.swapped_in
        parameters = list(chain(*units.values()))
        used = [reached is not None and id(parameter) in reached for parameter in parameters]
        blocks = [
            name
            for name in units
            if name and not set(map(id, units[name])).isdisjoint(reached or ())
        ]
        strategy.meet(f"a loss that depends on the blocks {blocks}")
        for parameter, own, users in zip(
            parameters, used, strategy.processes.sum(used), strict=True
        ):
            if users and not own and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def settle(self, weight: float) -> float:
        self._strategy.reshard()  # Gathered weights would go stale.
        total, *votes = self._strategy.processes.sum([weight, *self._halt.votes()])
        self._halt.decide(votes)
        return total

    def release(self) -> None:
        self._strategy.reshard()
        for parameter in chain(*self._strategy.swapped_in.values()):
            parameter.grad = None  # A failed step may have left some.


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
