"""Read and write Excel workbooks. The registry checks that openpyxl is installed."""

import glob
import io
import math
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from itertools import islice, zip_longest
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.columns import filter_columns, find_column, infer_split, score_header
from pytest_datacourt.manifest.formats.files import check_byte_count, read_bytes
from pytest_datacourt.manifest.formats.join import join_splits
from pytest_datacourt.manifest.formats.tabular import (
    HEADER_SEARCH_ROWS,
    check_cell_lengths,
    check_row_count,
    check_shape,
    format_cell,
    get_column_names,
    select_typed_columns,
    transpose_rows,
)
from pytest_datacourt.manifest.formats.xlsx_package import WorksheetEdits, edit_package
from pytest_datacourt.manifest.model import (
    IMAGE_SUFFIXES,
    Manifest,
    ManifestSettings,
    SourceFormat,
    SourceTable,
    TableEdits,
)
from pytest_datacourt.manifest.paths import format_exclude_setting, is_excluded
from pytest_datacourt.manifest.table import RawTable, format_cell_list, quote_cell

_RowsByLine: TypeAlias = dict[int, Sequence[object]]

# The limits of Excel.
_MAX_ROW_COUNT = 1_048_576
_MAX_CELL_LENGTH = 32_767
_MAX_DIGIT_COUNT = 15
# These can name the path column, but a table of classes or patients has them as well.
_GENERIC_HEADINGS = ("id", "url")


def read_workbook(path: Path, settings: ManifestSettings) -> RawTable:
    """Read every worksheet that lists images, or raise InputError for one that cannot be joined."""
    name, content = format_path(path), read_bytes(path)
    all_rows_by_title = _read_worksheets(content, name, settings)
    rows_by_title = {title: rows for title, rows in all_rows_by_title.items() if rows}
    titles = _select_image_worksheets(rows_by_title, settings)
    excluded_titles = [title for title in all_rows_by_title if is_excluded(title, settings.exclude)]
    if not titles:
        problem = "has no rows outside the worksheets that `exclude` names" if excluded_titles else "is empty"
        raise InputError(f"{problem}, so nothing was checked", name)
    source = SourceTable(path=str(path), sha256=sha256(content).hexdigest(), lines=())
    tables_by_title = {
        title: _convert_worksheet(rows_by_title[title], replace(source, worksheet=title), settings)
        for title in titles
    }
    raw_table = (
        _join_worksheets(tables_by_title, name, settings)
        if len(tables_by_title) > 1
        else tables_by_title[titles[0]]
    )
    notes = []
    if len(titles) > 1 or len(rows_by_title) > len(titles) or excluded_titles:
        notes.append(f"Worksheets that were read: {format_cell_list(titles)}.")
    if excluded_titles:
        notes.append(f"Worksheets that the settings exclude: {format_cell_list(excluded_titles)}.")
    style = replace(raw_table.style, worksheet_titles=tuple(all_rows_by_title))
    return replace(raw_table, style=style, notes=(*raw_table.notes, *notes))


def _select_image_worksheets(
    rows_by_title: Mapping[str, _RowsByLine], settings: ManifestSettings
) -> list[str]:
    """Return the titles of the worksheets that list images, or else of the first, whose error is reported."""
    certain_titles: list[str] = []
    possible_titles: list[str] = []
    for title, rows in rows_by_title.items():
        header_index, score = _find_header(rows, settings)
        header, *body = islice(rows.values(), header_index, None)
        specific_headings = [
            heading
            for heading in map(format_cell, header)
            if normalize_name(heading) not in _GENERIC_HEADINGS
        ]
        if _has_image_names(body or [header]):
            certain_titles.append(title)
        elif score and body:
            if score_header(specific_headings, settings.columns.path) or infer_split(title, settings.splits):
                certain_titles.append(title)
            else:
                possible_titles.append(title)
    return certain_titles or possible_titles or list(rows_by_title)[:1]


def _has_image_names(rows: Sequence[Sequence[object]]) -> bool:
    """Return whether some column has an image file name in at least half of `rows`."""
    suffixes = tuple(IMAGE_SUFFIXES)
    return any(
        2 * sum(isinstance(value, str) and value.strip().lower().endswith(suffixes) for value in column)
        >= len(rows)
        for column in zip_longest(*rows)
    )


