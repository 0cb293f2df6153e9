"""Edits of the settings, contracts and waivers since a base, and leaks that no error rule checks."""

import html
import shutil
from datetime import date
from pathlib import Path

import pytest
import yaml

import pytest_datacourt
from tests.ci.runner import PROJECT_ROOT
from tests.helpers import read_saved_audit, run_command, write_contract, write_object_manifest
from tests.history.repository import commit_all, run_git

NO_LEAKS = 'metric: leakage_eval_samples, op: "==", value: 0'
HAS_ROWS = 'metric: samples, op: ">", value: 0'
SETTINGS, WAIVERS = Path("datacourt.yaml"), Path("datacourt-waivers.yaml")
HEADING = "The gate was loosened since the base"


@pytest.fixture(autouse=True)
def _repository(in_tmp_path):
    run_git("init", "--quiet", "--initial-branch=main")
    write_object_manifest(("a", "train"), ("b", "validation"), ("c", "test"))
    write_contract(NO_LEAKS)


def list_loosening(base="main"):
    audit = pytest_datacourt.audit("labels.csv", base=base, profile="manifest")
    return [(change.kind, change.subject) for change in audit.loosened]


def format_rule(text):
    """Expand `metric op value, qualifiers` into the inside of a flow mapping."""
    condition, comma, qualifiers = text.partition(", ")
    metric, operator, value = condition.split(maxsplit=2)
    return f'metric: {metric}, op: "{operator}", value: {value}{comma}{qualifiers}'


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ("leakage_eval_samples == 0", "leakage_eval_samples <= 3"),
        ("leakage_eval_samples < 3", "leakage_eval_samples <= 3"),
        ("leakage_eval_samples == 0", "leakage_eval_samples >= 0"),
        ("leakage_eval_samples == 0", "leakage_eval_samples == 0, severity: warn"),
        ("leakage_eval_samples == 0", "leakage_eval_samples == 0, scope: new"),
        ("leakage_eval_samples == 0", "leakage_eval_samples == 0, if_applicable: true"),
        ("leakage_eval_samples == 0", "leakage_eval_samples == 0, splits: [test]"),
        ("groups_across_splits == 0", "groups_across_splits == 0, column: object_id"),
        ("leakage_eval_fraction <= 1%", "leakage_eval_fraction <= 0.02"),
        ("min_images_per_class >= 30", "min_images_per_class >= 30, splits: [train]"),
        ("preflight_status == READY", "preflight_status != BLOCKED"),
        ("required_splits includes [train,test]", "required_splits includes [train]"),
        ("test_set_changes == 0, splits: [validation,test]", "test_set_changes == 0"),
        ("manifest_sha256 == abc", "manifest_sha256 != def"),
    ],
)
def test_a_weaker_rule_is_listed_and_a_stricter_one_is_not(strict, loose):
    for before, after, expected in [(strict, loose, ["rule_weakened"]), (loose, strict, [])]:
        write_contract(format_rule(before))
        commit_all()
        write_contract(format_rule(after))
        assert [kind for kind, _ in list_loosening()] == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("samples >= 2, splits: [test]", "samples >= 2"),
        ("leakage_eval_samples == 0, splits: [test]", "leakage_eval_samples == 0, splits: [validation,test]"),
        ("test_set_changes == 0, splits: [validation]", "test_set_changes == 0"),
    ],
)
def test_a_wider_splits_filter_is_listed_if_it_checks_less(before, after):
    write_contract(format_rule(before))
    commit_all()
    write_contract(format_rule(after))
    assert [kind for kind, _ in list_loosening()] == ["rule_weakened"]


def test_deleting_a_contract_or_replacing_the_built_in_one_lists_its_rules():
    shutil.rmtree("contracts")
    commit_all()
    write_contract(NO_LEAKS)
    assert ("rule_removed", "preflight_status") in list_loosening()
    assert ("rule_removed", "leakage_eval_samples") not in list_loosening()
    second = write_contract(HAS_ROWS, name="second")
    commit_all()
    second.unlink()
    assert list_loosening() == [("rule_removed", "samples")]


def test_changing_the_contracts_setting_lists_the_removed_rules():
    commit_all()
    write_contract(HAS_ROWS, name="other").rename("other.yaml")
    SETTINGS.write_text("contracts: other.yaml")
    assert list_loosening() == [("rule_removed", "leakage_eval_samples")]


