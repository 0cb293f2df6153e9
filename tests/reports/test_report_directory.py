"""The report directory never changes the audit, and never shows the verdict of an earlier run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import pytest_datacourt
from tests.datasets import write_csv
from tests.helpers import (
    add_copy,
    draw_photos,
    read_saved_audit,
    run_command,
    write_contract,
    write_object_manifest,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource limits")

CLEAN_OBJECTS = ("a", "train"), ("b", "train"), ("c", "test")
NO_LEAKS = 'metric: leakage_eval_samples, op: "==", value: 0'
PYTEST_ARGUMENTS = ("-m", "pytest", "-p", "datacourt", "--datacourt-manifest=labels.csv")
INTERFACES = {
    "command": ("-m", "pytest_datacourt", "audit", "labels.csv"),
    "python": ("-c", "import pytest_datacourt; pytest_datacourt.audit('labels.csv')"),
    "pytest": PYTEST_ARGUMENTS,
    "xdist": (*PYTEST_ARGUMENTS, "-p", "xdist", "-n1"),
}
SETTINGS = "profile: manifest\nreport: report\nplugins: [hooks.py]\n"
BADGE_HOOK = "def datacourt_report(folder):\n    (folder / 'badge.svg').write_text('passing')\n"


def write_plugin(hook_source):
    Path("hooks.py").write_text(f"import os, sys\nfrom pytest_datacourt import *\n\n@hookimpl\n{hook_source}")


def run_python(*arguments, **options):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False, **options
    )


@pytest.fixture
def _passing_report(in_tmp_path):
    write_object_manifest(*CLEAN_OBJECTS)
    write_contract(NO_LEAKS)
    write_plugin(BADGE_HOOK)
    Path("datacourt.yaml").write_text(SETTINGS)
    assert run_command("audit", "labels.csv").status == 0
    assert Path("report/badge.svg").exists()
    Path("report/notes.txt").write_text("the user's own file")


def assert_error_report():
    assert {path.name for path in Path("report").iterdir()} == {
        "audit.json",
        "junit.xml",
        "summary.md",
        "notes.txt",
    }
    assert read_saved_audit()["passed"] is False
    assert "<error" in Path("report/junit.xml").read_text()
    assert "❌" in Path("report/summary.md").read_text("utf-8")


def write_photos_with_gps_tag():
    rows = add_copy(draw_photos(24), 0, "img/copy.png")
    exif = Image.Exif()
    exif[0x8825] = {1: "N", 2: (48.0, 8.0, 0.0), 3: "E", 4: (11.0, 34.0, 0.0)}
    for row in rows[1:12]:
        with Image.open(row["path"]) as image:
            image.save(row["path"], exif=exif)
    write_csv(Path("labels.csv"), rows)


def test_report_base_and_privacy_rule_change_no_result():
    write_photos_with_gps_tag()
    write_contract(NO_LEAKS)
    expected = pytest_datacourt.audit("labels.csv")
    with_report = pytest_datacourt.audit("labels.csv", report="report")
    with_base = pytest_datacourt.audit("labels.csv", base="report")
    write_contract(NO_LEAKS, 'metric: privacy_gps_tags, op: "==", value: 0')
    with_rule = pytest_datacourt.audit("labels.csv")

    assert with_rule.metrics["privacy_gps_tags"] == 11
    assert (with_report.metrics, with_report.outcomes) == (expected.metrics, expected.outcomes)
    for actual in (with_report, with_base, with_rule):
        assert (actual.cases, actual.preflight, actual.debt) == (
            expected.cases,
            expected.preflight,
            expected.debt,
        )
        assert {item for item in expected.metrics.items() if item[1] is not None} <= actual.metrics.items()


def test_privacy_setting_from_the_message_enables_the_scan():
    write_photos_with_gps_tag()
    Path("datacourt.yaml").write_text(pytest_datacourt.audit("labels.csv").privacy.reason.split("`")[1])
    audit = pytest_datacourt.audit("labels.csv")
    assert audit.metrics["privacy_gps_tags"] == 11
    assert any(reason.code == "PRIVACY_FLAG" for case in audit.cases for reason in case.reasons)


@requires_posix
@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize(
    ("interface", "signal_name", "hook"),
    [
        ("command", "SIGINT", "datacourt_report"),
        ("command", "SIGKILL", "datacourt_report"),
        ("python", "SIGKILL", "datacourt_metrics"),
        ("xdist", "SIGTERM", "datacourt_report"),
    ],
)
def test_signal_leaves_an_error_report(interface, signal_name, hook):
    write_plugin(f"def {hook}():\n    os.kill(os.getpid(), {getattr(signal, signal_name)})\n")
    # A background job inherits an ignored SIGINT.
    result = run_python(
        *INTERFACES[interface], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert result.returncode not in (0, 1)
    assert_error_report()


@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize(
    ("file", "source"),
    [("conftest.py", "import absent_module"), ("test_user.py", "def test_user(): raise KeyboardInterrupt")],
)
def test_pytest_that_stops_outside_the_audit_leaves_an_error_report(file, source):
    Path(file).write_text(source)
    assert run_python(*PYTEST_ARGUMENTS).returncode in (2, 4)
    assert_error_report()


@pytest.mark.usefixtures("_passing_report")
def test_commands_that_write_no_report_keep_it():
    assert run_python(*PYTEST_ARGUMENTS, "--collect-only").returncode == 0
    assert run_command("stamp", "absent.csv").status == 2
    assert read_saved_audit()["passed"] is True


@requires_posix
@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize(("max_file_bytes", "expected_file_count"), [(0, 1), (4000, 4)])
def test_write_error_publishes_no_file(max_file_bytes, expected_file_count):
    import resource

    Path("datacourt.yaml").write_text("profile: manifest\nreport: report\n")
    result = run_python(
        "-B",
        *INTERFACES["command"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
    )
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
    assert len(list(Path("report").iterdir())) == expected_file_count
    if max_file_bytes:
        assert_error_report()


@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("datacourt.yaml", f"{SETTINGS}profil: fast\n"),
        ("datacourt.yaml", f"group: [unclosed\n{SETTINGS}"),
        ("contracts/main.yaml", "rules: ["),
        ("hooks.py", "import absent_module"),
    ],
)
@pytest.mark.parametrize("uses_command", [True, False])
def test_invalid_configuration_leaves_an_error_report(file, text, uses_command):
    Path(file).write_text(text)
    if uses_command:
        assert run_command("audit", "labels.csv").status == 2
    else:
        with pytest.raises(pytest_datacourt.DatacourtError):
            pytest_datacourt.audit("labels.csv")
    assert_error_report()


def test_report_does_not_overwrite_the_manifest():
    content = write_object_manifest(*CLEAN_OBJECTS, name="samples.csv").read_bytes()
    run = run_command("audit", "samples.csv", "--profile=manifest", "--report=.")
    assert (run.status, Path("samples.csv").read_bytes()) == (2, content)


@pytest.mark.parametrize("base", ["report", "report/audit.json"])
def test_only_a_passing_run_becomes_the_next_base(base):
    def audit_objects(*objects, options=(f"--base={base}", "--report=report")):
        write_object_manifest(*objects)
        return run_command("audit", "labels.csv", "--profile=manifest", *options).status

    write_contract(f"{NO_LEAKS}, scope: new")
    old_leak, new_leak = ("a", "test"), ("b", "test")
    assert [audit_objects(*CLEAN_OBJECTS, old_leak) for _ in range(2)] == [2, 2]  # there is no base yet
    assert audit_objects(*CLEAN_OBJECTS, old_leak, options=["--report=report"]) == 1
    assert [audit_objects(*CLEAN_OBJECTS, old_leak, new_leak) for _ in range(2)] == [1, 1]
    assert audit_objects(*CLEAN_OBJECTS, old_leak, new_leak, options=[f"--base={base}"]) == 1
    assert audit_objects(*CLEAN_OBJECTS, ("d", "tset")) == 2
    assert audit_objects(*CLEAN_OBJECTS, old_leak) == 0
    assert audit_objects(*CLEAN_OBJECTS, ("d", "tset")) == 2
    assert [audit_objects(*CLEAN_OBJECTS) for _ in range(2)] == [0, 0]
    assert audit_objects(*CLEAN_OBJECTS, old_leak) == 1
    assert audit_objects(*CLEAN_OBJECTS, old_leak, options=["--report=report"]) == 1  # replaces the base
    assert audit_objects(*CLEAN_OBJECTS, old_leak) == 0


@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize("command", ["audit", "diff --base=labels.csv", "split", "stamp", "export", "whatif"])
def test_unexpected_exception_is_exit_status_2(command, monkeypatch):
    monkeypatch.setattr("pytest_datacourt.pipeline.audit.read_manifest", lambda *_: 1 // 0)
    run = run_command(*command.split(), "labels.csv")
    assert run.status == 2
    assert "crashed at test_report_directory.py" in run.err


@pytest.mark.usefixtures("_passing_report")
@pytest.mark.parametrize(
    ("interface", "hook_source"),
    [
        ("command", "def datacourt_report():\n    sys.exit(0)\n"),
        ("pytest", "def datacourt_metrics():\n    return 1 // 0\n"),
        ("xdist", "def datacourt_report():\n    sys.exit(0)\n"),
    ],
)
def test_plugin_crash_is_exit_status_2(interface, hook_source):
    write_plugin(hook_source)
    result = run_python(*INTERFACES[interface])
    output = result.stdout + result.stderr
    assert (result.returncode, "crashed at hooks.py" in output, "Traceback" in output) == (2, True, False)
    assert_error_report()


def test_crash_of_a_stage_that_no_rule_reads_fails_the_run(monkeypatch, pytester):
    write_object_manifest(*CLEAN_OBJECTS)
    write_contract(NO_LEAKS)
    monkeypatch.setattr("pytest_datacourt.checks.groups.detect.audit_groups", lambda *_: 1 // 0)
    run = run_command("audit", "labels.csv", "--profile=manifest", "--report=report")
    assert (run.status, read_saved_audit()["passed"]) == (2, False)
    assert "the groups stage crashed" in run.out
    assert pytester.runpytest_inprocess(PYTEST_ARGUMENTS[-1], "--datacourt-profile=manifest").ret == 2
