"""`TimeLimit` stops and saves a run, on every rank at the same step."""

from datetime import timedelta

import pytest

from trainlib import TimeLimit
from trainlib.callbacks import time_limit

from kit.files import labels
from kit.rank_models import Net, items, trainer_of
from kit.ranks import launch, rank
from kit.resumable_runs import make, outcome, train


@pytest.mark.parametrize("limit", [6, timedelta(seconds=6)])
def test_a_time_limit_stops_and_saves_and_each_call_has_the_whole_of_it(monkeypatch, limit):
    trainer = make(TimeLimit(limit))
    monkeypatch.setattr(time_limit, "monotonic", lambda: trainer.step)
    assert train(trainer, session_name="run").step == 6
    assert labels()[-1] == "step-6"
    assert outcome(train(trainer, session_name="run")) == outcome(train(make(root=None)))


def with_one_fast_clock():
    trainer = trainer_of(Net(), callbacks=[TimeLimit(3)])
    time_limit.monotonic = lambda: trainer.step * rank()
    trainer.train(items(), batch_size=4, val_frac=0)
    return trainer.step


@pytest.mark.slow
def test_all_ranks_stop_when_one_is_out_of_time():
    assert launch(2, with_one_fast_clock) == [3, 3]
