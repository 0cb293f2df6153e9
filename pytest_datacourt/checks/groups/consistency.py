"""Checks group ids against boxes, labels, capture metadata and image content.

Each `check_*` function returns one finding for the column, or None if the column passes. An array of
row pairs has shape (pair_count, 2).
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from pytest_datacourt.checks.capture.distances import convert_to_cartesian, find_nearest_pairs
from pytest_datacourt.checks.capture.model import Captures
from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.groups.ids import IdColumn, IdGranularity
from pytest_datacourt.checks.groups.model import (
    MAX_EXAMPLES,
    GroupExample,
    GroupFinding,
    GroupIssueType,
    GroupSettings,
)
from pytest_datacourt.core.partitions import (
    NO_CODE,
    RowIndices,
    build_partition_pairs,
    encode_values,
    select_pair_rows,
)
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.ml.arrays import Mask

Targets = NDArray[np.float64]  # shape (row_count,); NaN for a row without a target
_Boxes = NDArray[np.float64]  # shape (row_count, 4): left, top, right, bottom; NaN for a row without a box

# Two ids show one scene if they have this many matches, and this fraction of the matches within either id.
_MIN_MATCHES_PER_ID_PAIR = 3
_MIN_FRACTION_OF_INTERNAL_MATCHES = 0.5
# Matches across ids are systematic, and are all reported, if they reach all three of these.
_MIN_SYSTEMATIC_ID_PAIRS = 3
_MIN_SYSTEMATIC_ID_FRACTION = 0.1
_MIN_SYSTEMATIC_MATCH_FRACTION = 0.02


def check_boxes_in_one_frame(
    column: IdColumn, manifest: Manifest, settings: GroupSettings
) -> GroupFinding | None:
    """Report ids that label separate boxes of one frame, which must be different objects."""
    if manifest.boxes is None or column.granularity is IdGranularity.COLLECTION:
        return None
    boxes = _get_boxes(manifest)
    frame_codes, frame_names = encode_values(_get_frames(manifest))
    rows = np.flatnonzero((column.codes != NO_CODE) & (frame_codes != NO_CODE) & ~np.isnan(boxes[:, 0]))
    # After sorting by id, frame and box, only consecutive rows are compared.
    rows = rows[np.lexsort((*boxes[rows].T, frame_codes[rows], column.codes[rows]))]
    pairs = np.column_stack([rows[:-1], rows[1:]])
    left, right = pairs.T
    is_same_id = column.codes[left] == column.codes[right]
    is_same_frame = frame_codes[left] == frame_codes[right]
    # Overlap is relative to the smaller box, because a tight crop of an object lies inside a loose one.
    intersections, areas = _compute_box_areas(boxes, pairs)
    is_separate = intersections < settings.same_box_overlap * areas.min(axis=1)
    conflicting_rows = left[is_same_id & is_same_frame & is_separate]

    def make_example(code: int) -> GroupExample:
        id_rows = conflicting_rows[column.codes[conflicting_rows] == code]
        frame_code = min(frame_codes[id_rows].tolist(), key=frame_names.__getitem__)
        frame_rows = np.flatnonzero((column.codes == code) & (frame_codes == frame_code))
        return column.make_example(frame_rows, [frame_names[frame_code]])

    codes = np.unique(column.codes[conflicting_rows]).tolist()
    examples = map(make_example, column.select_example_codes(codes))
    return column.make_finding(GroupIssueType.REPEATED_IN_FRAME, len(codes), examples, codes)


def check_stationary_boxes(
    column: IdColumn, manifest: Manifest, captures: Captures, settings: GroupSettings
) -> GroupFinding | None:
    """Report pairs of ids whose boxes overlap within `settings.moment_seconds`, and so show one object."""
    if manifest.boxes is None or captures.times is None:
        return None
    boxes, times = _get_boxes(manifest), np.array(captures.times, float)
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    rows = np.flatnonzero((column.codes != NO_CODE) & ~np.isnan(times) & (box_sizes > 0).all(axis=1))
    if not rows.size:
        return None
    # For the nearest-neighbor search, the median box size and `moment_seconds` are both one unit.
    points = np.column_stack([boxes / np.median(box_sizes[rows]), times / max(settings.moment_seconds, 1)])
    pairs = column.select_pairs_across_ids(find_nearest_pairs(points, rows, rows, manifest.locations))

    left, right = pairs.T
    intersections, areas = _compute_box_areas(boxes, pairs)
    unions = areas.sum(axis=1) - intersections
    is_stationary = intersections >= settings.same_box_overlap * unions
    is_stationary &= np.abs(times[left] - times[right]) <= settings.moment_seconds
    is_stationary &= ~_are_distinct_objects(column, manifest, pairs)
    if captures.positions is not None:
        positions = convert_to_cartesian(captures.positions)
        # The comparison is negated so that an unknown (NaN) position excludes no pair.
        is_stationary &= ~(
            np.linalg.norm(positions[left] - positions[right], axis=1) > settings.moment_metres
        )
    return column.make_pair_finding(GroupIssueType.STATIONARY_BOX, pairs[is_stationary])


def _are_distinct_objects(column: IdColumn, manifest: Manifest, pairs: RowIndices) -> Mask:
    """Mark the `pairs` whose labels differ, or whose ids both occur in the frame of either row."""
    is_distinct = np.zeros(len(pairs), bool)
    if manifest.labels is not None and manifest.targets is None:
        label_codes, _ = encode_values(manifest.labels)
        left, right = label_codes[pairs].T
        is_distinct |= (left != right) & (left != NO_CODE) & (right != NO_CODE)
    if manifest.boxes is not None:
        frame_codes, _ = encode_values(_get_frames(manifest))
        # The key of a (frame, id) combination is frame_code * id_count + id_code.
        frame_offsets = frame_codes * len(column.ids)
        existing_keys = (frame_offsets + column.codes)[(column.codes != NO_CODE) & (frame_codes != NO_CODE)]
        swapped_keys = frame_offsets[pairs] + column.codes[pairs[:, ::-1]]
        is_distinct |= np.isin(swapped_keys, existing_keys).any(axis=1)
    return is_distinct


def _get_frames(manifest: Manifest) -> Sequence[str]:
    """Return the frame of each row's box. Without a frame column, that is the row's own file."""
    return manifest.table[manifest.columns.frame] if manifest.columns.frame else manifest.locations


def _get_boxes(manifest: Manifest) -> _Boxes:
    return np.array([astuple(box) if box else (np.nan,) * 4 for box in manifest.boxes or ()], float)


def _compute_box_areas(boxes: _Boxes, pairs: RowIndices) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the intersection areas, of shape (pair_count,), and the box areas, of shape (pair_count, 2)."""
    top_left, bottom_right = boxes[pairs, :2], boxes[pairs, 2:]
    intersection_sizes = (bottom_right.min(axis=1) - top_left.max(axis=1)).clip(min=0)
    return intersection_sizes.prod(axis=1), (bottom_right - top_left).prod(axis=2)


