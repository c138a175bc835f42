"""`chkpt_every=timedelta(...)` saves less often, and loses neither the best epoch nor a resume."""

import shutil
import sys
from datetime import timedelta

import numpy as np
import pytest

from trainlib import Monitor
from trainlib.training import checkpointer

from kit.callbacks import AtStep, Crash, Scores, crash, hooks
from kit.files import labels, saved
from kit.ranks import launch, rank
from kit.resumable_runs import Net, make, outcome, resume, train, unbroken, weights

SCORES = Scores(5, 3, 4, 4, 4, 4)  # Epoch 2 is the best. An epoch has four steps.
OPTIONS = {"monitor": "score", "max_epochs": 6}


def ticking(monkeypatch, seconds):
    """Gives a callback under which each step takes so many seconds."""
    now = [0.0]
    monkeypatch.setattr(checkpointer, "monotonic", lambda: now[0])
    return hooks(on_step_end=lambda trainer, values: now.insert(0, trainer.step * seconds))


def by_the_clock(seconds):
    return {**OPTIONS, "chkpt_every": timedelta(seconds=seconds), "session_name": "run"}


def best_weights():
    trainer = unbroken(SCORES, **OPTIONS)
    trainer.load_model("best")
    return weights(trainer.estimator)


def best_on_disk():
    loader = make(init=1)
    loader.load_model("best", session="run")
    return weights(loader.estimator)


@pytest.mark.parametrize(
    ("step_seconds", "period", "wanted"),
    [
        (0, 10, ["epoch-2", "epoch-6"]),
        (1, 10, ["epoch-2", "epoch-3", "epoch-6"]),
        (1, 0, [f"epoch-{n}" for n in range(1, 7)]),
        (10, 110, ["epoch-2", "step-11", "step-22", "epoch-6"]),  # A minute or more: within epochs.
    ],
)
def test_it_saves_when_the_time_has_passed_and_at_the_end(
    monkeypatch, step_seconds, period, wanted
):
    train(make(SCORES, ticking(monkeypatch, step_seconds)), **by_the_clock(period))
    assert labels() == [each for each in wanted if each != "step-11"]  # Pruned by the later ones.
    assert best_on_disk() == best_weights()


@pytest.mark.parametrize("step", [5, 10, 18])
def test_a_crash_keeps_the_best_and_the_resume_is_exact(monkeypatch, step):
    clock = ticking(monkeypatch, 1)
    with pytest.raises(Crash):
        train(make(SCORES, clock, AtStep(step, crash)), **by_the_clock(10))
    assert labels() == {5: ["epoch-1"], 10: ["epoch-2"], 18: ["epoch-2", "epoch-3"]}[step]
    again = train(make(SCORES, clock), **by_the_clock(10), resume_latest=True)
    assert outcome(again) == outcome(unbroken(SCORES, **OPTIONS))
    assert best_on_disk() == best_weights()


def test_a_kill_between_the_best_weights_and_the_state_goes_back_to_the_last_state(monkeypatch):
    scores, clock = Scores(5, 4, 4, 1, 4, 4), ticking(monkeypatch, 1)
    train(make(scores, clock), **by_the_clock(10))
    assert labels() == ["epoch-2", "epoch-3", "epoch-4", "epoch-6"]
    shutil.rmtree(saved()[-1])
    steps = []
    counting = hooks(on_step_end=lambda trainer, values: steps.append(trainer.step))
    assert outcome(resume(scores, counting, **by_the_clock(10))) == outcome(
        unbroken(scores, **OPTIONS)
    )
    assert steps == list(range(13, 25)) and labels().count("epoch-4") == 1


class WithArray(Net):
    def __init__(self):
        super().__init__()
        self.epochs = np.zeros(1)

    def epoch_step(self):
        self.epochs += 1

    def get_extra_state(self):
        return self.epochs

    def set_extra_state(self, state):
        self.epochs = state


def test_the_waiting_best_is_a_copy_and_outlives_an_exit():
    trainer = make(SCORES, AtStep(18, lambda _: sys.exit()), model=WithArray)
    with pytest.raises(SystemExit):
        train(trainer, **by_the_clock(50))
    loader = make(model=WithArray)
    loader.load_model("best", session="run")
    assert loader.estimator.epochs == [2]


def test_a_stop_saves_and_a_hook_can_load_the_waiting_best():
    paths = []
    look = AtStep(10, lambda trainer: paths.append(trainer.checkpoint_path("best")))
    train(make(SCORES, look, AtStep(14)), **by_the_clock(50))
    assert labels() == ["epoch-2", "step-14"] and paths[0].endswith("epoch-2")


def test_each_monitor_keeps_its_best():
    monitors = [Monitor("score", "min"), Monitor("step", "min")]
    train(make(SCORES), **by_the_clock(50) | {"monitor": monitors})
    assert labels() == ["epoch-1", "epoch-2", "epoch-6"]


def with_clocks_that_differ():
    clock = ticking(pytest.MonkeyPatch(), rank())
    train(make(SCORES, clock), **by_the_clock(10))


@pytest.mark.slow
def test_ranks_agree_on_the_time():
    launch(2, with_clocks_that_differ)
    assert labels() == ["epoch-2", "epoch-3", "epoch-6"]


def test_a_negative_period_is_refused():
    with pytest.raises(ValueError, match="chkpt_every"):
        train(make(), chkpt_every=timedelta(seconds=-1))
