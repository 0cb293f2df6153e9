"""The records, messages and metrics of the comparison with a base, of waivers, and of a loosened gate.

audit.json and the waivers file store the field names of these records, except those of Suppressions.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.checks.leakage.model import Leak, LeakageMatch
from pytest_datacourt.checks.statistics.model import DatasetProfile, Drift, DriftLevel
from pytest_datacourt.core.findings import (
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessed,
    Stage,
    compute_fingerprint,
    get_result_or_none,
    need,
)
from pytest_datacourt.core.headline import format_headline
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, count_rows_in_splits
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query, Scope, Value
from pytest_datacourt.core.text import format_capped_lines, format_count, format_value, humanize_name
from pytest_datacourt.manifest.model import TEST, Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

MODERATE_DRIFT = 0.05
STRONG_DRIFT = 0.15
_MAX_DIFF_SECTION_LINES = 10
_MAX_LISTED_WAIVERS = 50  # `datacourt waive` can add thousands. audit.json lists all of them.

# A relation id, then the digests of a row's path, cells and content, then its occurrence number.
EncodedIdentity = Annotated[str, Meta(pattern=r"^[\w-]+(/[0-9a-f]*){3}/\d{1,9}$")]
# Identifies a leakage match within one audit: the evaluation row, its partition, the partners' partition,
# the route and the group column.
MatchKey = tuple[int, str, str, str, str]


def get_match_key(leak: Leak, match: LeakageMatch) -> MatchKey:
    return leak.rows[0], leak.side, match.against, match.route, match.column


def get_fingerprint_kind(fingerprint: str) -> str:
    """Return "copy-leak" for "copy-leak-88ad755fa108"."""
    return fingerprint.rpartition("-")[0]


class Snapshot(Struct, frozen=True, kw_only=True):
    """What a later run needs in order to use this run as its base."""

    # One entry for each row.
    paths: Sequence[str]
    hashes: Sequence[str]  # the SHA-256 of the file, or "" if it was not read
    labels: Sequence[str]
    sides: Sequence[str]  # the partition: the split, or the fold if there is no split

    evaluation_sides: tuple[str, ...]
    groups: Sequence[str]  # a digest of each row's group ids
    facts: tuple[str, ...]  # the fingerprints of all findings
    facts_by_path: tuple[str, ...]  # the fingerprints that a run without images would compute
    dna: DatasetProfile | None
    # The rows on both ends of the leaks, by relation id. None in a snapshot of release 0.1.0.
    leak_members: Mapping[str, Sequence[int]] | None = None


class ChangeKind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    RELABELED = "relabelled"
    MOVED = "moved"
    RENAMED = "renamed"
    REPLACED = "replaced"  # the same path, with different content


def _select_change_redaction(change: "Change") -> Redaction:
    if change.kind is ChangeKind.RELABELED:
        return Redaction.LABEL
    if change.kind in (ChangeKind.ADDED, ChangeKind.REMOVED, ChangeKind.MOVED):
        return Redaction.PARTITION
    return Redaction.HIDE


class Change(Finding, frozen=True, kw_only=True):
    """A difference between a row and its version in the base. `rows` is empty for a removed row."""

    key_kinds = ("change",)
    stages = (Stage.COMPARISON,)

    kind: ChangeKind
    path: Annotated[str, Redaction.ROW_NAME]
    # The label, partition, path or file hash, depending on `kind`.
    before: Annotated[str, _select_change_redaction] = ""
    after: Annotated[str, _select_change_redaction] = ""
    sides: Annotated[tuple[str, ...], Redaction.PARTITION]  # the row's partitions in both versions

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "change", self.kind, self.path, self.before, self.after

    def format_message(self, manifest: Manifest) -> str:
        before, after = self.before or "none", self.after or "none"
        predicates = {
            ChangeKind.ADDED: f"was added to {after}" if self.after else "was added",
            ChangeKind.REMOVED: f"was removed from {before}" if self.before else "was removed",
            ChangeKind.RELABELED: f"was relabelled from '{before}' to '{after}'",
            ChangeKind.MOVED: f"was moved from {before} to {after}",
            ChangeKind.RENAMED: f"was renamed from {before}",
            ChangeKind.REPLACED: "was replaced with another image",
        }
        return f"{self.path} {predicates[self.kind]}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "undo these changes, or change the contract in a pull request of its own"


class FingerprintCounts(Struct, frozen=True, kw_only=True):
    """The numbers of fingerprints of one kind, relative to the base."""

    new: int
    fixed: int
    kept: int


class MetricChange(Struct, frozen=True):
    before: Annotated[Value | None, Redaction.METRIC_VALUE]
    after: Annotated[Value | None, Redaction.METRIC_VALUE]


class Comparison(CheckResult, frozen=True, kw_only=True):
    """The differences between a dataset and its base."""

    evidence = EvidenceType.MEASURED

    base: Annotated[str, Redaction.KEEP]  # the base's name in messages
    changes: tuple[Change, ...]
    evaluation_sides: Annotated[tuple[str, ...], Redaction.PARTITION]  # of either version
    turnover: Annotated[Mapping[str, FingerprintCounts], Redaction.KEEP]  # by kind, such as "copy-leak"
    trends: Annotated[Mapping[str, MetricChange], Redaction.KEEP]  # the metrics that differ, by name
    drift: tuple[Drift, ...] | NotAssessed


class Waiver(Struct, frozen=True, kw_only=True):
    """One entry of the waivers file."""

    finding: Annotated[str, Redaction.KEEP]  # a fingerprint
    reason: Annotated[str, Redaction.KEEP]
    owner: Annotated[str, Redaction.KEEP]
    expires: date | None = None  # the last day on which it applies
    about: Annotated[str, Redaction.CLEAR] = ""  # the finding's message
    by_path: Annotated[str | None, Redaction.KEEP] = None  # the fingerprint in a run without images

    # The fields of format version 2.
    manifest: Annotated[str | None, Redaction.KEEP] = None  # the finding's, relative to the waivers file
    column: Annotated[str | None, Redaction.KEEP] = None  # the group column of a group leak
    row: Annotated[EncodedIdentity | None, Redaction.CLEAR] = None  # the evaluation row of a leak
    partners: Annotated[tuple[EncodedIdentity, ...], Redaction.CLEAR] = ()  # its accepted partners


class Waivers(Struct, frozen=True, kw_only=True):
    """The waivers of `file`, by their state in one run."""

    file: Annotated[str, Redaction.KEEP] = ""
    applied: tuple[Waiver, ...] = ()
    stale: tuple[Waiver, ...] = ()  # the run checked for the finding, and it no longer exists
    expired: tuple[Waiver, ...] = ()
    unchecked: tuple[Waiver, ...] = ()  # of another manifest, or of a check that the run did not complete
    unmigrated_count: int = 0  # the applied waivers of leaks that record no partners


class Suppressions(Struct, frozen=True, kw_only=True):
    """The fingerprints that do not count against a rule, because they are waived or in the base."""

    row_keys: Sequence[str] = ()  # empty in a run that computes no fingerprint
    waived: frozenset[str] = frozenset()
    inherited: frozenset[str] = frozenset()  # from the base
    # For matches with a waived fingerprint: the partner rows that no waiver covers. The rows are () if a
    # version 1 waiver shows that the leak has grown, but not by which rows.
    unwaived_partners: Annotated[Mapping[MatchKey, tuple[int, ...]], Redaction.PARTITION] = {}
    # For matches with a waived or inherited fingerprint: those that neither a waiver nor the base covers.
    new_partners: Annotated[Mapping[MatchKey, tuple[int, ...]], Redaction.PARTITION] = {}

    def is_waived(self, finding: Finding) -> bool:
        return (
            bool(self.waived)
            and all(compute_fingerprint(key) in self.waived for key in finding.iter_keys(self.row_keys))
            and not _has_match_in(finding, self.unwaived_partners)
        )

    def is_in_base(self, finding: Finding) -> bool:
        """Return whether the base and the waivers together cover `finding`. False without a base."""
        fingerprints = map(compute_fingerprint, finding.iter_keys(self.row_keys))
        return (
            bool(self.inherited)
            and all(
                fingerprint in self.inherited or fingerprint in self.waived for fingerprint in fingerprints
            )
            and not _has_match_in(finding, self.new_partners)
        )

    def drop_suppressed(self, findings: Sequence[Finding], scope: Scope) -> Sequence[Finding]:
        """Return the findings, or the parts of them, that count against a rule with `scope`."""
        if not self.waived and scope is Scope.ALL:
            return findings
        is_suppressed = self.is_in_base if scope is Scope.NEW and self.inherited else self.is_waived
        return [
            finding.drop_suppressed_parts(is_suppressed) for finding in findings if not is_suppressed(finding)
        ]


def _has_match_in(finding: Finding, partners_by_match: Mapping[MatchKey, object]) -> bool:
    if not partners_by_match:
        return False
    return any(get_match_key(leak, match) in partners_by_match for leak, match in finding.iter_matches())


class LooseningKind(StrEnum):
    SETTING_CHANGED = "setting_changed"
    RULE_REMOVED = "rule_removed"
    RULE_WEAKENED = "rule_weakened"
    WAIVER_ADDED = "waiver_added"
    WAIVER_EXTENDED = "waiver_extended"  # the expiry date is later, or was removed
    WAIVER_WIDENED = "waiver_widened"  # it covers more partners or another finding
    NOT_COMPARED = "not_compared"  # the base's version of `file` cannot be loaded


class Loosening(Struct, frozen=True, kw_only=True):
    """A change since the base that may let a failing dataset pass.

    With `redact`, it is created without any image path or id.
    """

    kind: LooseningKind
    subject: Annotated[str, Redaction.KEEP]  # a setting's dotted key, a rule's name or a waiver's fingerprint
    before: Annotated[str, Redaction.KEEP] = ""
    after: Annotated[str, Redaction.KEEP] = ""
    file: Annotated[str, Redaction.KEEP]  # the settings, contract or waivers file, as messages show it
    line: int | None = None


_LOOSENING_TEMPLATES = {
    LooseningKind.SETTING_CHANGED: "setting {subject} changed from {before} to {after}",
    LooseningKind.RULE_REMOVED: "rule {subject} removed: {before}",
    LooseningKind.RULE_WEAKENED: "rule {subject} weakened from {before} to {after}",
    LooseningKind.WAIVER_ADDED: "waiver {subject} added: {after}",
    LooseningKind.WAIVER_EXTENDED: "waiver {subject} extended from {before} to {after}",
    LooseningKind.WAIVER_WIDENED: "waiver {subject} widened from {before} to {after}",
    LooseningKind.NOT_COMPARED: "not compared, because the base's version cannot be loaded: {before}",
}
_WAIVER_KINDS = (LooseningKind.WAIVER_ADDED, LooseningKind.WAIVER_EXTENDED, LooseningKind.WAIVER_WIDENED)


def format_comparison(comparison: Comparison) -> str:
    change_counts = Counter(change.kind for change in comparison.changes)
    changes = ", ".join(f"{change_counts[kind]:,} {kind}" for kind in ChangeKind if change_counts[kind])
    leak_counts = [counts for kind, counts in comparison.turnover.items() if kind.endswith("-leak")]
    totals = FingerprintCounts(
        new=sum(counts.new for counts in leak_counts),
        fixed=sum(counts.fixed for counts in leak_counts),
        kept=sum(counts.kept for counts in leak_counts),
    )
    return (
        f"Since {comparison.base}: {changes or 'no row changed'}; leakage matches: {_format_counts(totals)}."
    )


def format_diff(audit: "Audit") -> Iterator[str]:
    """Yield the lines that `datacourt diff` prints."""
    comparison, leakage = need(audit.comparison), get_result_or_none(audit.leakage)

    def format_findings(findings: Sequence[Finding]) -> list[str]:
        return format_capped_lines(
            findings, _MAX_DIFF_SECTION_LINES, lambda finding: finding.format_with_location(audit.manifest)
        )

    leaks = leakage.leaks if leakage else ()
    drifts = [
        drift for drift in get_result_or_none(comparison.drift) or () if drift.level is not DriftLevel.NONE
    ]
    change_lines = []
    for change_kind in ChangeKind:
        change_lines += format_findings(
            [change for change in comparison.changes if change.kind is change_kind]
        )
    sections = {
        "New leaks": format_findings([leak for leak in leaks if not audit.suppressions.is_in_base(leak)]),
        "Rows": change_lines,
        "Findings": [
            f"  {kind}: {_format_counts(counts)}"
            for kind, counts in comparison.turnover.items()
            if counts.new or counts.fixed
        ],
        "Metrics": [
            f"  {name}: {format_value(change.before)} -> {format_value(change.after)}"
            for name, change in comparison.trends.items()
        ],
        "Drift": format_capped_lines(drifts, _MAX_DIFF_SECTION_LINES, _format_drift),
    }
    yield format_comparison(comparison)
    for heading, lines in sections.items():
        if lines:
            yield from (heading, *lines)
    yield format_headline(audit)


def _format_counts(counts: FingerprintCounts) -> str:
    return f"{counts.new:,} new, {counts.fixed:,} fixed, {counts.kept:,} old"


def _format_drift(drift: Drift) -> str:
    return f"{humanize_name(drift.trait)} ({drift.subject or 'all'}): {drift.level}, {drift.amount:.2f}"


def format_gate_warnings(audit: "Audit") -> list[str]:
    """Return the first lines of a terminal summary."""
    heading = [format_loosening_heading(audit.loosened)] if audit.loosened else []
    return [*format_unchecked_leaks(audit), *heading, *format_loosening_items(audit.loosened)]


def format_unchecked_leaks(audit: "Audit") -> list[str]:
    """Return the warning that precedes every summary, or no line if error rules check every leak."""
    if not audit.unchecked_leak_count:
        return []
    images = format_count(audit.unchecked_leak_count, "leaking evaluation image")
    return [
        f"Unchecked leaks: no error rule checks {images}. "
        'Add this rule to a contract: {metric: leakage_eval_samples, op: "==", value: 0}'
    ]


def format_loosening_heading(loosened: Sequence[Loosening]) -> str:
    return f"The gate was loosened since the base: {format_count(len(loosened), 'change')}"


def format_loosening_items(loosened: Sequence[Loosening], indent: str = "  ") -> list[str]:
    """Return one line for each change. Only the list of waivers is truncated."""
    waivers = [change for change in loosened if change.kind in _WAIVER_KINDS]
    return [
        *(indent + describe_loosening(change) for change in loosened if change.kind not in _WAIVER_KINDS),
        *format_capped_lines(waivers, _MAX_LISTED_WAIVERS, describe_loosening, indent),
    ]


def describe_loosening(loosening: Loosening) -> str:
    location = f"{loosening.file}:{loosening.line}" if loosening.line else loosening.file
    text = _LOOSENING_TEMPLATES[loosening.kind].format(
        subject=loosening.subject, before=loosening.before, after=loosening.after
    )
    return f"{location}: {text}"


def _select_changes(audit: "Audit", query: Query) -> Sequence[Change]:
    changes: Sequence[Change] = need(audit.comparison).changes
    if query.splits:
        changes = [change for change in changes if not set(change.sides).isdisjoint(query.splits)]
    if not changes:
        # Rejects a misspelled split. One that lost every row has changes, and is not rejected.
        count_rows_in_splits(audit, query)
    return changes


def _measure_changes(kind: ChangeKind, audit: "Audit", query: Query) -> FindingAggregate:
    return FindingAggregate([change for change in _select_changes(audit, query) if change.kind is kind])


def _measure_test_set_changes(audit: "Audit", query: Query) -> FindingAggregate:
    """By default this covers the test split or, if there is none, all evaluation partitions."""
    partitions = need(audit.comparison).evaluation_sides
    if not partitions or TEST in partitions:
        partitions = (TEST,)
    changes = _select_changes(audit, Query(splits=query.splits or partitions))
    return FindingAggregate(
        [change for change in changes if change.kind is not ChangeKind.RENAMED], _count_paths
    )


def _count_paths(changes: Sequence[Change]) -> int:
    return len({change.path for change in changes})


def _measure_max_drift(audit: "Audit", query: Query) -> float:
    return max((drift.amount for drift in need(need(audit.comparison).drift)), default=0.0)


def _measure_drift_level(audit: "Audit", query: Query) -> str:
    levels = [drift.level for drift in need(need(audit.comparison).drift)]
    return max(levels, key=list(DriftLevel).index, default=DriftLevel.NONE)


_CHANGE_METRIC_DESCRIPTIONS = {
    ChangeKind.ADDED: "Rows that are not in the base.",
    ChangeKind.REMOVED: "Rows that are only in the base.",
    ChangeKind.RELABELED: "Rows whose label differs from the base.",
    ChangeKind.MOVED: "Rows whose split or fold differs from the base.",
    ChangeKind.REPLACED: "Paths whose image differs from the base.",
}

METRICS = (
    *(
        Metric(
            f"{kind}_samples",
            Kind.COUNT,
            description,
            partial(_measure_changes, kind),
            ("splits",),
            requires=(Stage.COMPARISON,),
        )
        for kind, description in _CHANGE_METRIC_DESCRIPTIONS.items()
    ),
    Metric(
        "test_set_changes",
        Kind.COUNT,
        "Test rows added, removed, moved, relabeled or replaced since the base. 0 freezes the test set.",
        _measure_test_set_changes,
        ("splits",),
        requires=(Stage.COMPARISON,),
    ),
    Metric(
        "max_drift",
        Kind.NUMBER,
        "The largest drift from the base of any distribution or class centroid in the dataset profile.",
        _measure_max_drift,
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.COMPARISON,),
    ),
    Metric(
        "drift_level",
        Kind.LEVEL,
        f"The largest drift as a level: moderate from {MODERATE_DRIFT}, strong from {STRONG_DRIFT}.",
        _measure_drift_level,
        levels=tuple(DriftLevel),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.COMPARISON,),
    ),
)
