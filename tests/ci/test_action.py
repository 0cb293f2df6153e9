"""The GitHub action's shell steps, run against local repositories."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.ci.runner import ACTION, NULL_SHA, check_out, get_head_sha, needs_bash, run_action
from tests.datasets import write_csv
from tests.helpers import draw_photos, run_command, write_contract, write_object_manifest
from tests.history.repository import commit_all, run_git

pytestmark = needs_bash

LEAKING_OBJECTS = [("a", "train"), ("a", "test"), ("b", "train"), ("c", "test")]
NO_NEW_LEAKS_RULE = 'metric: leakage_eval_samples, op: "==", value: 0, scope: new'


def run_base_step(origin, event, payload, checked_out="HEAD", **options):
    workspace = check_out(origin, origin.with_name("workspace"), checked_out)
    return run_action(workspace, event, payload, steps=["base"], **options)


def create_commits(*messages):
    """Create a commit for each of `messages`, and return their hashes."""
    shas = []
    for message in messages:
        commit_all(message)
        shas.append(get_head_sha())
    return shas


def merge_pull_request(apply_change):
    """Commit `apply_change()` on a branch, create refs/pull/1/merge, and return the branch's tip."""
    run_git("switch", "--quiet", "--create", "topic")
    apply_change()
    commit_all("The pull request")
    tip = get_head_sha()
    run_git("switch", "--quiet", "main")
    commit_all("Meanwhile on main")
    run_git("switch", "--quiet", "--detach")
    run_git("merge", "--quiet", "--no-ff", "--no-edit", "topic")
    run_git("update-ref", "refs/pull/1/merge", "HEAD")
    run_git("switch", "--quiet", "main")
    return tip


def test_a_pull_request_is_compared_with_the_tip_it_was_merged_into(origin):
    [stale] = create_commits("first")
    merge_pull_request(lambda: None)
    job = run_base_step(origin, "pull_request", {"pull_request.base.sha": stale}, "refs/pull/1/merge")
    assert job.base == get_head_sha() != stale


def test_a_checkout_of_the_branch_itself_uses_the_events_base(origin):
    [first] = create_commits("first")
    tip = merge_pull_request(lambda: commit_all("An earlier commit of the branch"))
    merge = run_git("rev-parse", "refs/pull/1/merge").strip()
    assert (
        run_base_step(origin, "pull_request", {"pull_request.base.sha": first}, tip, sha=merge).base == first
    )


@pytest.mark.parametrize(("event", "field"), [("push", "before"), ("merge_group", "merge_group.base_sha")])
def test_base_precedes_all_commits_of_a_push_or_merge_group(origin, event, field):
    first, *_ = create_commits("first", "second", "third")
    assert run_base_step(origin, event, {field: first}).base == first


def test_a_second_push_to_a_branch_is_still_compared_with_the_default_branch(origin):
    [main] = create_commits("first")
    run_git("switch", "--quiet", "--create", "topic")
    before, _ = create_commits("second", "third")
    assert run_base_step(origin, "push", {"before": before}, ref="refs/heads/topic").base == main


@pytest.mark.parametrize(
    ("event", "payload"),
    [("push", {"before": NULL_SHA}), ("push", {"before": "ab" * 20, "forced": "true"}), ("schedule", {})],
)
def test_run_without_earlier_commit_reports_no_base(origin, event, payload):
    create_commits("first")
    job = run_base_step(origin, event, payload)
    assert (job.status, job.base) == (0, "")
    assert "every finding is new" in job.log


def test_a_force_push_keeps_its_base_while_the_server_has_it(origin):
    _, replaced = create_commits("first", "second")
    run_git("commit", "--quiet", "--amend", "--allow-empty", "--message", "rewritten")
    assert run_base_step(origin, "push", {"before": replaced, "forced": "true"}).base == replaced


@pytest.mark.parametrize("base", ["auto", "nowhere", "--upload-pack=touch ran", "$(touch ran)"])
def test_a_base_that_cannot_be_fetched_fails_the_job(origin, base):
    create_commits("first")
    job = run_base_step(origin, "push", {"before": "ab" * 20}, inputs={"base": base})
    assert job.status == 2
    assert "::error" in job.log
    assert not list(origin.parent.rglob("ran"))


