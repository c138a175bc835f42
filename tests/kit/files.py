"""Look at, and damage, what a run has written."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def saved(session="run", root="chkpt"):
    """The checkpoints' directories, oldest first."""
    return sorted(Path(root, session).glob("[0-9]*"))


def labels(session="run", root="chkpt"):
    return [path.name.partition("-")[2] for path in saved(session, root)]


def flip(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 1
    path.write_bytes(content)


def curve(directory, tag):
    reader = EventAccumulator(str(directory))
    reader.Reload()
    return [(event.step, event.value) for event in reader.Scalars(tag)]


def files_and_contents():
    return {path: path.read_bytes() for path in Path("chkpt").rglob("*") if path.is_file()}
