"""The scripts that generate the example datasets."""

import runpy
import shutil
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def read_manifests(directory):
    return {path.name: path.read_text(encoding="utf-8") for path in directory.glob("*.csv")}


def list_images(directory):
    return sorted(path.name for path in directory.glob("images/*.jpg"))


@pytest.mark.parametrize("name", ["drone", "pottery"])
def test_draw_script_reproduces_the_committed_manifests(tmp_path, name):
    example_directory = EXAMPLES_DIRECTORY / name
    runpy.run_path(shutil.copy(example_directory / "draw.py", tmp_path), run_name="__main__")
    assert read_manifests(tmp_path) == read_manifests(example_directory)
    assert list_images(tmp_path) == list_images(example_directory)
