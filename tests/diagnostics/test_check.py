"""`check` finds each planted fault, leaves sound set-ups alone, and changes nothing."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryF1Score

from trainlib import Callback, Pooled, Supervised, Trainer, per_step

from kit import resumable_runs
from kit.callbacks import hooks
from kit.data import labelled, points
from kit.devices import current_device
from kit.models import Classifier, variant
from kit.rank_models import Gan, items, trainer_of
from kit.ranks import launch
from kit.trainers import quiet


def problems(estimator, data=None, callbacks=(), **options):
    data = labelled(200) if data is None else data
    trainer = Trainer(estimator, current_device(), callbacks=callbacks, seed=0, verbose=False)
    return trainer.check(data, **options).problems


def with_attributes(estimator, **attributes):
    for name, value in attributes.items():
        setattr(estimator, name, value)
    return estimator


def f1(guesses, y):
    return f1_score(y.cpu(), guesses.cpu(), zero_division=0)


@pytest.mark.usefixtures("device")
def test_a_sound_set_up_has_no_problems(caplog):
    assert problems(Classifier()) == []
    assert not caplog.messages


def test_a_parameter_that_gets_no_gradient(caplog):
    detached = variant(Classifier, forward=lambda self, x: self.net[2](self.net[0](x).detach()))
    (problem,) = problems(detached)
    assert problem.startswith("No gradient reached 'net.0.weight', 'net.0.bias'")
    assert caplog.messages == [f"check: {problem}"]


def test_a_parameter_in_no_optimizer():
    partly = variant(Classifier, optimizers=lambda self: torch.optim.SGD(self.net[0].parameters()))
    (problem,) = problems(partly)
    assert problem.startswith("No optimizer holds 'net.2.weight', 'net.2.bias'")


@pytest.mark.usefixtures("device")
def test_a_column_broadcast_against_a_vector():
    def loss(self, x, y):
        return (self(x)[:, :1] - y).square().mean()

    with pytest.raises(ValueError, match=r"is broadcast against .* \(test_check.py, line"):
        problems(variant(Classifier, loss=loss), batch_size=32)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x - x.mean(0)),
        lambda self, x: self.net(x).softmax(0),
        lambda self, x: self.net(x.T.reshape(-1, 4)),
        lambda self, x: self.net(self.rnn(x[:, :, None])[0][:, :, 0]),  # Not batch first.
    ],
)
def test_an_output_that_depends_on_other_items(forward):
    estimator = variant(Classifier, forward=forward)
    if "rnn" in forward.__code__.co_names:
        estimator.rnn = nn.GRU(1, 1)
    (problem,) = problems(estimator)
    assert "depends on the other items" in problem


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_scalar_f1(as_loader):
    estimator = variant(Classifier, metrics=lambda self, x, y: {"f1": f1(self(x).argmax(1), y)})
    data = labelled(200)
    if as_loader:
        data = DataLoader([{"x": x, "y": y} for x, y in zip(*points(200), strict=True)], 32)
    (problem,) = problems(estimator, data)
    assert problem.startswith("f1 depends on how items fall into batches")
    assert "Pooled" in problem


def test_ties_that_rounding_breaks_in_a_pooled_score_are_no_problem():
    def metrics(self, x, y):
        rounding = 1e-7 * torch.arange(len(x))  # As a kernel's, it depends on the place in a batch.
        return {"auc": Pooled(roc_auc_score, y, x[:, 0].sign().double() + rounding)}

    assert problems(variant(Classifier, metrics=metrics), labelled(400)) == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda self, x, y: F.cross_entropy(self(x), y, reduction="none").mul(3).sum(),
        lambda self, x, y: F.cross_entropy(self(x), y, torch.tensor([1.0, 30])),
    ],
)
def test_a_loss_that_is_no_mean_over_items(loss):
    (problem,) = problems(variant(Classifier, loss=loss))
    assert problem.startswith("loss depends on how items fall into batches")


def with_loss(loss_fn):
    return variant(Classifier, loss=lambda self, x, y: loss_fn(self(x), y))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("loss_fn", "start"),
    [
        (lambda z, y: nn.CrossEntropyLoss()(nn.Softmax(1)(z), y), "cross_entropy gets prob"),
        (lambda z, y: F.cross_entropy(z.log_softmax(1).exp()[..., None], y[:, None]), "cross_"),
        (lambda z, y: F.nll_loss(z.softmax(-1).log_softmax(-1), y), "log_softmax gets prob"),
        (lambda z, y: F.nll_loss(z.softmax(1), y), "nll_loss gets probabilities"),
        (lambda z, y: nn.BCEWithLogitsLoss()(z.sigmoid()[:, 0], y.float()), "Binary cross"),
    ],
)
def test_probabilities_where_the_loss_expects_logits(loss_fn, start):
    (problem,) = problems(with_loss(loss_fn))
    assert problem.startswith(start)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda z, y: F.nll_loss(z.log_softmax(1), y),
        lambda z, y: F.cross_entropy(z.log_softmax(1), y),
        lambda z, y: F.cross_entropy(z.softmax(1).log(), y),
        lambda z, y: F.cross_entropy(z.softmax(1) * z, y),  # As attention weighs its values.
        lambda z, y: F.cross_entropy(z, (2 * z).softmax(1)),  # A teacher's probabilities.
        lambda z, y: F.nll_loss(z.softmax(1), y, reduction="none").neg().log().neg().mean(),
        lambda z, y: F.binary_cross_entropy(z.sigmoid()[:, 0], y.float()),
        lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0].sigmoid() * z[:, 1], y.float()),
    ],
)
def test_a_softmax_or_sigmoid_in_its_right_place(loss_fn):
    assert problems(with_loss(loss_fn)) == []


def annealed(**methods):
    def epoch_step(self):
        self.beta *= 0.5

    def loss(self, x, y):
        return self.beta * Classifier.loss(self, x, y)

    return variant(Classifier, beta=1.0, epoch_step=epoch_step, loss=loss, **methods)


def test_an_attribute_is_a_problem_only_if_a_resume_cannot_restore_it():
    assert problems(annealed()) == []

    def swapping():
        def epoch_step(self):
            self.net[1] = nn.ReLU()

        return variant(Classifier, epoch_step=epoch_step)

    (problem,) = problems(swapping())
    assert problem.startswith("A resume would fail") and "Classifier.net.1 to a ReLU" in problem
    unsaved = Trainer(swapping(), chkpt_dir=None, verbose=False).check(labelled(200))
    assert unsaved.problems == [] and "A resume would fail" in str(unsaved)


class Counting(Callback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, trainer, values):
        self.steps += 1


def test_a_callbacks_state_a_generator_and_a_buffer_are_no_problem():
    def loss(self, x, y):
        self.seen += self.training
        return Classifier.loss(self, x + torch.rand(4, generator=self.noise) * self.training, y)

    estimator = with_attributes(variant(Classifier, loss=loss), noise=torch.Generator())
    estimator.register_buffer("seen", torch.zeros(()), persistent=False)
    assert problems(estimator, callbacks=[Counting()]) == []


def test_state_outside_any_attribute():
    def schedulers(self, optimizers):
        calls = []
        return [per_step(torch.optim.lr_scheduler.LambdaLR(optimizers[0], count(calls)))]

    def count(calls):
        return lambda step: calls.append(step) or len(calls)

    (problem,) = problems(variant(Classifier, schedulers=schedulers), batch_size=16)
    assert problem.startswith("A resumed run ends with other weights")


def contrastive(self, x, y):
    return F.cross_entropy(self(x) @ self(x + 0.1).T, torch.arange(len(x)))


def cached(self, x):
    if getattr(self, "table", None) is None:
        self.table = torch.arange(4.0)
    self.last_input = x
    return self.net(x + self.table)


SOUND = {
    "saved state": lambda: annealed(
        get_extra_state=lambda self: self.beta,
        set_extra_state=lambda self, beta: setattr(self, "beta", beta),
    ),
    "pooled": lambda: variant(
        Classifier, metrics=lambda self, x, y: {"f1": Pooled(f1, self(x).argmax(1), y)}
    ),
    "torchmetrics": lambda: with_attributes(
        variant(
            Classifier,
            metrics=lambda self, x, y: self.f1.update(self(x).argmax(1), y) or {"f1": self.f1},
        ),
        f1=BinaryF1Score(),
    ),
    "contrastive": lambda: variant(Classifier, loss=contrastive),
    "sampling": lambda: variant(
        Classifier, forward=lambda self, x: self.net(x + torch.randn_like(x))
    ),
    "caches": lambda: variant(Classifier, forward=cached),
    "frozen": lambda: with_attributes(Classifier(), old=nn.Linear(1, 1).requires_grad_(False)),
    "batch norm": lambda: with_attributes(
        Classifier(), net=nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert problems(SOUND[name](), batch_size=32) == []


def test_an_error_of_the_real_run_is_raised():
    with pytest.raises(ZeroDivisionError):
        problems(
            Classifier(), callbacks=[hooks(on_epoch_end=lambda _, row: 1 / (row["epoch"] - 1))]
        )
    with pytest.raises(ValueError, match="val/acc"):
        problems(Classifier(), monitor="val/acc")


def test_the_summary_has_layers_shapes_counts_optimizers_and_modes():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    net[1].requires_grad_(False).eval()
    net.add_module("<b>", nn.Identity())
    report = quiet(Supervised(net, F.cross_entropy)).check(
        labelled(), lambda b: {"inputs": b["x"], "labels": b["y"]}, batch_size=10
    )
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "model.0 Linear (10, 8) 40 Adam" in lines
    assert "model.1 BatchNorm1d (10, 8) 16" in lines
    assert "Kept in eval mode, being frozen: 'model.1'." in lines
    assert lines[-1] == "No problems found."
    assert "&lt;b&gt;" in report._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["check", "find_lr"])
def test_a_rehearsal_between_two_calls_changes_nothing(method):
    def script(rehearses):
        random.seed(0), np.random.seed(0)
        trainer = resumable_runs.make(root=f"{rehearses}/chkpt", logs=f"{rehearses}/tblog")
        for epochs in (1, 3):
            if rehearses:
                files = sorted(Path().rglob("*"))
                data, named = resumable_runs.data(), resumable_runs.named
                getattr(trainer, method)(data, named, **resumable_runs.OPTIONS)
                assert sorted(Path().rglob("*")) == files
            resumable_runs.train(trainer, max_epochs=epochs)
        return resumable_runs.outcome(trainer), random.random(), np.random.rand(), torch.rand(1)

    assert script(True) == script(False)


def test_a_stream_that_could_not_be_read_again_is_refused():
    batches = iter([{"x": torch.ones(2, 4), "y": torch.tensor([0, 1])}])
    with pytest.raises(ValueError, match="iterator"):
        Trainer(Classifier()).check(batches)
    assert next(batches)


def checked_by_ranks():
    found = trainer_of(Gan()).check(items(), batch_size=8).problems
    with pytest.raises(ValueError, match="cannot be rehearsed"):
        trainer_of(Gan(), strategy="fsdp").check(items())
    return found


@pytest.mark.slow
def test_ranks_rehearse_together():
    assert launch(2, checked_by_ranks) == [[], []]
