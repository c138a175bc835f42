"""Time trainlib against its peers and against plain loops: `make bench`.

A time is a whole run, from building the model to the last checkpoint. Contenders take turns, in
another order each round, after one round that is not counted. A ratio is a time over the tuned
loop's in the same round; the tables give the median, and the quartiles. The slow peers run in a
race of their own. They and the long jobs have fewer rounds.
"""

import argparse
import contextlib
import io
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from typing import NamedTuple

import contenders
import numpy as np
import torch
from jobs import JOBS
from shapes import SHAPES, learnt
from workloads import WORKLOADS


def timed(run, check, name):
    with contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        result = run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    if not check(result):
        raise SystemExit(f"{name} did not learn, so its time means nothing")
    return seconds


def python_calls(run):
    """Of Python functions, in the thread that trains. Noise does not touch this count."""
    count = itertools.count()
    sys.setprofile(lambda frame, event, argument: event == "call" and next(count))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run()
    finally:
        sys.setprofile(None)
    return next(count)


class Result(NamedTuple):
    warm_up_seconds: float
    seconds: float
    ratio: float


def race(title, runs, check, rounds, steps=None):
    """Prints a table, and gives each contender's `Result`."""
    names, times, results = list(runs), {name: [] for name in runs}, {}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(names, len(names)):
            times[name].append(timed(runs[name], check, name))
    print(f"\n{title}")
    width = max(map(len, names))
    for name in names:
        ratios = [a / b for a, b in zip(times[name][1:], times["tuned_loop"][1:], strict=True)]
        low, middle, high = np.percentile(ratios, [25, 50, 75])
        results[name] = Result(times[name][0], statistics.median(times[name][1:]), middle)
        line = f"  {name:{width}}{results[name].seconds:7.2f} s {middle:5.2f}x"
        calls = f"{python_calls(runs[name]) / steps:6.0f} calls a step" if steps else ""
        print(f"{line} ({low:.2f}-{high:.2f}){calls}", flush=True)
    return results


def in_new_process(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    return float(output.split()[-1])


def peak_mib(contender, workload, device):
    # From /proc, because getrusage would count the parent's memory at the time of the fork.
    run = f"contenders.{contender}(workloads.{workload}({device!r}))"
    peak = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    return in_new_process(f"import contenders, workloads; {run}; print({peak})") / 1024


def compare(name, arguments):
    work = WORKLOADS[name](arguments.device)
    field = [contenders.tuned_loop, contenders.trainlib, contenders.trainlib_tuned]
    runs = {each.__name__: partial(each, work) for each in [*field, *contenders.TUNED_PEERS]}
    title = f"{name}: {work.steps} steps; tuned with {work.tuning}=True"
    results = race(title, runs, learnt(work), arguments.rounds, work.steps)
    first, later, _ = results["trainlib_tuned"]
    if work.tuning == "compile":
        gain = (results["trainlib"].seconds - later) / work.steps
        even = f"after {(first - later) / gain:,.0f} steps" if gain > 0 else "never"
        print(f"  compiling took {first - later:.0f} s, and pays for itself {even}")
    if not arguments.no_peers:
        runs = {each.__name__: partial(each, work) for each in [field[0], *contenders.PEERS]}
        race(f"{name}: the peers", runs, learnt(work), -(-arguments.rounds // 5), work.steps)
    if sys.platform == "linux" and arguments.device == "cpu" and not arguments.no_peers:
        loop, own = (peak_mib(each, name, arguments.device) for each in ("tuned_loop", "trainlib"))
        print(f"  peak memory {own:.0f} MiB, {own / loop:.2f}x the tuned loop's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {[*WORKLOADS, *JOBS, *SHAPES, 'import']}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-peers", action="store_true", help="leave out the untuned peers")
    arguments = parser.parse_args()
    usual = [name for name in WORKLOADS if name != "resnet18" or arguments.device != "cpu"]
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    if contenders.ABSENT and not arguments.no_peers:
        print(f"not installed, and so left out: {', '.join(contenders.ABSENT)}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", scratch)  # Compile times are cold ones.
        for name in arguments.names or [*usual, *JOBS, *SHAPES, "import"]:
            if name in WORKLOADS:
                compare(name, arguments)
            elif name in JOBS:
                race(name, *JOBS[name](arguments.device), -(-arguments.rounds // 3))
            elif name in SHAPES:
                loop, own, check = SHAPES[name](WORKLOADS["small_mlp"](arguments.device))
                race(name, {"tuned_loop": loop, "trainlib": own}, check, arguments.rounds)
            else:
                code = (
                    "import torch, time; t = time.time(); import trainlib; print(time.time() - t)"
                )
                seconds = statistics.median(in_new_process(code) for _ in range(3))
                print(f"\nimport trainlib adds {seconds:.2f} s to import torch")


if __name__ == "__main__":
    main()
