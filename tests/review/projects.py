"""Fixtures and helpers for the tests of review, export and what-if."""

import csv
import shutil
from pathlib import Path

import pytest

import pytest_datacourt
from pytest_datacourt.embedders.registry import RELEASES, download_weights
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command

POTTERY = Path(__file__).parents[2] / "examples" / "pottery"
LEAKY, LABELS = "leaky.csv", "labels.csv"
# The three leaks of leaky.csv.
EXACT, CROPPED, SAME_POT = "images/find-101.jpg", "images/find-102.jpg", "images/pot-01c.jpg"


@pytest.fixture(autouse=True)
def project(tmp_path, tmp_path_factory, monkeypatch):
    """An empty project whose reviewer is ana. All tests share one image cache."""
    cache = tmp_path_factory.getbasetemp() / "review-cache"
    (tmp_path / "datacourt.yaml").write_text(
        f"cache: {cache.as_posix()}\nwhatif: {{refits: 8, resamples: 100}}\n", encoding="utf-8"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATACOURT_REVIEWER", "ana")


@pytest.fixture
def pottery(project):
    shutil.copytree(POTTERY, ".", dirs_exist_ok=True)


@pytest.fixture
def photos(project):
    """Write labels.csv with img/0.png to img/11.png, and img/copy.png, a copy of img/0.png in train."""
    rows = add_copy(draw_photos(), 0, "img/copy.png", split="train")
    write_csv(Path(LABELS), rows)
    return rows


def append_settings(*lines):
    with Path("datacourt.yaml").open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")


def skip_without_weights(embedder):
    try:
        if embedder in RELEASES:
            download_weights(RELEASES[embedder])
    except pytest_datacourt.DatacourtError as error:
        pytest.skip(f"the weights are unavailable: {error}")


def run_successfully(*arguments):
    run = run_command(*arguments)
    assert run.status == 0, run.err or run.out
    return run.out


def run_expecting_error(*arguments):
    """Assert that the command exits with status 2, and return its stderr."""
    run = run_command(*arguments)
    assert run.status == 2, run.out
    return run.err


def run_review(*arguments, by="ana", manifest=LABELS):
    return run_successfully("review", manifest, "--reviewer", by, *arguments)


def read_events():
    return [entry.body.event for entry in pytest_datacourt.verify_ledger().entries]


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_all_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
