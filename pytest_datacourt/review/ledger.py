"""Read, verify and append to the ledger: a directory of files that are written once.

Each line of a file is `{"hash":"...","entry":{...}}`. The hash is that of the entry's bytes as stored, so
it depends neither on a JSON library's formatting nor on git's line endings. A file is named after the
number and the hash of its last entry.

Each entry lists the hashes of its parents. Two writers, or two branches, may append to the same parent, and
the next entry then has both as parents. No lock is needed, and git has no file to merge.

The newest entry has no child that would reveal its removal, so a marker file in `heads/` names it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from pytest_datacourt.core.files import format_path, write_atomic
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.history.git import Commit
from pytest_datacourt.review.model import LEDGER_FORMAT_VERSION, EntryBody, Event, Ledger, LedgerEntry

DISPLAYED_HASH_LENGTH = 12
_FILE_NAME_HASH_LENGTH = 20
_SUFFIX = ".jsonl"
_MARKER_DIRECTORY = "heads"
_RESTORE_HINT = "Restore the ledger's files from git. To undo a decision, use `datacourt review --undo`."


class BrokenLedgerError(InputError):
    """Names the first entry that was changed, moved or removed."""


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    hash: str
    entry: msgspec.Raw


class _Version(msgspec.Struct):
    format_version: int


class _Listing(NamedTuple):
    file_names: Sequence[str]
    marker_names: Sequence[str]


def read_ledger(directory: Path) -> Ledger:
    """Read and verify every entry. A missing `directory` is an empty ledger."""
    listing = _list_ledger(directory)
    while True:
        try:
            return _verify_files(directory, listing)
        except BrokenLedgerError:
            # A listing that is taken during a concurrent append may include an entry but not its parent.
            previous_listing, listing = listing, _list_ledger(directory)
            if listing == previous_listing:
                raise


def append_events(ledger: Ledger, events: Sequence[Event], author: str) -> Ledger:
    """Append `events` atomically and durably, and return the extended ledger."""
    if not events:
        return ledger
    try:
        file_name, content = encode_entries(events, ledger.heads, author, datetime.now(UTC))
    except UnicodeError as error:
        raise DatacourtError(f"the ledger stores UTF-8 text, and cannot encode {error.args[1]!a}") from error
    new_entries = tuple(_decode_entries(ledger.directory / file_name, content))
    write_atomic(ledger.directory / file_name, content, durable=True)
    # The entries are valid even if this fails, because an outdated marker is harmless.
    with suppress(DatacourtError, OSError):
        _move_marker(ledger, file_name)
    return Ledger(ledger.directory, ledger.entries + new_entries)


def check_nothing_removed(directory: Path, base: Commit, ref: str) -> bool:
    """Raise BrokenLedgerError if `directory` lacks a ledger file of `base`, which messages call `ref`.

    Only names are compared: in a verified ledger, a file's name contains a hash that covers its content.
    Return False if `directory` is outside the repository, so that nothing could be checked.
    """
    if not directory.resolve().is_relative_to(base.work_tree):
        return False
    relative_directory = PurePosixPath(directory.resolve().relative_to(base.work_tree).as_posix())
    # This branch never had the entries that `base` gained after the merge base.
    merge_base = base.find_merge_base()
    paths = (PurePosixPath(name) for name in (merge_base or base).list_entries() if name.endswith(_SUFFIX))
    base_names = [path.name for path in paths if path.parent == relative_directory]
    missing = sorted(name for name in base_names if _is_entry_file(name) and not (directory / name).exists())
    if missing:
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        problem = f"{ref} has this file{others}, which the ledger has lost"
        if merge_base is None:
            problem += f" (if this branch is only behind, merge {ref} or fetch the whole history)"
        raise _create_error(problem, directory / missing[0])
    return True


def encode_entries(
    events: Sequence[Event], heads: Sequence[LedgerEntry], author: str, timestamp: datetime
) -> tuple[str, bytes]:
    """Return the name and content of a file with a chain of entries whose first has `heads` as parents."""
    number = max((head.body.number for head in heads), default=0)
    parents = tuple(sorted(head.hash for head in heads))
    lines = []
    for event in events:
        number += 1
        body = EntryBody(
            format_version=LEDGER_FORMAT_VERSION,
            number=number,
            parents=parents,
            at=timestamp,
            by=author,
            event=event,
        )
        encoded_body = msgspec.json.encode(body)
        entry_hash = sha256(encoded_body).hexdigest()
        lines.append(msgspec.json.encode(_Line(entry_hash, msgspec.Raw(encoded_body))) + b"\n")
        parents = (entry_hash,)
    return _format_file_name(number, entry_hash), b"".join(lines)


def _decode_entries(path: Path, content: bytes) -> Iterator[LedgerEntry]:
    """Yield the entries of one file, each verified against its hash and the previous line."""
    previous = None
    for line_number, line in enumerate(content.splitlines(), 1):
        entry = _decode_line(line, path, line_number)
        if previous and entry.body.parents != (previous.hash,):
            problem = "the parent of this entry is not the previous line: an entry was removed or moved"
            raise _create_error(problem, path, line_number)
        yield entry
        previous = entry
    if previous is None:
        raise _create_error("this file has no entries", path)
    if path.name != _format_file_name(previous.body.number, previous.hash):
        problem = "the file name does not match the last entry: an entry was removed, moved or rewritten"
        raise _create_error(problem, path, previous.line)


def _decode_line(line: bytes, path: Path, line_number: int) -> LedgerEntry:
    try:
        envelope = msgspec.json.decode(line, type=_Line)
        if sha256(envelope.entry).hexdigest() != envelope.hash:
            raise _create_error("this entry does not match its hash, so it was edited", path, line_number)
        version = msgspec.json.decode(envelope.entry, type=_Version).format_version
        if version != LEDGER_FORMAT_VERSION:
            problem = f"has ledger format {version}, and this version reads {LEDGER_FORMAT_VERSION}"
            raise InputError(f"{problem}. Upgrade pytest-datacourt.", format_path(path), line_number)
        body = msgspec.json.decode(envelope.entry, type=EntryBody)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _create_error(f"this line is not an entry ({error})", path, line_number) from error
    return LedgerEntry(envelope.hash, body, path.name, line_number)


def _verify_files(directory: Path, listing: _Listing) -> Ledger:
    entries: dict[str, LedgerEntry] = {}
    sort_times: dict[str, datetime] = {}
    # A file's name starts with its last entry's number, so the listing has every parent before its children.
    for path in (directory / name for name in listing.file_names):
        for entry in _decode_entries(path, _read_file(path)):
            missing_parents = [parent for parent in entry.body.parents if parent not in entries]
            if missing_parents:
                parent = missing_parents[0][:DISPLAYED_HASH_LENGTH]
                problem = f"the parent {parent} of this entry was removed, moved or rewritten"
                raise _create_error(problem, path, entry.line)
            entries[entry.hash] = entry
            # Clock skew must not sort an entry before its parents.
            parent_times = [sort_times[parent] for parent in entry.body.parents]
            sort_times[entry.hash] = max([entry.body.at, *parent_times])
    orphaned_markers = set(listing.marker_names) - {name.removesuffix(_SUFFIX) for name in listing.file_names}
    if orphaned_markers:
        marker = min(orphaned_markers)
        problem = f"{marker}{_SUFFIX}, which contained the newest entry, was removed"
        raise _create_error(problem, directory / _MARKER_DIRECTORY / marker)
    return Ledger(directory, tuple(sorted(entries.values(), key=lambda entry: sort_times[entry.hash])))


def _move_marker(ledger: Ledger, file_name: str) -> None:
    """Write the marker of the new file `file_name`, and delete those of the files in `ledger`."""
    marker_directory, marker = ledger.directory / _MARKER_DIRECTORY, file_name.removesuffix(_SUFFIX)
    # If all markers had the same content, git would see two branches rename one file, and report a conflict.
    write_atomic(marker_directory / marker, f"{marker}\n")
    superseded_markers = {entry.file.removesuffix(_SUFFIX) for entry in ledger.entries}
    for name in superseded_markers.intersection(_list_names(marker_directory)):
        (marker_directory / name).unlink(missing_ok=True)


def _list_ledger(directory: Path) -> _Listing:
    # Markers are listed first, so that each one's file exists by the time of the second listing.
    marker_names = [name for name in _list_names(directory / _MARKER_DIRECTORY) if name[0].isdigit()]
    return _Listing(list(filter(_is_entry_file, _list_names(directory))), marker_names)


def _list_names(directory: Path) -> list[str]:
    try:
        # Sort by length first, because a number can outgrow its zero padding.
        return sorted((path.name for path in directory.iterdir()), key=lambda name: (len(name), name))
    except FileNotFoundError:
        return []
    except OSError as error:
        problem = f"the ledger's directory cannot be read: {error.strerror}"
        raise InputError(problem, format_path(directory)) from error


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise _create_error("this is not a regular file", path)
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"the ledger cannot be read: {error.strerror}", format_path(path)) from error


def _is_entry_file(name: str) -> bool:
    return name.endswith(_SUFFIX) and not name.startswith(".")


def _format_file_name(number: int, entry_hash: str) -> str:
    return f"{number:06}-{entry_hash[:_FILE_NAME_HASH_LENGTH]}{_SUFFIX}"


def _create_error(problem: str, path: Path, line_number: int | None = None) -> BrokenLedgerError:
    return BrokenLedgerError(
        f"the ledger is broken: {problem}. {_RESTORE_HINT}", format_path(path), line_number
    )
