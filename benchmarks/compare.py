"""Time trainlib against its peers and against plain loops: `make bench`.

A time is a whole run, from building the model to the last checkpoint. Contenders take turns, in
another order each round, after one round that is not counted. A ratio is a time over the tuned
loop's in the same round; the tables give the median, and the least and greatest.
"""

import argparse
import contextlib
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import contenders
import torch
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


def race(title, runs, check, rounds):
    """Prints a table, and gives each contender's warm-up time and median time."""
    names, times = list(runs), {name: [] for name in runs}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(names, len(names)):
            times[name].append(timed(runs[name], check, name))
    print(f"\n{title}")
    for name in names:
        ratios = [a / b for a, b in zip(times[name][1:], times["tuned_loop"][1:], strict=True)]
        spread = f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:15}{statistics.median(times[name][1:]):7.2f} s {spread}", flush=True)
    return {name: (each[0], statistics.median(each[1:])) for name, each in times.items()}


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
    field += [] if arguments.no_peers else contenders.PEERS
    runs = {each.__name__: partial(each, work) for each in field}
    title = f"{name}: {work.steps} steps; tuned with {work.tuning}=True"
    times = race(title, runs, learnt(work), arguments.rounds)
    first, later = times["trainlib_tuned"]
    if work.tuning == "compile":
        gain = (times["trainlib"][1] - later) / work.steps
        even = f"after {(first - later) / gain:,.0f} steps" if gain > 0 else "never"
        print(f"  compiling took {first - later:.0f} s, and pays for itself {even}")
    if sys.platform == "linux" and arguments.device == "cpu" and not arguments.no_peers:
        loop, own = (peak_mib(each, name, arguments.device) for each in ("tuned_loop", "trainlib"))
        print(f"  peak memory {own:.0f} MiB, {own / loop:.2f}x the tuned loop's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {[*WORKLOADS, *SHAPES, 'import']}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="only trainlib and the tuned loop")
    arguments = parser.parse_args()
    usual = [name for name in WORKLOADS if name != "resnet18" or arguments.device != "cpu"]
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    if contenders.ABSENT and not arguments.no_peers:
        print(f"not installed, and so left out: {', '.join(contenders.ABSENT)}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", scratch)  # Compile times are cold ones.
        for name in arguments.names or [*usual, *SHAPES, "import"]:
            if name in WORKLOADS:
                compare(name, arguments)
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
