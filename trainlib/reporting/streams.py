"""Writing to standard output or error, which may be closed, broken or full."""

import os
import threading
from contextlib import suppress
from typing import TextIO

_swapping = threading.Lock()


def write(text: str, stream: TextIO | None) -> Exception | None:
    """Write and flush. An error is returned and not raised, so that it cannot end a run."""
    if stream is None:
        return None
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except Exception as error:
        if isinstance(error, OSError):
            _drop_unwritten(stream)
        return error
    return None


def _drop_unwritten(stream: TextIO) -> None:
    """Left in the buffer, it would fail the flush that starts a worker, and the one at exit."""
    with suppress(Exception), _swapping, open(os.devnull, "wb") as nowhere:
        descriptor = stream.fileno()
        original = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(original, descriptor)
            os.close(original)
