"""Exposure, focus, color and border statistics of an image, comparable between resolutions."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.images.model import Measure, Pixels

VERSION = "attributes-v2"

CORNERS = ("top left", "top right", "bottom left", "bottom right")

# Intensities are in gray levels from 0 to 255, and fractions run from 0 to 1.
ATTRIBUTES_DTYPE = np.dtype(
    [
        ("brightness", "f4"),  # mean HSL lightness, in which pure blue is not dark
        ("highlight", "f4"),  # intensity of the brightest pixels, in any channel
        ("shadow", "f4"),  # intensity of the darkest pixels, in any channel
        ("saturation", "f4"),  # mean HSV saturation, from 0 to 255
        ("chroma", "f4"),  # range of the channels in the most colorful pixels; 0 in grayscale
        ("background", "f4", 3),  # mean RGB of the outer band
        ("border", "f4", 3),  # mean RGB of the outermost pixels
        ("corners", "f4", (len(CORNERS), 3)),  # RGB just inside each corner
        ("contrast", "f4"),  # largest standard deviation of a channel
        ("entropy", "f4"),  # of the grayscale histogram, in bits
        ("sharpness", "f4"),  # variance of the Laplacian
        ("focus", "f4"),  # about 1 if the sharpest edges are step edges, whatever their count and contrast
        ("edge_density", "f4"),  # fraction of the pixels that are on an edge
        ("frame", "f4"),  # near 1 if two opposite borders are uniform bands that end in a straight edge
        ("overlay", "f4", len(CORNERS)),  # fraction of each corner that is as sharp as rendered text
    ]
)
Attributes = NDArray[np.void]  # shape (image_count,), dtype ATTRIBUTES_DTYPE

_Plane = NDArray[Any]  # shape (height, width)

_DETAIL_SIZE = 224  # pixels; detail is measured with the short edge reduced to this
_COARSE_SIZE = (64, 64)  # pixels; color is measured at this size
_OUTER_BAND_MASK = np.pad(np.zeros((48, 48), np.uint8), 8, constant_values=1)
_CORNER_INDICES = np.ix_([1, 2, -3, -2], [1, 2, -3, -2])  # 2 x 2 pixels, one pixel inside each corner
_SECOND_DERIVATIVE_KERNEL = np.array([[1, -2, 1]], np.float32)
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_EDGE_THRESHOLD = 12  # gray levels; a smaller second derivative is noise
_TEXT_THRESHOLD = 110  # gray levels; the Laplacian of text rendered on a photo
_MIN_OVERLAY_IMAGE_SIZE = 96  # pixels; in a smaller image every edge is as sharp as text
_MAX_FRAME_DEVIATION = 8  # gray levels
_EXTREME_FRACTION = 0.01  # of the pixels, for highlight, shadow, chroma and edge contrast
_SHARPEST_FRACTION = 0.0015  # of the pixels, for focus
_DIRECTIONAL_GAIN = 3  # scales the second derivative in one direction for comparison with the Laplacian


def compute_capture_vectors(attributes: Attributes) -> NDArray[np.float32]:
    """Return the attributes that depend on capture conditions, unscaled, with shape (image_count, 5)."""
    return np.column_stack(
        [
            attributes["brightness"],
            attributes["contrast"],
            np.log1p(attributes["sharpness"]),
            attributes["saturation"],
            attributes["entropy"],
        ]
    )


def _compute_attributes(images: Sequence[Pixels]) -> Attributes:
    return np.array(
        [(*_measure_color(pixels), *_measure_detail(pixels)) for pixels in images], ATTRIBUTES_DTYPE
    )


def _measure_color(pixels: Pixels) -> tuple[object, ...]:
    """Return the fields from `brightness` to `contrast`."""
    coarse = cv2.resize(pixels, _COARSE_SIZE)
    red, green, blue = cv2.split(coarse)
    channel_max = cv2.max(cv2.max(red, green), blue)
    channel_min = cv2.min(cv2.min(red, green), blue)
    channel_range = cv2.subtract(channel_max, channel_min)
    border_pixels = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])

    brightness = (cv2.mean(channel_max)[0] + cv2.mean(channel_min)[0]) / 2
    highlight = _compute_top_mean(channel_max, _EXTREME_FRACTION)
    shadow = 255 - _compute_top_mean(cv2.bitwise_not(channel_min), _EXTREME_FRACTION)
    saturation = cv2.mean(cv2.divide(channel_range, channel_max, scale=255))[0]
    chroma = _compute_top_mean(channel_range, _EXTREME_FRACTION)
    background = cv2.mean(coarse, _OUTER_BAND_MASK)[:3]
    border = cv2.mean(border_pixels[None])[:3]
    corners = cv2.resize(coarse[_CORNER_INDICES], (2, 2), interpolation=cv2.INTER_AREA).reshape(-1, 3)
    contrast = cv2.meanStdDev(coarse)[1].max()
    return brightness, highlight, shadow, saturation, chroma, background, border, corners, contrast


def _measure_detail(pixels: Pixels) -> tuple[object, ...]:
    """Return the fields from `entropy` to `overlay`."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    scale = _DETAIL_SIZE / min(gray.shape)
    if scale < 1:
        gray = cv2.resize(gray, None, fx=scale, fy=scale)
    dxx = cv2.filter2D(gray, cv2.CV_16S, _SECOND_DERIVATIVE_KERNEL)
    dyy = cv2.filter2D(gray, cv2.CV_16S, _SECOND_DERIVATIVE_KERNEL.T)
    laplacian = cv2.add(dxx, dyy)
    abs_dxx, abs_dyy, abs_laplacian = map(cv2.convertScaleAbs, (dxx, dyy, laplacian))
    vertical_edges, horizontal_edges = abs_dxx > _EDGE_THRESHOLD, abs_dyy > _EDGE_THRESHOLD

    entropy = _compute_entropy(cv2.resize(gray, _COARSE_SIZE))
    sharpness = cv2.meanStdDev(laplacian)[1].item() ** 2
    focus = _measure_focus(gray, abs_laplacian, abs_dxx, abs_dyy)
    edge_density = _compute_true_fraction(vertical_edges | horizontal_edges)
    frame = max(_measure_frame(gray, horizontal_edges), _measure_frame(gray.T, vertical_edges.T))
    return entropy, sharpness, focus, edge_density, frame, _measure_overlay(abs_laplacian)


