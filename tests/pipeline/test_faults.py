"""Faults of the environment: a corrupt cache, a full disk, SIGINT and SIGKILL."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipeline.helpers import (
    FILES,
    read_report,
    run_audit,
    run_python,
    summarize_findings,
    write_leaky_dataset,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

AUDIT_ARGUMENTS = ("audit", "labels.csv", "--profile=leakage", "--report=report", "--workers=1")
DATABASE_PATH = Path(".datacourt_cache/cache-v1.sqlite")
DISTINCT_FILE_COUNT = len(set(FILES.values()))


@pytest.fixture
def expected():
    return summarize_findings(run_audit(write_leaky_dataset(), "--cache=other cache").report)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize("damage", ["flipped bytes", "truncated", "noise", "emptied"])
def test_corrupt_cache_gives_equal_findings_and_is_rebuilt(expected, damage):
    run_audit()
    content, rng = bytearray(DATABASE_PATH.read_bytes()), random.Random(0)
    for index in rng.sample(range(len(content)), 200):
        content[index] ^= 0xFF
    damaged = {
        "flipped bytes": content,
        "truncated": DATABASE_PATH.read_bytes()[:30_000],
        "noise": rng.randbytes(9000),
    }
    DATABASE_PATH.write_bytes(damaged.get(damage, b""))
    reports = [run_audit().report for _ in range(3)]
    assert [summarize_findings(report) for report in reports] == [expected] * 3
    assert reports[0]["images_decoded"] > reports[-1]["images_decoded"] == 0


def test_read_only_cache_is_read_and_not_modified(expected):
    run_audit()
    DATABASE_PATH.chmod(0o444)
    DATABASE_PATH.parent.chmod(0o555)
    if os.access(DATABASE_PATH, os.W_OK):
        pytest.skip("file permissions do not apply to this user")
    Path("bad.jpg").write_text("other text")
    files_before, report = read_files(DATABASE_PATH.parent), run_audit().report
    assert (summarize_findings(report), report["images_decoded"], read_files(DATABASE_PATH.parent)) == (
        expected,
        1,
        files_before,
    )


def test_regular_file_at_the_cache_path_is_not_modified(expected):
    DATABASE_PATH.parent.write_text("mine")
    assert (summarize_findings(run_audit().report), DATABASE_PATH.parent.read_text()) == (expected, "mine")


def test_concurrent_runs_share_one_cache(expected):
    command = [sys.executable, "-m", "pytest_datacourt", *AUDIT_ARGUMENTS]
    processes = [
        subprocess.Popen([*command, f"--report={index}/report"], stdout=subprocess.DEVNULL)
        for index in range(2)
    ]
    assert [process.wait(120) for process in processes] == [1, 1]
    assert [summarize_findings(read_report(f"{index}/report")) for index in range(2)] == [expected] * 2
    assert run_audit().report["images_decoded"] == 0


# RLIMIT_FSIZE makes writes fail midway, as a full disk does.
FULL_DISK_SCRIPT = """
import resource, sys
from pytest_datacourt.cli import main

sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
sys.exit(main(sys.argv[2:]))
"""


def test_cache_write_failure_does_not_change_findings(expected):
    process = run_python("-c", FULL_DISK_SCRIPT, "40000", "audit", "labels.csv", "--profile=leakage")
    assert (process.returncode, process.stderr) == (1, "")
    assert "3 of 6 evaluation images leak | 3 duplicate families" in process.stdout
    assert summarize_findings(run_audit().report) == expected


def test_report_write_failure_stops_the_run_and_leaves_no_partial_file(expected):
    files_before = read_files("report")
    process = run_python("-c", FULL_DISK_SCRIPT, "2000", *AUDIT_ARGUMENTS)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert "cannot write" in process.stderr
    assert read_files("report").keys() <= files_before.keys()
    assert read_report()["passed"] is False


# Sends the signal to itself just before the third batch is decoded.
SIGNAL_SCRIPT = """
import itertools, os, signal, sys, time
from pytest_datacourt.cli import main
from pytest_datacourt.images import extract

def measure_after_signal(contents, measures, batches=itertools.count(), measure=extract.measure_contents):
    if next(batches) == 2:
        os.kill(os.getpid(), int(sys.argv[1]))
        time.sleep(0.3)
    return measure(contents, measures)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
extract.measure_contents = measure_after_signal
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_signaled_run_keeps_cached_results_and_leaves_no_process(expected, name, status):
    command = [sys.executable, "-c", SIGNAL_SCRIPT, str(signal.Signals[name].value), *AUDIT_ARGUMENTS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, b"Traceback" in errors) == (status, False)
    assert set(read_files("report")) == {"audit.json", "junit.xml", "summary.md"}
    assert b'"error"' in read_files("report")["audit.json"]
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    report = run_audit().report
    assert summarize_findings(report) == expected
    assert 0 < report["images_decoded"] <= DISTINCT_FILE_COUNT - 8
