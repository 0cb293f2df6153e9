"""Loading a base from each layout and kind of repository, and which of its images count as evidence."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.ci.runner import PROJECT_ROOT, check_out, needs_bash
from tests.datasets import draw_photo, write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract, write_object_manifest
from tests.history.repository import IDENTITY, commit_all, run_git

NO_NEW_LEAKS = 'metric: leakage_eval_samples, op: "==", value: 0, scope: new'
FROZEN_TEST_SET = 'metric: test_set_changes, op: "==", value: 0'
LABELS = Path("labels.csv")
EVIDENCE_HINT = "pass DIRECTORY/audit.json as the base"

needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs on PATH")


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    """An empty repository with a `scope: new` rule, isolated from the machine's git configuration."""
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    directory = tmp_path / "repository"
    directory.mkdir()
    monkeypatch.chdir(directory)
    run_git("init", "--quiet", "--initial-branch=main")
    write_contract(NO_NEW_LEAKS)
    return directory


def run_gate(*options, manifest=LABELS, base="main", profile="leakage"):
    return run_command("audit", manifest, f"--base={base}", f"--profile={profile}", *options)


def write_dataset(*, has_copy_leak=False):
    """Write img/0.png to img/5.png, the last two for testing. img/5.png leaks by its object_id."""
    rows = [row | {"object_id": f"o{index % 5}"} for index, row in enumerate(draw_photos(6))]
    write_csv(LABELS, add_copy(rows, 1, "img/old.png", object_id="o9") if has_copy_leak else rows)
    return rows


def overwrite_test_image():
    shutil.copy("img/2.png", "img/4.png")


def assert_only_the_overwritten_image_is_new(run):
    assert run.status == 1, run.err
    assert run.out.startswith("leakage_eval_samples (new) is 1,")
    assert "img/4.png is an exact copy of img/2.png" in run.out


@pytest.mark.parametrize("ignored", ["img/", "img/4.png", "img/2.png"])
def test_a_copy_leak_between_untracked_images_is_not_suppressed(ignored):
    Path(".gitignore").write_text(ignored)
    write_dataset()
    commit_all()
    assert run_gate().status == 0
    if ignored == "img/2.png":
        shutil.copy("img/4.png", "img/2.png")
    else:
        overwrite_test_image()
    run = run_gate()
    assert_only_the_overwritten_image_is_new(run)
    assert EVIDENCE_HINT in run.out


def test_a_copy_leak_between_tracked_images_stays_old_beside_untracked_ones():
    Path(".gitignore").write_text("img/4.png\nimg/5.png")
    write_dataset(has_copy_leak=True)
    commit_all()
    run = run_gate()
    assert (run.status, "2 old findings not counted" in run.out) == (0, True)


@pytest.mark.parametrize("base", ["old.csv", "manifest-report"])
def test_a_base_without_image_content_suppresses_only_manifest_findings(base):
    write_dataset()
    shutil.copy(LABELS, "old.csv")
    run_command("audit", LABELS, "--profile=manifest", "--report=manifest-report")
    assert run_gate(base=base).status == 0
    overwrite_test_image()
    run = run_gate(base=base)
    assert_only_the_overwritten_image_is_new(run)
    assert EVIDENCE_HINT in run.out


def test_following_the_evidence_hint_suppresses_an_old_copy_leak():
    Path(".gitignore").write_text("img/")
    write_dataset(has_copy_leak=True)
    commit_all()
    assert run_gate().status == 1
    run_command("audit", LABELS, "--profile=leakage", "--report=saved")
    run = run_gate(base="saved/audit.json")
    assert (run.status, EVIDENCE_HINT in run.out) == (0, False)


@pytest.mark.parametrize(("copy_file", "expected_status"), [(shutil.copy, 0), (os.link, 1)])
def test_another_manifest_is_evidence_only_for_its_own_files(copy_file, expected_status):
    write_dataset(has_copy_leak=True)
    shutil.copytree("img", "old/img", copy_function=copy_file)
    shutil.copy(LABELS, "old")
    assert run_gate(base="old/labels.csv").status == expected_status


