import errno
import json
import os
import pickle
import resource
import shutil
import signal
import stat
import sys
import tempfile
import zlib
from collections import Counter
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch

from trainlib import CheckpointError, SessionError
from trainlib.storage import local

from kit.callbacks import AtEpoch, AtStep, Scores
from kit.files import files_and_contents, flip, labels, saved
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


@cache
def expected(max_epochs=3):
    return outcome(unbroken(model=Plain, max_epochs=max_epochs))


def run(*callbacks, **options):
    return train(make(*callbacks, model=Plain), session_name="run", **options)


def rerun(**options):
    return train(make(model=Plain), session_name="run", resume_latest=True, **options)


def hidden():
    return [path.name for path in Path("chkpt/run").glob(".*") if path.name != ".lock"]


BUSY = {"max_epochs": 2, "chkpt_every_steps": 3, "keep_last": 1, "ema_decay": None}


def killed_at(moment):
    """Die just before the session's file operation of that number."""
    counter = count()

    def hook(event, args):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        writes = event == "open" and args[2] & os.O_CREAT
        if (changes or writes) and "chkpt" in str(args[0]) and next(counter) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    run(**BUSY)


@pytest.mark.slow
def test_a_kill_before_any_file_operation_loses_nothing_that_was_committed():
    whole, reached = outcome(unbroken(model=Plain, **BUSY)), 0
    for moment in count():
        if (code := in_child(killed_at, moment)) == 0:
            break
        assert code == -signal.SIGKILL
        steps = [json.loads((path / "manifest.json").read_text())["step"] for path in saved()]
        assert max(steps, default=0) >= reached, moment
        reached = max(steps, default=0)
        for path in saved():
            make(model=Plain).load_model(path)
        assert outcome(rerun(**BUSY)) == whole, moment
        assert hidden() == [], moment
        shutil.rmtree("chkpt")
    assert moment > 30 and reached == 8


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def killed_in_a_file(size):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    run(AtEpoch(2, lambda _: limit_files(size)))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 1000, 9000])
def test_a_kill_in_the_middle_of_a_file(size):
    assert in_child(killed_in_a_file, size) == -signal.SIGXFSZ
    assert labels() == ["epoch-1"] and hidden() == [".draft-000002-epoch-2"]
    assert outcome(rerun()) == expected()
    assert hidden() == []


def out_of_room(size, epoch):
    trainer = make(AtEpoch(epoch, lambda _: limit_files(size)), model=Plain)
    with pytest.raises(
        CheckpointError, match=rf"chkpt/run/00000{epoch}-epoch-{epoch}: File too large"
    ):
        train(trainer, session_name="run", monitor=[])
    assert len(saved()) == epoch - 1 and not any("draft" in name for name in hidden())
    limit_files(resource.RLIM_INFINITY)
    assert outcome(train(trainer, monitor=[]))[:3] == expected()[:3]
    assert labels()[-1] == "epoch-3"


@pytest.mark.slow
@pytest.mark.parametrize(("size", "epoch"), [(0, 2), (1000, 2), (9000, 2), (9000, 3)])
def test_a_real_write_error_names_the_path_and_the_next_call_saves(size, epoch):
    assert in_child(out_of_room, size, epoch) == 0


def without_permission(directory):
    os.chdir(directory)
    before = weights(run(max_epochs=1).estimator)
    make(model=Plain).load_model()  # Whatever is imported on first use, while that is allowed.
    for path in ("chkpt/run", "chkpt", "."):
        os.chmod(path, 0o555)
    if os.geteuid() == 0:  # Root may write anywhere.
        os.setuid(65534)
    trainer = make(model=Plain)
    with pytest.raises(SessionError, match=r"chkpt/run: Permission denied"):
        train(trainer, resume_latest=True)
    with pytest.raises(SessionError, match=r"chkpt/new: Permission denied"):
        train(trainer, session_name="new")
    trainer.load_model()
    assert weights(trainer.estimator) == before


@pytest.mark.slow
def test_without_permission_the_error_names_the_path_and_checkpoints_still_load():
    with tempfile.TemporaryDirectory() as directory:  # Only its owner may enter tmp_path.
        assert in_child(without_permission, directory) == 0


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("call", ["fsync", "rename", "mkdir"])
def test_a_failed_save_leaves_the_trainer_able_to_save(call):
    patch = pytest.MonkeyPatch()
    trainer = make(AtEpoch(2, lambda _: patch.setattr(os, call, full)), model=Plain)
    try:
        with pytest.raises(CheckpointError, match=r"000002-epoch-2: No space left"):
            train(trainer, session_name="run")
    finally:
        patch.undo()
    assert labels() == ["epoch-1"]
    trainer.save_model()
    assert outcome(rerun()) == expected()


