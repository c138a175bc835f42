"""With `compile="auto"` a run has the bits of an eager one, whatever its Python does."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import random
import signal
import sys
import time
from collections import defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainlib import ArrayDataset, Estimator, NonFiniteError, Supervised, WindowDataset, per_step
from trainlib.sklearn import TrainlibClassifier, TrainlibRegressor
from trainlib.step import captured
from trainlib.step.capture import recording

from kit.callbacks import hooks
from kit.compare import untimed
from kit.replays import capture_at_once
from kit.trainers import quiet

STEPS = 36  # Three epochs, each with a short last batch.
SCALE, CALLS = 1.0, 0


@pytest.fixture
def replays(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "trainlib")  # A failure then shows why a step was eager.
    return capture_at_once(monkeypatch)


def fields():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(94, 8, generator=generator)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long()


class Net(Estimator):
    """`change` is applied to the hidden layer, and `parts` become attributes."""

    def __init__(self, change=lambda self, h: h, **parts):
        super().__init__()
        self.first, self.last, self.change = nn.Linear(8, 8), nn.Linear(8, 3), change
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.change(self, self.first(x)).tanh())

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)


def outcome(make, compile, data, batch_map, callbacks, settings, options):
    global SCALE, CALLS
    SCALE, CALLS = 1.0, 0
    torch.manual_seed(0)
    trainer = quiet(
        make(), device="cpu", seed=0, compile=compile, callbacks=callbacks(), **settings
    )
    data = data or ArrayDataset(dict(zip("xy", fields(), strict=True)))
    sizes = {} if isinstance(data, DataLoader) else {"batch_size": 8, "val_frac": 0}
    trainer.train(data, batch_map, **{"max_epochs": 3, **sizes, **options})
    return {
        "weights": trainer.estimator.state_dict(),
        "moments": [each.state_dict()["state"] for each in trainer.optimizers],
        "ema": trainer.ema.state_dict() if "ema_decay" in options else {},
    }, (untimed(trainer.history), CALLS)


def assert_as_eager(make, data=None, batch_map=None, callbacks=list, settings=(), **options):
    arguments = data, batch_map, callbacks, dict(settings), options
    eager, auto = (outcome(make, each, *arguments) for each in (False, "auto"))
    torch.testing.assert_close(auto[0], eager[0], rtol=0, atol=0)
    assert auto[1] == eager[1]


def layer(make):
    return lambda: Net(lambda self, h: self.layer(h), layer=make())


def of(change, **parts):
    return lambda: Net(change, **{name: make() for name, make in parts.items()})


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


def attended(self, h):
    return self.layer(h.view(-1, 2, 4)).flatten(1)


def stacked(self, h):
    parts = []
    for index, each in enumerate(self.layers):
        parts.append(each(h) * math.sqrt(index + 1))
    return torch.stack(parts).mean(0)


def recorded(self, h):
    self.record(size=h.square().mean(), columns=h.mean(0)[:2], constant=3)
    return h


def running_mean(self, h):
    with torch.no_grad():
        self.mean.lerp_(h.mean(0), 0.1)
    return h - self.mean


def literal(self, h):
    weights = torch.tensor([1.0, 2.0] * 4)
    weights *= 2
    return h * weights + torch.arange(8) / 8


REPLAYED = {
    "plain": Net,
    "dropout": layer(lambda: nn.Dropout(0.3)),
    "batch norm": layer(lambda: nn.BatchNorm1d(8)),
    "layer norm and GELU": layer(lambda: nn.Sequential(nn.LayerNorm(8), nn.GELU())),
    "RReLU": layer(nn.RReLU),
    "in place": layer(lambda: nn.ReLU(inplace=True)),
    "weight norm": layer(lambda: parametrizations.weight_norm(nn.Linear(8, 8))),
    "frozen": layer(lambda: nn.Linear(8, 8).requires_grad_(False)),
    "unused": of(lambda s, h: h, spare=lambda: nn.Linear(2, 2)),
    "convolution": layer(
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 2, 3, padding=1), nn.MaxPool1d(2), nn.Flatten()
        )
    ),
    "embedding": of(
        lambda s, h: h + s.table((h[:, 0] > 0).long()), table=lambda: nn.Embedding(2, 8)
    ),
    "transformer": of(
        attended, layer=lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    ),
    "GRU": of(
        lambda s, h: s.gru(h.view(-1, 2, 4))[0].flatten(1),
        gru=lambda: nn.GRU(4, 4, batch_first=True),
    ),
    "noise": of(lambda s, h: h + torch.randn_like(h) * torch.rand(())),
    "a shuffle": of(lambda s, h: h + h[torch.randperm(len(h))] / 4),
    "a list": of(stacked, layers=lambda: nn.ModuleList(nn.Linear(8, 8) for _ in range(2))),
    "getattr": of(lambda s, h: getattr(s, f"layer{1}")(h), layer1=lambda: nn.Linear(8, 8)),
    "records": of(recorded),
    "a running mean": of(running_mean, mean=lambda: nn.Buffer(torch.zeros(8))),
    "literals": of(literal),
    "a function with a backward": of(lambda s, h: Reversed.apply(h, 0.5)),
    "a named tuple": of(lambda s, h: Pair(h, 2).left),
    "a dataclass": of(lambda s, h: Boxed(h).value),
    "a partial": of(lambda s, h: s.act(h), act=lambda: partial(F.leaky_relu, negative_slope=0.3)),
    "constants of NumPy": of(lambda s, h: h * np.pi / np.sqrt(8)),
    "padding": of(lambda s, h: F.pad(h, (1, -1))),
    "a config with a path": of(
        lambda s, h: h * s.config["a"], config=lambda: {"a": 2, "b": Path()}
    ),
    "unused objects": of(lambda s, h: h, rng=random.Random, log=lambda: logging.getLogger("x")),
}


@pytest.mark.parametrize("case", REPLAYED)
def test_what_small_models_use_is_replayed(replays, no_warning, case):
    assert_as_eager(REPLAYED[case])
    assert len(replays) >= STEPS - 8


def counted(self, h):
    self.calls += 1
    return h * (1 + self.calls // 20)


def counted_globally(self, h):
    global CALLS
    CALLS += 1
    return h


def counted_in_a_cell():
    calls = 0

    def change(self, h):
        nonlocal calls
        calls += 1
        return h * (1 + calls // 20)

    return Net(change)


def counted_by_the_class():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return super().forward(x) * (1 + self.calls // 20)

    return Counting()


def counted_by_a_default():
    def change(self, h, seen=[]):  # noqa: B006
        seen += [None]
        return h * (1 + len(seen) // 20)

    return Net(change)


def counted_in_backward():
    calls = []

    class Counting(Reversed):
        @staticmethod
        def backward(ctx, gradient):
            calls.append(None)
            return gradient * (1 + len(calls) // 20), None

    return Net(lambda s, h: Counting.apply(h, 1))


def carried(self, h):
    self.state = 0.5 * self.state + h.detach().mean(0)
    return h + self.state


def nested_around_a_read(self, h):
    self.stack.append(None)
    self.first.requires_grad_(False)
    h = h * (len(self.stack) + (h.sum().item() > 1e9))
    self.first.requires_grad_(True)
    self.stack.pop()
    return h


def swapped_around_a_read(self, h):
    kept = self.last.bias.data
    self.last.bias.data = kept.sign()
    h = h * (1 + self.last.bias.sum().item())
    self.last.bias.data = kept
    return h


def rarely(self, h):
    global CALLS
    if h[0, 0] > 0.9:
        CALLS += 1
    return h


def caught(self, h):
    try:
        return h * (1 + (h[0, 0].item() > 0.9))
    except Exception:
        return h


def imported(self, h):
    import random

    return h * (1 + (random.random() > 0.9))


def reseeded(self, h):
    torch.manual_seed(1)
    return h + torch.rand(())


def hooked(self, h):
    h.register_hook(lambda gradient: gradient * (1 + (random.random() > 0.9)))
    return h


def late(value):
    """Give 1 for the first steps, in which a capture is compared, and then 2."""
    return 1 + (value > 20)


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


def in_array(self, h):
    self.array[0] += 1
    return h * late(self.array[0])


def with_a_metric(self, h):
    self.metric.update(h.detach().mean())
    self.record(mean=self.metric)
    return h


EAGER = {
    "an attribute": of(counted, calls=int),
    "a global": of(counted_globally),
    "a cell": counted_in_a_cell,
    "a class's attribute": counted_by_the_class,
    "a default": counted_by_a_default,
    "a backward": counted_in_backward,
    "an assigned tensor": of(carried, state=lambda: torch.zeros(8)),
    "the step": of(lambda s, h: h * late(s.progress.step)),
    "an iterator": of(lambda s, h: h * late(next(s.count)), count=itertools.count),
    "a generator": of(lambda s, h: h * late(next(s.count)), count=lambda: (n for n in range(99))),
    "a deque": of(lambda s, h: s.seen.append(1) or h * late(len(s.seen)), seen=deque),
    "a defaultdict": of(
        lambda s, h: h * late(s.seen[len(s.seen)] + len(s.seen)), seen=lambda: defaultdict(int)
    ),
    "slots": of(lambda s, h: h * late(s.count()), count=Slotted),
    "an array": of(in_array, array=lambda: np.zeros(1)),
    "a cache": of(lambda s, h: h * s.f(), f=lambda: functools.cache(lambda: 1)),
    "random": of(lambda s, h: h * (1 + (random.random() > 0.9))),
    "random, by name": of(
        lambda s, h: h * (1 + (getattr(random, "ran" + s.end)() > 0.9)), end=lambda: "dom"
    ),
    "random, imported": of(imported),
    "random, in a partial": of(
        lambda s, h: h * (1 + (s.f() > 0.9)), f=lambda: partial(random.random)
    ),
    "NumPy's random": of(lambda s, h: h * (1 + (np.random.rand() > 0.9))),
    "a generator of NumPy's": of(
        lambda s, h: h * (1 + (s.rng.random() > 0.9)), rng=lambda: np.random.default_rng(0)
    ),
    "a generator of torch's": of(
        lambda s, h: h + torch.rand((), generator=s.rng), rng=torch.Generator
    ),
    "a new seed": of(reseeded),
    "the clock": of(lambda s, h: h * (time.time() > 0)),
    "print": of(lambda s, h: print(end="") or h),
    "item": of(nested_around_a_read, stack=list),
    "item, with other data": of(swapped_around_a_read),
    "item, in a try": of(caught),
    "a branch": of(rarely),
    "tolist": of(lambda s, h: h * (1 + (h[0].tolist()[0] > 0.9))),
    "asarray": of(lambda s, h: h * (1 + (np.asarray(h.detach())[0, 0] > 0.9))),
    "a tensor of tensors": of(lambda s, h: h * torch.tensor([1 + (h[0, 0] > 0.9)])),
    "a list of tensors as an index": of(lambda s, h: h + h[[(h[0, 0] > 0.9).long()], :]),
    "tensor_split": of(lambda s, h: h + h.tensor_split((h[0, :1] > 0.9).long() + 1)[0].sum(0)),
    "a product": of(lambda s, h: h + h.relu().prod()),
    "a mask": of(lambda s, h: h + h[h > 0.9].sum()),
    "a tensor's hook": of(hooked),
    "a metric object": of(with_a_metric, metric=torchmetrics.MeanMetric),
    "recomputation": of(lambda s, h: checkpoint(F.dropout, h, use_reentrant=False)),
    "cumulative batch norm": layer(lambda: nn.BatchNorm1d(8, momentum=None)),
    "pruning": layer(lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)),
    "LSTM": of(
        lambda s, h: s.lstm(h.view(-1, 2, 4))[0].flatten(1),
        lstm=lambda: nn.LSTM(4, 4, batch_first=True),
    ),
    "a weight in no optimizer": of(
        lambda s, h: h * s.loose[0], loose=lambda: [torch.ones(8, requires_grad=True)]
    ),
}


@pytest.mark.parametrize("case", EAGER)
def test_python_that_may_act_otherwise_next_time_is_not_replayed(replays, no_warning, case):
    assert_as_eager(EAGER[case])
    assert not replays


class Changeable(Net):
    factor = 1.0

    def __init__(self):
        super().__init__(dropout=nn.Dropout(0.2), norm=nn.BatchNorm1d(8), act=nn.Tanh())
        self.settings = SimpleNamespace(gains=[1.0], table={"shift": 0.0})
        self.shift = torch.zeros(8)

    def forward(self, x):
        h = self.act(self.dropout(self.norm(self.first(x)))) * self.factor * SCALE
        h = h * self.settings.gains[0] + self.settings.table["shift"] + self.shift
        return self.last(
            F.softsign(h) + getattr(self, "extra", 0) + getattr(self.shift, "extra", 0)
        )


def set_scale(net, trainer, patch):
    global SCALE
    SCALE = 2.0


def set_data(net, trainer, patch):
    net.first.weight.data = net.first.weight.data * 0.5


def transpose(net, trainer, patch):
    net.first.weight.data = net.first.weight.data.t()


def new_moments(net, trainer, patch):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"] = torch.zeros_like(state["exp_avg"])


def new_layer(net, trainer, patch):
    net.last = nn.Linear(8, 3)
    trainer.optimizers[0].add_param_group({"params": net.last.parameters()})


def global_hook(net, trainer, patch):
    patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda m, i, out: out * 0.9)


CHANGES = {
    "an attribute": lambda net, *_: setattr(net, "factor", 2.0),
    "a new attribute": lambda net, *_: setattr(net, "extra", 0.5),
    "a tensor's attribute": lambda net, *_: setattr(net.shift, "extra", 0.5),
    "a class's attribute": lambda net, _, patch: patch.setattr(Changeable, "factor", 2.0),
    "a global": set_scale,
    "a list's item": lambda net, *_: net.settings.gains.insert(0, 2.0),
    "a dict's item": lambda net, *_: net.settings.table.update(shift=0.5),
    "a rate of dropout": lambda net, *_: setattr(net.dropout, "p", 0.5),
    "a mode": lambda net, *_: net.norm.eval(),
    "a module": lambda net, *_: setattr(net, "act", nn.ReLU()),
    "a module's class": lambda net, *_: setattr(net.act, "__class__", nn.Sigmoid),
    "a method": lambda net, *_: setattr(net.act, "forward", torch.sin),
    "a class's method": lambda net, _, patch: patch.setattr(nn.Tanh, "forward", lambda s, h: -h),
    "a function of torch's": lambda net, _, patch: patch.setattr(F, "softsign", torch.sin),
    "a function that torch calls": lambda net, _, patch: patch.setattr(torch, "tanh", torch.sin),
    "a tensor": lambda net, *_: setattr(net, "shift", torch.ones(8)),
    "a tensor's values": lambda net, *_: net.shift.add_(1),
    "a buffer": lambda net, *_: setattr(net.norm, "running_var", torch.full((8,), 3.0)),
    "a weight's memory": set_data,
    "a weight's strides": transpose,
    "shared memory": lambda net, *_: net.share_memory(),
    "freezing": lambda net, *_: net.first.requires_grad_(False),
    "pruning": lambda net, *_: prune.l1_unstructured(net.first, "weight", 0.5),
    "a forward hook": lambda net, *_: net.act.register_forward_hook(lambda m, i, out: -out),
    "a pre-hook": lambda net, *_: net.register_forward_pre_hook(lambda m, i: i[0] * 2),
    "a backward hook": lambda net, *_: net.act.register_full_backward_hook(
        lambda m, inputs, outputs: (-inputs[0],)
    ),
    "a global hook": global_hook,
    "a gradient hook": lambda net, *_: net.last.bias.register_hook(lambda grad: grad * 0),
    "an optimizer's hook": lambda net, trainer, _: trainer.optimizers[0].register_step_post_hook(
        lambda *_: net.last.bias.data.mul_(0.9)
    ),
    "moments": new_moments,
    "a rate": lambda net, trainer, _: trainer.optimizers[0].param_groups[0].update(lr=0.1),
    "a new layer": new_layer,
    "a step's gradients": lambda net, *_: net.shift.add_(net.first.weight.grad[0]),
}


@pytest.mark.parametrize("hook", ["on_step_end", "on_epoch_end"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_is_obeyed(replays, change, hook):
    def callbacks():
        patch.undo()

        def act(trainer, _):
            if trainer.step == (15 if hook == "on_step_end" else 12):
                CHANGES[change](trainer.estimator, trainer, patch)

        return [hooks(**{hook: act})]

    with pytest.MonkeyPatch.context() as patch:
        assert_as_eager(Changeable, callbacks=callbacks)
    assert replays[0] == 4


def test_a_step_is_captured_again_after_a_change(replays, monkeypatch):
    monkeypatch.setattr(captured, "STEPS_THAT_PAY", 0)

    def halve(trainer, row):
        trainer.estimator.factor /= 2

    assert_as_eager(Changeable, callbacks=lambda: [hooks(on_epoch_end=halve)])
    assert {10, 22, 34} <= set(replays)


def test_a_batch_map_and_a_scheduler_may_change_what_the_loss_reads(replays, monkeypatch):
    monkeypatch.setattr(captured, "STEPS_THAT_PAY", 0)

    def batch_map(batch, trainer):
        trainer.estimator.factor = 1 + trainer.step // 15
        return {"x": batch["x"] * random.random(), "y": batch["y"]}

    class Scheduled(Changeable):
        def schedulers(self, optimizers):
            def rate(step):
                self.dropout.p = 0.2 if step < 27 else 0.5
                return 1 / (1 + step)

            return [per_step(optim.lr_scheduler.LambdaLR(optimizers[0], rate))]

    assert_as_eager(Scheduled, batch_map=batch_map)
    assert len(replays) > 10


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "SGD": optim.SGD,
    "SGD with momentum": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "SGD, not fused": partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "RMSprop": optim.RMSprop,
}


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.2, "ema_decay": 0.9}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_clipping_and_the_ema(replays, name, options):
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        return Supervised(model, nn.CrossEntropyLoss(), optimizer=OPTIMIZERS[name])

    assert_as_eager(make, ArrayDataset(*fields()), log_every_steps=5, **options)
    assert len(replays) >= STEPS - 8


class Adversaries(Net):
    def loss(self, x):
        fake = self.first(torch.randn_like(x))
        yield (F.softplus(-self.last(x)) + F.softplus(self.last(fake.detach()))).mean()
        yield F.softplus(-self.last(fake)).mean()
        self.record(size=fake.square().mean())

    def optimizers(self, lr):
        return [optim.Adam(each.parameters(), lr) for each in (self.last, self.first)]


class Together(Adversaries):
    def loss(self, x, y):
        output = self(x)
        return F.cross_entropy(output, y), output.square().mean()


class Shared(Adversaries):
    loss = Net.loss


class Penalised(Net):
    def loss(self, x, y):
        output = self(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.cross_entropy(output, y) + slope.square().mean()


@pytest.mark.parametrize("kind", [Adversaries, Together, Shared, Penalised])
def test_every_form_of_loss(replays, kind):
    assert_as_eager(kind, max_grad_norm=0.5)
    assert len(replays) >= STEPS - 8


@pytest.mark.parametrize(
    "loss",
    [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits],
)
def test_the_losses_of_torch_are_replayed_in_silence(replays, capfd, loss):
    x, y = fields()
    assert_as_eager(lambda: Supervised(nn.Linear(8, 1), loss), ArrayDataset(x, y[:, None] / 2))
    assert len(replays) >= STEPS - 8 and capfd.readouterr() == ("", "")


def test_ignored_labels_summed_losses_and_bf16(replays):
    x, y = fields()
    data = ArrayDataset(x.numpy(), torch.where(x[:, 2] > -0.8, -100, y))  # Some batches have none.
    for loss, precision in [
        (F.cross_entropy, "bf16"),
        (nn.CrossEntropyLoss(reduction="sum"), "fp32"),
    ]:
        replays.clear()
        make = lambda: Supervised(nn.Linear(8, 3), loss)  # noqa: B023, E731
        assert_as_eager(make, data, settings={"precision": precision})
        assert len(replays) > 10


def sources():
    x, y = fields()
    series = np.sin(np.arange(102.0))[:, None]
    return {
        "a subset of float64 arrays": ArrayDataset(x.double().numpy(), y.numpy()).subset(
            range(2, 94)
        ),
        "strided tensors": ArrayDataset(torch.cat([x, x], 1)[:, ::2], y),
        "a sum": ArrayDataset(x[:40], y[:40]) + ArrayDataset(x[40:], y[40:]),
        "windows": WindowDataset(series, 8, 1),
    }


@pytest.mark.parametrize("source", sources())
def test_each_source_is_gathered_into_the_capture(replays, source):
    def make():
        if source != "windows":
            return Supervised(nn.Linear(8, 3), F.cross_entropy)
        return Supervised(nn.Sequential(nn.Flatten(), nn.Linear(8, 1)), F.mse_loss)

    assert_as_eager(make, sources()[source])
    assert len(replays) >= STEPS - 8


def test_a_loader_whose_batches_are_views_and_nested(replays):
    class Nested(Net):
        def loss(self, parts, power):
            return super().loss(parts["x"][0] ** power, parts["y"])

    def batch_map(batch):
        return {"parts": {"x": (batch[0][:, 1:],), "y": batch[1]}, "power": 2}

    x, y = fields()
    assert_as_eager(Nested, DataLoader(TensorDataset(torch.cat([x[:, :1], x], 1), y), 8), batch_map)
    assert len(replays) >= STEPS - 8


class Rebinding(Net):
    def loss(self, parts):
        parts["x"] = parts["x"] / 2
        parts["mask"] = parts["x"] > 0
        return super().loss(parts["x"] * parts["mask"], parts["y"])


class Reshaping(Net):
    def loss(self, parts):
        return super().loss(parts["x"].unsqueeze_(1)[:, 0], parts["y"])


@pytest.mark.parametrize(("kind", "is_faster"), [(Rebinding, 1), (Rebinding, 0), (Reshaping, 1)])
def test_a_loss_that_changes_its_batch(replays, monkeypatch, kind, is_faster):
    monkeypatch.setattr(captured, "MOST_RELATIVE_TIME", math.inf if is_faster else 0)
    assert_as_eager(kind, batch_map=lambda batch: {"parts": batch})
    assert bool(replays) == (kind is Rebinding)


def test_a_gradient_hook_sees_the_gradients_of_every_optimizer(replays):
    clip = hooks(on_gradients=lambda t, _: nn.utils.clip_grad_norm_(t.estimator.parameters(), 0.1))
    assert_as_eager(Shared, callbacks=lambda: [clip])
    assert len(replays) >= STEPS - 8


@pytest.mark.parametrize("kind", [TrainlibClassifier, TrainlibRegressor])
def test_the_estimators_for_scikit_learn_are_replayed(replays, kind):
    kind(max_epochs=3, batch_size=8, random_state=0).fit(*(each.numpy() for each in fields()))
    assert len(replays) > 20


def test_what_a_hook_keeps_is_not_overwritten(replays):
    kept = []

    def callbacks():
        return [
            hooks(
                on_step_end=lambda t, values: kept.extend(
                    [values["loss"], values["size"], t.estimator.last.bias.grad[0]]
                ),
                on_gradients=lambda t, _: kept.append(t.estimator.first.bias.grad[0]),
            )
        ]

    assert_as_eager(of(recorded), callbacks=callbacks)
    eager, auto = torch.stack(kept).chunk(2)
    assert torch.equal(auto, eager) and len(replays) >= STEPS - 8


def poisoned():
    x, y = fields()
    x[70] = math.nan
    return ArrayDataset({"x": x, "y": y})


IN_ORDER = {"batch_size": 8, "val_frac": 0, "dataloader_kwargs": {"shuffle": False}}


def test_a_nan_is_skipped_or_raised_at_its_own_step(replays):
    assert_as_eager(Changeable, poisoned(), on_nonfinite="skip", **IN_ORDER)
    trainer = quiet(Changeable(), device="cpu")
    with pytest.raises(NonFiniteError, match="step 9;"):
        trainer.train(poisoned(), **IN_ORDER)
    assert trainer.step == replays[-1] == 8
    assert all(each.isfinite().all() for each in trainer.estimator.state_dict().values())


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(8))

    def forward(self, h):
        self.mean = 0.8 * self.mean + 0.2 * h.detach().mean(0)
        return h - self.mean


def test_a_skipped_step_does_not_hide_that_a_buffer_is_assigned(replays, monkeypatch):
    monkeypatch.setattr(captured, "STEPS_THAT_PAY", 0)  # So that every step is traced.
    x, y = fields()
    x[[48, 72]] = math.nan  # One of these steps is the second of an attempt.
    assert_as_eager(layer(Centred), ArrayDataset({"x": x, "y": y}), on_nonfinite="skip", **IN_ORDER)
    assert not replays


def test_a_signal_is_acted_on_at_its_own_step(replays, monkeypatch):
    replay = captured.CapturedStep._replay

    def signalled(self, *arguments):
        if self._link.step == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return replay(self, *arguments)

    monkeypatch.setattr(captured.CapturedStep, "_replay", signalled)
    trainer = quiet(Net(), device="cpu")
    with pytest.raises(KeyboardInterrupt):
        trainer.train(poisoned(), **IN_ORDER)
    assert trainer.step == 8


def test_a_kernels_error_says_how_to_see_its_place(replays):
    x, y = fields()
    y[70] = 5
    with pytest.raises(IndexError, match=r"(?s)out of bounds.*compile=False"):
        quiet(Net(), device="cpu").train(ArrayDataset({"x": x, "y": y}), **IN_ORDER)


def test_a_debugger_sees_every_step(replays):
    calls = []
    sys.settrace(lambda frame, *_: calls.append(frame.f_code) if frame.f_code else None)
    try:
        outcome(Net, "auto", None, None, list, {}, {})
    finally:
        sys.settrace(None)
    assert calls.count(Net.loss.__code__) == STEPS


def test_the_memory_of_a_capture_is_limited(replays, monkeypatch, caplog):
    monkeypatch.setattr(recording, "MOST_BYTES", 1000)
    assert_as_eager(Net)
    assert not replays and "its tensors take more than" in caplog.text


@pytest.mark.parametrize(("epochs", "is_captured"), [(16, False), (18, True)])
def test_it_begins_only_where_enough_steps_remain(replays, monkeypatch, epochs, is_captured):
    monkeypatch.setattr(captured, "FEWEST_STEPS", 200)
    outcome(Net, "auto", None, None, list, {}, {"max_epochs": epochs})
    assert bool(replays) == is_captured


def test_it_stays_only_if_it_is_faster(replays, monkeypatch):
    monkeypatch.setattr(captured, "MOST_RELATIVE_TIME", 0)
    assert_as_eager(Net)
    assert len(replays) < 2 * captured.COMPARISONS
