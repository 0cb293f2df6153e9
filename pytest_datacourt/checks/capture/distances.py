"""Distances between rows in capture time and position: nearest neighbors and single-linkage clusters.

SciPy is slow to import and the manifest profile rarely needs it, so the functions import it on demand.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.capture.model import (
    Captures,
    HoldoutSettings,
    NearestDistance,
    Spacing,
    TemporalOrderViolation,
)
from pytest_datacourt.checks.leakage.completeness import find_incomplete_captures
from pytest_datacourt.checks.leakage.model import IncompleteRoute, Route
from pytest_datacourt.core.partitions import NO_CODE, Distances, PartitionPair, RowIndices, select_pair_rows
from pytest_datacourt.manifest.model import Position
from pytest_datacourt.ml.arrays import Codes, Mask, iter_row_blocks, label_connected_components

VERSION = "spacing-v1"

_EARTH_RADIUS_METERS = 6_371_009
# Distances are rounded to milliseconds or millimeters before they are compared or reported.
_DISTANCE_DECIMALS = 3
_PAIR_NEIGHBOR_COUNT = 8
_MAX_PAIR_DISTANCE = 2.0

Points = NDArray[np.float64]


class Coordinates(Struct, frozen=True):
    """The capture time or the position of each manifest row. Distances are in seconds or meters."""

    route: Route  # TIME or LOCATION
    # For TIME, shape (row_count, 1) in seconds. For LOCATION, shape (row_count, 3) on the unit sphere.
    # NaN marks an unknown value.
    points: Points

    @property
    def has_value(self) -> Mask:
        mask: Mask = ~np.isnan(self.points[:, 0])
        return mask

    def search_rows(self, queries: RowIndices, reference: RowIndices) -> tuple[Distances, RowIndices]:
        """Return the distance from each of `queries` to the nearest row of `reference`, and that row."""
        if self.route is Route.TIME:
            distances, indices = _find_nearest_times(self.points[reference, 0], self.points[queries, 0])
        else:
            distances, indices = _find_nearest_positions(self.points[reference], self.points[queries])
        return distances, reference[indices]

    def find_nearest(self, partition_pair: PartitionPair) -> tuple[Distances, RowIndices]:
        """Return the rounded distance and the nearest compared row of each evaluated row.

        All rows of `partition_pair` must have a value.
        """
        distances, partners = partition_pair.find_nearest(self.search_rows)
        return round_distances(distances), partners

    def cluster_rows(self, rows: RowIndices, max_distance: float) -> Codes:
        """Label `rows` by single-linkage clustering. A row without a value gets NO_CODE.

        Two rows are linked if their rounded distance is at most `max_distance`.
        """
        codes = np.full(len(rows), NO_CODE)
        indices = np.flatnonzero(self.has_value[rows])
        radius = _compute_exclusive_radius(max_distance)
        if not len(indices) or radius <= 0:
            return codes
        points = self.points[rows[indices]]
        if self.route is Route.TIME:
            order = points[:, 0].argsort()
            codes[indices[order]] = (np.diff(points[order, 0], prepend=-np.inf) >= radius).cumsum()
        else:
            chord_length = 2 * math.sin(min(radius / _EARTH_RADIUS_METERS, math.pi) / 2)
            codes[indices] = cluster_points(points, chord_length)
        return codes


def build_coordinates(captures: Captures, route: Route) -> Coordinates | None:
    """Return the times (for TIME) or positions (for LOCATION) of `captures`, or None if no row has one."""
    if route is Route.TIME and captures.times is not None:
        return Coordinates(route, np.array(captures.times, np.float64)[:, None])
    if route is Route.LOCATION and captures.positions is not None:
        return Coordinates(route, _compute_unit_vectors(captures.positions))
    return None


def round_distances(distances: Distances) -> Distances:
    return distances.round(_DISTANCE_DECIMALS)


def _compute_exclusive_radius(max_distance: float) -> float:
    """Return the smallest exact distance that exceeds `max_distance` after rounding."""
    half_step = 0.5 / math.pow(10, _DISTANCE_DECIMALS)
    rounded = round(max_distance, _DISTANCE_DECIMALS)
    return rounded + half_step if rounded <= max_distance else rounded - half_step


def measure_spacing(
    captures: Captures, partition_pairs: Sequence[PartitionPair], settings: HoldoutSettings
) -> Spacing:
    """Measure the distance from each evaluation row to the reference rows, and check the temporal order."""
    tolerance = settings.max_missing_fraction
    gaps_by_route: dict[Route, list[NearestDistance]] = {Route.TIME: [], Route.LOCATION: []}
    incomplete_gaps: list[IncompleteRoute] = []
    for route, gaps in gaps_by_route.items():
        coordinates = build_coordinates(captures, route)
        if coordinates is None:
            continue
        incomplete_gaps += find_incomplete_captures(route, coordinates.has_value, partition_pairs, tolerance)
        for pair in select_pair_rows(partition_pairs, coordinates.has_value):
            gaps += _iter_nearest_distances(coordinates, pair)

    violations: list[TemporalOrderViolation] = []
    ordered_pairs: list[PartitionPair] = []
    incomplete_order: list[IncompleteRoute] = []
    if captures.coarse_times is not None:  # a date without a time relates no rows, but it orders them
        times = np.array(captures.coarse_times, np.float64)
        split_pairs = [pair for pair in partition_pairs if not pair.compares_folds]
        incomplete_order = find_incomplete_captures(Route.TIME, ~np.isnan(times), split_pairs, tolerance)
        ordered_pairs = select_pair_rows(split_pairs, ~np.isnan(times))
        for pair in ordered_pairs:
            violations += _iter_order_violations(times, pair)
    return Spacing(
        seconds=tuple(gaps_by_route[Route.TIME]),
        meters=tuple(gaps_by_route[Route.LOCATION]),
        order_violations=tuple(violations),
        ordered_pairs=tuple((pair.partition, pair.reference_partition) for pair in ordered_pairs),
        incomplete_gaps=tuple(incomplete_gaps),
        incomplete_order=tuple(incomplete_order),
    )


def _iter_nearest_distances(coordinates: Coordinates, pair: PartitionPair) -> Iterator[NearestDistance]:
    distances, partners = coordinates.find_nearest(pair)
    row_pairs = zip(pair.evaluated.tolist(), partners.tolist(), strict=True)
    partitions = pair.get_partitions(pair.evaluated)
    for rows, partition, distance in zip(row_pairs, partitions, distances.tolist(), strict=True):
        yield NearestDistance(
            rows=rows,
            partition=partition,
            reference_partition=pair.reference_partition,
            route=coordinates.route,
            distance=distance,
        )


def _iter_order_violations(times: Points, pair: PartitionPair) -> Iterator[TemporalOrderViolation]:
    latest_row = int(pair.reference[times[pair.reference].argmax()])
    for row in pair.evaluated[times[pair.evaluated] <= times[latest_row]].tolist():
        yield TemporalOrderViolation(
            rows=(row, latest_row), partition=pair.partition, reference_partition=pair.reference_partition
        )


def _find_nearest_times(reference: Points, queries: Points) -> tuple[Distances, RowIndices]:
    """Return each query's distance in seconds and index into `reference`, by binary search."""
    order = reference.argsort(kind="stable")
    insertion_indices = np.searchsorted(reference[order], queries)
    before = order[np.maximum(insertion_indices - 1, 0)]
    after = order[np.minimum(insertion_indices, len(order) - 1)]
    nearest = np.where(abs(queries - reference[before]) <= abs(queries - reference[after]), before, after)
    return abs(queries - reference[nearest]), nearest


