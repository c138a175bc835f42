"""State that is easy to forget. Each case is compared with a plain loop or the unbroken run."""

import gc
import os
import subprocess
import sys
import weakref
from array import array
from collections import UserList, deque
from contextlib import suppress
from types import MappingProxyType

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import SGD, lr_scheduler
from torchmetrics.wrappers import Running

from trainlib import Supervised, Trainer, per_epoch, per_step

from kit.callbacks import AtEpoch, AtStep, Crash, crash, hooks
from kit.data import IN_ORDER, values
from kit.devices import current_device
from kit.models import One, Two, variant
from kit.processes import child_environment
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
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")

HOW = pytest.mark.parametrize("how", ["resume", "same trainer", "higher limit"])


def interrupted(how, *callbacks, model=Net, **options):
    """Three epochs of four steps, broken in the second or after it."""
    if how == "higher limit":
        return train(train(make(*callbacks, model=model), **options, max_epochs=2), **options)
    first = train(make(*callbacks, AtStep(6), model=model), **options)
    assert first.step == 6
    return (
        resume(*callbacks, model=model, **options) if how == "resume" else train(first, **options)
    )


def assert_unbroken(how, *callbacks, model=Net, **options):
    got = interrupted(how, *callbacks, model=model, **options)
    assert outcome(got) == outcome(unbroken(*callbacks, model=model, **options))
    return got


@HOW
def test_a_layer_that_a_hook_put_in_eval_mode_stays_in_it(how):
    trainer = assert_unbroken(how, AtEpoch(1, lambda t: t.estimator.body[1].eval()))
    assert trainer.estimator.body[1].num_batches_tracked == 4 * 2 * 2  # One epoch's passes.
    assert not trainer.estimator.body[1].training
    assert trainer.estimator.body[0].training


@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("undo", [nn.Module.train, nn.Module.requires_grad_])
def test_the_script_can_end_the_eval_mode_of_a_hook(undo, from_disk):
    freeze = AtEpoch(1, lambda t: t.estimator.body.requires_grad_(False).eval())
    trainer = train(make(freeze), max_epochs=2)
    if from_disk:
        trainer = resume(freeze, max_epochs=2)
    undo(trainer.estimator.body)
    train(trainer)
    assert trainer.estimator.body[1].num_batches_tracked == 2 * 4 * 2 * 2  # Epochs 1 and 3.


class Pretrained(Net):
    def __init__(self):
        super().__init__()
        self.eval()


class FrozenBody(Pretrained):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)


@pytest.mark.slow
@HOW
@pytest.mark.parametrize(
    ("model", "change"),
    [
        (Pretrained, lambda body: body.requires_grad_(False)),
        (FrozenBody, lambda body: body.requires_grad_(True)),
        (FrozenBody, lambda body: body[2].train()),
        (FrozenBody, lambda body: body[0].requires_grad_(True)),
    ],
    ids=["frozen", "unfrozen", "dropout on", "partly unfrozen"],
)
@pytest.mark.parametrize("epoch", [1, 2])
def test_freezing_by_a_hook_gives_the_same_modes_after_a_break(how, model, change, epoch):
    assert_unbroken(how, AtEpoch(epoch, lambda t: change(t.estimator.body)), model=model)


def test_a_hook_that_fails_in_eval_mode_does_not_leave_training_there():
    failures = [Crash]

    def sample(trainer):
        trainer.estimator.eval()
        if failures:
            raise failures.pop()
        trainer.estimator.train()

    trainer = make(AtStep(6, sample))
    with pytest.raises(Crash):
        train(trainer)
    assert outcome(train(trainer)) == outcome(unbroken())


def test_eval_mode_from_on_train_end_is_not_carried_into_the_next_call():
    assert_unbroken("same trainer", hooks(on_train_end=lambda t, error: t.estimator.eval()))


class HeadFirst(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def optimizers(self, lr):
        return torch.optim.Adam(self.net[2].parameters(), lr)


class TrainableOnly(HeadFirst):
    def optimizers(self, lr):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr)


class Decaying(TrainableOnly):
    def schedulers(self, optimizers):
        return [per_step(lr_scheduler.ExponentialLR(optimizers[0], 0.9))]


def add_group(trainer):
    layer = trainer.estimator.net[0].requires_grad_(True)
    trainer.optimizers[0].add_param_group({"params": layer.parameters(), "lr": 0.05})


