"""The ledger on branches, and against a base."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import run_command
from tests.history.repository import commit_all, run_git
from tests.review.projects import (
    LABELS,
    append_settings,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
)

LEDGER_DIRECTORY = Path("datacourt-ledger")


@pytest.fixture(autouse=True)
def repository(photos):
    run_git("init", "--quiet", "--initial-branch=main")
    commit_all()


def commit_removals(branch, *paths):
    run_git("checkout", "--quiet", "-B", branch)
    for path in paths:
        run_review("--remove", path, by=branch)
    commit_all()
    run_git("checkout", "--quiet", "main")


def run_gate(base):
    return run_command("audit", LABELS, "--profile=leakage", "--base", base)


@pytest.mark.parametrize("autocrlf", ["false", "true"])
@pytest.mark.parametrize("shared_count", [0, 1], ids=["both start the ledger", "both continue it"])
def test_two_branches_merge_with_plain_git(shared_count, autocrlf):
    run_git("config", "core.autocrlf", autocrlf)
    commit_removals("main", *["img/1.png"][:shared_count])
    commit_removals("ana", "img/2.png", "img/3.png")
    commit_removals("bob", "img/4.png")
    for branch in ("ana", "bob"):
        run_git("merge", "--no-edit", branch)
    assert any(b"\r\n" in file.read_bytes() for file in LEDGER_DIRECTORY.glob("*.jsonl")) == (
        autocrlf == "true"
    )
    for base in ("ana", "bob", "main"):
        assert f"{3 + shared_count} entries verified" in run_successfully("ledger", "verify", "--base", base)
    assert f"remove {3 + shared_count} rows" in run_review("--status")
    run_review("--keep", "img/5.png")
    assert len(list((LEDGER_DIRECTORY / "heads").iterdir())) == 1


def test_a_rebased_branch_verifies():
    commit_removals("main", "img/1.png")
    commit_removals("ana", "img/2.png")
    commit_removals("main", "img/3.png")
    run_git("rebase", "main", "ana")
    assert "3 entries verified" in run_successfully("ledger", "verify", "--base=main")


def test_conflicting_decisions_on_two_branches_merge_into_a_dispute():
    commit_removals("bob", "img/2.png")
    run_review("--keep", "img/2.png")
    commit_all()
    run_git("merge", "--no-edit", "bob")
    assert "img/2.png is disputed" in run_review("--status")


@pytest.mark.parametrize(
    "removal", ["the newest entry and its marker", "the whole ledger", "a replaced entry"]
)
def test_a_base_detects_a_removal_that_leaves_a_valid_chain(removal):
    commit_removals("main", "img/1.png", "img/2.png")
    assert run_gate("main").status == 0
    max(LEDGER_DIRECTORY.glob("*.jsonl")).unlink()
    shutil.rmtree(LEDGER_DIRECTORY if removal == "the whole ledger" else LEDGER_DIRECTORY / "heads")
    if removal == "a replaced entry":
        run_review("--keep", "img/2.png")
    run_successfully("ledger", "verify")
    run = run_command("ledger", "verify", "--base=main")
    assert (run.status, "main has this file" in run.out) == (1, True)
    run = run_gate("main")
    assert (run.status, "which the ledger has lost" in run.err) == (2, True)


def test_a_branch_behind_its_base_verifies():
    commit_removals("ana", "img/2.png")
    commit_removals("main", "img/1.png")
    run_git("checkout", "--quiet", "ana")
    run_successfully("ledger", "verify", "--base=main")
    assert run_gate("main").status == 0


def test_without_a_merge_base_the_base_commit_is_compared():
    commit_removals("main", "img/1.png")
    run_git("checkout", "--quiet", "--orphan", "shallow")
    shutil.rmtree(LEDGER_DIRECTORY)
    commit_all("Start anew")
    assert "if this branch is only behind" in run_command("ledger", "verify", "--base=main").out


def test_a_ledger_outside_the_repository_has_no_base(tmp_path_factory):
    append_settings(f"ledger: {tmp_path_factory.mktemp('ledger').as_posix()}")
    assert "outside the git repository" in run_expecting_error("ledger", "verify", "--base=main")
    assert run_gate("main").status == 0


def test_the_reviewer_defaults_to_the_git_user_name(monkeypatch):
    monkeypatch.delenv("DATACOURT_REVIEWER")
    run_git("config", "user.name", "Zoë Q")
    assert "Zoë Q: keep" in run_successfully("review", LABELS, "--keep", "img/1.png")
    assert len(read_events()) == 1
