"""Read and write CSV and other delimited text, including the two CSV layouts that Roboflow exports."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_datacourt.core.columns import Column, get_distinct_values
from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.columns import score_header
from pytest_datacourt.manifest.formats.files import (
    Replacement,
    apply_replacements,
    decode_text,
    encode_text,
    get_line_number,
    normalize_line_endings,
    read_bytes,
)
from pytest_datacourt.manifest.formats.tabular import (
    HEADER_SEARCH_ROWS,
    MAX_COLUMNS,
    ColumnsAndLines,
    build_cell_length_error,
    check_row_count,
    check_shape,
    format_cell,
    get_column_names,
    index_columns,
    mark_not_editable,
    transpose_rows,
)
from pytest_datacourt.manifest.geometry import read_boxes
from pytest_datacourt.manifest.labels import decode_one_hot
from pytest_datacourt.manifest.model import (
    Manifest,
    ManifestSettings,
    SourceFormat,
    SourceTable,
    TableEdits,
    Task,
)
from pytest_datacourt.manifest.table import RawTable, is_number

_SEPARATORS = ",;\t|"
_BLOCK_LENGTH = 2**16  # in characters: small enough to stay in the CPU cache
_MAX_INTERNED_VALUES = 25_000  # per column
_LINE_ENDING = re.compile(r"\r\n|\r|\n")
_LINE_WITH_WORD = re.compile(r"^[^\w\n]*+\w.*", re.MULTILINE)
_QUOTED_FIELD = r'"(?:[^"]++|"")*+"'
_FORMULA = re.compile(r"'*\s*(?:[=@].|[+-]+[^+-])", re.DOTALL)
_ESCAPED_FORMULA = re.compile(r"'\s*[=@+-]")
_QUOTING_PROBLEM = 'a quoted cell does not end at its closing quote. Inside quotes, write " as "".'
_ROBOFLOW_BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")


def read_delimited(path: Path, settings: ManifestSettings) -> RawTable:
    """Read a delimited file. The separator is detected, and any title lines above the header are skipped."""
    name, content = format_path(path), read_bytes(path)
    decoded = decode_text(content, name, settings.encoding)
    text = normalize_line_endings(decoded.text)
    header_start, separator = _find_header(text, name, settings.columns.path)
    header_line = get_line_number(text, header_start)
    text = text[header_start:].rstrip("\n")
    check_row_count(text.count("\n"), name, settings)
    if parsed := _parse_unquoted_columns(text, separator, name, header_line, settings):
        header = text[: text.index("\n")].split(separator)
        table, lines = parsed
    else:
        rows, row_lines = _parse_rows(text, separator, name, header_line, settings)
        header = rows[0]
        table, lines = transpose_rows(rows, row_lines, name)
    unescaped_table = _unescape_table(table) if "'" in text and _ESCAPED_FORMULA.search(text) else table
    source = SourceTable(
        path=str(path),
        sha256=sha256(content).hexdigest(),
        lines=lines,
        codec=decoded.codec,
        header_line=header_line,
        header=tuple(map(_unescape_formula, get_column_names(header))),
    )
    raw_table = RawTable(
        name=name,
        sha256=source.sha256,
        base_directory=path.parent,
        files=[name] * len(lines),
        lines=lines,
        table=unescaped_table,
        style=SourceFormat(
            source_tables=(source,),
            declared_encoding=settings.encoding,
            separator=separator,
            line_ending="\r\n" if "\r" in decoded.text else "\n",
            # Excel reads a file as UTF-8 only if it has the mark.
            byte_order_mark=bool(decoded.byte_order_mark) or decoded.codec != "utf-8",
            escapes_formulas=unescaped_table is not table and unescaped_table != table,
        ),
        notes=decoded.notes,
    )
    if path.name == "_classes.csv" and "filename" in raw_table.table:
        return mark_not_editable(_convert_roboflow_classes(raw_table))
    if path.name == "_annotations.csv" and raw_table.table.keys() >= {
        "filename",
        "class",
        *_ROBOFLOW_BOX_COLUMNS,
    }:
        return mark_not_editable(_convert_roboflow_boxes(raw_table))
    return raw_table


def iter_csv_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of the header, and then of each row that is not empty.

    This reads the tables that are not manifests, such as embeddings. The encoding, header and separator
    are detected as by `read_delimited`, but the rows are parsed lazily and may differ in length.
    """
    name = format_path(path)
    text = normalize_line_endings(decode_text(read_bytes(path, limit_size=False), name, None).text)
    header_start, separator = _find_header(text, name, None)
    line = header_line = get_line_number(text, header_start)
    # Not StringIO, which would copy the text at four bytes per character.
    lines = (match[0] for match in re.compile(r".+\n?|\n").finditer(text, header_start))
    reader = _create_reader(lines, separator, has_padded_quotes=_has_padded_quotes(text, separator))
    try:
        for cells in reader:
            if any(cells):
                yield line, cells
            line = header_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"is not valid CSV: {error}", name, line) from error


