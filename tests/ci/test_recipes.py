"""The CI configurations that the project ships: workflows, the pre-commit hook and the GitLab job."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.ci.runner import NULL_SHA, PROJECT_ROOT, SCRIPTS_DIRECTORY, check_out, get_head_sha, needs_bash
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract, write_object_manifest
from tests.history.repository import commit_all

needs_actionlint = pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")


def read_project_yaml(path):
    return yaml.safe_load((PROJECT_ROOT / path).read_text(encoding="utf-8"))


def run_actionlint():
    """Lint the repository in the working directory, and return the exit status and the output."""
    process = subprocess.run(["actionlint"], capture_output=True, text=True, check=False)
    return process.returncode, process.stdout + process.stderr


@needs_actionlint
def test_project_workflows_pass_actionlint(origin):
    shutil.copytree(PROJECT_ROOT / ".github", ".github")
    shutil.copy(PROJECT_ROOT / "action.yml", ".")
    assert run_actionlint() == (0, "")


@needs_actionlint
@pytest.mark.parametrize("source", [[], ["--source=./"]])
def test_the_generated_workflow_passes_actionlint(origin, monkeypatch, source):
    shutil.copy(PROJECT_ROOT / "action.yml", ".")  # so that the inputs' names are checked too
    Path("sets #1 ${{ x }}").mkdir()
    monkeypatch.chdir("sets #1 ${{ x }}")
    write_object_manifest(("a", "train"), ("b", "test"))
    assert run_command("init", "--profile=manifest", *source).status == 0
    monkeypatch.chdir(origin)
    assert run_actionlint() == (0, "")


def test_project_dataset_workflow_has_no_filter_or_condition():
    workflow = read_project_yaml(".github/workflows/dataset.yml")
    triggers, job = workflow[True], workflow["jobs"]["dataset"]  # YAML reads `on` as true
    assert (triggers["pull_request"], triggers["merge_group"]) == (None, None)
    assert "if" not in job
    assert (PROJECT_ROOT / job["steps"][-1]["with"]["manifest"]).is_file()


def test_pre_commit_hook_fails_on_a_cross_split_duplicate(origin):
    [hook] = read_project_yaml(".pre-commit-hooks.yaml")
    command = [*shlex.split(hook["entry"])[1:], *hook["args"]]
    Path("datacourt.yaml").write_text("manifest: labels.csv\n")
    rows = draw_photos(6)
    write_csv(Path("labels.csv"), rows)
    assert run_command(*command).status == 0
    write_csv(Path("labels.csv"), add_copy(rows, 0, "img/copy.png"))
    assert run_command(*command).status == 1


@needs_bash
@pytest.mark.parametrize(("event", "expected_status"), [("merge request", 0), ("first push", 1)])
def test_gitlab_job_suppresses_an_old_leak_only_with_a_base(origin, event, expected_status):
    write_object_manifest(("a", "train"), ("a", "test"))
    write_contract('metric: leakage_eval_samples, op: "==", value: 0, scope: new')
    Path("datacourt.yaml").write_text("manifest: labels.csv\nprofile: manifest\n")
    commit_all()
    variables = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": get_head_sha()} if event == "merge request" else {}
    commit_all()
    workspace = check_out(origin, origin.with_name("workspace"))
    job = read_project_yaml("examples/gitlab-ci.yml")["dataset"]
    variables |= {"CI_COMMIT_BEFORE_SHA": NULL_SHA, "PATH": f"{SCRIPTS_DIRECTORY}:{os.environ['PATH']}"}

    process = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", *job["script"]],
        cwd=workspace,
        env=os.environ | variables,
        capture_output=True,
        check=False,
    )

    assert process.returncode == expected_status
    assert (workspace / job["artifacts"]["reports"]["junit"]).is_file()
