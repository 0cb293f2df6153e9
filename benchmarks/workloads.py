"""Generate a dataset for the speed benchmark: python benchmarks/workloads.py KIND COUNT OUTPUT_DIRECTORY"""

import csv
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image
from planting import draw_photos, plant_duplicates

SEED = 7
CLASS_COUNT = 5
# The image size and the file suffix of each kind.
KINDS = {
    "32px": ((32, 32), "png"),
    "500px": ((500, 375), "jpg"),
    "12mp-jpeg": ((4000, 3000), "jpg"),
    "12mp-heic": ((4000, 3000), "heic"),
}


def write_table(path: Path, header: str, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(), *rows])


def generate_images(kind: str, count: int, output_directory: Path) -> None:
    """Write images whose classes differ by a tint. Noise gives the file size and decode time of photos."""
    (size, suffix), rng = KINDS[kind], np.random.default_rng(SEED)
    pillow_heif.register_heif_opener()
    noise = Image.effect_noise(size, 40).convert("RGB")
    tints = [
        Image.new("RGB", size, tuple(color)) for color in rng.integers(0, 256, (CLASS_COUNT, 3)).tolist()
    ]
    options = {"quality": 50, "enc_params": {"preset": "ultrafast"}} if suffix == "heic" else {"quality": 90}
    rows = []
    for index, photo in enumerate(draw_photos(count, SEED)):
        tinted = Image.blend(photo.resize(size), tints[index % CLASS_COUNT], 0.15)
        Image.blend(tinted, noise, 0.12).save(output_directory / f"{index}.{suffix}", **options)
        rows.append(
            (f"{index}.{suffix}", f"class-{index % CLASS_COUNT}", "train" if index < 0.8 * count else "test")
        )
    write_table(output_directory / "manifest.csv", "path label split", rows)


def generate_rows(count: int, output_directory: Path) -> None:
    """Write a manifest with about four rows per patient, split by patient except for a random 1% of rows."""
    rng = np.random.default_rng(SEED)
    patients = rng.integers(0, count // 4, count)
    buckets = np.where(rng.random(count) < 0.01, rng.integers(0, 10, count), patients % 10)
    splits = np.array(["train"] * 8 + ["val", "test"])[buckets]
    rows = (
        (f"images/{row:07d}.jpg", f"class-{patient % 7}", split, f"p{patient:06d}")
        for row, (patient, split) in enumerate(zip(patients.tolist(), splits.tolist(), strict=True))
    )
    write_table(output_directory / "manifest.csv", "path label split patient_id", rows)


def main(kind: str, count: int, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    if kind == "rows":
        generate_rows(count, output_directory)
    elif kind == "planted":
        plant_duplicates(draw_photos(count, SEED), output_directory, fraction=0.05, seed=SEED)
    else:
        generate_images(kind, count, output_directory)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
