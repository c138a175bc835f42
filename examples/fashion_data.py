"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017), for the image examples."""

import gzip
import os
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

CLASSES = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)


def load(part: Literal["train", "t10k"], limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Images of shape (n, 1, 28, 28) with values from 0 to 1, and their labels."""
    images = _read(f"{part}-images-idx3-ubyte.gz", 16, limit and limit * 28 * 28)
    labels = _read(f"{part}-labels-idx1-ubyte.gz", 8, limit)
    return images.view(-1, 1, 28, 28) / 255, labels.long()


def _read(name: str, header: int, size: int | None) -> Tensor:
    path = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"), name)
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing. Run `apt install dataset-fashion-mnist`, or get the four .gz "
            "files from github.com/zalandoresearch/fashion-mnist and set FASHION_MNIST_DIR "
            "to their directory."
        )
    with gzip.open(path) as file:
        file.seek(header)
        return torch.frombuffer(bytearray(file.read(size or -1)), dtype=torch.uint8)


def shift(images: Tensor, most: int) -> Tensor:
    """Move each image of a batch by its own random offset of up to `most` pixels."""
    count, _, height, width = images.shape
    padded = torch.nn.functional.pad(images[:, 0], [most] * 4)
    windows = padded.unfold(1, height, 1).unfold(2, width, 1)
    down, right = torch.randint(2 * most + 1, (2, count))
    return windows[torch.arange(count), down, right].unsqueeze(1)


def squares(count: int, side: int) -> Tensor:
    """A mask for each of `count` images that is true in a square around a random pixel."""
    corners = torch.randint(28, (2, count, 1, 1, 1)) - side // 2
    rows, columns = torch.arange(28)[:, None] - corners[0], torch.arange(28) - corners[1]
    return (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def sheet(images: Tensor) -> Tensor:
    """One picture of all the images, sixteen to a row."""
    return torch.cat([torch.cat(list(row), 2) for row in images.split(16)], 1)