@pytest.mark.parametrize(("ignored", "expected_status"), [("", 0), ("img/3.png", 1), ("img/", 1)])
def test_a_missing_image_is_old_only_if_git_would_have_tracked_it(ignored, expected_status):
    write_contract('metric: unreadable_fraction, op: "==", value: 0, scope: new')
    Path(".gitignore").write_text(ignored)
    write_dataset()
    Path("img/3.png").unlink()
    commit_all()
    assert run_gate().status == expected_status


def test_an_overwritten_mask_is_a_new_finding():
    write_contract('metric: annotation_faults, op: "==", value: 0, scope: new')
    Path("datacourt.yaml").write_text("mask_values: [0, 1]")
    rows = [row | {"mask": f"img/mask-{index}.png"} for index, row in enumerate(draw_photos(3))]
    for row, value in zip(rows, (1, 1, 7), strict=True):
        Image.new("L", (8, 8), value).save(row["mask"])
    write_csv(LABELS, rows)
    commit_all()
    assert run_gate().status == 0
    Image.new("L", (8, 8), 9).save(rows[0]["mask"])
    assert run_gate().status == 1


def test_an_assume_unchanged_file_is_still_compared():
    write_dataset()
    commit_all()
    run_git("update-index", "--assume-unchanged", "img/4.png")
    overwrite_test_image()
    assert_only_the_overwritten_image_is_new(run_gate())


@needs_bash
def test_a_symbolic_link_resolves_to_its_target_in_the_base():
    write_dataset(has_copy_leak=True)
    Path("img/4.png").rename("img/target.png")
    Path("img/4.png").symlink_to("target.png")
    commit_all()
    assert run_gate().status == 0
    Path("img/4.png").unlink()
    Path("img/4.png").symlink_to("2.png")
    assert_only_the_overwritten_image_is_new(run_gate())


def test_images_in_a_submodule_are_evidence():
    write_dataset(has_copy_leak=True)
    for arguments in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message=Add images"]):
        run_git("-C", "img", *arguments)
    commit_all()
    assert run_gate().status == 0
    overwrite_test_image()
    assert_only_the_overwritten_image_is_new(run_gate())


def commit_with_lfs(*patterns):
    run_git("lfs", "install", "--local", "--skip-repo")
    run_git("lfs", "track", *patterns)
    commit_all()


def remove_lfs(state, monkeypatch, tmp_path):
    if state == "objects not fetched":
        shutil.rmtree(".git/lfs/objects")
        return
    if state == "filter not configured":
        run_git("config", "--remove-section", "filter.lfs")
    directory = tmp_path / "bin"
    directory.mkdir()
    (directory / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(directory))


@needs_lfs
@needs_bash
@pytest.mark.parametrize("state", ["filter not configured", "git-lfs not installed", "objects not fetched"])
def test_only_a_changed_lfs_image_needs_its_content(state, monkeypatch, tmp_path):
    write_dataset()
    write_contract(NO_NEW_LEAKS, FROZEN_TEST_SET)
    commit_with_lfs("*.png", "*.csv")
    remove_lfs(state, monkeypatch, tmp_path)
    for path in [LABELS, *Path("img").iterdir()]:
        os.utime(path, (1e9, 1e9))
    run = run_gate()
    assert (run.status, "no row changed" in run.out) == (0, True), run.err

    overwrite_test_image()
    run = run_gate()
    assert run.status == 2
    assert "img/4.png" in run.err
    assert "Git LFS pointer" in run.err


@needs_lfs
def test_an_unfetched_lfs_image_is_not_an_old_unreadable_file():
    write_contract('metric: unreadable_fraction, op: "==", value: 0, scope: new')
    write_dataset()
    commit_with_lfs("*.png")
    Path("img/4.png").write_text(run_git("show", "HEAD:img/4.png"))
    run = run_gate()
    assert (run.status, "Git LFS pointer" in run.out) == (1, True)


@needs_lfs
@needs_bash
def test_a_renamed_lfs_image_needs_no_git_lfs(monkeypatch, tmp_path):
    rows = write_dataset()
    commit_with_lfs("*.png")
    remove_lfs("filter not configured", monkeypatch, tmp_path)
    rows[5]["path"] = Path("img/5.png").rename("img/renamed.png").as_posix()
    write_csv(LABELS, rows)
    run = run_gate()
    assert (run.status, "1 renamed" in run.out) == (0, True), run.err