def refusing(function, times):
    """As on Windows while a virus scanner has the file open: each target is refused `times`."""
    refusals = Counter()

    def rename(source, target):
        refusals[str(target)] += 1
        if refusals[str(target)] % (times + 1):
            raise PermissionError(errno.EACCES, "Access is denied")
        function(source, target)

    return rename


def test_a_rename_that_is_refused_once_is_tried_again(monkeypatch, caplog):
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name), 1))
    trainer = train(make(model=Plain), session_name="run", chkpt_every_steps=1)
    trainer.export("model.safetensors", named(data().batch([0])))
    assert labels() == ["epoch-1", "epoch-2", "step-11", "epoch-3"]
    assert outcome(trainer) == expected()
    assert Path("model.safetensors").exists()
    assert "cannot" not in caplog.text


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("remedy", ["rename", "save again"])
def test_a_checkpoint_that_cannot_be_renamed_at_all_is_kept(monkeypatch, remedy, background):
    monkeypatch.setattr(local, "_RENAME_PAUSES", [0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", refusing(os.rename, 99))
        with pytest.raises(CheckpointError, match="draft-000001-epoch-1 to 000001-epoch-1"):
            train(trainer := make(model=Plain, background=background), session_name="run")
    if remedy == "rename":
        Path("chkpt/run/.draft-000001-epoch-1").rename("chkpt/run/000001-epoch-1")
    else:
        trainer.save_model()
    # From the background, training has moved on, so the best epoch is saved beside the new state.
    assert len(labels()) == 1 + (background and remedy == "save again")
    assert outcome(rerun()) == expected()


def test_earlier_weights_load_while_the_disk_is_still_full(monkeypatch, caplog):
    fill = AtEpoch(2, lambda _: monkeypatch.setattr(os, "fsync", full))
    trainer = make(Scores(2, 1, 3), fill, model=Plain)
    with pytest.raises(CheckpointError):
        train(trainer, monitor="score")
    trainer.load_model(1)
    assert weights(trainer.estimator) == expected(1)[0]
    assert "epoch 2 is kept in memory only" in caplog.text
    trainer.load_model("best")
    assert weights(trainer.estimator) == expected(2)[0]


def test_a_save_is_flushed_then_committed_and_only_then_is_anything_deleted(monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    trainer = run(max_epochs=1, monitor=[])
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda a, b: (events.append(Path(b).name), rename(a, b)))
    train(trainer, max_epochs=3, keep_last=1, monitor=[])
    _, path = saved()  # The first call's last weights are spared.
    del events[: events.index("000002-epoch-2")]
    commit, deletion = events.index(path.name), events.index(".pruning-000002-epoch-2")
    assert {each.stat().st_ino for each in (path, *path.iterdir())} <= set(events[:commit])
    assert path.parent.stat().st_ino in events[commit:deletion]


def test_saving_needs_no_links_and_no_directory_fsync(monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: full() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd)
    )
    monkeypatch.setattr(os, "symlink", full)
    monkeypatch.setattr(os, "link", full)
    run(AtStep(6))
    assert outcome(rerun()) == expected()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("harm", [flip, truncate, Path.unlink])
@pytest.mark.parametrize("name", ["weights.pt", "ema.pt", "state.pt", "manifest.json"])
def test_a_damaged_checkpoint_is_set_aside_with_a_warning(harm, name, caplog):
    run(max_epochs=2)
    harm(saved()[-1] / name)
    assert outcome(resume(model=Plain)) == expected()
    assert f"000002-epoch-2/{name}" in caplog.text
    assert "falling back to 000001-epoch-1" in caplog.text
    assert len(list(Path("chkpt/run").glob("damaged-000002-epoch-2-*"))) == 1


def test_no_flipped_bit_of_a_manifest_or_of_the_weights_goes_unnoticed():
    trainer = run(Scores(0.5), max_epochs=1, monitor="score")  # A float's 17th digit may not count.
    for file in (saved()[0] / "manifest.json", saved()[0] / "weights.pt"):
        sound = file.read_bytes()
        for index in range(0, len(sound), 1 if file.suffix == ".json" else 7):
            file.write_bytes(sound[:index] + bytes([sound[index] ^ 1]) + sound[index + 1 :])
            with pytest.raises(CheckpointError):
                trainer.load_model(1)
        file.write_bytes(sound)


@pytest.mark.parametrize("name", ["state.pt", "manifest.json"])
@pytest.mark.parametrize("session", ["run", None])
def test_with_every_checkpoint_damaged_a_resume_raises(name, session):
    run()
    for path in saved():
        flip(path / name)
    with pytest.raises(CheckpointError, match=r"no checkpoint of .*run is sound"):
        resume(model=Plain, session_name=session)
    assert os.listdir("chkpt") == ["run"] and len(saved()) == 3


def test_a_fallback_never_goes_back_to_untrained_weights():
    trainer = make(model=Plain)
    trainer.save_model()
    name = train(trainer).session.name
    for path in saved(name)[1:]:
        flip(path / "state.pt")
    with pytest.raises(CheckpointError, match="is sound"):
        resume(model=Plain)
    assert len(saved(name)) == 4


def test_latest_falls_back_but_a_named_epoch_does_not(caplog):
    trainer = run()
    flip(saved()[-1] / "weights.pt")
    for wanted in (3, saved()[-1], saved()[-1] / "weights.pt"):
        with pytest.raises(CheckpointError, match="is damaged"):
            trainer.load_model(wanted)
    trainer.load_model("latest")
    assert weights(trainer.estimator) == expected(2)[0]
    assert "falling back" in caplog.text


@pytest.mark.parametrize("name", ["session.json", "history.jsonl"])
@pytest.mark.parametrize("text", ["", "{", "[1]", '{"identities": 3}'])
def test_a_resume_needs_only_the_checkpoints(name, text):
    run(max_epochs=2)
    Path("chkpt/run", name).write_text(text)
    assert outcome(resume(model=Plain)) == expected()
    assert json.loads(Path("chkpt/run/session.json").read_text())["state"] == "finished"


def rewrite(path, change):
    """Change a manifest, and sign it as docs/format.md says."""
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["crc32"]
    change(manifest)
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    (path / "manifest.json").write_text(
        json.dumps({**manifest, "crc32": zlib.crc32(text.encode())})
    )


SUMS = {"bytes": 0, "crc32": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["files"].update({"../weights.pt": SUMS}), "not a file in its own"),
        (lambda m: m["files"].update({"/weights.pt": SUMS}), "not a file in its own"),
        (lambda m: m["files"].update({"..": SUMS}), "not a file in its own"),
        (lambda m: m["files"].update({"weights.pt": None}), "no size and checksum"),
        (lambda m: m.update(files=[]), "does not list weights.pt"),
        (lambda m: m.update(format="1"), "no format number"),
        (lambda m: m.update(format=0), "no format number"),
        (lambda m: m.update(best={"val/loss": 3}), "'best'"),
        (lambda m: m.pop("identities"), "'identities' is missing"),
        (lambda m: m.update(padding=" " * 2**20), "larger than 1 MiB"),
    ],
)
def test_a_malformed_manifest_is_refused(change, message):
    run(max_epochs=1)
    rewrite(saved()[0], change)
    with pytest.raises(CheckpointError, match=message):
        make(model=Plain).load_model(1)
    with pytest.raises(CheckpointError, match=message):
        rerun()


