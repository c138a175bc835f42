"""Record the kernels that some tensor code calls, with the memory that they read and write."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainlib.step.capture.tracing import NotCapturable
from trainlib.utils import torch_dispatch
from trainlib.utils.torch_dispatch import DispatchMode, storage_id
from trainlib.utils.tree import leaves, map_tensors

MOST_BYTES = 128 * 2**20

# Functions of tensors that give Python no more than the guards have seen, or give it nothing.
_METADATA = frozenset(
    """shape size dim ndim ndimension numel nelement dtype device layout stride requires_grad grad
    is_cpu is_cuda is_sparse is_nested is_meta is_contiguous is_floating_point is_complex
    element_size result_type __len__ __hash__ __setitem__ __set__ backward _set_grad_enabled
    """.split()  # noqa: SIM905
)
# These read a tensor's values or resize it where no kernel shows that, or choose their backward
# pass by the values.
_UNSEEN = frozenset(
    """tensor_split ctc_loss _pack_padded_sequence _pad_packed_sequence apply_ map_ map2_
    resize_ resize_as_ set_ mkldnn_rnn_layer prod cumprod""".split()  # noqa: SIM905
)
_MASKED = (torch.bool, torch.uint8)


class Call(NamedTuple):
    """One call of a kernel. Its tensors are aliases, which keep the layout that they had then."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Refused(BaseException):
    """Ends the recording. It is no `Exception`, which the user's code might catch."""


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in leaves(value) if isinstance(each, Tensor)]


class MemoryBackup:
    """The bytes of some tensors, and the state of torch's generator."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._generator = torch.get_rng_state()
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._copies.append((memory, memory.clone()))

    def current(self) -> list[Tensor]:
        """Give copies of the same things as they are now."""
        return [torch.get_rng_state(), *(memory.clone() for memory, _ in self._copies)]

    def restore(self) -> None:
        torch.set_rng_state(self._generator)
        for memory, copy in self._copies:
            memory.copy_(copy)


class Recording(DispatchMode):
    """A list of calls, which keeps all their memory alive.

    Attributes:
        calls: In order, without those that only make a view or reserve memory.
        outer: A tensor for each piece of memory that was there before, such as a weight's.
        written: The storages that a kernel has changed in place.
        backup: The memory of `outer` and the generator, from before the calls.
    """

    def __init__(self, inputs: list[Tensor], guarded: list[Tensor]) -> None:
        """The code may read `inputs`, and read and write `guarded`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.outer: list[Tensor] = []
        self.written: set[int] = set()
        self.backup = MemoryBackup()
        self._inputs = set(map(storage_id, inputs))
        self._guarded = set(map(storage_id, guarded))
        self._known = {storage_id(each): each for each in inputs}
        self._bytes = 0
        self._functions = _FunctionWatch()

    @contextmanager
    def active(self) -> Iterator[None]:
        """The block that is recorded. It is cut short by `NotCapturable` where it cannot be."""
        try:
            with self._functions, self:
                yield
        except _Refused as refusal:
            raise NotCapturable(*refusal.args) from None
        if self.written & self._inputs:
            raise NotCapturable("it changes its batch in place")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch_dispatch.without_function_modes():
            return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, given = op.overloadpacket.__name__, tensors_in((args, kwargs))
        _refuse_data_dependent(op, name, given)
        if name == "lift_fresh":  # Python has filled it.
            if not self._functions.takes_only_literals:
                raise _Refused("it makes a tensor from other tensors' values, or from an array")
            self._note(args[0])
            self.calls.append(Call(torch.ops.aten.clone.default, (args[0].clone(),), {}, args[0]))
            return args[0]
        for tensor in given:
            if self._note(tensor):
                self._note_outer(tensor)
        result = op(*args, **kwargs)
        made = [each for each in tensors_in(result) if self._note(each)]
        changed = tensors_in(torch_dispatch.written_arguments(op, args, kwargs))
        if not tensors_in(result) and not changed and name not in torch_dispatch.KERNELS_OF_LAYOUT:
            raise _Refused(f"{name} gives no tensor")
        if torch.Tag.inplace_view not in op.tags:
            self.written.update(map(storage_id, changed))
            if changed or (made and "empty" not in name.split("_")):
                self.calls.append(Call(op, *map_tensors(Tensor.detach, (args, kwargs, result))))
        return result

    def _note(self, tensor: Tensor) -> bool:
        """Keep a tensor's memory, and tell whether that is new."""
        if not torch_dispatch.is_plain_cpu_tensor(tensor):
            raise _Refused("it uses a tensor that is not dense on the CPU")
        if storage_id(tensor) in self._known:
            return False
        self._known[storage_id(tensor)] = tensor.detach()
        self._bytes += tensor.untyped_storage().nbytes()
        if self._bytes > MOST_BYTES:
            raise _Refused(f"its tensors take more than {MOST_BYTES // 2**20} MiB")
        return True

    def _note_outer(self, tensor: Tensor) -> None:
        if storage_id(tensor) not in self._guarded:
            raise _Refused("it uses a tensor, and it is not known from where")
        self.outer.append(tensor.detach())
        self.backup.add(tensor)  # Even if it is only read: BatchNorm does not declare its writes.


def _refuse_data_dependent(op: Any, name: str, given: list[Tensor]) -> None:
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    is_gather = name == "index" and not any(each.dtype in _MASKED for each in given[1:])
    if name == torch_dispatch.KERNEL_OF_ITEM:
        raise _Refused("it reads a number from a tensor, as `item` and `if` do")
    if op.namespace != "aten" or name in _UNSEEN or (tags & set(op.tags) and not is_gather):
        raise _Refused(f"what {name} does depends on the values in a tensor")


class _FunctionWatch(TorchFunctionMode):
    """Sees the ways out of a tensor that call no kernel, such as `tolist`.

    Attributes:
        takes_only_literals: Whether a torch function is running that has no tensor in a list.
    """

    takes_only_literals = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":  # A property.
            name = function.__self__.__name__
        if name in _UNSEEN:
            raise _Refused(f"it uses {name}")
        indices = args[1] if name.endswith("item__") and type(args[1]) is tuple else args[1:]
        parts = (*args[:1], *indices, *args[2:], *kwargs.values())
        listed = [each for each in parts if isinstance(each, list | tuple)]
        self.takes_only_literals = not tensors_in(listed)
        try:
            result = function(*args, **kwargs)
        finally:
            self.takes_only_literals = False
        if name not in _METADATA and not tensors_in(result) and tensors_in((args, kwargs)):
            raise _Refused(f"it reads a tensor with {name}")
        return result