@needs_lfs
@needs_bash
def test_the_gitlab_job_fetches_lfs_images_for_the_change_and_its_base(repository, monkeypatch):
    write_dataset()
    commit_with_lfs("*.png")
    base = run_git("rev-parse", "HEAD").strip()
    overwrite_test_image()
    commit_all()
    monkeypatch.chdir(check_out(repository, repository.with_name("workspace")))
    job = yaml.safe_load((PROJECT_ROOT / "examples/gitlab-ci.yml").read_text(encoding="utf-8"))["dataset"]
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", job["before_script"][-1]], check=True, capture_output=True
    )
    run_git("fetch", "--quiet", "--depth=1", "origin", base)
    assert_only_the_overwritten_image_is_new(run_gate(base=base))


@needs_bash
def test_a_commit_hook_in_a_linked_worktree_finds_its_base(repository, monkeypatch):
    Path("data").mkdir()
    old_rows = ("a", "train"), ("a", "test"), ("b", "train")
    write_object_manifest(*old_rows, name="data/labels.csv")
    commit_all()
    hook = Path(".git/hooks/pre-commit")
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(
        f"#!/bin/sh\nPYTHONPATH='{PROJECT_ROOT}' exec '{sys.executable}' -m pytest_datacourt "
        "audit data/labels.csv --profile=manifest --base=HEAD\n"
    )
    hook.chmod(0o755)
    run_git("worktree", "add", "--quiet", str(repository.with_name("linked")))
    monkeypatch.chdir(repository.with_name("linked"))
    for new_row, expected_status in [(("c", "test"), 0), (("b", "test"), 1)]:
        write_object_manifest(*old_rows, new_row, name="data/labels.csv")
        command = ["git", *IDENTITY, "commit", "--all", "--message=Add a row"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (result.returncode, "Since HEAD" in result.stderr) == (expected_status, True), result.stderr


def test_a_working_tree_with_a_separate_git_directory_finds_its_base(repository, monkeypatch):
    write_object_manifest(("a", "train"), ("a", "test"))
    commit_all()
    monkeypatch.setenv("GIT_DIR", str(Path(".git").rename(repository.with_name("separate.git"))))
    monkeypatch.setenv("GIT_WORK_TREE", ".")
    assert run_gate(profile="manifest").status == 0


def write_layout(layout, files):
    """Write `files`, a list of (seed, split), below data/, and return the manifest to audit."""
    paths_by_split = {"train": [], "val": []}
    directory = {"yolo": "images/{}", "coco": "images/{}2017", "tree": "{}/cat"}.get(layout.split()[0], "{}")
    for index, (seed, split) in enumerate(files):
        path = Path("data", directory.format(split), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_photo(seed, (160, 120)).save(path, compress_level=1)
        paths_by_split[split].append(path)

    def write_file(name, text):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)

    for split, paths in paths_by_split.items():
        if layout == "ndjson":
            write_file(f"{split}.ndjson", "".join(json.dumps({"path": path.name}) + "\n" for path in paths))
        elif layout == "coco":
            images = [{"id": index, "file_name": path.name} for index, path in enumerate(paths)]
            document = {"images": images, "annotations": [], "categories": []}
            write_file(f"annotations/instances_{split}2017.json", json.dumps(document))
        elif layout.startswith("yolo"):
            for path in paths:
                write_file(f"labels/{split}/{path.stem}.txt", "0 0.5 0.5 0.2 0.2\n")
    if not layout.startswith("yolo"):
        return "data"
    root = {"yolo": ".", "yolo absolute": Path("data").resolve().as_posix(), "yolo elsewhere": "../data"}[
        layout
    ]
    file = Path("config" if layout == "yolo elsewhere" else "data", "data.yaml")
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"path: {root}\ntrain: images/train\nval: images/val\nnames: [cat]\n")
    return file


