"""The raw table that every reader returns, and the parsing of its cells as missing values and numbers."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.core.columns import Column, get_distinct_values
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import AnnotationIssue, AnnotationIssueType, SourceFormat, Task

Parsed = TypeVar("Parsed")

# Lowercase spellings of a missing value that are never the id of a patient or an object.
PLACEHOLDERS = frozenset(
    {"", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "?", "??", "???", "\\n", "tbd", "todo"}
    | {"n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "nil", "none", "null", "(blank)", "#ref!", "#value!"}
    | {"missing", "not available", "unassigned", "undefined", "unknown", "unspecified"}
)
# These often denote a missing value too, but can be initials, a country code or a number. They are ids
# only in a column whose other ids have the same form.
AMBIGUOUS_PLACEHOLDERS = frozenset({"na", "unk", "-1", "-1.0"})

_MAX_QUOTED_LENGTH = 60
_ELLIPSIS = "..."
_NUMBER = re.compile(
    r"(?P<sign>[+-]?)(?=[.,]?\d)"
    r"(?P<integer>[1-9]\d{0,2}(?P<grouping>[.,'\u2019\u00a0\u202f])\d{3}(?:(?P=grouping)\d{3})*|\d*)"
    r"(?:(?!(?P=grouping))[.,](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?(?P<percent> ?%)?",
    re.ASCII,
)
# In 1,234 and 1.234 the mark is either a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)


class RawTable(Struct, frozen=True, kw_only=True):
    """The cells of a manifest as text, before any column has a role."""

    name: str  # as messages show it
    sha256: str
    base_directory: Path  # of the relative paths, unless `image_root` is set
    search_root: Path | None = None  # where the search for `base_directory` began, if there was one
    files: Sequence[str]  # by row
    lines: Sequence[int]  # by row, from 1; 0 if the layout has no lines
    table: Mapping[str, Sequence[str]]  # the cells, by column name
    style: SourceFormat = SourceFormat()
    task: Task | None = None  # set if the layout determines it
    annotation_issues: tuple[AnnotationIssue, ...] = ()
    notes: tuple[str, ...] = ()

    def build_error(self, problem: str, row: int | None = None) -> InputError:
        """Return an error located at `row`, or at the whole table if `row` is None."""
        if row is None:
            return InputError(problem, self.name)
        return InputError(problem, self.files[row], self.lines[row] or None)

    def with_columns(self, columns: Mapping[str, Sequence[str]]) -> "RawTable":
        """Return a copy in which `columns` are added or replaced."""
        return replace(self, table={**self.table, **columns})

    def with_note(self, note: str) -> "RawTable":
        return replace(self, notes=(*self.notes, note))

    def build_annotation_issue(
        self, kind: AnnotationIssueType, detail: str, rows: Sequence[int]
    ) -> AnnotationIssue:
        """Return a finding located at the first of `rows`."""
        file, line = self.files[rows[0]], self.lines[rows[0]] or None
        return AnnotationIssue(rows=tuple(rows), kind=kind, detail=detail, file=file, line=line)

    def parse_column(self, column: str, parse_cell: Callable[[str], Parsed]) -> list[Parsed]:
        """Return `parse_cell` of each stripped cell of `column`. It is called once per distinct cell.

        A ValueError from `parse_cell` becomes an InputError. Its message must be a predicate that can
        follow the cell's text, such as "is not a number".
        """
        cells = self.table[column]
        value_by_cell = {}
        for cell in dict.fromkeys(cells):
            try:
                value_by_cell[cell] = parse_cell(cell.strip())
            except ValueError as error:
                raise self.build_error(f"{column} {quote_cell(cell)} {error}", cells.index(cell)) from error
        return list(map(value_by_cell.__getitem__, cells))


def replace_values(cells: Sequence[str], replacements: Mapping[str, str]) -> Sequence[str]:
    """Return `cells` with `replacements` applied. If none changes a value, `cells` is not copied."""
    changes = {old: new for old, new in replacements.items() if old != new}
    return Column(map(changes.get, cells, cells)) if changes else cells


def quote_cell(cell: str) -> str:
    """Return `cell` for a message: quoted, on one line, and truncated if it is long."""
    if len(cell) > _MAX_QUOTED_LENGTH:
        cell = cell[: _MAX_QUOTED_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
    return repr(cell)


def format_cell_list(cells: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `cells`, quoted, and the count of the remainder."""
    remainder = f" and {len(cells) - max_count:,} more" if len(cells) > max_count else ""
    return ", ".join(map(quote_cell, cells[:max_count])) + remainder


def is_ambiguous_placeholder(cell: str) -> bool:
    """Return whether `cell` can be either a real id or a missing value."""
    return cell.strip().lower() in AMBIGUOUS_PLACEHOLDERS


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is missing in a column of numbers, times or paths, where NA is not a name."""
    text = cell.strip().lower()
    return text in PLACEHOLDERS or text == "na"


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) is not None


def strip_zero_fraction(cell: str) -> str:
    """Convert "1.0" to "1": pandas saves an integer column that has missing values as floats."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


def infer_decimal_mark(cells: Collection[str], raw_table: RawTable) -> str:
    """Return "." or ",": the decimal mark of `cells`, or of all of `raw_table` if they are ambiguous."""
    marks = _find_decimal_marks(cells)
    # Spreadsheets use the semicolon separator in exactly those locales whose decimal mark is the comma.
    if len(marks) != 1 and raw_table.style.separator == ";":
        if any("," in cell for cell in cells):
            return ","
        if any(map(_AMBIGUOUS_NUMBER.fullmatch, cells)):
            all_cells = (cell for column in raw_table.table.values() for cell in get_distinct_values(column))
            marks = _find_decimal_marks(all_cells)
    return marks.pop() if len(marks) == 1 else "."


def _find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of those `cells` that are unambiguous decimal numbers."""
    matches = filter(None, map(_NUMBER.fullmatch, cells))
    return {match.string[match.start("fraction") - 1] for match in matches if match["fraction"]}


def has_fraction(number: str, decimal_mark: str) -> bool:
    return _parse_float(number, decimal_mark) % 1 > 0


def parse_number(cell: str, decimal_mark: str = ".") -> float | None:
    """Return the value of `cell`, or None if it is missing. Raise ValueError if it is not a finite number."""
    if is_missing_value(cell):
        return None
    value = _parse_float(cell, decimal_mark)
    if not math.isfinite(value):
        raise ValueError("is too large")
    return value


def _parse_float(cell: str, decimal_mark: str) -> float:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if decimal_mark in cell and _AMBIGUOUS_NUMBER.fullmatch(cell):
        return float(cell.replace(",", "."))
    match = _NUMBER.fullmatch(cell)
    if match is None:
        raise ValueError("is not a number")
    integer_digits = re.sub(r"\D", "", match["integer"])
    value = float(f"{match['sign']}{integer_digits}.{match['fraction'] or 0}{match['exponent'] or ''}")
    return value / 100 if match["percent"] else value


def read_numbers(raw_table: RawTable, column: str) -> list[float | None]:
    """Return the number in each cell of `column`, or None for a missing value."""
    decimal_mark = infer_decimal_mark({cell.strip() for cell in raw_table.table[column]}, raw_table)
    return raw_table.parse_column(column, lambda cell: parse_number(cell, decimal_mark))
