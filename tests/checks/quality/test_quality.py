import csv
from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from pytest_datacourt.checks.quality.detect import assess_quality
from pytest_datacourt.checks.quality.model import QualitySettings
from pytest_datacourt.images.attributes import ATTRIBUTES, compute_capture_vectors
from tests.checks.datasets import create_dataset, load_dataset
from tests.datasets import draw_photo

DEFAULT_SETTINGS = QualitySettings()


@cache
def get_normal_images():
    return tuple(draw_photo(seed) for seed in range(30))


def run_quality_check(dataset, settings=DEFAULT_SETTINGS):
    return assess_quality(dataset.manifest, dataset.inventory, dataset.attributes, settings)


def group_issues_by_row(quality):
    issues_by_row = {}
    for finding in quality.findings:
        issues_by_row.setdefault(finding.rows[0], set()).add(finding.issue)
    return issues_by_row


def blur_image(image, radius):
    return image.filter(ImageFilter.GaussianBlur(radius))


def dim_image(image, factor):
    return ImageEnhance.Brightness(image).enhance(factor)


def make_blank_image(intensity, noise, seed=0, size=(320, 240)):
    intensities = np.random.default_rng(seed).normal(intensity, noise, size[::-1])
    return Image.fromarray(intensities.clip(0, 255).astype(np.uint8))


def draw_object(background, color):
    image = Image.new("RGB", (320, 240), background)
    ImageDraw.Draw(image).ellipse((140, 100, 180, 140), fill=color)
    return image


def test_only_the_blurred_image_is_flagged(tmp_path):
    large = draw_photo(41, (1000, 750)).resize((4000, 3000), Image.Resampling.NEAREST)
    sharp = [draw_photo(40, (512, 384)), large, draw_object("gray", "navy")]
    quality = run_quality_check(
        create_dataset(tmp_path, [blur_image(draw_photo(42), 3), *sharp, *get_normal_images()])
    )
    assert group_issues_by_row(quality) == {0: {"blur"}}
    assert quality.severity == (1.0,) + (0.0,) * 33
    assert quality.findings[0].z < -3


@pytest.mark.parametrize(
    "kernel", [np.ones((1, 25)), np.ones((25, 1)), np.eye(25)], ids=["horizontal", "vertical", "diagonal"]
)
def test_motion_blur_is_flagged(tmp_path, kernel):
    motion_blurred = Image.fromarray(cv2.filter2D(np.asarray(draw_photo(40)), -1, kernel / kernel.sum()))
    assert group_issues_by_row(
        run_quality_check(create_dataset(tmp_path, [motion_blurred, *get_normal_images()]))
    ) == {0: {"blur"}}


def test_defect_gets_only_its_primary_finding(tmp_path):
    defects = {
        "dark": dim_image(draw_photo(40), 0.2),
        "bright": draw_photo(41).point(lambda intensity: 215 + intensity * 0.15),
        "low_contrast": ImageEnhance.Contrast(draw_photo(42)).enhance(0.12),
        "near_empty": make_blank_image(128, noise=1.5),
        "odd_aspect": draw_photo(43, (1500, 240)),
    }
    issues_by_row = group_issues_by_row(
        run_quality_check(create_dataset(tmp_path, [*defects.values(), *get_normal_images()]))
    )
    assert issues_by_row == {row: {issue} for row, issue in enumerate(defects)}


def test_darkness_is_severe_only_without_highlights(tmp_path):
    quality = run_quality_check(
        create_dataset(
            tmp_path, [dim_image(draw_photo(40), 0.15), dim_image(draw_photo(41), 0.08), *get_normal_images()]
        )
    )
    assert [(finding.issue, finding.level) for finding in quality.findings] == [
        ("dark", "medium"),
        ("dark", "high"),
    ]


def test_blurred_thumbnail_is_flagged_among_thumbnails(tmp_path):
    thumbnails = [draw_photo(seed, (96, 96)).resize((32, 32)) for seed in range(20)]
    assert group_issues_by_row(
        run_quality_check(create_dataset(tmp_path, [blur_image(thumbnails[0], 2), *thumbnails]))
    ) == {0: {"blur"}}


def test_saturated_colors_plain_backgrounds_and_portraits_are_not_flagged(tmp_path):
    tinted = [ImageOps.colorize(draw_photo(40).convert("L"), "black", color) for color in ("blue", "red")]
    others = [draw_object("black", "white"), draw_object("white", "black"), draw_photo(41, (180, 320))]
    assert (
        run_quality_check(create_dataset(tmp_path, [*tinted, *others, *get_normal_images()])).findings == ()
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: dim_image(image.convert("L"), 0.15),
        lambda image: blur_image(image, 3),
        lambda image: image.resize((28, 28)),
        lambda image: image.resize((640, 64)),
    ],
    ids=["low-light grayscale", "soft", "tiny", "wide"],
)
def test_property_of_all_images_is_not_flagged(tmp_path, transform):
    assert (
        run_quality_check(
            create_dataset(tmp_path, [transform(image) for image in get_normal_images()])
        ).findings
        == ()
    )


