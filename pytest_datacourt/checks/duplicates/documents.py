"""Compare two document images in word-sized windows, since one template gives them similar thumbnails."""

import cv2
import numpy as np
from msgspec import Struct

from pytest_datacourt.checks.duplicates.alignment import (
    EPSILON,
    Floats,
    match_histograms,
    normalize_local_contrast,
    refine_transforms,
)
from pytest_datacourt.checks.duplicates.thumbnails import (
    PADDING,
    THUMBNAIL_SIZE,
    Gray,
    Thumbnails,
    build_box_transforms,
    crop_to_box,
    resize_to_square,
    to_pixel_box,
)

DOCUMENT_LONG_EDGE = 512  # pixels; documents are decoded again at this size

_REFINEMENT_STEPS = 2
_MAX_PAPER_DIFFERENCE = 12  # gray levels between a margin and the content's median
_MIN_UNFILTERED_SCALE = 0.75  # a stronger reduction needs area averaging before the warp
_OVERSAMPLING = 1.2  # of that intermediate image
_WINDOW_SIZE = (11, 11)  # pixels: about a short word
_BORDER_FRACTION, _MIN_BORDER = 0.02, 2  # the ignored border: a fraction of the long edge, plus pixels
_STROKE_SIGMAS = (0.9, 2.5)  # pixels; the difference of Gaussians that passes the strokes of letters
_BAND_COUNT = 16  # frequency bands along each axis of a DCT
_NOISE_LEVEL = 0.5  # gray levels, from rounding and compression
_MIN_DETAIL_LEVEL = 2  # gray levels
_NOISE_FLOOR_FACTOR = 10  # times the median residual energy
_MEDIAN_STRIDE = 7  # the median is estimated from a subsample of the windows
_HISTOGRAM_MATCHING_RANGE = (0.4, 0.93)  # of the minimum correlation
# Marks count as added to one image if the overall correlation is this high, and the other image has less
# than this fraction of their energy in the worst window.
_MIN_ADDED_MARKS_CORRELATION, _MAX_BLANK_ENERGY_RATIO = 0.99, 0.1


class DocumentComparison(Struct, frozen=True, kw_only=True):
    """The indices are 0 for the source and 1 for the target."""

    min_correlation: float  # in the window where the images differ most
    min_correlation_without_added_marks: float  # the same, ignoring marks that only one image has
    overall_correlation: float
    sharpness: float  # the mean frequency of the compared detail, in half cycles per image
    blurrier_index: int
    incomplete_index: int | None  # the image that lacks a few marks of the other, if there is one


_NO_OVERLAP = DocumentComparison(
    min_correlation=-1,
    min_correlation_without_added_marks=-1,
    overall_correlation=-1,
    sharpness=0,
    blurrier_index=0,
    incomplete_index=None,
)


def compare_documents(
    source: Gray, target: Gray, thumbnails: Thumbnails, transform: Floats
) -> DocumentComparison:
    """Compare two images with their two `thumbnails`. `transform` maps target content to source content."""
    transform = _refine_document_transform(source, target, thumbnails, transform)
    source_page, to_source_page = _crop_page(source, thumbnails[0])
    target_page, to_target_page = _crop_page(target, thumbnails[1])
    transform = to_source_page @ transform @ np.linalg.inv(to_target_page)
    layers = _register_pages(source_page, target_page, transform)
    if not layers[2].any():
        return _NO_OVERLAP
    resolutions = np.sqrt([source_page.size * abs(np.linalg.det(transform)), target_page.size])
    comparison = _compare_windows(layers, resolutions)
    low, high = _HISTOGRAM_MATCHING_RANGE
    if low < comparison.min_correlation < high:
        match_histograms(layers)
        return max(
            comparison, _compare_windows(layers, resolutions), key=lambda result: result.min_correlation
        )
    return comparison


def _refine_document_transform(
    source: Gray, target: Gray, thumbnails: Thumbnails, transform: Floats
) -> Floats:
    """Continue the alignment of the thumbnails at twice their size."""
    source_stack = _prepare_alignment_stack(source, thumbnails[0])
    target_stack = _prepare_alignment_stack(target, thumbnails[1])
    source_box, target_box = thumbnails["box"]
    to_source_crop = _build_crop_transform(source, source_box, source_box)
    to_target_crop = _build_crop_transform(target, target_box, target_box)
    transform = to_source_crop @ transform @ np.linalg.inv(to_target_crop)
    for _ in range(_REFINEMENT_STEPS):
        (transform,), _ = refine_transforms(source_stack, target_stack, transform[None])
    return np.asarray(np.linalg.inv(to_source_crop) @ transform @ to_target_crop)


