"""Small estimators whose training can be followed by hand, and a schedule-free optimizer."""

import torch
import torch.nn.functional as F
from torch import nn

from trainlib import Estimator


def variant(base, **methods):
    """An instance of a subclass with these methods."""
    return type(base.__name__, (base,), methods)()


class Classifier(Estimator):
    def __init__(self):
        super().__init__()
        torch.manual_seed(2)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)


class One(Estimator):
    """One weight, at 0, whose gradient is the batch's mean."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w * x

    def loss(self, x):
        return self(x).mean()

    def optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Two(Estimator):
    """Two weights, g=2 and d=3, each with its own SGD."""

    def __init__(self):
        super().__init__()
        self.g, self.d = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(3.0))

    def forward(self):
        return self.g * self.d

    def loss(self):
        yield self.g * self.d
        yield self.d**2

    def optimizers(self):
        return {"g": torch.optim.SGD([self.g], lr=0.1), "d": torch.optim.SGD([self.d], lr=0.1)}


class ScheduleFreeSGD(torch.optim.Optimizer):
    """After Defazio et al. (2024): it trains at y, between the iterate z and the average x."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0, "train_mode": False})

    @torch.no_grad()
    def move(self, train_mode, weight):
        for group in self.param_groups:
            if group["train_mode"] != train_mode:
                group["train_mode"] = train_mode
                for p in filter(self.state.__contains__, group["params"]):
                    p.lerp_(self.state[p]["z"], weight)

    def train(self):
        self.move(True, 1 - 0.9)

    def eval(self):
        self.move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["train_mode"]
            group["k"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z, 1 / group["k"])
                p.add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["k"]) - 1))
                z.sub_(p.grad, alpha=group["lr"])
