"""Rules with `scope: new`, and `datacourt diff`, in a shallow clone."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import pytest_datacourt
from tests.datasets import draw_photo, write_csv
from tests.helpers import (
    add_copy,
    draw_photos,
    read_saved_audit,
    run_command,
    write_contract,
    write_object_manifest,
)
from tests.history.repository import commit_all, run_git

NEW_FINDING_RULES = (
    'metric: leakage_eval_samples, op: "==", value: 0, scope: new',
    'metric: preflight_status, op: "!=", value: BLOCKED, scope: new',
)
LABELS = Path("labels.csv")


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """A clone of depth 1 whose one commit has a leak: img/old.png, on line 14."""
    origin = tmp_path / "origin"
    origin.mkdir()
    monkeypatch.chdir(origin)
    run_git("init", "--quiet", "--initial-branch=main")
    commit_all("Start")
    rows = add_copy(draw_photos(), 0, "img/old.png")
    write_csv(LABELS, rows)
    write_contract(*NEW_FINDING_RULES)
    commit_all()
    run_git("clone", "--quiet", "--depth=1", origin.as_uri(), str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone")
    return rows


def run_gate(*options, base="origin/main"):
    return run_command("audit", LABELS, f"--base={base}", "--profile=leakage", *options)


def get_failure_text(run):
    return run.out.partition("labels.csv: 1")[0]


@pytest.mark.parametrize("profile", ["leakage", "fast"])
def test_an_old_leak_passes_and_is_still_reported(rows, profile):
    write_csv(LABELS, rows[::-1])
    run = run_gate(f"--profile={profile}")
    assert run.status == 0
    assert "1 of 5 evaluation images leak" in run.out
    assert "1 old finding not counted" in run.out


def test_fixing_one_leak_and_adding_another_reports_only_the_new_one(rows):
    Path("img/old.png").unlink()
    write_csv(LABELS, add_copy(rows[:-1], 1, "img/new.png")[::-1])
    run = run_gate()
    assert run.status == 1
    assert "labels.csv:2 img/new.png is an exact copy of img/1.png" in get_failure_text(run)
    assert "old.png" not in get_failure_text(run)
    assert "leakage matches: 1 new, 1 fixed, 0 old" in run.out


def test_only_the_new_leak_is_reported_as_a_failure(rows):
    write_csv(LABELS, add_copy(rows, 1, "img/new.png"))
    run = run_gate()
    assert run.out.startswith("leakage_eval_samples (new) is 1, must be == 0 | 2 of 6 evaluation images leak")
    assert "old.png" not in get_failure_text(run)


def test_another_copy_of_an_old_leak_is_new(rows):
    write_csv(LABELS, add_copy(rows, 0, "img/again.png"))
    run = run_gate()
    assert run.status == 1
    assert "again.png is an exact copy" in get_failure_text(run)
    assert "old.png is an exact copy" not in get_failure_text(run)


def test_renaming_files_adds_no_finding(rows):
    Path("img").rename("images")
    write_csv(LABELS, [row | {"path": row["path"].replace("img", "images")} for row in rows])
    run = run_gate("--report=report")
    assert run.status == 0
    assert "13 renamed; leakage matches: 0 new, 0 fixed, 1 old" in run.out
    assert read_saved_audit()["metrics"]["test_set_changes"] == 0


@pytest.mark.parametrize("committed", [False, True])
def test_overwriting_a_test_image_with_a_training_image_fails(rows, committed):
    shutil.copy("img/2.png", "img/10.png")
    if committed:
        commit_all()
    run = run_gate()
    assert run.status == 1
    assert "labels.csv:12 img/10.png is an exact copy of img/2.png" in run.out


def test_an_unfetched_base_error_names_the_fetch_command(rows):
    run = run_gate(base="HEAD^")
    assert run.status == 2
    assert "git fetch --deepen" in run.err
    run_git("fetch", "--quiet", "--deepen=50")
    run = run_gate(base="HEAD^")
    assert run.status == 1
    assert "has no labels.csv, so every finding is new" in run.out


def test_a_run_with_a_base_does_not_modify_the_repository(rows):
    shutil.copy("img/2.png", "img/10.png")
    before = run_git("status", "--porcelain")
    run_gate()
    assert run_git("status", "--porcelain") == before


def test_a_saved_audit_detects_an_overwritten_image(rows):
    run_command("audit", LABELS, "--profile=leakage", "--report=saved")
    assert run_gate(base="saved/audit.json").status == 0
    shutil.copy("img/2.png", "img/10.png")
    assert run_gate(base="saved/audit.json").status == 1


def test_diff_reports_each_kind_of_change(rows):
    draw_photo(50, (160, 120)).save("img/50.png")
    draw_photo(51, (160, 120)).save("img/9.png")
    rows[1]["label"], rows[2]["split"] = "cat", "test"
    write_csv(LABELS, [*rows[:3], *rows[4:], {"path": "img/50.png", "label": "dog", "split": "train"}])
    run = run_command("diff", LABELS, "--base=HEAD", "--report=report")
    assert run.status == 0
    for expected_line in [
        "img/50.png was added to train",
        "img/3.png was removed from train",
        "labels.csv:3 img/1.png was relabelled from 'dog' to 'cat'",
        "img/2.png was moved from train to test",
        "img/9.png was replaced with another image",
        "leakage_eval_fraction: 0.2 -> 0.1667",
    ]:
        assert expected_line in run.out
    assert read_saved_audit()["metrics"]["test_set_changes"] == 2


def test_darkening_every_image_is_strong_drift(rows):
    assert pytest_datacourt.audit(LABELS, base="HEAD").metrics["drift_level"] == "none"
    for path in Path("img").iterdir():
        Image.open(path).point(lambda level: level // 5).save(path)
    assert pytest_datacourt.audit(LABELS, base="HEAD").metrics["drift_level"] == "strong"


def test_a_restored_cache_decodes_only_changed_images_and_matches_a_cold_run(rows):
    run_command("audit", LABELS)
    for path in Path("img").iterdir():
        os.utime(path, (1e9, 1e9))
    draw_photo(60, (160, 120)).save("img/5.png")
    Image.open("img/1.png").resize((120, 90)).save("img/11.png")
    warm, cold = (pytest_datacourt.audit(LABELS, cache=cache) for cache in (".datacourt_cache", "cold"))
    assert (warm.inventory.decoded_count, cold.inventory.decoded_count) == (2, 12)
    assert (warm.metrics, warm.leakage, warm.cases) == (cold.metrics, cold.leakage, cold.cases)


@pytest.mark.usefixtures("in_tmp_path")
def test_another_manifest_is_a_base_without_opening_an_image():
    write_contract(*NEW_FINDING_RULES)
    old = ("a", "train"), ("a", "test"), ("b", "train"), ("c", "test")
    write_object_manifest(*old, name="old.csv")
    write_object_manifest(*old, ("d", "test"))
    assert run_gate("--profile=manifest", base="old.csv").status == 0
    write_object_manifest(*old, ("a", "test"))
    run = run_gate("--profile=manifest", base="old.csv")
    assert run.status == 1
    assert "labels.csv:6 4.jpg shares object_id 'a'" in run.out
    assert "labels.csv:3 " not in run.out
