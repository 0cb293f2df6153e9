"""The SQLite cache: persistence, expiry, concurrency and recovery from corruption."""

import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_datacourt.images import cache as cache_module
from pytest_datacourt.images.cache import DATABASE_NAME, EXPIRY_DAYS, open_cache

ENTRIES = {f"key {number}": bytes([number]) * 300 for number in range(60)}


def put_entries(directory, entries=ENTRIES, namespace="kind", **options):
    with open_cache(directory) as cache:
        cache.put(namespace, entries, **options)


def get_entries(directory, keys=ENTRIES, namespace="kind"):
    with open_cache(directory) as cache:
        return cache.get(namespace, keys)


@pytest.fixture
def set_connection_pragma(monkeypatch):
    """Return a function that makes later connections run a pragma, to simulate a read-only or full disk."""
    connect = sqlite3.connect

    def set_pragma(pragma):
        def connect_with_pragma(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.execute(f"PRAGMA {pragma}")
            return connection

        monkeypatch.setattr(sqlite3, "connect", connect_with_pragma)

    return set_pragma


def test_entries_persist_and_namespaces_are_isolated(tmp_path):
    entries = {**{str(number): b"x" for number in range(1200)}, "\udcff é": b""}
    put_entries(tmp_path, entries)
    assert get_entries(tmp_path, [*entries, "absent"]) == entries
    assert get_entries(tmp_path, entries, "other") == {}


def test_cache_without_directory_stores_nothing():
    with open_cache(None) as cache:
        cache.put("kind", ENTRIES)
        assert cache.get("kind", ENTRIES) == {}


def test_new_directory_is_ignored_by_git_and_backups(tmp_path):
    put_entries(tmp_path / "new/cache")
    assert "*" in (tmp_path / "new/cache/.gitignore").read_text().split()
    assert (tmp_path / "new/cache/CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d")


def test_nonempty_directory_gets_no_marker_files(tmp_path):
    (tmp_path / "labels.csv").touch()
    put_entries(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"labels.csv", DATABASE_NAME}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    put_entries(directory)
    shutil.copy(directory / DATABASE_NAME, directory / "intact")
    return directory


# Byte offsets that are most likely to affect SQLite: the file header, and both ends of a page.
OFFSETS = st.integers(0, 100) | st.builds(
    lambda page, offset: 8192 * page + offset, st.integers(1, 7), st.integers(-600, 40)
)


@settings(max_examples=150)
@given(st.lists(st.tuples(OFFSETS, st.integers(1, 255)), min_size=1, max_size=3))
def test_corrupt_entries_are_never_returned_and_are_rewritten(directory, bit_flips):
    corrupted = bytearray((directory / "intact").read_bytes())
    for offset, mask in bit_flips:
        corrupted[offset % len(corrupted)] ^= mask
    (directory / DATABASE_NAME).write_bytes(corrupted)
    for _ in range(3):  # a run may detect the corruption only when it writes
        entries = get_entries(directory)
        assert entries.items() <= ENTRIES.items()
        put_entries(directory, {key: value for key, value in ENTRIES.items() if key not in entries})
    assert get_entries(directory) == ENTRIES


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"not a database" * 99, lambda data: data[: len(data) // 2]]
)
def test_corrupt_database_is_replaced_in_the_same_run(tmp_path, corrupt):
    put_entries(tmp_path)
    (tmp_path / DATABASE_NAME).write_bytes(corrupt((tmp_path / DATABASE_NAME).read_bytes()))
    with open_cache(tmp_path) as cache:
        assert cache.get("kind", ENTRIES) == {}
        cache.put("kind", ENTRIES)
    assert get_entries(tmp_path) == ENTRIES


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 1"], ids=["read-only", "full"])
def test_unwritable_cache_returns_existing_entries(tmp_path, set_connection_pragma, pragma):
    put_entries(tmp_path)
    set_connection_pragma(pragma)
    with open_cache(tmp_path) as cache:
        cache.put("kind", {"new": bytes(100_000)})
        assert cache.get("kind", [*ENTRIES, "new"]) == ENTRIES
    assert get_entries(tmp_path) == ENTRIES


def test_directory_creation_failure_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    put_entries(tmp_path / "file/cache")
    assert get_entries(tmp_path / "file/cache") == {}


def test_busy_timeout_disables_the_cache_and_keeps_its_entries(tmp_path, monkeypatch):
    put_entries(tmp_path)
    monkeypatch.setattr(cache_module, "_BUSY_TIMEOUT", 0.01)
    with open_cache(tmp_path) as cache:
        with closing(sqlite3.connect(tmp_path / DATABASE_NAME)) as other:
            other.execute("BEGIN EXCLUSIVE")
            assert cache.get("kind", ENTRIES) == {}
        assert cache.get("kind", ENTRIES) == {}
    assert get_entries(tmp_path) == ENTRIES


def test_concurrent_writers_lose_no_entries(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: put_entries(tmp_path / "cache", {key: ENTRIES[key]}), ENTRIES))
    assert get_entries(tmp_path / "cache") == ENTRIES


def test_exit_during_a_write_keeps_committed_entries(tmp_path):
    script = """
import os, pathlib, sys
from pytest_datacourt.images.cache import open_cache

class ExitingDict(dict):
    def items(self):
        yield from ((str(number), bytes(100_000)) for number in range(50))
        os._exit(9)

with open_cache(pathlib.Path(sys.argv[1])) as cache:
    cache.put("kind", {"done": b"yes"})
    cache.put("kind", ExitingDict(any=b""))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 9
    assert get_entries(tmp_path, ["done", "0", "49"]) == {"done": b"yes"}


def test_max_entries_keeps_the_newest(tmp_path):
    put_entries(tmp_path)
    for key in "abcad":
        put_entries(tmp_path, {key: b"."}, "result", max_entries=2)
    assert set(get_entries(tmp_path, "abcd", "result")) == {"a", "d"}
    assert get_entries(tmp_path) == ENTRIES


def test_unused_entries_expire(tmp_path, monkeypatch):
    put_entries(tmp_path)
    start = time.time()
    for days in (EXPIRY_DAYS - 1, EXPIRY_DAYS + 2):
        monkeypatch.setattr(time, "time", lambda days=days: start + days * 86_400)
        get_entries(tmp_path, ["key 1"])
    assert list(get_entries(tmp_path)) == ["key 1"]
