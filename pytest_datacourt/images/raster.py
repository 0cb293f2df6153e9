"""The frame types and size limits shared by all format readers, and the conversion of frames to 8 bits.

A frame of any sample type and band count is scaled for display, and its transparent and no-data pixels are
replaced by a background. Large frames are converted in strips, to avoid a second full-size copy.
"""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, Literal

import cv2
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from pytest_datacourt.images.exif import Tags

Samples = NDArray[Any]  # shape (height, width, band_count), of any numeric dtype
Raster = Image.Image | Samples
Mode = Literal["RGB", "L"]

MEBIBYTE = 2**20
MAX_PIXELS = 300_000_000
MAX_EDGE_LENGTH = 1_000_000  # pixels
MAX_FRAMES = 100_000
MAX_TOTAL_PIXELS = 10_000_000_000

# Messages of UnreadableImageError.
NOT_FOUND = "file not found"
IS_DIRECTORY = "a directory, not a file"
TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels, or of {MAX_EDGE_LENGTH:,} pixels a side"
TRUNCATED = "truncated file"
# The prefix for a decoder failure, which another codec or plugin might not have. Never cached.
UNDECODABLE = "cannot be decoded"

# Files seldom declare how many bits they use, so the white level is the first of these that fits the data.
_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_MIN_RANGE_FRACTION = 0.25  # of the white level; a narrower range of samples is contrast-stretched
# Conventional no-data values. Most libraries drop the GeoTIFF tag that declares them when they crop a file.
_SENTINELS = (-999_999, -99_999, -32_768, -32_767, -9999, -999, 9999, 32_767, 65_535)
_MIN_EXTREME_SENTINEL = 1e9  # in magnitude, as the limits of int32 and float32 are
_MIN_CONTRAST = 32  # gray levels by which some pixel must differ from white to be visible on it
_INPAINT_OPACITY_GAIN = 4  # a pixel with a quarter of the maximum opacity keeps its own color
_STRIP_PIXELS = 2**20
# The EXIF orientations that need each operation. The transposition is applied first.
_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_VERTICALLY = (3, 4, 7, 8)
_FLIPPED_HORIZONTALLY = (2, 3, 6, 7)


class UnreadableImageError(Exception):
    """A file cannot be read or decoded. The message is a short reason."""


class Frame(Struct, frozen=True):
    """The stored samples of one frame. `raster` is valid until the next frame is decoded."""

    raster: Raster
    tags: Tags


class ImageHeader(Struct, frozen=True, kw_only=True):
    """A file whose header has been read."""

    format: str
    width: int  # of the first frame
    height: int
    frame_count: int = 1
    band_count: int = 1  # set only where it may exceed 4
    # Decodes the frames in order. A JPEG is reduced by the given factor: 1, 2, 4 or 8.
    iter_frames: Callable[[int], Iterator[Frame]]

    def __post_init__(self) -> None:
        check_frame_size(self.width, self.height, self.band_count)
        if self.frame_count > MAX_FRAMES or self.frame_count * self.width * self.height > MAX_TOTAL_PIXELS:
            raise UnreadableImageError(
                f"over the limit of {MAX_FRAMES:,} frames, or of {MAX_TOTAL_PIXELS // 10**9} gigapixels"
            )


class Background(IntEnum):
    """What replaces the transparent and no-data pixels of a frame."""

    WHITE = 0
    BLACK = 1
    STORED = 2  # the colors stored under them, as after dropping the alpha channel
    GRAY = 3  # approximates colored backgrounds, since copies are compared in grayscale
    INPAINTED = 4  # a smooth extension of the visible pixels, which leaves no outline


class Layers(Struct, frozen=True):
    """A reduced frame: its pixels on WHITE, BLACK and STORED, or on WHITE alone if it is opaque."""

    by_background: dict[Background, NDArray[np.uint8]]
    has_no_data: bool = False


class DisplayScale(Struct, frozen=True, kw_only=True):
    """A linear map from sample values to gray levels: `black` becomes 0 and `white` becomes 255."""

    black: float
    white: float
    no_data_values: tuple[float, ...]  # besides NaN and infinity
    has_no_data: bool  # whether some pixel has no valid band
    has_alpha: bool


def count_pixels(width: int, height: int, band_count: int) -> int:
    """Return the size of a frame for limits and memory budgets, in which four bands make one pixel."""
    return width * height * math.ceil(band_count / 4)