def check_label_conflicts(
    column: IdColumn, manifest: Manifest, settings: GroupSettings
) -> GroupFinding | None:
    """Report object ids that have several labels."""
    if manifest.labels is None or manifest.targets or column.granularity is IdGranularity.COLLECTION:
        return None
    # If a label lists everything in the image, two views of one object may legitimately differ.
    if manifest.task in (Task.MULTILABEL, Task.DETECTION) and manifest.boxes is None:
        return None
    label_codes, label_names = encode_values(manifest.labels)
    rows = column.rows_with_id[label_codes[column.rows_with_id] != NO_CODE]
    id_codes = column.codes[rows]
    # Each id is assigned one of its labels. It has a conflict if any of its rows has another.
    label_by_id = np.zeros(len(column.ids), np.intp)
    label_by_id[id_codes] = label_codes[rows]
    has_conflict = np.zeros(len(column.ids), bool)
    has_conflict[id_codes[label_codes[rows] != label_by_id[id_codes]]] = True

    def make_example(code: int) -> GroupExample:
        id_rows = rows[id_codes == code].tolist()
        first_row_by_label = {label_names[label_codes[row]]: row for row in reversed(id_rows)}
        labels = sorted(first_row_by_label)
        return column.make_example([first_row_by_label[label] for label in labels], labels)

    codes = _select_conflicting_codes(has_conflict, column, settings)
    examples = map(make_example, column.select_example_codes(codes))
    return column.make_finding(GroupIssueType.CONFLICTING_LABELS, len(codes), examples, codes)


