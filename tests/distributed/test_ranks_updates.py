"""Several processes learn what one does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torchmetrics.classification import MulticlassAccuracy

from trainlib import ArrayDataset, Supervised
from trainlib.distributed import ddp

from kit import rank_models as models
from kit.compare import assert_same
from kit.rank_models import Net, items, trained, trainer_of, weights
from kit.ranks import launch, rank

IN_ORDER = {"dataloader_kwargs": {"shuffle": False}}
BOTH = {
    "uneven": (Net, {}),
    "accumulated and clipped": (Net, {"batch_size": 5, "accumulate": 3, "max_grad_norm": 0.3}),
    "token weights": (models.Tokens, {"batch_size": 6, "accumulate": 2}),
    "unused parameters": (models.Branching, {}),
    "unfrozen later": (models.Thawing, {}),
    "reentrant checkpointing": (models.Reentrant, {}),
    "checkpointing": (models.Recomputing, {}),
    "tied weights": (models.Tied, {}),
    "gradient penalty": (models.PenalisedWhole, {}),
    "one loss for two optimizers": (models.TwoOptimizers, {"max_grad_norm": 0.3}),
    "shared trunk": (models.SharedTrunk, {}),
    "gan": (models.Gan, {"accumulate": 2, "max_grad_norm": {"critic": 0.1}}),
    "gan that freezes its critic": (models.TogglingGan, {}),
    "nan in one process": (models.Poisoned, {"on_nonfinite": "skip", **IN_ORDER}),
}
REPLICATED = {
    "skipped losses": (models.Skipping, {"batch_size": 4}),
    "tuple of losses": (models.Simultaneous, {"accumulate": 2}),
    "sparse": (models.Sparse, {"max_grad_norm": 0.3}),
    "sparse beside dense": (models.SparseBesideDense, {"accumulate": 2}),
    "many parameters and odd buffers": (models.Crowded, {}),
    "average": (Net, {"ema_decay": 0.5}),
}


@pytest.mark.parametrize(
    ("size", "strategy", "case"),
    [
        *((3, "auto", case) for case in BOTH | REPLICATED),
        *((3, "fsdp", case) for case in BOTH),
        *((2, strategy, case) for strategy in ("auto", "fsdp") for case in ("uneven", "gan")),
    ],
)
def test_weights_and_history_are_those_of_one_process(size, strategy, case):
    expected = train_case(case, "auto")
    for results in zip(*launch(size, train_each_way, case, strategy), strict=True):
        assert_same(results[0], expected)
        assert_same(results[1:], results[:-1], 0)


def train_each_way(case, strategy):
    """Small models average their gradients in one round, and others by an all-reduce."""
    results = [train_case(case, strategy)]
    if strategy == "auto":
        ddp._MOST_EXCHANGED = 0
        results.append(train_case(case, strategy))
    return results


def train_case(case, strategy):
    kind, options = (BOTH | REPLICATED)[case]
    return trained(kind, {"strategy": strategy}, **options)


def from_other_starts(strategy, own_units=False):
    torch.manual_seed(0 if own_units else rank())
    net = Net()
    if own_units:
        dist.init_process_group("gloo")
        fully_shard(net.blocks[1]), fully_shard(net)
    trainer_of(net, strategy=strategy).train(
        items(), batch_size=8, val_frac=0, max_epochs=1, **IN_ORDER
    )
    return weights(net)


@pytest.mark.parametrize("how", [("auto",), ("fsdp",), ("fsdp", True)], ids=str)
def test_weights_are_those_of_a_plain_loop_from_the_main_process_start(how):
    net, data = Net(), items().batch(range(33))
    optimizer = net.optimizers()
    for x, y in zip(data["x"].split(8), data["y"].split(8), strict=True):
        optimizer.zero_grad()
        net.loss(x, y).backward()
        optimizer.step()
    assert_same(launch(2, from_other_starts, *how), [weights(net)] * 2)


def poisoned_branch():
    return trained(models.PoisonedBranch, on_nonfinite="skip", **IN_ORDER)[0]


def test_processes_agree_on_a_nan_that_reaches_only_one_optimizer():
    first, second = launch(2, poisoned_branch)
    assert_same(first, second, 0)


def in_low_precision(precision, strategy):
    return trained(Net, {"precision": precision, "strategy": strategy})


def test_bf16_stays_close_to_one_process():
    first, second = launch(2, in_low_precision, "bf16", "fsdp")
    assert_same(first, second, 0)
    assert_same(first, in_low_precision("bf16", "auto"), 5e-3)


def test_processes_skip_the_same_fp16_overflows():
    first, second = launch(2, in_low_precision, "fp16", "auto")
    assert_same(first, second, 0)
    assert first[1][-1]["val/loss"] != first[1][0]["val/loss"]


def with_batch_norm(strategy):
    net, data = models.Noisy(), ArrayDataset(items().batch(range(27)))
    trainer_of(net, strategy=strategy).train(data, batch_size=8, val_frac=0, max_epochs=2)
    return weights(net)


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_batch_norm_buffers_agree_and_no_process_gets_a_single_item(strategy):
    results = launch(3, with_batch_norm, strategy)
    assert results[0]["norm.num_batches_tracked"] == 8
    assert_same(results[1:], results[:-1], 0)


def on_gpus(strategy):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank()))
    result = trained(models.Gan, {"device": None, "strategy": strategy}, max_grad_norm=0.3)
    dist.destroy_process_group()
    return result


def sharing_a_gpu(settings):
    dist.init_process_group("gloo")
    return trained(models.Gan, {"device": "cuda:0", **settings}, max_grad_norm=0.3)


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_over_gloo_learn_what_one_cpu_does():
    assert_same(launch(2, sharing_a_gpu, {}), [trained(models.Gan, max_grad_norm=0.3)] * 2, 1e-4)


def with_metric_object(device):
    class Scored(Supervised):
        def loss(self, inputs, labels):
            self.score.update(self(inputs), labels)
            self.record(score=self.score)
            return super().loss(inputs, labels)

    torch.manual_seed(0)
    estimator = Scored(nn.Linear(4, 3), nn.CrossEntropyLoss())
    estimator.score = MulticlassAccuracy(3)
    if device == "cuda":  # The default mesh would use NCCL, which needs a GPU for each rank.
        dist.init_process_group("gloo")
        fully_shard(estimator.model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
    trainer = trainer_of(estimator, device=f"{device}:0", strategy="fsdp")
    data = ArrayDataset(items().batch(range(32))["x"], torch.arange(32) % 3)
    trainer.train(data, val_data=data, batch_size=8, max_epochs=2, lr=0.1)
    return trainer.history["train/score"][1:], trainer.history["val/loss"]


@pytest.mark.gpu
def test_a_metric_object_follows_sharded_weights_to_the_gpu():
    assert_same(launch(2, with_metric_object, "cuda"), [with_metric_object("cpu")] * 2, 1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_two_gpus_over_nccl_learn_what_one_cpu_does(strategy):
    assert_same(launch(2, on_gpus, strategy), [trained(models.Gan, max_grad_norm=0.3)] * 2, 1e-4)


def with_class_weights(strategy, accumulate):
    torch.manual_seed(0)
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
    estimator = Supervised(nn.Linear(4, 3), loss_fn, optimizer="SGD")
    labels = torch.tensor([0, 1, 2, -100, 1, 1, -100, 2, 2, 0, 2] * 3)
    data = ArrayDataset(items().batch(range(33))["x"], labels)
    trainer = trainer_of(estimator, strategy=strategy)
    options = {"batch_size": 12 // accumulate, "accumulate": accumulate, **IN_ORDER}
    trainer.train(data, val_data=data, lr=0.5, max_epochs=2, max_grad_norm=0.3, **options)
    return weights(estimator), trainer.history["train/loss"][1:], trainer.history["val/loss"]


@pytest.mark.parametrize("how", [("auto", 1), ("auto", 2), ("fsdp", 2)], ids=str)
def test_class_weights_and_ignored_labels_count_as_in_one_whole_batch(how):
    assert_same(launch(3, with_class_weights, *how), [with_class_weights("auto", 1)] * 3)


def swept():
    torch.manual_seed(0)
    trainer = trainer_of(Net())
    return trainer.find_lr(items(64), batch_size=8, max_lr=1e-3, steps=10).losses


def test_a_stop_from_the_step_log_takes_no_further_step():
    assert launch(2, swept)[0] == pytest.approx(swept(), rel=1e-5)
