"""Sessions in an object store."""

import json
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch

from trainlib import CheckpointError, Profiler, Session, SessionError, Trainer, plot_history
from trainlib.callbacks.tracker import Tracker
from trainlib.cli import main
from trainlib.storage import connection, lease, owners, paths, uploader

from kit.buckets import KEY, SECRET, Bucket, serving
from kit.callbacks import AtEpoch, AtStep, Scores
from kit.files import curve
from kit.processes import finish, start, wait_for
from kit.resumable_runs import Plain, data, make, named, outcome, train, unbroken, weights


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)
    yield Bucket(server)
    server.reset()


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


def shorten_deadlines(patch):
    patch.setattr(paths, "RETRY_SECONDS", 0.3)
    patch.setattr(connection, "ANSWER_SECONDS", 0.3)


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
    settings = {"storage_options": bucket.options, "keep_state": 2}
    trainer = make(Scores(1, 2, 3, 4, 5), model=Plain, root=f"{bucket.url}/chkpt", **settings)
    train(trainer, session_name="run", monitor="score", max_epochs=2, keep_last=2)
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
        "calls.jsonl": [""],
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
    tempfile.tempdir, lease.RENEWAL_SECONDS = os.getcwd(), 0.2
    socket.gethostname = lambda: host
    train(make(model=Plain, root=f"{url}/chkpt", storage_options=options), session_name="run")


@pytest.mark.parametrize(
    ("file", "host"), [("weights.pt", None), ("state.pt", "another"), ("manifest.json", None)]
)
def test_a_kill_during_an_upload(bucket, server, monkeypatch, file, host):
    def kill(method, path):
        if method == "PUT" and path.endswith(f"000002-epoch-2/{file}"):
            os.kill(child.pid, signal.SIGKILL)
            return "500 The sender has died"

    server.before, host = kill, host or socket.gethostname()
    child = start(in_another_process, server.environment, bucket.url, bucket.options, host)
    assert finish(child) == -signal.SIGKILL
    server.before = lambda method, path: None
    assert committed(bucket) == ["000001-epoch-1"]
    assert len(list(Path().glob("trainlib-*/*.pt"))) == (file != "manifest.json")
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    for left in (".probe", ".probe-0123abcd"):
        bucket.write(f"chkpt/run/{left}", b"")
    for key in ("chkpt/run/000002-epoch-2/state.pt", "chkpt/run/mine.tar"):
        bucket.system.call_s3("create_multipart_upload", Bucket=bucket.name, Key=key)
    assert outcome(resumed(bucket)) == expected()
    assert not any(key.startswith(".") for key in bucket.keys("chkpt/run"))
    unfinished = bucket.system.list_multipart_uploads(bucket.name)
    assert [each["Key"] for each in unfinished] == ["chkpt/run/mine.tar"]
    assert not list(Path().glob("trainlib-*")) or host == "another"
    assert bucket.keys("chkpt/run/000002-epoch-2") == [] and len(committed(bucket)) == 3


def test_training_goes_on_through_an_outage_and_loses_nothing(bucket, server):
    def down_for_a_while(trainer):
        server.stop()
        threading.Timer(1.5, server.start).start()

    trainer = run(bucket, AtEpoch(2, down_for_a_while), logs=True)
    assert outcome(trainer) == expected() and len(committed(bucket)) == 3
    assert len(curve(bucket.download("logs/run", "logs"), "val/loss")) == 4
    assert len(trainer.session.history) == 4


@pytest.mark.parametrize("background", [True, False])
def test_a_long_outage_raises_with_the_url_and_the_next_call_goes_on(
    bucket, server, request, background
):
    patch = pytest.MonkeyPatch()
    request.addfinalizer(patch.undo)
    stop = AtEpoch(2, lambda _: (shorten_deadlines(patch), server.stop()))
    trainer = trainer_in(bucket, Scores(3, 2, 1), stop, background=background)
    with pytest.raises(CheckpointError, match=f"{bucket.url}/chkpt/run/000002-epoch-2: cannot re"):
        train(trainer, session_name="run", monitor="score")
    patch.undo()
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
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 1.5)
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
        bucket.write("chkpt/run/.lock", b'{"token": "theirs"}')

    with pytest.raises(SessionError, match="another trainer has taken over"):
        run(bucket, AtEpoch(2, taken_over))
    assert committed(bucket) == ["000001-epoch-1"]
    assert b"theirs" in bucket.read("chkpt/run/.lock")
    assert b"failed" not in bucket.read("chkpt/run/session.json")


