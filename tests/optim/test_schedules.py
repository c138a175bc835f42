import pytest
import torch
from torch.optim import SGD, lr_scheduler

from trainlib import Monitor, per_epoch, per_step

from kit.callbacks import hooks
from kit.data import IN_ORDER, values
from kit.models import One, Two, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


def scheduled(make):
    """A trainer, and the list in which it notes the rate of each step."""
    rates = []
    estimator = variant(One, schedulers=make, optimizers=lambda s, lr: SGD(s.parameters(), lr, 0.9))
    watch = hooks(on_gradients=lambda t, optimizer: rates.append(optimizer.param_groups[0]["lr"]))
    return quiet(estimator, callbacks=[watch]), rates


def curve(make, steps):
    optimizer = SGD([torch.zeros(1, requires_grad=True)], 0.1, 0.9)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def warm_cosine(optimizer, total):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 3),
        lr_scheduler.CosineAnnealingLR(optimizer, total - 3),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


CURVES = {
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total),
    "warm-up and cosine": warm_cosine,
    "function": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / total),
}


@pytest.mark.parametrize("name", CURVES)
def test_longer_totals_go_on_along_the_longer_curve(name):
    make = CURVES[name]
    trainer, rates = scheduled(
        lambda s, optimizers, total_steps: [per_step(make(optimizers[0], total_steps))]
    )
    for epochs in (3, 6):
        trainer.train(values(1, 1), batch_size=1, lr=0.1, max_epochs=epochs, **IN_ORDER)
    assert rates[:6] == pytest.approx(curve(lambda o: make(o, 6), 6))
    assert rates[6:] == pytest.approx(curve(lambda o: make(o, 12), 12)[6:])


def test_a_new_rate_scales_the_schedule_and_an_omitted_one_stays():
    trainer, rates = scheduled(
        lambda s, optimizers: [per_epoch(lr_scheduler.CosineAnnealingLR(optimizers[0], 6))]
    )
    for epochs, rate in [(2, {"lr": 0.1}), (4, {"lr": 0.01}), (6, {})]:
        trainer.train(values(1), max_epochs=epochs, **rate, **IN_ORDER)
    full = curve(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6), 6)
    assert rates == pytest.approx(full[:2] + [rate / 10 for rate in full[2:]])
    assert trainer.history["train/lr"][1:] == pytest.approx(rates)


def test_a_skipped_update_does_not_advance_its_scheduler():
    made = []

    def loss(self):
        yield None if self.progress.step == 2 else self.g
        yield self.d

    def schedulers(self, optimizers):
        made.extend(lr_scheduler.StepLR(optimizer, 1) for optimizer in optimizers)
        return list(map(per_step, made))

    quiet(variant(Two, loss=loss, schedulers=schedulers)).train(values(1), max_epochs=5, **IN_ORDER)
    assert [scheduler.last_epoch for scheduler in made] == [4, 5]


@pytest.mark.parametrize(
    ("data", "options", "totals"),
    [
        (values(*range(10)), {"batch_size": 2, "accumulate": 2, "max_epochs": 4}, (12, 4)),
        (values(*range(10)), {"batch_size": 2, "max_steps": 11}, (11, 3)),
        (values(*range(10)), {"steps_per_epoch": 3, "max_epochs": 2, "max_steps": 50}, (6, 2)),
        (iter([{"x": torch.ones(1)}]), {"max_epochs": 1}, (None, 1)),
    ],
)
def test_totals(data, options, totals):
    given = []
    trainer, _ = scheduled(
        lambda s, total_steps, total_epochs: given.append((total_steps, total_epochs)) or []
    )
    trainer.train(data, val_frac=0, **options)
    assert given == [totals]
    assert (totals[0] or trainer.step, totals[1]) == (trainer.step, trainer.epoch)


def plateau(monitor=None, mode="min"):
    def make(self, optimizers):
        return [per_epoch(lr_scheduler.ReduceLROnPlateau(optimizers[0], mode, 0.5, 0), monitor)]

    return scheduled(make)


def test_a_plateau_reads_the_monitor_and_only_when_it_was_measured():
    trainer, rates = plateau()
    trainer.train(values(1), val_data=values(-1), lr=1, max_epochs=7, val_every=2)
    assert rates == [1, 1, 1, 1, 0.5, 0.5, 0.25]


def test_a_plateau_reads_the_column_named():
    trainer, rates = plateau("train/loss")
    trainer.train(values(1), val_data=values(-1), lr=1, max_epochs=4)
    assert rates == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, "max"), {"monitor": Monitor("val/loss", "min")}, "mode='max'.*mode='min'"),
        (("val/los",), {}, "did you mean 'val/loss'"),
        ((), {"val_frac": 0}, "nothing to read"),
    ],
)
def test_a_plateau_that_cannot_work_is_refused(arguments, options, message):
    trainer, rates = plateau(*arguments)
    with pytest.raises(ValueError, match=message):
        trainer.train(values(1, 2, 3), **options)
    assert not rates
