"""Evaluating a sharded model when the ranks have other batches, or run other blocks.

To gather a block's weights takes all ranks. So each says which block it needs next, all gather one
of those, and a rank that has nothing left to do goes on serving the others until they are done.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trainlib.distributed.comm import Communicator


class BlockServer:
    """Gathers FSDP's blocks, one at a time, for whichever rank needs them."""

    def __init__(self, blocks: Mapping[str, Any], comm: Communicator) -> None:
        self._blocks = blocks
        self._comm = comm
        self._running: list[str] = []  # Blocks may be nested.

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A rank that comes to a collective, or to the end, first serves those that have not."""
        self._comm.before_collective = self._serve
        try:
            yield
            self._serve()
        finally:
            self._comm.before_collective = None

    def before_running(self, name: str) -> None:
        if torch.is_grad_enabled():
            raise ValueError(
                f"with sharded=True, an evaluation cannot take gradients through the block {name!r}"
            )
        if name not in self._running:
            self._serve(name)
        self._running.append(name)

    def after_running(self, name: str) -> None:
        self._running.remove(name)

    def _serve(self, wanted: str | None = None) -> None:
        """Until this rank has the block `wanted`, or with None, until no rank wants any."""
        hook, self._comm.before_collective = self._comm.before_collective, None
        try:
            # The earliest comes first, so that ranks that have fallen behind catch up.
            while (name := self._earliest_wanted(wanted)) is not None:
                block = self._blocks[name]
                block.reshard()  # Or a rank that is in the middle of it would not take part.
                block.unshard()
                if name == wanted:
                    return
                if name not in self._running:
                    block.reshard()
        finally:
            self._comm.before_collective = hook

    def _earliest_wanted(self, own: str | None) -> str | None:
        counts = self._comm.all_reduce([name == own for name in self._blocks])
        return next((name for name, n in zip(self._blocks, counts, strict=True) if n), None)
