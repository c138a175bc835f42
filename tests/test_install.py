"""The package installs and trains outside the checkout. Dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kit.extras import run_with_only

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys, torch, trainlib
heavy = {"tensorboard", "matplotlib", "pandas", "torch._dynamo", "torch.distributed.fsdp"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
x = torch.randn(200, 2)
estimator = trainlib.Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss)
trainer = trainlib.Trainer(estimator, "cpu")
trainer.train(trainlib.ArrayDataset(x, x[:, :1]), lr=0.05, batch_size=10, session_name="mine")
assert trainer.history[-1]["val/loss"] < 1e-3
print(trainlib.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_trains(route, tmp_path):
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    shutil.copytree(ROOT / "trainlib", source / "trainlib", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    if route == "wheel":
        run(*pip, "wheel", *offline, source)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            run("git", *step, cwd=source)
        wanted = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, wanted)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    assert str(site) in run(sys.executable, "-c", SCRIPT, env=environment).splitlines()[-1]
    assert (site / "trainlib" / "py.typed").exists()
    assert "mine" in run(site / "bin" / "trainlib", "ls", env=environment)


FEATURES = {
    "plot": "trainlib.plot_history(trainer.history).savefig('made')",
    "onnx": "trainer.export('made.onnx', data().batch([0]))",
    "sklearn": "import pickle, trainlib.sklearn as s; model = s.TrainlibRegressor(max_epochs=1)\n"
    "pickle.dump(model.fit([[0], [1]], [0, 1]), open('made.pickle', 'wb'))",
    "safetensors": "trainer.export('made.safetensors', data().batch([0]))",
}


@pytest.mark.parametrize("extra", FEATURES)
def test_an_extra_alone_is_enough_for_its_feature(extra):
    """The trackers' tests do the same for theirs."""
    script = "import importlib.util, trainlib; assert not importlib.util.find_spec('pandas')\n"
    script += f"from kit.reported_runs import data, train; trainer = train()\n{FEATURES[extra]}"
    done = run_with_only(extra, "-c", script)
    assert done.returncode == 0, done.stderr
    assert [path.stat().st_size > 0 for path in Path().glob("made.*")] == [True]
