"""Copies among files with several frames, several bands, transparency or no-data values."""

from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from pydicom.uid import JPEGExtended12Bit

from tests.checks.duplicates.helpers import draw_document
from tests.datasets import draw_photo
from tests.images.samples import encode_dicom, encode_image, make_dicom_dataset
from tests.pipeline.helpers import encode_photos, run_audit, write_dataset

SIZE = (128, 128)
BLANK = Image.new("L", SIZE)
GDAL_NODATA_TAG = 42113
STACK_FORMATS = ["TIFF", "DICOM", "GIF", "PNG", "WEBP"]


def find_leaks(train, test):
    """Return each leaking test file's partners and whether it is an exact copy."""
    write_dataset(train | encode_photos(2, first_seed=200), test)
    result = run_audit()
    assert result.report["unreadable"] == []
    assert result.status == (1 if result.report["leaks"] else 0), result.text
    return {leak["path"]: (leak["with"], leak["routes"] == ["exact"]) for leak in result.report["leaks"]}


def draw_frames(*seeds):
    return [draw_photo(seed, SIZE).convert("L") for seed in seeds]


def encode_stack(frames, file_format, **options):
    if file_format == "DICOM":
        dataset = make_dicom_dataset(np.stack(frames), "MONOCHROME2", 8)
        del dataset.PatientID
        return encode_dicom(dataset)
    options = {"lossless": True} | options
    return encode_image(frames[0], file_format, save_all=True, append_images=frames[1:], **options)


def encode_tiff(samples, no_data=None, **options):
    buffer = BytesIO()
    tags = [] if no_data is None else [(GDAL_NODATA_TAG, "s", 0, str(no_data))]
    if samples.ndim == 3:
        options = {"planarconfig": "contig", "photometric": "minisblack"} | options
    tifffile.imwrite(buffer, samples, extratags=tags, **options)
    return buffer.getvalue()


def draw_outline(seed, size=SIZE):
    """Return the mask of a jagged polygon."""
    angles = np.linspace(0, 2 * np.pi, 18, endpoint=False)
    radii = np.random.default_rng(seed).uniform(0.28, 0.49, 18) * size[0]
    mask = Image.new("L", size)
    points = zip(size[0] / 2 + radii * np.cos(angles), size[1] / 2 + radii * np.sin(angles), strict=True)
    ImageDraw.Draw(mask).polygon(list(points), fill=255)
    return mask


def draw_cutout(seed):
    cutout = draw_photo(seed, SIZE)
    cutout.putalpha(draw_outline(seed))
    return cutout


def draw_glyph(seed):
    glyph = Image.new("RGBA", SIZE, (255, 255, 255, 0))
    points = np.random.default_rng(seed).integers(8, 120, 18).tolist()
    ImageDraw.Draw(glyph).line(points, fill="white", width=7)
    return glyph


def draw_terrain(seed, cell_counts=(5, 12, 30)):
    """Return 192 x 192 elevations of about 1,000 to 1,300."""
    generator = np.random.default_rng(seed)
    octaves = (
        cv2.resize(generator.random((count, count)), (192, 192), interpolation=cv2.INTER_CUBIC) / count
        for count in cell_counts
    )
    return 1000 + 1000 * sum(octaves)


def flatten(image, color):
    return Image.alpha_composite(Image.new("RGBA", image.size, color), image).convert("RGB")


@pytest.mark.parametrize("file_format", STACK_FORMATS)
@pytest.mark.parametrize("first_frame", [BLANK, *draw_frames(99)], ids=["blank", "title"])
def test_common_first_frame_neither_makes_nor_hides_a_copy(file_format, first_frame):
    stacks = [[first_frame, *draw_frames(2 * index, 2 * index + 1)] for index in range(8)]
    train = {f"{index}.img": encode_stack(stacks[index], file_format) for index in range(6)}
    test = {f"{index}.img": encode_stack(stacks[index], file_format) for index in (6, 7)}
    test["reencoded.tif"] = encode_stack(stacks[4], "TIFF", compression="tiff_lzw")
    test["resized.webp"] = encode_stack(
        [frame.resize((96, 96)) for frame in stacks[5]], "WEBP", lossless=False
    )
    assert find_leaks(train, test) == {"reencoded.tif": (["4.img"], True), "resized.webp": (["5.img"], False)}


