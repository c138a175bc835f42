"""`start_from`, the state that is kept for it, and `restart_schedule`."""

import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from trainlib import (
    CheckpointError,
    Session,
    SessionError,
    Trainer,
    per_epoch,
    per_step,
    plot_history,
)
from trainlib.checkpoint import retention

from kit import rank_models
from kit.buckets import Bucket, serving
from kit.callbacks import AtEpoch, AtStep, Crash, Scores, crash, hooks
from kit.compare import assert_same, untimed
from kit.files import files_and_contents
from kit.ranks import launch
from kit.resumable_runs import Plain, data, make, named, outcome, train, weights


def parent(*callbacks, **options):
    return train(make(*callbacks), **{"session_name": "a", "max_epochs": 5, **options})


def fork(start, *callbacks, root="chkpt", **options):
    options = {"session_name": "b", "max_epochs": 5, **options}
    return train(make(*callbacks, root=root, init=99), start_from=start, **options)


def with_state(name="a"):
    states = sorted(Path("chkpt", name).glob("*/state.pt"))
    return [file.parent.name.partition("-")[2] for file in states]


@pytest.mark.parametrize("epoch", [1, 3, 5, "best", "latest"])
def test_a_fork_with_the_same_options_retraces_its_parent(epoch):
    wanted = outcome(parent())
    before = files_and_contents()
    assert outcome(fork(("a", epoch))) == wanted
    assert {k: v for k, v in files_and_contents().items() if "b" not in Path(k).parts} == before
    assert Session.open("chkpt/b").info["parent"]["session"] == "a"


def test_a_fork_starts_from_a_path_within_an_epoch_and_needs_no_directory():
    paths = []
    wanted = outcome(parent(AtStep(6, lambda trainer: paths.append(trainer.save_model()))))
    assert outcome(fork(Path(paths[0]))) == wanted
    assert outcome(fork(("chkpt/a", 2), root=None, restore_best="always"))[2:] == wanted[2:]
    assert Session.open("chkpt/b").info["parent"] | {"path": None} == {
        "session": "a",
        "path": None,
        "checkpoint": "000002-manual-1",
        "epoch": 1,
        "step": 6,
        "start_from": "a, 000002-manual-1",
    }


def test_a_fork_with_another_rate_equals_a_second_stage():
    parent()
    staged = train(parent(session_name="staged", max_epochs=2), max_epochs=5, lr=0.005)
    assert outcome(fork(("a", 2), lr=0.005)) == outcome(staged)


def test_one_trainer_forks_again_and_again():
    trainer = parent()
    wanted, names = outcome(trainer), {"a"}
    for lr in (0.5, 0.02):
        names.add(train(trainer, start_from=("a", 2), max_epochs=5, lr=lr).session.name)
    assert outcome(trainer) == wanted and len(names) == 3


def test_a_fork_keeps_the_best_from_before_it_when_its_parent_is_gone():
    scores = partial(Scores, 3, 1, 2, 4, 5)
    first = parent(scores(), monitor="score")
    first.load_model(2)
    forked = fork(("a", 3), scores(), monitor="score", restore_best="always")
    assert weights(forked.estimator) == weights(first.estimator)
    shutil.rmtree("chkpt/a")
    later = make()
    later.load_model("best", session="b")
    assert weights(later.estimator) == weights(first.estimator)


def test_a_best_that_the_parent_has_pruned_is_not_promised():
    saved = []
    save = AtEpoch(2, lambda trainer: saved.append(trainer.save_model()))
    parent(Scores(1, 2, 3, 0, 0), save, monitor="score", keep_last=1)
    forked = fork(saved[0], Scores(1, 2, 4, 3, 5), monitor="score", restore_best="always")
    assert forked.best_epoch == 4