def check_frame_size(width: int, height: int, band_count: int = 1) -> None:
    if count_pixels(width, height, band_count) > MAX_PIXELS or max(width, height) > MAX_EDGE_LENGTH:
        raise UnreadableImageError(TOO_LARGE)


def check_file_size(size: int, max_megabytes: int) -> None:
    if size > max_megabytes * MEBIBYTE:
        raise UnreadableImageError(f"over the limit of {max_megabytes:,} MB (images.max_file_megabytes)")


def _compute_display_scale(samples: Samples, tags: Tags) -> DisplayScale:
    """Find the no-data values of `samples`, and the black and white levels of the remaining values."""
    bands = _select_displayed_bands(samples, tags.has_alpha)
    declared_values = () if tags.no_data is None else (tags.no_data,)
    no_data_values = declared_values + _detect_sentinels(bands, declared_values)
    is_valid = _find_valid_samples(bands, no_data_values)
    black, white = _choose_levels(*_get_range(bands, is_valid), is_float=samples.dtype.kind == "f")
    return DisplayScale(
        black=black,
        white=white,
        no_data_values=no_data_values,
        has_no_data=is_valid is not None and not is_valid.any(axis=2).all(),
        has_alpha=tags.has_alpha,
    )


def _convert_to_8_bit(samples: Samples, scale: DisplayScale) -> Image.Image:
    """Return an L, LA, RGB or RGBA image. No-data pixels are transparent black.

    Two bands get their mean as a third. More than three are averaged in three consecutive groups.
    """
    bands = _select_displayed_bands(samples, scale.has_alpha)
    is_valid = _find_valid_samples(bands, scale.no_data_values)
    with np.errstate(all="ignore"):
        levels = (bands.astype(np.float64) - scale.black) * (255 / (scale.white - scale.black))
        if is_valid is not None:
            levels[~is_valid] = 0
        if bands.shape[2] == 2:
            levels = np.dstack([levels, levels.mean(axis=2)])
        elif bands.shape[2] > 3:
            levels = np.dstack([group.mean(axis=2) for group in np.array_split(levels, 3, axis=2)])
        if scale.has_alpha or scale.has_no_data:
            alpha = np.full(samples.shape[:2], 255.0)
            if scale.has_alpha:
                max_alpha = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
                alpha *= samples[..., -1] / max_alpha
            if is_valid is not None:
                alpha *= is_valid.any(axis=2)
            levels = np.dstack([levels, alpha])
    pixels = np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _select_displayed_bands(samples: Samples, has_alpha: bool) -> Samples:
    """Drop alpha, or the fourth of four bands, which is usually infrared."""
    return samples[..., :-1] if has_alpha or samples.shape[2] == 4 else samples


def _find_valid_samples(bands: Samples, no_data_values: tuple[float, ...]) -> NDArray[np.bool_] | None:
    """Return None where every sample is valid by its type."""
    is_valid = np.isfinite(bands) if bands.dtype.kind == "f" else None
    for value in no_data_values:
        with np.errstate(over="ignore"):  # the comparison is made in the precision of the samples
            is_valid = bands != value if is_valid is None else is_valid & (bands != value)
    return is_valid


def _get_range(bands: Samples, is_valid: NDArray[np.bool_] | None) -> tuple[float, float]:
    """Return the minimum and maximum of the valid samples, or zeros if there is none."""
    values = bands if is_valid is None or is_valid.all() else bands[is_valid]
    return (float(values.min()), float(values.max())) if values.size else (0, 0)


def _detect_sentinels(bands: Samples, declared_values: tuple[float, ...]) -> tuple[float, ...]:
    """Return the conventional no-data values whose distance from the other samples exceeds their range."""
    extremes = _get_range(bands, _find_valid_samples(bands, declared_values))
    candidates = tuple(
        value for value in extremes if value in _SENTINELS or abs(value) >= _MIN_EXTREME_SENTINEL
    )
    if not candidates:
        return ()
    low, high = _get_range(bands, _find_valid_samples(bands, declared_values + candidates))
    return tuple(value for value in candidates if 0 < high - low < max(low - value, value - high))