def test_reformatting_lists_nothing():
    write_contract(NO_LEAKS, HAS_ROWS)
    SETTINGS.write_text("exclude: [a, b]\ngroup: [object_id]\nimage_root: img")
    commit_all()
    write_contract('name: not empty, metric: samples, op: ">=", value: 1')
    write_contract('metric: leakage_eval_samples, op: "<", value: 1, severity: error', name="moved")
    SETTINGS.write_text(
        "# Comment\nimage_root: ./img/\ngroup: [Object ID]\nexclude: [b, a]\nprofile: fast\nworkers: 1"
    )
    assert list_loosening() == []


@pytest.mark.parametrize(
    ("strict", "loose", "key"),
    [
        ("", "profile: leakage", "profile"),
        ("group: [object_id]", "", "group"),
        ("", "exclude: [holdout.csv]", "exclude"),
        ("", "exclude_groups: [path]", "exclude_groups"),
        ("", "exact_ids: true", "exact_ids"),
        ("", "preflight: {override: Only a demonstration}", "preflight.override"),
        ("", "preflight: {block_exact_leaks: false}", "preflight.block_exact_leaks"),
        ("", "duplicates: {least_match: 0.999}", "duplicates.least_match"),
        ("holdout: {gap_seconds: 0}", "", "holdout.gap_seconds"),
        ("", "debt: {leakage: [0.005, 0.02, 0.9]}", "debt.leakage"),
    ],
)
def test_a_looser_setting_is_listed_and_a_stricter_one_is_not(strict, loose, key):
    for before, after, expected in [(strict, loose, [("setting_changed", key)]), (loose, strict, [])]:
        SETTINGS.write_text(before)
        commit_all()
        SETTINGS.write_text(after)
        assert list_loosening() == expected


def test_a_setting_without_a_known_direction_is_listed_even_if_its_file_is_deleted():
    SETTINGS.write_text("learning: {epochs: 30}")
    commit_all()
    SETTINGS.unlink()
    assert list_loosening() == [("setting_changed", "learning.epochs")]


def test_an_invalid_base_contract_is_listed_and_does_not_fail_the_run():
    write_contract('metric: misspelled, op: "==", value: 0')
    commit_all()
    write_contract(NO_LEAKS)
    run = run_command("audit", "labels.csv", "--base=main", "--profile=manifest")
    assert run.status == 0
    assert "contracts/main.yaml: not compared" in run.out


def edit_waiver(**fields):
    document = yaml.safe_load(WAIVERS.read_text())
    entry = document["waivers"][0] | fields
    document["waivers"] = [{key: value for key, value in entry.items() if value is not None}]
    WAIVERS.write_text(yaml.safe_dump(document))


def waive_leaks():
    options = "--profile=manifest", "--reason=Reshoot planned", "--owner=team", "--expires=2098-01-01"
    assert run_command("waive", "labels.csv", *options).status == 0


@pytest.mark.parametrize("base", ["main", "saved"])
def test_added_extended_and_widened_waivers_are_listed(base):
    def save_base():
        commit_all()
        run_command("audit", "labels.csv", "--profile=manifest", "--report=saved")

    def list_kinds():
        return [kind for kind, _ in list_loosening(base)]

    write_object_manifest(("a", "train"), ("a", "test"))
    save_base()
    waive_leaks()
    assert list_kinds() == ["waiver_added"]
    save_base()
    edit_waiver(reason="Reworded", expires=date(2097, 1, 1))
    assert list_kinds() == []
    for expires in (date(2099, 1, 1), None):
        edit_waiver(expires=expires)
        assert list_kinds() == ["waiver_extended"]
    edit_waiver(expires=date(2098, 1, 1))
    write_object_manifest(("a", "train"), ("a", "test"), ("a", "train"))
    waive_leaks()
    assert list_kinds() == ["waiver_widened"]


def test_a_saved_audit_of_the_release_is_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT_ROOT / "tests/release/version_1", tmp_path / "release"))
    assert pytest_datacourt.audit(base="saved-audit.json").loosened == ()
    assert run_command("waive", "--migrate").status == 0
    assert "partners:" in WAIVERS.read_text(encoding="utf-8")
    assert pytest_datacourt.audit(base="saved-audit.json").loosened == ()
    assert ("setting_changed", "profile") in list_loosening("saved-audit.json")


