"""The gate under pytest, in a subprocess."""

import re
from pathlib import Path

import junitparser
import pytest

from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, read_saved_audit, write_contract, write_object_manifest

GATE_OPTIONS = ("--datacourt-manifest=labels.csv", "--datacourt-profile=manifest")
CLEAN_ROWS = ("a", "train"), ("a", "train"), ("b", "test")
LEAKY_ROWS = ("a", "train"), ("a", "test"), ("b", "test")
NO_LEAKS = 'metric: leakage_eval_samples, op: "==", value: 0'
HEAVY_MODULES = {"numpy", "pandas", "PIL", "cv2", "faiss", "sklearn"}

PRINT_MODULES_CONFTEST = """
import sys
def pytest_unconfigure():
    print("modules:", *sys.modules)
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    def run_pytest(*arguments):
        return pytester.runpytest_subprocess("-p", "datacourt", "-W", "error", *arguments)

    # Other installed plugins only slow these runs down.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return run_pytest


def parse_loaded_modules(result):
    return set(next(line for line in result.outlines if line.startswith("modules:")).split())


def read_junit_cases(path):
    return {case.name: case for suite in junitparser.JUnitXml.fromfile(path) for case in suite}


def test_run_without_manifest_imports_no_heavy_module(pytester, run_pytest):
    pytester.makeconftest(PRINT_MODULES_CONFTEST)
    pytester.makepyfile("def test_plain(): pass")
    result = run_pytest()
    result.assert_outcomes(passed=1)
    modules = parse_loaded_modules(result)
    assert not modules & (HEAVY_MODULES | {"yaml", "msgspec"})
    package_modules = {name for name in modules if name.startswith("pytest_datacourt")}
    assert package_modules == {
        "pytest_datacourt",
        "pytest_datacourt.plugin",
        "pytest_datacourt.config",
        "pytest_datacourt.config.options",
    }


def test_collect_only_runs_no_audit_and_imports_no_heavy_module(pytester, run_pytest):
    pytester.makeconftest(PRINT_MODULES_CONFTEST)
    result = run_pytest("--datacourt-manifest=absent.csv", "--collect-only", "-q")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["datacourt::leakage_eval_samples"])
    assert not parse_loaded_modules(result) & HEAVY_MODULES


def test_failure_text_is_equal_in_terminal_and_both_junit_files(run_pytest):
    write_csv(Path("labels.csv"), add_copy(draw_photos(), 0, "img/copy.png", label="dog"))
    write_contract(
        NO_LEAKS, 'metric: samples, op: ">", value: 1', 'metric: duplicate_image_ids, op: "==", value: 0'
    )
    result = run_pytest("--datacourt-manifest=labels.csv", "--datacourt-report=report", "--junitxml=own.xml")

    result.assert_outcomes(failed=1, passed=2)
    assert result.ret == 1
    first_line = "leakage_eval_samples is 1, must be == 0 | "
    first_line += "1 of 5 evaluation images leak | 1 duplicate family | preflight BLOCKED"
    finding_line = "labels.csv:14 img/copy.png is an exact copy of img/0.png (line 2) in train; "
    finding_line += "labels conflict (dog, cat)"
    assert first_line in result.outlines
    assert finding_line in result.stdout.str()
    for file in ("own.xml", "report/junit.xml"):
        cases = read_junit_cases(file)
        assert len(cases) == 3
        (failure,) = [entry for case in cases.values() for entry in case.result]
        assert failure.message.splitlines()[0] == first_line
        assert finding_line in failure.text
        assert "Fix: datacourt split labels.csv --repair" in failure.text
    assert [rule["result"] for rule in read_saved_audit()["rules"]] == ["failed", "met", "met"]


def test_passing_run_lists_checked_and_unchecked_routes(run_pytest):
    write_object_manifest(*CLEAN_ROWS)
    result = run_pytest(*GATE_OPTIONS)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "Columns: path=path, split=split, group=object_id",
            "Leakage routes checked: group id.*",
            "Preflight READY* (partial)",
            "  not checked: unreadable files, copies*(the manifest profile opens no image)",
            "Rules of <built-in>: *",
            "  left out: exact_cross_split_duplicates*",
            "0 of 1 evaluation images leak | duplicate families not checked | preflight READY*",
        ]
    )


@pytest.mark.parametrize("with_contract", [True, False])
def test_rules_are_collected_regardless_of_testpaths(pytester, run_pytest, with_contract):
    pytester.makeini("[pytest]\ntestpaths = tests")
    pytester.makepyfile(**{"tests/test_own": "def test_own(): pass"})
    write_object_manifest(*LEAKY_ROWS)
    if with_contract:
        write_contract(NO_LEAKS)
    result = run_pytest(*GATE_OPTIONS, "-v")
    assert result.ret == 1
    result.stdout.fnmatch_lines_random(["*test_own PASSED*", "*::leakage_eval_samples*FAILED*"])


@pytest.mark.parametrize("with_contract", [True, False])
def test_datacourt_only_ignores_a_test_module_with_an_import_error(pytester, run_pytest, with_contract):
    pytester.makepyfile(test_training="import a_framework_that_is_not_installed")
    write_object_manifest(*CLEAN_ROWS)
    if with_contract:
        write_contract(NO_LEAKS)
    assert run_pytest(*GATE_OPTIONS, "--datacourt-only").ret == 0


def test_rules_are_selected_by_keyword_marker_and_last_failure(pytester, run_pytest):
    pytester.makepyfile("def test_own(): assert False")
    write_object_manifest(*LEAKY_ROWS)
    run_pytest(*GATE_OPTIONS, "-k", "duplicate_image_ids").assert_outcomes(passed=1, deselected=13)
    assert run_pytest(*GATE_OPTIONS, "-m", "datacourt", "--strict-markers").parseoutcomes()["failed"] == 2
    run_pytest(*GATE_OPTIONS)
    outcomes = run_pytest(*GATE_OPTIONS, "--lf").parseoutcomes()
    assert outcomes["failed"] == 3
    assert "passed" not in outcomes


def test_rule_is_selected_by_node_id(run_pytest):
    write_object_manifest(*LEAKY_ROWS)
    write_contract(NO_LEAKS, 'name: big enough, metric: samples, op: ">", value: 1')
    run_pytest(*GATE_OPTIONS, "contracts/main.yaml::big enough").assert_outcomes(passed=1)
    run_pytest("contracts/main.yaml").stderr.fnmatch_lines(["*add --datacourt-manifest=PATH*"])


@pytest.mark.parametrize(
    "deselection", [("-m", "not datacourt"), ("-k", "test_own"), ("--ignore=contracts",)]
)
def test_run_that_evaluates_no_rule_fails(pytester, run_pytest, deselection):
    pytester.makepyfile("def test_own(): pass")
    write_object_manifest(*LEAKY_ROWS)
    write_contract(NO_LEAKS)
    result = run_pytest(*GATE_OPTIONS, *deselection)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["No contract rule was evaluated*"])


def test_path_option_without_equals_sign_is_rejected(run_pytest):
    write_object_manifest(*CLEAN_ROWS)
    result = run_pytest("--datacourt-manifest", "labels.csv")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*write --datacourt-manifest=VALUE*"])


def test_warning_rule_passes_and_is_listed(run_pytest):
    write_object_manifest(*CLEAN_ROWS)
    write_contract('metric: samples, op: ">=", value: 100, severity: warn')
    result = run_pytest(*GATE_OPTIONS, "--junitxml=own.xml", "--datacourt-report=report")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["  warning: samples is 3, must be >= 100"])
    assert "samples is 3" in Path("own.xml").read_text()
    assert "samples is 3" in read_junit_cases("report/junit.xml")["samples"].system_out


def test_invalid_contract_gives_one_message_and_replaces_a_passing_report(run_pytest):
    write_object_manifest(*CLEAN_ROWS)
    write_contract(NO_LEAKS)
    assert run_pytest(*GATE_OPTIONS, "--datacourt-report=report").ret == 0
    write_contract('metric: leakage_eval_sample, op: "==", value: 0')
    result = run_pytest(*GATE_OPTIONS, "--datacourt-report=report")
    assert result.ret == 2
    result.stdout.fnmatch_lines(
        ["contracts/main.yaml:3: unknown metric *Did you mean 'leakage_eval_samples'?"]
    )
    assert "Traceback" not in result.stdout.str()
    assert read_saved_audit()["passed"] is False


def test_invalid_manifest_gives_one_message(run_pytest):
    Path("labels.csv").write_text("path,split\na.jpg,train\nb.jpg,tset\n")
    result = run_pytest(*GATE_OPTIONS, "--tb=long", "-rN")
    assert result.ret == 2
    assert len(re.findall(r"labels.csv:3: ", result.stdout.str())) == 1
    assert "passed" not in result.parseoutcomes()


def test_xdist_workers_share_one_audit(pytester, run_pytest):
    pytester.makeconftest(
        """
        import pytest_datacourt

        @pytest_datacourt.hookimpl
        def datacourt_report(folder):
            with (folder / "audits").open("a") as log:
                log.write("x")
        """
    )
    pytester.makepyfile("def test_own(datacourt): assert datacourt.metrics['leakage_eval_samples'] == 1")
    write_csv(Path("labels.csv"), add_copy(draw_photos(), 0, "img/copy.png"))
    write_contract(NO_LEAKS, 'metric: duplicate_families, op: "==", value: 1')
    result = run_pytest("-p", "xdist", "-n2", "--datacourt-manifest=labels.csv", "--datacourt-report=report")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["1 of 5 evaluation images leak*"])
    assert Path("report/audits").read_text() == "x"


def test_fixture_skips_without_a_manifest(pytester, run_pytest):
    pytester.makepyfile("def test_own(datacourt): pass")
    run_pytest().assert_outcomes(skipped=1)


def test_crashing_metric_fails_only_its_rule(pytester, run_pytest):
    pytester.makeconftest(
        """
        from pytest_datacourt import Kind, Metric, hookimpl

        @hookimpl
        def datacourt_metrics():
            return [Metric("fragile", Kind.COUNT, "Crashes.", lambda audit, query: 1 // 0)]
        """
    )
    write_object_manifest(*CLEAN_ROWS)
    write_contract(NO_LEAKS, 'metric: fragile, op: "==", value: 0, severity: warn, if_applicable: true')
    result = run_pytest(*GATE_OPTIONS)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["Not measurable: fragile crashed at conftest.py:* with ZeroDivisionError*"])