def test_solid_colors_are_near_empty_below_min_images(tmp_path):
    solids = [Image.new("RGB", (64, 64), color) for color in ("blue", "white")]
    quality = run_quality_check(create_dataset(tmp_path, solids, path=["a.png", "b.png"]))
    assert group_issues_by_row(quality) == {0: {"near_empty"}, 1: {"near_empty"}}
    assert not quality.compared


def test_tiny_images_among_normal_ones_are_low_resolution(tmp_path):
    images = [
        *(draw_photo(40).resize(size) for size in [(1, 1), (8, 8), (1, 500)]),
        *get_normal_images()[:10],
    ]
    issues_by_row = group_issues_by_row(
        run_quality_check(create_dataset(tmp_path, images, path=[f"{row}.png" for row in range(13)]))
    )
    assert issues_by_row.keys() == {0, 1, 2}
    assert all("low_resolution" in row_issues for row_issues in issues_by_row.values())


def test_extension_is_wrong_only_if_it_names_another_format(tmp_path):
    paths = ["pair.jpg", "png.JPG", "png.png", "png.dat"]
    draw_photo(0).save(tmp_path / paths[0], "MPO", save_all=True, append_images=[draw_photo(1)])
    for path in paths[1:]:
        draw_photo(2).save(tmp_path / path, "PNG")
    quality = run_quality_check(create_dataset(tmp_path, [None] * 4, path=paths))
    assert group_issues_by_row(quality) == {1: {"wrong_extension"}}
    assert quality.severity == (0, 0.3, 0, 0)


def test_unreadable_row_has_no_finding(tmp_path):
    assert group_issues_by_row(
        run_quality_check(create_dataset(tmp_path / "one", [None, make_blank_image(0, 0)]))
    ) == {1: {"near_empty"}}


def test_z_score_threshold_is_configurable(tmp_path):
    dataset = create_dataset(tmp_path, [dim_image(draw_photo(40), 0.2), *get_normal_images()])
    assert "dark" not in group_issues_by_row(run_quality_check(dataset, QualitySettings(exposure_z=50))).get(
        0, ()
    )
    assert "dark" in group_issues_by_row(run_quality_check(dataset))[0]


@given(height=st.integers(1, 300), width=st.integers(1, 300), level_count=st.sampled_from([1, 3, 256]))
def test_attributes_are_finite_and_independent_of_the_batch(height, width, level_count):
    pixels = np.random.default_rng(0).integers(0, level_count, (height, width, 3), np.uint8)
    attributes = ATTRIBUTES.compute([pixels])
    assert all(np.isfinite(attributes[name]).all() for name in attributes.dtype.names)
    assert np.isfinite(compute_capture_vectors(attributes)).all()
    assert ATTRIBUTES.compute([np.asarray(get_normal_images()[0]), pixels])[1] == attributes[0]


@pytest.mark.parametrize("name", ["flowers", "trashnet"])
def test_defects_injected_into_real_photos_are_detected(real_data, tmp_path, name):
    with (real_data / name / "manifest.csv").open() as file:
        paths = [str(real_data / name / row["path"]) for row in csv.DictReader(file)]
    defects = {
        "blurred": lambda image, index: blur_image(image, (2, 3, 5, 10)[index % 4]),
        "dark": lambda image, index: dim_image(image, (0.05, 0.15, 0.25, 0.35)[index % 4]),
        "blank": lambda image, index: make_blank_image(index * 6, index % 4, index, image.size),
    }
    sources = np.random.default_rng(1).permutation(paths)[:120].reshape(3, 40)
    defective_images = [
        add_defect(Image.open(path).convert("RGB"), index)
        for add_defect, source_paths in zip(defects.values(), sources, strict=True)
        for index, path in enumerate(source_paths)
    ]
    names = [f"{row}.jpg" for row in range(120)]
    quality = run_quality_check(
        create_dataset(tmp_path, defective_images + [None] * len(paths), path=names + paths)
    )
    is_flagged = np.array(quality.severity) > 0
    recall, false_positive_rate = is_flagged[:120].reshape(3, 40).mean(axis=1), is_flagged[120:].mean()
    print(f"{name}: recall {dict(zip(defects, recall.tolist(), strict=True))}")
    print(f"{name}: false positive rate {false_positive_rate:.4f}")
    assert recall.min() >= 0.9
    assert false_positive_rate <= 0.01


def test_real_digits_have_no_findings(real_data):
    assert run_quality_check(load_dataset(real_data / "digits/manifest.csv")).findings == ()
