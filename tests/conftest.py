"""Options and fixtures of the whole test suite."""

import shutil
from pathlib import Path

import pytest

# By default, Chromium makes background network requests at every start.
OFFLINE_CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def pytest_addoption(parser):
    parser.addoption("--real-data", type=Path, help="directory of public datasets with known answers")


def pytest_pycollect_makemodule():
    # Imported here: pytest loads this file for the README's example too, which has no test extras.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data(request):
    directory = request.config.getoption("--real-data")
    if directory is None:
        pytest.skip("needs --real-data=DIRECTORY")
    return directory.resolve()


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium, as a Playwright `Browser`. Each test opens and closes its own page."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("needs Chromium on PATH, as `chromium` or `chromium-browser`")
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_CHROMIUM_ARGUMENTS)
        yield chromium
        chromium.close()


@pytest.fixture(autouse=True)
def _unset_github_variables(monkeypatch):
    """Keep the suite's deliberately failing datasets from annotating its own pull requests."""
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
