"""`datacourt split` without --repair: new splits and folds."""

from pathlib import Path

import numpy as np
import pytest

from tests.splitting.helpers import (
    count_values,
    create_group,
    create_singletons,
    read_rows,
    run_gate,
    run_split,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def create_objects(count):
    row_counts = np.random.default_rng(0).integers(1, 6, count)
    return [
        {"object_id": f"o{index}", "label": "aab"[index % 3]}
        for index in range(count)
        for _ in range(row_counts[index])
    ]


def compute_fractions(rows, column="split"):
    return {name: count / len(rows) for name, count in count_values(rows, column).items()}


@pytest.mark.parametrize(
    ("options", "expected_fractions"),
    [([], {"train": 0.7, "validation": 0.15, "test": 0.15}), (["--ratios=4:1"], {"train": 0.8, "test": 0.2})],
)
def test_every_class_is_split_by_the_ratios(options, expected_fractions):
    write_rows(create_objects(300))
    assert run_split(*options).status == 0
    for label in "ab":
        assert compute_fractions([row for row in read_rows() if row["label"] == label]) == pytest.approx(
            expected_fractions, abs=0.015
        )
    assert run_gate().status == 0


def test_small_classes_keep_the_ratio_and_a_training_row():
    write_rows({"object_id": index, "label": f"c{index // 2}"} for index in range(400))
    run_split("--ratios=70/30")
    assert count_values(read_rows()) == {"train": 280, "test": 120}
    assert len({row["label"] for row in read_rows() if row["split"] == "train"}) == 200


def test_a_numeric_target_is_stratified_by_quantile():
    write_rows({"object_id": index, "target": index + 0.5} for index in range(200))
    run_split("--ratios=3/1")
    bins = [int(float(row["target"]) // 40) for row in read_rows() if row["split"] == "test"]
    assert np.bincount(bins).tolist() == [10] * 5


def test_the_output_depends_only_on_the_seed():
    write_rows(create_objects(60))
    results = []
    for seed in (1, 1, -2):
        run_split(f"--seed={seed}")
        results.append(Path("out.csv").read_bytes())
    assert results[0] == results[1] != results[2]


def test_declared_split_names_take_the_ratios_in_order():
    Path("datacourt.yaml").write_text("splits: [train, calibration, val, test]\n")
    write_rows({"object_id": index} for index in range(100))
    run_split("--ratios=60/5/15/20")
    assert count_values(read_rows()) == {"train": 60, "calibration": 5, "validation": 15, "test": 20}


def test_folds_have_equal_sizes_and_exclude_the_test_set():
    write_rows(
        [row | {"split": "test" if row["object_id"][-1] == "0" else "train"} for row in create_objects(200)]
    )
    assert run_split("--folds=4").status == 0
    rows = read_rows()
    assert all((row["fold"] == "") == (row["split"] == "test") for row in rows)
    fold_rows = [row for row in rows if row["fold"]]
    assert compute_fractions(fold_rows, "fold") == pytest.approx(dict.fromkeys("0123", 0.25), abs=0.01)
    assert run_gate().status == 0


def test_a_new_split_preserves_a_frozen_test_set():
    write_rows(create_group("a", "train", "test") + create_singletons(train=40, test=9))
    run_split("--freeze-test", "--ratios=60/20/20")
    assert count_values(read_rows()) == {"": 1, "train": 30, "validation": 10, "test": 10}
    assert all(row["split"] == "test" for row in read_rows()[-9:])


def test_a_giant_component_is_reported_and_the_other_folds_are_balanced():
    write_rows([{"object_id": "giant"}] * 180 + [{"object_id": index} for index in range(20)])
    output = run_split("--folds=5").out
    assert "A fair split is impossible" in output
    assert "180 of 200 rows (90%), connected by object_id; see labels.csv:2" in output
    assert sorted(count_values(read_rows(), "fold").values()) == [5, 5, 5, 5, 180]
