"""Derives quality findings from the attributes of each image.

Most rules require both an absolute threshold and a robust z-score within the dataset, so that a dataset
of night photographs or of 28 px digits is not flagged in full.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.quality.model import (
    SEVERITY_BY_LEVEL,
    Quality,
    QualityFinding,
    QualityIssue,
    QualityLevel,
    QualitySettings,
)
from pytest_datacourt.images.attributes import Attributes
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.model import Manifest

VERSION = "quality-rules-v2"

# Both have shape (image_count,).
_Values = NDArray[np.floating[Any]]
_Mask = NDArray[np.bool_]

# A finding is severe when it exceeds each of its thresholds by this factor.
_SEVERE_FACTOR = 1.5
# A night or snow scene is a valid image, so exposure is severe only when the highlights are lost too.
_SEVERE_EXPOSURE_FACTOR = 4
_MAD_TO_STANDARD_DEVIATION = 1.4826
# In log units. Without this floor, negligible differences in a uniform dataset would be outliers.
_MIN_STANDARD_DEVIATION = 0.2
# Highlights this far from black, or shadows this far from white, indicate a well-exposed subject.
_MIN_SUBJECT_INTENSITY = 160
_MAX_INTENSITY = 255
_EPSILON = 1e-6

_FORMATS_BY_EXTENSION = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif", "mpo"), ("JPEG",)),
    **dict.fromkeys(("tif", "tiff"), ("TIFF",)),
    **dict.fromkeys(("pbm", "pgm", "ppm", "pnm"), ("PPM",)),
    **{extension: (extension.upper(),) for extension in ("png", "gif", "bmp", "webp", "avif")},
    "heic": ("HEIF",),
    "heif": ("HEIF", "AVIF"),
    "dcm": ("DICOM",),
}


class _RuleResult(Struct, frozen=True):
    """The result of one rule for every image."""

    issue: QualityIssue
    is_flagged: _Mask
    is_severe: _Mask
    values: _Values
    z_scores: _Values | None = None  # None for a rule that reports no z-score
    level: QualityLevel = QualityLevel.MEDIUM
    severe_level: QualityLevel = QualityLevel.HIGH

    def make_finding(self, row: int, image_index: int) -> QualityFinding:
        return QualityFinding(
            rows=(row,),
            issue=self.issue,
            level=self.severe_level if self.is_severe[image_index] else self.level,
            value=round(float(self.values[image_index]), 3),
            z=None if self.z_scores is None else round(float(self.z_scores[image_index]), 2),
        )


def assess_quality(
    manifest: Manifest, inventory: ImageIndex, attributes: Attributes, settings: QualitySettings
) -> Quality:
    """Apply every rule. With fewer than `settings.min_images` images, the z-score rules are skipped."""
    findings = list(_find_wrong_extensions(manifest, inventory))
    has_enough_images = len(inventory.pictures) >= settings.min_images
    image_by_row = np.array(inventory.image_by_row, np.intp)
    readable_rows = np.flatnonzero(image_by_row != NO_IMAGE)
    for result in _apply_rules(inventory, attributes, settings):
        if has_enough_images or result.z_scores is None:
            flagged_rows = readable_rows[result.is_flagged[image_by_row[readable_rows]]].tolist()
            findings += (result.make_finding(row, image_by_row[row]) for row in flagged_rows)
    findings.sort(key=lambda finding: (finding.rows, -SEVERITY_BY_LEVEL[finding.level]))

    severity_by_row = [0.0] * len(manifest)
    for finding in reversed(findings):  # the most severe finding of a row is assigned last
        severity_by_row[finding.rows[0]] = SEVERITY_BY_LEVEL[finding.level]
    return Quality(findings=tuple(findings), severity=tuple(severity_by_row), compared=has_enough_images)


def _apply_rules(
    inventory: ImageIndex, attributes: Attributes, settings: QualitySettings
) -> Iterator[_RuleResult]:
    """Yield the rule results. An issue excludes those that it explains: an empty image is not also dark."""
    if not inventory.pictures:
        return
    contrast_z_scores = _compute_robust_z_scores(np.log1p(attributes["contrast"]))
    empty = _detect_near_empty(attributes, contrast_z_scores, settings)
    has_content = ~empty.is_flagged
    dark = _detect_underexposure(attributes, has_content, settings)
    bright = _detect_overexposure(attributes, has_content, settings)
    is_well_exposed = has_content & ~dark.is_flagged & ~bright.is_flagged
    yield from (empty, dark, bright)
    yield _detect_low_contrast(attributes, contrast_z_scores, is_well_exposed, settings)
    yield _detect_blur(attributes, has_content, settings)

    width, height = np.array([(image.width, image.height) for image in inventory.pictures], float).T
    yield _detect_low_resolution(np.minimum(width, height), settings)
    yield _detect_aspect_ratio_outliers(width / height, settings)


def _compute_robust_z_scores(values: _Values) -> _Values:
    """Standardize `values` by the median and the scaled median absolute deviation (MAD)."""
    deviations: _Values = values - np.median(values)
    scale = _MAD_TO_STANDARD_DEVIATION * float(np.median(np.abs(deviations)))
    return deviations / max(scale, _MIN_STANDARD_DEVIATION)


def _detect_near_empty(
    attributes: Attributes, contrast_z_scores: _Values, settings: QualitySettings
) -> _RuleResult:
    contrast = attributes["contrast"]
    is_flat = (contrast < settings.empty_contrast) & (
        attributes["edge_density"] < settings.empty_edge_density
    )
    has_low_entropy = attributes["entropy"] < settings.empty_entropy
    # Sensor noise gives a blank frame entropy. The z-score distinguishes that frame from a faint scene.
    is_flagged = is_flat & (has_low_entropy | (contrast_z_scores < -settings.contrast_z))
    return _RuleResult(QualityIssue.NEAR_EMPTY, is_flagged, is_severe=is_flagged, values=contrast)


def _detect_underexposure(
    attributes: Attributes, is_eligible: _Mask, settings: QualitySettings
) -> _RuleResult:
    brightness, highlight = attributes["brightness"], attributes["highlight"]
    is_dark, z_scores = _measure_darkness(
        brightness, highlight, settings.dark_brightness, settings.dark_highlight
    )
    is_flagged = is_eligible & is_dark & (z_scores < -settings.exposure_z)
    is_severe = highlight * _SEVERE_EXPOSURE_FACTOR < settings.dark_highlight
    return _RuleResult(QualityIssue.DARK, is_flagged, is_severe, brightness, z_scores)


def _detect_overexposure(
    attributes: Attributes, is_eligible: _Mask, settings: QualitySettings
) -> _RuleResult:
    """Apply the underexposure test to the inverted intensities."""
    brightness = attributes["brightness"]
    inverted_peak = _MAX_INTENSITY - attributes["shadow"]
    peak_threshold = _MAX_INTENSITY - settings.bright_shadow
    mean_threshold = _MAX_INTENSITY - settings.bright_brightness
    is_bright, z_scores = _measure_darkness(
        _MAX_INTENSITY - brightness, inverted_peak, mean_threshold, peak_threshold
    )
    is_flagged = is_eligible & is_bright & (z_scores < -settings.exposure_z)
    is_severe = inverted_peak * _SEVERE_EXPOSURE_FACTOR < peak_threshold
    return _RuleResult(QualityIssue.BRIGHT, is_flagged, is_severe, brightness, -z_scores)


def _measure_darkness(
    mean: _Values, peak: _Values, mean_threshold: float, peak_threshold: float
) -> tuple[_Mask, _Values]:
    """Return whether each image is below the thresholds, and its z-score. Intensities are 0 to 255."""
    is_dark = (peak < peak_threshold) | ((mean < mean_threshold) & (peak < _MIN_SUBJECT_INTENSITY))
    z_scores = (_compute_robust_z_scores(np.log1p(mean)) + _compute_robust_z_scores(np.log1p(peak))) / 2
    return is_dark, z_scores


def _detect_low_contrast(
    attributes: Attributes, z_scores: _Values, is_eligible: _Mask, settings: QualitySettings
) -> _RuleResult:
    contrast = attributes["contrast"]
    # The factor by which both thresholds are exceeded.
    excess = np.minimum(settings.low_contrast / (contrast + _EPSILON), -z_scores / settings.contrast_z)
    is_flagged = is_eligible & (excess > 1)
    return _RuleResult(QualityIssue.LOW_CONTRAST, is_flagged, excess > _SEVERE_FACTOR, contrast, z_scores)


def _detect_blur(attributes: Attributes, is_eligible: _Mask, settings: QualitySettings) -> _RuleResult:
    focus = attributes["focus"] + _EPSILON
    z_scores = _compute_robust_z_scores(np.log(focus))
    excess = np.minimum(settings.blur_focus / focus, -z_scores / settings.blur_z)
    is_flagged = is_eligible & (excess > 1) & (attributes["sharpness"] < settings.blur_sharpness)
    return _RuleResult(QualityIssue.BLUR, is_flagged, excess > _SEVERE_FACTOR, focus, z_scores)


def _detect_low_resolution(sizes: _Values, settings: QualitySettings) -> _RuleResult:
    """Flag small images. `sizes` holds the shorter dimension of each image, in pixels."""
    median_size = float(np.median(sizes))
    is_tiny = sizes < min(settings.tiny_side, median_size / 2)
    is_small = sizes < min(settings.small_side, median_size / 4)
    return _RuleResult(QualityIssue.LOW_RESOLUTION, is_tiny | is_small, is_tiny & is_small, sizes)


def _detect_aspect_ratio_outliers(aspect_ratios: _Values, settings: QualitySettings) -> _RuleResult:
    # The absolute logarithm measures elongation only, so a portrait among landscapes is not an outlier.
    z_scores = _compute_robust_z_scores(np.abs(np.log(aspect_ratios)))
    excess = np.abs(z_scores) / settings.aspect_z
    return _RuleResult(
        QualityIssue.ODD_ASPECT,
        is_flagged=excess > 1,
        is_severe=excess > _SEVERE_FACTOR,
        values=aspect_ratios,
        z_scores=z_scores,
        level=QualityLevel.LOW,
        severe_level=QualityLevel.MEDIUM,
    )


def _find_wrong_extensions(manifest: Manifest, inventory: ImageIndex) -> Iterator[QualityFinding]:
    rows = enumerate(zip(manifest.locations, inventory.image_by_row, strict=True))
    for row, (location, image_index) in rows:
        expected_formats = _FORMATS_BY_EXTENSION.get(location.rpartition(".")[2].casefold())
        if not expected_formats or image_index == NO_IMAGE:
            continue
        if inventory.pictures[image_index].format not in expected_formats:
            yield QualityFinding(
                rows=(row,), issue=QualityIssue.WRONG_EXTENSION, level=QualityLevel.LOW, value=0.0
            )
