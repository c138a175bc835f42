"""The estimator's weights and optimizer state divided among the ranks, by FSDP2.

A *block* is a submodule whose weights FSDP gathers on their own, such as a transformer's layer.
The estimator itself is the root block, named "", and holds all other weights.
"""

import math
import warnings
import zlib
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

from trainlib.distributed.blocks import allow_changes_in_place, default_blocks, report_large_root
from trainlib.distributed.comm import Communicator, has_gathered
from trainlib.distributed.meta import is_on_meta, materialise
from trainlib.distributed.serving import BlockServer
from trainlib.distributed.strategy import (
    DataParallelStrategy,
    Feature,
    GradientReducer,
    StopFlags,
    backward_for_others,
    reached_parameters,
    scaled_backward,
    with_nan_gradient_if_non_finite,
)
from trainlib.utils.torch_compat import offloads_to_cpu
from trainlib.utils.tree import leaves, map_tensors

T = TypeVar("T")

_REFUSALS: dict[Feature, str] = {
    "ema": "cannot keep an EMA of the weights; drop ema_decay",
    "tuple of losses": "cannot take a tuple of losses; yield them instead",
    "export": "cannot export; load_model in one process and export",
    "tracing": "cannot be traced by one rank alone",
    "rehearsal": "cannot be rehearsed; call this in one process, with strategy='auto'",
}


