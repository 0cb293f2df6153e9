"""Map a table's columns to roles, and its split and fold values to partition names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.names import EVAL_SPELLINGS, get_canonical_split, match_column, normalize_name
from pytest_datacourt.errors import DatacourtError, suggest_closest_name
from pytest_datacourt.manifest.model import TEST, TRAIN, VALIDATION, Columns, ManifestSettings
from pytest_datacourt.manifest.table import (
    RawTable,
    format_cell_list,
    is_missing_value,
    quote_cell,
    replace_values,
    strip_zero_fraction,
)

EVAL = "eval"

# The names in these tables are normalized, so "filename" also matches "file_name" and "File Name".
_DEFAULT_NAMES_BY_ROLE = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "file", "imagefile", "image", "img"),
        *("filename", "fname", "imagefilename", "imagename", "imgname"),
    ),
    "id": ("imageid", "imgid"),
    "label": ("label", "labels", "class", "classes", "target", "category"),
    "split": ("split", "set", "subset", "partition", "datasplit"),
    "fold": ("fold", "kfold", "cvfold", "foldid"),
    "time": ("timestamp", "datetime", "capturedat", "capturetime", "takenat", "datetimeoriginal"),
    "latitude": ("latitude", "lat", "gpslatitude", "gpslat"),
    "longitude": ("longitude", "lon", "lng", "gpslongitude", "gpslon"),
    "frame": ("src", "sourceframe", "sourceimage"),
    "mask": ("mask", "maskpath", "maskfile", "maskfilename"),
    "source": ("source",),
    "licence": ("licence", "license"),
    "annotator": ("annotator", "annotatorid", "labeller", "labeler"),
    "annotation_version": ("annotationversion", "labelversion"),
}
# Tried in order if no column has a default name.
_FALLBACK_NAMES_BY_ROLE = {
    "path": ("imageid", "imgid", "imageurl", "url", "id"),
    "label": ("classname", "labelname", "categoryname", "classid", "labelid", "categoryid"),
    "time": ("time", "capturedate", "date"),
    "longitude": ("long",),
    "frame": ("frame", "frameid"),
}
_BOX_ANCHOR_NAMES = (
    *(("x", "y"), ("xmin", "ymin"), ("left", "top")),
    *(("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery")),
)
_BOX_NAMES = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
    *((*anchor, *size) for anchor in _BOX_ANCHOR_NAMES for size in (("w", "h"), ("width", "height"))),
)
_ALL_DEFAULT_NAMES = frozenset(name for names in _DEFAULT_NAMES_BY_ROLE.values() for name in names)
_SPLIT_COLUMN_WORDS = frozenset({"phase", "stage", "usage", "split", "set", "subset", "partition"})
_HOLDOUT_NAME = re.compile(r"h[eo]ldout|calibration|unseen|minival")
_MAX_EXAMPLE_SPLITS = 5


class ParsedSplits(Struct, frozen=True):
    by_row: Sequence[str] | None = None
    order: tuple[str, ...] = ()  # the splits that have rows, earliest first
    notes: tuple[str, ...] = ()


def split_words(name: str) -> list[str]:
    """Return the ASCII words of a snake_case, camelCase or similar `name`, without its digits."""
    return re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)


def filter_columns(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the `columns` that match any of `names`, ignoring case, spaces, `_` and `-`."""
    keys = set(map(normalize_name, names))
    return [column for column in columns if normalize_name(column) in keys]


def score_header(cells: Sequence[str], declared_path_column: str | None) -> int:
    """Return how many of `cells` are known column names, or 0 if none can name the path column."""
    keys = set(map(normalize_name, cells))
    path_keys = {*_DEFAULT_NAMES_BY_ROLE["path"], *_FALLBACK_NAMES_BY_ROLE["path"]}
    if declared_path_column:
        path_keys.add(normalize_name(declared_path_column))
    if keys.isdisjoint(path_keys):
        return 0
    return len(keys & (path_keys | _ALL_DEFAULT_NAMES))


def require_column(raw_table: RawTable, name: str, setting: str) -> str:
    """Return the column that matches `name`, or raise an InputError that names the `setting`."""
    column = match_column(name, raw_table.table)
    if column is None:
        hint = suggest_closest_name(name, filter_columns(raw_table.table, [name]) or raw_table.table)
        raise raw_table.build_error(f"has no column '{name}', which is declared as {setting}. {hint}")
    return column


def find_column(raw_table: RawTable, role: str, settings: ManifestSettings) -> str | None:
    """Return the column for `role`, a field name of `Columns`, regardless of the other roles."""
    if declared_name := getattr(settings.columns, role):
        return require_column(raw_table, declared_name, f"columns.{role}")
    return _find_default_column(raw_table, role, raw_table.table)


