"""Draw the pottery example: 36 pots, three views of each, and two manifests.

Run it from anywhere: python examples/pottery/draw.py
"""

import csv
import shutil
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

EXAMPLE_DIRECTORY = Path(__file__).parent
SEED = 7
IMAGE_SIZE = 224
CANVAS_SIZE = 3 * IMAGE_SIZE  # supersampled for antialiasing
RING_COUNT, SLICE_COUNT = 36, 72  # the vertical and angular resolution of the mesh

# Each class's height, and its radius at even steps from foot to rim.
SHAPES = {
    "bowl": (0.85, (0.35, 0.62, 0.82, 0.94, 1.0, 1.02)),
    "jar": (1.45, (0.55, 0.76, 0.82, 0.78, 0.56, 0.58)),
    "vase": (2.1, (0.28, 0.55, 0.5, 0.2, 0.14, 0.3)),
}
# The site, its split and its number of pots per class. Each site is photographed on a different day.
SITES = (("ridge", "train", 4), ("harbour", "train", 4), ("mill", "validation", 2), ("quarry", "test", 2))
CAMERA_TILTS = (0.15, 0.4, 0.65)  # radians, one for each view


class Pot(NamedTuple):
    """A surface of revolution."""

    radii: np.ndarray  # shape (RING_COUNT + 1,)
    heights: np.ndarray  # shape (RING_COUNT + 1,)
    glaze: np.ndarray  # RGB, shape (RING_COUNT, SLICE_COUNT, 3)


def generate_pot(label: str, rng: np.random.Generator) -> Pot:
    height, profile = SHAPES[label]
    steps = np.linspace(0, 1, RING_COUNT + 1)
    jittered_radii = np.array(profile) * rng.uniform(0.9, 1.1, len(profile))
    radii = np.polyval(np.polyfit(np.linspace(0, 1, len(profile)), jittered_radii, 5), steps)
    radii[0] = 0  # closes the foot
    glaze = np.tile(rng.uniform(70, 235, 3), (RING_COUNT, SLICE_COUNT, 1))
    ring, angle = (
        np.indices((RING_COUNT, SLICE_COUNT))
        / np.array([RING_COUNT, SLICE_COUNT / (2 * np.pi)])[:, None, None]
    )
    for _ in range(rng.integers(2, 5)):
        wave = rng.uniform(0, 0.09) * np.sin(rng.integers(2, 8) * angle + rng.uniform(0, 6))
        stripe_color = rng.uniform(20, 245, 3)
        is_stripe = np.abs(ring + wave - rng.uniform(0.15, 0.95)) < rng.uniform(0.02, 0.06)
        glaze[is_stripe] = stripe_color
    return Pot(radii, (steps - 0.5) * height * rng.uniform(0.92, 1.08), glaze)


