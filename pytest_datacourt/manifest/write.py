"""Write an edited manifest, in place or to another file or format. Everything else in it is preserved."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

from pytest_datacourt.core.files import format_path, make_absolute, update_file, write_atomic
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.columns import split_words
from pytest_datacourt.manifest.formats.files import read_bytes
from pytest_datacourt.manifest.formats.registry import OUTPUT_SUFFIXES, TABLE_SUFFIXES, get_table_format
from pytest_datacourt.manifest.formats.tabular import format_cell, parse_cells
from pytest_datacourt.manifest.model import Manifest, TableEdits
from pytest_datacourt.manifest.paths import compute_relative_path, is_relative
from pytest_datacourt.manifest.table import is_missing_value

CellChanges: TypeAlias = Mapping[str, Mapping[int, str]]  # new text, by column name and row index

_PATH_SAMPLE_SIZE = 50
# A name with a suffix that has a letter, which excludes numbers such as 1.5.
_FILE_NAME = re.compile(r"[^\n]*[^\n./\\]\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,8}")
_PATH_WORDS = frozenset({"path", "filepath", "dir", "directory", "folder"})
_MASK_WORDS = frozenset({"mask", "segmentation"})


def get_split_spelling(manifest: Manifest, split: str) -> str:
    """Return the most frequent spelling of `split` in the split column, such as `val` for validation."""
    if manifest.splits is None or manifest.columns.split is None:
        return split
    cells = manifest.table[manifest.columns.split]
    counts = Counter(cell for name, cell in zip(manifest.splits, cells, strict=True) if name == split)
    return min(counts, key=lambda cell: (-counts[cell], cell), default=split)


def check_output_format(manifest: Manifest, path: Path) -> None:
    """Raise DatacourtError unless the suffix of `path` names a format that the manifest can be written in."""
    can_serialize = path.suffix.lower() in TABLE_SUFFIXES and get_table_format(path).serialize is not None
    if not can_serialize and not _get_source_in_same_format(manifest, path):
        suffixes = f"{', '.join(OUTPUT_SUFFIXES[:-1])} or {OUTPUT_SUFFIXES[-1]}"
        raise DatacourtError(f"cannot write {path.name}: end its name with {suffixes}")


def write_manifest(
    manifest: Manifest,
    path: Path,
    *,
    changes: CellChanges = MappingProxyType({}),
    dropped: Collection[int] = (),
) -> None:
    """Write the manifest to `path`, with the cells in `changes` replaced and without the `dropped` rows."""
    path = make_absolute(path)
    if path == manifest.get_editable_path():
        edits = _build_edits(manifest, changes, dropped)
        update_file(path, lambda content: _edit_source(content or b"", path, manifest, edits))
    else:
        write_atomic(path, serialize_manifest(manifest, path, changes=changes, dropped=dropped))


def serialize_manifest(
    manifest: Manifest, path: Path, *, changes: CellChanges, dropped: Collection[int]
) -> bytes:
    """Return the content for another file, `path`: in the source's format, an edited copy of the source."""
    check_output_format(manifest, path)
    rebased = rebase_paths(manifest, path.parent)
    changes = {name: {**rebased.get(name, {}), **changes.get(name, {})} for name in (*changes, *rebased)}
    edits = _build_edits(manifest, changes, dropped)
    if source_path := _get_source_in_same_format(manifest, path):
        return _edit_source(read_bytes(source_path), source_path, manifest, edits)
    kept_rows = [row for row in range(len(manifest)) if row not in edits.dropped_rows]
    source_columns = [name for name in manifest.table if name not in manifest.derived]
    columns = {}
    for name in dict.fromkeys([*source_columns, *changes]):
        old_values, new_values = _get_typed_values(manifest, name), edits.cells.get(name, {})
        columns[name] = [new_values.get(row, old_values[row]) for row in kept_rows]
    table_format = get_table_format(path)
    table_format.check_installed("Writing")
    assert table_format.serialize is not None
    return table_format.serialize(columns, manifest)


def _get_source_in_same_format(manifest: Manifest, path: Path) -> Path | None:
    """Return the manifest's editable file, if it has the format that the suffix of `path` names."""
    source_path = manifest.get_editable_path()
    if source_path is None or get_table_format(source_path) != get_table_format(path):
        return None
    is_same_suffix = path.suffix.lower() == source_path.suffix.lower()
    return source_path if is_same_suffix or path.suffix.lower() in TABLE_SUFFIXES else None


def _get_typed_values(manifest: Manifest, name: str) -> Sequence[object]:
    """Return a column with the types that it had in the source, except in cells that the layout changed."""
    cells = manifest.table.get(name) or [""] * len(manifest)
    values = manifest.style.typed_columns.get(name, ())
    if len(values) != len(cells):
        return cells
    return [value if format_cell(value) == cell else cell for value, cell in zip(values, cells, strict=True)]


