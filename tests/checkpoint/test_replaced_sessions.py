"""A job whose session was replaced changes nothing there, and a failed listing is an outage."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from trainlib import SessionError

from kit.callbacks import AtEpoch
from kit.processes import in_child
from kit.resumable_runs import Plain, make, outcome, train, unbroken

RUN = {"session_name": "run", "keep_last": 1, "log_every_steps": 1}


def contents():
    files = [each for root in ("chkpt", "tblog") for each in Path(root).rglob("*")]
    return {each: each.read_bytes() for each in files if each.is_file() and each.name != ".lock"}


def new_job(root):
    options = {"max_epochs": 1, "resume_latest": bool(root), **RUN}
    train(make(model=Plain, root=root, logs="tblog", init=5), **options)


def replace(seen, root="chkpt"):
    shutil.rmtree(f"{root or 'tblog'}/run")
    assert in_child(new_job, root) == 0
    seen.update(contents())


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_the_old_job_raises_and_changes_nothing(background):
    seen = {}
    old = make(AtEpoch(2, lambda _: replace(seen)), logs="tblog", background=background)
    with pytest.raises(SessionError, match="taken over"):
        train(old, max_epochs=5, **RUN)
    with pytest.raises(SessionError, match="taken over"):
        old.save_model()
    assert seen and contents() == seen


@pytest.mark.slow
def test_a_job_with_no_checkpoints_leaves_the_new_logs_alone():
    seen = {}
    old = make(AtEpoch(1, lambda _: replace(seen, None)), root=None, logs="tblog")
    assert train(old, **RUN).epoch == 3
    assert seen and contents() == seen


@pytest.mark.slow
def test_a_session_that_was_replaced_between_two_calls():
    seen, old = {}, train(make(logs="tblog"), **RUN)
    replace(seen)
    with pytest.raises(SessionError, match="taken over"):
        train(old, max_epochs=5, **RUN)
    assert contents() == seen


def test_a_session_that_another_trainer_has_only_looked_at_goes_on():
    old = train(make(), max_epochs=2, **RUN)
    train(make(), max_epochs=2, resume_latest=True, **RUN)
    assert outcome(train(old, **RUN)) == outcome(unbroken())


class Flaky(MemoryFileSystem):
    """Has fsspec's default `find`. Its listing number `fails_at` meets an outage."""

    protocol = "flaky"
    store, pseudo_dirs = {}, [""]
    find = fsspec.AbstractFileSystem.find
    listings, fails_at = 0, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, detail=True, **kwargs):
        Flaky.listings += 1
        if Flaky.listings == Flaky.fails_at:
            raise ConnectionResetError("the network is down")
        return super().ls(path, detail, **kwargs)


@pytest.mark.parametrize("fails_at", [1, 2, 3, 4, 5, 7, 8, 10])
def test_one_failed_listing_is_tried_again(fails_at, caplog):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    root, Flaky.fails_at = f"flaky://{fails_at}", None
    Flaky().mkdir(root)
    train(make(model=Plain, root=root), max_epochs=2, session_name="run")
    Flaky.listings, Flaky.fails_at = 0, fails_at
    again = make(model=Plain, root=root, init=9)
    train(again, session_name="run", resume_latest=True)
    assert outcome(again) == outcome(unbroken(model=Plain))
    assert "the network is down" in caplog.text
    rows = Flaky().cat_file(f"{root}/run/history.jsonl").splitlines()
    assert [json.loads(row)["epoch"] for row in rows] == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_old_trainer_does_not_load_the_new_jobs_weights():
    old = make(logs="tblog")
    train(old, max_epochs=1, **RUN)
    replace({})
    with pytest.raises(SessionError, match="taken over"):
        old.load_model("best")
