"""Finds images that may contain personal data: frontal faces, lines of text and GPS tags.

Faces are detected with scikit-image's LBP cascade, which gives the same result with OpenCV 4 and 5
(OpenCV 5 has no cascade classifier). Text is detected as aligned connected components, without OCR.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.privacy.model import Privacy, PrivacyFinding, PrivacyKind, PrivacySettings
from pytest_datacourt.errors import DatacourtError, require_extra
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex, Measure, Pixels

VERSION = "privacy-scan-v2"

_GrayImage = NDArray[np.uint8]  # shape (height, width)
_Boxes = NDArray[np.int32]  # shape (box_count, 4): left, top, width, height

# Face detection. Sizes are in pixels.
_CASCADE_WINDOW_SIZE = 24  # the smallest face that the cascade detects
_COARSE_SCALE_FACTOR = 1.2
_FINE_SCALE_FACTOR = 1.1
_CROP_SIZE = 80  # of the crop in which a candidate is verified
_CROP_FACE_SIZE = 48  # of the candidate in that crop
_CROP_MIN_FACE_SIZE = 34

# Text detection.
_LOCAL_MEAN_KERNEL = (15, 15)
_MIN_STROKE_CONTRAST = 35  # gray levels above or below the local mean
_MIN_MEAN_GRADIENT = 40  # gray levels, over the bounding box of a character
_CONTRAST_QUANTILES = (0.002, 0.998)
_MAX_CONTRAST_GAIN = 5
_MIN_CHARACTER_HEIGHT = 4  # pixels
_MIN_CHARACTER_AREA = 6  # pixels
# These are relative to the character height.
_MAX_CHARACTER_WIDTH = 1.5  # in small print, two characters often merge
_MAX_HEIGHT_RATIO = 1.5
_MAX_CHARACTER_OVERLAP = 0.1
_MAX_CHARACTER_GAP = 1.0
_MAX_BASELINE_OFFSET = 0.15


def make_privacy_extractor(settings: PrivacySettings) -> Measure:
    """Return the extractor of (face count, text line count) for each image.

    Without the `privacy` extra, the face count is 0 and `scan_privacy` reports faces as not assessed.
    """
    detect_faces = _get_face_detector_error() is None
    face_parameters = None
    if detect_faces:
        face_parameters = (settings.min_face_share, settings.face_stride, settings.min_face_votes)
    return Measure(
        f"{VERSION} faces={face_parameters} characters={settings.min_characters}",
        partial(_count_faces_and_text, settings=settings, detect_faces=detect_faces),
    )


def scan_privacy(inventory: ImageIndex, counts: NDArray[np.int32], settings: PrivacySettings) -> Privacy:
    """Build the findings. `counts` is the output of `make_privacy_extractor`, of shape (image_count, 2)."""
    counts_by_image = [
        (
            (PrivacyKind.FACE, face_count),
            (PrivacyKind.TEXT, line_count if line_count >= settings.min_text_lines else 0),
            (PrivacyKind.GPS, int(image.position is not None)),
        )
        for image, (face_count, line_count) in zip(inventory.pictures, counts.tolist(), strict=True)
    ]
    findings = tuple(
        PrivacyFinding(rows=(row,), kind=kind, count=count)
        for row, image_index in enumerate(inventory.image_by_row)
        if image_index != NO_IMAGE
        for kind, count in counts_by_image[image_index]
        if count
    )
    return Privacy(findings=findings, faces_not_assessed=_get_face_detector_error())


def _get_face_detector_error() -> str | None:
    """Return why faces cannot be detected, or None if they can."""
    try:
        require_extra("privacy", "Looking for faces", "skimage")
    except DatacourtError as error:
        return str(error)
    return None


def _count_faces_and_text(
    images: Sequence[Pixels], settings: PrivacySettings, detect_faces: bool
) -> NDArray[np.int32]:
    counts = []
    for pixels in images:
        gray = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        face_count = _count_faces(gray, settings) if detect_faces else 0
        counts.append((face_count, _count_text_lines(gray, settings.min_characters)))
    return np.array(counts, np.int32)


def _count_faces(gray: _GrayImage, settings: PrivacySettings) -> int:
    """Find candidates with a coarse search, and verify each with a dense search of a crop around it.

    This costs about a tenth of a dense search of the full image.
    """
    # The cascade rounds its features when it scales them up, so it is more accurate on a downscaled image.
    scale = _CASCADE_WINDOW_SIZE / (settings.min_face_share * min(gray.shape))
    if scale < 1:
        gray = np.asarray(cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
    faces: list[tuple[float, float, float]] = []
    for box in _run_cascade(
        gray, _CASCADE_WINDOW_SIZE, _COARSE_SCALE_FACTOR, settings.face_stride, min_neighbors=1
    ):
        size = box["width"]
        x, y = box["c"] + size / 2, box["r"] + size / 2
        is_duplicate = any(
            max(abs(x - face_x), abs(y - face_y)) < max(size, face_size) / 2
            for face_x, face_y, face_size in faces
        )
        if not is_duplicate and _verify_face(gray, (x, y), size, settings.min_face_votes):
            faces.append((x, y, size))
    return len(faces)


def _verify_face(gray: _GrayImage, center: tuple[float, float], face_size: int, min_neighbors: int) -> bool:
    source_size = round(face_size * _CROP_SIZE / _CROP_FACE_SIZE)
    crop = cv2.getRectSubPix(gray, (source_size, source_size), center)
    interpolation = cv2.INTER_AREA if source_size > _CROP_SIZE else cv2.INTER_LINEAR
    crop = cv2.resize(crop, (_CROP_SIZE, _CROP_SIZE), interpolation=interpolation)
    boxes = _run_cascade(crop, _CROP_MIN_FACE_SIZE, _FINE_SCALE_FACTOR, stride=1, min_neighbors=min_neighbors)
    return bool(boxes)


def _run_cascade(
    gray: NDArray[Any], min_size: int, scale_factor: float, stride: int, min_neighbors: int
) -> list[dict[str, int]]:
    """Return the detected boxes, each with the keys "r" (top), "c" (left), "width" and "height"."""
    max_size = min(gray.shape)
    if min_size > max_size:
        return []
    boxes = _load_cascade().detect_multi_scale(
        gray,
        scale_factor,
        stride,
        (min_size, min_size),
        (max_size, max_size),
        min_neighbor_number=min_neighbors,
    )
    return list(boxes)


@cache
def _load_cascade() -> Any:
    from skimage.data import lbp_frontal_face_cascade_filename
    from skimage.feature import Cascade

    return Cascade(lbp_frontal_face_cascade_filename())


def _count_text_lines(gray: _GrayImage, min_characters: int) -> int:
    """Count the roughly horizontal runs of `min_characters` or more, dark on light or light on dark.

    Strokes are found by adaptive mean thresholding. MSER finds slightly more, at five times the cost.
    """
    if min(gray.shape) < _MIN_CHARACTER_HEIGHT:
        return 0
    gray = _normalize_contrast(gray)
    gradient = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    gradient_integral = np.asarray(cv2.integral(gradient), np.int32)
    local_mean = cv2.blur(gray, _LOCAL_MEAN_KERNEL)
    # A line yields one run for each character that ends a run. Drawn on a mask, they form one component.
    line_mask = np.zeros_like(gray)
    for stroke_contrast in (cv2.subtract(gray, local_mean), cv2.subtract(local_mean, gray)):
        boxes = _find_character_boxes(np.asarray(stroke_contrast, np.uint8), gradient_integral)
        centers = (boxes[:, :2] + boxes[:, 2:] // 2).tolist()
        for first, last in _find_character_runs(boxes, min_characters):
            cv2.line(line_mask, centers[first], centers[last], (1,), thickness=int(boxes[last, 3]) // 2)
    if not line_mask.any():
        return 0
    return cv2.connectedComponents(line_mask)[0] - 1  # component 0 is the background


def _normalize_contrast(gray: _GrayImage) -> _GrayImage:
    """Apply a linear contrast stretch, for images such as faded receipts."""
    cumulative_histogram = cv2.calcHist([gray], [0], None, [256], [0, 256]).cumsum() / gray.size
    low, high = cumulative_histogram.searchsorted(_CONTRAST_QUANTILES)
    gain = 255 / max(high - low, 255 / _MAX_CONTRAST_GAIN)
    lookup_table = np.clip((np.arange(256) - (low + high) / 2) * gain + 128, 0, 255).astype(np.uint8)
    return np.asarray(cv2.LUT(gray, lookup_table), np.uint8)


def _find_character_boxes(stroke_contrast: _GrayImage, gradient_integral: NDArray[np.int32]) -> _Boxes:
    """Return the connected components that have the shape and sharpness of characters, left to right."""
    stroke_mask = cv2.threshold(stroke_contrast, _MIN_STROKE_CONTRAST, 1, cv2.THRESH_BINARY)[1]
    components = cv2.connectedComponentsWithStats(stroke_mask)[2][1:]
    left, top, width, height, area = components.T
    right, bottom = left + width, top + height
    gradient_sum = (
        gradient_integral[bottom, right]
        - gradient_integral[top, right]
        - gradient_integral[bottom, left]
        + gradient_integral[top, left]
    )
    is_character = (
        (gradient_sum >= _MIN_MEAN_GRADIENT * width * height)
        & (area >= _MIN_CHARACTER_AREA)
        & (height >= _MIN_CHARACTER_HEIGHT)
        & (width <= _MAX_CHARACTER_WIDTH * height)
    )
    boxes: _Boxes = np.asarray(components[is_character, :4], np.int32)
    return boxes.take(np.lexsort((boxes[:, 1], boxes[:, 0])), axis=0)


def _find_character_runs(boxes: _Boxes, min_characters: int) -> Iterator[tuple[int, int]]:
    """Yield the (first, last) indices of the longest run that ends at each box, if it is long enough.

    This is the dynamic program for longest paths in the directed acyclic graph of adjacent characters.
    """
    run_lengths = [1] * len(boxes)
    run_starts = list(range(len(boxes)))
    for source, target in _find_adjacent_characters(boxes):
        if run_lengths[source] >= run_lengths[target]:
            run_lengths[target] = run_lengths[source] + 1
            run_starts[target] = run_starts[source]
    return ((run_starts[last], last) for last, length in enumerate(run_lengths) if length >= min_characters)


def _find_adjacent_characters(boxes: _Boxes) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of boxes that could be consecutive characters, sorted by the first index."""
    left, top, width, height = boxes.T
    right, bottom = left + width, top + height
    # `boxes` is sorted by `left`, so the candidate successors of a box are a range of indices.
    starts = np.searchsorted(left, np.maximum(left + 1, right - _MAX_CHARACTER_OVERLAP * height))
    counts = np.searchsorted(left, right + _MAX_CHARACTER_GAP * height, side="right") - starts
    sources = np.repeat(np.arange(len(boxes)), counts)
    range_offsets = np.cumsum(counts) - counts
    targets = np.arange(len(sources)) + np.repeat(starts - range_offsets, counts)

    is_aligned = np.abs(bottom[sources] - bottom[targets]) <= _MAX_BASELINE_OFFSET * height[sources]
    sources, targets = sources[is_aligned], targets[is_aligned]
    min_height, max_height = np.sort([height[sources], height[targets]], axis=0)
    has_similar_height = max_height <= _MAX_HEIGHT_RATIO * min_height
    return zip(sources[has_similar_height].tolist(), targets[has_similar_height].tolist(), strict=True)
