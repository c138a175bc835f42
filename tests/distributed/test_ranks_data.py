"""Each item is read and counted once, whichever process it falls to."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from trainlib import Pooled, SequenceDataset

from kit.compare import assert_same
from kit.rank_models import Net, items, rows, trainer_of, weights
from kit.ranks import launch, rank

STRATEGIES = pytest.mark.parametrize("strategy", ["auto", "fsdp"])


class Watching(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def loss(self, x, y, index):
        self.seen += index.tolist() if self.training else []
        return super().loss(x, y)

    def metrics(self, index):
        return {"mean": index.float().mean(), "count": Pooled(len, index)}


def scored(strategy, count):
    trainer, data = trainer_of(Watching(), strategy=strategy), items(count)
    loaders = [DataLoader(data, 2), DataLoader(data, 2, sampler=DistributedSampler(data))]
    return [(trainer.evaluate(each), trainer.predict(each)) for each in (data, *loaders)]


@pytest.mark.parametrize(
    ("size", "strategy", "count"), [(2, "auto", 5), (3, "auto", 1), (3, "fsdp", 5)]
)
def test_evaluate_and_predict_give_the_whole_result_in_order(size, strategy, count):
    net, batch = Net().requires_grad_(False), items(count).batch(range(count))
    loss = net.loss(batch["x"], batch["y"]).item()
    wanted = {"loss": loss, "mean": (count - 1) / 2, "count": float(count)}, net(batch["x"])
    assert_same(launch(size, scored, strategy, count), [[wanted] * 3] * size)


class Measuring(Net):
    """Its learning rate is zero, so the training pass and the evaluation measure the same."""

    def __init__(self):
        super().__init__()
        self.auroc, self.total = torchmetrics.AUROC("binary"), torchmetrics.SumMetric()
        self.several = torchmetrics.MetricCollection(
            {"r": torchmetrics.PearsonCorrCoef(), "mae": torchmetrics.MeanAbsoluteError()}
        )

    def loss(self, x, y, index):
        scores, labels = self(x)[:, 0].detach().sigmoid(), y[:, 0] > 0
        self.auroc.update(scores, labels), self.total.update(index + 1)
        self.several.update(scores, y[:, 0])
        self.record(auroc=self.auroc, total=self.total, several=self.several)
        self.record(pooled=Pooled(roc_auc_score, labels, scores), count=Pooled(len, index))
        self.record(mean=index.float().mean())
        return super().loss(x, y)

    def optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def measured(strategy, batch_size):
    trainer = trainer_of(Measuring(), strategy=strategy)
    trainer.train(items(13), batch_size=batch_size, accumulate=2, max_epochs=2, val_data=items(5))
    return trainer.history[-1]


@pytest.mark.parametrize(("strategy", "batch_size"), [("auto", 4), ("fsdp", 4), ("fsdp", 10)])
def test_whole_set_metrics_count_nothing_for_an_idle_process(strategy, batch_size):
    net = Net().requires_grad_(False)
    for row in launch(3, measured, strategy, batch_size):
        for group, count in (("train", 13), ("val", 5)):
            batch = items(count).batch(range(count))
            scores, y = net(batch["x"])[:, 0].sigmoid(), batch["y"][:, 0]
            wanted = dict.fromkeys(("auroc", "pooled"), roc_auc_score(y > 0, scores))
            wanted |= {"count": count, "total": count * (count + 1) / 2, "mean": (count - 1) / 2}
            wanted["several_mae"] = (scores - y).abs().mean().item()
            wanted["several_r"] = np.corrcoef(scores, y)[0, 1]
            got = {name: row[f"{group}/{name}"] for name in wanted}
            assert got == pytest.approx(wanted, abs=1e-4)


def reads():
    read = []
    trainer_of(Net()).train(
        items().with_transform(lambda item: read.append(int(item["index"])) or item),
        batch_size=8,
        val_frac=0,
        max_epochs=1,
        eval_train="none",
    )
    return read


def test_each_process_reads_only_its_own_items():
    results = launch(3, reads)
    assert sorted(index for read in results for index in read) == list(range(33))
    assert [len(read) for read in results] == [13, 12, 8]


def draws():
    return [torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()]


def with_draws(item):
    return {**item, "drawn": torch.tensor([get_worker_info().id, *draws()], dtype=torch.float64)}


class Drawing(Watching):
    def loss(self, x, y, drawn):
        self.seen += [*drawn.tolist(), [-1, *draws()]]
        return Net.loss(self, x, y)


def drawn():
    net, options = (
        Drawing(),
        {"batch_size": 4, "val_frac": 0, "max_epochs": 2, "eval_train": "none"},
    )
    options |= {"train_transform": with_draws, "dataloader_kwargs": {"num_workers": 2}}
    trainer_of(net).train(items(16), **options)
    return net.seen


def test_no_random_stream_repeats_and_a_rerun_gives_the_same():
    results = launch(2, drawn)
    table = np.concatenate(results)
    assert set(table[:, 0]) == {-1, 0, 1}  # The model and both workers have drawn.
    assert len(np.unique(table[:, 1:])) == 3 * (2 * 16 + 2 * 2 * 4)
    assert launch(2, drawn) == results


def on_batches(strategy, parts):
    trainer = trainer_of(Net(), strategy=strategy, verbose=True)
    batches = [items().batch(part) for part in parts[rank()]]
    trainer.train(batches, max_epochs=2, val_data=batches)
    return weights(trainer.estimator), rows(trainer)


@STRATEGIES
def test_a_step_of_ready_made_batches_joins_those_of_all_processes(strategy):
    parts = [[range(3)], [range(3, 8), range(8, 10), range(10, 14)]]
    wanted = on_batches("auto", [[range(8), range(8, 10), range(10, 14)]])
    assert_same(launch(2, on_batches, strategy, parts), [wanted] * 2)


def on_a_loader(kind):
    net, data = Watching(), SequenceDataset([items()[index] for index in range(12)])
    trainer = trainer_of(net)
    how = {"sampler": DistributedSampler(data)} if kind == "distributed" else {"shuffle": True}
    trainer.train(DataLoader(data, 4, **how), max_epochs=2)
    return net.seen, trainer.step


def test_a_distributed_sampler_is_told_the_epoch():
    for number, (seen, _) in enumerate(launch(2, on_a_loader, "distributed")):
        sampler = DistributedSampler(range(12), 2, number)
        first = list(sampler)
        sampler.set_epoch(1)
        assert seen == first + list(sampler)


def test_a_plain_loader_is_divided_among_the_processes():
    (first, steps), (second, _) = launch(2, on_a_loader, "plain")
    assert sorted(first + second) == sorted([*range(12)] * 2)
    assert steps == 6
