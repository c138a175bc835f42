"""A matrix as an image for TensorBoard. It uses Pillow, since matplotlib is optional and slow."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from trainlib.reporting.matrices import Matrix, cell_text

_LIGHT, _DARK, _MISSING = np.array([247, 251, 255]), np.array([8, 48, 107]), 160
_CELL_WIDTH, _CELL_HEIGHT, _SIDE = 44, 32, 480


def heatmap(matrix: Matrix, row: Mapping[str, float]) -> NDArray[np.uint8]:
    """Pixels by height, width and colour. A small matrix has its numbers and indices written in."""
    from PIL import Image, ImageDraw

    values = np.array(matrix.values(row), dtype=float)
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0.0)
    low = finite.min(initial=0.0)
    shades = (finite - low) / (finite.max() - low or 1.0)
    colours = np.where(
        is_finite[..., None], _LIGHT + shades[..., None] * (_DARK - _LIGHT), _MISSING
    )
    height, width = _CELL_HEIGHT, _CELL_WIDTH
    if not matrix.is_small:
        height, width = (max(1, _SIDE // count) for count in values.shape)
    pixels: NDArray[np.uint8] = colours.astype(np.uint8).repeat(height, 0).repeat(width, 1)
    if not matrix.is_small:
        return pixels
    image = Image.fromarray(np.pad(pixels, ((height, 0), (width, 0), (0, 0)), constant_values=255))
    draw = ImageDraw.Draw(image)

    def write(i: int, j: int, text: str, colour: str) -> None:
        left = (j + 1.5) * width - draw.textlength(text) / 2
        draw.text((round(left), (i + 1.5) * height - 6), text, fill=colour)

    for j, heading in enumerate(matrix.headings):
        write(-1, j, heading, "gray")
    for i, line in enumerate(values):
        write(i, -1, str(i), "gray")
        for j, value in enumerate(line):
            write(i, j, cell_text(value), "white" if shades[i, j] > 0.5 else "black")
    return np.asarray(image)
