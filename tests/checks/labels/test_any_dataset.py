"""The content stages handle degenerate datasets, and their results are deterministic."""

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from pytest_datacourt.core.findings import Cause, NotAssessed
from tests.checks.labels.helpers import get_error_scores, run_audit, write_dataset

LEARNING_STAGES = {"baseline", "dynamics", "influence", "labels"}
CONTENT_STAGES = LEARNING_STAGES | {"quality", "shortcuts", "coverage", "dna"}
LABEL_DEPENDENT_STAGES = LEARNING_STAGES | {"shortcuts"}
SPLITS = ["train"] * 30 + ["test"] * 10
# The coverage map is tested elsewhere, and is the slowest part of the deep profile.
SMALL_MAP = {"coverage": {"deep_map_samples": 10}}

# Each value is (arguments of write_dataset, stages that are not assessed, substring of their reason).
DEGENERATE_DATASETS = {
    "one class": ({"label": ["a"] * 40, "split": SPLITS}, LABEL_DEPENDENT_STAGES, "class"),
    "a class of one": ({"label": ["a", "b"] * 19 + ["a", "c"], "split": SPLITS}, set(), ""),
    "two classes, one of one": (
        {"label": ["b"] + ["a"] * 39, "split": SPLITS},
        LABEL_DEPENDENT_STAGES,
        "too small",
    ),
    "five rows": (
        {"label": list("ababa"), "split": SPLITS[27:32]},
        LABEL_DEPENDENT_STAGES | {"coverage"},
        "too small",
    ),
    "one row": ({"label": ["a"]}, LABEL_DEPENDENT_STAGES | {"coverage"}, "too small"),
    "no labels": ({"split": SPLITS}, LABEL_DEPENDENT_STAGES, "one class for each image"),
    "some labels": ({"label": ["a", "b", "a", "b", ""] * 8, "split": SPLITS}, set(), ""),
    "multi-label": (
        {"label": ["a;b", "a", "b;c", "c"] * 10, "split": SPLITS, "settings": {"task": "multilabel"}},
        LABEL_DEPENDENT_STAGES,
        "one class for each image",
    ),
    "numeric": (
        {"label": np.arange(40) / 7, "split": SPLITS},
        LABEL_DEPENDENT_STAGES,
        "one class for each image",
    ),
    "no splits": ({"label": ["a", "b"] * 20}, set(), ""),
    "folds": ({"label": ["a", "b"] * 20, "fold": np.arange(40) % 5}, set(), ""),
    "no training split": ({"label": ["a", "b"] * 20, "split": ["test"] * 40}, set(), ""),
    "one class trained": (
        {"label": ["a"] * 35 + ["b"] * 5, "split": SPLITS},
        {"dynamics", "influence", "shortcuts"},
        "too small",
    ),
    "a class only evaluated": ({"label": ["a", "b"] * 15 + ["c"] * 10, "split": SPLITS}, set(), ""),
    "one image": (
        {"label": ["a", "b"] * 20, "split": SPLITS, "image_seeds": [1] * 40},
        LEARNING_STAGES | {"coverage"},
        "too small",
    ),
    "one group": ({"label": ["a", "b"] * 20, "patient_id": [1] * 40}, LEARNING_STAGES, "one family or group"),
    "two groups": ({"label": ["a", "b"] * 20, "patient_id": [1] * 38 + [2] * 2}, set(), ""),
    "identical embeddings": (
        {"label": ["a", "b"] * 20, "split": SPLITS, "arrays": {"embeddings": np.ones((40, 3))}},
        set(),
        "",
    ),
    "one-dimensional embeddings": (
        {"label": ["a", "b"] * 20, "arrays": {"embeddings": np.arange(40)[:, None]}},
        set(),
        "",
    ),
}


def get_crash_reasons(result):
    not_assessed = list(result.not_assessed().values())
    if not isinstance(result.shortcuts, NotAssessed) and isinstance(
        result.shortcuts.perturbation, NotAssessed
    ):
        not_assessed.append(result.shortcuts.perturbation)
    return [stage.reason for stage in not_assessed if stage.cause is Cause.FAILURE]


@pytest.mark.parametrize("profile", ["fast", "deep"])
@pytest.mark.parametrize(
    ("dataset", "stages", "reason"), DEGENERATE_DATASETS.values(), ids=DEGENERATE_DATASETS
)
def test_unassessed_stages_report_a_reason(tmp_path, profile, dataset, stages, reason):
    settings = SMALL_MAP | dataset.get("settings", {})
    result = run_audit(write_dataset(tmp_path, **dataset | {"settings": settings}), profile=profile)
    assert get_crash_reasons(result) == []
    not_assessed = {
        name: stage.reason for name, stage in result.not_assessed().items() if name in CONTENT_STAGES
    }
    assert not_assessed.keys() == stages
    assert [text for text in not_assessed.values() if reason not in text] == []
    assert "labels" in stages or np.isfinite(get_error_scores(result)).all()


def test_small_class_is_reported_and_its_rows_are_skipped(tmp_path):
    labels = run_audit(write_dataset(tmp_path, label=["c"] + ["a", "b"] * 20)).labels
    assert labels.classes_not_assessed == {"c": "too small: has 1 of the 5 distinct images needed"}
    assert [row is None for row in labels.rows] == [True] + [False] * 40


def test_thousand_classes_are_assessed(tmp_path):
    settings = SMALL_MAP | {"learning": {"min_class_images": 2}}
    labels = [f"c{row % 1000}" for row in range(2000)]
    manifest = write_dataset(
        tmp_path, label=labels, split=["train"] * 1800 + ["test"] * 200, settings=settings
    )
    result = run_audit(manifest, profile="deep")
    assert get_crash_reasons(result) == []
    assert len(result.baseline.classes) == 1000
    assert result.labels.is_weak


def get_results_by_path(result):
    """Return the content stages' results, with paths in place of row indices."""
    paths = result.manifest.paths
    failures = [
        (paths[failure.row], [(paths[example.row], example.influence) for example in failure.harmful])
        for failure in result.influence.failures
    ]
    columns = result.labels.rows, result.dynamics.rows, result.influence.rows, result.quality.severity
    return {
        "rows": dict(
            zip(
                paths,
                zip(*columns, result.coverage.region_of_row, result.coverage.map, strict=True),
                strict=True,
            )
        ),
        "gaps": [replace(gap, rows=sorted(paths[row] for row in gap.rows)) for gap in result.coverage.gaps],
        "failures": failures,
        "baseline": result.baseline,
        "dna": result.dna,
        **asdict(replace(result.shortcuts, findings=())),
    }


def test_results_are_independent_of_row_order_workers_and_cache(tmp_path):
    rng = np.random.default_rng(0)
    manifest = write_dataset(
        tmp_path,
        label=rng.choice(list("abc"), 90),
        split=rng.choice(["train", "train", "test"], 90),
        patient_id=rng.integers(0, 200, 90),
        image_seeds=[*range(80), *range(10)],
    )
    expected = get_results_by_path(run_audit(manifest, profile="deep", workers=1))
    assert get_results_by_path(run_audit(manifest, profile="deep", workers=1)) == expected

    header, *lines = manifest.read_text().splitlines()
    manifest.write_text("\n".join([header, *rng.permutation(lines)]))
    assert (
        get_results_by_path(run_audit(manifest, profile="deep", workers=3, cache=tmp_path / "another"))
        == expected
    )
