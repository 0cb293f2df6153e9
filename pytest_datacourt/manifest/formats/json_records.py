"""Read and write JSON Lines files and JSON arrays of objects."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.formats.coco import read_coco
from pytest_datacourt.manifest.formats.files import (
    DecodedText,
    Replacement,
    apply_replacements,
    decode_text,
    encode_text,
    normalize_line_endings,
    read_bytes,
)
from pytest_datacourt.manifest.formats.tabular import (
    build_raw_table,
    check_row_count,
    format_cell,
    mark_not_editable,
    transpose_records,
)
from pytest_datacourt.manifest.model import Manifest, ManifestSettings, SourceTable, TableEdits
from pytest_datacourt.manifest.table import RawTable

_DECODER = json.JSONDecoder()
_TOKEN_START = re.compile(r"[^\s,:]")
_REST_OF_LINE = re.compile(r"[ \t]*(?:\r\n|\r|\n)?")


class _Span(NamedTuple):
    start: int
    end: int


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse `text`, which starts at `first_line` of the file `name`. Raise InputError if it is invalid."""
    # Unlike msgspec, the standard library accepts the NaN that Python programs write for a missing value.
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"is not JSON: {error.msg}", name, first_line + error.lineno - 1) from error
    except (RecursionError, ValueError) as error:
        raise InputError("nests too deeply, or holds too long a number", name, first_line) from error


def read_json(path: Path, settings: ManifestSettings) -> RawTable:
    """Read an array of objects as one row per object, and any other document as COCO annotations."""
    name, content = format_path(path), read_bytes(path)
    decoded = decode_text(content, name, settings.encoding)
    document = parse_json(decoded.text, name)
    if isinstance(document, list):
        raw_table = _convert_records(document, [0] * len(document), path, content, settings)
        return _add_source_table(raw_table, path, decoded, settings)
    raw_table = read_coco(document, path, content, settings)
    return mark_not_editable(_add_source_table(raw_table, path, decoded, settings))


def read_json_lines(path: Path, settings: ManifestSettings) -> RawTable:
    name, content = format_path(path), read_bytes(path)
    decoded = decode_text(content, name, settings.encoding)
    text = normalize_line_endings(decoded.text).rstrip()
    check_row_count(text.count("\n"), name, settings)
    row_by_line = {line: row for line, row in enumerate(text.split("\n"), 1) if row.strip()}
    records = [parse_json(row, name, line) for line, row in row_by_line.items()]
    raw_table = _convert_records(records, list(row_by_line), path, content, settings)
    return _add_source_table(raw_table, path, decoded, settings)


def _convert_records(
    records: Sequence[Any], lines: Sequence[int], path: Path, content: bytes, settings: ManifestSettings
) -> RawTable:
    name = format_path(path)
    for record, line in zip(records, lines, strict=True):
        if not isinstance(record, dict):
            raise InputError('each row must be an object, such as {"path": "a.jpg"}', name, line or None)
    columns = transpose_records(records, name)
    return build_raw_table(
        columns, lines, name=name, base_directory=path.parent, content=content, settings=settings
    )


def _add_source_table(
    raw_table: RawTable, path: Path, decoded: DecodedText, settings: ManifestSettings
) -> RawTable:
    """Return `raw_table` with the file that it was read from, and any note about that file's encoding."""
    source = SourceTable(path=str(path), sha256=raw_table.sha256, lines=raw_table.lines, codec=decoded.codec)
    style = replace(raw_table.style, source_tables=(source,), declared_encoding=settings.encoding)
    return replace(raw_table, style=style, notes=(*decoded.notes, *raw_table.notes))


