"""Batched affine image registration, and the local similarity of registered images.

A *stack* has shape (pair_count, size, size) and holds gray levels, with NaN at missing pixels. A *transform*
is a 3 x 3 affine matrix that maps a point of the target to the corresponding point of the source, in
normalized coordinates from -1 to 1. The result for a pair does not depend on the other pairs of its stack.
"""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

EPSILON = np.float32(1e-6)
AFFINE_PARAMETER_COUNT = 6

SIMILARITY_DTYPE = np.dtype(
    [
        ("correlation", np.float32),  # mean local correlation, over the windows that have detail
        ("mismatch_fraction", np.float32),  # the fraction of those windows that clearly differ
        ("texture_pixels", np.float32),  # original pixels that agree on more than one straight edge
    ]
)
Similarities = NDArray[np.void]

_SUBPIXEL_STEPS = 32  # the resolution of cv2.remap's interpolation
_OUTSIDE_COORDINATE = -2  # pixels; cv2.remap returns the border value there
_GAUSSIAN_TRUNCATION = 4  # sigmas
_DAMPING = 1e-3  # relative to the trace of the normal matrix

# The sigmas of two differences of Gaussians, in pixels.
_ALIGNMENT_SIGMAS = (0.7, 2.2)
_SIMILARITY_SIGMAS = (0.8, 2.5)
# The local energy is floored at a fraction of the image's mean energy, plus squared gray levels.
_RELATIVE_ENERGY_FLOOR, _ABSOLUTE_ENERGY_FLOOR = 0.05, 0.1

_NOISE_LEVEL = 0.25  # gray levels of detail that compression and rounding add or remove
_MIN_DETAIL_LEVEL = 1.2  # gray levels of detail below which a window has little weight
_MAX_CONTRAST_GAIN = 2
_MIN_LOCAL_CORRELATION = 0.5  # a window below this counts as a mismatch
_MIN_ISOTROPY = 0.5  # of the structure tensor: 0 on a straight edge, 1 on a corner or in texture
_MIN_SIGNAL_TO_RESIDUAL = 3  # energy ratio in a window that counts as texture
_WINDOW_STRIDE = 4  # pixels
_BORDER_TAPER_SLOPE = 5  # weights rise from 0 at the border to 1 at a fifth of the size
_CAPTION_FRACTION = 0.22  # of the height, at the top or the bottom
# A caption band is excluded only if the error without it, times this factor plus this margin, is lower.
_CAPTION_ERROR_FACTOR, _CAPTION_ERROR_MARGIN = 3, 0.01
_STEPS_PER_OCTAVE = 4  # quantization of the sample spacing
_MAX_SAMPLE_SPACING = 16  # pixels

_HISTOGRAM_QUANTILES = np.linspace(0.002, 0.998, 17)
_KNOT_SPACING = 8  # gray levels


def register_pairs(sources: Floats, targets: Floats, transforms: Floats) -> Floats:
    """Warp `sources` onto `targets`, and return *layers* with shape (3, pair_count, size, size).

    The layers are the warped sources, the targets and the overlap mask. All are 0 outside the overlap.
    """
    layers = np.empty((3, *targets.shape), np.float32)
    layers[0], layers[1], layers[2] = _warp_stack(sources, transforms), targets, 1
    np.copyto(layers, 0, where=np.isnan(layers[0] + layers[1]))
    return layers


def _warp_stack(sources: Floats, transforms: Floats) -> Floats:
    """Apply one affine warp per image in a single cv2.remap call, on the images concatenated vertically."""
    pair_count, size, _ = sources.shape
    # From normalized coordinates to subpixel steps. Coordinates rounded to such steps stay exact in float32
    # when the row offset of an image is added, so the result does not depend on its index in the stack.
    half_steps = _SUBPIXEL_STEPS // 2
    to_subpixels = transforms[:, :2] * (half_steps * size)
    to_subpixels[:, :, 2] += half_steps * (size - 1)
    x, y = np.rint(to_subpixels @ _build_homogeneous_grid(size)).transpose(1, 0, 2) / _SUBPIXEL_STEPS
    # A point above or below its image must not sample the neighboring one.
    np.copyto(x, _OUTSIDE_COORDINATE, where=(y < 0) | (y >= size - 1))
    y += np.arange(pair_count, dtype=np.float32)[:, None] * size
    concatenated, x, y = sources.reshape(-1, size), x.reshape(-1, size), y.reshape(-1, size)
    warped = cv2.remap(concatenated, x, y, cv2.INTER_LINEAR, borderValue=(np.nan,))
    return np.asarray(warped, np.float32).reshape(sources.shape)


