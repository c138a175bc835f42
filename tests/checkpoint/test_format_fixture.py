"""A session written in format 1 must resume for ever. Nothing here is random, so a plain torch loop
gives the right answer under any version."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from trainlib import ArrayDataset, Callback, Estimator, Trainer, per_step

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
X = (torch.arange(32.0).reshape(16, 2) % 7 - 3) / 4
Y = X[:, :1] - 2 * X[:, 1:] + 1


class Line(Estimator):
    def __init__(self, start=0.25):
        super().__init__()
        self.weight = nn.Parameter(torch.full((2, 1), start))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x @ self.weight + self.bias

    def loss(self, x, y):
        return (self(x) - y).square().mean()

    def schedulers(self, optimizers):
        return [per_step(ExponentialLR(optimizers[0], 0.9))]


class Count(Callback):
    steps = 0

    def on_step_end(self, trainer, values):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def run(model, callbacks, **options):
    trainer = Trainer(model, "cpu", tblog_dir=None, seed=0, callbacks=callbacks, verbose=False)
    trainer.train(
        ArrayDataset(X[:12], Y[:12]),
        lambda batch: {"x": batch[0], "y": batch[1]},
        val_data=ArrayDataset(X[12:], Y[12:]),
        batch_size=4,
        max_epochs=3,
        ema_decay=0.5,
        dataloader_kwargs={"shuffle": False},
        **options,
    )
    return trainer


def by_hand(steps):
    model, losses = Line(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler, average = ExponentialLR(optimizer, 0.9), model.weight.detach().clone()
    for step in range(steps):
        rows = slice(step % 3 * 4, step % 3 * 4 + 4)
        optimizer.zero_grad()
        (loss := model.loss(X[rows], Y[rows])).backward()
        optimizer.step()
        scheduler.step()
        average = (average + model.weight.detach()) / 2
        losses.append(loss.item())
    return model.state_dict(), average, losses


@pytest.mark.parametrize(("epoch", "steps"), [(1, 3), ("best", 3), ("latest", 5)])
def test_its_weights_load(epoch, steps):
    trainer = Trainer(Line(9.0), "cpu")
    trainer.load_model(epoch, session=FIXTURE)
    torch.testing.assert_close(trainer.estimator.state_dict(), by_hand(steps)[0])


def test_it_is_found_without_a_name_and_resumes_mid_epoch(caplog):
    shutil.copytree(FIXTURE, "chkpt/old")
    trainer = run(Line(9.0), [count := Count()], resume_latest=True)
    state, average, losses = by_hand(9)
    assert (trainer.session.name, count.steps, trainer.history["step"]) == ("old", 9, [0, 3, 6, 9])
    torch.testing.assert_close(trainer.estimator.state_dict(), state)
    torch.testing.assert_close(trainer.ema.weight, average)
    means = [sum(losses[start : start + 3]) / 3 for start in (0, 3, 6)]
    assert trainer.history["train/loss"][1:] == pytest.approx(means, rel=1e-5)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
