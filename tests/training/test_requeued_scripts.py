"""A script of several calls of `train` that is killed and run again is the unbroken script."""

import os
import pickle
import random
import shutil
import signal
import sys
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch

from trainlib import Callback, SessionError

from kit.callbacks import AtStep, Crash, Scores, crash
from kit.files import labels
from kit.processes import in_child
from kit.resumable_runs import Net, Plain, Shrink, data, make, outcome, train, weights
from kit.trainers import quiet

# Epoch 2 is the first call's best, and it stops early at 4. The second's is 6, and it stops at 8.
SCORES = Scores(5, 3, 4, 4, 2, 1, 4, 4, 4, 4)
PATIENT = {"monitor": "score", "stop_after_epochs": 2, "resume_latest": True}


def two_calls(*callbacks, root="chkpt", between=lambda trainer: None, **options):
    """What the script sees after each call."""
    trainer = make(SCORES, *callbacks, root=root)
    first = outcome(train(trainer, **PATIENT, lr=0.1, max_epochs=9, **options))
    between(trainer)
    return first, outcome(train(trainer, **PATIENT, lr=0.01, max_epochs=10, **options))


def halve(trainer):
    with torch.no_grad():
        trainer.estimator.head.weight.mul_(0.5)


def halve_and_save(trainer):
    halve(trainer)
    trainer.save_model()


BETWEEN = {
    "nothing": lambda trainer: None,
    "another epoch's weights": lambda trainer: trainer.load_model(trainer.epoch),
    "best": lambda trainer: trainer.load_model("best"),
    "a change": halve,
    "a change that is saved": halve_and_save,
    "a new head": lambda trainer: trainer.estimator.head.reset_parameters(),
    "a call with nothing to do": lambda trainer: train(trainer, **PATIENT, lr=0.1, max_epochs=4),
}


@cache
def unbroken_calls(between):
    return two_calls(root="unbroken", between=BETWEEN[between])


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("step", [10, 18, 22, 30])
def test_a_call_that_stopped_early_is_not_run_again(between, step):
    with pytest.raises(Crash):
        two_calls(AtStep(step, crash), between=BETWEEN[between])
    whole = unbroken_calls(between)
    assert [(best, steps) for *_, best, steps in whole] == [(2, 16), (6, 32)]
    assert two_calls(between=BETWEEN[between]) == whole


@pytest.mark.parametrize("between", BETWEEN)
def test_a_finished_script_ends_on_the_best_weights_again(between):
    first = two_calls(between=BETWEEN[between])
    assert two_calls(between=BETWEEN[between]) == first
    loader = make(init=1)
    loader.load_model("best")
    assert weights(loader.estimator) == first[1][0]
    loader.load_model("latest")
    assert weights(loader.estimator) != first[0][0]


def test_a_save_between_replayed_calls_does_not_take_the_session_back():
    for step in (22, 25):  # The second run saves nothing else before it dies.
        with pytest.raises(Crash):
            two_calls(AtStep(step, crash), between=halve_and_save, chkpt_every_steps=21)
    assert two_calls(between=halve_and_save) == two_calls(root="unbroken", between=halve_and_save)


@pytest.mark.parametrize("restore_best", ["never", "always"])
def test_a_change_saved_after_the_last_call_is_made_once_however_often_it_runs(restore_best):
    def script():
        trainer = make(SCORES)
        train(trainer, **PATIENT, max_epochs=3, restore_best=restore_best)
        halve_and_save(trainer)
        return outcome(trainer)

    first = script()
    assert [script() for _ in range(3)] == [first] * 3


def test_a_call_whose_weights_are_gone_warns_and_the_script_still_ends_the_same(caplog):
    options = {"keep_last": 1, "between": BETWEEN["best"]}
    with pytest.raises(Crash):
        two_calls(AtStep(30, crash), **options)
    shutil.rmtree(next(Path("chkpt").glob("*/000002-epoch-2")))
    assert two_calls(**options)[1] == two_calls(root="unbroken", **options)[1]
    assert "ended with (000002-epoch-2) are pruned or damaged" in caplog.text


