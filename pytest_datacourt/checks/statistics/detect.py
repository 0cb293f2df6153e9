"""Computes the manifest statistics and the dataset profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from hashlib import shake_128
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.population import (
    Population,
    bin_capture_attributes,
    bin_file_attributes,
    build_population,
)
from pytest_datacourt.checks.statistics.model import DatasetProfile, ManifestStatistics, RepeatedId
from pytest_datacourt.core.columns import convert_to_column
from pytest_datacourt.core.partitions import NO_CODE
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.ml.arrays import iter_row_blocks, normalize_rows

if TYPE_CHECKING:  # the module loads OpenCV, which the manifest profile must not
    from pytest_datacourt.images.attributes import Attributes

STATISTICS_VERSION = "census-v1"
# This also seeds the random projection, so changing it makes stored centroids incomparable.
PROFILE_VERSION = "dna-v1"

_CENTROID_DIMENSIONS = 64


def compute_manifest_statistics(manifest: Manifest) -> ManifestStatistics:
    """Count splits, classes, repeated ids and provenance. No image is read."""
    splits = manifest.splits or [""] * len(manifest)  # "" is unassigned
    columns = manifest.columns
    provenance_columns = [manifest.table[name] for name in (columns.source, columns.licence) if name]
    known_provenance_count = sum(
        any(map(str.strip, cells)) for cells in zip(*provenance_columns, strict=True)
    )
    return ManifestStatistics(
        split_sizes=dict(sorted(_count_values(splits).items())),
        class_sizes=_count_classes_by_split(manifest, splits),
        repeated_ids=tuple(_find_repeated_ids(manifest)),
        unknown_provenance=len(manifest) - known_provenance_count,
        annotators=_count_column_values(manifest, columns.annotator),
        annotation_versions=_count_column_values(manifest, columns.annotation_version),
    )


def _count_classes_by_split(manifest: Manifest, splits: Sequence[str]) -> dict[str, dict[str, int]]:
    pair_counts: Mapping[tuple[str, str], int] = {}
    if manifest.classes is not None:
        rows = zip(splits, manifest.classes, strict=True)
        pair_counts = Counter((split, label) for split, labels in rows for label in labels)
    elif manifest.labels:
        pair_counts = _count_value_pairs(splits, manifest.labels)
    class_sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for (split, label), count in sorted(pair_counts.items()):
        if label:
            class_sizes[split][label] = count
    return dict(class_sizes)


def _count_values(cells: Sequence[str]) -> dict[str, int]:
    rows, counts = np.unique(convert_to_column(cells).first_rows, return_counts=True)
    return {cells[row]: count for row, count in zip(rows.tolist(), counts.tolist(), strict=True)}


def _count_value_pairs(left: Sequence[str], right: Sequence[str]) -> dict[tuple[str, str], int]:
    row_count = len(left)
    # A value is identified by its first row, so a pair of values is a two-digit number in base `row_count`.
    pair_keys = convert_to_column(left).first_rows * row_count + convert_to_column(right).first_rows
    keys, counts = np.unique(pair_keys, return_counts=True)
    return {
        (left[key // row_count], right[key % row_count]): count
        for key, count in zip(keys.tolist(), counts.tolist(), strict=True)
    }


def _count_column_values(manifest: Manifest, column: str | None) -> dict[str, int]:
    if not column:
        return {}
    counts = Counter(map(str.strip, manifest.table[column]))
    return {value: count for value, count in sorted(counts.items()) if value}


def _find_repeated_ids(manifest: Manifest) -> Iterator[RepeatedId]:
    """Yield each id or file location that several rows list, once for each set of rows."""
    columns = [manifest.ids]
    if manifest.locations is not manifest.ids:
        columns.append(manifest.locations)
    reported_rows: set[tuple[int, ...]] = set()
    for values in columns:
        if not convert_to_column(values).has_repeats:
            continue
        # The key includes the box, because a frame is correctly listed once for each of its boxes.
        rows_by_key = defaultdict(list)
        for row, value in enumerate(values):
            box = manifest.boxes[row] if manifest.boxes else None
            rows_by_key[value, box].append(row)
        for (value, _), rows in rows_by_key.items():
            if value and len(rows) > 1 and tuple(rows) not in reported_rows:
                reported_rows.add(tuple(rows))
                yield RepeatedId(rows=tuple(rows), id=value)


def compute_dataset_profile(
    manifest: Manifest,
    inventory: ImageIndex | None,
    attributes: "Attributes | None",
    embeddings: NDArray[Any] | None,
    embedder_version: str = "",
) -> DatasetProfile:
    """Summarize the dataset in numbers that are comparable between runs.

    The parts of the profile that depend on an argument that is None are omitted. `embeddings` has shape
    (image_count, dimensions).
    """
    counts_by_attribute = {
        "class": _count_classes(manifest),
        "split": Counter(filter(None, manifest.splits or ())),
    }
    dispersion = None
    centroids: Mapping[str, tuple[float, ...]] = {}
    if inventory and inventory.pictures:
        population = build_population(manifest, inventory)
        binned_attributes = bin_file_attributes(inventory.pictures)
        if attributes is not None:
            binned_attributes |= bin_capture_attributes(attributes)
        for name, bins in binned_attributes.items():
            counts_by_attribute[name] = Counter(bins.select_items(population.image_indices).count_by_name())
        if embeddings is not None:
            dispersion, centroids = _summarize_embeddings(population, embeddings)
    return DatasetProfile(
        rows=len(manifest),
        mixes={name: _normalize_counts(counts) for name, counts in counts_by_attribute.items() if counts},
        embedder=embedder_version,
        dispersion=dispersion,
        centroids=centroids,
    )


def _count_classes(manifest: Manifest) -> Counter[str]:
    if manifest.task is Task.CLASSIFICATION:
        return Counter(filter(None, manifest.labels or ()))
    return Counter(label for labels in manifest.classes or () for label in labels)


def _normalize_counts(counts: Counter[str]) -> Mapping[str, float]:
    total = counts.total()
    return {value: round(count / total, 6) for value, count in sorted(counts.items())}


def _summarize_embeddings(
    population: Population, embeddings: NDArray[Any]
) -> tuple[float, dict[str, tuple[float, ...]]]:
    """Return the dispersion (1 - mean resultant length) and the projected unit centroid of each class.

    The key "" holds the centroid of all rows. The embeddings are not centered and the projection is not
    fitted, because either would differ between dataset versions.
    """
    dimensions = embeddings.shape[1]
    projection = _make_sign_projection(dimensions, _CENTROID_DIMENSIONS)
    classes = population.classes
    vector_sum = np.zeros(dimensions)
    # The last row accumulates the unlabeled rows, whose code is NO_CODE (-1).
    class_sums = np.zeros((len(classes.names) + 1, _CENTROID_DIMENSIONS))
    for block in iter_row_blocks(len(population.rows), dimensions):
        vectors = normalize_rows(embeddings[population.image_indices[block]].astype(np.float32))
        vector_sum += vectors.sum(axis=0)
        np.add.at(class_sums, classes.codes[block], (vectors @ projection).astype(float))
    sum_by_class = {"": class_sums.sum(axis=0), **dict(zip(classes.names, class_sums[:NO_CODE], strict=True))}
    centroids = {
        label: tuple((vector / np.linalg.norm(vector)).round(4).tolist())
        for label, vector in sum_by_class.items()
        if vector.any()
    }
    dispersion = round(1 - float(np.linalg.norm(vector_sum)) / len(population.rows), 4)
    return dispersion, centroids


def _make_sign_projection(input_dimensions: int, output_dimensions: int) -> NDArray[np.float32]:
    """Return a Rademacher (+1 or -1) random projection, which approximately preserves angles.

    The signs come from SHAKE-128, because a NumPy generator's stream may change between releases.
    """
    digest = shake_128(PROFILE_VERSION.encode()).digest(input_dimensions * output_dimensions)
    is_odd = np.frombuffer(digest, np.uint8) & 1
    return np.where(is_odd, 1, -1).astype(np.float32).reshape(input_dimensions, output_dimensions)
