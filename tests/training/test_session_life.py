import collections
import json
import logging
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from trainlib import CheckpointError, Monitor, SessionError, Trainer

from kit.callbacks import AtEpoch, AtStep, Crash, Holder, Scores, crash
from kit.files import labels, saved
from kit.processes import in_child
from kit.resumable_runs import (
    Net,
    Plain,
    data,
    make,
    named,
    outcome,
    resume,
    train,
    unbroken,
    weights,
)
from kit.trainers import quiet


def after(epochs):
    return outcome(unbroken(max_epochs=epochs))


def test_training_again_continues_the_session():
    trainer = train(make(logs="logs"))
    session = trainer.session
    assert outcome(train(trainer, max_epochs=6)) == after(6)
    assert trainer.session == session
    assert Path(session.chkpt_dir) == Path("chkpt", session.name).absolute()
    assert os.listdir("chkpt") == os.listdir("logs") == [session.name]


def test_with_nothing_left_to_do_it_warns_and_changes_nothing(caplog):
    trainer = train(make(), session_name="run")
    assert outcome(train(trainer)) == outcome(resume()) == after(3)
    assert caplog.text.count("nothing left to do") == 1 and "raise max_epochs" in caplog.text
    assert len(saved()) == 3


def test_a_live_session_is_never_reloaded():
    trainer = train(make(model=Plain), max_epochs=1)
    torch.nn.init.constant_(trainer.estimator.net[0].bias, 50)
    train(trainer, resume_latest=True, max_epochs=2)
    assert trainer.estimator.net[0].bias.min() > 40


@pytest.mark.parametrize("how", ["reset", "name"])
def test_a_new_session_keeps_only_the_weights(how):
    trainer = train(Trainer(Plain(), "cpu", tblog_dir=None, seed=7), session_name="first")
    twin = quiet(Plain(), seed=7)
    twin.estimator.load_state_dict(trainer.estimator.state_dict())
    if how == "reset":
        trainer.reset()
        assert (trainer.step, len(trainer.history), trainer.best_epoch) == (0, 0, None)
    train(trainer, session_name=None if how == "reset" else "second", resume_latest=True)
    assert outcome(trainer) == outcome(train(twin))
    assert len(os.listdir("chkpt")) == 2 and len(saved("first")) == 3


def test_generated_names_sort_by_time():
    trainer, names = make(model=Plain), []
    for _ in range(4):
        names.append(train(trainer, max_epochs=1).session.name)
        trainer.reset()
    assert names == sorted(os.listdir("chkpt"))


def test_an_existing_name_is_an_error_that_leaves_both_sessions_alone():
    train(make(), session_name="taken", max_epochs=1)
    trainer = train(make(), session_name="run", max_epochs=1)
    with pytest.raises(SessionError, match="resume_latest=True"):
        train(trainer, session_name="taken")
    assert labels("taken") == ["epoch-1"]
    assert outcome(train(trainer)) == after(3) and trainer.session.name == "run"


def test_resume_latest_takes_the_newest_that_matches_and_says_which(caplog):
    for name in ("b", "a"):
        train(make(), session_name=name, max_epochs=1)
    train(make(), data(30, 1), session_name="other data", max_epochs=1)
    train(make(model=lambda: Net(5)), session_name="other shapes", max_epochs=1)
    train(make(model=type("Other", (Net,), {})), session_name="other class", max_epochs=1)
    with caplog.at_level(logging.INFO, "trainlib"):
        assert resume().session.name == "a"
    assert "resuming session 'a' from 000001-epoch-1" in caplog.text


def test_a_session_that_never_saved_starts_afresh():
    with pytest.raises(Crash):
        train(make(AtStep(2, crash)), session_name="run")
    assert outcome(train(make(), session_name="run", resume_latest=True)) == after(3)


def test_resume_latest_needs_a_directory():
    with pytest.raises(ValueError, match="chkpt_dir is None"):
        resume(root=None)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../up", "a/b", "a\\b", "a\0", "a\n", " ", "é" * 101, 3]
)
def test_a_bad_name_is_refused_before_anything_is_made(name):
    with pytest.raises((ValueError, TypeError), match="session_name"):
        train(make(logs="logs"), session_name=name)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "name", ["lr=1e-3, [wide]*", "模型 é", ".hidden", "000001-epoch-1", "best"]
)
def test_an_odd_name_is_just_a_name(name):
    train(make(), session_name=name, max_epochs=1)
    assert resume(max_epochs=2).session.name == name
    loader = make(init=1)
    loader.load_model(2, session=name)
    assert weights(loader.estimator) == after(2)[0]


@pytest.mark.parametrize("blocked", ["chkpt", "logs"])
def test_a_file_in_the_way_is_an_error_before_training(blocked):
    Path(blocked).touch()
    trainer = make(logs="logs")
    with pytest.raises(SessionError, match=f"cannot write to .*{blocked}"):
        train(trainer)
    assert (trainer.step, list(Path().glob("*/*"))) == (0, [])


