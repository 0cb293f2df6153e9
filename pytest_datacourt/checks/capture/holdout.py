"""Holdout claims: the gaps that rules declare, and site or session columns checked against capture bursts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from pytest_datacourt.checks.capture.distances import convert_to_cartesian
from pytest_datacourt.checks.capture.model import (
    METRICS,
    Burst,
    Captures,
    GapUnit,
    Holdout,
    HoldoutSettings,
    Interleaving,
    ValueInterval,
)
from pytest_datacourt.checks.capture.resolve import Times, label_bursts
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import NO_CODE, RowIndices, encode_values
from pytest_datacourt.core.rules import Operator, Rule, Severity
from pytest_datacourt.errors import DatacourtError, suggest_closest_name
from pytest_datacourt.manifest.groups import get_column_ids
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.ml.arrays import Codes, label_connected_components

_GAP_UNIT_BY_METRIC = {metric.name: metric.gap_unit for metric in METRICS}
_SITE_OR_SESSION = re.compile(
    r"(.*[-_ ])?(site|session|location|scene|flight|visit|hospital|clinic|farm)([-_ ]?(id|name|code))?",
    re.IGNORECASE,
)


def apply_rule_gaps(holdout: HoldoutSettings, rules: Sequence[Rule]) -> HoldoutSettings:
    """Widen the gaps of `holdout` to those that `rules` require between all splits.

    Rows that are closer than such a rule allows then count as leaks.
    """
    optional_gaps = set(holdout.optional_gaps)

    def find_widest_gap(unit: GapUnit, configured_gap: float | None) -> float | None:
        gaps = [] if configured_gap is None else [configured_gap]
        is_required = configured_gap is not None
        for rule in rules:
            gap = _get_declared_gap(rule, unit)
            if gap is not None:
                gaps.append(gap)
                is_required |= not rule.if_applicable
        if gaps and not is_required:
            optional_gaps.add(unit)
        return max(gaps, default=None)

    gap_seconds = find_widest_gap(GapUnit.SECONDS, holdout.gap_seconds)
    gap_meters = find_widest_gap(GapUnit.METRES, holdout.gap_metres)
    return replace(
        holdout, gap_seconds=gap_seconds, gap_metres=gap_meters, optional_gaps=tuple(sorted(optional_gaps))
    )


def _get_declared_gap(rule: Rule, unit: GapUnit) -> float | None:
    """Return the largest distance in `unit` that `rule` forbids between all splits, or None."""
    if _GAP_UNIT_BY_METRIC.get(rule.metric) != unit or rule.severity is not Severity.ERROR:
        return None
    if rule.query.splits or not isinstance(rule.value, float):
        return None
    if rule.op is Operator.GREATER_EQUAL:  # a row at exactly this distance satisfies the rule
        return math.nextafter(rule.value, -math.inf)
    return rule.value if rule.op is Operator.GREATER else None


def audit_holdout(
    manifest: Manifest, captures: Captures, columns: Sequence[str], settings: Settings
) -> Holdout | NotAssessed:
    """Find the capture bursts, and those in which the values of a site or session column interleave.

    `columns` are the declared holdout columns. Raise DatacourtError if one is missing from `manifest`.
    """
    declared_columns = tuple(dict.fromkeys(columns))
    _check_columns_exist(manifest, declared_columns)
    if captures.times is None:
        if declared_columns:
            names = ", ".join(declared_columns)
            return NotAssessed(Cause.DATA, f"no row has a capture time to check {names} against")
        return NotAssessed(Cause.KIND, "no row has a capture time")

    times = np.array(captures.times, float)
    burst_by_row = label_bursts(times, settings.holdout.burst_seconds)
    timed_rows = np.flatnonzero(burst_by_row != NO_CODE).tolist()
    undeclared_columns = [
        column
        for column in manifest.table
        if column not in declared_columns and _SITE_OR_SESSION.fullmatch(column)
    ]
    ids_by_column = {
        column: get_column_ids(manifest, column, settings)
        for column in (*declared_columns, *undeclared_columns)
    }
    for column in declared_columns:
        if not any(ids_by_column[column][row] for row in timed_rows):
            return NotAssessed(Cause.DATA, f"no row has both a capture time and a value in {column}")

    def iter_interleavings(checked_columns: Sequence[str]) -> Iterator[Interleaving]:
        site_meters = settings.holdout.site_metres
        for column in checked_columns:
            ids = ids_by_column[column]
            for burst_rows in _find_mixed_bursts(ids, burst_by_row, times):
                for rows in _iter_interleaved_rows(ids, burst_rows, times, captures, site_meters):
                    yield _build_interleaving(manifest, column, ids, rows, times)

    return Holdout(
        timed_rows=len(timed_rows),
        bursts=tuple(
            Burst(rows=tuple(rows.tolist()), start=float(times[rows[0]]), end=float(times[rows[-1]]))
            for rows in _group_burst_rows(burst_by_row, times)
        ),
        columns=declared_columns,
        interleavings=tuple(iter_interleavings(declared_columns)),
        undeclared=tuple(iter_interleavings(undeclared_columns)),
    )


def _check_columns_exist(manifest: Manifest, columns: Sequence[str]) -> None:
    for column in columns:
        if column not in manifest.table:
            hint = suggest_closest_name(column, manifest.table)
            raise DatacourtError(f"{manifest.name} has no column '{column}' to hold out. {hint}")


def _group_burst_rows(burst_by_row: Codes, times: Times) -> list[RowIndices]:
    """Return the rows, in time order, of each burst that has at least two."""
    rows = np.flatnonzero(burst_by_row != NO_CODE)
    rows = rows[np.bincount(burst_by_row[rows])[burst_by_row[rows]] > 1]
    if not rows.size:
        return []
    rows = rows[np.argsort(times[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(burst_by_row[rows])) + 1)


def _find_mixed_bursts(ids: Sequence[str], burst_by_row: Codes, times: Times) -> list[RowIndices]:
    """Return the rows that have an id, for each burst with more than one distinct id."""
    codes, _ = encode_values(ids)
    burst_by_row = np.where(codes == NO_CODE, NO_CODE, burst_by_row)
    is_known = burst_by_row != NO_CODE
    any_code_by_burst = np.zeros(len(burst_by_row), np.intp)
    any_code_by_burst[burst_by_row[is_known]] = codes[is_known]
    mixed_bursts = burst_by_row[is_known & (codes != any_code_by_burst[burst_by_row])]
    return _group_burst_rows(np.where(np.isin(burst_by_row, mixed_bursts), burst_by_row, NO_CODE), times)


def _iter_interleaved_rows(
    ids: Sequence[str], burst_rows: RowIndices, times: Times, captures: Captures, site_meters: float
) -> Iterator[RowIndices]:
    """Yield the rows of each set of ids whose time intervals overlap, by a sweep over the intervals.

    Two ids whose bounding boxes are more than `site_meters` apart do not overlap.
    """
    codes, unique_ids = encode_values([ids[row] for row in burst_rows])
    starts, ends = np.full(len(unique_ids), np.inf), np.full(len(unique_ids), -np.inf)
    np.minimum.at(starts, codes, times[burst_rows])
    np.maximum.at(ends, codes, times[burst_rows])
    points = convert_to_cartesian(
        [captures.positions[row] if captures.positions else None for row in burst_rows]
    )
    box_min, box_max = np.full((2, len(unique_ids), points.shape[1]), np.nan)
    np.fmin.at(box_min, codes, points)
    np.fmax.at(box_max, codes, points)

    edges: list[tuple[int, int]] = []
    active_codes = np.empty(0, np.intp)
    for code in np.lexsort((ends, starts)):
        # The comparison is strict, so that an id may start in the second in which another one ends.
        active_codes = active_codes[ends[active_codes] > starts[code]]
        offsets = np.maximum(box_min[active_codes] - box_max[code], box_min[code] - box_max[active_codes])
        is_far = np.linalg.norm(offsets.clip(min=0), axis=1) > site_meters  # False for an unknown position
        nearby_codes = active_codes[~is_far]
        if nearby_codes.size:
            edges.append((code, nearby_codes[ends[nearby_codes].argmax()]))
        active_codes = np.append(active_codes, code)
    if edges:
        roots = label_connected_components(len(unique_ids), *np.transpose(edges))
        for root in np.flatnonzero(np.bincount(roots) > 1):
            yield burst_rows[roots[codes] == root]


def _build_interleaving(
    manifest: Manifest, column: str, ids: Sequence[str], rows: RowIndices, times: Times
) -> Interleaving:
    rows_by_id = defaultdict(list)
    for row in rows.tolist():
        rows_by_id[ids[row]].append(row)
    intervals = [
        ValueInterval(
            value=value,
            rows=len(id_rows),
            first=float(times[id_rows[0]]),
            last=float(times[id_rows[-1]]),
            splits=_get_splits(manifest, id_rows),
        )
        for value, id_rows in rows_by_id.items()
    ]
    return Interleaving(
        rows=tuple(rows.tolist()),
        column=column,
        start=float(times[rows[0]]),
        end=float(times[rows[-1]]),
        table=tuple(sorted(intervals, key=lambda interval: (interval.first, interval.value))),
    )


def _get_splits(manifest: Manifest, rows: Sequence[int]) -> tuple[str, ...]:
    splits = {manifest.splits[row] for row in rows} if manifest.splits else set()
    return tuple(split for split in manifest.split_order if split in splits)
