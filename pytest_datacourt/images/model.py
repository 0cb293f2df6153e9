"""The settings, records, finding and metric of reading image files.

An *image* is one distinct, readable file content. Images are indexed in the order of their SHA-256, so that
no result depends on the order or the names of the manifest's rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import Finding, FindingKey, Stage, get_result_or_none, need
from pytest_datacourt.core.metrics import (
    FindingAggregate,
    Kind,
    Metric,
    count_rows_in_splits,
    filter_by_splits,
)
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.manifest.model import Manifest, Position

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from pytest_datacourt.core.audit import Audit

NO_IMAGE = -1  # the image index of an unreadable row
DEFAULT_EMBEDDER = "descriptor"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Positive = Annotated[float, Meta(gt=0)]
# Upright 8-bit RGB with shape (height, width, 3), reduced to a size that depends only on the file.
Pixels: TypeAlias = "NDArray[np.uint8]"


class ImageSettings(Struct, frozen=True, kw_only=True):
    """How image files are read."""

    max_file_megabytes: Annotated[int, Meta(ge=1)] = 1024
    """The maximum size of an image file, in MiB. A larger file is reported as unreadable and is not read."""
    cluster: Annotated[str | None, Redaction.HIDE] = None
    """The address of a Dask scheduler whose workers decode the images. By default, local threads do."""


class EmbeddingSettings(Struct, frozen=True, kw_only=True):
    """The model weights and preprocessing of the embedder, and precomputed results."""

    weights: Annotated[str | None, Redaction.HIDE] = None
    """A directory that contains the embedder's `model.safetensors`, used instead of downloading it."""
    gpu: bool = True
    """Whether to use ONNX Runtime's CUDA provider if it is installed."""
    embeddings: Annotated[str | None, Redaction.HIDE] = None
    """A `.npz`, `.npy` or `.csv` file of precomputed embeddings, one per manifest row."""
    probabilities: Annotated[str | None, Redaction.HIDE] = None
    """A `.npz`, `.npy` or `.csv` file of your model's class probabilities, one vector per manifest row."""
    size: Annotated[int, Meta(ge=8, le=2048)] = 224
    """For your own ONNX file: the edge length of the square input in pixels, if the file does not fix it."""
    mean: tuple[float, float, float] = IMAGENET_MEAN
    """For your own ONNX file: the mean of each channel. The input is `(RGB / 255 - mean) / std`."""
    std: tuple[Positive, Positive, Positive] = IMAGENET_STD
    """For your own ONNX file: the standard deviation of each channel, on the same scale as `mean`."""


class Measure(Struct, frozen=True):
    """A feature extractor: a versioned function from a batch of images to one fixed-size array per image.

    Return one from the `datacourt_embedder` hook. Its results are cached by `version` and file content.

    Parameters:
        version: Identifies the algorithm in the cache. It must change whenever the results do.
        compute: Takes a sequence of upright RGB `uint8` arrays of shape `(height, width, 3)`, and returns an
            array with one entry per image on its first axis. It is called from several threads at once, and
            the entry of an image must not depend on the rest of its batch. If the dtype or shape of the
            entries varies, the extraction fails with a `DatacourtError`.
    """

    version: str
    compute: Callable[[Sequence[Pixels]], "NDArray[Any]"]


class ImageInfo(Struct, frozen=True, kw_only=True, gc=False):
    """The metadata of one image. The field names are stored in the cache."""

    sha256: Annotated[str, Redaction.KEEP]  # of the file's bytes
    width: int  # pixels at full size, after applying the EXIF orientation
    height: int
    format: Annotated[str, Redaction.KEEP]  # Pillow's name, with MPO reported as JPEG
    file_size: int  # bytes
    frame_count: int = 1
    has_transparency: bool = False  # the displayed frame has transparent or no-data pixels
    camera: Annotated[str, Redaction.CLEAR] = ""  # make and model
    # Seconds since 1970. A time without a zone is read as UTC.
    taken_at: Annotated[float | None, Redaction.CLEAR] = None
    position: Annotated[Position | None, Redaction.CLEAR] = None
    patient: Annotated[str, Redaction.CLEAR] = ""  # DICOM PatientID
    # DICOM IssuerOfPatientID: the namespace of `patient`.
    patient_issuer: Annotated[str, Redaction.CLEAR] = ""


class UnreadableRow(Finding, frozen=True, kw_only=True):
    """A row whose file is missing or cannot be decoded."""

    key_kinds = ("unreadable",)
    stages = (Stage.INVENTORY,)

    reason: Annotated[str, Redaction.MESSAGE]

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "unreadable", row_keys[self.rows[0]]

    def format_message(self, manifest: Manifest) -> str:
        return f"{manifest.paths[self.rows[0]]} cannot be read: {self.reason}"

    def format_fix(self, audit: "Audit") -> str | None:
        inventory = get_result_or_none(audit.inventory)
        if inventory and inventory.diagnosis:
            return inventory.diagnosis
        return "restore these files, or remove their rows"


class ImageIndex(Struct, frozen=True, kw_only=True):
    """The distinct images of a manifest, and the mapping from its rows to them."""

    pictures: tuple[ImageInfo, ...]
    image_by_row: tuple[int, ...]  # an index into `pictures`, or NO_IMAGE
    unreadable: tuple[UnreadableRow, ...]
    decoded_count: int  # the number of files decoded in this run; the rest were cached
    # The common cause of the unreadable files and its fix, if known.
    diagnosis: Annotated[str | None, Redaction.MESSAGE] = None

    def get_row_hashes(self) -> list[str]:
        """Return the SHA-256 of each row's file, or "" if it is unreadable."""
        return ["" if index == NO_IMAGE else self.pictures[index].sha256 for index in self.image_by_row]


def _compute_unreadable_fraction(audit: "Audit", query: Query) -> FindingAggregate:
    row_count = count_rows_in_splits(audit, query)
    unreadable = filter_by_splits(audit, query, need(audit.inventory).unreadable)
    return FindingAggregate(unreadable, lambda findings: len(findings) / row_count)


METRICS = (
    Metric(
        "unreadable_fraction",
        Kind.FRACTION,
        "The fraction of rows whose file is missing or cannot be decoded.",
        _compute_unreadable_fraction,
        ("splits", "scope"),
        requires=(Stage.INVENTORY,),
    ),
)
