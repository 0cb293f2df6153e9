"""Annotations and the step summary on GitHub Actions."""

from pathlib import Path

import pytest

from tests.helpers import run_command, write_contract, write_object_manifest


@pytest.fixture(autouse=True)
def _simulate_github_actions(in_tmp_path, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))


def list_workflow_commands(run, level="error"):
    return [line for line in run.out.splitlines() if line.startswith(f"::{level} ")]


def test_leak_is_annotated_once_with_a_workspace_relative_path(monkeypatch):
    Path("data").mkdir()
    monkeypatch.chdir("data")
    write_object_manifest(("100%", "train"), ("b", "test"), ("100%", "test"))
    (command,) = list_workflow_commands(run_command("audit", "labels.csv", "--profile=manifest"))
    assert command == (
        "::error file=data/labels.csv,line=4,title=leakage_eval_samples is 1%2C must be == 0"
        "::2.jpg shares object_id '100%25' with 1 row in train (line 2)"
    )
    assert "1 of 2 evaluation images leak" in Path("../step.md").read_text(encoding="utf-8")


def test_many_findings_stay_within_github_limits():
    write_object_manifest(
        *[(f"{'long' * 500}{number}", split) for number in range(40) for split in ("train", "test")]
    )
    write_contract(
        *(
            f'name: rule {n}, metric: groups_across_splits, column: object_id, op: "<", value: {n}'
            for n in range(40)
        )
    )
    errors = list_workflow_commands(run_command("audit", "labels.csv", "--profile=manifest"))
    assert len(errors) == 10
    assert max(map(len, errors)) < 4096
    assert Path("step.md").stat().st_size < 2**20


def test_invalid_manifest_is_annotated():
    Path("labels.csv").write_text("path,split\na.jpg,train\nb.jpg,tset\n")
    (command,) = list_workflow_commands(run_command("audit", "labels.csv"))
    assert command.startswith("::error file=labels.csv,line=3,")


def test_pytest_annotates_without_an_extra_option(pytester):
    write_object_manifest(("a", "train"), ("a", "test"))
    result = pytester.runpytest_subprocess("--datacourt-manifest=labels.csv", "--datacourt-profile=manifest")
    result.stdout.fnmatch_lines(["::error file=*labels.csv,line=3,*"])


def test_no_workflow_commands_outside_github_actions(monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS")
    write_object_manifest(("a", "train"), ("a", "test"))
    assert not list_workflow_commands(run_command("audit", "labels.csv", "--profile=manifest"))
    assert not Path("step.md").exists()
