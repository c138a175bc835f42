"""Find the branches of `forward` that a traced file would lack, on batch sizes and on values."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainlib.utils.tree import leaves

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OVERFLOW = 2**31 - 2  # Bounds from here on are those of an index's type.
_READS = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"}
_READS |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_SIZES = {"size", "numel", "nelement"}
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}


def is_in_torch(filename: str) -> bool:
    return filename.startswith(_TORCH)


def sizes_on_other_branches(program: torch.export.ExportedProgram) -> list[int] | None:
    """The smallest batch sizes that break what tracing has assumed; None if it took one size.

    `x.split(16)` is traced as one piece, on the condition that there are at most 16 items. Other
    conditions make no difference, so only running the file at these sizes can tell.
    """
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    lengths = [each.shape[0] for each in examples if isinstance(each, Tensor) and each.ndim]
    free: list[Any] = [each for each in lengths if isinstance(each, torch.SymInt)]
    if not free:
        return None
    sizes = set()
    for guard in free[0].node.shape_env.guards:
        condition = guard.expr
        bounds = [abs(int(each)) for each in condition.atoms() if each.is_Integer]
        near = {bound + step for bound in bounds for step in (0, 1, 2)}
        tried = sorted(size for size in {*range(2, 10), *near} if 1 < size < _OVERFLOW)
        symbols = condition.free_symbols
        sizes.update([n for n in tried if not condition.subs(dict.fromkeys(symbols, n))][:2])
    return sorted(sizes)


class ValueReads(TorchFunctionMode):
    """Notes where values that come from `inputs` become Python values, which a trace would fix.

    The tracer's own warning is the same for a check of a width or for a buffer, which are constant.

    Attributes:
        place: The file and line of the first such read.
    """

    def __init__(self, inputs: Any) -> None:
        self.place: str | None = None
        # Both hold their tensors, so that no id is used again.
        self._from_inputs = {id(each): each for each in leaves(inputs)}
        self._shaped_by_inputs: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        given = [each for each in leaves((args, kwargs)) if id(each) in self._from_inputs]
        is_shaped = any(id(each) in self._shaped_by_inputs for each in given)
        # While tracing, sizes are tensors too.
        if not given or ((name in _SIZES or isinstance(result, torch.Size)) and not is_shaped):
            return result
        if name in _READS and self.place is None:
            caller = traceback.extract_stack(limit=2)[0]
            self.place = None if is_in_torch(caller.filename) else f"{caller[0]}:{caller[1]}"
        changed = args[0] if name == "__setitem__" else result
        made = {id(each): each for each in leaves(changed) if isinstance(each, Tensor)}
        self._from_inputs |= made
        if is_shaped or name in _SELECTIONS or (name == "__getitem__" and _has_mask(args[1])):
            self._shaped_by_inputs |= made
        return result


def _has_mask(index: Any) -> bool:
    return any(isinstance(each, Tensor) and each.dtype is torch.bool for each in leaves(index))
