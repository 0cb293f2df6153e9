"""Decoding of each format to upright 8-bit RGB, pixel hashes and EXIF metadata."""

import struct
import zlib
from datetime import UTC, datetime
from io import BytesIO

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.ExifTags import GPS, IFD, Base

from pytest_datacourt.images import decode as decode_module
from pytest_datacourt.images import raster
from pytest_datacourt.images.decode import decode_gray, decode_image, hash_pixels, use_decoder_settings
from pytest_datacourt.images.raster import UnreadableImageError
from tests.datasets import draw_photo
from tests.images.samples import encode_image

PHOTO = draw_photo(1, (96, 64))
RGB = np.asarray(PHOTO)
GRAY = np.asarray(PHOTO.convert("L"))
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "HEIF"]


@pytest.fixture(autouse=True)
def _decoder_settings():
    with use_decoder_settings():
        yield


@pytest.fixture(scope="module")
def files():
    heif = BytesIO()
    pillow_heif.from_pillow(PHOTO).save(heif, quality=90)
    return {
        image_format: heif.getvalue() if image_format == "HEIF" else encode_image(PHOTO, image_format)
        for image_format in FORMATS
    }


def compute_mean_error(pixels, expected):
    assert pixels.dtype == np.uint8
    assert pixels.shape == np.shape(expected)
    return np.abs(pixels.astype(int) - expected).mean()


def encode_with_opencv(suffix, samples):
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


def make_exif(main_ifd=(), exif_ifd=(), gps_ifd=()):
    exif = Image.Exif()
    exif.update(main_ifd)
    exif.get_ifd(IFD.Exif).update(exif_ifd)
    exif.get_ifd(IFD.GPSInfo).update(gps_ifd)
    return exif


@pytest.mark.parametrize("image_format", FORMATS)
def test_each_format_decodes_to_the_source_pixels(files, image_format):
    decoded = decode_image(files[image_format])
    assert compute_mean_error(decoded.pixels, RGB) < 12
    assert (decoded.info.format, decoded.info.width, decoded.info.height) == (image_format, 96, 64)
    assert compute_mean_error(decode_gray(files[image_format], 500), GRAY) < 6


@pytest.mark.parametrize("image_format", FORMATS)
def test_truncated_file_is_unreadable(files, image_format):
    with pytest.raises(UnreadableImageError):
        decode_image(files[image_format][: len(files[image_format]) // 2])


@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4))
def test_corrupt_file_gives_an_image_or_a_short_reason(files, image_format, corruptions):
    data = bytearray(files[image_format])
    for offset, value in corruptions:
        data[offset] = value
    try:
        result = decode_image(bytes(data)).pixels.shape[2]
    except UnreadableImageError as error:
        result = str(error)
    assert result == 3 or (len(result) < 130 and " at 0x" not in result and "\n" not in result)


def test_heif_opener_is_not_registered(files):
    decode_image(files["HEIF"])
    assert "HEIF" not in Image.OPEN


def test_postscript_is_not_opened():
    with pytest.raises(UnreadableImageError, match="not an image in a supported format"):
        decode_image(encode_image(PHOTO, "EPS"))


def test_simplejpeg_and_pillow_give_equal_pixels(files):
    assert np.array_equal(decode_image(files["JPEG"]).pixels, decode_image(files["JPEG"] + b"\0").pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_exif_orientation_is_applied_once(image_format, orientation, monkeypatch):
    monkeypatch.setattr(raster, "_STRIP_PIXELS", 1000)
    data = encode_image(PHOTO, image_format, exif=make_exif({Base.Orientation: orientation}))
    with Image.open(BytesIO(data)) as image:
        expected = ImageOps.exif_transpose(image).convert("RGB")
    decoded = decode_image(data)
    assert compute_mean_error(decoded.pixels, expected) == 0
    assert (decoded.info.width, decoded.info.height) == ((64, 96) if orientation > 4 else (96, 64))
    assert hash_pixels(data) == hash_pixels(encode_image(expected, "BMP"))


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB", "L", "1", "P"])
def test_color_modes_convert_to_rgb(mode):
    image = PHOTO.convert(mode)
    data = encode_image(image, "TIFF")
    assert compute_mean_error(decode_image(data).pixels, image.convert("RGB")) < 1
    assert compute_mean_error(decode_gray(data, 96), image.convert("RGB").convert("L")) < 1


def test_cmyk_jpeg_keeps_its_colors():
    assert (
        compute_mean_error(decode_image(encode_image(PHOTO.convert("CMYK"), "JPEG", quality=95)).pixels, RGB)
        < 4
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_become_white(mode):
    image = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 4, 8))
    pixels = decode_image(encode_image(image.quantize() if mode == "P" else image.convert(mode))).pixels
    assert (pixels[:, :4] == 0).all()
    assert (pixels[:, 4:] == 255).all()


