"""Infer the task, and parse each row's labels or regression target."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.manifest.model import AnnotationIssue, AnnotationIssueType, Task
from pytest_datacourt.manifest.table import (
    RawTable,
    format_cell_list,
    has_fraction,
    infer_decimal_mark,
    is_missing_value,
    is_number,
    quote_cell,
    read_numbers,
    replace_values,
    strip_zero_fraction,
)

_TRUE_VALUES = frozenset({"1", "1.0", "true"})
_INDICATOR_VALUES = _TRUE_VALUES | {"0", "0.0", "false", ""}
_HTML_ENTITY = re.compile(r"&#?\w+;")
_INTEGER_LIST = re.compile(r"\d+(,\d+){2,}")
# The "separator" of cells that are Python or JSON lists, such as ['a', "b"].
_LIST_LITERAL = "["
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"][^,]*)""")


class ParsedLabels(Struct, frozen=True, kw_only=True):
    """The fields that have a counterpart in `Manifest` mean the same as there."""

    task: Task
    labels: Sequence[str] | None = None
    classes: Sequence[tuple[str, ...]] | None = None
    targets: Sequence[float | None] | None = None
    one_hot_columns: tuple[str, ...] = ()
    issues: tuple[AnnotationIssue, ...] = ()
    notes: tuple[str, ...] = ()


def read_labels(
    raw_table: RawTable, column: str | None, unused_columns: Collection[str], declared_task: Task | None
) -> ParsedLabels:
    """Parse the label `column` or, if it is None, the 0/1 columns among `unused_columns`."""
    if declared_task is Task.UNLABELLED:
        return ParsedLabels(task=declared_task)
    if column is None:
        return _read_one_hot_labels(raw_table, unused_columns, declared_task)
    task = declared_task or raw_table.task
    cells = raw_table.table[column]
    unique_cells = get_distinct_values(cells)
    values = {cell.strip() for cell in unique_cells} - {""}
    if not values:
        return ParsedLabels(
            task=Task.UNLABELLED, notes=(f"Column {quote_cell(column)} is blank on every row.",)
        )
    if task is Task.REGRESSION or (task is None and _is_regression_target(raw_table, column, values)):
        return ParsedLabels(task=Task.REGRESSION, targets=read_numbers(raw_table, column))

    # A reader that sets the task has joined each row's classes with "|".
    separator = "|" if raw_table.task else _infer_class_separator(column, values, task)
    names_by_cell = {cell: _split_class_names(cell, separator) for cell in unique_cells}
    is_numeric = all(is_number(value) or is_missing_value(value) for value in values)
    classes_by_cell = {
        cell: tuple(sorted({_normalize_class_name(name, is_numeric=is_numeric) for name in names} - {""}))
        for cell, names in names_by_cell.items()
    }
    if task is None:
        task = Task.MULTILABEL if max(map(len, classes_by_cell.values())) > 1 else Task.CLASSIFICATION
    return ParsedLabels(
        task=task,
        labels=replace_values(cells, {cell: "|".join(names) for cell, names in classes_by_cell.items()}),
        classes=None if task is Task.CLASSIFICATION else [classes_by_cell[cell] for cell in cells],
        issues=_find_spelling_issues(raw_table, cells, names_by_cell),
    )


def _normalize_class_name(name: str, *, is_numeric: bool) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    return strip_zero_fraction(name) if is_numeric else name


def _is_regression_target(raw_table: RawTable, column: str, values: Collection[str]) -> bool:
    """Return whether the majority of `values` are numbers, and one has a fractional part.

    The other values are then typing errors, which parsing the column reports.
    """
    values = {value for value in values if not is_missing_value(value)}
    numbers = set(filter(is_number, values))
    if len(numbers) <= len(values) / 2 or any(map(_INTEGER_LIST.fullmatch, values)):
        return False
    numbers_with_comma = [number for number in numbers if "," in number]
    if numbers_with_comma and _is_joining_labels(",", values):
        example = min(numbers_with_comma)
        raise raw_table.build_error(
            f"{column} {quote_cell(example)} could be a decimal or two classes. "
            "Say which in the settings: task: regression, or task: multilabel",
            [cell.strip() for cell in raw_table.table[column]].index(example),
        )
    decimal_mark = infer_decimal_mark(numbers, raw_table)
    return any(has_fraction(number, decimal_mark) for number in numbers)


