"""Make another session's checkpoint the start of a new session."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.history_parts import EARLIER_ROWS, HistoryParts
from trainlib.checkpoint.parent import StartFrom, checkpoints_of, parent_record
from trainlib.checkpoint.schema import BestScores, ModuleFlagsState, Snapshot, from_files
from trainlib.checkpoint.session import Session
from trainlib.distributed.reader import CheckpointReader
from trainlib.errors import SessionError, logger
from trainlib.storage.layout import EMA_WEIGHTS, STATE, WEIGHTS
from trainlib.storage.paths import AnyPath
from trainlib.training.resume.snapshots import ResumedCheckpoint, ranks_without

# For an estimator or a callback, the paths of all that training in this process has changed in it.
_changed = WeakIdKeyDictionary()


class Fork(NamedTuple):
    """What a new session takes from its parent.

    Attributes:
        parent: What it records of the parent.
        inherited: The checkpoints whose weights it needs: those of the best epochs, and the start.
    """

    checkpoint: AnyPath
    manifest: Mapping[str, Any]
    parent: dict[str, Any]
    snapshot: Snapshot
    inherited: Sequence[AnyPath]


def read_fork(
    start: StartFrom, checkpoint: AnyPath, reader: CheckpointReader, seed: int | None
) -> Fork:
    """Every rank must call it. `seed` is the trainer's."""
    comm = reader.comm
    parent, manifest = comm.on_main(
        lambda: (parent_record(start, checkpoint), read_manifest(checkpoint))
    )
    files = reader.read(checkpoint, WEIGHTS, EMA_WEIGHTS, STATE)
    snapshot = ResumedCheckpoint(from_files(files)).snapshot
    if entry := manifest.get(EARLIER_ROWS):
        join = partial(HistoryParts().joined, Session.at(checkpoint.parent), entry)
        snapshot["history"] = comm.on_main(partial(join, snapshot["history"]))
    # The fork's script makes none of the earlier calls, and takes up the last where it stood.
    snapshot["calls"] = [{**call, "end": None} for call in snapshot["calls"][-1:]]
    if seed not in (None, snapshot["settings"]["seed"]):
        snapshot["settings"]["seed"], snapshot["ranks"] = seed, ranks_without(snapshot, "rng")
    stopping = snapshot["early_stopping"]
    standings = [each for each in (stopping["standing"], stopping["before_cut"]) if each]
    epochs = {manifest["epoch"], *(epoch for each in standings for epoch in _epochs_in(each))}
    names = comm.on_main(partial(checkpoints_of, epochs, checkpoint))
    for standing in standings:
        _forget_others(standing, names)
    inherited = [checkpoint.parent / name for name in names.values()]
    return Fork(checkpoint, manifest, parent, snapshot, inherited)


def _epochs_in(standing: BestScores) -> Iterator[int]:
    for scores in (standing["bests"].values(), *standing.get("leaders", {}).values()):
        yield from (each["epoch"] for each in scores)


def _forget_others(standing: BestScores, epochs: Collection[int]) -> None:
    """A best epoch whose weights the parent has pruned could never be restored."""
    for name, best in list(standing["bests"].items()):
        if best["epoch"] not in epochs:
            message = "the parent no longer has epoch %d, so best and patience start anew for %r"
            logger.info(message, best["epoch"], name)
            del standing["bests"][name]
    for scores in standing.get("leaders", {}).values():
        scores[:] = [each for each in scores if each["epoch"] in epochs]


# A checkpoint holds only the attributes that training had changed by then. So objects that have
# trained further cannot always be taken back to it.


def note_changes(
    roots: Mapping[str, Any], paths: Sequence[tuple[Any, ...]], flags: ModuleFlagsState
) -> None:
    for root, *path in (*paths, *_paths_of(flags)):
        _changed.setdefault(roots[root], set()).add(tuple(path))


def refuse_later_changes(roots: Mapping[str, Any], snapshot: Snapshot) -> None:
    entries = (each for rank in snapshot["ranks"].values() for each in rank.get("attributes", ()))
    saved = {*(tuple(each["path"]) for each in entries), *_paths_of(snapshot["flags"])}
    for root, owner in roots.items():
        for path in sorted(_changed.get(owner, ()), key=repr):
            if not any((root, *path[:length]) in saved for length in range(len(path) + 1)):
                raise SessionError(
                    f"training has changed {'.'.join(map(str, (type(owner).__name__, *path)))} "
                    "since the point that start_from names, and that checkpoint does not say what "
                    "it was before; fork with a new estimator and new callbacks"
                )


def _paths_of(flags: ModuleFlagsState) -> list[tuple[str, ...]]:
    frozen = [("estimator", name, "requires_grad") for name in flags["requires_grad"]]
    return [*frozen, *(("estimator", name, "training") for name in flags["training"])]