def find_path_column(raw_table: RawTable, settings: ManifestSettings) -> str:
    """Return the path column, or raise InputError if there is none."""
    if column := find_column(raw_table, "path", settings):
        return column
    raise raw_table.build_error(
        f"has no image column among {format_cell_list(list(raw_table.table))}. "
        "Name one 'path', or declare it in the settings: columns: {path: NAME}"
    )


def assign_column_roles(raw_table: RawTable, settings: ManifestSettings, path_column: str) -> Columns:
    """Assign the declared roles first, and then the others by default name among the remaining columns."""
    column_by_role: dict[str, str | None] = {
        role: require_column(raw_table, name, f"columns.{role}")
        for role, name in asdict(settings.columns).items()
        if name and isinstance(name, str)
    }
    column_by_role["path"] = path_column
    box_columns = tuple(require_column(raw_table, name, "columns.box") for name in settings.columns.box)
    box_columns = box_columns or _find_box_columns(raw_table.table)
    assigned_columns = {*column_by_role.values(), *box_columns}
    candidates = [column for column in raw_table.table if column not in assigned_columns]
    for role in _DEFAULT_NAMES_BY_ROLE:
        if role not in column_by_role:
            is_disabled = getattr(settings.columns, role) == ""
            column_by_role[role] = None if is_disabled else _find_default_column(raw_table, role, candidates)
    if not column_by_role["split"] and settings.columns.split is None:
        unassigned_columns = [column for column in candidates if column not in column_by_role.values()]
        column_by_role["split"] = _find_split_column_by_values(raw_table, unassigned_columns)
    # Unless masks are to be checked, a column named "mask" is as likely to be a class.
    if not settings.mask_values and not settings.columns.mask:
        column_by_role["mask"] = None
    if settings.mask_values and not column_by_role["mask"]:
        raise raw_table.build_error(
            "has no mask column, which mask_values needs. Declare it in the settings: columns: {mask: NAME}"
        )
    return msgspec.convert({**column_by_role, "box": box_columns}, Columns)


def get_assigned_columns(columns: Columns) -> set[str]:
    return {name for name in asdict(columns).values() if isinstance(name, str)} | set(columns.box)


def _find_default_column(raw_table: RawTable, role: str, candidates: Collection[str]) -> str | None:
    matches = filter_columns(candidates, _DEFAULT_NAMES_BY_ROLE[role])
    for name in _FALLBACK_NAMES_BY_ROLE.get(role, ()):
        matches = matches or filter_columns(candidates, [name])
    if len(matches) > 1:
        raise raw_table.build_error(
            f"columns {' and '.join(map(repr, matches))} could each be the {role} column. "
            f"Choose in the settings: columns: {{{role}: {matches[0]}}}"
        )
    return matches[0] if matches else None


def _find_box_columns(columns: Collection[str]) -> tuple[str, ...]:
    column_by_key = {normalize_name(column): column for column in columns}
    conventions = [
        [prefix + name for name in names] for prefix in ("bbox", "box", "") for names in _BOX_NAMES
    ]
    for keys in [*conventions, ["bbox"]]:
        if all(key in column_by_key for key in keys):
            return tuple(column_by_key[key] for key in keys)
    return ()


def _find_split_column_by_values(raw_table: RawTable, columns: Sequence[str]) -> str | None:
    """Return the only one of `columns` that contains `train` and other split names, as `phase` may."""
    matches = [column for column in columns if _contains_split_names(column, raw_table.table[column])]
    return matches[0] if len(matches) == 1 else None


def _contains_split_names(column: str, cells: Sequence[str]) -> bool:
    has_split_word = any(word.lower() in _SPLIT_COLUMN_WORDS for word in split_words(column))
    first_value = next(filter(None, cells), "")
    if not has_split_word and not _is_split_name(first_value):
        return False
    values = {cell for cell in set(cells) if cell.strip()}
    splits = {get_canonical_split(value) or value for value in values}
    return TRAIN in splits and len(splits) > 1 and (has_split_word or all(map(_is_split_name, values)))


def derive_columns(raw_table: RawTable, locations: Sequence[str], patterns: Mapping[str, str]) -> RawTable:
    """Add a column for each of `patterns`: the regular expression's first group in each row's location."""
    for column, pattern in patterns.items():
        if filter_columns(raw_table.table, [column]):
            raw_table = raw_table.with_note(
                f"{quote_cell(column)} is not derived: the manifest has that column."
            )
            continue
        matches = map(_compile_derive_pattern(column, pattern).search, locations)
        cells = [(match[1] or "") if match else "" for match in matches]
        match_count = len(cells) - cells.count("")
        if not match_count:
            raise raw_table.build_error(
                f"derive.{column} matches no path. The first is {quote_cell(locations[0])}."
            )
        note = f"{quote_cell(column)} was inferred from the paths of {match_count:,} of {len(cells):,} rows."
        raw_table = raw_table.with_columns({column: cells}).with_note(note)
    return raw_table


