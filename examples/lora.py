"""Fine-tune DistilGPT2 with LoRA to write definitions as the `fortune` program's files do."""

import argparse
import math
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from text_finetuning import quotations
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LinearLR
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainlib import (
    Callback,
    Estimator,
    EstimatorKwargs,
    Monitor,
    Schedule,
    SequenceDataset,
    Trainer,
    TrainOptions,
    per_step,
)

MODEL = "distilbert/distilgpt2"
IGNORED = -100  # The label of padding.


@dataclass
class Settings:
    layers: int = 6
    rank: int = 4
    dropout: float = 0.05
    longest: int = 48


class Batch(EstimatorKwargs):
    tokens: Tensor
    labels: Tensor


class Writer(Estimator[Batch]):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokenizer, self.longest = AutoTokenizer.from_pretrained(MODEL), settings.longest
        base = AutoModelForCausalLM.from_pretrained(MODEL, n_layer=settings.layers)
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.rank,
            lora_dropout=settings.dropout,
            target_modules=["c_attn"],
            fan_in_fan_out=True,
        )
        self.model = get_peft_model(base, lora)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits

    def loss(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(tokens).flatten(0, 1), labels.flatten(), ignore_index=IGNORED)

    def batch_weight(self, labels: Tensor) -> Tensor:
        """The loss is a mean over tokens, so a batch of long texts counts for more."""
        return (labels != IGNORED).sum()

    def optimizers(self, lr: float) -> Optimizer:
        return AdamW([each for each in self.parameters() if each.requires_grad], lr)

    def schedulers(self, optimizers: tuple[Optimizer], total_steps: int) -> list[Schedule]:
        return [per_step(LinearLR(optimizers[0], 1.0, 0.0, total_steps))]

    def epoch_write(self, writer: SummaryWriter, step: int, group: str, tokens: Tensor) -> None:
        writer.add_text(f"{group}/sample", self.continued(tokens[0, :4]), step)

    def continued(self, start: Tensor) -> str:
        end = self.tokenizer.eos_token_id
        model: Any = self.model
        written = model.generate(
            start[None],
            attention_mask=torch.ones_like(start[None]),
            max_length=self.longest,
            do_sample=True,
            pad_token_id=end,
        )
        return str(self.tokenizer.decode(written[0], skip_special_tokens=True))


class NextTokens:
    """Pads on the right, where a causal model does not look, so it needs no mask."""

    def __init__(self, longest: int) -> None:
        self.tokenizer, self.longest = AutoTokenizer.from_pretrained(MODEL), longest

    def __call__(self, texts: Sequence[str]) -> Batch:
        end = self.tokenizer.eos_token_id
        rows = [
            torch.tensor([end, *self.tokenizer.encode(" ".join(text.split())), end])[: self.longest]
            for text in texts
        ]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        return Batch(tokens=padded[:, :-1].clamp(min=0), labels=padded[:, 1:])


class Interrupt(Callback):
    """Stands in for a Ctrl-C, or for a cluster that takes its machine back."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        if (trainer.session.name, trainer.step) == ("lora", self.step):
            signal.raise_signal(signal.SIGINT)


def new_trainer(settings: Settings, *callbacks: Callback) -> Trainer[str, Batch]:
    torch.manual_seed(0)
    return Trainer(
        Writer(settings),
        callbacks=callbacks,
        config=settings,
        chkpt_kwargs={"frozen": False},  # The checkpoints leave the base model out.
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    settings = Settings(layers=1, longest=12) if args.quick else Settings()
    steps = 6 if args.quick else 120

    texts = quotations("definitions")[: 40 if args.quick else None]
    dataset = SequenceDataset(texts).with_collate(NextTokens(settings.longest))
    train, val, test = dataset.split([0.85, 0.05, 0.1])
    perplexity = Monitor("val/perplexity", compute=lambda row: math.exp(row["val/loss"]), keep=2)
    options: TrainOptions = {
        "val_data": val,
        "lr": 5e-3,
        "batch_size": 2 if args.quick else 8,
        "accumulate": 2,
        "max_steps": steps,
        "steps_per_epoch": steps // (3 if args.quick else 6),  # So many between evaluations.
        "log_every_steps": 5,
        "eval_train": "none",
        "monitor": perplexity,
        "keep_last": 1,
        "session_name": "lora",
        "resume_latest": True,
    }

    trainer = new_trainer(settings, Interrupt(step=steps // 2))
    before = math.exp(trainer.evaluate(test, batch_size=8)["loss"])
    try:
        trainer.train(train, **options)
    except KeyboardInterrupt:
        if trainer.step != steps // 2:
            raise  # It was a real one.

    trainer = new_trainer(settings)  # As a new process would. It ends as an unbroken run does.
    trainer.train(train, **options)
    trainer.load_model("best")
    after = math.exp(trainer.evaluate(test, batch_size=8)["loss"])
    print(f"Perplexity on {len(test)} held-out texts: {before:.1f} before, {after:.1f} after")

    writer = trainer.estimator.eval()
    assert isinstance(writer, Writer)
    for word in ("Computer", "Deadline"):
        prompt = writer.tokenizer.encode(f"{writer.tokenizer.eos_token}{word}, n.:")
        print(writer.continued(torch.tensor(prompt, device=trainer.device)))
    writer.model.save_pretrained("adapter")
    print("PeftModel.from_pretrained(base_model, 'adapter') loads the adapter.")
