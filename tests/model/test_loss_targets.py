"""What a loss is given and gives: shapes, dtypes, sums, ignored labels and empty batches."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from trainlib import ArrayDataset, Estimator, Pooled, Supervised

from kit import pretend_device
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, points
from kit.models import Classifier
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("no_warning")

BROADCAST = r"shape \(\d+,.*is broadcast against .*test_loss_targets.py, line \d+"


class Column(Estimator):
    """Its output has the shape (N, 1). Its loss and its metric are functions of that and of y."""

    def __init__(self, loss=None, metric=None):
        super().__init__()
        self.net = nn.Linear(4, 1)
        self.of_output = loss or (lambda output, y: F.mse_loss(output[:, 0], y))
        self.metric = metric

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return self.of_output(self(x), y)

    def metrics(self, x, y):
        return {"score": self.metric(self(x), y)} if self.metric else {}


def table(count=40):
    x, y = points(count)
    return ArrayDataset({"x": x, "y": y.float()})


def mse(output, y):
    return (output - y).square().mean()


MISTAKES = {
    "by hand": mse,
    "torch's": lambda output, y: F.l1_loss(output, y),
    "the other way": lambda output, y: mse(output[:, 0], y[:, None]),
    "scaled": lambda output, y: mse(output.exp(), (y - y.mean()).double()),
    "weights": lambda output, y: ((output - y[:, None]).abs() * y).mean(),
    "masks": lambda o, y: (
        o[..., None, None].expand(-1, 1, 3, 3) * y.view(-1, 1, 1).expand(-1, 3, 3)
    ).mean(),
    "likelihood": lambda output, y: -torch.distributions.Normal(output, 1).log_prob(y).mean(),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_broadcast_in_the_loss_is_refused_before_any_update(name):
    estimator = Column(MISTAKES[name])
    before = copy.deepcopy(estimator)
    with pytest.raises(ValueError, match=BROADCAST):
        quiet(estimator).train(table(), val_frac=0)
    assert_same_weights(estimator, before, 0)


@pytest.mark.parametrize(
    "metric",
    [mse, lambda output, y: ((output > 0) == y).float().mean(), lambda o, y: Pooled(mse, o, y)],
)
def test_and_so_is_one_in_a_metric(metric, device):
    with pytest.raises(ValueError, match=BROADCAST):
        quiet(Column(metric=metric)).evaluate(table())


@pytest.mark.slow
def test_also_after_a_single_item_in_a_later_call_and_with_compile():
    x, y = points(9)
    batches = [{"x": x[:1], "y": y[:1]}, {"x": x[1:], "y": y[1:]}]
    with pytest.raises(ValueError, match=BROADCAST):
        quiet(Column(mse)).train(batches)
    with pytest.raises(ValueError, match=BROADCAST):
        quiet(Column(mse), compile=True).train(table(), val_frac=0)
    trainer = quiet(Column(mse))
    trainer.train(table(), lambda b: {"x": b["x"], "y": b["y"][:, None]}, val_frac=0, max_epochs=1)
    with pytest.raises(ValueError, match=BROADCAST):
        trainer.train(table(), val_frac=0, max_epochs=2)


def ranking(output, y):
    s = output[:, 0]
    return (F.softplus(s - s[:, None]) * (y < y[:, None])).mean()


def contrastive(output, y):
    z = F.normalize(torch.cat([output, output.cos()], 1), dim=1)
    return -((z @ z.T).log_softmax(1) * (y == y[:, None])).mean()


MEANT = {
    "ranking": ranking,
    "contrastive": contrastive,
    "two outputs": lambda output, y: F.relu(output - output[:, 0].tanh()).mean(),
    "balanced": lambda o, y: F.cross_entropy(-(o - y).square(), torch.arange(len(y))),
    "explicit": lambda output, y: (output - y[None]).abs().mean(),
    "quantiles": lambda output, y: (
        (output * torch.linspace(0, 1, len(y)) - y[:, None]).abs().mean()
    ),
    "cox": lambda o, y: ((o[:, 0].exp() * (y >= y[:, None])).sum(1).log() - o[:, 0]).mean(),
}


@pytest.mark.parametrize("name", MEANT)
def test_pairs_that_are_meant_train(name):
    trainer = quiet(Column(MEANT[name]))
    trainer.train(table(), batch_size=4, max_epochs=1)
    assert trainer.step == 9


def test_attention_gives_its_own_numbers_when_it_is_watched():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(6, 3, 8)
    seen = []
    estimator = Supervised(model, lambda output, y: (seen.append(output), output.mean())[1])
    quiet(estimator).evaluate(ArrayDataset(x, torch.zeros(6)))
    with torch.no_grad():
        assert torch.equal(seen[0], model(x)) and "forward" not in vars(model)


FUNCTIONS = {
    "plain": mse,
    "squeezes": lambda output, y: mse(output.squeeze(1), y),
    "unsqueezes": lambda output, y: mse(output, y.unsqueeze(1)),
    "wraps torch's": lambda output, y: F.mse_loss(output, y),
    "torch's": nn.MSELoss(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_supervised_pairs_a_column_with_integer_labels(name, device):
    (x, y), model = points(), nn.Linear(4, 1)
    plain, metrics = (
        copy.deepcopy(model),
        {"f": FUNCTIONS[name], "tm": torchmetrics.MeanSquaredError()},
    )
    trainer = quiet(Supervised(model, FUNCTIONS[name], metrics=metrics, optimizer="SGD"))
    (loss := F.mse_loss(plain(x)[:, 0], y.float())).backward()
    scores = trainer.evaluate(ArrayDataset(x, y), batch_size=7)
    assert scores == pytest.approx(dict.fromkeys(["loss", "f", "tm"], loss.item()))
    trainer.train(
        ArrayDataset(x, y), batch_size=50, max_epochs=1, lr=1, max_grad_norm=None, **IN_ORDER
    )
    torch.optim.SGD(plain.parameters(), 1).step()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@pytest.mark.parametrize(
    "loss_fn", [nn.BCEWithLogitsLoss(), lambda o, y: F.binary_cross_entropy_with_logits(o, y)]
)
def test_whole_labels_train_with_binary_cross_entropy(loss_fn, dtype):
    (x, y), model = points(), nn.Linear(4, 1)
    wanted = F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).item()
    trainer = quiet(Supervised(model, loss_fn))
    trainer.train(ArrayDataset(x, y.to(dtype)), batch_size=50, max_epochs=1, val_frac=0)
    assert trainer.history[1]["train/loss"] == pytest.approx(wanted)


def test_but_not_labels_that_are_not_binary():
    x, y = points()
    with pytest.raises(ValueError, match="has the target 2"):
        quiet(Supervised(nn.Linear(4, 1), nn.BCEWithLogitsLoss())).train(ArrayDataset(x, y + 1))


def summing(model):
    class Sums(Supervised):
        def loss(self, inputs, labels):
            return F.cross_entropy(self(inputs), labels, reduction="sum")

    return Sums(model, F.cross_entropy, optimizer="SGD")


@pytest.mark.parametrize("size", [3, 24])
@pytest.mark.parametrize(
    "make",
    [summing, partial(Supervised, loss_fn=nn.CrossEntropyLoss(reduction="sum"), optimizer="SGD")],
)
def test_a_summed_loss_has_summed_gradients_and_is_reported_for_each_item(make, size, device):
    (x, y), plain = points(24), Classifier().net
    (loss := F.cross_entropy(plain(x), y, reduction="sum")).backward()
    trainer = quiet(make(Classifier().net))
    assert trainer.evaluate(ArrayDataset(x, y), batch_size=5)["loss"] == pytest.approx(
        loss.item() / 24
    )
    options = {"batch_size": size, "accumulate": 24 // size, "lr": 0.1, "max_grad_norm": None}
    trainer.train(ArrayDataset(x, y), max_epochs=1, **options, **IN_ORDER)
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same_weights(trainer.estimator.model, plain)
    assert trainer.history[1]["train/loss"] == pytest.approx(loss.item() / 24)


def test_a_sum_that_is_divided_again_is_a_mean():
    estimator = Column(lambda output, y: F.mse_loss(output[:, 0], y, reduction="sum") / len(y))
    x, y = points(40)
    wanted = mse(estimator(x)[:, 0], y).item()
    assert quiet(estimator).evaluate(table(), batch_size=7)["loss"] == pytest.approx(wanted)


def partly_labelled(device, count=24):
    x, y = points(count)
    y[1:9] = -100  # With batches of 4, the second has no label.
    return x, y, [(a.to(device), b.to(device)) for a, b in zip(x.split(4), y.split(4), strict=True)]


def test_labels_on_the_device_are_counted_without_those_that_are_ignored(device):
    (x, y, batches), plain = partly_labelled(device), Classifier().net
    (loss := F.cross_entropy(plain(x), y)).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    trainer = quiet(Supervised(Classifier().net, F.cross_entropy, optimizer="SGD"))
    assert trainer.evaluate(batches)["loss"] == pytest.approx(loss.item())
    trainer.train(batches, accumulate=6, lr=1, max_grad_norm=None, max_epochs=1)
    assert_same_weights(trainer.estimator.model, plain)
    assert trainer.history[1]["train/loss"] == pytest.approx(loss.item())
    trainer.reset()
    trainer.train(batches, lr=0, max_epochs=1)
    assert trainer.history[1]["train/loss"] == pytest.approx(F.cross_entropy(plain(x), y).item())


@pytest.mark.devices(pretend_device.NAME)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_and_the_host_does_not_wait_for_the_count(device, accumulate):
    def reads(count, epochs):
        batches, before = partly_labelled(device, count)[2], len(pretend_device.reads)
        trainer = quiet(Supervised(Classifier().net, F.cross_entropy))
        trainer.train(batches, val_data=batches, accumulate=accumulate, max_epochs=epochs)
        return len(pretend_device.reads) - before

    # The batches are hashed once a call, so it is a further epoch that must not read them.
    assert reads(96, 2) - reads(96, 1) <= reads(24, 2) - reads(24, 1)


class NoisySGD(torch.optim.SGD):
    """As in DP-SGD, every step adds noise, and an accountant counts the steps."""

    steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * (parameter.grad + self.steps)


def test_an_empty_batch_makes_a_step(device):
    (x, y), plain = points(6), Classifier().net
    batches = [(x[a:b], y[a:b]) for a, b in [(0, 0), (0, 2), (2, 2), (2, 6)]]
    trainer = quiet(Supervised(Classifier().net, F.cross_entropy, optimizer=NoisySGD))
    trainer.train(batches, max_epochs=1, max_grad_norm=None)
    optimizer, total = NoisySGD(plain.parameters()), 0
    for inputs, labels in batches:
        optimizer.zero_grad()
        (loss := F.cross_entropy(plain(inputs), labels)).backward()
        optimizer.step()
        total += loss.nan_to_num().item() * len(labels)
    assert_same_weights(trainer.estimator.model, plain)
    assert trainer.history[1]["train/loss"] == pytest.approx(total / 6)


@pytest.mark.parametrize(
    "optimizer",
    [
        "Adadelta",
        "RMSprop",
        "Adamax",
        partial(torch.optim.Adagrad, weight_decay=0.1),
        lambda p, **kw: torch.optim.ASGD(p, **kw),
    ],
)
def test_an_optimizer_keeps_its_own_rate(optimizer):
    trainer = quiet(Supervised(Classifier().net, F.cross_entropy, optimizer=optimizer))
    trainer.train(ArrayDataset(*points()), max_epochs=1)
    make = getattr(torch.optim, optimizer) if isinstance(optimizer, str) else optimizer
    assert trainer.history[1]["train/lr"] == make(Classifier().parameters()).defaults["lr"]


def test_the_metrics_of_one_batch_have_a_summed_loss_per_item():
    x, y = points(20)
    trainer = quiet(Supervised(nn.Linear(4, 2), nn.CrossEntropyLoss(reduction="sum")))
    expected = F.cross_entropy(trainer.estimator(x), y).item()
    assert trainer.get_batch_metrics((x, y))["loss"] == pytest.approx(expected)


SUMS = {
    "squares": lambda output, y: ((output - y) ** 2).sum(),
    "sizes": lambda output, y: torch.sum((y - output).abs()),
    "halved": lambda output, y: 0.5 * F.mse_loss(output, y, reduction="sum"),
    "unreduced": lambda output, y: F.l1_loss(output, y, reduction="none").sum(),
}
MEANS = {
    "divided after": lambda output, y: (output - y).square().sum() / len(y),
    "divided before": lambda output, y: ((output - y).square() / len(y)).sum(),
    "weighted": lambda output, y: ((output - y).square() * torch.ones_like(y).softmax(0)).sum(),
    "scaled": lambda output, y: (1 / len(y)) * (output - y).square().sum(),
}


@pytest.mark.parametrize("name", SUMS | MEANS)
def test_a_sum_written_by_hand_is_told_from_a_mean(name):
    function = (SUMS | MEANS)[name]
    estimator = Column(lambda output, y: function(output[:, 0], y))
    x, y = points(40)
    wanted = function(estimator(x)[:, 0], y.float()).item() / (40 if name in SUMS else 1)
    assert quiet(estimator).evaluate(table(), batch_size=7)["loss"] == pytest.approx(wanted)


def test_a_loss_that_cannot_be_meant_is_named():
    with pytest.raises(TypeError, match=r"MSELoss\(\)"):
        Supervised(nn.Linear(4, 1), nn.MSELoss)
    x, y = points()
    with pytest.raises(ValueError, match="one logit"):
        quiet(Supervised(nn.Linear(4, 1), F.cross_entropy)).train(ArrayDataset(x, y[:, None] * 1.0))
