"""Build a raw table, within the size limits, from rows of text or from columns of typed values.

Every format's reader uses these functions. `parse_cells` converts edited text back to typed values.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from pytest_datacourt.core.columns import convert_to_column
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import ManifestSettings, SourceFormat
from pytest_datacourt.manifest.table import RawTable, quote_cell

if TYPE_CHECKING:
    from pandas import DataFrame

# The cells by column name, and the line number of each row.
ColumnsAndLines: TypeAlias = tuple[dict[str, Sequence[str]], Sequence[int]]

HEADER_SEARCH_ROWS = 20
MAX_COLUMNS = 20_000
_MAX_CELLS = 200_000_000  # including blank cells, of which a small file can imply any number


def check_shape(row_count: int, column_count: int, name: str) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(f"has more than {MAX_COLUMNS:,} columns, which is the limit", name)
    if row_count * column_count > _MAX_CELLS:
        raise InputError(
            f"has {row_count:,} rows of {column_count:,} columns, and the limit is {_MAX_CELLS:,} cells", name
        )


def check_row_count(row_count: int, name: str, settings: ManifestSettings) -> None:
    if row_count > settings.max_rows:
        raise InputError(
            f"has more than {settings.max_rows:,} rows. The max_rows setting is the limit.", name
        )


def check_cell_lengths(
    table: Mapping[str, Sequence[str]], name: str, lines: Sequence[int], settings: ManifestSettings
) -> None:
    for cells in table.values():
        longest_cell = max(cells, key=len, default="")
        if len(longest_cell) > settings.max_cell_length:
            raise build_cell_length_error(name, lines[cells.index(longest_cell)] or None, settings)


def build_cell_length_error(name: str, line: int | None, settings: ManifestSettings) -> InputError:
    return InputError(
        f"a cell is over {settings.max_cell_length:,} characters. The max_cell_length setting is the limit.",
        name,
        line,
    )


def get_column_names(header: Sequence[str]) -> tuple[str, ...]:
    """Return the stripped headings of `header`. A blank one becomes "column N", counted from 1."""
    return tuple(heading.strip() or f"column {number}" for number, heading in enumerate(header, 1))


def index_columns(
    header: Sequence[str], columns: Sequence[Sequence[str]], name: str, header_line: int | None
) -> dict[str, Sequence[str]]:
    """Return `columns` by column name, without those that have neither a heading nor a value."""
    check_shape(len(columns[0]) if columns else 0, len(header), name)
    named_columns = [
        (column_name, convert_to_column(cells))
        for column_name, heading, cells in zip(get_column_names(header), header, columns, strict=True)
        if heading.strip() or any(map(str.strip, cells))
    ]
    for column_name, count in Counter(column_name for column_name, _ in named_columns).items():
        if count > 1:
            problem = f"{count} columns are named {quote_cell(column_name)}. Rename all but one."
            raise InputError(problem, name, header_line)
    return dict(named_columns)


def transpose_rows(rows: Sequence[Sequence[str]], lines: Sequence[int], name: str) -> ColumnsAndLines:
    """Convert `rows`, of which the first is the header, to columns.

    Blank rows are dropped, and so are the repeated headers of concatenated files.
    """
    header, width = rows[0], len(rows[0])
    kept_indices = [index for index, row in enumerate(rows) if row != header and "".join(row).strip()]
    check_shape(len(kept_indices), width, name)
    body = [rows[index] for index in kept_indices]
    if set(map(len, body)) - {width}:
        body = [_resize_row(rows[index], header, name, lines[index]) for index in kept_indices]
    columns = [list(map(itemgetter(column), body)) for column in range(width)]
    return index_columns(header, columns, name, lines[0]), [lines[index] for index in kept_indices]


def _resize_row(row: Sequence[str], header: Sequence[str], name: str, line: int) -> Sequence[str]:
    """Pad or truncate `row` to the width of `header`. The surplus cells or headings must be blank."""
    if len(row) == len(header):
        return row
    if "".join([*row[len(header) :], *header[len(row) :]]).strip():
        hint = "Put quotes around a cell that holds the separator" if len(row) > len(header) else "Fill it in"
        noun = "cell" if len(row) == 1 else "cells"
        raise InputError(
            f"the row has {len(row)} {noun} and the header has {len(header)}. {hint}.", name, line
        )
    return [*row, *[""] * len(header)][: len(header)]


def transpose_records(
    records: Sequence[Mapping[str, object]], name: str
) -> list[tuple[str, Sequence[object]]]:
    """Return a (key, values) column for each key of `records`. A record that lacks the key has None."""
    keys = dict.fromkeys(key for record in records for key in record)
    check_shape(len(records), len(keys), name)
    return [(key, [record.get(key) for record in records]) for key in keys]


def format_cell(value: object) -> str:
    """Return the text of a typed `value`: "" for a missing value, and JSON for a container."""
    match value:
        case str():
            return value
        case None:
            return ""
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer():  # integer ids become floats once their column has a missing value
            return str(int(value))
        case {"bytes": _, "path": path}:  # an Image feature of Hugging Face Datasets
            return format_cell(path)
        case int() | float() | list() | tuple() | dict():
            return json.dumps(value, ensure_ascii=False, default=format_cell, skipkeys=True)
        case date() | time():
            return value.isoformat()
    return format_cell(value.tolist()) if hasattr(value, "tolist") else str(value)


def build_raw_table(
    columns: Iterable[tuple[str, Sequence[object]]],
    lines: Sequence[int],
    *,
    name: str,
    base_directory: Path,
    content: bytes | None,
    settings: ManifestSettings,
) -> RawTable:
    """Build a raw table from (heading, typed values) `columns`.

    Its hash is that of the file's `content` or, if `content` is None, that of the cells.
    """
    check_row_count(len(lines), name, settings)
    columns = list(columns)
    header = [heading for heading, _ in columns]
    value_columns = [values for _, values in columns]
    table = index_columns(header, [list(map(format_cell, values)) for values in value_columns], name, None)
    check_cell_lengths(table, name, lines, settings)
    return RawTable(
        name=name,
        sha256=sha256(json.dumps(table).encode() if content is None else content).hexdigest(),
        base_directory=base_directory,
        files=[name] * len(lines),
        lines=lines,
        table=table,
        style=SourceFormat(typed_columns=select_typed_columns(header, value_columns)),
    )


def select_typed_columns(
    header: Sequence[str], columns: Sequence[Sequence[object]]
) -> dict[str, Sequence[object]]:
    """Return the `columns` that hold any value other than a string, by column name."""
    named_columns = zip(get_column_names(header), columns, strict=True)
    return {name: values for name, values in named_columns if set(map(type, values)) - {str}}


def mark_not_editable(raw_table: RawTable) -> RawTable:
    """Record that the rows or columns of `raw_table` are not those of its file, so edits cannot apply."""
    sources = tuple(
        replace(source, lines=raw_table.lines, is_editable=False) for source in raw_table.style.source_tables
    )
    return replace(raw_table, style=replace(raw_table.style, source_tables=sources))


def read_dataframe(frame: "DataFrame", settings: ManifestSettings) -> RawTable:
    """Convert `frame`, including its named index. Its paths are relative to the working directory."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [
        (str(heading), column.astype(object).where(column.notna(), None).tolist())
        for heading, column in frame.items()
    ]
    lines = range(1, len(frame) + 1)
    return build_raw_table(
        columns, lines, name="DataFrame", base_directory=Path.cwd(), content=None, settings=settings
    )


def parse_cells(cells: Mapping[int, str], old_values: Sequence[object]) -> dict[int, object]:
    """Convert new `cells`, by row index, to the type of the column that holds `old_values`.

    A cell stays text if no value of that type has the same text.
    """
    value_by_text = {format_cell(value): value for value in old_values}
    value_types = {type(value) for text, value in value_by_text.items() if text}

    def parse_cell(text: str, old_value: object) -> object:
        if isinstance(old_value, dict) and old_value.keys() >= {"bytes", "path"}:
            return old_value | {"path": text}
        if text in value_by_text:
            return value_by_text[text]
        if not value_types or str in value_types:
            return text
        try:
            value = json.loads(text or "null")
        except ValueError:
            return text
        if type(value) is int and value_types == {float}:
            value = float(value)
        elif value in (0, 1) and value_types == {bool}:
            return bool(value)
        return value if format_cell(value) == text else text

    return {row: parse_cell(text, old_values[row]) for row, text in cells.items()}
