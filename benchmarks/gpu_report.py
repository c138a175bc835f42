"""Run the GPU tests and the GPU benchmarks, and write one report to attach to a bug.

    python benchmarks/gpu_report.py [--output gpu-report.txt] [--rounds 5]

It uses this Python as it is, with trainlib from this checkout, and needs no network. The tests need
pytest and pytest-timeout. A test file or a peer whose packages are missing is named and left out.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
USES_A_DEVICE = re.compile(r'usefixtures\("device"\)|mark\.gpu|def test_\w+\([^)]*\bdevice\b')


def commands(rounds):
    """By title, the arguments for Python."""
    tests = [str(p.relative_to(ROOT)) for p in sorted(ROOT.glob("tests/**/test_*.py"))]
    tests = [name for name in tests if USES_A_DEVICE.search((ROOT / name).read_text("utf-8"))]
    pytest = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-rfEs"]
    pytest += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if find_spec("xdist"):
        pytest += ["-n", str(min(12, os.cpu_count() or 1))]
    compare = ["benchmarks/compare.py", "--device", "cuda", "--rounds", str(rounds)]
    return {
        "machine": ["-m", "torch.utils.collect_env"],
        "tests": [*pytest, *tests],
        "small MLP": [*compare, "small_mlp"],
        "ResNet-18": [*compare, "--no-peers", "resnet18"],
    }


def run(arguments, say):
    """Gives whether it succeeded."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, **pipes
    ) as child:
        for line in child.stdout:
            say(line.rstrip("\n"))
    return child.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--rounds", type=int, default=5, help="of each benchmark")
    arguments = parser.parse_args()
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not run(["-c", has_gpu], print):
        sys.exit(f"{sys.executable} has no torch that sees a CUDA device, so nothing was run")

    with arguments.output.open("w", encoding="utf-8", buffering=1) as report:

        def say(line):
            print(line, flush=True)
            print(line, file=report)

        run(["-c", "import trainlib; print('trainlib', trainlib.__version__)"], say)
        outcomes = {}
        for title, command in commands(arguments.rounds).items():
            say(f"\n== {title} ==")
            started = time.monotonic()
            outcomes[title] = run(command, say), time.monotonic() - started
        say("\n== summary ==")
        for title, (is_sound, seconds) in outcomes.items():
            say(f"{title}: {'ok' if is_sound else 'FAILED'}, {seconds:.0f} s")
    print(f"\nThe report is in {arguments.output}")
    sys.exit(not all(is_sound for is_sound, _ in outcomes.values()))


if __name__ == "__main__":
    main()
