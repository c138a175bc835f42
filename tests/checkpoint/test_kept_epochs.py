"""`Monitor(keep=)` spares a monitor's best epochs when checkpoints are pruned."""

import pytest

from trainlib import Monitor

from kit.callbacks import AtEpoch, Scores
from kit.files import labels
from kit.resumable_runs import make, resume, train


@pytest.mark.parametrize("stop", [None, 3, 4])
def test_keep_spares_a_monitors_best_epochs(stop):
    scores = Scores(5, 2, 4, 1, 3, 6, 7)
    options = {"monitor": Monitor("score", "min", keep=3), "keep_last": 1, "chkpt_every": None}
    options |= {"max_epochs": 7, "session_name": "run"}
    trainer = train(make(scores, AtEpoch(stop)), **options)
    if stop:
        trainer = resume(scores, **options)
    assert labels() == ["epoch-2", "epoch-4", "epoch-5", "epoch-7"]
    assert trainer.best_epoch == 4
