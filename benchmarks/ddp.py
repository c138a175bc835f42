"""trainlib in several processes against a hand-written DistributedDataParallel loop.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/ddp.py [--rounds 9] [MODEL ...]

Both train the same model on the same tensors with Adam, and add up the loss. All of `train` is
timed, set-up included, and so is the making of the DDP wrapper; validation, checkpoints and logs
are off. The contenders take turns within a round, and a ratio is the median over the rounds of
trainlib's time over the loop's, so under 1 is faster. The target is at most 1.1.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainlib import ArrayDataset, Supervised, Trainer

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if CUDA else torch.device("cpu")
CLASSES, EPOCHS = 10, 2


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch_size: int
    steps_per_epoch: int


def mlp(inputs: int, width: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES))


WORKLOADS = {
    "small-mlp": Workload(partial(mlp, 64, 128), (64,), 128, 200),
    "wide-mlp": Workload(partial(mlp, 784, 1024), (784,), 256, 25),
    "cnn": Workload(cnn, (1, 28, 28), 128, 50),
}


def by_hand(model: nn.Module, x: Tensor, y: Tensor, size: int, fused: bool | None = None) -> float:
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    rank, processes = dist.get_rank(), dist.get_world_size()
    for epoch in range(EPOCHS):
        total = torch.zeros((), device=DEVICE)
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(size):
            own = batch[rank::processes]
            optimizer.zero_grad()
            loss = F.cross_entropy(wrapped(x[own]), y[own])
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(own)
        dist.all_reduce(total)
    return total.item() / len(x)


def with_trainlib(model: nn.Module, x: Tensor, y: Tensor, size: int) -> float:
    trainer = Trainer(Supervised(model, F.cross_entropy), DEVICE, None, None, seed=0, verbose=False)
    trainer.train(ArrayDataset(x, y), batch_size=size, max_epochs=EPOCHS, val_frac=0)
    return trainer.history[-1]["train/loss"]


CONTENDERS = {
    "trainlib": with_trainlib,
    "DDP loop": by_hand,
    "DDP loop, fused Adam": partial(by_hand, fused=True),
}


def compare(workload: Workload, rounds: int) -> list[str]:
    torch.manual_seed(0)
    x = torch.randn(workload.batch_size * workload.steps_per_epoch, *workload.shape).to(DEVICE)
    y = x.flatten(1)[:, :CLASSES].argmax(1)
    names = list(CONTENDERS)
    times: dict[str, list[float]] = {name: [] for name in names}
    losses = {}
    for number in range(rounds + 1):
        for name in names[number % 3 :] + names[: number % 3]:
            torch.manual_seed(0)
            model = workload.build().to(DEVICE)
            dist.barrier()
            start = time.perf_counter()
            losses[name] = CONTENDERS[name](model, x, y, workload.batch_size)
            dist.barrier()
            if number:  # The first round only warms up.
                times[name].append(time.perf_counter() - start)
    cells = []
    for name in names:
        milliseconds = 1000 * statistics.median(times[name]) / (EPOCHS * workload.steps_per_epoch)
        ratios = [a / b for a, b in zip(times["trainlib"], times[name], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells.append(f"{name} | {milliseconds:.2f} | {losses[name]:.3f} | {ratio}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this under torchrun")
    if CUDA:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if CUDA else "gloo")
    say = partial(print, flush=True) if dist.get_rank() == 0 else lambda line: None
    say(f"{dist.get_world_size()} processes on {DEVICE.type}, torch {torch.__version__}\n")
    say("| model | contender | ms per step | last loss | trainlib's time over this (range) |")
    say("|---|---|---|---|---|")
    for name in arguments.models or WORKLOADS:
        for cells in compare(WORKLOADS[name], arguments.rounds):
            say(f"| {name} | {cells} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