@cache
def _build_homogeneous_grid(size: int) -> Floats:
    """Return the normalized (x, y, 1) of each pixel center, with shape (3, size * size)."""
    y, x = ((np.indices((size, size)) + 0.5) / size * 2 - 1).reshape(2, -1)
    return np.stack([x, y, np.ones_like(x)]).astype(np.float32)


def blur_stack(stack: Floats, sigma: float) -> Floats:
    """Apply a Gaussian blur of `sigma` pixels to the last two axes, with zero padding."""
    matrix = _build_gaussian_matrix(stack.shape[-1], sigma)
    return matrix @ stack @ matrix


@cache
def _build_gaussian_matrix(size: int, sigma: float) -> Floats:
    """Return the symmetric (size, size) matrix that convolves one axis with a Gaussian."""
    distances = np.arange(size) - np.arange(size)[:, None]
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (np.abs(distances) <= _GAUSSIAN_TRUNCATION * sigma)
    return np.asarray(weights / weights[size // 2].sum(), np.float32)


def sum_products(first: Floats, second: Floats) -> Floats:
    """Return the inner product over the last two axes."""
    return np.asarray(np.einsum("...yx,...yx->...", first, second))


def normalize_local_contrast(stack: Floats) -> Floats:
    """Return a difference of Gaussians divided by its local RMS. Missing pixels stay NaN.

    A high-contrast region, such as a caption, then does not dominate the alignment.
    """
    is_missing = np.isnan(stack)
    # Normalized convolution: the blurred values are divided by the blurred mask.
    values_and_mask = np.stack([stack, np.ones_like(stack)])
    np.copyto(values_and_mask, 0, where=is_missing)
    fine_sigma, coarse_sigma = _ALIGNMENT_SIGMAS
    fine, coarse = blur_stack(values_and_mask, fine_sigma), blur_stack(values_and_mask, coarse_sigma)
    detail = (fine[0] / (fine[1] + EPSILON) - coarse[0] / (coarse[1] + EPSILON)) * values_and_mask[1]
    energy = detail * detail
    floor = _RELATIVE_ENERGY_FLOOR * energy.mean(axis=(1, 2), keepdims=True) + _ABSOLUTE_ENERGY_FLOOR
    detail /= np.sqrt(blur_stack(energy, coarse_sigma) + floor)
    np.copyto(detail, np.nan, where=is_missing)
    return np.asarray(detail)


def refine_transforms(sources: Floats, targets: Floats, transforms: Floats) -> tuple[Floats, Floats]:
    """Take one Gauss-Newton step of affine Lucas-Kanade alignment, on contrast-normalized stacks.

    Return the updated transforms, and the normalized cross-correlation that the linear model predicts
    for them, which is 0 for a pair without detail.
    """
    layers = register_pairs(sources, targets, transforms)
    images = layers[:2]
    images *= 1 / np.sqrt(sum_products(images, images) + EPSILON)[..., None, None]
    mean, difference = (images[0] + images[1]) / 2, images[1] - images[0]
    updates, residual = _fit_affine_residual(difference, _compute_derivatives(mean, _erode_mask(layers[2])))
    correlations = 1 - sum_products(residual, residual) / 2
    correlations[sum_products(mean, mean) == 0] -= 1
    return transforms @ updates, np.asarray(correlations, np.float32)


def _erode_mask(mask: Floats) -> Floats:
    """Return 1 where a pixel and its eight neighbors are all in the `mask` stack, and 0 elsewhere."""
    concatenated = cv2.erode(mask.reshape(-1, mask.shape[-1]), np.ones((3, 3), np.uint8), borderValue=(0,))
    eroded = np.asarray(concatenated, np.float32).reshape(mask.shape)
    eroded[:, 0] = eroded[:, -1] = 0
    return eroded


def _compute_derivatives(stack: Floats, mask: Floats, order: int = 1) -> tuple[Floats, Floats]:
    """Return the first or second central differences along x and y, multiplied by `mask`."""
    concatenated = stack.reshape(-1, stack.shape[-1])
    dx, dy = (
        np.asarray(cv2.Sobel(concatenated, -1, *orders, ksize=1), np.float32).reshape(stack.shape) * mask
        for orders in ((order, 0), (0, order))
    )
    return dx, dy


def _fit_affine_residual(
    difference: Floats,
    gradients: Sequence[Floats],
    extra_regressors: Sequence[Floats] = (),
    weights: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Regress `difference` on a small affine motion and `extra_regressors`, by damped least squares.

    `gradients` are dx and dy, and `weights` are per pixel; all arguments are stacks. Return the motion as
    transforms, and the residual stack.
    """
    pair_count, size, _ = difference.shape
    regressor_count = AFFINE_PARAMETER_COUNT + len(extra_regressors)
    # The rows are dx * (x, y, 1), dy * (x, y, 1), the extra regressors and the response, so that one
    # matrix product gives both sides of the normal equations.
    system = np.empty((pair_count, regressor_count + 1, size * size), np.float32)
    grid = _build_homogeneous_grid(size)
    for start, gradient in zip((0, 3), gradients, strict=True):
        np.multiply(gradient.reshape(pair_count, 1, -1), grid, out=system[:, start : start + 3])
    for index, values in enumerate((*extra_regressors, difference), AFFINE_PARAMETER_COUNT):
        system[:, index] = values.reshape(pair_count, -1)
    regressors = system[:, :-1]
    weighted = regressors if weights is None else regressors * weights.reshape(pair_count, 1, -1)
    products = weighted @ system.transpose(0, 2, 1)
    normal_matrix, right_side = products[:, :, :-1], products[:, :, -1:]
    # Damping suppresses motion that the image does not constrain, such as a translation along stripes.
    damping = _DAMPING * np.trace(normal_matrix, axis1=1, axis2=2) + EPSILON
    normal_matrix += damping[:, None, None] * np.eye(regressor_count, dtype=np.float32)
    coefficients = np.linalg.solve(normal_matrix, right_side).transpose(0, 2, 1)
    # A central difference spans 2 pixels, which is 4 / size in normalized coordinates.
    updates = build_affine_updates(coefficients[:, 0, :AFFINE_PARAMETER_COUNT] * (4 / size))
    return updates, difference - (coefficients @ regressors).reshape(difference.shape)


def build_affine_updates(parameters: NDArray[np.floating]) -> Floats:
    """Add (count, 6) `parameters` to the first two rows of the identity. Return shape (count, 3, 3)."""
    transforms = np.tile(np.eye(3, dtype=parameters.dtype), (len(parameters), 1, 1))
    transforms[:, :2] += parameters.reshape(-1, 2, 3)
    return transforms


def measure_similarity(layers: Floats, sample_spacings: Floats) -> tuple[Similarities, Floats]:
    """Correlate the band-pass detail of registered pairs in local windows.

    `layers` is from `register_pairs`. `sample_spacings` has shape (pair_count, 2): the distance along x and
    y, in pixels of `layers`, between the original pixels of the lower-resolution image. Return the
    similarities, and the affine updates that remove the remaining misalignment.
    """
    size, overlap = layers.shape[-1], layers[2]
    spacing_steps = np.rint(_STEPS_PER_OCTAVE * np.log2(sample_spacings.clip(1, _MAX_SAMPLE_SPACING)))
    # Each has shape (pair_count, 2, size, size): the blur matrices along x and y.
    fine_matrices, coarse_matrices = (
        _build_gaussian_scales(size, sigma)[spacing_steps.astype(np.intp)] for sigma in _SIMILARITY_SIGMAS
    )
    fine, coarse = (matrices[:, 1] @ layers @ matrices[:, 0] for matrices in (fine_matrices, coarse_matrices))
    interior = _erode_mask(overlap)
    detail = fine[:2] * (overlap / (fine[2] + EPSILON)) - coarse[:2] * (overlap / (coarse[2] + EPSILON))
    # Scale both images to the geometric mean of their norms, and halve them, so that their sum is the mean.
    norms = np.sqrt(sum_products(detail, detail) + EPSILON)
    gains = np.clip(np.sqrt(norms.prod(axis=0)) / norms, 1 / _MAX_CONTRAST_GAIN, _MAX_CONTRAST_GAIN)
    detail *= gains[..., None, None] / 2

    # Regress out a small motion, a blur (the second derivatives) and a contrast change (the mean). The
    # weights limit the influence of strong edges and of outliers.
    mean, half_difference = detail[0] + detail[1], detail[1] - detail[0]
    dx, dy = _compute_derivatives(mean, interior)
    weights = 1 / (dx * dx + dy * dy + 16 * half_difference * half_difference + 4 * _MIN_DETAIL_LEVEL**2)
    extra_regressors = (*_compute_derivatives(mean, interior, order=2), mean)
    updates, residual = _fit_affine_residual(2 * half_difference, (dx, dy), extra_regressors, weights)

    mean *= interior
    residual *= interior / 2
    moments = np.empty((5, *residual.shape), np.float32)
    factors = ((mean, mean), (residual, residual), (dx, dx), (dy, dy), (dx, dy))
    for moment, (first, second) in zip(moments, factors, strict=True):
        np.multiply(first, second, out=moment)
    centers = slice(_WINDOW_STRIDE // 2, None, _WINDOW_STRIDE)
    windows = np.ascontiguousarray(coarse_matrices[:, :, centers])
    local_moments = windows[:, 1] @ moments @ windows[:, 0].transpose(0, 2, 1)
    pixels_per_window = _WINDOW_STRIDE**2 / sample_spacings.clip(1).prod(axis=1)
    return _aggregate_windows(local_moments, overlap[:, centers, centers], pixels_per_window), updates


def _aggregate_windows(local_moments: Floats, overlap: Floats, pixels_per_window: Floats) -> Similarities:
    """Reduce the windows of each pair to one similarity, without a caption band if that fits much better.

    `local_moments` has shape (5, pair_count, n, n): the energy of the mean, the energy of the residual, and
    the structure tensor. `overlap` has shape (pair_count, n, n), and `pixels_per_window` (pair_count,).
    """
    signal_energy, residual_energy, xx, yy, xy = local_moments
    energy = signal_energy + residual_energy + EPSILON
    local_correlation = 1 - 2 * np.maximum(0, residual_energy - _NOISE_LEVEL**2) / energy
    detail_weights = energy**2 / (energy**2 + _MIN_DETAIL_LEVEL**4) * overlap
    isotropy = 4 * (xx * yy - xy**2) / ((xx + yy) ** 2 + EPSILON)
    is_texture = (isotropy > _MIN_ISOTROPY) & (signal_energy > _MIN_SIGNAL_TO_RESIDUAL * residual_energy)
    is_mismatch = local_correlation < _MIN_LOCAL_CORRELATION

    # The border gets less weight, since watermarks tend to be there and subjects in the center.
    positions = (np.arange(overlap.shape[-1], dtype=np.float32) + 0.5) / overlap.shape[-1]
    taper = np.minimum(1, _BORDER_TAPER_SLOPE * np.minimum(positions, 1 - positions))
    # Three regions, as row masks: the whole image, without the top band, and without the bottom band.
    row_masks = [positions > 0, positions > _CAPTION_FRACTION, positions < 1 - _CAPTION_FRACTION]
    regions = np.stack(row_masks)[:, None, :, None]
    weights = regions * (detail_weights * taper * taper[:, None])
    weights /= weights.sum(axis=(2, 3), keepdims=True) + EPSILON
    by_region = np.zeros(weights.shape[:2], SIMILARITY_DTYPE)
    by_region["correlation"] = sum_products(weights, local_correlation)
    by_region["mismatch_fraction"] = sum_products(weights, is_mismatch.astype(np.float32))
    texture_windows = sum_products(regions * detail_weights, is_texture.astype(np.float32))
    by_region["texture_pixels"] = pixels_per_window * texture_windows

    errors = 1 - by_region["correlation"]
    penalized_errors = _CAPTION_ERROR_FACTOR * errors[1:] + _CAPTION_ERROR_MARGIN
    errors[1:] = np.where(by_region["texture_pixels"][1:] > 0, penalized_errors, np.inf)
    return np.asarray(by_region[errors.argmin(axis=0), np.arange(len(overlap))])


@cache
def _build_gaussian_scales(size: int, sigma: float) -> Floats:
    """Return a blur matrix for each step of the sample spacing, with shape (step_count, size, size)."""
    steps = range(round(_STEPS_PER_OCTAVE * np.log2(_MAX_SAMPLE_SPACING)) + 1)
    return np.stack([_build_gaussian_matrix(size, sigma * 2 ** (step / _STEPS_PER_OCTAVE)) for step in steps])


def match_histograms(layers: Floats) -> None:
    """Map the gray levels of one image to the other's in place, by a curve through their quantiles.

    `layers` holds one registered pair, with shape (3, height, width).
    """
    samples = np.sort(layers[:2, ::2, ::2][:, layers[2, ::2, ::2] > 0])
    if not samples.size:
        return
    quantiles = samples[:, (_HISTOGRAM_QUANTILES * samples.shape[1]).astype(int)]
    # Clipped levels cannot be restored, so the image with the most compressed interval is the reference.
    intervals = np.diff(quantiles)
    intervals = (intervals + 1) / (intervals.sum(axis=1, keepdims=True) + 1)
    ratios = intervals[0] / intervals[1]
    reference, adjusted = (0, 1) if ratios.min() * ratios.max() < 1 else (1, 0)
    # On a uniform background many quantiles coincide, and a curve through all of them would have a step.
    knots = np.flatnonzero(np.diff(quantiles[adjusted] // _KNOT_SPACING, prepend=-1))
    knots[-1] = len(_HISTOGRAM_QUANTILES) - 1
    curve = np.interp(np.arange(256), quantiles[adjusted, knots], quantiles[reference, knots])
    image = layers[adjusted]
    # cv2.remap on a single row is a lookup table with linear interpolation.
    table = curve.astype(np.float32)[None]
    mapped = cv2.remap(table, image, np.zeros_like(image), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    np.multiply(mapped, layers[2], out=image)