def test_transparent_16_bit_pixels_become_white():
    samples = np.zeros((2, 2, 4), np.uint16)
    samples[0, :, 3] = 65535
    assert decode_image(cv2.imencode(".png", samples)[1].tobytes()).pixels[:, 0, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("image_format", "expected_format"), [("MPO", "JPEG"), ("GIF",) * 2, ("PNG",) * 2, ("WEBP",) * 2]
)
def test_first_frame_of_a_multi_frame_file_is_returned(image_format, expected_format):
    decoded = decode_image(
        encode_image(PHOTO, image_format, save_all=True, append_images=[draw_photo(2, PHOTO.size)])
    )
    assert compute_mean_error(decoded.pixels, RGB) < 12
    assert decoded.info.format == expected_format


@pytest.mark.parametrize("source", [GRAY, RGB], ids=["gray", "color"])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [(suffix, np.uint16, white) for suffix in (".png", ".tif") for white in (255, 1023, 4095, 65535)]
    + [(".tif", np.float32, 1), (".tif", np.float32, 255), (".tif", np.float64, 1), (".tif", np.int16, 4095)],
)
def test_high_bit_depth_samples_match_their_8_bit_source(source, suffix, dtype, white):
    data = encode_with_opencv(suffix, (source * (white / 255)).astype(dtype))
    assert compute_mean_error(decode_image(data).pixels, Image.fromarray(source).convert("RGB")) < 2


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint16, 30_000), (np.int16, -1000), (np.float32, 1e6)])
def test_narrow_sample_range_is_contrast_stretched(dtype, offset):
    pixels = decode_image(encode_with_opencv(".tif", (GRAY + float(offset)).astype(dtype))).pixels
    assert compute_mean_error(pixels[..., 0], ImageOps.autocontrast(Image.fromarray(GRAY))) < 1


@pytest.mark.parametrize("fill", [np.nan, np.inf, -np.inf])
def test_non_finite_samples_do_not_affect_the_others(fill):
    samples = (GRAY / 255).astype(np.float32)
    samples[0] = fill
    assert (
        compute_mean_error(decode_image(encode_with_opencv(".tif", samples)).pixels[1:, :, 0], GRAY[1:]) == 0
    )
    assert np.ptp(decode_image(encode_with_opencv(".tif", np.full_like(samples, fill))).pixels) == 0


@pytest.mark.parametrize(
    ("size", "image_format", "expected"),
    [
        ((1, 1), "PNG", (1, 1)),
        ((1, 500), "PNG", (1, 500)),
        ((1, 8000), "JPEG", (1, 2048)),
        ((500, 333), "JPEG", (500, 333)),
        ((1024, 768), "JPEG", (512, 384)),
        ((1024, 768), "BMP", (512, 384)),
        ((4032, 3024), "JPEG", (504, 378)),
        ((3000, 2000), "BMP", (512, 341)),
        ((3000, 500), "BMP", (1344, 224)),
    ],
)
def test_working_size(size, image_format, expected):
    decoded = decode_image(encode_image(Image.new("L", size, 90), image_format))
    assert decoded.pixels.shape[1::-1] == expected
    assert (decoded.pixels == 90).all()
    assert (decoded.info.width, decoded.info.height) == size


@pytest.mark.parametrize("image_format", ["JPEG", "BMP"])
def test_decode_gray_reduces_to_long_edge(image_format):
    image = draw_photo(3, (800, 600))
    expected = image.convert("L").resize((80, 60), Image.Resampling.BOX)
    assert compute_mean_error(decode_gray(encode_image(image, image_format), 80), expected) < 3


