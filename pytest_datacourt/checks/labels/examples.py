"""Select the rows that a classifier can be trained and evaluated on, and convert them to arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.labels.model import LearningSettings
from pytest_datacourt.checks.leakage.relations import build_copy_relations, build_relations, find_components
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, sample_balanced_indices
from pytest_datacourt.ml.projection import Projection, fit_projection

T = TypeVar("T")

_MAX_PROJECTION_SAMPLES = 5000


class Examples(Struct, frozen=True, kw_only=True):
    """The labeled, readable rows, sorted by content so that the manifest's row order has no effect."""

    classes: tuple[str, ...]
    classes_not_assessed: Mapping[str, str]  # maps each skipped class to the reason
    evaluation_splits: tuple[str, ...]
    manifest_row_count: int
    projection: Projection  # computes `features` for other images

    features: Floats  # (n_examples, n_components + 1); the last column is constant
    # Each of these has shape (n_examples,).
    rows: Codes  # manifest row indices
    image_indices: Codes
    embedding_norms: Floats  # distance from the mean embedding, which `features` discards
    labels: Codes  # indices into `classes`
    duplicate_clusters: Codes  # equal for copies of one image
    groups: Codes  # equal for rows that are connected by copies or group ids; no fold splits them
    is_training: Mask  # the first split, or every example if the manifest has no splits
    is_evaluation: Mask

    def map_to_rows(self, values: Iterable[T], selection: Mask | slice = slice(None)) -> tuple[T | None, ...]:
        """Return `values`, one per selected example, by manifest row. The other rows get None."""
        value_by_row = dict(zip(self.rows[selection].tolist(), values, strict=True))
        return tuple(map(value_by_row.get, range(self.manifest_row_count)))


def select_examples(
    manifest: Manifest,
    inventory: ImageIndex,
    embeddings: NDArray[Any],
    families: Sequence[DuplicateCluster],
    settings: LearningSettings,
) -> Examples | NotAssessed:
    """Return the examples of a single-label manifest. `embeddings` has shape (n_images, n_dimensions)."""
    label_by_row = manifest.labels
    if manifest.task is not Task.CLASSIFICATION or label_by_row is None:
        return NotAssessed(Cause.KIND, f"needs one class for each image, and the task is {manifest.task}")

    image_by_row = inventory.image_by_row
    split_by_row = manifest.splits or [""] * len(manifest)
    all_rows = np.arange(len(manifest))
    group_by_row = find_components(build_relations(manifest, families), all_rows)
    cluster_by_row = find_components(build_copy_relations(manifest.locations, families), all_rows)

    skipped_classes = _find_small_classes(
        label_by_row, image_by_row, group_by_row.tolist(), settings.min_class_images
    )
    classes = sorted(set(label_by_row) - skipped_classes.keys() - {""})
    code_by_label = {label: code for code, label in enumerate(classes)}
    rows = [
        row
        for row, label in enumerate(label_by_row)
        if label in code_by_label and image_by_row[row] != NO_IMAGE
    ]
    # The location is only a tiebreaker.
    rows.sort(
        key=lambda row: (image_by_row[row], label_by_row[row], split_by_row[row], manifest.locations[row])
    )
    image_indices = np.array([image_by_row[row] for row in rows], np.intp)
    if len(classes) < 2 or len(np.unique(image_indices)) < settings.min_images:
        return NotAssessed(
            Cause.DATA,
            f"the data is too small: needs {settings.min_images} labeled images in 2 classes, each class "
            f"with {settings.min_class_images} images that are not all in one family or group",
        )

    labels = np.array([code_by_label[label_by_row[row]] for row in rows], np.intp)
    sampled_images = image_indices[sample_balanced_indices(labels, _MAX_PROJECTION_SAMPLES)]
    projection = fit_projection(embeddings[sampled_images], settings.dimensions)
    training_split, *evaluation_splits = manifest.split_order or ("",)
    return Examples(
        classes=tuple(classes),
        classes_not_assessed=skipped_classes,
        evaluation_splits=tuple(evaluation_splits),
        manifest_row_count=len(manifest),
        projection=projection,
        features=projection.compute_features(embeddings)[image_indices],
        rows=np.array(rows, np.intp),
        image_indices=image_indices,
        embedding_norms=projection.compute_norms(embeddings)[image_indices],
        labels=labels,
        duplicate_clusters=_encode_by_first_index(cluster_by_row[rows]),
        groups=_encode_by_first_index(group_by_row[rows]),
        is_training=np.array([split_by_row[row] == training_split for row in rows]),
        is_evaluation=np.array([split_by_row[row] in evaluation_splits for row in rows]),
    )


def _encode_by_first_index(codes: Codes) -> Codes:
    """Replace each code by the index of its first occurrence, which does not depend on manifest order."""
    _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _find_small_classes(
    label_by_row: Sequence[str], image_by_row: Sequence[int], group_by_row: Sequence[int], min_images: int
) -> dict[str, str]:
    """Return the classes that cannot be cross-validated, sorted, each with the reason."""
    rows_by_label = defaultdict(list)
    for row, label in enumerate(label_by_row):
        if label:
            rows_by_label[label].append(row)
    reason_by_label = {}
    for label, rows in sorted(rows_by_label.items()):
        readable_rows = [row for row in rows if image_by_row[row] != NO_IMAGE]
        image_count = len({image_by_row[row] for row in readable_rows})
        if image_count < min_images:
            reason_by_label[label] = (
                f"too small: has {image_count} of the {min_images} distinct images needed"
            )
        elif len({group_by_row[row] for row in readable_rows}) < 2:
            reason_by_label[label] = "too small: all of its images are in one family or group"
    return reason_by_label
