import pytest

from tests.history.repository import run_git


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """The remote repository, which is also the working directory."""
    directory = tmp_path / "origin"
    run_git("init", "--quiet", "--initial-branch=main", directory)
    monkeypatch.chdir(directory)
    return directory
