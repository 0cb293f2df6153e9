"""Measure copy detection on your own photos: add edited duplicates, audit, and report the recall.

    python benchmarks/copies.py PHOTOS [--seed 0] [--keep DIRECTORY]
    python benchmarks/copies.py --draw 100000 --fraction 0.05

Your photos are only read. A family that joins two of them is listed for review: either the
directory already contained duplicates, or the merge is false.
"""

import argparse
import csv
import json
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

from planting import add_planting_options, plant_from_options, read_photos

import pytest_datacourt


def find_families(directory: Path) -> list[list[str]]:
    # In this directory, the settings and contracts of the current project do not apply.
    with chdir(directory):
        pytest_datacourt.audit("manifest.csv", profile="leakage", report=Path("report"), cache=Path("cache"))
    report = json.loads((directory / "report" / "audit.json").read_text(encoding="utf-8"))
    return [family["members"] for family in report["families"]]


def print_scores(directory: Path, families: list[list[str]]) -> None:
    with (directory / "truth.csv").open(encoding="utf-8") as file:
        truth = list(csv.DictReader(file))
    family_by_path = {path: members[0] for members in families for path in members}
    planted = Counter(row["edit"] for row in truth)
    detected = Counter(
        row["edit"]
        for row in truth
        if family_by_path.get(row["copy"], "") == family_by_path.get(row["source"])
    )
    planted["all edits"], detected["all edits"] = planted.total(), detected.total()
    print(f"{'edit':28} planted  found  recall")
    for edit, count in planted.items():
        print(f"{edit:28} {count:7} {detected[edit]:6} {detected[edit] / count:7.3f}")

    source_by_copy = {row["copy"]: row["source"] for row in truth}
    sources = [sorted({source_by_copy.get(path, path) for path in members}) for members in families]
    false_merges = [paths for paths in sources if len(paths) > 1]
    print(f"\n{len(false_merges)} families join different files")
    for paths in false_merges:
        print(" ", *paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_planting_options(parser, fraction=1)
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="a new directory for the dataset and its report"
    )
    options = parser.parse_args()
    if options.photos and next(read_photos(options.photos), None) is None:
        parser.error(f"{options.photos} contains no photo")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} already exists")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.keep or Path(temporary_directory)).resolve()
        plant_from_options(options, directory)
        print_scores(directory, find_families(directory))


if __name__ == "__main__":
    main()
