"""Compress Fashion-MNIST to 16 numbers an image, with no labels, beside PCA."""

import argparse

import torch
import torch.nn.functional as F
from fashion_data import load, sheet
from sklearn.decomposition import PCA
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from trainlib import ArrayDataset, Estimator, EstimatorKwargs, Trainer

CODE = 16


class Batch(EstimatorKwargs):
    images: Tensor


class Autoencoder(Estimator[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.GELU(), nn.Linear(256, CODE)
        )
        self.decoder = nn.Sequential(
            nn.Linear(CODE, 256), nn.GELU(), nn.Linear(256, 784), nn.Sigmoid()
        )

    def forward(self, images: Tensor) -> Tensor:
        pixels: Tensor = self.decoder(self.encoder(images))
        return pixels.view_as(images)

    def loss(self, images: Tensor) -> Tensor:
        return F.mse_loss(self(images), images)

    def epoch_write(self, writer: SummaryWriter, step: int, group: str, images: Tensor) -> None:
        pairs = torch.cat([images[:16], self(images[:16])])
        writer.add_image(f"{group}/reconstructions", sheet(pairs), step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check")
    args = parser.parse_args()
    torch.manual_seed(0)

    train, _ = load("train", 2000 if args.quick else None)
    test, _ = load("t10k", 500 if args.quick else None)

    trainer = Trainer(Autoencoder())
    trainer.train(
        ArrayDataset(Batch(images=train)),
        lr=2e-3,
        batch_size=128,
        max_epochs=5 if args.quick else 8,
        restore_best="always",
    )
    error = trainer.evaluate(ArrayDataset(Batch(images=test)))["loss"]

    pca, pixels = PCA(CODE, random_state=0).fit(train.flatten(1).numpy()), test.flatten(1).numpy()
    pca_error = ((pca.inverse_transform(pca.transform(pixels)) - pixels) ** 2).mean()
    print(f"Mean squared error on the test set: autoencoder {error:.4f}, PCA {pca_error:.4f}")
    print(f"Reconstructions: tensorboard --logdir {trainer.session.tblog_dir}")
