"""A leak that grows is new, under waivers and under `scope: new`."""

import shutil
import tempfile
from contextlib import chdir
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract
from tests.history.repository import commit_all, run_git

LABELS = Path("labels.csv")
SPLITS = ("train", "validation", "test")
RULES = (
    'metric: leakage_eval_samples, op: "==", value: 0, scope: new',
    'metric: leakage_findings_high, op: "==", value: 0, scope: new, if_applicable: true',
)
GAP_SECONDS = 60


def accept_current_leaks(mechanism):
    """Record the leaks of LABELS, and return the options under which an audit suppresses them."""
    if mechanism == "waivers":
        assert run_command("waive", LABELS, "--reason=Known", "--owner=team").status == 0
        return ()
    if mechanism == "audit.json":
        run_command("audit", LABELS, "--report=base")
        return ("--base=base",)
    run_git("init", "--quiet")
    commit_all()
    return ("--base=HEAD",)


@pytest.fixture(params=["waivers", "audit.json", "git"])
def mechanism(request, in_tmp_path):
    Path("datacourt.yaml").write_text("profile: leakage\n")
    write_contract(*RULES)
    return request.param


def add_crop(rows, source, path, box, split):
    with Image.open(rows[source]["path"]) as image:
        image.crop(box).save(path)
    return [*rows, rows[source] | {"path": path, "split": split}]


def audit_rows(rows, options):
    write_csv(LABELS, rows)
    return run_command("audit", LABELS, *options)


def test_exact_copies_beside_a_known_crop_are_new(mechanism):
    rows = add_crop(draw_photos(), 8, "img/crop.png", (10, 8, 150, 112), "train")
    write_csv(LABELS, rows)
    options = accept_current_leaks(mechanism)
    assert audit_rows(rows, options).status == 0
    for index in range(5):
        rows = add_copy(rows, 8, f"img/copy-{index}.png", split="train")
    run = audit_rows(rows, options)
    assert run.status == 1
    assert "img/8.png (line 10) has 5 new partners in train (lines 15, 16, 17, ...)" in run.out


def test_a_crop_or_a_copy_beside_a_known_exact_copy_is_new(mechanism):
    rows = add_copy(draw_photos(), 8, "img/copy.png", split="train")
    write_csv(LABELS, rows)
    options = accept_current_leaks(mechanism)
    assert audit_rows(add_crop(rows, 8, "img/crop.png", (10, 8, 150, 112), "train"), options).status == 1
    assert audit_rows(add_copy(rows, 8, "img/another.png", split="train"), options).status == 1


def test_replacing_a_partner_is_new_and_removing_one_is_not(mechanism):
    rows = add_crop(draw_photos(), 8, "img/a.png", (10, 8, 150, 112), "train")
    rows = add_crop(rows, 8, "img/b.png", (0, 0, 140, 105), "train")
    write_csv(LABELS, rows)
    options = accept_current_leaks(mechanism)
    assert audit_rows(rows[:-1], options).status == 0
    assert audit_rows(add_crop(rows[:-1], 8, "img/b.png", (20, 15, 160, 120), "train"), options).status == 1


def test_renaming_identical_files_of_different_groups_is_not_new(mechanism):
    rows = add_copy(draw_photos(), 8, "img/z.png")
    rows = [row | {"object_id": f"obj-{index}"} for index, row in enumerate(rows)]
    rows[8]["object_id"], rows[12]["object_id"] = "obj-0", "obj-1"
    write_csv(LABELS, rows)
    options = accept_current_leaks(mechanism)
    for index, path in [(12, "img/00.png"), (0, "img/y.png")]:
        shutil.move(rows[index]["path"], path)
        rows[index]["path"] = path
    assert audit_rows(rows[::-1], options).status == 0


def write_patients(column, leaking_id, *extra_rows):
    cells = [(leaking_id, "train"), (leaking_id, "test"), ("x", "train"), ("y", "test"), *extra_rows]
    rows = [{"path": f"{row}.jpg", column: id_, "split": split} for row, (id_, split) in enumerate(cells)]
    write_csv(LABELS, rows)


@pytest.mark.parametrize(
    ("old_id", "new_id", "new_column"),
    [("P100", "p100", "patient_id"), ("012", "12", "patient_id"), ("P100", "P100", "Patient ID")],
)
def test_a_respelled_id_or_header_is_not_new(mechanism, old_id, new_id, new_column):
    Path("datacourt.yaml").write_text("profile: manifest\n")
    write_patients("patient_id", old_id)
    options = accept_current_leaks(mechanism)
    write_patients(new_column, new_id)
    if mechanism == "waivers":
        assert "0 removed" in run_command("waive", LABELS, "--prune").out
    run = run_command("audit", LABELS, *options)
    assert run.status == 0
    assert mechanism == "waivers" or "0 new, 0 fixed, 1 old" in run.out
    write_patients(new_column, new_id, (new_id, "train"))
    assert run_command("audit", LABELS, *options).status == 1