def test_a_named_base_is_a_file_or_is_fetched(origin):
    write_object_manifest(*LEAKING_OBJECTS, name="old.csv")
    first, second = create_commits("first", "second")
    run_git("tag", "v1", first)
    workspace = check_out(origin, origin.with_name("workspace"))
    for base_input, expected_base in [
        ("v1", first),
        ("origin/main", second),
        ("old.csv", "old.csv"),
        ("none", ""),
    ]:
        job = run_action(workspace, "push", {"before": first}, inputs={"base": base_input}, steps=["base"])
        assert job.base == expected_base


def test_full_clone_is_not_made_shallow(origin):
    create_commits("first")
    workspace = origin.with_name("workspace")
    run_git("clone", "--quiet", origin.as_uri(), workspace)
    *_, last = create_commits("second", "third")
    assert run_action(workspace, "merge_group", {"merge_group.base_sha": last}, steps=["base"]).base == last
    assert run_git("-C", workspace, "rev-parse", "--is-shallow-repository").strip() == "false"


def test_pull_request_fails_only_on_its_new_leak(origin, monkeypatch):
    name = "-my $(labels).csv"
    Path("data set").mkdir()
    monkeypatch.chdir("data set")
    write_object_manifest(*LEAKING_OBJECTS, name=name)
    write_contract(NO_NEW_LEAKS_RULE)
    commit_all()
    merge_pull_request(lambda: write_object_manifest(*LEAKING_OBJECTS, ("b", "test"), name=name))
    workspace = check_out(origin, origin.with_name("workspace"), "refs/pull/1/merge")

    inputs = {"working-directory": "data set", "manifest": name, "profile": "manifest"}
    job = run_action(workspace, "pull_request", {}, inputs=inputs)

    assert job.status == 1
    [annotation] = [line for line in job.log.splitlines() if line.startswith("::error")]
    assert annotation.startswith(f"::error file=data set/{name},line=6,")
    assert "2 of 3 evaluation images leak" in job.summary
    assert (job.report / "report.html").is_file()
    assert run_git("-C", workspace, "status", "--porcelain") == ""


def test_generated_workflow_passes_first_push_and_fails_on_new_leak(origin):
    write_object_manifest(*LEAKING_OBJECTS)
    run_command("init", "--profile=manifest")
    commit_all()
    workflow = yaml.safe_load(Path(".github/workflows/dataset.yml").read_text(encoding="utf-8"))
    inputs = workflow["jobs"]["dataset"]["steps"][-1].get("with")

    def run_push_event(name, before):
        return run_action(
            check_out(origin, origin.with_name(name)), "push", {"before": before}, inputs=inputs
        )

    assert run_push_event("first", NULL_SHA).status == 0
    before = get_head_sha()
    write_object_manifest(*LEAKING_OBJECTS, ("b", "test"))
    commit_all()
    assert run_push_event("second", before).status == 1


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs on PATH")
def test_lfs_images_are_fetched_for_the_change_and_for_its_base(origin):
    run_git("lfs", "install", "--local", "--skip-repo")
    run_git("lfs", "track", "*.png")
    rows = draw_photos(6)
    write_csv(Path("labels.csv"), rows)
    write_contract(NO_NEW_LEAKS_RULE, 'metric: unreadable_fraction, op: "==", value: 0')
    [before] = create_commits("first")
    shutil.copy(rows[0]["path"], rows[-1]["path"])
    commit_all()
    workspace = check_out(origin, origin.with_name("workspace"))

    inputs = {"manifest": "labels.csv", "profile": "leakage"}
    job = run_action(workspace, "push", {"before": before}, inputs=inputs)

    assert job.status == 1, job.log
    metrics = json.loads((job.report / "audit.json").read_text(encoding="utf-8"))["metrics"]
    assert (metrics["unreadable_fraction"], metrics["replaced_samples"]) == (0, 1)


def test_no_expression_is_interpolated_into_a_script():
    assert not [step["name"] for step in ACTION["runs"]["steps"] if "${{" in step.get("run", "")]


def test_cache_and_report_are_saved_after_a_failed_audit():
    steps = {step.get("uses", step.get("id")).partition("@")[0]: step for step in ACTION["runs"]["steps"]}
    restore, save, upload = (
        steps[f"actions/{name}"] for name in ("cache/restore", "cache/save", "upload-artifact")
    )
    assert save["if"].startswith("always()")
    assert upload["if"].startswith("always()")
    assert restore["with"]["path"] == save["with"]["path"] == steps["audit"]["env"]["CACHE"]
    assert upload["with"]["path"] == steps["audit"]["env"]["REPORT"]