@pytest.mark.parametrize("layout", ["yolo", "yolo absolute", "yolo elsewhere", "ndjson", "coco", "tree"])
def test_every_layout_has_a_git_base(layout):
    files = [(0, "train"), (1, "train"), (0, "val"), (2, "val")]
    manifest = write_layout(layout, files)
    commit_all()
    run = run_gate(manifest=manifest)
    assert (run.status, "no row changed" in run.out) == (0, True), run.err
    write_layout(layout, [*files, (1, "val")])
    run = run_gate(manifest=manifest)
    assert run.out.startswith("leakage_eval_samples (new) is 1,")
    assert "Since main: 1 added;" in run.out


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("yolo", "every finding is new"), ("coco", "no row changed"), ("ndjson", "no row changed")],
)
def test_untracked_image_directories_add_no_row_to_the_base(layout, expected):
    Path(".gitignore").write_text("*.png")
    manifest = write_layout(layout, [(0, "train"), (1, "train"), (2, "val")])
    commit_all()
    run = run_gate(manifest=manifest)
    assert (run.status, expected in run.out, EVIDENCE_HINT in run.out) == (0, True, True), run.out + run.err


@needs_lfs
def test_changed_lfs_labels_of_a_yolo_dataset_are_fetched():
    write_contract('metric: annotation_faults, op: "==", value: 0, scope: new')
    manifest = write_layout("yolo", [(0, "train"), (1, "val")])
    commit_with_lfs("*.txt")
    assert run_gate(manifest=manifest).status == 0
    Path("data/labels/val/1.txt").write_text("0 0.5 0.5 0 0.2\n")
    assert run_gate(manifest=manifest).status == 1


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("new_name", ["renamed.csv", "data/labels.csv"])
def test_a_renamed_manifest_is_compared_with_its_previous_name(new_name, is_committed):
    write_dataset(has_copy_leak=True)
    commit_all()
    run_git("switch", "--quiet", "--create", "feature")
    image_directory = Path(new_name).with_name("img")
    if not image_directory.exists():
        image_directory.parent.mkdir()
        run_git("mv", "img", image_directory)
    run_git("mv", LABELS, new_name)
    if is_committed:
        commit_all()
    run = run_gate(manifest=new_name)
    assert (run.status, "no row changed" in run.out) == (0, True), run.out + run.err
    shutil.copy(image_directory / "2.png", image_directory / "4.png")
    assert_only_the_overwritten_image_is_new(run_gate(manifest=new_name))


def write_table(**columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    write_csv(LABELS, [{"path": f"{index}.jpg"} | row for index, row in enumerate(rows)])


CLEAN_SPLIT, LEAKY_SPLIT = ["train", "train", "test"], ["train", "test", "test"]


@pytest.mark.parametrize("adds_group_column", [False, True])
def test_a_split_column_that_the_base_did_not_use_suppresses_nothing(adds_group_column):
    Path("datacourt.yaml").write_text("columns: {split: official}")
    write_table(object_id="aab", official=CLEAN_SPLIT, split=LEAKY_SPLIT)
    commit_all()
    if adds_group_column:
        Path("datacourt.yaml").write_text("columns: {split: official}\ngroup: [shelf]")
        write_table(object_id="aab", official=LEAKY_SPLIT, split=LEAKY_SPLIT, shelf="xyz")
    else:
        Path("datacourt.yaml").write_text("columns: {split: split}")
    assert run_gate(profile="manifest").status == 1


def test_a_new_group_column_leaves_the_leaks_of_the_others_old():
    Path("datacourt.yaml").write_text("group: [crate]")
    write_table(crate="aab", split=LEAKY_SPLIT)
    commit_all()
    write_table(crate="aab", split=LEAKY_SPLIT, shelf="xyz")
    assert run_gate("--group=shelf", profile="manifest").status == 0


@pytest.mark.parametrize("base_has_settings", [False, True])
def test_the_base_is_read_with_the_exclude_and_encoding_settings(base_has_settings):
    Path("data").mkdir()
    for name in ("train", "test", "scratch"):
        Path(f"data/{name}.csv").write_text(f"path,object_id\n{name}.jpg,Иванов\n", encoding="cp1251")
    settings = "exclude: [scratch.csv]\nencoding: cp1251\n"
    Path("datacourt.yaml").write_text(settings if base_has_settings else "")
    commit_all()
    Path("datacourt.yaml").write_text(settings)
    with Path("data/train.csv").open("a") as file:
        file.write("new.jpg,other\n")
    run = run_gate(manifest="data", profile="manifest")
    assert (run.status, "Since main: 1 added;" in run.out) == (0, True), run.out + run.err