def _choose_levels(low: float, high: float, *, is_float: bool) -> tuple[float, float]:
    """Return the values to display as black and as white, for samples from `low` to `high`."""
    white_levels = (1, *_WHITE_LEVELS) if is_float else _WHITE_LEVELS
    white = next((level for level in white_levels if high <= level), None)
    if high <= low:
        return 0, white or high
    # Thermal, depth and CT data use a narrow range, which would have no contrast on a fixed scale.
    if white is None or low < 0 or (white != 255 and high - low < _MIN_RANGE_FRACTION * white):
        return low, high
    return 0, white


def as_raster(samples: NDArray[Any]) -> Raster:
    return Image.fromarray(samples) if samples.dtype == np.uint8 else np.atleast_3d(samples)


def flatten_raster(raster: Raster, tags: Tags, mode: Mode, factor: int) -> Layers:
    """Return the whole frame in `mode`, `factor` times smaller."""
    if isinstance(raster, np.ndarray) and _is_8_bit_rgb(raster, tags):
        if factor == 1:
            if mode == "L":
                raster = np.asarray(cv2.cvtColor(raster, cv2.COLOR_RGB2GRAY), np.uint8)
            return Layers({Background.WHITE: raster})
        raster = Image.fromarray(raster)
    scale = None if isinstance(raster, Image.Image) else _compute_display_scale(raster, tags)
    width, height = get_size(raster)
    # Each strip has its pixels on white and, unless it is opaque, on the other backgrounds.
    strips = []
    for top, bottom in _split_into_strips(height, width, multiple=factor):
        flattened = _flatten_image(_crop_rows(raster, scale, top, bottom), mode)
        strips.append(
            {
                background: np.asarray(image.reduce(factor) if factor > 1 else image)
                for background, image in flattened.items()
            }
        )
    by_background = {
        background: np.concatenate([strip.get(background, strip[Background.WHITE]) for strip in strips])
        for background in max(strips, key=len)
    }
    return Layers(by_background, has_no_data=scale is not None and scale.has_no_data)


def iter_canonical_strips(raster: Raster, tags: Tags) -> Iterator[NDArray[Any]]:
    """Yield every channel of the upright frame from top to bottom, in a form that no file format changes.

    8-bit grayscale and palette colors become RGBA. Colors under fully transparent pixels become zero,
    since lossless encoders do not keep them.
    """
    width, height = get_size(raster)
    column_count, row_count = get_oriented_size(width, height, tags.orientation)
    row_ranges = _split_into_strips(row_count, column_count, multiple=1)
    if tags.orientation in _FLIPPED_VERTICALLY:
        row_ranges.reverse()
    for start, stop in row_ranges:
        if tags.orientation in _TRANSPOSED:
            left, top, right, bottom = start, 0, stop, height
        else:
            left, top, right, bottom = 0, start, width, stop
        strip = (
            raster.crop((left, top, right, bottom))
            if isinstance(raster, Image.Image)
            else raster[top:bottom, left:right]
        )
        yield apply_orientation(_normalize_strip(strip, tags.has_alpha), tags.orientation)


