import subprocess
import sys

import numpy as np
import pytest

from pytest_datacourt.checks.coverage.detect import assess_coverage
from pytest_datacourt.checks.coverage.model import NO_REGION, CoverageSettings, GapKind
from pytest_datacourt.core.findings import Cause
from pytest_datacourt.manifest.model import Task
from tests.checks.datasets import create_dataset, load_dataset, make_cluster, make_synthetic_dataset
from tests.datasets import draw_photo

# Twelve equal clusters, four for each of three classes.
BALANCED_ROWS = [
    row for center_seed in range(12) for row in make_cluster(center_seed, "abc"[center_seed % 3], 60)
]


def run_coverage_check(dataset, with_map=False, **settings):
    manifest, inventory, attributes, embeddings = dataset
    return assess_coverage(
        manifest,
        inventory,
        embeddings,
        attributes,
        CoverageSettings(**settings),
        deep=False,
        with_map=with_map,
    )


def find_gaps(kind, rows, **settings):
    return [
        gap for gap in run_coverage_check(make_synthetic_dataset(rows), **settings).gaps if gap.kind == kind
    ]


def get_gap_keys(coverage, levels=("medium", "high")):
    return {key for gap in coverage.gaps if gap.level in levels for key in gap.iter_keys(())}


def test_balanced_dataset_has_no_gap():
    coverage = run_coverage_check(make_synthetic_dataset(BALANCED_ROWS))
    assert coverage.gaps == ()
    assert coverage.kinds_checked == tuple(GapKind)
    assert coverage.map is None
    assert [region.size for region in coverage.regions] == np.bincount(coverage.region_of_row).tolist()
    for region_index, region in enumerate(coverage.regions):
        assert {coverage.region_of_row[row] for row in region.examples} == {region_index}
        assert region.purity == 1
        assert sum(region.splits.values()) == region.size


def test_small_class_target_is_half_the_median():
    (gap,) = find_gaps("small_class", make_cluster(20, "d", 12) + BALANCED_ROWS)
    assert (gap.labels, gap.count, gap.reference, gap.quantity) == (("d",), 12, 120, (108, 216))
    assert (gap.priority, gap.level) == (pytest.approx(0.4 + 0.6 * 108 / 120), "high")
    assert set(gap.rows) <= set(range(12))


def test_small_cluster_of_a_class_is_a_weak_mode():
    (gap,) = find_gaps("weak_mode", make_cluster(20, "a", 7) + BALANCED_ROWS)
    assert gap.labels == ("a",)
    assert sorted(gap.rows) == list(range(7))


def test_cluster_of_two_classes_is_a_boundary():
    (gap,) = find_gaps("boundary", make_cluster(20, "b", 20) + make_cluster(20, "a", 20) + BALANCED_ROWS)
    assert gap.labels == ("a", "b")
    assert max(gap.rows) < 40


def test_cluster_of_many_classes_is_not_a_boundary():
    assert find_gaps("boundary", [row for label in "abcde" for row in make_cluster(0, label, 100)]) == []


def test_cluster_without_evaluation_rows_is_a_blind_spot():
    (gap,) = find_gaps("blind_spot", make_cluster(20, "c", 60, test_fraction=0) + BALANCED_ROWS)
    assert (gap.labels, gap.count, gap.level) == (("c",), 60, "high")
    assert gap.quantity[0] == 18  # 180 evaluated to 600 trained, for 60 rows


def test_blind_spot_that_is_likely_by_chance_has_low_priority():
    rows = [
        row
        for center_seed in range(12)
        for row in make_cluster(center_seed, "a", 30, test_fraction=0.03 * (center_seed % 2))
    ]
    assert {gap.level for gap in find_gaps("blind_spot", rows)} == {"low"}


def test_dispersed_cluster_is_a_sparse_region():
    (gap,) = find_gaps("sparse_region", make_cluster(20, "b", 60, spread=1.5) + BALANCED_ROWS, max_regions=13)
    assert gap.labels == ("b",)
    assert gap.value < 0.8 * gap.reference


