"""Settings, results, finding and metrics of the group column checks."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.checks.capture.model import NonNegative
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
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, resolve_column
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_count, format_list
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

# A finding stores this many examples, each with this many rows, and only counts the others.
MAX_EXAMPLES = 20
MAX_ROWS_PER_EXAMPLE = 12
_MAX_DETAIL_LINES = 3
_MAX_LISTED_PARTITIONS = 10

Fraction = Annotated[float, Meta(ge=0, le=1)]


class GroupSettings(Struct, frozen=True, kw_only=True):
    """Thresholds for checking that each group column identifies what its name suggests."""

    collections: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Group columns whose ids each cover several objects. Common names, such as `patient_id`, are known."""
    max_missing_fraction: Fraction = 0.2
    """If a larger fraction of a split's or fold's rows has no id, group leakage is not measurable."""
    unique_share: Fraction = 0.95
    """A column is reported as nearly unique if this fraction of its rows have an id of their own."""
    mirror_share: Fraction = 0.95
    """Two columns are equivalent if they group this fraction of the rows in the same way."""
    cluster_seconds: NonNegative = 120.0
    """The gap between captures, in seconds, that separates the time clusters which ids are compared with."""
    moment_seconds: NonNegative = 5.0
    """Captures are simultaneous if they are within this many seconds and within `moment_metres`."""
    moment_metres: NonNegative = 10.0
    """Captures are simultaneous if they are within this many meters and within `moment_seconds`."""
    same_box_overlap: Fraction = 0.5
    """Boxes show one object from this intersection over union (within a frame: over the smaller box)."""
    agreeing_share: Fraction = 0.8
    """A column with an unrecognized name identifies objects if this fraction of its ids have one label."""
    target_span: NonNegative = 1.0
    """The targets of one id conflict if they span more than this many standard deviations of all targets."""
    constant_variance_share: Fraction = 0.1
    """A split or fold gets a warning if its target variance is at most this fraction of the overall one."""


class GroupIssueType(StrEnum):
    """The comment on each member defines the unit of a finding's `count` and of its examples."""

    MISSING_IDS = "missing_ids"  # a row whose id is blank or a placeholder
    PLACEHOLDER_IDS = "doubtful_ids"  # an id such as -1 or NA, which groups its rows but may mean "unknown"
    ID_VARIANTS = "spelling"  # an id that several raw values normalize to
    NEARLY_UNIQUE = "nearly_unique"  # a row whose id no other row has
    EQUIVALENT_TO_FRAME = "mirrors_frame"  # an id that corresponds to one source frame
    EQUIVALENT_TO_PREFIX = "mirrors_prefix"  # an id that corresponds to one file-name prefix
    REPEATED_IN_FRAME = "shared_in_frame"  # an id on separate boxes of one frame
    STATIONARY_BOX = "still_box"  # two ids on a box that does not move during a burst
    DUPLICATE_ACROSS_IDS = "split_picture"  # a duplicate cluster with several ids
    SCENE_ACROSS_IDS = "split_scene"  # two ids on images of one scene
    SIMULTANEOUS_CAPTURE = "split_moment"  # two ids with one time and position, in different partitions
    CONFLICTING_LABELS = "conflicting_labels"  # an id with several labels
    CONFLICTING_TARGETS = "conflicting_targets"  # an id whose targets span more than `target_span`


# The noun that the message counts, and the text that follows it.
_MESSAGE_PARTS = {
    GroupIssueType.MISSING_IDS: ("row", "with a blank or placeholder id, which links nothing"),
    GroupIssueType.PLACEHOLDER_IDS: ("id", "that may mean 'unknown', yet link their rows"),
    GroupIssueType.ID_VARIANTS: (
        "id",
        "with several spellings: each counts as one id here, but as several in code that compares text",
    ),
    GroupIssueType.NEARLY_UNIQUE: ("row", "with an id of their own: nearly unique ids group nothing"),
    GroupIssueType.EQUIVALENT_TO_FRAME: (
        "id",
        "identifying a source frame instead of an object, which the next frame shows again",
    ),
    GroupIssueType.EQUIVALENT_TO_PREFIX: ("id", "identifying a file-name prefix instead of an object"),
    GroupIssueType.REPEATED_IN_FRAME: (
        "id",
        "on several boxes of one frame, which must be different objects",
    ),
    GroupIssueType.STATIONARY_BOX: ("pair", "of ids on a box that does not move during a burst"),
    GroupIssueType.DUPLICATE_ACROSS_IDS: ("image", "with copies under several ids"),
    GroupIssueType.SCENE_ACROSS_IDS: ("pair", "of ids on images of one scene"),
    GroupIssueType.SIMULTANEOUS_CAPTURE: (
        "pair",
        "of ids captured at one time and position, in different splits",
    ),
    GroupIssueType.CONFLICTING_LABELS: ("id", "with conflicting labels"),
    GroupIssueType.CONFLICTING_TARGETS: ("id", "with conflicting targets"),
}


class GroupExample(Struct, frozen=True, kw_only=True, gc=False):
    ids: Annotated[tuple[str, ...], Redaction.ID]  # for MISSING_IDS, the raw cell value
    rows: tuple[int, ...]
    # The common frame or prefix, the conflicting labels, or the minimum and maximum target.
    values: Annotated[tuple[str, ...], Redaction.CLEAR] = ()


