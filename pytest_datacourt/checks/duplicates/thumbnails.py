"""The per-image record of duplicate detection: a thumbnail of the content, a color map, flags and spectra.

The *frame* is the whole image. Its *content* is what remains without uniform margins and caption bars.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.alignment import Floats
from pytest_datacourt.checks.duplicates.views import FREQUENCY_COUNT, compute_spectra, fill_missing_pixels
from pytest_datacourt.images.model import Measure, Pixels

Gray = NDArray[np.uint8]
ColorMaps = NDArray[np.uint8]  # shape (..., height, width, 3)

THUMBNAIL_SIZE = 64  # pixels
PADDING = 0  # the gray level that marks a missing pixel in a thumbnail
_COLOR_MAP_SIZE = 8
_ANALYSIS_SIZE = 2 * THUMBNAIL_SIZE  # margins and text are detected at this size
_COARSE_SIZE = 16  # the background level is estimated at this size

# Every image is stretched to a square, so the record is invariant to resizing and to the aspect ratio.
THUMBNAIL_DTYPE = np.dtype(
    [
        ("box", np.float32, 4),  # the content's left, top, right and bottom, as fractions of the frame
        ("gray", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),  # the content
        ("colors", np.uint8, (_COLOR_MAP_SIZE, _COLOR_MAP_SIZE, 3)),  # the frame
        ("is_document", np.bool_),  # the content looks like text
        ("has_uniform_background", np.bool_),  # much of the frame has one gray level
        ("is_silhouette", np.bool_),  # the foreground on that background also has one gray level
        ("spectra", np.float16, (2, FREQUENCY_COUNT)),  # of the content, then of the frame
    ]
)
Thumbnails = NDArray[Any]  # of THUMBNAIL_DTYPE

_FULL_BOX = np.array([0, 0, 1, 1], np.float32)
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_BACKGROUND_TOLERANCE = 12  # gray levels within which a pixel is background

# Margins. A line is a row or a column, and its coverage is the fraction of it that is not background.
_MAX_BORDER_DEVIATION = 4  # gray levels from the median, in the outermost line of a margin
_BORDER_OUTLIER_COUNT = 8  # darkest and brightest pixels of that line that are ignored
_MAX_SPARSE_COVERAGE = 0.5  # mean over all lines
_FULL_LINE_COVERAGE, _CONTENT_LINE_COVERAGE, _EMPTY_LINE_COVERAGE = 0.9, 0.4, 0.03
_CONTENT_LINE_COUNT = 6  # consecutive content lines that end a caption bar
_MAX_BAR_FRACTION = 0.2  # of the lines
_RETAINED_MARGIN = 2  # lines, since the outline of an object is part of it
_MIN_ROTATED_EXTENT = 0.95  # of the frame's width or height, which a rotated image spans
_MIN_ROTATED_AREA = 0.65  # of the frame

# Documents. Downscaling removes text strokes, so the required fraction of them depends on the long edge.
_DOCUMENT_LONG_EDGES, _MIN_TEXT_FRACTIONS = (128, 384), (0.35, 0.55)
_MIN_DOCUMENT_LONG_EDGE = 80  # pixels
_IGNORED_CAPTION_FRACTION = 0.16  # of the height, at the top and at the bottom
_STROKE_KERNEL = np.ones((5, 5), np.uint8)
_GUARD_ROWS = 6  # how far the morphological operations reach into a neighboring image
_STROKE_CONTRAST_RATIO = 4  # of a text stroke's contrast to the variation of the background around it
_MIN_STROKE_LEVEL = 3  # in units of _STROKE_CONTRAST_RATIO gray levels

# Uniform backgrounds and silhouettes: the fraction of the pixels that lie within a range of gray levels.
_MIN_BACKGROUND_FRACTION, _MAX_BACKGROUND_RANGE = 0.4, 2
_MIN_FILL_FRACTION, _MAX_FILL_RANGE = 0.7, 10
_PLATEAU_TOLERANCE = 3  # gray levels below the local maximum
_MAX_SMALL_OBJECT_AREA = 0.4  # of the frame; a smaller object needs area averaging for its color map

# Color comparison.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
# Projects RGB on the complex chroma plane, in which the angle is the hue.
_RGB_TO_CHROMA = np.array([1, np.exp(2j * np.pi / 3), np.exp(-2j * np.pi / 3)], np.complex64)
_ROUNDING_ERROR = 1  # levels
_MAX_BACKGROUND_DIFFERENCE = 4  # levels
_MAX_COLOR_DIFFERENCE = 0.05  # relative to the foreground's total contrast
_MIN_CHROMA = 10  # levels; an image with less has no hue
_MAX_HUE_DIFFERENCE = np.radians(20)


def _compute_thumbnails(images: Sequence[Pixels]) -> Thumbnails:
    thumbnails = np.zeros(len(images), THUMBNAIL_DTYPE)
    grays = [np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8) for pixels in images]
    squares = np.stack([resize_to_square(gray, _ANALYSIS_SIZE) for gray in grays])
    coarse_frames = _downscale_squares(squares, _COARSE_SIZE)

    # Round the content boxes outward to whole pixels, and replace each frame in `squares` by its content.
    box_scales = np.array([(width, height, width, height) for height, width in map(np.shape, grays)])
    pixel_boxes = _find_content_boxes(squares) * box_scales / _ANALYSIS_SIZE
    pixel_boxes = np.hstack([np.floor(pixel_boxes[:, :2]), np.ceil(pixel_boxes[:, 2:])])
    thumbnails["box"] = boxes = pixel_boxes / box_scales
    for index in np.flatnonzero((boxes != _FULL_BOX).any(axis=1)).tolist():
        squares[index] = resize_to_square(crop_to_box(grays[index], boxes[index]), _ANALYSIS_SIZE)

    # Without the blur, lines of text and other fine patterns would alias differently in each duplicate.
    blurred = np.stack([cv2.GaussianBlur(square, (3, 3), 0) for square in squares])
    contents = _downscale_squares(blurred, THUMBNAIL_SIZE)
    thumbnails["gray"] = np.maximum(contents, PADDING + 1)
    color_frames = np.stack([cv2.resize(pixels, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for pixels in images])
    thumbnails["colors"] = _downscale_squares(color_frames, _COLOR_MAP_SIZE)
    extents = boxes[:, 2:] - boxes[:, :2]
    may_be_rotated = extents.max(axis=1) > _MIN_ROTATED_EXTENT
    for index, content in enumerate(contents):
        is_padding = _detect_rotation_padding(content) if may_be_rotated[index] else None
        if is_padding is not None:
            thumbnails["gray"][index, is_padding] = PADDING
        background_level = _find_dominant_level(
            coarse_frames[index].ravel(), _MIN_BACKGROUND_FRACTION, _MAX_BACKGROUND_RANGE
        )
        if background_level is None:
            continue
        thumbnails["has_uniform_background"][index] = True
        thumbnails["is_silhouette"][index] = _is_silhouette(content, background_level)
        if np.prod(extents[index]) < _MAX_SMALL_OBJECT_AREA:
            thumbnails["colors"][index] = cv2.resize(
                images[index], (_COLOR_MAP_SIZE, _COLOR_MAP_SIZE), interpolation=cv2.INTER_AREA
            )
    long_edges = (pixel_boxes[:, 2:] - pixel_boxes[:, :2]).max(axis=1)
    thumbnails["is_document"] = _detect_document_images(squares, long_edges)

    stack = fill_missing_pixels(to_float_stack(thumbnails["gray"], THUMBNAIL_SIZE))
    thumbnails["spectra"][:, 0] = compute_spectra(stack, _FULL_BOX[None])
    thumbnails["spectra"][:, 1] = compute_spectra(stack, thumbnails["box"])
    return thumbnails


THUMBNAIL = Measure("thumbnail-v3", _compute_thumbnails)


def _find_content_boxes(frames: Gray) -> NDArray[np.intp]:
    """Map `frames` of shape (count, size, size) to their content's left, top, right and bottom in pixels."""
    size = frames.shape[-1]
    columns = frames.transpose(0, 2, 1)
    # For the left, top, right and bottom border: the lines of each frame from that border inward.
    lines_by_border = (columns, frames, columns[:, ::-1], frames[:, ::-1])
    outer_lines = np.sort(np.stack([lines[:, 0] for lines in lines_by_border], axis=1), kind="stable")
    ranks = (_BORDER_OUTLIER_COUNT, size // 2, -_BORDER_OUTLIER_COUNT)
    lows, medians, highs = (outer_lines[..., rank] for rank in ranks)
    is_uniform = np.maximum(highs - medians, medians - lows) <= _MAX_BORDER_DEVIATION
    margins = np.zeros(medians.shape, np.intp)
    for index, border in np.argwhere(is_uniform).tolist():
        margins[index, border] = _measure_margin(lines_by_border[border][index], int(medians[index, border]))
    # Opposite margins that meet would leave no content.
    margins[np.tile(margins[:, :2] + margins[:, 2:] >= size, 2)] = 0
    return np.hstack([margins[:, :2], size - margins[:, 2:]])


def _measure_margin(lines: Gray, background_level: int) -> int:
    """Return how many of the first `lines`, a square array, are a margin or a caption bar."""
    is_foreground = cv2.absdiff(lines, np.full_like(lines, background_level)) > _BACKGROUND_TOLERANCE
    coverage = is_foreground.sum(axis=1, dtype=np.uint8) / len(lines)
    empty_count = int((coverage > 0).argmax())
    is_sparse = coverage.mean() < _MAX_SPARSE_COVERAGE
    if is_sparse and coverage[empty_count : empty_count + 2].max() < _FULL_LINE_COVERAGE:
        # The background continues behind the content, as paper does.
        return max(0, empty_count - _RETAINED_MARGIN)
    # A bar may contain text. It ends in an empty line, then a line that may be mixed, then the content.
    last_line = max(empty_count, round(_MAX_BAR_FRACTION * len(lines)))
    for line in range(last_line, max(empty_count - 2, -1), -1):
        start = line + 2
        if (
            coverage[line] < _EMPTY_LINE_COVERAGE
            and min(coverage[start : start + _CONTENT_LINE_COUNT], default=0) > _CONTENT_LINE_COVERAGE
        ):
            return start
    return empty_count


def _detect_rotation_padding(gray: Gray) -> NDArray[np.bool_] | None:
    """Return a mask of the black or white corners that a rotation adds, or None if there are none."""
    corners = sorted(int(gray[row, column]) for row in (0, -1) for column in (0, -1))
    if corners[2] <= _BACKGROUND_TOLERANCE:  # at least three corners are black
        is_content = gray > _BACKGROUND_TOLERANCE
    elif corners[1] >= 255 - _BACKGROUND_TOLERANCE:  # at least three are white
        is_content = gray < 255 - _BACKGROUND_TOLERANCE
    else:
        return None
    contours, _ = cv2.findContours(is_content.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    hull_mask = np.zeros_like(gray)
    cv2.fillConvexPoly(hull_mask, cv2.convexHull(np.concatenate(contours)), (1,))
    # A rotated image fills most of its frame. A smaller hull is an object, whose outline is evidence.
    if np.count_nonzero(hull_mask) < _MIN_ROTATED_AREA * gray.size:
        return None
    return np.asarray(cv2.erode(hull_mask, _KERNEL_3X3, borderValue=(0,)) == 0)


def _detect_document_images(contents: Gray, long_edges: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return whether enough thin strokes, dark or light, lie on a uniform background.

    `contents` has shape (count, size, size), and `long_edges` is their length in pixels before resizing.
    Strokes are found by the black-hat and top-hat transforms.
    """
    count, size, _ = contents.shape
    # The images are concatenated vertically, and affect each other only in the guard rows.
    cropped_rows = round(_IGNORED_CAPTION_FRACTION * size) - _GUARD_ROWS
    concatenated = contents[:, cropped_rows:-cropped_rows].reshape(-1, size)

    def compute_fractions(mask: NDArray[np.bool_]) -> NDArray[np.floating]:
        image_masks = mask.reshape(count, -1, size)[:, _GUARD_ROWS:-_GUARD_ROWS]
        return np.array([np.count_nonzero(image_mask) / image_mask.size for image_mask in image_masks])

    text_fractions = np.zeros(count)
    for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):
        background = cv2.morphologyEx(concatenated, operation, _STROKE_KERNEL)
        stroke_levels = cv2.absdiff(concatenated, background) // _STROKE_CONTRAST_RATIO
        is_stroke = stroke_levels > _MIN_STROKE_LEVEL
        is_text = is_stroke & (
            stroke_levels > cv2.morphologyEx(background, cv2.MORPH_GRADIENT, _STROKE_KERNEL)
        )
        # The constant keeps an image with almost no strokes from counting as a document.
        fractions = compute_fractions(is_text) / (compute_fractions(is_stroke) + 0.005)
        text_fractions = np.maximum(text_fractions, fractions)
    min_fractions = np.interp(long_edges, _DOCUMENT_LONG_EDGES, _MIN_TEXT_FRACTIONS)
    return np.asarray((long_edges >= _MIN_DOCUMENT_LONG_EDGE) & (text_fractions >= min_fractions))


def _is_silhouette(content: Gray, background_level: int) -> bool:
    """Return whether the foreground has one gray level, so that only its outline identifies it."""
    contrast = cv2.absdiff(content, np.full_like(content, background_level))
    # Edge pixels take every level between background and foreground, so only local maxima count.
    is_local_maximum = cv2.dilate(contrast, _KERNEL_3X3) - contrast <= _PLATEAU_TOLERANCE
    fill_levels = content[(contrast > _BACKGROUND_TOLERANCE) & is_local_maximum]
    if not fill_levels.size:
        return True
    return _find_dominant_level(fill_levels, _MIN_FILL_FRACTION, _MAX_FILL_RANGE) is not None


def _find_dominant_level(levels: Gray, fraction: float, max_range: int) -> int | None:
    """Return the median of the shortest interval with `fraction` of the `levels`, if within `max_range`."""
    sorted_levels, count = np.sort(levels, kind="stable"), int(fraction * len(levels))
    ranges = sorted_levels[count:] - sorted_levels[: len(sorted_levels) - count]
    start = ranges.argmin()
    return int(sorted_levels[start + count // 2]) if ranges[start] <= max_range else None


def to_float_stack(grays: Gray, size: int) -> Floats:
    """Convert thumbnails to a stack with NaN for padding. `size` must divide `THUMBNAIL_SIZE`."""
    stack = grays.astype(np.float32)
    np.copyto(stack, np.nan, where=grays == PADDING)
    return stack if size == THUMBNAIL_SIZE else _downscale_squares(stack, size)


def build_box_transforms(boxes: Floats) -> Floats:
    """Map (..., 4) `boxes` to (..., 3, 3) transforms from normalized box to normalized frame coordinates."""
    transforms = np.zeros((*boxes.shape[:-1], 3, 3), np.float32)
    transforms[..., [0, 1], [0, 1]] = boxes[..., 2:] - boxes[..., :2]
    transforms[..., :2, 2] = boxes[..., 2:] + boxes[..., :2] - 1
    transforms[..., 2, 2] = 1
    return transforms


def compute_content_sizes(boxes: Floats, image_sizes: Floats) -> Floats:
    """Return the (..., 2) width and height in pixels of (..., 4) `boxes` in images of `image_sizes`."""
    return image_sizes * (boxes[..., 2:] - boxes[..., :2])


def crop_to_box(pixels: NDArray[Any], box: NDArray[np.floating]) -> NDArray[Any]:
    """Return a view of the region of `pixels` in `box`, which is in fractions of the frame."""
    left, top, right, bottom = to_pixel_box(pixels, box).tolist()
    return pixels[top:bottom, left:right]


def to_pixel_box(pixels: NDArray[Any], box: NDArray[np.floating]) -> NDArray[np.intp]:
    """Convert a fractional `box` to integer coordinates in `pixels`, at least one pixel wide and high."""
    height, width = pixels.shape[:2]
    size = np.array([width, height])
    start = (box[:2] * size + 0.01).astype(np.intp)  # the constant absorbs float32 rounding
    return np.concatenate([start, np.maximum(start + 1, np.rint(box[2:] * size).astype(np.intp))])


def resize_to_square(gray: Gray, size: int) -> Gray:
    # INTER_AREA is much faster for an integer factor, so sample to twice the size first.
    return _downscale_squares(cv2.resize(gray, (2 * size, 2 * size))[None], size).reshape(size, size)


def _downscale_squares(squares: NDArray[Any], size: int) -> NDArray[Any]:
    """Area-average (count, n, n, ...) `squares` to (count, size, size, ...). `size` must divide n."""
    concatenated = squares.reshape(-1, *squares.shape[2:])
    resized = cv2.resize(concatenated, (size, size * len(squares)), interpolation=cv2.INTER_AREA)
    return np.asarray(resized).reshape(len(squares), size, size, *squares.shape[3:])


def compute_color_distances(first: ColorMaps, second: ColorMaps) -> NDArray[np.float64]:
    """Return the mean absolute difference of each pair of color maps, in levels."""
    return np.asarray((np.maximum(first, second) - np.minimum(first, second)).mean(axis=(-3, -2, -1)))


def is_same_color(first: ColorMaps, second: ColorMaps, *, ignore_position: bool = False) -> NDArray[np.bool_]:
    """Return whether each pair of (pair_count, height, width, 3) color maps has the same colors.

    Differences are relative to the foreground's contrast, so that the size of an object does not matter.
    """
    pair_count, height, width, _ = first.shape
    colors = np.stack([first, second]).reshape(2, pair_count, height * width, 3).astype(np.int16)
    backgrounds = np.sort(colors, axis=2)[:, :, height * width // 2, None]  # the median of each channel
    foregrounds = colors - backgrounds
    # Compression blurs chroma but keeps its sum, so positions are compared in luma only.
    luma = foregrounds @ np.array(LUMA_WEIGHTS, np.float32)
    if ignore_position:
        luma.sort(axis=2)
    luma_differences = np.maximum(0, np.abs(luma[0] - luma[1]) - _ROUNDING_ERROR).sum(axis=1)
    channel_sums = (foregrounds * (np.abs(foregrounds) > _ROUNDING_ERROR)).sum(axis=2)
    differences = np.maximum(luma_differences, np.abs(channel_sums[0] - channel_sums[1]).max(axis=1))
    total_contrasts = np.abs(foregrounds[0]).sum(axis=1).max(axis=1)
    is_same_background = (
        np.abs(backgrounds[0] - backgrounds[1]).max(axis=(1, 2)) <= _MAX_BACKGROUND_DIFFERENCE
    )
    return np.asarray(is_same_background & (differences <= _MAX_COLOR_DIFFERENCE * total_contrasts))


def is_same_hue(color_pairs: ColorMaps) -> NDArray[np.bool_]:
    """Compare the dominant hues of (pair_count, 2, height, width, 3) maps. A gray image matches any hue."""
    chroma = color_pairs @ _RGB_TO_CHROMA
    magnitudes = np.abs(chroma)
    dominant = (chroma * magnitudes**2).sum(axis=(2, 3))
    has_gray_image = magnitudes.max(axis=(2, 3)).min(axis=1) < _MIN_CHROMA
    hue_differences = np.abs(np.angle(dominant[:, 0] * dominant[:, 1].conj()))
    return np.asarray(has_gray_image | (hue_differences <= _MAX_HUE_DIFFERENCE))
