"""Each dataset layout is detected, and read with the right paths, labels and splits."""

import json
from collections import Counter

import pandas as pd
import pytest

from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import AnnotationIssueType, Task
from tests.manifest.helpers import get_parsed_columns, read_source, write_files

FRAME = pd.DataFrame(
    {
        "file_name": ["a.jpg", "b.jpg"],
        "label": ["007", None],
        "split": ["train", "val"],
        "group_id": [7, None],
    }
)


def get_sorted_rows(manifest):
    blank = [""] * len(manifest)
    return sorted(zip(manifest.locations, manifest.labels or blank, manifest.splits or blank, strict=True))


@pytest.mark.parametrize(
    ("name", "write_table"),
    [
        ("metadata.jsonl", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("rows.json", lambda path: FRAME.to_json(path, orient="records")),
        ("rows.parquet", FRAME.to_parquet),
        ("rows.xlsx", lambda path: FRAME.to_excel(path, startrow=2)),
    ],
)
def test_typed_formats_parse_like_the_source_dataframe(tmp_path, name, write_table):
    write_table(tmp_path / name)
    expected = [["a.jpg", "b.jpg"], ["007", ""], ["train", "validation"], ["7", ""]]
    assert (
        get_parsed_columns(read_source(tmp_path / name)) == get_parsed_columns(read_source(FRAME)) == expected
    )


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.json", "a.jsonl", "a.yaml"])
def test_corrupt_file_raises_input_error(tmp_path, name):
    with pytest.raises(InputError, match=name):
        read_source(write_files(tmp_path, {name: "PK nonsense"}) / name)


def test_dataframe_paths_are_relative_to_image_root_or_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_source(FRAME.set_index("file_name")).image_root == str(tmp_path)
    assert read_source(FRAME, image_root="photos").image_root == str(tmp_path / "photos")


def test_worksheet_titles_give_the_splits(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        for split in ("Train", "Test"):
            pd.DataFrame({"path": [f"{split}.jpg"]}).to_excel(writer, sheet_name=split, index=False)
    assert get_sorted_rows(read_source(tmp_path / "a.xlsx")) == [
        ("Test.jpg", "", "test"),
        ("Train.jpg", "", "train"),
    ]


def test_per_split_tables_are_joined_from_list_glob_or_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(
        tmp_path, {"train.csv": "path,label\na,cat\n", "test.csv": "Path\nb\n", "sample_submission.csv": "x"}
    )
    for source in (["train.csv", "test.csv"], "t*.csv", tmp_path):
        manifest = read_source(source)
        assert get_sorted_rows(manifest) == [("a", "cat", "train"), ("b", "", "test")]
        assert manifest.format_location(manifest.locations.index("b")) == "test.csv:2"
        assert "test.csv lacks 'label'" in manifest.notes[0]


def test_joined_table_without_a_split_raises(tmp_path):
    write_files(tmp_path, {"train.csv": "path\na\n", "more.csv": "path\nb\n"})
    with pytest.raises(InputError, match=r"more\.csv: has no split column"):
        read_source(tmp_path / "*.csv")


@pytest.mark.parametrize(
    "files",
    [
        {f"{split}/metadata.jsonl": '{"file_name": "0.jpg", "label": "mask"}' for split in ("train", "test")},
        {f"{split}/_classes.csv": "filename, mask, set\n0.jpg, 1, 0\n" for split in ("train", "test")},
        {
            f"{split}/_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\n" + "0.jpg,mask,1,1,5,5\n" * 2
            for split in ("train", "test")
        },
        {
            "train.csv": "id,label\n0.jpg,mask",
            "test.csv": "id,label\n0.jpg,mask",
            "train/0.jpg": "",
            "test/0.jpg": "",
        },
    ],
)
def test_equal_file_names_in_split_directories_are_different_locations(tmp_path, files):
    assert get_sorted_rows(read_source(write_files(tmp_path, files))) == [
        ("test/0.jpg", "mask", "test"),
        ("train/0.jpg", "mask", "train"),
    ]


@pytest.mark.parametrize(
    "expected",
    [
        [("train/cat/a.jpg", "cat", "train"), ("val/dog/deep/b.PNG", "dog", "validation")],
        [("cat/test/a.jpg", "cat", "test"), ("dog/train/b.jpg", "dog", "train")],
        [
            ("set/seg_test/seg_test/cat/a.jpg", "cat", "test"),
            ("set/seg_train/seg_train/dog/b.jpg", "dog", "train"),
        ],
        [("bus/a.jpg", "bus", ""), ("car/a.jpg", "car", ""), ("train/a.jpg", "train", "")],
        [("images/test/a.jpg", "", "test"), ("images/train/a.jpg", "", "train")],
        [("set/test/a.jpg", "", "test"), ("set/train/a.jpg", "", "train")],
        [("test/a.jpg", "", "test"), ("train/cat/a.jpg", "cat", "train")],
        [("a.jpg", "", "")],
    ],
)
def test_directory_tree_gives_labels_and_splits(tmp_path, expected):
    write_files(tmp_path, dict.fromkeys([*(row[0] for row in expected), ".hidden/a.jpg", "notes.txt"], ""))
    assert get_sorted_rows(read_source(tmp_path)) == expected


def test_symlinked_split_is_followed_and_cycle_is_skipped(tmp_path):
    write_files(tmp_path, {"train/cat/a.jpg": ""})
    try:
        (tmp_path / "test").symlink_to("train", target_is_directory=True)
        (tmp_path / "train/cat/up").symlink_to("..", target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot create symbolic links")
    assert list(read_source(tmp_path).paths) == ["test/cat/a.jpg", "train/cat/a.jpg"]


def test_empty_directory_raises(tmp_path):
    with pytest.raises(InputError, match="nothing was checked"):
        read_source(tmp_path)


def build_coco_json(*objects):
    return json.dumps(
        {
            "images": [
                {"id": 5, "file_name": "a.jpg", "width": 100, "height": 50, "license": 1, "patient_id": 3}
            ],
            "licenses": [{"id": 1, "name": "CC0"}],
            "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "big cat"}],
            "annotations": [
                {"image_id": 5, "category_id": category_id, "bbox": box} for category_id, box in objects
            ],
        }
    )


def test_coco_gives_classes_metadata_columns_and_annotation_issues(tmp_path):
    files = {
        "annotations/instances_train2017.json": build_coco_json((1, [0, 0, 100.4, 50]), (2, [1, 1, 2, 2])),
        "annotations/instances_val2017.json": build_coco_json((1, [90, 0, 20, 5]), (9, [1, 1, 0, 2])),
        "annotations/captions_val2017.json": "{}",
        "images/train2017/a.jpg": "",
        "images/val2017/a.jpg": "",
    }
    manifest = read_source(write_files(tmp_path, files))
    assert (manifest.task, list(manifest.classes)) == (Task.DETECTION, [("big cat", "dog"), ("dog",)])
    assert (list(manifest.locations), manifest.image_root) == (
        ["train2017/a.jpg", "val2017/a.jpg"],
        str(tmp_path / "images"),
    )
    assert (manifest.table[manifest.columns.licence][0], list(manifest.groups["patient_id"])) == (
        "CC0",
        ["3", "3"],
    )
    assert [(issue.kind, issue.rows) for issue in manifest.annotation_issues] == [
        (AnnotationIssueType.BOX_OUTSIDE, (1,)),
        (AnnotationIssueType.UNKNOWN_CLASS, (1,)),
        (AnnotationIssueType.BOX_DEGENERATE, (1,)),
    ]


@pytest.mark.parametrize(
    ("description", "directory_template"),
    [
        (
            "train: ../train/images\nval: ../val/images\nnames: [no, dog]",
            "{split}/{kind}",
        ),
        (
            "path: elsewhere\ntrain: images/train\nval: val.txt\ntest:\nnames: {0: no, 1: dog}",
            "{kind}/{split}",
        ),
    ],
)
def test_yolo_gives_classes_annotation_issues_and_a_hash_of_label_files(
    tmp_path, monkeypatch, description, directory_template
):
    monkeypatch.chdir(tmp_path)
    objects = "1 0.5 0.5 0.2 0.2\n0 0.1 0.1 0.9 0.1 0.5 1.2\n\n7 0.5 0.5 0.1 0.1\n"
    labels = directory_template.format(split="train", kind="labels") + "/a.txt"
    train, val = (
        directory_template.format(split=split, kind="images") + "/a.jpg" for split in ("train", "val")
    )
    write_files(
        tmp_path, {"data.yaml": description, labels: objects, train: "", val: "", "val.txt": f"./{val}\n"}
    )
    manifest = read_source(tmp_path)
    assert get_sorted_rows(manifest) == [(train, "dog|no", "train"), (val, "", "validation")]
    assert [(issue.kind, issue.file, issue.line) for issue in manifest.annotation_issues] == [
        (AnnotationIssueType.BOX_OUTSIDE, labels, 2),
        (AnnotationIssueType.UNKNOWN_CLASS, labels, 4),
    ]
    write_files(tmp_path, {labels: objects.replace("0.2", "0.3")})
    assert read_source(tmp_path).sha256 != manifest.sha256


def test_real_roboflow_export_has_expected_splits_and_classes(real_data):
    manifest = read_source(real_data / "roboflow_eggs")
    assert Counter(manifest.splits) == {"train": 429, "validation": 165, "test": 68}
    assert (manifest.task, len(set(manifest.labels))) == (Task.CLASSIFICATION, 4)