def _find_header(rows: _RowsByLine, settings: ManifestSettings) -> tuple[int, int]:
    """Return the header's index among `rows`, and its score."""
    scores = [
        score_header(list(map(format_cell, row)), settings.columns.path)
        for row in islice(rows.values(), HEADER_SEARCH_ROWS)
    ]
    return scores.index(max(scores)), max(scores)


def _convert_worksheet(rows: _RowsByLine, source: SourceTable, settings: ManifestSettings) -> RawTable:
    path = Path(source.path)
    name, width = format_path(path), max(map(len, rows.values()))
    check_shape(len(rows), width, name)
    row_lines = list(rows)[_find_header(rows, settings)[0] :]
    values = {line: [*rows[line], *[None] * (width - len(rows[line]))] for line in row_lines}
    text_rows = [list(map(format_cell, row)) for row in values.values()]
    try:
        table, lines = transpose_rows(text_rows, row_lines, name)
        check_cell_lengths(table, name, lines, settings)
    except InputError as error:
        problem = f"worksheet {quote_cell(source.worksheet or '')}: {error.problem}"
        raise InputError(problem, name, error.line) from error
    columns = [[values[line][index] for line in lines] for index in range(width)]
    source = replace(source, lines=lines, header_line=row_lines[0], header=get_column_names(text_rows[0]))
    return RawTable(
        name=name,
        sha256=source.sha256,
        base_directory=path.parent,
        files=[name] * len(lines),
        lines=lines,
        table=table,
        style=SourceFormat(
            source_tables=(source,),
            declared_encoding=settings.encoding,
            typed_columns=select_typed_columns(text_rows[0], columns),
        ),
    )


def _join_worksheets(
    tables_by_title: Mapping[str, RawTable], name: str, settings: ManifestSettings
) -> RawTable:
    """Join the worksheets if each is a part of one dataset, and not a draft or a copy of another."""
    split_by_title = {title: infer_split(title, settings.splits) for title in tables_by_title}
    problem_by_title: dict[str, str] = {}
    seen_paths: set[str] = set()
    for title, raw_table in tables_by_title.items():
        has_header = score_header(list(raw_table.table), settings.columns.path)
        path_column = find_column(raw_table, "path", settings) if has_header else None
        if path_column is None:
            problem_by_title[title] = "has no image column with a known name"
        elif not split_by_title[title] and not _has_split_column(raw_table, settings):
            problem_by_title[title] = "has no split column, and its title names no split"
        elif not all(split_by_title.values()) and not seen_paths.isdisjoint(raw_table.table[path_column]):
            problem_by_title[title] = "repeats images of an earlier worksheet"
        else:
            seen_paths.update(raw_table.table[path_column])
    if not problem_by_title:
        return join_splits(
            [(tables_by_title[title], split) for title, split in split_by_title.items()], name, settings
        )
    titles = list(problem_by_title)
    if len(titles) == len(tables_by_title):
        del titles[0]  # one worksheet must remain
    raise InputError(
        f"worksheets {format_cell_list(list(tables_by_title))} list images, "
        f"but {quote_cell(titles[0])} {problem_by_title[titles[0]]}. "
        "Correct it, or exclude what is not part of the dataset in the settings: "
        + format_exclude_setting([*settings.exclude, *map(glob.escape, titles)]),
        name,
    )


def _has_split_column(raw_table: RawTable, settings: ManifestSettings) -> bool:
    if declared_name := settings.columns.split:
        return bool(filter_columns(raw_table.table, [declared_name]))
    return find_column(raw_table, "split", settings) is not None


