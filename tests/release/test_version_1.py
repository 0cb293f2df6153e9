"""The files in version_1/ were written by release 0.1.0 (commit 8ee8332). Never regenerate or edit them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

import pytest_datacourt
from tests.helpers import read_saved_audit, run_command

PROJECT_DIRECTORY = Path(__file__).with_name("version_1")
STORED_AUDIT = json.loads((PROJECT_DIRECTORY / "saved-audit.json").read_bytes())
# Fingerprints of measured findings. Those of model predictions change with the algorithms.
MEASURED_KINDS = (
    "copy-leak",
    "group-leak",
    "time-leak",
    "place-leak",
    "duplicate",
    "label-conflict",
    "repeated-id",
    "unreadable",
    "early",
)


def copy_project(directory):
    return shutil.copytree(PROJECT_DIRECTORY, directory / "project")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(tmp_path))


@pytest.fixture(scope="module")
def current_audit(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(copy_project(tmp_path_factory.mktemp("release")))
        pytest_datacourt.audit(report="report")
        return read_saved_audit()


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, apart from additional keys in its mappings."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_every_setting_is_read(current_audit):
    assert_contains(
        current_audit["settings"], yaml.safe_load((PROJECT_DIRECTORY / "datacourt.yaml").read_bytes())
    )


def test_every_rule_has_its_stored_result(current_audit):
    assert current_audit["passed"]
    assert_contains(current_audit["rules"], STORED_AUDIT["rules"])


def test_audit_json_keeps_its_keys_and_leaks(current_audit):
    assert current_audit.keys() >= STORED_AUDIT.keys()
    assert current_audit["manifest_sha256"] == STORED_AUDIT["manifest_sha256"]
    keys = ("path", "line", "split", "routes", "with", "waived")
    assert_contains(
        current_audit["leaks"], [{key: leak[key] for key in keys} for leak in STORED_AUDIT["leaks"]]
    )
    assert [family["id"] for family in current_audit["families"]] == [
        family["id"] for family in STORED_AUDIT["families"]
    ]


@pytest.mark.parametrize("key", ["facts", "facts_by_path"])
@pytest.mark.parametrize("kind", MEASURED_KINDS)
def test_fingerprints_match(current_audit, key, kind):
    actual, expected = (
        [fingerprint for fingerprint in audit["snapshot"][key] if fingerprint.startswith(kind)]
        for audit in (current_audit, STORED_AUDIT)
    )
    assert expected
    assert actual == expected


def test_every_waiver_of_the_manifest_applies(current_audit):
    assert len(STORED_AUDIT["waivers"]["applied"]) == 11
    assert_contains(current_audit["waivers"]["applied"], STORED_AUDIT["waivers"]["applied"])


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("profile", ["manifest", "leakage"])
def test_waivers_of_folds_apply(profile):
    arguments = ("audit", "folds.csv", "--contracts=folds-contract.yaml", f"--profile={profile}")
    assert run_command(*arguments).status == 0
    Path("datacourt-waivers.yaml").unlink()
    assert run_command(*arguments).status == 1


@pytest.mark.usefixtures("project")
def test_saved_audit_serves_as_base():
    Path("datacourt-waivers.yaml").unlink()
    options = {"profile": "leakage", "contracts": "ratchet-contract.yaml"}
    assert not pytest_datacourt.audit(**options).passed
    audit = pytest_datacourt.audit(base="saved-audit.json", **options)
    assert audit.passed
    assert audit.comparison.changes == ()


@pytest.mark.usefixtures("project")
def test_every_ledger_entry_is_read():
    assert run_command("ledger", "verify").status == 0
    actual, expected = (
        list(map(json.loads, text.splitlines()))
        for text in (run_command("ledger", "show", "--json").out, Path("ledger-entries.jsonl").read_text())
    )
    assert_contains(actual, expected)


@pytest.mark.usefixtures("project")
def test_ledger_decisions_are_exported():
    assert "1 removed, 1 relabelled" in run_command("export", "labels.csv").out
    exported_text = Path("labels.v2.csv").read_text()
    assert "images/29.jpg" not in exported_text
    assert "images/04.jpg,jar" in exported_text


@pytest.mark.usefixtures("project")
def test_stamps_are_valid_until_the_manifest_changes():
    arguments = ("stamp", "labels.csv", "--check", "results.md", "stamp.json")
    assert run_command(*arguments).status == 0
    manifest = Path("labels.csv")
    manifest.write_bytes(manifest.read_bytes().replace(b"obj-05", b"obj-99"))
    assert run_command(*arguments).status == 1


def edit_manifest(old, new):
    manifest = Path("labels.csv")
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))


def add_training_row():
    with Path("labels.csv").open("a") as file:
        file.write("images/copy.jpg,bowl,train,obj-50,2024-05-01T10:00:17,40.0,11.5\n")


def add_training_copy(source):
    shutil.copy(source, "images/copy.jpg")
    add_training_row()


def add_training_resize(source):
    with Image.open(source) as image:
        image.resize((image.width - 8, image.height - 6)).save("images/copy.jpg", quality=95)
    add_training_row()


def count_unsuppressed_leaks(**options):
    return pytest_datacourt.audit(profile="leakage", **options).outcomes[0].value


LEAK_GROWTHS = {
    "another partner": lambda: edit_manifest("obj-07", "obj-00"),
    "an earlier split": lambda: edit_manifest("images/20.jpg,bowl,validation", "images/20.jpg,bowl,train"),
    "a stronger route": lambda: add_training_copy("images/28.jpg"),
}


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("growth", LEAK_GROWTHS)
def test_waivers_cover_only_what_they_describe(growth):
    LEAK_GROWTHS[growth]()
    assert count_unsuppressed_leaks() > 0
    assert (
        "Not migrated, because the leak has grown"
        in run_command("waive", "--migrate", "--profile=leakage").out
    )
    assert count_unsuppressed_leaks() > 0


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("growth", LEAK_GROWTHS)
def test_saved_audit_covers_only_its_own_partners(growth):
    Path("datacourt-waivers.yaml").unlink()
    LEAK_GROWTHS[growth]()
    assert count_unsuppressed_leaks(base="saved-audit.json", contracts="ratchet-contract.yaml") > 0


@pytest.mark.usefixtures("project")
def test_a_base_limits_waivers_whose_description_has_no_partner_count():
    add_training_copy("images/29.jpg")
    assert count_unsuppressed_leaks(base="saved-audit.json") == 1


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("partner", ["images/08.jpg", "images/06.jpg"])
def test_identical_partners_are_covered_only_if_the_base_has_them(partner):
    add_training_copy(partner)
    assert count_unsuppressed_leaks() == 1
    assert count_unsuppressed_leaks(base="saved-audit.json") == 1
    pytest_datacourt.audit(profile="leakage", report="with-copy")
    assert count_unsuppressed_leaks(base="with-copy") == 0


@pytest.mark.usefixtures("project")
def test_several_different_partners_are_covered_while_the_named_one_is_among_them():
    add_training_resize("images/08.jpg")
    assert count_unsuppressed_leaks() == 0
    with Image.open("images/08.jpg") as image:
        Image.effect_noise(image.size, 60).convert("RGB").save("images/08.jpg")
    assert count_unsuppressed_leaks() == 1


@pytest.mark.usefixtures("project")
def test_a_renamed_partner_is_covered():
    Path("images/08.jpg").rename("images/renamed.jpg")
    edit_manifest("images/08.jpg", "images/renamed.jpg")
    assert count_unsuppressed_leaks() == 0


@pytest.mark.usefixtures("project")
def test_migration_keeps_every_line_and_records_the_partners():
    waivers = Path("datacourt-waivers.yaml")
    waivers.write_text(waivers.read_text().replace("- finding: time", "# Agreed in March.\n- finding: time"))
    original_lines = waivers.read_text().replace("format_version: 1", "format_version: 2").splitlines()
    assert "11 waivers migrated" in run_command("waive", "--migrate", "--profile=leakage").out
    assert "2 waivers migrated" in run_command("waive", "folds.csv", "--migrate", "--profile=leakage").out
    remaining_lines = iter(waivers.read_text().splitlines())
    assert all(line in remaining_lines for line in original_lines)
    assert run_command("audit", "--profile=leakage").status == 0
    assert (
        run_command("audit", "folds.csv", "--contracts=folds-contract.yaml", "--profile=manifest").status == 0
    )
    add_training_copy("images/29.jpg")
    assert count_unsuppressed_leaks() == 1


@pytest.mark.usefixtures("project")
def test_prune_keeps_waivers_that_name_no_manifest():
    original = Path("datacourt-waivers.yaml").read_bytes()
    assert "Kept 2 waivers" in run_command("waive", "--prune", "--profile=leakage").out
    assert Path("datacourt-waivers.yaml").read_bytes() == original
