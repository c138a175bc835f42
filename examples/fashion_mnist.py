"""Classify Fashion-MNIST with CutMix and a one-cycle schedule, then test, predict and export."""

import argparse
from functools import partial
from typing import Unpack

import pandas as pd
import torch
import torch.nn.functional as F
from fashion_data import CLASSES, load, shift, squares
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from trainlib import (
    ArrayDataset,
    Estimator,
    EstimatorKwargs,
    Metrics,
    Monitor,
    OptimizerKwargs,
    Pooled,
    Schedule,
    Trainer,
    per_step,
    plot_history,
)


class Batch(EstimatorKwargs):
    images: Tensor
    labels: Tensor


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        *(nn.Linear(128, 100), nn.ReLU()),
        nn.Linear(100, 10),
    )


def cnn() -> nn.Module:
    # Pooling comes first, so that the norm and the activation see a quarter of the pixels.
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.GELU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64 * 6 * 6, 34), nn.BatchNorm1d(34), nn.GELU()),
        nn.Linear(34, 10),
    )


class Classifier(Estimator[Batch]):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net((images - 0.29) / 0.35)
        return logits

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> Metrics:
        guesses = self(images).argmax(1)
        return {
            "accuracy": (guesses == labels).float().mean(),
            "f1": Pooled(partial(f1_score, average="weighted"), labels, guesses),
        }

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizer:
        return AdamW(self.parameters(), weight_decay=0.05, **kwargs)

    def schedulers(self, optimizers: tuple[Optimizer], total_steps: int) -> list[Schedule]:
        peak = optimizers[0].defaults["lr"]
        return [per_step(OneCycleLR(optimizers[0], peak, total_steps, pct_start=0.15))]


def augment(batch: Batch) -> Batch:
    """CutMix: a quarter of the images get a patch of their neighbour, and a share of its label."""
    images, labels = batch["images"], F.one_hot(batch["labels"], 10).float()
    count = len(images)
    images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, shift(images, 1), images)
    patches = squares(count, side=14) & (torch.rand(count, 1, 1, 1) < 0.25)
    share = patches.float().mean((2, 3))
    return {
        "images": torch.where(patches, images.roll(1, 0), images),
        "labels": labels.lerp(labels.roll(1, 0), share),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=["cnn", "mlp"], default="cnn")
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    images, labels = load("train", 2000 if args.quick else None)
    train = ArrayDataset(Batch(images=images, labels=labels))
    images, labels = load("t10k", 500 if args.quick else None)
    test = ArrayDataset(Batch(images=images, labels=labels))

    net, lr, epochs = (cnn(), 1e-2, 30) if args.model == "cnn" else (mlp(), 2e-3, 20)
    model = Classifier(net)
    trainer = Trainer(model, channels_last=True)
    trainer.train(
        train,
        lr=lr,
        batch_size=128,
        max_epochs=2 if args.quick else epochs,
        val_frac=0.05,
        dataset_split_kwargs={"stratify": "labels"},
        train_batch_transform=augment,
        monitor=[Monitor("val/f1", "max"), Monitor("val/loss")],
        stop_after_epochs=None,  # One cycle is at its best near its end.
    )
    plot_history(trainer.history, metrics=["loss", "accuracy"], path="history.png")

    for monitor in ("val/loss", "val/f1"):
        trainer.load_model("best", monitor=monitor)
        scores = trainer.evaluate(test)
        print(f"Best by {monitor}: test accuracy {scores['accuracy']:.4f}, F1 {scores['f1']:.4f}")

    confidence, guesses = trainer.predict(test).softmax(1).max(1)
    table = pd.DataFrame({"class": [CLASSES[i] for i in guesses], "confidence": confidence.numpy()})
    table.to_csv("predictions.csv", index_label="image")
    trainer.export("classifier.pt2", test.batch(range(8)))
    print("Wrote history.png, predictions.csv and classifier.pt2")
