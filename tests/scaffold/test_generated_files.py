"""The files that `init` writes, and the names under which settings and contracts are found."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from pytest_datacourt.contracts.load import get_builtin_contract_path
from tests.datasets import draw_photo, write_csv
from tests.helpers import run_command, write_contract, write_object_manifest
from tests.images.samples import encode_dicom, make_dicom_dataset

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def write_manifest(column, values):
    rows = [
        {"path": f"{index}.jpg", "object_id": "a" if index in (0, 3) else index, column: value}
        for index, value in enumerate(values)
    ]
    write_csv(Path("labels.csv"), rows)


def read_rules(path):
    return yaml.safe_load(Path(path).read_text(encoding="utf-8"))["rules"]


@pytest.mark.parametrize("column", ["phase", "Verwendung"])
def test_init_finds_the_split_column_by_its_values(column):
    write_manifest(column, ["train", "Training", "val", "test"])
    assert run_command("init", "--profile=manifest", "--no-waivers").status == 0
    assert run_command("audit").out.startswith("leakage_eval_samples is 1")


def test_column_with_a_class_named_train_is_not_the_split():
    write_manifest("vehicle", ["train", "bus", "car", "train"])
    assert "has no evaluation split" in run_command("init", "--profile=manifest").err


@pytest.mark.parametrize(("column", "values"), [("part", "AAAB"), ("split", ["train"] * 4), ("fold", "0000")])
def test_init_writes_nothing_without_an_evaluation_split(column, values):
    write_manifest(column, values)
    run = run_command("init", "--profile=manifest")
    assert (run.status, [path.name for path in Path().iterdir()]) == (2, ["labels.csv"])
    assert "columns: {split: NAME}" in run.err


def test_init_continues_once_the_split_column_is_declared():
    write_manifest("part", "AAAB")
    Path("datacourt.yaml").write_text("profile: manifest\ncolumns: {split: part}\nsplits: [A, B]\n")
    assert "`datacourt audit labels.csv` fails" in run_command("init", "labels.csv", "--no-waivers").out
    assert run_command("audit", "labels.csv").out.startswith("leakage_eval_samples is 1")


@pytest.mark.parametrize("splits", [("train", "test"), ("val", "test")])
def test_the_written_contract_has_every_built_in_rule(splits):
    write_object_manifest(*zip("ab", splits, strict=True))
    run_command("init", "--profile=manifest")
    rules = read_rules("contracts/dataset.yaml")
    for expected in read_rules(get_builtin_contract_path()):
        (rule,) = (rule for rule in rules if rule["metric"] == expected["metric"])
        if rule["op"] == "includes":
            assert set(rule.pop("value")) >= set(expected.pop("value"))
        assert rule == expected


def test_the_gate_for_dicom_files_runs_and_finds_a_shared_patient():
    def write_scan(index, split, patient):
        dataset = make_dicom_dataset(np.asarray(draw_photo(index, (64, 64)).convert("L")), "MONOCHROME2", 8)
        dataset.PatientID = patient
        Path("scans", split).mkdir(parents=True, exist_ok=True)
        Path("scans", split, f"{index}.dcm").write_bytes(encode_dicom(dataset))

    for index in range(8):
        write_scan(index, "train" if index < 6 else "test", f"P{index}")
    assert "`datacourt audit` passes" in run_command("init", "scans", "--profile=leakage").out
    write_scan(8, "test", "P0")
    run = run_command("audit")
    assert (run.status, "same dicom_patient_id" in run.out) == (1, True)


@pytest.mark.parametrize("name", ["datacourt.yml", "datacourt.YAML", "DataCourt.yaml"])
def test_other_spellings_of_the_settings_file_are_read_and_kept(name, monkeypatch):
    write_object_manifest(("a", "train"), ("a", "test"))
    Path(name).write_text("manifest: labels.csv\nprofile: manifest\n")
    assert f"Kept {name}" in run_command("init", "--no-waivers").out
    monkeypatch.chdir("contracts")
    assert run_command("audit").out.startswith("leakage_eval_samples is 1")


def test_two_settings_files_are_an_error():
    write_object_manifest(("a", "train"), ("b", "test"))
    for name in ("datacourt.yaml", "datacourt.yml"):
        Path(name).write_text("profile: manifest\n")
    run = run_command("audit", "labels.csv")
    assert (run.status, "datacourt.yaml: datacourt.yml is a settings file too" in run.err) == (2, True)


@pytest.mark.parametrize("suffix", [".yml", ".YAML"])
def test_contract_suffix_is_case_insensitive_and_may_be_yml(suffix):
    write_object_manifest(("a", "train"), ("b", "test"))
    contract = write_contract('metric: samples, op: ">", value: 5')
    contract.rename(contract.with_suffix(suffix))
    assert run_command("audit", "labels.csv", "--profile=manifest").out.startswith("samples is 2")


def test_init_offers_no_waiver_for_blank_test_ids():
    write_object_manifest(("a", "train"), ("", "test"))
    assert run_command("init", "--profile=manifest").out.endswith("fails. Fix what is shown above.\n")
