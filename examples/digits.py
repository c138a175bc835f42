"""Classify scikit-learn's handwritten digits: python examples/digits.py"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from trainlib import ArrayDataset, Estimator, EstimatorKwargs, Metrics, Trainer


class Batch(EstimatorKwargs):
    inputs: Tensor
    labels: Tensor


class Classifier(Estimator[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.net(inputs)
        return logits

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> Metrics:
        return {"accuracy": (self(inputs).argmax(1) == labels).float().mean()}


def to_batch(pair: tuple[Tensor, Tensor]) -> Batch:
    return {"inputs": pair[0], "labels": pair[1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    pixels, labels = load_digits(return_X_y=True)
    train, test = ArrayDataset(pixels / 16, labels).split([0.8, 0.2], stratify=1)

    trainer = Trainer(Classifier())
    trainer.train(train, to_batch, lr=3e-3, batch_size=64, max_epochs=3 if args.quick else 30)
    trainer.load_model("best")

    accuracy = trainer.evaluate(test, to_batch)["accuracy"]
    print(f"Accuracy on {len(test)} held-out digits: {accuracy:.2%}")
    print(f"Checkpoints: {trainer.session.chkpt_dir}")
    print(f"Logs: tensorboard --logdir {trainer.session.tblog_dir}")
