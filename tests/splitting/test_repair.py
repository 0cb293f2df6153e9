"""`datacourt split --repair`, and the validation of the command's options."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.datasets import draw_photo, write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract
from tests.splitting.helpers import (
    count_values,
    create_group,
    create_singletons,
    find_changed_rows,
    read_rows,
    run_gate,
    run_split,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_every_group_joins_its_majority_and_nothing_else_changes():
    rows = (
        create_group("a", "Train", "Train", "val")
        + create_group("b", "Train", "val", "val")
        + create_singletons(Train=20, val=9)
    )
    write_rows([row | {"note": f' "00{index}", =x '} for index, row in enumerate(rows)])
    assert run_split("--repair").status == 0
    before, after = read_rows("labels.csv"), read_rows()
    before[2]["split"], before[3]["split"] = "Train", "val"
    assert after == before


def test_a_clean_manifest_is_written_unchanged():
    write_rows(create_singletons(train=8, test=3))
    assert "nothing to repair" in run_split("--repair").out
    assert Path("out.csv").read_bytes() == Path("labels.csv").read_bytes()


def test_tied_majorities_are_resolved_to_preserve_class_ratios():
    rows = [
        row | {"label": "ab"[index % 4 == 0]}
        for index in range(40)
        for row in create_group(f"g{index}", "train", "test")
    ]
    write_rows(rows)
    run_split("--repair")
    assert len(find_changed_rows()) == 40
    assert count_values([row for row in read_rows() if row["split"] == "test"], "label") == {"a": 30, "b": 10}


@pytest.mark.parametrize(("tolerance", "test_rows", "move_count"), [("0.2", 60, 84), ("1", 10, 64)])
def test_a_split_that_shrinks_beyond_the_tolerance_is_refilled(tolerance, test_rows, move_count):
    write_rows(
        [row for index in range(20) for row in create_group(f"g{index}", *["train"] * 7, *["test"] * 3)]
    )
    run_split("--repair", f"--tolerance={tolerance}")
    assert (count_values(read_rows())["test"], len(find_changed_rows())) == (test_rows, move_count)


def test_no_class_loses_its_last_training_rows():
    rare_rows = [row | {"label": "rare"} for row in create_group("r", "train", "test", "test")]
    write_rows(rare_rows + [row | {"label": "common"} for row in create_singletons(train=20, test=10)])
    run_split("--repair")
    assert find_changed_rows() == [1, 2]
    assert run_gate().status == 0


def test_the_suggested_command_moves_the_reported_number_of_rows():
    rng = np.random.default_rng(0)
    splits = rng.choice(["train", "validation", "test"], 300, p=[0.7, 0.1, 0.2])
    write_rows({"object_id": f"g{rng.integers(60)}", "split": split} for split in splits)
    command, move_count = re.search(
        r"Fix: datacourt (.*?) +\(moves (\d+) rows\)", run_gate("labels.csv").out
    ).groups()
    assert f"The repair moves {move_count} rows." in run_command(*shlex.split(command)).out
    Path("labels.fixed.csv").rename("out.csv")
    assert len(find_changed_rows()) == int(move_count)
    assert run_gate().status == 0


def test_the_result_does_not_depend_on_the_order_of_rows():
    rng = np.random.default_rng(1)
    rows = [
        {
            "path": f"{index}.jpg",
            "label": rng.choice(list("abc")),
            "object_id": f"g{rng.integers(50)}",
            "split": split,
        }
        for index, split in enumerate(rng.choice(["train", "test"], 200, p=[0.8, 0.2]))
    ]
    for options in (["--repair"], ["--repair", "--drop"], [], ["--folds=3"]):
        results = []
        for order in (rows, rows[::-1]):
            write_rows(order)
            run_split(*options)
            results.append(sorted(tuple(row.values()) for row in read_rows()))
        assert results[0] == results[1]


def test_a_single_component_is_an_error_that_names_its_relations():
    write_rows(
        {
            "object_id": f"o{index // 2}",
            "patient_id": f"p{(index + 1) // 2}",
            "split": ("train", "test")[index > 14],
        }
        for index in range(20)
    )
    run = run_split("--repair")
    assert run.status == 2
    assert "would have no rows" in run.err
    assert "20 of 20 rows (100%), connected by object_id, patient_id" in run.err
    assert not Path("out.csv").exists()
    assert "(move_count" not in run_gate("labels.csv").out


def test_drop_removes_only_the_frames_next_to_the_boundary():
    write_contract('metric: min_gap_seconds, op: ">=", value: 30')
    write_rows(
        {"timestamp": 1_700_000_001 + 10 * index, "split": ("train", "test")[index >= 30]}
        for index in range(50)
    )
    assert run_split("--repair").status == 2
    assert "drops 2 rows" in run_split("--repair", "--drop").out
    assert [row["path"] for row in read_rows()] == [
        f"{index}.jpg" for index in range(50) if index not in (28, 29)
    ]
    assert run_gate().status == 0


def test_a_frozen_test_set_is_unchanged():
    write_rows(
        create_group("a", "train", "train", "test")
        + create_group("b", "train", "train", "val")
        + create_singletons(train=20, val=5, test=5)
    )
    assert "moves 1 row and sets aside 2 rows" in run_split("--repair", "--freeze-test").out
    assert [row["split"] for row in read_rows()[:6]] == ["", "", "test", "train", "train", "train"]
    run_split("--repair", "--freeze-test", "--drop")
    assert [row["path"] for row in read_rows()] == [f"{index}.jpg" for index in range(2, 36) if index != 5]


def test_a_row_in_no_split_is_unchanged_and_connects_no_components():
    rows = [("a", "x", "train"), ("a", "y", ""), ("b", "y", "test")]
    write_rows(dict(zip(("object_id", "patient_id", "split"), row, strict=True)) for row in rows)
    run_split("--repair")
    assert find_changed_rows() == []


def test_a_rule_scoped_to_the_test_set_does_not_separate_train_and_validation():
    write_contract('metric: groups_across_splits, column: site, splits: [test], op: "==", value: 0')
    sites = [(site, name) for site in "ab" for name in ["train"] * 6 + ["val"] * 2]
    sites += [("c", "train"), *[("c", "test")] * 5]
    write_rows(
        {"object_id": f"o{index}", "site": site, "split": name} for index, (site, name) in enumerate(sites)
    )
    assert "--group" not in run_gate("labels.csv").out
    run_split("--repair")
    assert find_changed_rows() == [16]
    assert run_gate().status == 0


def test_dates_without_times_order_the_splits():
    write_contract('metric: eval_before_train_samples, op: "==", value: 0')
    write_rows(
        {"date": f"2024-03-{1 + index // 10:02}", "split": ("train", "test")[index % 5 == 0]}
        for index in range(100)
    )
    assert "eval_before_train_samples is 20" in run_gate("labels.csv").out
    assert run_split().status == 0
    assert [row["split"] for row in read_rows()] == sorted(
        (row["split"] for row in read_rows()), key=["train", "validation", "test"].index
    )
    assert run_gate().status == 0


def test_a_rule_that_the_repair_cannot_meet_is_a_failure():
    write_contract('metric: eval_before_train_samples, op: "==", value: 0')
    write_rows(
        {"object_id": index, "timestamp": 1_700_000_001 + 77 * index, "split": ("train", "test")[index < 3]}
        for index in range(9)
    )
    run = run_split("--repair", "--freeze-test")
    assert run.status == 1
    assert "Still broken: eval_before_train_samples is 3" in run.out


def test_folds_follow_the_rows_that_change_their_split():
    rows = [("a", "train", "0"), ("a", "train", "0"), ("a", "test", "-1")]
    rows += [("b", "train", "1"), ("b", "test", "-1"), ("b", "test", "-1")]
    rows += [("c", "train", "1"), ("c", "train", "1"), ("c", "train", "0")]
    write_rows(dict(zip(("object_id", "split", "fold"), row, strict=True)) for row in rows)
    assert "moves 3 rows" in run_split("--repair").out
    assert [row["fold"] for row in read_rows()] == ["0"] * 3 + ["-1"] * 3 + ["1"] * 3


def test_a_directory_is_repaired_into_a_manifest_outside_it():
    for index in range(12):
        directory = Path("data", ("train", "test")[index > 7], ("cat", "dog")[index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        draw_photo(index, (160, 120)).save(directory / f"{index}.jpg")
    draw_photo(0, (160, 120)).resize((120, 90)).save("data/test/cat/copy.jpg")
    assert "moves 1 row." in run_command("split", "data", "--repair", "--output=elsewhere/fixed.csv").out
    assert run_command("audit", "elsewhere/fixed.csv", "--profile=leakage").status == 0
    assert run_command("split", "data", "--repair", "--in-place").status == 2


def test_the_input_is_overwritten_only_on_request():
    source = write_csv(Path("labels.csv"), add_copy(draw_photos(), 0, "img/copy.png"))
    original = source.read_bytes()
    Path("link.csv").symlink_to("labels.csv")
    assert "Nothing was written" in run_command("split", source, "--repair").out
    for name in ("./labels.csv", "link.csv"):
        assert "--in-place" in run_command("split", source, "--repair", f"--output={name}").err
    assert source.read_bytes() == original
    assert "Wrote labels.csv: 0 of" in run_command("split", source, "--repair", "--in-place").out


def test_bursts_are_kept_together_only_on_request():
    times = [1_700_000_001 + 1000 * (index // 3) + index for index in range(30)]
    write_rows(
        {"object_id": index, "timestamp": time, "split": ("train", "test")[index == 0 or index > 20]}
        for index, time in enumerate(times)
    )
    assert "suspects: 1" in run_split("--repair").out
    assert "suspects" not in run_split("--repair", "--separate-suspects").out.splitlines()[-1]
    assert find_changed_rows() == [0]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--ratios=70/0/0"], "another above 0"),
        (["--ratios=nan/1"], "another above 0"),
        (["--ratios=4/3/2/1"], "has 4 parts"),
        (["--repair", "--ratios=8/2"], "cannot take --ratios"),
        (["--folds=1"], "at least 2"),
        (["--folds=99"], "too few for 99 folds"),
        (["--drop"], "needs --repair"),
        (["--repair", "--tolerance=7"], "from 0 to 1"),
        (["--repair", "--freeze-test"], "no test set to freeze"),
        (["--repair", "--separate-suspects"], "needs images"),
        (["--output=out.docx"], "cannot write out.docx"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message):
    write_rows(create_singletons(train=8, val=3))
    run = run_split(*options)
    assert run.status == 2
    assert expected_message in run.err
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("row", [{"object_id": "a"}, {"split": "train"}])
def test_a_repair_fails_if_leakage_is_not_measurable(row):
    write_rows([row, dict.fromkeys(row, "test")])
    assert run_split("--repair").status == 2
