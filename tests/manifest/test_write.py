"""Writing a manifest to another file, directory or format."""

import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.write import write_manifest
from tests.manifest.helpers import read_manifest_text, read_source

SOURCE_CSV = (
    '\ufeffNote;path;split\r\n"a;b";./p1_é.jpg;Train\r\n=1+1;p2_b.jpg;val\r\n007;s3://b/p3_c.jpg;val\r\n'
)


def test_output_differs_only_in_the_edits(tmp_path):
    manifest = read_manifest_text(tmp_path, SOURCE_CSV, derive={"patient_id": r"(p\d)_"})
    write_manifest(
        manifest, tmp_path / "new.csv", changes={"split": {2: "Train"}, "why": {0: "x"}}, dropped=[1]
    )
    assert (tmp_path / "new.csv").read_bytes().decode() == (
        '\ufeffNote;path;split;why\r\n"a;b";./p1_é.jpg;Train;x\r\n007;s3://b/p3_c.jpg;Train;\r\n'
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def test_every_format_round_trips_with_rebased_paths(tmp_path, suffix):
    write_manifest(
        read_manifest_text(tmp_path, SOURCE_CSV, "data/labels.csv"), tmp_path / f"out/new.{suffix}"
    )
    assert read_source(tmp_path / f"out/new.{suffix}").table == {
        "Note": ["a;b", "=1+1", "007"],
        "path": ["../data/p1_é.jpg", "../data/p2_b.jpg", "s3://b/p3_c.jpg"],
        "split": ["Train", "val", "val"],
    }


def test_paths_under_declared_image_root_are_not_rebased(tmp_path):
    write_manifest(
        read_manifest_text(tmp_path, "path\na.jpg\n", image_root="photos"), tmp_path / "out/new.csv"
    )
    assert (tmp_path / "out/new.csv").read_text() == "path\na.jpg\n"


def test_xlsx_text_is_not_written_as_a_formula(tmp_path):
    write_manifest(read_manifest_text(tmp_path, SOURCE_CSV), tmp_path / "new.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "new.xlsx").active["A3"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_json_values_keep_their_types(tmp_path):
    record = {"file_name": "a.jpg", "label": 3, "code": "3", "objects": {"bbox": [[1, 2.5]]}, "seen": None}
    write_manifest(read_manifest_text(tmp_path, json.dumps(record), "metadata.jsonl"), tmp_path / "new.jsonl")
    assert json.loads((tmp_path / "new.jsonl").read_text()) == record


@pytest.mark.parametrize("name", ["new.yaml", "new.xlsx"])
def test_unwritable_manifest_raises_and_creates_no_file(tmp_path, name):
    with pytest.raises(DatacourtError, match="cannot"):
        write_manifest(read_manifest_text(tmp_path, "path,note\na,\x07\n"), tmp_path / name)
    assert not (tmp_path / name).exists()


@given(st.text(",;\t\n\"' =é猫a", max_size=8), st.sampled_from(["csv", "tsv", "jsonl"]))
def test_arbitrary_cell_text_round_trips(tmp_path_factory, text, suffix):
    directory = tmp_path_factory.getbasetemp()
    manifest = read_manifest_text(directory, "path,note\na,x\nb, y\n")
    write_manifest(manifest, directory / f"new.{suffix}", changes={"note": {0: text}})
    assert list(read_source(directory / f"new.{suffix}").table["note"]) == [text, " y"]