def _build_edits(manifest: Manifest, changes: CellChanges, dropped: Collection[int]) -> TableEdits:
    """Convert `changes` to typed values. Cells that stay equal are omitted; a new column is complete."""
    cells: dict[str, Mapping[int, object]] = {}
    for name, new_cells in changes.items():
        old_cells = manifest.table.get(name) or [""] * len(manifest)
        if name not in manifest.table or name in manifest.derived:
            cells[name] = {row: new_cells.get(row, cell) for row, cell in enumerate(old_cells)}
        elif changed_cells := {row: cell for row, cell in new_cells.items() if cell != old_cells[row]}:
            cells[name] = parse_cells(changed_cells, _get_typed_values(manifest, name))
    return TableEdits(cells=cells, dropped_rows=frozenset(dropped))


def _edit_source(content: bytes, path: Path, manifest: Manifest, edits: TableEdits) -> bytes:
    """Apply `edits` to the `content` of the source file. Raise InputError if it changed since it was read."""
    if sha256(content).hexdigest() != manifest.style.source_tables[0].sha256:
        raise InputError(
            "changed after it was read, so nothing was written. Run the command again.", format_path(path)
        )
    if not edits.cells and not edits.dropped_rows:
        return content
    return get_table_format(path).edit(content, manifest, edits)


def rebase_paths(manifest: Manifest, output_directory: Path) -> dict[str, dict[int, str]]:
    """Return the new text of each path that would not resolve from `output_directory`, by column and row."""
    changes = {}
    for name in manifest.table:
        if name in manifest.derived:
            continue
        if new_cells := _rebase_column(manifest, name, output_directory):
            changes[name] = new_cells
    return changes


def _rebase_column(manifest: Manifest, name: str, output_directory: Path) -> dict[int, str]:
    cells, is_path_column = manifest.table[name], name == manifest.columns.path
    new_cells = {}
    for rows, base_directory in _find_base_directories(manifest, name):
        # Symbolic links are resolved because ".." leads to the parent of the real directory.
        prefix = compute_relative_path(base_directory.resolve(), output_directory.resolve())
        if prefix == ".":
            continue
        for row in rows:
            path = _normalize_cell(cells[row])
            if _is_relative_path(path) and (is_path_column or not is_missing_value(path)):
                new_cells[row] = posixpath.normpath(f"{prefix}/{path}")
    return new_cells


def _find_base_directories(manifest: Manifest, name: str) -> Iterator[tuple[range, Path]]:
    """Yield the row ranges in which column `name` holds paths, each with the directory of those paths.

    Paths that are relative to a declared `image_root` are omitted: they resolve from any directory.
    """
    columns, root = manifest.columns, Path(manifest.image_root)
    if name in (columns.path, columns.mask):
        if not manifest.is_root_declared:
            yield range(len(manifest)), root
        return
    tables = list(_iter_table_directories(manifest))
    # A group id with a different prefix in each split would no longer link the splits.
    is_shared_id = name in manifest.groups or name == columns.frame
    if name in (columns.id, columns.label, columns.split, columns.fold) or (is_shared_id and len(tables) > 1):
        return
    words = {word.lower().removesuffix("s") for word in split_words(name)}
    for rows, table_directory in tables:
        paths = _sample_paths(manifest.table[name], rows)
        file_paths = list(filter(_FILE_NAME.fullmatch, paths))
        candidates = paths if words & _PATH_WORDS else file_paths
        directories = [root, table_directory] if manifest.is_root_declared else [table_directory, root]
        base_directory = next(
            (directory for directory in directories if _contains_any_path(directory, candidates)), None
        )
        # Without the files, as in a checkout of the manifest alone, only the column name is evidence.
        if base_directory is None and len(file_paths) > len(paths) / 2 and not is_shared_id:
            has_images = _contains_any_path(root, _sample_paths(manifest.locations, rows))
            if words & _MASK_WORDS or (words & {"file", *_PATH_WORDS} and not has_images):
                base_directory = directories[0]
        if base_directory and not (manifest.is_root_declared and base_directory == root):
            yield rows, base_directory


def _iter_table_directories(manifest: Manifest) -> Iterator[tuple[range, Path]]:
    """Yield the rows and the directory of each source table, or one range if they share a directory."""
    sources = manifest.style.source_tables
    directories = [Path(source.path).parent for source in sources]
    if len(set(directories)) < 2 or sum(len(source.lines) for source in sources) != len(manifest):
        yield range(len(manifest)), directories[0] if directories else Path(manifest.image_root)
        return
    start = 0
    for source, directory in zip(sources, directories, strict=True):
        yield range(start, start + len(source.lines)), directory
        start += len(source.lines)


def _sample_paths(cells: Sequence[str], rows: range) -> list[str]:
    """Return the first distinct values in sorted order, so that the row order does not matter."""
    paths = map(_normalize_cell, sorted(set(cells[rows.start : rows.stop])))
    return list(
        islice(
            (path for path in paths if _is_relative_path(path) and not is_missing_value(path)),
            _PATH_SAMPLE_SIZE,
        )
    )


def _contains_any_path(directory: Path, paths: Sequence[str]) -> bool:
    return any(os.path.exists(directory / path) for path in paths)  # noqa: PTH110


def _normalize_cell(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def _is_relative_path(path: str) -> bool:
    return bool(path) and is_relative(path) and not path.startswith("~/")