def check_target_conflicts(
    column: IdColumn, targets: Targets | None, settings: GroupSettings
) -> GroupFinding | None:
    """Report object ids whose `targets` span more than `settings.target_span` standard deviations."""
    if targets is None or np.isnan(targets).all() or column.granularity is IdGranularity.COLLECTION:
        return None
    minima, maxima = np.full((2, len(column.ids)), np.nan)
    np.fmin.at(minima, column.codes[column.rows_with_id], targets[column.rows_with_id])
    np.fmax.at(maxima, column.codes[column.rows_with_id], targets[column.rows_with_id])
    has_conflict = maxima - minima > settings.target_span * np.nanstd(targets)

    def make_example(code: int) -> GroupExample:
        rows = column.get_rows(code)
        extreme_rows = rows[[np.nanargmin(targets[rows]), np.nanargmax(targets[rows])]]
        return column.make_example(extreme_rows, (f"{target:g}" for target in targets[extreme_rows]))

    codes = _select_conflicting_codes(has_conflict, column, settings)
    examples = map(make_example, column.select_example_codes(codes))
    return column.make_finding(GroupIssueType.CONFLICTING_TARGETS, len(codes), examples, codes)


def _select_conflicting_codes(has_conflict: Mask, column: IdColumn, settings: GroupSettings) -> list[int]:
    """Return the codes in `has_conflict`, or none if the conflicts suggest that the ids are collections.

    That is assumed when conflicts are common and the column name does not indicate the granularity.
    """
    conflict_count = has_conflict.sum()
    repeated_count = np.count_nonzero(column.sizes > 1)
    consistent_count = repeated_count - conflict_count
    are_conflicts_common = conflict_count > 1 and consistent_count < settings.agreeing_share * repeated_count
    if column.granularity is IdGranularity.UNKNOWN and are_conflicts_common:
        return []
    return [int(code) for code in np.flatnonzero(has_conflict)]


def check_simultaneous_captures(
    column: IdColumn, manifest: Manifest, captures: Captures, settings: GroupSettings
) -> GroupFinding | None:
    """Report pairs of ids that were captured at the same time and position, but in different partitions.

    Within one partition this is normal, because adjacent objects are often photographed seconds apart.
    """
    if captures.times is None or captures.positions is None:
        return None
    times, positions = np.array(captures.times, float), convert_to_cartesian(captures.positions)
    points = np.column_stack(
        [times / max(settings.moment_seconds, 1), positions / max(settings.moment_metres, 1)]
    )
    is_usable = (column.codes != NO_CODE) & ~np.isnan(points).any(axis=1)
    pair_arrays = [np.empty((0, 2), np.intp)]
    for partition_pair in select_pair_rows(build_partition_pairs(manifest), is_usable):
        for query_rows, reference_rows in partition_pair.iter_searches():
            pair_arrays.append(find_nearest_pairs(points, query_rows, reference_rows, manifest.locations))
    pairs = column.select_pairs_across_ids(np.concatenate(pair_arrays))
    left, right = pairs.T
    is_close = np.abs(times[left] - times[right]) <= settings.moment_seconds
    is_close &= np.linalg.norm(positions[left] - positions[right], axis=1) <= settings.moment_metres
    return column.make_pair_finding(GroupIssueType.SIMULTANEOUS_CAPTURE, pairs[is_close])


