"""Generate a dataset with known duplicates: originals in train, and an edited copy of some in test.

    python benchmarks/planting.py OUTPUT_DIRECTORY PHOTOS          # from your own photos
    python benchmarks/planting.py OUTPUT_DIRECTORY --draw 10000    # from distinct synthetic images

OUTPUT_DIRECTORY gets images/, manifest.csv (path, label, split) and truth.csv (copy, source, edit).
"""

import argparse
import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

Edit = Callable[[Image.Image, Generator], Image.Image]

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}
_MAX_LONG_EDGE = 1024
_SHAPE_COUNT = 150
_TEST_FRACTION = 0.15  # of the photos without a duplicate
_SOURCE_QUALITY, _COPY_QUALITY, _RECOMPRESSED_QUALITY = 85, 80, 30  # JPEG


def _resize_image(image: Image.Image, long_edge: float) -> Image.Image:
    return ImageOps.contain(image, (round(long_edge),) * 2)


def _crop_randomly(image: Image.Image, rng: Generator, area: float) -> Image.Image:
    crop_size = np.minimum(1, area**0.5 * np.exp(rng.uniform(-0.07, 0.07) * np.array([1, -1]))) * image.size
    corner = rng.random(2) * (image.size - crop_size)
    return image.crop((*corner.round(), *(corner + crop_size).round()))


def _jitter_colors(image: Image.Image, rng: Generator) -> Image.Image:
    color, contrast, brightness = np.exp(rng.uniform(-0.3, 0.3, 3))
    image = ImageEnhance.Contrast(ImageEnhance.Color(image).enhance(color)).enhance(contrast)
    return ImageEnhance.Brightness(image).enhance(brightness)


def _add_noise(image: Image.Image, rng: Generator) -> Image.Image:
    return Image.fromarray(rng.normal(np.asarray(image), 10).clip(0, 255).astype(np.uint8))


def _add_text(image: Image.Image, rng: Generator, bar_color: str | None) -> Image.Image:
    image, line_height = image.copy(), 0.11 * image.height
    draw, top = ImageDraw.Draw(image), rng.integers(2) * (image.height - line_height)
    if bar_color:
        draw.rectangle((0, top, image.width, top + line_height), fill=bar_color)
    draw.text(
        (line_height / 3, top),
        f"photo {rng.integers(10_000)}",
        fill="white",
        font_size=max(1, 0.75 * line_height),
    )
    return image


def _augment_image(image: Image.Image, rng: Generator) -> Image.Image:
    image = _jitter_colors(_crop_randomly(image, rng, rng.uniform(0.6, 0.95)).resize((224, 224)), rng)
    return ImageOps.mirror(image) if rng.integers(2) else image


def _rotate_randomly(image: Image.Image, rng: Generator) -> Image.Image:
    return image.rotate(rng.uniform(3, 20) * rng.choice([-1, 1]), Image.Resampling.BICUBIC)


EDITS: dict[str, Edit] = {
    "saved again": lambda image, rng: image,
    "halved": lambda image, rng: _resize_image(image, max(image.size) / 2),
    "shrunk to 100 px": lambda image, rng: _resize_image(image, 100),
    "stretched": lambda image, rng: image.resize((256, 256)),
    "letterboxed": lambda image, rng: ImageOps.pad(
        image, (300, 300), color=(int(rng.choice([0, 114, 255])),) * 3
    ),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "turned": lambda image, rng: image.rotate(90 * rng.integers(1, 4), expand=True),
    "tilted": _rotate_randomly,
    "retoned": _jitter_colors,
    "gamma": lambda image, rng: Image.fromarray(
        (255 * (np.asarray(image) / 255) ** rng.choice([0.6, 1.6])).astype(np.uint8)
    ),
    "gray": lambda image, rng: ImageOps.grayscale(image),
    "blurred": lambda image, rng: image.filter(ImageFilter.GaussianBlur(0.005 * max(image.size))),
    "noisy": _add_noise,
    "captioned": lambda image, rng: _add_text(image, rng, "black"),
    "watermarked": lambda image, rng: _add_text(image, rng, None),
    "cropped to 75%": lambda image, rng: _crop_randomly(image, rng, 0.75),
    "cropped to 50%": lambda image, rng: _crop_randomly(image, rng, 0.5),
    "augmented": _augment_image,
}
AUGMENTED_PAIR = "two augmented, no original"