def _infer_class_separator(column: str, values: Collection[str], task: Task | None) -> str | None:
    """Return the separator between the classes of one cell, or None if each cell is one class."""
    if task is Task.CLASSIFICATION:
        return None
    if all(value.startswith("[") and value.endswith("]") for value in values):
        return _LIST_LITERAL
    has_plural_name = normalize_name(column) in ("labels", "classes")
    for separator in "|;, ":
        if not any(separator in _HTML_ENTITY.sub("", value) for value in values):
            continue
        if task or separator in "|;":
            return separator
        # Commas and spaces also occur inside class names, so they need more evidence.
        if (separator == "," or has_plural_name) and _is_joining_labels(separator, values):
            return separator
    return None


def _is_joining_labels(separator: str, values: Collection[str]) -> bool:
    """Return whether the majority of `values` that have `separator` split into parts that are `values`."""
    split_values = [value.split(separator) for value in values if separator in value]
    joined_count = sum(all(part.strip() in values for part in parts) for parts in split_values)
    return joined_count > len(split_values) / 2


def _split_class_names(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell]
    if separator == _LIST_LITERAL:
        return ["".join(groups) for groups in _LIST_ITEM.findall(cell.strip()[1:-1])]
    return [name.strip() for name in cell.split(separator)]


def _find_spelling_issues(
    raw_table: RawTable, cells: Sequence[str], names_by_cell: Mapping[str, Sequence[str]]
) -> tuple[AnnotationIssue, ...]:
    """Return an issue for each set of class names that differ only in case, spaces or a final period.

    Its rows are those that do not use the most frequent spelling.
    """
    spellings_by_key = defaultdict(set)
    for names in names_by_cell.values():
        for name in names:
            key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
            spellings_by_key[key].add(name)
    variant_sets = [sorted(names) for key, names in spellings_by_key.items() if key and len(names) > 1]
    if not variant_sets:
        return ()
    rows_by_name = defaultdict(list)
    for row, cell in enumerate(cells):
        for name in names_by_cell[cell]:
            rows_by_name[name].append(row)
    issues = []
    for names in sorted(variant_sets):
        majority_name = max(names, key=lambda name: (len(rows_by_name[name]), name == name.strip()))
        rows = sorted({row for name in names if name != majority_name for row in rows_by_name[name]})
        issues.append(
            raw_table.build_annotation_issue(
                AnnotationIssueType.LABEL_SPELLING, format_cell_list(names), rows
            )
        )
    return tuple(issues)


def decode_one_hot(raw_table: RawTable, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Return, for each row, the sorted names of the `columns` in which it has a 1."""
    names = sorted(columns)
    rows = zip(*(raw_table.parse_column(name, _parse_indicator) for name in names), strict=True)
    return [tuple(name for name, is_set in zip(names, row, strict=True) if is_set) for row in rows]


def _parse_indicator(cell: str) -> bool:
    if cell.lower() not in _INDICATOR_VALUES:
        raise ValueError("is neither 0 nor 1")
    return cell.lower() in _TRUE_VALUES


def _is_indicator_column(cells: Sequence[str]) -> bool:
    return any(cells) and all(
        cell.strip().lower() in _INDICATOR_VALUES for cell in get_distinct_values(cells)
    )


def _read_one_hot_labels(
    raw_table: RawTable, unused_columns: Collection[str], declared_task: Task | None
) -> ParsedLabels:
    columns = tuple(column for column in unused_columns if _is_indicator_column(raw_table.table[column]))
    if len(columns) > 1 and declared_task is not Task.REGRESSION:
        classes = decode_one_hot(raw_table, columns)
        class_counts = set(map(len, classes))
        # Beside other unused columns, 0/1 columns that are not one-hot are more likely flags than classes.
        if declared_task or class_counts == {1} or len(columns) == len(unused_columns):
            task = Task.MULTILABEL if max(class_counts) > 1 else (declared_task or Task.CLASSIFICATION)
            return ParsedLabels(
                task=task,
                labels=["|".join(names) for names in classes],
                classes=None if task is Task.CLASSIFICATION else classes,
                one_hot_columns=columns,
                notes=(f"Labels are read from the 0/1 columns {format_cell_list(sorted(columns))}.",),
            )
    if declared_task:
        raise raw_table.build_error(
            f"has no label column, which task: {declared_task} needs. "
            "Declare it in the settings: columns: {label: NAME}"
        )
    return ParsedLabels(task=Task.UNLABELLED)