def apply_orientation(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return `samples` upright and C-contiguous, given their EXIF `orientation`."""
    if orientation in _TRANSPOSED:
        samples = samples.swapaxes(0, 1)
    if orientation in _FLIPPED_VERTICALLY:
        samples = samples[::-1]
    if orientation in _FLIPPED_HORIZONTALLY:
        samples = samples[:, ::-1]
    return np.ascontiguousarray(samples)


def get_oriented_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation in _TRANSPOSED else (width, height)


def get_size(raster: Raster) -> tuple[int, int]:
    return raster.size if isinstance(raster, Image.Image) else (raster.shape[1], raster.shape[0])


def _split_into_strips(row_count: int, column_count: int, *, multiple: int) -> list[tuple[int, int]]:
    """Return the start and stop rows of strips of about `_STRIP_PIXELS`, starting at a `multiple`."""
    step = max(1, _STRIP_PIXELS // (column_count * multiple)) * multiple
    return [(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def _is_8_bit_rgb(samples: Samples, tags: Tags) -> bool:
    return samples.dtype == np.uint8 and samples.shape[2] == 3 and tags.no_data is None


def _crop_rows(raster: Raster, scale: DisplayScale | None, top: int, bottom: int) -> Image.Image:
    """Return rows `top` to `bottom` as an 8-bit image. An array `raster` needs a `scale`."""
    if isinstance(raster, Image.Image):
        return raster if (top, bottom) == (0, raster.height) else raster.crop((0, top, raster.width, bottom))
    assert scale is not None
    return _convert_to_8_bit(raster[top:bottom], scale)


def _composite_on_color(image: Image.Image, color: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, color), image)


def _flatten_image(image: Image.Image, mode: Mode) -> dict[Background, Image.Image]:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            return {
                Background.WHITE: _composite_on_color(image, "white").convert(mode),
                Background.BLACK: _composite_on_color(image, "black").convert(mode),
                Background.STORED: image.convert(mode),
            }
    elif image.mode == "LAB":  # Pillow converts it to RGB only
        image = image.convert("RGB")
    return {Background.WHITE: image if image.mode == mode else image.convert(mode)}


def _normalize_strip(strip: Raster, has_alpha: bool) -> NDArray[Any]:
    gray_or_rgb_bands = (2, 4) if has_alpha else (1, 3)
    if isinstance(strip, np.ndarray) and strip.dtype == np.uint8 and strip.shape[2] in gray_or_rgb_bands:
        strip = Image.fromarray(strip[..., 0] if strip.shape[2] == 1 else strip)
    if isinstance(strip, Image.Image) and strip.mode != "CMYK":
        samples = np.array((strip.convert("RGB") if strip.mode == "LAB" else strip).convert("RGBA"))
        samples[samples[..., 3] == 0] = 0
        return samples
    # Formats differ in sample type and byte order, and NaN and zero have several bit patterns.
    with np.errstate(invalid="ignore"):
        samples = np.array(strip, "<f8")
        samples += 0.0  # converts -0.0 to 0.0
    samples[np.isnan(samples)] = np.nan
    if has_alpha:
        samples[samples[..., -1] == 0] = 0
    return samples


def choose_background(layers: Layers) -> Background:
    """Return white, unless the frame is invisible on it."""
    if len(layers.by_background) == 1 or layers.by_background[Background.WHITE].min() <= 255 - _MIN_CONTRAST:
        return Background.WHITE
    if is_invisible(layers):
        return Background.STORED  # some exporters write an alpha channel of zeros
    return Background.BLACK


def is_invisible(layers: Layers) -> bool:
    """Return whether every pixel is transparent or no-data."""
    return len(layers.by_background) > 1 and not get_opacity(layers).any()


def get_opacity(layers: Layers) -> NDArray[np.float32]:
    """Return values from 0 to 1 with shape (height, width), for a frame that is not opaque."""
    on_white, on_black = layers.by_background[Background.WHITE], layers.by_background[Background.BLACK]
    transparency = np.atleast_3d(cv2.subtract(on_white, on_black))[..., 0] / np.float32(255)
    return np.asarray(1 - transparency, np.float32)


def render_layers(layers: Layers, background: Background | None = None) -> NDArray[np.uint8]:
    """Return the frame on `background`, which defaults to `choose_background(layers)`."""
    if background is None or len(layers.by_background) == 1:
        return layers.by_background[choose_background(layers)]
    if background in layers.by_background:
        return layers.by_background[background]
    on_white, on_black = layers.by_background[Background.WHITE], layers.by_background[Background.BLACK]
    if background is Background.GRAY:
        return np.asarray(cv2.addWeighted(on_white, 0.5, on_black, 0.5, 0), np.uint8)
    colors = _fill_transparent_pixels(
        np.atleast_3d(on_black).astype(np.float32), get_opacity(layers)[..., np.newaxis]
    )
    return np.asarray(colors.clip(0, 255).round().astype(np.uint8).reshape(on_black.shape))


def _fill_transparent_pixels(premultiplied: NDArray[Any], opacity: NDArray[Any]) -> NDArray[np.float32]:
    """Fill each pixel from the next pyramid level, in proportion to its transparency (push-pull inpainting).

    `premultiplied` has shape (height, width, channel_count), and `opacity` (height, width, 1).
    """
    height, width = opacity.shape[:2]
    colors = premultiplied / np.maximum(opacity, 1e-6)
    if height == width == 1:
        return np.asarray(colors, np.float32)
    coarse = _fill_transparent_pixels(
        *(np.atleast_3d(cv2.pyrDown(layer)) for layer in (premultiplied, opacity))
    )
    fill = np.atleast_3d(cv2.pyrUp(coarse, dstsize=(width, height)))
    weights = np.minimum(1, _INPAINT_OPACITY_GAIN * opacity / max(float(opacity.max()), 1e-6))
    return np.asarray(weights * colors + (1 - weights) * fill, np.float32)
