"""`log_every_steps` gives means over steps, with no gap and no doubled point."""

import pytest
import torch

from trainlib import Trainer, per_step

from kit.callbacks import AtStep, Crash, crash, hooks
from kit.data import IN_ORDER, values
from kit.files import curve
from kit.models import One, variant
from kit.rank_models import Tokens, items, trainer_of
from kit.ranks import launch
from kit.resumable_runs import make, resume, train
from kit.trainers import quiet


def logged(estimator, data, **options):
    points = []
    trainer = quiet(estimator, callbacks=[hooks(on_step_log=lambda _, p: points.append(p))])
    trainer.train(data, **IN_ORDER, **options)
    return points, trainer


@pytest.mark.usefixtures("device")
def test_a_point_is_the_mean_since_the_last_even_across_an_epochs_end():
    def loss(self, x):
        self.record(size=x.mean())
        return self.w * x.mean() + 1

    def schedulers(self, optimizers):
        return [per_step(torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5))]

    estimator = variant(One, loss=loss, schedulers=schedulers)
    points, trainer = logged(
        estimator, values(1, 2, 4), batch_size=1, max_epochs=2, log_every_steps=2
    )
    sizes, rates = torch.tensor([1.0, 2, 4, 1, 2, 4]), 0.1 * 0.5 ** torch.arange(6.0)
    losses = (sizes * rates - (sizes * rates).cumsum(0)) * sizes + 1
    assert [point["step"] for point in points] == [2, 4, 6]
    for name, wanted in {"size": sizes, "grad_norm": sizes, "lr": rates, "loss": losses}.items():
        found = [point[f"step/{name}"] for point in points]
        assert found == pytest.approx(wanted.view(3, 2).mean(1).tolist(), rel=1e-5)
    assert not any(name.startswith("step/") for name in trainer.history.names)


def test_throughput_counts_items_and_weight():
    estimator = variant(One, batch_weight=lambda self, x: 7 * len(x))
    (point,), trainer = logged(estimator, values(*range(200)), batch_size=4, max_epochs=1)
    assert point["step"] == 50
    assert point["step/weight_per_second"] == pytest.approx(7 * point["step/items_per_second"])
    assert 200 / point["step/items_per_second"] >= trainer.history[-1]["time/data"]


def test_none_turns_it_off():
    assert not logged(One(), values(*range(60)), batch_size=1, log_every_steps=None)[0]


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3, 4, 6, 7, 9])
@pytest.mark.parametrize("action", [Trainer.stop, crash])
def test_tensorboard_has_the_unbroken_curve_after_a_resume(step, action):
    options = {"log_every_steps": 3, "chkpt_every_steps": 2, "session_name": "run"}
    train(make(root=None, logs="straight"), **options)
    try:
        train(make(AtStep(step, action), logs="broken"), **options)
    except Crash:
        assert action is crash
    if step > 2 or action is not crash:
        resume(logs="broken", **options)
        for tag in ("step/loss", "step/loss_head", "step/lr_body", "step/grad_norm_body"):
            assert curve("broken/run", tag) == curve("straight/run", tag)
    assert [at for at, _ in curve("straight/run", "step/items_per_second")] == [3, 6, 9, 12]


def points_of_ranks():
    points = []
    trainer = trainer_of(Tokens(), callbacks=[hooks(on_step_log=lambda _, p: points.append(p))])
    trainer.train(items(), batch_size=8, val_frac=0, max_epochs=2, log_every_steps=3)
    return [{k: v for k, v in point.items() if "second" not in k} for point in points]


@pytest.mark.slow
def test_two_ranks_log_what_one_does():
    alone = points_of_ranks()
    assert len(alone) == 3
    for points in launch(2, points_of_ranks):
        assert points == [pytest.approx(point, rel=1e-5) for point in alone]
