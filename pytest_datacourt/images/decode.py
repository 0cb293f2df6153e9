"""Decode any image file to one normal form: upright 8-bit RGB without transparency.

Call these functions inside `use_decoder_settings()`, from any thread. An invalid file raises
`UnreadableImageError`.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from itertools import islice

import cv2
import numpy as np
import PIL
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image, ImageFile, PngImagePlugin

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.images.exif import Tags
from pytest_datacourt.images.formats import read_header
from pytest_datacourt.images.model import ImageInfo, Pixels
from pytest_datacourt.images.raster import (
    MAX_PIXELS,
    MEBIBYTE,
    TRUNCATED,
    UNDECODABLE,
    Background,
    Frame,
    ImageHeader,
    Layers,
    Mode,
    UnreadableImageError,
    apply_orientation,
    count_pixels,
    flatten_raster,
    get_oriented_size,
    get_size,
    is_invisible,
    iter_canonical_strips,
    render_layers,
)

VERSION = "decode-v3"
# Part of every cache key that depends on pixels: another release of either library may round differently.
DECODER = f"{VERSION} (Pillow {PIL.__version__}, OpenCV {cv2.__version__})"

# The working size, in pixels. The long edge is reduced to about _TARGET_LONG_EDGE, or less far if the short
# edge would fall below _MIN_SHORT_EDGE, but at least to _MAX_LONG_EDGE.
_MIN_SHORT_EDGE = 224
_TARGET_LONG_EDGE = 512
_MAX_LONG_EDGE = 2048
_MAX_RESIZE_SCALE = 0.8  # a smaller reduction costs more time than it saves later
# Reduction by an integer factor is fast but rounds the size up, so this factor is left to cv2.resize.
_FINAL_RESIZE_FACTOR = 4
_MAX_JPEG_FACTOR = 8  # libjpeg reduces by 1, 2, 4 or 8 while decoding
_MAX_BLANK_RANGE = 2  # gray levels
_MAX_ERROR_LENGTH = 100  # characters of a decoder's message

_PILLOW_SETTINGS = (
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    (Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2),  # Pillow raises at twice this value
    (PngImagePlugin, "MAX_TEXT_CHUNK", 16 * MEBIBYTE),  # editors write more than the default 1 MiB of XMP
    (PngImagePlugin, "MAX_TEXT_MEMORY", 64 * MEBIBYTE),
)
_PILLOW_BLOCK_SIZE = 64 * MEBIBYTE
_OPENCV_LOG_LEVEL_SILENT = 0

_settings_lock = threading.Lock()
_settings_user_count = 0
_settings_cleanup = ExitStack()

# Threads block while this many pixels are being decoded, so that peak memory does not grow with their count.
_PIXEL_BUDGET = 200_000_000
_budget_condition = threading.Condition()
_reserved_pixel_count = 0


class DecodedImage(Struct, frozen=True):
    pixels: Pixels
    info: ImageInfo


class ReducedFrame(Struct, frozen=True, kw_only=True):
    index: int
    size: tuple[int, int]  # width and height of the upright frame at full size
    layers: Layers  # upright
    tags: Tags

    @property
    def is_blank(self) -> bool:
        pixels = np.atleast_3d(render_layers(self.layers))
        return bool(np.ptp(pixels, axis=(0, 1)).max() <= _MAX_BLANK_RANGE)


@contextmanager
def use_decoder_settings() -> Iterator[None]:
    """Override the process-wide settings of the imaging libraries, and restore them on exit.

    Decoding then does not depend on what the host process has configured. Uses may nest and overlap across
    threads: the first to enter applies the settings and the last to exit restores them.
    """
    global _settings_user_count
    with _settings_lock:
        if not _settings_user_count:
            _apply_decoder_settings(_settings_cleanup)
        _settings_user_count += 1
    try:
        yield
    finally:
        with _settings_lock:
            _settings_user_count -= 1
            if not _settings_user_count:
                _settings_cleanup.close()


def _apply_decoder_settings(cleanup: ExitStack) -> None:
    for module, name, value in _PILLOW_SETTINGS:
        cleanup.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    # Blocks of the default size stay in the malloc arena of the thread that freed them, so each worker would
    # retain the memory of a large image. Blocks of this size are returned to the operating system.
    pillow_core = Image.core  # type: ignore[attr-defined]
    cleanup.callback(pillow_core.set_block_size, pillow_core.get_block_size())
    pillow_core.set_block_size(_PILLOW_BLOCK_SIZE)

    cleanup.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"(PIL|pillow_heif|pydicom|tifffile)\b")

    # tifffile logs each corrupt tag, which would reach stderr where no handler is configured.
    logger = logging.getLogger("tifffile")
    cleanup.callback(setattr, logger, "disabled", logger.disabled)
    logger.disabled = True

    # Work is parallelized over images, so OpenCV's thread pool would only oversubscribe the CPUs.
    cleanup.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(1)

    opencv_logging = getattr(cv2.utils, "logging", cv2)  # OpenCV 4 has these functions at its top level
    cleanup.callback(opencv_logging.setLogLevel, opencv_logging.getLogLevel())
    opencv_logging.setLogLevel(_OPENCV_LOG_LEVEL_SILENT)


def decode_image(data: bytes, digest: str | None = None) -> DecodedImage:
    """Return the first non-blank frame at working size, and the file's metadata.

    Every frame is decoded, so that a corrupt one makes the file unreadable. `digest` is the SHA-256 of
    `data`, if it is known.
    """
    with open_image(data) as header:
        frames = header.iter_frames(_get_decoder_factor(header, None))
        frame = _select_displayed_frame(header, frames, "RGB", None)
        for _ in frames:
            pass
    info = ImageInfo(
        sha256=digest or sha256(data).hexdigest(),
        width=frame.size[0],
        height=frame.size[1],
        format=header.format,
        file_size=len(data),
        frame_count=header.frame_count,
        has_transparency=len(frame.layers.by_background) > 1,
        camera=frame.tags.camera,
        taken_at=frame.tags.taken_at,
        position=frame.tags.position,
        patient=frame.tags.patient,
        patient_issuer=frame.tags.patient_issuer,
    )
    return DecodedImage(render_layers(frame.layers), info)


def iter_frames(data: bytes) -> Iterator[ReducedFrame]:
    """Yield every frame in RGB at working size. Exhaust the iterator: it holds part of the pixel budget."""
    with open_image(data) as header:
        for index, frame in enumerate(header.iter_frames(_get_decoder_factor(header, None))):
            yield _reduce_frame(header, index, frame, "RGB", None)


def decode_gray(
    data: bytes, long_edge: int, frame_index: int | None = None, background: Background | None = None
) -> NDArray[np.uint8]:
    """Return a frame in grayscale, at most `long_edge` pixels long. The defaults are as in `decode_image`."""
    return render_layers(_decode_frame(data, "L", long_edge, frame_index).layers, background)


def decode_rgb(data: bytes, long_edge: int) -> Pixels:
    """Return the first non-blank frame in RGB, at most `long_edge` pixels long."""
    return render_layers(_decode_frame(data, "RGB", long_edge, None).layers)


def hash_pixels(data: bytes) -> str:
    """Return a SHA-256 of the size and every channel of every upright frame, at full size and depth.

    For a file with no visible pixel, return the hash of its bytes, so that it matches no other file.
    """
    digest, has_visible_pixels = sha256(), False
    with open_image(data) as header:
        for frame in header.iter_frames(1):
            digest.update(repr(get_oriented_size(*get_size(frame.raster), frame.tags.orientation)).encode())
            for strip in iter_canonical_strips(frame.raster, frame.tags):
                digest.update(strip.data)
            if not has_visible_pixels:
                has_visible_pixels = not is_invisible(flatten_raster(frame.raster, frame.tags, "L", 1))
    return (digest if has_visible_pixels else sha256(data)).hexdigest()


@contextmanager
def open_image(data: bytes) -> Iterator[ImageHeader]:
    """Read the header of `data`. A decoder error inside the block becomes `UnreadableImageError`."""
    try:
        header = read_header(data)
        with _reserve_pixels(count_pixels(header.width, header.height, header.band_count)):
            yield header
    except (UnreadableImageError, DatacourtError):
        raise
    except Exception as error:  # decoders have no common error type
        # Running out of memory is not a property of the file, and must not be cached as one.
        if _is_out_of_memory(error):
            raise DatacourtError(
                f"ran out of memory decoding an image file of {len(data):,} bytes. "
                "Use a machine with more memory, or fewer workers."
            ) from error
        # Object addresses are removed, so that the reason is the same in every run.
        detail = re.sub(r" at 0x\w+", "", str(error)).strip().partition("\n")[0][:_MAX_ERROR_LENGTH]
        if "truncated" in detail.casefold():
            raise UnreadableImageError(TRUNCATED) from error
        raise UnreadableImageError(f"{UNDECODABLE}: {detail or type(error).__name__}") from error


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, cv2.error):
        return error.code == cv2.Error.StsNoMem
    return isinstance(error, MemoryError)


@contextmanager
def _reserve_pixels(pixel_count: int) -> Iterator[None]:
    """Block until `pixel_count` fits in the budget. An image over the budget is decoded alone."""
    global _reserved_pixel_count
    with _budget_condition:
        _budget_condition.wait_for(
            lambda: not _reserved_pixel_count or _reserved_pixel_count + pixel_count <= _PIXEL_BUDGET
        )
        _reserved_pixel_count += pixel_count
    try:
        yield
    finally:
        with _budget_condition:
            _reserved_pixel_count -= pixel_count
            _budget_condition.notify_all()


def _decode_frame(data: bytes, mode: Mode, long_edge: int, index: int | None) -> ReducedFrame:
    with open_image(data) as header:
        frames = header.iter_frames(_get_decoder_factor(header, long_edge))
        if index is None:
            return _select_displayed_frame(header, frames, mode, long_edge)
        return _reduce_frame(header, index, next(islice(frames, index, None)), mode, long_edge)


def _select_displayed_frame(
    header: ImageHeader, frames: Iterator[Frame], mode: Mode, long_edge: int | None
) -> ReducedFrame:
    """Return the first frame that is not blank, or else the first frame."""
    reduced = (_reduce_frame(header, index, frame, mode, long_edge) for index, frame in enumerate(frames))
    first = next(reduced)
    if header.frame_count == 1 or not first.is_blank:
        return first
    return next((frame for frame in reduced if not frame.is_blank), first)


def _get_min_scale(size: tuple[int, int], long_edge: int | None) -> float:
    """Return the smallest scale that keeps `long_edge`, or the working size if that is None."""
    if long_edge:
        return long_edge / max(size)
    return min(_MIN_SHORT_EDGE / min(size), _MAX_LONG_EDGE / max(size))


def _get_max_factor(size: tuple[int, int], long_edge: int | None) -> int:
    """Return the largest integer reduction factor that `_get_min_scale` allows."""
    return max(1, min(int(1 / _get_min_scale(size, long_edge)), *size))


def _get_decoder_factor(header: ImageHeader, long_edge: int | None) -> int:
    """Return the factor by which the decoder itself reduces the frame."""
    if header.format != "JPEG":
        return 1
    max_factor = _get_max_factor((header.width, header.height), long_edge)
    largest_power_of_two = 1 << (max_factor.bit_length() - 1)
    return min(_MAX_JPEG_FACTOR, largest_power_of_two)


def _reduce_frame(
    header: ImageHeader, index: int, frame: Frame, mode: Mode, long_edge: int | None
) -> ReducedFrame:
    """Reduce `frame` to `long_edge`, or to the working size if that is None, and make it upright."""
    size = (header.width, header.height) if header.format == "JPEG" else get_size(frame.raster)
    remaining_factor = _get_max_factor(size, long_edge) // _get_decoder_factor(header, long_edge)
    layers = flatten_raster(frame.raster, frame.tags, mode, max(1, remaining_factor // _FINAL_RESIZE_FACTOR))
    if long_edge is None:
        long_edge = max(round(_get_min_scale(size, None) * max(size)), _TARGET_LONG_EDGE)
        current_long_edge = max(layers.by_background[Background.WHITE].shape[:2])
        if long_edge >= _MAX_RESIZE_SCALE * current_long_edge:
            long_edge = current_long_edge
    by_background = {
        background: apply_orientation(_resize_to_fit(pixels, long_edge), frame.tags.orientation)
        for background, pixels in layers.by_background.items()
    }
    return ReducedFrame(
        index=index,
        size=get_oriented_size(*size, frame.tags.orientation),
        layers=Layers(by_background, layers.has_no_data),
        tags=frame.tags,
    )


def _resize_to_fit(pixels: NDArray[np.uint8], long_edge: int) -> NDArray[np.uint8]:
    height, width = pixels.shape[:2]
    scale = long_edge / max(height, width)
    if scale >= 1:
        return pixels
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
