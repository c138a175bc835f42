"""A contrastive loss with `gather` is that of one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainlib import ArrayDataset, BatchMean, Callback, Estimator, gather

from kit.compare import assert_same
from kit.rank_models import rows, sgd, trainer_of, weights
from kit.ranks import launch, rank
from kit.replays import capture_at_once

FSDP = {"strategy": "fsdp"}
SHARDED = {**FSDP, "chkpt_dir": "chkpt", "chkpt_kwargs": {"sharded": True}}


def pairs(count, seed=1):
    x, y = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(seed)).double()
    return ArrayDataset({"x": x, "y": y, "index": torch.arange(count)})


class Whole(Estimator):
    """Every rank computes the whole matrix."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(nn.Linear(4, 3) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(1))
        self.double()

    def forward(self, x, y):
        return gather(self.towers[0](x)) @ gather(self.towers[1](y)).T * self.scale

    def loss(self, x, y):
        logits = self(x, y)
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def metrics(self, x, y, index):
        logits = self(x, y)
        ordered = gather(index)[:, None] * gather(index > 2).cumsum(0)  # The order matters.
        return {"ordered": BatchMean((logits * ordered).mean()), "size": x.abs().mean()}

    def optimizers(self):
        return sgd(self.parameters())


class OwnRows(Whole):
    """Each rank scores its own rows against all columns."""

    def terms(self, x, y, index):
        logits = self.towers[0](x) @ gather(self.towers[1](y)).T * self.scale
        return -(logits.log_softmax(1) * (index[:, None] == gather(index)[None])).sum(1)

    def loss(self, x, y, index):
        return self.terms(x, y, index).mean()


class FewAnchors(OwnRows):
    """A rank with no anchor has the loss NaN and no weight, and still gives negatives."""

    def loss(self, x, y, index):
        return (self.terms(x, y, index) * (index % 4 == 0)).sum() / (index % 4 == 0).sum()

    def batch_weight(self, index):
        return (index % 4 == 0).sum()

    def metrics(self):
        return {}


class Yielding(Whole):
    def loss(self, x, y):
        yield (self.towers[0](x) - self.towers[1](y)).square().mean()
        yield super().loss(x, y)
        self.record(spread=gather(x).var(unbiased=False))

    def optimizers(self):
        return sgd(self.towers[0].parameters()), sgd([*self.towers[1].parameters(), self.scale])


class Late(Whole):
    """Its first `gather` is in the last step of the first epoch, which leaves ranks idle."""

    def loss(self, x, y):
        if self.training and self.progress.step >= 2:
            return super().loss(x, y)
        return (self.towers[0](x) - self.towers[1](y) * self.scale).square().mean()

    def metrics(self):
        return {}


class Recomputing(Whole):
    def loss(self, x, y):
        return checkpoint(super().loss, x, y, use_reentrant=False)


class Penalised(Whole):
    def loss(self, x, y):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            logits = self(x, y)
            # Every rank's copy of the sum adds its slope.
            ranks = gather(torch.ones(1)).sum()
            (slope,) = torch.autograd.grad(logits.sin().sum() / ranks, x, create_graph=True)
        return slope.square().mean()


def trained(kind, count, settings, options):
    trainer, options = trainer_of(kind(), **settings), {"max_epochs": 2, **options}
    data, val = pairs(count), pairs(count - 8, 2)
    if sizes := options.pop("sizes", None):
        sampler = [each.tolist() for each in torch.arange(count).split(sizes)]
        data, val = DataLoader(data, batch_sampler=sampler), DataLoader(val, batch_size=8)
    else:
        options["batch_size"] = 8
    trainer.train(data, val_data=val, **options)
    scores = trainer.evaluate(pairs(count, 3), batch_size=7)
    return weights(trainer.estimator), rows(trainer), scores


def cases(settings):
    own = [(Whole, count, {}) for count in (17, 19, 21, 23)]
    own += [(kind, 19, {"accumulate": 3}) for kind in (Whole, OwnRows, FewAnchors, Yielding)]
    own += [(kind, 17, {}) for kind in (OwnRows, FewAnchors, Yielding, Late)]
    own += [(OwnRows, 20, {"sizes": [2, 7, 1, 6, 4], "accumulate": 3})]
    if not settings:
        own += [(Recomputing, 19, {}), (Penalised, 19, {"eval_train": "none"})]
    return own[1::4] if settings == SHARDED else own


def all_trained(settings):
    return [trained(kind, count, settings, options) for kind, count, options in cases(settings)]


@pytest.mark.parametrize(
    ("size", "settings"), [(2, {}), (3, {}), (2, FSDP), (3, FSDP), (3, SHARDED)]
)
def test_weights_and_scores_are_those_of_one_process(size, settings):
    found = launch(size, all_trained, settings)[0]
    for (kind, count, options), own in zip(cases(settings), found, strict=True):
        wanted = trained(kind, count, {}, options)
        torch.testing.assert_close(
            own, wanted, rtol=1e-10, atol=1e-10, msg=f"{kind} {count}: {{}}".format
        )