@pytest.mark.parametrize("step", [18, 22])
def test_two_calls_with_the_same_arguments_are_told_apart(step):
    def script(*callbacks, root="chkpt"):
        trainer = make(SCORES, *callbacks, root=root)
        return [outcome(train(trainer, **PATIENT, max_epochs=10)) for _ in range(2)]

    with pytest.raises(Crash):
        script(AtStep(step, crash))
    assert script() == script(root="unbroken")


def test_a_later_call_may_depend_on_what_an_earlier_one_left():
    def script(*callbacks, root="chkpt"):
        torch.manual_seed(1)
        trainer = quiet(Plain(), chkpt_dir=root, callbacks=[SCORES, *callbacks])
        train(trainer, **PATIENT, max_epochs=9, session_name="run")
        x = torch.randn(30, 4)  # The trainer's seed was drawn from this generator.
        distilled = type(data())(x, trainer.estimator.eval()(x).detach())
        return outcome(train(trainer, distilled, max_epochs=trainer.epoch + 2))

    with pytest.raises(Crash):
        script(AtStep(22, crash))
    assert script() == script(root="unbroken")


def test_a_call_that_was_stopped_is_skipped_once_another_has_followed():
    def script(*callbacks, root="chkpt"):
        trainer = make(AtStep(6), *callbacks, root=root)
        stopped = outcome(train(trainer, max_epochs=9, resume_latest=True))
        return stopped[2:], outcome(train(trainer, lr=0.001, max_epochs=4))

    with pytest.raises(Crash):
        script(AtStep(14, crash))
    assert script() == script(root="unbroken")


@pytest.mark.parametrize("last", [{"stop_after_epochs": 1}, {"restore_best": "always"}])
def test_a_last_call_that_did_nothing_does_nothing_again(last):
    def script():
        trainer = make(SCORES)
        train(trainer, monitor="score", max_epochs=3, resume_latest=True)
        train(trainer, monitor="score", max_epochs=3, **last)
        halve_and_save(trainer)
        return outcome(trainer)

    assert script() == script()


@pytest.mark.parametrize("step", [18, 22])
def test_a_cell_of_two_calls_may_be_run_again_on_the_same_trainer(step):
    def cell(trainer):
        train(trainer, **PATIENT, lr=0.1, max_epochs=9)
        halve(trainer)
        return outcome(train(trainer, **PATIENT, lr=0.01, max_epochs=10))

    trainer = make(SCORES, AtStep(step, crash))
    with pytest.raises(Crash):
        cell(trainer)
    assert cell(trainer) == cell(make(SCORES, root="unbroken"))


def test_a_skipped_call_leaves_its_rates_and_the_newest_state_of_callbacks():
    def script():
        torch.manual_seed(0)
        counter = Shrink()
        trainer = quiet(Net(), chkpt_dir="chkpt", callbacks=[counter])
        train(trainer, max_epochs=1, resume_latest=True)
        seen = trainer.optimizers[0].param_groups[0]["lr"], counter.steps
        train(trainer, max_epochs=2)
        return seen

    assert script() == (pytest.approx(0.02 * 0.95**4), 4)
    assert script() == (pytest.approx(0.02 * 0.95**4), 8)


def test_a_new_head_between_calls_is_resumed_after_the_old_one_was_pruned():
    def script(*callbacks, root="chkpt"):
        trainer = make(*callbacks, model=Plain, root=root)
        train(trainer, max_epochs=1, keep_last=1, resume_latest=True)
        trainer.estimator.net[2] = torch.nn.Sequential(torch.nn.Linear(3, 1))
        return outcome(train(trainer, max_epochs=5, keep_last=1, val_data=data(9, 1), val_frac=0))

    with pytest.raises(Crash):
        script(AtStep(22, crash))
    assert script() == script(root="unbroken")