def test_long_title_and_its_still_do_not_join_sequences():
    (title,) = draw_frames(99)
    stacks = [encode_stack([*[title] * 10, *draw_frames(seed)], "TIFF") for seed in range(2)]
    assert find_leaks({"a.tif": stacks[0], "title.png": title}, {"b.tif": stacks[1]}) == {}


def test_trimmed_or_slightly_changed_sequence_is_an_inexact_copy():
    first, second = draw_frames(*range(6)), draw_frames(*range(6, 12))
    changed = second[-1].copy()
    changed.putpixel((5, 5), changed.getpixel((5, 5)) ^ 1)
    train = {"a.tif": encode_stack(first, "TIFF"), "b.tif": encode_stack(second, "TIFF")}
    test = {"c.tif": encode_stack(first[2:], "TIFF"), "d.tif": encode_stack([*second[:-1], changed], "TIFF")}
    assert find_leaks(train, test) == {"c.tif": (["a.tif"], False), "d.tif": (["b.tif"], False)}


def test_documents_with_one_cover_are_compared_by_their_other_pages():
    documents = [[draw_document(0), draw_document(1, note=note)] for note in ("PAID 4711", "VOID 9032")]
    train = {"a.tif": encode_stack(documents[0], "TIFF")}
    assert find_leaks(train, {"b.tif": encode_stack(documents[1], "TIFF")}) == {}


