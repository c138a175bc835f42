"""The models and data that every contender trains."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

FASHION = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


@dataclass
class Workload:
    layers: Callable[[], nn.Module]
    x: torch.Tensor
    y: torch.Tensor
    batch_size: int
    epochs: int
    device: str
    tuning: str  # The Trainer argument that "trainlib tuned" turns on.
    val_frac: float = 0  # With more, every contender scores loss and accuracy after each epoch.

    def model(self):
        torch.manual_seed(0)
        return self.layers().to(self.device)

    @property
    def trained_items(self):
        return len(self.x) - round(self.val_frac * len(self.x))

    @property
    def steps(self):
        return self.epochs * -(-self.trained_items // self.batch_size)


def fashion(count):
    def read(name, header):
        with gzip.open(FASHION / f"train-{name}-ubyte.gz") as file:
            return torch.from_numpy(np.frombuffer(file.read(), np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28)[:count]
    return images.float().div_(255), read("labels-idx1", 8)[:count].long()


def dense(*widths):
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[layer for p in pairs for layer in (nn.Linear(*p), nn.ReLU())][:-1])


def digits(device):
    """The README's example as a whole job: many short epochs, each scored and saved."""
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return Workload(lambda: dense(64, 128, 10), x.float() / 16, y, 64, 30, device, "compile", 0.1)


def small_mlp(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(102_400, 32, generator=generator)
    y = (x @ torch.randn(32, 4, generator=generator)).argmax(1)
    return Workload(lambda: dense(32, 64, 64, 4), x, y, 256, 3, device, "compile")


def fashion_mlp(device):
    x, y = fashion(60_000)
    return Workload(lambda: dense(784, 256, 10), x.flatten(1), y, 128, 2, device, "compile")


def fashion_cnn(device):
    def layers():
        blocks = [
            (nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            for i, o in [(1, 16), (16, 32)]
        ]
        return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))

    return Workload(layers, *fashion(12_800), 128, 1, device, "channels_last")


class RowTransformer(nn.Module):
    """Reads an image as a sequence of its 28 rows."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(28, 64), nn.Linear(64, 10)
        self.positions = nn.Parameter(torch.randn(28, 64) / 4)
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0]) + self.positions).mean(1))


def transformer(device):
    return Workload(RowTransformer, *fashion(9_600), 64, 1, device, "compile")


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs

        def convolution(inputs, size, stride):
            layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(outputs))

        self.main = nn.Sequential(
            convolution(inputs, 3, stride), nn.ReLU(), convolution(outputs, 3, 1)
        )
        self.skip = convolution(inputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def resnet18(device):
    def layers():
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
        return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)

    # Noisy patterns of CIFAR-10's size and shape, so that a machine with no datasets can run it.
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(10, (50_000,), generator=generator)
    patterns = torch.randn(10, 3, 32, 32, generator=generator)
    x = torch.randn(len(y), 3, 32, 32, generator=generator).add_(patterns[y])
    return Workload(layers, x, y, 256, 2, device, "compile")


WORKLOADS = {
    each.__name__: each
    for each in (digits, small_mlp, fashion_mlp, fashion_cnn, transformer, resnet18)
}
