"""A score is that of the whole set, or an error: never a mean of batches that is something else."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from torch import nn

from trainlib import ArrayDataset, BatchMean, Estimator, Monitor, Pooled, Supervised

from kit.callbacks import AtStep, hooks
from kit.data import IN_ORDER, labelled, points, values
from kit.models import Classifier, One, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("no_warning")

WAYS_OUT = r"not a mean over items.*Pooled.*torchmetrics.*batch_weight.*BatchMean"


def sorted_points(count=640):
    """Sorted by class, and no batch of 32 holds both."""
    x, y = points(2 * count)
    kept = torch.cat([(y == 0).nonzero()[: count * 3 // 4, 0], (y == 1).nonzero()[: count // 4, 0]])
    return x[kept], y[kept]


def first_column():
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]])
    return model


def accuracy(output, y):
    return (output.argmax(1) == y).float().mean()


def of_guesses(function, **settings):
    return lambda output, y: function(y.cpu(), output.argmax(1).cpu(), **settings)


NO_MEANS = {
    "f1": of_guesses(sk.f1_score, zero_division=0),
    "macro_f1": of_guesses(sk.f1_score, average="macro", zero_division=0),
    "recall": of_guesses(sk.recall_score, zero_division=0),
    "precision": of_guesses(sk.precision_score, zero_division=0),
    "balanced": lambda o, y: (
        sum(accuracy(o[y == c], y[y == c]) for c in y.unique()) / len(y.unique())
    ),
    "auc": lambda output, y: sk.roc_auc_score(y.cpu(), output[:, 1].cpu()),
    "rmse": lambda output, y: (output[:, 1] - y).square().mean().sqrt(),
    "worst": lambda output, y: (output[:, 1] - y).abs().max(),
    "correct": lambda output, y: (output.argmax(1) == y).sum(),
}


@pytest.mark.parametrize("data", [sorted_points, lambda: points(200)])
def test_functions_of_supervised_give_the_value_of_the_whole_set(data, device):
    (x, y), model = data(), first_column()
    functions = {**NO_MEANS, "accuracy": accuracy}
    wanted = {name: float(each(model(x).detach(), y)) for name, each in functions.items()}
    scores = quiet(Supervised(model, F.cross_entropy, metrics=functions)).evaluate(
        ArrayDataset(x, y), batch_size=32
    )
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


def test_a_function_that_is_constant_at_first_is_right_in_every_epoch():
    (x, y), model, wanted = sorted_points(), nn.Linear(4, 2), []
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)

    def note(trainer, row):
        wanted.append(NO_MEANS["f1"](model(x), y))

    estimator = Supervised(model, F.cross_entropy, metrics={"f1": NO_MEANS["f1"]})
    trainer = quiet(estimator, callbacks=[hooks(on_epoch_end=note)])
    trainer.train(
        ArrayDataset(x, y),
        val_data=ArrayDataset(x + 0, y),
        lr=0.1,
        max_epochs=2,
        allow_overlap=True,
    )
    assert trainer.history["val/f1"] == pytest.approx(wanted) and wanted[0] == 0 < wanted[2]


def test_a_mean_is_not_pooled():
    sizes = []
    metrics = {"accuracy": lambda output, y: (sizes.append(len(y)), accuracy(output, y))[1]}
    estimator = Supervised(first_column(), F.cross_entropy, metrics=metrics)
    quiet(estimator).evaluate(ArrayDataset(*sorted_points()), batch_size=32)
    assert max(sizes) <= 64


class Wide(nn.Module):
    """A megabyte of output for every four items."""

    def forward(self, x):
        return x[:, :1].expand(-1, 2**16)


def test_large_outputs_are_pooled_only_where_they_must_be():
    (x, y), sizes = points(400), []

    def mae(output, y):
        sizes.append(len(y))
        return (output[:, 0] - y).abs().mean()

    metrics = {"mae": mae, "rmse": lambda output, y: (output[:, 0] - y).square().mean().sqrt()}
    estimator = Supervised(Wide(), lambda output, y: output[0, 0], metrics=metrics)
    scores = quiet(estimator).evaluate(ArrayDataset(x, y), batch_size=32)
    assert max(sizes) <= 64
    assert scores["mae"] == pytest.approx((x[:, 0] - y).abs().mean().item())
    assert scores["rmse"] == pytest.approx((x[:, 0] - y).square().mean().sqrt().item())


def test_a_fault_in_a_function_is_raised():
    estimator = Supervised(first_column(), F.cross_entropy, metrics={"bad": lambda o, y: o.nothing})
    with pytest.raises(AttributeError, match="nothing"):
        quiet(estimator).evaluate(ArrayDataset(*points()), batch_size=10)


def measuring(function):
    """A classifier whose metric is `function(self, x, y)`."""
    estimator = variant(Classifier, metrics=lambda self, x, y: {"score": function(self, x, y)})
    estimator.net = first_column()
    return estimator


def named(x, y):
    return ArrayDataset({"x": x, "y": y})


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("data", [sorted_points, lambda: points(200)])
@pytest.mark.parametrize("name", NO_MEANS)
def test_a_number_that_is_no_mean_is_refused(name, data):
    trainer = quiet(measuring(lambda self, x, y: NO_MEANS[name](self(x), y)))
    with pytest.raises(ValueError, match=f"'score' is {WAYS_OUT}"):
        trainer.evaluate(named(*data()), batch_size=32)


def test_it_is_refused_before_any_step_and_runs_on_a_single_batch(device):
    estimator, (x, y) = measuring(lambda self, x, y: NO_MEANS["rmse"](self(x), y)), points(64)
    wanted, trainer = NO_MEANS["rmse"](estimator(x), y).item(), quiet(estimator)
    assert trainer.evaluate(named(x, y), batch_size=64)["score"] == pytest.approx(wanted)
    with pytest.raises(ValueError, match=WAYS_OUT):
        trainer.train(labelled(500), batch_size=16)
    assert trainer.step == 0


def test_one_that_is_constant_until_the_model_has_learnt_is_refused_then():
    estimator = measuring(lambda self, x, y: NO_MEANS["f1"](self(x), y))
    nn.init.zeros_(estimator.net.weight)
    with pytest.raises(ValueError, match=WAYS_OUT):
        quiet(estimator).train(labelled(500), batch_size=16, lr=0.1, max_epochs=2)


@pytest.mark.parametrize("column", ["val/rmse", "train/rmse"])
def test_a_recorded_one_is_refused_only_if_it_is_monitored(column):
    def loss(self, x, y):
        self.record(rmse=NO_MEANS["rmse"](self(x), y))
        return F.cross_entropy(self(x), y)

    options = {"batch_size": 16, "max_epochs": 1, "val_frac": 0.3 * column.startswith("val")}
    quiet(variant(Classifier, loss=loss)).train(labelled(200), **options)
    with pytest.raises(ValueError, match=f"'rmse' is {WAYS_OUT}"):
        quiet(variant(Classifier, loss=loss)).train(labelled(200), monitor=column, **options)


def fixed_noise(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


MEANS = {
    "accuracy": lambda self, x, y: accuracy(self(x), y),
    "percent": lambda self, x, y: round(100 * accuracy(self(x), y).item(), 1),
    "rounded": lambda self, x, y: round(F.cross_entropy(self(x), y).item(), 3),
    "constant": lambda self, x, y: 0.5,
    "norm": lambda self, x, y: self.net.weight.norm(),
    "noise": lambda self, x, y: torch.rand(()),
    "noisy accuracy": lambda self, x, y: accuracy(self(x + torch.randn_like(x)), y),
    "noisy loss": lambda self, x, y: F.cross_entropy(self(F.dropout(x, 0.1)), y),
    "fixed noise": lambda self, x, y: F.cross_entropy(self(x + fixed_noise(x)), y),
    "ties": lambda self, x, y: accuracy(self(x).round(), y),
    "half": lambda self, x, y: self(x).bfloat16().abs().mean(),
    "bias": lambda self, x, y: (self(x)[:, 1] + 100).mean() - (y + 100.0).mean(),
    "declared": lambda self, x, y: BatchMean(NO_MEANS["rmse"](self(x), y)),
}


@pytest.mark.parametrize("name", MEANS)
def test_means_and_noise_are_not_refused(name):
    for seed, size in enumerate((5, 16, 32, 100)):
        trainer = quiet(measuring(MEANS[name]), seed=seed, precision=["fp32", "bf16"][seed % 2])
        assert "score" in trainer.evaluate(named(*sorted_points(320)), batch_size=size)


def test_a_batch_mean_is_averaged_and_may_be_monitored():
    def loss(self, x):
        self.record(most=BatchMean(x.max()))
        return self(x).mean()

    seen = []
    trainer = quiet(
        variant(One, loss=loss), callbacks=[hooks(on_step_end=lambda t, v: seen.append(v["most"]))]
    )
    options = {"batch_size": 4, "max_epochs": 1, "monitor": Monitor("train/most", "min")}
    trainer.train(values(*range(8)), **options, **IN_ORDER)
    assert trainer.history[1]["train/most"] == 5 and seen == [3, 7]


class Tagger(Estimator):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 5)

    def forward(self, tokens):
        return self.table(tokens)

    def loss(self, tokens, labels):
        return F.cross_entropy(self(tokens).transpose(1, 2), labels)

    def metrics(self, tokens, labels):
        hits = self(tokens).argmax(2) == labels
        return {"accuracy": hits[labels != -100].float().mean(), "kl": self.loss(tokens, labels)}


def sentences(count=60):
    tokens, labels = torch.randint(5, (2, count, 9))
    labels[torch.arange(9) >= torch.randint(1, 10, (count, 1))] = -100
    return {"tokens": tokens, "labels": labels}


def test_means_over_tokens_run_with_and_without_their_weight():
    batch, weighted = (
        sentences(),
        variant(Tagger, batch_weight=lambda s, labels: (labels >= 0).sum()),
    )
    assert "kl" in quiet(Tagger()).evaluate(ArrayDataset(batch), batch_size=8)
    scores = quiet(weighted).evaluate(ArrayDataset(batch), batch_size=8)
    assert scores["kl"] == pytest.approx(weighted.loss(**batch).item())


def test_the_probe_leaves_no_mark():
    class Keeps(Classifier):
        def __init__(self):
            super().__init__()
            self.seen, self.count = [], torchmetrics.SumMetric()
            self.register_buffer("calls", torch.zeros(()))

        def metrics(self, x, y):
            self.seen += y.tolist()
            self.count.update(len(x))
            self.calls += 1
            return {"accuracy": accuracy(self(x), y), "noise": torch.rand(())}

    estimator = Keeps()
    trainer, before = quiet(estimator), torch.get_rng_state()
    trainer.evaluate(labelled(50), batch_size=10)
    assert estimator.seen == points(50)[1].tolist() and estimator.count.compute() == 50
    assert estimator.calls == 5 and torch.equal(before, torch.get_rng_state())


def test_the_probe_does_not_run_in_every_epoch():
    calls, counts = [], []
    estimator = measuring(lambda self, x, y: (calls.append(1), accuracy(self(x), y))[1])
    trainer = quiet(
        estimator, callbacks=[hooks(on_epoch_end=lambda t, r: counts.append(len(calls)))]
    )
    trainer.train(labelled(400), batch_size=10, max_epochs=3, eval_train="none")
    assert counts[1] <= 2 * (4 + 6) and counts[3] - counts[1] == 2 * 4


def test_pooled_gets_a_list_where_batches_are_padded_to_their_own_lengths():
    def total(rows, lengths):
        assert isinstance(rows, list) and lengths.tolist() == [2, 2, 3]
        return sum(row.sum() for row in rows)

    def metrics(self, x):
        return {"total": Pooled(total, x, torch.full([len(x)], x.shape[1]))}

    batches = [{"x": torch.ones(2, 2)}, {"x": torch.ones(1, 3)}]
    assert quiet(variant(One, metrics=metrics)).evaluate(batches)["total"] == 7


class Maximum:
    """A metric object that is no module."""

    most = -1.0

    def update(self, x):
        self.most = max(self.most, x.max().item())

    def compute(self):
        return self.most

    def reset(self):
        self.most = -1.0


def run_with(metric, holder, stop_at=None):
    """`holder` puts the metric in the estimator."""

    def loss(self, x):
        metric.update(x)
        self.record(most=metric)
        return self(x).mean()

    holder(estimator := variant(One, loss=loss), metric)
    trainer = quiet(estimator, device="cpu", chkpt_dir="chkpt", callbacks=[AtStep(stop_at)])
    options = {"batch_size": 1, "max_epochs": 1, "session_name": "a", "resume_latest": True}
    trainer.train(values(9, 1, 2, 3), **options, **IN_ORDER)
    return trainer.history


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: {"train": each}])
def test_a_metric_object_of_ones_own_covers_a_resumed_epoch(wrap):
    run_with(Maximum(), lambda estimator, each: setattr(estimator, "kept", wrap(each)), stop_at=2)
    history = run_with(Maximum(), lambda estimator, each: setattr(estimator, "kept", wrap(each)))
    assert history[1]["train/most"] == 9


def test_one_outside_the_estimator_cannot_and_the_way_out_loses_nothing():
    run_with(Maximum(), lambda *_: None, stop_at=2)
    with pytest.raises(ValueError, match="keep it in the estimator's attribute 'most'"):
        run_with(Maximum(), lambda *_: None)
    assert run_with(Maximum(), lambda e, each: setattr(e, "most", each))[1]["train/most"] == 9


def lose(self, *_):
    self.record(lost=1.0)
    return {}


@pytest.mark.parametrize("hook", ["epoch_step", "metrics", "on_epoch_end", "on_step_end"])
def test_record_in_a_hook_is_refused(hook):
    estimator, callbacks = One(), [hooks(**{hook: lambda trainer, _: lose(trainer.estimator)})]
    if not hook.startswith("on_"):
        estimator, callbacks = variant(One, **{hook: lose}), []
    with pytest.raises(RuntimeError, match=r"record\(lost\) works only inside loss.*on_evaluate"):
        quiet(estimator, callbacks=callbacks).train(values(*range(20)), max_epochs=1)


def test_code_that_records_may_be_called_by_hand():
    class Shares(One):
        def forward(self, x):
            self.record(size=len(x))
            return self.w * x

        def common(self, x):
            self.record(mean=x.mean())
            return self(x).mean()

        def loss(self, x):
            return self.common(x)

        def metrics(self, x):
            return {"again": self.common(x)}

        def epoch_step(self):
            self.loss(torch.ones(2))

    def by_hand(trainer, row):
        trainer.estimator.loss(torch.ones(2))
        trainer.predict(values(1, 2))

    trainer = quiet(Shares(), callbacks=[hooks(on_epoch_end=by_hand)])
    trainer.train(values(1, 2, 3), val_data=values(4, 6), max_epochs=1)
    trainer.estimator.record(outside=1)
    assert trainer.history[1]["train/mean"] == 2 and trainer.history[1]["val/mean"] == 5


def test_a_mean_over_items_is_one_whatever_batch_weight_counts():
    class Weighted(Supervised):
        def batch_weight(self, labels):
            return torch.tensor([1.0, 9.0])[labels].sum()

        def metrics(self, inputs, labels):
            output = self(inputs)
            return {"accuracy": accuracy(output, labels), "size": output[:, 1].abs().mean()}

    (x, y), weight = sorted_points(), torch.tensor([1.0, 9.0])
    model = Weighted(first_column(), nn.CrossEntropyLoss(weight))
    scores = quiet(model).evaluate(ArrayDataset(x, y), batch_size=50)
    assert scores["accuracy"] == pytest.approx(accuracy(model(x), y).item())
    assert scores["size"] == pytest.approx(x[:, 0].abs().mean().item())
    assert scores["loss"] == pytest.approx(F.cross_entropy(model(x), y, weight).item())


class Sequences(Estimator):
    """Its guesses are given, so that its scores are a matter of counting."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self):
        return self.weight * 1

    def loss(self):
        return self()

    def batch_weight(self, length, padded):
        return length.sum()

    def metrics(self, right, length):
        return {"exact": (right == length).float().mean(), "tokens": right.sum() / length.sum()}