def check_duplicates_across_ids(
    column: IdColumn, manifest: Manifest, duplicate_clusters: Sequence[DuplicateCluster]
) -> GroupFinding | None:
    """Report duplicate clusters that have several ids."""
    if _has_ids_per_box(manifest):
        return None
    conflicts: list[list[int]] = []  # for each such cluster, the first row of each id
    for cluster in duplicate_clusters:
        first_row_by_code = {
            column.codes[row]: row for row in reversed(cluster.rows) if column.codes[row] != NO_CODE
        }
        if len(first_row_by_code) > 1:
            codes = sorted(first_row_by_code, key=column.ids.__getitem__)
            conflicts.append([first_row_by_code[code] for code in codes])
    examples = sorted(map(column.make_example, conflicts), key=lambda example: example.ids)[:MAX_EXAMPLES]
    affected_codes = (column.codes[row] for rows in conflicts for row in rows)
    return column.make_finding(GroupIssueType.DUPLICATE_ACROSS_IDS, len(conflicts), examples, affected_codes)


def check_scenes_across_ids(
    column: IdColumn,
    manifest: Manifest,
    duplicate_clusters: Sequence[DuplicateCluster],
    scene_pairs: RowIndices | None,
) -> GroupFinding | None:
    """Report pairs of ids whose images match each other about as often as the images of one id do.

    A few matches across ids occur by chance, so a finding needs several for one pair of ids, or a
    systematic pattern in the column.
    """
    if scene_pairs is None or _has_ids_per_box(manifest):
        return None
    left, right = column.codes[scene_pairs].T
    internal_counts = np.bincount(left[(left == right) & (left != NO_CODE)], minlength=len(column.ids))
    # Duplicates have their own finding.
    pairs = _drop_duplicate_pairs(
        column.select_pairs_across_ids(scene_pairs), len(manifest), duplicate_clusters
    )
    pairs = pairs[~_are_distinct_objects(column, manifest, pairs)]
    code_pairs, code_pair_indices, match_counts = np.unique(
        np.sort(column.codes[pairs], axis=1), axis=0, return_inverse=True, return_counts=True
    )
    is_systematic = (
        len(code_pairs) >= _MIN_SYSTEMATIC_ID_PAIRS
        and len(np.unique(code_pairs)) >= _MIN_SYSTEMATIC_ID_FRACTION * len(column.ids)
        and len(pairs) >= _MIN_SYSTEMATIC_MATCH_FRACTION * len(scene_pairs)
    )
    if not is_systematic:
        relative_thresholds = _MIN_FRACTION_OF_INTERNAL_MATCHES * internal_counts[code_pairs].min(axis=1)
        is_same_scene = (match_counts >= _MIN_MATCHES_PER_ID_PAIR) & (match_counts >= relative_thresholds)
        pairs = pairs[is_same_scene[code_pair_indices.ravel()]]
    return column.make_pair_finding(GroupIssueType.SCENE_ACROSS_IDS, pairs)


def _drop_duplicate_pairs(
    pairs: RowIndices, row_count: int, duplicate_clusters: Sequence[DuplicateCluster]
) -> RowIndices:
    root_by_row = np.arange(row_count)
    for cluster in duplicate_clusters:
        root_by_row[list(cluster.rows)] = cluster.rows[0]
    return pairs.compress(root_by_row[pairs[:, 0]] != root_by_row[pairs[:, 1]], axis=0)


def _has_ids_per_box(manifest: Manifest) -> bool:
    """Return whether the files are whole frames with one row per box, so that an image has several ids."""
    return manifest.boxes is not None and manifest.columns.frame is None
