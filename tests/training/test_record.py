"""What a session records of each call, and how the `trainlib` command reads and prunes it."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainlib import ArrayDataset, Monitor, Session, SessionError, Supervised, Trainer
from trainlib.callbacks import console
from trainlib.checkpoint import writer
from trainlib.cli import main

from kit.callbacks import AtStep, Scores, hooks
from kit.files import files_and_contents
from kit.trainers import quiet

X = torch.randn(80, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)
DATA, TEST = ArrayDataset(X[:60], Y[:60]), ArrayDataset(X[60:], Y[60:])


def new(optimizer=None, loss=F.mse_loss, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    metrics = {"closeness": lambda out, y: -(out - y).abs().mean()}
    estimator = Supervised(model, loss, optimizer=optimizer, metrics=metrics)
    return quiet(estimator, **{"chkpt_dir": "chkpt", "seed": 0, **settings})


def run(name, trainer=None, data=DATA, **options):
    trainer = trainer or new()
    trainer.train(data, session_name=name, **{"max_epochs": 3, "lr": 0.01, **options})
    return trainer


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(arguments) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return call


def test_every_call_is_kept_across_resumes():
    run("a", run("a"), max_epochs=4, lr=0.001)
    run("a", new(partial(torch.optim.AdamW, weight_decay=0.3)), max_epochs=6, resume_latest=True)
    info = Session.open("chkpt/a").info
    calls = [(c["epoch"], c["options"]["lr"], c["optimizers"][0]["class"]) for c in info["calls"]]
    assert calls == [(0, 0.01, "Adam"), (3, 0.001, "Adam"), (4, 0.01, "AdamW")]
    assert info["optimizers"][0]["groups"][0]["weight_decay"] == 0.3
    assert info["packages"]["torch"] == torch.__version__ and info["parent"] is None


SCRIPT = """
import torch, trainlib
estimator = trainlib.Supervised(torch.nn.Linear(1, 1), torch.nn.MSELoss())
data = trainlib.ArrayDataset(torch.rand(20, 1), torch.rand(20, 1))
trainlib.Trainer(estimator, "cpu", tblog_dir=None).train(data, max_epochs=1, session_name="a")
"""


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.mark.slow
def test_a_script_records_its_command_and_commit_and_no_secret():
    Path("code").mkdir()
    Path("code/train.py").write_text(SCRIPT)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git("-C", "code", *arguments)
    secrets = ["--api-key", "hunter2a", "db.password=hunter2b", "ftp://me:hunter2c@host/x"]
    secrets += ["--json", '{"steps": "many", "api_key": "hunter2e"}']
    command = [sys.executable, "code/train.py", "--note", "two words", *secrets, "hunter2d"]
    subprocess.run(command, env=os.environ | {"HF_TOKEN": "hunter2d"}, check=True)
    info = Session.open("chkpt/a").info
    assert info["command"].startswith("python code/train.py --note 'two words' --api-key '***'")
    assert info["git"] == {"commit": git("-C", "code", "rev-parse", "HEAD"), "dirty": False}
    assert not any(b"hunter2" in each for each in files_and_contents().values() if each)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("-p hunter2 -k hunter2 --model resnet", "-p *** -k *** --model resnet"),
        ("-phunter -tHunter2 -k=hunter2 -vk hunter2", "-p*** -t*** -k=*** -vk ***"),
        ("-p 123456 -pw 123456 -p 0.1", "-p *** -p*** *** -p 0.1"),
        ("-b 64 -j4 -lr 1e-3 -d -1 -c a.yaml", "-b 64 -j4 -lr 1e-3 -d -1 -c a.yaml"),
        ("-v --seed 3 -q -n 2 train", "-v --seed 3 -q -n 2 train"),
    ],
)
def test_a_short_options_value_is_kept_only_as_a_number_or_a_path(given, stored, monkeypatch):
    Path("a.yaml").touch()
    monkeypatch.setattr(sys, "argv", ["train.py", *given.split()])
    assert run("a").session.info["command"].replace("'", "").endswith(f" {stored}")


def test_a_notebook_records_changes_to_tracked_files():
    assert run("outside").session.info["git"] is None
    Path("model.py").write_text("")
    for arguments in (["init", "-q"], ["add", "model.py"], ["commit", "-qm", "First"]):
        git(*arguments)
    assert run("clean").session.info["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    Path("model.py").write_text("width = 2")
    assert run("dirty").session.info["git"]["dirty"] is True


def test_nothing_is_recorded_that_was_not_in_force():
    loader = DataLoader(TensorDataset(X, Y), batch_size=16)
    options = run("a", new("SGD"), loader).session.info["options"]
    assert options["batch_size"] == 16
    assert options["eps"] is options["val_frac"] is options["stop_after_epochs"] is None
    assert run("b", data=[(X, Y)]).session.info["options"]["batch_size"] is None


def test_compare_tells_optimizers_and_loaders_apart_with_no_config(command, monkeypatch):
    optimizers = {
        "sgd": "SGD",
        "light": "AdamW",
        "heavy": partial(torch.optim.AdamW, weight_decay=1),
    }
    losses = {}
    for (name, optimizer), size in zip(optimizers.items(), (8, 8, 16), strict=True):
        trainer = run(name, new(optimizer), DataLoader(DATA, size), val_data=TEST)
        losses[name] = min(trainer.history["val/loss"][1:])
    found = {each["name"]: each["options"] for each in command("compare", "--json")}
    assert found["heavy"] == {"batch_size": 16, "optimizer": "AdamW", "optimizer.weight_decay": 1}
    assert found["sgd"] == {"batch_size": 8, "optimizer": "SGD", "optimizer.weight_decay": 0}
    monkeypatch.setenv("COLUMNS", "50")
    lines = command("compare").splitlines()
    assert [line.split()[0] for line in lines[1:4]] == sorted(losses, key=losses.get)
    assert max(map(len, lines)) <= 50 and "AdamW" in "".join(lines)
    assert [each["name"] for each in command("compare", "--top", "1", "--json")] == [
        min(losses, key=losses.get)
    ]


def test_labelled_scores_go_to_the_session_of_the_weights(command):
    wanted = {"a": run("a").evaluate(TEST, label="test")}
    run("b", lr=0.1)
    other = run("c")
    other.load_model(2, session="b")
    wanted["b"] = other.evaluate(TEST, label="test")
    scores = Session.open("chkpt/b").info["scores"]["test"]
    assert (scores["epoch"], scores["values"]) == (2, wanted["b"])
    run("a", max_epochs=4, resume_latest=True)
    assert Session.open("chkpt/a").info["scores"]["test"]["epoch"] == 3
    listed = command("ls", "--metric", "test/loss", "--sort", "score", "--json")
    assert [each["name"] for each in listed] == [
        *sorted(wanted, key=lambda k: wanted[k]["loss"]),
        "c",
    ]
    assert f"{wanted['b']['closeness']:.4g}" in command("compare")
    assert "test/loss" in command("show", "a")
    assert "--mode" in command("ls", "-m", "closeness", status=2)
    assert "val/closeness" in command("ls", "-m", "closeness", "--mode", "max")


def test_a_label_needs_weights_from_a_session():
    with pytest.raises(SessionError, match="from none on disk"):
        new().evaluate(TEST, label="test")
    trainer = run("a", restore_best="always")
    for label in ("val", "a/b"):
        with pytest.raises(ValueError, match="label"):
            trainer.evaluate(TEST, label=label)
    trainer.estimator.load_state_dict(state := new().estimator.state_dict())
    with pytest.raises(SessionError, match="has changed the weights"):
        trainer.evaluate(TEST, label="changed")
    trainer.save_model()
    trainer.evaluate(TEST, label="changed")
    assert trainer.session.info["scores"]["changed"]["epoch"] is None
    torch.save(state, "other.pt")
    trainer.load_model("other.pt")
    with pytest.raises(SessionError, match="from none on disk"):
        trainer.evaluate(TEST, label="test")


def test_ls_ranks_only_scores_that_can_be_compared(command):
    run("slow", lr=0.001)
    run("fast", new(loss=nn.MSELoss()), lr=0.1)
    run("other data", data=ArrayDataset(X, Y / 1000))
    run("other loss", new(loss=F.l1_loss))
    places = {each["name"]: (each["group"], each["rank"]) for each in command("ls", "--json")}
    assert places == {"fast": (1, 1), "slow": (1, 2), "other data": (2, 1), "other loss": (3, 1)}
    assert "ranked on its own" in command("ls")
    assert "group" not in command("ls", "slow", "fast")


def test_a_score_is_credited_to_the_call_that_made_it(command):
    staged = run("staged", run("staged", lr=0.1), lr=50, max_epochs=5)
    fork = run("fork", start_from=("staged", 3), lr=40, max_epochs=5)
    assert staged.best_epoch == fork.best_epoch <= 3
    found = {each["name"]: each for each in command("compare", "--json")}
    assert (found["staged"]["options"]["lr"], found["fork"]["options"]["lr"]) == (0.1, 40)
    assert found["fork"]["score"]["value"] == min(fork.history["val/loss"][4:])
    rows = [line.split()[:4] for line in command("show", "staged").splitlines()]
    assert ["1", "0", "0", "0.1"] in rows and ["2", "3", "3", "50"] in rows


def test_models_that_differ_with_no_config_are_told_apart(command):
    for name, rate in {"a": 0.1, "b": 0.5}.items():
        trainer = new()
        trainer.estimator.model.insert(1, nn.Dropout(rate))
        run(name, trainer)
    a, b = (each["options"] for each in command("compare", "--json"))
    assert list(a) == ["model"] and a != b and "config=" in command("compare")


def aged(name, days):
    file = Path("chkpt", name, "session.json")
    time = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"time": time}))


def bytes_in(name):
    return sum(file.stat().st_size for file in Path("chkpt", name).glob("0*/*"))


def test_ls_has_dates_and_sizes(command):
    run("old"), run("new")
    aged("old", 10)
    (listed,) = command("ls", "--since", "1w", "--json")
    assert (listed["name"], listed["bytes"]) == ("new", bytes_in("new"))
    assert len(command("ls", "--since", "2001-01-01", "--json")) == 2
    assert f"{datetime.now() - timedelta(days=10):%Y-%m-%d}" in command("ls")
    with pytest.raises(SystemExit):
        main(["ls", "--since", "01/02/2024"])


def kinds(name):
    return [path.name.partition("-")[2] for path in sorted(Path("chkpt", name).glob("0*"))]


def test_prune_lists_first_and_leaves_a_session_that_resumes(command):
    def script(name, last=7):
        trainer = new(callbacks=[AtStep(1, Trainer.save_model)])
        run(name, trainer, resume_latest=True, lr=0.1)
        return run(name, trainer, max_epochs=last, lr=5.0, resume_latest=True)

    best = script("old").best_epoch
    script("new")
    aged("old", 40)
    before, size = files_and_contents(), bytes_in("old")
    (plan,) = command("prune", "--older-than", "30d", "--json")
    assert "add --yes" in command("prune") and files_and_contents() == before
    command("prune", "--older-than", "30d", "--yes")
    assert set(kinds("old")) == {"manual-0", f"epoch-{best}", "epoch-3", "epoch-7"}
    assert plan["bytes"] == size - bytes_in("old") and len(kinds("new")) == 8
    assert script("old", 8).history["val/loss"] == script("new", 8).history["val/loss"]
    command("prune", "new", "--keep", "best", "--yes")
    assert kinds("new") == ["manual-0", f"epoch-{best}"]
    command("verify")


def test_a_script_that_loads_its_best_between_stages_survives_keep_latest(command):
    options = {"monitor": Monitor("score", "min"), "resume_latest": True}

    def script():
        trainer = run("a", new(callbacks=[Scores(3, 1, 2, 2, 2, 2)]), max_epochs=4, **options)
        trainer.load_model("best")
        return run("a", trainer, max_epochs=6, **options)

    wanted = script()
    assert wanted.best_epoch not in (4, 6)
    command("prune", "--keep", "latest", "--yes")
    assert script().history == wanted.history


def test_prune_leaves_a_running_session_alone(command):
    said = []
    run("a", new(callbacks=[AtStep(3, lambda _: said.append(command("prune", "--yes")))]))
    assert "a is running" in said[0] and len(kinds("a")) == 3


def test_a_long_epoch_shows_that_it_lives(command, monkeypatch, capsys):
    now, steps = [0.0], []

    def tick(trainer, values):
        now[0] += 25
        steps.append(command_step())

    def command_step():
        return Session.open("chkpt/a").info["step"]

    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(writer, "monotonic", lambda: now[0])
    run("a", new(verbose=True, callbacks=[hooks(on_step_end=tick)]), batch_size=6, max_epochs=1)
    lines = [line.split()[:5] for line in capsys.readouterr().out.splitlines() if "/9" in line]
    assert lines == [["epoch", "1/1", "step", f"{step}/9", "loss"] for step in (4, 7)]
    assert steps == list(range(9))
    shown = []
    show = AtStep(5, lambda _: shown.append(command("show", "b", "--json")["step"]))
    run("b", new(callbacks=[hooks(on_step_end=tick), show]), batch_size=6, max_epochs=1)
    assert shown == [4]


def test_each_groups_rate_is_logged():
    def optimizer(parameters, lr):
        first, *others = parameters
        groups = [{"params": others}, {"params": [first], "lr": lr / 10, "name": "backbone"}]
        return torch.optim.SGD(groups, lr)

    points = []
    trainer = new(optimizer, callbacks=[hooks(on_step_log=lambda _, point: points.append(point))])
    row = run("a", trainer, log_every_steps=1).history[-1]
    rates = {name: value for name, value in row.items() if "lr" in name}
    assert rates == {"train/lr": 0.01, "train/lr/0": 0.01, "train/lr/backbone": 0.001}
    assert points[0]["step/lr/backbone"] == 0.001
