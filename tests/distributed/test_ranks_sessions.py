"""One session and one checkpoint format, whatever the processes and the strategy."""

import logging
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from trainlib import Callback, Monitor, Trainer

from kit.callbacks import AtStep
from kit.compare import assert_same
from kit.rank_models import Gan, Net, Noisy, items, rows, trained, trainer_of, weights
from kit.ranks import launch, rank

OPTIONS = {"batch_size": 8, "max_epochs": 2, "val_data": items(5), "resume_latest": True}


def until(stop, kind, strategy):
    """Only the last process asks to stop."""
    torch.manual_seed(0)
    last = rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
    callbacks = [AtStep(stop if last else None)]
    trainer = trainer_of(kind(), chkpt_dir="chkpt", strategy=strategy, callbacks=callbacks)
    trainer.train(items(35), **OPTIONS)
    return weights(trainer.estimator), rows(trainer), trainer.step


def straight_and_in_pieces(strategy):
    straight = trained(Noisy, {"strategy": strategy}, 35)
    pieces = [until(stop, Noisy, strategy) for stop in (1, 4, 5, 7, None)]
    return straight, pieces[-1][:2], [steps for *_, steps in pieces]


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_resuming_on_three_processes_changes_no_bit(strategy):
    for straight, resumed, steps in launch(3, straight_and_in_pieces, strategy):
        assert steps == [1, 4, 5, 7, 10]
        assert_same(resumed, straight, 0)


@pytest.mark.parametrize(
    ("saver", "size", "resumer"),
    [("auto", 1, "auto"), ("fsdp", 1, "auto"), ("auto", 3, "fsdp"), ("fsdp", 3, "auto")],
)
def test_a_run_saved_on_two_processes_goes_on_from_the_same_item(saver, size, resumer):
    (saved, _, steps), _ = launch(2, until, 3, Gan, saver)
    (file,) = Path("chkpt").glob("*/*/weights.pt")
    assert steps == 3
    assert_same(dict(torch.load(file, weights_only=True)), saved, 0)
    arguments = None, Gan, resumer
    resumed = until(*arguments) if size == 1 else launch(size, until, *arguments)[0]
    assert len(list(Path("chkpt").iterdir())) == 1
    assert_same(resumed[:2], trained(Gan, count=35))


class Meddling(Callback):
    def on_step_end(self, trainer, values):
        if trainer.step == 2:
            trainer.evaluate(items(5)), trainer.save_model()
        with torch.no_grad():
            for parameter in trainer.estimator.parameters():
                parameter.clamp_(-0.3, 0.3)


def meddled(strategy):
    return trained(Gan, {"strategy": strategy, "callbacks": [Meddling()], "chkpt_dir": "chkpt"})


def test_a_callback_evaluates_saves_and_clips_sharded_weights():
    assert_same(launch(2, meddled, "fsdp"), [meddled("auto")] * 2)


class Disagreeing(Callback):
    """The score gets worse from epoch 2 on the main process, and always better on the others."""

    def on_evaluate(self, trainer, row):
        row["score"] = -row["epoch"] if rank() else abs(row["epoch"] - 2)


def stopped_early(strategy):
    trainer = trainer_of(Net(), chkpt_dir="chkpt", strategy=strategy, callbacks=[Disagreeing()])
    trainer.train(
        items(), batch_size=8, val_frac=0, monitor=Monitor("score", "min"), stop_after_epochs=1
    )
    restored = weights(trainer.estimator)
    trainer.load_model("latest")
    return trainer.session.name, trainer.epoch, restored, weights(trainer.estimator)


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_processes_agree_on_the_session_the_early_stop_and_the_best(strategy):
    results = launch(2, stopped_early, strategy)
    (session,) = Path("chkpt").iterdir()
    for name, epoch, restored, latest in results:
        assert (name, epoch) == (session.name, 3)
        assert_same(restored, trained(Net, max_epochs=2)[0])
        assert_same(latest, trained(Net, max_epochs=3)[0])


def in_a_directory_of_its_own(strategy):
    os.mkdir(str(rank())), os.chdir(str(rank()))
    logging.basicConfig(filename=f"../said{rank()}", level=logging.INFO)
    with open(f"../printed{rank()}", "w") as sys.stdout:
        sys.stderr = sys.stdout
        trainer = Trainer(Net(), "cpu", strategy=strategy)
        for epochs in (1, 1, 2):  # The second call warns that nothing is left to do.
            trainer.train(items(), max_epochs=epochs)
        trainer.save_model(), trainer.load_model("best")
        Trainer(Net(), "cpu", strategy=strategy).train(items(), max_epochs=3, resume_latest=True)
        sys.stderr = sys.__stderr__


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_only_the_main_process_prints_and_touches_the_disk(strategy):
    launch(2, in_a_directory_of_its_own, strategy)
    assert sorted(os.listdir("0")) == ["chkpt", "tblog"]
    assert len(os.listdir("0/chkpt")) == 1
    assert "nothing left to do" in Path("said0").read_text() + Path("printed0").read_text()
    assert (os.listdir("1"), Path("printed1").read_text(), Path("said1").read_text()) == (
        [],
        "",
        "",
    )


def in_the_users_groups():
    results = []
    for attempt in range(2):
        store = dist.FileStore(f"store{attempt}", 2)
        dist.init_process_group("gloo", store=store, rank=rank(), world_size=2)
        group, count = dist.group.WORLD, torch.ones(())
        learnt = trained(Net)
        with pytest.raises(ZeroDivisionError):
            trained(Net, {"callbacks": [AtStep(1, lambda _: 1 / 0)]})
        dist.all_reduce(count)
        results.append((learnt, group is dist.group.WORLD, count.item()))
        dist.destroy_process_group()
    return results


def test_a_group_that_the_user_made_is_used_and_outlives_a_failure():
    assert_same(launch(2, in_the_users_groups), [[(trained(Net), True, 2.0)] * 2] * 2)
