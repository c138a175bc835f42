"""User-style code. Both checkers must flag exactly the lines that end in "# wrong"."""

from collections.abc import Iterator, Sequence
from typing import Unpack, assert_type

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, TensorDataset

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    Estimator,
    EstimatorKwargs,
    Metrics,
    Monitor,
    OptimizerKwargs,
    Pooled,
    Schedule,
    SequenceDataset,
    Study,
    Supervised,
    Trainer,
    ZippedDataset,
    per_step,
)

Pair = tuple[Tensor, Tensor]


class Batch(EstimatorKwargs):
    inputs: Tensor
    labels: Tensor


class Classifier(Estimator[Batch]):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs

    def loss(self, **batch: Unpack[Batch]) -> Iterator[Tensor]:
        self.record(step=self.progress.step)
        yield F.cross_entropy(self(batch["inputs"]), batch["labels"])

    def metrics(self, labels: Tensor) -> Metrics:
        return {"mean": labels.mean(), "count": Pooled(len, labels), "one": 1.0}

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> tuple[Optimizer]:
        return (torch.optim.SGD(self.parameters(), lr=kwargs["lr"]),)

    def schedulers(self, optimizers: tuple[Optimizer, ...]) -> list[Schedule]:
        return [per_step(torch.optim.lr_scheduler.StepLR(optimizers[0], 1))]


class OwnRate(Estimator[Batch]):
    def forward(self, inputs: Tensor) -> Pair:
        return inputs, inputs

    def loss(self, inputs: Tensor) -> Tensor:
        self.record(parts=[1.0, inputs.mean()])
        return assert_type(self(inputs), Pair)[0]

    def optimizers(self, lr: float) -> Optimizer:
        return torch.optim.SGD(self.parameters(), lr)


class Texts(Dataset[str]):
    def __getitem__(self, index: int) -> str:
        return "word"


class Words(BatchedDataset[str]):
    def __len__(self) -> int:
        return 1

    def read(self, indices: Sequence[int]) -> list[str]:
        return ["word" for _ in indices]


def named(batch: Pair) -> Batch:
    return {"inputs": batch[0], "labels": batch[1]}


def encoded(words: Sequence[str]) -> Batch:
    return {"inputs": torch.ones(len(words)), "labels": torch.ones(len(words))}


x, y = torch.ones(4, 2), torch.ones(4)
pairs, words = ArrayDataset(x, y), Words()
trainer: Trainer[Pair, Batch] = Trainer(Classifier())
loose = Trainer(Classifier())

assert_type(pairs.split([0.5, 0.5], stratify=1)[0].batch([0]), Pair)
assert_type(ZippedDataset(pairs, words.with_collate(encoded)).batch([0]), tuple[Pair, Batch])
assert_type(SequenceDataset([1, 2]).with_transform(float)[0], float)
assert_type(trainer.train(pairs, named, max_epochs=1), Estimator[Batch])
assert_type(trainer.evaluate(pairs, named, batch_size=2), dict[str, float])
assert_type(trainer.history["val/loss"], list[float])
trainer.train(pairs, lambda b: {"inputs": b[0], "labels": b[1]}, monitor=[Monitor("val/mean")])
trainer.train(pairs + pairs, lambda b, t: {"inputs": b[0].to(t.device), "labels": b[1]})
trainer.train(DataLoader(TensorDataset(x, y)), lambda b: {"inputs": b[0], "labels": b[1]})
trainer.evaluate(pairs, lambda b: {"inputs": b[0], "labels": b[1]})
trainer.predict(ArrayDataset(x), lambda b: {"inputs": b[0]})
loose.train(TensorDataset(x, y), named, dataloader_kwargs={"num_workers": 2})
loose.train(ArrayDataset(Batch(inputs=x, labels=y)), dataset_split_kwargs={"stratify": "labels"})
loose.train(words.with_collate(encoded), val_data=words.with_collate(encoded))
Trainer(Supervised(nn.Linear(2, 2), F.cross_entropy)).train(pairs)
Trainer(Supervised(nn.Linear(2, 2), F.cross_entropy)).train([(x, y)])
loose.train([Batch(inputs=x, labels=y)])
loose.train(DataLoader(Texts(), collate_fn=encoded))
assert_type(OwnRate()(inputs=x), Pair)
Trainer(Supervised(nn.Linear(2, 2), F.cross_entropy)).evaluate(TensorDataset(x, y))

study: Study[Pair, Batch] = Study(Classifier, grid={"lr": [0.1], "batch_size": [8]}, device="cpu")
study.train(pairs, named, folds=3, max_epochs=1)
study.train(pairs, lambda b: {"inputs": b[0], "labels": b[1]})
assert_type(study.estimators(), list[Estimator[Batch]])

study.train(pairs, lambda b: {"input": b[0], "labels": b[1]})  # wrong
study.train(words, named)  # wrong
study.train(pairs, named, max_epoch=1)  # wrong
Study(Classifier, precision="fp8")  # wrong
trainer.train(pairs, lambda b: {"input": b[0], "labels": b[1]})  # wrong
trainer.train(pairs, lambda b: {"inputs": b[0]})  # wrong
trainer.train(pairs, lambda b: {"inputs": b[0], "labels": "cat"})  # wrong
trainer.train(words, named)  # wrong
trainer.train(pairs, named, max_epoch=1)  # wrong
trainer.train(pairs, named, restore_best="sometimes")  # wrong
loose.train(words)  # wrong
trainer.train(pairs)  # wrong
trainer.evaluate(pairs)  # wrong
loose.train(pairs)  # wrong
loose.train(Texts())  # wrong
loose.train(["one", "two"])  # wrong
OwnRate()("text")  # wrong
trainer.evaluate(pairs, lambda b: {"input": b[0], "labels": b[1]})  # wrong
trainer.evaluate(pairs, lambda b: {"inputs": b[0]})  # wrong
trainer.evaluate(pairs, lambda b: {"inputs": b[0], "labels": "cat"})  # wrong
trainer.evaluate(words, named)  # wrong
trainer.evaluate(pairs, named, batchsize=1)  # wrong
loose.train(pairs, lambda b: {"input": b[0], "labels": b[1]})  # wrong
loose.train(words, named)  # wrong
loose.evaluate(words, named)  # wrong
loose.train(TensorDataset(x, y), lambda b: {"inputs": b[0]})  # wrong
