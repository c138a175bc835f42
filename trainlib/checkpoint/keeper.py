"""A trainer's current session: choosing it, saving to it and reading weights back.

Every process calls these methods. Only the main one touches the disk.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from numbers import Integral
from pathlib import Path
from typing import Any

from trainlib.checkpoint import catalog, checkpoint
from trainlib.checkpoint.checkpoint import AVERAGE, STATE, WEIGHTS, Entry
from trainlib.checkpoint.store import Session, Store, new_name
from trainlib.distributed.comm import Processes
from trainlib.errors import CheckpointError, SessionError, logger, nearest, optional_import
from trainlib.tree import to_cpu

Contents = dict[str, Any]


class Keeper:
    """Belongs to one session. `Keeper.choose` makes the keeper of another."""

    def __init__(self, session: Session, processes: Processes, may_exist: bool) -> None:
        self.session = session
        self.is_open = False
        self.saved_at: tuple[int, int] | None = None
        self._processes = processes
        self._may_exist = may_exist
        self._store: Store | None = None
        self._record: dict[str, Any] = {}
        self._newest: list[Entry] | None = None
        self._bests_in_memory: dict[int, Contents] = {}

    @staticmethod
    def choose(
        roots: tuple[Path | None, Path | None],
        processes: Processes,
        name: str | None,
        resume: str | None = None,
        excluded: Collection[str] = (),
    ) -> "Keeper":
        """`resume` is the identity to look for, if a session on disk may be continued."""

        def pick() -> tuple[str, bool]:
            found = name
            if found is None and resume is not None and roots[0] is not None:
                found = catalog.matching_session(roots[0], resume, set(excluded))
            return found or new_name(), found is not None and resume is not None

        chosen, may_exist = processes.on_main(pick)
        chkpt_dir, tblog_dir = (None if root is None else str(root / chosen) for root in roots)
        return Keeper(Session(chosen, chkpt_dir, tblog_dir), processes, may_exist)

    @contextmanager
    def opened(self) -> Iterator[None]:
        if self.is_open:
            yield
            return
        self._processes.on_main(self._open)
        self.is_open = self._may_exist = True
        try:
            yield
        finally:
            self.is_open = False
            if self._store is not None:
                with suppress(OSError):  # A save may have been interrupted just after its commit.
                    self._store.refresh()
                self._newest = self._store.entries[-1:]
                self._store.close()

    def _open(self) -> None:
        store = Store(self.session, self._may_exist)
        if self._newest is not None and store.entries[-1:] > self._newest:
            store.close()
            raise SessionError(
                f"another trainer has saved {store.entries[-1].name} in {self.session.chkpt_dir} "
                "since this one did; make a new Trainer and pass resume_latest=True"
            )
        self._store = store

    def discard(self) -> None:
        """Remove a session in which nothing happened."""
        if self._store is not None:
            self._store.discard()

    def read_latest(self) -> Contents | None:
        """The newest sound checkpoint, whole; None if none was ever saved."""

        def read() -> Contents | None:
            assert self._store is not None
            if not self._store.entries:
                logger.info("nothing to resume, so session %r starts afresh", self.session.name)
                return None
            home = Path(self.session.chkpt_dir or "")
            entry, contents = catalog.read_newest(home, WEIGHTS, AVERAGE, STATE)
            self._store.set_aside_after(entry)
            self._record["identities"] = checkpoint.read_manifest(home / entry.name)["identities"]
            logger.info("resuming session %r from %s", self.session.name, entry.name)
            return contents

        return self._processes.on_main(read)

    def record(self, identity: str | None = None, **facts: Any) -> None:
        """Update session.json."""
        known = self._record.setdefault("identities", [])
        known += [identity] if identity is not None and identity not in known else []
        self._record.update(facts, format=checkpoint.FORMAT, time=_now())
        if self._store is not None:
            self._store.write_record(self._record)

    def write_rows(self, rows: Iterable[Mapping[str, float]], append: bool) -> None:
        if self._store is not None:
            self._store.write_rows(rows, append)

    def save(
        self,
        kind: str,
        contents: Contents,
        about: Mapping[str, Any],
        keep_last: int | None = None,
        bests: Collection[int] = (),
    ) -> str:
        """Commit a checkpoint, and only then prune. Gives its directory."""

        def write() -> str:
            assert self._store is not None
            facts = {**about, "time": _now(), "identities": self._record.get("identities", [])}
            entry = self._store.save(
                kind, about["step" if kind == "step" else "epoch"], contents, facts
            )
            self._store.prune(keep_last, bests)
            return os.path.join(self.session.chkpt_dir or "", entry.name)

        path = self._processes.on_main(write)
        if kind in ("epoch", "partial"):
            self._bests_in_memory.pop(about["epoch"], None)
        return path

    def remember(self, epoch: int, contents: Contents, bests: Collection[int]) -> None:
        """Where they cannot go to disk, the best weights stay in memory."""
        kept = {**self._bests_in_memory, epoch: to_cpu(contents)}
        self._bests_in_memory = {key: value for key, value in kept.items() if key in bests}

    def weights_of(self, epoch: int, *names: str) -> Contents:
        if epoch in self._bests_in_memory:
            return self._bests_in_memory[epoch]
        if (home := self.session.chkpt_dir) is None:
            raise CheckpointError(
                f"with chkpt_dir=None only the best epochs are kept "
                f"({sorted(self._bests_in_memory)}), not epoch {epoch}"
            )
        return self._processes.on_main(
            lambda: checkpoint.read(catalog.checkpoint_of_epoch(Path(home), epoch), *names)
        )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def best_epoch(bests: Mapping[str, Any], monitor: str | None) -> int:
    if not bests:
        raise CheckpointError(
            "no epoch is the best: nothing was monitored, or no score was finite; load 'latest'"
        )
    if monitor is not None and monitor not in bests:
        raise ValueError(f"there is no best by {monitor!r}; {nearest(monitor, bests)}")
    return int(bests[monitor or next(iter(bests))]["epoch"])


def read_weights(
    root: Path | None, session: str | Path | None, epoch: object, monitor: str | None, name: str
) -> Contents:
    """The file `name` of whatever `load_model` was asked for on disk."""
    if isinstance(epoch, str | os.PathLike) and epoch not in ("best", "latest"):
        if Path(epoch).suffix == ".safetensors" and Path(epoch).is_file():
            return {name: optional_import("safetensors.torch", "this file").load_file(epoch)}
        return catalog.read_path(Path(epoch), name)
    if root is None and session is None:
        raise CheckpointError(
            f"cannot load {epoch!r}: with chkpt_dir=None only a run's best epochs are kept; "
            "load 'best' after training, or name a session's directory"
        )
    home = catalog.find_session(root, session)
    if epoch == "latest":
        return catalog.read_newest(home, name)[1]
    if epoch == "best":
        epoch = best_epoch(catalog.read_bests(home), monitor)
    if isinstance(epoch, bool) or not isinstance(epoch, Integral):
        raise TypeError(f"epoch must be a number, 'best', 'latest' or a path, not {epoch!r}")
    return checkpoint.read(catalog.checkpoint_of_epoch(home, int(epoch)), name)
