"""Categorical variables of the readable rows: class, split and binned image attributes.

The statistics, shortcuts and coverage checks use these, as do scoring and splitting. The bin edges are
constants, so a bin name means the same in every dataset and in every version of one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.core.partitions import NO_CODE, encode_values
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex, ImageInfo
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.ml.arrays import Codes, Mask

if TYPE_CHECKING:  # `datacourt score` imports this module, and must not load OpenCV
    from pytest_datacourt.images.attributes import Attributes

# The bin of a capture attribute that is not a special condition. Reports store this value.
NORMAL_CONDITION = "usual"

_RESOLUTION_EDGES = (32, 64, 128, 256, 512, 1024, 2048)  # shorter image dimension, in pixels
_RESOLUTION_NAMES = (
    f"under {_RESOLUTION_EDGES[0]} px",
    *(f"{low} to {high - 1} px" for low, high in pairwise(_RESOLUTION_EDGES)),
    f"{_RESOLUTION_EDGES[-1]} px or more",
)
_ASPECT_RATIO_EDGES = (0.6, 0.95, 1.05, 1.65)  # width / height
_ASPECT_RATIO_NAMES = ("tall", "portrait", "square", "landscape", "wide")


class Categorical(Struct, frozen=True):
    """A categorical array. `codes` holds indices into `names`, and NO_CODE for a missing value."""

    codes: Codes
    names: Sequence[str]

    def select_items(self, selection: Codes | Mask) -> "Categorical":
        return Categorical(self.codes[selection], self.names)

    def count_by_code(self) -> Codes:
        return np.bincount(self.codes[self.codes != NO_CODE], minlength=len(self.names))

    def count_by_name(self) -> dict[str, int]:
        """Return the nonzero counts in descending order."""
        counts = self.count_by_code()
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return {self.names[code]: int(counts[code]) for code in order}


class Population(Struct, frozen=True, kw_only=True):
    """The readable rows, sorted by image, class and split so that the manifest's row order has no effect.

    Every array has shape (readable_row_count,).
    """

    rows: Codes  # manifest row indices
    image_indices: Codes  # ascending
    classes: Categorical  # has no names unless the task is single-label classification
    splits: Categorical
    is_training: Mask  # the first split, or every row if the manifest has no splits
    is_evaluation: Mask


def encode_categorical(values: Sequence[str]) -> Categorical:
    """Encode `values` with codes in alphabetical order. An empty string gets NO_CODE."""
    codes, names = encode_values(values)
    ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
    # NO_CODE is -1, so it selects the appended element.
    return Categorical(np.append(ranks, NO_CODE)[codes], sorted(names))


def build_population(manifest: Manifest, inventory: ImageIndex) -> Population:
    empty_column = [""] * len(manifest)
    labels = manifest.labels if manifest.task is Task.CLASSIFICATION else None
    classes = encode_categorical(labels or empty_column)
    splits = encode_categorical(manifest.splits or empty_column)
    image_by_row = np.array(inventory.image_by_row, np.intp)
    rows = np.lexsort((splits.codes, classes.codes, image_by_row))
    rows = rows[image_by_row[rows] != NO_IMAGE]

    def is_in_splits(split_names: Sequence[str]) -> Mask:
        return np.isin(splits.codes[rows], [splits.names.index(name) for name in split_names])

    split_order = manifest.split_order
    return Population(
        rows=rows,
        image_indices=image_by_row[rows],
        classes=classes.select_items(rows),
        splits=splits.select_items(rows),
        is_training=is_in_splits(split_order[:1]) if split_order else np.ones(len(rows), bool),
        is_evaluation=is_in_splits(split_order[1:]),
    )


def bin_file_attributes(images: Sequence[ImageInfo]) -> dict[str, Categorical]:
    """Return the resolution, aspect ratio, file format and camera, each with one code per image."""
    width, height = np.array([(image.width, image.height) for image in images]).reshape(-1, 2).T
    return {
        "resolution": bin_values(np.minimum(width, height), _RESOLUTION_EDGES, _RESOLUTION_NAMES),
        "aspect_ratio": bin_values(width / height, _ASPECT_RATIO_EDGES, _ASPECT_RATIO_NAMES),
        "file_format": encode_categorical([image.format for image in images]),
        "camera": encode_categorical([image.camera or "none" for image in images]),
    }


def bin_capture_attributes(attributes: "Attributes") -> dict[str, Categorical]:
    """Return the light, contrast, focus and color conditions, each with one code per image."""
    normal = NORMAL_CONDITION
    return {
        "light": bin_values(attributes["brightness"], (60, 195), ("low_light", normal, "bright_light")),
        "contrast": bin_values(attributes["contrast"], (25,), ("low_contrast", normal)),
        "focus": bin_values(attributes["focus"], (0.6,), ("soft_focus", normal)),
        "colour": bin_values(attributes["chroma"], (6,), ("greyscale", normal)),
    }


def bin_values(values: NDArray[Any], edges: Sequence[float], names: Sequence[str]) -> Categorical:
    return Categorical(np.digitize(values, edges), names)
