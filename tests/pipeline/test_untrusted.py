"""A manifest from a fork's pull request must not put the machine's other files into a report."""

import json
from pathlib import Path

import pytest

from tests.datasets import write_csv
from tests.manifest.helpers import write_files
from tests.pipeline.helpers import build_rows, encode_jpeg, run_audit, write_settings


@pytest.fixture
def private_directory(tmp_path_factory):
    """A directory outside the project, with two identical images that a report would preview."""
    return write_files(tmp_path_factory.mktemp("private"), {"a.jpg": encode_jpeg(0), "b.jpg": encode_jpeg(0)})


def write_manifest(directory):
    return write_csv(Path("labels.csv"), build_rows([f"{directory}/a.jpg"], [f"{directory}/b.jpg"]))


def write_absolute_paths(private_directory):
    return write_manifest(private_directory)


def write_parent_relative_paths(private_directory):
    return write_manifest(f"../{private_directory.name}")


def write_symlinked_paths(private_directory):
    Path("images").symlink_to(private_directory)
    return write_manifest("images")


def write_yolo_lists(private_directory):
    lists = {"t.txt": f"{private_directory}/a.jpg", "v.txt": f"{private_directory}/b.jpg"}
    return write_files(Path(), lists | {"data.yaml": "train: t.txt\nval: v.txt\nnames: [x]"})


def write_coco_with_symlink(private_directory):
    Path("images").symlink_to(private_directory)
    for split, name in (("train", "a.jpg"), ("val", "b.jpg")):
        document = {"images": [{"id": 1, "file_name": name}]}
        write_files(Path(), {f"annotations/instances_{split}.json": json.dumps(document)})
    return "."


def has_image_previews(manifest):
    assert len(run_audit(manifest).report["leaks"]) == 1
    return "data:image/jpeg" in Path("report/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "write_source",
    [
        write_absolute_paths,
        write_parent_relative_paths,
        write_symlinked_paths,
        write_yolo_lists,
        write_coco_with_symlink,
    ],
)
def test_images_outside_the_project_are_previewed_only_if_allowed(private_directory, write_source):
    manifest = write_source(private_directory)
    assert not has_image_previews(manifest)
    write_settings(show_pictures_from=[str(private_directory)])
    assert has_image_previews(manifest)


def test_images_beside_an_external_manifest_are_previewed(private_directory):
    assert has_image_previews(write_csv(private_directory / "labels.csv", build_rows(["a.jpg"], ["b.jpg"])))


def test_yolo_list_error_does_not_quote_an_external_file(private_directory):
    write_files(private_directory, {"notes.txt": "a private sentence\n"})
    status, text, report = run_audit(
        write_files(Path(), {"data.yaml": f"train: {private_directory}/notes.txt\nnames: [x]"})
    )
    assert status == 2
    assert "private sentence" not in text + json.dumps(report)
