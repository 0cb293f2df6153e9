"""Parse capture times, in the formats of people, cameras and spreadsheets, as Unix times in seconds."""

import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from pytest_datacourt.manifest.columns import filter_columns
from pytest_datacourt.manifest.model import DateOrder, ManifestSettings
from pytest_datacourt.manifest.table import RawTable, is_missing_value, quote_cell

_SECONDS_PER_DAY = 86_400
_MONTH_COUNT = 12
_CENTURY_PIVOT_YEAR = 70  # a two-digit year below this is in the 2000s
_DEFAULT_DATE = "1970-01-02"  # for times of day with no date column

# Seconds since 1970 have 9 or 10 digits. Milliseconds, microseconds and nanoseconds each add 3.
_UNIX_TIME = re.compile(r"[1-9]\d{8,9}(?:\d{3}){0,3}(?:[.,]\d+)?", re.ASCII)
_MIN_UNIX_SECONDS_DIGITS = 9
# A spreadsheet's serial date counts days from 1900. Those from 30000 to 59999 are the years 1982 to 2064.
_SERIAL_DAY = re.compile(r"[345]\d{4}\b")
_SERIAL_TIMESTAMP = re.compile(r"[345]\d{4}[.,]\d{5,}", re.ASCII)
_SERIAL_DAY_OF_UNIX_EPOCH = 25_569
_PLAIN_NUMBER = re.compile(r"\d{1,8}(?:[.,]\d+)?", re.ASCII)
_COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d")
_YEAR_FIRST_DATE = re.compile(r"(\d{4})([-/.:_])(\d{1,2})\2(\d{1,2})(?!\d)", re.ASCII)
_YEAR_LAST_DATE = re.compile(
    r"(?P<first>\d{1,2})(?P<separator>[-/.])(?P<second>\d{1,2})(?P=separator)(\d{4}|\d{2})(?!\d)", re.ASCII
)
# File names cannot have colons: 20240131_120500 or 2024-01-31 12.05.00.
_FILE_NAME_TIMESTAMP = re.compile(
    r"(\d{4})[-_.]?(\d\d)[-_.]?(\d\d)(?: at |[-_ T]?)(\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?:[-_.]?(\d{3,6}))?",
    re.ASCII,
)
_TIME_OF_DAY_FRAGMENT = re.compile(r"\d:\d\d|\d ?[ap]\.?m\b|\dT\d{4}", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?", re.IGNORECASE)


class ParsedTimes(Struct, frozen=True):
    by_row: Sequence[float | None] | None = None  # None if the column has no time of day
    notes: tuple[str, ...] = ()


def read_times(raw_table: RawTable, column: str | None, settings: ManifestSettings) -> ParsedTimes:
    """Parse `column` as timestamps, times of day or numbers. A time with no time zone is in UTC."""
    if column is None:
        return ParsedTimes()
    values = _collect_values(raw_table.table[column])
    if values and all(map(_TIME_OF_DAY.fullmatch, values)):
        return _read_times_of_day(raw_table, column, settings.date_order)
    if values and all(map(_PLAIN_NUMBER.fullmatch, values)):
        return _read_plain_numbers(raw_table, column, values, is_declared=bool(settings.columns.time))
    return _read_timestamps(raw_table, column, settings.date_order)


def _collect_values(cells: Sequence[str]) -> set[str]:
    return {cell.strip() for cell in set(cells) if not is_missing_value(cell)}


def _read_times_of_day(raw_table: RawTable, column: str, date_order: DateOrder | None) -> ParsedTimes:
    """Combine each time of day in `column` with the row's cell of a date column, if there is one."""
    cells = raw_table.table[column]
    if date_columns := filter_columns(raw_table.table, ("date", "capture_date")):
        dates, date_source = raw_table.table[date_columns[0]], f"taken from {quote_cell(date_columns[0])}"
    else:
        dates, date_source = [_DEFAULT_DATE] * len(cells), "taken to be the same on every row"
    timestamps = list(map(_join_date_and_time, dates, cells))
    times = _read_timestamps(raw_table.with_columns({column: timestamps}), column, date_order)
    note = f"Column {quote_cell(column)} has no dates: the day is {date_source}."
    return ParsedTimes(times.by_row, (note, *times.notes))


def _join_date_and_time(date: str, time_of_day: str) -> str:
    if is_missing_value(date) or is_missing_value(time_of_day):
        return ""
    date_without_midnight = re.sub(r"[ T]00:00:00$", "", date.strip())
    return f"{date_without_midnight} {time_of_day.strip()}"


def _read_plain_numbers(
    raw_table: RawTable, column: str, values: Collection[str], *, is_declared: bool
) -> ParsedTimes:
    """Parse numbers as serial dates or, if the column `is_declared` in the settings, as seconds."""
    if any(map(_SERIAL_TIMESTAMP.fullmatch, values)) and all(map(_SERIAL_DAY.match, values)):
        times = raw_table.parse_column(column, _parse_serial_date)
        return ParsedTimes(times, (f"Column {quote_cell(column)} is read as a spreadsheet's day numbers.",))
    if all(map(_COMPACT_DATE.fullmatch, values)):
        return _skip_date_only_column(column)
    if is_declared:
        times = raw_table.parse_column(column, _parse_plain_number)
        return ParsedTimes(times, (f"Column {quote_cell(column)} is read as seconds.",))
    note = (
        f"Column {quote_cell(column)} holds plain numbers, so it links no rows. If they are seconds, "
        f"declare it in the settings: columns: {{time: {column}}}"
    )
    return ParsedTimes(None, (note,))


def _parse_plain_number(cell: str) -> float | None:
    return None if is_missing_value(cell) else float(cell.replace(",", "."))


def _parse_serial_date(cell: str) -> float | None:
    """Return the Unix time of a spreadsheet's serial date, rounded to milliseconds."""
    days = _parse_plain_number(cell)
    return None if days is None else round((days - _SERIAL_DAY_OF_UNIX_EPOCH) * _SECONDS_PER_DAY, 3)


def _skip_date_only_column(column: str) -> ParsedTimes:
    return ParsedTimes(None, (f"Column {quote_cell(column)} gives no time of day, so it links no rows.",))


def _read_timestamps(raw_table: RawTable, column: str, declared_order: DateOrder | None) -> ParsedTimes:
    values = _collect_values(raw_table.table[column])
    timestamps = set(filter(_has_time_of_day, values))
    if not timestamps:
        return _skip_date_only_column(column)
    date_order = declared_order or _infer_date_order(raw_table, column, values, timestamps)
    times = raw_table.parse_column(column, lambda cell: _parse_timestamp(cell, date_order))
    # Spreadsheets and pandas pad a date with midnight.
    if all(time is None or time % _SECONDS_PER_DAY == 0 for time in times):
        return _skip_date_only_column(column)
    if missing_count := times.count(None):
        note = f"No time of day in {column}: {missing_count:,} of {len(times):,} rows."
        return ParsedTimes(times, (note,))
    return ParsedTimes(times)


def _has_time_of_day(cell: str) -> bool:
    if date := _YEAR_FIRST_DATE.match(cell):  # skipped, since EXIF dates have colons too
        return bool(_TIME_OF_DAY_FRAGMENT.search(cell, date.end()) or _FILE_NAME_TIMESTAMP.fullmatch(cell))
    return bool(
        _TIME_OF_DAY_FRAGMENT.search(cell)
        or _FILE_NAME_TIMESTAMP.fullmatch(cell)
        or _UNIX_TIME.fullmatch(cell)
    )


def _infer_date_order(
    raw_table: RawTable, column: str, values: Collection[str], timestamps: Collection[str]
) -> DateOrder:
    """Infer from `values` whether the day or the month comes first in a date such as 01/02/2024.

    Raise InputError if they are ambiguous and the order affects the intervals between `timestamps`,
    which are the `values` that have a time of day.
    """
    dates = list(filter(None, map(_YEAR_LAST_DATE.match, values)))
    if any(int(date["first"]) > _MONTH_COUNT or date["separator"] == "." for date in dates):
        return DateOrder.DAY_FIRST
    if any(int(date["second"]) > _MONTH_COUNT for date in dates):
        return DateOrder.MONTH_FIRST
    ambiguous_timestamps = [
        date.string
        for date in dates
        if date.string in timestamps and int(date["first"]) != int(date["second"])
    ]
    days = {date[0] if date else None for date in map(_YEAR_LAST_DATE.match, timestamps)}
    if ambiguous_timestamps and len(days) > 1:  # within one day, both orders give the same intervals
        example = min(ambiguous_timestamps)
        raise raw_table.build_error(
            f"{column} {quote_cell(example)} could have its day or its month first. Write dates as "
            "2024-01-31, or say which in the settings: date_order: day-first, or date_order: month-first",
            [cell.strip() for cell in raw_table.table[column]].index(example),
        )
    return DateOrder.MONTH_FIRST


def _parse_timestamp(cell: str, date_order: DateOrder) -> float | None:
    """Return the Unix time of `cell`, or None if it is missing or has no time of day."""
    if is_missing_value(cell) or cell.startswith("0000"):  # a camera whose clock was never set
        return None
    if _UNIX_TIME.fullmatch(cell) and not _FILE_NAME_TIMESTAMP.fullmatch(cell):
        digit_count = len(re.split("[.,]", cell)[0])
        units_per_second = 1000.0 ** ((digit_count - _MIN_UNIX_SECONDS_DIGITS) // 3)
        return float(cell.replace(",", ".")) / units_per_second
    try:
        parsed = _parse_datetime(_convert_date_to_iso(cell, date_order))
        seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except (ValueError, ArithmeticError) as error:
        raise ValueError("is not a date and time. Write it as 2024-01-31 12:05:00") from error
    return seconds if _has_time_of_day(cell) else None


def _convert_date_to_iso(cell: str, date_order: DateOrder) -> str:
    """Return `cell` with its leading numeric date, if it has one, rewritten as YYYY-MM-DD."""
    if timestamp := _FILE_NAME_TIMESTAMP.fullmatch(cell):
        return "{}-{}-{} {}:{}:{}.{}".format(*timestamp.groups("0"))
    if date := _YEAR_FIRST_DATE.match(cell):
        year, _, month, day = date.groups()
    elif date := _YEAR_LAST_DATE.match(cell):
        first, _, second, year = date.groups()
        day, month = (first, second) if date_order is DateOrder.DAY_FIRST else (second, first)
    else:
        return cell
    if len(year) == 2:
        year = f"20{year}" if int(year) < _CENTURY_PIVOT_YEAR else f"19{year}"
    return f"{year}-{month:0>2}-{day:0>2}{cell[date.end() :]}"


def _parse_datetime(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

    # dateutil would swap the day and the month of an invalid date, so the date is validated first.
    if date := _YEAR_FIRST_DATE.match(text):
        datetime.fromisoformat(date[0])
    # A time zone abbreviation is read as UTC: dateutil would resolve it differently on each machine.
    return parser.parse(text, default=datetime(1970, 1, 1), tzinfos=lambda _name, offset: offset or 0)