def test_a_manifest_nested_too_deep_or_a_link_outside_is_refused():
    trainer = run(max_epochs=2)
    (saved()[0] / "manifest.json").write_text("[" * 100_000)
    shutil.move(saved()[1] / "weights.pt", "outside.pt")
    (saved()[1] / "weights.pt").symlink_to(Path("outside.pt").absolute())
    with pytest.raises(CheckpointError, match="not a sound manifest"):
        trainer.load_model(1)
    with pytest.raises(CheckpointError, match="link out of its directory"):
        trainer.load_model(2)


def test_a_newer_format_is_refused_and_not_passed_over():
    run()
    rewrite(saved()[-1], lambda manifest: manifest.update(format=3))
    with pytest.raises(CheckpointError, match="has format 3, and this trainlib reads up to 2"):
        resume(model=Plain)
    assert len(saved()) == 3


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_loading_runs_no_code():
    run(max_epochs=1)
    file = saved()[0] / "state.pt"
    torch.save(MakesADirectory(), file, pickle_module=pickle)
    sums = {"bytes": file.stat().st_size, "crc32": zlib.crc32(file.read_bytes())}
    rewrite(saved()[0], lambda manifest: manifest["files"].update({"state.pt": sums}))
    for load in (rerun, lambda: make().load_model(file)):
        with pytest.raises(CheckpointError, match="plain tensors and data"):
            load()
    assert not Path("made").exists()


