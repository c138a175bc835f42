"""A compiled run is the eager run. On the CPU few tests pay for generating machine code."""

import logging
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim.lr_scheduler import OneCycleLR

from trainlib import ArrayDataset, NonFiniteError, Trainer, per_step
from trainlib.callbacks import console
from trainlib.step import compiler, direct
from trainlib.utils import torch_compat

from kit.callbacks import hooks
from kit.compare import assert_same_history, assert_same_weights
from kit.data import labelled, values
from kit.models import Classifier, Two, variant
from kit.trainers import quiet

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.devices("cpu", "cuda")]

OPTIONS = {"batch_size": 16, "max_epochs": 3, "lr": 0.02, "max_grad_norm": 0.3}


@pytest.fixture
def graphs(monkeypatch, caplog, device):
    """Collects the graphs that dynamo captures. On the CPU it runs them uncompiled."""
    from torch._dynamo.backends.debugging import aot_eager

    found, inductor = [], torch_compat.inductor

    def backend(graph, inputs, options):
        found.append(graph)
        return (aot_eager if device == "cpu" else partial(inductor, options=options))(graph, inputs)

    monkeypatch.setattr(torch_compat, "inductor", backend)
    caplog.set_level(logging.INFO, "trainlib")
    return found


class Restless(Classifier):
    """Everything that plain tracing would freeze."""

    def __init__(self):
        super().__init__()
        self.net.insert(2, nn.Dropout(0.3))
        self.net.insert(1, nn.BatchNorm1d(8))
        self.net[0].bias = None  # BatchNorm cancels it, and Adam would amplify the rounding.
        self.unused = nn.Linear(2, 2)
        self.register_buffer("strength", torch.tensor(1.0))

    def loss(self, x, y):
        fit = F.cross_entropy(self(x), y)
        self.record(fit=fit)
        return fit * self.strength

    def epoch_step(self):
        self.strength *= 0.5

    def optimizers(self, lr):
        return torch.optim.AdamW(self.parameters(), lr=lr, weight_decay=0.1)

    def schedulers(self, optimizers):
        return [per_step(OneCycleLR(optimizers[0], 0.02, total_steps=12))]


def assert_like_eager(make, data=None, settings=None, tolerance=2e-5, **options):
    runs = [quiet(make(), seed=0, compile=flag, **settings or {}) for flag in (False, True)]
    for trainer in runs:
        trainer.train(data or labelled(), **{**OPTIONS, **options})
    assert_same_weights(runs[0].estimator, runs[1].estimator, tolerance)
    assert_same_history(runs[1].history, runs[0].history, 10 * tolerance)
    return runs[1]


def test_machine_code_matches_eager(caplog):
    caplog.set_level(logging.INFO, "trainlib")
    assert_like_eager(Restless)
    assert caplog.text.count("compile:") == 2
    assert "compiling the step" in caplog.messages[0]
    assert "clipping and update run as one graph" in caplog.text


class Remembering(Classifier):
    """It keeps tensors from one step to the next."""

    def __init__(self):
        super().__init__()
        self.register_buffer("carried", torch.zeros(2))
        self.last = torch.zeros(())

    def loss(self, x, y):
        output = self(x) + self.carried
        if self.training:
            self.carried, self.last = output.detach().mean(0), output.detach().sum()
        return F.cross_entropy(output, y)


def test_what_a_step_gives_and_keeps_outlives_the_next(graphs):
    kept = []
    keep = hooks(on_step_end=lambda t, values: kept.extend([values["loss"], t.estimator.last]))
    assert_like_eager(Remembering, labelled(96), {"callbacks": [keep]}, val_frac=0)
    eager, compiled = torch.stack(kept).chunk(2)
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=0)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    assert_like_eager(Classifier, settings={"precision": precision}, tolerance=5e-3)


def test_training_in_another_thread(graphs):
    with ThreadPoolExecutor() as pool:
        pool.submit(assert_like_eager, Classifier).result()
    assert graphs


@pytest.mark.devices("cpu")
def test_the_time_left_does_not_count_compiling(graphs, monkeypatch, capsys):
    def now():
        return 1000.0 * len(graphs) + trainer.step  # A graph takes 1,000 s, and a step 1 s.

    trainer = Trainer(Classifier(), "cpu", None, None, compile=True)
    monkeypatch.setattr(compiler, "perf_counter", now)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=now))
    trainer.train(labelled(64), **OPTIONS, val_frac=0)
    # The first step is silent for over a minute, so it gets a line, as do the epochs of 4 steps.
    assert re.findall(r"(\S+) left", capsys.readouterr().out) == ["0:11", "0:08", "0:04"]


