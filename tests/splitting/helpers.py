"""Manifests without images, and the commands that the splitting tests run on them."""

import csv
from collections import Counter
from pathlib import Path

from tests.datasets import write_csv
from tests.helpers import run_command


def write_rows(rows, name="labels.csv"):
    return write_csv(Path(name), [{"path": f"{index}.jpg", **cells} for index, cells in enumerate(rows)])


def read_rows(name="out.csv"):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def run_split(*options):
    return run_command("split", "labels.csv", "--profile=manifest", "--output=out.csv", *options)


def run_gate(name="out.csv"):
    return run_command("audit", name, "--profile=manifest")


def count_values(rows, column="split"):
    return Counter(row[column] for row in rows)


def find_changed_rows(column="split"):
    """Return the indices of the rows whose cell in `column` differs between the input and the output."""
    pairs = zip(read_rows("labels.csv"), read_rows(), strict=True)
    return [index for index, (old, new) in enumerate(pairs) if old[column] != new[column]]


def create_singletons(**count_by_split):
    """Return rows that each have an object id of their own."""
    return [
        {"object_id": f"{split}-{index}", "split": split}
        for split, count in count_by_split.items()
        for index in range(count)
    ]


def create_group(object_id, *splits):
    return [{"object_id": object_id, "split": split} for split in splits]
