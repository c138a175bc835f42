"""What splits, views and a shuffled pass over shards cost, at one and ten million items.

    python benchmarks/datasets.py [ITEMS ...]

Each case runs twice: once for its CPU time, and once under tracemalloc, which sees NumPy's and
Python's allocations, for the most memory that it adds (peak) and what its result holds (kept).
"""

import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from trainlib import ArrayDataset, ShardedDataset, Trainer

SHARDS, ROOM, BATCH, FEATURES = 200, 8, 1024, 16


def measure(case: Callable[[], object]) -> str:
    start = time.process_time()
    case()
    seconds = time.process_time() - start
    tracemalloc.start()
    result = case()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return f"{seconds:.2f} | {peak / 1e6:.0f} | {kept / 1e6:.1f}"


def view_cases(size: int) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    labels = rng.choice(10, size, p=np.arange(1, 11) / 55)
    words = np.array([f"class {n}" for n in range(10)], object)[labels]
    groups = rng.integers(size // 20, size=size)
    data = ArrayDataset(np.zeros((size, FEATURES), np.float32), labels)
    half = np.arange(0, size, 2)
    return {
        "random split": lambda: data.split([0.8, 0.2]),
        "stratified split": lambda: data.split([0.8, 0.2], stratify=1),
        "stratified split, text key": lambda: data.split([0.8, 0.2], stratify=words),
        "stratified split by group": lambda: data.split([0.8, 0.2], stratify=1, groups=groups),
        "stratified 5 folds": lambda: data.kfold(5, stratify=1),
        "oversample": lambda: data.balance(1),
        "subset of half": lambda: data.subset(half),
        "with_transform": lambda: data.with_transform(tuple),
    }


def shard_rows(size: int, directory: Path) -> Iterator[str]:
    rows = size // SHARDS
    paths = [directory / f"{number}.npy" for number in range(SHARDS)]
    for path in paths:
        np.save(path, np.zeros((rows, FEATURES), np.float32))
    loads: Counter[Path] = Counter()

    def load(path: Path) -> tuple[np.ndarray]:
        loads[path] += 1
        return (np.load(path),)

    def one_pass() -> None:
        loads.clear()
        data = ShardedDataset(paths, load, lengths=[rows] * SHARDS, cache_size=ROOM)
        batches, _ = Trainer.get_dataloaders(data, BATCH, val_frac=0, seed=0)
        assert sum(len(batch[0]) for batch in batches) == rows * SHARDS

    yield f"| shuffled pass over shards | {size:,} | {measure(one_pass)} |"
    megabytes = rows * FEATURES * 4 / 1e6
    yield (
        f"\n{SHARDS} shards of {megabytes:.2f} MB, room for {ROOM}: "
        f"{loads.total()} loads, at most {max(loads.values())} of one shard\n"
    )


def main() -> None:
    torch.set_num_threads(1)
    for size in [int(each) for each in sys.argv[1:]] or [1_000_000, 10_000_000]:
        print("| case | items | CPU s | peak MB | kept MB |\n|---|---|---|---|---|")
        for name, case in view_cases(size).items():
            print(f"| {name} | {size:,} | {measure(case)} |", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            print(*shard_rows(size, Path(directory)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
