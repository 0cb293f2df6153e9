"""The settings, findings, results and metrics of the checks on capture times and positions."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.checks.leakage.metrics import is_pair_covered, select_incomplete_routes
from pytest_datacourt.checks.leakage.model import (
    IncompleteRoute,
    Leak,
    LeakageMatch,
    PartitionName,
    Route,
    describe_match,
)
from pytest_datacourt.core.commands import format_repair_command
from pytest_datacourt.core.findings import (
    Cause,
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessedError,
    Stage,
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
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_capped_lines, format_list, format_timestamp
from pytest_datacourt.manifest.model import Manifest, Position

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

NonNegative = Annotated[float, Meta(ge=0)]

_MAX_TABLE_ROWS = 8
_DATE_PREFIX_LENGTH = len("2024-01-31 ")


class GapUnit(StrEnum):
    SECONDS = "seconds"
    METRES = "metres"


class HoldoutSettings(Struct, frozen=True, kw_only=True):
    """The separation in time and position that the splits are claimed to have."""

    columns: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """The site or session columns that the test set holds out. Their values must not interleave in time."""
    gap_seconds: NonNegative | None = None
    """If set, rows in different partitions that were captured at most this many seconds apart are leaks."""
    gap_metres: NonNegative | None = None
    """If set, rows in different partitions that were captured at most this many meters apart are leaks."""
    max_missing_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.2
    """The fraction of a partition's rows that may lack a time or position before a gap is not measurable."""
    optional_gaps: tuple[GapUnit, ...] = ()
    """The declared gaps that are skipped in a run where no row has a time, or a position."""
    burst_seconds: NonNegative = 10.0
    """Images at most this many seconds apart form one burst. In different partitions they are suspects."""
    site_metres: NonNegative = 500.0
    """Values captured more than this many meters apart are different sites, even at the same time."""


class Captures(Struct, frozen=True, kw_only=True):
    """The time and position of each row. An implausible value, such as that of a reset clock, is None."""

    # Seconds since 1970. Each sequence as a whole is None if no row has a value.
    times: Annotated[Sequence[float | None] | None, Redaction.CLEAR]
    positions: Annotated[Sequence[Position | None] | None, Redaction.CLEAR]
    # `times`, plus dates and batch timestamps: too coarse to relate rows, but enough to order splits.
    coarse_times: Annotated[Sequence[float | None] | None, Redaction.CLEAR] = None
    # The sources of the values, and which values were rejected.
    notes: Annotated[tuple[str, ...], Redaction.MESSAGE] = ()


class NearestDistance(Finding, frozen=True, kw_only=True):
    """The distance between `rows`: an evaluation row, and the nearest row of one reference partition."""

    key_kinds = ()  # its key is that of a leak
    stages = (Stage.SPACING,)

    partition: PartitionName
    reference_partition: PartitionName
    route: Route  # TIME or LOCATION
    distance: float  # seconds or meters

    def to_match(self, route: Route) -> LeakageMatch:
        return LeakageMatch(
            route=route,
            against=self.reference_partition,
            partners=self.rows[1:],
            amount=self.distance,
        )

    def iter_matches(self) -> Iterator[tuple[Leak, LeakageMatch]]:
        return Leak(rows=self.rows[:1], side=self.partition, ties=(self.to_match(self.route),)).iter_matches()

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        # A distance that is too small is a leak, and is suppressed as that leak.
        yield self.to_match(self.route).build_key(self.partition, row_keys[self.rows[0]])

    def format_message(self, manifest: Manifest) -> str:
        row = self.rows[0]
        return f"{manifest.paths[row]} {describe_match(manifest, row, self.to_match(self.route))}"

    def format_fix(self, audit: "Audit") -> str | None:
        return format_repair_command(audit)


