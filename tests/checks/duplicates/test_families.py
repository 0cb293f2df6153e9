"""Duplicate clusters: spanning trees, ids, the number of comparisons, and determinism."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import pytest_datacourt
from benchmarks.planting import EDITS
from pytest_datacourt.checks.duplicates import detect
from pytest_datacourt.checks.duplicates.model import DuplicateType
from tests.checks.duplicates.helpers import detect_duplicates, draw_document, get_cluster_members, save_images
from tests.datasets import draw_photo, write_csv


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the number of pairs in each call to `verify_pairs`."""
    batch_sizes, verify_pairs = [], detect.verify_pairs

    def record_batch(pairs, *arguments):
        batch_sizes.append(len(pairs))
        return verify_pairs(pairs, *arguments)

    monkeypatch.setattr(detect, "verify_pairs", record_batch)
    return batch_sizes


@pytest.fixture(scope="module")
def mixed_dataset(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("mixed"), np.random.default_rng(2)
    images = {f"{seed}.jpg": draw_photo(seed) for seed in range(70)}
    images |= {
        f"{name}.jpg": edit(draw_photo(seed // 2), rng) for seed, (name, edit) in enumerate(EDITS.items())
    }
    del images["saved again.jpg"]  # of two equal files, the one listed first counts as the source
    return directory, save_images(
        directory,
        images | {"page.png": draw_document(0), "page.jpg": draw_document(0), "page.bmp": draw_document(0)},
    )


def describe_by_name(result, names):
    def describe_links(links):
        return [
            (names[link.row], names[link.source], link.relation, link.match, link.overlap) for link in links
        ]

    return [(cluster.id, describe_links(cluster.lineage)) for cluster in result.families], describe_links(
        result.possible_copies
    )


def test_lineage_is_a_tree_rooted_at_the_largest_image(tmp_path):
    images = {"small.jpg": draw_photo(1).resize((120, 90)), "crop.jpg": draw_photo(1).crop((0, 0, 270, 200))}
    names = save_images(tmp_path, images | {"large.jpg": draw_photo(1), "again.jpg": images["crop.jpg"]})
    (cluster,) = detect_duplicates(tmp_path, names).families
    assert names[cluster.rows[0]] == "large.jpg"
    assert cluster.rows[1:] == tuple(link.row for link in cluster.lineage)
    assert all(link.source in cluster.rows[:index] for index, link in enumerate(cluster.lineage, 1))
    assert [(link.source, link.row) for link in cluster.lineage if link.closeness == DuplicateType.EXACT] == [
        (1, 3)
    ]


def test_different_labels_in_a_cluster_conflict(tmp_path):
    images = {
        "a.jpg": draw_photo(1),
        "b.jpg": ImageOps.mirror(draw_photo(1)),
        "c.jpg": draw_photo(2),
        "d.png": draw_photo(2),
    }
    result = detect_duplicates(
        tmp_path, save_images(tmp_path, images), labels={"a.jpg": "plastic", "b.jpg": "glass"}
    )
    assert {cluster.conflicting_labels for cluster in result.families} == {("glass", "plastic"), ()}


def test_cluster_id_is_stable_under_renames_and_smaller_duplicates(tmp_path):
    small = draw_photo(1).resize((160, 120))
    before = detect_duplicates(tmp_path, save_images(tmp_path, {"a.jpg": draw_photo(1), "b.jpg": small}))
    after = detect_duplicates(
        tmp_path, save_images(tmp_path, {"z.png": small, "y.jpg": small, "x.jpg": draw_photo(1)})
    )
    other = detect_duplicates(
        tmp_path, save_images(tmp_path, {"a.jpg": draw_photo(2), "b.jpg": draw_photo(2)})
    )
    assert before.families[0].id == after.families[0].id != other.families[0].id


def test_leak_risk_depends_on_the_duplicate_type(tmp_path, monkeypatch):
    copies = {
        "exact.png": draw_photo(0),
        "mirrored.png": ImageOps.mirror(draw_photo(1)),
        "near.jpg": draw_photo(2),
    }
    sources = save_images(tmp_path, {f"{seed}.png": draw_photo(seed) for seed in range(3)})
    rows = [{"path": name, "split": "train"} for name in sources]
    rows += [{"path": name, "split": "test"} for name in save_images(tmp_path, copies)]
    monkeypatch.chdir(tmp_path)
    audit = pytest_datacourt.audit(write_csv(tmp_path / "manifest.csv", rows), profile="leakage")
    assert {rows[leaking.leaks[0].rows[0]]["path"]: leaking.risk for leaking in audit.leakage.families} == {
        "exact.png": "critical",
        "mirrored.png": "high",
        "near.jpg": "medium",
    }


def test_identical_files_need_no_verification(tmp_path, batch_sizes):
    draw_photo(1, (64, 48)).save(tmp_path / "frame.jpg")
    data, names = (tmp_path / "frame.jpg").read_bytes(), [f"{number}.jpg" for number in range(5000)]
    for name in names:
        (tmp_path / name).write_bytes(data)
    (cluster,) = detect_duplicates(tmp_path, names).families
    assert (len(cluster.rows), sum(batch_sizes)) == (5000, 0)


def test_static_camera_frames_form_one_cluster_with_few_verifications(tmp_path, batch_sizes):
    rng, scene = np.random.default_rng(0), np.asarray(draw_photo(1, (96, 72)))
    frames = {
        f"{index}.bmp": Image.fromarray(rng.normal(scene, 2).clip(0, 255).astype(np.uint8))
        for index in range(400)
    }
    (cluster,) = detect_duplicates(tmp_path, save_images(tmp_path, frames)).families
    assert (len(cluster.rows), cluster.is_chain) == (400, False)
    assert sum(batch_sizes) < 5 * 400


def test_slow_pan_is_a_chain(tmp_path, batch_sizes):
    panorama = Image.new("RGB", (960, 120))
    for index in range(6):
        panorama.paste(draw_photo(index, (160, 120)), (160 * index, 0))
    frames = {f"{left}.png": panorama.crop((left, 0, left + 160, 120)) for left in range(0, 800, 5)}
    (cluster,) = detect_duplicates(tmp_path, save_images(tmp_path, frames)).families
    assert (len(cluster.rows), cluster.is_chain) == (160, True)
    assert sum(batch_sizes) < 5 * 160


def test_result_is_independent_of_row_order_and_workers(mixed_dataset):
    directory, names = mixed_dataset
    result = detect_duplicates(directory, names)
    assert len(get_cluster_members(result, names)) == len(EDITS) // 2 + 1
    assert describe_by_name(
        detect_duplicates(directory, names[::-1], workers=4), names[::-1]
    ) == describe_by_name(result, names)


def test_warm_run_verifies_fewer_pairs_and_equals_a_cold_run(mixed_dataset, tmp_path, batch_sizes):
    directory, names = mixed_dataset
    detect_duplicates(directory, [name for name in names if name != "mirrored.jpg"], cache_directory=tmp_path)
    batch_sizes.clear()
    cold = detect_duplicates(directory, names)
    cold_pair_count = sum(batch_sizes)

    batch_sizes.clear()
    warm = detect_duplicates(directory, names, cache_directory=tmp_path)
    assert describe_by_name(warm, names) == describe_by_name(cold, names)
    assert 0 < sum(batch_sizes) < cold_pair_count / 2

    batch_sizes.clear()
    repeated = detect_duplicates(directory, names, cache_directory=tmp_path)
    assert (describe_by_name(repeated, names), repeated.reopened_count, batch_sizes) == (
        describe_by_name(cold, names),
        0,
        [],
    )


def test_benchmark_reports_recall_for_a_directory_of_photos(tmp_path):
    save_images(tmp_path, {f"{seed}.jpg": draw_photo(seed) for seed in range(19)})
    script = Path(__file__).parents[3] / "benchmarks" / "copies.py"
    run = subprocess.run(
        [sys.executable, script, tmp_path], capture_output=True, text=True, check=True, cwd=tmp_path
    )
    assert "all edits 19 19 1.000" in " ".join(run.stdout.split())
    assert "0 families join different files" in run.stdout
