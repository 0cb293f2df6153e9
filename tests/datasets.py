"""Seeded images and manifests for tests."""

import csv

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def draw_photo(seed, size=(320, 240)):
    """Return a textured RGB image that is unrelated to those of other seeds."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(30, 226, (5, 6, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(70):
        x, y = rng.uniform(-0.05, 1, 2) * size
        width, height = rng.uniform(0.02, 0.2, 2) * size
        draw_shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
        draw_shape((x, y, x + width, y + height), fill=tuple(rng.integers(0, 256, 3).tolist()))
    return image.filter(ImageFilter.GaussianBlur(0.5))


def write_csv(path, rows):
    """Write dicts as a manifest. The row at index i is on line i + 2."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
