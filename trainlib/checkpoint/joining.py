"""A checkpoint's weights as one file that plain torch reads."""

import os
from functools import partial
from pathlib import Path

import torch
from torch import nn

from trainlib.checkpoint import lookup
from trainlib.checkpoint.files import write_file
from trainlib.checkpoint.format import MANIFEST, WEIGHTS, CheckpointName
from trainlib.checkpoint.frozen import Omitted
from trainlib.checkpoint.local import patiently
from trainlib.checkpoint.paths import AnyPath, to_path
from trainlib.checkpoint.reader import CheckpointReader
from trainlib.distributed.comm import Communicator
from trainlib.distributed.strategy import Strategy
from trainlib.plain import to_plain


def join(root: AnyPath, source: str, epoch: int | str | None, output: Path) -> list[str]:
    """`source` is a checkpoint or a session. Gives the names of frozen weights that it lacks."""
    if CheckpointName.parse(output.absolute().parent.name):
        raise ValueError(f"{output} is inside a checkpoint; write it somewhere else")
    reader = CheckpointReader(Strategy(nn.Module(), torch.device("cpu"), Communicator()), None)
    if (path := to_path(source)).is_dir() and (path / MANIFEST).is_file():
        if epoch is not None:
            raise ValueError(f"{source} is one checkpoint, and --epoch goes with a session")
        weights = reader.read(path, WEIGHTS)[WEIGHTS]
    else:
        wanted = "latest" if epoch is None else epoch
        weights = lookup.read_from_disk(reader, root, source, wanted, None, WEIGHTS)[WEIGHTS]
    omitted = [key for key, value in weights.items() if isinstance(value, Omitted)]
    for key in omitted:
        del weights[key]
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".{output.name}.new")
    try:
        write_file(draft, to_plain(weights), lambda amount: None)
        patiently(partial(os.replace, draft, output))
    finally:
        draft.unlink(missing_ok=True)
    return omitted
