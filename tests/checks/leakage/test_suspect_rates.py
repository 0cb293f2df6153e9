"""Leaks plus suspects as the gate reports them, on public datasets without their ids."""

import pandas as pd
import pytest

from tests.helpers import read_saved_audit, run_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def audit_directory(directory):
    run_command("audit", directory / "manifest.csv", "--profile=leakage", "--report=report")
    return read_saved_audit()


@pytest.mark.parametrize(("name", "min_recall"), [("frames", 0.95), ("signs", 0.80), ("cifar", 0.85)])
def test_leaks_and_suspects_have_high_recall_and_few_false_positives(real_data, name, min_recall):
    report = audit_directory(real_data / name)
    test_paths = pd.read_csv(real_data / name / "manifest.csv").query("split == 'test'")["path"]
    is_flagged = test_paths.isin([entry["path"] for entry in report["leaks"] + report["suspects"]])
    is_leak = test_paths.isin(pd.read_csv(real_data / name / "leaks_truth.csv")["path"])
    print(
        name,
        f"recall {is_flagged[is_leak].mean():.3f}, false positive rate {is_flagged[~is_leak].mean():.3f}",
    )
    assert is_flagged[is_leak].mean() >= min_recall
    assert is_flagged[~is_leak].mean() <= 0.05


def test_ordinary_photos_are_rarely_suspects(real_data):
    suspect_fraction = audit_directory(real_data / "flowers")["metrics"]["suspect_eval_fraction"]
    print(f"flowers: suspects {suspect_fraction:.3f}")
    assert suspect_fraction <= 0.02