@pytest.mark.parametrize("size", [(20_000, 15_001), (1, 1_000_001)])
def test_oversized_image_is_rejected_from_its_header(size):
    data = bytearray(encode_image(PHOTO))
    # Overwrite the width and height in the IHDR chunk, and its CRC.
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImageError, match="over the limit of 300 megapixels"):
        decode_image(bytes(data))


def test_image_above_the_pillow_default_limit_is_decoded(monkeypatch):
    monkeypatch.setattr(decode_module, "_PIXEL_BUDGET", 1000)
    info = decode_image(encode_image(Image.new("L", (16_320, 12_240)), "JPEG")).info
    assert info.width * info.height > 2 * 89_478_485


def test_pixel_hash_is_independent_of_the_format(files):
    lossless = [
        files["PNG"],
        files["BMP"],
        files["TIFF"],
        encode_image(PHOTO.convert("RGBA"), "WEBP", lossless=True),
    ]
    assert len({hash_pixels(data) for data in lossless}) == 1
    samples = GRAY.astype(np.uint16) * 200
    assert len({hash_pixels(encode_with_opencv(suffix, samples)) for suffix in (".png", ".tif", ".pgm")}) == 1


def test_pixel_hash_depends_on_the_shape():
    assert hash_pixels(encode_image(Image.new("L", (4, 9)))) != hash_pixels(
        encode_image(Image.new("L", (9, 4)))
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("source", [GRAY, RGB], ids=["gray", "color"])
def test_pixel_hash_depends_on_the_lowest_of_16_bits(suffix, source):
    samples = source.astype(np.uint16) << 8
    changed = samples.copy()
    changed[5, 5] += 1
    assert hash_pixels(encode_with_opencv(suffix, samples)) != hash_pixels(
        encode_with_opencv(suffix, changed)
    )


def test_exif_camera_time_and_position_are_parsed():
    exif = make_exif(
        {Base.Make: "Acme", Base.Model: "Z1\0\0", Base.DateTime: "2030:01:01 00:00:00"},
        {Base.DateTimeOriginal: "2021:03:04 05:06:07", Base.SubsecTimeOriginal: "025"},
        {
            GPS.GPSLatitudeRef: "S",
            GPS.GPSLatitude: (33.0, 30.0, 0.0),
            GPS.GPSLongitudeRef: "E",
            GPS.GPSLongitude: (151.0, 0.0, 36.0),
        },
    )
    info = decode_image(encode_image(PHOTO, "JPEG", exif=exif)).info
    assert info.camera == "Acme Z1"
    assert info.taken_at == datetime(2021, 3, 4, 5, 6, 7, 25_000, UTC).timestamp()
    assert (info.position.latitude, info.position.longitude) == pytest.approx((-33.5, 151.01))


@pytest.mark.parametrize(
    "exif",
    [
        make_exif({Base.DateTime: "2021:03:04 05:06:07", Base.Orientation: 0}),
        make_exif(exif_ifd={Base.DateTimeOriginal: "0000:00:00 00:00:00"}),
        make_exif(exif_ifd={Base.DateTimeOriginal: "2021:03:04"}),
        make_exif(gps_ifd={GPS.GPSLatitude: (0.0, 0.0, 0.0), GPS.GPSLongitude: (0.0, 0.0, 0.0)}),
        make_exif(gps_ifd={GPS.GPSLatitude: (95.0, 0.0, 0.0), GPS.GPSLongitude: (1.0, 0.0, 0.0)}),
        b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense",
    ],
)
def test_invalid_exif_tags_are_treated_as_absent(exif):
    info = decode_image(encode_image(PHOTO, "JPEG", exif=exif)).info
    assert (info.width, info.taken_at, info.position) == (96, None, None)


def test_every_real_format_decodes(real_data):
    paths = [path for path in (real_data / "formats").glob("*/*") if not path.name.startswith("LICENSE")]
    decoded = {path.name: decode_image(path.read_bytes()) for path in paths}
    assert len(decoded) == 197
    upright_images = [decoded[f"Landscape_{orientation}.jpg"].pixels for orientation in range(9)]
    assert max(compute_mean_error(pixels, upright_images[1]) for pixels in upright_images) < 5
    geotagged = decoded["DSCN0010.jpg"].info
    assert (geotagged.camera, round(geotagged.position.latitude, 3)) == ("NIKON COOLPIX P6000", 43.467)
    assert decoded["IMG_5195.HEIC"].info.taken_at is not None
