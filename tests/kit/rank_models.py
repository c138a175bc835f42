"""Small estimators, and the ways of training them that several tests compare."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainlib import ArrayDataset, Estimator

from kit.trainers import quiet


def items(count=33):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator)
    return ArrayDataset({"x": x, "y": y, "index": torch.arange(count)})


def trainer_of(estimator, **settings):
    return quiet(estimator, **{"device": "cpu", "seed": 0, **settings})


def weights(estimator):
    pairs = estimator.state_dict().items()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu().clone() for k, v in pairs
    }


def rows(trainer):
    return [
        {name: value for name, value in row.items() if not name.startswith(("time/", "memory/"))}
        for row in trainer.history
    ]


def sgd(parameters):
    # Decay and momentum show whether a parameter had a gradient of zero or none at all.
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5, weight_decay=0.1)


class Net(Estimator):
    """Under FSDP its blocks are units of their own, and its head has an empty shard."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(4, 1)

    def features(self, x):
        return self.blocks[1](self.blocks[0](x))

    def forward(self, x):
        return self.head(self.features(x)).view(-1, 1)  # FSDP warns of views.

    def loss(self, x, y):
        return F.mse_loss(self(x), y)

    def metrics(self, x, y):
        return {"error": (self(x) - y).abs().mean()}

    def optimizers(self):
        return sgd(self.parameters())


class Tokens(Net):
    """A mean over a few of the items, which is NaN in a batch that has none of them."""

    def loss(self, x, y, index):
        counted = (index % 4 == 0)[:, None]
        return ((self(x) - y).square() * counted).sum() / counted.sum()

    def batch_weight(self, index):
        return (index % 4 == 0).sum()

    def metrics(self):
        return {}


class Skipping(Tokens):
    def loss(self, x, y, index):
        return super().loss(x, y, index) if (index % 4 == 0).any() else None


class Branching(Net):
    """One head is used by three items, and another by none."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(4, 1), nn.Linear(4, 1)

    def loss(self, x, y, index):
        rare, loss = index % 11 == 0, super().loss(x, y)
        return loss + self.rare(x[rare]).square().sum() / len(x) if rare.any() else loss


class Crowded(Branching):
    """Has so many parameters that processes compare their use by an all-reduce."""

    def __init__(self):
        super().__init__()
        self.spare = nn.ParameterList(torch.ones(1) for _ in range(700))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))
        self.register_buffer("turned", torch.ones(2, 3).T)
        self.register_buffer("nothing", torch.ones(0))


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.head.bias.requires_grad_(False)

    def epoch_step(self):
        self.requires_grad_(True)
        self.blocks[1].requires_grad_(False)


class Reentrant(Net):
    def features(self, x):
        return (
            checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=True)
            if self.training
            else super().features(x)
        )


class Recomputing(Net):
    def features(self, x):
        return checkpoint(super().features, x, use_reentrant=False)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1][0].weight = self.blocks[0][0].weight


class Penalised(Net):
    def loss(self, x, y):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            output = self(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + slope.square().mean()


class PenalisedWhole(Penalised):
    """Has no blocks for FSDP to free between the two backward passes."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*self.blocks)


class TwoOptimizers(Net):
    def optimizers(self):
        return sgd(self.blocks.parameters()), torch.optim.Adam(self.head.parameters(), lr=0.01)


class Simultaneous(TwoOptimizers):
    def loss(self, x, y):
        output = self(x)
        return F.mse_loss(output, y), (output - 1).square().mean()


class SharedTrunk(Net):
    def loss(self, x, y):
        yield F.mse_loss(self(x), y)
        yield self.features(x).square().mean()

    def optimizers(self):
        return sgd(self.parameters()), sgd(self.blocks.parameters())


class Gan(Net):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, x, y):
        fake = self(x)
        yield F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(y)).mean()
        yield F.softplus(-self.critic(fake)).mean() if self.progress.step % 3 != 1 else None

    def optimizers(self):
        maker = [*self.blocks.parameters(), *self.head.parameters()]
        return {"critic": sgd(self.critic.parameters()), "maker": sgd(maker)}


class TogglingGan(Gan):
    """Freezes its critic for the other turn, which a process with no items never sees."""

    def loss(self, x, y):
        self.critic.requires_grad_(True)
        turns = super().loss(x, y)
        yield next(turns)
        self.critic.requires_grad_(False)
        yield next(turns)


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4, sparse=True)

    def loss(self, x, y, index):
        return super().loss(x + self.table(index % 7), y)

    def optimizers(self):
        dense = [*self.blocks.parameters(), *self.head.parameters()]
        return torch.optim.SparseAdam(self.table.parameters(), lr=0.01), sgd(dense)


class SparseBesideDense(Sparse):
    def optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Poisoned(Net):
    """Item 7 is in the last process's part of the first batch, if the data is not shuffled."""

    def loss(self, x, y, index):
        return super().loss(x, y) + (math.nan if self.training and 7 in index else 0)


class PoisonedBranch(Branching):
    """The NaN is in a process whose loss gives the second optimizer no gradient."""

    def loss(self, x, y, index):
        return super().loss(x, y, index) + (math.nan if self.training and 7 in index else 0)

    def optimizers(self):
        return sgd([*self.blocks.parameters(), *self.head.parameters()]), sgd(
            self.rare.parameters()
        )


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.3)

    def features(self, x):
        return self.dropout(self.norm(super().features(x)))

    def optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trained(kind, settings=None, count=33, **options):
    """Weights and history. The 33 items leave a last batch of one, and so some processes idle."""
    torch.manual_seed(0)
    trainer = trainer_of(kind(), **(settings or {}))
    trainer.train(
        items(count), **{"batch_size": 8, "max_epochs": 2, "val_data": items(5), **options}
    )
    return weights(trainer.estimator), rows(trainer)
