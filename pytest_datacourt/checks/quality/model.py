"""Settings, result, finding and metric of the image quality check."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import CheckResult, EvidenceType, Finding, FindingKey, Stage, need
from pytest_datacourt.core.metrics import (
    FindingAggregate,
    Kind,
    Metric,
    count_distinct_rows,
    count_rows_in_splits,
    filter_by_splits,
)
from pytest_datacourt.core.rules import Query
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

Intensity = Annotated[float, Meta(ge=0, le=255)]
Positive = Annotated[float, Meta(gt=0)]


class QualitySettings(Struct, frozen=True, kw_only=True):
    """Thresholds of the image quality check.

    Intensities range from 0 to 255. A `_z` setting is a robust z-score (median and MAD): how far from the
    dataset's median an image must be, in addition to passing the absolute threshold.
    """

    min_images: Annotated[int, Meta(ge=3)] = 10
    """With fewer distinct images, the rules that need a z-score are skipped."""

    blur_focus: Positive = 0.37
    """An image can be blurred if its focus score, which is about 1 for a sharp image, is below this."""
    blur_sharpness: Positive = 400.0
    """A blurred image must also have a variance of the Laplacian below this."""
    blur_z: Positive = 3.0
    """The z-score by which a blurred image's focus must be below the median."""

    dark_brightness: Intensity = 25.0
    """An image can be dark if its mean intensity is below this and it has no well-lit subject."""
    dark_highlight: Intensity = 96.0
    """An image can be dark if the intensity of its brightest pixels is below this."""
    bright_brightness: Intensity = 235.0
    """An image can be too bright if its mean intensity is above this and it has no dark subject."""
    bright_shadow: Intensity = 190.0
    """An image can be too bright if the intensity of its darkest pixels is above this."""
    exposure_z: Positive = 2.5
    """The z-score by which a dark or bright image must differ from the median."""

    low_contrast: Positive = 8.0
    """An image can have low contrast if the standard deviation of its intensities is below this."""
    contrast_z: Positive = 2.5
    """The z-score by which a low-contrast image's contrast must be below the median."""

    empty_contrast: Positive = 3.0
    """A nearly empty image has a standard deviation of its intensities below this."""
    empty_entropy: Positive = 2.0
    """A nearly empty image has an entropy below this many bits, unless its contrast passes `contrast_z`."""
    empty_edge_density: Annotated[float, Meta(ge=0, le=1)] = 0.002
    """A nearly empty image has a fraction of edge pixels below this."""

    tiny_side: Annotated[int, Meta(ge=0)] = 32
    """Resolution is low if the shorter side is below this many pixels and below half the median."""
    small_side: Annotated[int, Meta(ge=0)] = 224
    """Resolution is low if the shorter side is below this many pixels and below a quarter of the median."""

    aspect_z: Positive = 4.0
    """The z-score of the elongation (the absolute log aspect ratio) above which an image is reported."""


class QualityIssue(StrEnum):
    """The comment on each member defines the `value` of its findings."""

    BLUR = "blur"  # the focus score, about 1 for a sharp image
    DARK = "dark"  # the mean intensity, 0 to 255
    BRIGHT = "bright"  # the mean intensity
    LOW_CONTRAST = "low_contrast"  # the standard deviation of the intensities
    NEAR_EMPTY = "near_empty"  # the standard deviation of the intensities
    LOW_RESOLUTION = "low_resolution"  # the shorter side, in pixels
    ODD_ASPECT = "odd_aspect"  # width / height
    WRONG_EXTENSION = "wrong_extension"  # 0; `ImageInfo.format` has the actual format


class QualityLevel(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


SEVERITY_BY_LEVEL = {QualityLevel.LOW: 0.3, QualityLevel.MEDIUM: 0.6, QualityLevel.HIGH: 1.0}


class QualityFinding(Finding, frozen=True, kw_only=True):
    """A potential defect of one row's image. By itself it is no reason to remove the image."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("quality",)
    stages = (Stage.QUALITY,)

    issue: QualityIssue
    level: QualityLevel
    value: float
    z: float | None = None  # robust z-score across the dataset, for the rules that use one

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "quality", self.issue, row_keys[self.rows[0]]

    def format_message(self, manifest: Manifest) -> str:
        return f"{manifest.paths[self.rows[0]]} {self.format_issue()}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "look at these images, and replace or remove the defective ones"

    def format_issue(self) -> str:
        value = self.value
        description = {
            QualityIssue.BLUR: f"may be blurred (focus {value:.2f})",
            QualityIssue.DARK: f"may be too dark (brightness {value:.0f} of 255)",
            QualityIssue.BRIGHT: f"may be too bright (brightness {value:.0f} of 255)",
            QualityIssue.LOW_CONTRAST: f"has low contrast ({value:.1f})",
            QualityIssue.NEAR_EMPTY: "is nearly empty",
            QualityIssue.LOW_RESOLUTION: f"has a low resolution (short side {value:.0f} px)",
            QualityIssue.ODD_ASPECT: f"has an unusual aspect ratio (width / height {value:.2g})",
            QualityIssue.WRONG_EXTENSION: "has the file extension of another format",
        }[self.issue]
        return f"{description}, severity {self.level}"


class Quality(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC
    per_row_fields = ("severity",)

    findings: tuple[QualityFinding, ...]  # sorted by row
    severity: tuple[float, ...]  # for each row, that of its worst finding, or 0
    # False if there are fewer than `min_images` images, so that the z-score rules were skipped.
    compared: bool = True


def _measure_issue_rate(audit: "Audit", query: Query) -> FindingAggregate:
    row_count = count_rows_in_splits(audit, query)
    findings = [finding for finding in need(audit.quality).findings if finding.level is not QualityLevel.LOW]
    return FindingAggregate(
        filter_by_splits(audit, query, findings), lambda remaining: count_distinct_rows(remaining) / row_count
    )


METRICS = (
    Metric(
        "quality_issue_rate",
        Kind.FRACTION,
        "The fraction of rows with a medium or high quality finding.",
        _measure_issue_rate,
        ("splits", "scope"),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.QUALITY,),
    ),
)
