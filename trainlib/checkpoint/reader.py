"""Reading a checkpoint for all ranks, so that none holds more of it than it needs."""

import io
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from trainlib.checkpoint.files import read_files, read_manifest, verify_file
from trainlib.checkpoint.format import FROZEN, STATE, shard_files
from trainlib.checkpoint.frozen import with_omitted
from trainlib.checkpoint.paths import AnyPath, to_path
from trainlib.checkpoint.shards import read_shards
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError
from trainlib.plain import Shards, is_ordinary
from trainlib.tree import leaves, map_leaves

_SMALLEST_SENT_ALONE = 4096  # Bytes. Smaller tensors travel in the pickle.


class CheckpointReader:
    """Every rank calls its methods. Only the main rank reads, unless there are shards.

    Attributes:
        last_read: The checkpoint that was read last.
    """

    def __init__(self, strategy: Strategy, storage_options: Mapping[str, Any] | None) -> None:
        self.comm = strategy.comm
        self.last_read: AnyPath | None = None
        self._strategy = strategy
        self._storage_options = storage_options

    def path(self, location: Any) -> AnyPath:
        return to_path(location, self._storage_options)

    def locate(self, find: Callable[[], AnyPath]) -> AnyPath:
        """The path that `find` gives on the main rank."""
        return self.path(self.comm.on_main(lambda: str(find())))

    def read(self, checkpoint: AnyPath, *files: str) -> dict[str, Any]:
        """Those of `files` that the checkpoint was written with."""
        entries = self.comm.on_main(lambda: read_manifest(checkpoint)["files"])
        self.last_read = checkpoint
        shards = {name: entries[name] for file in files for name in shard_files(file, entries)}
        wanted = {file: entries[file] for file in (*files, FROZEN) if file in entries}
        contents = self.from_main(lambda: read_files(checkpoint, wanted))
        if shards:
            self._verify_together(checkpoint, shards)
            contents = self._with_shards_read(contents, checkpoint, shards)
        return with_omitted(contents)

    def from_main(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The files that `read` gives on the main rank, sent one tensor at a time.

        A rank keeps only its shard of a tensor that belongs to a sharded parameter.
        """
        if self.comm.world_size == 1:
            return read()
        tensors: list[Any] = []
        skeleton, described = self.comm.on_main(lambda: _taken_apart(read(), tensors))
        tensors += [None] * (len(described) - len(tensors))
        like = self._strategy.sharded_parameters()
        for index, (shape, dtype, may_shard) in enumerate(described):
            whole = (
                tensors[index].contiguous()
                if self.comm.is_main
                else torch.empty(shape, dtype=dtype)
            )
            self.comm.broadcast([whole])
            if may_shard and shape in like:
                whole = self._strategy.scatter_like(whole, like[shape]).clone()
            tensors[index] = whole
        files: dict[str, Any] = _Assembler(skeleton, tensors).load()
        return files

    def _verify_together(self, checkpoint: AnyPath, entries: Mapping[str, Any]) -> None:
        """Each rank checks some of the files."""
        comm, fault = self.comm, None
        for file in list(entries)[comm.rank :: comm.world_size]:
            try:
                verify_file(checkpoint / file, entries[file])
            except CheckpointError as error:
                fault = comm.rank, file, str(error)
                break
        if found := next(filter(None, comm.all_gather(fault)), None):
            rank, file, message = found
            # It is damage only if the main rank finds it too.
            comm.on_main(lambda: verify_file(checkpoint / file, entries[file]))
            raise CheckpointError(
                f"process {rank} cannot read a sharded checkpoint that process 0 can ({message}); "
                "put it on storage that all share, or make one file of it with `trainlib join`"
            )

    def _with_shards_read(self, files: Any, checkpoint: AnyPath, listed: Collection[str]) -> Any:
        like = self._strategy.sharded_parameters()

        def read(leaf: Any) -> Any:
            if not isinstance(leaf, Shards):
                return leaf
            if leaf.shape in like:
                tensor = torch.empty_like(like[leaf.shape], dtype=leaf.dtype, requires_grad=False)
            else:
                tensor = torch.empty(leaf.shape, dtype=leaf.dtype)
            read_shards(leaf, tensor, checkpoint, listed)
            return tensor

        return map_leaves(read, files)


def _taken_apart(
    files: Mapping[str, Any], tensors: list[Tensor]
) -> tuple[bytes, list[tuple[torch.Size, torch.dtype, bool]]]:
    """A pickle of all but the large tensors, which are added to `tensors`, and a list of those."""
    of_model = [files[file] for file in files.keys() - {STATE}]
    of_model.append(files.get(STATE, {}).get("optimizers"))
    may_shard = set(map(id, leaves(of_model)))
    indices: dict[object, int] = {}
    described = []

    class Pickler(pickle.Pickler):
        """Puts a number in the place of each large tensor. Tied weights get the same one."""

        def persistent_id(self, value: Any) -> int | None:
            if not is_ordinary(value) or value.untyped_storage().nbytes() < _SMALLEST_SENT_ALONE:
                return None
            about = value.shape, value.dtype, id(value) in may_shard
            if (key := (value.data_ptr(), value.stride(), about)) not in indices:
                indices[key] = len(tensors)
                tensors.append(value.detach())
                described.append(about)
            return indices[key]

    Pickler(skeleton := io.BytesIO()).dump(files)
    return skeleton.getvalue(), described


class _Assembler(pickle.Unpickler):
    """Undoes `_taken_apart`. The pickle comes from the main rank, and never from a file."""

    def __init__(self, skeleton: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
