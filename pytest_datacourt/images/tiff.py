"""Read TIFF files. This module is imported on the first TIFF file.

tifffile parses the pages and decodes grayscale and RGB samples of any depth, band count and compression.
Pillow decodes the pages that need a color conversion: bilevel, palette, CMYK, YCbCr and CIELAB.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from operator import add

import numpy as np
from msgspec.structs import replace
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFileError, TiffPage

from pytest_datacourt.images.exif import UPRIGHT, Tags, read_tags
from pytest_datacourt.images.raster import (
    MAX_FRAMES,
    TRUNCATED,
    Frame,
    ImageHeader,
    Samples,
    UnreadableImageError,
    as_raster,
    check_frame_size,
)

_GDAL_NODATA_TAG = 42113
_BIGTIFF_VERSIONS = (b"+\0", b"\0+")  # bytes 2 and 3 of the file, in both byte orders
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)  # any other is a band, such as infrared


def open_tiff(data: bytes) -> ImageHeader:
    pages = _read_pages(data)
    for page in pages:
        check_frame_size(page.imagewidth, page.imagelength, _count_bands(page))
        check_frame_size(page.tilewidth, page.tilelength, _count_bands(page))
        # Some codecs pad a short segment. Uncompressed data is checked as it is read.
        segment_ends = map(add, page.dataoffsets, page.databytecounts)
        if page.compression != COMPRESSION.NONE and max(segment_ends, default=0) > len(data):
            raise UnreadableImageError(TRUNCATED)
    return ImageHeader(
        format="TIFF",
        width=pages[0].imagewidth,
        height=pages[0].imagelength,
        frame_count=len(pages),
        band_count=_count_bands(pages[0]),
        iter_frames=lambda _: _iter_frames(data, pages),
    )


def _read_pages(data: bytes) -> list[TiffPage]:
    """Return the pages that are frames, without overviews and masks."""
    try:
        # For a ScanImage file, tifffile would infer the pages without reading their tags.
        tiff = TiffFile(BytesIO(data), is_scanimage=False)
        pages = [page.aspage() for page in islice(tiff.pages, MAX_FRAMES + 1)]
    except TiffFileError:
        raise UnreadableImageError("a truncated or damaged TIFF") from None
    # tifffile only logs a link to a page that lies beyond the end of the file.
    link_offset = tiff.pages.next_page_offset if pages else None
    if link_offset is None:
        raise UnreadableImageError(TRUNCATED)
    link = data[link_offset : link_offset + tiff.tiff.offsetsize]
    next_page_offset = int.from_bytes(link, "little" if tiff.byteorder == "<" else "big")
    if len(pages) <= MAX_FRAMES and next_page_offset >= len(data):
        raise UnreadableImageError(TRUNCATED)
    frame_pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
    return frame_pages or pages[:1]


def _count_bands(page: TiffPage) -> int:
    return page.samplesperpixel * page.imagedepth


def _iter_frames(data: bytes, pages: Sequence[TiffPage]) -> Iterator[Frame]:
    tags = replace(read_tags(lambda: _read_first_ifd(data)), no_data=_read_no_data(pages[0]))
    image = None
    for page in pages:
        if _needs_color_conversion(page):
            image = image or Image.open(BytesIO(data), formats=["TIFF"])
            image.seek(page.treeindex[0])
            image.load()
            yield Frame(
                image, replace(tags, orientation=UPRIGHT)
            )  # Pillow applies the orientation on loading
        else:
            yield _decode_page(page, tags)


def _needs_color_conversion(page: TiffPage) -> bool:
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB):
        # tifffile's JPEG decoder returns RGB.
        return not (page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG)
    return page.samplesperpixel == 1 and page.bitspersample < 8


def _decode_page(page: TiffPage, tags: Tags) -> Frame:
    # The axes are planes, depth, height, width and interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1)
    samples: Samples = np.moveaxis(planes, (0, 1), (2, 3)).reshape(page.imagelength, page.imagewidth, -1)
    if samples.dtype.kind == "c":  # complex
        samples = np.concatenate([samples.real, samples.imag], axis=2)
    elif samples.dtype.kind == "b":  # boolean
        samples = samples * np.uint8(255)
    has_alpha = samples.shape[2] in (2, 4) and any(kind in _ALPHA_TYPES for kind in page.extrasamples)
    if page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
        samples[..., 0] = 2**page.bitspersample - 1 - samples[..., 0]
    if samples.dtype == np.uint8 and tags.no_data is None and (has_alpha or samples.shape[2] in (1, 3)):
        if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and samples.shape[2] == 4:
            size = page.imagewidth, page.imagelength
            # Pillow's mode RGBa has premultiplied alpha.
            return Frame(Image.frombytes("RGBa", size, samples.tobytes()).convert("RGBA"), tags)
        return Frame(as_raster(samples[..., 0] if samples.shape[2] == 1 else samples), tags)
    return Frame(samples, replace(tags, has_alpha=has_alpha))


def _read_no_data(page: TiffPage) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(_GDAL_NODATA_TAG))
    return None


def _read_first_ifd(data: bytes) -> Image.Exif:
    """Return the tags in the first image file directory (IFD)."""
    ifd = Image.Exif()
    if data[2:4] in _BIGTIFF_VERSIONS:
        is_little_endian = data.startswith(b"II")
        ifd.bigtiff = True
        ifd.endian = "<" if is_little_endian else ">"
        ifd_offset = int.from_bytes(data[8:16], "little" if is_little_endian else "big")
        ifd.load_from_fp(BytesIO(data), ifd_offset)
    else:
        ifd.load(data)
    return ifd
