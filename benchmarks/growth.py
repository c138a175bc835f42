"""How the cost of each job grows, from a large size to ten times that.

Times are the process's CPU time, so that other work on the machine changes them little.

python benchmarks/growth.py [NAME ...]
"""

import argparse
import contextlib
import gc
import io
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas
import torch
from torch import nn

from trainlib import ArrayDataset, Callback, History, Supervised, Trainer, WindowDataset
from trainlib.cli import main as command

DATA = ArrayDataset(torch.randn(8, 2), torch.randn(8, 2))


def seconds(job: Callable[[], object]) -> float:
    gc.collect()
    gc.freeze()  # Or the larger size alone would pay for a collection over all of torch.
    started = time.process_time()
    job()
    return time.process_time() - started


def new_trainer(*callbacks: Callback, layers: int = 1, **settings: Any) -> Trainer[Any, Any]:
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
    settings = {"tblog_dir": None, "verbose": False, "seed": 0, **settings}
    return Trainer(Supervised(model, nn.MSELoss()), "cpu", callbacks=callbacks, **settings)


def train(trainer: Trainer[Any, Any], epochs: int, **options: Any) -> None:
    trainer.train(DATA, max_epochs=epochs, stop_after_epochs=None, session_name="run", **options)


class Metrics(Callback):
    def __init__(self, count: int) -> None:
        self.count = count

    def on_evaluate(self, trainer: Trainer[Any, Any], row: dict[str, float]) -> None:
        row.update({f"val/score{number}": 0.5 for number in range(self.count)})


def columns(count: int) -> float:
    """`from_frame`, by columns"""
    names = [f"x{number}" for number in range(count)]
    frame = pandas.DataFrame(np.random.rand(100, count), columns=names)
    return seconds(lambda: ArrayDataset.from_frame(frame, inputs=names))


def series(count: int) -> float:
    """`WindowDataset.from_frame`, by series of 50 rows"""
    names = np.repeat([f"shop {number}" for number in range(count)], 50)
    frame = pandas.DataFrame({"shop": names, "day": np.tile(np.arange(50), count), "sales": 1.0})
    given: Any = {"time": "day", "series": "shop", "inputs": "sales", "targets": "sales"}
    return seconds(lambda: WindowDataset.from_frame(frame, lookback=7, **given))


def history(count: int) -> float:
    """every column of a history of 100 epochs, by columns"""
    rows = History([{f"score{number}": 0.5 for number in range(count)}] * 100)
    return seconds(lambda: [rows[name] for name in rows.names])


def metrics(count: int) -> float:
    """five epochs with every output on, by metrics"""
    trainer = new_trainer(Metrics(count), tblog_dir="tblog", verbose=True)
    return seconds(lambda: train(trainer, 5))


def tensors(count: int) -> float:
    """two epochs and a resume, with TensorBoard, by parameter tensors"""
    first, second = (new_trainer(layers=count // 2, tblog_dir="tblog") for _ in range(2))
    return seconds(lambda: train(first, 2)) + seconds(lambda: train(second, 3, resume_latest=True))


def epochs(count: int) -> float:
    """a run that saves every epoch, by epochs"""
    return seconds(lambda: train(new_trainer(), count, chkpt_every=1))


def kept(count: int) -> float:
    """the same with `keep_last` at half of them"""
    return seconds(lambda: train(new_trainer(), count, chkpt_every=1, keep_last=count // 2))


def sessions(count: int) -> float:
    """`trainlib ls`, by sessions"""
    train(new_trainer(), 3)
    for number in range(1, count):
        shutil.copytree("chkpt/run", f"chkpt/run{number}")
    return seconds(lambda: command(["ls"]))


def show(count: int) -> float:
    """`trainlib show`, by metrics"""
    train(new_trainer(Metrics(count)), 5)
    return seconds(lambda: command(["show", "run"]))


SIZES = {
    columns: 2000,
    series: 10_000,
    history: 1000,
    metrics: 1000,
    tensors: 500,
    epochs: 500,
    kept: 200,
    sessions: 100,
    show: 1000,
}


def measured(job: Callable[[int], float], size: int) -> float:
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return job(size)


def saves() -> None:
    """Print the time and the bytes of an epoch with its save, early and late in one run."""
    times: list[float] = []
    sizes: list[int] = []

    class Watch(Callback):
        def state_dict(self) -> dict[str, Any]:  # Or its lists would be saved as attributes.
            return {}

        def load_state_dict(self, state: object) -> None: ...

        def on_epoch_end(self, trainer: Trainer[Any, Any], row: Any) -> None:
            times.append(time.process_time())
            newest = max(Path("chkpt/run").glob("0*"), default=Path("absent"))
            sizes.append(sum(file.stat().st_size for file in newest.glob("*")))

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        trainer = new_trainer(Watch(), chkpt_kwargs={"background": False})
        train(trainer, 5000, chkpt_every=1, keep_last=2)
    for first in (1, 4901):
        milliseconds = 1000 * median(np.diff(times[first : first + 100]))
        kilobytes = median(sizes[first : first + 100]) / 1000
        print(f"epochs {first} to {first + 99}: {milliseconds:.1f} ms and {kilobytes:.0f} KB each")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each job at two sizes.")
    names = [job.__name__ for job in SIZES] + ["saves"]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)} (default: all)")
    chosen = parser.parse_args().names or names
    torch.set_num_threads(1)
    for job, size in SIZES.items():
        if job.__name__ in chosen:
            measured(job, 4)  # The first call pays for imports.
            small, large = measured(job, size), measured(job, 10 * size)
            print(
                f"{job.__doc__}: {small:.2f} s for {size:,}, {large:.2f} s for {10 * size:,} "
                f"({large / small:.1f} times)",
                flush=True,
            )
    if "saves" in chosen:
        saves()


if __name__ == "__main__":
    main()
