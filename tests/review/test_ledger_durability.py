"""No acknowledged entry is lost, and the ledger is always readable."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.review import ledger as ledger_module
from pytest_datacourt.review.ledger import append_events, read_ledger
from pytest_datacourt.review.model import UndoEvent
from tests.review.projects import LABELS, read_all_files, read_events, run_expecting_error, run_review

LEDGER_DIRECTORY = Path("datacourt-ledger")
WRITER_SCRIPT = """
import sys
from pathlib import Path
from pytest_datacourt.review.model import UndoEvent
from pytest_datacourt.review.ledger import append_events, read_ledger

name, count = sys.argv[1:]
print("ready", flush=True)
input()
{setup_code}
for number in range(int(count)):
    event = UndoEvent(entry="0", note=f"{{name}}{{number}}")
    append_events(read_ledger(Path("datacourt-ledger")), [event], name)
    print(f"{{name}}{{number}}", flush=True)
"""
LIMIT_FILE_SIZE = (
    "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100)); r.setrlimit(r.RLIMIT_CORE, (0, 0))"
)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs limits on file size")


def start_writers(*names, count, setup_code=""):
    """Start processes that append concurrently, and print each entry once it is acknowledged."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    script = WRITER_SCRIPT.format(setup_code=setup_code)
    processes = [
        subprocess.Popen([sys.executable, "-c", script, name, str(count)], text=True, **pipes)
        for name in names
    ]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    return processes


def read_notes():
    return {event.note for event in read_events()}


def append_note(note):
    return append_events(read_ledger(LEDGER_DIRECTORY), [UndoEvent(entry="0", note=note)], "ana")


def test_concurrent_writers_lose_no_entry_and_a_reader_sees_no_error():
    processes = start_writers("a", "b", "c", count=30)
    while any(process.poll() is None for process in processes):
        read_ledger(LEDGER_DIRECTORY)
    outputs = [process.communicate() for process in processes]
    assert [errors for _, errors in outputs] == [""] * 3
    assert read_notes() == {f"{name}{number}" for name in "abc" for number in range(30)}
    assert len(append_note("last").heads) == len(list((LEDGER_DIRECTORY / "heads").iterdir())) == 1


def test_two_appends_to_the_same_head_are_both_kept():
    ledger = append_note("first")
    for name in ("ana", "bob"):
        append_events(ledger, [UndoEvent(entry="0", note=name)], name)
    assert len(read_ledger(LEDGER_DIRECTORY).heads) == 2
    assert len(append_note("joined").entries[-1].body.parents) == 2


def test_a_listing_that_misses_a_parent_is_retried(monkeypatch):
    for note in "abc":
        append_note(note)
    list_ledger = ledger_module._list_ledger
    listing = list_ledger(LEDGER_DIRECTORY)
    incomplete_listings = iter([listing._replace(file_names=listing.file_names[::2])])
    monkeypatch.setattr(
        ledger_module,
        "_list_ledger",
        lambda directory: next(incomplete_listings, None) or list_ledger(directory),
    )
    assert read_notes() == set("abc")


def test_a_killed_writer_loses_no_acknowledged_entry():
    acknowledged = set()
    for entry_count, name in enumerate("abcdef", 1):
        (process,) = start_writers(name, count=10_000)
        acknowledged |= {process.stdout.readline().strip() for _ in range(entry_count)}
        process.kill()
        acknowledged |= set(process.stdout.read().split("\n")[:-1])
        process.communicate()
        assert read_notes() >= acknowledged


@posix_only
def test_a_writer_killed_during_a_write_leaves_no_entry():
    append_note("before")
    restore_default_handler = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    (process,) = start_writers("a", count=1, setup_code=f"{LIMIT_FILE_SIZE}; {restore_default_handler}")
    assert (process.communicate()[0], process.returncode) == ("", -signal.SIGXFSZ)
    assert [file.stat().st_size for file in LEDGER_DIRECTORY.glob(".*.partial")] == [100]
    append_note("after")
    assert read_notes() == {"before", "after"}


@posix_only
def test_a_truncated_write_is_not_acknowledged():
    append_note("before")
    before = read_all_files(LEDGER_DIRECTORY)
    (process,) = start_writers("a", count=1, setup_code=LIMIT_FILE_SIZE)
    acknowledged, errors = process.communicate()
    assert (acknowledged, "cannot write" in errors, read_all_files(LEDGER_DIRECTORY)) == ("", True, before)


def test_a_failed_fsync_is_an_error(photos, monkeypatch):
    run_review("--keep", "img/1.png")
    before = read_all_files(LEDGER_DIRECTORY)

    def fail_with_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    assert "No space left on device" in run_expecting_error(
        "review", LABELS, "--remove", "img/2.png", "img/3.png"
    )
    assert read_all_files(LEDGER_DIRECTORY) == before


def test_an_entry_is_valid_if_its_marker_cannot_be_written(monkeypatch):
    append_note("before")
    write_atomic = ledger_module.write_atomic

    def fail_on_marker(path, content, **options):
        if path.parent.name == "heads":
            raise DatacourtError("No space left on device")
        write_atomic(path, content, **options)

    monkeypatch.setattr(ledger_module, "write_atomic", fail_on_marker)
    append_note("after")
    assert read_notes() == {"before", "after"}