def test_checkpoints_pass_both_ways_and_one_graph_serves_every_call(graphs, device):
    eager = quiet(Restless(), seed=0)
    eager.train(labelled(), **{**OPTIONS, "max_epochs": 4})
    for compile, limits in [(False, [1]), (True, [2, 3]), (False, [4])]:
        trainer = quiet(Restless(), device=device, chkpt_dir="chkpt", seed=0, compile=compile)
        for limit in limits:
            trainer.train(labelled(), **{**OPTIONS, "max_epochs": limit}, resume_latest=True)
    assert_same_weights(trainer.estimator, eager.estimator, 2e-5)
    assert len(graphs) == 1


def annealed(self, x, y):
    return F.cross_entropy(self(x), y) * self.beta + self(x).mean()


def penalised(self, x, y):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
    return F.cross_entropy(self(x), y) + slope.square().mean()


def halve(self):
    self.beta /= 2


CHANGING = {
    "attribute": {"loss": annealed, "beta": 1.0, "epoch_step": halve},
    "random": {"loss": lambda s, x, y: F.cross_entropy(s(x * random.random()), y)},
    "numpy": {"loss": lambda s, x, y: F.cross_entropy(s(x * np.random.beta(1, 1)), y)},
    "numpy rand": {"loss": lambda s, x, y: F.cross_entropy(s(x * np.random.rand()), y)},
    "branch": {"loss": lambda s, x, y: F.cross_entropy(s(x if random.random() < 0.5 else -x), y)},
    "progress": {"loss": lambda s, x, y: F.cross_entropy(s(x * (s.progress.step + 1) / 9), y)},
    "skipped": {"loss": lambda s, x, y: None if s.progress.step == 1 else s(x).square().mean()},
    "double backward": {"loss": penalised},
}


@pytest.mark.parametrize("case", CHANGING)
def test_python_state_behaves_as_in_eager_mode(graphs, caplog, case):
    assert_like_eager(partial(variant, Classifier, **CHANGING[case]))
    assert len(graphs) <= 3
    assert bool(graphs) == ("run as one graph" in caplog.text) != ("run eagerly" in caplog.text)
    is_too_new = case == "double backward" and torch.__version__ < "2.13"
    assert graphs or is_too_new or case in ("random", "numpy", "numpy rand", "branch")


@pytest.mark.parametrize(
    ("methods", "options", "reason"),
    [
        ({}, {"accumulate": 2}, "accumulated"),
        ({"optimizers": lambda s, lr: torch.optim.SGD(s.parameters(), lr, 0.9)}, {}, "not a plain"),
    ],
)
def test_gradients_alone_are_captured_where_the_update_cannot_be(
    graphs, caplog, methods, options, reason
):
    assert_like_eager(partial(variant, Classifier, **methods), **options)
    assert len(graphs) == 1
    assert reason in caplog.text


def test_an_attribute_that_keeps_changing_ends_in_eager_steps(graphs, caplog):
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_like_eager(partial(variant, Classifier, **CHANGING["attribute"]))
    assert len(graphs) == 1
    assert "run eagerly" in caplog.text


def test_simultaneous_losses(graphs):
    def optimizers(self):
        return torch.optim.Adam([self.g], 0.1), torch.optim.Adam([self.d], 0.2, weight_decay=0.5)

    make = partial(variant, Two, loss=lambda s: (s(), s() ** 2), optimizers=optimizers)
    assert_like_eager(make, values(1, 1), val_frac=0, lr=None)
    assert len(graphs) == 1


class Adversaries(Classifier):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, x):
        fake = self(torch.randn_like(x))
        yield (F.softplus(-self.critic(x[:, :2])) + F.softplus(self.critic(fake.detach()))).mean()
        yield F.softplus(-self.critic(fake)).mean() if self.progress.step % 2 else None

    def optimizers(self, lr):
        return [torch.optim.Adam(net.parameters(), lr) for net in (self.critic, self.net)]


def test_a_yielding_loss_sees_the_update_before_it(caplog):
    caplog.set_level(logging.INFO, "trainlib")
    assert_like_eager(Adversaries)
    assert "clipping and update run as one graph" in caplog.text
    assert "eagerly" not in caplog.text


def test_a_graph_from_before_the_update_is_still_refused(graphs):
    def loss(self):
        h = self.g * self.d
        yield h
        yield h**2

    def optimizers(self):
        return torch.optim.Adam([self.g]), torch.optim.Adam([self.d])

    with pytest.raises(RuntimeError, match="return the losses as a tuple"):
        quiet(variant(Two, loss=loss, optimizers=optimizers), compile=True).train(values(1, 1))


def test_a_yielding_loss_with_other_optimizers_runs_eagerly_and_says_so(graphs, caplog):
    assert_like_eager(Two, values(1, 1), val_frac=0, lr=None)
    assert "loss yields" in caplog.text
    assert not graphs


def test_the_graph_applies_no_update_that_is_not_finite(graphs):
    def poison(batch):
        return {**batch, "x": batch["x"] / (batch["y"].sum() % 2)}

    data = labelled(64).with_batch_transform(poison)
    trainer = assert_like_eager(Restless, data, val_frac=0, on_nonfinite="skip")
    steps = next(iter(trainer.optimizers[0].state.values()))["step"]
    assert 0 < steps < trainer.step
    with pytest.raises(NonFiniteError):
        trainer.train(data, batch_size=16, val_frac=0, max_epochs=4)
    assert all(tensor.isfinite().all() for tensor in trainer.estimator.state_dict().values())


