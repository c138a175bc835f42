"""A study with a second copy, a dead worker or a signal, and on other joblib backends."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import joblib
import psutil
import pytest
import torch
from joblib.parallel import MultiprocessingBackend
from sklearn.model_selection import GridSearchCV
from torch.utils.data import DataLoader

from trainlib import Callback, Session, SessionError, Trainer
from trainlib.sklearn import TrainlibClassifier
from trainlib.study import worker

from kit.buckets import Bucket, serving
from kit.processes import CONTEXT, finish, start, wait_for
from kit.studies import Classifier, Fatal, KillAt, SlowStep, Stream, items, studied, table

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]

THREE = {"grid": {"width": [4, 5, 6]}, "options": {"folds": None}}


class PoolBackend(MultiprocessingBackend):
    """As Ray's does, it changes the pool of joblib's own class, and so returns no generator."""

    def configure(self, n_jobs=1, parallel=None, **settings):
        return super().configure(n_jobs, parallel, **{**settings, "context": CONTEXT})


def hidden_files():
    return sorted(path.name for path in Path("chkpt/s").glob(".*"))


def wait_until_none_is_left(child):
    def is_left(process):
        try:
            return os.getpgid(process.pid) == child.pid and process.status() != "zombie"
        except (ProcessLookupError, psutil.NoSuchProcess):
            return False

    wait_for(lambda: not any(map(is_left, psutil.process_iter())), 60)


def as_script(path, **settings):
    os.environ["PYTHONPATH"] = path
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        study = studied(**settings)
    torch.save(table(study), "table.pt")
    joblib.externals.loky.get_reusable_executor(reuse=True).shutdown()


def start_script(**settings):
    return start(as_script, os.environ["PYTHONPATH"], **settings)


# A second copy.


class Held(Callback):
    def on_epoch_end(self, trainer, row):
        Path("held").touch()
        wait_for(Path("released").exists)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_second_copy_is_refused_and_changes_nothing(place):
    with serving() if place == "bucket" else nullcontext() as server:
        settings = {}
        if place == "bucket":
            bucket = Bucket(server)
            settings = {
                "chkpt_dir": bucket.url,
                "chkpt_kwargs": {"storage_options": bucket.options},
            }
        settings |= {"grid": None, "options": {"folds": None, "max_epochs": 1}}
        first = start_script(callbacks=[Held()], **settings)
        try:
            wait_for(Path("held").exists)
            with pytest.raises(SessionError, match="/s is running already"):
                studied(seeds=2, **settings)
        finally:
            Path("released").touch()
        assert finish(first) == 0
        assert table(studied(**settings)) == torch.load("table.pt")
        assert b"seed=1" not in (
            bucket.read("s/study.json")
            if place == "bucket"
            else Path("chkpt/s/study.json").read_bytes()
        )


def train_member():
    trainer = Trainer(Classifier(), chkpt_dir="chkpt/s", tblog_dir=None, callbacks=[Held()])
    trainer.train(items(), session_name="width=5,seed=0", max_epochs=1)


def test_a_member_that_another_process_is_training_is_not_taken_for_failed():
    other = start(train_member)
    try:
        wait_for(Path("held").exists)
        with pytest.raises(SessionError, match="width=5,seed=0 is being written"):
            studied(**THREE)
    finally:
        Path("released").touch()
    assert finish(other) == 0


# Dead workers.


def assert_only_the_fatal_member_has_failed(rows):
    assert "its worker has died" in rows[1]["error"]
    assert rows[::2] == table(studied(chkpt_dir=None, **THREE))[::2]


def test_a_member_that_always_kills_its_worker_gets_an_error():
    with joblib.parallel_config("multiprocessing"):  # It would hang, so loky takes its place.
        study = studied(n_jobs=2, callbacks=[Fatal()], **THREE)
    assert_only_the_fatal_member_has_failed(table(study))
    assert "SIGKILL" in study.results[1]["error"] and study.best["width"] != 5
    assert table(studied(**THREE)) == table(studied(chkpt_dir=None, **THREE))
    assert hidden_files() == [".lock"]


def test_a_member_that_always_kills_the_only_process_does_not_block_the_study():
    codes = [finish(start_script(callbacks=[Fatal()], **THREE)) for _ in range(3)]
    assert codes == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert_only_the_fatal_member_has_failed(torch.load("table.pt"))


def test_workers_end_with_a_killed_study_and_the_next_run_goes_on():
    """One of the two workers never gets a member."""
    settings = {"grid": None, "options": {"folds": None}}
    child = start(killed_from_a_worker, os.environ["PYTHONPATH"], settings)
    assert finish(child) == -signal.SIGKILL
    wait_until_none_is_left(child)
    assert table(studied(**settings)) == table(studied(chkpt_dir=None, **settings))


def killed_from_a_worker(path, settings):
    as_script(path, n_jobs=2, callbacks=[KillAt("seed=0", 7)], **settings)


# Signals, and exceptions that end a study.


def assert_saved_in_the_slow_step(*widths):
    for width in widths:
        session = Session.open(f"chkpt/s/width={width},seed=0")
        assert session.record()["state"] in ("stopped", "interrupted")
        assert str(session.newest_first()[0]).endswith("-step-2")
    assert not list(Path("chkpt/s").glob("*/result.json")) and hidden_files() == [".lock"]
    assert not Path("chkpt/s/width=6,seed=0").exists()


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [
        (os.killpg, signal.SIGTERM, -signal.SIGTERM),
        (os.kill, signal.SIGUSR1, -signal.SIGUSR1),
        (os.killpg, signal.SIGINT, 1),  # The code of a child that ends with KeyboardInterrupt.
    ],
)
def test_on_a_signal_each_running_member_saves(send, number, code):
    child = start_script(n_jobs=2, callbacks=[SlowStep()], **THREE)
    wait_for(lambda: len(list(Path("chkpt/s").glob("*/slow"))) == 2)
    send(child.pid, number)
    assert finish(child) == code
    wait_until_none_is_left(child)
    assert_saved_in_the_slow_step(4, 5)
    assert table(studied(**THREE)) == table(studied(chkpt_dir=None, **THREE))


class Prune(SlowStep):
    def __init__(self, waits):
        self.waits = waits

    def on_step_end(self, trainer, values):
        import optuna

        if trainer.config["width"] == 4:
            wait_for(lambda: not self.waits or list(Path("chkpt/s").glob("*/slow")))
            raise optuna.TrialPruned("it trails")
        super().on_step_end(trainer, values)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_members_callback_prunes_the_trial(n_jobs):
    optuna = pytest.importorskip("optuna")
    search, settings = optuna.create_study(), {**THREE, "grid": {"width": [4, 5]}}
    callbacks = [Prune(waits=n_jobs > 1)]
    with joblib.parallel_config(PoolBackend()):
        search.optimize(lambda _: studied(n_jobs=n_jobs, callbacks=callbacks, **settings), 1)
    assert search.trials[0].state == optuna.trial.TrialState.PRUNED
    if n_jobs > 1:
        assert_saved_in_the_slow_step(5)


# Workers of a job's own, other backends, and GPUs.


@pytest.mark.parametrize("backend", ["loky", PoolBackend()], ids=["loky", "no generator"])
def test_jobs_may_read_with_workers(backend):
    own = DataLoader(Stream(), batch_size=None, num_workers=1)
    options = {"max_epochs": 1, "folds": None, "aux_loaders": {"own": own}}
    options["dataloader_kwargs"] = {"num_workers": 1}
    settings = {"options": options, "chkpt_dir": None, "grid": None}
    fields = items().batch(range(90))
    model = TrainlibClassifier(max_epochs=1, dataloader_kwargs={"num_workers": 1}, random_state=0)

    def results(n_jobs):
        search = GridSearchCV(model, {"lr": [0.1]}, cv=2, n_jobs=n_jobs, error_score="raise")
        score = search.fit(fields["x"].numpy(), fields["y"].numpy()).best_score_
        return table(studied(n_jobs=n_jobs, seeds=2, **settings)), score

    with joblib.parallel_config(backend):
        assert results(2) == results(1)


@pytest.mark.parametrize("backend", ["threading", PoolBackend()], ids=["threads", "no generator"])
def test_other_backends_give_the_same_results(backend):
    settings = {"seeds": 9, "grid": None, "options": {"folds": None, "max_epochs": 1}}
    with joblib.parallel_config(backend):
        study = studied(n_jobs=2, **settings)
    assert table(study) == table(studied(chkpt_dir=None, **settings))


@pytest.mark.filterwarnings("default::ResourceWarning")
def test_on_a_dask_cluster_with_a_member_that_kills_its_workers():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", scheduler_port=0, **settings) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask", wait_for_workers_timeout=120),
    ):
        study = studied(callbacks=[Fatal()], **THREE)
        assert any(each["action"] == "remove-worker" for _, each in client.get_events("all"))
    assert_only_the_fatal_member_has_failed(table(study))


def card_among(visible, directory, count):
    """Exits with the machine's number for the card that it gets."""
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    torch.accelerator.is_available, torch.accelerator.device_count = lambda: True, lambda: 3
    with worker.own_card(directory, worker._cards_to_share(None)) as index:
        Path(f"has-{count}").touch()
        wait_for(Path("released").exists)
        os._exit(int(visible.split(",")[index]))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["4,5,6"] * 4, [4, 5, 6, 4]),
        (["5,6,4", "4,5,6", "6,4,5"], [5, 4, 6]),  # Dask-CUDA turns the list for each worker.
    ],
)
def test_jobs_that_run_at_once_get_a_card_each(visible, expected, tmp_path):
    children = []
    for count, each in enumerate(visible):
        children.append(start(card_among, each, tmp_path, count))
        wait_for(Path(f"has-{count}").exists)
    Path("released").touch()
    assert [finish(each) for each in children] == expected
