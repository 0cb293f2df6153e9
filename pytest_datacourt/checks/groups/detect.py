"""Runs the checks of each group column, and summarizes its group sizes and target variances."""

from collections.abc import Sequence

import numpy as np

from pytest_datacourt.checks.capture.model import Captures
from pytest_datacourt.checks.capture.resolve import label_bursts
from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.groups import consistency, ids
from pytest_datacourt.checks.groups.consistency import Targets
from pytest_datacourt.checks.groups.ids import IdColumn
from pytest_datacourt.checks.groups.model import (
    MAX_EXAMPLES,
    GroupCheckResult,
    GroupColumn,
    GroupFinding,
    GroupSettings,
    GroupSize,
    TargetSummary,
)
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import NO_CODE, RowIndices, encode_folds, encode_values
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.ml.arrays import group_indices_by_code

VERSION = "groups-v1"


def audit_groups(
    manifest: Manifest,
    captures: Captures,
    duplicate_clusters: Sequence[DuplicateCluster],
    scene_pairs: RowIndices | None,
    settings: GroupSettings,
) -> GroupCheckResult | NotAssessed:
    """Check and summarize every group column.

    `scene_pairs` has shape (pair_count, 2), and holds rows that very probably show one object or scene.
    It is None if the images were not compared.
    """
    if not manifest.groups:
        return NotAssessed(Cause.KIND, "the manifest has no group column")
    columns = [ids.encode_id_column(name, values, settings) for name, values in manifest.groups.items()]
    targets = None if manifest.targets is None else np.array(manifest.targets, float)

    def run_checks(column: IdColumn) -> list[GroupFinding | None]:
        return [
            ids.check_missing_ids(column, manifest),
            ids.check_placeholder_ids(column),
            ids.check_id_variants(column, manifest, settings),
            ids.check_unique_ids(column, settings),
            ids.check_frame_equivalence(column, manifest, settings),
            ids.check_prefix_equivalence(column, manifest, settings),
            consistency.check_boxes_in_one_frame(column, manifest, settings),
            consistency.check_stationary_boxes(column, manifest, captures, settings),
            consistency.check_duplicates_across_ids(column, manifest, duplicate_clusters),
            consistency.check_scenes_across_ids(column, manifest, duplicate_clusters, scene_pairs),
            consistency.check_simultaneous_captures(column, manifest, captures, settings),
            consistency.check_label_conflicts(column, manifest, settings),
            consistency.check_target_conflicts(column, targets, settings),
        ]

    target_variance, partition_summaries = _summarize_targets(manifest, targets, settings)
    return GroupCheckResult(
        findings=tuple(finding for column in columns for finding in run_checks(column) if finding),
        columns=tuple(_summarize_column(column, manifest, captures, targets, settings) for column in columns),
        target_variance=target_variance,
        target_spreads=partition_summaries,
    )


def _summarize_column(
    column: IdColumn, manifest: Manifest, captures: Captures, targets: Targets | None, settings: GroupSettings
) -> GroupColumn:
    largest_groups = tuple(
        GroupSize(
            id=column.ids[code],
            rows=int(column.sizes[code]),
            target_variance=None if targets is None else _compute_variance(targets[column.get_rows(code)]),
        )
        for code in _find_largest_groups(column)
    )
    equivalent_columns = tuple(
        name
        for name in manifest.table
        if name != column.name
        and ids.is_equivalent_column(column, manifest.table[name].__getitem__, settings)
    )
    return GroupColumn(
        name=column.name,
        groups=len(column.ids),
        single_row_groups=int(np.count_nonzero(column.sizes == 1)),
        median_size=float(np.median(column.sizes)) if column.ids else 0.0,
        largest=largest_groups,
        missing_ids=len(column.codes) - len(column.rows_with_id),
        within_group_variance=None if targets is None else _compute_pooled_variance(column, targets),
        mirrored_columns=equivalent_columns,
        mirrors_time_clusters=_is_equivalent_to_time_clusters(column, captures, settings),
        mirrors_file_names=ids.find_equivalent_prefix(column, manifest, settings) is not None,
    )


def _find_largest_groups(column: IdColumn) -> list[int]:
    """Return the codes of the largest groups, by descending size and then by id."""
    if not column.ids:
        return []
    cutoff_size = np.sort(column.sizes)[-MAX_EXAMPLES:][0]
    codes = np.flatnonzero(column.sizes > cutoff_size).tolist()
    codes += column.select_example_codes(np.flatnonzero(column.sizes == cutoff_size).tolist())
    return sorted(codes, key=lambda code: (-column.sizes[code], column.ids[code]))[:MAX_EXAMPLES]


def _is_equivalent_to_time_clusters(column: IdColumn, captures: Captures, settings: GroupSettings) -> bool:
    if captures.times is None:
        return False
    cluster_codes = label_bursts(np.array(captures.times, float), settings.cluster_seconds)
    rows = column.rows_with_id
    return ids.are_equivalent_groupings(column.codes[rows], cluster_codes[rows], settings.mirror_share)


def _summarize_targets(
    manifest: Manifest, targets: Targets | None, settings: GroupSettings
) -> tuple[float | None, tuple[TargetSummary, ...]]:
    """Return the variance of all `targets`, and their mean and variance in each split and fold."""
    if targets is None:
        return None, ()
    total_variance = _compute_variance(targets)
    if total_variance is None:
        return None, ()
    summaries = []
    for partition, rows in _list_partition_rows(manifest):
        partition_targets = targets[rows]
        variance = _compute_variance(partition_targets)
        if variance is not None:
            summaries.append(
                TargetSummary(
                    side=partition,
                    rows=int(np.count_nonzero(~np.isnan(partition_targets))),
                    mean=_round_significant(np.nanmean(partition_targets)),
                    variance=variance,
                    constant_wins=variance <= settings.constant_variance_share * total_variance,
                )
            )
    return total_variance, tuple(summaries)


def _list_partition_rows(manifest: Manifest) -> list[tuple[str, RowIndices]]:
    """Return the name and the rows of each split, and then of each fold."""
    split_codes, split_names = encode_values(manifest.splits or ())
    partitions = [
        (name, np.flatnonzero(split_codes == split_names.index(name))) for name in manifest.split_order
    ]
    if manifest.folds:
        folds = encode_folds(manifest.folds)
        for rows in group_indices_by_code(folds.codes):
            fold_code = folds.codes[rows[0]]
            if fold_code != NO_CODE:
                partitions.append((folds.partitions[fold_code], rows))
    return partitions


def _compute_variance(targets: Targets) -> float | None:
    """Return the population variance of the `targets` that are not NaN, or None if there are none."""
    return None if np.isnan(targets).all() else _round_significant(np.nanvar(targets))


def _compute_pooled_variance(column: IdColumn, targets: Targets) -> float | None:
    """Return the variance of `targets` around the mean of their own group."""
    is_usable = (column.codes != NO_CODE) & ~np.isnan(targets)
    codes, values = column.codes[is_usable], targets[is_usable]
    group_means = np.bincount(codes, values) / np.bincount(codes).clip(min=1)
    return _compute_variance(values - group_means[codes])


def _round_significant(value: float | np.floating) -> float:
    """Round to 9 significant digits, because the last digits of a sum depend on the row order."""
    return float(f"{value:.9g}")