@pytest.mark.parametrize("name", ["b", None])
@pytest.mark.parametrize("step", [9, 15])
def test_a_fork_that_is_killed_resumes_as_itself(name, step):
    wanted = outcome(parent())
    again = partial(fork, ("a", 2), session_name=name, resume_latest=True)
    with pytest.raises(Crash):
        again(AtStep(step, crash))
    if step == 15:  # It has a checkpoint of its own.
        shutil.move("chkpt/a", "elsewhere")
    resumed = again()
    assert outcome(resumed) == wanted
    assert resumed.history.parent["epoch"] == 2
    assert len([each for each in Path("chkpt").iterdir() if each.name != "a"]) == 1
    assert outcome(again()) == wanted


def test_a_run_with_no_name_does_not_take_a_fork_for_itself():
    parent()
    fork(("a", 2))
    assert parent(session_name=None, resume_latest=True).session.name == "a"
    assert fork(("a", 3), session_name=None, resume_latest=True).session.name not in "ab"


def test_another_seed_gives_the_fork_its_own_randomness():
    wanted = untimed(parent().history)
    trainer = Trainer(make().estimator, "cpu", tblog_dir=None, seed=8, verbose=False)
    rows = untimed(train(trainer, start_from=("a", 2), max_epochs=3).history)
    assert rows[:3] == wanted[:3] and rows[3] != wanted[3]
    assert trainer.session.info["seed"] == 8


def test_a_plot_shows_the_fork_leaving_its_parent():
    first, second = parent(), fork(("a", 2), lr=0.001)
    start = 2, first.history[2]["val/loss"]
    for given, epochs in [(("chkpt/a", "chkpt/b"), range(2, 6)), ((second.history,), range(6))]:
        lines = plot_history(*given, metrics=["val/loss"]).axes[0].lines
        curve = [line for line in lines if line.get_label() == "val/loss"][-1]
        (mark,) = [line for line in lines if line.get_label() == "fork"]
        assert list(curve.get_xdata()) == list(epochs) and tuple(mark.get_xydata()[0]) == start


def test_a_long_history_comes_along():
    options = {"model": Plain, "root": "chkpt"}
    quick = {"batch_size": 24, "accumulate": 1, "ema_decay": None, "max_epochs": 54}
    wanted = outcome(train(make(**options), session_name="a", **quick))
    train(make(**options), start_from=("a", 52), session_name="b", **quick | {"max_epochs": 53})
    shutil.rmtree("chkpt/a")
    Path("chkpt/b/history.jsonl").unlink()
    assert outcome(train(make(**options), session_name="b", resume_latest=True, **quick)) == wanted


@pytest.mark.parametrize(
    ("start", "options", "error", "message"),
    [
        (3, {}, TypeError, "a session and an epoch"),
        (("a", "last"), {}, TypeError, "a session and an epoch"),
        (("aa", 1), {}, SessionError, "did you mean 'a'"),
        (("a", 9), {}, CheckpointError, "epoch 9 was not saved"),
        (("a", 1), {}, CheckpointError, "only weights.*epoch-4.*load_model"),
        (("a", 4), {"max_epochs": 2}, SessionError, "would train nothing"),
        (("a", 4), {"session_name": "a"}, SessionError, "exists"),
        (("a", 4), {"session_name": "a", "resume_latest": True}, SessionError, "is no fork"),
    ],
)
def test_a_fork_that_cannot_be_is_refused_and_leaves_nothing(start, options, error, message):
    train(make(keep_state=2), session_name="a", max_epochs=5)
    before = files_and_contents()
    with pytest.raises(error, match=message):
        fork(start, **options)
    assert files_and_contents() == before


class Late(Plain):
    gain = 1.0

    def forward(self, x):
        return self.net(x) * self.gain

    def epoch_step(self):
        if self.progress.epoch == 3:
            self.gain = 0.5


def freeze(trainer):
    trainer.estimator.net[0].requires_grad_(False)


