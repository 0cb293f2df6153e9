"""Write and audit small datasets with synthetic embeddings."""

import numpy as np
import yaml
from PIL import Image

import pytest_datacourt
from tests.datasets import write_csv


def make_noise_image(seed):
    """Return a small image that is no copy of another and has no quality finding."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8))


def make_clusters(cluster_ids, std=0.6, dimensions=32):
    """Return one embedding for each of `cluster_ids`, normally distributed around that cluster's center."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(max(cluster_ids) + 1, dimensions))
    return centers[cluster_ids] + rng.normal(0, std, (len(cluster_ids), dimensions))


def write_dataset(directory, *, image_seeds=None, settings=None, arrays=None, **columns):
    """Write a manifest of `columns` with its images and settings, and return its path.

    Equal `image_seeds` give identical images. `arrays` holds precomputed embeddings or probabilities.
    """
    row_count = len(next(iter(columns.values())))
    columns = {"path": [f"{row}.png" for row in range(row_count)], **columns}
    for path, seed in zip(columns["path"], image_seeds or range(row_count), strict=True):
        make_noise_image(seed).save(directory / path)
    for name, values in (arrays or {}).items():
        np.savez(directory / f"{name}.npz", paths=columns["path"], **{name: values})
    array_settings = {"embedding": {name: f"{name}.npz" for name in arrays or {}}}
    (directory / "datacourt.yaml").write_text(yaml.safe_dump(array_settings | (settings or {})))
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return write_csv(directory / "labels.csv", rows)


def run_audit(manifest, **options):
    options = {"cache": manifest.parent / "cache", **options}
    return pytest_datacourt.audit(manifest, config=manifest.parent / "datacourt.yaml", **options)


def get_error_scores(result):
    return np.array([row.error_score if row else 0 for row in result.labels.rows])


def get_verdicts(result):
    return {case.rows[0]: case.verdict for case in result.cases}
