import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint

from trainlib import ArrayDataset, Estimator, Supervised, Trainer, per_epoch, per_step

from kit.callbacks import hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.models import Classifier, One, Two, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


def train(estimator, data=None, settings=None, **options):
    trainer = quiet(estimator, **settings or {})
    trainer.train(data or values(1), **{"max_epochs": 1, **IN_ORDER, **options})
    return trainer


def alternating(self):
    yield self.g * self.d
    yield (self.g * self.d) ** 2


def simultaneous(self):
    h = self.g * self.d
    return h, h**2


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (Two.loss, (1.7, 2.4)),
        (simultaneous, (1.7, 0.6)),
        (alternating, (1.7, 1.266)),
        (lambda self: self.g * self.d, (1.7, 2.8)),
        (lambda self: (None, self.d**2), (2.0, 2.4)),
    ],
)
def test_forms_of_loss(loss, expected, batches):
    estimator = variant(Two, loss=loss)
    train(estimator, values(*[1] * batches), batch_size=1, accumulate=batches)
    assert (estimator.g.item(), estimator.d.item()) == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", [SGD, Adam, partial(Adam, foreach=False)])
@pytest.mark.parametrize("own_graph", [False, True])
def test_a_graph_from_before_the_step_is_explained(optimizer, own_graph):
    def loss(self):
        h, other = self.g * self.d, (self.g * self.d) ** 2
        yield h
        yield other if own_graph else h**2

    def optimizers(self):
        return optimizer([self.g], lr=0.1), optimizer([self.d], lr=0.1)

    with pytest.raises(RuntimeError, match="return the losses as a tuple"):
        train(variant(Two, loss=loss, optimizers=optimizers))


class Vectors(Estimator):
    def __init__(self, a=(3.0, 4.0), b=(6.0, 8.0)):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.register_buffer("slopes", torch.tensor([a, b]), persistent=False)

    def forward(self): ...

    def loss(self):
        return (self.a * self.slopes[0]).sum(), (self.b * self.slopes[1]).sum()

    def optimizers(self):
        return {"a": SGD([self.a], lr=1), "b": SGD([self.b], lr=1)}


@pytest.mark.parametrize(
    ("limit", "b"), [([1, None], (6, 8)), ({"a": 1}, (6, 8)), (1, (0.6, 0.8))], ids=str
)
def test_each_optimizer_is_clipped_apart(limit, b):
    estimator = Vectors()
    row = train(estimator, max_grad_norm=limit).history[1]
    assert (-estimator.a).tolist() == pytest.approx((0.6, 0.8), abs=1e-6)
    assert (-estimator.b).tolist() == pytest.approx(b, abs=1e-6)
    assert (row["train/grad_norm_a"], row["train/grad_norm_b"]) == (5, 10)


def test_fp16_hooks_and_clipping_see_true_gradients():
    estimator, seen = Vectors((0.3, 0.4)), []
    watch = hooks(
        on_gradients=lambda t, o: seen.append(o.param_groups[0]["params"][0].grad.tolist())
    )
    train(estimator, settings={"precision": "fp16", "callbacks": [watch]}, max_grad_norm=1)
    assert seen == [pytest.approx((0.3, 0.4)), [6, 8]]
    assert (-estimator.a).tolist() == pytest.approx((0.3, 0.4))


def test_a_step_is_one_round_of_updates():
    updates = []
    settings = {"callbacks": [hooks(on_gradients=lambda t, optimizer: updates.append(optimizer))]}
    trainer = train(Two(), values(1, 1, 1), settings, batch_size=1, max_steps=10, max_epochs=None)
    assert trainer.step == trainer.total_steps == 10
    assert updates == list(trainer.optimizers) * 10
    assert trainer.history["step"] == [0, 3, 6, 9, 10]


def test_unequal_batches_accumulate_by_item():
    trainer = train(One(), values(1, 1, 1, 5), batch_size=3, accumulate=2)
    assert trainer.estimator.w.item() == pytest.approx(-0.2)