def _prepare_alignment_stack(gray: Gray, thumbnail: Thumbnails) -> Floats:
    """Return the contrast-normalized content, with shape (1, 2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE)."""
    content = crop_to_box(cv2.blur(gray, (3, 3)), thumbnail["box"])
    square = resize_to_square(content, 2 * THUMBNAIL_SIZE).astype(np.float32)
    square[(thumbnail["gray"] == PADDING).repeat(2, axis=0).repeat(2, axis=1)] = np.nan
    return normalize_local_contrast(square[None])


def _crop_page(gray: Gray, thumbnail: Thumbnails) -> tuple[Floats, Floats]:
    """Return the content plus the margins of its paper color, and the transform from content to that page.

    Blank paper is part of a page: it distinguishes an empty form from a filled one.
    """
    pixels, page_box = gray.astype(np.float32), thumbnail["box"].copy()
    content = crop_to_box(pixels, page_box)
    padding_mask = cv2.resize((thumbnail["gray"] == PADDING).view(np.uint8), content.shape[::-1])
    content[padding_mask > 0] = np.nan
    paper_level = np.median(thumbnail["gray"])
    # The left, top, right and bottom border, each with its coordinate in the frame.
    borders = ((gray[:, 0], 0), (gray[0], 0), (gray[:, -1], 1), (gray[-1], 1))
    for index, (border_pixels, coordinate) in enumerate(borders):
        if abs(np.median(border_pixels) - paper_level) <= _MAX_PAPER_DIFFERENCE:
            page_box[index] = coordinate
    return crop_to_box(pixels, page_box), _build_crop_transform(gray, thumbnail["box"], page_box)


def _build_crop_transform(gray: Gray, box: Floats, crop_box: Floats) -> Floats:
    """Return the transform from the coordinates of `box` to those of `crop_to_box(gray, crop_box)`."""
    rounded_box = to_pixel_box(gray, crop_box) / np.tile(gray.shape[::-1], 2)
    return np.asarray(
        np.linalg.solve(build_box_transforms(rounded_box), build_box_transforms(box)), np.float32
    )


def _register_pages(source: Floats, target: Floats, transform: Floats) -> Floats:
    """Return the warped source, the target and the overlap mask, at the lower resolution along each axis."""
    source_size, target_size = np.array(source.shape[::-1]), np.array(target.shape[::-1])
    size = np.minimum(target_size, np.linalg.norm(transform[:2, :2] * source_size[:, None], axis=0))
    # cv2.dct needs even sizes, and is fastest if they have small prime factors.
    width, height = (
        2 * cv2.getOptimalDFTSize(max(_BAND_COUNT, round(length / 2))) for length in size.tolist()
    )
    layers = np.ones((3, height, width), np.float32)
    layers[0] = _warp_page(source, transform, width, height)
    layers[1] = _warp_page(target, np.eye(3, dtype=np.float32), width, height)
    np.copyto(layers, 0, where=np.isnan(layers[0] + layers[1]))
    return layers


def _warp_page(page: Floats, transform: Floats, width: int, height: int) -> Floats:
    required_size = np.linalg.norm(np.linalg.pinv(transform[:2, :2]) * [[width], [height]], axis=0)
    if min(required_size / page.shape[::-1]) < _MIN_UNFILTERED_SCALE:
        size = np.clip(_OVERSAMPLING * required_size, 1, page.shape[::-1]).round().astype(int).tolist()
        page = np.asarray(cv2.resize(page, size, interpolation=cv2.INTER_AREA), np.float32)
    from_output_pixels = np.linalg.inv(_build_pixel_transform(width, height))
    matrix = _build_pixel_transform(*page.shape[::-1]) @ transform @ from_output_pixels
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(page, matrix[:2], (width, height), flags=flags, borderValue=(np.nan,))
    return np.asarray(warped, np.float32)


def _build_pixel_transform(width: int, height: int) -> Floats:
    """Return the transform from normalized coordinates to pixel coordinates."""
    return np.array(
        [[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]], np.float32
    )


