"""Similar images that must not be detected as duplicates."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from tests.checks.duplicates.helpers import (
    cluster_images,
    detect_duplicates,
    draw_document,
    get_cluster_members,
    save_images,
)
from tests.datasets import draw_photo


def draw_shape(seed, background):
    """Draw a star, an ellipse or a rectangle. Any two of one kind align perfectly."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (160, 160), background)
    draw = ImageDraw.Draw(image)
    color, radius = tuple(rng.integers(40, 216, 3).tolist()), rng.uniform(16, 40)
    box = (80 - radius, 85 - radius, 80 + radius, 75 + radius)
    if seed % 3 == 1:
        draw.ellipse(box, color)
    elif seed % 3 == 2:
        draw.rectangle(box, color)
    else:
        points = 80 + 80j + radius * np.tile([1, 0.5], 6) * np.exp(1j * np.arange(12) * np.pi / 6)
        draw.polygon([(point.real, point.imag) for point in points], color)
    return image


@pytest.mark.parametrize("background", ["black", "white"])
def test_shapes_on_a_uniform_background_match_only_their_duplicates(tmp_path, background):
    images = {f"{seed}.png": draw_shape(seed, background) for seed in range(200)}
    images |= {f"copy {seed}.png": draw_shape(seed, background).resize((120, 120)) for seed in range(3)}
    assert cluster_images(tmp_path, images) == [[f"{seed}.png", f"copy {seed}.png"] for seed in range(3)]


def test_translated_flat_shape_is_only_a_possible_duplicate(tmp_path):
    disk = draw_shape(1, "white")
    result = detect_duplicates(
        tmp_path,
        save_images(tmp_path, {"a.png": disk, "b.png": disk.rotate(0, translate=(20, 0), fillcolor="white")}),
    )
    assert not result.families
    assert [{link.row, link.source} for link in result.possible_copies] == [{0, 1}]


def test_distinct_solid_colors_do_not_match(tmp_path):
    images = {
        f"{color}.png": Image.new("RGB", (90, 70), color) for color in ("blue", "white", "black", "navy")
    }
    assert cluster_images(tmp_path, images) == []


def test_solid_color_in_two_formats_is_an_exact_duplicate(tmp_path):
    images = dict.fromkeys(("a.bmp", "a.png"), Image.new("RGB", (90, 70), "blue"))
    assert cluster_images(tmp_path, images) == [["a.bmp", "a.png"]]


def test_tiny_and_narrow_images_do_not_match(tmp_path):
    sizes = [(1, 1), (2, 2), (8, 8), (1, 500), (500, 1), (3, 200), (320, 240)]
    images = {
        f"{number} {seed}.png": draw_photo(10 * number + seed).resize(size)
        for number, size in enumerate(sizes)
        for seed in range(6)
    }
    assert cluster_images(tmp_path, images) == []


def test_common_bars_and_captions_do_not_cause_a_match(tmp_path):
    images = {f"{seed}.png": ImageOps.pad(draw_photo(seed, (300, 90)), (300, 300)) for seed in range(8)}
    for image in images.values():
        ImageDraw.Draw(image).text((20, 250), "Field survey, camera 2", fill="white", font_size=24)
    assert cluster_images(tmp_path, images) == []


def test_different_subjects_on_one_backdrop_do_not_match(tmp_path):
    images = {f"{seed}.png": draw_photo(0) for seed in range(1, 7)}
    for seed, image in enumerate(images.values(), 1):
        image.paste(draw_photo(seed, (110, 90)), (105, 75))
    assert cluster_images(tmp_path, images) == []


def test_forms_that_differ_in_one_number_do_not_match(tmp_path):
    images = {f"{number}.png": draw_document(0, note=number) for number in ("40817", "95263", "72954")}
    images["copy.jpg"] = draw_document(0, note="95263")
    assert cluster_images(tmp_path, images) == [["95263.png", "copy.jpg"]]


@pytest.mark.parametrize(
    "degraded",
    [
        draw_document(0, note="40817").filter(ImageFilter.GaussianBlur(4)),
        ImageOps.scale(draw_document(0, note="40817"), 0.2),
        draw_document(0),
    ],
    ids=["blurred", "tiny", "not filled in"],
)
def test_degraded_document_does_not_connect_two_forms(tmp_path, degraded):
    images = {
        "a.png": draw_document(0, note="40817"),
        "b.png": draw_document(0, note="95263"),
        "bridge.png": degraded,
    }
    assert not any({"a.png", "b.png"} <= set(cluster) for cluster in cluster_images(tmp_path, images))


@pytest.mark.parametrize("size", [(88, 110), (96, 120), (128, 160)])
def test_illegible_document_does_not_match_another_form(tmp_path, size):
    images = {"a.png": draw_document(0, note="40817"), "b.png": draw_document(0, note="40311")}
    images["small.png"] = images["a.png"].resize(size, Image.Resampling.LANCZOS)
    assert cluster_images(tmp_path, images) in ([], [["a.png", "small.png"]])


def test_small_added_mark_does_not_prevent_a_document_match(tmp_path):
    marked = draw_document(2)
    ImageDraw.Draw(marked).ellipse((420, 250, 425, 255), "black")
    assert cluster_images(tmp_path, {"a.png": draw_document(2), "b.png": marked}) == [["a.png", "b.png"]]


@pytest.mark.parametrize(("dataset", "expected"), [("receipts", [["235", "237"]]), ("digits", [])])
def test_similar_real_images_do_not_match(tmp_path, real_data, dataset, expected):
    files = sorted(file for file in (real_data / dataset).rglob("*") if file.suffix in {".jpg", ".png"})
    assert len(files) > 100
    assert (
        get_cluster_members(detect_duplicates(tmp_path, list(map(str, files))), [file.stem for file in files])
        == expected
    )
