"""Data across calls and processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainlib import (
    ArrayDataset,
    SequenceDataset,
    ShardedDataset,
    Supervised,
    WindowDataset,
    ZippedDataset,
)

from kit.trainers import quiet


def pairs(x):
    return list(zip(x, x, strict=True))


VALIDATION = {
    "arrays": lambda x: ArrayDataset(x, x),
    "list": lambda x: SequenceDataset(pairs(x)),
    "sum": lambda x: ArrayDataset(0 * x, 0 * x) + ArrayDataset(x, x),
    "shards": lambda x: ShardedDataset([0, 1], lambda _: (x, x)),
    "windows": lambda x: WindowDataset(x, 1),
    "zipped": lambda x: ZippedDataset(SequenceDataset(0 * x), SequenceDataset(x)),
    "loader": lambda x: DataLoader(TensorDataset(x, x), batch_size=4),
    "batches": lambda x: pairs(x[None]),
}


@pytest.mark.parametrize("kind", VALIDATION)
def test_validation_data_is_known_by_its_values(kind, caplog):
    caplog.set_level("INFO", "trainlib")
    x = torch.randn(12, 1)
    estimator = Supervised(nn.Linear(1, 1), nn.MSELoss())
    trainer = quiet(estimator, chkpt_dir="chkpt")
    noticed = []
    for epochs, values in enumerate([x, x.clone(), x + 1], 1):
        caplog.clear()
        trainer.train(ArrayDataset(-x, x), val_data=VALIDATION[kind](values), max_epochs=epochs)
        noticed.append("best and patience start anew" in caplog.text)
    assert noticed == [False, False, True]


RANK = """
import json, os, random
import numpy as np, torch
from trainlib import ArrayDataset, Supervised, Trainer

def noisy(item):
    draws = [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]
    return item[0], torch.tensor(draws, dtype=torch.float64)

def run():
    draws = []

    def batch_map(batch):
        draws.extend(batch[1].flatten().tolist() if batch[1].ndim == 2 else [])
        return {"inputs": batch[0], "labels": batch[0]}

    estimator = Supervised(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    Trainer(estimator, "cpu", None, None, seed=0, verbose=False).train(
        ArrayDataset(torch.ones(24, 1), torch.ones(24)), batch_map, train_transform=noisy,
        max_epochs=2, batch_size=8, val_frac=0, eval_train="none",
        dataloader_kwargs={"num_workers": 2, "multiprocessing_context": "fork"},
    )
    return draws

torch.distributed.init_process_group(
    "gloo", "file://" + os.path.abspath("store"), rank=int(os.environ["RANK"]), world_size=2
)
print(json.dumps([run(), run()]))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_no_stream_repeats_over_ranks_workers_and_epochs():
    Path("rank.py").write_text(RANK)
    ranks = [
        subprocess.Popen(
            [sys.executable, "rank.py"], env={**os.environ, "RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    draws = np.array([json.loads(output.splitlines()[-1]) for output in outputs])
    assert np.array_equal(draws[:, 0], draws[:, 1])
    assert len(np.unique(draws[:, 0])) == draws[:, 0].size == 24 * 2 * 3
