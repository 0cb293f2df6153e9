"""Fixtures of the pipeline tests."""

import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Make an empty project the working directory of each test."""
    (tmp_path / "datacourt.yaml").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path