class FSDPStrategy(DataParallelStrategy):
    """Each rank holds a shard of the weights, the gradients and the optimizer state.

    Attributes:
        gathered_parameters: For each block, the parameters that FSDP puts in the place of the
            shards while the block runs. They are the same objects each time.
        has_collectives: Whether the latest training code has called a collective of the user's.
    """

    needs_dummy_batches = True

    def __init__(
        self, estimator: nn.Module, device: torch.device, comm: Communicator, stays_sharded: bool
    ) -> None:
        """With `stays_sharded`, evaluation too gathers one block at a time, and so is slower."""
        super().__init__(estimator, device, comm)
        self._stays_sharded = stays_sharded
        self.can_differentiate_alone = not stays_sharded
        self._server: BlockServer | None = None
        self.gathered_parameters: dict[str, list[Tensor]] = {}
        self.has_collectives = False
        self._blocks: dict[str, Any] = {}
        self._runs_apart = False
        self._is_broken = False

    def prepare(self) -> None:
        if self._blocks:
            self.reshard()
            return
        root: Any = self.estimator
        if hasattr(root, "_run_gathered"):
            raise ValueError(
                "strategy='fsdp' cannot share an estimator between trainers; keep the first one"
            )
        _refuse_unshardable(root)
        _refuse_other_parallelism(root, self.comm.world_size)
        self._shard(root)
        root.to(self.device)  # Sharding moves parameters and buffers, but not a metric's state.
        # `loss` may go on using the root's weights after `forward`, and after a gradient penalty.
        _keep_gathered(root, True)
        # FSDP warns that a view may lose its hook on `forward`'s output. The loss has one too.
        warnings.filterwarnings("ignore", rf".* \({type(root).__name__}\) returned a view tensor")
        # Registering `loss` itself would gather nothing for a generator, whose body runs later.
        root._run_gathered = _call_last_argument
        register_fsdp_forward_method(root, "_run_gathered")
        self._blocks = {name: m for name, m in root.named_modules() if isinstance(m, FSDPModule)}
        if self._stays_sharded:
            report_large_root(root, list(self._blocks.values())[1:])
        for name, block in list(self._blocks.items())[1:]:
            block.register_forward_pre_hook(partial(self._before_gathering, name), prepend=True)
            block.register_forward_pre_hook(partial(self._after_gathering, name))
            block.register_forward_hook(partial(self._after_running, name))

    def _shard(self, root: Any) -> None:
        if meshes := [p.device_mesh for p in root.parameters() if isinstance(p, DTensor)]:
            mesh, blocks = meshes[0], []  # The user has chosen the blocks.
        else:
            mesh = init_device_mesh(self.device.type, (self.comm.world_size,))
            blocks = default_blocks(root, in_sequences=self._stays_sharded)
        allow_changes_in_place(root, blocks)
        if is_on_meta(root):
            self._materialise(root, blocks, mesh)
        self._broadcast_unsharded(root)
        for block in [*blocks, root]:
            if not isinstance(block, FSDPModule):
                fully_shard(block, mesh=mesh)

    def _materialise(self, root: Any, blocks: list[nn.Module], mesh: Any) -> None:
        if any(isinstance(each, FSDPModule) for each in root.modules()):
            raise ValueError(
                "an estimator that you have sharded yourself must be off the meta device; call "
                "to_empty and set its weights first, or leave the sharding to the trainer"
            )

        def shard_if_block(module: nn.Module) -> None:
            if module in blocks:
                self._broadcast_unsharded(module)
                fully_shard(module, mesh=mesh)

        with warnings.catch_warnings():  # On the CPU each rank draws for its own shard.
            warnings.filterwarnings("ignore", "DTensor random operators may not have complete")
            materialise(root, self.device, self.comm, shard_if_block, self.local_part)

    def _broadcast_unsharded(self, module: nn.Module) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        self.broadcast_initial([tensor for tensor in tensors if not isinstance(tensor, DTensor)])

    def refusal(self, feature: Feature) -> str | None:
        return f"strategy='fsdp' {_REFUSALS[feature]}"

    def check_ranks_agree(self, place: str) -> None:
        """FSDP pairs its collectives by order alone, and would join the shards of other blocks."""
        code, size = zlib.crc32(place.encode()) % 2**20, self.comm.world_size
        # All codes are equal exactly if their sum and their sum of squares say so.
        if tuple(self.comm.all_reduce([code, code**2])) != (size * code, size * code**2):
            places = self.comm.all_gather(place)
            other = next(rank for rank, each in enumerate(places) if each != places[0])
            raise ValueError(
                f"strategy='fsdp' needs all processes to run the same blocks and skip the same "
                f"losses, but process 0 came to {places[0]} and process {other} to "
                f"{places[other]}; to leave a batch out, give it a batch_weight of 0, and for "
                "other branches choose the blocks yourself with fully_shard"
            )

    def _before_gathering(self, name: str, *_: object) -> None:
        if self._server is not None and name:
            self._server.before_running(name)
        elif not self._runs_apart:
            self.check_ranks_agree(f"the block {name!r}" if name else "the start of a loss")

    def _after_gathering(self, name: str, *_: object) -> None:
        if not self._runs_apart and name not in self.gathered_parameters:
            parameters = self._blocks[name].parameters()
            self.gathered_parameters[name] = [p for p in parameters if not isinstance(p, DTensor)]

    def _after_running(self, name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        if self._server is not None:
            self._server.after_running(name)
        if self._runs_apart:
            return
        for leaf in leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(partial(_refuse_double_backward, name))

    def reshard(self) -> None:
        for block in self._blocks.values():
            block.reshard()

    def reducer(
        self, parameters: Callable[[], list[Tensor]], stop: StopFlags, spread_nan: bool
    ) -> GradientReducer:
        return _FSDPReducer(self, stop, spread_nan)

    def run_training_code(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def with_root_gathered() -> T:
            self._after_gathering("")
            return function(*args, **kwargs)

        self._before_gathering("")
        calls = self.comm.guard.calls
        with self.reset_on_error():
            result: T = self._blocks[""]._run_gathered(with_root_gathered)
        self.has_collectives = self.comm.guard.calls > calls
        if not isinstance(result, Tensor):  # No update follows to put the shards back.
            self.reshard()
        return result

    @contextmanager
    def reset_on_error(self) -> Iterator[None]:
        """Left in the middle of a pass, FSDP would show the next optimizers its gathered copies."""
        if self._is_broken:
            raise ValueError(
                f"with torch {torch.__version__}, strategy='fsdp' cannot go on after an exception "
                "in the model; build the estimator anew and pass resume_latest=True"
            )
        try:
            yield
        except BaseException:
            self._is_broken = not hasattr(FSDPModule, "reset_iter_state")
            if not self._is_broken:
                self._blocks[""].reset_iter_state()
            raise

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        if self._runs_apart:
            yield
            return
        with torch.no_grad():
            self.run_training_code(lambda: None)  # FSDP sets itself up in the root's first call.
        self._blocks[""].unshard()
        self._runs_apart = True
        try:
            blocks = self._blocks_served() if self._stays_sharded else self._blocks_gathered()
            with super().without_collectives(), blocks:
                yield
        finally:
            self._runs_apart = False
            self.reshard()
        if self._stays_sharded:
            self._forget_order_of_blocks()

    def _forget_order_of_blocks(self) -> None:
        """A backward pass prefetches the blocks that ran before, and those differ between ranks.

        FSDP clears its list at the end of a backward pass, so this makes one through no weights.
        """
        with torch.no_grad():
            self.run_training_code(lambda: None)  # What that pass itself will prefetch.
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device=self.device, requires_grad=True)
            self.run_training_code(leaf.neg).backward()
        self.reshard()

    @contextmanager
    def _blocks_gathered(self) -> Iterator[None]:
        blocks = list(self._blocks.values())[1:]
        for block in blocks:
            _keep_gathered(block, True)
            block.unshard()
        try:
            yield
        finally:
            for block in blocks:
                _keep_gathered(block, False)

    @contextmanager
    def _blocks_served(self) -> Iterator[None]:
        self._server = BlockServer(dict(list(self._blocks.items())[1:]), self.comm)
        try:
            with self._server.serving(), self.reset_on_error():
                yield
        finally:
            self._server = None

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        by_copies: dict[int, list[Tensor]] = {}
        for each in gradients:  # On a 2-D mesh, several ranks hold each shard.
            by_copies.setdefault(self.comm.world_size // _shard_count(each), []).append(each)
        norm = super().gradient_norm
        squares = [norm(_local_shards(some)).square() / n for n, some in by_copies.items()]
        square = torch.stack(squares).sum()
        dist.all_reduce(square)
        return square.sqrt()

    def gradient_norm_on_host(self, gradients: list[Tensor]) -> float:
        return self.gradient_norm(gradients).item()

    def scale_gradients(self, gradients: list[Tensor], factor: float | Tensor) -> None:
        super().scale_gradients(_local_shards(gradients), factor)

    def is_sharded(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def local_part(self, tensor: Tensor) -> Tensor:
        return _local_shards([tensor])[0]

    def gather(self, tensor: Tensor) -> Tensor | None:
        assert isinstance(tensor, DTensor)
        whole = tensor.full_tensor().detach()  # The other ranks hold this one tensor for a moment.
        return (
            whole.to("cpu", copy=whole.is_cpu and _is_replicated(tensor))
            if self.comm.is_main
            else None
        )

    def scatter_like(self, value: Any, target: Any) -> Any:
        def scatter(tensor: Tensor) -> Tensor:
            fits = isinstance(target, DTensor) and tensor.shape == target.shape
            if isinstance(tensor, DTensor):
                return tensor if fits else tensor.full_tensor()
            if not fits:
                return tensor
            mesh, placements = target.device_mesh, target.placements
            return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

        return map_tensors(scatter, value)


class _FSDPReducer(GradientReducer):
    """FSDP reduces in every backward pass, so this makes sure that all ranks make the same ones."""

    def __init__(self, strategy: FSDPStrategy, stop: StopFlags, spread_nan: bool) -> None:
        self._strategy = strategy
        self._stop = stop
        self._spread_nan = spread_nan

    def backward(
        self,
        loss: Tensor | None,
        scale: float,
        retain_graph: bool = False,
        final_weight: float | None = None,
    ) -> None:
        self._strategy.check_ranks_agree("a skipped loss" if loss is None else "a backward pass")
        if loss is None:
            return
        if self._strategy.has_collectives:
            self._strategy.comm.guard.refuse_dummy_batch(is_dummy=not scale)
        self._fill_unused(reached_parameters(loss) or set())
        with self._strategy.reset_on_error(), ExitStack() as hooks:
            if not scale and has_gathered():
                backward_for_others(loss)
                return
            if not scale:
                # A mean over nothing is NaN, and stays so when multiplied by its weight of zero.
                for parameter in self._gathered_parameters():
                    if parameter.requires_grad:
                        hooks.callback(parameter.register_hook(torch.zeros_like).remove)
            if self._spread_nan:
                loss = with_nan_gradient_if_non_finite(loss)
            scaled_backward(loss, scale)

    def _fill_unused(self, reached: set[int]) -> None:
        """FSDP reduces the gradients that exist, so the same ones must exist on every rank."""
        blocks = [
            name
            for name, parameters in self._strategy.gathered_parameters.items()
            if name and not reached.isdisjoint(map(id, parameters))
        ]
        self._strategy.check_ranks_agree(f"a loss that depends on the blocks {blocks}")
        parameters = self._gathered_parameters()
        used = [id(parameter) in reached for parameter in parameters]
        users = self._strategy.comm.all_reduce(used)
        for parameter, here, anywhere in zip(parameters, used, users, strict=True):
            if anywhere and not here and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def finish(self, weight: float) -> float:
        self._strategy.reshard()  # Gathered weights would go stale in the update.
        total, *flags = self._strategy.comm.all_reduce([weight, *self._stop.flags()])
        self._stop.agree(flags)
        return total

    def close(self) -> None:
        self._strategy.reshard()
        for parameter in self._gathered_parameters():
            parameter.grad = None

    def _gathered_parameters(self) -> list[Tensor]:
        return list(chain(*self._strategy.gathered_parameters.values()))


def _local_shards(tensors: list[Tensor]) -> list[Tensor]:
    return [each.to_local() if isinstance(each, DTensor) else each for each in tensors]


def _shard_count(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _keep_gathered(block: Any, keep: bool) -> None:
    block.set_reshard_after_forward(not keep, recurse=False)
    block.set_reshard_after_backward(not keep, recurse=False)


def _call_last_argument(*arguments: Any) -> Any:
    return arguments[-1]()


def _refuse_double_backward(name: str, gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # The second pass would read weights that FSDP has freed.
        raise ValueError(
            f"strategy='fsdp' cannot take a gradient penalty (create_graph=True) through the "
            f"block {name!r}; keep that part of the model out of nn.ModuleList, and with "
            "sharded=True out of nn.Sequential"
        )


def _refuse_other_parallelism(estimator: nn.Module, world_size: int) -> None:
    """Of the sharding that a user may have applied, only FSDP's over all ranks is supported."""
    blocks = [each for each in estimator.modules() if isinstance(each, FSDPModule)]
    if any(map(offloads_to_cpu, blocks)):
        raise ValueError(
            "strategy='fsdp' does not support CPUOffloadPolicy; drop offload_policy from "
            "fully_shard, and to save device memory pass chkpt_kwargs={'sharded': True}"
        )
    in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
    for name, parameter in estimator.named_parameters():
        if isinstance(parameter, DTensor):
            # FSDP shards along its mesh's last axis, and replicates along any other.
            *outer, last = (each.is_replicate() for each in parameter.placements)
            is_fsdp = id(parameter) in in_blocks and all(outer) and not last
            if not is_fsdp or parameter.device_mesh.size() != world_size:
                raise ValueError(
                    f"{name} is not sharded by fully_shard over all {world_size} processes; "
                    "tensor and pipeline parallelism are not supported, since each process gets "
                    "other items"
                )


def _refuse_unshardable(estimator: nn.Module) -> None:
    for name, parameter in estimator.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(
                f"strategy='fsdp' cannot shard the scalar {name!r}; give it shape (1,)"
            )
    for name, module in estimator.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise ValueError(f"strategy='fsdp' cannot shard the sparse embedding {name!r}")
