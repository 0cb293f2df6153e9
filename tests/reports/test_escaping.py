"""File names, labels and ids are escaped in every output."""

import csv
import re
import shlex
from pathlib import Path

import junitparser
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_datacourt.core.text import escape_terminal_text
from tests.datasets import write_csv
from tests.helpers import read_saved_audit, run_command

SPECIAL_TEXTS = [
    "<script>alert(1)</script>",
    "x\n::error::forged",
    "::error::x",
    "##[error]x",
    "a|b",
    "=1+1",
    "```\n# [x](y)",
    "\x1b[2J",
]


@pytest.fixture(params=SPECIAL_TEXTS)
def special_text_run(request, in_tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    text = request.param
    rows = [
        {"path": f"{text}{split}.jpg", "label": f"{text}{split}", "object_id": text, "split": split}
        for split in ("train", "test")
    ]
    write_csv(Path("labels.csv"), rows)
    return text, run_command("audit", "labels.csv", "--profile=manifest", "--report=report")


def test_every_output_escapes_special_text(special_text_run):
    text, run = special_text_run
    assert run.status == 1

    commands = [line for line in run.out.splitlines() if line.lstrip().startswith("::")]
    assert commands
    assert all(re.match(r"::(error|warning) file=labels.csv,", line) for line in commands)
    assert "##[" not in run.out
    assert "\x1b" not in run.out

    page = MarkdownIt("commonmark").enable("table").render(Path("step.md").read_text(encoding="utf-8"))
    assert not re.search(r"<(script|a|h1)\b", page)
    assert {row.count("<td>") for row in page.split("<tr>")[2:]} == {2}

    (suite,) = junitparser.JUnitXml.fromfile("report/junit.xml")
    assert escape_terminal_text(f"x{text}test.jpg")[1:] in next(iter(suite)).result[0].text

    with Path("report/samples.csv").open(newline="", encoding="utf-8") as file:
        samples = list(csv.DictReader(file))
    assert [row["path"].removeprefix("'") for row in samples] == [f"{text}train.jpg", f"{text}test.jpg"]
    assert not any(cell.startswith("=") for row in samples for cell in row.values())
    assert read_saved_audit()["leaks"][0]["path"] == f"{text}test.jpg"


@pytest.mark.usefixtures("in_tmp_path")
def test_suggested_command_is_shell_quoted():
    name = "my labels $(id) & 'more'.csv"
    Path(name).write_text("path,object_id,split\na,x,train\nb,x,test\n")
    run = run_command("audit", name, "--profile=manifest")
    fix = next(line for line in run.out.splitlines() if line.startswith("Fix: "))
    assert shlex.split(fix)[1:5] == ["datacourt", "split", name, "--repair"]


@given(st.text(st.sampled_from(list(":#[ \t\r\n\x85\u2028\x1bvsoa")), max_size=12))
def test_escaped_line_is_never_a_workflow_command(text):
    line = escape_terminal_text(text)
    assert line.isprintable()
    assert not line.lstrip().startswith("::")
    assert "##[" not in line
