import json
import textwrap
from hashlib import sha256
from pathlib import Path

import pytest

from pytest_datacourt import stamp
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract, write_object_manifest

OBJECT_SPLITS = [("a", "train"), ("b", "train"), ("a", "test"), ("c", "test")]


@pytest.fixture(autouse=True)
def _project(in_tmp_path):
    Path("datacourt.yaml").write_text("manifest: labels.csv\nprofile: manifest\n")
    write_object_manifest(*OBJECT_SPLITS)


def check_document(text, encoding="utf-8"):
    Path("results.md").write_text(text, encoding=encoding)
    return run_command("stamp", "--check", "results.md")


def test_stamp_has_leak_count_and_manifest_hash():
    current = stamp()
    assert (current.leaked, current.evaluated) == (1, 2)
    assert run_command("stamp").out == f"{current}\n"
    assert json.loads(run_command("stamp", "--format=json").out)["manifest_sha256"] == current.manifest_sha256


@pytest.mark.parametrize("output_format", ["text", "markdown", "json"])
def test_stamp_is_valid_until_manifest_changes(output_format):
    document = f"# Results\n\n{run_command('stamp', f'--format={output_format}').out}\naccuracy 0.9\n"
    assert check_document(document).status == 0
    write_object_manifest(*OBJECT_SPLITS, ("d", "train"))
    result = check_document(document)
    assert result.status == 1
    assert "results.md:3 has an old stamp: the manifest has changed since\n" in result.out


def test_wrapped_utf16_and_nested_stamps_are_parsed():
    assert check_document(textwrap.fill(str(stamp()), 30, break_long_words=False)).status == 0
    assert check_document(f"é {stamp()}", "utf-16").status == 0
    fields = dict(reversed(json.loads(run_command("stamp", "--format=json").out).items()))
    assert check_document(json.dumps({"run": {"stamp": fields}}, indent=2)).status == 0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda line: line.replace("1 of 2", "0 of 2"), "1 of 2 leak, not 0 of 2"),
        (lambda line: f"{line}\n{line.replace('1 of 2', '0 of 2')}", "results.md:2 has an old stamp"),
        (lambda line: line.replace("labels.csv", "gone.csv"), "it names gone.csv"),
        (lambda line: line.replace(" v1", " v2"), "another format version"),
        (lambda line: line[:-4], "cannot be read"),
        (lambda line: '{"datacourt_stamp": 1}', "cannot be read"),
        (lambda line: "0 of 2 images leak", "has no stamp of labels.csv"),
    ],
)
def test_edited_or_missing_stamp_fails_check(edit, message):
    result = check_document(edit(str(stamp())))
    assert result.status == 1
    assert message in result.out


def test_one_document_can_have_stamps_of_two_manifests():
    other = write_object_manifest(*OBJECT_SPLITS[1:], name="my `other` set.csv")
    assert check_document(f"{stamp()}\n{stamp(other)}").status == 0
    assert run_command("stamp", other, "--check", "results.md").status == 0
    assert check_document(str(stamp(other))).status == 1


def test_replaced_image_makes_stamp_stale_with_unchanged_manifest():
    rows = draw_photos()
    write_csv(Path("labels.csv"), [row | {"object_id": row["path"]} for row in rows])
    Path("results.md").write_text(str(stamp(profile="leakage")))
    assert "compared no images" in run_command("stamp", "--check", "results.md").err
    add_copy(rows, 0, rows[-1]["path"])
    assert "1 of 4 leak, not 0 of 4" in run_command("stamp", "--profile=leakage", "--check", "results.md").out


def test_missing_documents_or_unmeasurable_leakage_is_an_error():
    assert run_command("stamp", "--check").status == 2
    assert run_command("stamp", "--check", "reports/*.md").status == 2
    write_object_manifest(("a", "train"), ("b", "train"))
    assert "not measurable" in run_command("stamp").err


def test_audit_fails_on_stale_stamp():
    write_contract('metric: stale_stamps, op: "==", value: 0')
    assert "name no `stamped` documents" in run_command("audit").out
    with Path("datacourt.yaml").open("a") as settings:
        settings.write("stamped: ['**/result*.md']\n")
    assert run_command("audit").status == 2
    Path("results.md").write_text(f"\n{stamp()}")
    assert run_command("audit").status == run_command("stamp", "--check").status == 0
    write_object_manifest(*OBJECT_SPLITS[1:])
    result = run_command("audit")
    assert result.status == 1
    assert "results.md:2 has an old stamp" in result.out


def write_split_files(*line_endings):
    for split, line_ending in zip(("train", "test"), line_endings, strict=True):
        lines = ["path,object_id", f"{split}.jpg,a", f"{split}2.jpg,{split}", ""]
        Path(f"{split}.csv").write_bytes(line_ending.join(lines).encode())


@pytest.mark.parametrize(("old_ending", "new_ending"), [(b"\n", b"\r\n"), (b"\r\n", b"\n")])
def test_stamp_is_valid_after_line_ending_conversion(old_ending, new_ending):
    path = Path("labels.csv")
    content = path.read_bytes().replace(b"\r\n", old_ending)
    path.write_bytes(content)
    document = str(stamp())
    assert document.endswith(sha256(content).hexdigest()[:16])
    path.write_bytes(content.replace(old_ending, new_ending))
    assert check_document(document).status == 0
    write_contract('metric: stale_stamps, op: "==", value: 0')
    with Path("datacourt.yaml").open("a") as settings:
        settings.write("stamped: [results.md]\n")
    assert run_command("audit").status == 0
    path.write_bytes(path.read_bytes().replace(b"1.jpg", b"9.jpg"))
    assert check_document(document).status == 1


def test_stamp_of_mixed_line_endings_is_valid_after_conversion():
    path = Path("labels.csv")
    path.write_bytes(path.read_bytes() + b"9.jpg,z,train\n")
    document = str(stamp())
    assert check_document(document).status == 0
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    assert check_document(document).status == 0


@pytest.mark.parametrize("line_endings", [("\n", "\n"), ("\r\n", "\r\n"), ("\n", "\r\n")])
def test_stamp_of_one_file_per_split_is_valid_after_line_ending_conversion(line_endings):
    write_split_files(*line_endings)
    Path("results.md").write_text(str(stamp("t*.csv")))
    for line_ending in ("\n", "\r\n"):
        write_split_files(line_ending, line_ending)
        assert run_command("stamp", "t*.csv", "--check", "results.md").status == 0
