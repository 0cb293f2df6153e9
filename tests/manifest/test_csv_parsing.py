"""CSV dialects, encodings, line numbers, malformed files and size limits."""

import csv
import gc
import io
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.formats.delimited import iter_csv_rows
from tests.manifest.helpers import get_parsed_columns, read_manifest_text, read_source
from tests.manifest.mutations import mutated_manifests

CLEAN_CSV = (
    "path,label,split,patient_id\nimg/é.jpg,café,train,007\nimg/b.jpg,NA,val,7\nimg/c.jpg,01,test,007\n"
)
EXPECTED_COLUMNS = [
    ["img/é.jpg", "img/b.jpg", "img/c.jpg"],
    ["café", "NA", "01"],
    ["train", "validation", "test"],
    ["007", "7", "007"],
]
QUOTED_CSV = '"' + CLEAN_CSV.strip().replace(",", '","').replace("\n", '"\n"') + '"'
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "byte order mark": CLEAN_CSV.encode("utf-8-sig"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "utf-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "title": "Image, as exported\n\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n"),
    "empty columns": CLEAN_CSV.replace("\n", ",,\n"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "quotes": QUOTED_CSV,
    "quotes after spaces": QUOTED_CSV.replace(",", ", "),
    "letter case": CLEAN_CSV.replace("path,label", "File Name,CLASS").replace("train", "Training"),
    "backslashes": CLEAN_CSV.replace("img/", ".\\img\\"),
    "dot segments": CLEAN_CSV.replace("img/", "./x/..//img/"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "repeated header": CLEAN_CSV.replace("img/c", "path,label,split,patient_id\nimg/c"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_identically(tmp_path, variant):
    assert (
        get_parsed_columns(read_manifest_text(tmp_path, CSV_VARIANTS[variant], exact_ids=True))
        == EXPECTED_COLUMNS
    )


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("猫", "utf-8"), ("żółć", "utf-8"), ("µm°", "cp1252"), ("Müller €", "cp1252"), ("кошка", "utf-16")],
)
def test_single_non_ascii_cell_is_decoded_exactly(tmp_path, label, encoding):
    rows = "".join(f"{row}.jpg,{label if row == 20 else 'x'}\n" for row in range(40))
    assert read_manifest_text(tmp_path, f"path,label\n{rows}".encode(encoding)).labels[20] == label


def test_line_numbers_include_title_blank_and_multiline_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest = read_manifest_text(
        tmp_path, 'Export\npath,note\na.jpg,"two\nlines"\n\nb.jpg,x\n', "d/labels.csv"
    )
    assert [manifest.format_location(0), manifest.format_location(1)] == ["d/labels.csv:3", "d/labels.csv:6"]


def test_row_order_is_preserved_across_blocks(tmp_path):
    rows = "".join(f"{row}.jpg,{row % 7}\n" for row in range(30_000))
    manifest = read_manifest_text(tmp_path, f"path,label\n{rows}")
    assert list(manifest.labels) == [str(row % 7) for row in range(30_000)]
    assert (manifest.paths[-1], manifest.lines[-1]) == ("29999.jpg", 30_001)


def test_path_spellings_normalize_to_one_location_from_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    spellings = ["a.jpg", "./a.jpg", "~/d/a.jpg", str(tmp_path / "d/a.jpg"), "../d/a.jpg"]
    read_manifest_text(tmp_path, "\n".join(["path", *spellings, "s3://b//a.jpg", "../a.jpg"]), "d/labels.csv")
    for directory in (tmp_path, tmp_path / "d"):
        monkeypatch.chdir(directory)
        manifest = read_source("~/d/labels.csv")
        assert list(manifest.locations) == ["a.jpg"] * 5 + ["s3://b//a.jpg", "../a.jpg"]
        assert (manifest.image_root, manifest.paths[1]) == (str(tmp_path / "d"), "./a.jpg")


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("", None, "nothing was checked"),
        ("path,label\n", None, "nothing was checked"),
        ("a.jpg,cat\nb.jpg,dog\n", None, "no image column"),
        ("path,label,label\na,b,c\n", 1, "2 columns are named 'label'"),
        ("path,label\na,b,c\nd\n", 2, "3 cells and the header has 2"),
        ("path,label\na,b\nd\n", 3, "1 cell and the header has 2"),
        ('path,label\na,"b\nc,d\n', 2, "closing quote"),
        ("path,label\na,b\n,c\n", 3, "path is blank"),
        ("path,label\na,1\nTotal,1\n", 3, "a total"),
        (b"\xd0\xcf\x11\xe0\x00\x00", 1, "Save it as CSV"),
        ("version https://git-lfs.github.com/spec/v1\n", None, "git lfs pull"),
    ],
)
def test_malformed_file_raises_with_its_line(tmp_path, content, line, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_manifest_text(tmp_path, content)
    assert error_info.value.line == line


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "path\n" + "a\n" * 4),
        ("a.csv", "path\n" + "a" * 101),
        ("a.jsonl", '{"path": "a"}\n' * 4),
        ("a.jsonl", '{"path": "' + "a" * 101 + '"}'),
    ],
)
def test_exceeded_limit_names_the_setting_and_restores_global_state(tmp_path, name, content):
    initial_state = csv.field_size_limit(), gc.isenabled()
    with pytest.raises(InputError, match="setting is the limit"):
        read_manifest_text(tmp_path, content, name, max_rows=3, max_cell_length=100)
    assert (csv.field_size_limit(), gc.isenabled()) == initial_state


