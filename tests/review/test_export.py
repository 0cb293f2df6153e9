"""The new version of a manifest, its logs and its directory tree."""

import os
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest

import pytest_datacourt
from tests.datasets import write_csv
from tests.review.projects import (
    LABELS,
    append_settings,
    read_all_files,
    read_csv,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
)

pytestmark = pytest.mark.usefixtures("photos")

EXPORTED, LOGS = Path("labels.v2.csv"), Path("labels.v2.csv.export")


def verify_checksums(directory):
    """Verify every file that SHA256SUMS lists, and return their names."""
    digests = dict(
        line.split("  ", 1)[::-1]
        for line in (directory / "SHA256SUMS").read_text(encoding="utf-8").splitlines()
    )
    assert {name: sha256((directory / name).read_bytes()).hexdigest() for name in digests} == digests
    return set(digests)


def test_only_consensus_and_adjudication_change_the_manifest(photos):
    run_review(
        "--remove", "img/1.png", "img/3.png", "img/5.png", "--relabel", "img/2.png", "dog", "--note", "=1+1"
    )
    run_review(
        "--remove",
        "img/1.png",
        "--keep",
        "img/3.png",
        "img/5.png",
        "--unsure",
        "img/2.png",
        "img/6.png",
        by="bob",
    )
    run_review("--relabel", "img/5.png", "cat", "--adjudicate", by="cy")
    run_review("--remove", "img/7.png", by="di")
    run_review("--undo", by="di")
    originals = {
        path: content for path, content in read_all_files().items() if path.parts[0] != "datacourt-ledger"
    }

    assert "until adjudicated: 1 disputed image" in run_successfully("export", LABELS)
    new_labels = {"img/2.png": "dog", "img/5.png": "cat"}
    assert read_csv(EXPORTED) == [
        row | {"label": new_labels.get(row["path"], row["label"])}
        for row in photos
        if row["path"] != "img/1.png"
    ]
    assert read_all_files().items() >= originals.items()

    (removed,), relabelled = read_csv(LOGS / "removed.csv"), read_csv(LOGS / "relabelled.csv")
    assert [removed[name] for name in ("path", "line", "reviewers", "notes")] == [
        "img/1.png",
        "3",
        "ana; bob",
        "'=1+1",
    ]
    assert [(row["label"], row["new_label"], row["status"], row["reviewers"]) for row in relabelled] == [
        ("cat", "dog", "decided", "ana"),
        ("dog", "cat", "resolved", "cy"),
    ]
    assert verify_checksums(LOGS) == {"../labels.v2.csv", "export.json", "removed.csv", "relabelled.csv"}
    assert read_events()[-1].output_sha256 == sha256(EXPORTED.read_bytes()).hexdigest()


def test_an_export_without_decisions_is_byte_identical():
    assert pytest_datacourt.export(LABELS).manifest.read_bytes() == Path(LABELS).read_bytes()


def test_exporting_an_export_changes_nothing():
    run_review("--remove", "img/copy.png", "--relabel", "img/2.png", "dog")
    run_successfully("export", LABELS)
    assert "labels.v3.csv: 12 rows; 0 removed, 0 relabelled" in run_successfully("export", EXPORTED)
    assert Path("labels.v3.csv").read_bytes() == EXPORTED.read_bytes()
    assert "labels.v4.csv" in run_successfully("export", LABELS)


def test_image_paths_resolve_from_another_output_directory():
    run_successfully("export", LABELS, "--output=versions/2/data.jsonl")
    assert (
        pytest_datacourt.audit("versions/2/data.jsonl", profile="leakage").metrics["unreadable_fraction"] == 0
    )


def test_a_new_label_uses_the_spelling_of_the_manifest(photos):
    write_csv(Path(LABELS), [row | {"label": "1.0" if row["label"] == "dog" else "0.0"} for row in photos])
    run_review("--relabel", "img/2.png", "1")
    run_successfully("export", LABELS)
    assert read_csv(EXPORTED)[2]["label"] == "1.0"


def test_one_hot_columns_are_relabeled(photos):
    one_hot_rows = [
        {"path": row["path"], "cat": row["label"] == "cat", "dog": row["label"] == "dog"} for row in photos
    ]
    write_csv(Path(LABELS), one_hot_rows)
    run_review("--relabel", "img/2.png", "dog")
    run_successfully("export", LABELS)
    assert read_csv(EXPORTED)[2] == {"path": "img/2.png", "cat": "False", "dog": "True"}


