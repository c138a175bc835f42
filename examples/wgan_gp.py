"""Generate Fashion-MNIST pictures with WGAN-GP (Gulrajani et al., 2017)."""

import argparse
from collections.abc import Iterator
from typing import Unpack

import torch
from fashion_data import load, sheet
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.utils.tensorboard import SummaryWriter

from trainlib import (
    ArrayDataset,
    Estimator,
    EstimatorKwargs,
    Metrics,
    OptimizerKwargs,
    Pooled,
    Trainer,
)

NOISE = 64


class Batch(EstimatorKwargs):
    images: Tensor


def sliced_distance(real: Tensor, fake: Tensor) -> Tensor:
    """The Wasserstein distance along 256 fixed directions: a score that needs no critic."""
    directions = torch.randn(784, 256, generator=torch.Generator().manual_seed(0)) / 28
    a, b = ((images.flatten(1) @ directions).sort(0).values for images in (real, fake))
    return (a - b).abs().mean()


class WGAN(Estimator[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            *(nn.Linear(NOISE, 128), nn.LeakyReLU(0.2)),
            *(nn.Linear(128, 512), nn.LayerNorm(512), nn.LeakyReLU(0.2)),
            *(nn.Linear(512, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))),
        )
        self.critic = nn.Sequential(
            *(nn.Flatten(), nn.Linear(784, 256), nn.LeakyReLU(0.2)),
            *(nn.Linear(256, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)),
        )

    def forward(self, noise: Tensor) -> Tensor:
        images: Tensor = self.generator(noise)
        return images

    def fakes_like(self, images: Tensor) -> Tensor:
        return self.forward(torch.randn(len(images), NOISE, device=images.device))

    def loss(self, images: Tensor) -> Iterator[Tensor | None]:
        with torch.no_grad():
            fakes = self.fakes_like(images)
        gap = self.critic(images).mean() - self.critic(fakes).mean()
        penalty = self.penalty(images, fakes)
        self.record(gap=gap, penalty=penalty)
        yield 10 * penalty - gap
        # The critic has now stepped. The generator sits out four steps in five.
        rests = self.training and self.progress.step % 5 != 4
        yield None if rests else -self.critic(self.fakes_like(images)).mean()

    def penalty(self, images: Tensor, fakes: Tensor) -> Tensor:
        with torch.enable_grad():  # Evaluation runs under no_grad.
            between = images.lerp(fakes, torch.rand_like(images[:, :, :1, :1])).requires_grad_()
            score = self.critic(between).sum()
            (slope,) = torch.autograd.grad(score, between, create_graph=self.training)
        norms: Tensor = slope.flatten(1).norm(dim=1)
        return (norms - 1).square().mean()

    def metrics(self, images: Tensor) -> Metrics:
        return {"distance": Pooled(sliced_distance, images, self.fakes_like(images))}

    def optimizers(self, **kwargs: Unpack[OptimizerKwargs]) -> dict[str, Optimizer]:
        return {
            "critic": Adam(self.critic.parameters(), betas=(0.5, 0.9), **kwargs),
            "generator": Adam(self.generator.parameters(), betas=(0.5, 0.9), **kwargs),
        }

    def epoch_write(self, writer: SummaryWriter, step: int, group: str, images: Tensor) -> None:
        writer.add_image(f"{group}/samples", sheet(self.fakes_like(images[:64])), step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    images, _ = load("train", 3200 if args.quick else None)
    held_out, _ = load("t10k", 500 if args.quick else None)

    trainer = Trainer(WGAN())
    trainer.train(
        ArrayDataset(Batch(images=images)),
        val_data=ArrayDataset(Batch(images=held_out)),
        lr=5e-4,
        max_grad_norm={"critic": 10.0, "generator": 1.0},
        batch_size=64,
        max_epochs=3 if args.quick else 12,
        eval_train="none",
        monitor="val/distance",  # The losses of a GAN say little about its pictures.
        stop_after_epochs=None,
        keep_last=2,
    )
    first, last = (trainer.history[epoch]["val/distance"] for epoch in (0, -1))
    floor = sliced_distance(held_out, images[: len(held_out)])
    print(f"Distance to held-out images: {first:.4f} at first, {last:.4f} now, {floor:.4f} if real")
    print(f"Samples: tensorboard --logdir {trainer.session.tblog_dir}")