def test_a_second_call_that_was_edited_goes_on_from_the_newest_checkpoint(caplog):
    caplog.set_level("INFO", "trainlib")

    def script(epochs, *callbacks, root="chkpt"):
        trainer = make(*callbacks, root=root)
        train(trainer, max_epochs=1, resume_latest=True)
        halve(trainer)
        return outcome(train(trainer, lr=0.01, max_epochs=epochs))

    with pytest.raises(Crash):
        script(3, AtStep(10, crash))
    assert script(4) == script(4, root="unbroken")
    assert "step 8, whose weights replace any that the script has set" in caplog.text


def test_a_shorter_run_of_an_earlier_day_is_not_given_the_newest_weights():
    for epochs in (1, 3):
        train(make(), max_epochs=epochs, session_name="run", resume_latest=True)
    with pytest.raises(SessionError, match="limit is lower"):
        train(make(), max_epochs=1, session_name="run", resume_latest=True)
    assert labels() == ["epoch-1", "epoch-2", "epoch-3"]


def test_a_script_that_saves_before_it_trains_is_resumed():
    def script(*callbacks):
        trainer = make(*callbacks)
        trainer.save_model()
        return train(trainer, resume_latest=True)

    stopped = script(AtStep(6))
    resumed = script(AtStep(2, crash))
    assert resumed.session == stopped.session
    assert outcome(resumed) == outcome(train(make(root=None)))


def test_an_attribute_that_load_model_puts_back_is_no_other_setting():
    trainer = train(make(SCORES), monitor="score", max_epochs=3)
    trainer.load_model("best")
    assert trainer.estimator.gain == 0.9**2
    assert train(trainer, monitor="score", max_epochs=3).epoch == 3


def random_script(seed, root, *callbacks):
    """One to three calls, with options and changes between them drawn from `seed`."""
    draw = random.Random(seed)
    scores = Scores(*(draw.random() for _ in range(30)))
    torch.manual_seed(seed)
    trainer = quiet(Net(), chkpt_dir=root, callbacks=[Shrink(), scores, *callbacks])
    for _ in range(draw.choice([1, 2, 2, 3])):
        more_epochs, more_steps = draw.randint(1, 4), draw.randint(2, 14)
        by_epochs = {"max_epochs": trainer.epoch + more_epochs}
        by_steps = {"max_epochs": None, "max_steps": trainer.step + more_steps}
        dataset = data(30, draw.randint(0, 1))
        options = dict(
            **draw.choice([by_epochs, by_steps]),
            lr=draw.choice([0.02, 0.005, None]),
            monitor="score",
            stop_after_epochs=draw.choice([1, 2, None]),
            restore_best=draw.choice(["on_stop", "always", "never"]),
            chkpt_every=draw.choice([1, 2]),
            chkpt_every_steps=draw.choice([None, 1, 3]),
            session_name="run",
            resume_latest=True,
        )
        try:
            train(trainer, dataset, **options)
        except SessionError as error:  # Its patience had run out before it began.
            assert "would train nothing" in str(error)
        draw.choice(list(BETWEEN.values())[2:6])(trainer)
    return outcome(trainer)


def run_until_killed(seed, moment, number):
    """Count steps, epochs and file operations, and get the signal at that moment."""
    moments = count()

    def tick(*_):
        if next(moments) == moment:
            os.kill(os.getpid(), number)

    def on_audit(event, args):
        if event in ("os.rename", "os.remove", "os.mkdir") and "chkpt" in str(args[0]):
            tick()

    sys.addaudithook(on_audit)
    ticking = type("Ticking", (Callback,), dict.fromkeys(("on_step_end", "on_evaluate"), tick))
    Path("result").write_bytes(pickle.dumps(random_script(seed, "chkpt", ticking())))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAINLIB_TRIALS", 8))))
def test_a_random_script_killed_at_random_is_the_unbroken_script(seed):
    draw, kills = random.Random(-seed), 0
    for latest in (8, 20, 30, 40, None):
        number = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        code = in_child(run_until_killed, seed, latest and draw.randrange(latest), number)
        assert code in (0, -number)
        kills += code != 0
    assert kills
    assert pickle.loads(Path("result").read_bytes()) == random_script(seed, "unbroken")
