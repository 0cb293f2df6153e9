"""The relations between rows that belong in one partition, and their connected components.

`build_relations` lists the relations of a dataset. The leakage count, the guard, waivers, repairs, folds and
the bootstraps all use that list, so a new route is one more entry in it.

The count uses direct matches (`find_matches`). Whatever assigns or resamples rows uses the transitive
closure (`find_components`).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Protocol, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.capture.distances import Coordinates, build_coordinates, round_distances
from pytest_datacourt.checks.capture.model import Captures, HoldoutSettings
from pytest_datacourt.checks.duplicates.model import DuplicateCluster, DuplicateType
from pytest_datacourt.checks.leakage.model import MAX_LISTED_PARTNERS, Leak, LeakageMatch, Route
from pytest_datacourt.core.columns import convert_to_column
from pytest_datacourt.core.partitions import NO_CODE, Folds, PartitionPair, RowIndices, encode_values
from pytest_datacourt.manifest.groups import get_column_ids
from pytest_datacourt.manifest.model import Manifest, ManifestSettings
from pytest_datacourt.ml.arrays import Codes, Mask, group_indices_by_code, label_connected_components

MatchesByRow = dict[int, tuple[LeakageMatch, ...]]
PartnersByRow = dict[int, tuple[int, ...]]


class Relation(Protocol):
    """A symmetric relation on the rows of a manifest. Related rows belong in one partition."""

    @property
    def route(self) -> Route: ...

    @property
    def name(self) -> str:
        """The name in the messages of `datacourt split`. For GROUP, it is the column."""

    @property
    def is_empty(self) -> bool:
        """Whether the relation cannot relate any rows."""

    def can_compare(self, partition_pair: PartitionPair) -> bool:
        """Return whether two compared rows both have a value, such as an id or a time."""

    def find_matches(self, partition_pair: PartitionPair) -> MatchesByRow:
        """Return the matches of each evaluated row that is directly related to a compared row."""

    def find_partners(self, rows: RowIndices, reference: RowIndices) -> PartnersByRow:
        """Return the related `reference` rows, ascending, of each of `rows` that has any.

        Unlike the partners of a match, they are not truncated.
        """

    def match_rows(self, rows: RowIndices, reference: RowIndices) -> Mask:
        """Return a mask over `rows`: the row is directly related to a row of `reference`."""

    def label_rows(self, rows: RowIndices) -> Codes:
        """Label the connected components of the relation restricted to `rows`. NO_CODE is unrelated."""

    def select_rows(self, mask: Mask) -> "Relation":
        """Return the relation restricted to the manifest rows in `mask`."""


class KeyRelation(Struct, frozen=True):
    """Relates rows with equal codes, such as those with one group id. It is transitive."""

    route: Route
    name: str
    codes: Codes  # for each manifest row; NO_CODE relates nothing
    values: Sequence[str] = ()  # the group id or the duplicate cluster id of each code

    @property
    def is_empty(self) -> bool:
        return bool((self.codes == NO_CODE).all())

    def can_compare(self, partition_pair: PartitionPair) -> bool:
        return partition_pair.select_rows(self.codes != NO_CODE) is not None

    def find_matches(self, partition_pair: PartitionPair) -> MatchesByRow:
        """Rows with one code share one match object, which keeps a large group linear."""
        rows = partition_pair.evaluated[partition_pair.match_shared_codes(self.codes)]
        if not len(rows):
            return {}
        if partition_pair.folds is not None:
            return dict(
                self._iter_fold_matches(
                    np.sort(rows), partition_pair.folds, partition_pair.reference_partition
                )
            )
        is_partner = np.isin(self.codes[partition_pair.reference], self.codes[rows], kind="table")
        partners_by_code = self._group_rows(partition_pair.reference[is_partner], MAX_LISTED_PARTNERS)
        matches = [
            (self._create_match(code, partition_pair.reference_partition, partners, partner_count),)
            for code, partners, partner_count in partners_by_code
        ]
        _, match_indices = np.unique(self.codes[rows], return_inverse=True)
        return dict(zip(rows.tolist(), map(matches.__getitem__, match_indices.tolist()), strict=True))

    def find_partners(self, rows: RowIndices, reference: RowIndices) -> PartnersByRow:
        """Rows with one code share one tuple."""
        partners = reference[self.match_rows(reference, rows)]
        partners_by_code = {code: group for code, group, _ in self._group_rows(partners, len(partners))}
        return {
            row: partners_by_code[code]
            for row, code in zip(rows.tolist(), self.codes[rows].tolist(), strict=True)
            if code in partners_by_code
        }

    def match_rows(self, rows: RowIndices, reference: RowIndices) -> Mask:
        mask: Mask = np.isin(self.codes[rows], self.codes[reference]) & (self.codes[rows] != NO_CODE)
        return mask

    def label_rows(self, rows: RowIndices) -> Codes:
        return self.codes[rows]

    def select_rows(self, mask: Mask) -> Self:
        return replace(self, codes=np.where(mask, self.codes, NO_CODE))

    def _create_match(
        self, code: int, reference_partition: str, partners: tuple[int, ...], partner_count: int
    ) -> LeakageMatch:
        return LeakageMatch(
            route=self.route,
            against=reference_partition,
            partners=partners,
            partner_count=partner_count,
            column=self.name if self.route is Route.GROUP else "",
            value=self.values[code] if self.values else "",
        )

    def _group_rows(self, rows: RowIndices, max_count: int) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """Yield (code, its first `max_count` rows, its row count) for each code of `rows`, ascending."""
        # Sorting one combined key, code * row_count + row, is faster than np.lexsort.
        row_count = len(self.codes)
        sorted_codes, sorted_rows = np.divmod(np.sort(self.codes[rows] * row_count + rows), row_count)
        unique_codes, counts = np.unique(sorted_codes, return_counts=True)
        starts = counts.cumsum() - counts
        stops = starts + np.minimum(counts, max_count)
        groups = map(tuple(sorted_rows.tolist()).__getitem__, map(slice, starts.tolist(), stops.tolist()))
        return zip(unique_codes.tolist(), groups, counts.tolist(), strict=True)

    def _iter_fold_matches(
        self, rows: RowIndices, folds: Folds, reference_partition: str
    ) -> Iterator[tuple[int, tuple[LeakageMatch, ...]]]:
        """Yield each of `rows` with its match. `rows` are ascending, and each code among them spans folds."""
        for indices in group_indices_by_code(self.codes[rows]):
            group_rows = rows[indices]
            code = int(self.codes[group_rows[0]])
            fold_by_row = dict(zip(group_rows.tolist(), folds.codes[group_rows].tolist(), strict=True))
            rows_by_fold = defaultdict(list)
            for row, fold in fold_by_row.items():
                rows_by_fold[fold].append(row)
            for fold, fold_rows in rows_by_fold.items():
                # The scan ends after at most len(fold_rows) + MAX_LISTED_PARTNERS rows.
                other_rows = (row for row, other_fold in fold_by_row.items() if other_fold != fold)
                partners = tuple(islice(other_rows, MAX_LISTED_PARTNERS))
                partner_count = len(group_rows) - len(fold_rows)
                match = self._create_match(code, reference_partition, partners, partner_count)
                yield from ((row, (match,)) for row in fold_rows)


class DistanceRelation(Struct, frozen=True):
    """Relates rows that are at most `max_distance` seconds or meters apart. It is not transitive."""

    name: str
    coordinates: Coordinates
    max_distance: float

    @property
    def route(self) -> Route:
        return self.coordinates.route

    @property
    def is_empty(self) -> bool:
        return self.max_distance < 0  # the rule `min_gap_seconds >= 0` declares such a gap

    def can_compare(self, partition_pair: PartitionPair) -> bool:
        return partition_pair.select_rows(self.coordinates.has_value) is not None

    def find_matches(self, partition_pair: PartitionPair) -> MatchesByRow:
        """The only partner of a match is the nearest row."""
        pair = partition_pair.select_rows(self.coordinates.has_value)
        if pair is None:
            return {}
        distances, partners = self.coordinates.find_nearest(pair)
        is_close = distances <= self.max_distance
        columns = (array[is_close].tolist() for array in (pair.evaluated, partners, distances))
        return {
            row: (
                LeakageMatch(
                    route=self.route,
                    against=pair.reference_partition,
                    partners=(partner,),
                    amount=distance,
                ),
            )
            for row, partner, distance in zip(*columns, strict=True)
        }

    def find_partners(self, rows: RowIndices, reference: RowIndices) -> PartnersByRow:
        """Each reference row is a partner of the nearest of `rows` only, which keeps the result linear."""
        indices, nearest_rows = self._find_close_rows(reference, rows)
        return _group_partners(nearest_rows, reference[indices])

    def match_rows(self, rows: RowIndices, reference: RowIndices) -> Mask:
        indices, _ = self._find_close_rows(rows, reference)
        mask = np.zeros(len(rows), bool)
        mask[indices] = True
        return mask

    def label_rows(self, rows: RowIndices) -> Codes:
        return self.coordinates.cluster_rows(rows, self.max_distance)

    def select_rows(self, mask: Mask) -> Self:
        points = np.where(mask[:, None], self.coordinates.points, np.nan)
        return replace(self, coordinates=replace(self.coordinates, points=points))

    def _find_close_rows(self, queries: RowIndices, reference: RowIndices) -> tuple[RowIndices, RowIndices]:
        """Return the indices of the `queries` that have a related `reference` row, and the nearest ones."""
        has_value = self.coordinates.has_value
        indices, reference = np.flatnonzero(has_value[queries]), reference[has_value[reference]]
        if not len(indices) or not len(reference):
            return indices[:0], reference[:0]
        distances, nearest_rows = self.coordinates.search_rows(queries[indices], reference)
        is_close = round_distances(distances) <= self.max_distance
        return indices[is_close], nearest_rows[is_close]


class PairRelation(Struct, frozen=True):
    """Relates the listed pairs of rows. It is not transitive; `build_transitive_relation` is."""

    route: Route
    name: str
    pairs: RowIndices  # shape (pair_count, 2); each pair occurs once, in either order
    scores: Sequence[float]  # for each pair, the `amount` of its match

    @property
    def is_empty(self) -> bool:
        return not len(self.pairs)

    def can_compare(self, partition_pair: PartitionPair) -> bool:
        return True

    def find_matches(self, partition_pair: PartitionPair) -> MatchesByRow:
        """A row has one match for each partner."""
        rows, partners = self._get_directed_pairs()
        matches = defaultdict(list)
        for index in np.flatnonzero(partition_pair.match_pairs(rows, partners)).tolist():
            match = LeakageMatch(
                route=self.route,
                against=partition_pair.reference_partition,
                partners=(int(partners[index]),),
                amount=self.scores[index // 2],
            )
            matches[int(rows[index])].append(match)
        return {row: tuple(row_matches) for row, row_matches in matches.items()}

    def find_partners(self, rows: RowIndices, reference: RowIndices) -> PartnersByRow:
        sources, targets = self._get_directed_pairs()
        is_selected = np.isin(sources, rows) & np.isin(targets, reference)
        return _group_partners(sources[is_selected], targets[is_selected])

    def match_rows(self, rows: RowIndices, reference: RowIndices) -> Mask:
        sources, targets = self._get_directed_pairs()
        return np.isin(rows, sources[np.isin(targets, reference)])

    def label_rows(self, rows: RowIndices) -> Codes:
        pairs = self.pairs[np.isin(self.pairs, rows).all(axis=1)]
        return label_connected_components(int(rows.max(initial=0)) + 1, *pairs.T)[rows]

    def select_rows(self, mask: Mask) -> Self:
        indices = np.flatnonzero(mask[self.pairs].all(axis=1)).tolist()
        return replace(self, pairs=self.pairs[indices], scores=[self.scores[index] for index in indices])

    def _get_directed_pairs(self) -> tuple[RowIndices, RowIndices]:
        """Return sources and targets. Entries 2 * i and 2 * i + 1 are the two directions of pair i."""
        return self.pairs.ravel(), self.pairs[:, ::-1].ravel()


def _group_partners(rows: RowIndices, partners: RowIndices) -> PartnersByRow:
    partners_by_row = defaultdict(list)
    for row, partner in zip(rows.tolist(), partners.tolist(), strict=True):
        partners_by_row[row].append(partner)
    return {row: tuple(sorted(row_partners)) for row, row_partners in partners_by_row.items()}


def build_relations(
    manifest: Manifest,
    families: Sequence[DuplicateCluster],
    captures: Captures | None = None,
    holdout: HoldoutSettings | None = None,
) -> tuple[Relation, ...]:
    """Return one relation for each route and group column of a dataset.

    The gaps that `holdout` declares are left out unless both `captures` and `holdout` are given.
    """
    return (
        *build_group_relations(manifest.groups),
        *build_copy_relations(manifest.locations, families),
        *build_distance_relations(captures, holdout),
    )


def build_group_relations(ids_by_column: Mapping[str, Sequence[str]]) -> list[Relation]:
    """Return one relation for each column that has at least one id."""
    relations = [
        KeyRelation(Route.GROUP, column, *encode_values(ids)) for column, ids in ids_by_column.items()
    ]
    return [relation for relation in relations if relation.values]


def build_copy_relations(locations: Sequence[str], families: Sequence[DuplicateCluster]) -> list[Relation]:
    """Return the relation of exact copies, which include a file listed twice, then that of `families`."""
    location_column = convert_to_column(locations)
    if not families and not location_column.has_repeats:
        return []
    family_id_by_row = [""] * len(locations)
    for family in families:
        for row in family.rows:
            family_id_by_row[row] = family.id
    # The code of a set of exact copies is its first row, so the ids by row are also the ids by code.
    exact_codes = label_exact_copies(location_column.first_rows.tolist(), families)
    if not families:
        return [KeyRelation(Route.EXACT, "files listed twice", exact_codes)]
    return [
        KeyRelation(Route.EXACT, "copies", exact_codes, family_id_by_row),
        KeyRelation(Route.COPY, "copies", *encode_values(family_id_by_row)),
    ]


def build_distance_relations(captures: Captures | None, holdout: HoldoutSettings | None) -> list[Relation]:
    """Return a relation for each gap that `holdout` declares, if any row has a time or position for it."""
    if captures is None or holdout is None:
        return []
    relations: list[Relation] = []
    for route, name, max_distance in (
        (Route.TIME, "capture time", holdout.gap_seconds),
        (Route.LOCATION, "position", holdout.gap_metres),
    ):
        if max_distance is None:
            continue
        coordinates = build_coordinates(captures, route)
        if coordinates is not None:
            relations.append(DistanceRelation(name, coordinates, max_distance))
    return relations


def build_transitive_relation(route: Route, name: str, row_count: int, pairs: RowIndices) -> Relation:
    """Return the transitive closure of `pairs`, an array of rows with shape (pair_count, 2)."""
    return KeyRelation(route, name, label_connected_components(row_count, *pairs.reshape(-1, 2).T))


def label_exact_copies(first_rows: Sequence[int], families: Sequence[DuplicateCluster]) -> Codes:
    """Label each row with the first of its exact copies. `first_rows[row]` is the first row with its file."""
    edges = [edge for family in families for edge in family.lineage if edge.closeness is DuplicateType.EXACT]
    return label_connected_components(
        len(first_rows),
        np.array([*range(len(first_rows)), *(edge.row for edge in edges)], np.intp),
        np.array([*first_rows, *(edge.source for edge in edges)], np.intp),
    )


def find_components(relations: Iterable[Relation], rows: RowIndices) -> Codes:
    """Label the connected components of the union of `relations`, restricted to `rows`.

    Return one label for each of `rows`. The labels count from 0 in order of first appearance.
    """
    sources, targets = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
    for relation in relations:
        # Each row gets one edge, to an arbitrary representative of its label.
        labels = relation.label_rows(rows)
        indices = np.flatnonzero(labels != NO_CODE)
        representative_by_label = np.empty(labels.max(initial=0) + 1, np.intp)
        representative_by_label[labels[indices]] = indices
        sources.append(indices)
        targets.append(representative_by_label[labels[indices]])
    roots = label_connected_components(len(rows), np.concatenate(sources), np.concatenate(targets))
    label_by_root: Codes = (roots == np.arange(len(rows))).cumsum() - 1
    return label_by_root[roots]


def find_partners(
    matches: Sequence[tuple[Leak, LeakageMatch]],
    manifest: Manifest,
    families: Sequence[DuplicateCluster],
    captures: Captures | None,
    settings: ManifestSettings,
    holdout: HoldoutSettings,
) -> list[tuple[int, ...]]:
    """Return all partner rows of each of `matches`, whose own `partners` are truncated.

    The matches of one group or duplicate cluster between two splits share one tuple. A match between
    folds gets an empty tuple, because each of its partners is a leak itself. `holdout` bounds the partners
    in time and position; a gap that it does not declare counts as 0.
    """
    indices_by_search = defaultdict(list)
    for index, (leak, match) in enumerate(matches):
        if match.against in manifest.split_order:
            # An exact match also stands for the edited copies in its duplicate cluster.
            route = Route.COPY if match.route is Route.EXACT and match.value else match.route
            indices_by_search[route, match.column, leak.side, match.against].append(index)
    partners: list[tuple[int, ...]] = [()] * len(matches)
    if not indices_by_search:
        return partners

    # A rule can name a column that is not a group column.
    columns = {column for _, column, _, _ in indices_by_search if column}
    groups = {column: get_column_ids(manifest, column, settings) for column in columns}
    gaps = replace(holdout, gap_seconds=holdout.gap_seconds or 0.0, gap_metres=holdout.gap_metres or 0.0)
    relations = {
        (relation.route, relation.name if relation.route is Route.GROUP else ""): relation
        for relation in build_relations(replace(manifest, groups=groups), families, captures, gaps)
    }
    splits = np.array(manifest.splits, object)
    for (route, column, _, reference_split), indices in indices_by_search.items():
        rows = [matches[index][0].rows[0] for index in indices]
        relation = relations[route, column]
        partners_by_row = relation.find_partners(np.array(rows), np.flatnonzero(splits == reference_split))
        for index, row in zip(indices, rows, strict=True):
            partners[index] = partners_by_row.get(row, ())
            if isinstance(relation, DistanceRelation):  # the nearest row may be nearer to another leak
                partners[index] = tuple(sorted({*partners[index], *matches[index][1].partners}))
    return partners