def _compile_derive_pattern(column: str, pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise DatacourtError(f"derive.{column} is not a regular expression: {error}") from error
    if not compiled.groups:
        raise DatacourtError(f"derive.{column} needs (parentheses) around the part of the path to keep")
    return compiled


def match_split(text: str, declared_splits: Sequence[str] = ()) -> str | None:
    """Return the standard or declared split of which the whole `text` is a spelling, or None."""
    key = normalize_name(text)
    return get_canonical_split(text) or next(
        (name for name in declared_splits if normalize_name(name) == key), None
    )


def find_mentioned_splits(name: str, declared_splits: Sequence[str]) -> set[str]:
    """Return every split that the file or directory `name` mentions."""
    if split := match_split(name, declared_splits):
        return {split}
    words = split_words(name)
    splits = set(filter(None, (match_split(word, declared_splits) for word in words)))
    if splits <= {TRAIN} and any(map(_is_eval_name, words)):
        return splits | {match_split(EVAL, declared_splits) or EVAL}
    return splits


def infer_split(name: str, declared_splits: Sequence[str]) -> str | None:
    """Return the split of a `name` that mentions exactly one, as instances_val2017 does, or None."""
    splits = find_mentioned_splits(name, declared_splits)
    if splits == {TRAIN} and _HOLDOUT_NAME.search(normalize_name(name)):
        return None  # merged into train, train_holdout would be compared with nothing
    return splits.pop() if len(splits) == 1 else None


def has_split_name(name: str, declared_splits: Sequence[str]) -> bool:
    """Return whether `name` mentions a standard split, a declared split or a holdout set."""
    return bool(find_mentioned_splits(name, declared_splits) or _HOLDOUT_NAME.search(normalize_name(name)))


def _is_split_name(name: str) -> bool:
    return get_canonical_split(name) is not None or _is_eval_name(name)


def _is_eval_name(name: str) -> bool:
    return normalize_name(name) in EVAL_SPELLINGS


def read_splits(raw_table: RawTable, column: str | None, declared_splits: Sequence[str]) -> ParsedSplits:
    """Return each row's canonical split name. Raise InputError for a split that is not declared."""
    if column is None:
        return ParsedSplits()
    cells = raw_table.table[column]
    split_by_cell, order = _map_split_names(get_distinct_values(cells), declared_splits)
    present_splits = set(split_by_cell.values())
    nonempty_order = tuple(split for split in order if split in present_splits)
    if unknown_splits := present_splits - {"", *order}:
        row = next(row for row, cell in enumerate(cells) if split_by_cell[cell] in unknown_splits)
        example = ", ".join([*nonempty_order, *map(quote_cell, sorted(unknown_splits)[:_MAX_EXAMPLE_SPLITS])])
        raise raw_table.build_error(
            f"{column} {quote_cell(cells[row])} is not one of {', '.join(order)}. Correct it, or declare "
            f"every split in the settings, earliest first: splits: [{example}]",
            row,
        )
    splits = replace_values(cells, split_by_cell)
    notes = []
    if declared_splits:
        notes += [f"The declared split '{name}' has no rows." for name in order if name not in present_splits]
    if "" in present_splits:
        notes.append(
            f"Rows with a blank {column} are in no split, so they cannot count as leaks: "
            f"{splits.count(''):,} of {len(splits):,}."
        )
    return ParsedSplits(splits, nonempty_order, tuple(notes))


def _map_split_names(
    cells: Collection[str], declared_splits: Sequence[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the canonical name of each of `cells`, and the valid splits, earliest first."""
    declared_order = tuple(dict.fromkeys(match_split(name) or name for name in declared_splits))
    default_order: tuple[str, ...] = (TRAIN, VALIDATION, TEST)
    split_by_cell = {cell: match_split(cell, declared_splits) or cell.strip() for cell in cells}
    eval_cells = [cell for cell in cells if _is_eval_name(cell) and not match_split(cell, declared_splits)]
    if eval_cells and TEST in split_by_cell.values():
        # Merged into an existing test split, eval would not be compared with it.
        split_by_cell |= dict.fromkeys(eval_cells, EVAL)
        default_order = (TRAIN, VALIDATION, EVAL, TEST)
    else:
        split_by_cell |= dict.fromkeys(eval_cells, TEST)
    return split_by_cell, declared_order or default_order


def read_folds(raw_table: RawTable, column: str | None) -> Sequence[str] | None:
    """Return each row's fold name, or "" for a row whose fold is missing or -1."""
    return None if column is None else raw_table.parse_column(column, _parse_fold)


def _parse_fold(cell: str) -> str:
    fold = strip_zero_fraction(cell)
    return "" if fold == "-1" or is_missing_value(fold) else fold