@pytest.mark.parametrize(
    ("model", "callbacks", "name"),
    [(Late, [], "Late.gain"), (Plain, [AtEpoch(3, freeze)], "net.0.bias.requires_grad")],
)
def test_an_estimator_that_has_changed_since_the_start_is_refused(model, callbacks, name):
    trainer = train(make(*callbacks, model=model), session_name="a", max_epochs=5)
    wanted = outcome(trainer)
    with pytest.raises(SessionError, match=f"{name} since the point"):
        train(trainer, start_from=("a", 2), max_epochs=5)
    assert outcome(train(trainer, start_from=("a", 4), max_epochs=5)) == wanted
    fresh = make(*callbacks, model=model)
    assert outcome(train(fresh, start_from=("a", 2), max_epochs=5)) == wanted


def test_a_rehearsal_tries_the_weights_of_the_start():
    train(make(model=Plain), session_name="a")
    (first := make(model=Plain)).load_model(2)
    wanted = first.find_lr(data(), named, batch_size=4, steps=30)
    found = make(model=Plain, init=5).find_lr(
        data(), named, batch_size=4, steps=30, start_from=("a", 2)
    )
    assert found.losses == wanted.losses


@pytest.mark.slow
def test_a_fork_comes_from_a_bucket_and_goes_to_one():
    with serving() as server:
        bucket = Bucket(server)
        remote = partial(make, root=bucket.url, storage_options=bucket.options)
        wanted = outcome(train(remote(), session_name="a"))
        local = make(storage_options=bucket.options)
        train(local, start_from=(f"{bucket.url}/a", 1), session_name="a")
        back = train(remote(), start_from=("chkpt/a", 2), session_name="b")
        back.evaluate(data(), named, label="test")
        assert outcome(local) == outcome(back) == wanted
        assert "test" in Session.open(f"{bucket.url}/b", bucket.options).info["scores"]


def on_ranks(name, sharded=False, **options):
    torch.manual_seed(0)
    settings = {"strategy": "fsdp", "chkpt_kwargs": {"sharded": True}} if sharded else {}
    trainer = rank_models.trainer_of(rank_models.Net(), chkpt_dir="chkpt", **settings)
    trainer.train(rank_models.items(), batch_size=8, max_epochs=4, session_name=name, **options)
    last = rank_models.weights(trainer.estimator)
    trainer.load_model(2)
    return last, rank_models.weights(trainer.estimator)


@pytest.mark.slow
def test_a_fork_may_have_another_world_size():
    wanted = on_ranks("one")
    assert_same(launch(2, partial(on_ranks, "two", True, start_from=("one", 2))), [wanted] * 2)
    assert_same(on_ranks("again", start_from=("two", 3))[0], wanted[0])


@pytest.mark.parametrize(
    ("keep_state", "wanted"),
    [
        ("auto", "epoch-1 manual-1 epoch-2 step-9 epoch-3"),
        (1, "epoch-3"),
        (3, "epoch-2 step-9 epoch-3"),
        ("all", "step-3 epoch-1 manual-1 step-6 epoch-2 step-9 epoch-3"),
    ],
)
def test_keep_state_says_where_a_fork_can_start(keep_state, wanted):
    trainer = make(AtStep(5, Trainer.save_model), keep_state=keep_state)
    train(trainer, session_name="a", chkpt_every_steps=3)
    assert with_state() == wanted.split()


def test_older_states_are_spread_evenly_within_their_bytes(monkeypatch):
    options = {"batch_size": 24, "session_name": "a", "resume_latest": True}
    train(make(model=Plain), max_epochs=1, **options)
    size = next(Path("chkpt/a").glob("*/state.pt")).stat().st_size
    monkeypatch.setattr(retention, "BYTES_OF_OLDER_STATE", 6 * size)
    for epochs in (20, 42):
        train(make(model=Plain), max_epochs=epochs, **options)
    *older, _, _ = files = sorted(Path("chkpt/a").glob("*/state.pt"))
    assert 4 * size < sum(file.stat().st_size for file in older) <= 6 * size
    epochs = [0, *(int(file.parent.name.rpartition("-")[2]) for file in files)]
    assert epochs[-2:] == [41, 42]
    assert max(b - a for a, b in pairwise(epochs)) <= 2 * 41 / len(older)
    assert len(list(Path("chkpt/a").glob("*/weights.pt"))) == 42


