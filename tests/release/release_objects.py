"""How fixtures/format-1-objects/ was written: a session on lists of plain objects.

Run it with a Python that imports the release, not the working tree. It replaces nothing.
"""

import json
import shutil
import tempfile
from pathlib import Path

from release_kit import FIXTURES, AtStep, Net, arrays, outcome, quiet

FIXTURE = FIXTURES / "format-1-objects"
END = FIXTURE / "unbroken.json"


class Pair:
    def __init__(self, start):
        self.x, self.y = arrays(4, start)


class OnPairs(Net):
    def loss(self, pair):
        return super().loss(pair.x, pair.y)

    def batch_weight(self):
        return 4


def train(fold, directory, *callbacks, start=0, **options):
    """Three steps to an epoch."""
    batches = [{"pair": Pair(100 * fold + 12 * number)} for number in range(5)]
    trainer = quiet(OnPairs(start), directory, callbacks=callbacks)
    options = {"val_data": batches[3:], "max_epochs": 3, "lr": 0.05, "keep_last": 1, **options}
    trainer.train(batches[:3], **options)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        train(0, directory, AtStep(6), session_name="old")
        shutil.copytree(Path(directory, "old"), FIXTURE, ignore=shutil.ignore_patterns(".lock"))
    END.write_text(json.dumps(outcome(train(0, None))) + "\n")
