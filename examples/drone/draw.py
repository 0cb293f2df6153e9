"""Draw the drone example: 100 crops of ten tanks in four scenes, and three manifests.

Run it from anywhere: python examples/drone/draw.py
"""

import csv
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

EXAMPLE_DIRECTORY = Path(__file__).parent
SEED = 3
# Sizes are in pixels, as (width, height).
FRAME_SIZE = (1600, 500)
TANK_SIZE = (200, 190)
MARGIN = 45  # the background around a tank in each crop
CROP_SIZE = 160
PREFIXES = {"D": "DJI", "Y": "yard"}

Row = dict[str, str]


class Scene(NamedTuple):
    name: str
    site: str
    start_time: str
    duration_seconds: int
    prefix_keys: str  # for each frame, a key of PREFIXES
    fill_fractions: tuple[float, ...]  # one for each tank
    crop_count: int  # the last tank leaves the frame early, so that the scene has this many crops


SCENES = (
    Scene("SCENE-01", "north", "12:03:27", 12, "DYDDYDYD", (0.25, 0.8), 15),
    Scene("SCENE-02", "north", "12:08:06", 66, "DDYDYDDYDYDDY", (0.55, 0.1, 0.9), 38),
    Scene("SCENE-03", "north", "12:13:33", 0, "D", (0.4,), 1),
    Scene("SCENE-04", "south", "16:02:41", 12, "DYDDYDDYDDYD", (0.7, 0.2, 0.45, 0.85), 46),
)


def to_color(values: np.ndarray) -> tuple[int, ...]:
    return tuple(values.clip(0, 255).astype(int).tolist())


def draw_background(rng: np.random.Generator) -> Image.Image:
    patches = np.array([120, 112, 95]) + rng.normal(0, 20, (4, 12, 1)) + rng.normal(0, 12, (4, 12, 3))
    background = Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize(
        FRAME_SIZE, Image.Resampling.BICUBIC
    )
    draw = ImageDraw.Draw(background)
    for _ in range(900):
        corner, size = rng.uniform(0, FRAME_SIZE), rng.uniform(4, 26, 2)
        draw.ellipse([*corner, *(corner + size)], fill=to_color(rng.normal(110, 35) + rng.normal(0, 12, 3)))
    return background


def draw_tank(draw: ImageDraw.ImageDraw, left: int, top: int, fill: float, rng: np.random.Generator) -> None:
    """Draw a translucent tank in a cage, seen from the front and slightly above."""
    right, bottom, shoulder = left + TANK_SIZE[0], top + TANK_SIZE[1], top + int(rng.integers(25, 55))
    body_color = 228 + rng.normal(0, 7, 3)
    slant = int(rng.integers(-18, 19))
    lid = [left, shoulder, left + 20 + slant, top, right - 20 + slant, top, right, shoulder]
    draw.polygon(lid, fill=to_color(body_color + 14))
    cap = np.array([left + 80 + slant, (top + shoulder) / 2 - 9])
    draw.ellipse([*cap, *(cap + np.array([40, 18]))], fill=to_color(rng.uniform(0, 220, 3)))
    draw.rectangle([left, shoulder, right, bottom], fill=to_color(body_color))
    draw.rectangle(
        [left, bottom - fill * (bottom - shoulder), right, bottom], fill=to_color(body_color - (62, 56, 44))
    )
    cage_color = to_color(rng.normal(105, 20) + rng.normal(0, 10, 3))
    for x in np.linspace(left, right, rng.integers(4, 9)):
        draw.line([x, shoulder, x, bottom], fill=cage_color, width=3)
    for y in np.linspace(shoulder, bottom, rng.integers(3, 6)):
        draw.line([left, y, right, y], fill=cage_color, width=3)
    placard = rng.uniform((left + 8, shoulder + 8), (right - 55, bottom - 45))
    draw.rectangle([*placard, *(placard + rng.uniform(25, 45, 2))], fill=to_color(rng.uniform(20, 255, 3)))


def render_scene(
    scene: Scene, skid_numbers: Iterator[int], frame_numbers: Iterator[int], rng: np.random.Generator
) -> Iterator[Row]:
    """Save the crops of `scene` and yield their rows. The camera drifts and rolls between frames."""
    scene_image = draw_background(rng)
    tanks = [
        (f"skid-{next(skid_numbers):02}", 120 + 360 * slot, 150, fill)
        for slot, fill in enumerate(scene.fill_fractions)
    ]
    for _, left, top, fill in tanks:
        draw_tank(ImageDraw.Draw(scene_image), left, top, fill, rng)

    frame_count = len(scene.prefix_keys)
    frames_with_last_tank = scene.crop_count - frame_count * (len(tanks) - 1)
    for frame_index, offset_seconds in enumerate(np.linspace(0, scene.duration_seconds, frame_count).round()):
        frame_name = f"{PREFIXES[scene.prefix_keys[frame_index]]}_{next(frame_numbers):04}"
        capture_time = datetime.fromisoformat(f"2025-05-14T{scene.start_time}") + timedelta(
            seconds=offset_seconds
        )
        drift = np.array([4, 2]) * frame_index
        frame = scene_image.rotate(rng.normal(0, 1.2), Image.Resampling.BICUBIC, translate=drift.tolist())
        visible_tanks = tanks if frame_index < frames_with_last_tank else tanks[:-1]
        for crop_number, (skid_id, left, top, fill) in enumerate(visible_tanks, 1):
            top_left = np.array([left, top]) + drift - MARGIN + rng.integers(-12, 13, 2)
            bottom_right = np.array([left, top]) + drift + TANK_SIZE + MARGIN + rng.integers(-12, 13, 2)
            box = (*top_left.tolist(), *bottom_right.tolist())  # Image.crop rejects NumPy integers
            crop = frame.crop(box).resize((CROP_SIZE, CROP_SIZE), Image.Resampling.LANCZOS)
            crop.save(EXAMPLE_DIRECTORY / "images" / f"{frame_name}_c{crop_number}.jpg", quality=80)
            yield {
                "path": f"{frame_name}_c{crop_number}.jpg",
                "fill_fraction": f"{fill + rng.normal(0, 0.01):.2f}",
                "split": "train" if scene.site == "north" else "test",
                "skid_id": skid_id,
                "scene": scene.name,
                "site": scene.site,
                "src": frame_name,
                "captured_at": capture_time.isoformat(),
                **dict(zip(("xmin", "ymin", "xmax", "ymax"), map(str, box), strict=True)),
            }


def split_by_prefix(row: Row) -> Row:
    """Drop the site column of `row`, and derive its split from the file-name prefix instead."""
    row_without_site = {name: value for name, value in row.items() if name != "site"}
    return row_without_site | {"split": "train" if row["path"].startswith("DJI") else "test"}


def main() -> None:
    (EXAMPLE_DIRECTORY / "images").mkdir(exist_ok=True)
    rng, skid_numbers, frame_numbers = np.random.default_rng(SEED), count(1), count(401)
    rows = [row for scene in SCENES for row in render_scene(scene, skid_numbers, frame_numbers, rng)]
    manifests = {
        "labels.csv": rows,
        "scene-ids.csv": [row | {"skid_id": row["scene"]} for row in rows],
        "by-prefix.csv": [split_by_prefix(row) for row in rows],
    }
    for name, manifest in manifests.items():
        with (EXAMPLE_DIRECTORY / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(manifest[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(manifest)


if __name__ == "__main__":
    main()