def test_the_tree_is_a_dataset_that_keeps_its_groups(photos):
    append_settings(r"derive: {scene: '^(img)/'}")
    run_review("--remove", "img/1.png", "--relabel", "img/8.png", "dog")
    run_successfully("export", LABELS, "--tree=tree")
    rows = read_csv("tree/manifest.csv")
    assert verify_checksums(Path("tree")) == {"manifest.csv", *(row["path"] for row in rows)}
    assert [row["path"] for row in rows] == [
        f"{row['split']}/{row['label']}/{Path(row['path']).name}" for row in read_csv(EXPORTED)
    ]
    assert {row["scene"] for row in rows} == {"img"}
    copy, original = Path("tree/test/dog/8.png"), Path("img/8.png")
    assert (copy.read_bytes(), copy.samefile(original)) == (original.read_bytes(), False)
    assert len(pytest_datacourt.audit("tree", profile="manifest").manifest) == 12


def test_tree_paths_are_unique_and_inside_the_tree(photos):
    append_settings("task: classification")
    labels = ["../../out", "a/b", "a_b", "Cat", "cat", "CON", "x" * 300, "", "..", "cat", "cat", "cat"]
    rows = []
    for index, label in enumerate(labels):
        Path(str(index)).mkdir()
        rows.append(
            {
                "path": shutil.copy(photos[index]["path"], f"{index}/{'Aa'[index % 2]}.png"),
                "label": label,
                "split": "train",
            }
        )
    write_csv(Path(LABELS), rows)
    run_successfully("export", LABELS, "--tree=deep/down/tree")
    copies = list(Path("deep").rglob("*.png"))
    assert {copy.parents[1] for copy in copies} == {Path("deep/down/tree/train")}
    assert len({str(copy).casefold() for copy in copies}) == 12
    assert len({copy.parent.name.casefold() for copy in copies}) == len(set(labels))
    assert [row["label"] for row in read_csv("deep/down/tree/manifest.csv")] == labels


def test_a_directory_dataset_is_exported_outside_itself():
    run_successfully("export", LABELS, "--tree=tree")
    for name in ("manifest.csv", "SHA256SUMS"):
        Path("tree", name).unlink()
    run_review("--relabel", "train/cat/2.png", "dog", manifest="tree")
    assert "would become part of the dataset" in run_expecting_error(
        "export", "tree", "--tree=tree/train/new"
    )
    run_successfully("export", "tree")
    assert {"path": "tree/train/cat/2.png", "label": "dog", "split": "train"} in read_csv("manifest.v2.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", LABELS], "an export replaces nothing"),
        (["--tree=img"], "an export replaces nothing"),
        (["--tree=new", "--output=new/labels.csv"], "must be outside --tree"),
        (["--tree=new", "--output=labels.doc"], "end its name with"),
        (["--output=labels.csv/new.csv"], "cannot write"),
    ],
)
def test_a_rejected_export_writes_nothing(arguments, message):
    before = read_all_files()
    assert message in run_expecting_error("export", LABELS, *arguments)
    assert read_all_files() == before


def test_unreadable_files_are_reported():
    Path("img/4.png").unlink()
    assert "labels.csv:6: this file cannot be read" in run_expecting_error("export", LABELS, "--tree=tree")
    assert "1 unreadable row" in run_successfully("export", LABELS)
    shutil.rmtree("img")
    assert "no image can be read" in run_expecting_error("export", LABELS)


def test_a_killed_export_leaves_no_output_and_the_rerun_works():
    script = (
        "import os, pytest_datacourt; from pytest_datacourt.api import export as exporting;"
        "exporting.encode_checksums = lambda _: os._exit(9);"  # after the images are copied
        "pytest_datacourt.export('labels.csv', tree='tree')"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(pytest_datacourt.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == 9
    assert not any(path.exists() for path in (Path("tree"), EXPORTED, LOGS))
    run_successfully("export", LABELS, "--tree=tree")
    assert len(verify_checksums(Path("tree"))) == 14
    assert not list(Path().glob(".*partial"))


def test_an_export_changes_only_the_decided_cells():
    content = b"Licence: CC BY\n" + Path(LABELS).read_bytes().replace(b"img/3.png", b'"img/3.png"')
    Path(LABELS).write_bytes(content)
    run_review("--remove", "img/1.png", "--relabel", "img/2.png", "dog")
    run_successfully("export", LABELS)
    expected = content.replace(b"img/1.png,dog,train\r\n", b"").replace(b"/2.png,cat", b"/2.png,dog")
    assert EXPORTED.read_bytes() == expected
