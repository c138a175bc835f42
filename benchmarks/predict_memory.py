"""How far resident memory rises in `predict` and `predict_batches`, on Linux.

python benchmarks/predict_memory.py
"""

from collections import deque
from functools import partial

import torch
from checkpoints import extra_mib
from torch import nn

from trainlib import ArrayDataset, Supervised, Trainer

WIDTH = 1024


def main() -> None:
    trainer = Trainer(Supervised(nn.Linear(4, WIDTH), nn.MSELoss()), "cpu", verbose=False)
    trainer.predict(ArrayDataset(torch.zeros(1024, 4)))
    print("items      output   predict   predict_batches (MiB)")
    for items in (2**16, 2**18):
        data = ArrayDataset(torch.randn(items, 4))
        in_batches = extra_mib(partial(deque, trainer.predict_batches(data), maxlen=0))
        whole = extra_mib(partial(trainer.predict, data))
        print(f"{items:<10}{items * WIDTH * 4 / 2**20:>7.0f}{whole:>10.0f}{in_batches:>18.0f}")


if __name__ == "__main__":
    main()
