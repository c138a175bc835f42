"""`benchmark`'s advice follows its clock. The clock here is one that the model moves."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from trainlib import ArrayDataset, Estimator, Trainer
from trainlib.diagnostics import benchmark
from trainlib.step import compiler

from kit.devices import current_device
from kit.rank_models import Net, items, trainer_of, weights
from kit.ranks import launch


class Clock:
    now = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Compiling takes a minute, and a compiled step 10 ms, with no real compiler."""

    def compiled(self, graph, inputs):
        Clock.now += 60
        self.graphs += 1

        def run(*arguments):
            Clock.now += 0.01
            return graph(*arguments)

        return run

    monkeypatch.setattr(Clock, "now", 0.0)
    monkeypatch.setattr(benchmark, "WINDOW_SECONDS", 0.045)
    for module in (benchmark, compiler):
        monkeypatch.setattr(module, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(compiler._Backend, "__call__", compiled)


class Convolution(Estimator):
    """A step takes 100 ms, times 0.5 in bf16 and times 0.4 with channels last."""

    def __init__(self, fault=None):
        super().__init__()
        self.layer, self.head, self.fault = nn.Conv2d(2, 2, 3), nn.Linear(8, 1), fault

    def forward(self, x):
        x = self.layer(x)
        return self.head(x.view(len(x), -1) if self.fault == "view" else x.flatten(1))

    def loss(self, x, y):
        output = self(x)
        is_half, is_last = output.dtype is not torch.float32, not x.is_contiguous()
        if not torch.compiler.is_compiling():
            Clock.now += 0.1 * (0.5 if is_half else 1) * (0.4 if is_last else 1)
        return F.mse_loss(output.float(), y) * (2 if is_half and self.fault == "drift" else 1)


def images():
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(64, *shape, generator=generator) for shape in [(2, 4, 4), (1,)])
    return ArrayDataset({"x": x, "y": y})


def timed(estimator, data=None, **options):
    trainer = Trainer(estimator, current_device(), seed=0, verbose=False)
    return trainer.benchmark(images() if data is None else data, **options)


@pytest.mark.parametrize(("max_steps", "compiles"), [(5000, "auto"), (7000, True)])
def test_it_finds_the_fastest_and_changes_nothing(max_steps, compiles):
    estimator = Convolution()
    before, state = weights(estimator), torch.get_rng_state()
    timings = timed(estimator, batch_size=8, val_frac=0, max_steps=max_steps)
    assert [each["seconds"] for each in timings.trials] == pytest.approx(
        [0.1, 0.04, 0.05, 0.02, 0.01]
    )
    assert timings.fastest == {"precision": "bf16", "channels_last": True, "compile": compiles}
    assert f"pays for itself after 6,001 steps; this run has {max_steps:,}" in str(timings)
    assert 60 < Clock.now < 120  # It has compiled once, for all the rounds.
    differences = [each["loss_difference"] for each in timings.trials]
    assert differences[0] == 0 and differences[1] < 1e-5 < differences[2] < 0.02
    torch.testing.assert_close(weights(estimator), before, rtol=0, atol=0)
    assert estimator.layer.weight.is_contiguous()
    assert torch.get_rng_state().equal(state) and os.listdir() == []
    Trainer(estimator, **timings.fastest)


def test_a_setting_that_fails_is_listed_and_not_advised():
    timings = timed(Convolution("view"), batch_size=8, val_frac=0)
    assert timings.fastest == {"precision": "bf16", "channels_last": False, "compile": "auto"}
    assert "channels_last=True: RuntimeError: view size is not compatible" in str(timings)


def test_a_setting_that_changes_the_loss_is_not_advised():
    timings = timed(Convolution("drift"), DataLoader(images(), 8))
    assert timings.fastest == {"precision": "fp32", "channels_last": True, "compile": "auto"}
    assert timings.trials[2]["loss_difference"] == pytest.approx(1, abs=0.05)


def test_a_moment_in_which_the_machine_is_fast_misleads_nothing(monkeypatch):
    """The first run of all seems ten times as fast as it is."""
    monkeypatch.setattr(benchmark, "perf_counter", lambda: max(Clock.now / 10, Clock.now - 2.7))
    timings = timed(Convolution(), batch_size=8, val_frac=0, max_steps=10)
    assert timings.trials[0]["seconds"] == pytest.approx(0.1)
    assert timings.fastest == {"precision": "bf16", "channels_last": True, "compile": "auto"}


def test_a_machine_that_slows_down_is_not_held_against_the_last_setting(monkeypatch):
    """From the first compilation on, everything takes three times as long."""
    monkeypatch.setattr(benchmark, "perf_counter", lambda: max(Clock.now, 3 * Clock.now - 100))
    timings = timed(Convolution(), batch_size=8, val_frac=0, max_steps=10**5)
    assert [each["seconds"] for each in timings.trials[-2:]] == pytest.approx([0.02, 0.01])
    assert timings.fastest["compile"] is True


def slowly(item):
    Clock.now += 0.05  # In a worker, that is not the training process's clock.
    return item


@pytest.mark.slow
def test_workers_are_advised_for_items_that_are_slow_to_read():
    timings = timed(Convolution(), images().with_transform(slowly), batch_size=8, val_frac=0)
    assert timings.num_workers == min(2, len(os.sched_getaffinity(0)))
    assert f"num_workers={timings.num_workers}" in str(timings).splitlines()[-1]


def test_a_fault_of_the_set_up_itself_is_raised():
    with pytest.raises(TypeError, match="requires 'y'"):
        timed(Convolution(), ArrayDataset({"x": torch.ones(9, 2, 4, 4)}))


def on_ranks():
    benchmark.WINDOW_SECONDS, benchmark._MOST_ROUNDS = 0.01, 3
    compiler._Backend.__call__ = lambda self, graph, inputs: graph
    timings = trainer_of(Net()).benchmark(items(32), batch_size=8, val_frac=0)
    return timings.fastest, timings.trials


@pytest.mark.slow
def test_all_ranks_get_the_same_advice():
    first, second = launch(2, on_ranks)
    assert first == second and [each["error"] for each in first[1]] == [None] * 3
