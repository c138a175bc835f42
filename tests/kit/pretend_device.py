"""A second device for machines that have none. `pytest --pretend-device` trains on it.

Its tensors are on torch's PrivateUse1 backend, and their memory is the host's. An operation runs
its CPU kernel on that memory, after the check that a GPU makes: all operands are on one device.
It shows misplaced tensors and reads by the host. It has no streams, cuDNN, NCCL or compiler, no
sparse tensors, and the CPU's random numbers.

`install` changes torch for the rest of the process, so these tests run in a process of their own.
"""

from functools import partial

import torch
from torch.utils import backend_registration

NAME = "pretend"

reads = []
"""The name of each operation for which the host would have waited for the device."""

has_float64 = True
"""Set it to False to imitate MPS."""

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_TAKE_HOST_OPERANDS = {"copy_", "index", "index_put_", "_index_put_impl_", "_pack_padded_sequence"}
_TAKE_NO_HOST_SCALARS = ("cat", "stack", "_fused", "_amp")
_WAIT = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_libraries = []  # A library's registrations end with it.


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    torch.autograd.set_multithreading_enabled(False)
    _register_kernels()
    _register_autocast()
    _patch_generators()
    _patch_tensors()
    _patch_storages()


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.pretend`, after `torch.cuda`."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        reads.append("synchronize")

    def set_device(self, device):
        pass

    def Stream(self, *args, **kwargs):
        return torch.Stream("cpu")

    current_stream = Stream


# Two views of one piece of memory: the device's, and the host's.


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _device_storage(memory):
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.memory = memory
    return storage


def _point_at(tensor, host):
    layout = host.storage_offset(), host.shape, host.stride()
    storage = _device_storage(host.untyped_storage())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _device_view(host):
    if not has_float64 and host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Cannot convert a tensor to {host.dtype}, which this device lacks")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _host_view(tensor):
    if not _is_on_device(tensor):
        return tensor
    storage = tensor.untyped_storage()
    memory = getattr(storage, "memory", None)
    if memory is None:  # It is empty, or torch itself has made the view, as pickle does.
        place = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        memory = torch._C._construct_storage_from_data_pointer(*place)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(memory, *layout)


# Operations.


def _run_on_host(operation, *args, **kwargs):
    name = operation._schema.name.partition("::")[2]
    pairs = {}  # By the id of each operand's view on the host: that view, and the operand.

    def for_host(value):
        if isinstance(value, torch.Tensor):
            view = _host_view(value)
            pairs[id(view)] = view, value
            return view
        if type(value) in (list, tuple):
            return type(value)(map(for_host, value))
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def for_device(value):
        if isinstance(value, torch.Tensor):
            return pairs[id(value)][1] if id(value) in pairs else _device_view(value)
        return type(value)(map(for_device, value)) if type(value) in (list, tuple) else value

    args, kwargs = for_host(args), {key: for_host(value) for key, value in kwargs.items()}
    _refuse_host_operands(name, [operand for _, operand in pairs.values()])
    if name in _WAIT:
        reads.append(name)
    result = operation(*args, **kwargs)
    for view, operand in pairs.values():
        if view.shape != operand.shape:  # An `out` that the kernel has resized.
            _point_at(operand, view)
    return for_device(result)


def _refuse_host_operands(name, operands):
    """As on a GPU, a scalar may be on the host, unless it is written to or joined with others."""
    if name in _TAKE_HOST_OPERANDS:
        return
    for each in operands:
        is_written = each is operands[0] and name.endswith("_")
        if each.is_cpu and (each.ndim or is_written or name.startswith(_TAKE_NO_HOST_SCALARS)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {NAME} and cpu ({name})"
            )


def _copy_from(source, target, non_blocking=False):
    if target.is_cpu:
        reads.append("copy")
    _host_view(target).copy_(_host_view(source))
    return target


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return _point_at(tensor, torch.empty(size, dtype=tensor.dtype, memory_format=memory_format))


def _set_storage(tensor, storage):
    layout = 0, [storage.nbytes() // tensor.element_size()], [1]
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    gates = gates if input_bias is None else gates + input_bias + hidden_bias
    entering, staying, new, leaving = gates.chunk(4, 1)
    cell = staying.sigmoid() * cell + entering.sigmoid() * new.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return new + update * (hidden - new), from_input


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_kernels():
    _library("_").fallback(_run_on_host, "PrivateUse1")
    register = partial(_library("aten").impl, dispatch_key="PrivateUse1")
    register("_copy_from", _copy_from)
    register("resize_", _resize)
    register("set_.source_Storage", _set_storage)
    # These change no memory, only a tensor's view of it.
    views = aten.as_strided, aten.view, aten._reshape_alias, aten.unfold
    for each in (*(view.default for view in views), aten.set_.source_Storage_storage_offset):
        register(each, partial(each.redispatch, _CPU_KERNEL))
    # torch's generic forms of these would go round the fallback.
    whole = aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten.mse_loss
    for each in (*whole, aten.cat, aten.addmm, aten.mm):
        register(each.default, partial(_run_on_host, each.default))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # The CPU has no such kernels.
        register("_thnn_fused_lstm_cell", _lstm_cell, dispatch_key=key)
        register("_thnn_fused_gru_cell", _gru_cell, dispatch_key=key)


def _register_autocast():
    """Linear layers and convolutions run in low precision, and the usual losses in float32."""

    def cast_and_run(operation, get_dtype, *args, **kwargs):
        def cast(value):
            is_cast = _is_on_device(value) and value.is_floating_point()
            return value.to(get_dtype()) if is_cast and value.dtype != torch.float64 else value

        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return operation(*map(cast, args), **kwargs)

    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    register = partial(_library("aten").impl, dispatch_key="AutocastPrivateUse1")
    for each in (aten.linear.default, aten.conv2d.default):
        register(each, partial(cast_and_run, each, partial(torch.get_autocast_dtype, NAME)))
    for each in (aten.cross_entropy_loss.default, aten.mse_loss.default):
        register(each, partial(cast_and_run, each, lambda: torch.float32))


# What a backend that is written in Python cannot register.


def _patch_generators():
    real = torch.Generator

    class AnyGenerator(type):
        def __instancecheck__(cls, value):
            return isinstance(value, real)

    class Generator(metaclass=AnyGenerator):
        def __new__(cls, device="cpu"):
            return real()

    torch.Generator = Generator


def _patch_tensors():
    data = torch._C.TensorBase.data

    def set_data(tensor, value):
        """torch allows this between the CPU and CUDA, and `Module.to` relies on it."""
        if tensor.device.type == value.device.type:
            data.__set__(tensor, value)
            return
        with torch._C.DisableTorchFunctionSubclass():
            moved = torch.Tensor._make_subclass(type(tensor), value.detach(), tensor.requires_grad)
            torch._C._swap_tensor_impl(tensor, moved)

    def pin_memory(tensor):
        """As in torch, the copy keeps the strides, and so fails if elements overlap."""
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    torch._has_compatible_shallow_copy_type = lambda input, from_: True
    torch.Tensor.data = property(data.__get__, set_data)
    torch.Tensor.pin_memory = pin_memory


def _patch_storages():
    """`torch.save` notes a storage's device, and `torch.load` puts it back there."""
    to_cpu, clone = torch.UntypedStorage.cpu, torch.UntypedStorage.clone

    def is_own(storage):
        return storage.device.type == NAME

    torch.UntypedStorage.cpu = lambda s: s.memory.clone() if is_own(s) else to_cpu(s)
    torch.UntypedStorage.clone = lambda s: _device_storage(s.cpu()) if is_own(s) else clone(s)
    torch.serialization.register_package(
        1,
        lambda storage: f"{NAME}:0" if is_own(storage) else None,
        lambda storage, place: _device_storage(storage) if place.startswith(NAME) else None,
    )
