"""Free the disk of checkpoints that are no longer wanted, for `trainlib prune`."""

from collections.abc import Collection

from trainlib.checkpoint.session import Session
from trainlib.errors import SessionError
from trainlib.storage.layout import STATE, CheckpointName, name_of_epoch


def unwanted(session: Session, keep: Collection[str]) -> dict[CheckpointName, int]:
    """Return the bytes of each checkpoint that can go. `keep` may hold "best" and "latest".

    Those of `save_model` always stay.
    """
    listing = session.storage.listing()
    kept = {name for name in listing if name.kind == "manual"}
    record = session.record()
    # A script that is run again may load the best weights: between stages, or at an early stop.
    if "best" in keep or record.get("spared") or record.get("state") != "finished":
        bests = (name_of_epoch(listing, best["epoch"]) for best in session.bests().values())
        kept.update(filter(None, bests))
    resumable = session.resumable()
    # With no state left, a resume would start afresh, and take the weights for leftovers.
    if "latest" in keep or not any(STATE in listing.get(name, ()) for name in kept):
        kept.update(resumable[:1] or listing)
        # A script of several stages needs the weights that each ended with, to be run again.
        kept.update(filter(None, map(CheckpointName.parse, record.get("spared", ()))))
    return {name: sum(sizes.values()) for name, sizes in listing.items() if name not in kept}


def prune(session: Session, keep: Collection[str]) -> dict[CheckpointName, int]:
    """Delete what is `unwanted`, under the lock that a trainer would take."""
    storage = session.storage
    if storage.is_locked():
        raise SessionError(f"session {session.name!r} is running")
    storage.lock()
    try:
        for name in (names := unwanted(session, keep)):
            storage.delete(name)
    finally:
        storage.unlock()
    return names