def read_photos(directory: Path) -> Iterator[Image.Image]:
    for path in sorted(directory.rglob("*")):
        if path.suffix.lower() in _SUFFIXES:
            with Image.open(path) as image:
                image.thumbnail((_MAX_LONG_EDGE, _MAX_LONG_EDGE))
                yield ImageOps.exif_transpose(image).convert("RGB")


def draw_photos(count: int, seed: int) -> Iterator[Image.Image]:
    """Yield images of overlapping ellipses (a dead leaves model), with a natural power spectrum."""
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        size = rng.integers(160, 257, 2)
        canvas = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), size.tolist())
        centers = (rng.random((_SHAPE_COUNT, 2)) * size).astype(int).tolist()
        radii = 60 / np.arange(1, _SHAPE_COUNT + 1)[:, None] ** 0.5 * rng.uniform(0.5, 1.5, (_SHAPE_COUNT, 2))
        angles, colors = (
            rng.uniform(0, 180, _SHAPE_COUNT).tolist(),
            rng.integers(0, 256, (_SHAPE_COUNT, 3)).tolist(),
        )
        for center, axes, angle, color in zip(
            centers, radii.astype(int).tolist(), angles, colors, strict=True
        ):
            cv2.ellipse(canvas, center, axes, angle, 0, 360, color, cv2.FILLED)
        yield Image.fromarray(cv2.GaussianBlur(canvas, (3, 3), 0))


def plant_duplicates(
    photos: Iterable[Image.Image], output_directory: Path, fraction: float, seed: int
) -> None:
    """Add a duplicate of `fraction` of the photos, cycling through the edits. Some others go to test."""
    rng, edits = np.random.default_rng(seed), cycle([*EDITS, AUGMENTED_PAIR])
    rows, truth = [], []

    def save_image(image: Image.Image, split: str, quality: int) -> str:
        path = f"images/{len(rows) // 1000:03d}/{len(rows):06d}.jpg"
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(output_directory / path, quality=quality)
        rows.append((path, f"class-{rng.integers(10)}", split))
        return path

    for photo in photos:
        if rng.random() >= fraction:
            save_image(photo, "test" if rng.random() < _TEST_FRACTION else "train", _SOURCE_QUALITY)
            continue
        edit = next(edits)
        source = save_image(
            _augment_image(photo, rng) if edit == AUGMENTED_PAIR else photo, "train", _SOURCE_QUALITY
        )
        quality = _RECOMPRESSED_QUALITY if edit == "saved again" else _COPY_QUALITY
        copy = save_image(EDITS.get(edit, _augment_image)(photo, rng), "test", quality)
        truth.append((copy, source, edit))

    for name, header, lines in (("manifest", "path label split", rows), ("truth", "copy source edit", truth)):
        with (output_directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header.split(), *lines])


def add_planting_options(parser: argparse.ArgumentParser, fraction: float) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("photos", type=Path, nargs="?", help="a directory, read recursively")
    source.add_argument(
        "--draw", type=int, metavar="COUNT", help="generate distinct synthetic images instead"
    )
    parser.add_argument(
        "--fraction", type=float, default=fraction, help="the fraction of photos to duplicate"
    )
    parser.add_argument("--seed", type=int, default=0)


def plant_from_options(options: argparse.Namespace, output_directory: Path) -> None:
    photos = read_photos(options.photos) if options.photos else draw_photos(options.draw, options.seed)
    plant_duplicates(photos, output_directory, options.fraction, options.seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    add_planting_options(parser, fraction=0.05)
    options = parser.parse_args()
    plant_from_options(options, options.output_directory)


if __name__ == "__main__":
    main()