def test_one_process_equals_a_plain_loop():
    estimator, data = Whole(), pairs(19)
    optimizer = estimator.optimizers()
    for part in torch.arange(19).split(8):
        batch = data.batch(part)
        logits = estimator.towers[0](batch["x"]) @ estimator.towers[1](batch["y"]).T
        optimizer.zero_grad()
        F.cross_entropy(logits * estimator.scale, torch.arange(len(part))).backward()
        optimizer.step()
    options = {"batch_size": 8, "max_epochs": 1, "dataloader_kwargs": {"shuffle": False}}
    found = trainer_of(Whole()).train(data, val_frac=0, **options)
    assert_same(weights(found), weights(estimator), 1e-12)


class Embedder(Whole):
    def forward(self, x):
        return gather(self.towers[0](x))

    def loss(self, x, y):
        logits = self(x) @ gather(self.towers[1](y)).T * self.scale
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def metrics(self):
        return {}


def test_in_one_process_it_is_the_tensor_and_stops_nothing(monkeypatch):
    tensor, replayed = torch.ones(2), capture_at_once(monkeypatch)
    assert gather(tensor) is tensor
    trainer = trainer_of(Embedder())
    trainer.check(pairs(64), batch_size=8)
    trainer.train(pairs(64), batch_size=8, val_frac=0, max_epochs=2)
    assert replayed
    trainer.export("model.pt2", pairs(4).batch([0, 1]))


class Neighbours(Callback):
    def on_gradients(self, trainer, optimizer):
        self.in_step = gather(torch.full((1,), rank())).tolist()

    def on_epoch_end(self, trainer, row):
        self.between = gather(torch.full((rank(),), rank(), dtype=torch.int16)).tolist()


def elsewhere():
    before, callback = gather(torch.tensor([rank()])).tolist(), Neighbours()
    assert "No problems found" in str(trainer_of(Embedder()).check(pairs(67), batch_size=8))
    trainer = trainer_of(Embedder(), callbacks=[callback], tblog_dir="tb")
    trainer.train(pairs(17), batch_size=8, val_frac=0, max_epochs=1)
    trainer.export("model.pt2", pairs(4).batch([0, 1]))
    wanted = trainer.estimator.towers[0](pairs(9).batch(range(9))["x"])
    assert_same(trainer.predict(pairs(9), batch_size=4), wanted)
    return before, callback.in_step, callback.between


def test_it_joins_all_ranks_in_a_script_and_none_in_predict_or_export():
    assert launch(3, elsewhere) == [([0, 1, 2], [0, 1, 2], [1, 2, 2])] * 3


class Collecting(Whole):
    def __init__(self):
        super().__init__()
        self.seen = []

    def metrics(self, index):
        self.seen.append(gather(index).tolist())
        return {"noise": BatchMean(torch.rand(()))}


def collected(kind):
    trainer, data = trainer_of(Collecting()), pairs(11)
    if kind == "list":
        data = [data.batch(part) for part in torch.arange(11).split(4)]
    elif kind == "own data":
        data = DataLoader(data.subset(range(rank(), 11 - 4 * rank(), 2)), batch_size=2)
    trainer.evaluate(data, **({"batch_size": 4} if kind == "dataset" else {}))
    return trainer.estimator.seen


def test_what_an_evaluation_joins():
    kinds = ["dataset", "list", "own data"]
    dataset, listed, own = zip(*launch(2, all_collected, kinds), strict=True)
    batches = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert dataset == (batches, batches[:2])
    assert listed[0] + listed[1] == batches
    assert own[0] == [[0, 2, 1, 3], [4, 6, 5], [8, 10]]


def all_collected(kinds):
    return list(map(collected, kinds))


class Summing(Whole):
    def loss(self, x, y):
        logits = self(x, y)
        return F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum")


class OneSided(Late):
    def loss(self, x, y):
        return Whole.loss(self, x, y) if rank() else super().loss(x, y)


class Ragged(Whole):
    def loss(self, x):
        return gather(self.towers[0](x)[:, : 2 + rank()]).mean()


def refusals():
    for kind, message in [
        (Summing, "sum and uses gather"),
        (OneSided, "must gather the same tensors"),
        (Ragged, r"rows of \(2,\).* in process 0 .*rows of \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer_of(kind()).train(pairs(16), batch_size=7, val_frac=0, eval_train="none")
    with pytest.raises(ValueError, match="only some processes call gather"):
        trainer_of(OneSided()).evaluate(pairs(16))


def test_what_cannot_be_joined_is_an_error_on_all_ranks():
    launch(2, refusals)
