import json
import os
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from trainlib import (
    BatchedDataset,
    Callback,
    SequenceDataset,
    ShardedDataset,
    WindowDataset,
    ZippedDataset,
    per_epoch,
    per_step,
)

from kit.callbacks import AtEpoch, AtStep, Crash, Scores, crash
from kit.devices import current_device
from kit.files import curve, flip, labels, saved
from kit.processes import child_environment, in_child
from kit.resumable_runs import Plain, data, make, named, outcome, resume, train, unbroken, weights
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


@cache
def expected(max_epochs=3):
    return outcome(unbroken(max_epochs=max_epochs))


@pytest.mark.slow
@pytest.mark.parametrize("step", range(1, 13))
def test_a_run_stopped_at_any_step_resumes_bit_equal_in_a_new_process(step):
    assert in_child(stopped_at, step) == 0
    assert outcome(resume()) == expected()


def stopped_at(step):
    assert train(make(AtStep(step))).step == step


@pytest.mark.parametrize("root", ["chkpt", None])
def test_a_run_stopped_after_every_step_goes_on_in_the_same_process(root):
    trainer = make(*map(AtStep, range(1, 13)), root=root)
    assert [train(trainer).step for _ in range(12)] == list(range(1, 13))
    assert outcome(trainer) == expected()


@pytest.mark.slow
def test_two_epochs_in_each_of_three_processes_equal_six():
    assert in_child(train_until, 2) == 0
    script = f"from kit import devices, resumable_runs; devices.use_device({current_device()!r})\n"
    script += "assert resumable_runs.resume(max_epochs=4).epoch == 4"
    environment = child_environment(PYTHONHASHSEED="5")
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert outcome(resume(max_epochs=6)) == expected(6)
    assert len(os.listdir("chkpt")) == 1


def train_until(epochs):
    train(make(), max_epochs=epochs, resume_latest=True)


@pytest.mark.parametrize("steps", [(3,), (4,), (5, 6), (1, 7, 11)])
@pytest.mark.parametrize("from_disk", [False, True])
def test_an_epoch_cut_short_by_max_steps_is_taken_up_again(steps, from_disk):
    trainer = make()
    for limit in steps:
        again = from_disk and trainer.step
        trainer = resume(max_steps=limit) if again else train(trainer, max_steps=limit)
        assert trainer.history[-1]["step"] == limit
        kind = "partial" if limit % 4 else "epoch"
        assert labels(trainer.session.name)[-1] == f"{kind}-{trainer.epoch}"
    assert outcome(resume() if from_disk else train(trainer)) == expected()


def test_a_cut_short_epoch_is_taken_up_after_a_signal_in_its_evaluation():
    with pytest.raises(KeyboardInterrupt):
        train(make(AtStep(6, lambda _: signal.raise_signal(signal.SIGINT))), max_steps=6)
    assert outcome(resume()) == expected()


def pairs():
    return [data()[index] for index in range(30)]


def shard(number):
    return [data(6, number)[index] for index in range(6)]


class Own(BatchedDataset):
    def __len__(self):
        return 30

    def read(self, indices):
        return [(torch.randn(4) + int(index), torch.ones(1)) for index in indices]


def flat_window(batch):
    return batch[0].flatten(1), batch[1].flatten(1)


