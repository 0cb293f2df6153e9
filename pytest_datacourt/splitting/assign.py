"""Algorithms that assign components to partitions: at random, by time, or with the fewest changes.

Partitions are numbered from 0, the training split first. An `assignment` holds the partition of each
component, or NO_CODE for one that has none yet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.leakage.relations import Relation
from pytest_datacourt.core.partitions import NO_CODE, RowIndices
from pytest_datacourt.ml.arrays import Codes, Mask
from pytest_datacourt.splitting.components import UNLABELED, Components, argmax_by_group, count_pairs

Numbers = NDArray[Any]  # integers or floats

TRAIN_INDEX = 0
# With few components, one random assignment can be unbalanced and another attempt is cheap. With many,
# the first is balanced.
_MAX_ATTEMPTS = 60
_MAX_CELLS_IN_ALL_ATTEMPTS = 200_000
# The weight of the partition sizes in the imbalance, relative to that of the average class.
_SIZE_IMBALANCE_WEIGHT = 4
# In a small split, one or two rows are a large fraction, but no reason to move other rows.
_TOLERATED_ROW_DEFICIT = 3
_MIN_TARGET_COUNT = 1e-9  # avoids a division by zero


def assign_components(components: Components, fractions: Numbers, *, train_all_classes: bool) -> Codes:
    """Return the best balanced of several random stratified assignments.

    `fractions` holds the target fraction of rows of each partition. With `train_all_classes`, every class
    gets a component in the training split.
    """
    rng = np.random.default_rng(0)  # the user's seed already determines the order of the components
    attempt_count = np.clip(_MAX_CELLS_IN_ALL_ATTEMPTS // len(components.cell_counts), 1, _MAX_ATTEMPTS)
    assignments = (
        _assign_in_order(components, fractions, rng.permutation(len(components)), train_all_classes)
        for _ in range(attempt_count)
    )
    return min(assignments, key=lambda assignment: _compute_imbalance(components, assignment, fractions))


def _assign_in_order(
    components: Components, fractions: Numbers, order: Codes, train_all_classes: bool
) -> Codes:
    """Fill the partitions from the smallest to the largest, preferring components early in `order`."""
    assignment = np.full(len(components), NO_CODE)
    open_partitions = list(np.argsort(-fractions, kind="stable"))  # the largest first
    remaining_rows = components.sizes.sum()
    # A component that exceeds the target size of the largest open partition fills it alone.
    for component in np.argsort(-components.sizes, kind="stable")[: len(fractions) - 1]:
        target_size = remaining_rows * fractions[open_partitions[0]] / fractions[open_partitions].sum()
        if components.sizes[component] < target_size:
            break
        assignment[component] = open_partitions.pop(0)
        remaining_rows -= components.sizes[component]

    pinned = np.empty(0, np.intp)
    if train_all_classes:
        # A component that is already in the training split outranks all others.
        scores = np.where(assignment == TRAIN_INDEX, len(components), 0) + order.argsort().astype(float)
        pinned = _select_class_representatives(components, scores)
        assignment[pinned[assignment[pinned] == NO_CODE]] = TRAIN_INDEX
    while len(open_partitions) > 1:
        open_counts = _count_rows_by_stratum(components, np.isin(assignment, [NO_CODE, *open_partitions]))
        target_counts = open_counts * fractions[open_partitions[-1]] / fractions[open_partitions].sum()
        partition = open_partitions.pop()
        counts = _count_rows_by_stratum(components, assignment == partition)
        candidates = order[assignment[order] == NO_CODE]
        row_count = target_counts.sum() - counts.sum()
        assignment[_select_components(components, candidates, row_count, counts, target_counts)] = partition
    assignment[assignment == NO_CODE] = open_partitions[0]
    _fill_empty_partitions(components, assignment, len(fractions), pinned)
    return assignment


def _compute_imbalance(components: Components, assignment: Codes, fractions: Numbers) -> float:
    """Return the chi-squared distance from `fractions` of the partition sizes plus that of the mean class."""
    class_sizes = np.bincount(components.cell_classes, components.cell_counts)
    shape = len(class_sizes), len(fractions)
    cells = np.ravel_multi_index((components.cell_classes, assignment[components.cell_components]), shape)
    table = np.bincount(cells, components.cell_counts, shape[0] * shape[1]).reshape(shape)[class_sizes > 0]

    def compute_mean_distance(counts: Numbers) -> float:
        actual_fractions = counts / counts.sum(axis=1, keepdims=True)
        return float(((actual_fractions - fractions) ** 2 / fractions).sum(axis=1).mean())

    size_distance = compute_mean_distance(table.sum(axis=0, keepdims=True))
    return _SIZE_IMBALANCE_WEIGHT * size_distance + compute_mean_distance(table)


def assign_by_time(components: Components, times: Numbers, assignment: Codes, partition_count: int) -> Codes:
    """Reassign the components that have a time, the earliest first, keeping the sizes in `assignment`.

    `times` holds the time of each row, or NaN.
    """
    starts, ends = np.full((2, len(components)), np.nan)
    np.fmin.at(starts, components.component_by_row, times)
    np.fmax.at(ends, components.component_by_row, times)
    timed = starts.argsort(kind="stable")[: np.count_nonzero(~np.isnan(starts))]

    # Overlapping time spans are merged into intervals, which no boundary may cut.
    intervals = np.append(0, starts[timed[1:]] > np.maximum.accumulate(ends[timed[:-1]])).cumsum()
    interval_sizes = np.bincount(intervals, components.sizes[timed])
    target_ends = np.bincount(assignment[timed], components.sizes[timed], partition_count).cumsum()[:-1]
    boundaries = (interval_sizes.cumsum() - interval_sizes / 2).searchsorted(target_ends)
    # Make the boundaries strictly increasing, so that each partition gets an interval if there are enough.
    min_boundaries = np.arange(1, partition_count)
    max_offset = max(len(interval_sizes) - partition_count, 0)
    boundaries = np.maximum.accumulate(boundaries - min_boundaries).clip(0, max_offset) + min_boundaries

    ordered_assignment = assignment.copy()
    ordered_assignment[timed] = boundaries.searchsorted(intervals, "right")
    return ordered_assignment


def repair_assignment(
    components: Components,
    partition_by_row: Codes,
    partition_count: int,
    tolerance: float,
    *,
    train_all_classes: bool,
) -> Codes:
    """Assign each component to the partition that holds most of its rows, then refill small partitions.

    A row with NO_CODE in `partition_by_row` has no current partition. A partition is refilled if it loses
    more than the fraction `tolerance` of its rows.
    """

    def count_votes(partition: int) -> Codes:
        """Return the number of rows that each component currently has in `partition`."""
        return np.bincount(
            components.component_by_row[partition_by_row == partition], minlength=len(components)
        )

    def compute_sizes() -> Numbers:
        return np.bincount(assignment + 1, components.sizes, partition_count + 1)[1:]  # skips NO_CODE

    def fill_partition(partition: int, candidates: Codes, max_row_count: float = np.inf) -> None:
        counts = _count_rows_by_stratum(components, assignment == partition)
        target_counts = np.bincount(components.strata, count_votes(partition))
        row_count = min(target_sizes[partition] - counts.sum(), max_row_count)
        assignment[_select_components(components, candidates, row_count, counts, target_counts)] = partition

    max_votes, majority_partitions, is_tied, tied_partitions = _find_majorities(
        components, partition_by_row, partition_count
    )
    assignment = np.where(is_tied, NO_CODE, majority_partitions)
    current_partitions = partition_by_row[partition_by_row != NO_CODE]
    target_sizes = np.bincount(current_partitions, minlength=partition_count).astype(float)

    pinned = np.empty(0, np.intp)
    if train_all_classes:
        # Prefer the fewest extra moves, then the largest fraction of rows that are already in training.
        train_votes = count_votes(TRAIN_INDEX)
        scores = np.where(train_votes, train_votes - max_votes + train_votes / components.sizes, -np.inf)
        pinned = _select_class_representatives(components, scores)
        pinned = pinned[train_votes[pinned] > 0]
        assignment[pinned] = TRAIN_INDEX

    # A tied vote costs the same either way, so the component goes where rows of its class are needed.
    emptiest_first = np.argsort(compute_sizes() / np.maximum(target_sizes, 1), kind="stable")
    for partition in emptiest_first[np.isin(emptiest_first, tied_partitions)].tolist():
        is_candidate = (assignment == NO_CODE) & (count_votes(partition) == max_votes)
        fill_partition(partition, np.flatnonzero(is_candidate))
    assignment = np.where(assignment == NO_CODE, majority_partitions, assignment)

    is_movable = ~np.isin(np.arange(len(components)), pinned)
    for partition in find_undersized_partitions(compute_sizes(), target_sizes, tolerance).tolist():
        costs = (max_votes - count_votes(partition)) / components.sizes  # extra moves for each row gained
        surplus = compute_sizes() - target_sizes
        for source in np.argsort(-surplus, kind="stable")[: np.count_nonzero(surplus > 0)]:
            candidates = np.flatnonzero((assignment == source) & is_movable)
            fill_partition(partition, candidates[costs[candidates].argsort(kind="stable")], surplus[source])
    _fill_empty_partitions(components, assignment, partition_count, pinned)
    return assignment


def find_undersized_partitions(sizes: Numbers, target_sizes: Numbers, tolerance: float) -> Codes:
    """Return the partitions that lack more than the fraction `tolerance` of their target, the worst first."""
    max_deficits = np.maximum(tolerance * target_sizes, _TOLERATED_ROW_DEFICIT)
    partitions = np.flatnonzero(target_sizes - sizes > max_deficits)
    return partitions[np.argsort(sizes[partitions] / target_sizes[partitions], kind="stable")]


def _find_majorities(
    components: Components, partition_by_row: Codes, partition_count: int
) -> tuple[Codes, Codes, Mask, Codes]:
    """Count the rows of each component by partition, without a dense component-by-partition table.

    Return, for each component, its largest row count in one partition, the first partition with that
    count, and whether another partition has it too; then the partitions that take part in such a tie.
    """
    is_assigned = partition_by_row != NO_CODE
    cell_components, cell_partitions, counts = count_pairs(
        components.component_by_row[is_assigned], partition_by_row[is_assigned], partition_count
    )
    best_cells = argmax_by_group(cell_components, counts.astype(float))
    max_votes, majority_partitions = np.zeros((2, len(components)), np.intp)
    max_votes[cell_components[best_cells]] = counts[best_cells]
    majority_partitions[cell_components[best_cells]] = cell_partitions[best_cells]
    is_max_cell = counts == max_votes[cell_components]
    is_tied = np.bincount(cell_components[is_max_cell], minlength=len(components)) != 1
    if max_votes.all():
        tied_partitions = cell_partitions[is_max_cell & is_tied[cell_components]]
    else:  # a component with no assigned row has 0 votes in every partition
        tied_partitions = np.arange(partition_count)
    return max_votes, majority_partitions, is_tied, tied_partitions


def select_rows_to_drop(
    relations: Sequence[Relation], rows: RowIndices, components: Components, partition_by_row: Codes
) -> Mask:
    """Return a mask over `rows` whose removal leaves no related rows in different partitions.

    In each component, one preferred partition keeps all its rows. The other partitions, in turn, keep the
    rows that are not related to a kept row. Only direct relations count, so a long recording loses just
    the frames next to each boundary. The preferred partition is the one that drops the fewest rows, and at
    equal cost the smallest.
    """
    # A component inside one partition loses no rows, so only the others are processed.
    any_partition_by_component = np.empty(len(components), np.intp)
    any_partition_by_component[components.component_by_row] = partition_by_row
    is_elsewhere = partition_by_row != any_partition_by_component[components.component_by_row]
    is_crossing = np.isin(components.component_by_row, components.component_by_row[is_elsewhere])
    smallest_first = np.bincount(partition_by_row).argsort(kind="stable")
    partitions = smallest_first[np.isin(smallest_first, partition_by_row[is_crossing])].tolist()
    rows, partition_by_row = rows[is_crossing], partition_by_row[is_crossing]
    component_by_row = components.component_by_row[is_crossing]

    is_dropped, min_costs = np.zeros(len(rows), bool), components.sizes + 1
    for preferred_partition in partitions:
        is_kept = partition_by_row == preferred_partition
        for partition in partitions:
            if partition != preferred_partition:
                is_in_partition = partition_by_row == partition
                is_kept[is_in_partition] = ~match_related_rows(
                    relations, rows[is_in_partition], rows[is_kept]
                )
        costs = np.bincount(component_by_row[~is_kept], minlength=len(components))
        is_dropped = np.where((costs < min_costs)[component_by_row], ~is_kept, is_dropped)
        min_costs = np.minimum(min_costs, costs)
    mask = np.zeros(len(is_crossing), bool)
    mask[is_crossing] = is_dropped
    return mask


def match_related_rows(relations: Sequence[Relation], rows: RowIndices, reference: RowIndices) -> Mask:
    """Return a mask over `rows`: one of `relations` directly relates the row to a row of `reference`."""
    mask = np.zeros(len(rows), bool)
    for relation in relations:
        mask |= relation.match_rows(rows, reference)
    return mask


def _count_rows_by_stratum(components: Components, mask: Mask) -> Numbers:
    return np.bincount(components.strata[mask], components.sizes[mask], components.strata.max() + 1)


def _select_components(
    components: Components, candidates: Codes, row_count: float, counts: Numbers, target_counts: Numbers
) -> Codes:
    """Select `candidates`, which are in order of preference, with about `row_count` rows in total.

    `counts` and `target_counts` are the partition's current and target rows by stratum. The stratum that
    is furthest from its target is served first (the Sainte-Laguë method), so rounding errors do not add up.
    """
    candidates = candidates[components.sizes[candidates] < 2 * row_count]
    order = np.argsort(components.strata[candidates], kind="stable")
    sizes, strata = components.sizes[candidates[order]], components.strata[candidates[order]]
    preceding_rows = sizes.cumsum() - sizes
    preceding_rows -= preceding_rows[strata.searchsorted(strata)]  # counted within each stratum
    quotients = np.empty(len(candidates))
    midpoints = counts[strata] + preceding_rows + sizes / 2
    quotients[order] = midpoints / np.maximum(target_counts[strata], _MIN_TARGET_COUNT)

    queue, selected = candidates[quotients.argsort(kind="stable")], [np.empty(0, np.intp)]
    # A component is selected if that brings the total closer to `row_count`. A larger one is skipped.
    while len(queue):
        totals = components.sizes[queue].cumsum()
        selected_count = np.count_nonzero(totals - components.sizes[queue] / 2 < row_count)
        selected.append(queue[:selected_count])
        row_count -= totals[selected_count - 1]
        queue = queue[selected_count:]
        queue = queue[components.sizes[queue] < 2 * row_count]
    return np.concatenate(selected)


def _select_class_representatives(components: Components, scores: Numbers) -> Codes:
    """Return, for each class, the component with the highest of `scores` among those that contain it."""
    cells = np.flatnonzero(components.cell_classes != UNLABELED)
    best_indices = argmax_by_group(components.cell_classes[cells], scores[components.cell_components[cells]])
    return components.cell_components[cells[best_indices]]


def _fill_empty_partitions(
    components: Components, assignment: Codes, partition_count: int, pinned: Codes
) -> None:
    """Move the smallest movable component into each empty partition, in place. `pinned` ones move last."""
    for partition in np.flatnonzero(np.bincount(assignment, minlength=partition_count) == 0):
        movable = np.flatnonzero(np.bincount(assignment)[assignment] > 1)
        if len(movable):
            order = np.lexsort((components.sizes[movable], np.isin(movable, pinned)))
            assignment[movable[order[0]]] = partition
