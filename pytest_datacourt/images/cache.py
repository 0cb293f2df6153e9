"""A persistent key-value cache in SQLite. Every failure is treated as a cache miss."""

import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pytest_datacourt.core.files import write_atomic
from pytest_datacourt.errors import DatacourtError

Item = TypeVar("Item")

DATABASE_NAME = "cache-v1.sqlite"
EXPIRY_DAYS = 30  # an entry that no run has read for this long is deleted
_REFRESH_DAYS = 7  # the day of last use is updated only this often, so that most warm runs write nothing
_SECONDS_PER_DAY = 86_400
_BUSY_TIMEOUT = 10  # seconds
_KEYS_PER_QUERY = 192  # an insert binds 5 values per key, and old SQLite builds allow 999 per statement
_MARKER_FILES = {
    ".gitignore": "# Made by pytest-datacourt.\n*\n",
    "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n# Made by pytest-datacourt.\n",
}
# The default rollback journal, unlike a write-ahead log, works in read-only directories and on network
# file systems. Without syncing, a killed process is still safe, and the checksums detect the corruption
# that a power failure leaves. `used` is the day of last use, counted from 1970.
_SCHEMA = """
    PRAGMA page_size = 4096;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS entries (
        kind TEXT, key BLOB, used INTEGER, checksum INTEGER, value BLOB, UNIQUE (kind, key)
    );
    CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
_PRIMARY_CODE_MASK = 0xFF  # the low byte of an extended SQLite result code is its primary code
_CORRUPTION_CODES = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
}


class Cache:
    """Maps a namespace and a key to bytes. Safe for concurrent threads and processes.

    With `file=None`, nothing is stored.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._today = int(time.time() // _SECONDS_PER_DAY)

    def get(self, namespace: str, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the values of those `keys` that are present and pass their checksum."""
        key_by_encoding = {_encode_key(key): key for key in keys}
        values: dict[str, bytes] = {}

        def read_entries(database: sqlite3.Connection) -> None:
            updates = []
            for key, last_used, value in _iter_valid_entries(database, namespace, key_by_encoding):
                values[key_by_encoding[key]] = value
                if last_used not in range(self._today - _REFRESH_DAYS, self._today + 1):
                    updates.append((self._today, namespace, key))
            if updates:
                database.executemany("UPDATE entries SET used = ? WHERE kind = ? AND key = ?", updates)

        if key_by_encoding:
            self._try_transaction(read_entries)
        return values

    def put(self, namespace: str, entries: Mapping[str, bytes], *, max_entries: int | None = None) -> None:
        """Store `entries` in one transaction, then keep only the newest `max_entries` of `namespace`."""

        def write_entries(database: sqlite3.Connection) -> None:
            for batch in _iter_batches([(_encode_key(key), value) for key, value in entries.items()]):
                _insert_entries(database, namespace, dict(batch), self._today)
            if max_entries is not None:
                database.execute(
                    "DELETE FROM entries WHERE rowid IN"
                    " (SELECT rowid FROM entries WHERE kind = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                    (namespace, max_entries),
                )

        if entries:
            self._try_transaction(write_entries)

    def close(self) -> None:
        """Delete the expired entries and disconnect. Later calls store and return nothing."""
        if self._connection:
            cutoff_day = self._today - EXPIRY_DAYS
            self._try_transaction(
                lambda database: database.execute("DELETE FROM entries WHERE used < ?", (cutoff_day,))
            )
        with self._lock:
            self._disconnect()
            self._file = None

    def _try_transaction(self, transaction: Callable[[sqlite3.Connection], object]) -> None:
        """Run `transaction` and suppress database errors. A corrupt database file is deleted."""
        with self._lock:
            if self._file is None:
                return
            try:
                if self._connection is None:
                    self._connection = sqlite3.connect(self._file, _BUSY_TIMEOUT, check_same_thread=False)
                    self._connection.executescript(_SCHEMA)
                with self._connection:
                    transaction(self._connection)
            # sqlite3 raises UnicodeDecodeError when its error message quotes a corrupt schema.
            except (sqlite3.Error, UnicodeDecodeError) as error:
                self._disconnect()
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & _PRIMARY_CODE_MASK
                if code in _CORRUPTION_CODES:
                    with suppress(OSError):
                        self._file.unlink()
                elif code == sqlite3.SQLITE_BUSY:
                    # The lock may never be released, so wait for the timeout once, not once per batch.
                    self._file = None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


@contextmanager
def open_cache(directory: Path | None) -> Iterator[Cache]:
    """Open the cache in `directory`, which is created if missing. With None, nothing is stored."""
    if directory is not None:
        _write_marker_files(directory)
    with closing(Cache(None if directory is None else directory / DATABASE_NAME)) as cache:
        yield cache


def _write_marker_files(directory: Path) -> None:
    """Make git and backup tools skip `directory`, unless it already contains files."""
    with suppress(OSError, DatacourtError):
        if not directory.exists() or not any(directory.iterdir()):
            for name, text in _MARKER_FILES.items():
                write_atomic(directory / name, text)


def _insert_entries(
    database: sqlite3.Connection, namespace: str, entries: Mapping[bytes, bytes], today: int
) -> None:
    checksums = {key: _compute_checksum(namespace, key, value) for key, value in entries.items()}
    rows = [(namespace, key, today, checksums[key], value) for key, value in entries.items()]
    # One statement, not executemany, which releases and reacquires the GIL for every row.
    placeholders = ",".join(["(?,?,?,?,?)"] * len(rows))
    database.execute(f"INSERT OR REPLACE INTO entries VALUES {placeholders}", list(chain.from_iterable(rows)))
    # A corrupt index can lose entries without an error, in every run, so read them back.
    placeholders = ",".join("?" * len(rows))
    query = f"SELECT sum(checksum) FROM entries WHERE kind = ? AND key IN ({placeholders})"
    if database.execute(query, (namespace, *entries)).fetchone() != (sum(checksums.values()),):
        raise sqlite3.DatabaseError("the inserted entries cannot be read back")


def _iter_valid_entries(
    database: sqlite3.Connection, namespace: str, keys: Collection[bytes]
) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield the key, day of last use and value of each entry that passes its checksum."""
    for batch in _iter_batches(list(keys)):
        placeholders = ",".join("?" * len(batch))
        query = f"SELECT key, used, checksum, value FROM entries WHERE kind = ? AND key IN ({placeholders})"
        for key, last_used, checksum, value in database.execute(query, (namespace, *batch)):
            if (
                key in keys
                and isinstance(value, bytes)
                and checksum == _compute_checksum(namespace, key, value)
            ):
                yield key, last_used, value


def _iter_batches(items: list[Item]) -> Iterator[list[Item]]:
    return (items[start : start + _KEYS_PER_QUERY] for start in range(0, len(items), _KEYS_PER_QUERY))


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


def _compute_checksum(namespace: str, key: bytes, value: bytes) -> int:
    # The checksum covers the key, so that a corrupt index cannot return the value of another entry.
    return zlib.crc32(value, zlib.crc32(namespace.encode() + key))
