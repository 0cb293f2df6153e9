"""Detection of group columns, normalization of ids, and routes with too many missing values."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from pytest_datacourt import DatacourtError, LeakFreeKFold, audit, check_split
from tests.datasets import draw_photo, write_csv
from tests.helpers import draw_photos, run_command, write_contract
from tests.images.samples import encode_dicom, make_dicom_dataset
from tests.manifest.helpers import read_column

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def write_ids(train_ids, test_ids, column="patient_id", **other_columns):
    """Write labels.csv without images. Each of `other_columns` has one cell for each row."""
    splits = ["train"] * len(train_ids) + ["test"] * len(test_ids)
    rows = [
        {"path": f"{index}.jpg", "split": split, column: group_id}
        | {name: cells[index] for name, cells in other_columns.items()}
        for index, (group_id, split) in enumerate(zip([*train_ids, *test_ids], splits, strict=True))
    ]
    write_csv(Path("labels.csv"), rows)


def create_ids(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def write_settings(text):
    Path("datacourt.yaml").write_text(text + "\n", encoding="utf-8")


def run_gate(profile="manifest"):
    return run_command("audit", "labels.csv", f"--profile={profile}")


def count_leaks(profile="manifest"):
    return audit("labels.csv", profile=profile).metrics["leakage_eval_samples"]


def apply_printed_setting(run, key):
    write_settings(re.search(rf"`({key}: [^`]+)`", run.out + run.err)[1])


@pytest.mark.parametrize(
    ("train_id", "test_id"),
    [
        ("0012", "12"),
        ("12", "12.00"),
        ("12,0", "012"),
        ("12", "1\N{ZERO WIDTH SPACE}2"),
        ("P-017", "p-017"),
        ("P-017", "P\N{EN DASH}17"),
        ("P 017", "P017"),
        ("1,234", "1234"),
        ("12000", "12.000"),
        ("100000", "1e+05"),
        ("1.2E+01", "12"),
        ("'0012", "12"),
        ("123 456 7890", "1234567890"),
        ("\N{FULLWIDTH DIGIT SEVEN}", "7"),
    ],
)
def test_spellings_of_one_id_leak_unless_ids_are_exact(train_id, test_id):
    write_ids([train_id, "x1"], [test_id, "x2"])
    run = run_gate()
    assert run.status == 1
    assert f"written {test_id!r} here and {train_id!r} there" in run.out
    apply_printed_setting(run, "exact_ids")
    assert run_gate().status == 0


@pytest.mark.parametrize(
    ("train_id", "test_id"),
    [
        ("1.1", "1.10"),
        ("1.1", "1.01"),
        ("12", "120"),
        ("102", "12"),
        ("1-11", "11-1"),
        ("1 11", "11 1"),
        ("a01b2", "a1b02"),
        ("12e3", "12000"),
        ("-12", "12"),
        ("123456789012345678901", "123456789012345678902"),
    ],
)
def test_similar_ids_stay_distinct(train_id, test_id):
    write_ids([train_id], [test_id])
    assert run_gate().status == 0


@given(st.permutations(["0012", "12.0", "12", " 12", "P-1", "p-1", "007", "7.0", "x ", "N/A"]))
def test_the_canonical_id_is_independent_of_row_order(tmp_path_factory, cells):
    manifest = read_column(tmp_path_factory.mktemp("ids"), "patient_id", cells)
    canonical_ids = dict(zip(cells, manifest.groups["patient_id"], strict=True))
    expected_ids = {"0012": "12", "12.0": "12", " 12": "12", "p-1": "P-1", "7.0": "007", "x ": "x", "N/A": ""}
    assert canonical_ids == {cell: expected_ids.get(cell, cell) for cell in cells}


@pytest.mark.parametrize(
    ("shared_id", "other_ids", "expected_count"),
    [
        ("NA", ["p1", "p2"], 0),
        ("-1.0", ["1", "2"], 0),
        ("unk", ["1", "2"], 0),
        ("Not Recorded", ["1", "2"], 0),
        ("NA", ["JS", "AB"], 1),
        ("-1", ["-2", "2"], 1),
    ],
)
def test_na_is_a_placeholder_unless_other_ids_have_its_form(shared_id, other_ids, expected_count):
    write_ids([shared_id, other_ids[0]], [shared_id, other_ids[1]])
    assert count_leaks() == expected_count


def test_an_id_truncated_by_a_spreadsheet_is_named():
    write_ids(["123456789012", *create_ids("a", 20)], ["1.23457E+11", *create_ids("b", 20)])
    run = run_gate()
    assert run.status == 1
    assert "'1.23457E+11' at labels.csv:23, were damaged by a spreadsheet" in run.out
    apply_printed_setting(run, "exact_ids")
    assert run_gate().status == 0
    write_settings("redact: true")
    run = run_gate()
    assert (run.status, "spreadsheet" in run.out, "23457" in run.out) == (1, True, False)


def test_repair_folds_and_the_guard_use_the_same_identity():
    write_ids([f"{index:04}" for index in range(12)], [f"{index}.0" for index in range(8, 16)])
    assert count_leaks() == 4
    assert check_split("labels.csv", range(12), range(12, 20), profile="manifest", raises=False) == 4
    for _, test_rows in LeakFreeKFold("labels.csv", 4, profile="manifest").split():
        assert all((row in test_rows) == (row + 4 in test_rows) for row in range(8, 12))
    assert run_command("split", "labels.csv", "--profile=manifest", "--repair", "--in-place").status == 0
    assert count_leaks() == 0


def test_a_rule_column_is_matched_and_normalized_like_a_group_column():
    write_ids(create_ids("a", 4), create_ids("b", 4), **{"Skid ID": [*"1234", "04", *"567"]})
    write_contract('metric: groups_across_splits, column: skid_id, op: "==", value: 0')
    run = run_gate()
    assert (run.status, "written '04' here and '4' there" in run.out) == (1, True)
    assert run_command("split", "labels.csv", "--profile=manifest", "--repair", "--in-place").status == 0
    assert run_gate().status == 0


@pytest.mark.parametrize(("sites", "expected_status"), [(["n", "s", "n", "w"], 1), (["n", "N", "n", "w"], 0)])
def test_a_holdout_column_is_matched_and_normalized(sites, expected_status):
    times = [f"2024-05-14 12:03:{second:02}" for second in (1, 2, 3, 50)]
    write_ids(create_ids("a", 3), ["b"], **{"Dig Area": sites, "time": times})
    write_settings("holdout: {columns: [dig_area]}")
    run = run_gate()
    assert (run.status, "take turns" in run.out) == (expected_status, bool(expected_status))


@pytest.mark.parametrize(
    "column",
    [
        "patient",
        "Subject",
        "case_id",
        "video_id",
        "Patient No",
        "StudyInstanceUID",
        "source_image",
        "object_id",
    ],
)
def test_conventional_column_names_are_groups_unless_excluded(column):
    write_ids(["k1", "k2", "k3"], ["k3", "k4"], column, lesion_id=create_ids("l", 5))
    run = run_gate()
    assert (run.status, f"shares {column} 'k3'" in run.out) == (1, True)
    apply_printed_setting(run, "exclude_groups")
    assert run_gate().status == 0


def test_the_label_column_is_not_a_group():
    people = ["ann", "bob"] * 4
    write_ids(people[:6], people[6:], "subject", lesion_id=create_ids("l", 8))
    write_settings("columns: {label: subject}")
    assert run_gate().status == 0


@pytest.mark.parametrize(("source", "expected_count"), [("0.jpg", 0), ("3.jpg", 1)])
def test_an_original_belongs_to_the_group_of_its_augmented_copies(source, expected_count):
    write_ids(["", source], ["", ""], "source_image")
    assert count_leaks() == expected_count


def test_a_column_cannot_be_declared_and_excluded():
    write_ids(["a"], ["b"])
    write_settings("group: [patient_id]\nexclude_groups: [Patient ID]")
    run = run_gate()
    assert (run.status, "both `group` and `exclude_groups`" in run.err) == (2, True)


def test_redacted_messages_name_the_setting_and_no_id():
    arms = ["secretcontrol", "secrettreated"] * 6
    write_ids(arms[:8], arms[8:], "group", patient_id=["secret1", *create_ids("p", 10), "SECRET1"])
    write_settings("redact: true")
    run = run_gate()
    assert (run.status, "exclude_groups" in run.err, "secret" in run.err) == (2, True, False)
    write_settings("redact: true\nexclude_groups: [group]")
    run = run_gate()
    assert (run.status, "secret" in run.out.lower()) == (1, False)


def test_a_column_of_categories_is_ambiguous():
    arms = ["control", "treated"] * 6
    write_ids(arms[:8], arms[8:], "group", patient_id=create_ids("p", 12))
    run = run_gate()
    assert (run.status, "column 'group' is ambiguous" in run.err) == (2, True)
    with pytest.raises(DatacourtError, match="exclude_groups"):
        check_split("labels.csv", KFold(3), profile="manifest")
    with pytest.raises(DatacourtError, match="exclude_groups"):
        LeakFreeKFold("labels.csv", 2, profile="manifest").split()
    apply_printed_setting(run, "exclude_groups")
    assert run_gate().status == 0
    apply_printed_setting(run, "group")
    assert count_leaks() == 4


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("source_image", ["web", "phone"]),
        ("case_id", ["control", "treated"]),
        ("subject", ["cat", "dog", "car", "tree", "boat", "house"]),
    ],
)
def test_words_in_any_automatic_column_are_ambiguous(column, values):
    write_ids(values * 3, values, column, lesion_id=create_ids("l", 4 * len(values)))
    run = run_gate()
    assert (run.status, f"column '{column}' is ambiguous" in run.err) == (2, True)
    apply_printed_setting(run, "exclude_groups")
    assert run_gate().status == 0
    apply_printed_setting(run, "group")
    assert count_leaks() == len(values)


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        ("object_id", ["0", "1", "2"]),
        ("object_id", ["a", "b"]),
        ("source_image", ["cat.jpg", "dog.jpg"]),
        ("patient_name", ["Ann Lee", "Bob Ray"]),
        ("subject", list("123456")),
        ("object_id", ["swan", "car", "cow", "dog", "boat", "kite"]),
    ],
)
def test_few_ids_that_are_not_categories_leak(column, ids):
    write_ids(ids * 3, ids, column)
    assert (run_gate().status, count_leaks()) == (1, len(ids))


@pytest.mark.parametrize(
    ("train_ids", "test_ids", "expected_count"),
    [
        (["ann", "bob"] * 5, ["cy"] * 5, 0),
        (["ann", "bob"] * 5, ["bob", *["cy"] * 5], 1),
        (["P-01", "P-02"] * 5, ["P-01", "P-02"], 2),
    ],
)
def test_a_few_real_patients_are_checked_as_groups(train_ids, test_ids, expected_count):
    write_ids(train_ids, test_ids, "patient")
    assert (run_gate().status, count_leaks()) == (min(expected_count, 1), expected_count)


def write_dicom_dataset(patients, issuers=("",) * 4):
    for index, (patient, issuer) in enumerate(zip(patients, issuers, strict=True)):
        record = make_dicom_dataset(np.asarray(draw_photo(index, (96, 72)).convert("L")), "MONOCHROME2", 8)
        record.PatientID, record.IssuerOfPatientID = patient, issuer
        Path(f"{index}.dcm").write_bytes(encode_dicom(record))
    rows = [{"path": f"{index}.dcm", "split": ("train", "test")[index // 2]} for index in range(4)]
    write_csv(Path("labels.csv"), rows)


@pytest.mark.parametrize(
    ("patients", "issuers", "expected_count"),
    [
        (["Anonymized"] * 4, [""] * 4, 0),
        (["001", "002", "001", "002"], ["North", "North", "South", "South"], 0),
        (["001", "002", "1", "002"], ["North", "North", "NORTH", "South"], 1),
        (["001", "002", "001", "003"], ["North", "North", "", ""], 1),
        (["001", "002", "ANON", "ANON"], [""] * 4, None),
    ],
)
def test_dicom_patients_are_identified_by_id_and_issuer(patients, issuers, expected_count):
    write_dicom_dataset(patients, issuers)
    assert (run_gate("leakage").status, count_leaks("leakage")) == (int(expected_count != 0), expected_count)


def test_the_dicom_group_can_be_excluded_or_declared():
    write_dicom_dataset(["X1"] * 4)
    apply_printed_setting(run_gate("leakage"), "exclude_groups")
    assert run_gate("leakage").status == 0
    write_settings("group: [dicom_patient_id]")
    assert count_leaks("leakage") == 2
    run = run_gate()
    assert (run.status, "use a profile that opens them" in run.out) == (1, True)


@pytest.mark.parametrize("blank_split", ["train", "test"])
def test_a_split_without_ids_is_not_measurable_although_images_are_compared(blank_split):
    rows = [
        row | {"patient_id": "" if row["split"] == blank_split else row["path"]} for row in draw_photos(6)
    ]
    write_csv(Path("labels.csv"), rows)
    run = run_gate("leakage")
    assert (run.status, count_leaks("leakage")) == (1, None)
    assert f"rows in {blank_split} have no id in the column patient_id" in run.out
    with pytest.raises(DatacourtError, match="no id in the column patient_id"):
        check_split("labels.csv", range(4), range(4, 6))
    for key in ("exclude_groups", "group_audit"):
        apply_printed_setting(run, key)
        assert run_gate("leakage").status == 0


@pytest.mark.parametrize(
    ("missing_count", "row_count", "expected_count"), [(2, 4, 0), (3, 4, None), (20, 100, 0), (21, 100, None)]
)
def test_missing_ids_are_tolerated_up_to_a_limit(missing_count, row_count, expected_count):
    write_ids(create_ids("a", 50), ["unknown"] * missing_count + create_ids("b", row_count - missing_count))
    assert count_leaks() == expected_count
    if expected_count is None:
        apply_printed_setting(run_gate(), "group_audit")
    assert run_gate().status == 0


def test_an_incomplete_column_affects_only_the_rules_that_depend_on_it():
    write_ids(["a1", "a2"], ["a2", "b1"], lesion_id=["l1", "l2", "", ""])
    write_contract(
        'name: broken, metric: leakage_eval_samples, op: "==", value: 0',
        'name: lower bound, metric: leakage_eval_samples, op: "<=", value: 1, if_applicable: true',
        'name: complete, metric: groups_across_splits, column: patient_id, op: "<=", value: 1',
        'name: blank, metric: groups_across_splits, column: lesion_id, op: "==", value: 0',
    )
    statuses = [outcome.status for outcome in audit("labels.csv", profile="manifest").outcomes]
    assert statuses == ["broken", "not measurable", "met", "not measurable"]


def test_one_fold_without_ids_is_not_measurable():
    rows = [
        {"path": f"{index}.jpg", "fold": index % 10, "patient_id": f"p{index}" if index % 10 else ""}
        for index in range(100)
    ]
    write_csv(Path("labels.csv"), rows)
    run = run_gate()
    assert (run.status, "10 of 10 rows in fold 0 have no id" in run.out) == (1, True)


@pytest.mark.parametrize("unit", ["seconds", "metres"])
@pytest.mark.parametrize("known_count", [0, 12])
def test_a_declared_gap_needs_times_or_positions(unit, known_count):
    def create_cells(template):
        return [template.format(index) if index < known_count else "" for index in range(20)]

    captures = {"timestamp": create_cells("2024-05-14 {:02}:03:07"), "lat": create_cells("{}.5")}
    write_ids(create_ids("a", 10), create_ids("b", 10), **captures, lon=create_cells("2.5"))
    assert run_gate().status == 0
    write_settings(f"holdout: {{gap_{unit}: 5}}")
    run = run_gate()
    assert (run.status, count_leaks()) == (1, None)
    write_settings(f"holdout: {{gap_{unit}: 5, " + re.search(r"`holdout: \{([^`]+)`", run.out)[1])
    assert run_gate().status == 0

    write_settings("")
    write_contract(
        'metric: leakage_eval_samples, op: "==", value: 0',
        f'metric: min_gap_{unit}, op: ">=", value: 5, if_applicable: true',
    )
    statuses = [outcome.status for outcome in audit("labels.csv", profile="manifest").outcomes]
    assert statuses == (["not measurable"] * 2 if known_count else ["met", "left out"])


def test_a_split_of_unreadable_images_is_not_measurable():
    rows = draw_photos(12)
    for row in rows[9:]:
        Path(row["path"]).unlink()
    write_csv(Path("labels.csv"), rows)
    write_contract('metric: leakage_eval_samples, op: "==", value: 0')
    run = run_gate("leakage")
    assert (run.status, "3 of 4 rows in test have no readable image" in run.out) == (1, True)
    apply_printed_setting(run, "preflight")
    assert run_gate("leakage").status == 0


def test_the_guard_matches_a_torchvision_subset_by_path():
    write_ids(["a", "b"], ["a", "b"])
    samples = [(f"{index}.jpg", 0) for index in (0, 2, 1, 3)]
    dataset = SimpleNamespace(samples=samples, class_to_idx={"cat": 0})

    def count_subset_leaks(*index_lists):
        subsets = [SimpleNamespace(dataset=dataset, indices=indices) for indices in index_lists]
        return check_split("labels.csv", *subsets, profile="manifest", raises=False)

    assert (count_subset_leaks([0, 1], [2, 3]), count_subset_leaks([0, 2], [1, 3])) == (0, 2)


def test_a_splitter_rejects_features_whose_index_is_shuffled():
    write_ids(create_ids("a", 4), create_ids("a", 4))
    table = pd.read_csv("labels.csv").assign(size=range(8)).sample(frac=1, random_state=0)
    features = table[["size"]]
    with pytest.raises(DatacourtError, match=r"rows=X\.index"):
        LeakFreeKFold("labels.csv", 2, profile="manifest").split(features)
    for splitter in (
        LeakFreeKFold("labels.csv", 2, profile="manifest", rows=features.index),
        LeakFreeKFold(table, 2, profile="manifest"),
    ):
        for train_rows, test_rows in splitter.split(features):
            assert set(table["patient_id"].iloc[train_rows]).isdisjoint(table["patient_id"].iloc[test_rows])
