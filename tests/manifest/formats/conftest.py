from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _use_manifest_profile(in_tmp_path):
    Path("datacourt.yaml").write_text("profile: manifest\n", encoding="utf-8")
