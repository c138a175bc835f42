"""Drivers other than s3fs, through stand-ins that answer as their sources say."""

import os
import random
import signal
import sys
import threading
from itertools import count
from types import ModuleType

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from trainlib import CheckpointError, Session, SessionError
from trainlib.storage import connection, paths

from kit.processes import free_port
from kit.resumable_runs import Plain, make, outcome, train, unbroken


class GenerationMismatchError(OSError):
    pass


@pytest.fixture
def store(tmp_path):
    generations, numbers = {}, count(1)

    class Store(MemoryFileSystem):
        """With the generations and conditional writes of gcsfs. `before` is given each path."""

        protocol = ("standin", "gcs")
        url = f"standin://{tmp_path.name}"
        before = staticmethod(lambda path: None)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("standin://"))

        def info(self, path, **kwargs):
            self.before(path)
            return {**super().info(path, **kwargs), "generation": generations.get(path)}

        def pipe_file(self, path, value, mode="overwrite", if_generation_match=None):
            self.before(path if if_generation_match is None else f"{path}?conditional")
            if if_generation_match and str(if_generation_match) != generations.get(path):
                raise GenerationMismatchError(path)
            super().pipe_file(path, value, mode)
            generations[path] = str(next(numbers))

    fsspec.register_implementation("standin", Store, clobber=True)
    return Store


def test_the_403_of_gcs_is_raised_at_once(store, caplog):
    def forbid(path):
        raise OSError(f"Forbidden: {path}\nThe account does not have storage.objects.create access")

    store.before = staticmethod(forbid)
    with pytest.raises(SessionError, match=r"cannot use standin://.*Forbidden"):
        train(make(model=Plain, root=store.url), session_name="run")
    assert "trying again" not in caplog.text


def test_a_renewal_on_gcs_does_not_overwrite_a_takeover(store):
    def take_over(path):
        if path.endswith(".lock?conditional"):
            store().pipe_file(path.partition("?")[0], b'{"token": "theirs"}')

    store.before = staticmethod(take_over)
    with pytest.raises(SessionError, match="another trainer has taken over"):
        train(make(model=Plain, root=store.url), session_name="run")
    assert b"theirs" in store().cat_file(f"{store.url}/run/.lock")


def test_an_outage_that_the_driver_passes_on_is_waited_out(store, caplog):
    failures = [ConnectionError("the line is down")] * 2

    def fail(path):
        if path.endswith("000002-epoch-2/manifest.json") and failures:
            raise failures.pop()

    store.before = staticmethod(fail)
    trainer = train(make(model=Plain, root=store.url))
    assert outcome(trainer) == outcome(unbroken(model=Plain)) and trainer.checkpoint_path(2)
    assert caplog.text.count("(the line is down); trying again for up to 120 s") == 1


def test_a_driver_that_blocks_is_left_at_the_deadline_or_at_ctrl_c(store, monkeypatch):
    may_end = threading.Event()

    def interrupt_and_block(path):
        os.kill(os.getpid(), signal.SIGINT)
        may_end.wait()

    try:
        store.before = staticmethod(interrupt_and_block)
        with pytest.raises(KeyboardInterrupt):
            Session.open(f"{store.url}/run")
        store.before = staticmethod(lambda path: may_end.wait())
        monkeypatch.setattr(paths, "RETRY_SECONDS", 0.2)
        monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.2)
        with pytest.raises(CheckpointError, match="the store does not answer"):
            Session.open(f"{store.url}/run")
    finally:
        may_end.set()


def test_the_pauses_of_gcsfs_are_not_drawn_from_the_global_generator(store, monkeypatch):
    retry = ModuleType("gcsfs.retry")
    retry.random, pauses = random, []
    monkeypatch.setitem(sys.modules, retry.__name__, retry)
    store.before = staticmethod(lambda path: pauses.append(retry.random.random()))
    before = random.getstate()
    with pytest.raises(SessionError, match="no session"):
        Session.open(f"{store.url}/run")
    assert pauses and random.getstate() == before


@pytest.mark.parametrize("place", ["root", "logs"])
def test_a_hugging_face_repository_is_refused_before_any_request(place, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(connection, "_start", lambda *_: pytest.fail("it made a request"))
    options = {"endpoint": f"http://127.0.0.1:{free_port()}", "token": False}
    trainer = make(model=Plain, storage_options=options, **{place: "hf://someone/model"})
    with pytest.raises(SessionError, match="in an hf:// repository each write is a commit"):
        train(trainer)
    assert trainer.step == 0
