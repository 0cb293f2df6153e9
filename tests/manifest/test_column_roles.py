"""Column roles, and the parsing of groups, splits, folds, labels and derived columns."""

import pytest

from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.model import AnnotationIssueType, Task
from pytest_datacourt.manifest.write import get_split_spelling
from tests.manifest.helpers import read_column, read_manifest_text


def test_image_id_is_the_path_column_only_without_another(tmp_path):
    assert read_manifest_text(tmp_path, "image_id,class\nISIC_1,nv\n").columns.path == "image_id"
    manifest = read_manifest_text(tmp_path, "Image_ID,path\nx,a.jpg\n,b.jpg\n")
    assert list(manifest.ids) == ["x", "b.jpg"]


def test_two_candidate_columns_raise_until_one_is_declared(tmp_path):
    content = "path,label,Class\na.jpg,1,cat\n"
    with pytest.raises(InputError, match="'label' and 'Class'"):
        read_manifest_text(tmp_path, content)
    assert list(read_manifest_text(tmp_path, content, columns={"label": "class"}).labels) == ["cat"]
    assert read_manifest_text(tmp_path, content, columns={"label": ""}).task is Task.UNLABELLED


def test_misspelled_group_column_suggests_closest_name(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'skid_id'"):
        read_column(tmp_path, "skid_id", "ab", group=["skidd_id"])


def test_unused_id_like_columns_are_reported(tmp_path):
    rows = [f"{row}.jpg,{row // 2},K-{row // 2},u{row},{row % 2}00,dry" for row in range(8)]
    manifest = read_manifest_text(tmp_path, "\n".join(["path,SkidID,crate,row_id,iso,weather", *rows]))
    assert (manifest.groups, manifest.id_like_columns) == ({}, ("SkidID", "crate"))


@pytest.mark.parametrize(
    ("groups", "labels", "is_group"),
    [("abab", "ABAB", False), ("aaabbb", "000111", False), ("aab", "001", True), ("aabbcc", "000011", True)],
)
def test_automatic_group_that_duplicates_the_label_is_skipped(tmp_path, groups, labels, is_group):
    cells = [f"{group}\t{label}" for group, label in zip(groups, labels, strict=True)]
    manifest = read_column(tmp_path, "group\tlabel", cells)
    assert ("group" in manifest.groups, "mirrors" not in str(manifest.notes)) == (is_group, is_group)
    assert "group" in read_column(tmp_path, "group\tlabel", cells, group=["Group"]).groups


@pytest.mark.parametrize(
    ("cells", "expected_ids"),
    [
        (["p1", " p1 ", "P1"], ["P1", "P1", "P1"]),
        (["", "Unknown", "n/a", "NaN", "-"], [""] * 5),
        (["12", "12.0", "1.0", "012"], ["12", "12", "1.0", "12"]),
        (["NA", "0", "-1"], ["", "0", ""]),
        (["NA", "JS", "-1", "-2"], ["NA", "JS", "-1", "-2"]),
    ],
)
def test_group_ids_are_normalized_and_cells_are_unchanged(tmp_path, cells, expected_ids):
    manifest = read_column(tmp_path, "patient_id", cells)
    assert (list(manifest.groups["patient_id"]), list(manifest.table["patient_id"])) == (expected_ids, cells)


@pytest.mark.parametrize("cells", [["True", "False", "true", ""], ["yes", "No", "yes"]])
def test_boolean_column_is_a_group_only_if_declared(tmp_path, cells):
    manifest = read_column(tmp_path, "original_image", cells)
    assert (manifest.groups, "only boolean values" in manifest.notes[0]) == ({}, True)
    assert "original_image" in read_column(tmp_path, "original_image", cells, group=["original_image"]).groups


def test_repeated_ambiguous_placeholder_gets_a_note(tmp_path):
    assert "'NA' is taken as a real id" in read_column(tmp_path, "patient_id", ["NA", "NA", "JS"]).notes[0]


def test_splits_are_normalized_and_original_spelling_is_kept(tmp_path):
    manifest = read_column(tmp_path, "set", ["TEST", "val", "", "Training"])
    assert list(manifest.splits) == ["test", "validation", "", "train"]
    assert manifest.split_order == ("train", "validation", "test")
    assert "1 of 4" in manifest.notes[0]
    assert get_split_spelling(manifest, "validation") == "val"


def test_nonstandard_splits_must_be_declared(tmp_path):
    cells = ["train", "Holdout"]
    with pytest.raises(InputError, match=r":3: .*splits: \[train, 'Holdout'\]"):
        read_column(tmp_path, "split", cells)
    manifest = read_column(tmp_path, "split", cells, splits=["train", "val", "holdout"])
    assert manifest.split_order == ("train", "holdout")
    assert manifest.notes == ("The declared split 'validation' has no rows.",)


def test_folds_are_normalized_and_minus_one_is_no_fold(tmp_path):
    assert list(read_column(tmp_path, "kfold", ["0.0", "1", "-1", ""]).folds) == ["0", "1", "", ""]


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [
        (["01", "1", "NA", ""], ["01", "1", "NA", ""]),
        (["0.0", "1.0"], ["0", "1"]),
        (["tench, Tinca tinca", "big dog", "big", "dog"], ["tench, Tinca tinca", "big dog", "big", "dog"]),
        (["['a']", "['b']"], ["a", "b"]),
        (["R&amp;D", "cat"], ["R&amp;D", "cat"]),
    ],
)
def test_single_class_cells_are_classification(tmp_path, cells, expected_labels):
    manifest = read_column(tmp_path, "label", cells)
    assert (manifest.task, list(manifest.labels)) == (Task.CLASSIFICATION, expected_labels)


