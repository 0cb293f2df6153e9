"""Inputs for the checks that take a manifest, an image index, attributes and embeddings."""

from typing import Any, NamedTuple

import numpy as np

from pytest_datacourt.images.attributes import ATTRIBUTES, ATTRIBUTES_DTYPE
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.descriptors import CLASS_DESCRIPTOR
from pytest_datacourt.images.extract import extract_features
from pytest_datacourt.images.model import ImageIndex, ImageInfo, ImageSettings
from pytest_datacourt.manifest.model import Columns, Manifest, ManifestSettings, Task
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv

EMBEDDING_DIMENSIONS = 48


class Dataset(NamedTuple):
    manifest: Any
    inventory: Any
    attributes: Any
    embeddings: Any


class SyntheticRow(NamedTuple):
    image_hash: float
    embedding: np.ndarray
    label: str
    split: str
    brightness: float


def load_dataset(manifest_path):
    """Read the manifest and extract the features of its images, as an audit does."""
    manifest = read_manifest(manifest_path, ManifestSettings())
    extraction = extract_features(
        manifest, [ATTRIBUTES, CLASS_DESCRIPTOR], Cache(None), ImageSettings(), workers=1
    )
    return Dataset(
        manifest,
        extraction.inventory,
        extraction.get_features(ATTRIBUTES),
        extraction.get_features(CLASS_DESCRIPTOR),
    )


def create_dataset(directory, images, **columns):
    """Save `images` with a manifest of `columns`, and load the result.

    The files are JPEG unless a `path` column has other extensions. An image that is None is not saved.
    """
    directory.mkdir(exist_ok=True)
    columns = {"path": [f"{row}.jpg" for row in range(len(images))], **columns}
    for image, path in zip(images, columns["path"], strict=True):
        if image:
            image.save(directory / path, quality=88)
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return load_dataset(write_csv(directory / "labels.csv", rows))


def make_cluster(center_seed, label, size, *, test_fraction=0.25, spread=0.3, brightness=120, seed=0):
    """Return `size` rows whose embeddings are Gaussian around a center that `center_seed` determines."""
    center = np.random.default_rng(center_seed).normal(size=EMBEDDING_DIMENSIONS)
    rng = np.random.default_rng([center_seed, seed, *label.encode()])
    splits = ["test" if index < size * test_fraction else "train" for index in range(size)]
    return [
        SyntheticRow(rng.random(), center + rng.normal(0, spread, len(center)), label, split, brightness)
        for split in splits
    ]


def make_synthetic_dataset(rows, task=Task.CLASSIFICATION, with_splits=True):
    """Build a dataset from `make_cluster` rows, without files. Its images are sorted by hash."""
    hashes, embeddings, labels, splits, brightness = zip(*rows, strict=True)
    row_by_image = np.argsort(hashes)
    paths = [f"{row}.jpg" for row in range(len(rows))]
    manifest = Manifest(
        name="labels.csv",
        sha256="",
        image_root="/",
        files=["labels.csv"] * len(rows),
        lines=range(2, len(rows) + 2),
        table={"path": paths},
        columns=Columns(path="path"),
        paths=paths,
        locations=paths,
        ids=paths,
        task=task,
        labels=None if task is Task.UNLABELLED else labels,
        splits=splits if with_splits else None,
        split_order=tuple(name for name in ("train", "test") if with_splits and name in splits),
    )
    images = tuple(
        ImageInfo(sha256=str(hashes[row]), width=64, height=64, format="JPEG", file_size=1)
        for row in row_by_image
    )
    image_by_row = tuple(np.argsort(row_by_image).tolist())
    inventory = ImageIndex(pictures=images, image_by_row=image_by_row, unreadable=(), decoded_count=0)
    attributes = np.zeros(len(rows), ATTRIBUTES_DTYPE)
    attributes[["contrast", "focus", "chroma"]] = (50, 1, 80)
    attributes["brightness"] = np.array(brightness)[row_by_image]
    return Dataset(manifest, inventory, attributes, np.array(embeddings, np.float16)[row_by_image])