class TemporalOrderViolation(Finding, frozen=True, kw_only=True):
    """`rows` are an evaluation row and the latest row of an earlier split, which it does not follow."""

    key_kinds = ("early",)
    stages = (Stage.SPACING,)

    partition: PartitionName
    reference_partition: PartitionName

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "early", self.partition, row_keys[self.rows[0]]

    def format_message(self, manifest: Manifest) -> str:
        other_row = manifest.format_row(self.rows[1])
        return f"{manifest.paths[self.rows[0]]} was not taken after {other_row} in {self.reference_partition}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "split by time, so that every evaluation row follows training"


class Spacing(Struct, frozen=True, kw_only=True):
    """The result of the spacing stage: the distances between partitions, and their temporal order."""

    seconds: tuple[NearestDistance, ...]
    meters: tuple[NearestDistance, ...]
    order_violations: tuple[TemporalOrderViolation, ...]
    # The later and the earlier split of each pair whose order was checked.
    ordered_pairs: Annotated[tuple[tuple[str, str], ...], Redaction.PARTITION] = ()
    incomplete_gaps: tuple[IncompleteRoute, ...] = ()  # partitions with too few times or positions
    incomplete_order: tuple[IncompleteRoute, ...] = ()  # splits with too few dates to check their order


class Burst(Struct, frozen=True, kw_only=True, gc=False):
    """Two or more rows in time order, each captured within `burst_seconds` of the previous one."""

    rows: tuple[int, ...]
    start: Annotated[float, Redaction.TIME]  # seconds since 1970
    end: Annotated[float, Redaction.TIME]


class ValueInterval(Struct, frozen=True, kw_only=True, gc=False):
    """The time interval in which one value of a column occurs within one burst."""

    value: Annotated[str, Redaction.ID]
    rows: int  # a count
    first: Annotated[float, Redaction.TIME]
    last: Annotated[float, Redaction.TIME]
    splits: Annotated[tuple[str, ...], Redaction.PARTITION]  # of those rows


class Interleaving(Finding, frozen=True, kw_only=True):
    """Values of a site or session column whose time intervals overlap within one burst."""

    key_kinds = ("interleaved",)
    stages = (Stage.HOLDOUT,)

    column: Annotated[str, Redaction.KEEP]
    start: Annotated[float, Redaction.TIME]
    end: Annotated[float, Redaction.TIME]
    table: tuple[ValueInterval, ...]  # in order of first appearance

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (("interleaved", self.column, row_keys[row]) for row in self.rows)

    def format_message(self, manifest: Manifest) -> str:
        values = format_list(f"'{interval.value}'" for interval in self.table)
        return (
            f"{self.column} values {values} take turns within {self.end - self.start:.0f} s "
            f"from {format_timestamp(self.start)}, so they are one place and time"
        )

    def format_fix(self, audit: "Audit") -> str | None:
        return "hold out values that were really captured apart, or group by burst"

    def format_details(self, manifest: Manifest) -> list[str]:
        width = max(len(self.column), *(len(interval.value) for interval in self.table[:_MAX_TABLE_ROWS]))

        def format_interval(interval: ValueInterval) -> str:
            first, last = (
                format_timestamp(time)[_DATE_PREFIX_LENGTH:] for time in (interval.first, interval.last)
            )
            return (
                f"{interval.value:{width}}  {interval.rows:4}  {first}  {last}  {', '.join(interval.splits)}"
            )

        header = f"{self.column:{width}}  rows  first     last      splits"
        return [header, *format_capped_lines(self.table, _MAX_TABLE_ROWS, format_interval, indent="")]


class Holdout(CheckResult, frozen=True, kw_only=True):
    """The result of the holdout stage."""

    evidence = EvidenceType.MEASURED
    per_row_fields = ("bursts",)

    timed_rows: int  # a count
    bursts: tuple[Burst, ...]
    columns: Annotated[tuple[str, ...], Redaction.KEEP]  # the declared columns that were checked
    interleavings: tuple[Interleaving, ...]
    # In columns that are named like a site or a session, but are not declared as held out.
    undeclared: tuple[Interleaving, ...] = ()


