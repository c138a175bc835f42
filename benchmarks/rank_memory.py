"""Each rank's peak memory in each phase of a run, on gloo ranks of this machine. Linux only.

    python benchmarks/rank_memory.py [--ranks 2 4] [--layers 38] [--modes ddp fsdp sharded]

A layer has 4 MiB of weights, and the optimizer is Adam. A figure is the peak of resident memory
over that before the model was built, in MiB. A resume runs in new processes, up to its first step.
The allocator is told to give freed memory back, so that one phase does not count in the next.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import ArrayDataset, Callback, Supervised, Trainer

PHASES = ("start", "step", "evaluation", "save", "resume")


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Peaks(Callback):
    """Each hook ends a phase."""

    def __init__(self, first: str) -> None:
        self.peaks: dict[str, float] = {}
        self._first = first
        Path("/proc/self/clear_refs").write_text("5")
        self._before = resident_mib("VmRSS")

    def end(self, phase: str) -> None:
        self.peaks[phase] = max(self.peaks.get(phase, 0), resident_mib("VmHWM") - self._before)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's own peak.

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        self.end(self._first)

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        self.end("step")

    def on_evaluate(self, trainer: Trainer[Any, Any], row: dict[str, float]) -> None:
        self.end("evaluation")

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        self.end("save")


def run(mode: str, layers: int, width: int, directory: Path, is_resume: bool) -> dict[str, float]:
    peaks = Peaks("resume" if is_resume else "start")
    with torch.device("meta") if mode == "sharded" else nullcontext():
        blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
    trainer = Trainer(
        Supervised(Chain(blocks), F.mse_loss),
        "cpu",
        directory,
        None,
        strategy="auto" if mode == "ddp" else "fsdp",
        callbacks=[peaks],
        verbose=False,
        chkpt_kwargs={"sharded": mode == "sharded"},
    )
    dataset = ArrayDataset(*torch.randn(2, 32, width, generator=torch.Generator().manual_seed(0)))
    epochs = 2 if is_resume else 1
    trainer.train(dataset, batch_size=8, val_frac=0.25, max_epochs=epochs, resume_latest=True)
    return {"resume": peaks.peaks["resume"]} if is_resume else peaks.peaks


class Chain(nn.Module):
    def __init__(self, blocks: nn.ModuleList) -> None:
        super().__init__()
        self.blocks = blocks

    def forward(self, values: Tensor) -> Tensor:
        for block in self.blocks:
            values = block(values).tanh()
        return values


def work(mode: str, layers: int, directory: Path, is_resume: bool) -> None:
    torch.set_num_threads(1)
    for again in (False, True):  # So that no import counts.
        run(mode, 2, 64, directory / f"warm-up-{is_resume}", again)
    peaks = run(mode, layers, 1024, directory / "chkpt", is_resume)
    (directory / f"{os.environ['RANK']}-{is_resume}.json").write_text(json.dumps(peaks))


def measure(mode: str, ranks: int, layers: int) -> list[dict[str, float]]:
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as directory:
        worker = [__file__, "--modes", mode, "--layers", str(layers), "--work-in", directory]
        for flags in ([], ["--resume"]):
            subprocess.run([*launch, *worker, *flags], env=environment, check=True)
        files = [Path(directory).glob(f"{rank}-*.json") for rank in range(ranks)]
        return [{k: v for f in own for k, v in json.loads(f.read_text()).items()} for own in files]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure each rank's peak memory by phase.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--layers", type=int, default=38)
    parser.add_argument("--modes", nargs="+", default=["ddp", "fsdp", "sharded"])
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work_in:
        work(arguments.modes[0], arguments.layers, arguments.work_in, arguments.resume)
        return
    print(f"{4 * arguments.layers} MiB of weights; the main rank / the highest of the others")
    print(f"{'':<18}" + "".join(f"{phase:>14}" for phase in PHASES))
    for mode in arguments.modes:
        for ranks in arguments.ranks:
            first, *others = measure(mode, ranks, arguments.layers)
            cells = [f"{first[p]:.0f} / {max(each[p] for each in others):.0f}" for p in PHASES]
            print(f"{f'{mode}, {ranks} ranks':<18}" + "".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main()
