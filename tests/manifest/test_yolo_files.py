"""A YOLO dataset's text files in other encodings and line endings."""

from pathlib import Path

import pytest

from tests.helpers import run_command
from tests.manifest.helpers import read_source, write_files

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DESCRIPTION = "names: [cat]\ntrain: train.txt\nval: val.txt\n"


def test_the_encoding_setting_applies_to_image_lists():
    files = {"data.yaml": DESCRIPTION, "train.txt": "кошка.jpg\n".encode("cp1251"), "val.txt": "b.jpg\n"}
    manifest = read_source(write_files(Path("data"), files), encoding="cp1251")
    assert list(manifest.paths) == ["кошка.jpg", "b.jpg"]
    assert "train.txt is not UTF-8" in manifest.notes[0]


def test_stamp_ignores_label_file_line_endings_but_not_box_changes():
    settings = "manifest: data/data.yaml\nprofile: manifest\nstamped: [results.md]\n"
    settings += "derive: {object_id: '^(.)'}\n"
    contract = 'datacourt: 1\nrules: [{metric: stale_stamps, op: "==", value: 0}]\n'
    write_files(Path(), {"datacourt.yaml": settings, "contracts/main.yaml": contract})
    files = {"data.yaml": DESCRIPTION, "train.txt": "a.jpg\n", "val.txt": "b.jpg\n"}
    write_files(Path("data"), files | {"a.txt": "0 0.5 0.5 0.1 0.1\n"})
    Path("results.md").write_text(run_command("stamp").out, encoding="utf-8")

    write_files(Path("data"), {"a.txt": "0 0.5 0.5 0.1 0.1\r\n"})
    assert run_command("audit").status == 0
    write_files(Path("data"), {"a.txt": "0 0.5 0.5 0.2 0.1\r\n"})
    assert run_command("audit").status == 1
