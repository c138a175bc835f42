"""From the files of each rank's snapshot to the plain data that the main rank writes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.format import STATE
from trainlib.distributed.strategy import Strategy
from trainlib.plain import HostCopies, to_plain
from trainlib.tree import leaves


def packed(
    files: Mapping[str, Any], strategy: Strategy, copy: Callable[[Tensor], Tensor] | None
) -> dict[str, Any]:
    """Every rank must call it, and the result means something on the main rank alone.

    With `copy`, the result shares no memory with `files`.
    """
    comm, on_host = strategy.comm, HostCopies(copy)

    def store(tensor: Tensor) -> Tensor | None:
        if strategy.is_sharded(tensor):
            return strategy.gather(tensor)
        return on_host(tensor) if comm.is_main else None

    shared = {**files, STATE: {**files[STATE], "ranks": {}}} if STATE in files else files
    result = {file: to_plain(value, file, store) for file, value in shared.items()}
    if STATE in files:
        for own in comm.gather(to_plain(files[STATE]["ranks"], f"{STATE}['ranks']", on_host)):
            result[STATE]["ranks"].update(own)
    return result


def size_of(files: Mapping[str, Any]) -> int:
    """About the bytes that the files will take."""
    tensors = (leaf for leaf in leaves(files) if isinstance(leaf, Tensor))
    built = (each for each in tensors if not nn.parameter.is_lazy(each))
    return sum(each.nbytes for each in built if each.layout is torch.strided)
