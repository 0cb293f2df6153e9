"""Verification detects and locates every change to a written entry."""

import json
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import pytest

import pytest_datacourt
from pytest_datacourt.review.ledger import append_events, encode_entries, read_ledger
from pytest_datacourt.review.model import UndoEvent
from tests.datasets import write_csv
from tests.helpers import add_copy, run_command, write_object_manifest
from tests.review.projects import (
    LABELS,
    append_settings,
    read_all_files,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
)

LEDGER_DIRECTORY = Path("datacourt-ledger")


@pytest.fixture
def files():
    """Three files, of one, three and two entries."""
    for notes in (["a"], ["b", "c", "d"], ["e", "f"]):
        append_events(
            read_ledger(LEDGER_DIRECTORY), [UndoEvent(entry="0", note=note) for note in notes], "ana"
        )
    return sorted(LEDGER_DIRECTORY.glob("*.jsonl"))


def get_verification_error():
    run = run_command("ledger", "verify")
    assert run.status == 1, run
    return run.out


def reorder_lines(file, order):
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[index] for index in order))


def edit_and_rehash(line, old, new):
    """Return `line` with `old` replaced by `new`, and with a valid hash."""
    entry = line.partition(b'"entry":')[2].removesuffix(b"}").replace(old, new)
    return b'{"hash":"%s","entry":%s}\n' % (sha256(entry).hexdigest().encode(), entry)


def test_an_untouched_ledger_verifies(files):
    assert "6 entries verified" in run_successfully("ledger", "verify")
    assert [event.note for event in read_events()] == list("abcdef")


def test_a_missing_ledger_is_empty():
    assert "no entries" in run_successfully("ledger", "verify")
    assert not LEDGER_DIRECTORY.exists()


def test_any_changed_byte_is_detected(files):
    content = files[0].read_bytes()
    for offset in range(len(content)):
        files[0].write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(pytest_datacourt.DatacourtError, match="broken"):
            read_ledger(LEDGER_DIRECTORY)


def test_the_first_of_two_edits_is_reported(files):
    files[1].write_bytes(files[1].read_bytes().replace(b'"note":"c"', b'"note":"x"'))
    files[2].write_bytes(files[2].read_bytes().replace(b'"note":"e"', b'"note":"x"'))
    assert get_verification_error().startswith(
        f"{files[1].as_posix()}:2: the ledger is broken: this entry does not match"
    )


@pytest.mark.parametrize(("file", "line"), [(0, 0), (1, 0), (1, 2), (2, 1)])
def test_an_edit_with_a_recomputed_hash_is_detected(files, file, line):
    lines = files[file].read_bytes().splitlines(keepends=True)
    lines[line] = edit_and_rehash(lines[line].rstrip(), b'"ana"', b'"bob"')
    files[file].write_bytes(b"".join(lines))
    assert files[file].name in get_verification_error()


@pytest.mark.parametrize("order", [(1, 2), (0, 2), (0, 1), (), (1, 0, 2), (0, 2, 1), (2, 1, 0), (0, 0, 1, 2)])
def test_removed_or_reordered_lines_are_detected(files, order):
    reorder_lines(files[1], order)
    assert files[1].name in get_verification_error()


@pytest.mark.parametrize("removed_index", [0, 1, 2])
def test_a_removed_file_is_detected_even_if_it_is_the_newest(files, removed_index):
    files[removed_index].unlink()
    assert "was removed" in get_verification_error()


def test_swapped_files_are_detected(files):
    first, second = (file.read_bytes() for file in files[:2])
    files[0].write_bytes(second)
    files[1].write_bytes(first)
    assert files[0].name in get_verification_error()


@pytest.mark.parametrize("content", [b"<<<<<<< HEAD\n", b"\xff\xfe", b"[]", b"[" * 100_000], ids=range(4))
def test_a_file_with_invalid_content_is_reported(files, content):
    (LEDGER_DIRECTORY / "notes.jsonl").write_bytes(content)
    assert "notes.jsonl:1: the ledger is broken: this line is not an entry" in get_verification_error()


