"""Read a tensor, or a part of one, from the files that hold its shards.

torch's distributed checkpoint code works out which part a rank has, and which saved parts overlap
it. Its files are not used, because reading their metadata runs pickle without limits.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.checkpoint.files import reading_from_checkpoint
from trainlib.storage.layout import DamagedError
from trainlib.storage.paths import AnyPath, read_range
from trainlib.utils.plain import Shards


def own_chunk(tensor: Tensor) -> Any:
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
    for item in create_read_items_for_chunk_list("", stored, [own_chunk(into)]):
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
    with reading_from_checkpoint(file := checkpoint / part["file"]):
        content = read_range(file, offset, length)
    if len(content) != length:
        raise DamagedError(f"{file} ends in the middle of a shard")
    rows = torch.from_numpy(np.frombuffer(content, np.uint8).copy()).view(dtype).view(shape)
    return rows[_box([0, *start[1:]][: len(shape)], lengths)]


def _box(start: Collection[int], lengths: Collection[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start, lengths, strict=True))
