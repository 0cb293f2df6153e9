"""The hooks that datacourt plugins implement."""

from pathlib import Path

import pytest

from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, read_saved_audit, run_command, write_contract

pytestmark = pytest.mark.usefixtures("in_tmp_path")

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugin"


def write_project_with_plugin(source):
    Path("hooks.py").write_text(f"import numpy as np\nfrom pytest_datacourt import *\n\n@hookimpl\n{source}")
    Path("datacourt.yaml").write_text("plugins: [hooks.py]\n")
    write_csv(Path("labels.csv"), add_copy(draw_photos(30), 0, "img/copy.png"))


def test_example_plugin_adds_a_metric():
    config = f"--config={EXAMPLE_DIRECTORY / 'datacourt.yaml'}"
    assert "min_short_side" in run_command("metrics", config).out
    write_csv(Path("labels.csv"), draw_photos())
    write_contract('metric: min_short_side, op: ">=", value: 224')
    result = run_command("audit", "labels.csv", config, "--contracts=contracts")
    assert result.out.startswith("min_short_side is 120, must be >= 224")


def test_plugin_adds_an_embedder():
    write_project_with_plugin(
        "def datacourt_embedder(name):\n"
        "    corner = lambda batch: np.array([image[:4, :4].ravel() for image in batch], np.float32)\n"
        "    return Measure('corner-v1', corner) if name == 'corner' else None\n"
    )
    run_command("audit", "labels.csv", "--embedder=corner", "--report=report")
    assert read_saved_audit()["algorithms"]["embedding"] == "corner-v1"
    assert read_saved_audit()["stages"]["baseline"]["classes"] == ["cat", "dog"]


def test_new_number_in_a_rewording_is_flagged():
    write_project_with_plugin(
        "def datacourt_reword(case, explanation):\n    return f'{explanation} I am 99.75% sure.'\n"
    )
    run_command("audit", "labels.csv", "--report=report")
    rewording = read_saved_audit()["cases"][0]["rewording"]
    assert (rewording["unverified_numbers"], rewording["evidence"]) == (["99.75"], "LLM explanation")


def test_unknown_hook_name_is_rejected():
    write_project_with_plugin("def datacourt_metric():\n    return []\n")
    result = run_command("audit", "labels.csv")
    assert result.status == 2
    assert "datacourt_metric" in result.err
