import cProfile
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas
import pytest
import torch

from trainlib import ArrayDataset, Callback, Study, Supervised
from trainlib.cli import main

from kit.callbacks import AtStep, Crash, crash
from kit.files import files_and_contents, flip
from kit.processes import in_child
from kit.reported_runs import make, train


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(arguments) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def runs():
    return {"a": train(session_name="a"), "b": train(session_name="b", lr=0.1, max_epochs=4)}


def test_ls_gives_state_epochs_and_best(runs, command):
    with pytest.raises(Crash):
        train(make(AtStep(6, crash)), session_name="c")
    listed = command("ls", "--json")
    assert [(s["name"], s["state"], s["epoch"]) for s in listed] == [
        ("a", "finished", 3),
        ("b", "finished", 4),
        ("c", "failed", 1),
    ]
    best = min(runs["a"].history["val/loss"][1:])
    assert listed[0]["best"]["val/loss"]["value"] == best
    assert command("ls", "--sort", "name").splitlines()[1].split()[:6] == (
        ["a", "finished", "3", "12", "val/loss", f"{best:.4g}"]
    )
    assert command("ls", "chkpt") == command("ls", "-d", "chkpt") == command("ls")


def test_show_gives_options_history_and_checkpoints(runs, command):
    shown = command("show", "b", "--json")
    assert (shown["options"]["lr"], shown["seed"], shown["device"]) == (0.1, 1, "cpu")
    assert shown["history"] == list(runs["b"].history)
    assert [each["resumable"] for each in shown["checkpoints"]] == [True] * 4
    text = command("show", "chkpt/b", "-m", "accuracy")
    assert "val/accuracy" in text and "train/loss" not in text
    assert shown["checkpoints"][-1]["name"] in text


def test_the_history_reads_into_pandas(runs):
    frame = pandas.read_json("chkpt/a/history.jsonl", lines=True, precise_float=True)
    pandas.testing.assert_frame_equal(frame, pandas.DataFrame(runs["a"].history), check_dtype=False)


def test_compare_gives_only_what_differs(runs, command):
    a, b = command("compare", "a", "b", "--json")
    assert (a["options"], b["options"]) == (
        {"lr": 0.01, "max_epochs": 3},
        {"lr": 0.1, "max_epochs": 4},
    )
    assert b["scores"]["val/accuracy"] == runs["b"].history[runs["b"].best_epoch]["val/accuracy"]
    head, *rows = map(str.split, command("compare").splitlines()[:3])
    assert {row[0]: row[head.index("lr")] for row in rows} == {"a": "0.01", "b": "0.1"}
    assert "batch_size" not in head


def test_compare_ranks_a_studys_points(command, monkeypatch):
    def build():
        return Supervised(torch.nn.Linear(1, 1), torch.nn.MSELoss())

    x = torch.linspace(-1, 1, 40)[:, None]
    rates = [0.001, 0.1, 0.01]
    study = Study(build, grid={"lr": rates}, name="s", tblog_dir=None, verbose=False)
    study.train(ArrayDataset(x, 3 * x), max_epochs=3)
    monkeypatch.setenv("COLUMNS", "24")
    lines = command("compare", "s", "--top", "2").splitlines()
    best = sorted(study.summary(), key=lambda row: row["val/loss"])[:2]
    rows = [[str(at), f"{row['val/loss']:.4g}", str(row["lr"])] for at, row in enumerate(best, 1)]
    assert [line.split()[:3] for line in lines] == [["#", "val/loss", "lr"], *rows]
    assert max(map(len, lines)) <= 24
    assert [each["lr"] for each in command("compare", "s", "--json")] == rates


def test_plot_writes_a_picture_and_no_command_changes_a_session(runs, command):
    before = files_and_contents()
    for arguments in (["ls"], ["show", "a"], ["compare"], ["verify"], ["plot", "-o", "c.png"]):
        command(*arguments)
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")
    assert files_and_contents() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("*-epoch-1/weights.pt", flip),
        ("*-epoch-1/weights.pt", Path.unlink),
        ("*-epoch-2/state.pt", flip),
        ("*-epoch-3/state.pt", Path.unlink),
        ("*-epoch-3/manifest.json", flip),
        ("session.json", lambda path: path.write_text("{")),
        ("session.json", lambda path: path.write_text('{"options": 3}')),
        ("history.jsonl", lambda path: path.write_text("[1]\n")),
        ("history.jsonl", lambda path: path.write_text('{"val/loss": 1}\n')),
    ],
)
def test_damage_is_found_and_hides_nothing_else(runs, command, pattern, harm):
    (path,) = Path("chkpt/a").glob(pattern)
    harm(path)
    a, b = command("verify", "--json", status=1)
    assert path.name in a["faults"][0] and b["faults"] == []
    assert "b: sound" in command("verify", "b")
    assert command("ls", "--json")[1]["state"] == "finished"
    assert f"{min(runs['b'].history['val/loss']):.4g}" in command("compare")
    assert "checkpoint" in command("show", "a")
    assert "b" in command("plot", "--json")["sessions"]


@pytest.mark.parametrize("name", ["verify", "show", "ls"])
def test_the_work_is_linear_in_the_epochs(command, name):
    trainer, calls = make(tblog_dir=None), []
    for epochs in (10, 40):
        train(trainer, max_epochs=epochs, batch_size=64, stop_after_epochs=None)
        command(name)  # Imports and caches are not counted.
        with cProfile.Profile() as profile:
            command(name)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] < 4 * calls[0]


@pytest.mark.slow
def test_a_running_session_is_read_and_keeps_its_lock(command):
    seen = []

    class Look(Callback):
        def on_step_end(self, trainer, values):
            if trainer.step == 14:
                seen.extend(command("ls", "--json"))
                command("verify")
                script = Path(sysconfig.get_path("scripts"), "trainlib")
                seen.extend(json.loads(subprocess.check_output([script, "ls", "--json"])))

    train(make(Look()), max_epochs=5, keep_last=1)
    assert [(each["state"], each["epoch"]) for each in seen] == [("running", 3)] * 2


def die_in_step_10():
    train(make(AtStep(10, lambda _: os._exit(9))))


@pytest.mark.slow
def test_a_killed_run_is_not_listed_as_running(command):
    assert in_child(die_in_step_10) == 9
    assert [(each["state"], each["epoch"]) for each in command("ls", "--json")] == [("killed", 2)]


def test_text_from_a_record_cannot_drive_the_terminal(runs, command):
    record = Path("chkpt/a/session.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "state": "\x1b[2J"}))
    for arguments in (["ls"], ["show", "a"], ["compare"]):
        assert r"\x1b[2J" in command(*arguments)


def test_mistakes_get_one_line(command):
    assert "no directory chkpt" in command("ls", status=2)
    train(session_name="baseline")
    train(session_name="wider")
    assert "did you mean 'baseline'" in command("show", "basline", status=2)
    assert "name one session of 2" in command("show", status=2)
    assert "did you mean 'loss'" in command("plot", "-m", "los", status=2)
    Path("empty").mkdir()
    assert "no session in empty" in command("verify", "empty", status=2)


@pytest.mark.slow
def test_the_module_runs_as_a_command():
    done = subprocess.run([sys.executable, "-m", "trainlib", "ls"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("trainlib ls: there is no directory chkpt")
