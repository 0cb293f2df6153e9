"""Read and decode a manifest file, and replace spans of its text without changing any other byte."""

import codecs
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.files import format_path
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.manifest.table import RawTable, quote_cell

LFS_POINTER_PREFIX = b"version https://git-lfs."

_MAX_FILE_BYTES = 2**30
_LEGACY_ENCODING = "cp1252"
_ENCODING_HINT = (
    "Save it as UTF-8, or name its encoding in the settings, such as "
    "`encoding: cp1252`, `encoding: cp1251`, `encoding: gbk` or `encoding: cp932` (Shift JIS)."
)
# For each codec: the byte order marks that its files may start with, and the codec of what follows each.
_BYTE_ORDER_MARKS = {
    "utf-8": {codecs.BOM_UTF8: "utf-8", b"": "utf-8"},
    "utf-8-sig": {codecs.BOM_UTF8: "utf-8", b"": "utf-8"},
    "utf-16": {codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF16_LE: "utf-16-le", b"": "utf-16-le"},
    "utf-32": {codecs.BOM_UTF32_BE: "utf-32-be", codecs.BOM_UTF32_LE: "utf-32-le", b"": "utf-32-le"},
}


class DecodedText(NamedTuple):
    text: str  # without a byte order mark
    codec: str  # with a fixed byte order, so that it encodes any part of `text`
    byte_order_mark: bytes
    notes: tuple[str, ...]


class Replacement(NamedTuple):
    """New text for the characters from index `start` up to `end`."""

    start: int
    end: int
    text: str


