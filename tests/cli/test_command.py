"""The gate through the command and the Python API."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image, ImageOps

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


def test_exit_status_distinguishes_pass_failure_and_error():
    write_object_manifest(("a", "train"), ("b", "test"), name="clean.csv")
    write_object_manifest(("a", "train"), ("a", "test"), name="leaky.csv")
    statuses = [
        run_command("audit", name, "--profile=manifest").status
        for name in ("clean.csv", "leaky.csv", "no.csv")
    ]
    assert statuses == [0, 1, 2]


def test_warm_cache_decodes_nothing_and_gives_equal_results():
    rows = draw_photos()
    ImageOps.mirror(Image.open(rows[1]["path"]).convert("RGB")).save("img/mirror.jpg", quality=90)
    write_csv(Path("labels.csv"), [*rows, {**rows[1], "path": "img/mirror.jpg", "split": "test"}])
    first_result, first_report = run_command("audit", "labels.csv", "--report=report"), read_saved_audit()
    second_result, second_report = run_command("audit", "labels.csv", "--report=report"), read_saved_audit()

    assert (first_report["images_decoded"], second_report["images_decoded"]) == (13, 0)
    assert first_result == second_result
    assert {key for key, value in first_report.items() if second_report[key] != value} == {
        "images_decoded",
        "timings",
    }
    (leak,) = first_report["leaks"]
    assert (leak["path"], leak["routes"], leak["with"]) == ("img/mirror.jpg", ["copy"], ["img/1.png"])
    assert "mirror" in leak["text"]


def test_unreadable_image_is_reported_and_other_rows_are_audited():
    write_csv(Path("labels.csv"), add_copy(draw_photos(), 0, "img/copy.png"))
    Path("img/3.png").write_bytes(b"")
    result = run_command("audit", "labels.csv", "--profile=leakage", "--report=report")
    assert result.status == 1
    assert "labels.csv:5 img/3.png cannot be read: " in result.out
    assert [entry["path"] for entry in read_saved_audit()["unreadable"]] == ["img/3.png"]
    assert read_saved_audit()["metrics"]["leakage_eval_samples"] == 1


def test_two_views_of_one_object_leak_until_they_share_a_split():
    rows = "image,object,split\nvase-side,object-a,train\nvase-top,object-a,{}\nbowl-side,object-b,test\n"
    Path("labels.csv").write_text(rows.format("test"))
    result = run_command("audit", "labels.csv", "--profile=manifest")
    assert result.status == 1
    assert "labels.csv:3 vase-top shares object 'object-a' with 1 row in train (line 2)" in result.out
    Path("labels.csv").write_text(rows.format("train"))
    assert run_command("audit", "labels.csv", "--profile=manifest").status == 0


def test_each_fold_is_checked_against_the_other_folds():
    Path("labels.csv").write_text("path,patient_id,fold\na,p,0\nb,p,1\nc,q,1\nd,q,1\ne,r,2\n")
    audit = pytest_datacourt.audit("labels.csv", profile="manifest")
    assert (audit.leakage.leaked, audit.leakage.evaluated) == (2, 5)
    assert "train" in audit.metrics["required_splits"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("path,object_id,split\na,x,train\nb,y,train\n", "no evaluation split"),
        ("path,split\na,train\nb,test\n", "no route could be checked"),
        ("path,object_id,split\na,,train\nb,,test\n", "no route could be checked"),
        ("path,object_id,split\na,x,train\nb,,test\n", "no group ids on both sides"),
    ],
)
def test_unmeasurable_leak_count_is_not_reported_as_zero(text, reason):
    Path("labels.csv").write_text(text)
    result = run_command("audit", "labels.csv", "--profile=manifest")
    assert result.status == 1
    assert result.out.startswith("leakage_eval_samples is not measurable")
    assert reason in result.out


def test_id_like_columns_are_suggested_as_groups():
    Path("labels.csv").write_text("path,skid_id,split\na,x,train\nb,x,test\nc,y,test\nd,y,test\n")
    assert "These look like ids: skid_id" in run_command("audit", "labels.csv", "--profile=manifest").out
    result = run_command("audit", "labels.csv", "--profile=manifest", "--group=skid_id")
    assert "labels.csv:3 b shares skid_id 'x' with 1 row in train (line 2)" in result.out
    assert "--group=skid_id" in next(line for line in result.out.splitlines() if line.startswith("Fix:"))


def test_rule_checks_a_column_that_is_not_a_group_column():
    Path("labels.csv").write_text("path,ward,split\na,x,train\nb,x,test\nc,y,test\n")
    write_contract('metric: groups_across_splits, column: Ward, op: "==", value: 0')
    result = run_command("audit", "labels.csv", "--profile=manifest", "--report=report")
    assert result.out.startswith("groups_across_splits (Ward) is 1, must be == 0 | leakage not measurable")
    assert "labels.csv:3 b shares ward 'x'" in result.out


def test_crashing_stage_blocks_preflight_and_keeps_other_metrics(monkeypatch):
    write_csv(Path("labels.csv"), draw_photos())
    monkeypatch.setattr("pytest_datacourt.checks.quality.detect.assess_quality", lambda *_: 1 // 0)
    audit = pytest_datacourt.audit("labels.csv")
    assert audit.preflight.status == "BLOCKED"
    assert audit.metrics["leakage_eval_samples"] == 0
    assert audit.metrics["quality_issue_rate"] is None
    result = run_command("audit", "labels.csv")
    assert result.status == 2
    assert "the quality stage crashed" in result.out


def test_unknown_embedder_is_an_error():
    write_csv(Path("labels.csv"), draw_photos())
    result = run_command("audit", "labels.csv", "--embedder=dino")
    assert result.status == 2
    assert "dinov2" in result.out + result.err


def test_dataframe_is_audited_and_process_state_is_restored():
    frame = pd.DataFrame(add_copy(draw_photos(), 2, "img/copy.png"))
    max_image_pixels = Image.MAX_IMAGE_PIXELS
    audit = pytest_datacourt.audit(frame, profile="leakage")
    assert not audit.passed
    assert [audit.manifest.paths[leak.rows[0]] for leak in audit.leakage.leaks] == ["img/copy.png"]
    assert gc.isenabled()
    assert max_image_pixels == Image.MAX_IMAGE_PIXELS


def test_empty_column_name_disables_the_role():
    Path("labels.csv").write_text("path,object_id,class,split\na,x,junk,train\nb,y,junk,test\n")
    assert run_command("audit", "labels.csv", "--profile=manifest").status == 1
    Path("datacourt.yaml").write_text('columns: {label: ""}\n')
    assert run_command("audit", "labels.csv", "--profile=manifest").status == 0


def test_settings_change_thresholds_and_their_digest():
    write_csv(Path("labels.csv"), add_copy(draw_photos(), 0, "img/copy.png"))
    write_contract('metric: preflight_status, op: "!=", value: BLOCKED')
    assert run_command("audit", "labels.csv", "--profile=leakage", "--report=report").status == 1
    original_digest = read_saved_audit()["settings_sha256"]
    Path("datacourt.yaml").write_text(
        "manifest: labels.csv\nprofile: leakage\npreflight: {block_exact_leaks: false}\n"
    )
    assert run_command("audit", "--report=report").status == 0
    assert read_saved_audit()["settings_sha256"] != original_digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("profle: fast\n", "datacourt.yaml:1: unknown key 'profle'. Did you mean 'profile'?"),
        ("preflight:\n  max_unreadable: 7\n", "datacourt.yaml:2: "),
        ("format_version: 2\n", "datacourt.yaml:1: "),
    ],
)
def test_invalid_settings_are_rejected_with_their_line(text, message):
    Path("datacourt.yaml").write_text(text)
    result = run_command("audit", "labels.csv")
    assert result.status == 2
    assert message in result.err


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_a_terminal():
    write_csv(Path("labels.csv"), draw_photos())
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "pytest_datacourt", "audit", "labels.csv", "--profile=leakage"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        output = b""
        try:
            while chunk := os.read(reader, 4096):
                output += chunk
        except OSError:  # Linux raises EIO once the other end is closed
            pass
    os.close(reader)
    assert process.returncode == 0
    assert b"datacourt: reading images" in output
