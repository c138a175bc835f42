"""What a checkpoint costs: against `torch.save` plus fsync, in memory, and late in a long run.

    python benchmarks/checkpoints.py [--millions 100] [--epochs 1010] [--repeats 5] [--directory .]

The large model is trained for one step, so that Adam's two moments exist. Both sides write weights
and optimizer state to the same disk, taking turns. Memory is measured on Linux only. A stall is how
long training stands still for a save in the background.
"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import ArrayDataset, Callback, Supervised, Trainer, TrainOptions

STEPS_PER_SAVE = 10


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and seconds of processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    action()
    return time.perf_counter() - wall, time.process_time() - processor


def extra_mib(action: Callable[[], object]) -> float:
    """How far resident memory rises during `action`."""

    def read(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's own peak.
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


class Stalls(Callback):
    """The time from the end of a step that is saved to the start of the next."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._ended: float | None = None

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        if trainer.step % STEPS_PER_SAVE == 0:
            trainer.checkpoint_path("latest")  # Saves are minutes apart, so the last one is done.
            self._ended = time.perf_counter()

    def batch_map(self, batch: Any) -> Any:
        if self._ended is not None:
            self.seconds.append(time.perf_counter() - self._ended)
        self._ended = None
        return {"inputs": batch[0], "labels": batch[1]}


def large_model(millions: int) -> Supervised:
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(millions)))
    for layer in model.children():
        layer.get_parameter("weight").data = torch.eye(1000)  # Keeps the signal from vanishing.
    return Supervised(model, F.mse_loss)


def stalls(directory: Path, millions: int, repeats: int) -> list[float]:
    """Of saves in the background, with the default settings."""
    clock = Stalls()
    trainer = Trainer(
        large_model(millions), "cpu", directory, None, callbacks=[clock], verbose=False
    )
    dataset = ArrayDataset(*torch.randn(2, STEPS_PER_SAVE * (repeats + 1) + 1, 1000))
    options: TrainOptions = {"val_frac": 0, "eval_train": "none", "batch_size": 1, "max_epochs": 1}
    trainer.train(dataset, clock.batch_map, lr=1e-7, chkpt_every_steps=STEPS_PER_SAVE, **options)
    shutil.rmtree(directory)
    return clock.seconds[: repeats + 1]


def large_save(directory: Path, millions: int, repeats: int) -> None:
    first_stall, *later_stalls = stalls(directory, millions, repeats)
    trainer = Trainer(large_model(millions), "cpu", directory, None, verbose=False)
    trainer.train(ArrayDataset(*torch.randn(2, 2, 1000)), val_frac=0, max_epochs=1)

    def by_torch() -> None:
        state = {
            "model": trainer.estimator.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
        }
        torch.save(state, directory / "torch.pt")
        with (directory / "torch.pt").open("rb+") as file:
            os.fsync(file.fileno())

    def clear() -> None:  # Freeing the old files is timed on neither side.
        (directory / "torch.pt").unlink(missing_ok=True)
        for path in directory.glob("*/0*/*.pt"):
            path.unlink()

    sides = {"torch.save + fsync": by_torch, "save_model": trainer.save_model}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, action in sides.items():
            clear()
            times[name].append(timed(action))
    print(f"{millions} million parameters with Adam, median of {repeats}")
    medians = []
    for name, pairs in times.items():
        walls, processors = zip(*pairs, strict=True)
        medians.append(statistics.median(walls))
        print(
            f"  {name:<20}{medians[-1]:.2f} s ({min(walls):.2f} to {max(walls):.2f}), "
            f"processor {statistics.median(processors):.2f} s"
        )
    print(f"  ratio               {medians[1] / medians[0]:.2f}")
    for name, stall in (("first", first_stall), ("later", statistics.median(later_stalls))):
        print(
            f"  {name + ' stall':<20}{stall:.2f} s, {stall / medians[0]:.2f} of torch.save + fsync"
        )
    if Path("/proc/self/clear_refs").exists():
        print(f"  extra memory        {max(0, extra_mib(trainer.save_model)):.0f} MiB")


class Clock(Callback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        self.marks.append((time.perf_counter(), time.process_time()))


def long_run(directory: Path, epochs: int) -> None:
    """Whole epochs, with evaluation, TensorBoard and a checkpoint that is kept."""
    clock, model = Clock(), Supervised(nn.Linear(32, 1), F.mse_loss)
    trainer = Trainer(model, "cpu", directory, directory, callbacks=[clock], verbose=False)
    dataset = ArrayDataset(torch.randn(1000, 32), torch.randn(1000, 1))
    trainer.train(dataset, max_epochs=epochs, stop_after_epochs=None)
    spans = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(clock.marks)]
    print("one epoch of a tiny model, median of 20")
    for first in (1, epochs - 19):
        wall, processor = map(statistics.median, zip(*spans[first - 1 : first + 19], strict=True))
        label = f"epochs {first}-{first + 19}"
        print(f"  {label:<20}{wall * 1e3:.1f} ms, processor {processor * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what checkpoints cost.")
    parser.add_argument("--millions", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1010)
    parser.add_argument("--directory", help="on the disk to measure; by default the temporary one")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    directory = Path(tempfile.mkdtemp(dir=arguments.directory))
    try:
        long_run(directory / "long", max(20, arguments.epochs))
        large_save(directory / "large", arguments.millions, arguments.repeats)
    finally:
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