@pytest.fixture
def direct_calls(monkeypatch):
    calls, call = [], direct.DirectCall.__call__
    monkeypatch.setattr(direct.DirectCall, "__call__", lambda *a: calls.append(1) or call(*a))
    return calls


class Steady(Restless):
    def schedulers(self):
        return []


@pytest.mark.devices("cpu")
def test_a_run_calls_its_graph_directly_and_gets_the_same_bits(graphs, direct_calls):
    x, y = labelled(160).batch(range(160)).values()
    x[100] = torch.nan
    options = {**OPTIONS, "val_frac": 0, "on_nonfinite": "skip"}
    runs = [
        quiet(Steady(), seed=0, compile=True, callbacks=callbacks)
        for callbacks in ([], [hooks(on_step_end=lambda *_: None)])
        if torch.manual_seed(0)
    ]
    for trainer in runs:
        trainer.train(ArrayDataset({"x": x, "y": y}), **options)
    assert len(direct_calls) == 7 + 9 + 9
    assert_same_weights(runs[0].estimator, runs[1].estimator, 0)
    assert_same_history(runs[0].history, runs[1].history, 0)


def logging_losses(self, x, y):
    self.seen.append((loss := F.cross_entropy(self(x), y)).detach())
    return loss


def stepped(self, x, y):
    return F.cross_entropy(self(x), y) * (1 if self.progress.step < 6 else -1)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("loss", [logging_losses, stepped, Remembering.loss])
def test_a_graph_whose_python_matters_is_never_called_directly(graphs, direct_calls, loss):
    def make():
        return variant(Remembering, loss=loss, seen=[])

    trainer = assert_like_eager(make, labelled(160), val_frac=0, max_epochs=1)
    assert graphs and not direct_calls
    assert len(trainer.estimator.seen) in (0, 10, 11)  # The first batch is also watched apart.


def first_weight(trainer):
    return trainer.estimator.net[0].weight


def new_moments(trainer):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"] = torch.zeros_like(state["exp_avg"])


def shrink(optimizer, *arguments):
    optimizer.param_groups[0]["params"][0].data.mul_(0.9)


def transposed(trainer):
    first_weight(trainer).data = first_weight(trainer).data.t().contiguous().t()


LATE_CHANGES = {
    "gradient hook": lambda t: first_weight(t).register_hook(lambda grad: grad * 0),
    "optimizer hook": lambda t: t.optimizers[0].register_step_post_hook(shrink),
    "forward hook": lambda t: t.estimator.net[0].register_forward_hook(lambda m, i, out: -out),
    "pre-hook": lambda t: t.estimator.net.register_forward_pre_hook(lambda m, i: i[0] * 2),
    "backward hook": lambda t: t.estimator.net[2].register_full_backward_hook(
        lambda m, inputs, outputs: (-inputs[0],)
    ),
    "moments": new_moments,
    "maximize": lambda t: t.optimizers[0].param_groups[0].update(maximize=True),
    "strides": transposed,
    "pruning": lambda t: prune.l1_unstructured(t.estimator.net[0], "weight", 0.5),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_what_a_callback_changes_later_is_obeyed(graphs, change):
    def on_step_end(trainer, values):
        if trainer.step == 2:
            LATE_CHANGES[change](trainer)

    trainer = assert_like_eager(
        Classifier, settings={"callbacks": [hooks(on_step_end=on_step_end)]}
    )
    untouched = quiet(Classifier(), seed=0).train(labelled(), **OPTIONS)
    is_same = torch.allclose(first_weight(trainer), untouched.net[0].weight, atol=1e-4)
    assert graphs and is_same == (change == "strides")


def test_a_forward_hook_added_between_calls(graphs):
    runs = [quiet(Classifier(), seed=0, compile=flag) for flag in (False, True)]
    for trainer in runs:
        trainer.train(labelled(), **{**OPTIONS, "max_epochs": 1})
        LATE_CHANGES["forward hook"](trainer)
        trainer.train(labelled(), **OPTIONS)
    assert_same_weights(runs[0].estimator, runs[1].estimator, 2e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_that_calls_backward_itself(graphs, caplog, accumulate):
    def loss(self, x, y):
        if self.training:
            self(x).square().mean().backward()
        return F.cross_entropy(self(x), y)

    assert_like_eager(partial(variant, Classifier, loss=loss), accumulate=accumulate)
    assert accumulate > 1 or "loss calls backward() itself" in caplog.text


def test_lazy_layers_are_captured_once_they_are_built(graphs):
    def make():
        estimator = Classifier()
        estimator.net[0] = nn.LazyLinear(8)
        return estimator

    assert_like_eager(make)
    assert len(graphs) == 1
