import copy
import itertools
import math
import pickle

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torchmetrics import classification

from trainlib import ArrayDataset, Monitor, Pooled, Supervised, Trainer

from kit.callbacks import AtStep, hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.models import Classifier, One, Two, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("size", range(1, 6))
def test_means_do_not_depend_on_the_batch_size(size):
    estimator = variant(
        One, loss=lambda s, x: x.mean(), metrics=lambda s, x: {"top": float(x.mean())}
    )
    scores = quiet(estimator).evaluate(values(1, 1, 1, 1, 6), batch_size=size)
    assert scores == pytest.approx({"loss": 2, "top": 2})


class Measured(Classifier):
    def __init__(self):
        super().__init__()
        self.recall = classification.MulticlassRecall(2, average=None)
        self.several = torchmetrics.MetricCollection(
            {"f1": classification.BinaryF1Score(), "precision": classification.BinaryPrecision()}
        )
        self.auc, self.seen = classification.BinaryAUROC(), classification.BinaryF1Score()

    def loss(self, x, y):
        self.seen.update(self(x).argmax(1), y)
        self.record(seen=self.seen, positives=Pooled(torch.sum, y))
        return super().loss(x, y)

    def metrics(self, x, y):
        odds, guess = self(x).softmax(1)[:, 1], self(x).argmax(1)
        self.recall.update(guess, y)
        self.several.update(guess, y)
        self.auc.update(odds, y)
        objects = {"recall": self.recall, "all": self.several, "auc": self.auc}
        return {**objects, "kappa": Pooled(sk.cohen_kappa_score, y, guess)}


@pytest.mark.parametrize("size", [1, 7, 50, 999])
def test_whole_set_metrics_match_scikit_learn(size):
    trainer = quiet(Measured())
    trainer.train(labelled(30), val_data=labelled(), batch_size=size, max_epochs=2, lr=0.02)
    x, y = points()
    odds = trainer.predict(ArrayDataset({"x": x}), batch_size=size).softmax(1)[:, 1]
    guess, recall = odds > 0.5, sk.recall_score(y, odds > 0.5, average=None)
    expected = {
        "loss": sk.log_loss(y, odds),
        "seen": sk.f1_score(y, guess),
        "positives": y.sum().item(),
        "recall_0": recall[0],
        "recall_1": recall[1],
        "all_f1": sk.f1_score(y, guess),
        "all_precision": sk.precision_score(y, guess),
        "auc": sk.roc_auc_score(y, odds),
        "kappa": sk.cohen_kappa_score(y, guess),
    }
    row = {k.removeprefix("val/"): v for k, v in trainer.history[2].items() if k.startswith("val/")}
    assert row == pytest.approx(expected, abs=1e-6)
    assert trainer.evaluate(labelled(), batch_size=size) == pytest.approx(expected, abs=1e-6)
    assert trainer.history[2]["train/positives"] == points(30)[1].sum()


def test_f1_is_not_a_mean_of_batches():
    model = nn.Sequential(nn.Identity())
    model.unused = nn.Parameter(torch.zeros(1))
    metrics = {"f1": classification.BinaryF1Score(), "mean": lambda output, labels: output.mean()}
    data = ArrayDataset(torch.tensor([1.0, 1, 1, 1, 0]), torch.tensor([1.0, 1, 1, 0, 1]))
    scores = quiet(Supervised(model, F.l1_loss, metrics=metrics)).evaluate(data, batch_size=3)
    assert scores == pytest.approx({"loss": 0.4, "f1": 0.75, "mean": 0.8})


def test_supervised_scores_a_batch_with_one_forward_pass():
    model, passes = nn.Linear(4, 2), []
    model.register_forward_hook(lambda module, inputs, output: passes.append(len(output)))
    estimator = Supervised(model, F.cross_entropy, metrics={"top": lambda output, _: output.max()})
    scores = quiet(estimator).evaluate(ArrayDataset(*points()))
    assert passes == [50]
    assert scores["top"] == model(points()[0].to(current_device())).max().item()


def test_an_evaluation_from_a_callback_leaves_the_epoch_s_metrics_alone():
    runs = [
        quiet(Measured(), seed=0, callbacks=callbacks)
        for callbacks in ([], [hooks(on_step_end=lambda t, v: t.evaluate(labelled(20)))])
    ]
    for trainer in runs:
        trainer.train(labelled(), batch_size=9, max_epochs=1, val_frac=0, eval_train="none")
    assert runs[0].history[1]["train/seen"] == runs[1].history[1]["train/seen"]


