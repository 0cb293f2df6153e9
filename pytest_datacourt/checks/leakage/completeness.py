"""Whether the input supports a leakage count.

A count of 0 proves nothing if too many rows lack an id, an image, a time or a position. A positive count
is wrong if an automatic group column holds categories, such as control and treated, instead of ids.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytest_datacourt.checks.capture.model import GapUnit, HoldoutSettings
from pytest_datacourt.checks.leakage.model import IncompleteRoute, Leakage, Route
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.core.partitions import (
    ALL_FOLDS,
    NO_CODE,
    Partition,
    PartitionPair,
    encode_values,
    select_pair_rows,
)
from pytest_datacourt.errors import InputError
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex
from pytest_datacourt.manifest.groups import (
    DICOM_COLUMN,
    format_column_setting,
    format_exclude_groups,
    is_column_listed,
)
from pytest_datacourt.manifest.ids import is_truncated_number
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.table import format_cell_list
from pytest_datacourt.ml.arrays import Mask

# An automatic column with more distinct values is always taken to hold ids.
_MAX_CATEGORY_COUNT = 10
_MAX_CATEGORY_COUNT_WITHOUT_SPLITS = 3
_MIN_ROWS_PER_CATEGORY = 3
# Such as "control" or "left eye". P-017, 104, B and cat.jpg are ids.
_WORDS = re.compile(r"[^\W\d_]{2,}([ _-][^\W\d_]+)*")
# Under a name that does not state that the values are ids, a few labels such as B or 1 are categories too.
_GENERIC_NAMES = frozenset(
    {"case", "group", "groupid", "object", "participant", "patient", "subject", "video"}
)
_SHORT_LABEL = re.compile(r"\D+|\d")
# This also limits the words under a name such as `object_id`, which states that they are ids.
_MAX_SHORT_LABEL_COUNT = 5

# This many rows without a value are accepted in any partition, if they are at most half of it.
_TOLERATED_ROW_COUNT = 5
# Folds are assessed together. A fold with more than this fraction of their rows is also assessed alone.
_LARGE_FOLD_FRACTION = 0.05
_CAPTURE_NOUNS = {Route.TIME: "usable capture time", Route.LOCATION: "usable position"}


class _MissingValues(NamedTuple):
    partition: Partition
    missing_count: int
    row_count: int


def check_ambiguous_columns(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    settings: Settings,
    rule_columns: Collection[str] = (),
) -> None:
    """Raise InputError for a column of category-like values, most of which occur in several partitions.

    Values that stay in one partition give the same result as ids and as categories, so they are accepted.
    A column in `rule_columns` counts as declared.
    """
    for column, values in _iter_category_columns(manifest, settings):
        codes, _ = encode_values(manifest.groups[column])
        crossing_codes = {
            code
            for pair in partition_pairs
            for code in np.unique(codes[pair.evaluated[pair.match_shared_codes(codes)]]).tolist()
        }
        if 2 * len(crossing_codes) > len(values) and not is_column_listed(column, rule_columns):
            raise _build_ambiguity_error(manifest, column, values, settings)


def check_columns_before_splitting(manifest: Manifest, settings: Settings) -> None:
    """Raise InputError if a first split would put each of a few categories in a partition of its own."""
    if len(manifest.split_order) > 1 or manifest.folds is not None:
        return
    for column, values in _iter_category_columns(manifest, settings):
        if len(values) <= _MAX_CATEGORY_COUNT_WITHOUT_SPLITS:
            raise _build_ambiguity_error(manifest, column, values, settings)


def describe_small_columns(manifest: Manifest, leakage: Leakage, settings: Settings) -> Iterator[str]:
    """Yield a note for each automatic column with few values that causes a leak."""
    for column, values in _iter_small_columns(manifest, settings):
        if any(crossing.column == column for crossing in leakage.groups):
            yield (
                f"{column} is an automatic group column with few distinct values ({len(values)}). If these "
                f"are categories or placeholders, set `{format_exclude_groups(column, settings)}`."
            )


def _iter_small_columns(manifest: Manifest, settings: Settings) -> Iterator[tuple[str, frozenset[str]]]:
    """Yield each automatic group column with at most `_MAX_CATEGORY_COUNT` ids, and those ids."""
    for column, ids in manifest.groups.items():
        values = get_distinct_values(ids)
        value_count = len(values) - 1 if "" in values else len(values)
        if value_count <= _MAX_CATEGORY_COUNT and not is_column_listed(column, settings.group):
            yield column, values - {""}


def _iter_category_columns(manifest: Manifest, settings: Settings) -> Iterator[tuple[str, frozenset[str]]]:
    for column, values in _iter_small_columns(manifest, settings):
        if 0 < len(values) <= len(manifest) / _MIN_ROWS_PER_CATEGORY and _resembles_categories(
            column, values
        ):
            yield column, values


def _resembles_categories(column: str, values: Collection[str]) -> bool:
    name = normalize_name(column)
    if column == DICOM_COLUMN or name.endswith("name"):  # the ids in patient_name are words by design
        return False
    if all(map(_WORDS.fullmatch, values)):
        return not name.endswith("id") or len(values) <= _MAX_SHORT_LABEL_COUNT
    return (
        name in _GENERIC_NAMES
        and len(values) <= _MAX_SHORT_LABEL_COUNT
        and all(map(_SHORT_LABEL.fullmatch, values))
    )


def _build_ambiguity_error(
    manifest: Manifest, column: str, values: Collection[str], settings: Settings
) -> InputError:
    values_text = len(values) if settings.redact else format_cell_list(sorted(values))
    return InputError(
        f"column '{column}' is ambiguous: it is named like a group column, but has few distinct values "
        f"({values_text}). If these are categories, set `{format_exclude_groups(column, settings)}`. If "
        f"each must stay in one split, set `{format_column_setting('group', [*settings.group, column])}`.",
        manifest.name,
    )


def find_incomplete_routes(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    inventory: ImageIndex | None,
    settings: Settings,
) -> list[IncompleteRoute]:
    """Return the records for the group columns and, if images were opened, for unreadable images."""
    ids_by_column = {
        column: ids
        for column, ids in manifest.groups.items()
        if not _is_incidental_dicom_column(column, inventory, settings)
    }
    routes = find_incomplete_columns(manifest, ids_by_column, partition_pairs, settings)
    if inventory is None or not inventory.unreadable:
        return routes
    is_readable = np.array(inventory.image_by_row) != NO_IMAGE
    incomplete = _find_incomplete_partitions(partition_pairs, is_readable, settings.preflight.max_unreadable)
    return routes + [
        IncompleteRoute(
            route=Route.COPY,
            partition=missing.partition,
            reason=f"{_describe_missing(missing, 'readable image')}. Restore the files or remove the rows, "
            f"or accept the unchecked rows with "
            f"`preflight: {_format_tolerance('max_unreadable', incomplete)}`",
        )
        for missing in incomplete
    ]


def find_incomplete_columns(
    manifest: Manifest,
    ids_by_column: Mapping[str, Sequence[str]],
    partition_pairs: Sequence[PartitionPair],
    settings: Settings,
) -> list[IncompleteRoute]:
    """Return a record for each column with truncated ids, and each partition with too many missing ids."""
    routes = []
    for column, ids in ids_by_column.items():
        if "" not in get_distinct_values(ids):
            continue
        reason = None if settings.exact_ids else _describe_truncated_ids(manifest, column, settings)
        if reason:
            routes.append(IncompleteRoute(route=Route.GROUP, column=column, reason=reason))
            continue
        codes, _ = encode_values(ids)
        incomplete = _find_incomplete_partitions(
            partition_pairs, codes != NO_CODE, settings.group_audit.max_missing_fraction
        )
        routes += [
            IncompleteRoute(
                route=Route.GROUP,
                column=column,
                partition=missing.partition,
                reason=f"{_describe_missing(missing, f'id in the column {column}')}. "
                + _format_column_fix(manifest, column, incomplete, settings),
            )
            for missing in incomplete
        ]
    return routes


def find_incomplete_captures(
    route: Route, has_value: Mask, partition_pairs: Sequence[PartitionPair], max_missing_fraction: float
) -> list[IncompleteRoute]:
    """Return a record for each partition with too many rows that lack a time or a position."""
    incomplete = _find_incomplete_partitions(partition_pairs, has_value, max_missing_fraction)
    return [
        IncompleteRoute(
            route=route,
            partition=missing.partition,
            reason=f"{_describe_missing(missing, _CAPTURE_NOUNS[route])}. Add the values to the manifest, "
            f"or accept the unchecked rows with "
            f"`holdout: {_format_tolerance('max_missing_fraction', incomplete)}`",
        )
        for missing in incomplete
    ]


def find_incomplete_gaps(
    has_value_by_route: Mapping[Route, Mask],
    partition_pairs: Sequence[PartitionPair],
    holdout: HoldoutSettings,
) -> Iterator[IncompleteRoute]:
    """Yield a record for each gap declared in `holdout` for which too many rows, or all, lack a value.

    `has_value_by_route` has no entry for a route if no row has a value for it.
    """
    for route, unit, max_distance in (
        (Route.TIME, GapUnit.SECONDS, holdout.gap_seconds),
        (Route.LOCATION, GapUnit.METRES, holdout.gap_metres),
    ):
        if max_distance is None:
            continue
        has_value = has_value_by_route.get(route)
        if has_value is not None:
            routes = find_incomplete_captures(route, has_value, partition_pairs, holdout.max_missing_fraction)
            yield from routes
            if routes or select_pair_rows(partition_pairs, has_value):
                continue
        if unit not in holdout.optional_gaps and holdout.max_missing_fraction < 1:
            optional_gaps = ", ".join([*holdout.optional_gaps, unit])
            yield IncompleteRoute(
                route=route,
                reason=f"a gap in {unit} is declared, but no row has a {_CAPTURE_NOUNS[route]}. "
                "Add a column for it, use a profile that reads EXIF, or skip the gap in such runs with "
                f"`holdout: {{optional_gaps: [{optional_gaps}]}}`",
            )


def _find_incomplete_partitions(
    partition_pairs: Sequence[PartitionPair], has_value: Mask, max_missing_fraction: float
) -> list[_MissingValues]:
    def is_incomplete(missing: _MissingValues) -> bool:
        tolerated_count = min(_TOLERATED_ROW_COUNT, missing.row_count / 2) if max_missing_fraction else 0
        return (
            missing.missing_count > tolerated_count
            and missing.missing_count / missing.row_count > max_missing_fraction
        )

    return list(filter(is_incomplete, dict.fromkeys(_count_missing_values(partition_pairs, ~has_value))))


def _count_missing_values(
    partition_pairs: Sequence[PartitionPair], is_missing: Mask
) -> Iterator[_MissingValues]:
    """Yield the counts of each split, of all folds together, and of each large fold that is mostly blank."""
    # The guard has one pair for each fold, because a splitter may choose any training rows.
    fold_pairs = [pair for pair in partition_pairs if pair.compares_folds]
    for pair in partition_pairs:
        if not pair.compares_folds:
            for partition, rows in (
                (pair.partition, pair.evaluated),
                (pair.reference_partition, pair.reference),
            ):
                yield _MissingValues(partition, int(is_missing[rows].sum()), len(rows))

    is_in_fold = np.zeros(len(is_missing), bool)
    for pair in fold_pairs:
        is_in_fold[pair.evaluated] = is_in_fold[pair.reference] = True
    fold_row_count = int(is_in_fold.sum())
    if not fold_row_count:
        return
    yield _MissingValues(ALL_FOLDS, int(is_missing[is_in_fold].sum()), fold_row_count)
    for pair in fold_pairs:
        missing_counts = Counter(pair.get_partitions(pair.evaluated[is_missing[pair.evaluated]]))
        for fold, row_count in pair.count_rows_by_partition().items():
            is_large = row_count > max(_TOLERATED_ROW_COUNT, _LARGE_FOLD_FRACTION * fold_row_count)
            if is_large and 2 * missing_counts[fold] > row_count:
                yield _MissingValues(fold, missing_counts[fold], row_count)


def _describe_missing(missing: _MissingValues, noun: str) -> str:
    return f"{missing.missing_count:,} of {missing.row_count:,} rows in {missing.partition} have no {noun}"


def _format_tolerance(setting: str, incomplete: Sequence[_MissingValues]) -> str:
    """Return the YAML mapping with the smallest whole percentage for `setting` that accepts `incomplete`."""
    percent = max(math.ceil(100 * missing.missing_count / missing.row_count) for missing in incomplete)
    return f"{{{setting}: {percent / 100:g}}}"


def _format_column_fix(
    manifest: Manifest, column: str, incomplete: Sequence[_MissingValues], settings: Settings
) -> str:
    if column == DICOM_COLUMN and not settings.profile.opens_images:
        return "It is read from the images: use a profile that opens them, or remove it from `group`"
    tolerance = _format_tolerance("max_missing_fraction", incomplete)
    fix = f"Fill in the ids, or accept the unchecked rows with `group_audit: {tolerance}`"
    if column not in manifest.groups:
        return fix
    setting = format_exclude_groups(column, settings)
    if is_column_listed(column, settings.group):
        return f"{fix}, or remove the column from `group` and set `{setting}`"
    return f"{fix}, or turn the column off with `{setting}`"


def _describe_truncated_ids(manifest: Manifest, column: str, settings: Settings) -> str | None:
    cells = manifest.table[column]
    truncated_ids = {cell for cell in get_distinct_values(cells) if "+" in cell and is_truncated_number(cell)}
    if not truncated_ids:
        return None
    rows = [row for row, cell in enumerate(cells) if cell in truncated_ids]
    example = (
        "" if settings.redact else f", such as {cells[rows[0]]!r} at {manifest.format_location(rows[0])},"
    )
    return (
        f"ids in the column {column}{example} were damaged by a spreadsheet: scientific notation "
        f"dropped the last digits in {len(rows):,} of {len(cells):,} rows. Export the column again as text, "
        "or set `exact_ids: true` if these are the real ids"
    )


def _is_incidental_dicom_column(column: str, inventory: ImageIndex | None, settings: Settings) -> bool:
    """Return whether `column` comes from a minority of DICOM files among images that cannot have an id."""
    if column != DICOM_COLUMN or inventory is None or is_column_listed(column, settings.group):
        return False
    formats = [inventory.pictures[image].format for image in inventory.image_by_row if image != NO_IMAGE]
    return 2 * formats.count("DICOM") < len(formats)
