"""Hand-crafted embeddings that need no model: the scene descriptor and the class descriptor.

Each is a concatenation of blocks. A block pools per-pixel responses (color, gradient orientation, local
pattern) over a few regions, takes the square root so that no large bin dominates (as in RootSIFT), and is
scaled to an L2 norm equal to its weight.

Arrays are float32 with the images of a batch on the first axis. `planes` always has shape
(image_count, 3, size, size) in the opponent color space, and `pixel_count` is size * size.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import isqrt
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pytest_datacourt.images.model import Measure, Pixels

Floats = NDArray[np.floating[Any]]

_BATCH_SIZE = 16  # enough images to amortize a NumPy call, and few enough to stay in the CPU cache
_COARSE_SIZE, _FINE_SIZE = 32, 64  # pixels
_MAX_SAMPLING_SIZE = 128  # pixels

# From 8-bit RGB to intensity (0 to 1), red minus green, and yellow minus blue (-0.5 to 0.5).
_RGB_TO_OPPONENT = (
    np.array([[1 / 3, 1 / 3, 1 / 3], [1 / 2, -1 / 2, 0], [1 / 4, 1 / 4, -1 / 2]], np.float32) / 255
)

_ORIENTATION_COUNT = 8
_ANGLES = np.arange(_ORIENTATION_COUNT) * 2 * np.pi / _ORIENTATION_COUNT
_ORIENTATION_VECTORS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)
_COSINE_BETWEEN_BINS = _ORIENTATION_VECTORS[1, 0]
# The bin that each orientation bin becomes under a horizontal flip.
_MIRRORED_ORIENTATIONS = (_ORIENTATION_COUNT // 2 - np.arange(_ORIENTATION_COUNT)) % _ORIENTATION_COUNT

# Local binary patterns (LBP). The (row, column) in a 3 x 3 window of bits 7 to 0: clockwise from top left.
_LBP_NEIGHBORS = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
_LBP_THRESHOLD = 0.004  # about one gray level

_PATCH_SIZE, _PATCH_STRIDE = 6, 2  # pixels; both even, so that the patches are symmetric about the center
_FREQUENCY_COUNT = 4  # DCT frequencies per axis of a patch
_MAX_FREQUENCY_SUMS = (4, 2, 2)  # by opponent plane: color needs less detail than intensity
# The DCT coefficients that describe a patch, as (plane, y frequency, x frequency), without mean intensity.
_PATCH_COEFFICIENTS = [
    (plane, y_frequency, x_frequency)
    for plane, max_sum in enumerate(_MAX_FREQUENCY_SUMS)
    for y_frequency, x_frequency in np.ndindex(_FREQUENCY_COUNT, _FREQUENCY_COUNT)
    if y_frequency + x_frequency <= max_sum and (plane, y_frequency, x_frequency) != (0, 0, 0)
]
_DC_GAIN = 0.35  # the whitening gain of frequency 0
_CHROMA_GAIN = 1.5
_PATCH_ENERGY_FLOOR = 0.05  # keeps contrast normalization from amplifying the noise of a flat patch
_FILTER_COUNT = 64
_FILTER_THRESHOLD = 0.2

_MIN_POOLING_WEIGHT = 1e-4  # smaller weights become 0, since subnormal numbers are very slow to multiply


def _is_uniform_pattern(code: int) -> bool:
    """Return whether the 8 bits of `code`, read as a circle, change value at most twice."""
    rotated = (code >> 1) | ((code & 1) << 7)
    return (code ^ rotated).bit_count() <= 2


def _mirror_pattern(code: int) -> int:
    """Return the LBP code of the horizontally flipped window."""
    bit_by_neighbor = dict(zip(_LBP_NEIGHBORS, f"{code:08b}", strict=True))
    return int("".join(bit_by_neighbor[row, 2 - column] for row, column in _LBP_NEIGHBORS), 2)


# Uniform patterns are edges, corners and spots. The others are mostly noise.
_UNIFORM_PATTERNS = [code for code in range(256) if _is_uniform_pattern(code)]
_MIRRORED_UNIFORM_PATTERNS = [_mirror_pattern(code) for code in _UNIFORM_PATTERNS]


def _compute_descriptors(
    compute_blocks: Callable[[Sequence[Pixels]], list[Floats]], images: Sequence[Pixels]
) -> NDArray[np.float16]:
    """Return the concatenated blocks, with shape (image_count, dimension)."""
    batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
    return np.concatenate([np.hstack(compute_blocks(batch)) for batch in batches], dtype=np.float16)


def _compute_scene_blocks(images: Sequence[Pixels]) -> list[Floats]:
    """Return the edge layout, color histogram and color layout, which two photos of one scene share."""
    planes = _compute_opponent_planes(images, _COARSE_SIZE)
    color_layout = _pool_responses(planes.reshape(len(planes), 3, -1), _build_grid_weights(_COARSE_SIZE, 4))
    color_layout -= color_layout.mean(axis=2, keepdims=True)
    color_layout[:, 1:] *= 2
    return [
        _normalize_block(np.sqrt(_compute_orientation_histograms(planes, grid_size=5)), weight=1.0),
        _normalize_block(np.sqrt(_compute_tint_histogram(planes)), weight=0.42),
        _normalize_block(color_layout, weight=0.17),
    ]


def _compute_class_blocks(images: Sequence[Pixels]) -> list[Floats]:
    """Return pattern, shape, color and texture blocks, all invariant to a horizontal flip."""
    fine = _compute_opponent_planes(images, _FINE_SIZE)
    coarse = _downsample_by_two(fine)
    orientations = _compute_orientation_histograms(coarse, grid_size=4).reshape(len(coarse), -1, 4, 4)
    # Add the mirrored right half of the grid to the left half.
    orientations = orientations[..., :2] + orientations[:, _MIRRORED_ORIENTATIONS, :, :1:-1]
    return [
        _normalize_block(np.sqrt(_pool_filter_responses(coarse)), weight=2.6),
        _normalize_block(np.sqrt(orientations), weight=2.0),
        _normalize_block(np.sqrt(_compute_radial_histograms(coarse)), weight=2.0),
        _normalize_block(np.sqrt(_compute_center_color_histogram(coarse)), weight=1.1),
        _normalize_block(np.sqrt(_compute_color_gradient_histogram(fine)), weight=1.2),
        _normalize_block(np.sqrt(_compute_lbp_histogram(fine)), weight=2.2),
    ]


def _normalize_block(values: Floats, weight: float) -> Floats:
    """Flatten `values` to shape (image_count, -1), and scale each row to an L2 norm of `weight`."""
    rows = values.reshape(len(values), -1)
    norms: Floats = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * (weight / (norms + 1e-3))


def _compute_opponent_planes(images: Sequence[Pixels], size: int) -> Floats:
    thumbnails = np.stack([_resize_to_square(pixels, size) for pixels in images])
    rgb = thumbnails.reshape(len(images), -1, 3).astype(np.float32)
    return (_RGB_TO_OPPONENT @ rgb.mT).reshape(len(images), 3, size, size)


def _resize_to_square(pixels: Pixels, size: int) -> Pixels:
    # Bilinear sampling to a power of two, then halving, is several times faster than INTER_AREA.
    level_size = size
    while level_size < min(max(pixels.shape[:2]), _MAX_SAMPLING_SIZE):
        level_size *= 2
    while level_size >= size:
        resized = cv2.resize(pixels, (level_size, level_size), interpolation=cv2.INTER_LINEAR)
        pixels = np.asarray(resized, np.uint8)
        level_size //= 2
    return pixels


def _downsample_by_two(planes: Floats) -> Floats:
    row_sums = planes[..., ::2, :] + planes[..., 1::2, :]
    return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4


def _compute_gradients(planes: Floats) -> Floats:
    """Map (..., size, size) to the central differences dx and dy, (..., 2, pixel_count), 0 on the border."""
    gradients = np.zeros((*planes.shape[:-2], 2, *planes.shape[-2:]), np.float32)
    np.subtract(planes[..., 2:], planes[..., :-2], out=gradients[..., 0, :, 1:-1])
    np.subtract(planes[..., 2:, :], planes[..., :-2, :], out=gradients[..., 1, 1:-1, :])
    return gradients.reshape(*gradients.shape[:-2], -1)


def _compute_gradient_magnitude(gradients: Floats) -> Floats:
    """Map (..., 2, pixel_count) to (..., 1, pixel_count)."""
    magnitudes: Floats = np.sqrt(np.square(gradients).sum(axis=-2, keepdims=True))
    return magnitudes


def _assign_orientation_bins(gradients: Floats, bin_count: int = _ORIENTATION_COUNT) -> Floats:
    """Divide each gradient between its two nearest orientations. Return (..., bin_count, pixel_count)."""
    responses = _ORIENTATION_VECTORS[:bin_count] @ gradients
    responses -= _COSINE_BETWEEN_BINS * _compute_gradient_magnitude(gradients)
    return _clip_negatives(responses)


def _compute_orientation_histograms(planes: Floats, grid_size: int) -> Floats:
    """Return histograms of oriented gradients (HOG), with shape (image_count, 8, grid_size ** 2).

    Each cell is divided by its own total plus the mean total, which partly equalizes their contrast.
    """
    responses = _assign_orientation_bins(_compute_gradients(planes[:, 0]))
    histograms = _pool_responses(responses, _build_grid_weights(_COARSE_SIZE, grid_size))
    cell_totals = histograms.sum(axis=1, keepdims=True)
    histograms /= cell_totals + cell_totals.mean(axis=2, keepdims=True) + 1e-4
    return histograms


def _compute_radial_histograms(planes: Floats) -> Floats:
    """Return histograms of gradient orientation relative to the radius: (image_count, 3, 5, ring_count).

    The sign of the tangential component is dropped, which leaves 5 of the 8 orientations.
    """
    dx, dy = np.moveaxis(_compute_gradients(planes), 2, 0)
    polar_angles = np.arctan2(*_build_coordinates(_COARSE_SIZE))
    cosine, sine = np.cos(polar_angles), np.sin(polar_angles)
    radial, tangential = dx * cosine + dy * sine, np.abs(dy * cosine - dx * sine)
    responses = _assign_orientation_bins(np.stack([radial, tangential], axis=2), _ORIENTATION_COUNT // 2 + 1)
    return _pool_responses(responses, _build_ring_weights(_COARSE_SIZE))


def _assign_soft_bins(values: Floats, bin_count: int) -> Floats:
    """Bin `values` from 0 to 1 by linear interpolation. Return (image_count, bin_count, pixel_count)."""
    bin_centers = np.arange(bin_count, dtype=np.float32)[:, None]
    weights = values.reshape(len(values), 1, -1) * (bin_count - 1) - bin_centers
    np.subtract(1, np.abs(weights, out=weights), out=weights)
    return _clip_negatives(weights)


def _compute_joint_histogram(chroma: Floats, bin_count: int, third_axis_weights: Floats) -> Floats:
    """Return a 3-D histogram of two `chroma` planes, each from 0 to 1, and an already binned third value.

    `third_axis_weights` has shape (image_count, k, pixel_count), and the result
    (image_count, k * bin_count, bin_count).
    """
    red_green, yellow_blue = (_assign_soft_bins(chroma[:, plane], bin_count) for plane in range(2))
    joint_weights = third_axis_weights[:, :, None] * red_green[:, None]
    return joint_weights.reshape(len(chroma), -1, yellow_blue.shape[-1]) @ yellow_blue.mT


def _compute_tint_histogram(planes: Floats) -> Floats:
    """Return a histogram of lightness and chromaticity, finest near gray, where the illuminant shows."""
    chromaticity = 0.5 + 0.5 * np.tanh(5 * planes[:, 1:] / (planes[:, :1] + 0.05))
    lightness_weights = _assign_soft_bins(np.sqrt(planes[:, 0]), bin_count=5)
    return _compute_joint_histogram(chromaticity, 6, lightness_weights)


def _compute_center_color_histogram(planes: Floats) -> Floats:
    """Return a histogram of lightness and square-root-compressed chroma, weighted toward the center."""
    chroma = 0.5 + np.copysign(np.sqrt(np.abs(planes[:, 1:]) / 2), planes[:, 1:])
    lightness_weights = _assign_soft_bins(np.sqrt(planes[:, 0]), bin_count=3)
    return _compute_joint_histogram(chroma, 7, lightness_weights * _build_ring_weights(_COARSE_SIZE)[0])


def _compute_color_gradient_histogram(planes: Floats) -> Floats:
    """Return a histogram of gradient magnitude and chroma, over the two inner rings."""
    magnitudes = np.sqrt(_compute_gradient_magnitude(_compute_gradients(planes[:, 0])) * 3).clip(max=1)
    chroma = 0.5 + 0.5 * np.tanh(8 * planes[:, 1:])
    inner_weights = _build_ring_weights(_FINE_SIZE)[:2].sum(axis=0)
    return _compute_joint_histogram(chroma, 4, _assign_soft_bins(magnitudes, bin_count=4) * inner_weights)


def _compute_lbp_histogram(planes: Floats) -> Floats:
    """Count the uniform local binary patterns in each image and its mirror image: (image_count, 58)."""
    windows = sliding_window_view(planes[:, 0], (3, 3), axis=(1, 2))
    thresholds = windows[..., 1, 1] + _LBP_THRESHOLD
    codes = np.zeros(thresholds.shape, np.uint8)
    for row, column in _LBP_NEIGHBORS:
        # Shift left by one bit, and set bit 0 where this neighbor is brighter than the center.
        codes += codes + (windows[..., row, column] > thresholds)
    counts = np.array([np.bincount(image.ravel(), minlength=256) for image in codes], np.float32)
    return counts.take(_UNIFORM_PATTERNS, axis=1) + counts.take(_MIRRORED_UNIFORM_PATTERNS, axis=1)


def _pool_filter_responses(planes: Floats) -> Floats:
    """Return soft-thresholded responses of random patch filters, pooled to (image_count, 64, 3, 3).

    The response of each mirrored filter in the mirrored cell is added, for invariance to a horizontal flip.
    """
    responses = _build_random_filters() @ _compute_patch_coefficients(planes)
    responses -= _FILTER_THRESHOLD
    _clip_negatives(responses)
    grid_weights = _build_grid_weights(isqrt(responses.shape[-1]), 3)
    pooled = _pool_responses(responses, grid_weights).reshape(len(planes), 2, -1, 3, 3)
    return pooled[:, 0] + pooled[:, 1, ..., ::-1]


def _compute_patch_coefficients(planes: Floats) -> Floats:
    """Return the whitened, contrast-normalized DCT: (image_count, coefficient_count, patch_count)."""
    image_count = len(planes)
    basis = _build_patch_dct_basis(planes.shape[-1])
    patches_per_axis = len(basis) // _FREQUENCY_COUNT
    # The axes are image, plane, y frequency, patch row, x frequency and patch column.
    spectra = (basis @ (planes @ basis.T)).reshape(
        image_count, 3, _FREQUENCY_COUNT, patches_per_axis, _FREQUENCY_COUNT, patches_per_axis
    )
    plane, y_frequency, x_frequency = np.transpose(_PATCH_COEFFICIENTS)
    coefficients = spectra.transpose(0, 1, 2, 4, 3, 5)[:, plane, y_frequency, x_frequency]
    coefficients = coefficients.reshape(image_count, len(_PATCH_COEFFICIENTS), -1)
    # Photos have less energy at high frequencies and in color. Without whitening, shading would dominate.
    gains = np.hypot(y_frequency, x_frequency).clip(_DC_GAIN) * np.where(plane, _CHROMA_GAIN, 1)
    coefficients *= gains.astype(np.float32)[:, None]
    coefficients /= np.sqrt(np.square(coefficients).sum(axis=1, keepdims=True) + _PATCH_ENERGY_FLOOR)
    return coefficients


@cache
def _build_patch_dct_basis(size: int) -> Floats:
    """Return the orthonormal DCT-II basis at every patch offset: (frequency_count * offset_count, size)."""
    basis = np.cos(np.pi * np.outer(np.arange(_FREQUENCY_COUNT), np.arange(_PATCH_SIZE) + 0.5) / _PATCH_SIZE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    windows = sliding_window_view(np.eye(size), _PATCH_SIZE, axis=0)[::_PATCH_STRIDE]
    return np.array(np.einsum("fk,psk->fps", basis, windows), np.float32).reshape(-1, size)


@cache
def _build_random_filters() -> Floats:
    """Return unit-norm filters, then their mirror images: (2 * _FILTER_COUNT, coefficient_count)."""
    # Random filters perform nearly as well as learned ones. RandomState's stream is fixed across versions.
    filters = np.random.RandomState(0).normal(size=(_FILTER_COUNT // 2, len(_PATCH_COEFFICIENTS)))
    filters /= np.linalg.norm(filters, axis=1, keepdims=True)
    filters = np.concatenate([filters, -filters])
    # A horizontal flip negates the coefficients with an odd x frequency.
    mirror_signs = [(-1) ** x_frequency for _, _, x_frequency in _PATCH_COEFFICIENTS]
    return np.concatenate([filters, filters * mirror_signs]).astype(np.float32)


def _clip_negatives(values: Floats) -> Floats:
    """Set the negative `values` to 0 in place, and return them."""
    # np.maximum is several times faster against an array of zeros than against a scalar.
    np.maximum(values, np.zeros(values.shape[1:], values.dtype), out=values)
    return values


def _pool_responses(responses: Floats, region_weights: Floats) -> Floats:
    """Average (..., pixel_count) over (region_count, pixel_count) weights, to (..., region_count)."""
    # A stacked matrix product multiplies each image separately, so rounding does not depend on the batch.
    return responses @ region_weights.T


@cache
def _build_coordinates(size: int) -> Floats:
    """Return the y and x of each pixel center, from -1 to 1, with shape (2, pixel_count)."""
    return ((np.indices((size, size)).reshape(2, -1) + 0.5) * 2 / size - 1).astype(np.float32)


@cache
def _build_grid_weights(size: int, grid_size: int) -> Floats:
    """Return (grid_size ** 2, pixel_count) weights. They are Gaussian, to tolerate small translations."""
    offsets = _build_coordinates(grid_size)[:, :, None] - _build_coordinates(size)[:, None]
    return _compute_gaussian_weights(np.linalg.norm(offsets, axis=0), sigma=0.9 / grid_size)


@cache
def _build_ring_weights(size: int) -> Floats:
    """Return (3, pixel_count) Gaussian weights for concentric rings at radii 0, 0.6 and 1.15."""
    radius = np.hypot(*_build_coordinates(size))
    return _compute_gaussian_weights(
        np.stack([radius / 1.4, radius - 0.6, (radius - 1.15) / 1.2]), sigma=0.24
    )


def _compute_gaussian_weights(distances: Floats, sigma: float) -> Floats:
    weights: Floats = np.exp(-0.5 * np.square(distances / sigma))
    weights[weights < _MIN_POOLING_WEIGHT] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


SCENE_DESCRIPTOR = Measure("scene-descriptor-v1", partial(_compute_descriptors, _compute_scene_blocks))
CLASS_DESCRIPTOR = Measure("class-descriptor-v2", partial(_compute_descriptors, _compute_class_blocks))
# The columns of the scene descriptor's three blocks, each with its weight in a comparison of scenes.
SCENE_BLOCKS = ((slice(0, 200), 1.0), (slice(200, 380), 0.9), (slice(380, 428), 0.4))
