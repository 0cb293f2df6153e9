"""The suffixes and extras that the format registry provides to the rest of the package."""

from pathlib import Path

import pytest

from pytest_datacourt import errors
from pytest_datacourt.manifest.write import write_manifest
from tests.manifest.formats.samples import CSV_TEXT
from tests.manifest.helpers import read_manifest_text, read_source


@pytest.mark.parametrize(("suffix", "format_name"), [(".parquet", "Parquet"), (".xlsx", "xlsx")])
def test_missing_extra_is_named_on_read_and_write(tmp_path, monkeypatch, suffix, format_name):
    manifest, path = read_manifest_text(tmp_path, CSV_TEXT), tmp_path / f"new{suffix}"
    write_manifest(manifest, path)
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(errors.DatacourtError, match=rf"Reading {format_name} needs the \[tables\] extra"):
        read_source(path)
    with pytest.raises(errors.DatacourtError, match=rf"Writing {format_name} needs the \[tables\] extra"):
        write_manifest(manifest, path)


def test_unknown_output_suffix_lists_the_writable_formats(tmp_path):
    with pytest.raises(
        errors.DatacourtError, match=r"with \.csv, \.tsv, \.jsonl, \.json, \.parquet or \.xlsx$"
    ):
        write_manifest(read_manifest_text(tmp_path, CSV_TEXT), Path("new.xlsm"))
