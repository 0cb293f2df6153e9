"""Manifests with many folds, such as one for each patient."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pytest_datacourt import audit
from tests.datasets import write_csv
from tests.helpers import run_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def write_folds(patients, folds, seconds):
    rows = [
        {"path": f"{index}.jpg", "target": index % 7 + 0.5, "patient_id": f"p{patient}", "fold": fold}
        | {"timestamp": 1_700_000_000 + second, "lat": 10 + second / 1e6, "lon": 20}
        for index, (patient, fold, second) in enumerate(zip(patients, folds, seconds, strict=True))
    ]
    write_csv(Path("labels.csv"), rows)


def measure_peak_memory(row_count):
    indices = np.arange(row_count)
    write_folds(indices // 2 % (row_count // 2 - 1), indices // 2, indices * 101)
    tracemalloc.start()
    try:
        assert audit("labels.csv", profile="manifest").metrics["leakage_eval_samples"] == 4
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear_with_one_fold_for_each_patient():
    measure_peak_memory(400)  # imports the lazily loaded modules
    assert measure_peak_memory(4000) < 5 * measure_peak_memory(1000)


@pytest.mark.parametrize("fold_count", [3, 40])
def test_leaks_and_gaps_equal_a_comparison_of_all_pairs(fold_count):
    rng = np.random.default_rng(fold_count)
    patients, folds = rng.integers(120, size=200), rng.integers(-1, fold_count, size=200)
    patients[:30] = 0
    seconds = rng.choice(100_000, 200, replace=False)
    write_folds(patients, folds, seconds)
    is_compared = (folds[:, None] != folds) & (folds[:, None] >= 0) & (folds >= 0)
    is_related = is_compared & (patients[:, None] == patients)
    distances = np.where(is_compared, abs(seconds[:, None] - seconds), np.inf).min(axis=1)

    result = audit("labels.csv", profile="manifest")
    assert {
        leak.rows[0]: (leak.side, match.partners, match.partner_count)
        for leak in result.leakage.leaks
        for match in leak.ties
    } == {
        row: (f"fold {folds[row]}", tuple(np.flatnonzero(is_related[row])[:20]), is_related[row].sum())
        for row in np.flatnonzero(is_related.any(axis=1))
    }
    assert {gap.rows[0]: gap.distance for gap in result.spacing.seconds} == {
        row: distances[row] for row in np.flatnonzero(folds >= 0)
    }
    assert run_command("split", "labels.csv", "--profile=manifest", "--repair", "--in-place").status == 0
    assert audit("labels.csv", profile="manifest").metrics["leakage_eval_samples"] == 0