@HOW
@pytest.mark.parametrize("model", [HeadFirst, TrainableOnly, Decaying])
def test_a_parameter_group_that_a_hook_added_stays(how, model):
    trainer = assert_unbroken(how, AtEpoch(1, add_group), model=model)
    _, added = trainer.optimizers[0].param_groups
    assert added["lr"] == pytest.approx(0.05 * 0.9**8 if model is Decaying else 0.05)
    assert trainer.optimizers[0].state[added["params"][0]]["step"] == 8


@HOW
@pytest.mark.parametrize("model", [HeadFirst, TrainableOnly, Decaying])
def test_a_hook_may_add_its_parameter_group_in_every_call(how, model):
    trainer = assert_unbroken(how, hooks(on_train_start=add_group), model=model)
    assert len(trainer.optimizers[0].param_groups) == 2


def test_the_ema_outlasts_a_new_layer():
    seen = []
    start = hooks(on_train_start=lambda t: seen.append(weights(t.ema)))
    trainer = train(make(start, model=Plain), max_epochs=1)
    averaged = trainer.ema.net[0].weight.clone()
    trainer.estimator.net[2] = nn.Sequential(nn.Linear(3, 1))
    head = weights(trainer.estimator.net[2])
    train(trainer)
    assert seen[1]["net.0.weight"] == averaged.tolist()
    assert seen[1]["net.2.0.weight"] == head["0.weight"]


def test_a_scheduler_that_raised_does_not_make_its_optimizer_step_twice(caplog):
    failures = [Crash]

    def factor(step):
        if step == 7 and failures:
            raise failures.pop()
        return 1.0

    class Model(Plain):
        def schedulers(self, optimizers):
            return [per_step(lr_scheduler.LambdaLR(optimizers[0], factor))]

    with pytest.raises(Crash):
        train(trainer := make(model=Model))
    train(trainer)
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {12}
    assert "step 7 was interrupted" in caplog.text


@HOW
def test_a_layer_that_a_hook_froze_for_a_while_stays_in_its_optimizer(how):
    class Model(Plain):
        optimizers = TrainableOnly.optimizers

    def layer(flag):
        return lambda trainer: trainer.estimator.net[0].requires_grad_(flag)

    assert_unbroken(how, AtStep(3, layer(False)), AtStep(10, layer(True)), model=Model)


class WarmUp(lr_scheduler.LRScheduler):
    """Two steps at a low rate, and then those of the scheduler that it holds."""

    def __init__(self, optimizer, wrap):
        self.inner = wrap(lr_scheduler.ExponentialLR(optimizer, 0.5))
        self.wrap = wrap
        super().__init__(optimizer)

    def get_lr(self):
        inner = self.inner
        while isinstance(inner, list | dict):
            inner = inner[0]
        if self.last_epoch < 2:
            return [rate / 10 for rate in self.base_lrs]
        inner.last_epoch += 1
        return [rate * inner.gamma ** (inner.last_epoch - 1) for rate in inner.base_lrs]


@HOW
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: [s], lambda s: {0: [s]}])
def test_a_scheduler_inside_another_goes_on(how, wrap):
    class Model(Plain):
        def schedulers(self, optimizers):
            return [per_step(WarmUp(optimizers[0], wrap))]

    trainer = assert_unbroken(how, model=Model, lr=0.1)
    assert trainer.history["train/lr"][1:] == pytest.approx([0.1 * 0.5**n for n in (1, 5, 9)])


