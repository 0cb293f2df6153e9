"""Helpers that save images as a dataset and detect its duplicates."""

import numpy as np
from PIL import Image, ImageDraw

from pytest_datacourt.checks.duplicates.detect import find_duplicates
from pytest_datacourt.checks.duplicates.model import DuplicateSettings
from pytest_datacourt.checks.duplicates.thumbnails import THUMBNAIL
from pytest_datacourt.images.cache import open_cache
from pytest_datacourt.images.extract import extract_features
from pytest_datacourt.images.model import ImageSettings
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv

WORDS = ["order", "total", "price", "item", "page", "value", "report", "of", "the", "date", "paid", "account"]


def save_images(directory, images):
    """Save `images`, keyed by file name, and return the names."""
    for name, image in images.items():
        image.save(directory / name, quality=90, compress_level=1)
    return list(images)


def detect_duplicates(directory, names, *, labels=None, cache_directory=None, workers=1):
    rows = [{"path": name, "label": (labels or {}).get(name, "thing")} for name in names]
    manifest = read_manifest(write_csv(directory / "manifest.csv", rows), ManifestSettings())
    with open_cache(cache_directory) as cache:
        extraction = extract_features(manifest, [THUMBNAIL], cache, ImageSettings(), workers=workers)
        thumbnails, settings = extraction.get_features(THUMBNAIL), DuplicateSettings()
        return find_duplicates(
            extraction.inventory, thumbnails, manifest.labels, extraction.read_file, cache, settings, workers
        )


def get_cluster_members(result, names):
    return sorted(sorted(names[row] for row in cluster.rows) for cluster in result.families)


def cluster_images(directory, images):
    names = save_images(directory, images)
    return get_cluster_members(detect_duplicates(directory, names), names)


def draw_document(seed, *, note="", margin=40):
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (380 + 2 * margin, 500 + 2 * margin), "white")
    draw = ImageDraw.Draw(image)
    for line in range(15):
        text = " ".join(rng.choice(WORDS, rng.integers(3, 8)))
        draw.text((margin, margin + 32 * line), text, fill="black", font_size=17)
    draw.text((margin + 270, margin + 245), note, fill="black", font_size=17)
    return image
