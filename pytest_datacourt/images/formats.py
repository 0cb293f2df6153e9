"""Detect the format of an image file from its content, and read it with the matching library."""

from collections.abc import Iterator
from functools import partial
from io import BytesIO
from math import prod

import cv2
import numpy as np
import simplejpeg
from msgspec.structs import replace
from PIL import Image, ImageFile, UnidentifiedImageError

from pytest_datacourt.errors import require_extra
from pytest_datacourt.images.exif import Tags, read_tags
from pytest_datacourt.images.raster import (
    TOO_LARGE,
    Frame,
    ImageHeader,
    Samples,
    UnreadableImageError,
    as_raster,
    check_frame_size,
)

LFS_POINTER = "a Git LFS pointer, not the image"

# A fixed list, since some other Pillow plugins start subprocesses. JPEG includes MPO, and PPM includes PGM.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "AVIF", "JPEG2000")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_DICOM_PREAMBLE_LENGTH = 128
_HEIF_BRAND_PREFIXES = (b"hei", b"hev", b"mif1", b"msf1")
_MAX_FTYP_LENGTH = 256  # bytes
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_APP1_MARKER = b"\xff\xe1"  # starts EXIF or XMP; entropy-coded data never contains these two bytes
_MAX_SIMPLEJPEG_PIXELS = 2**21
_BGRA_TO_RGBA = [2, 1, 0, 3]


def read_header(data: bytes) -> ImageHeader:
    """Parse the header of an image file. The file name plays no part in detecting the format."""
    if not data:
        raise UnreadableImageError("empty file")
    if data.startswith(b"version https://git-lfs"):
        raise UnreadableImageError(LFS_POINTER)
    if data.startswith(b"DICM", _DICOM_PREAMBLE_LENGTH):
        require_extra("dicom", "Reading DICOM files", "pydicom")
        from pytest_datacourt.images.dicom import open_dicom

        return open_dicom(data)
    if size := _read_ycbcr_jpeg_size(data):
        return ImageHeader(
            format="JPEG", width=size[0], height=size[1], iter_frames=partial(_iter_jpeg_frames, data, size)
        )
    if data.startswith(_TIFF_SIGNATURES):
        from pytest_datacourt.images.tiff import open_tiff

        return open_tiff(data)
    return _open_with_pillow(data)


def _read_ycbcr_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the width and height of a YCbCr JPEG, or None for any other file."""
    if not data.startswith(_JPEG_START_MARKER):
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a chroma subsampling that simplejpeg has no name for
        return None
    return (width, height) if color_space == "YCbCr" else None


def _iter_jpeg_frames(data: bytes, size: tuple[int, int], reduction_factor: int) -> Iterator[Frame]:
    if reduction_factor == 1 and prod(size) <= _MAX_SIMPLEJPEG_PIXELS:
        frame = _decode_with_simplejpeg(data)
        if frame is not None:
            return iter([frame])
    return _open_with_pillow(data).iter_frames(reduction_factor)


def _decode_with_simplejpeg(data: bytes) -> Frame | None:
    """Decode to the same pixels as Pillow, with the GIL released for almost the whole time.

    Return None on any error, so that Pillow either reports or tolerates it.
    """
    try:
        pixels = simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError):
        return None
    if _JPEG_APP1_MARKER not in data:
        return Frame(pixels, Tags())
    return Frame(pixels, read_tags(lambda: Image.open(BytesIO(data)).getexif()))


def _open_with_pillow(data: bytes) -> ImageHeader:
    try:
        image = _open_heif(data) if _is_heif(data) else Image.open(BytesIO(data), formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise UnreadableImageError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    # The additional images of an MPO file are previews, gain maps or depth maps of the first.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    return ImageHeader(
        format="JPEG" if image.format == "MPO" else str(image.format),
        width=image.width,
        height=image.height,
        frame_count=frame_count,
        iter_frames=partial(_iter_pillow_frames, image, data, frame_count),
    )


def _is_heif(data: bytes) -> bool:
    """Return whether `data` starts with an `ftyp` box that lists a HEIF brand and no AVIF brand."""
    # An ISO base media box is a 4-byte big-endian length, a 4-byte type, and its content.
    if data[4:8] != b"ftyp":
        return False
    brands = data[8 : min(int.from_bytes(data[:4]), _MAX_FTYP_LENGTH)]
    return b"avi" not in brands and any(prefix in brands for prefix in _HEIF_BRAND_PREFIXES)


def _open_heif(data: bytes) -> ImageFile.ImageFile:
    from pillow_heif import HeifImageFile

    # Constructed directly, so that no opener is registered in the host process.
    image: ImageFile.ImageFile = HeifImageFile(BytesIO(data))
    return image


def _iter_pillow_frames(
    image: ImageFile.ImageFile, data: bytes, frame_count: int, reduction_factor: int
) -> Iterator[Frame]:
    if reduction_factor > 1:
        image.draft(None, (image.width // reduction_factor, image.height // reduction_factor))
    # Pillow keeps 8 of the 16 bits of a color PNG. OpenCV keeps all, but reads the first frame only.
    needs_opencv = frame_count == 1 and _is_16_bit_color_png(image)
    for index in range(frame_count):
        if frame_count > 1:
            image.seek(index)
            check_frame_size(*image.size)
        image.load()
        tags = read_tags(image.getexif)  # after load(), since the tags of a PNG may follow its pixels
        samples = _decode_with_opencv(data) if needs_opencv else None
        if samples is not None:
            yield Frame(samples, replace(tags, has_alpha=samples.shape[2] == 4))
        elif image.mode.startswith(("I", "F")):  # 16-bit or 32-bit grayscale
            yield Frame(as_raster(np.asarray(image)), tags)
        else:
            yield Frame(image, tags)


def _is_16_bit_color_png(image: ImageFile.ImageFile) -> bool:
    """Call this before `image.load()`, which clears `image.tile`."""
    return image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args)


def _decode_with_opencv(data: bytes) -> Samples | None:
    """Return the samples at full bit depth in RGB or RGBA order, or None if OpenCV cannot decode them."""
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        return None
    if samples.ndim == 2:
        return samples[..., np.newaxis]
    return samples[..., _BGRA_TO_RGBA[: samples.shape[2]]]