@pytest.mark.parametrize("wrong", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("seed", range(10))
def test_a_rate_near_its_limit_is_weighed_by_what_it_is_a_mean_over(seed, wrong):
    generator = torch.Generator().manual_seed(seed)
    length = torch.randint(2, 12, (100,), generator=generator)
    right = length - (torch.rand(100, generator=generator) < wrong).long()
    data, model = ArrayDataset({"right": right, "length": length}), Sequences()
    batches = [data.batch(each) for each in torch.arange(100).split(16)]
    for number, batch in enumerate(batches):  # Batches of two widths cannot be joined.
        batch["padded"] = torch.zeros(len(batch["right"]), 1 + number * (seed % 2))
    scores = quiet(model).evaluate(batches)
    for name, wanted in model.metrics(right, length).items():
        assert scores[name] == pytest.approx(wanted.item(), abs=2e-5), name


class Meter:
    def __init__(self):
        self.count = 0


def test_the_test_leaves_no_mark_on_the_users_own_tallies():
    seen, total = [], 0

    class Tallies(Supervised):
        def metrics(self, inputs, labels):
            nonlocal total
            total += len(labels)
            seen.extend(labels.tolist())
            self.counter.update(labels.tolist())
            self.tables["labels"].extend(labels.tolist())
            self.meter.count += len(labels)
            np.add.at(self.array, labels.numpy(), 1)
            return {"accuracy": accuracy(self(inputs), labels)}

    model, (x, y) = Tallies(first_column(), F.cross_entropy), points(200)
    vars(model).update(counter=Counter(), tables={"labels": []}, meter=Meter(), array=np.zeros(2))
    quiet(model).evaluate(ArrayDataset(x, y), batch_size=32)
    assert seen == model.tables["labels"] == y.tolist()
    assert total == model.meter.count == 200
    assert [model.counter[0], model.counter[1]] == model.array.tolist() == y.bincount().tolist()


def test_a_file_that_metrics_writes_has_each_item_once():
    class Writes(Supervised):
        def metrics(self, inputs, labels):
            with open("labels.txt", "a") as file:
                file.writelines(f"{each}\n" for each in labels.tolist())
            return {"accuracy": accuracy(self(inputs), labels)}

    x, y = points(200)
    quiet(Writes(first_column(), F.cross_entropy)).evaluate(ArrayDataset(x, y), batch_size=32)
    assert np.loadtxt("labels.txt").tolist() == y.tolist()


@pytest.mark.parametrize("habit", ["loss updates it too", "metrics computes it"])
def test_a_metric_object_brings_no_earlier_batch_into_an_evaluation(habit):
    class Shares(Supervised):
        def loss(self, inputs, labels):
            if habit == "loss updates it too":
                self.mean.update(inputs[:, 0])
            return super().loss(inputs, labels)

        def metrics(self, inputs, labels):
            self.mean.update(inputs[:, 0])
            return {"mean": self.mean.compute() if habit == "metrics computes it" else self.mean}

    model, (x, y) = Shares(first_column(), F.cross_entropy), points(60)
    model.mean = torchmetrics.MeanMetric()
    trainer, val = quiet(model), ArrayDataset(x[40:] + 5, y[40:])
    trainer.train(ArrayDataset(x[:40], y[:40]), val_data=val, max_epochs=2)
    assert trainer.history["val/mean"] == pytest.approx([x[40:, 0].mean().item() + 5] * 3)


def test_a_metric_object_that_the_user_resets_is_left_alone():
    class Keeps(Supervised):
        def metrics(self, inputs, labels):
            self.items.update(len(labels))
            return {}

    model = Keeps(first_column(), F.cross_entropy)
    model.items = torchmetrics.SumMetric()
    for _ in range(2):
        quiet(model).evaluate(ArrayDataset(*points(50)), batch_size=8)
    assert model.items.compute() == 100


def test_functions_of_numpy_and_scikit_learn_get_what_they_expect():
    x, y = points(200)
    model, y = nn.Linear(4, 1), y.float()
    functions = {"r2": sk.r2_score, "error": lambda o, y: np.abs(o.numpy() - y.numpy()).mean()}
    estimator = Supervised(model, F.mse_loss, metrics=functions)
    scores = quiet(estimator).evaluate(ArrayDataset(x, y), batch_size=32)
    output = model(x).detach()[:, 0]
    assert scores["r2"] == pytest.approx(sk.r2_score(y, output), rel=1e-5)
    assert scores["error"] == pytest.approx(sk.mean_absolute_error(y, output), rel=1e-5)
