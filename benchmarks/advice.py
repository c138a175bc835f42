"""How near `Trainer.benchmark`'s advice is to the best setting: `python benchmarks/advice.py`.

It asks for advice for a long run, and then times whole runs under every combination of settings,
as `make bench` does. Compile time is left out of those.
"""

import argparse
import contextlib
import itertools
import tempfile
import time
from functools import partial

import torch
from compare import race
from contenders import new_trainer, retrained, tuned_loop
from shapes import learnt
from workloads import WORKLOADS

from trainlib import ArrayDataset

SETTINGS = {
    "precision": ["fp32", "bf16"],
    "channels_last": [False, True],
    "compile": ["auto", True],
}


def label(settings):
    return " ".join(
        key if value is True else value
        for key, value in settings.items()
        if value not in (False, "auto")
    )


def compare_with_every_setting(work, rounds):
    data, started = ArrayDataset(work.x, work.y).to(work.device), time.perf_counter()
    timings = new_trainer(work).benchmark(data, batch_size=work.batch_size, max_steps=100_000)
    print(f"{timings}\nThe advice took {time.perf_counter() - started:.0f} s.")
    runs = {"tuned_loop": partial(tuned_loop, work)}
    for values in itertools.product(*SETTINGS.values()):
        settings = dict(zip(SETTINGS, values, strict=True))
        runs[label(settings)] = partial(retrained, new_trainer(work, **settings), work)
    results = race("whole runs", runs, learnt(work), rounds)
    ratios = {name: each.ratio for name, each in results.items() if name != "tuned_loop"}
    advised, best = label(timings.fastest), min(ratios, key=ratios.get)
    print(f"{advised} takes {ratios[advised] / ratios[best]:.2f}x the time of the best, {best}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="fashion_cnn", choices=WORKLOADS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        work = WORKLOADS[arguments.workload](arguments.device)
        compare_with_every_setting(work, arguments.rounds)


if __name__ == "__main__":
    main()