def read_bytes(path: Path, *, limit_size: bool = True) -> bytes:
    """Return the content of a regular file. Raise InputError for anything else, or for a Git LFS pointer."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
            raise InputError("is not a regular file", format_path(path))
        if limit_size:
            check_byte_count(status.st_size, format_path(path))
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", format_path(path)) from error
    if content.startswith(LFS_POINTER_PREFIX):
        raise InputError("is a Git LFS pointer, not the file itself. Run: git lfs pull", format_path(path))
    return content


def check_byte_count(byte_count: int, name: str) -> None:
    if byte_count > _MAX_FILE_BYTES:
        raise InputError(f"holds more than {_MAX_FILE_BYTES:,} bytes, which is the limit", name)


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path), format_path(path), encoding).text


def normalize_line_endings(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_text(content: bytes, name: str, encoding: str | None) -> DecodedText:
    """Decode `content` as `encoding` or, if that is None, as UTF-8, UTF-16 or Windows-1252."""
    if encoding:
        text, codec = _decode_declared(content, name, encoding), codecs.lookup(encoding).name
    else:
        text, codec = _decode_default(content, name)
    nul_index = text.find("\0")
    if nul_index >= 0:
        problem = "holds a NUL character, so it is not text. Save it as CSV UTF-8."
        raise InputError(problem, name, get_line_number(text, nul_index))
    is_utf8 = codec.startswith("utf-8") or (content.isascii() and len(text) == len(content))
    hint = " If that is wrong, set `encoding`." if not encoding and codec == _LEGACY_ENCODING else ""
    notes = () if is_utf8 else (f"{name} is not UTF-8, and was read as {_describe_codec(codec)}.{hint}",)
    codec_by_mark = _BYTE_ORDER_MARKS.get(codec) or {"\ufeff".encode(codec, "ignore"): codec, b"": codec}
    mark = next(mark for mark in codec_by_mark if content.startswith(mark))
    return DecodedText(text.removeprefix("\ufeff"), codec_by_mark[mark], mark, notes)


def _decode_declared(content: bytes, name: str, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"is not valid {encoding}, which the encoding setting names. Correct the setting or the file.",
            name,
            content.count(b"\n", 0, error.start) + 1,
        ) from error
    except (LookupError, ValueError) as error:
        raise DatacourtError(
            f"the encoding setting is {encoding!r}, which is not a Python text codec such as cp1251"
        ) from error


def _decode_default(content: bytes, name: str) -> tuple[str, str]:
    # Sampling one character turns the library's guessing off, which misreads valid UTF-8 when
    # little of it is outside ASCII. The first of these that fits the whole file is used.
    candidates = ["utf_8", "utf_16", _LEGACY_ENCODING]
    match = from_bytes(content, steps=1, chunk_size=1, cp_isolation=candidates).best()
    if match is None:
        text = content.decode(errors="replace")
        line = get_line_number(text, max(text.find("\N{REPLACEMENT CHARACTER}"), 0))
        raise InputError(f"is not text in UTF-8, UTF-16 or Windows-1252. {_ENCODING_HINT}", name, line)
    text, codec = str(match), codecs.lookup(match.encoding).name
    if codec == _LEGACY_ENCODING and content.isascii():
        codec = "utf-8"
    return text, codec


def check_cell_encodings(raw_table: RawTable, *, is_declared: bool) -> None:
    """Raise InputError if a column has cells in UTF-8 and in another encoding: one id may read as two."""
    source_codecs = (source.codec for source in raw_table.style.source_tables)
    codec = next((name for name in source_codecs if name and not name.startswith("utf")), None)
    if codec is None:
        return
    for column, cells in raw_table.table.items():
        values = {cell for cell in get_distinct_values(cells) if not cell.isascii()}
        if len(values) < 2:
            continue
        for cell in sorted(values):
            content = cell.encode(codec, "replace")
            as_utf8 = content.decode(errors="replace")
            if is_declared:
                # Text in the declared codec can be valid UTF-8 by chance, so both readings must occur.
                is_utf8 = as_utf8 != cell and as_utf8 in values
            else:
                is_utf8 = as_utf8.encode() == content or content.decode(codec) != cell
            if is_utf8:
                raise raw_table.build_error(
                    f"{column} {quote_cell(cell)} is UTF-8 text, but other cells were read as "
                    f"{_describe_codec(codec)}. Use one encoding for every row. {_ENCODING_HINT}",
                    cells.index(cell),
                )


def _describe_codec(codec: str) -> str:
    return {_LEGACY_ENCODING: "Windows-1252", "utf-16": "UTF-16"}.get(codec, codec)


def get_line_number(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def encode_text(text: str, codec: str) -> bytes:
    """Encode `text`, escaping lone surrogates. Raise DatacourtError if `codec` lacks a character."""
    try:
        return text.encode(codec, "backslashreplace" if codec.startswith("utf") else "strict")
    except UnicodeEncodeError as error:
        raise DatacourtError(
            f"cannot write the character U+{ord(text[error.start]):04X} in the manifest's encoding, "
            f"{_describe_codec(codec)}. Save the manifest as UTF-8."
        ) from error


def apply_replacements(content: bytes, decoded: DecodedText, replacements: Iterable[Replacement]) -> bytes:
    """Return `content` with spans of `decoded.text` replaced. The spans must not overlap.

    The other bytes are copied: cp932 has two byte sequences for some characters, and encodes only one.
    """
    chunks = [decoded.byte_order_mark]
    expected_parts: list[str] = []
    text_index, byte_index = 0, len(decoded.byte_order_mark)
    for start, end, new_text in sorted(replacements):
        kept_text = decoded.text[text_index:start]
        kept_end = byte_index + len(encode_text(kept_text, decoded.codec))
        chunks += content[byte_index:kept_end], encode_text(new_text, decoded.codec)
        expected_parts += kept_text, chunks[-1].decode(decoded.codec)
        text_index, byte_index = end, kept_end + len(encode_text(decoded.text[start:end], decoded.codec))
    new_content = b"".join([*chunks, content[byte_index:]])
    expected_text = "".join([*expected_parts, decoded.text[text_index:]])
    if new_content[len(decoded.byte_order_mark) :].decode(decoded.codec, "replace") != expected_text:
        raise DatacourtError(f"cannot edit text in the stateful encoding {decoded.codec}. Save it as UTF-8.")
    return new_content