class Detached(Plain):
    def loss(self, x, y):
        return super().loss(x, y).detach()


@pytest.mark.parametrize(
    ("model", "callbacks", "options"),
    [
        (Plain, [], {"monitor": "val/nothing"}),
        (Plain, [], {"max_grad_norm": [1, 2]}),
        (Plain, [AtEpoch(0, crash)], {}),
        (Detached, [], {}),
    ],
)
def test_a_call_that_fails_before_its_first_step_leaves_no_session(model, callbacks, options):
    trainer = make(*callbacks, model=model, logs="logs")
    with pytest.raises((ValueError, Crash)):
        train(trainer, session_name="run", **options)
    assert list(Path().glob("*/*")) == []
    assert (trainer.session.name, len(trainer.history)) == ("", 0)


def test_checkpoints_and_logs_may_share_a_directory():
    train(make(AtStep(6), root="out", logs="out"))
    assert outcome(resume(root="out", logs="out")) == after(3)


def test_stop_saves_mid_epoch_with_no_row():
    trainer = train(make(AtStep(6)), session_name="run")
    assert (trainer.epoch, trainer.history["step"], labels()) == (1, [0, 4], ["epoch-1", "step-6"])


def test_a_checkpoint_after_an_epochs_last_batch_keeps_its_evaluation():
    with pytest.raises(Crash):
        train(make(AtStep(4, Trainer.save_model), AtStep(4, crash)), session_name="run")
    assert outcome(resume()) == after(3)


@pytest.mark.parametrize("resume_latest", [False, True])
def test_patience_is_fresh_after_the_best_was_restored(resume_latest):
    options = {"monitor": "score", "stop_after_epochs": 2, "max_epochs": 9}
    trainer = train(make(Scores(1, *[2] * 8)), **options)
    assert trainer.epoch == 3
    assert train(trainer, **options, resume_latest=resume_latest).epoch == 5
    assert (trainer.best_epoch, weights(trainer.estimator)) == (1, after(1)[0])


@pytest.mark.parametrize("change", [{"val_data": data(6, 1)}, {"monitor": Monitor("score", "max")}])
def test_other_validation_data_or_another_monitor_clears_the_best(change, caplog):
    caplog.set_level("INFO", "trainlib")
    scores, options = Scores(1, 5, 4), {"monitor": "score", "session_name": "run"}
    assert train(make(scores), max_epochs=2, **options).best_epoch == 1
    assert resume(scores, **{**options, **change}).best_epoch == 3
    assert "best and patience start anew" in caplog.text


def test_a_best_epoch_is_saved_although_a_callback_raised():
    trainer = make(Scores(2, 1, 3), AtEpoch(2, crash))
    with pytest.raises(Crash):
        train(trainer, monitor="score")
    trainer.load_model(1)
    trainer.load_model("best")
    assert weights(trainer.estimator) == after(2)[0]


@pytest.mark.parametrize("own", [True, False])
def test_load_model_by_number_best_latest_monitor_and_average(own):
    monitors = ["score", Monitor("step", "max")]
    trained = train(make(Scores(3, 1, 2)), monitor=monitors)
    trainer, states = trained if own else make(init=1), {n: after(n) for n in (1, 2, 3)}
    for args, kwargs, wanted in [
        ([1], {}, states[1][0]),
        (["best"], {}, states[2][0]),
        ([np.int64(1)], {"session": trained.session.name}, states[1][0]),
        (["best"], {"monitor": "step"}, states[3][0]),
        ([2], {"ema": True, "session": Path(trained.session.chkpt_dir)}, states[2][1]),
        ([], {}, states[3][0]),
    ]:
        trainer.load_model(*args, **kwargs)
        assert weights(trainer.estimator) == wanted
    assert trainer.step == (12 if own else 0)


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_load_model_takes_any_state_dict(save):
    source, trainer = Plain(), make(model=Plain, init=1)
    path = "model.safetensors" if save is save_file else "model.pt"
    save(source.state_dict(), path)
    trainer.load_model(path)
    assert weights(trainer.estimator) == weights(source)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        (["best"], {}, SessionError, "holds 2 of them"),
        (["best"], {"session": "firts"}, SessionError, "did you mean 'first'"),
        (["best"], {"session": "second"}, CheckpointError, "nothing was monitored"),
        (["best"], {"session": "first", "monitor": "val/los"}, ValueError, "'val/loss'"),
        ([1], {"session": "first", "monitor": "val/loss"}, ValueError, "goes with 'best'"),
        ([1], {"session": "first", "ema": True}, CheckpointError, "holds no average"),
        ([-1], {"session": "first"}, CheckpointError, "saved epochs are 1"),
        ([1.0], {"session": "first"}, TypeError, "must be a number"),
        (["last"], {}, CheckpointError, "there is no file last"),
        (["chkpt/first"], {}, CheckpointError, "is a session"),
    ],
)
def test_load_model_says_what_is_there(args, kwargs, error, message):
    short = {"max_epochs": 1, "ema_decay": None}
    train(make(model=Plain), session_name="first", **short)
    train(make(model=Plain), session_name="second", val_frac=0, **short)
    with pytest.raises(error, match=message):
        make(model=Plain).load_model(*args, **kwargs)


