"""Odd but ordinary layers, optimizers, schedulers and hooks, to be combined at random."""

from functools import partial

import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as lr
from torch.utils.checkpoint import checkpoint

from kit.models import ScheduleFreeSGD

WIDTH = 4


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Lazy(nn.LazyLinear):
    def reset_parameters(self):  # A plain loop does not have the trainer's random numbers.
        if not self.has_uninitialized_params() and self.in_features:
            with torch.no_grad():
                self.weight.copy_(
                    torch.arange(WIDTH**2).cos().view(WIDTH, WIDTH) + torch.eye(WIDTH)
                )
                self.bias.zero_()


class Centred(nn.Module):
    """Keeps a running mean by assigning to its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.mean = 0.8 * self.mean + 0.2 * x.detach().mean(0)
        return x - self.mean


class FirstBatch(nn.Module):
    """Sets a parameter from the first batch that it sees."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.shift.data.copy_(x.detach().nan_to_num().mean(0))
            self.is_set.fill_(True)
        return x - self.shift


class Sometimes(nn.Module):
    """Has a layer that only some training batches reach, and one that none does."""

    def __init__(self):
        super().__init__()
        self.layer, self.unused = linear(), linear()

    def forward(self, x):
        return self.layer(x) if x[0, 0] > x[-1, 0] or not self.training else x


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def used_twice():
    layer = linear()
    return nn.Sequential(layer, nn.Tanh(), layer)


def transposed():
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.detach().t())
    return layer


LAYERS = {
    "tied": tied,
    "used twice": used_twice,
    "transposed": transposed,
    "lazy": lambda: Lazy(WIDTH),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "lazy batch norm": nn.LazyBatchNorm1d,
    "centred": Centred,
    "first batch": FirstBatch,
    "sometimes": Sometimes,
    "recomputed": lambda: Recomputed(WIDTH, WIDTH),
    "frozen": lambda: linear().requires_grad_(False),
}

OPTIMIZERS = {
    "Adam": optim.Adam,
    "Adam, decay": partial(optim.Adam, weight_decay=0.1),
    "AdamW": optim.AdamW,
    "AdamW, amsgrad": partial(optim.AdamW, amsgrad=True),
    "SGD": optim.SGD,
    "SGD, nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "SGD, dampened": partial(optim.SGD, momentum=0.9, dampening=0.3),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, eps=1e-3),
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "Adadelta": optim.Adadelta,
    "ASGD": optim.ASGD,
    "schedule-free": ScheduleFreeSGD,
}


def warm_up(optimizer):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=4), lr.CosineAnnealingLR(optimizer, 30)]
    return lr.SequentialLR(optimizer, parts, [4])


# Each with whether it advances at every step.
SCHEDULERS = {
    "none": (None, False),
    "step": (partial(lr.StepLR, step_size=2, gamma=0.5), False),
    "plateau": (partial(lr.ReduceLROnPlateau, patience=0, threshold=0.05), False),
    "lambda": (partial(lr.LambdaLR, lr_lambda=lambda n: 1 / (1 + n / 5)), True),
    "one cycle": (partial(lr.OneCycleLR, max_lr=0.05, total_steps=40, cycle_momentum=False), True),
    "restarts": (partial(lr.CosineAnnealingWarmRestarts, T_0=3, T_mult=2), True),
    "warm-up": (warm_up, True),
}


def clamp(model, optimizers, step):
    model.first.weight.data.clamp_(-0.4, 0.4)


def unfreeze(model, optimizers, step):
    if step == 4:
        model.requires_grad_(True)


def freeze(model, optimizers, step):
    if step == 5:
        model.first.requires_grad_(False)


def fix_statistics(model, optimizers, step):
    if step == 3:
        model.layers.eval()


def halve_rate(model, optimizers, step):
    if step == 6:
        optimizers[0].param_groups[0]["lr"] /= 2


def forget(model, optimizers, step):
    if step == 7:
        optimizers[-1].state.clear()


AFTER_STEP = {f.__name__: f for f in (clamp, unfreeze, freeze, fix_statistics, halve_rate, forget)}
