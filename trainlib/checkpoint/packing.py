"""From the files of each rank's snapshot to the plain data that is written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.format import FROZEN, STATE
from trainlib.checkpoint.shards import ShardFile
from trainlib.distributed.strategy import Strategy
from trainlib.plain import HostCopies, to_plain
from trainlib.tree import leaves


def packed(
    files: Mapping[str, Any],
    strategy: Strategy,
    copy: Callable[[Tensor], Tensor] | None,
    in_shards: bool,
) -> dict[str, Any]:
    """Every rank must call it. Of the result, the other ranks write only their files of shards.

    With `copy`, the result shares no memory with `files`.
    """
    comm, on_host = strategy.comm, HostCopies(copy)

    def store(shards: ShardFile | None, tensor: Tensor) -> Any:
        if strategy.is_sharded(tensor):
            return strategy.gather(tensor) if shards is None else shards.add(tensor)
        return on_host(tensor) if comm.is_main else None

    result = {}
    shared = {**files, STATE: {**files[STATE], "ranks": {}}} if STATE in files else files
    for file, value in shared.items():
        shards = ShardFile(file, comm, on_host) if in_shards and file != FROZEN else None
        result[file] = to_plain(value, file, partial(store, shards))
        if shards is not None:
            shards.finish()
            result[shards.name] = shards.tensors
    if STATE in files:
        for own in comm.gather(to_plain(files[STATE]["ranks"], f"{STATE}['ranks']", on_host)):
            result[STATE]["ranks"].update(own)
    return result


def size_of(files: Mapping[str, Any]) -> int:
    """About the bytes that the files will take."""
    tensors = (leaf for leaf in leaves(files) if isinstance(leaf, Tensor))
    built = (each for each in tensors if not nn.parameter.is_lazy(each))
    return sum(each.nbytes for each in built if each.layout is torch.strided)
