"""Normalize the paths of a dataset to one spelling, and classify them by name."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from pytest_datacourt.core.columns import Column
from pytest_datacourt.core.files import make_absolute
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.columns import split_words
from pytest_datacourt.manifest.model import IMAGE_SUFFIXES
from pytest_datacourt.manifest.table import RawTable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ABSOLUTE_PREFIX = re.compile(rf"/|[A-Za-z]:/|{_URL.pattern}")
# ASCII paths are already normalized if, with a slash around each, they contain none of these.
_UNNORMALIZED_SUBSTRINGS = ("//", "./", "/~", "/ ", " /", "\\", ":", "\t", "\n", "\r", "\0")
_TOTAL_ROW = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)

_TOOL_DIRECTORIES = frozenset({"__MACOSX", "__pycache__", "lost+found", "node_modules", "site-packages"})
_PREDICTION_WORD = re.compile(r"(submission|pred|prediction|logit|prob|embedding)s?|probabilities")
_RESULT_WORD = re.compile(r"(result|metric|log)s?")
_DOCUMENT_NAME = re.compile(r"readme.*|(licen[cs]e|credit|attribution|.*checksum|(md5|sha\d+)(sum)?)s?")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_relative(location: str) -> bool:
    """Return False for a URL and for an absolute POSIX or Windows path."""
    return _ABSOLUTE_PREFIX.match(location) is None


def compute_relative_path(path: Path, start: Path) -> str:
    """Return the POSIX path from `start` to `path`, or the absolute `path` if it is on another drive."""
    if path.drive != start.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, start)).as_posix()


def resolve_image_root(raw_table: RawTable, declared_root: str | None) -> str:
    """Return the absolute directory or the URL that the table's paths are relative to."""
    if not declared_root:
        return str(raw_table.base_directory)
    return declared_root.rstrip("/") if is_url(declared_root) else str(make_absolute(declared_root))


def read_locations(raw_table: RawTable, column: str, root: str) -> Sequence[str]:
    """Return the location of each path in `column`. Raise InputError for a cell that is not a path."""
    cells = raw_table.table[column]
    if _TOTAL_ROW.fullmatch(cells[-1].strip()):
        raise raw_table.build_error("the last row is a total, not an image. Remove it.", len(cells) - 1)
    joined_paths = "/".join(cells)
    if _is_normalized(f"/{joined_paths}/"):
        return cells
    locations = Column(normalize_paths(cells, root))
    if "" in locations:
        raise raw_table.build_error(f"{column} is blank: every row must name an image", locations.index(""))
    if "\0" in joined_paths:
        row = next(row for row, cell in enumerate(cells) if "\0" in cell)
        raise raw_table.build_error(f"{column} holds a NUL character, which no file name can", row)
    return locations


def _is_normalized(joined_paths: str) -> bool:
    # Searching for one character is many times faster than for two, and excludes most substrings.
    candidates = (
        substring
        for substring in _UNNORMALIZED_SUBSTRINGS
        if all(character in joined_paths for character in substring)
    )
    return joined_paths.isascii() and not any(substring in joined_paths for substring in candidates)


def normalize_paths(paths: Sequence[str], root: str) -> list[str]:
    """Return `paths` in normalized POSIX and NFC form, and relative to `root` if they are below it.

    A blank path becomes "".
    """
    root_spellings = [root] if is_url(root) else [Path(root).as_posix(), Path(root).resolve().as_posix()]
    prefixes = [unicodedata.normalize("NFC", spelling).rstrip("/") + "/" for spelling in root_spellings]
    return [_normalize_path(path.strip(), prefixes) for path in paths]


def _normalize_path(path: str, root_prefixes: Sequence[str]) -> str:
    if not path or is_url(path):
        return path.removeprefix(root_prefixes[0])
    path = path.replace("\\", "/")
    if path.startswith("~/"):
        path = Path.home().as_posix() + path[1:]
    path = posixpath.normpath(unicodedata.normalize("NFC", path))
    # A path that leaves the root through ".." may lead back into it.
    leaves_root = path.startswith("../") and not is_url(root_prefixes[0])
    full_path = posixpath.normpath(root_prefixes[0] + path) if leaves_root else path
    for prefix in root_prefixes:
        if full_path.startswith(prefix):
            return full_path.removeprefix(prefix)
    return path


class UnreadInputError(InputError):
    """Part of a dataset was neither read nor excluded. Adding `patterns` to `exclude` resolves it."""

    patterns: tuple[str, ...] = ()


def is_image(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return f"{dot}{suffix.lower()}" in IMAGE_SUFFIXES


def get_stem(path: str) -> str:
    """Return the last component of `path`, without its suffix if that is an image suffix."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _TOOL_DIRECTORIES  # ~$ marks Excel's lock files


def has_word(name: str, pattern: re.Pattern[str]) -> bool:
    """Return whether `pattern` matches a whole lowercased word of `name`."""
    return any(pattern.fullmatch(word.lower()) for word in split_words(name))


def is_auxiliary_name(name: str) -> bool:
    """Return whether `name` denotes predictions or documentation, as sample_submission.csv does."""
    # A file such as test_with_predictions.csv is the split itself.
    is_prediction = has_word(name, _PREDICTION_WORD) and "with" not in split_words(name)
    return is_prediction or bool(_DOCUMENT_NAME.fullmatch(normalize_name(name.partition(".")[0])))


def is_result_name(name: str) -> bool:
    """Return whether `name` suggests the output of a run, as eval_results.json and train_log.csv do."""
    words = split_words(name.partition(".")[0])
    return bool(words and _RESULT_WORD.fullmatch(words[-1].lower()))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Return whether one of the shell `patterns` matches `name` or one of its parent directories.

    `name` is a worksheet title, or a normalized POSIX path that is absolute or relative to the dataset
    directory. No wildcard matches `/`.
    """
    if not patterns:
        return False
    parts = unicodedata.normalize("NFC", name).split("/")
    for pattern_parts in map(_split_pattern, patterns):
        if len(pattern_parts) <= len(parts) and all(map(fnmatchcase, parts, pattern_parts)):
            return True
    return False


@cache
def _split_pattern(pattern: str) -> tuple[str, ...]:
    return tuple(PurePosixPath(unicodedata.normalize("NFC", pattern)).as_posix().split("/"))


def format_exclude_setting(patterns: Sequence[str]) -> str:
    """Return the YAML line that sets `exclude` to `patterns`."""
    return f"exclude: {json.dumps(patterns, ensure_ascii=False)}"


def build_unread_error(
    problem: str,
    file: str,
    unread_patterns: Sequence[str],
    current_patterns: Sequence[str],
    alternative_hint: str = "",
) -> UnreadInputError:
    """Return an error that states `problem`, then the `exclude` setting to use, then `alternative_hint`."""
    setting = format_exclude_setting([*current_patterns, *unread_patterns])
    message = f"{problem} To leave such input out of the audit, set: {setting}"
    error = UnreadInputError(f"{message}. {alternative_hint}" if alternative_hint else message, file)
    error.patterns = tuple(unread_patterns)
    return error
