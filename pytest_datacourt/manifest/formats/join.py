"""Join the tables of several splits into one raw table, and compute a manifest's hash from its tables."""

import os
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.manifest.columns import find_column, find_path_column
from pytest_datacourt.manifest.formats.files import read_bytes
from pytest_datacourt.manifest.formats.tabular import check_row_count
from pytest_datacourt.manifest.model import Manifest, ManifestSettings, SourceFormat, SourceTable
from pytest_datacourt.manifest.paths import is_relative, normalize_paths
from pytest_datacourt.manifest.table import RawTable, format_cell_list

# A table, and the split that its file name or worksheet title indicates.
SplitTable: TypeAlias = tuple[RawTable, str | None]

# Up to this many files, every combination of their line endings is hashed: 2 ** count combinations.
_MAX_INDEPENDENT_FILE_COUNT = 8


def join_splits(split_tables: Sequence[SplitTable], name: str, settings: ManifestSettings) -> RawTable:
    """Concatenate `split_tables`. A value in a table's split column overrides the split of the table."""
    all_parts = [part for part, _ in split_tables]
    check_row_count(sum(len(part.lines) for part in all_parts), name, settings)
    notes = [note for part in all_parts for note in part.notes]
    notes += [f"{part.name} has no rows." for part in all_parts if not part.lines]
    base_directory = Path(os.path.commonpath([part.base_directory for part in all_parts]))
    parts = [
        _prepare_part(part, split, base_directory, settings) for part, split in split_tables if part.lines
    ]

    # Each column is spelled as in the first table that has it.
    column_by_key = {normalize_name(column): column for part in reversed(parts) for column in part.table}
    table: dict[str, list[str]] = {
        column_by_key[normalize_name(column)]: [] for part in parts for column in part.table
    }
    issues = []
    row_offset = 0
    for part in parts:
        part_table = {column_by_key[normalize_name(column)]: cells for column, cells in part.table.items()}
        if len(part_table) < len(part.table):
            raise part.build_error("has columns whose names differ only by case or spaces. Rename one.")
        for column, cells in table.items():
            cells += part_table.get(column, [""] * len(part.lines))
        if missing_columns := [column for column in table if column not in part_table]:
            notes.append(
                f"{part.name} lacks {format_cell_list(missing_columns)}, so its rows are blank there."
            )
        for issue in part.annotation_issues:
            issues.append(replace(issue, rows=tuple(row_offset + row for row in issue.rows)))
        row_offset += len(part.lines)
    return replace(
        all_parts[0],
        name=name,
        sha256=_combine_digests((split, part.sha256) for part, split in split_tables),
        style=_join_styles(split_tables, column_by_key),
        base_directory=base_directory,
        search_root=Path(os.path.commonpath([part.search_root or part.base_directory for part in all_parts])),
        files=[file for part in parts for file in part.files],
        lines=[line for part in parts for line in part.lines],
        table=table,
        annotation_issues=tuple(issues),
        notes=tuple(notes),
    )


def _prepare_part(
    part: RawTable, split: str | None, base_directory: Path, settings: ManifestSettings
) -> RawTable:
    """Return `part` with `split` in its blank split cells, and its paths relative to `base_directory`."""
    path_column = find_path_column(part, settings)
    split_column = find_column(part, "split", settings)
    if split_column is None and split is None:
        raise part.build_error(
            "has no split column, and its name gives no split. Name it like train.csv or test.csv."
        )
    split_cells = part.table[split_column] if split_column else [""] * len(part.lines)
    default_split = split or ""
    changes = {split_column or "split": [cell if cell.strip() else default_split for cell in split_cells]}
    if part.base_directory != base_directory and not settings.image_root:
        prefix = part.base_directory.relative_to(base_directory).as_posix()
        mask_column = find_column(part, "mask", settings) if settings.mask_values else None
        for column in filter(None, (path_column, mask_column)):
            paths = normalize_paths(part.table[column], str(part.base_directory))
            changes[column] = [f"{prefix}/{path}" if path and is_relative(path) else path for path in paths]
    return part.with_columns(changes)


def _join_styles(split_tables: Sequence[SplitTable], column_by_key: Mapping[str, str]) -> SourceFormat:
    parts = [part for part, _ in split_tables]
    typed_keys = [normalize_name(column) for part in parts for column in part.style.typed_columns]
    typed_columns: dict[str, list[object]] = {key: [] for key in typed_keys if key in column_by_key}
    for part in parts:
        values_by_column = {**part.table, **part.style.typed_columns}
        values_by_key = {normalize_name(column): values for column, values in values_by_column.items()}
        for key, values in typed_columns.items():
            values += values_by_key.get(key, [None] * len(part.lines))
    return replace(
        parts[0].style,
        source_tables=tuple(
            replace(source, split=split)
            for part, split in split_tables
            for source in part.style.source_tables
        ),
        escapes_formulas=any(part.style.escapes_formulas for part in parts),
        typed_columns={column_by_key[key]: values for key, values in typed_columns.items()},
        arrow_types={
            column_by_key.get(normalize_name(column), column): arrow_type
            for part in reversed(parts)
            for column, arrow_type in part.style.arrow_types.items()
        },
        equivalent_sha256s=(),
    )


def _combine_digests(split_digest_pairs: Iterable[tuple[str | None, str]]) -> str:
    """Return the hash of a manifest that has one table for each split."""
    pairs = sorted((split or "", digest) for split, digest in split_digest_pairs)
    return sha256(repr(pairs).encode()).hexdigest()


def compute_equivalent_digests(manifest: Manifest) -> list[str]:
    """Return the hashes of `manifest` with LF or CRLF line endings. The first is the one for a stamp.

    That is `manifest.sha256`, unless a file mixes line endings, which no conversion by git reproduces.
    """
    sources = manifest.style.source_tables
    source_digests = [source.sha256 for source in sources]
    is_joined = source_digests != [manifest.sha256]

    def compute_digest(file_digests: Sequence[str]) -> str:
        if not is_joined:
            return file_digests[0]
        return _combine_digests(zip([source.split for source in sources], file_digests, strict=True))

    if compute_digest(source_digests) != manifest.sha256:  # a layout whose hash is not that of its tables
        return [manifest.sha256, *manifest.style.equivalent_sha256s]
    digest_pairs = list(map(_hash_line_ending_variants, sources))
    stamp_digests = [
        digest if digest in pair else pair[0]
        for digest, pair in zip(source_digests, digest_pairs, strict=True)
    ]
    has_few_files = len(sources) <= _MAX_INDEPENDENT_FILE_COUNT
    combinations = product(*digest_pairs) if has_few_files else zip(*digest_pairs, strict=True)
    return [compute_digest(stamp_digests), manifest.sha256, *map(compute_digest, combinations)]


def _hash_line_ending_variants(source: SourceTable) -> tuple[str, str]:
    """Return the file's hash with LF and with CRLF. Git converts no binary file, and UTF-16 counts as one."""
    content = read_bytes(Path(source.path)) if source.codec else b""
    if b"\0" in content or sha256(content).hexdigest() != source.sha256:
        return source.sha256, source.sha256
    lf_content = content.replace(b"\r\n", b"\n")
    return sha256(lf_content).hexdigest(), sha256(lf_content.replace(b"\n", b"\r\n")).hexdigest()