def test_another_architecture_is_refused_with_both_shapes_and_nothing_is_loaded():
    train(make(), session_name="run", max_epochs=1)
    other = make(model=lambda: Net(width=5))
    before = weights(other.estimator)
    for load in (other.load_model, lambda: train(other, session_name="run", resume_latest=True)):
        with pytest.raises(
            CheckpointError, match=r"body.0.weight is \(6, 4\) there and \(5, 4\) here"
        ):
            load()
    assert weights(other.estimator) == before
    with pytest.raises(CheckpointError, match=r"it lacks 'net.0.bias'.*it also has '_extra_state'"):
        make(model=Plain).load_model()


def test_a_buffer_that_does_not_fit_leaves_the_weights_alone():
    first, second = make(model=Plain), make(model=Plain, init=1)
    first.estimator.register_buffer("table", torch.ones(3))
    second.estimator.register_buffer("table", torch.ones(4))
    before = weights(second.estimator)
    with pytest.raises(CheckpointError, match="table"):
        second.load_model(first.save_model())
    assert weights(second.estimator) == before


def test_pruning_keeps_the_last_epochs_each_best_and_the_users_files():
    trainer = make(Scores(5, 1, 5, 5, 5, 5), model=Plain)
    options = {"session_name": "run", "keep_last": 2, "monitor": ["score", "step"]}
    train(trainer, **options)
    trainer.save_model()
    own = [Path("chkpt/run/notes.txt"), Path("chkpt/run/.draft-mine"), saved()[2] / "plot.png"]
    for path in own:
        path.write_text("mine")
    train(trainer, **options, max_epochs=None, max_steps=22)
    train(trainer, **options, max_epochs=6)
    assert labels() == [
        "epoch-1",
        "epoch-2",
        "epoch-3",
        "manual-3",
        "epoch-5",
        "partial-6",
        "epoch-6",
    ]
    assert (
        sum(path.is_file() and path.read_bytes() == b"mine" for path in Path("chkpt").rglob("*"))
        == 3
    )
    with pytest.raises(
        CheckpointError, match=r"epoch 4 .* pruned; the saved epochs are 1, 2, 3, 5, 6"
    ):
        trainer.load_model(4)


def test_pruning_does_not_follow_a_link_into_another_session():
    run(max_epochs=2, monitor=[])
    os.mkdir("chkpt/branch")
    for path in saved():
        Path("chkpt/branch", path.name).symlink_to(path.absolute())
    before = sorted(Path("chkpt/run").rglob("*"))
    resume(model=Plain, session_name="branch", max_epochs=5, keep_last=3, monitor=[])
    assert labels("branch") == ["epoch-3", "epoch-4", "epoch-5"]
    assert sorted(Path("chkpt/run").rglob("*")) == before


def test_a_checkpoint_within_an_epoch_is_kept_only_among_the_newest_two():
    run(chkpt_every_steps=1)
    assert labels() == ["epoch-1", "epoch-2", "step-11", "epoch-3"]


def test_the_best_and_the_last_epoch_are_saved_whatever_the_interval():
    run(Scores(2, 1, 3, 3, 3), max_epochs=5, chkpt_every=None, monitor="score")
    assert labels() == ["epoch-1", "epoch-2", "epoch-5"]


@pytest.mark.parametrize("next_write", ["train", "save_model"])
def test_loading_writes_nothing_and_the_next_write_saves_what_an_error_left(next_write):
    def fail(trainer):
        raise ZeroDivisionError

    trainer = make(Scores(2, 1, 3), AtEpoch(2, fail), model=Plain)
    with pytest.raises(ZeroDivisionError):
        train(trainer, session_name="run", monitor="score")
    before = files_and_contents()
    for which, epoch in ((1, 1), ("latest", 2), (1, 1), ("best", 2), (1, 1)):
        trainer.load_model(which)
        assert weights(trainer.estimator) == expected(epoch)[0]
    assert files_and_contents() == before

    train(trainer, monitor="score") if next_write == "train" else trainer.save_model()
    (other := make(model=Plain)).load_model(2, session="run")
    assert weights(other.estimator) == expected(2)[0]
