"""Fine-tune DistilBERT to tell the topic of a quotation from the `fortune` program's files."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModel, AutoTokenizer

from trainlib import (
    Estimator,
    EstimatorKwargs,
    OptimizerKwargs,
    Schedule,
    SequenceDataset,
    Trainer,
    TrainOptions,
    per_step,
)

MODEL = "distilbert/distilbert-base-uncased"
TOPICS = ("education", "food", "law", "love", "sports")


class Batch(EstimatorKwargs):
    tokens: Tensor
    mask: Tensor
    labels: Tensor


class TopicClassifier(Estimator[Batch]):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(MODEL, n_layers=layers)
        self.head = nn.Linear(self.backbone.config.dim, len(TOPICS))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.backbone(tokens, mask).last_hidden_state
        logits: Tensor = self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        return logits

    def loss(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        logits = self(tokens, mask)
        self.record(accuracy=(logits.argmax(1) == labels).float().mean())  # No second pass.
        return F.cross_entropy(logits, labels)

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> Optimizer:
        return AdamW(self.parameters(), **kwargs)

    def schedulers(self, optimizers: tuple[Optimizer], total_steps: int) -> list[Schedule]:
        warm_up = 1 + total_steps // 10

        def factor(step: int) -> float:
            return min((step + 1) / warm_up, (total_steps - step) / (total_steps - warm_up))

        return [per_step(LambdaLR(optimizers[0], factor))]


class Pad:
    """Tokenize a batch, and pad it to its own longest text."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def __call__(self, items: Sequence[tuple[str, int]]) -> Batch:
        texts, labels = zip(*items, strict=True)
        encoded = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        return Batch(
            tokens=encoded["input_ids"], mask=encoded["attention_mask"], labels=torch.tensor(labels)
        )


def quotations(topic: str) -> list[str]:
    path = Path(os.environ.get("FORTUNES_DIR", "/usr/share/games/fortunes"), topic)
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing. Run `apt install fortunes`, or set FORTUNES_DIR to the "
            "directory of fortune-mod's data files."
        )
    return [text for text in path.read_text("utf-8").split("\n%\n") if text.strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    limit = 30 if args.quick else None
    items = [(text, n) for n, topic in enumerate(TOPICS) for text in quotations(topic)[:limit]]
    dataset = SequenceDataset(items).with_collate(Pad())
    train, val, test = dataset.split([0.7, 0.05, 0.25], stratify=1)

    model = TopicClassifier(layers=1 if args.quick else 6)
    trainer = Trainer(model, chkpt_dir=None)  # A checkpoint with Adam's state is large.
    options: TrainOptions = {"max_epochs": 1, "batch_size": 8, "accumulate": 2, "val_data": val}

    model.backbone.requires_grad_(False)
    options["lr"] = 1e-2
    trainer.train(train, **options)
    frozen = trainer.evaluate(test)

    model.backbone.requires_grad_(True)
    trainer.reset()  # Keeps the weights. The new session has its own warm-up.
    options["lr"] = 3e-5
    trainer.train(train, **options)
    tuned = trainer.evaluate(test)

    baseline = make_pipeline(TfidfVectorizer(), LinearSVC(random_state=0))
    baseline.fit(*zip(*(items[i] for i in train.indices), strict=True))
    words = baseline.score(*zip(*(items[i] for i in test.indices), strict=True))
    print(f"Accuracy on {len(test)} held-out quotations: TF-IDF and a linear SVM {words:.3f},")
    print(f"frozen backbone {frozen['accuracy']:.3f}, then unfrozen {tuned['accuracy']:.3f}")