def test_an_added_optional_gap_rule_is_no_loosening_of_a_saved_audit():
    run_command("audit", "labels.csv", "--profile=manifest", "--report=saved")
    write_contract(NO_LEAKS, format_rule("min_gap_seconds >= 60, if_applicable: true"))
    assert list_loosening("saved") == []


def run_with_github_outputs(monkeypatch, *options):
    """Return the text of each output."""
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    run = run_command("audit", "labels.csv", "--profile=manifest", "--report=report", *options)
    assert run.status == 0
    lines = run.out.splitlines()
    return {
        "terminal": "\n".join(line for line in lines if not line.startswith("::")),
        "annotations": "\n".join(line for line in lines if line.startswith("::warning")),
        **{
            name: html.unescape(Path("report", name).read_text(encoding="utf-8"))
            for name in ("summary.md", "report.html", "audit.json")
        },
    }


def test_every_output_lists_every_change(monkeypatch):
    write_contract(NO_LEAKS, *(f'metric: samples, op: "!=", value: {value}' for value in range(10, 25)))
    commit_all()
    write_contract(NO_LEAKS + ", severity: warn")
    SETTINGS.write_text("exact_ids: true")
    outputs = run_with_github_outputs(monkeypatch, "--base=main")
    expected = [
        "datacourt.yaml: setting exact_ids changed from false to true",
        "contracts/main.yaml:3: rule leakage_eval_samples weakened from {leakage_eval_samples == 0} to",
        *(f"removed: {{samples != {value}}}" for value in range(10, 25)),
    ]
    for name, text in outputs.items():
        assert [line for line in expected if line not in text] == [], name
    assert len(outputs["annotations"].splitlines()) <= 10
    assert HEADING in run_command("diff", "labels.csv", "--profile=manifest", "--base=main").out


def test_redaction_hides_patterns_and_waiver_descriptions(monkeypatch):
    write_object_manifest(("SECRET", "train"), ("SECRET", "test"))
    commit_all()
    waive_leaks()
    SETTINGS.write_text("redact: true\nexclude: [SECRET]")
    outputs = run_with_github_outputs(monkeypatch, "--base=main")
    assert [change["kind"] for change in read_saved_audit()["loosened"]] == [
        "setting_changed",
        "waiver_added",
    ]
    assert "setting exclude changed" in outputs["terminal"]
    assert [name for name, text in outputs.items() if "SECRET" in text] == []


@pytest.mark.parametrize(
    ("rule", "expected_count"),
    [
        (HAS_ROWS, 2),
        (NO_LEAKS + ", severity: warn", 2),
        (NO_LEAKS + ", splits: [test]", 1),
        ('metric: leakage_eval_samples, op: ">=", value: 0', 2),
        ('metric: exact_cross_split_duplicates, op: "==", value: 0, if_applicable: true', 2),
        ('metric: leakage_eval_samples, op: "<=", value: 5', 0),
        ('metric: groups_across_splits, op: "==", value: 0', 0),
        ('metric: preflight_status, op: "!=", value: BLOCKED', 0),
    ],
)
def test_leaks_that_no_error_rule_checks_are_counted(rule, expected_count):
    write_object_manifest(("a", "train"), ("a", "validation"), ("b", "train"), ("b", "test"))
    write_contract(rule)
    assert pytest_datacourt.audit("labels.csv", profile="manifest").unchecked_leak_count == expected_count


def test_unchecked_leaks_come_first_in_every_summary(monkeypatch):
    write_object_manifest(("a", "train"), ("a", "test"))
    write_contract('metric: preflight_status, op: "!=", value: BLOCKED')
    SETTINGS.write_text("preflight: {override: Only a demonstration}")
    outputs = run_with_github_outputs(monkeypatch)
    warning = "Unchecked leaks: no error rule checks 1 leaking evaluation image"
    assert outputs["terminal"].startswith(warning)
    assert warning in outputs["annotations"].splitlines()[0]
    assert warning in outputs["summary.md"].splitlines()[2]
    assert warning in outputs["report.html"].partition("<h1>")[0]
    assert read_saved_audit()["unchecked_leaks"] == 1

    write_contract(outputs["terminal"].splitlines()[0].partition("{")[2].removesuffix("}"))
    run = run_command("audit", "labels.csv", "--profile=manifest")
    assert (run.status, "Unchecked leaks" in run.out) == (1, False)