def test_unrelated_files_and_crlf_line_endings_are_ignored(files):
    for name in ("README.md", ".DS_Store", "heads/.DS_Store", f"._{files[0].name}"):
        (LEDGER_DIRECTORY / name).write_text("not an entry")
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert len(read_events()) == 6


def test_a_newer_format_version_requires_an_upgrade(files):
    line = files[0].read_bytes().rstrip()
    files[0].write_bytes(edit_and_rehash(line, b'"format_version":1', b'"format_version":2'))
    assert "has ledger format 2, and this version reads 1. Upgrade" in run_expecting_error("ledger", "verify")


def test_clock_skew_does_not_sort_an_entry_before_its_parent(files):
    last_year = datetime.now(UTC) - timedelta(days=365)
    name, content = encode_entries(
        [UndoEvent(entry="0", note="g")], read_ledger(LEDGER_DIRECTORY).heads, "bob", last_year
    )
    (LEDGER_DIRECTORY / name).write_bytes(content)
    assert [event.note for event in read_events()] == list("abcdefg")


def test_the_gate_and_every_writer_reject_a_broken_ledger(files, photos):
    reorder_lines(files[1], (0, 2))
    before = read_all_files(LEDGER_DIRECTORY)
    for command in (["audit", "--profile=manifest"], ["review", "--keep=img/1.png"], ["export"], ["whatif"]):
        assert "the ledger is broken" in run_expecting_error(command[0], LABELS, *command[1:])
    assert read_all_files(LEDGER_DIRECTORY) == before


def test_the_pytest_plugin_rejects_a_broken_ledger(pytester):
    write_object_manifest(("a", "train"), ("b", "test"))
    options = ("--datacourt-manifest=labels.csv", "--datacourt-profile=manifest", "--datacourt-only")
    append_events(read_ledger(LEDGER_DIRECTORY), [UndoEvent(entry="0")], "ana")
    assert pytester.runpytest(*options).ret == 0
    next(LEDGER_DIRECTORY.glob("*.jsonl")).unlink()
    result = pytester.runpytest(*options)
    assert result.ret != 0
    assert "the ledger is broken" in str(result.stdout) + str(result.stderr)


def test_a_gate_run_never_writes_to_the_ledger(photos):
    run_review("--keep", "img/1.png")
    append_settings("preflight: {override: agreed with the customer}")
    before = read_all_files(LEDGER_DIRECTORY)
    run_command("audit", LABELS, "--report=report")
    assert read_all_files(LEDGER_DIRECTORY) == before


def test_record_stores_the_verdicts_the_override_and_the_report(photos):
    write_csv(Path(LABELS), add_copy(photos, 2, "img/leak.png"))
    append_settings("preflight: {override: agreed with the customer}")
    run_successfully("ledger", "record", LABELS, "--report=report")
    audit, override, report = read_events()
    assert (audit.manifest, audit.passed, audit.metrics["leakage_eval_samples"]) == (LABELS, False, 1)
    assert sha256(Path("img/leak.png").read_bytes()).hexdigest() in audit.verdicts["LEAKAGE_ACTION_NEEDED"]
    saved_json = json.loads(Path("report/audit.json").read_bytes())
    assert (audit.manifest_sha256, audit.settings_sha256) == (
        saved_json["manifest_sha256"],
        saved_json["settings_sha256"],
    )
    assert (override.reason, len(override.blockers)) == ("agreed with the customer", 2)
    assert report.files == {
        path.name: sha256(content).hexdigest() for path, content in read_all_files("report").items()
    }
    output = run_successfully("ledger", "show", "--type=override")
    assert output.endswith('ana  override  labels.csv, 2 blockers ("agreed with the customer")\n')


def test_a_note_is_escaped_in_the_terminal_and_preserved_in_json(photos):
    note = 'two\nlines\u2028 "quoted" \x1b[2J ##[error] é'
    run_review("--keep", "img/1.png", "--note", note)
    output = run_successfully("ledger", "show")
    assert (output.count("\n"), "\x1b" in output, "##[" in output) == (1, False, False)
    assert json.loads(run_successfully("ledger", "show", "--json"))["event"]["note"] == note
    assert "UTF-8" in run_expecting_error("review", LABELS, "--keep", "img/2.png", "--note", "\udcff")