def scripted(*scores, **settings):
    """A trainer whose column "score" follows `scores`. Its weight is -0.1 times the epoch."""
    estimator = One()
    estimator.register_buffer("epoch", torch.zeros(()))
    estimator.epoch_step = lambda: estimator.epoch.add_(1)
    script = hooks(on_evaluate=lambda t, row: row.update(score=(-9, *scores)[row["epoch"]]))
    return quiet(estimator, callbacks=[script], **{"chkpt_dir": "chkpt", **settings})


def test_nan_never_improves_and_epoch_0_is_never_best():
    trainer = scripted(math.nan, 0.9, 0.5, math.nan, 0.7)
    trainer.train(values(1), val_frac=0, monitor=Monitor("score", "min"), max_epochs=5)
    assert (trainer.best_epoch, trainer.stagnation) == (3, 2)


@pytest.mark.parametrize("directory", ["chkpt", None])
@pytest.mark.parametrize(
    ("restore", "patience", "epochs", "kept"),
    [("always", 5, 4, 2), ("on_stop", 5, 4, 4), ("on_stop", 1, 3, 2), ("never", 1, 3, 3)],
)
def test_early_stopping_and_restoring(directory, restore, patience, epochs, kept):
    trainer = scripted(0.9, 0.4, 0.6, 0.7, chkpt_dir=directory)
    options = {"restore_best": restore, "stop_after_epochs": patience, "chkpt_every": 9}
    estimator = trainer.train(
        values(1), val_frac=0, monitor=Monitor("score", "min"), max_epochs=4, **options
    )
    assert (trainer.epoch, estimator.epoch, estimator.w.item()) == (
        epochs,
        kept,
        pytest.approx(-kept / 10),
    )


def test_each_monitor_keeps_its_own_best():
    trainer = scripted(0.5, 0.9, 0.95, 0.1)
    flipped = Monitor("flipped", "min", compute=lambda row: row["score"] + 0 * row["train/loss"])
    monitors = [Monitor("score", "max", min_delta=0.1), flipped]
    trainer.train(values(1), val_frac=0, monitor=monitors, max_epochs=4, keep_last=1)
    for monitor, epoch in [(None, 2), ("flipped", 4)]:
        trainer.load_model("best", monitor=monitor)
        assert trainer.estimator.epoch == epoch


def test_several_losses_are_named_and_stop_only_on_request():
    def loss(self):
        return -self.g.detach() + (self.g - self.g.detach()), self.d - self.d.detach()

    trainer = quiet(variant(Two, loss=loss))
    trainer.train(values(1, 1), max_epochs=8)
    assert trainer.epoch == 8
    assert trainer.history[1]["val/loss"] == trainer.history[1]["val/loss_g"] == pytest.approx(-1.9)
    assert {"train/loss_d", "train/lr_g", "train/grad_norm_d"} < set(trainer.history.names)
    assert quiet(Two()).evaluate(values(1)) == {"loss": 15, "loss_g": 6, "loss_d": 9}


class Noisy(Classifier):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout())
        self.net.insert(1, nn.BatchNorm1d(8))

    def metrics(self, x):
        return {"noise": torch.rand(())}

    def epoch_write(self, writer, step, group):
        writer.add_scalar(f"{group}/drawn", torch.rand(()), step)


def test_evaluating_logging_and_saving_change_nothing():
    bare = quiet(Noisy(), seed=1).train(
        labelled(), batch_size=10, val_frac=0, eval_train="none", max_epochs=3
    )
    draw = hooks(on_epoch_end=lambda t, row: torch.rand(1), on_train_start=lambda t: torch.rand(1))
    trainer = Trainer(Noisy(), current_device(), seed=1, callbacks=[draw])
    before = torch.get_rng_state()
    trainer.train(labelled(), batch_size=10, val_data=labelled(9), max_epochs=3, ema_decay=0.9)
    assert_same_weights(trainer.estimator, bare, 0)
    assert torch.equal(before, torch.get_rng_state())


def test_torch_s_seed_fixes_a_run():
    def run(seed):
        estimator = Noisy()
        torch.manual_seed(seed)
        return quiet(estimator).train(labelled(), batch_size=15, max_epochs=1).net[0].weight

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


def test_groups_their_cadence_and_epoch_write():
    written = []

    def epoch_write(self, writer, step, group, x):
        written.append((step, group, len(x)))

    estimator = variant(One, epoch_write=epoch_write, metrics=lambda s, x: {"n": Pooled(len, x)})
    trainer = Trainer(estimator, current_device(), verbose=False)
    aux = {"aux_loaders": [[{"x": torch.ones(3)}]], "aux_loader_labels": ["extra"]}
    trainer.train(values(*range(50)), val_frac=0.2, batch_size=8, max_epochs=3, val_every=2, **aux)
    groups = [("val", 8), ("extra", 3), ("train_eval", 4)]
    assert written == [(step, *group) for step in (0, 10, 15) for group in groups]
    frame = pd.DataFrame(trainer.history)
    assert frame["val/n"].fillna(-1).tolist() == [10, -1, 10, 10]
    assert "extra/loss" in frame
    assert "train_eval/loss" not in frame
    trainer.train(values(*range(50)), val_frac=0.2, max_epochs=4, eval_train="all")
    assert trainer.history[4]["train_eval/n"] == 40
    assert "train_eval/loss" in trainer.history[4]


