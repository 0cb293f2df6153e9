"""The leakage count: evaluation rows that are directly related to a row of a reference partition."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from pytest_datacourt.checks.capture.model import Captures
from pytest_datacourt.checks.duplicates.model import (
    DuplicateCluster,
    DuplicateLink,
    DuplicateResult,
    DuplicateType,
)
from pytest_datacourt.checks.leakage.completeness import (
    find_incomplete_columns,
    find_incomplete_gaps,
    find_incomplete_routes,
)
from pytest_datacourt.checks.leakage.model import (
    CrossSplitGroup,
    IncompleteRoute,
    Leak,
    Leakage,
    LeakageMatch,
    Risk,
    Route,
    combine_incomplete_routes,
)
from pytest_datacourt.checks.leakage.relations import (
    DistanceRelation,
    KeyRelation,
    MatchesByRow,
    Relation,
    build_group_relations,
    build_relations,
)
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import Fold, Partition, PartitionPair
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.groups import get_column_ids
from pytest_datacourt.manifest.model import TEST, Manifest

VERSION = "leakage-v1"

NO_EVALUATION = NotAssessed(
    Cause.KIND,
    "the manifest has no evaluation split or folds, so nothing was checked; "
    "it needs a split column with two splits, or a fold column",
)
_NO_ROUTE = NotAssessed(
    Cause.DATA,
    "no route could be checked: no images were compared and there are no group ids on both sides; "
    "name a group column, or use a profile that can read the images",
)

_COPY_ROUTES = frozenset({Route.EXACT, Route.COPY})
# The risk of a duplicate cluster that leaks into a test set, and of one that leaks into another split.
_TEST_RISKS = {
    DuplicateType.EXACT: Risk.CRITICAL,
    DuplicateType.TRANSFORMED: Risk.HIGH,
    DuplicateType.NEAR: Risk.MEDIUM,
}
_OTHER_RISKS = {
    DuplicateType.EXACT: Risk.HIGH,
    DuplicateType.TRANSFORMED: Risk.MEDIUM,
    DuplicateType.NEAR: Risk.MEDIUM,
}


def measure_leakage(
    manifest: Manifest,
    partition_pairs: Sequence[PartitionPair],
    duplicates: DuplicateResult | NotAssessed,
    captures: Captures | None,
    inventory: ImageIndex | None,
    settings: Settings,
    *,
    partitions_can_overlap: bool = False,
) -> Leakage | NotAssessed:
    """Count the leaks in `partition_pairs` over all relations of the dataset.

    Set `partitions_can_overlap` if one row may be in both partitions of a pair, as with a user's indices.
    """
    if isinstance(duplicates, NotAssessed) and duplicates.cause is Cause.FAILURE:
        return duplicates
    families = None if isinstance(duplicates, NotAssessed) else duplicates.families
    relations = list(build_relations(manifest, families or (), captures, settings.holdout))
    if partitions_can_overlap and not any(relation.route is Route.EXACT for relation in relations):
        relations.append(KeyRelation(Route.EXACT, "identical rows", np.arange(len(manifest))))
    has_value_by_route = {
        relation.route: relation.coordinates.has_value
        for relation in relations
        if isinstance(relation, DistanceRelation)
    }
    incomplete_routes = [
        *find_incomplete_routes(manifest, partition_pairs, inventory, settings),
        *find_incomplete_gaps(has_value_by_route, partition_pairs, settings.holdout),
    ]
    return _count_leaks(partition_pairs, relations, families, incomplete_routes)


def measure_column_leakage(
    manifest: Manifest, column: str, partition_pairs: Sequence[PartitionPair], settings: Settings
) -> Leakage | NotAssessed:
    """Count the leaks by `column` alone, for a rule that names a column which is not a group column."""
    ids_by_column = {column: get_column_ids(manifest, column, settings)}
    incomplete_routes = find_incomplete_columns(manifest, ids_by_column, partition_pairs, settings)
    leakage = _count_leaks(partition_pairs, build_group_relations(ids_by_column), None, incomplete_routes)
    if isinstance(leakage, NotAssessed) and leakage.cause is Cause.DATA:
        reason = f"column '{column}' has no ids on both sides, so nothing was checked"
        return combine_incomplete_routes(incomplete_routes) or NotAssessed(Cause.DATA, reason)
    return leakage


def _count_leaks(
    partition_pairs: Sequence[PartitionPair],
    relations: Sequence[Relation],
    families: Sequence[DuplicateCluster] | None,
    incomplete_routes: Sequence[IncompleteRoute],
) -> Leakage | NotAssessed:
    """`families` is None if no images were compared."""
    if not partition_pairs:
        return NO_EVALUATION
    leaks = _find_leaks(partition_pairs, relations, families or ())
    checked_relations = [
        relation
        for relation in relations
        if relation.route not in _COPY_ROUTES and any(map(relation.can_compare, partition_pairs))
    ]
    checked_routes = {relation.route for relation in checked_relations}
    if families is not None:
        checked_routes |= _COPY_ROUTES
    if not checked_routes and not leaks:
        incomplete = combine_incomplete_routes(incomplete_routes)
        if incomplete is None:
            return _NO_ROUTE
        return replace(_NO_ROUTE, reason=f"{_NO_ROUTE.reason}. In addition, {incomplete.reason}")

    crossings = _group_leaks(leaks, {family.id: family for family in families or ()})
    evaluated_rows = np.concatenate([pair.evaluated for pair in partition_pairs])
    return Leakage(
        evaluated=int(np.count_nonzero(np.bincount(evaluated_rows))),
        leaked=len({leak.rows[0] for leak in leaks}),
        routes_found=frozenset({match.route for leak in leaks for match in leak.ties}),
        evaluated_by_partition={
            partition: row_count
            for pair in partition_pairs
            for partition, row_count in pair.count_rows_by_partition().items()
        },
        routes_checked=tuple(route for route in Route if route in checked_routes),
        leaks=leaks,
        groups=tuple(crossing for crossing in crossings if crossing.column),
        families=tuple(crossing for crossing in crossings if not crossing.column),
        columns_checked=tuple(
            relation.name for relation in checked_relations if relation.route is Route.GROUP
        ),
        incomplete_routes=tuple(incomplete_routes),
    )


def _find_leaks(
    partition_pairs: Sequence[PartitionPair],
    relations: Sequence[Relation],
    families: Sequence[DuplicateCluster],
) -> tuple[Leak, ...]:
    matches_by_partition: dict[Partition, MatchesByRow] = {
        partition: {} for pair in partition_pairs for partition in pair.count_rows_by_partition()
    }
    for pair, new_matches in _iter_matches(partition_pairs, relations, families):
        partitions = pair.get_partitions(np.fromiter(new_matches, np.intp, len(new_matches)))
        for partition, (row, matches) in zip(partitions, new_matches.items(), strict=True):
            matches_by_row = matches_by_partition[partition]
            matches_by_row[row] = matches_by_row.get(row, ()) + matches
    return tuple(
        Leak(rows=(row,), side=partition, ties=matches_by_row[row])
        for partition, matches_by_row in matches_by_partition.items()
        for row in sorted(matches_by_row)
    )


def _iter_matches(
    partition_pairs: Sequence[PartitionPair],
    relations: Sequence[Relation],
    families: Sequence[DuplicateCluster],
) -> Iterator[tuple[PartitionPair, MatchesByRow]]:
    """Yield the matches of each relation in each pair, in the order in which a leak lists them."""
    key_relations = [relation for relation in relations if isinstance(relation, KeyRelation)]
    other_relations = [relation for relation in relations if not isinstance(relation, KeyRelation)]
    edges_by_row = _index_edges(families)
    for pair in partition_pairs:
        exact_rows: set[int] = set()
        for key_relation in key_relations:
            matches = key_relation.find_matches(pair)
            if key_relation.route is Route.EXACT:
                exact_rows.update(matches)
            elif key_relation.route is Route.COPY:
                # An exact copy is also in the duplicate cluster of its partner. Report it only once.
                matches = {
                    row: (_attach_best_edge(matches[row][0], edges_by_row[row]),)
                    for row in matches.keys() - exact_rows
                }
            yield pair, matches
    for relation, pair in product(other_relations, partition_pairs):
        yield pair, relation.find_matches(pair)


def _index_edges(families: Iterable[DuplicateCluster]) -> dict[int, dict[int, DuplicateLink]]:
    """Return the spanning tree edges of `families` as an adjacency map: by one row, then by the other."""
    edges_by_row: dict[int, dict[int, DuplicateLink]] = defaultdict(dict)
    for family in families:
        for edge in family.lineage:
            edges_by_row[edge.row][edge.source] = edges_by_row[edge.source][edge.row] = edge
    return edges_by_row


def _attach_best_edge(match: LeakageMatch, edge_by_partner: Mapping[int, DuplicateLink]) -> LeakageMatch:
    edges = [edge_by_partner[partner] for partner in match.partners if partner in edge_by_partner]
    return replace(match, edge=max(edges, key=lambda edge: edge.match, default=None))


def _group_leaks(
    leaks: Iterable[Leak], family_by_id: Mapping[str, DuplicateCluster]
) -> list[CrossSplitGroup]:
    """Return one finding for each group id and each duplicate cluster that occurs in `leaks`."""
    leaks_by_column: dict[str, dict[str, list[Leak]]] = defaultdict(lambda: defaultdict(list))
    for leak in leaks:
        for match in leak.ties:
            group_leaks = leaks_by_column[match.column][match.value]
            if not group_leaks or group_leaks[-1] is not leak:
                group_leaks.append(leak)
    leaks_by_column[""].pop("", None)  # a match by time, position or path has no group or cluster
    return [
        CrossSplitGroup(
            rows=group_leaks[0].rows,
            column=column,
            value=value,
            leaks=tuple(group_leaks),
            risk=Risk.HIGH if column else _get_family_risk(family_by_id[value], group_leaks),
        )
        for column, leaks_by_value in leaks_by_column.items()
        for value, group_leaks in leaks_by_value.items()
    ]


def _get_family_risk(family: DuplicateCluster, leaks: Sequence[Leak]) -> Risk:
    if any(match.route is Route.EXACT for leak in leaks for match in leak.ties):
        duplicate_type = DuplicateType.EXACT
    elif any(edge.closeness is DuplicateType.TRANSFORMED for edge in family.lineage):
        duplicate_type = DuplicateType.TRANSFORMED
    else:
        duplicate_type = DuplicateType.NEAR
    # Every fold is the test set of one cross-validation round.
    if any(leak.side == TEST or isinstance(leak.side, Fold) for leak in leaks):
        return _TEST_RISKS[duplicate_type]
    return _OTHER_RISKS[duplicate_type]