def test_run_length_encoded_mask_is_within_default_cell_limit(tmp_path):
    assert (
        len(read_manifest_text(tmp_path, f'path,rle\na.jpg,"{"1 " * 200_000}"\n').table["rle"][0]) == 400_000
    )


def test_reading_csv_imports_no_heavy_library(tmp_path):
    read_manifest_text(tmp_path, CLEAN_CSV)
    script = (
        "import sys; from tests.manifest.helpers import read_source; read_source(sys.argv[1]);"
        "sys.exit(bool({'pandas', 'PIL', 'dateutil'} & set(sys.modules)))"
    )
    root = __file__.rpartition("tests")[0]
    subprocess.run([sys.executable, "-c", script, tmp_path / "labels.csv"], check=True, cwd=root)


@given(st.permutations(range(3)), st.permutations(range(4)), st.sampled_from(",;\t"))
def test_row_order_column_order_and_separator_do_not_change_rows(
    tmp_path_factory, row_order, column_order, separator
):
    header, *body = csv.reader(io.StringIO(CLEAN_CSV))
    lines = [
        separator.join(row[index] for index in column_order)
        for row in (header, *(body[index] for index in row_order))
    ]
    manifest = read_manifest_text(tmp_path_factory.getbasetemp(), "\n".join(lines), exact_ids=True)
    assert get_parsed_columns(manifest) == [
        [column[index] for index in row_order] for column in EXPECTED_COLUMNS
    ]


@settings(max_examples=400)
@given(mutated_manifests())
def test_mutated_manifest_parses_or_raises_datacourt_error(tmp_path_factory, mutant):
    name, content = mutant
    directory = tmp_path_factory.getbasetemp() / "mutants"
    try:
        manifest = read_manifest_text(directory, content, name)
    except DatacourtError as error:
        message = str(error)
    else:
        message = manifest.name
        assert {len(cells) for cells in (*manifest.table.values(), manifest.lines)} == {len(manifest)}
    assert str(directory) in message


def test_iter_csv_rows_yields_start_lines_and_skips_empty_rows(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes('\r\npath;note\r\na.jpg;"two\r\nlines"\r\n;\r\nb.jpg'.encode("utf-8-sig"))
    assert list(iter_csv_rows(path)) == [(2, ["path", "note"]), (3, ["a.jpg", "two\nlines"]), (6, ["b.jpg"])]


def test_iter_csv_rows_raises_at_the_line_of_an_unclosed_quote(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text('path,note\na.jpg,x\nb.jpg,"y\nc.jpg,z\n')
    with pytest.raises(InputError, match=r":3: is not valid CSV"):
        list(iter_csv_rows(path))
