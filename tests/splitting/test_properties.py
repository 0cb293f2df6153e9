"""Property tests: a repair satisfies any rules, preserves other cells and moves a minimum of rows."""

from contextlib import chdir
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_datacourt.checks.capture.distances import cluster_points
from pytest_datacourt.ml.arrays import label_connected_components
from tests.helpers import write_contract
from tests.splitting.helpers import (
    count_values,
    find_changed_rows,
    read_rows,
    run_gate,
    run_split,
    write_rows,
)

SPLITS = ("train", "val", "test")
RULES = (
    'metric: groups_across_splits, column: site, op: "==", value: 0',
    'metric: groups_across_splits, column: site, splits: [train, test], op: "==", value: 0',
    'metric: min_gap_seconds, op: ">=", value: 14',
    'metric: min_gap_seconds, splits: [test], op: ">", value: 21',
    'metric: min_gap_metres, op: ">=", value: 12',
)


def generate_rows(seed, count, with_folds):
    rng = np.random.default_rng(seed)

    def blank_at_random(value):
        return value if rng.random() < 0.8 else ""

    rows = [
        {
            "path": f"{rng.integers(8 * count)}.jpg",
            "image_id": index,
            "label": rng.choice(list("abc")),
            "split": rng.choice([*SPLITS, ""], p=[0.5, 0.2, 0.25, 0.05]),
            "object_id": blank_at_random(f"o{rng.integers(2 * count)}"),
            "patient_id": blank_at_random(f"p{rng.integers(3 * count)}"),
            "site": blank_at_random(f"s{rng.integers(2 * count)}"),
            "timestamp": 1_700_000_001 + 7 * rng.integers(20 * count),
            "lat": round(40 + rng.uniform(0, 0.003), 6),
            "lon": round(9 + rng.uniform(0, 0.003), 6),
        }
        for index in range(count)
    ]
    if with_folds:
        for row in rows:
            row["fold"] = rng.integers(3) if row["split"] in SPLITS[:2] else ""
    return rows


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(40, 90),
    with_folds=st.booleans(),
    rules=st.sets(st.sampled_from(RULES)),
    options=st.sets(st.sampled_from(["--drop", "--freeze-test", "--separate-suspects"])),
)
def test_a_repair_passes_every_rule_and_drops_rows_only_with_drop(
    tmp_path_factory, seed, count, with_folds, rules, options
):
    with chdir(tmp_path_factory.mktemp("repair")):
        write_contract('metric: leakage_eval_samples, op: "==", value: 0', *sorted(rules))
        # About a fifth of the ids are blank, which is the default limit.
        Path("datacourt.yaml").write_text("group_audit: {max_missing_fraction: 1}\n")
        write_rows(generate_rows(seed, count, with_folds))
        run = run_split("--repair", *options)
        if "would have no rows" in run.err:
            assert options, "with this many components, moving rows can always fill every partition"
            return
        assert (run.status, run_gate().status) == (0, 0)
        before, after = read_rows("labels.csv"), read_rows()

    kept_ids = {row["image_id"] for row in after}
    assert len(after) == len(before) or "--drop" in options
    expected_rows = [row | {"split": "", "fold": ""} for row in before if row["image_id"] in kept_ids]
    assert [row | {"split": "", "fold": ""} for row in after] == expected_rows
    assert count_values(after).keys() >= count_values(before).keys() - {""}
    if "--freeze-test" in options:
        test_ids = [[row["image_id"] for row in rows if row["split"] == "test"] for rows in (before, after)]
        assert test_ids[0] == test_ids[1]
    else:
        assert count_values(after)[""] == count_values(before)[""]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(SPLITS)), min_size=1, max_size=14))
def test_a_repair_moves_the_minimum_number_of_rows(tmp_path_factory, pairs):
    pairs = pairs + [(10 + index, name) for index, name in enumerate(SPLITS)]
    min_move_count = min(
        sum(assignment[group_id] != name for group_id, name in pairs if group_id < 5)
        for assignment in product(SPLITS, repeat=5)
    )
    with chdir(tmp_path_factory.mktemp("minimal")):
        write_rows({"object_id": f"o{group_id}", "split": name} for group_id, name in pairs)
        run_split("--repair", "--tolerance=1")
        assert len(find_changed_rows()) == min_move_count


@pytest.mark.parametrize("extent", [0.5, 12, 25, 60])
def test_grid_clustering_equals_a_comparison_of_all_pairs(extent):
    points = np.random.default_rng(0).uniform(0, [extent, extent, 1], (600, 3)) + 4_000_000
    edges = np.nonzero(np.linalg.norm(points[:, None] - points, axis=2) < 1)
    expected, actual = label_connected_components(len(points), *edges), cluster_points(points, 1)
    assert ((expected[:, None] == expected) == (actual[:, None] == actual)).all()
