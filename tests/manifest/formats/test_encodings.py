"""Text that is not UTF-8 gives the right ids, or an error that names the encoding, file and line."""

import json
from pathlib import Path

import pytest

from tests.helpers import run_command
from tests.manifest.formats.samples import CSV_TEXT, add_setting, run_repair

LEAK_HEADLINE = "1 of 11 evaluation images leak"
NON_LATIN_NAMES = [("Иванов", "cp1251"), ("张伟", "gbk"), ("王", "gbk"), ("田中", "cp932"), ("ポチ", "cp932")]
AMBIGUOUS_ID = b"\xcd\xb3".decode("cp1251")  # these bytes are also valid UTF-8


@pytest.mark.parametrize(("name", "encoding"), [("Müller", "cp1252"), ("П-17", "cp1251")])
@pytest.mark.parametrize("is_declared", [False, True])
def test_mixed_encodings_in_one_column_are_an_error(name, encoding, is_declared):
    appended_row = f"b.jpg,{name},test\n".encode(encoding)
    Path("labels.csv").write_bytes(f"path,patient_id,split\na.jpg,{name},train\n".encode() + appended_row)
    if is_declared:
        add_setting(f"encoding: {encoding}")
    run = run_command("audit", "labels.csv")
    assert run.status == 2
    assert "labels.csv:" in run.err
    assert "UTF-8" in run.err
    if name == "Müller":
        assert (
            "labels.csv:2: patient_id 'MÃ¼ller' is UTF-8 text, but other cells were read as Windows-1252"
            in run.err
        )


@pytest.mark.parametrize(("name", "encoding"), NON_LATIN_NAMES)
def test_non_latin_encoding_is_reported_until_declared(name, encoding):
    Path("labels.csv").write_bytes(CSV_TEXT.replace("p2,", f"{name},").encode(encoding))
    run = run_command("audit", "labels.csv")
    assert LEAK_HEADLINE in run.out or run.status == 2
    assert "Windows-1252" in run.out + run.err
    assert "`encoding" in run.out + run.err
    add_setting(f"encoding: {encoding}")
    output = run_command("audit", "labels.csv").out
    assert LEAK_HEADLINE in output
    assert name in output
    assert f"labels.csv is not UTF-8, and was read as {encoding}" in output


@pytest.mark.parametrize("name", ["Müller", "Conceição", "Größe 5 µm²", "«\xa0Été à\xa0» 20\xa0€", "Pääkkö"])
@pytest.mark.parametrize(("encoding", "description"), [("cp1252", "Windows-1252"), ("utf-16", "UTF-16")])
def test_windows_encodings_need_no_setting_and_are_reported(name, encoding, description):
    Path("labels.csv").write_bytes(CSV_TEXT.replace("p2,", f"{name},").encode(encoding))
    output = run_command("audit", "labels.csv").out
    assert LEAK_HEADLINE in output
    assert f"was read as {description}" in output


@pytest.mark.parametrize(
    ("name", "encoding", "setting", "expected_status"),
    [
        ("Müller", "cp1252", "", 1),
        ("П-17", "cp1251", "", 2),
        ("П-17", "cp1251", "encoding: cp1251", 2),
        ("张伟", "gbk", "encoding: gbk", 2),
    ],
)
def test_split_files_in_different_encodings_never_pass(name, encoding, setting, expected_status):
    add_setting(setting)
    Path("train.csv").write_bytes(f"path,patient_id\na.jpg,{name}\n".encode())
    Path("test.csv").write_bytes(f"path,patient_id\nb.jpg,{name}\n".encode(encoding))
    run = run_command("audit", "t*.csv")
    assert run.status == expected_status
    assert "UTF-8" in run.err or "1 of 1 evaluation images leak" in run.out


@pytest.mark.parametrize("suffix", ["json", "jsonl", "tsv"])
def test_encoding_setting_applies_to_every_text_format(suffix):
    add_setting("encoding: cp1251")
    Path("labels.csv").write_bytes(CSV_TEXT.replace("p2,", f"{AMBIGUOUS_ID},").encode("cp1251"))
    run_repair("labels.csv", f"--output=new.{suffix}")
    path = Path(f"new.{suffix}")
    path.write_bytes(
        path.read_bytes().replace(json.dumps(AMBIGUOUS_ID).encode(), f'"{AMBIGUOUS_ID}"'.encode("cp1251"))
    )
    run_repair(path, "--output=again.csv")
    assert f"0.jpg,{AMBIGUOUS_ID},train" in Path("again.csv").read_text(encoding="cp1251")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "labels.csv:2: is not valid utf-8"), ("windows", "not a Python text codec"), ("hex", "codec")],
)
def test_wrong_encoding_setting_is_an_error(encoding, message):
    add_setting(f"encoding: {encoding}")
    Path("labels.csv").write_bytes(CSV_TEXT.replace("p2,", "é,").encode("cp1252"))
    run = run_command("audit", "labels.csv")
    assert (run.status, message in run.err) == (2, True)
