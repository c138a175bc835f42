"""The private names of torch that capturing a step needs: its dispatcher, and its bindings.

tests/step/test_replay.py uses each of them, against eager torch.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode

from trainlib.utils.plain import is_ordinary

KERNEL_OF_ITEM = "_local_scalar_dense"
KERNELS_OF_LAYOUT = ("is_same_size", "_fused_sdp_choice")  # They give no tensor, and read none.

_C: Any = torch._C
_BINDINGS = (_C._VariableFunctions, _C._nn)
_STATELESS_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import dynamo, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_function_modes() -> AbstractContextManager[Any]:
    block: AbstractContextManager[Any] = _C.DisableTorchFunction()
    return block


def call_all(kernels: Sequence[Callable[[], object]]) -> None:
    """Call them in inference mode, which skips autograd. Its public form takes six calls more."""
    with _C._InferenceMode(True):
        for kernel in kernels:
            kernel()


def storage_id(tensor: Tensor) -> int:
    """A number for a tensor's memory. Its address would be 0 for every empty one."""
    number: int = tensor.untyped_storage()._cdata
    return number


def is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_cpu


def _observers() -> tuple[Any, ...]:
    return (
        sys.gettrace(),
        profiler._is_profiler_enabled,
        torch.is_anomaly_enabled(),
        _C._len_torch_dispatch_stack(),
        _C._len_torch_function_stack(),
        _C._autograd._top_saved_tensors_default_hooks(True),
    )


def is_observed() -> bool:
    """Whether a debugger, a profiler or a mode of torch's expects to see the code run."""
    return any(_observers())


def dispatch_settings() -> tuple[Any, ...]:
    """The global settings that decide which kernels some tensor code calls."""
    return (
        _observers(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_num_threads(),
        _C._get_deterministic_algorithms(),
        _C._get_mkldnn_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_math_sdp_enabled(),
    )


def is_stateless_c_function(function: Any) -> bool:
    """Whether it calls kernels and no more, or reads a setting that `dispatch_settings` has."""
    name = function.__name__
    if function.__module__ in _STATELESS_MODULES or function in bindings_named(name):
        return True
    return function in (torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype)


def is_stateless_c_class(kind: type) -> bool:
    return kind in (_C._FunctionBase, _C._VariableFunctionsClass)


def bindings_named(name: str) -> list[Callable[..., Any]]:
    """The Python bindings of a kernel. They are C functions, whatever a script has replaced."""
    return [getattr(each, name) for each in _BINDINGS if hasattr(each, name)]


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a kernel is declared to change."""
    places = _written_places(op)
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in places]


def is_in_place(op: Any) -> bool:
    """Whether a kernel that changes its arguments gives back nothing but those."""
    return all(each.alias_info for each in op._schema.returns)


@cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def out_overloads(op: Any) -> Iterator[tuple[Any, list[str]]]:
    """Yield each form of a kernel that writes to given tensors, with the names of those."""
    wanted = [(each.name, each.type) for each in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        arguments = other._schema.arguments
        if [(each.name, each.type) for each in arguments if not each.is_out] == wanted:
            yield other._op, [each.name for each in arguments if each.is_out]


def running_backward_node() -> Any:
    """The node of the autograd graph whose backward pass is running, or None."""
    return _C._current_autograd_node()


def newest_node_number() -> int:
    number: int = _C._autograd._get_sequence_nr() - 1
    return number


def number_of_node(node: Any) -> int:
    number: int = node._sequence_nr()
    return number