def test_accumulation_by_token_leaves_out_a_batch_with_none():
    estimator = variant(
        One,
        loss=lambda self, x: self(x).sum() / x.count_nonzero(),
        batch_weight=lambda self, x: x.count_nonzero(),
    )
    train(estimator, values([1, 1, 1], [0, 0, 0], [5, 0, 0]), batch_size=1, accumulate=3)
    assert estimator.w.item() == pytest.approx(-0.2)


def test_a_skipped_loss_is_left_out_of_the_mean():
    estimator = variant(One, loss=lambda self, x: None if x[0] > 9 else self(x).mean())
    train(estimator, values(1, 10, 3), batch_size=1, accumulate=3)
    assert estimator.w.item() == pytest.approx(-0.2)


def test_a_short_last_step_counts_in_full():
    trainer = train(One(), values(1, 1, 1, 1, 1), batch_size=1, accumulate=4)
    assert trainer.estimator.w.item() == pytest.approx(-0.2)


class Gan(Estimator):
    def __init__(self, form, schedule=None):
        super().__init__()
        torch.manual_seed(3)
        self.maker = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        self.form, self.schedule = form, schedule

    def forward(self, noise):
        return self.maker(noise)

    def critic_loss(self, x, fake):
        return (F.softplus(-self.critic(x)) + F.softplus(self.critic(fake))).mean()

    def maker_loss(self, fake):
        return F.softplus(-self.critic(fake)).mean()

    def loss(self, x, z):
        fake = self(z)
        if self.form == "yield":
            return self.in_turn(x, fake)
        losses = self.critic_loss(x, fake), self.maker_loss(fake)
        return losses if self.form == "tuple" else losses[0] + 2 * losses[1]

    def in_turn(self, x, fake):
        yield self.critic_loss(x, fake.detach())
        yield self.maker_loss(fake)

    def optimizers(self):
        return Adam(self.critic.parameters(), 0.01), SGD(self.maker.parameters(), 0.1, momentum=0.9)

    def schedulers(self, optimizers):
        wrap = {"step": per_step, "epoch": per_epoch}.get(self.schedule)
        return [wrap(lr_scheduler.ExponentialLR(each, 0.8)) for each in optimizers] if wrap else []