@pytest.mark.parametrize("retries", ["legacy", "standard"])
def test_a_request_that_the_client_repeats_changes_no_random_number(bucket, server, retries):
    is_armed, is_repeated = threading.Event(), threading.Event()
    failed = []

    def fail_once(method, path):
        if is_armed.is_set() and method == "PUT" and not failed:
            failed.append(path)
            return "503 Slow Down"
        if method == "PUT" and path in failed:
            is_repeated.set()

    class Noisy(Plain):
        def loss(self, x, y):
            if server.before is fail_once and self.progress.step == 5:
                is_armed.set()  # The lease's renewal, or a save, fails within this step.
                assert is_repeated.wait(60)
            return super().loss(x, y + random.random())

    whole = outcome(unbroken(model=Noisy, max_epochs=2))
    options = {"config_kwargs": {"retries": {"mode": retries}}}
    trainer = make(model=Noisy, root=bucket.url, storage_options=bucket.options | options)
    server.before = fail_once
    assert outcome(train(trainer, max_epochs=2)) == whole and failed


def test_an_empty_manifest_is_damage(bucket, caplog):
    run(bucket, max_epochs=2)
    bucket.write("chkpt/run/000002-epoch-2/manifest.json", b"")
    assert outcome(resumed(bucket)) == expected()
    assert "falling back to 000001-epoch-1" in caplog.text and "cannot reach" not in caplog.text


def stale_writer(environment, url, options):
    os.environ.update(environment)
    socket.gethostname = lambda: "another"
    lease.RENEWAL_SECONDS, lease.EXPIRY_SECONDS = 0.2, 1.5
    trainer = make(model=Plain, root=f"{url}/chkpt", storage_options=options, background=False)
    with pytest.raises(SessionError, match="another trainer has taken over"):
        train(trainer, session_name="run", keep_last=1, monitor=[], max_epochs=4)


@pytest.mark.parametrize(
    ("armed_by", "moment", "method", "file"),
    [
        ("000002-epoch-2/state.pt", "before", "PUT", "000002-epoch-2/manifest.json"),
        ("000001-epoch-1/manifest.json", "before", "PUT", ".lock"),
        ("000002-epoch-2/manifest.json", "after", "GET", ".lock"),
    ],
    ids=["in its commit", "in a renewal", "just told that it may prune"],
)
def test_a_frozen_writer_that_wakes_changes_nothing(bucket, server, armed_by, moment, method, file):
    is_armed, is_frozen, may_wake = (threading.Event() for _ in range(3))

    def freeze(seen, path):
        if is_armed.is_set() and seen == method and path.endswith(file) and not is_frozen.is_set():
            os.kill(child.pid, signal.SIGSTOP)
            is_frozen.set()
            may_wake.wait(60)  # The request, or its answer, is held up as well.
        if seen == "PUT" and path.endswith(armed_by):
            is_armed.set()
        elif is_armed.is_set() and path.endswith("weights.pt"):
            is_frozen.wait(60)  # Or the writer might finish before its next renewal.

    def contents():
        keys = [key for key in bucket.keys("chkpt/run") if key[0].isdigit()]
        return keys, json.loads(bucket.read("chkpt/run/.lock"))["token"]

    def wake(trainer):
        before = contents()
        may_wake.set()
        os.kill(child.pid, signal.SIGCONT)
        assert finish(child) == 0
        assert contents() == before

    setattr(server, moment, freeze)
    child = start(stale_writer, server.environment, bucket.url, bucket.options)
    try:
        assert is_frozen.wait(60)
        taker = trainer_in(bucket, AtEpoch(4, wake), init=99, background=False)
        train(taker, resume_latest=True, monitor=[], max_epochs=4)
    finally:
        may_wake.set()
        child.kill()
    assert child.exitcode == 0 and outcome(taker)[0] == expected(4)[0]
    assert main(["verify", f"{bucket.url}/chkpt"]) == 0


