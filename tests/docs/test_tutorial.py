"""The tutorial in docs/tutorial.md, run as it is written."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from pytest_datacourt import LeakageError
from tests.helpers import run_command

REPOSITORY = Path(__file__).parents[2]
TUTORIAL = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of the example, so that these tests share a cache outside the repository."""
    root = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPOSITORY / "contracts", root / "contracts")
    return shutil.copytree(
        REPOSITORY / "examples/drone", root / "examples/drone", ignore=shutil.ignore_patterns(".*")
    )


@pytest.fixture(autouse=True)
def _in_example_directory(example, monkeypatch):
    monkeypatch.chdir(example)
    monkeypatch.syspath_prepend(example)
    yield
    sys.modules.pop("model", None)


def get_documented_output(command):
    """Return the lines that the tutorial quotes for `command`, without the ellipses."""
    quoted = re.search(rf"^\$ {re.escape(command)}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)[1]
    return [line.removesuffix(" | ...") for line in quoted.splitlines() if line.strip() not in ("", "...")]


@pytest.mark.parametrize(
    ("command", "status", "explanation"),
    [
        ("datacourt audit --config leak-1.yaml", 1, "on several boxes of one frame"),
        ("datacourt audit --config leak-2.yaml", 1, "evaluate_by_frame.py:6 GroupKFold"),
        ("datacourt audit --config leak-3.yaml", 1, "take turns within 12 s"),
        ("datacourt audit", 0, "0 of 46 evaluation images leak"),
    ],
)
def test_each_leak_fails_and_the_correction_passes(command, status, explanation):
    run = run_command(*command.split()[1:])
    assert run.status == status
    assert explanation in run.out
    for line in get_documented_output(command):
        assert line in run.out


def test_the_third_leak_fails_under_pytest_too(pytester, example):
    config = f"--datacourt-config={example / 'leak-3.yaml'}"
    manifest = f"--datacourt-manifest={example / 'by-prefix.csv'}"
    result = pytester.runpytest_subprocess(
        config, manifest, "--datacourt-only", "--datacourt-profile=manifest"
    )
    result.assert_outcomes(failed=3, passed=3)
    result.stdout.fnmatch_lines(["*site values 'DJI', 'yard' take turns*"])


def test_guard_rejects_folds_that_underestimate_the_error(example, capsys):
    for script in ("evaluate_by_frame.py", "evaluate.py"):
        runpy.run_path(script)
    by_frame, by_scene = re.findall(r"error (\S+)", capsys.readouterr().out)
    assert float(by_frame) < float(by_scene) / 2
    assert by_frame in TUTORIAL
    assert by_scene in TUTORIAL

    source = (example / "evaluate.py").read_text(encoding="utf-8").replace('crops["scene"]', 'crops["src"]')
    with pytest.raises(LeakageError, match="99 of 100 evaluation images leak"):
        exec(source, {})


def test_separating_suspects_keeps_each_tank_in_one_split(example):
    crops = pd.read_csv("by-prefix.csv")
    crops[["path", "split"]].to_csv("no-ids.csv", index=False)
    # These frames are so similar that the copy search would match them, so it is disabled.
    Path("plain.yaml").write_text("image_root: images\nduplicates: {least_likeness: 1}\n")

    def count_leaking_tanks(*options):
        run = run_command(
            "split", "no-ids.csv", "--config=plain.yaml", "--repair", "--output=out.csv", *options
        )
        assert run.status == 0
        return (pd.read_csv("out.csv")["split"].groupby(crops["skid_id"]).nunique() > 1).sum()

    assert count_leaking_tanks() > count_leaking_tanks("--separate-suspects") == 0
