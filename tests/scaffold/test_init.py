"""`datacourt init`: initial waivers, existing files, and the generated workflow."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract, write_object_manifest
from tests.history.repository import commit_all, run_git
from tests.manifest.formats.samples import HEADER, ROWS, build_workbook

LEAKING_OBJECTS = [("a", "train"), ("a", "test"), ("b", "train"), ("c", "test")]
WORKFLOW = Path(".github/workflows/dataset.yml")
CONTRACT = Path("contracts/dataset.yaml")
WAIVERS = Path("datacourt-waivers.yaml")


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    run_git("init", "--quiet", "--initial-branch=main", tmp_path / "repository")
    monkeypatch.chdir(tmp_path / "repository")
    return tmp_path / "repository"


def run_init(*arguments):
    return run_command("init", "--profile=manifest", *arguments)


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text(encoding="utf-8"))


def get_action_step(workflow=WORKFLOW):
    return read_yaml(workflow)["jobs"]["dataset"]["steps"][-1]


def read_yaml_files():
    return {path: path.read_bytes() for path in Path().rglob("*.y*ml")}


def test_existing_leaks_are_waived_and_a_new_leak_fails():
    rows = add_copy(draw_photos(), 0, "img/old.png")
    rows = [*rows, rows[1], {"path": "img/lost.png", "label": "bird", "split": "test"}]
    write_csv(Path("labels.csv"), rows)
    commit_all("Before the gate")

    run = run_command("init", "--owner=data team")

    assert "`datacourt audit` passes" in run.out
    assert {waiver["owner"] for waiver in read_yaml(WAIVERS)["waivers"]} == {"data team"}
    for options in ([], ["--base=HEAD"], ["--profile=leakage"]):
        run = run_command("audit", *options)
        assert run.status == 0
        assert "1 of 6 evaluation images leak" in run.out

    write_csv(Path("labels.csv"), add_copy(rows, 2, "img/new.png"))
    run = run_command("audit")
    assert run.status == 1
    assert "labels.csv:17 img/new.png" in run.out.partition("Preflight")[0]
    assert "img/old.png" not in run.out.partition("Preflight")[0]


def test_clean_dataset_gets_no_waivers_and_second_init_adds_none():
    write_object_manifest(("a", "train"), ("b", "test"))
    run_init()
    write_object_manifest(*LEAKING_OBJECTS)
    assert "`datacourt audit` fails" in run_command("init", "--force").out
    assert not WAIVERS.exists()


def test_no_waivers_option_leaves_the_gate_failing():
    write_object_manifest(*LEAKING_OBJECTS)
    assert "labels.csv:3" in run_init("--no-waivers").out
    assert run_command("audit").status == 1


def test_only_force_overwrites_files_and_never_the_settings():
    write_object_manifest(*LEAKING_OBJECTS)
    run_init()
    generated_files = read_yaml_files()
    for path in generated_files:
        path.write_bytes(generated_files[path] + b"# mine\n")
    edited_files = read_yaml_files()

    assert "Kept datacourt.yaml" in run_command("init").out
    assert run_command("init", "--group=split", "--force").status == 2
    assert read_yaml_files() == edited_files
    run_command("init", "--force")
    assert read_yaml_files() == edited_files | {path: generated_files[path] for path in (WORKFLOW, CONTRACT)}


def test_existing_settings_and_contracts_are_kept():
    write_object_manifest(*LEAKING_OBJECTS)
    Path("datacourt.yaml").write_text("profile: manifest\n")
    write_contract('metric: samples, op: ">", value: 1')
    assert "Kept contracts/main.yaml" in run_command("init", "labels.csv").out
    assert not CONTRACT.exists()
    assert get_action_step()["with"] == {"manifest": "labels.csv"}


@pytest.mark.parametrize("column", ["tank", "no", "a: b, #c]", "two\nlines", "007", "größe"])
def test_group_column_is_declared_so_that_renaming_it_is_an_error(column):
    def write_manifest(name):
        rows = [
            {"path": f"{row}.jpg", name: group_id, "split": split}
            for row, (group_id, split) in enumerate(LEAKING_OBJECTS)
        ]
        write_csv(Path("a #b, {c}.csv"), rows)

    write_manifest(column)
    assert run_init("a #b, {c}.csv", f"--group={column}").status == 0
    assert run_command("audit").status == 0
    write_manifest("renamed")
    assert run_command("audit").status == 2


def test_generated_contract_passes_for_folds():
    rows = [{"path": f"{row}.jpg", "object_id": row // 2, "fold": row % 3} for row in range(6)]
    write_csv(Path("labels.csv"), rows)
    assert "`datacourt audit` passes" in run_init().out


def test_directory_tree_is_accepted_as_manifest():
    for row in add_copy(draw_photos(), 0, "img/copy.png"):
        directory = Path("photos", row["split"], row["label"])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.move(row["path"], directory)
    run_command("init", "photos", "--profile=leakage")
    run = run_command("audit")
    assert (run.status, "1 of 5 evaluation images leak" in run.out) == (0, True)


def test_missing_images_are_refused_and_not_waived():
    write_csv(Path("labels.csv"), draw_photos(6))
    Path("raw").mkdir()
    shutil.move("img", "raw")
    run = run_command("init", "--profile=leakage")
    assert (run.status, read_yaml_files()) == (2, {})
    assert "6 images cannot be read" in run.err
    assert run_command("init", "--profile=leakage", "--image-root=raw").status == 0
    assert read_yaml("datacourt.yaml")["image_root"] == "raw"


def test_missing_or_ambiguous_default_manifest_is_an_error():
    assert "name the manifest" in run_init().err
    write_object_manifest(*LEAKING_OBJECTS)
    write_object_manifest(*LEAKING_OBJECTS, name="metadata.csv")
    run = run_init()
    assert (run.status, read_yaml_files()) == (2, {})
    assert "labels.csv, metadata.csv" in run.err


def test_workflow_is_at_repository_root_and_names_default_branch(repository, monkeypatch):
    run_git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/trunk")
    Path("vision").mkdir()
    monkeypatch.chdir("vision")
    write_object_manifest(*LEAKING_OBJECTS)
    run_init()
    assert get_action_step(repository / WORKFLOW)["with"] == {"working-directory": "vision"}
    assert read_yaml(repository / WORKFLOW)[True]["push"] == {
        "branches": ["trunk"]
    }  # YAML reads `on` as true


def test_images_ignored_by_git_add_a_manual_step():
    write_csv(Path("labels.csv"), draw_photos(6))
    assert "fetches the dataset" not in run_command("init", "--profile=leakage").out
    Path(".gitignore").write_text("img/\n")
    assert "fetches the dataset" in run_command("init", "--force").out


@pytest.mark.parametrize(
    "source", ["team/gate@v1", "git+https://github.com/team/gate.git@v1", "ssh://git@github.com/team/gate@v1"]
)
def test_the_source_option_names_the_action(source):
    write_object_manifest(*LEAKING_OBJECTS)
    assert "To do" not in run_init(f"--source={source}").out
    assert get_action_step()["uses"] == "team/gate@v1"


@pytest.mark.parametrize("suffix", [".xlsx", ".xlsm"])
def test_workflow_installs_the_extra_of_the_manifest_format(suffix):
    build_workbook(Data=[HEADER, *ROWS]).save(f"labels{suffix}")
    run_init()
    assert get_action_step()["with"] == {"extras": "tables"}


def test_a_source_without_a_ref_is_refused():
    write_object_manifest(*LEAKING_OBJECTS)
    assert (run_init("--source=team/gate").status, read_yaml_files()) == (2, {})


@pytest.mark.parametrize(
    ("url", "origin_key", "action"),
    [
        ("https://user:secret@github.com/team/gate.git", "vcs_info", "team/gate@abc123"),
        ("https://github.com.example.invalid/team/gate.git", "vcs_info", None),
        ("{repository}/tools/gate", "dir_info", "./tools/gate"),
        ("{repository}-elsewhere", "dir_info", None),
    ],
)
def test_action_is_the_installed_origin_or_a_placeholder(repository, monkeypatch, url, origin_key, action):
    dist_info = repository.with_name("site") / "pytest_datacourt-0.1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: pytest-datacourt\nVersion: 0.1.0\n")
    origin = {"url": url.format(repository=repository.as_uri()), origin_key: {"commit_id": "abc123"}}
    (dist_info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(dist_info.parent)
    write_object_manifest(*LEAKING_OBJECTS)

    run = run_init()

    assert get_action_step()["uses"] == (action or "OWNER/pytest-datacourt@REF")
    assert ("replace OWNER/pytest-datacourt@REF" in run.out) == (action is None)
