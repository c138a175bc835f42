"""Sharded tensors in files: each rank's bytes in a file of its own, and where they belong.

torch's distributed checkpoint code works out which part a rank has, and which saved parts overlap
it. Its files are not used, because reading their metadata runs pickle without limits.
"""

import math
import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.checkpoint.format import DamagedError, shard_file
from trainlib.checkpoint.paths import AnyPath, read_range
from trainlib.distributed.comm import Communicator
from trainlib.errors import SessionError
from trainlib.plain import Shards

SECONDS_TO_APPEAR = 30.0  # A network file system may show a new file late.


def check_shared(directory: AnyPath, comm: Communicator) -> None:
    """Raise unless all ranks see what the main rank writes there."""
    probe = directory / comm.on_main(lambda: f".probe-{secrets.token_hex(4)}")
    comm.on_main(lambda: probe.write_bytes(b""))
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not (is_seen := probe.is_file()) and time.monotonic() < deadline:
        time.sleep(0.05)
    seen = comm.all_gather(is_seen)
    comm.on_main(probe.unlink)
    if not all(seen):
        raise SessionError(
            f"sharded=True needs storage that all processes share, but process "
            f"{seen.index(False)} does not see what process 0 has written in {directory}"
        )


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
            part["start"] = list(_own_chunk(tensor).offsets)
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


def _own_chunk(tensor: Tensor) -> Any:
    """The `offsets` and `sizes` of the part of a tensor that this rank holds."""
    # Imported here, because it is slow to import.
    from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

    described = create_default_local_save_plan({"": tensor}, is_coordinator=True).items[0]
    assert described.tensor_data is not None
    return described.tensor_data.chunk


def read_shards(saved: Shards, into: Any, checkpoint: AnyPath, files: Collection[str]) -> None:
    """Fill this rank's part of `into`, which may be sharded in another way, or not at all."""
    from torch.distributed.checkpoint import (
        ChunkStorageMetadata,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.metadata import TensorProperties
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    local = into.to_local() if hasattr(into, "to_local") else into
    if not local.numel():
        return
    chunks = [
        ChunkStorageMetadata(torch.Size(part["start"]), torch.Size(part["shape"]))
        for part in saved.parts
    ]
    stored = TensorStorageMetadata(TensorProperties(saved.dtype), saved.shape, chunks)
    filled = 0
    for item in create_read_items_for_chunk_list("", stored, [_own_chunk(into)]):
        assert item.storage_index.index is not None
        part = saved.parts[item.storage_index.index]
        if part["file"] not in files:
            raise DamagedError(f"{checkpoint} refers to {part['file']!r}, which it does not list")
        values = _read_box(checkpoint, part, saved.dtype, item.storage_offsets, item.lengths)
        local[_box(item.dest_offsets, item.lengths)].copy_(values)
        filled += values.numel()
    if filled != local.numel():
        raise DamagedError(f"the shards in {checkpoint} do not make up a whole tensor")


def _read_box(
    checkpoint: AnyPath,
    part: dict[str, Any],
    dtype: torch.dtype,
    start: torch.Size,
    lengths: torch.Size,
) -> Tensor:
    """It reads only the rows that the box touches."""
    shape = [*lengths[:1], *part["shape"][1:]]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    offset, length = part["offset"] + sum(start[:1]) * row_bytes, math.prod(shape) * dtype.itemsize
    content = read_range(file := checkpoint / part["file"], offset, length)
    if len(content) != length:
        raise DamagedError(f"{file} ends in the middle of a shard")
    rows = torch.from_numpy(np.frombuffer(content, np.uint8).copy()).view(dtype).view(shape)
    return rows[_box([0, *start[1:]][: len(shape)], lengths)]


def _box(start: Collection[int], lengths: Collection[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start, lengths, strict=True))