def _measure_focus(gray: _Plane, abs_laplacian: _Plane, abs_dxx: _Plane, abs_dyy: _Plane) -> float:
    """Return the ratio of the largest second derivatives to the largest edge contrast.

    Blur lowers the second derivative of an edge and keeps its contrast, so the ratio does not depend on
    texture or exposure.
    """
    short_edge = min(gray.shape)
    if short_edge < 3:
        return 1.0
    # The size is proportional to the image's, so the gradient spans the same pixel count at any resolution.
    size = math.ceil(_COARSE_SIZE[0] * short_edge / _DETAIL_SIZE)
    gradient = cv2.morphologyEx(cv2.resize(gray, (size, size)), cv2.MORPH_GRADIENT, _KERNEL_3X3)
    edge_contrast = _compute_top_mean(gradient, _EXTREME_FRACTION)
    # Motion blur affects one direction only. Every second row is enough to detect it.
    derivatives = abs_dxx[::2], abs_dyy[::2], *_compute_diagonal_derivatives(gray)
    weakest_peak = min(_compute_top_mean(derivative, _SHARPEST_FRACTION) for derivative in derivatives)
    laplacian_peak = _compute_top_mean(abs_laplacian, _SHARPEST_FRACTION)
    return min(laplacian_peak, _DIRECTIONAL_GAIN * weakest_peak) / (edge_contrast + 1)


def _compute_diagonal_derivatives(gray: _Plane) -> list[_Plane]:
    """Return the absolute second derivative along both diagonals, for every second row.

    The second difference is halved, because a diagonal step is sqrt(2) pixels long.
    """
    above, center, below = gray[:-2:2], gray[1:-1:2, 1:-1], gray[2::2]
    neighbors = (above[:, :-2], below[:, 2:]), (above[:, 2:], below[:, :-2])
    return [cv2.absdiff(cv2.addWeighted(upper, 0.5, lower, 0.5, 0), center) for upper, lower in neighbors]


def _measure_frame(gray: _Plane, horizontal_edges: _Plane) -> float:
    """Return the fraction of the width that a straight edge spans in both the top and the bottom fifth.

    The result is 0 unless the first and last rows are uniform. Transpose both arguments for left and right.
    """
    if cv2.meanStdDev(gray[[0, -1]])[1].item() > _MAX_FRAME_DEVIATION:
        return 0.0
    height, width = gray.shape
    band_height = height // 5 + 1
    bands = horizontal_edges[:band_height], horizontal_edges[-band_height:]
    return min(int(band.sum(axis=1).max()) for band in bands) / int(width)


def _measure_overlay(abs_laplacian: _Plane) -> list[float]:
    """Return the fraction of text-like pixels in each corner: 1/5 of the height by 1/3 of the width."""
    if min(abs_laplacian.shape) < _MIN_OVERLAY_IMAGE_SIZE:
        return [0.0] * len(CORNERS)
    height, width = abs_laplacian.shape[0] // 5 + 1, abs_laplacian.shape[1] // 3 + 1
    return [
        _compute_true_fraction(abs_laplacian[rows, columns] > _TEXT_THRESHOLD)
        for rows in (np.s_[:height], np.s_[-height:])
        for columns in (np.s_[:width], np.s_[-width:])
    ]


def _compute_histogram(plane: _Plane) -> _Plane:
    return cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel()


def _compute_entropy(gray: _Plane) -> float:
    probabilities = _compute_histogram(gray) / gray.size
    probabilities = probabilities[probabilities > 0]
    return float(-probabilities @ np.log2(probabilities))


def _compute_top_mean(plane: _Plane, fraction: float) -> float:
    """Return the mean of the highest `fraction` of a uint8 `plane`: a maximum that ignores hot pixels."""
    top_count = max(1.0, fraction * plane.size)
    # The sum of the top values equals the sum, over levels 255 to 1, of how many of them reach that level.
    counts_at_or_above = _compute_histogram(plane)[:0:-1].cumsum()
    return float(np.minimum(counts_at_or_above, top_count).sum()) / top_count


def _compute_true_fraction(mask: _Plane) -> float:
    return float(np.count_nonzero(mask) / mask.size)


ATTRIBUTES = Measure(VERSION, _compute_attributes)
