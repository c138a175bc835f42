"""Turn recorded calls into functions that call the same kernels again, into the same memory."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trainlib.step.capture.recording import Call, tensors_in
from trainlib.utils import torch_dispatch
from trainlib.utils.torch_dispatch import storage_id

Kernel: TypeAlias = Callable[[], object]
_Keywords: TypeAlias = Callable[[list[Tensor]], dict[str, Any]]

_FILLS = ("ones", "zeros", "full")  # With "_like" or "new_", they read only a tensor's shape.


def bind(calls: Sequence[Call], written: Set[int]) -> list[Kernel]:
    """Give a function for each call that has to be repeated. Each is called once, in order."""
    return [_quickest(call) for call in calls if not _is_constant(call, written)]


def _is_constant(call: Call, written: Set[int]) -> bool:
    """Whether its result, which is still in memory, is the same at every step."""
    is_fill = any(part in _FILLS for part in call.op.overloadpacket.__name__.split("_"))
    reads = not is_fill and tensors_in((call.args, call.kwargs))
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    is_changed = not written.isdisjoint(map(storage_id, tensors_in(call.result)))
    return not (reads or is_random or is_changed)


def _quickest(call: Call) -> Kernel:
    *doubtful, certain = _ways_to_repeat(call)
    for kernel in doubtful:
        with suppress(TypeError, RuntimeError):
            kernel()
            return kernel
    certain()
    return certain


def _ways_to_repeat(call: Call) -> Iterator[Kernel]:
    """Yield the quickest first: torch's Python bindings parse their arguments faster than an op."""
    op, args, kwargs, result = call
    name = op.overloadpacket.__name__
    functions = torch_dispatch.bindings_named(name)
    if torch_dispatch.written_arguments(op, args, kwargs):
        for function in (*functions, *filter(None, [getattr(Tensor, name, None)]), op):
            if torch_dispatch.is_in_place(op):
                yield partial(function, *args, **kwargs)
            else:
                yield partial(_call_and_copy, partial(function, *args, **kwargs), _listed(result))
        return
    if op is torch.ops.aten.relu.default:  # It is this kernel, and its own `out` form adds a copy.
        for function in torch_dispatch.bindings_named("clamp_min"):
            yield partial(function, *args, 0, out=result)
    results = _listed(result)
    if (
        all(isinstance(each, Tensor) for each in results)
        and torch.Tag.nondeterministic_seeded not in op.tags
    ):
        for function, keywords in _with_outputs(op, functions, len(results)):
            if _writes_in_place(partial(function, *args, **kwargs), keywords, results):
                yield partial(function, *args, **kwargs, **keywords(results))
                break
    for function in (*functions, op):
        yield partial(_call_and_copy, partial(function, *args, **kwargs), results)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _with_outputs(op: Any, functions: list[Any], count: int) -> Iterator[tuple[Any, _Keywords]]:
    """Yield each function that may take its outputs, with the way to pass them."""
    for function in functions:
        yield function, lambda tensors: {"out": tuple(tensors) if count > 1 else tensors[0]}
    for overload, names in torch_dispatch.out_overloads(op):
        if len(names) == count:
            yield overload, partial(_by_name, names)


def _by_name(names: list[str], tensors: list[Tensor]) -> dict[str, Any]:
    return dict(zip(names, tensors, strict=True))


def _writes_in_place(function: Callable[..., Any], keywords: _Keywords, like: list[Tensor]) -> bool:
    """Whether it takes such outputs and needs no larger ones. `mse_loss` would resize its own."""
    try:
        function(**keywords(outputs := [each.new_empty(0) for each in like]))
    except (TypeError, RuntimeError):
        return False
    return all(
        (new.shape, new.stride(), new.untyped_storage().nbytes())
        == (old.shape, old.stride(), old.nbytes)
        for new, old in zip(outputs, like, strict=True)
    )


def _call_and_copy(function: Callable[[], Any], targets: list[Tensor | None]) -> None:
    for target, new in zip(targets, _listed(function()), strict=True):
        if target is not None:
            target.copy_(new)