class GroupFinding(Finding, frozen=True, kw_only=True):
    """One issue of one column. `rows` are those of the examples in `cases`; for MISSING_IDS, all rows."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("group-column",)
    stages = (Stage.INVENTORY, Stage.GROUPS)

    column: Annotated[str, Redaction.KEEP]
    kind: GroupIssueType
    count: int
    cases: tuple[GroupExample, ...]
    # Every affected id. Empty if the issue concerns the column as a whole.
    ids: Annotated[tuple[str, ...], Redaction.ID] = ()

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        subjects = (
            [row_keys[row] for row in self.rows] if self.kind is GroupIssueType.MISSING_IDS else self.ids
        )
        return (("group-column", self.column, self.kind, subject) for subject in subjects or [""])

    def format_message(self, manifest: Manifest) -> str:
        noun, description = _MESSAGE_PARTS[self.kind]
        return f"column {self.column} has {format_count(self.count, noun)} {description}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "give each physical object one id, the same in every image of it"

    def format_details(self, manifest: Manifest) -> list[str]:
        lines = []
        for example in self.cases[:_MAX_DETAIL_LINES]:
            values = f" ({format_list(example.values)})" if example.values else ""
            lines.append(
                f"{format_list(map(repr, example.ids))}{values}: {manifest.format_lines(example.rows)}"
            )
        return lines


class GroupSize(Struct, frozen=True, kw_only=True, gc=False):
    id: Annotated[str, Redaction.ID]
    rows: int
    target_variance: float | None = None


class TargetSummary(Struct, frozen=True, kw_only=True):
    """The mean and variance of a numeric target within one split or fold."""

    side: Annotated[str, Redaction.PARTITION]  # a split name, or a fold such as "fold 3"
    rows: int
    mean: float
    variance: float
    constant_wins: bool  # the variance is so small that a constant predictor is hard to beat


class GroupColumn(Struct, frozen=True, kw_only=True):
    """Descriptive statistics of a group column. They are not findings."""

    name: Annotated[str, Redaction.KEEP]
    groups: int
    single_row_groups: int
    median_size: float
    largest: tuple[GroupSize, ...]  # up to MAX_EXAMPLES, largest first
    missing_ids: int  # rows
    within_group_variance: float | None  # of a numeric target, pooled over the groups
    mirrored_columns: Annotated[tuple[str, ...], Redaction.KEEP]  # those that group the rows as the ids do
    mirrors_time_clusters: bool
    mirrors_file_names: bool = False  # whether the ids correspond to file-name prefixes


class GroupCheckResult(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC

    findings: tuple[GroupFinding, ...]
    columns: tuple[GroupColumn, ...]
    target_variance: float | None = None  # over all rows
    target_spreads: tuple[TargetSummary, ...] = ()


def format_group_summaries(result: GroupCheckResult) -> Iterator[str]:
    """Yield a sentence about each column, and then those about the target variance."""
    yield from map(_format_column_summary, result.columns)
    summaries = result.target_spreads
    if result.target_variance is not None and summaries:
        variances = (f"{summary.side} {summary.variance:.3g}" for summary in summaries)
        yield (
            f"Target variance: {result.target_variance:.3g} overall; "
            f"{format_list(variances, _MAX_LISTED_PARTITIONS)}."
        )
    constant_partitions = [summary.side for summary in summaries if summary.constant_wins]
    if constant_partitions:
        yield (
            f"Warning: the target hardly varies in {format_list(constant_partitions)}, "
            "so a constant predictor would win there."
        )


def _format_column_summary(column: GroupColumn) -> str:
    parts = [format_count(column.groups, "id")]
    if column.largest:
        parts.append(f"median size {column.median_size:g}, largest {column.largest[0].rows:,}")
        parts.append(f"{column.single_row_groups:,} with one row")
    if column.missing_ids:
        parts.append(f"{format_count(column.missing_ids, 'row')} with no id")
    if column.within_group_variance is not None:
        parts.append(f"target variance within ids {column.within_group_variance:.3g}")
    equivalents = list(column.mirrored_columns)
    if column.mirrors_time_clusters:
        equivalents.append("time clusters")
    if column.mirrors_file_names:
        equivalents.append("file-name prefixes")
    suffix = f"; they mirror {format_list(equivalents)}" if equivalents else ""
    return f"Groups in {column.name}: {', '.join(parts)}{suffix}."


def _select_findings(audit: "Audit", query: Query) -> Sequence[GroupFinding]:
    """Return the findings of `query.column`, or of all group columns if it is None."""
    findings = need(audit.groups).findings
    if query.column is None:
        return findings
    column = resolve_column(audit, query.column)
    if column not in audit.manifest.groups:
        raise NotAssessedError(
            Cause.DATA, f"'{column}' is not a group column; name it with --datacourt-group"
        )
    return [finding for finding in findings if finding.column == column]


def _count_missing_ids(audit: "Audit", query: Query) -> FindingAggregate:
    findings = [
        finding for finding in _select_findings(audit, query) if finding.kind is GroupIssueType.MISSING_IDS
    ]
    return FindingAggregate(findings, lambda remaining: sum(finding.count for finding in remaining))


METRICS = (
    Metric(
        "missing_group_ids",
        Kind.COUNT,
        "Blank and placeholder cells in group columns.",
        _count_missing_ids,
        ("column", "scope"),
        requires=(Stage.GROUPS,),
    ),
    Metric(
        "group_column_findings",
        Kind.COUNT,
        "Evidence that a group column does not identify what its name suggests.",
        lambda audit, query: FindingAggregate(_select_findings(audit, query)),
        ("column", "scope"),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.GROUPS,),
    ),
)
