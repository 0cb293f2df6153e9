"""A minimal emulation of a GitHub Actions runner, for the action's shell steps."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.history.repository import run_git

PROJECT_ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((PROJECT_ROOT / "action.yml").read_text(encoding="utf-8"))
SCRIPTS_DIRECTORY = sysconfig.get_path("scripts")
NULL_SHA = "0" * 40
DEFAULT_STEPS = ("lfs", "base", "audit")

needs_bash = pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash on POSIX")


class JobResult(NamedTuple):
    status: int
    log: str
    base: str
    report: Path
    summary: str


def get_head_sha():
    return run_git("rev-parse", "HEAD").strip()


def check_out(origin, directory, ref="HEAD"):
    """Fetch `ref` into `directory` at depth 1 with a detached HEAD, as actions/checkout does."""
    run_git("init", "--quiet", directory)
    run_git("-C", directory, "remote", "add", "origin", origin.as_uri())
    run_git("-C", directory, "fetch", "--quiet", "--depth=1", "origin", ref)
    run_git("-C", directory, "checkout", "--quiet", "--detach", "FETCH_HEAD")
    return directory


def run_action(workspace, event, payload, *, inputs=None, ref="refs/heads/main", sha=None, steps=None):
    """Run the action's `steps`, by id, until one fails. `payload` has the event's fields by dotted name."""
    temp_directory = workspace.with_name(f"{workspace.name}-temp")
    temp_directory.mkdir(exist_ok=True)
    input_values = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()} | (inputs or {})
    assert input_values.keys() == ACTION["inputs"].keys()
    context = {
        **{f"inputs.{name}": value for name, value in input_values.items()},
        **{f"github.event.{name}": value for name, value in payload.items()},
        "github.event.repository.default_branch": "main",
        "runner.temp": str(temp_directory),
        "steps.install.outputs.command": str(Path(SCRIPTS_DIRECTORY, "datacourt")),
    }
    outputs, summary = temp_directory / "outputs", temp_directory / "summary"
    summary.write_text("")
    environment = os.environ | {
        "GITHUB_ACTIONS": "true",
        "GITHUB_EVENT_NAME": event,
        "GITHUB_REF": ref,
        "GITHUB_SHA": sha or run_git("-C", workspace, "rev-parse", "HEAD").strip(),
        "GITHUB_OUTPUT": str(outputs),
        "GITHUB_STEP_SUMMARY": str(summary),
        "GITHUB_WORKSPACE": str(workspace),
    }
    status, log = 0, ""
    for step in ACTION["runs"]["steps"]:
        is_selected = step.get("id") in (steps or DEFAULT_STEPS)
        if status or not is_selected or not _evaluate_condition(step, context):
            continue
        outputs.write_text("")
        process = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=workspace / _expand_expressions(step["working-directory"], context),
            env=environment
            | {name: _expand_expressions(value, context) for name, value in step.get("env", {}).items()},
            capture_output=True,
            text=True,
            check=False,
        )
        status, log = process.returncode, log + process.stdout + process.stderr
        for name, _, value in (line.partition("=") for line in outputs.read_text().splitlines()):
            context[f"steps.{step['id']}.outputs.{name}"] = value
    base, report = (
        _expand_expressions(ACTION["outputs"][name]["value"], context) for name in ("base", "report")
    )
    return JobResult(status, log, base, Path(report), summary.read_text(encoding="utf-8"))


def _expand_expressions(text, context):
    """Replace each `${{ a || b }}` in `text` by its first non-empty value in `context`."""

    def evaluate_expression(match):
        return next(filter(None, (context.get(name.strip()) for name in match[1].split("||"))), "")

    return re.sub(r"\$\{\{(.*?)\}\}", evaluate_expression, text)


def _evaluate_condition(step, context):
    if "if" not in step:
        return True
    name, operator, value = step["if"].split()
    return (context[name] == value.strip("'")) == (operator == "==")