def draw_background(rng: np.random.Generator) -> Image.Image:
    """Draw a random background with pebbles."""
    base_colors = rng.uniform(110, 175) + rng.normal(0, 9, 3) + rng.normal(0, 14, (5, 5, 1))
    image = Image.fromarray(base_colors.astype(np.uint8)).resize(
        (CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.BICUBIC
    )
    draw = ImageDraw.Draw(image)
    for _ in range(70):
        corner, size = rng.uniform(-20, CANVAS_SIZE, 2), rng.uniform(6, 34, 2)
        color = base_colors.mean(axis=(0, 1)) + rng.normal(0, 24) + rng.normal(0, 6, 3)
        draw.ellipse([*corner, *(corner + size)], fill=tuple(color.clip(0, 255).astype(int).tolist()))
    return image


def render_pot(pot: Pot, tilt: float, rng: np.random.Generator) -> Image.Image:
    """Render `pot` with the painter's algorithm and Lambertian shading. `tilt` is in radians."""
    angles = np.linspace(0, 2 * np.pi, SLICE_COUNT + 1) + rng.uniform(0, 2 * np.pi)
    x, z = np.outer(pot.radii, np.cos(angles)), np.outer(pot.radii, np.sin(angles))
    y = pot.heights[:, None]
    screen_y, depth = z * np.sin(tilt) - y * np.cos(tilt), z * np.cos(tilt) + y * np.sin(tilt)
    points = np.stack([x, screen_y, depth], axis=-1)
    facets = np.stack([points[:-1, :-1], points[:-1, 1:], points[1:, 1:], points[1:, :-1]], axis=2)
    facets = facets.reshape(-1, 4, 3)

    normals = np.cross(facets[:, 2] - facets[:, 0], facets[:, 3] - facets[:, 1])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    is_front_facing = normals[:, 2:] > 0
    light = np.array([rng.uniform(-0.7, 0.7), -0.4, 0.7])
    shade = 0.45 + 0.6 * (np.where(is_front_facing, normals, -normals) @ light).clip(0, 1)
    colors = np.where(is_front_facing, pot.glaze.reshape(-1, 3), 0.7 * pot.glaze[0, 0]) * shade[:, None]

    image = draw_background(rng)
    draw = ImageDraw.Draw(image)
    outlines = CANVAS_SIZE * (facets[..., :2] * rng.uniform(0.31, 0.38) + rng.uniform(0.46, 0.54, 2))
    for facet in np.argsort(facets[..., 2].mean(axis=1)):
        color = tuple(colors[facet].clip(0, 255).astype(int).tolist())
        draw.polygon(outlines[facet].ravel().tolist(), fill=color)
    return image.reduce(CANVAS_SIZE // IMAGE_SIZE)


def render_dataset(rng: np.random.Generator) -> list[dict[str, str]]:
    rows = []
    for day, (site, split, pots_per_class) in enumerate(SITES):
        capture_time = datetime(2025, 6, 2 + 7 * day, 9, 30)
        for label in rng.permutation(list(SHAPES) * pots_per_class):
            pot, name = generate_pot(label, rng), f"pot-{len(rows) // len(CAMERA_TILTS) + 1:02}"
            capture_time += timedelta(seconds=int(rng.integers(300, 1200)))
            for view, tilt in zip("abc", CAMERA_TILTS, strict=True):
                capture_time += timedelta(seconds=int(rng.integers(15, 60)))
                path = f"images/{name}{view}.jpg"
                render_pot(pot, tilt + rng.uniform(-0.08, 0.08), rng).save(
                    EXAMPLE_DIRECTORY / path, quality=80
                )
                rows.append(
                    {"path": path, "label": label, "split": split, "object_id": name, "site": site}
                    | {"captured_at": capture_time.isoformat()}
                )
    return rows


def add_leaks(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Leak three training pots into the test split: a moved row, an exact copy and a mirrored crop."""
    moved, copied, cropped = rows[2], rows[12], rows[31]
    shutil.copyfile(EXAMPLE_DIRECTORY / copied["path"], EXAMPLE_DIRECTORY / "images/find-101.jpg")
    with Image.open(EXAMPLE_DIRECTORY / cropped["path"]) as image:
        ImageOps.mirror(image.crop((20, 14, 208, 206))).save(
            EXAMPLE_DIRECTORY / "images/find-102.jpg", quality=80
        )
    wrong_label = next(label for label in SHAPES if label != copied["label"])
    test_row = rows[-1] | {"captured_at": ""}
    return [
        *(row | {"split": "test"} if row is moved else row for row in rows),
        test_row | {"path": "images/find-101.jpg", "label": wrong_label, "object_id": "pot-37"},
        test_row | {"path": "images/find-102.jpg", "label": cropped["label"], "object_id": "pot-38"},
    ]


def main() -> None:
    (EXAMPLE_DIRECTORY / "images").mkdir(exist_ok=True)
    rows = render_dataset(np.random.default_rng(SEED))
    for name, manifest in (("labels.csv", rows), ("leaky.csv", add_leaks(rows))):
        with (EXAMPLE_DIRECTORY / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(manifest)


if __name__ == "__main__":
    main()
