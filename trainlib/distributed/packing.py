"""From the files of each rank's snapshot to the plain data that is written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.shards import own_chunk
from trainlib.distributed.comm import Communicator
from trainlib.distributed.strategy import Strategy
from trainlib.storage.layout import FROZEN, STATE, shard_file
from trainlib.utils.plain import HostCopies, Shards, to_plain
from trainlib.utils.tree import leaves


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


class ShardFile:
    """Collects this rank's shards of the tensors of one file, such as weights.pt."""

    def __init__(self, file: str, comm: Communicator, to_host: Callable[[Tensor], Tensor]) -> None:
        self.name = shard_file(file, comm.rank)
        self.tensors: list[Tensor] = []
        self._comm, self._to_host = comm, to_host
        self._references: list[dict[str, Any]] = []
        self._parts: list[tuple[int, dict[str, Any]]] = []
        self._size = 0

    def add(self, tensor: Any) -> dict[str, Any]:
        """What stands for a sharded tensor in the file. `finish` completes it."""
        mesh_place = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        is_replica = any(how.is_replicate() and index for how, index in mesh_place)
        if (local := tensor.detach().to_local()).numel() and not is_replica:
            part = {"file": self.name, "offset": self._size, "shape": list(local.shape)}
            part["start"] = list(own_chunk(tensor).offsets)
            self._parts.append((len(self._references), part))
            self.tensors.append(self._to_host(local))
            self._size += local.nbytes
        self._references.append(Shards(tensor.shape, tensor.dtype, []).to_plain())
        return self._references[-1]

    def finish(self) -> None:
        """Tell the main rank where every part is. All ranks must call it."""
        for parts in self._comm.gather(self._parts):
            for index, part in parts:
                self._references[index]["parts"].append(part)


def size_of(files: Mapping[str, Any]) -> int:
    """About the bytes that the files will take."""
    tensors = (leaf for leaf in leaves(files) if isinstance(leaf, Tensor))
    built = (each for each in tensors if not nn.parameter.is_lazy(each))
    return sum(each.nbytes for each in built if each.layout is torch.strided)