def _compare_windows(layers: Floats, resolutions: Floats) -> DocumentComparison:
    """Correlate registered pages in sliding windows.

    `resolutions` has the square root of each page's original pixel count in the compared area.
    """
    # The border is ignored, since whatever lies outside may have been blurred into it.
    kernel_size = 2 * (round(_BORDER_FRACTION * max(layers.shape)) + _MIN_BORDER) + 1
    interior = cv2.erode(layers[2], np.ones((kernel_size, kernel_size), np.uint8), borderValue=(0,))
    # The pages are tapered toward missing pixels, since a step there would look like sharp text.
    taper, coverage = cv2.blur(interior, _WINDOW_SIZE), cv2.blur(layers[2], _WINDOW_SIZE) + EPSILON
    high_pass = [(page - cv2.blur(page, _WINDOW_SIZE) / coverage) * taper for page in layers[:2]]
    spectra, sharpness, detail_powers = _match_power_spectra([cv2.dct(page) for page in high_pass])
    # Downscaling makes the larger page look blurrier, so its original resolution counts too.
    blurrier_index = int((detail_powers * resolutions).argmin())
    source, target = (cv2.idct(spectrum) for spectrum in spectra)
    is_interior = interior[::2, ::2] > 0
    source_energy, target_energy, cross_energy = (
        cv2.blur(product, _WINDOW_SIZE)[::2, ::2][is_interior]
        for product in (source * source, target * target, source * target)
    )
    energy = source_energy + target_energy
    if not energy.any():
        return _NO_OVERLAP
    residual_energy = energy - 2 * cross_energy
    # The floor keeps blank paper and uniform noise from counting as a difference.
    noise_floor = _NOISE_FLOOR_FACTOR * np.median(residual_energy[::_MEDIAN_STRIDE])
    normalizer = energy + (energy.mean() / 2 + noise_floor + _MIN_DETAIL_LEVEL**2)
    mismatch = residual_energy / normalizer
    overall_correlation = float(1 - residual_energy.sum() / energy.sum())

    worst = mismatch.argmax()
    energies = source_energy, target_energy
    emptier_index = int(target_energy[worst] < source_energy[worst])
    emptier_energy, fuller_energy = energies[emptier_index], energies[1 - emptier_index]
    has_added_marks = (
        overall_correlation >= _MIN_ADDED_MARKS_CORRELATION
        and emptier_energy[worst] < _MAX_BLANK_ENERGY_RATIO * fuller_energy[worst]
    )
    # This mismatch is asymmetric: it counts only the marks of the emptier page that the other lacks.
    max_asymmetric_mismatch = float((2 * (emptier_energy - cross_energy) / normalizer).max())
    return DocumentComparison(
        min_correlation=float(1 - mismatch[worst]),
        min_correlation_without_added_marks=1 - max_asymmetric_mismatch,
        overall_correlation=overall_correlation,
        sharpness=sharpness,
        blurrier_index=blurrier_index,
        incomplete_index=emptier_index if has_added_marks else None,
    )


def _match_power_spectra(spectra: list[Floats]) -> tuple[list[Floats], float, Floats]:
    """Band-pass two DCT `spectra` to the strokes of letters, and reduce each band to the weaker one's power.

    Return the filtered spectra, their mean frequency in half cycles per image, and the power of each input
    relative to its lowest bands, with shape (2,).
    """
    height, width = spectra[0].shape
    angular_frequencies = [np.pi * np.arange(length, dtype=np.float32) / length for length in (height, width)]
    fine, coarse = (
        np.outer(*(np.exp(-0.5 * (sigma * frequencies) ** 2) for frequencies in angular_frequencies))
        for sigma in _STROKE_SIGMAS
    )
    band_pass = fine - coarse
    spectra = [spectrum * band_pass for spectrum in spectra]
    powers = np.array([_compute_band_means(spectrum**2) for spectrum in spectra]) + EPSILON
    low_band_powers = powers[:, :2, :2].sum(axis=(1, 2), keepdims=True)
    noise_powers = _compute_band_means((_NOISE_LEVEL * band_pass) ** 2)
    signal_powers = np.maximum(EPSILON, powers - noise_powers) / low_band_powers
    common_powers = signal_powers.min(axis=0)
    gains = np.sqrt(common_powers * low_band_powers.mean() / powers)
    spectra = [
        spectrum * cv2.resize(gain, (width, height)) for spectrum, gain in zip(spectra, gains, strict=True)
    ]
    band_centers = (np.arange(_BAND_COUNT) + 0.5) / _BAND_COUNT
    band_frequencies = np.hypot(band_centers[:, None] * height, band_centers * width)
    mean_frequency = float((common_powers * band_frequencies).sum() / common_powers.sum())
    return spectra, mean_frequency, signal_powers.sum(axis=(1, 2))


def _compute_band_means(powers: Floats) -> Floats:
    return np.asarray(
        cv2.resize(powers, (_BAND_COUNT, _BAND_COUNT), interpolation=cv2.INTER_AREA), np.float32
    )
