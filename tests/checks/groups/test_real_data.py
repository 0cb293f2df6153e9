"""Correct and corrupted group columns of public datasets, checked by a full audit."""

import pandas as pd
import pytest

from pytest_datacourt import audit

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def make_unique_ids(table):
    return [f"id{row}" for row in range(len(table))]


def make_halved_ids(table):
    """Give the first and the second half of each object's rows different ids."""
    by_object = table.groupby("object_id")["object_id"]
    is_second_half = by_object.cumcount() >= by_object.transform("size") / 2
    return table["object_id"].astype(str) + is_second_half.map({False: "a", True: "b"})


def make_alternating_ids(table):
    """Give the even and the odd rows of each object different ids."""
    return table["object_id"].astype(str) + (table.groupby("object_id").cumcount() % 2).map({0: "a", 1: "b"})


def test_lesions_with_one_image_have_no_finding(real_data):
    result = audit(real_data / "dermamnist/manifest.csv", profile="manifest")
    assert result.metrics["group_column_findings"] == 0


@pytest.mark.parametrize("name", ["frames", "signs"])
def test_only_corrupted_ids_have_findings(real_data, name):
    def count_findings(table):
        result = audit(table, image_root=real_data / name, profile="leakage")
        return result.metrics["group_column_findings"]

    table = pd.read_csv(real_data / name / "with_ids.csv")
    assert count_findings(table) == 0
    for make_ids in (make_unique_ids, make_halved_ids, make_alternating_ids):
        assert count_findings(table.assign(object_id=make_ids(table))) > 0, make_ids.__name__
