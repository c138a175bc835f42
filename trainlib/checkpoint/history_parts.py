"""Keep a history's older rows beside the checkpoints, so that a late save costs what the first did.

A part is written once, before the first checkpoint that leaves its rows out. That checkpoint's
manifest has the number of those rows and their checksum.
"""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainlib.checkpoint.history import History, packed, unpacked
from trainlib.checkpoint.schema import HistoryState, Row
from trainlib.checkpoint.session import Session
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.storage.base import Storage
from trainlib.storage.layout import HISTORY, DamagedError
from trainlib.storage.local import sync_directory, write_durably
from trainlib.storage.paths import FILE_ERRORS, AnyPath, reading

EARLIER_ROWS = "earlier_rows"  # The entry of a manifest.
_ROWS = 50  # In each part. It is part of the format.


class HistoryParts:
    """The parts that a session's writer has written or read."""

    def __init__(self) -> None:
        self._count = self._crc32 = 0

    def split(self, history: History, storage: Storage) -> tuple[HistoryState, dict[str, int]]:
        """Write the parts that are due. Return the other rows, and the manifest's entry."""
        # If the session is lost, the save that follows tells every rank.
        with suppress(*FILE_ERRORS, SessionError):  # Rows that are not written stay in the state.
            # So does the last, which is replaced if its epoch was cut short.
            while self._count + _ROWS < len(history) and not storage.is_taken_over():
                text = json.dumps(history[self._count : self._count + _ROWS])
                _write(_part(storage.guarded_directory(), self._count), text)
                self._crc32 = zlib.crc32(text.encode(), self._crc32)
                self._count += _ROWS
        entry = {"count": self._count, "crc32": self._crc32} if self._count else {}
        return packed(history, self._count), entry

    def joined(
        self, session: Session, entry: Mapping[str, int], rest: HistoryState
    ) -> HistoryState:
        """Return the whole history of the checkpoint that has this entry and these last rows."""
        try:
            earlier = read_parts(session.storage.directory, entry)
            self._count, self._crc32 = entry["count"], entry["crc32"]
        except DamagedError as error:
            earlier = _recovered(session, entry["count"], error)
        return packed(History([*earlier, *unpacked(rest)]))


def read_parts(directory: AnyPath, entry: Mapping[str, int]) -> list[Row]:
    rows, crc32 = [], 0
    for first in range(0, entry["count"], _ROWS):
        file = _part(directory, first)
        try:
            with reading(file):
                rows += json.loads(content := file.read_bytes())
        except (FileNotFoundError, ValueError, TypeError, RecursionError) as error:
            raise DamagedError(f"{file} is missing or damaged") from error
        crc32 = zlib.crc32(content, crc32)
    if crc32 != entry["crc32"]:
        raise DamagedError(f"a file in {_part(directory, 0).parent} is damaged")
    return rows


def _recovered(session: Session, count: int, error: DamagedError) -> list[Row]:
    """Return the first `count` rows from history.jsonl, which repeats what the parts held."""
    try:
        rows = session.history[:count]
    except SessionError:
        rows = []
    if [row["epoch"] for row in rows] != list(range(count)):
        # Schedulers and callbacks read the history, so without it this would be another run.
        raise CheckpointError(
            f"{error}, and {HISTORY} lacks the first {count} rows of the history too. Copy either "
            "from the session that the checkpoint came from. Its weights still open with load_model"
        )
    logger.warning("%s, so the first %d rows are taken from %s", error, count, HISTORY)
    return rows


def _part(directory: AnyPath, first_row: int) -> AnyPath:
    return directory / "history-parts" / f"{first_row:06d}.json"


def _write(file: AnyPath, text: str) -> None:
    if not isinstance(file, Path):
        file.once().write_bytes(text.encode())
        return
    file.parent.mkdir(exist_ok=True)
    write_durably(file, text)
    for directory in file.parents[:2]:
        sync_directory(directory)