def plain_gan(gan, x, z, size, limit, dtype=None):
    optimizers = gan.optimizers()
    schedulers = [lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    groups = [list(gan.critic.parameters()), list(gan.maker.parameters())]
    autocast = partial(torch.autocast, "cpu", dtype, dtype is not None, cache_enabled=False)

    def apply(index, gradients):
        for parameter, gradient in zip(groups[index], gradients, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(groups[index], limit or math.inf)
        optimizers[index].step()
        if gan.schedule == "step":
            schedulers[index].step()

    for _ in range(2):
        for real, noise in zip(x.split(size), z.split(size), strict=True):
            with autocast():
                fake = gan(noise)
                losses = [gan.critic_loss(real, fake), gan.maker_loss(fake)]
            if gan.form == "tensor":
                losses = [losses[0] + 2 * losses[1]] * 2
            found = [torch.autograd.grad(losses[i], groups[i], retain_graph=True) for i in (0, 1)]
            apply(0, found[0])
            if gan.form == "yield":
                with autocast():
                    found[1] = torch.autograd.grad(gan.maker_loss(fake), groups[1])
            apply(1, found[1])
        for scheduler in schedulers if gan.schedule == "epoch" else ():
            scheduler.step()
    return gan


@pytest.mark.parametrize("schedule", [None, "step", "epoch"])
@pytest.mark.parametrize("limit", [None, 0.1])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("form", ["tensor", "yield", "tuple"])
def test_matches_a_plain_loop(form, accumulate, limit, schedule):
    x, z, gan = torch.randn(31, 4), torch.randn(31, 4), Gan(form, schedule)
    options = {"batch_size": 4, "accumulate": accumulate, "max_grad_norm": limit, "max_epochs": 2}
    train(gan, ArrayDataset({"x": x, "z": z}), **options)
    assert_same_weights(gan, plain_gan(Gan(form, schedule), x, z, 4 * accumulate, limit), 5e-6)


def test_a_yielding_loss_sees_fresh_weights_under_autocast():
    x, z, gan = torch.randn(16, 4), torch.randn(16, 4), Gan("yield")
    settings = {"precision": "bf16"}
    train(gan, ArrayDataset({"x": x, "z": z}), settings, batch_size=8, max_epochs=2)
    assert_same_weights(gan, plain_gan(Gan("yield"), x, z, 8, None, torch.bfloat16), 1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_classifier_matches_a_plain_autocast_loop(precision, device):
    def loss(self, x, y):
        return 30 * F.cross_entropy(self(x), y)  # Large enough for fp16 to overflow at first.

    trainer = quiet(variant(Classifier, loss=loss), seed=5, precision=precision, device=device)
    trainer.train(labelled(), batch_size=8, max_epochs=3, lr=0.01, max_grad_norm=1)
    batches, _ = Trainer.get_dataloaders(labelled(), 8, seed=5)
    plain = variant(Classifier, loss=loss).to(device)
    optimizer, scaler = (
        Adam(plain.parameters(), 0.01),
        torch.GradScaler(device, enabled=precision == "fp16"),
    )
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    for batch in (batch for _ in range(3) for batch in batches):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=precision != "fp32"):
            value = plain.loss(batch["x"].to(device), batch["y"].to(device))
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(plain.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert precision != "fp16" or scaler.get_scale() < 65536
    assert_same_weights(trainer.estimator, plain, 1e-6 if precision == "fp32" else 1e-4)


def test_grad_mode_around_a_yield_stays_inside_the_loss():
    def loss(self):
        first = self.g * self.d
        with torch.no_grad():
            yield first
            assert not torch.is_grad_enabled()
        yield self.d**2

    seen = []
    watch = hooks(on_gradients=lambda t, o: seen.append(torch.is_grad_enabled()))
    trainer = train(variant(Two, loss=loss), settings={"callbacks": [watch]})
    assert seen == [True, True]
    assert trainer.estimator.d.item() == pytest.approx(2.4)


@pytest.mark.parametrize("form", [tuple, iter])
def test_reentrant_checkpointing_gets_its_gradients(form):
    def loss(self):
        one = torch.ones((), requires_grad=True)
        return form(
            checkpoint(lambda o, p=p: o * p**2, one, use_reentrant=True) for p in (self.g, self.d)
        )

    estimator = train(variant(Two, loss=loss)).estimator
    assert (estimator.g.item(), estimator.d.item()) == pytest.approx((1.6, 2.4))


STOCK = [name for name, kind in vars(torch.optim).items() if hasattr(kind, "zero_grad")]


@pytest.mark.parametrize("name", sorted(set(STOCK) - {"Optimizer", "SparseAdam"}))
def test_every_torch_optimizer_matches_its_own_loop(name):
    x, y = points(24)
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Tanh(), nn.Linear(3, 2, bias=False))
    plain = copy.deepcopy(model)
    trainer = quiet(Supervised(model, F.cross_entropy, optimizer=name))
    for epochs in (1, 2):
        trainer.train(ArrayDataset(x, y), lr=0.01, batch_size=12, max_epochs=epochs, **IN_ORDER)
    optimizer = getattr(torch.optim, name)(plain.parameters(), lr=0.01)
    for rows in [slice(12), slice(12, 24)] * 2:

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := F.cross_entropy(plain(x[rows]), y[rows])).backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(model, plain, 1e-5)


@pytest.mark.parametrize("sparse", [torch.optim.SparseAdam, SGD, torch.optim.Adagrad])
@pytest.mark.devices("cpu", "cuda")  # It has sparse gradients.
def test_sparse_beside_dense_with_clipping(sparse):
    class Bag(Estimator):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.head = nn.Embedding(9, 3, sparse=True), nn.Linear(3, 1)

        def forward(self, ids):
            return self.head(self.table(ids))

        def loss(self, ids):
            return self(ids).square().mean()

        def optimizers(self):
            return sparse(self.table.parameters(), lr=0.1), Adam(self.head.parameters(), 0.1)

    ids, plain = torch.tensor([1, 1, 4, 7]), Bag()
    with torch.sparse.check_sparse_tensor_invariants():
        trainer = train(Bag(), ArrayDataset({"ids": ids}), max_grad_norm=[0.01, None], max_epochs=2)
        optimizers = plain.optimizers()
        for _ in range(2):
            plain.zero_grad()
            plain.loss(ids).backward()
            plain.table.weight.grad *= 0.01 / (plain.table.weight.grad.to_dense().norm() + 1e-6)
            for optimizer in optimizers:
                optimizer.step()
    assert_same_weights(trainer.estimator, plain, 1e-5)


@pytest.mark.parametrize(("given", "fused"), [({}, True), ({"foreach": True}, None)], ids=str)
def test_fusing_respects_the_author_and_their_hooks(given, fused):
    calls = []

    def optimizers(self):
        optimizer = Adam(self.parameters(), **given)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    trainer = train(variant(Classifier, optimizers=optimizers), labelled(), batch_size=10)
    assert trainer.optimizers[0].param_groups[0]["fused"] is fused
    assert len(calls) == 5


def test_complex_parameters_train_unfused():
    estimator = variant(One, loss=lambda s: (s.w - 1j).abs(), optimizers=Estimator.optimizers)
    estimator.w = nn.Parameter(torch.zeros((), dtype=torch.cfloat))
    train(estimator, lr=0.1)
    assert estimator.w.item() == pytest.approx(0.1j)


def test_moments_follow_the_weights_into_channels_last():
    data = ArrayDataset(torch.randn(12, 3, 5, 5), torch.randn(12, 4, 3, 3))

    def run(directory, layouts):
        for epochs, layout in enumerate(layouts, 1):
            torch.manual_seed(0)
            estimator = Supervised(nn.Conv2d(3, 4, 3), F.mse_loss)
            trainer = quiet(estimator, chkpt_dir=directory, channels_last=layout)
            trainer.train(data, max_epochs=epochs, batch_size=4, lr=0.05, resume_latest=True)
        return estimator

    mixed = run("mixed", [False, True])
    assert mixed.model.weight.is_contiguous(memory_format=torch.channels_last)
    assert_same_weights(mixed, run("plain", [False, False]), 1e-5)


def test_a_layer_unfrozen_between_calls_trains_and_the_rest_keep_their_moments():
    def optimizers(self):
        return Adam([p for p in self.parameters() if p.requires_grad])

    estimator = variant(Classifier, optimizers=optimizers)
    first, last = estimator.net[0].requires_grad_(False), estimator.net[2]
    trainer = train(estimator, labelled(), batch_size=25)
    assert torch.equal(first.weight.cpu(), Classifier().net[0].weight)
    first.requires_grad_(True)
    trainer.train(labelled(), batch_size=25, max_epochs=2, **IN_ORDER)
    state = trainer.optimizers[0].state
    assert (state[first.weight]["step"], state[last.weight]["step"]) == (2, 4)


def test_modes_in_training_and_after():
    estimator, seen = Classifier().eval(), set()
    estimator.net[0].requires_grad_(False)
    watch = hooks(on_step_end=lambda t, v: seen.add(tuple(m.training for m in estimator.net)))
    train(estimator, labelled(), {"callbacks": [watch]}, val_frac=0.2)
    assert seen == {(False, True, True)}
    assert not any(module.training for module in estimator.modules())


def test_the_average_is_arithmetic_evaluated_saved_and_loadable():
    estimator = One()
    estimator.register_buffer("count", torch.zeros(()))
    count = hooks(on_gradients=lambda trainer, optimizer: estimator.count.add_(1))
    trainer = quiet(estimator, chkpt_dir="chkpt", callbacks=[count])
    for epochs in (1, 2):
        trainer.train(values(1), val_data=values(10), ema_decay=0.5, max_epochs=epochs)
    assert trainer.ema.w.item() == pytest.approx((-0.1 / 2 + -0.2) / 2)
    assert trainer.ema.count == (1 / 2 + 2) / 2
    assert trainer.history["val_ema/loss"] == pytest.approx([0, -0.5, -1.25])
    assert trainer.evaluate(values(10), ema=True) == pytest.approx({"loss": -1.25})
    trainer.load_model(1, ema=True)
    assert estimator.w.item() == pytest.approx(-0.05)
