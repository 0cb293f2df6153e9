"""Short descriptors of an image as it would look cropped, rotated or mirrored, computed from its DCT.

A *view* is an affine transform that maps a circular window into an image, in normalized coordinates from
-1 to 1. A view's descriptor is linear in the image's low-frequency DCT coefficients (its *spectrum*), so all
views of many images take one matrix product. Crops are query views and right-angle rotations are index views,
so a search covers every combination of the two at the cost of their sum.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.alignment import (
    AFFINE_PARAMETER_COUNT,
    Floats,
    blur_stack,
    build_affine_updates,
)

Spectra = NDArray[np.float16]  # shape (image_count, FREQUENCY_COUNT)
Descriptors = NDArray[np.int8]  # the last axis runs from the coarsest coefficient to the finest

DESCRIPTOR_NORM = 127  # descriptors are integers, so that every dot product is exact in float32

_FREQUENCY_LIMIT = 16  # half cycles per image, exclusive
_RADIAL_FREQUENCIES = np.hypot(*np.indices((_FREQUENCY_LIMIT, _FREQUENCY_LIMIT)))
_Y_FREQUENCIES, _X_FREQUENCIES = np.nonzero(
    (_RADIAL_FREQUENCIES > 0) & (_RADIAL_FREQUENCIES < _FREQUENCY_LIMIT)
)
FREQUENCY_COUNT = len(_X_FREQUENCIES)

_FILL_SIGMA_DIVISOR = 12  # missing pixels are filled with a blur of the image size over this
_WINDOW_RADIUS = 1.1  # the weight is near 0 at the image border, where bars, captions and padding are
_WINDOW_GRID_SIZE = 20  # sample points along the window's diameter
_WINDOW_TAPER = 1.3  # added to the exponent of the window function after whitening
_POLYNOMIAL_DEGREE = 10
_DEGREE_DECAY = 0.3  # a coefficient is weighted by its degree to the power of minus this
_MAX_CROP_OFFSET = 0.45
_REFINEMENT_DAMPING = 0.1  # keeps an update within the range in which the descriptor is linear
_FINITE_DIFFERENCE_STEP = 1e-4


class _Projections(NamedTuple):
    index_views: Floats  # shape (FREQUENCY_COUNT, len(INDEX_VIEWS), dimension)
    query_views: Floats  # shape (FREQUENCY_COUNT, len(QUERY_VIEWS), dimension)
    jacobian: Floats  # shape (dimension, 6 * dimension): from a descriptor to its affine derivatives


def _make_view(scale: float = 1, x: float = 0, y: float = 0, degrees: float = 0, aspect: float = 1) -> Floats:
    cos, sin = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    return np.array([[cos, -sin / aspect, x], [sin * aspect, cos, y], [0, 0, 1]], np.float32)


def _make_crop_views(scale: float, step: float, grid_size: int) -> list[Floats]:
    offsets = step * (np.arange(grid_size) - (grid_size - 1) / 2)
    return [
        _make_view(scale, x, y) for x, y in product(offsets, offsets) if np.hypot(x, y) < _MAX_CROP_OFFSET
    ]


def _make_scaling(x_scale: float, y_scale: float) -> Floats:
    return np.diag(np.array([x_scale, y_scale, 1], np.float32))


INDEX_VIEWS = np.array(
    [
        _make_view(degrees=degrees) @ _make_scaling(mirror_sign, 1)
        for degrees in (0, 90, 180, 270, -10, 10)
        for mirror_sign in (1, -1)
    ]
)
QUERY_VIEWS = np.array(
    _make_crop_views(scale=1, step=0.18, grid_size=5)
    + _make_crop_views(scale=0.9, step=0.17, grid_size=4)
    + _make_crop_views(scale=0.8, step=0.14, grid_size=5)
    + _make_crop_views(scale=0.71, step=0.14, grid_size=4)
    + [_make_view(degrees=degrees) for degrees in (18, 36, -18, -36)]
    # A rotation of an oblong image is a shear of its square thumbnail.
    + [_make_view(degrees=degrees, aspect=aspect) for degrees in (6, 13, -6, -13) for aspect in (0.5, 2)]
    # Square center crops of an oblong image.
    + [_make_scaling(*scales) for scale in (0.82, 0.68, 0.56) for scales in ((scale, 1), (1, scale))]
)


def compute_spectra(stack: Floats, boxes: Floats) -> Spectra:
    """Return the DCT-II of frames that contain the images of `stack` at `boxes`, with replicated borders.

    `stack` has shape (image_count, size, size) and no NaN. `boxes` has shape (image_count, 4) or (1, 4):
    left, top, right and bottom, as fractions of the frame.
    """
    fractions = np.linspace(0, 1, stack.shape[-1] + 1, dtype=np.float32)
    pixel_edges = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * fractions
    pixel_edges[..., 0], pixel_edges[..., -1] = 0, 1
    # The weight of a row or column is the integral of the cosine between its edges.
    angular_frequencies = np.pi * np.arange(_FREQUENCY_LIMIT, dtype=np.float32).clip(1e-6)
    basis = np.diff(np.sin(pixel_edges[..., None] * angular_frequencies), axis=2) / angular_frequencies
    spectra = basis[:, 1].transpose(0, 2, 1) @ stack @ basis[:, 0]
    return np.asarray(spectra[:, _Y_FREQUENCIES, _X_FREQUENCIES], np.float16)


def fill_missing_pixels(stack: Floats) -> Floats:
    """Return `stack` with each NaN replaced by a Gaussian-weighted mean of the valid pixels."""
    (incomplete,) = np.nonzero(np.isnan(stack).any(axis=(1, 2)))
    is_valid = ~np.isnan(stack[incomplete])
    values = np.where(is_valid, stack[incomplete], 0)
    sigma = stack.shape[-1] / _FILL_SIGMA_DIVISOR
    interpolated = blur_stack(values, sigma) / (blur_stack(is_valid.astype(np.float32), sigma) + 1e-12)
    filled = stack.copy()
    filled[incomplete] = np.where(is_valid, values, interpolated)
    return filled


def describe_index_views(spectra: Spectra) -> Descriptors:
    """Return descriptors with shape (len(spectra), len(INDEX_VIEWS), dimension)."""
    return _project_spectra(spectra, _build_projections().index_views)


def describe_query_views(spectra: Spectra) -> Descriptors:
    """Return descriptors with shape (len(spectra), len(QUERY_VIEWS), dimension)."""
    return _project_spectra(spectra, _build_projections().query_views)


def refine_view_transforms(queries: Descriptors, neighbors: Descriptors) -> tuple[Floats, Floats]:
    """Return the affine update that brings each neighbor's view closest to its query, and their new cosine.

    Both arguments have shape (pair_count, dimension). The true view of a duplicate lies between the sampled
    ones. The derivatives of a descriptor under affine motion are linear in the descriptor itself, so one
    damped Gauss-Newton step (a tangent distance) separates duplicates from similar images without pixels.
    """
    unit_queries = queries * np.float32(1 / DESCRIPTOR_NORM)
    unit_neighbors = neighbors * np.float32(1 / DESCRIPTOR_NORM)
    mean = (unit_queries + unit_neighbors) / 2
    pair_count, dimension = mean.shape
    # The rows are the six affine derivatives, the mean (for a change of gain) and the response.
    regressor_count = AFFINE_PARAMETER_COUNT + 1
    system = np.empty((pair_count, regressor_count + 1, dimension), np.float32)
    derivatives = mean @ _build_projections().jacobian
    system[:, :AFFINE_PARAMETER_COUNT] = derivatives.reshape(pair_count, AFFINE_PARAMETER_COUNT, -1)
    system[:, -2], system[:, -1] = mean, unit_queries - unit_neighbors
    products = system[:, :-1] @ system.transpose(0, 2, 1)
    normal_matrix, right_side = products[:, :, :-1], products[:, :, -1:]
    damping = _REFINEMENT_DAMPING * np.eye(regressor_count, dtype=np.float32)
    coefficients = np.linalg.solve(normal_matrix + damping, right_side)
    squared_distances = np.einsum("pc,pc->p", system[:, -1], system[:, -1])
    squared_distances -= (coefficients * right_side).sum(axis=(1, 2))
    return build_affine_updates(coefficients[:, :AFFINE_PARAMETER_COUNT, 0]), 1 - squared_distances / 2


def _project_spectra(spectra: Spectra, projection: Floats) -> Descriptors:
    vectors = spectra.astype(np.float32) @ projection.reshape(len(projection), -1)
    vectors = vectors.reshape(len(spectra), *projection.shape[1:])
    # The constant keeps the rounding error of a uniform window from being scaled up to full norm.
    vectors *= DESCRIPTOR_NORM / np.sqrt(np.einsum("svc,svc->sv", vectors, vectors) + 1e-4)[..., None]
    return np.asarray(np.rint(vectors, out=vectors), np.int8)


@cache
def _build_projections() -> _Projections:
    grid_shape = _WINDOW_GRID_SIZE, _WINDOW_GRID_SIZE
    y, x = (((np.indices(grid_shape) + 0.5) / _WINDOW_GRID_SIZE * 2 - 1) * _WINDOW_RADIUS).reshape(2, -1)
    points = np.stack([x, y, np.ones_like(x)])[:, np.hypot(x, y) < _WINDOW_RADIUS]
    # The covariance of a natural image, whose power spectrum falls with the square of the frequency.
    distances = np.linalg.norm(points[:, :, None] - points[:, None], axis=0)
    covariance = -np.log(distances / _WINDOW_RADIUS + 0.5 / _WINDOW_GRID_SIZE)
    evaluate_filters = _build_filter_bank(points, covariance)
    filters = evaluate_filters(points)

    def project_view(view: Floats) -> Floats:
        x_basis, y_basis = _evaluate_inverse_dct_basis((view @ points)[:2]).transpose(0, 2, 1)
        return np.asarray((y_basis[_Y_FREQUENCIES] * x_basis[_X_FREQUENCIES]) @ filters.astype(np.float32))

    # Express the derivatives of the filters in terms of the filters, by ridge regression.
    perturbations = build_affine_updates(-_FINITE_DIFFERENCE_STEP * np.eye(AFFINE_PARAMETER_COUNT))
    derivatives = [
        (evaluate_filters(perturbation @ points) - filters) / _FINITE_DIFFERENCE_STEP
        for perturbation in perturbations
    ]
    gram = filters.T @ covariance @ filters
    ridge = 1e-3 * gram.diagonal().mean() * np.eye(len(gram))
    jacobian = np.linalg.solve(gram + ridge, filters.T @ covariance @ np.hstack(derivatives))
    return _Projections(
        index_views=np.stack([project_view(view) for view in INDEX_VIEWS], axis=1),
        query_views=np.stack([project_view(view) for view in QUERY_VIEWS], axis=1),
        jacobian=jacobian.astype(np.float32),
    )


def _evaluate_inverse_dct_basis(coordinates: NDArray[np.floating]) -> Floats:
    """Return the basis at normalized `coordinates` clamped to the image, with frequency as the last axis."""
    angles = ((np.clip(coordinates, -1, 1) + 1) * np.pi / 2).astype(np.float32)
    basis = np.cos(angles[..., None] * np.arange(_FREQUENCY_LIMIT, dtype=np.float32))
    basis[..., 1:] *= 2
    return np.asarray(basis)


def _build_filter_bank(grid: Floats, covariance: Floats) -> Callable[[Floats], Floats]:
    """Return a function from (3, point_count) points to filter weights with shape (point_count, dimension).

    The filters are windowed monomials with zero mean, so that they ignore brightness. They are whitened
    under the `covariance` of the `grid` points, then tapered, since views differ most at their borders.
    """
    x_powers, y_powers = np.array(
        [(power, degree - power) for degree in range(_POLYNOMIAL_DEGREE + 1) for power in range(degree + 1)]
    ).T

    def evaluate_monomials(points: Floats, window_exponent: float) -> Floats:
        x, y = points[:2] / _WINDOW_RADIUS
        window = np.maximum(0, 1 - x**2 - y**2)[:, None] ** window_exponent
        x_terms = np.vander(x, _POLYNOMIAL_DEGREE + 1, increasing=True)[:, x_powers]
        y_terms = np.vander(y, _POLYNOMIAL_DEGREE + 1, increasing=True)[:, y_powers]
        monomials = (window * x_terms * y_terms)[:, 1:]  # without the constant
        return np.asarray(monomials - window * monomials.sum(axis=0) / window.sum())

    untapered = evaluate_monomials(grid, 1)
    whitening = np.linalg.inv(np.linalg.cholesky(untapered.T @ covariance @ untapered)).T
    # A coefficient of higher degree is more sensitive to the offset between the true and the sampled view.
    mixing = whitening * (x_powers + y_powers)[1:] ** -_DEGREE_DECAY
    return lambda points: evaluate_monomials(points, 1 + _WINDOW_TAPER) @ mixing
