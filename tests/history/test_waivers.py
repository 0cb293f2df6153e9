"""Adding, applying and pruning waivers, and editing their file."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.datasets import write_csv
from tests.helpers import (
    add_copy,
    draw_photos,
    read_saved_audit,
    run_command,
    write_contract,
    write_object_manifest,
)

LABELS, WAIVERS = Path("labels.csv"), Path("datacourt-waivers.yaml")


@pytest.fixture
def rows(in_tmp_path):
    rows = add_copy(draw_photos(), 0, "img/known.png")
    write_csv(LABELS, rows)
    return rows


def run_waive(*options):
    return run_command("waive", LABELS, "--reason=Reshoot is planned", "--owner=data team", *options)


def test_waived_findings_pass_and_are_still_reported(rows):
    assert run_command("audit", LABELS).status == 1
    assert "1 waiver added" in run_waive().out
    run = run_command("audit", LABELS, "--report=report")
    assert run.status == 0
    assert "1 of 5 evaluation images leak" in run.out
    assert (
        "img/known.png is an exact copy of img/0.png (line 2) in train [data team: Reshoot is planned]"
        in run.out
    )
    assert read_saved_audit()["leaks"][0]["waived"] is True
    assert read_saved_audit()["preflight"]["blockers"] == []


def test_a_waiver_survives_a_rename(rows):
    run_waive()
    Path("img/known.png").rename("img/renamed.png")
    write_csv(LABELS, [rows[-1] | {"path": "img/renamed.png"}, *rows[:-1]])
    assert run_command("audit", LABELS).status == 0


def test_a_different_leak_at_the_same_path_fails_and_makes_the_waiver_stale(rows):
    run_waive()
    write_csv(LABELS, add_copy(rows[:-1], 1, "img/known.png"))
    run = run_command("audit", LABELS)
    assert run.status == 1
    assert "1 waiver stale" in run.out
    assert "0 waivers added, 1 removed" in run_waive("--prune").out
    assert run_command("audit", LABELS).status == 1


def test_an_expired_waiver_suppresses_nothing(rows):
    run_waive("--expires=2999-01-01")
    assert run_command("audit", LABELS).status == 0
    WAIVERS.write_text(WAIVERS.read_text().replace("2999", "2001"))
    run = run_command("audit", LABELS)
    assert run.status == 1
    assert "1 waiver expired" in run.out


def test_adding_waivers_preserves_comments(rows):
    run_waive()
    WAIVERS.write_text(WAIVERS.read_text() + "# Agreed at the March review.\n")
    write_csv(LABELS, add_copy(rows, 1, "img/second.png"))
    run_waive("--expires=2999-01-01")
    assert run_command("audit", LABELS).status == 0
    write_csv(LABELS, add_copy(rows[:-1], 1, "img/second.png"))
    assert "0 waivers added, 1 removed" in run_waive("--prune").out
    assert "# Agreed at the March review." in WAIVERS.read_text()
    assert "known.png" not in WAIVERS.read_text()
    assert run_command("audit", LABELS).status == 0


def test_an_edit_beyond_the_file_size_limit_is_rejected(rows):
    run_waive()
    before = WAIVERS.read_bytes()
    before += b"#" * (16 * 2**20 - len(before) - 1) + b"\n"
    WAIVERS.write_bytes(before)
    write_csv(LABELS, add_copy(rows, 1, "img/second.png"))
    assert "datacourt-waivers.yaml: would be over the limit of 16 MiB" in run_waive().err
    assert WAIVERS.read_bytes() == before


def test_a_waiver_without_an_owner_is_rejected(rows):
    WAIVERS.write_text("format_version: 1\nwaivers:\n  - {finding: copy-leak-0, reason: Old}\n")
    assert "datacourt-waivers.yaml:3: 'owner' is missing" in run_command("audit", LABELS).err


def test_a_waiver_applies_in_the_manifest_profile(rows):
    rows[0]["object_id"] = "twice"
    write_csv(
        LABELS, [{"object_id": row["path"]} | row for row in rows[:-2]] + [rows[-2] | {"object_id": "twice"}]
    )
    run_waive()
    assert run_command("audit", LABELS, "--profile=manifest").status == 0


@pytest.mark.usefixtures("in_tmp_path")
def test_an_override_passes_preflight_but_not_leakage_and_is_always_reported():
    write_object_manifest(("a", "train"), ("a", "test"))
    Path("datacourt.yaml").write_text(
        "profile: manifest\npreflight: {override: A demo that nobody will quote}\n"
    )
    run = run_command("audit", LABELS, "--report=report")
    assert [rule["metric"] for rule in read_saved_audit()["rules"] if rule["result"] == "failed"] == [
        "leakage_eval_samples"
    ]
    for text in (
        run.out,
        *(Path("report", name).read_text("utf-8") for name in ("summary.md", "junit.xml", "audit.json")),
    ):
        assert "A demo that nobody will quote" in text
    Path("datacourt.yaml").write_text("preflight: {override: ok}\n")
    assert run_command("audit", LABELS).status == 2


@pytest.fixture
def object_splits(in_tmp_path):
    """Three leaking objects, and one that is only in train."""
    Path("datacourt.yaml").write_text("profile: manifest\n")
    pairs = [(name, split) for name in "abc" for split in ("train", "test")] + [("d", "train")]
    write_object_manifest(*pairs)
    return pairs


def run_prune(manifest=LABELS, *options):
    return run_command("waive", manifest, "--prune", *options)


def test_prune_removes_expired_waivers_and_waives_nothing(object_splits):
    run_waive("--expires=2999-01-01")
    WAIVERS.write_text(WAIVERS.read_text().replace("2999-", "2001-"))
    write_object_manifest(*object_splits, ("d", "test"))
    assert "0 waivers added, 3 removed" in run_prune().out
    assert run_command("audit", LABELS).out.startswith("leakage_eval_samples is 4")


def test_adding_waivers_requires_a_reason_and_an_owner(object_splits):
    run = run_command("waive", LABELS, "--reason=Known")
    assert (run.status, WAIVERS.exists()) == (2, False)
    assert "--owner" in run.err


def test_prune_on_another_manifest_keeps_the_waivers_unless_forced(object_splits):
    run_waive()
    write_object_manifest(
        *((f"id-{index}", split) for index, (_, split) in enumerate(object_splits)), name="other.csv"
    )
    assert "stale" not in run_command("audit", "other.csv").out
    assert "0 removed.\nKept 3 waivers" in run_prune("other.csv").out
    assert run_command("audit", LABELS).status == 0
    assert "3 removed" in run_prune("other.csv", "--force").out


def test_prune_keeps_waivers_of_a_column_that_was_not_checked(object_splits):
    rows = [
        {"path": f"{index}.jpg", "object_id": index, "skid": "s", "split": split}
        for index, split in enumerate(["train", "test"])
    ]
    write_csv(LABELS, rows)
    assert "1 waiver added" in run_waive("--group=skid").out
    assert "0 removed" in run_prune().out
    assert run_command("audit", LABELS, "--group=skid").status == 0


def test_prune_keeps_copy_waivers_when_the_images_were_not_compared(rows):
    write_csv(LABELS, [row | {"object_id": row["path"]} for row in rows])
    run_waive("--profile=leakage")
    assert "0 removed" in run_prune(LABELS, "--profile=manifest").out
    Path("img/0.png").rename("absent.png")
    assert "0 removed" in run_prune(LABELS, "--profile=leakage").out
    Path("absent.png").rename("img/0.png")
    assert run_command("audit", LABELS, "--profile=leakage").status == 0


@pytest.mark.parametrize(
    "rule",
    [
        'metric: min_gap_seconds, op: ">=", value: 60, splits: [train, test]',
        'metric: test_set_changes, op: "==", value: 0',
    ],
)
def test_prune_keeps_waivers_of_findings_that_only_a_rule_creates(object_splits, rule):
    rows = [
        {"path": "a.jpg", "split": "train", "timestamp": "2024-03-01T10:00:11"},
        {"path": "b.jpg", "split": "test", "timestamp": "2024-03-01T10:00:42"},
    ]
    write_csv(LABELS, rows)
    write_csv(Path("base.csv"), [rows[0], rows[1] | {"split": "train"}])
    write_contract(rule)
    assert "1 waiver added" in run_waive("--base=base.csv").out
    assert "0 removed" in run_prune(LABELS, "--base=base.csv").out
    assert "0 removed" in run_prune().out
    assert run_command("audit", LABELS, "--base=base.csv").status == 0


def test_the_partners_of_a_large_group_are_recorded_once_and_survive_pruning(object_splits):
    rows = [
        {"path": f"{index}.jpg", "object_id": "a", "split": "test" if index < 30 else "train"}
        for index in range(90)
    ]
    write_csv(LABELS, rows)
    run_waive()
    assert WAIVERS.read_text().count("\n  - group-") == 60
    write_csv(LABELS, rows[2:])
    assert "1 removed" in run_prune().out
    assert run_command("audit", LABELS).status == 0
    write_csv(LABELS, [*rows[2:], rows[-1] | {"path": "new.jpg"}])
    assert "has 1 new partner in train (line 90)" in run_command("audit", LABELS).out


@pytest.mark.parametrize(
    "text",
    [
        "# Müller\nformat_version: 1\nwaivers:  # none yet\n# end\n",
        "\ufeff# Müller\r\nformat_version: 1\r\nwaivers: []  # none yet\r\n# end\r\n",
        "# Müller\nwaivers:\n    - {finding: x, reason: r, owner: o}  # none yet\nformat_version: 1 # end",
        "# Müller\nformat_version: 1\nwaivers: [{finding: x, reason: r, owner: o},]  # none yet\n# end\n",
        "# Müller\n{format_version: 1, waivers: []}  # none yet\n# end\n",
        "# Müller\nformat_version: 1  # none yet\n# end\n",
        "# Müller\n# none yet\n# end",
    ],
)
def test_edits_keep_comments_line_endings_and_permissions(object_splits, text):
    WAIVERS.write_bytes(text.encode())
    WAIVERS.chmod(0o600)
    mode = WAIVERS.stat().st_mode
    assert "3 waivers added" in run_waive().out
    write_object_manifest(("e", "train"), ("f", "test"), *object_splits[2:4], ("g", "train"), ("h", "test"))
    assert "2 removed" in run_prune().out
    assert "1 waiver applied" in run_command("audit", LABELS).out
    edited = WAIVERS.read_bytes().decode()
    assert edited.startswith(text.partition("\n")[0])
    assert "# none yet" in edited
    assert "# end" in edited
    assert edited.count("\r\n") == (edited.count("\n") if "\r" in text else 0)
    assert WAIVERS.stat().st_mode == mode


def test_concurrent_runs_lose_no_waiver(object_splits):
    manifests = [
        write_object_manifest((name, "train"), (name, "test"), name=f"{name}.csv") for name in "pqrs"
    ]
    command = [sys.executable, "-m", "pytest_datacourt", "waive", "--reason=Known", "--owner=team"]
    processes = [subprocess.Popen([*command, manifest], stdout=subprocess.DEVNULL) for manifest in manifests]
    assert [process.wait() for process in processes] == [0] * 4
    assert [run_command("audit", manifest).status for manifest in manifests] == [0] * 4