def _measure_interleaved_values(audit: "Audit", query: Query) -> FindingAggregate:
    if query.column is None and not audit.settings.holdout.columns:
        raise NotAssessedError(Cause.KIND, "no holdout column is declared")
    holdout = need(audit.holdout)
    names = [query.column] if query.column else audit.settings.holdout.columns
    columns = [resolve_column(audit, name) for name in names]

    def count_values(findings: Sequence[Interleaving]) -> int:
        return len({(finding.column, interval.value) for finding in findings for interval in finding.table})

    return FindingAggregate(
        [finding for finding in holdout.interleavings if finding.column in columns], count_values
    )


def _measure_min_gap(audit: "Audit", query: Query, route: Route) -> FindingAggregate:
    spacing = need(audit.spacing)
    gaps, noun = (spacing.seconds, "capture times") if route is Route.TIME else (spacing.meters, "positions")
    count_rows_in_splits(audit, query)  # raises for an empty split
    routes = [record for record in spacing.incomplete_gaps if record.route is route]
    incomplete = select_incomplete_routes(audit, query, routes)
    covered_gaps = [gap for gap in gaps if is_pair_covered(query, gap.partition, gap.reference_partition)]
    if not covered_gaps and not incomplete:
        if not gaps:
            raise NotAssessedError(Cause.KIND, f"there are no usable {noun} on both sides of a split")
        raise NotAssessedError(Cause.DATA, f"these splits have no usable {noun}, so nothing was checked")
    return FindingAggregate(
        sorted(covered_gaps, key=lambda gap: gap.distance),
        lambda findings: min((gap.distance for gap in findings), default=math.inf),
        is_extreme=True,
        incomplete=incomplete,
    )


def _measure_order_violations(audit: "Audit", query: Query) -> FindingAggregate:
    spacing = need(audit.spacing)
    count_rows_in_splits(audit, query)  # raises for an empty split
    incomplete = select_incomplete_routes(audit, query, spacing.incomplete_order)
    if not incomplete and not any(is_pair_covered(query, *pair) for pair in spacing.ordered_pairs):
        cause = Cause.DATA if spacing.ordered_pairs else Cause.KIND
        raise NotAssessedError(cause, "there are no usable capture times on both sides of a split")
    violations = [
        finding
        for finding in spacing.order_violations
        if is_pair_covered(query, finding.partition, finding.reference_partition)
    ]
    return FindingAggregate(violations, count_distinct_rows, incomplete=incomplete)


METRICS = (
    Metric(
        "interleaved_holdout_values",
        Kind.COUNT,
        "Values of a held-out site or session column that interleave within one capture burst.",
        _measure_interleaved_values,
        ("column", "scope"),
        requires=(Stage.HOLDOUT,),
    ),
    Metric(
        "min_gap_seconds",
        Kind.NUMBER,
        "The shortest time between rows of different splits. An error rule on it makes closer rows leaks.",
        lambda audit, query: _measure_min_gap(audit, query, Route.TIME),
        ("splits", "scope"),
        requires=(Stage.SPACING,),
        gap_unit=GapUnit.SECONDS,
        is_minimum=True,
        compares_splits=True,
    ),
    Metric(
        "min_gap_metres",
        Kind.NUMBER,
        "The shortest distance between rows of different splits. An error rule makes closer rows leaks.",
        lambda audit, query: _measure_min_gap(audit, query, Route.LOCATION),
        ("splits", "scope"),
        requires=(Stage.SPACING,),
        gap_unit=GapUnit.METRES,
        is_minimum=True,
        compares_splits=True,
    ),
    Metric(
        "eval_before_train_samples",
        Kind.COUNT,
        "Evaluation rows not captured after all rows of earlier splits. 0 means that test follows train.",
        _measure_order_violations,
        ("splits", "scope"),
        requires=(Stage.SPACING,),
        compares_splits=True,
    ),
)