def _find_nearest_positions(reference: Points, queries: Points) -> tuple[Distances, RowIndices]:
    """Return each query's great-circle distance in meters and index into `reference`. Both are (n, 3)."""
    from scipy.spatial import KDTree

    # A k-d tree over many identical points degenerates into a linear scan.
    unique_points, first_indices = np.unique(reference, axis=0, return_index=True)
    chord_lengths, nearest = KDTree(unique_points).query(queries)
    return 2 * _EARTH_RADIUS_METERS * np.arcsin(np.minimum(chord_lengths / 2, 1)), first_indices[nearest]


def _compute_unit_vectors(positions: Sequence[Position | None]) -> Points:
    latitude = np.radians([position.latitude if position else np.nan for position in positions])
    longitude = np.radians([position.longitude if position else np.nan for position in positions])
    cos_latitude = np.cos(latitude)
    return np.column_stack(
        [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
    )


def convert_to_cartesian(positions: Sequence[Position | None]) -> Points:
    """Return Earth-centered Cartesian coordinates in meters, of shape (len(positions), 3). None gives NaN.

    Unlike degrees, they have no discontinuity at the antimeridian or the poles.
    """
    return _EARTH_RADIUS_METERS * _compute_unit_vectors(positions)


def find_nearest_pairs(
    points: Points, queries: RowIndices, reference: RowIndices, keys: Sequence[str]
) -> RowIndices:
    """Pair each of `queries` with its nearest `reference` rows within `_MAX_PAIR_DISTANCE`.

    `points` has shape (row_count, dimensions). Of several rows at one point, the one with the smallest
    entry in `keys` is chosen. The result has shape (pair_count, 2).
    """
    from scipy.spatial import KDTree

    if not len(queries) or not len(reference):
        return np.empty((0, 2), np.intp)
    sorted_reference = np.array(sorted(reference.tolist(), key=keys.__getitem__))
    # A k-d tree over many identical points degenerates into a linear scan.
    unique_points, first_indices = np.unique(points[sorted_reference], axis=0, return_index=True)
    distances, nearest = KDTree(unique_points).query(
        points[queries], _PAIR_NEIGHBOR_COUNT, distance_upper_bound=_MAX_PAIR_DISTANCE
    )
    query_indices, ranks = np.nonzero(np.isfinite(distances))
    partners = sorted_reference[first_indices[nearest[query_indices, ranks]]]
    return np.column_stack([queries[query_indices], partners])


def cluster_points(points: Points, radius: float) -> Codes:
    """Label `points`, of shape (n, dimensions), by single-linkage clustering at distances below `radius`.

    This is grid-based DBSCAN with `min_samples=1`. The diagonal of a grid cell is `radius`, so each cell
    is connected. Only neighboring cells are compared, and their number is bounded at any point density.
    """
    from scipy.spatial import KDTree

    unique_points, point_codes = np.unique(points, axis=0, return_inverse=True)
    grid_coordinates = np.floor(unique_points / (radius / np.sqrt(unique_points.shape[1])))
    _, first_indices, cell_by_point = np.unique(
        grid_coordinates, axis=0, return_index=True, return_inverse=True
    )
    cell_by_point = cell_by_point.ravel()
    representatives = unique_points[first_indices]
    # Each representative is within `radius` of all points in its cell.
    first_cells, second_cells = KDTree(representatives).query_pairs(3 * radius, output_type="ndarray").T

    def label_cells(is_edge: Mask) -> Codes:
        return label_connected_components(len(representatives), first_cells[is_edge], second_cells[is_edge])

    is_linked = np.linalg.norm(representatives[first_cells] - representatives[second_cells], axis=1) < radius
    labels = label_cells(is_linked)
    is_undecided = labels[first_cells] != labels[second_cells]
    is_linked[is_undecided] = _match_cell_pairs(
        unique_points, cell_by_point, first_cells[is_undecided], second_cells[is_undecided], radius
    )
    return label_cells(is_linked)[cell_by_point[point_codes.ravel()]]


def _match_cell_pairs(
    points: Points, cell_by_point: Codes, first_cells: Codes, second_cells: Codes, radius: float
) -> Mask:
    """Return a mask of the cell pairs in which two points, one of each cell, are closer than `radius`."""
    from scipy.spatial import KDTree

    # An extra coordinate moves the cells out of each other's radius, so that a query searches one cell.
    cell_offset = 2 * radius
    tree = KDTree(np.column_stack([points, cell_by_point * cell_offset]))
    cell_sizes = np.bincount(cell_by_point)
    points_by_cell, cell_starts = np.argsort(cell_by_point), cell_sizes.cumsum() - cell_sizes
    # The points of the smaller cell are the queries.
    query_cells, target_cells = np.where(
        cell_sizes[first_cells] <= cell_sizes[second_cells],
        (first_cells, second_cells),
        (second_cells, first_cells),
    )
    is_linked = np.zeros(len(query_cells), bool)
    for block in iter_row_blocks(len(query_cells), int(cell_sizes[query_cells].max(initial=1))):
        query_counts = cell_sizes[query_cells[block]]
        pair_indices = np.repeat(np.arange(len(query_cells))[block], query_counts)
        offsets = np.arange(len(pair_indices)) - np.repeat(query_counts.cumsum() - query_counts, query_counts)
        query_points = points[points_by_cell[cell_starts[query_cells[pair_indices]] + offsets]]
        queries = np.column_stack([query_points, target_cells[pair_indices] * cell_offset])
        distances, _ = tree.query(queries, distance_upper_bound=radius)
        is_linked[pair_indices[distances < radius]] = True
    return is_linked