def serialize_json_lines(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    codec = manifest.style.declared_encoding or "utf-8"
    return encode_text("".join(f"{record}\n" for record in _format_records(columns, codec)), codec)


def serialize_json_array(columns: Mapping[str, Sequence[object]], manifest: Manifest) -> bytes:
    codec = manifest.style.declared_encoding or "utf-8"
    return encode_text("[\n" + ",\n".join(_format_records(columns, codec)) + "\n]\n", codec)


def _format_records(columns: Mapping[str, Sequence[object]], codec: str) -> Iterator[str]:
    for row in zip(*columns.values(), strict=True):
        values = (None if isinstance(value, float) and math.isnan(value) else value for value in row)
        yield _format_value(dict(zip(columns, values, strict=True)), ensure_ascii=codec != "utf-8")


def _format_value(value: object, *, ensure_ascii: bool) -> str:
    def convert_value(unsupported: Any) -> object:
        return unsupported.tolist() if hasattr(unsupported, "tolist") else format_cell(unsupported)

    return json.dumps(value, ensure_ascii=ensure_ascii, default=convert_value, skipkeys=True)


def edit_json_lines(content: bytes, manifest: Manifest, edits: TableEdits) -> bytes:
    """Return `content` with the edited values replaced. Every other byte is kept."""
    decoded = decode_text(content, manifest.name, manifest.style.declared_encoding)
    spans = _find_value_spans(decoded.text, 0)
    replacements = list(_iter_value_replacements(decoded, spans, edits))
    for row in edits.dropped_rows:
        start, end = spans[row]
        line_end = _REST_OF_LINE.match(decoded.text, end)
        replacements.append(Replacement(start, line_end.end() if line_end else end, ""))
    return apply_replacements(content, decoded, replacements)


def edit_json_array(content: bytes, manifest: Manifest, edits: TableEdits) -> bytes:
    """Return `content` with the edited values replaced. Every other byte is kept."""
    decoded = decode_text(content, manifest.name, manifest.style.declared_encoding)
    spans = _find_value_spans(decoded.text, decoded.text.index("[") + 1)
    replacements = list(_iter_value_replacements(decoded, spans, edits))
    last_kept_row = max(set(range(len(spans))) - edits.dropped_rows)
    # An element is removed with the comma after it, and the trailing elements with the comma before them.
    replacements += [
        Replacement(spans[row].start, spans[row + 1].start, "")
        for row in edits.dropped_rows
        if row < last_kept_row
    ]
    replacements.append(Replacement(spans[last_kept_row].end, spans[-1].end, ""))
    return apply_replacements(content, decoded, replacements)


def _find_value_spans(text: str, start: int) -> list[_Span]:
    """Return the spans of consecutive JSON values, up to a closing bracket. Object keys count as values."""
    spans = []
    while (token := _TOKEN_START.search(text, start)) and token[0] not in "]}":
        _, start = _DECODER.raw_decode(text, token.start())
        spans.append(_Span(token.start(), start))
    return spans


def _iter_value_replacements(
    decoded: DecodedText, record_spans: Sequence[_Span], edits: TableEdits
) -> Iterator[Replacement]:
    """Yield a replacement for each edited value. A new key is appended in the spacing of its record."""
    text = decoded.text
    ensure_ascii = decoded.codec != "utf-8" or text.isascii()
    for row in set[int]().union(*edits.cells.values()) - edits.dropped_rows:
        spans = _find_value_spans(text, record_spans[row].start + 1)
        key_spans, value_spans = spans[::2], spans[1::2]
        keys = [json.loads(text[start:end]).strip() for start, end in key_spans]
        span_by_key = dict(zip(keys, value_spans, strict=True))
        key_separator = text[key_spans[0].end : value_spans[0].start]
        item_separator = text[value_spans[0].end : key_spans[1].start] if len(keys) > 1 else ", "
        new_members = ""
        for name, values in edits.cells.items():
            if row not in values:
                continue
            new_value = _format_value(values[row], ensure_ascii=ensure_ascii)
            if name in span_by_key:
                yield Replacement(*span_by_key[name], new_value)
            else:
                new_key = _format_value(name, ensure_ascii=ensure_ascii)
                new_members += item_separator + new_key + key_separator + new_value
        yield Replacement(spans[-1].end, spans[-1].end, new_members)
