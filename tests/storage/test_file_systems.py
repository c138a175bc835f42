"""Sessions on network file systems and mounts, and beside other processes."""

import errno
import io
import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from trainlib import CheckpointError, SessionError
from trainlib.storage import lock

from kit.callbacks import AtEpoch, Scores
from kit.files import files_and_contents, labels, saved
from kit.processes import in_child
from kit.resumable_runs import Plain, data, make, named, outcome, resume, train, unbroken, weights


@cache
def expected(max_epochs=3):
    return outcome(unbroken(model=Plain, max_epochs=max_epochs))


def run(*callbacks, **options):
    return train(make(*callbacks, model=Plain), session_name="run", **options)


@contextmanager
def before_each_read(hook):
    """`hook` is called with each path in chkpt/ that is about to be looked at, listed or read."""
    is_inside = False

    def watched(function):
        def call(path, *args, **kwargs):
            nonlocal is_inside
            is_write = args and isinstance(args[0], str) and args[0][0] != "r"
            if "chkpt" in str(path) and not is_write and not is_inside:
                is_inside = True
                try:
                    hook(str(path))
                finally:
                    is_inside = False
            return function(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "stat"), (os, "scandir"), (os, "listdir"), (io, "open")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        patch.setattr("builtins.open", io.open)
        yield


def test_no_failed_read_of_a_resume_is_taken_for_damage_or_absence(caplog):
    run(max_epochs=2)
    before = files_and_contents()
    errors = 0
    for moment in count():
        reads, code = count(), (errno.ESTALE, errno.EIO)[moment % 2]

        def fail(path, reads=reads, moment=moment, code=code):
            if next(reads) == moment:
                raise OSError(code, os.strerror(code), path)

        try:
            with before_each_read(fail):
                assert outcome(resume(model=Plain, max_epochs=2)) == expected(2)
        except (CheckpointError, SessionError) as error:
            assert os.strerror(code) in str(error)
            errors += 1
        assert files_and_contents() == before and "falling back" not in caplog.text, moment
        if next(reads) <= moment:
            break
    assert errors > 20


@pytest.mark.parametrize("which", ["latest", "best"])
def test_load_model_looks_again_whenever_its_checkpoint_is_pruned(which, caplog):
    run(Scores(2, 1), max_epochs=2, monitor="score")
    reader, (first, second) = make(model=Plain, init=99), saved()
    second.rename("unsaved")
    for moment in count():
        reads = count()

        def save_and_prune(path, reads=reads, moment=moment):
            if next(reads) == moment:
                Path("unsaved").rename(second)
                first.rename("pruned")

        with before_each_read(save_and_prune):
            reader.load_model(which, session="run")
        assert weights(reader.estimator) in (expected(1)[0], expected(2)[0])
        if first.exists():
            break
        Path("pruned").rename(first)
        second.rename("unsaved")
    assert moment > 5 and not caplog.text


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOSYS, errno.EPERM])
def test_a_mount_that_cannot_rename_a_directory_is_refused_before_training(monkeypatch, code):
    """gcsfuse gives the first for one that is not empty, and Mountpoint the others."""
    rename = os.rename

    def files_only(source, target):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(code, os.strerror(code))
        rename(source, target)

    monkeypatch.setattr(os, "rename", files_only)
    trainer = make(model=Plain)
    with pytest.raises(SessionError, match=r"cannot rename a directory.*gs:// or s3://"):
        train(trainer)
    assert trainer.step == 0 and os.listdir("chkpt") == []


HOLDER = """
import os, sys
descriptor = os.open("chkpt/run/.lock", os.O_RDWR)
os.lockf(descriptor, os.F_TLOCK, 0)
os.write(descriptor, b"of-another-machine")
print(flush=True)
sys.stdin.read()
"""


def test_a_lock_that_a_crashed_machine_still_holds_is_waited_for(monkeypatch, caplog):
    run(max_epochs=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(lock, "SECONDS_FOR_MACHINE", 0.2)
            with pytest.raises(SessionError, match="being written by another trainer"):
                resume(model=Plain)
        caplog.set_level("INFO", "trainlib")
        caplog.handler.addFilter(lambda record: holder.stdin.close() or True)
        try:
            trainer = resume(model=Plain)
        finally:
            caplog.handler.filters.pop()
    assert outcome(trainer) == expected() and "waiting up to 100 s" in caplog.messages[0]


def on_another_node():
    os.lockf = lambda *_: None  # With Lustre's localflock, no node sees another's locks.
    resume(model=Plain, session_name="run")


def test_where_locks_hold_within_one_machine_the_earlier_writer_stops():
    theirs = {}

    def second_job(trainer):
        assert in_child(on_another_node) == 0
        theirs.update(files_and_contents())

    trainer = make(AtEpoch(2, second_job), model=Plain, background=False)
    with pytest.raises(SessionError, match="another trainer has taken over"):
        train(trainer, session_name="run", keep_last=1)
    assert files_and_contents() == theirs and labels() == ["epoch-1", "epoch-2", "epoch-3"]


def test_a_failed_lock_is_not_taken_for_a_file_system_without_locks(monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "lockf", fail)
    with pytest.raises(SessionError, match="Input/output error"):
        run()


def test_the_next_writer_removes_probes():
    run(max_epochs=1)
    Path("chkpt/run/.probe-0123abcd").touch()
    Path("chkpt/run/.probe-4567cdef").mkdir()
    Path("chkpt/run/.probe-4567cdef/manifest.json").touch()
    Path("chkpt/run/.probe-mine").touch()
    resume(model=Plain)
    assert [path.name for path in Path("chkpt/run").glob(".probe*")] == [".probe-mine"]


def export():
    make(model=Plain, root=None).export("model.safetensors", named(data().batch([0])))


def killed_in_an_export():
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    export()


def test_an_export_has_the_usual_mode_and_clears_away_one_that_was_killed():
    assert in_child(killed_in_an_export) == -signal.SIGKILL and len(os.listdir()) == 1
    before = os.umask(0o027)
    try:
        export()
    finally:
        os.umask(before)
    assert os.listdir() == ["model.safetensors"]
    assert stat.S_IMODE(os.stat("model.safetensors").st_mode) == 0o640