def test_with_checkpoints_off_only_the_best_is_kept():
    trainer = train(make(Scores(3, 1, 2), root=None), monitor="score")
    trainer.load_model("best")
    assert weights(trainer.estimator) == after(2)[0]
    for call in (trainer.save_model, trainer.load_model, lambda: trainer.load_model(1)):
        with pytest.raises(CheckpointError, match=r"chkpt_dir( is |=)None"):
            call()
    assert os.listdir() == []


def test_save_model_never_overwrites_an_epoch():
    trainer = train(make())
    torch.nn.init.zeros_(trainer.estimator.head.weight)
    edited, path = weights(trainer.estimator), trainer.save_model()
    assert trainer.save_model() != path
    for wanted, state in ((3, after(3)[0]), (path, edited), ("latest", edited)):
        trainer.load_model(wanted)
        assert weights(trainer.estimator) == state


def test_save_model_before_training_starts_the_session():
    trainer = make()
    before, path = weights(trainer.estimator), trainer.save_model()
    assert outcome(train(trainer)) == after(3)
    assert Path(path).parent == Path(trainer.session.chkpt_dir)
    trainer.load_model(0)
    assert weights(trainer.estimator) == before


@pytest.mark.slow
@pytest.mark.parametrize("how", ["child", "in place"])
def test_compiled_parts_are_saved_under_their_plain_keys(how):
    def compiled():
        model = Net()
        if how == "child":
            model.body = torch.compile(model.body, backend="eager")
        else:
            model.compile(backend="eager")
        return model

    with torch.compiler.set_stance("force_eager"):
        train(make(AtStep(5), model=compiled), session_name="run")
        Net().load_state_dict(torch.load(saved()[-1] / "weights.pt"), strict=True)
        assert resume(AtStep(7)).step == 7
        assert outcome(resume(model=compiled))[2:] == after(3)[2:]


def test_a_callbacks_state_comes_back_as_it_was():
    values = [
        *(b"", b"\xff", 1j, {1, 2}, (1, [None]), 2**200, math.inf, torch.float16, {(1, 2): 3}),
        *(collections.deque([1], 3), collections.Counter("aab"), collections.OrderedDict(a=1)),
        *(np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2)), np.array(True), np.array(["a", "bc"])),
        torch.ones(2, dtype=torch.bfloat16),
    ]
    train(make(*map(Holder, values)), max_epochs=1)
    resume(*(holders := [Holder() for _ in values]), max_epochs=2)
    assert [repr(holder.value) for holder in holders] == [repr(value) for value in values]


@pytest.mark.parametrize("value", [Path("a"), len, np.datetime64("2020-01-01"), np.zeros(1, "i,f")])
def test_state_that_cannot_be_saved_is_refused_before_training(value):
    class Model(Net):
        def get_extra_state(self):
            return {"gain": self.gain, "value": value}

    for trainer in (make(Holder(value)), make(model=Model)):
        with pytest.raises(TypeError, match=r"\['value'\] is a .* a checkpoint cannot hold"):
            train(trainer)
        assert os.listdir("chkpt") == []
    assert train(make(Holder(value), root=None), max_epochs=1).epoch == 1


def test_state_of_an_absent_callback_is_reported(caplog):
    caplog.set_level("INFO", "trainlib")
    train(make(Holder(1)), max_epochs=1)
    assert outcome(resume()) == after(3)
    assert "a callback that is absent: Holder" in caplog.text


def test_the_history_is_rows_columns_a_frame_and_strict_json():
    import pandas as pd  # Here, because a child process imports this module.

    history = train(make(Scores(0, math.nan, 1)), val_every=2, session_name="run").history
    assert history["epoch"] == [0, 1, 2, 3] and history[-1] == history[3:][0]
    assert np.isnan(history["val/loss"]).tolist() == [False, True, False, False]
    np.testing.assert_array_equal(pd.DataFrame(history)["val/loss"], history["val/loss"])
    with pytest.raises(KeyError, match="did you mean 'val/loss'"):
        history["val/los"]
    lines = Path("chkpt/run/history.jsonl").read_text().splitlines()
    assert json.loads(lines[2])["score"] is None


def logged_to_a_file():
    with open("log", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    Trainer(Plain(), "cpu", tblog_dir=None).train(data(), named, batch_size=1, max_epochs=5)
    sys.stdout.flush()


@pytest.mark.slow
def test_output_sent_to_a_file_is_a_few_plain_lines_an_epoch():
    assert in_child(logged_to_a_file) == 0
    text = Path("log").read_bytes()
    assert 5 <= text.count(b"\n") <= 30 and b"\r" not in text and b"\x1b" not in text
