"""The links in the docs resolve, their examples run as written, and the reference is current."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate_reference import REFERENCE_PATH, render_reference
from tests.helpers import run_command, write_object_manifest

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# The examples of these pages depend on each other, and have their own test modules.
TUTORIALS = {"tutorial.md", "review.md"}


def find_code_blocks(*languages, pattern=""):
    block_pattern = re.compile(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(match[1], id=f"{page.stem}:{len(text[: match.start()].splitlines()) + 1}")
        for page, text in PAGES.items()
        if page.name not in TUTORIALS
        for match in block_pattern.finditer(text)
        if re.search(pattern, match[1])
    ]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def in_repository_copy(in_tmp_path, cache_directory):
    for directory in ("examples", "contracts"):
        shutil.copytree(ROOT / directory, directory, ignore=shutil.ignore_patterns(".*"))
    Path("datacourt.yaml").write_text(f"{(ROOT / 'datacourt.yaml').read_text()}cache: '{cache_directory}'\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target_path = (page.parent / target).resolve() if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target_path], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_readme_links_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_ci_runs_the_readme_commands():
    commands = re.findall(r"^python3 -m venv .*", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert len(commands) == 2
    assert all(command in (ROOT / ".ci/run").read_text() for command in commands)


def test_reference_is_current():
    assert PAGES[REFERENCE_PATH] == render_reference(), "run: python docs/generate_reference.py"


@pytest.mark.usefixtures("in_repository_copy")
@pytest.mark.parametrize(
    "block", find_code_blocks("sh", "console", pattern=r"\A(\$ )?(datacourt|pytest) .*examples/")
)
def test_commands_print_the_documented_output(block):
    steps = block.split("$ ")[1:] if block.startswith("$ ") else block.splitlines()
    for step in steps:
        command, *expected_lines = step.splitlines()
        program, *arguments = shlex.split(command, comments=True)
        if program == "pytest":
            process = subprocess.run(
                [sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True, check=False
            )
            status, output = process.returncode, process.stdout
        else:
            status, output, _ = run_command(*arguments)
        assert status in ((0, 1) if expected_lines else (0,))
        assert [line for line in expected_lines if line.strip() != "..." and line not in output] == []


@pytest.mark.usefixtures("in_repository_copy")
@pytest.mark.parametrize("block", find_code_blocks("python", pattern="examples/"))
def test_python_examples_run(block):
    exec(block, {})


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize("block", find_code_blocks("yaml", pattern="metric:"))
def test_contracts_load(block):
    if "rules:" not in block:
        block = f"rules:\n{block}"
    if "datacourt: 1" not in block:
        block = f"datacourt: 1\n{block}"
    Path("contract.yaml").write_text(block, encoding="utf-8")
    write_object_manifest(("a", "train"), ("b", "test"))
    assert run_command("audit", "labels.csv", "--profile=manifest", "--contracts=contract.yaml").err == ""


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize(
    "block", find_code_blocks("yaml", pattern=r"(?s)\A(?!.*(metric|uses|repo|script|plugins):)")
)
def test_settings_load(block):
    Path("datacourt.yaml").write_text(block, encoding="utf-8")
    assert run_command("metrics").err == ""
