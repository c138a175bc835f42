"""Every private name of torch and torchmetrics that trainlib uses, but for those of replay.

Each is looked up inside a function, so a torch that has lost one can still import trainlib and use
the features that do not need it. tests/utils/test_torch_compat.py tests each function on its own.
"""

import copy
import gc
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

P = ParamSpec("P")
T = TypeVar("T")

# Kernels that work on a list of tensors at once.


def total_norm(tensors: list[Tensor]) -> Tensor:
    """`torch.nn.utils.get_total_norm`, without the sorting that costs more than a small norm."""
    norms = torch._foreach_norm(tensors)
    try:
        stacked = torch.stack(norms)
    except RuntimeError:  # They are on several devices.
        return nn.utils.get_total_norm(tensors)
    norm: Tensor = torch.linalg.vector_norm(stacked)
    return norm


def total_norm_on_host(tensors: list[Tensor]) -> float:
    """The same as a number. On the CPU that spares two kernels, which cost more than the norms."""
    return math.hypot(*map(Tensor.item, torch._foreach_norm(tensors)))


def foreach_mul_(tensors: list[Tensor], factor: float | Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def flag_non_finite_(values: Tensor, flag: Tensor, one: Tensor) -> None:
    """Set `flag` to 1 if any of the float32 `values` is not finite. `one` is a scalar 1."""
    torch._amp_foreach_non_finite_check_and_unscale_([values], flag, one)


# Optimizers and schedulers.

_STOCK_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_CPU_ONE = torch.ones((), dtype=torch.float32, device="cpu")

SCHEDULER_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr")
"""The keys of a scheduler's state dict that hold one learning rate for each parameter group."""


class KernelTensors(NamedTuple):
    """A parameter group, and the tensors of those of its parameters that have a gradient.

    Attributes:
        moments: Adam's two averages, or SGD's momentum if it has any.
    """

    group: Mapping[str, Any]
    parameters: tuple[Tensor, ...]
    gradients: tuple[Tensor, ...]
    steps: tuple[Tensor, ...]
    moments: Sequence[tuple[Tensor, ...]]


def fused_sgd_(tensors: KernelTensors, skip: Tensor | None) -> None:
    """What fused SGD's `step` does for one parameter group, unless `skip` holds 1."""
    group, parameters, gradients, _, moments = tensors
    names = "weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize"
    settings = {name: group[name] for name in names}
    with torch.no_grad():
        buffers = moments[0] if moments else ()
        torch._fused_sgd_(
            parameters, gradients, buffers, **settings, is_first_step=False, found_inf=skip
        )


def fused_adam_(tensors: KernelTensors, skip: Tensor | None) -> None:
    """What fused Adam's `step` does for one parameter group, unless `skip` holds 1."""
    group, parameters, gradients, steps, (exp_avgs, exp_avg_sqs) = tensors
    if steps[0].is_cpu:  # There, a plain 1 would be made into a tensor once for each parameter.
        torch._foreach_add_(steps, _CPU_ONE, alpha=1.0)
    else:
        torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `no_grad` takes five more Python calls.
    try:
        kernel(
            parameters,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
            found_inf=skip,
        )
    finally:
        torch._C._set_grad_enabled(was_enabled)
    if skip is not None:
        torch._foreach_sub_(steps, [skip] * len(steps))


def new_optimizer(make: Any, parameters: Any, **settings: Any) -> Optimizer:
    """`make(parameters, **settings)`. For Adam and SGD it spares the import of dynamo."""
    if make not in _STOCK_OPTIMIZERS:
        return make(parameters, **settings)  # type: ignore[no-any-return]
    optimizer: Optimizer = make.__new__(make)
    vars(optimizer)["add_param_group"] = method_without_dynamo(optimizer, "add_param_group")
    make.__init__(optimizer, parameters, **settings)
    del vars(optimizer)["add_param_group"]
    return optimizer


def method_without_dynamo(optimizer: Optimizer, name: str) -> Callable[..., Any]:
    """An optimizer's method, without the wrapper that imports dynamo only to turn it off."""
    method: Any = getattr(optimizer, name)
    is_stock = type(optimizer) in _STOCK_OPTIMIZERS and name not in vars(optimizer)
    if is_stock and "torch._dynamo" not in sys.modules:
        return inspect.unwrap(method.__func__).__get__(optimizer)  # type: ignore[no-any-return]
    return method  # type: ignore[no-any-return]


def step_is_customised(optimizer: Optimizer) -> bool:
    """Whether `step` has hooks or has been replaced, so that it does more than its class says."""
    module = sys.modules["torch.optim.optimizer"]
    if module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks:
        return True
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return step_is_replaced(optimizer)


def step_is_replaced(optimizer: Optimizer) -> bool:
    """A scheduler also wraps `step`, but only to note that it was called."""
    own = vars(optimizer).get("step")
    return own is not None and not hasattr(own, "_wrapped_by_lr_sched")


def silence_step_order_warning(optimizer: Optimizer) -> None:
    """Schedulers warn if `step` has not been called, which a direct call of its kernel hides."""
    vars(optimizer)["_opt_called"] = True


def reset_plateau(scheduler: ReduceLROnPlateau) -> None:
    """Make it forget its best score and its count of bad epochs."""
    scheduler._reset()


def set_plateau_mode(scheduler: ReduceLROnPlateau, mode: str) -> None:
    scheduler._init_is_better(mode, scheduler.threshold, scheduler.threshold_mode)
    scheduler._reset()


# Autograd.


def backward(loss: Tensor, retain_graph: bool) -> None:
    """`loss.backward()` for a scalar. On the CPU it skips checks that cost a small model 5%."""
    if not loss.is_cpu or type(loss) is not Tensor or loss.is_complex():
        loss.backward(retain_graph=retain_graph)
        return
    engine: Any = torch.autograd.Variable._execution_engine
    roots, gradients = (loss,), (torch.ones_like(loss),)
    engine.run_backward(
        roots, gradients, retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether a node of the autograd graph hides a graph that is built only in its backward."""
    return hasattr(node, "_forward_cls") and hasattr(node, "run_function")


def profiled(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Label a function's time in `torch.profiler`. With the profiler off it costs one call."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> T:
            if not profiler._is_profiler_enabled:
                return function(*args, **kwargs)
            with profiler.record_function(name):
                return function(*args, **kwargs)

        return labelled

    return decorate


# Modules.


def buffer_tables(root: nn.Module) -> list[Any]:
    """The table of buffers of each module that has any. It is far quicker than `root.buffers()`."""
    tables, pending, seen = [], [root], {None, root}
    for module in pending:
        if module._buffers:
            tables.append(module._buffers)
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                pending.append(child)  # type: ignore[arg-type]
    return tables


def persistent_buffers(root: nn.Module) -> dict[str, Tensor]:
    """By name, the buffers that are in the state dict."""
    return {
        f"{path}.{name}": buffer
        for path, module in root.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


def module_attributes(module: nn.Module) -> dict[str, Any]:
    """Its plain attributes, but for the weights that pruning and weight norm work out anew."""
    own = vars(module)
    return {
        name: own[name]
        for name in own
        if name not in _OF_EVERY_MODULE
        and not any(name + end in module._parameters for end in ("_orig", "_g"))
    }


def module_contents(module: nn.Module, with_saved: bool) -> dict[str, Any]:
    """Its children and its own tensors. Those of its state dict are left out unless asked for."""
    found: dict[str, Any] = {k: getattr(v, "_orig_mod", v) for k, v in module._modules.items()}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if with_saved or name in module._non_persistent_buffers_set:
            found[name] = tensor
    return found


# torch.compile and state dicts.

EXTRA_STATE_KEY = "_extra_state"

WRAPPER_NAMES = (
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
)
"""What DataParallel, torch.compile, FSDP, checkpointing and Fabric put into a parameter's name."""


@contextmanager
def dynamo_import_collected() -> Iterator[None]:
    """A block in which an optimizer may import dynamo. It frees the frames that the import leaves.

    They are in a cycle, and refer to their callers' frames, and so to the caller's model.
    """
    was_imported = "torch._dynamo" in sys.modules
    yield
    if not was_imported and "torch._dynamo" in sys.modules:
        gc.collect()


def without_compiling() -> AbstractContextManager[Any]:
    """A block in which compiled code runs eagerly. There is none if dynamo is not imported."""
    is_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_imported else nullcontext()


def trace(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """`torch.jit.trace`, without the reference cycle in which that leaves every submodule."""
    tracer, tables = torch.jit._trace, []
    try:
        with module.register_forward_pre_hook(lambda *_: tables.append(tracer._trace_module_map)):
            return torch.jit.trace(module, inputs, check_trace=False)
    finally:
        for table in filter(None, tables):
            table.clear()


def dynamo_settings() -> AbstractContextManager[Any]:
    """The settings under which a whole training step can be captured."""
    import torch._dynamo

    changes = {
        "trace_autograd_ops": True,
        "skip_nnmodule_hook_guards": False,  # Else a hook that is added later would not run.
        "allow_unspec_int_on_nn_module": True,  # Else `progress.step` would recompile at each step.
        "use_numpy_random_stream": True,  # Else NumPy's draws would silently come from torch.
        # On by default in torch 2.11, it skips a module's guards until Python says that its
        # `__dict__` has changed. Python 3.13.0 does not say so when an attribute is set.
        "use_recursive_dict_tags_for_guards": False,
    }
    settings: AbstractContextManager[Any] = torch._dynamo.config.patch(changes)
    return settings


def inductor(graph: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """What `torch.compile` does with a captured graph by default."""
    compiled: Callable[..., Any] = torch._TorchCompileInductorWrapper(None, options, None)(
        graph, inputs
    )
    return compiled


def traced_code() -> list[Any]:
    """Inside a backend: the code of each function that dynamo has traced for the graph."""
    return list(torch._guards.TracingContext.get().traced_code)


def capture_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises, before its graph runs, if it cannot be captured."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def uncompiled_name(name: str) -> str:
    """The name of a parameter or module without the part that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


@contextmanager
def rnns_traced_as_loops() -> Iterator[None]:
    """In this block `torch.export` leaves an LSTM's or a GRU's length free, and unrolls neither."""
    from torch.export import _patches

    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


def remove_compiled_wrappers(root: nn.Module) -> None:
    """Put each submodule that `torch.compile` has wrapped in the place of its wrapper."""
    for module in list(root.modules()):
        for name, child in list(module._modules.items()):
            module._modules[name] = getattr(child, "_orig_mod", child)


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """By module name, the versions that a state dict carries for `load_state_dict`."""
    return getattr(state_dict, "_metadata", None) or {}


def set_module_versions(state_dict: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
    vars(state_dict)["_metadata"] = versions


# Workers, ranks and TensorBoard.


def kill_workers(loader: DataLoader[Any]) -> None:
    """End a loader's persistent workers now, even if they ignore SIGTERM."""
    iterator: Any = loader._iterator
    if iterator is not None and iterator._worker_pids_set:
        # First, or torch would raise for a worker that dies while it is still sending a batch.
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()
            worker.join()


def loader_with_collate(
    loader: DataLoader[Any], collate: Callable[[Any], Any]
) -> DataLoader[Any] | None:
    """A copy with another `collate_fn` and its own workers. None if a subclass makes batches."""
    kind = type(loader)
    if (
        kind.__iter__ is not DataLoader.__iter__
        or kind._get_iterator is not DataLoader._get_iterator
    ):
        return None
    copied = copy.copy(loader)
    copied.collate_fn, copied._iterator = collate, None
    return copied


def broadcast_coalesced(tensors: list[Tensor], group: Any) -> None:
    """Overwrite `tensors` with rank 0's, in messages of 4 MiB, which are copies."""
    dist._broadcast_coalesced(group, tensors, 2**22, 0)


def reset_method(module: nn.Module) -> object:
    """What gives a module its first values, or None. Attention layers keep theirs private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def chosen_timeout() -> timedelta | None:
    """The default process group's timeout, unless it is the one that NCCL has by default."""
    group: Any = dist.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    timeout: timedelta | None = getattr(options, "_timeout", None)
    is_nccl_default = timeout == dist.constants.default_pg_nccl_timeout
    return None if is_nccl_default and has_backend("nccl") else timeout


def has_backend(name: str, group: Any = None) -> bool:
    """`get_backend` would say "undefined" of a group that was made with no backend named."""
    return name in dist.get_backend_config(group)


def offloads_to_cpu(block: Any) -> bool:
    """Whether `fully_shard` was applied to a module with a `CPUOffloadPolicy`."""
    state = block._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(each.offload_to_cpu for group in groups for each in group.fsdp_params)


def add_summary(writer: Any, summary: Any, step: float) -> None:
    """Log a ready `Summary` message through a `SummaryWriter`."""
    writer._get_file_writer().add_summary(summary, step)


def summary_writer_over(event_files: Any) -> Any:
    """A `SummaryWriter` that writes through an `EventFiles`, and opens no URL of its own."""
    from torch.utils.tensorboard import FileWriter, SummaryWriter

    def file_writer_over(files: Any) -> FileWriter:
        file_writer = FileWriter.__new__(FileWriter)
        file_writer.event_writer = files
        return file_writer

    class Writer(SummaryWriter):
        """Has its file writers before torch would make them."""

        def _get_file_writer(self: Any) -> Any:
            self.file_writer = self.file_writer or file_writer_over(event_files)
            self.all_writers = self.all_writers or {self.log_dir: self.file_writer}
            return self.file_writer

        def add_scalars(
            self: Any, main_tag: str, tag_scalar_dict: Any, *args: Any, **kwargs: Any
        ) -> None:
            directory = self._get_file_writer().get_logdir()
            for tag in tag_scalar_dict:
                name = f"{main_tag.replace('/', '_')}_{tag}"
                if (key := f"{directory}/{name}") not in self.all_writers:
                    self.all_writers[key] = file_writer_over(event_files.below(name))
            super().add_scalars(main_tag, tag_scalar_dict, *args, **kwargs)

        def add_hparams(self, *args: Any, **kwargs: Any) -> None:
            with event_files.on_a_disk():
                super().add_hparams(*args, **kwargs)

        def add_embedding(self, *args: Any, **kwargs: Any) -> None:
            with event_files.on_a_disk():
                super().add_embedding(*args, **kwargs)

    return Writer(event_files.get_logdir())


# torchmetrics.


def stateful_metrics(root: nn.Module) -> dict[str, Any]:
    """By name, the torchmetrics objects in a module, a collection or a wrapper, itself included."""
    return {name: each for name, each in root.named_modules() if hasattr(each, "_reductions")}


def metric_counters(metric: Any) -> dict[str, int]:
    """The counts that a metric keeps beside its declared states, such as a window's position."""
    return {k: v for k, v in vars(metric).items() if k.startswith("_") and type(v) is int}


def holds_batches(metric: object) -> bool:
    """Whether it is a torchmetrics object that has been updated since its last reset."""
    inside = stateful_metrics(metric).values() if isinstance(metric, nn.Module) else ()
    return any(each._update_count for each in inside)


def was_computed(metric: nn.Module) -> bool:
    """Whether `compute` has been called on it since its last update."""
    return any(each._computed is not None for each in stateful_metrics(metric).values())


def set_metric_state(metric: Any, states: Mapping[str, Any], counters: Mapping[str, int]) -> None:
    for name, value in {"_update_count": 1, **counters, **states, "_computed": None}.items():
        setattr(metric, name, value)


def metric_reductions(metric: Any) -> Mapping[str, Callable[[Any], Any] | None]:
    """For each of a metric's states, the function that joins the values of several ranks."""
    reductions: Mapping[str, Callable[[Any], Any] | None] = metric._reductions
    return reductions


@contextmanager
def metrics_unsynced(root: nn.Module) -> Iterator[None]:
    """A block in which `compute` does not exchange states with other ranks."""
    before = [(metric, metric._to_sync) for metric in stateful_metrics(root).values()]
    try:
        for metric, _ in before:
            metric._to_sync = False
        yield
    finally:
        for metric, synced in before:
            metric._to_sync = synced


def batch_norm_base() -> type[nn.Module]:
    """The class from which every BatchNorm derives, the synchronised one too."""
    return nn.modules.batchnorm._BatchNorm
