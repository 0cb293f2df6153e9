"""The built wheel, run as an installed plugin."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.helpers import write_object_manifest

ROOT = Path(__file__).parents[2]


def test_wheel_runs_the_built_in_contract_in_a_directory_without_tests(tmp_path, in_tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path / "dist"), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "dist" / "site")
    write_object_manifest(("a", "train"), ("a", "test"))
    options = ["--datacourt-manifest=labels.csv", "--datacourt-profile=manifest", "--datacourt-report=report"]
    Path("conftest.py").write_text("import pytest_datacourt\nassert 'dist' in pytest_datacourt.__file__\n")
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "dist" / "site"), "PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 1
    assert "FAILED datacourt::leakage_eval_samples" in process.stdout
    assert Path("report/report.html").exists()
    # pytest's assertion rewriter would recompile all of an installed plugin's modules.
    assert 0 < len(list(tmp_path.rglob("*-pytest-*.pyc"))) < 10
