"""Edge cases of the duplicate and quality checks."""

from collections import defaultdict

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFilter, ImageOps

from pytest_datacourt import audit
from tests.datasets import draw_photo
from tests.images.samples import encode_dicom, encode_image, make_dicom_dataset
from tests.pipeline.helpers import SIZE, encode_jpeg, encode_photos, run_audit, write_dataset


def audit_among_photos(train, test=None, count=30):
    return audit(
        write_dataset(encode_photos(count - 4) | train, encode_photos(4, first_seed=count - 4) | (test or {}))
    )


def collect_issues(result):
    issues_by_path = defaultdict(set)
    for finding in result.quality.findings:
        issues_by_path[result.manifest.paths[finding.rows[0]]].add(finding.issue)
    return issues_by_path


def test_solid_colors_are_near_empty_and_not_duplicates():
    blue, white = (Image.new("RGB", SIZE, color) for color in ("blue", "white"))
    result = audit(write_dataset({"blue.png": blue}, {"white.png": white}))
    assert (result.metrics["duplicate_families"], result.metrics["leakage_eval_samples"]) == (0, 0)
    assert all("near_empty" in collect_issues(result)[name] for name in ("blue.png", "white.png"))


def test_blur_detection_is_independent_of_size_and_background():
    object_on_background = Image.new("RGB", (320, 240), "lightgray")
    ImageDraw.Draw(object_on_background).regular_polygon((160, 120, 50), 5, fill="darkred", outline="black")
    large = draw_photo(50, (1000, 750)).resize((4000, 3000), Image.Resampling.BICUBIC)
    edge_cases = {
        "large.jpg": encode_image(large, "JPEG"),
        "small.jpg": encode_image(large.resize((512, 384), Image.Resampling.LANCZOS, reducing_gap=2), "JPEG"),
        "object.png": object_on_background,
        "blurred.png": draw_photo(51).filter(ImageFilter.GaussianBlur(5)),
    }
    assert collect_issues(audit_among_photos(edge_cases)) == {"blurred.png": {"blur"}}


def test_saturated_colors_are_not_exposure_issues():
    gray = draw_photo(50, SIZE).convert("L")
    color_ranges = {"blue.png": ("#000060", "#2020ff"), "red.png": ("#600000", "#ff2020")}
    assert not collect_issues(
        audit_among_photos(
            {name: ImageOps.colorize(gray, *color_range) for name, color_range in color_ranges.items()}
        )
    )


def test_uniformly_dark_grayscale_dataset_has_no_quality_issue():
    dark_images = [
        (f"{seed}.png", draw_photo(seed, SIZE).convert("L").point(lambda level: level // 7))
        for seed in range(30)
    ]
    assert not collect_issues(audit(write_dataset(dict(dark_images[:24]), dict(dark_images[24:]))))


def test_mpo_file_is_compared_by_its_first_frame():
    first = draw_photo(50, SIZE)
    two_frames = encode_image(first, "MPO", save_all=True, append_images=[draw_photo(0, SIZE)])
    result = audit_among_photos({"first.png": first}, {"both.jpg": two_frames}, count=8)
    members = [{result.manifest.paths[row] for row in family.rows} for family in result.duplicates.families]
    assert members == [{"first.png", "both.jpg"}]
    assert (result.metrics["unreadable_fraction"], collect_issues(result)) == (0, {})


def test_tiny_images_are_readable_and_low_resolution():
    tiny = {
        f"{width}x{height}.png": draw_photo(height).resize((width, height))
        for width, height in [(1, 1), (8, 8), (1, 500)]
    }
    result = audit_among_photos(tiny)
    assert (result.metrics["unreadable_fraction"], result.metrics["duplicate_families"]) == (0, 0)
    assert {
        name for name, path_issues in collect_issues(result).items() if "low_resolution" in path_issues
    } == set(tiny)


def encode_in_many_formats(image):
    rotation_exif = Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise to display
    samples_16_bit = np.asarray(image.convert("L")).astype(np.uint16) * 257
    return {
        "16_bit.png": encode_image(Image.fromarray(samples_16_bit)),
        "float.tif": encode_image(Image.fromarray(samples_16_bit.astype(np.float32) / 65535), "TIFF"),
        "cmyk.jpg": encode_image(image.convert("CMYK"), "JPEG", quality=95),
        "palette.png": encode_image(image.convert("RGBA").quantize()),
        "animated.gif": encode_image(image, "GIF", save_all=True, append_images=[draw_photo(1, SIZE)]),
        "rotated.jpg": encode_image(image.rotate(90, expand=True), "JPEG", quality=95, exif=rotation_exif),
        "really_webp.jpg": encode_image(image, "WEBP"),
        "no_suffix": encode_image(image, "BMP"),
    }


def test_copy_leaks_in_every_encoding():
    files = encode_in_many_formats(draw_photo(0, SIZE))
    write_dataset(encode_photos(4), files)
    report = run_audit().report
    assert {leak["path"] for leak in report["leaks"]} == set(files)
    assert [set(family["members"]) for family in report["families"]] == [{"0.jpg", *files}]


@pytest.mark.parametrize(("other_patient", "leaks"), [("007", 1), ("7", 1), ("8", 0)])
def test_dicom_patient_id_is_a_group(other_patient, leaks):
    first, second = (
        make_dicom_dataset(np.asarray(draw_photo(seed, SIZE).convert("L")), "MONOCHROME2", 8)
        for seed in (50, 51)
    )
    second.PatientID = other_patient
    write_dataset(
        {"a.dcm": encode_dicom(first), "0.jpg": encode_jpeg(0)},
        {"b.dcm": encode_dicom(second), "1.jpg": encode_jpeg(1)},
    )
    status, _, report = run_audit()
    assert (status, [leak["routes"] for leak in report["leaks"]]) == (leaks, [["group"]] * leaks)
