"""Sessions in an object store."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

import pytest
import torch

from trainlib import CheckpointError, Profiler, Session, SessionError, Trainer, plot_history
from trainlib.callbacks.tracker import Tracker
from trainlib.cli import main
from trainlib.storage import lease, paths, uploader

from kit.buckets import KEY, SECRET, Bucket, serving
from kit.callbacks import AtEpoch, AtStep, Scores
from kit.files import curve
from kit.processes import finish, start
from kit.resumable_runs import Plain, data, make, named, outcome, train, unbroken, weights


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Its own tries would only take time.
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)
    yield Bucket(server)
    server.before = lambda method, path: None
    server.start()


@cache
def expected(max_epochs=3):
    return outcome(unbroken(model=Plain, max_epochs=max_epochs))


def trainer_in(bucket, *callbacks, logs=False, **settings):
    places = {"root": f"{bucket.url}/chkpt", "logs": f"{bucket.url}/logs" if logs else None}
    return make(*callbacks, model=Plain, storage_options=bucket.options, **places, **settings)


def run(bucket, *callbacks, logs=False, **options):
    return train(trainer_in(bucket, *callbacks, logs=logs), session_name="run", **options)


def resumed(bucket, *callbacks, logs=False, **options):
    return train(trainer_in(bucket, *callbacks, logs=logs, init=99), resume_latest=True, **options)


def committed(bucket):
    keys = bucket.keys("chkpt/run")
    return [key.partition("/")[0] for key in keys if key.endswith("/manifest.json")]


def test_a_fresh_machine_resumes_and_the_files_are_those_of_a_disk(bucket, monkeypatch, tmp_path):
    run(bucket, AtStep(6), logs=True)
    assert os.listdir() == []
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    trainer = resumed(bucket, logs=True)
    assert outcome(trainer) == expected() and os.listdir() == []
    assert trainer.checkpoint_path(3) == f"{bucket.url}/chkpt/run/000004-epoch-3"
    losses = pytest.approx(trainer.history["val/loss"])
    assert [value for _, value in curve(bucket.download("logs/run", "logs"), "val/loss")] == losses
    copy = bucket.download("chkpt/run", "chkpt/run")
    assert Session.open(copy).history["val/loss"] == losses
    assert json.loads((copy / "session.json").read_text())["state"] == "finished"
    assert outcome(train(make(model=Plain), resume_latest=True, max_epochs=4)) == expected(4)


def test_a_session_that_is_copied_from_a_disk_resumes(bucket):
    train(make(AtStep(6), model=Plain), session_name="run")
    for file in filter(Path.is_file, Path("chkpt").rglob("*")):
        bucket.write(file.as_posix(), file.read_bytes())
    assert outcome(resumed(bucket)) == expected()


def test_loading_in_every_way(bucket):
    run(bucket, Scores(3, 1, 2), monitor="score")
    second = f"{bucket.url}/chkpt/run/000002-epoch-2"
    bucket.write("lone.pt", bucket.read("chkpt/run/000002-epoch-2/weights.pt"))
    ways = [(2, None), ("best", "run"), (second, None), (f"{second}/weights.pt", None)]
    for which, session in [*ways, (f"{bucket.url}/lone.pt", None)]:
        trainer = trainer_in(bucket, init=99)
        trainer.load_model(which, session=session)
        assert weights(trainer.estimator) == expected(2)[0]
    on_disk = make(model=Plain, init=99, storage_options=bucket.options)
    on_disk.load_model("latest", session=f"{bucket.url}/chkpt/run/")
    assert weights(on_disk.estimator) == expected()[0]
    with pytest.raises(SessionError, match="did you mean 'run'"):
        trainer.load_model(session="rum")


def test_session_open_and_the_options_are_stored_nowhere(bucket, capsys, caplog):
    directories = f"{bucket.url}/chkpt", f"{bucket.url}/logs"
    settings = {"chkpt_kwargs": {"storage_options": bucket.options}, "config": {"width": 3}}
    trainer = train(Trainer(Plain(), "cpu", *directories, **settings), session_name="50% [a]*")
    session = Session.open(f"{bucket.url}/chkpt/50% [a]*", bucket.options)
    assert session.config == {"width": 3} and session.name == "50% [a]*"
    assert session.history["val/loss"] == trainer.session.history["val/loss"] != []
    printed = capsys.readouterr().out
    assert f"{bucket.url}/logs/50% [a]*" in printed
    shown = repr([session, vars(session), trainer, trainer.facts, printed])
    contents = [
        pickle.dumps(session),
        (shown + caplog.text).encode(),
        *map(bucket.read, bucket.keys()),
    ]
    assert not any(word.encode() in each for each in contents for word in (KEY, SECRET))


def test_the_command_and_the_plot(bucket, capsys):
    """They find the server by the environment."""
    root, states = f"{bucket.url}/chkpt", []

    def listed(*_):
        time.sleep(0.1)
        assert main(["ls", root, "--json"]) == 0
        states.append(json.loads(capsys.readouterr().out)[0]["state"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uploader, "PAUSE_SECONDS", 0.01)
        run(bucket, AtEpoch(2, listed))
    listed()
    assert states == ["running", "finished"]
    assert main(["show", "run", "-d", root]) == 0
    assert "000003-epoch-3" in capsys.readouterr().out
    assert main(["verify", f"{root}/run"]) == 0
    assert main(["join", f"{root}/run", "--epoch", "2", "-o", "model.pt"]) == 0
    assert {key: value.tolist() for key, value in torch.load("model.pt").items()} == expected(2)[0]
    assert plot_history(f"{root}/run", metrics=["val/loss"]).axes[0].lines
    bucket.write("chkpt/run/000001-epoch-1/weights.pt", b"lost")
    assert main(["verify", root]) == 1
    assert f"{root}/run/000001-epoch-1/weights.pt has 4 bytes" in capsys.readouterr().out


def test_pruning(bucket):
    trainer = run(bucket, Scores(1, 2, 3, 4, 5), monitor="score", max_epochs=2, keep_last=2)
    bucket.write("chkpt/run/000002-epoch-2/notes.txt", b"mine")
    train(trainer, monitor="score", max_epochs=5, keep_last=2, chkpt_every_steps=3, ema_decay=None)
    found = {}
    for directory, _, file in (key.partition("/") for key in bucket.keys("chkpt/run")):
        found.setdefault(directory.partition("-")[2] or directory, []).append(file)
    assert found == {
        "epoch-1": ["ema.pt", "manifest.json", "weights.pt"],
        "epoch-2": ["ema.pt", "manifest.json", "notes.txt", "weights.pt"],  # The first call's last.
        "epoch-4": ["manifest.json", "weights.pt"],
        "step-18": ["manifest.json", "state.pt", "weights.pt"],
        "epoch-5": ["manifest.json", "state.pt", "weights.pt"],
        "history.jsonl": [""],
        "session.json": [""],
    }


def test_damage_is_set_aside_and_kept(bucket, caplog):
    run(bucket, max_epochs=2)
    bucket.write("chkpt/run/000002-epoch-2/state.pt", b"lost")
    assert outcome(train(resumed(bucket, max_epochs=2))) == expected()
    assert "falling back to 000001-epoch-1" in caplog.text
    assert committed(bucket) == ["000001-epoch-1", "000003-epoch-2", "000004-epoch-3"]
    assert {"damaged-manifest.json", "weights.pt"} < set(bucket.keys("chkpt/run/000002-epoch-2"))


def in_another_process(environment, url, options, host):
    os.environ.update(environment)
    lease.socket.gethostname = lambda: host
    train(make(model=Plain, root=f"{url}/chkpt", storage_options=options), session_name="run")


@pytest.mark.parametrize(
    ("file", "host"), [("weights.pt", None), ("state.pt", "another"), ("manifest.json", None)]
)
def test_a_kill_during_an_upload(bucket, server, file, host):
    def kill(method, path):
        if method == "PUT" and path.endswith(f"000002-epoch-2/{file}"):
            os.kill(child.pid, signal.SIGKILL)
            return "500 The sender has died"

    server.before, host = kill, host or lease.socket.gethostname()
    child = start(in_another_process, server.environment, bucket.url, bucket.options, host)
    assert finish(child) == -signal.SIGKILL
    server.before = lambda method, path: None
    assert committed(bucket) == ["000001-epoch-1"]
    assert outcome(resumed(bucket)) == expected()
    assert bucket.keys("chkpt/run/000002-epoch-2") == [] and len(committed(bucket)) == 3


def test_training_goes_on_through_an_outage_and_loses_nothing(bucket, server, caplog):
    def down_for_a_while(trainer):
        server.stop()
        threading.Timer(1.5, server.start).start()

    trainer = run(bucket, AtEpoch(2, down_for_a_while), logs=True)
    assert outcome(trainer) == expected() and len(committed(bucket)) == 3
    assert f"cannot reach {bucket.url}/chkpt/run" in caplog.text and "trying again" in caplog.text
    assert len(curve(bucket.download("logs/run", "logs"), "val/loss")) == 4
    assert len(trainer.session.history) == 4


@pytest.mark.parametrize("background", [True, False])
def test_a_long_outage_raises_with_the_url_and_the_next_call_goes_on(
    bucket, server, monkeypatch, background
):
    monkeypatch.setattr(paths, "RETRY_SECONDS", 0.3)
    stop = AtEpoch(2, lambda _: server.stop())
    trainer = trainer_in(bucket, Scores(3, 2, 1), stop, background=background)
    with pytest.raises(CheckpointError, match=f"{bucket.url}/chkpt/run/000002-epoch-2: cannot re"):
        train(trainer, session_name="run", monitor="score")
    server.start()
    assert committed(bucket) == ["000001-epoch-1"] and main(["verify", f"{bucket.url}/chkpt"]) == 0
    assert outcome(train(trainer, monitor="score"))[:2] == expected()[:2]
    assert [name.partition("-")[2] for name in committed(bucket)] == [
        f"epoch-{n}" for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("failing", ["manifest.json", "state.pt", "session.json", ""])
def test_an_outage_is_never_taken_for_damage_or_for_no_session(
    bucket, server, monkeypatch, failing
):
    run(bucket, max_epochs=2)
    before = bucket.keys()
    monkeypatch.setattr(paths, "RETRY_SECONDS", 0)
    server.before = lambda method, path: (
        "503 Down" if method in ("GET", "HEAD") and path.endswith(failing) else None
    )
    with pytest.raises(CheckpointError, match=f"cannot reach {bucket.url}/chkpt"):
        resumed(bucket)
    server.before = lambda method, path: None
    assert bucket.keys() == before


def test_a_second_writer_is_refused(bucket, server):
    refused, arrived, may_go_on = [], threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and path.endswith("000002-epoch-2/weights.pt"):
            arrived.set()
            may_go_on.wait(60)

    server.before = hold
    child = start(in_another_process, server.environment, bucket.url, bucket.options, "another")
    try:
        assert arrived.wait(60)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lease, "EXPIRY_SECONDS", 20)
            with pytest.raises(SessionError, match="being written by another trainer"):
                resumed(bucket)
    finally:
        may_go_on.set()
        refused.append(finish(child))
    assert refused == [0] and len(committed(bucket)) == 3


def test_a_writer_that_has_lost_its_lease_commits_nothing_more(bucket):
    def taken_over(trainer):
        for _ in range(3):  # A renewal that is under way may overwrite it once.
            bucket.write("chkpt/run/.lock", b'{"token": "theirs"}')
            time.sleep(0.15)

    with pytest.raises(SessionError, match="another trainer has taken over"):
        run(bucket, AtEpoch(2, taken_over))
    assert committed(bucket) == ["000001-epoch-1"]
    assert b"theirs" in bucket.read("chkpt/run/.lock")
    assert b"failed" not in bucket.read("chkpt/run/session.json")


def test_an_existing_name_is_refused_and_a_failed_start_leaves_nothing(bucket):
    run(bucket, max_epochs=1)
    before = bucket.keys()
    with pytest.raises(SessionError, match=f"the session {bucket.url}/chkpt/run exists"):
        run(bucket)
    with pytest.raises(KeyError):
        trainer_in(bucket, logs=True).train(data(), lambda batch: {}["x"], session_name="new")
    assert bucket.keys() == before


def test_a_bucket_that_does_not_exist_is_not_made(bucket):
    trainer = make(root="s3://no-such-bucket/chkpt", storage_options=bucket.options)
    with pytest.raises(SessionError, match=r"s3://no-such-bucket/chkpt/run.*no such bucket"):
        train(trainer, session_name="run")
    assert trainer.step == 0 and "no-such-bucket" not in bucket.system.ls("")


def test_a_refusal_is_not_tried_again(bucket, server, caplog):
    server.before = lambda method, path: "403 Forbidden" if method == "PUT" else None
    with pytest.raises(SessionError, match=f"cannot write to {bucket.url}/chkpt/run"):
        run(bucket)
    assert "trying again" not in caplog.text


class Uploads(Tracker):
    def _open(self, name, run_id):
        return run_id or "only"

    def _upload(self, files, epoch):
        self.uploaded = {file.name: torch.load(file) for file in files}

    def _describe(self, options, step):
        pass

    def _log(self, values, step):
        pass

    def _close(self, error):
        pass


def test_a_tracker_gets_the_best_weights_and_the_profiler_writes_its_trace(bucket):
    tracker, profiler = Uploads(), Profiler(steps=2)
    run(bucket, Scores(3, 1, 2), tracker, profiler, monitor="score", logs=True)
    assert tracker.uploaded.keys() == {"weights.pt", "ema.pt"}
    assert {k: v.tolist() for k, v in tracker.uploaded["weights.pt"].items()} == expected(2)[0]
    assert json.loads(bucket.read(profiler.trace_path.removeprefix(f"{bucket.url}/")))[
        "traceEvents"
    ]
    assert os.listdir() == []


class Wordy(Plain):
    def epoch_write(self, writer, step, group):
        if group == "val":
            writer.add_text("notes", "x" * 2**21, step)


def test_a_long_log_goes_on_in_new_files(bucket):
    trainer = make(
        model=Wordy, root=None, logs=f"{bucket.url}/logs", storage_options=bucket.options
    )
    train(trainer, session_name="run", log_every_steps=1)
    logs = bucket.download("logs/run", "logs")
    assert len(list(logs.glob("events*"))) > 2
    assert [step for step, _ in curve(logs, "val/loss")] == [0, 4, 8, 12]
    assert len(Session.open(logs).history) == 4


def test_a_missing_driver_is_an_error_before_training():
    script = (
        "import sys; sys.modules['s3fs'] = None; import trainlib, torch\n"
        "model = trainlib.Supervised(torch.nn.Linear(1, 1), torch.nn.MSELoss())\n"
        "trainlib.Trainer(model, chkpt_dir='s3://bucket/chkpt')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "s3://bucket/chkpt needs a driver for fsspec: Install s3fs" in done.stderr
    assert os.listdir() == []


def test_no_url_becomes_a_local_directory():
    with pytest.raises(ValueError, match="has lost a slash"):
        make(root=Path("s3://bucket/chkpt"))
    with pytest.raises(ValueError, match="cannot use nowhere://bucket"):
        make(logs="nowhere://bucket")
    trainer = unbroken(model=Plain, max_epochs=1)
    with pytest.raises(ValueError, match="cannot go to s3://bucket/m"):
        trainer.export("s3://bucket/m.pt2", named(data().batch([0, 1])))
    with pytest.raises(ValueError, match="cannot go to s3://bucket/m"):
        plot_history(trainer.history, path="s3://bucket/m.png")
    assert os.listdir() == []


def test_other_kinds_of_url(tmp_path):
    train(make(model=Plain, root=(tmp_path / "here").as_uri()), session_name="run")
    assert (tmp_path / "here/run/000003-epoch-3/weights.pt").exists()
    root = f"memory://{tmp_path.name}"
    train(make(AtStep(6), model=Plain, root=root))
    assert outcome(train(make(model=Plain, root=root, init=99), resume_latest=True)) == expected()
