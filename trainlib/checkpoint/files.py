"""Writes that survive a kill or a power cut, and JSON that any reader takes."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlib.tree import map_leaves


def sync_directory(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_durably(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = draft_of(path)
    write_durably(draft, text)
    os.replace(draft, path)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(leaf: Any) -> Any:
        return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

    return json.dumps(map_leaves(finite, value), indent=indent) + "\n"
