"""Learn Fashion-MNIST from 250 labels and the unlabelled rest: FixMatch (Sohn et al., 2020)."""

import argparse
from typing import Any, NotRequired

import torch
import torch.nn.functional as F
from fashion_data import CLASSES, load, shift, squares
from sklearn.metrics import precision_recall_fscore_support
from torch import Tensor, nn

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Estimator,
    EstimatorKwargs,
    Metrics,
    Pooled,
    Trainer,
    TrainOptions,
    ZippedDataset,
)


class Batch(EstimatorKwargs):
    images: Tensor
    labels: Tensor
    unlabelled: NotRequired[Tensor]


def weak(images: Tensor) -> Tensor:
    return shift(images, 1)


def strong(images: Tensor) -> Tensor:
    gamma, gain = torch.rand(2, len(images), 1, 1, 1, device=images.device)
    images = shift(images, 2) ** (0.5 + gamma) * (0.6 + 0.6 * gain)
    return images.masked_fill(squares(len(images), side=12).to(images.device), 0.3)


def per_class(labels: Tensor, guesses: Tensor) -> dict[str, dict[str, float]]:
    precision, recall, *_ = precision_recall_fscore_support(
        labels, guesses, labels=range(10), zero_division=0
    )
    return {
        "precision": dict(zip(CLASSES, precision, strict=True)),
        "recall": dict(zip(CLASSES, recall, strict=True)),
    }


class FixMatch(Estimator[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 6 * 6, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits

    def loss(self, images: Tensor, labels: Tensor, unlabelled: Tensor | None = None) -> Tensor:
        images = weak(images) if self.training else images
        if unlabelled is None:
            return F.cross_entropy(self(images), labels)
        with torch.no_grad():
            confidence, guesses = self(weak(unlabelled)).softmax(1).max(1)
        sure: Tensor = (confidence > 0.95).float()
        self.record(pseudo_labelled=sure.mean())
        logits = self(torch.cat([images, strong(unlabelled)]))
        agreement = F.cross_entropy(logits[len(images) :], guesses, reduction="none")
        return F.cross_entropy(logits[: len(images)], labels) + (agreement * sure).mean()

    def metrics(self, images: Tensor, labels: Tensor) -> Metrics:
        guesses = self(images).argmax(1)
        return {
            "accuracy": (guesses == labels).float().mean(),
            "class": Pooled(per_class, labels, guesses),
        }


def merge(parts: tuple[Any, ...]) -> Batch:
    labelled, (unlabelled,) = parts
    return {"images": labelled["images"], "labels": labelled["labels"], "unlabelled": unlabelled}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()

    images, labels = load("train", 3000 if args.quick else None)
    everything = ArrayDataset(Batch(images=images, labels=labels))
    few = 250 / len(everything)
    labelled, val, rest = everything.split([few, 0.05, 0.95 - few], stratify="labels")
    unlabelled = ArrayDataset(images).subset(rest.indices)
    both = ZippedDataset(labelled, unlabelled, ratios=(1, 7)).with_batch_transform(merge)
    images, labels = load("t10k", 500 if args.quick else None)
    test = ArrayDataset(Batch(images=images, labels=labels))

    options: TrainOptions = {
        "val_data": val,
        "lr": 2e-3,
        "batch_size": 16,
        "steps_per_epoch": 40 if args.quick else 500,
        "max_epochs": 2 if args.quick else 8,
        "ema_decay": 0.9 if args.quick else 0.995,
        "eval_train": "none",
        "stop_after_epochs": None,
    }
    sources: dict[str, BatchedDataset[Any, Batch]] = {"labels alone": labelled, "FixMatch": both}
    results = {}
    for name, data in sources.items():
        torch.manual_seed(0)
        trainer = Trainer(FixMatch(), channels_last=True)
        trainer.train(data, **options)
        raw = trainer.evaluate(test)
        trainer.load_model("latest", ema=True)
        results[name] = raw, trainer.evaluate(test)

    for name, (raw, averaged) in results.items():
        print(f"{name}: test accuracy {raw['accuracy']:.4f}, averaged {averaged['accuracy']:.4f}")
    for name in CLASSES:
        precision, recall = (averaged[f"class_{kind}_{name}"] for kind in ("precision", "recall"))
        print(f"{name:>10}  precision {precision:.2f}  recall {recall:.2f}")
