"""Edited duplicates are detected, and the edit is identified."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.planting import EDITS
from pytest_datacourt.checks.duplicates.model import DuplicateType
from tests.checks.duplicates.helpers import (
    cluster_images,
    detect_duplicates,
    draw_document,
    get_cluster_members,
    save_images,
)
from tests.datasets import draw_photo


@pytest.fixture(scope="module")
def planted_clusters(tmp_path_factory):
    rng, images = (
        np.random.default_rng(0),
        {f"other {seed}.jpg": draw_photo(1000 + seed) for seed in range(40)},
    )
    for seed, (name, edit) in enumerate(EDITS.items()):
        images |= {f"{name}.jpg": edit(draw_photo(seed), rng), f"source of {name}.jpg": draw_photo(seed)}
    return cluster_images(tmp_path_factory.mktemp("planted"), images)


@pytest.mark.parametrize("edit", EDITS)
def test_edited_duplicate_clusters_with_its_source_only(planted_clusters, edit):
    assert sorted([f"{edit}.jpg", f"source of {edit}.jpg"]) in planted_clusters


def test_distinct_photos_form_no_cluster(planted_clusters):
    assert len(planted_clusters) == len(EDITS)


def test_two_augmented_duplicates_match_without_their_original(tmp_path):
    rng = np.random.default_rng(1)
    images = {
        f"{seed}{suffix}.jpg": EDITS["augmented"](draw_photo(seed), rng)
        for seed in range(8)
        for suffix in "ab"
    }
    assert cluster_images(tmp_path, images) == [[f"{seed}a.jpg", f"{seed}b.jpg"] for seed in range(8)]


def test_square_crop_of_a_wide_image_matches(tmp_path):
    wide = draw_photo(1, (480, 270))
    assert cluster_images(tmp_path, {"a.jpg": wide, "b.jpg": ImageOps.fit(wide, (224, 224))}) == [
        ["a.jpg", "b.jpg"]
    ]


@pytest.mark.parametrize(
    ("edit", "relation", "overlap"),
    [
        (lambda image: image.resize((160, 120)), "a resized copy", 1),
        (lambda image: image.resize((200, 200)), "a stretched copy", 1),
        (ImageOps.mirror, "a mirrored copy", 1),
        (lambda image: image.rotate(90, expand=True), "a turned copy", 1),
        (lambda image: ImageEnhance.Brightness(image).enhance(0.7), "a recoloured copy", 1),
        (lambda image: ImageOps.pad(image, (160, 160)), "a resized, padded copy", 1),
        (lambda image: image.crop((40, 30, 296, 222)), "a crop", 0.64),
        (lambda image: ImageOps.mirror(image.crop((40, 30, 296, 222))), "a mirrored crop", 0.64),
        (lambda image: image.rotate(10, Image.Resampling.BICUBIC), "a tilted copy", 0.92),
    ],
)
def test_relation_names_the_edit(tmp_path, edit, relation, overlap):
    result = detect_duplicates(
        tmp_path, save_images(tmp_path, {"source.png": draw_photo(3), "copy.png": edit(draw_photo(3))})
    )
    ((link,),) = (cluster.lineage for cluster in result.families)
    assert (link.relation, link.closeness) == (relation, DuplicateType.TRANSFORMED)
    assert link.overlap == pytest.approx(overlap, abs=0.03)


def test_equal_pixels_are_exact_and_recompression_is_near(tmp_path):
    draw_photo(4, (1200, 900)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        image.save(tmp_path / "b.bmp")
        image.save(tmp_path / "c.jpg", quality=40)
    (cluster,) = detect_duplicates(tmp_path, ["a.jpg", "b.bmp", "c.jpg"]).families
    assert {link.closeness: 2 in (link.row, link.source) for link in cluster.lineage} == {
        DuplicateType.EXACT: False,
        DuplicateType.NEAR: True,
    }


def test_document_matches_after_rescaling_and_a_margin_change(tmp_path):
    images = {f"{seed}.png": draw_document(seed) for seed in range(10)}
    images["copy.png"] = ImageOps.scale(draw_document(1, margin=90), 0.75)
    assert cluster_images(tmp_path, images) == [["1.png", "copy.png"]]


def test_exif_orientation_is_not_reported_as_an_edit(tmp_path, real_data):
    names = sorted(map(str, (real_data / "formats").rglob("Landscape_*")))
    result = detect_duplicates(tmp_path, names)
    assert get_cluster_members(result, names) == [names]
    assert {link.relation for link in result.families[0].lineage} <= {"a near copy", "an exact copy"}