class Counting:
    """An endless iterator of the batches 1, 2, 3 and so on."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        return {"x": torch.full((1,), float(self.place))}

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Witness(One):
    """Notes each batch that it trains on, and fails once on the batch `fails_on`."""

    def __init__(self, fails_on=None):
        super().__init__()
        self.seen, self.fails_on = [], fails_on

    def loss(self, x):
        if x == self.fails_on:
            self.fails_on = None
            raise Crash
        self.seen.append(int(x))
        return super().loss(x)


def witnessed(fails_on=None, *callbacks):
    return quiet(Witness(fails_on), chkpt_dir="chkpt", callbacks=callbacks)


def test_the_same_iterator_is_taken_back_to_its_checkpoint():
    source, options = Counting(), {"max_steps": 8, "chkpt_every_steps": 3, "resume_latest": True}
    options["session_name"] = "run"
    with pytest.raises(Crash):
        witnessed(5).train(source, **options)
    assert witnessed().train(source, **options).seen == [*range(1, 9)]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "source", [Counting, lambda: (batch for batch in Counting())], ids=["stateful", "generator"]
)
def test_the_batches_of_a_step_that_failed_are_not_lost(source, accumulate):
    batches, trainer = source(), witnessed(5)
    with pytest.raises(Crash):
        trainer.train(batches, max_steps=6, accumulate=accumulate)
    trainer.train(batches, max_steps=6, accumulate=accumulate)
    total = sum(range(1, 6 * accumulate + 1)) / accumulate
    assert trainer.estimator.w.item() == pytest.approx(-0.1 * total)


def test_a_save_inside_a_failed_step_says_which_batches_it_lacks(caplog):
    options = {"max_steps": 8, "session_name": "run", "resume_latest": True}
    with pytest.raises(Crash):
        (trainer := witnessed(5)).train(Counting(), **options)
    trainer.save_model()
    assert witnessed().train(Counting(), **options).seen == [1, 2, 3, 4, 6, 7, 8, 9]
    assert "lacks its 1 batches" in caplog.text


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("by", ["stop", "max_steps"])
def test_a_list_of_batches_goes_on_from_its_place(kind, from_disk, by, caplog):
    batches = kind({"x": torch.full((1,), float(n))} for n in range(10))
    first = witnessed(None, AtStep(9 if by == "stop" else 0))
    first.train(batches, max_epochs=2, max_steps=9 if by == "max_steps" else None)
    second = witnessed() if from_disk else first
    second.train(batches, max_epochs=2, resume_latest=True)
    assert second.estimator.seen == [*range(10), *range(10)]
    assert second.history["step"] == [0, 10, 20]
    assert "restarts" not in caplog.text


class Windowed(Plain):
    def __init__(self):
        super().__init__()
        self.window = Running(torchmetrics.MeanSquaredError(), 3)
        self.errors = []

    def loss(self, x, y):
        output = self(x)
        self.window.update(output.detach(), y)
        self.record(window=self.window)
        self.errors += [(output - y).square().mean().item()] if self.training else []
        return (output - y).square().mean()


@HOW
@pytest.mark.parametrize("every", [None, 1, 3])
def test_saving_does_not_split_a_running_metric(how, every):
    options = {"model": Windowed, "accumulate": 1, "ema_decay": None}
    evaluate = AtStep(15, lambda trainer: trainer.evaluate(data(), named))
    got, whole = interrupted(how, evaluate, **options, chkpt_every_steps=every), unbroken(**options)
    assert outcome(got) == outcome(whole)
    last_three = np.reshape(whole.estimator.errors, (3, 8))[:, -3:].mean(1)
    assert got.history["train/window"][1:] == pytest.approx(last_three)


def test_a_metric_that_may_count_a_failed_step_twice_is_named(caplog):
    failures = [Crash]

    class Model(Windowed):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.progress.step == 2 and failures:
                raise failures.pop()
            return loss

    with pytest.raises(Crash):
        train(trainer := make(model=Model))
    train(trainer)
    assert "step 3 was interrupted and runs again" in caplog.text


def test_a_subclass_of_list_is_told_each_epoch_after_a_resume():
    class Rotating(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(self[self.epoch :] + self[: self.epoch])

    batches = [{"x": torch.full((1,), float(each))} for each in (1, 2, 3)]
    witnessed().train(Rotating(batches), max_epochs=1)
    assert witnessed().train(Rotating(batches), max_epochs=2, resume_latest=True).seen[3:] == [
        2,
        3,
        1,
    ]


def test_a_metric_is_left_reset_between_calls():
    trainer = train(make(AtStep(6), model=Windowed), ema_decay=None)
    assert not trainer.estimator.window.update_called


@pytest.mark.parametrize("from_disk", [False, True])
def test_an_optimizer_that_had_stepped_before_an_exception_does_not_step_again(from_disk, caplog):
    failures = [torch.OutOfMemoryError]

    def loss(self):
        yield self.g * self.d
        if self.progress.step == 1 and failures:
            raise failures.pop()
        yield self.d**2

    def run():
        return quiet(variant(Two, loss=loss), chkpt_dir="chkpt")

    trainer, options = run(), {"max_epochs": 3, "resume_latest": True, **IN_ORDER}
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train(values(1), **options)
    trainer.save_model()
    estimator = (run() if from_disk else trainer).train(values(1), **options)
    d = [3 * 0.8**n for n in range(4)]
    assert (estimator.g.item(), estimator.d.item()) == pytest.approx((2 - sum(d[:3]) / 10, d[3]))
    assert "step 2 was interrupted after the optimizers ['g'] had stepped" in caplog.text


def test_batch_norm_counts_a_step_that_failed_once():
    failures = [Crash]

    def loss_fn(output, labels):
        if output.requires_grad and model[1].num_batches_tracked == 3 and failures:
            raise failures.pop()
        return (output - labels).square().mean()

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))

    trainer = quiet(Supervised(model := build(), loss_fn), seed=0)
    with pytest.raises(Crash):
        trainer.train(data(), batch_size=9, max_epochs=2)
    trainer.train(data(), batch_size=9, max_epochs=2)
    whole = quiet(Supervised(build(), loss_fn), seed=0).train(data(), batch_size=9, max_epochs=2)
    assert weights(trainer.estimator) == weights(whole)


@pytest.mark.parametrize("from_disk", [False, True])
def test_an_epoch_step_that_raised_runs_again(from_disk):
    failures = [Crash]

    class Model(Net):
        def epoch_step(self):
            if self.progress.epoch == 2 and failures:
                raise failures.pop()
            super().epoch_step()

    trainer = make(model=Model)
    with pytest.raises(Crash):
        train(trainer)
    assert trainer.estimator.progress == (8, 1)
    trainer.save_model()
    again = resume(model=Model) if from_disk else train(trainer)
    assert outcome(again) == outcome(unbroken())
    assert again.estimator.gain == pytest.approx(0.9**3)


def keeping(value):
    """A model whose optimizer keeps `value` in its state."""

    class Keeper(SGD):
        def step(self, closure=None):
            self.state[self.param_groups[0]["params"][0]].setdefault("own", value)
            super().step()

    return type("Model", (Plain,), {"optimizers": lambda s, lr: Keeper(s.parameters(), lr)})


def test_an_object_in_an_optimizers_state_is_refused_after_the_first_step():
    trainer = make(model=keeping(object()))
    with pytest.raises(TypeError, match=r"Keeper\['state'\]\[0\]\['own'\] is a object"):
        train(trainer)
    assert trainer.step == 1


@pytest.mark.parametrize(
    ("value", "restored"),
    [
        *((each, each) for each in (range(1, 9, 2), array("d", [0.5]), deque([1], 4), "text")),
        *((each, each) for each in (["text"], {"a": deque([1], 4)})),
        (np.arange(2.0), np.arange(2.0)),
        (UserList([1, 2.5]), [1, 2.5]),
        (MappingProxyType({"a": 1}), {"a": 1}),
        (frozenset([3]), {3}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_sequence_or_mapping_of_numbers_is_saved(value, restored):
    train(make(model=keeping(value)), max_epochs=1)
    (state,) = resume(model=keeping(None), max_epochs=2).optimizers[0].state.values()
    assert repr(state["own"]) == repr(restored)


def trained_and_dropped(*callbacks):
    trainer = Trainer(Net(), current_device(), callbacks=callbacks)
    with suppress(Crash):
        trainer.train(data(), lambda b, t: named(b), batch_size=7, max_epochs=2, ema_decay=0.5)
    trainer.evaluate(data(), named)
    kept = trainer, trainer.estimator, trainer.estimator.head.weight, trainer.ema
    return list(map(weakref.ref, kept))


def drop_trainers():
    gc.disable()
    for callbacks in [[], [AtStep(6)], [AtStep(6, crash)]] * 2:
        assert [reference() for reference in trained_and_dropped(*callbacks)] == [None] * 4


@pytest.mark.slow
def test_a_dropped_trainer_frees_its_model_without_the_cycle_collector():
    # In a new interpreter, because what torch imports on first use leaves cycles too.
    script = "import test_state_survives as tests; tests.drop_trainers()"
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    assert len(os.listdir("tblog")) == 6


def test_another_kind_of_optimizer_starts_afresh_at_its_own_rate(caplog):
    caplog.set_level("INFO", "trainlib")

    class Model(Plain):
        kind = torch.optim.Adam

        def optimizers(self, lr):
            return self.kind(self.parameters(), lr)

        def schedulers(self, optimizers):
            return [per_epoch(lr_scheduler.LambdaLR(optimizers[0], lambda epoch: 0.5**epoch))]

    trainer = train(make(model=Model), lr=0.001, max_epochs=1)
    trainer.estimator.kind = SGD
    assert train(trainer, lr=0.1).history["train/lr"][1:] == pytest.approx([0.001, 0.05, 0.025])
    assert "optimizer '0' is now SGD and was Adam, so its state starts afresh" in caplog.text
