"""The figures in docs/benchmarks.md. Run with -s to see them."""

import pandas as pd
import pytest

from pytest_datacourt import audit
from tests.helpers import run_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(("name", "profile"), [("dermamnist", "manifest"), ("trashnet", "leakage")])
def test_a_repair_clears_every_leak(real_data, name, profile):
    source = real_data / name / "manifest.csv"
    leaky = audit(source, profile=profile)
    print(run_command("split", source, "--repair", f"--profile={profile}", "--output=fixed.csv").out)
    fixed = audit("fixed.csv", profile=profile)
    assert leaky.leakage.leaked > fixed.leakage.leaked == 0
    move_count = sum(
        old != new for old, new in zip(leaky.manifest.splits, fixed.manifest.splits, strict=True)
    )
    assert move_count == leaky.rows_to_move <= leaky.leakage.leaked
    class_fractions = [
        pd.crosstab(result.manifest.labels, result.manifest.splits, normalize="columns")
        for result in (leaky, fixed)
    ]
    print(
        "largest change in a class's fraction of a split:",
        (class_fractions[0] - class_fractions[1]).abs().max(axis=None),
    )
    assert (class_fractions[0] - class_fractions[1]).abs().max(axis=None) < 0.02


def test_repaired_flowers_pass_the_built_in_contract(real_data):
    run_command("split", real_data / "flowers/manifest.csv", "--repair", "--output=fixed.csv")
    result = audit("fixed.csv")
    assert result.passed
    assert result.preflight.status != "BLOCKED"


@pytest.mark.parametrize("name", ["frames", "signs"])
def test_separating_suspects_clears_most_leaks_that_only_ids_would_show(real_data, name):
    run_command(
        "split", real_data / name / "manifest.csv", "--repair", "--separate-suspects", "--output=fixed.csv"
    )
    true_ids = pd.read_csv(real_data / name / "with_ids.csv")

    def count_leaks(splits):
        return true_ids["object_id"][splits == "test"].isin(true_ids["object_id"][splits == "train"]).sum()

    before, after = count_leaks(true_ids["split"]), count_leaks(pd.read_csv("fixed.csv")["split"])
    print(name, "test rows that share an object with training:", before, "then", after)
    assert audit("fixed.csv", profile="leakage").metrics["suspect_eval_samples"] == 0
    assert after <= 0.2 * before