def test_condition_missing_from_one_class_is_a_gap():
    dark_rows = make_cluster(0, "a", 60, brightness=30, seed=1) + make_cluster(
        1, "b", 60, brightness=30, seed=1
    )
    (gap,) = find_gaps("condition", dark_rows + BALANCED_ROWS)
    assert (gap.labels, gap.condition, gap.value, gap.reference) == (("c",), "low_light", 0, 0.2)
    assert max(gap.rows) < 120


def test_gaps_are_stable_under_reordering_and_small_edits():
    rows = make_cluster(20, "c", 60, test_fraction=0) + make_cluster(21, "d", 12) + BALANCED_ROWS
    original, reordered = (
        run_coverage_check(make_synthetic_dataset(rows)),
        run_coverage_check(make_synthetic_dataset(rows[::-1])),
    )
    assert reordered.region_of_row == original.region_of_row[::-1]
    assert [gap.priority for gap in reordered.gaps] == [gap.priority for gap in original.gaps]
    assert get_gap_keys(
        run_coverage_check(make_synthetic_dataset(rows[:-9] + make_cluster(3, "a", 5, seed=1)))
    ) == get_gap_keys(original)
    assert len(get_gap_keys(original)) == 2


@pytest.mark.parametrize("task", [Task.UNLABELLED, Task.REGRESSION, Task.MULTILABEL])
def test_gap_kinds_that_need_classes_or_splits_are_skipped(task):
    assert run_coverage_check(make_synthetic_dataset(BALANCED_ROWS, task)).kinds_checked == (
        "blind_spot",
        "sparse_region",
    )
    coverage = run_coverage_check(make_synthetic_dataset(BALANCED_ROWS, task, with_splits=False))
    assert coverage.kinds_checked == ("sparse_region",)
    assert {region.purity for region in coverage.regions} == {None}


def test_every_singleton_class_is_a_gap():
    rows = [row for center_seed in range(1000) for row in make_cluster(center_seed, f"c{center_seed}", 1)]
    assert len(find_gaps("small_class", rows)) == 1000


def test_dataset_below_min_images_is_not_assessed():
    result = run_coverage_check(make_synthetic_dataset(BALANCED_ROWS[:5]))
    assert result.cause is Cause.DATA
    assert "too small" in result.reason


def test_map_preserves_clusters_beyond_its_sample():
    points = np.array(
        run_coverage_check(make_synthetic_dataset(BALANCED_ROWS), with_map=True, map_samples=200).map
    )
    assert (points.min(), points.max()) == (0, 1)
    centroids = points.reshape(12, 60, 2).mean(axis=1)
    nearest_clusters = np.linalg.norm(points[:, None] - centroids, axis=2).argmin(axis=1)
    assert (nearest_clusters == np.repeat(range(12), 60)).mean() > 0.95


def test_identical_embeddings_map_to_one_point():
    coverage = run_coverage_check(make_synthetic_dataset(make_cluster(0, "a", 40, spread=0)), with_map=True)
    assert (len(coverage.regions), set(coverage.map)) == (1, {(0.5, 0.5)})


def test_unreadable_and_unlabeled_rows_form_no_class(tmp_path):
    images = [None, *(draw_photo(seed, (64, 48)) for seed in range(10))]
    coverage = run_coverage_check(
        create_dataset(tmp_path, images, label=["gone", "", *"aaaaabbbb"]), with_map=True
    )
    assert (coverage.region_of_row[0], coverage.map[0]) == (NO_REGION, None)
    assert None not in coverage.map[1:]
    assert {gap.labels for gap in coverage.gaps if gap.kind == "small_class"} == {("a",), ("b",)}


def test_checks_import_no_slow_library():
    modules = ", ".join(
        f"pytest_datacourt.checks.{name}.detect"
        for name in ("quality", "shortcuts", "coverage", "statistics")
    )
    script = f"import sys, {modules}; print(*{{'sklearn', 'scipy', 'pandas'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_real_flowers_have_no_medium_or_high_gap(real_data):
    assert get_gap_keys(run_coverage_check(load_dataset(real_data / "flowers/manifest.csv"))) == set()
