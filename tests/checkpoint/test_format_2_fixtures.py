"""Sessions written in format 2 must open for ever. A plain torch loop gives the right answer.

Run as a script, it writes the fixtures that are missing.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from trainlib import ArrayDataset, Estimator, Trainer
from trainlib.cli import main

from kit.callbacks import AtStep
from kit.rank_models import weights
from kit.ranks import launch

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = (torch.arange(32.0).reshape(16, 2) % 7 - 3) / 4
Y = X[:, :1] - 2 * X[:, 1:] + 1
SETTINGS = {
    "frozen": {"chkpt_kwargs": {"frozen": False}},
    "sharded": {"strategy": "fsdp", "chkpt_kwargs": {"sharded": True}},
}


class Layers(Estimator):
    """The first layer is frozen. Every value is a multiple of 1/8, and so the same everywhere."""

    def __init__(self, scale=1):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1))
        self.net[0].requires_grad_(False)
        for each in self.parameters():
            values = (torch.arange(each.numel()) % 5 - 1.0) / 8
            each.data = values.view_as(each) * (scale if each.requires_grad else 1)

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return (self(x) - y).square().mean()


def run(case, scale, stop_at=None):
    callbacks = [AtStep(stop_at)]
    settings = {"seed": 0, "callbacks": callbacks, "verbose": False, **SETTINGS[case]}
    trainer = Trainer(Layers(scale), "cpu", tblog_dir=None, **settings)
    trainer.train(
        ArrayDataset({"x": X[:12], "y": Y[:12]}),
        val_data=ArrayDataset({"x": X[12:], "y": Y[12:]}),
        lr=0.05,
        batch_size=4,
        max_epochs=3,
        dataloader_kwargs={"shuffle": False},
        resume_latest=True,
    )
    return weights(trainer.estimator), trainer.session.name, trainer.history["step"]


def by_hand(steps):
    model = Layers()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step in range(steps):
        rows = slice(step % 3 * 4, step % 3 * 4 + 4)
        optimizer.zero_grad()
        model.loss(X[rows], Y[rows]).backward()
        optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize(("epoch", "steps"), [(1, 3), ("best", 3), ("latest", 5)])
def test_its_weights_load(case, epoch, steps):
    trainer = Trainer(Layers(9), "cpu")
    trainer.load_model(epoch, session=FIXTURES / f"format-2-{case}")
    torch.testing.assert_close(weights(trainer.estimator), by_hand(steps))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "size"), [("frozen", 1), ("sharded", 1), ("sharded", 3)])
def test_it_is_found_without_a_name_and_resumes_mid_epoch(case, size):
    shutil.copytree(FIXTURES / f"format-2-{case}", "chkpt/old")
    assert json.loads(Path("chkpt/old/000002-step-5/manifest.json").read_text())["format"] == 2
    assert main(["verify"]) == 0
    final, *place = launch(size, run, case, 9)[-1] if size > 1 else run(case, 9)
    assert place == ["old", [0, 3, 6, 9]]
    torch.testing.assert_close(final, by_hand(9))


if __name__ == "__main__":
    for case, size in [("frozen", 1), ("sharded", 2)]:
        if not (target := FIXTURES.absolute() / f"format-2-{case}").exists():
            os.chdir(tempfile.mkdtemp())
            name = launch(size, run, case, 1, 5)[0][1]
            shutil.copytree(Path("chkpt", name), target, ignore=shutil.ignore_patterns(".lock"))
