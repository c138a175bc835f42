"""Follow NaN and infinite values through a pass, to tell where those of a result first appeared.

Only values that reach the result count, so one that is masked on the way is never blamed. Nor is
an infinity that the code has written out, such as that of an attention mask.
"""

import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainlib.utils import torch_dispatch
from trainlib.utils.tree import leaves

KINDS = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
_LIBRARIES = ("torch.", "trainlib.")
_TAKE_MASKS = ("softmax", "attention", "logsumexp")


@dataclass(frozen=True, eq=False)
class Origin:
    """A place where values that are not finite have come into a pass.

    Attributes:
        source: As in `NonFiniteError`.
        text: The same for a message, with the operation and its line.
        kinds: Those of `KINDS` that it has given.
        mask: Which elements were not finite, if they may belong to items.
        field: The key of the batch, if they came with that.
    """

    number: int
    source: str
    text: str
    kinds: frozenset[str]
    mask: Tensor | None
    field: str | None = None
    is_backward: bool = False


class OriginTrace(torch_dispatch.DispatchMode):
    """Notes for each piece of memory the origins of its values that are not finite."""

    def __init__(self, model: nn.Module, batch: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._origins = WeakIdKeyDictionary()
        self._count = 0
        self._places: dict[int, str] = {}  # Of each node of the graph, by its number.
        for key, value in batch.items():
            for tensor in leaves(value):
                self._start(tensor, f"field {key!r}", f"the field {key!r}", field=key)
        for word, named in [("parameter", model.named_parameters), ("buffer", model.named_buffers)]:
            for name, tensor in named():
                if kinds_in(tensor) != {"-inf"}:
                    self._start(tensor, f"{word} {name!r}", f"the {word} {name!r}", has_items=False)

    def origins(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """Return the earliest first, but a -inf last, since that may be meant as a mask."""
        bad = [_values(each) for each in tensors if kinds_in(each)]
        found = {origin for each in bad for origin in self._origins.get(each.untyped_storage(), ())}
        return sorted(found, key=lambda each: (each.kinds == {"-inf"}, each.number))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, node = op.overloadpacket.__name__, torch_dispatch.running_backward_node()
        if node is None and (number := torch_dispatch.newest_node_number()) not in self._places:
            self._places[number] = self._place()[1]
        if op.is_view or "empty" in name or op.namespace == "c10d":
            return op(*args, **kwargs or {})
        given = [(each, kinds_in(each)) for each in leaves([args, kwargs])]
        takes_mask = any(word in name for word in _TAKE_MASKS)
        carriers = [each for each, kinds in given if not (takes_mask and kinds == {"-inf"})]
        inherited = self.origins(each for each in carriers if isinstance(each, Tensor))
        written = {kind for _, kinds in given for kind in kinds} - {"nan"}
        result = op(*args, **kwargs or {})
        for tensor in leaves([result, torch_dispatch.written_arguments(op, args, kwargs or {})]):
            if not isinstance(tensor, Tensor) or not (kinds := kinds_in(tensor)):
                continue
            self._origins.setdefault(_values(tensor).untyped_storage(), set()).update(inherited)
            if node is None and not inherited and kinds - written:
                source, place = self._place()
                self._start(tensor, source, f"{name} in {place}")
            elif node is not None and not any(each.is_backward for each in inherited):
                source = f"backward operation {node.name()}"
                place = self._places.get(torch_dispatch.number_of_node(node), "the model")
                self._start(tensor, source, f"the {source}, of {place}", is_backward=True)
        return result

    def _start(
        self, tensor: Any, source: str, text: str, has_items: bool = True, **more: Any
    ) -> None:
        if isinstance(tensor, Tensor) and (kinds := kinds_in(tensor)):
            self._count += 1
            mask = ~_comparable(tensor).isfinite() if has_items and not tensor.is_sparse else None
            origin = Origin(self._count, source, text, kinds, mask, **more)
            self._origins.setdefault(_values(tensor).untyped_storage(), set()).add(origin)

    def _place(self) -> tuple[str, str]:
        """Return the innermost module that is running, as a source and for a message."""
        frame, line = inspect.currentframe(), ""
        while frame is not None:
            if not line and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
                line = f" ({Path(frame.f_code.co_filename).name}, line {frame.f_lineno})"
            owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
            if (path := self._paths.get(id(owner))) is not None:
                kind = type(owner).__name__
                if path:
                    return f"module {path!r}", f"the module {path!r}, a {kind}{line}"
                return frame.f_code.co_name, f"{kind}.{frame.f_code.co_name}{line}"
            frame = frame.f_back
        return "loss", f"loss{line}"


def kinds_in(value: object) -> frozenset[str]:
    """Return which of `KINDS` a number or a tensor holds."""
    if isinstance(value, float):
        return frozenset(() if math.isfinite(value) else [str(value)])
    if type(value) not in (Tensor, nn.Parameter):
        return frozenset()
    tensor = _values(value)
    is_readable = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    # FSDP frees the memory of tensors that are still around.
    if not (is_readable and tensor.untyped_storage().nbytes()):
        return frozenset()
    if (tensor := _comparable(tensor)).isfinite().all():
        return frozenset()
    parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return frozenset(kind for kind, test in KINDS.items() if test(parts).any())


def _comparable(tensor: Tensor) -> Tensor:
    """Few kernels take float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _values(tensor: Any) -> Tensor:
    values: Tensor = tensor._values() if tensor.is_sparse else tensor
    return values
