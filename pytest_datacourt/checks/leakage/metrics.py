"""The metrics of the leakage check, and how a rule's `splits` filter applies to pairs of partitions."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_datacourt.checks.leakage.model import (
    CrossSplitGroup,
    IncompleteRoute,
    Leak,
    Leakage,
    Risk,
    Route,
    combine_incomplete_routes,
    filter_leaks_by_route,
)
from pytest_datacourt.core.findings import (
    Cause,
    EvidenceType,
    NotAssessed,
    NotAssessedError,
    Stage,
    get_result_or_none,
    need,
)
from pytest_datacourt.core.metrics import (
    FindingAggregate,
    Kind,
    Metric,
    count_distinct_rows,
    count_rows_in_splits,
    resolve_column,
)
from pytest_datacourt.core.rules import Query, Scope

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

_FILTERS = ("splits", "scope")

_LeakGetter = Callable[["Audit"], Sequence[Leak]]
_Measure = Callable[["Audit", Query], FindingAggregate]


def is_pair_covered(query: Query, partition: str, reference_partition: str) -> bool:
    """Return whether `query` compares `partition` with `reference_partition`.

    Several splits are compared with each other, and a single split with all earlier ones.
    """
    if not query.splits:
        return True
    return partition in query.splits and (len(query.splits) == 1 or reference_partition in query.splits)


def select_incomplete_routes(
    audit: "Audit", query: Query, routes: Sequence[IncompleteRoute]
) -> NotAssessed | None:
    """Combine those of `routes` that affect the splits which `query` compares. Return None if none does."""
    if not query.splits:
        return combine_incomplete_routes(routes)
    partitions = {"", *query.splits}
    if len(query.splits) == 1:
        partitions.update(takewhile(lambda split: split not in query.splits, audit.manifest.split_order))
    return combine_incomplete_routes([record for record in routes if record.partition in partitions])


def _get_leakage(audit: "Audit", query: Query) -> Leakage | NotAssessed:
    """A column that is not a group column has a result of its own."""
    if not query.column:
        return audit.leakage
    return audit.watched.get(resolve_column(audit, query.column), audit.leakage)


def _count_evaluated_rows(audit: "Audit", query: Query) -> int:
    """Count the evaluation rows that `query` covers. Raise NotAssessedError if there are none."""
    leakage = need(_get_leakage(audit, query))
    if not query.splits:
        return leakage.evaluated
    count_rows_in_splits(audit, query)  # raises for an empty split
    splits = [split for split in audit.manifest.split_order if split in query.splits]
    evaluated_splits = splits[1:] if len(splits) > 1 else splits
    row_count = sum(leakage.evaluated_by_partition.get(split, 0) for split in evaluated_splits)
    if not row_count:
        raise NotAssessedError(Cause.DATA, f"no split comes before '{splits[0]}', so nothing was checked")
    return row_count


def _filter_leaks(leaks: Sequence[Leak], query: Query) -> Sequence[Leak]:
    """Keep the matches that `query` covers, and the leaks that have one."""
    if not query.splits:
        return leaks
    covered_leaks = []
    for leak in leaks:
        matches = tuple(match for match in leak.ties if is_pair_covered(query, leak.side, match.against))
        if matches:
            covered_leaks.append(replace(leak, ties=matches))
    return covered_leaks


def _filter_crossings(
    audit: "Audit", query: Query, crossings: Sequence[CrossSplitGroup]
) -> Sequence[CrossSplitGroup]:
    _count_evaluated_rows(audit, query)  # raises if nothing was compared
    if not query.splits:
        return crossings
    covered_crossings = []
    for crossing in crossings:
        covered = replace(crossing, leaks=tuple(_filter_leaks(crossing.leaks, query)))
        first_leak = next((leak for leak, _ in covered.iter_matches()), None)
        if first_leak is not None:
            covered_crossings.append(replace(covered, rows=first_leak.rows))
    return covered_crossings


def _create_count_measure(get_leaks: _LeakGetter) -> _Measure:
    def measure_count(audit: "Audit", query: Query) -> FindingAggregate:
        _count_evaluated_rows(audit, query)  # raises if nothing was compared
        return FindingAggregate(_filter_leaks(get_leaks(audit), query), count_distinct_rows)

    return measure_count


def _create_fraction_measure(get_leaks: _LeakGetter) -> _Measure:
    def measure_fraction(audit: "Audit", query: Query) -> FindingAggregate:
        row_count = _count_evaluated_rows(audit, query)
        return FindingAggregate(
            _filter_leaks(get_leaks(audit), query), lambda leaks: count_distinct_rows(leaks) / row_count
        )

    return measure_fraction


def _require_complete_routes(measure: _Measure, *routes: Route) -> _Measure:
    """Wrap `measure`, so that its result is marked incomplete when one of `routes` is."""

    def measure_with_completeness(audit: "Audit", query: Query) -> FindingAggregate:
        aggregate = measure(audit, query)
        incomplete = [record for record in need(audit.leakage).incomplete_routes if record.route in routes]
        inventory = get_result_or_none(audit.inventory)
        # Waivers for all unreadable files accept that those files are not compared.
        if (
            incomplete
            and inventory
            and not audit.suppressions.drop_suppressed(inventory.unreadable, Scope.ALL)
        ):
            incomplete = [record for record in incomplete if record.route is not Route.COPY]
        return replace(aggregate, incomplete=select_incomplete_routes(audit, query, incomplete))

    return measure_with_completeness


def _get_leaks(audit: "Audit") -> Sequence[Leak]:
    return need(audit.leakage).leaks


def _get_suspects(audit: "Audit") -> Sequence[Leak]:
    return need(audit.suspects).rows


def _get_exact_leaks(audit: "Audit") -> Sequence[Leak]:
    need(audit.duplicates)
    return filter_leaks_by_route(need(audit.leakage), Route.EXACT)


def _measure_high_risk_families(audit: "Audit", query: Query) -> FindingAggregate:
    need(audit.duplicates)
    families = need(audit.leakage).families
    high_risk_families = [family for family in families if family.risk in (Risk.HIGH, Risk.CRITICAL)]
    return FindingAggregate(_filter_crossings(audit, query, high_risk_families))


def _measure_shared_groups(audit: "Audit", query: Query) -> FindingAggregate:
    column = None if query.column is None else resolve_column(audit, query.column)
    leakage = need(_get_leakage(audit, query))
    routes = [
        record
        for record in leakage.incomplete_routes
        if record.route is Route.GROUP and column in (None, record.column)
    ]
    incomplete = select_incomplete_routes(audit, query, routes)
    if column is None and not leakage.columns_checked and not incomplete:
        raise NotAssessedError(
            Cause.KIND, "the manifest has no group ids; name a column with --datacourt-group"
        )
    if column is not None and column not in leakage.columns_checked and not incomplete:
        raise NotAssessedError(
            Cause.DATA, f"column '{column}' has no ids on both sides, so nothing was checked"
        )
    crossings = [crossing for crossing in leakage.groups if column in (None, crossing.column)]
    return FindingAggregate(_filter_crossings(audit, query, crossings), incomplete=incomplete)


METRICS = (
    Metric(
        "leakage_eval_samples",
        Kind.COUNT,
        "Evaluation rows related to an earlier split by a file, a verified copy, a group id or a gap.",
        _require_complete_routes(_create_count_measure(_get_leaks), *Route),
        _FILTERS,
        requires=(Stage.LEAKAGE,),
        compares_splits=True,
    ),
    Metric(
        "leakage_eval_fraction",
        Kind.FRACTION,
        "The fraction of evaluation rows that leak.",
        _require_complete_routes(_create_fraction_measure(_get_leaks), *Route),
        _FILTERS,
        requires=(Stage.LEAKAGE,),
        compares_splits=True,
    ),
    Metric(
        "exact_cross_split_duplicates",
        Kind.COUNT,
        "Evaluation rows with the same bytes or pixels as a row of an earlier split.",
        _require_complete_routes(_create_count_measure(_get_exact_leaks), Route.COPY),
        _FILTERS,
        requires=(Stage.LEAKAGE, Stage.DUPLICATES),
        compares_splits=True,
    ),
    Metric(
        "leakage_findings_high",
        Kind.COUNT,
        "Duplicate families that cross splits at high or critical risk.",
        _require_complete_routes(_measure_high_risk_families, Route.COPY),
        _FILTERS,
        requires=(Stage.LEAKAGE, Stage.DUPLICATES),
        compares_splits=True,
    ),
    Metric(
        "groups_across_splits",
        Kind.COUNT,
        "Group ids that occur in more than one split or fold.",
        _measure_shared_groups,
        ("column", *_FILTERS),
        requires=(Stage.LEAKAGE, Stage.WATCHED),
        compares_splits=True,
    ),
    Metric(
        "suspect_eval_samples",
        Kind.COUNT,
        "Evaluation rows that are not leaks, but look like an earlier row or share its burst.",
        _create_count_measure(_get_suspects),
        _FILTERS,
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.LEAKAGE, Stage.SUSPECTS),
        compares_splits=True,
    ),
    Metric(
        "suspect_eval_fraction",
        Kind.FRACTION,
        "The fraction of evaluation rows that are suspects.",
        _create_fraction_measure(_get_suspects),
        _FILTERS,
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.LEAKAGE, Stage.SUSPECTS),
        compares_splits=True,
    ),
)
