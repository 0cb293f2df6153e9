"""Atomic writes and locked updates."""

import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_datacourt.core.files import update_file, write_atomic
from pytest_datacourt.errors import DatacourtError


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "labels.csv"
    path.write_text("old")
    path.chmod(mode)
    write_atomic(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_concurrent_updates_are_all_kept_and_leave_no_other_file(tmp_path):
    path = tmp_path / "project" / "lines.txt"

    def append_line(number):
        return update_file(path, lambda content: (content or b"") + b"%d\n" % number)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(append_line, range(12)))
    assert sorted(map(int, path.read_text().split())) == list(range(12))
    assert list(path.parent.iterdir()) == [path]


def test_concurrent_unlocked_write_is_not_lost(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes(b"a")

    def transform_content(content):
        path.write_bytes(b"ab")
        return content.upper()

    update_file(path, transform_content)
    assert path.read_bytes() == b"AB"


def test_file_modified_during_every_attempt_is_not_replaced(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes(b"a")

    def transform_content(content):
        path.write_bytes(content + b"a")
        return b"replaced"

    with pytest.raises(DatacourtError, match="keeps modifying"):
        update_file(path, transform_content)
    assert set(path.read_text()) == {"a"}