@pytest.mark.parametrize("file_format", STACK_FORMATS)
def test_damaged_last_frame_makes_the_file_unreadable(file_format):
    data = encode_stack(draw_frames(0, 1, 2), file_format)
    write_dataset({"cut.img": data[: len(data) * 3 // 5]}, {"b.png": draw_photo(5)})
    assert [entry["path"] for entry in run_audit().report["unreadable"]] == ["cut.img"]


def test_overviews_are_not_frames():
    samples, buffer = np.asarray(draw_frames(0)[0]), BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(samples, tile=(64, 64))
        writer.write(samples[::2, ::2], subfiletype=1)
    assert find_leaks({"a.tif": buffer.getvalue()}, {"b.png": Image.fromarray(samples)}) == {
        "b.png": (["a.tif"], True)
    }


@pytest.mark.parametrize("background", ["black", "white", "gray", None])
def test_flattened_cutouts_are_copies(background):
    cutouts = {f"{seed}.png": draw_cutout(seed) for seed in range(12)}
    test = {name: cutouts.pop(name) for name in list(cutouts)[8:]}
    for name, cutout in cutouts.items():
        flat = flatten(cutout, background) if background else cutout.convert("RGB")
        test[f"{name}.jpg"] = encode_image(flat, "JPEG", quality=90)
    assert find_leaks(cutouts, test) == {f"{name}.jpg": ([name], False) for name in cutouts}


def test_white_glyphs_differ_and_their_copies_are_found():
    train = {f"{seed}.png": draw_glyph(seed) for seed in range(8)}
    test = {f"{seed}.png": draw_glyph(seed) for seed in range(8, 12)}
    test["lossless.webp"] = encode_image(draw_glyph(0), "WEBP", lossless=True)
    test["flat.jpg"] = encode_image(flatten(draw_glyph(1), "black"), "JPEG", quality=90)
    test["resized.png"] = draw_glyph(2).resize((100, 100))
    assert find_leaks(train, test) == {
        "lossless.webp": (["0.png"], True),
        "flat.jpg": (["1.png"], False),
        "resized.png": (["2.png"], False),
    }


def test_colors_under_transparent_pixels_make_no_copy():
    left, right = draw_photo(0, SIZE), draw_photo(0, SIZE)
    for image, start in ((left, 0), (right, 64)):
        mask = Image.new("L", SIZE)
        mask.paste(255, (start, 0, start + 64, 128))
        image.putalpha(mask)
    assert find_leaks({"left.png": left}, {"right.png": right}) == {}


def test_alpha_channel_of_zeros_hides_no_copy():
    images = [draw_photo(seed, SIZE) for seed in (0, 1, 0)]
    for image in images:
        image.putalpha(0)
    test = {"b.png": images[1], "c.png": images[2].rotate(180)}
    assert find_leaks({"a.png": images[0]}, test) == {"c.png": (["a.png"], False)}


def draw_stripes():
    rows, columns = np.indices((192, 192))
    return ((rows + columns // 5) % 24 < 9) | ((columns - rows // 3) % 40 < 9)


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        (np.float32, -9999, -9999),
        (np.float32, -9999, None),
        (np.float32, np.nan, "nan"),
        (np.float32, np.finfo(np.float32).min, "-3.4028234663852886e+38"),
        (np.int16, -32768, -32768),
        (np.uint16, 0, 0),
        (np.uint16, 65535, 65535),
    ],
)
def test_no_data_neither_makes_nor_hides_a_copy(dtype, value, tag):
    is_missing = np.asarray(draw_outline(0, (192, 192))) == 0
    tiles = [np.where(is_missing, value, draw_terrain(seed)).astype(dtype) for seed in range(9)]
    train = {f"{index}.tif": encode_tiff(tiles[index], tag) for index in range(6)}
    test = {f"{index}.tif": encode_tiff(tiles[index], tag) for index in range(6, 9)}
    test["crop.tif"] = encode_tiff(tiles[0][10:170, 25:185], tag)
    test["compressed.tif"] = encode_tiff(tiles[1], tag, compression="zstd")
    assert find_leaks(train, test) == {"crop.tif": (["0.tif"], False), "compressed.tif": (["1.tif"], True)}


@pytest.mark.parametrize("marker", ["no-data", "alpha"])
def test_detailed_mask_over_smooth_data_makes_no_copy(marker):
    def encode_tile(seed):
        terrain = draw_terrain(seed, [4]).astype(np.float32)
        if marker == "no-data":
            return encode_tiff(np.where(draw_stripes(), -9999, terrain), -9999)
        gray = (80 + (terrain - 1000) / 5).astype(np.uint8)
        return encode_image(Image.fromarray(np.dstack([gray, np.uint8(255) * ~draw_stripes()])))

    train, test = ({f"{seed}.img": encode_tile(seed) for seed in seeds} for seeds in (range(6), range(6, 10)))
    assert find_leaks(train, test) == {}


def test_tiles_of_only_no_data_are_not_copies():
    empty = np.full(SIZE, -9999, np.float32)
    train, test = ({f"{name}.tif": encode_tiff(empty, -9999, description=name)} for name in "ab")
    assert find_leaks(train, test) == {}


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [
        (1, np.uint16, {"compression": "zstd"}),
        (1, np.uint16, {"compression": "lzma", "byteorder": ">", "bigtiff": True}),
        (2, np.uint16, {"compression": "lzw", "predictor": True}),
        (2, np.uint8, {"compression": "zlib"}),
        (3, np.uint16, {"planarconfig": "separate", "photometric": "rgb"}),
        (4, np.uint8, {"compression": "zstd"}),
        (4, np.float32, {"compression": "zlib", "predictor": True}),
        (13, np.uint16, {"compression": "lzma", "tile": (64, 64)}),
    ],
)
def test_every_band_of_a_tiff_is_decoded_and_compared(band_count, dtype, options):
    def draw_bands(seed):
        bands = np.dstack(draw_frames(*range(seed, seed + band_count))).astype(dtype)
        return (bands if dtype == np.uint8 else bands * 16).squeeze()

    original, other = draw_bands(0), draw_bands(20)
    changed = other.copy()
    changed.flat[-1] += 1
    is_planar = options.get("planarconfig") == "separate"
    test = {
        "same.tif": encode_tiff(np.moveaxis(original, 2, 0) if is_planar else original, **options),
        "changed.tif": encode_tiff(changed),
        "unrelated.tif": encode_tiff(draw_bands(40)),
    }
    assert find_leaks({"a.tif": encode_tiff(original), "b.tif": encode_tiff(other)}, test) == {
        "same.tif": (["a.tif"], True),
        "changed.tif": (["b.tif"], False),
    }


def test_dicom_file_is_decoded_once_its_plugin_is_installed(monkeypatch):
    dataset = make_dicom_dataset(np.asarray(draw_frames(0)[0]).astype(np.uint16) * 16, "MONOCHROME2", 12)
    dataset.file_meta.TransferSyntaxUID = JPEGExtended12Bit
    dataset.PixelData = encapsulate([dataset.PixelData])  # no real plugin can decode it
    write_dataset({"a.dcm": encode_dicom(dataset)}, {"b.png": draw_photo(1)})
    (unreadable,) = run_audit().report["unreadable"]
    assert "pydicom plugins; not installed: " in unreadable["reason"]

    Path("raw_plugin.py").write_text(
        "is_available = lambda uid: True\ndecode = lambda source, runner: source\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    decoder = get_decoder(JPEGExtended12Bit)
    decoder.add_plugin("raw", ("raw_plugin", "decode"))
    try:
        assert run_audit().report["unreadable"] == []
    finally:
        decoder.remove_plugin("raw")
