"""Reading a checkpoint for all ranks, so that none holds more of it than it needs."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainlib.checkpoint import loading
from trainlib.checkpoint.files import read_files, verify_file
from trainlib.checkpoint.session import Session
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError
from trainlib.storage.layout import STATE
from trainlib.storage.paths import AnyPath
from trainlib.utils.plain import is_ordinary
from trainlib.utils.tree import leaves

_SMALLEST_SENT_ALONE = 4096  # Bytes. Smaller tensors travel in the pickle.


class CheckpointReader:
    """Every rank calls its methods. Only the main rank reads, unless there are shards."""

    def __init__(self, strategy: Strategy) -> None:
        self.comm = strategy.comm
        self._strategy = strategy

    def read(self, checkpoint: AnyPath, *files: str) -> dict[str, Any]:
        """Read those of `files` that the checkpoint was written with."""
        if self.comm.world_size == 1:
            return loading.read_checkpoint(checkpoint, *files)
        entries = self.comm.on_main(lambda: loading.Entries.of(checkpoint, files))
        contents = self.from_main(lambda: read_files(checkpoint, entries.files))
        if entries.shards:
            self._verify_together(checkpoint, entries.shards)
        like = self._strategy.sharded_parameters()
        with self.comm.long_task():
            contents = loading.with_shards_read(contents, checkpoint, entries, like)
        return loading.with_omitted(contents)

    def read_latest(self, session: Session, *files: str) -> loading.Latest:
        names = self.comm.on_main(session.newest_first)
        return loading.read_latest(session.storage.directory, names, files, self.read)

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
        with comm.long_task():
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