def test_a_respelled_id_is_new_with_exact_ids(mechanism):
    Path("datacourt.yaml").write_text("profile: manifest\nexact_ids: true\n")
    write_patients("patient_id", "P100")
    options = accept_current_leaks(mechanism)
    write_patients("patient_id", "p100")
    assert run_command("audit", LABELS, *options).status == 1


@pytest.mark.parametrize("mechanism", ["waivers"], indirect=True)
def test_prune_removes_a_stale_waiver_whose_header_was_respelled(mechanism):
    Path("datacourt.yaml").write_text("profile: manifest\n")
    write_patients("patient_id", "P100")
    accept_current_leaks(mechanism)
    write_csv(LABELS, [{"path": f"{split}.jpg", "Patient ID": split, "split": split} for split in SPLITS])
    assert "1 removed" in run_command("waive", LABELS, "--prune").out


@pytest.mark.usefixtures("in_tmp_path")
def test_a_new_waiver_after_a_rename_records_no_extra_partner():
    Path("datacourt.yaml").write_text("profile: leakage\n")
    rows = add_copy(draw_photos(), 8, "img/a.png", split="train")
    write_csv(LABELS, rows)
    accept_current_leaks("waivers")
    rows = add_crop(
        add_copy(rows[:-1], 8, "img/b.png", split="train"), 8, "img/c.png", (10, 8, 150, 112), "train"
    )
    write_csv(LABELS, rows)
    accept_current_leaks("waivers")
    assert audit_rows(rows, ()).status == 0
    assert audit_rows(add_copy(rows, 8, "img/d.png", split="train"), ()).status == 1


@pytest.mark.parametrize("mechanism", ["waivers", "git"], indirect=True)
def test_dermamnist_validation_rows_that_move_to_train_are_new(mechanism, real_data):
    import pandas as pd

    Path("datacourt.yaml").write_text("profile: manifest\n")
    frame = pd.read_csv(real_data / "dermamnist" / "manifest.csv", dtype=str)
    frame.to_csv(LABELS, index=False)
    options = accept_current_leaks(mechanism)
    assert run_command("audit", LABELS, *options).status == 0
    is_moved = frame.split.str.startswith("val") & frame.lesion_id.isin(
        frame.lesion_id[frame.split == "test"]
    )
    assert is_moved.sum() == 121
    frame.loc[is_moved, "split"] = "train"
    frame.to_csv(LABELS, index=False)
    assert run_command("audit", LABELS, *options).status == 1


# A row is its object, its partition and its capture time in units of 25 seconds.
ROW = st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 24))
ANCHOR_ROWS = {f"anchor-{index}": (10 + index, index, 100 * (index + 1)) for index in range(3)}


def find_cross_split_pairs(rows):
    """Return each pair of related rows in different partitions, by brute force."""
    return {
        frozenset([(first, first_row[1]), (second, second_row[1])])
        for (first, first_row), (second, second_row) in combinations(rows.items(), 2)
        if first_row[1] != second_row[1]
        and (first_row[0] == second_row[0] or abs(first_row[2] - second_row[2]) * 25 <= GAP_SECONDS)
    }


def format_rows(rows, column, directory="img"):
    """Each row has its own label, since without images a new row with equal cells is a renamed one."""
    return [
        {
            "path": f"{directory}/{name}.jpg",
            "label": f"class {name}",
            "object_id": f"obj-{group}",
            column: SPLITS[partition] if column == "split" else partition,
            "timestamp": 1_710_000_007 + 25 * time,
        }
        for name, (group, partition, time) in rows.items()
    ]


@pytest.mark.parametrize("column", ["split", "fold"])
@pytest.mark.parametrize("mechanism_name", ["waivers", "audit.json"])
@given(
    initial=st.lists(ROW, min_size=4, max_size=9, unique_by=lambda row: row[2]),
    edits=st.lists(
        st.tuples(st.integers(0, 10), st.none() | ROW, st.sets(st.integers(0, 2))), min_size=1, max_size=3
    ),
    random=st.randoms(use_true_random=False),
)
def test_a_new_pair_always_fails_and_renaming_never_does(mechanism_name, column, initial, edits, random):
    before = {f"row-{index}": row for index, row in enumerate(initial)} | ANCHOR_ROWS
    after = dict(before)
    for index, row, kept_fields in edits:
        name = f"row-{index}"
        old = after.pop(name, row)
        if row:
            new = tuple(old[field] if field in kept_fields else row[field] for field in range(3))
            if new[2] not in {
                other_row[2] for other_row in after.values()
            }:  # a shared timestamp is not trusted
                after[name] = new
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("datacourt.yaml").write_text(f"profile: manifest\nholdout: {{gap_seconds: {GAP_SECONDS}}}\n")
        write_contract(*RULES)
        write_csv(LABELS, format_rows(before, column))
        options = accept_current_leaks(mechanism_name)

        renamed = format_rows(before, column, "renamed")
        random.shuffle(renamed)
        assert audit_rows(renamed, options).status == 0

        status = audit_rows(format_rows(after, column), options).status
        if find_cross_split_pairs(after) - find_cross_split_pairs(before):
            assert status == 1
        elif after.items() <= before.items():
            assert status == 0
