"""A training script with nothing in it for several processes, except its own accident."""

import os
import signal
import sys
from pathlib import Path

import torch

from kit.callbacks import AtStep
from kit.rank_models import Noisy, items, rows, trainer_of, weights


def die_once(trainer):
    if not trainer.is_main and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def main(accident=False):
    torch.manual_seed(0)
    trainer = trainer_of(Noisy(), chkpt_dir="chkpt", callbacks=[AtStep(7 * accident, die_once)])
    options = {"batch_size": 8, "max_epochs": 2, "chkpt_every_steps": 2, "resume_latest": True}
    trainer.train(items(35), val_data=items(5), **options)
    if trainer.is_main:
        torch.save((weights(trainer.estimator), rows(trainer)), "result.pt")


if __name__ == "__main__":
    main("--accident" in sys.argv)