def _find_header(text: str, name: str, declared_path_column: str | None) -> tuple[int, str]:
    """Return the index in `text` at which the header starts, and the separator.

    The best candidate has the most known column names, then the earliest line, then the most cells.
    """

    def rank_candidate(candidate: tuple[re.Match[str], str]) -> tuple[int, int, int]:
        line, separator = candidate
        cells = [cell.strip(' "') for cell in line[0].split(separator, MAX_COLUMNS)]
        return score_header(cells, declared_path_column), -line.start(), len(cells)

    first_lines = islice(_LINE_WITH_WORD.finditer(text), HEADER_SEARCH_ROWS)
    candidates = [(line, separator) for line in first_lines for separator in _SEPARATORS]
    if not candidates:
        raise InputError("is empty, so nothing was checked", name)
    header, separator = max(candidates, key=rank_candidate)
    return header.start(), separator


def _parse_unquoted_columns(
    text: str, separator: str, name: str, header_line: int, settings: ManifestSettings
) -> ColumnsAndLines | None:
    """Split `text` into columns block by block, which is several times faster than `_parse_rows`.

    Return None if `text` has a quote, or a row that is ragged, long, blank or a repeated header.
    """
    body_start = text.find("\n") + 1
    if '"' in text or not 0 < body_start <= settings.max_cell_length:
        return None
    header = text[: body_start - 1].split(separator)
    check_shape(0, len(header), name)
    stride = len(header) + 1
    columns = [Column() for _ in header]
    intern_pools: list[dict[str, str]] = [{} for _ in header]
    for block in _iter_blocks(text, body_start, min(_BLOCK_LENGTH, settings.max_cell_length // 2)):
        # Each newline becomes a cell. If those are `stride` apart, every row is as wide as the header.
        cells = block.replace("\n", f"{separator}\n{separator}").split(separator)
        newline_count, first_cells = block.count("\n"), cells[::stride]
        is_rectangular = (
            len(cells) + 1 == (newline_count + 1) * stride
            and cells[stride - 1 :: stride].count("\n") == newline_count
        )
        if not is_rectangular or header[0] in first_cells or not all(map(str.strip, first_cells)):
            return None
        if len(block) > settings.max_cell_length:
            return None
        for index, (column, pool) in enumerate(zip(columns, intern_pools, strict=True)):
            # Labels and splits repeat, and one string object per value halves the memory.
            values = cells[index::stride]
            column += map(pool.setdefault, values, values) if len(pool) < _MAX_INTERNED_VALUES else values
    first_line = header_line + 1
    return index_columns(header, columns, name, header_line), range(first_line, first_line + len(columns[0]))


def _iter_blocks(text: str, start: int, block_length: int) -> Iterator[str]:
    """Yield `text` from index `start` in blocks of whole lines, of about `block_length` characters."""
    while (end := text.find("\n", start + block_length)) >= 0:
        yield text[start:end]
        start = end + 1
    yield text[start:]


def _parse_rows(
    text: str, separator: str, name: str, header_line: int, settings: ManifestSettings
) -> tuple[list[list[str]], list[int]]:
    """Return the rows of `text`, and the number of the line on which each starts."""
    reader = _create_reader(
        io.StringIO(text), separator, has_padded_quotes=_has_padded_quotes(text, separator)
    )
    rows, lines = [], [header_line]
    previous_limit = csv.field_size_limit(settings.max_cell_length)
    try:
        for row in reader:
            rows.append(row)
            lines.append(header_line + reader.line_num)
    except csv.Error as error:
        if "limit" in str(error):
            raise build_cell_length_error(name, lines[-1], settings) from error
        raise InputError(_QUOTING_PROBLEM, name, lines[-1]) from error
    finally:
        csv.field_size_limit(previous_limit)
    return rows, lines


def _create_reader(lines: Iterable[str], separator: str, *, has_padded_quotes: bool) -> Any:
    # Without `strict`, one unbalanced quote would merge all following rows into one cell.
    return csv.reader(lines, delimiter=separator, skipinitialspace=has_padded_quotes, strict=True)


def _has_padded_quotes(text: str, separator: str) -> bool:
    """Return whether `text` has a space between a separator and an opening quote, as typed files do."""
    padded_quote = f'{separator} "'
    unpadded_field = rf"(?<![^{re.escape(separator)}\n]){_QUOTED_FIELD}"
    return padded_quote in text and padded_quote in re.sub(unpadded_field, "", text)


def _convert_roboflow_classes(raw_table: RawTable) -> RawTable:
    """Convert _classes.csv, in which every column but the file name is a 0/1 class, to a label column."""
    class_columns = [column for column in raw_table.table if column not in ("filename", "Unlabeled")]
    if class_columns:
        labels = ["|".join(names) for names in decode_one_hot(raw_table, class_columns)]
    else:
        labels = [""] * len(raw_table.lines)
    return replace(raw_table, table={"filename": raw_table.table["filename"], "label": labels})


def _convert_roboflow_boxes(raw_table: RawTable) -> RawTable:
    """Convert _annotations.csv from one row per box to one row per image."""
    file_names, class_names = raw_table.table["filename"], raw_table.table["class"]
    rows_by_file = defaultdict(list)
    for row, file_name in enumerate(file_names):
        rows_by_file[file_name].append(row)
    new_row_by_file = {file_name: row for row, file_name in enumerate(rows_by_file)}
    labels = ["|".join(sorted({class_names[row] for row in rows})) for rows in rows_by_file.values()]
    return replace(
        raw_table,
        files=[raw_table.name] * len(rows_by_file),
        lines=[raw_table.lines[rows[0]] for rows in rows_by_file.values()],
        table={"filename": list(rows_by_file), "label": labels},
        task=Task.DETECTION,
        annotation_issues=tuple(
            replace(issue, rows=(new_row_by_file[file_names[issue.rows[0]]],))
            for issue in read_boxes(raw_table, _ROBOFLOW_BOX_COLUMNS).issues
        ),
    )


def _is_formula(cell: str) -> bool:
    """Return whether a spreadsheet would evaluate `cell`, after any leading apostrophes are removed."""
    return _FORMULA.match(cell) is not None and not is_number(cell.lstrip("'").strip())


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def _unescape_table(table: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    return {_unescape_formula(name): Column(map(_unescape_formula, cells)) for name, cells in table.items()}


def _escape_formula(cell: str, literal_cells: Collection[str]) -> str:
    """Prefix a formula with an apostrophe, unless it is one of `literal_cells`."""
    return f"'{cell}" if _is_formula(cell) and cell not in literal_cells else cell


def _get_literal_cells(manifest: Manifest, column_name: str) -> Collection[str]:
    """Return the cells of a column that must not be escaped, because the source file has them unescaped."""
    if manifest.style.escapes_formulas or column_name not in manifest.table:
        return ()
    return get_distinct_values(manifest.table[column_name])


def serialize_csv(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    separator = manifest.style.separator
    return _serialize_delimited(columns, manifest, "," if separator == "\t" else separator)


def serialize_tsv(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    return _serialize_delimited(columns, manifest, "\t")


def _serialize_delimited(
    columns: Mapping[str, Sequence[object]], manifest: Manifest, separator: str
) -> bytes:
    style, text_columns = manifest.style, []
    literal_headings = () if style.escapes_formulas else manifest.table
    for name, values in columns.items():
        literal_cells = _get_literal_cells(manifest, name)
        cells = [_escape_formula(format_cell(value), literal_cells) for value in values]
        if name == manifest.columns.path:  # escaped with "./" instead, a path stays valid for other programs
            cells = [
                f"./{path}" if cell != path and not path.startswith("'") else cell
                for path, cell in zip(map(format_cell, values), cells, strict=True)
            ]
        text_columns.append([_escape_formula(name, literal_headings), *cells])
    # Before Python 3.13, the writer quotes a carriage return only if its own line ending has one.
    has_carriage_return = any("\r" in "".join(cells) for cells in text_columns)
    line_ending = "\r\n" if has_carriage_return else style.line_ending
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=line_ending)
    writer.writerows(zip(*text_columns, strict=True))
    default_codec = "utf-8-sig" if style.byte_order_mark else "utf-8"
    return encode_text(buffer.getvalue(), style.declared_encoding or default_codec)


def edit_delimited(content: bytes, manifest: Manifest, edits: TableEdits) -> bytes:
    """Return `content` with the edited fields replaced. Every other byte is kept."""
    decoded = decode_text(content, manifest.name, manifest.style.declared_encoding)
    return apply_replacements(content, decoded, _iter_replacements(decoded.text, manifest, edits))


def _iter_replacements(text: str, manifest: Manifest, edits: TableEdits) -> Iterator[Replacement]:
    """Yield the replacements that drop rows, change fields and append new columns in the file's `text`."""
    (source,) = manifest.style.source_tables
    separator = manifest.style.separator
    line_starts = [0, *(match.end() for match in _LINE_ENDING.finditer(text))]
    table_text = normalize_line_endings(text[line_starts[source.header_line - 1] :])
    padding = " *" if _has_padded_quotes(table_text, separator) else ""
    field_pattern = re.compile(rf"{padding}{_QUOTED_FIELD}|[^{re.escape(separator)}\r\n]*+")
    # Of several blank or repeated headings, only the last can name a column that was read.
    index_by_name = {name: index for index, name in enumerate(source.header)}
    new_names = [name for name in edits.cells if name not in index_by_name]
    literal_cells = {name: _get_literal_cells(manifest, name) for name in edits.cells}
    row_by_line = {line: row for row, line in enumerate(source.lines)}
    edited_rows = edits.dropped_rows.union(*edits.cells.values())

    def format_edited_field(name: str, row: int, old_field: str) -> str:
        cell = _escape_formula(format_cell(edits.cells[name].get(row)), literal_cells[name])
        return _format_field(cell, old_field, separator)

    record_end = 0
    for line, line_start in islice(enumerate(line_starts, 1), source.header_line - 1, None):
        row = row_by_line.get(line)
        is_inside_record = line_start < record_end  # a quoted field can span lines
        if is_inside_record or not (new_names or row in edited_rows):
            continue
        fields = _match_fields(text, line_start, field_pattern, separator)
        record_end = fields[-1].end()
        if row in edits.dropped_rows:
            line_ending = _LINE_ENDING.match(text, record_end)
            yield Replacement(line_start, line_ending.end() if line_ending else record_end, "")
            continue
        if row is None:  # the header, a repetition of it, or a blank row
            is_header = any(field[0].strip().strip('"').strip() for field in fields)
            new_fields = [_format_field(name, "", separator) for name in new_names] if is_header else []
        else:
            new_fields = [format_edited_field(name, row, "") for name in new_names]
            for name, values in edits.cells.items():
                if row in values and name in index_by_name:
                    field = fields[index_by_name[name]]
                    yield Replacement(*field.span(), format_edited_field(name, row, field[0]))
        if new_fields:
            # They go directly after the header's last column: a short record is padded first.
            width = len(source.header)
            end = fields[:width][-1].end()
            blank_fields = [""] * max(width - len(fields), 0)
            yield Replacement(end, end, separator + separator.join([*blank_fields, *new_fields]))


def _match_fields(
    text: str, start: int, field_pattern: re.Pattern[str], separator: str
) -> list[re.Match[str]]:
    """Return the fields of the record that begins at index `start`."""
    fields = []
    while field := field_pattern.match(text, start):
        fields.append(field)
        if not text.startswith(separator, field.end()):
            break
        start = field.end() + 1
    return fields


def _format_field(cell: str, old_field: str, separator: str) -> str:
    """Return `cell` as a field, quoted if it must be or if `old_field` was."""
    was_quoted = old_field.lstrip(" ").startswith('"')
    if not was_quoted and not any(character in cell for character in (separator, '"', "\r", "\n")):
        return cell
    padding = old_field.partition('"')[0] if was_quoted else ""
    return padding + '"' + cell.replace('"', '""') + '"'