def test_a_gradient_penalty_trains_and_evaluates():
    def loss(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
            return (slope - 1).square().mean()

    trainer = quiet(variant(One, loss=loss))
    trainer.train(values(1, 2, 3), max_epochs=2)
    assert trainer.history["val/loss"] == pytest.approx([1, 0.8**2, 0.8**4])


def test_hooks_come_in_order_with_their_values():
    def loss(self, x):
        self.record(seen=x.mean(), step=self.progress.step)
        return self(x).mean() + 1

    log = []
    callback = hooks(
        on_train_start=lambda t: log.append("start"),
        on_gradients=lambda t, o: log.append(t.estimator.w.grad.item()),
        on_step_end=lambda t, values: log.append({k: v.item() for k, v in values.items()}),
        on_evaluate=lambda t, row: log.append("evaluate"),
        on_epoch_end=lambda t, row: log.append((t.epoch, row["epoch"])),
        on_train_end=lambda t, error: log.append(error),
    )
    trainer = quiet(variant(One, loss=loss), callbacks=[callback])
    trainer.train(values(1, 3), batch_size=1, accumulate=2, max_epochs=1, **IN_ORDER)
    step = {"loss": 1, "seen": 2, "step": 0}
    assert log == ["start", "evaluate", (0, 0), 2, step, "evaluate", (1, 1), None]
    assert trainer.history[1]["train/seen"] == 2


def test_stop_ends_after_the_step_and_the_next_call_goes_on():
    trainer = quiet(One(), callbacks=[AtStep(2)])
    trainer.train(values(1, 2, 3, 4), batch_size=1, max_epochs=1, **IN_ORDER)
    assert (trainer.step, trainer.epoch) == (2, 0)
    trainer.train(values(1, 2, 3, 4), batch_size=1, max_epochs=1, **IN_ORDER)
    assert trainer.estimator.w.item() == pytest.approx(-1)


def test_single_batches_and_structured_predictions():
    estimator = variant(Classifier, forward=lambda s, x: (s.net(x), {"sum": x.sum(1).squeeze()}))
    estimator.loss = lambda x, y: F.cross_entropy(estimator.net(x), y)
    trainer, (x, y) = quiet(estimator), points(7)

    def batch_map(batch, trainer):
        return {"x": batch[0].to(trainer.device), "y": batch[1]}

    logits, rest = trainer.predict(ArrayDataset(x, y), batch_map, batch_size=3)
    plain = estimator.net(x.to(trainer.device)).detach().cpu()
    torch.testing.assert_close((logits, rest["sum"]), (plain, x.sum(1)))
    torch.testing.assert_close(trainer.get_batch_outputs((x, y), batch_map), logits)
    expected = {"loss": F.cross_entropy(logits, y).item()}
    assert trainer.get_batch_metrics((x, y), batch_map) == pytest.approx(expected)


def test_a_trained_estimator_copies_and_pickles():
    estimator = quiet(Classifier()).train(labelled(), max_epochs=2)
    for twin in (copy.deepcopy(estimator), pickle.loads(pickle.dumps(estimator))):
        assert_same_weights(twin, estimator, 0)
        assert twin.progress == (2, 2)


def test_lazy_layers_train():
    estimator = Supervised(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), F.cross_entropy)
    trainer = Trainer(estimator, current_device())
    for epochs in (2, 20):
        trainer.train(ArrayDataset(*points()), max_epochs=epochs, lr=0.05, val_frac=0)
    assert trainer.history[-1]["train/loss"] < 0.9 * trainer.history[1]["train/loss"]


def test_max_eval_batches_scores_a_fixed_sample_or_the_start_of_a_stream():
    def endless():
        return ({"x": torch.tensor([float(n)])} for n in itertools.count())

    trainer = quiet(variant(One, metrics=lambda self, x: {"mean": x.mean()}))
    others = {"stream": type("Endless", (), {"__iter__": staticmethod(endless)})()}
    options = {"val_data": values(1, 2, 3, 4, 50), "aux_loaders": others, "batch_size": 2}
    trainer.train(values(1, 2), max_eval_batches=2, max_epochs=1, **options)
    before, after = trainer.history["val/mean"]
    assert before == after and 60 - 4 * after in (1, 2, 3, 4, 50)  # One item is left out.
    assert trainer.history["stream/mean"] == [0.5, 0.5]