def _read_worksheets(content: bytes, name: str, settings: ManifestSettings) -> dict[str, _RowsByLine]:
    """Return the rows of each worksheet by title. An excluded worksheet has none."""
    from openpyxl import load_workbook

    rows_by_title = {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            check_byte_count(sum(member.file_size for member in archive.infolist()), name)
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no cells
            for worksheet in load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
                worksheet.reset_dimensions()  # some programs record a smaller range than they fill
                rows = () if is_excluded(worksheet.title, settings.exclude) else worksheet.values
                rows_by_title[worksheet.title] = _trim_rows(rows, name, settings)
    except InputError:
        raise
    except Exception as error:  # openpyxl has no error type of its own for a damaged file
        raise InputError(f"cannot be read as xlsx: {error}", name) from error
    return rows_by_title


def _trim_rows(rows: Iterable[Sequence[object]], name: str, settings: ManifestSettings) -> _RowsByLine:
    """Drop the empty rows and trailing empty cells, which exist wherever a cell has only a style."""
    trimmed_rows: _RowsByLine = {}
    for line, row in enumerate(rows, 1):
        check_row_count(line - 1, name, settings)
        width = next((count for count in range(len(row), 0, -1) if row[count - 1] not in (None, "")), 0)
        if width:
            trimmed_rows[line] = row[:width]
            check_shape(len(trimmed_rows), width, name)
    return trimmed_rows


def serialize_workbook(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    from openpyxl import Workbook

    rows = [tuple(columns), *zip(*columns.values(), strict=True)]
    if len(rows) > _MAX_ROW_COUNT:
        raise DatacourtError(f"xlsx cannot hold {len(rows):,} rows. Write .csv instead.")
    workbook = Workbook()
    for line, row in enumerate(rows, 1):
        for column_number, value in enumerate(row, 1):
            cell_value = _convert_value(value, line, column_number)
            if cell_value is not None:
                cell = workbook.active.cell(line, column_number, cell_value)
                if isinstance(cell_value, str):
                    cell.data_type = "s"  # never a formula, even after "="
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _convert_value(value: object, line: int, column_number: int) -> object:
    """Return `value` if a worksheet has a type that holds it exactly, and otherwise its text."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    match value:
        case int() if abs(value) < 10**_MAX_DIGIT_COUNT:
            return value
        case float() if math.isfinite(value):
            return value
        case Decimal() if value.is_finite() and len(value.as_tuple().digits) <= _MAX_DIGIT_COUNT:
            return value
        case datetime() | time() if value.tzinfo is not None or value.microsecond % 1000:
            pass  # Excel has neither time zones nor units below a millisecond
        case date() | time() | timedelta():
            return value
    text = format_cell(value)
    if len(text) > _MAX_CELL_LENGTH or ILLEGAL_CHARACTERS_RE.search(text):
        raise DatacourtError(f"xlsx cannot hold the text in row {line}, column {column_number}. Write .csv.")
    return text or None


def edit_workbook(content: bytes, manifest: Manifest, edits: TableEdits) -> bytes:
    """Return the workbook with the edited cells replaced. Every other cell and worksheet is kept."""
    edits_by_title, first_row = {}, 0
    for source in manifest.style.source_tables:
        edits_by_title[source.worksheet or ""] = _select_worksheet_edits(source, first_row, manifest, edits)
        first_row += len(source.lines)
    return edit_package(content, manifest.name, edits_by_title)


def _select_worksheet_edits(
    source: SourceTable, first_row: int, manifest: Manifest, edits: TableEdits
) -> WorksheetEdits:
    """Convert the `edits` of the manifest rows that start at `first_row` to coordinates in `source`."""
    line_by_row = dict(enumerate(source.lines, first_row))
    number_by_name = {name: number for number, name in enumerate(source.header, 1)}
    # Joined worksheets may spell a heading differently.
    number_by_key = {normalize_name(name): number for number, name in enumerate(source.header, 1)}
    column_count = len(source.header)
    cells: dict[int, dict[int, object]] = {}
    for name, values in edits.cells.items():
        value_by_line = {line_by_row[row]: value for row, value in values.items() if row in line_by_row}
        column_number = number_by_name.get(name) or number_by_key.get(normalize_name(name))
        if column_number is None:
            # An appended column also gets the unchanged cells, such as the split of the worksheet's title.
            column_count += 1
            column_number = column_count
            old_cells = dict(zip(source.lines, manifest.table.get(name, ())[first_row:], strict=False))
            value_by_line = {source.header_line: name, **old_cells, **value_by_line}
        for line, value in value_by_line.items():
            cells.setdefault(line, {})[column_number] = _convert_value(value, line, column_number)
    dropped_lines = frozenset(line_by_row[row] for row in edits.dropped_rows if row in line_by_row)
    return WorksheetEdits(cells, dropped_lines)