def test_a_store_that_refuses_conditional_writes_does_without(bucket, server, monkeypatch):
    application, refused = server._application, []

    def without_conditions(environment, respond):
        if environment.keys() & {"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"}:
            length = int(environment.get("CONTENT_LENGTH") or 0)
            refused.append(environment["wsgi.input"].read(length))
            respond("501 Not Implemented", [("Content-Length", "0")])
            return []
        return application(environment, respond)

    monkeypatch.setattr(server, "_application", without_conditions)
    assert outcome(run(bucket)) == expected()
    assert refused and ".lock" not in bucket.keys("chkpt/run")


def lease_of(pid, machine):
    holder = {"token": "theirs", "host": socket.gethostname(), "machine": machine, "pid": pid}
    return json.dumps({**holder, "time": time.time()}).encode()


@pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")
def test_a_live_lease_of_a_container_with_this_host_name_is_kept(bucket, server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "readlink", lambda path: "pid:[1]")
        container = owners.machine()

    def renew(method, path):  # In each container the trainer has the same id.
        if method == "HEAD" and path.endswith(".lock"):
            bucket.write("chkpt/run/.lock", lease_of(os.getpid(), container))

    server.before = renew
    with pytest.raises(SessionError, match="being written by another trainer"):
        resumed(bucket, session_name="run")


def test_the_lease_of_a_killed_writer_that_is_not_reaped_is_taken_at_once(bucket, caplog):
    caplog.set_level("INFO", "trainlib")
    with subprocess.Popen(["sleep", "60"]) as writer:
        writer.kill()
        wait_for(lambda: psutil.Process(writer.pid).status() == psutil.STATUS_ZOMBIE)
        bucket.write("chkpt/run/.lock", lease_of(writer.pid, owners.machine()))
        assert resumed(bucket, session_name="run", max_epochs=1).step == 4
    assert "starts afresh" in caplog.text and "waiting" not in caplog.text


def test_a_store_that_stops_answering_ends_a_save_at_the_deadline(bucket, server):
    is_silent, has_raised, outlasted = threading.Event(), threading.Event(), []

    def hang(method, path):
        if method == "PUT" and path.endswith("000002-epoch-2/weights.pt"):
            is_silent.set()
        if is_silent.is_set():
            outlasted.append(not has_raised.wait(14))  # The client itself waits for 15 s.
            return "503 Too late"

    server.before = hang
    with pytest.MonkeyPatch.context() as patch:
        trainer = trainer_in(
            bucket, AtEpoch(2, lambda _: shorten_deadlines(patch)), background=False
        )
        with pytest.raises(CheckpointError, match=r"000002-epoch-2: cannot reach.*does not answer"):
            train(trainer, session_name="run", max_epochs=2)
    has_raised.set()
    assert not any(outlasted)


def test_a_slow_upload_outlasts_the_deadline_and_the_lease_is_renewed(bucket, server, monkeypatch):
    """The upload takes the client's only connection, as the parts of a large file take all ten."""
    renewals = threading.Semaphore(0)

    def hold(method, path):
        if method == "PUT" and path.endswith(".lock"):
            renewals.release()
        elif method == "PUT" and path.endswith("weights.pt"):
            while renewals.acquire(blocking=False):
                pass
            held.append(all(renewals.acquire(timeout=10) for _ in range(12)))

    def large():
        model = Plain()
        model.register_buffer("table", torch.zeros(2**20))
        return model

    options, held = {**bucket.options, "config_kwargs": {"max_pool_connections": 1}}, []
    trainer = make(model=large, root=bucket.url, storage_options=options)
    server.before = hold
    monkeypatch.setattr(paths, "RETRY_SECONDS", 2.0)
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 2.0)
    trainer.save_model()
    assert held == [True]


def test_a_cache_in_the_url_is_left_out(bucket):
    root, options = f"simplecache::{bucket.url}/chkpt", {"s3": bucket.options}
    first = train(make(model=Plain, root=root, storage_options=options), max_epochs=1)
    assert len(first.session.history) == 2
    second = train(make(model=Plain, root=root, storage_options=options), resume_latest=True)
    assert outcome(second) == expected() and len(first.session.history) == 4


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
