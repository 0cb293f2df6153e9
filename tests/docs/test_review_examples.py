"""The commands and the Python examples of docs/review.md run as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import run_command
from tests.review.projects import LABELS, LEAKY, read_events

PAGE = (Path(__file__).parents[2] / "docs" / "review.md").read_text(encoding="utf-8")


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_commands_lead_from_a_failing_gate_to_a_passing_one(pottery):
    statuses = []
    for step in "".join(find_code_blocks("console")).split("$ datacourt ")[1:]:
        command, expected_line = step.splitlines()
        run = run_command(*shlex.split(command))
        assert expected_line in run.out
        statuses.append(run.status)
    assert statuses == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("block", "last_entry_kind"),
    list(zip(find_code_blocks("python"), ["export", "whatif"], strict=True)),
    ids=["review", "whatif"],
)
def test_python_examples_run(pottery, block, last_entry_kind):
    shutil.copy(LEAKY, LABELS)
    exec(block, {})
    assert read_events()[-1].kind == last_entry_kind