SOURCES = {
    "array": data,
    "sequence": lambda: SequenceDataset(pairs()),
    "sharded": lambda: ShardedDataset(range(5), shard, cache_size=2),
    "window": lambda: WindowDataset(torch.arange(40.0).sin()[:, None], 4).with_batch_transform(
        flat_window
    ),
    "zipped": lambda: ZippedDataset(data(), data(7, 1)).with_batch_transform(
        lambda both: (both[0][0] + both[1][0], both[0][1])
    ),
    "joined": lambda: data(20) + data(10, 1),
    "balanced": lambda: data().balance(torch.arange(30) % 5 == 0),
    "own": Own,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("extra", [{}, {"steps_per_epoch": 3}], ids=["passes", "steps"])
def test_every_source_resumes_bit_equal(source, extra):
    options = {"model": Plain, "train_transform": None, **extra}
    first = make(AtStep(2), model=Plain)
    train(first, SOURCES[source](), train_transform=None, **extra)
    assert resume(AtStep(7), dataset=SOURCES[source](), **options).step == 7
    resumed = resume(dataset=SOURCES[source](), **options)
    assert outcome(resumed) == outcome(unbroken(dataset=SOURCES[source](), **options))


@pytest.mark.slow
def test_the_number_of_workers_may_change():
    train(make(AtStep(2)), dataloader_kwargs={"num_workers": 2})
    resume(AtStep(7))
    assert outcome(resume(dataloader_kwargs={"num_workers": 1})) == expected()


class Counted:
    def __init__(self, count):
        self.count, self.reads = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(int(index))
        return torch.full((4,), index / self.count), torch.ones(1)


ONE_PASS = {"val_frac": 0, "max_epochs": 1, "accumulate": 1, "train_transform": None}


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_resume_reads_only_the_items_that_are_left(batch_size):
    before, after = Counted(1000), Counted(1000)
    stop = 900 if batch_size == 1 else 9
    train(make(AtStep(stop), model=Plain), before, batch_size=900 // stop, **ONE_PASS)
    resume(dataset=after, model=Plain, batch_size=batch_size, **ONE_PASS)
    assert len(after.reads) == 100
    assert sorted(before.reads + after.reads) == list(range(1000))


class Batches:
    """Ready-made batches that know their place."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 4:
            self.place += 1
            yield data(5, self.place).batch(range(5))
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("step", [2, 4, 5, 8])
def test_ready_made_batches_with_a_state_resume_bit_equal(step):
    whole, first, second = (
        make(model=Plain, root=None),
        make(AtStep(step), model=Plain),
        make(model=Plain, init=1),
    )
    for trainer in (whole, first, second):
        trainer.train(Batches(), named, max_epochs=3, resume_latest=trainer is second)
    assert first.step == step
    assert outcome(second) == outcome(whole)


@pytest.mark.parametrize("hook", ["on_train_start", "on_step_end", "on_evaluate", "on_epoch_end"])
def test_save_model_in_a_hook_resumes_bit_equal(hook):
    def save_and_crash(self, trainer, *_):
        if trainer.step == 8:
            trainer.save_model()
            raise Crash

    trainer = make(type("Saver", (Callback,), {hook: save_and_crash})())
    with pytest.raises(Crash):
        train(trainer, max_epochs=2, session_name="run")
        train(trainer)
    assert labels()[-1].startswith("manual")
    assert outcome(resume()) == expected()


class Scheduled(Plain):
    schedule = staticmethod(lambda o, steps: per_epoch(lr_scheduler.StepLR(o, 2, 0.1)))

    def optimizers(self, lr):
        return torch.optim.Adam(self.parameters(), lr)

    def schedulers(self, optimizers, total_steps):
        return [self.schedule(optimizers[0], total_steps)]


def test_a_schedule_goes_on_after_a_resume():
    train(make(model=Scheduled), lr=1)
    rates = resume(model=Scheduled, lr=None, max_epochs=6).history["train/lr"][1:]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])


SCHEDULES = {
    "one cycle": lambda o, steps: lr_scheduler.OneCycleLR(o, 0.1, steps),
    "cosine": lambda o, steps: lr_scheduler.CosineAnnealingLR(o, steps),
    "restarts": lambda o, steps: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    "lambda": lambda o, steps: lr_scheduler.LambdaLR(
        o, lambda i: torch.tensor(0.9**i).double().numpy()[()]
    ),
    "milestones": lambda o, steps: lr_scheduler.MultiStepLR(o, [2, 8]),
    "cyclic": lambda o, steps: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "sequence": lambda o, steps: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 9)], [3]
    ),
    "nested lambda": lambda o, steps: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LambdaLR(o, lambda i: 1 / (1 + i)), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_torch_schedulers_resume_bit_equal(name):
    class Model(Scheduled):
        def schedule(self, optimizer, steps):
            return per_step(SCHEDULES[name](optimizer, steps))

    train(make(AtStep(2), model=Model))
    resume(AtStep(6), model=Model)
    assert outcome(resume(model=Model)) == outcome(unbroken(model=Model))


@pytest.mark.parametrize(
    "name", ["AdamW", "NAdam", "ASGD", "Adafactor", "Rprop", "Adagrad", "LBFGS"]
)
def test_torch_optimizers_resume_bit_equal(name):
    class Model(Plain):
        def optimizers(self, lr):
            few = {"max_iter": 2} if name == "LBFGS" else {}
            return getattr(torch.optim, name)(self.parameters(), lr, **few)

    train(make(AtStep(6), model=Model))
    assert outcome(resume(model=Model)) == outcome(unbroken(model=Model))


def test_the_loss_scale_resumes():
    def run(*callbacks, root="chkpt", **options):
        torch.manual_seed(0)
        trainer = quiet(Plain(), chkpt_dir=root, precision="fp16", callbacks=callbacks)
        return train(trainer, **options)

    run(AtStep(6))
    assert outcome(run(resume_latest=True)) == outcome(run(root=None))


def test_a_torchmetrics_object_keeps_its_half_epoch():
    import torchmetrics  # Here, because every child process imports this module.

    class Model(Plain):
        def __init__(self):
            super().__init__()
            self.r2 = torchmetrics.R2Score()

        def loss(self, x, y):
            self.r2.update(self(x).detach(), y)
            self.record(r2=self.r2)
            return super().loss(x, y)

    train(make(AtStep(6), model=Model))
    resumed, whole = resume(model=Model), unbroken(model=Model)
    assert weights(resumed.estimator) == weights(whole.estimator)
    # Its two halves are summed apart, which rounds differently.
    assert resumed.history["train/r2"][1:] == pytest.approx(whole.history["train/r2"][1:], abs=1e-5)


def test_a_pooled_value_survives_a_stop_after_a_dataloaders_last_batch():
    whole, first, second = make(root=None), make(AtStep(3)), make(init=1)
    for trainer in (whole, first, second):
        loader = DataLoader(data(), 10, generator=torch.Generator())
        trainer.train(loader, named, val_data=data(), max_epochs=2, resume_latest=trainer is second)
    assert first.step == 3 and "train/median" in second.history[1]
    assert outcome(second) == outcome(whole)


def test_lazy_layers_resume():
    class Model(Plain):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))

    train(make(AtStep(6), model=Model), ema_decay=None)
    resumed = resume(model=Model, ema_decay=None)
    assert outcome(resumed) == outcome(unbroken(model=Model, ema_decay=None))


@pytest.mark.parametrize("first_use", [9, 99])
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_lazy_layers_that_have_not_run_yet_are_saved_and_resume(first_use, ema_decay):
    class Model(Plain):
        def __init__(self):
            super().__init__()
            self.late = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))

        def loss(self, **batch):
            is_used = self.progress.step >= first_use
            extra = (
                self.late(torch.eye(3, device=batch["x"].device)).square().mean() if is_used else 0
            )
            return super().loss(**batch) + extra

    def built(trainer):
        state = trainer.estimator.state_dict()
        return {k: v.tolist() for k, v in state.items() if not nn.parameter.is_lazy(v)}

    train(make(AtStep(6), model=Model), ema_decay=ema_decay)
    resumed = resume(model=Model, ema_decay=ema_decay)
    assert built(resumed) == built(unbroken(model=Model, ema_decay=ema_decay))
    assert ("late.1.weight" in built(resumed)) == (first_use == 9)
    resumed.load_model(epoch=1)


def test_patience_and_the_best_epoch_survive():
    scores = Scores(1.0, 0.5, 0.6, 0.7, 0.8, 0.1)
    options = {"monitor": "score", "stop_after_epochs": 3, "max_epochs": 9}
    train(make(scores, AtEpoch(4)), **options)
    resumed = resume(scores, **options)
    assert (resumed.epoch, resumed.best_epoch) == (5, 2)
    assert weights(resumed.estimator) == expected(2)[0]
    requeued = resume(scores, **options)
    assert (requeued.epoch, weights(requeued.estimator)) == (5, expected(2)[0])


def test_a_new_rate_keeps_the_moments():
    first = train(make(model=Plain), lr=0.1, session_name="run")
    before = [s["exp_avg"].tolist() for s in first.optimizers[0].state.values()]
    seen = []

    class Look(Callback):
        def on_train_start(self, trainer):
            seen.extend(s["exp_avg"].tolist() for s in trainer.optimizers[0].state.values())

    resumed = resume(Look(), model=Plain, lr=0.01, max_epochs=4, session_name="run")
    assert resumed.history[-1]["train/lr"] == pytest.approx(0.01)
    assert len(seen) == 4 and seen == before
    assert resume(model=Plain, lr=None, max_epochs=5).history[-1]["train/lr"] == pytest.approx(0.01)


def test_no_fold_loads_anothers_weights():
    def run(epochs, **where):
        return [
            outcome(
                train(
                    make(model=Plain, **where),
                    part,
                    val_data=val,
                    max_epochs=epochs,
                    resume_latest=not where,
                )
            )
            for part, val in data().kfold(5)
        ]

    run(1)
    assert run(2) == run(2, root=None)
    assert len(os.listdir("chkpt")) == 5


class HalfFrozen(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


def test_a_layer_that_a_hook_unfroze_stays_unfrozen():
    thaw = AtEpoch(1, lambda trainer: trainer.estimator.requires_grad_(True))
    first = make(thaw, AtStep(6), AtStep(7), model=HalfFrozen)
    assert train(train(first)).step == 7
    assert outcome(resume(thaw, model=HalfFrozen)) == outcome(unbroken(thaw, model=HalfFrozen))


@pytest.mark.parametrize("step", [2, 8, 10, 12, 16])
@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_script_of_two_phases_may_be_requeued_in_either(step, limit):
    class Model(HalfFrozen):
        def optimizers(self, lr):
            return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr)

    def script(*callbacks, root="chkpt"):
        trainer, unit = make(*callbacks, model=Model, root=root), 1 if limit == "max_epochs" else 4
        common = {"resume_latest": root is not None, "max_epochs": None, "restore_best": "always"}
        train(trainer, **{**common, limit: 2 * unit}, ema_decay=None)
        trainer.estimator.requires_grad_(True)
        return train(trainer, data(30, 1), **{**common, limit: 4 * unit}, lr=0.003)

    with pytest.raises(KeyboardInterrupt):
        script(AtStep(step, lambda _: signal.raise_signal(signal.SIGINT)))
    assert outcome(script()) == outcome(script(root=None))


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_session_resumes_from_another_place_and_name(relocate):
    train(make(AtStep(6)), session_name="run")
    os.mkdir("elsewhere")
    relocate("chkpt/run", "elsewhere/other")
    resumed = resume(root="elsewhere")
    assert resumed.session.name == "other"
    assert outcome(resumed) == expected()


@pytest.mark.parametrize("cause", ["crash", "stop", "damage", "max_steps", "step checkpoint"])
def test_history_and_tensorboard_have_no_gap_and_no_doubled_point(cause):
    sparse = {"chkpt_every": 2, "monitor": [], "session_name": "run", "max_epochs": 4}
    if cause in ("crash", "step checkpoint"):
        every = 6 if cause == "step checkpoint" else None
        with pytest.raises(Crash):
            train(make(AtEpoch(3, crash), logs="logs"), **sparse, chkpt_every_steps=every)
    else:
        trainer = make(AtStep(10 if cause == "stop" else 0), logs="logs")
        train(trainer, **sparse, max_steps=10 if cause == "max_steps" else None)
    if cause == "damage":
        flip(saved()[-1] / "state.pt")
    resumed = resume(logs="logs", **sparse)
    assert outcome(resumed)[0] == expected(4)[0]
    steps, losses = zip(*curve("logs/run", "val/loss"), strict=True)
    assert steps == (0, 4, 8, 12, 16)
    assert losses == pytest.approx(resumed.history["val/loss"])
    lines = Path("chkpt/run/history.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == list(resumed.history)