@pytest.mark.parametrize("value", [0, "some", True, 1.5])
def test_keep_state_is_checked(value):
    with pytest.raises((TypeError, ValueError), match="keep_state"):
        make(keep_state=value)


class Scheduled(Plain):
    def optimizers(self, lr):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters()}]
        return torch.optim.Adam(groups, lr)

    def schedulers(self, optimizers, total_steps, total_epochs):
        return schedule(optimizers[0], self.by_step, total_steps, total_epochs)


def schedule(optimizer, by_step, steps, epochs):
    if by_step:
        return per_step(lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps))
    return per_epoch(lr_scheduler.CosineAnnealingLR(optimizer, epochs))


def plain_rates(by_step, lr, epochs):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr)
    scheduler, rates = schedule(optimizer, by_step, 4 * epochs, epochs).scheduler, []
    for step in range(1, 4 * epochs + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if by_step or step % 4 == 0:
            scheduler.step()
    return rates


def staged(by_step, rates, *callbacks, last=5):
    def note(trainer, optimizer):
        rates[trainer.step] = optimizer.param_groups[1]["lr"]

    trainer = make(hooks(on_gradients=note), *callbacks, model=Scheduled)
    trainer.estimator.by_step = by_step
    options = {"session_name": "a", "resume_latest": True, "chkpt_every_steps": 1}
    train(trainer, max_epochs=2, lr=0.1, **options)
    return train(trainer, max_epochs=last, lr=0.01, restart_schedule=True, **options)


@pytest.mark.parametrize("by_step", [True, False])
@pytest.mark.parametrize("kill", [None, 9, 14])
def test_a_second_stage_gets_its_own_schedule(by_step, kill):
    rates = {}
    if kill is not None:
        with pytest.raises(Crash):
            staged(by_step, rates, AtStep(kill, crash))
    trainer = staged(by_step, rates)
    wanted = plain_rates(by_step, 0.1, 2) + plain_rates(by_step, 0.01, 3)
    assert list(rates.values()) == pytest.approx(wanted)
    assert trainer.optimizers[0].state_dict()["state"][0]["step"] == 20  # The moments are kept.


@pytest.mark.parametrize("by_step", [True, False])
def test_a_restarted_schedule_is_stretched_by_a_higher_limit(by_step):
    trainer = staged(by_step, rates := {}, last=4)
    train(trainer, max_epochs=6, lr=0.01)
    assert list(rates.values())[16:] == pytest.approx(plain_rates(by_step, 0.01, 4)[8:])


class Unscheduled(Scheduled):
    def schedulers(self, optimizers):
        return []


def rates_of(model, by_step, **options):
    rates = []
    note = hooks(on_gradients=lambda _, optimizer: rates.append(optimizer.param_groups[1]["lr"]))
    trainer = make(note, model=model)
    trainer.estimator.by_step = by_step
    train(trainer, **options)
    return rates


@pytest.mark.parametrize("by_step", [True, False])
def test_a_schedule_that_is_dropped_leaves_the_rate_at_lr(by_step):
    rates_of(Scheduled, by_step, session_name="a")
    assert rates_of(Unscheduled, by_step, start_from=("a", 3), max_epochs=4, lr=0.3) == [0.3] * 4


@pytest.mark.parametrize("by_step", [True, False])
def test_a_new_schedule_that_takes_the_totals_is_placed_at_the_current_step(by_step):
    rates_of(Unscheduled, by_step, session_name="a")
    rates = rates_of(Scheduled, by_step, start_from=("a", 2), max_epochs=5)
    assert rates == pytest.approx(plain_rates(by_step, 0.02, 5)[8:])