@pytest.mark.parametrize("multilabel_cell", ["b|a", "b; a", "b,a", "b a", "['b', \"a\"]"])
def test_multi_class_cells_are_multilabel(tmp_path, multilabel_cell):
    single_label_cells = ["[a]", "[b]"] if multilabel_cell.startswith("[") else ["a", "b"]
    manifest = read_column(tmp_path, "labels", [multilabel_cell, *single_label_cells, ""])
    assert (manifest.task, manifest.labels[0]) == (Task.MULTILABEL, "a|b")
    assert list(manifest.classes) == [("a", "b"), ("a",), ("b",), ()]


@pytest.mark.parametrize(
    ("cells", "expected_targets"),
    [
        (["0.25", "3", "NA"], [0.25, 3, None]),
        (["0,25", "1,234", "1.234,5"], [0.25, 1.234, 1234.5]),
        (["0.25", "1,234", "2.500"], [0.25, 1234, 2.5]),
        (["25%", "1e-3"], [0.25, 0.001]),
    ],
)
def test_decimal_labels_are_regression_targets(tmp_path, cells, expected_targets):
    manifest = read_column(tmp_path, "target", cells)
    assert (manifest.task, manifest.labels, list(manifest.targets)) == (
        Task.REGRESSION,
        None,
        expected_targets,
    )


def test_declared_task_overrides_inference(tmp_path):
    assert list(read_column(tmp_path, "label", ["1", "2"], task="regression").targets) == [1, 2]
    assert list(read_column(tmp_path, "label", ["1.1", "a|b"], task="classification").labels) == [
        "1.1",
        "a|b",
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["0.5", "1.5", "2 kg"], ":4: .*not a number"), (["1", "2", "1,2"], ":4: .*task: regression, or")],
)
def test_invalid_or_ambiguous_target_raises(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        read_column(tmp_path, "label", cells)


def test_one_hot_columns_are_labels_but_flags_are_not(tmp_path):
    assert list(read_column(tmp_path, "cat\tmask", ["1\t0", "0\t1"]).labels) == ["cat", "mask"]
    assert list(read_column(tmp_path, "dog\tcat", ["1\t1", "0\t0"]).classes) == [("cat", "dog"), ()]
    assert read_column(tmp_path, "flash\tblurry\tiso", ["1\t1\t50", "0\t0\t80"]).labels is None


def test_labels_differing_by_case_or_spaces_are_annotation_issues(tmp_path):
    manifest = read_column(tmp_path, "label", ["cat", "cat", "Cat", "cat ", "dog"])
    (issue,) = manifest.annotation_issues
    assert (issue.kind, issue.rows, issue.line) == (AnnotationIssueType.LABEL_SPELLING, (2, 3), 4)
    assert list(manifest.labels) == ["cat", "cat", "Cat", "cat", "dog"]


def test_derived_columns_get_roles_and_a_note(tmp_path):
    derive = {"patient_id": r"(p\d+)_", "time": r"(\d{8}_\d{6})"}
    manifest = read_manifest_text(tmp_path, "path\nx\\p1_19700102_000010.jpg\nother.jpg\n", derive=derive)
    assert (list(manifest.groups["patient_id"]), list(manifest.times)) == (["p1", ""], [86_410, None])
    assert manifest.derived == ("patient_id", "time")
    assert "inferred from the paths of 1 of 2" in manifest.notes[0]


@pytest.mark.parametrize(
    ("pattern", "message"), [("(", "not a regular"), ("a", "parentheses"), ("(z)", "no path")]
)
def test_invalid_derive_pattern_raises(tmp_path, pattern, message):
    with pytest.raises(DatacourtError, match=message):
        read_manifest_text(tmp_path, "path\na.jpg\n", derive={"site": pattern})


@pytest.mark.parametrize("variant", ["cat.", "\N{FULLWIDTH LATIN SMALL LETTER C}at"])
def test_labels_differing_by_final_period_or_width_are_annotation_issues(tmp_path, variant):
    (issue,) = read_column(tmp_path, "label", ["cat", "cat", variant]).annotation_issues
    assert (issue.kind, issue.line) == (AnnotationIssueType.LABEL_SPELLING, 4)
