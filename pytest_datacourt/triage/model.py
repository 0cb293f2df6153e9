"""Settings, results, messages and metrics of triage: review items, debt and preflight."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, ClassVar

from msgspec import Meta, Struct

from pytest_datacourt.checks.leakage.model import Leak, LeakageMatch
from pytest_datacourt.core.commands import format_repair_command, format_review_command
from pytest_datacourt.core.findings import (
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessed,
    Stage,
    need,
)
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, filter_by_splits
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_count, format_list, humanize_name
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.triage.reason_codes import (
    Reason,
    ReasonPolarity,
    format_reason,
)

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

Fraction = Annotated[float, Meta(ge=0, le=1)]
LevelThresholds = tuple[float, float, float]  # the lower bounds of MODERATE, HIGH and CRITICAL

_MAX_SUMMARY_REASONS = 2
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class TriageSettings(Struct, frozen=True, kw_only=True):
    """Thresholds that turn a row's label scores into the reason codes of its case."""

    high_model_disagreement: Fraction = 0.2
    """The model disagrees strongly if it predicts another class and the label's probability is below this."""
    model_disagreement: Fraction = 0.4
    """The model disagrees if it predicts another class and the label's probability is below this."""
    model_agreement: Fraction = 0.6
    """The model agrees if the label's probability is at least this."""
    neighbour_disagreement: Fraction = 0.35
    """The neighbors can disagree only if less than this fraction of them have the row's label."""
    neighbour_alternative: Fraction = 0.5
    """The neighbors can disagree only if at least this fraction of them have one other label."""
    neighbour_agreement: Fraction = 0.6
    """The neighbors agree if at least this fraction of them have the row's label."""
    outside_cluster: Fraction = 0.55
    """A row is outside its class from this centroid ratio. At 0.5, another class's centroid is as near."""
    inside_cluster: Fraction = 0.45
    """A row is inside its class below this centroid ratio."""
    low_density: Fraction = 0.05
    """A row is in a low-density region up to this density percentile, from 0 to 1."""
    high_self_influence: Fraction = 0.97
    """A row has high self-influence from this percentile, from 0 to 1."""
    harmed_failures: Annotated[int, Meta(ge=1)] = 2
    """A training row is reported as harmful if it contributes to this many evaluation errors."""


class DebtSettings(Struct, frozen=True, kw_only=True):
    """For each dimension of debt, the three values from which it is moderate, high and critical."""

    label: LevelThresholds = (0.01, 0.03, 0.08)
    """Open strong-review and relabel cases, plus half the open label reviews, as a fraction of the rows."""
    leakage: LevelThresholds = (0.005, 0.02, 0.05)
    """The fraction of evaluation rows that leak."""
    quality: LevelThresholds = (0.02, 0.05, 0.12)
    """The fraction of rows with a medium or high quality finding."""
    coverage: LevelThresholds = (2, 5, 9)
    """Points: 2 per high-priority gap, 1 per medium one, and 1 for a class imbalance of 4 or 3 for 10."""
    shortcut: LevelThresholds = (0.3, 0.5, 0.7)
    """The largest Cramér's V between a cue and the label."""
    duplication: LevelThresholds = (0.02, 0.05, 0.15)
    """The fraction of rows that duplicate another row."""
    review: LevelThresholds = (0.01, 0.03, 0.08)
    """Open high-priority cases, as a fraction of the rows."""
    provenance: LevelThresholds = (0.1, 0.5, 0.9)
    """The fraction of rows with neither a source nor a license. It does not affect `debt_level`."""


class PreflightSettings(Struct, frozen=True, kw_only=True):
    """The conditions under which preflight blocks or warns."""

    override: Annotated[Annotated[str, Meta(min_length=10)] | None, Redaction.KEEP] = None
    """A reason, of 10 characters or more, to proceed despite the blockers. Every output shows it."""
    block_exact_leaks: bool = True
    """Whether an exact copy across splits blocks. If false, it warns."""
    max_unreadable: Fraction = 0.2
    """Block if a larger fraction of the rows is unreadable. A smaller fraction warns."""
    max_urgent_cases: Fraction = 0.1
    """Block if a larger fraction of the rows has an open high-priority case of a leak, copy or dispute."""
    max_imbalance: Annotated[float, Meta(ge=1)] = 10
    """Warn if the largest class is more than this many times the size of the smallest."""
    min_class_size: Annotated[int, Meta(ge=0)] = 30
    """Warn about classes with fewer rows."""
    max_unknown_provenance: Fraction = 0.5
    """Warn if a larger fraction of the rows has neither a source nor a license."""


class RecommendedAction(StrEnum):
    """What to do with a row. `triage.cases.RULES` selects it."""

    LEAKAGE_ACTION_NEEDED = "LEAKAGE_ACTION_NEEDED"
    POSSIBLE_RELABEL = "POSSIBLE_RELABEL"
    STRONG_REVIEW = "STRONG_REVIEW"
    POSSIBLE_REMOVE = "POSSIBLE_REMOVE"
    REVIEW = "REVIEW"
    UNCERTAIN = "UNCERTAIN"
    LIKELY_RARE = "LIKELY_RARE"
    KEEP = "KEEP"


_HIGH_PRIORITY_ACTIONS = frozenset(
    {
        RecommendedAction.LEAKAGE_ACTION_NEEDED,
        RecommendedAction.POSSIBLE_RELABEL,
        RecommendedAction.STRONG_REVIEW,
        RecommendedAction.POSSIBLE_REMOVE,
    }
)
ADVICE_BY_ACTION = {
    RecommendedAction.LEAKAGE_ACTION_NEEDED: "Move or remove it",
    RecommendedAction.POSSIBLE_RELABEL: "Consider another label",
    RecommendedAction.STRONG_REVIEW: "Review it soon",
    RecommendedAction.POSSIBLE_REMOVE: "Consider removing it",
    RecommendedAction.REVIEW: "Review it",
    RecommendedAction.UNCERTAIN: "The label scorers disagree",
    RecommendedAction.LIKELY_RARE: "Probably keep it",
    RecommendedAction.KEEP: "Keep it",
}


_HEADING_BY_POLARITY = {
    ReasonPolarity.NEGATIVE: "Against",
    ReasonPolarity.POSITIVE: "For",
    ReasonPolarity.CONTEXT: "Also",
}


class Uncertainty(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


class ReviewStatus(StrEnum):
    OPEN = "open"
    DECIDED = "decided"  # all decisive reviews agree
    DISPUTED = "disputed"
    RESOLVED = "resolved"  # by adjudication


class ReviewItem(Finding, frozen=True, kw_only=True):
    """A review item ("case" in reports): one row, its reasons and the recommended action."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("case",)
    stages = (Stage.CASES, Stage.LABELS)

    verdict: RecommendedAction
    trace: tuple[int, ...]  # the numbers of all matching triage rules; the first determined `verdict`
    reasons: tuple[Reason, ...]
    uncertainty: Uncertainty
    strength: float  # of the evidence, 0 to 1
    impact: float  # on training or evaluation, 0 to 1
    priority: float  # 0 to 1
    rests_on_fact: bool  # whether `verdict` follows from a leak or a verified duplicate, without a model
    suggested_label: Annotated[str, Redaction.LABEL] = ""
    leaks: tuple[Leak, ...] = ()
    status: ReviewStatus = ReviewStatus.OPEN

    @property
    def is_unresolved(self) -> bool:
        """No review decision resolves a leak. Only a change to the data or a waiver does."""
        if self.leaks or self.status is ReviewStatus.DISPUTED:
            return True
        return self.status is ReviewStatus.OPEN and self.verdict is not RecommendedAction.KEEP

    @property
    def is_urgent(self) -> bool:
        return self.is_unresolved and (
            self.verdict in _HIGH_PRIORITY_ACTIONS or self.status is ReviewStatus.DISPUTED
        )

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        if self.leaks:
            return (key for leak in self.leaks for key in leak.iter_keys(row_keys))
        return iter([("case", self.verdict, row_keys[self.rows[0]])])

    def iter_matches(self) -> Iterator[tuple[Leak, LeakageMatch]]:
        return (pair for leak in self.leaks for pair in leak.iter_matches())

    def format_message(self, manifest: Manifest) -> str:
        def get_sort_key(reason: Reason) -> tuple[bool, float]:
            """Order negative reasons first, and then by descending weight."""
            return reason.spec.polarity is not ReasonPolarity.NEGATIVE, -reason.spec.weight

        top_reasons = sorted(self.reasons, key=get_sort_key)[:_MAX_SUMMARY_REASONS]
        summary = "; ".join(map(format_reason, top_reasons))
        return f"{manifest.paths[self.rows[0]]} is {self.verdict}: {summary}"

    def format_fix(self, audit: "Audit") -> str | None:
        return format_repair_command(audit) if self.leaks else format_review_command("review", audit)


class Rewording(Struct, frozen=True):
    """A review item's explanation, as rewritten by a plugin."""

    evidence: ClassVar[EvidenceType] = EvidenceType.LLM_EXPLANATION

    text: str
    unverified_numbers: tuple[str, ...]  # those in `text` that the original explanation lacks


class DebtLevel(StrEnum):
    LOW = "LOW"
    MODERATE = "MODERATE"
    HIGH = "HIGH"
    CRITICAL = "CRITICAL"


class DebtDimension(Struct, frozen=True):
    amount: float
    level: DebtLevel
    scored: bool = True  # whether it affects the overall level


class DebtSummary(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC

    level: DebtLevel
    dimensions: Annotated[Mapping[str, DebtDimension | NotAssessed], Redaction.KEEP]


class PreflightStatus(StrEnum):
    READY = "READY"
    READY_WITH_WARNINGS = "READY_WITH_WARNINGS"
    BLOCKED = "BLOCKED"


class PreflightIssueType(StrEnum):
    STAGE_FAILED = "stage_failed"
    UNREADABLE = "unreadable"
    TOO_FEW_CLASSES = "too_few_classes"
    CLASS_NOT_IN_TRAINING = "class_not_in_training"
    EXACT_LEAKS = "exact_leaks"
    SHARED_GROUPS = "shared_groups"
    DECLARED_GAP = "declared_gap"
    URGENT_CASES = "urgent_cases"
    NO_EVALUATION = "no_evaluation"
    CLASS_NOT_IN_EVALUATION = "class_not_in_evaluation"
    COPY_LEAKS = "copy_leaks"
    IMBALANCE = "imbalance"
    SMALL_CLASSES = "small_classes"
    STRONG_SHORTCUTS = "strong_shortcuts"
    COVERAGE_GAPS = "coverage_gaps"
    OPEN_CASES = "open_cases"
    PROVENANCE = "provenance"
    MIXED_ANNOTATION_VERSIONS = "mixed_annotation_versions"
    ANNOTATION_FAULTS = "annotation_faults"


def _select_issue_redaction(issue: "PreflightIssue") -> Redaction:
    match issue.check:
        case PreflightIssueType.STAGE_FAILED:
            return Redaction.MESSAGE
        case PreflightIssueType.MIXED_ANNOTATION_VERSIONS:
            return Redaction.ID
        case PreflightIssueType.SHARED_GROUPS | PreflightIssueType.STRONG_SHORTCUTS:
            return Redaction.KEEP
        case (
            PreflightIssueType.CLASS_NOT_IN_TRAINING
            | PreflightIssueType.CLASS_NOT_IN_EVALUATION
            | PreflightIssueType.SMALL_CLASSES
        ):
            return Redaction.LABEL
    return Redaction.HIDE


_FIX_BY_ISSUE_TYPE = {
    PreflightIssueType.CLASS_NOT_IN_TRAINING: "add training rows for these classes, or correct their labels",
    PreflightIssueType.TOO_FEW_CLASSES: "check the label column, or set `task:` in datacourt.yaml",
}


class PreflightIssue(Finding, frozen=True, kw_only=True):
    """A preflight blocker or warning."""

    key_kinds = ()  # "preflight" is not declared, because any stage can give rise to such a key
    stages = (Stage.PREFLIGHT,)

    rows: tuple[int, ...] = ()
    check: PreflightIssueType
    blocks: bool = False
    amount: float  # a count, or the ratio or fraction for IMBALANCE and PROVENANCE
    # The affected classes, column, cues or annotation versions, or a crashed stage's error message.
    subjects: Annotated[tuple[str, ...], _select_issue_redaction] = ()
    findings: tuple[Finding, ...] = ()  # those that `amount` counts, if any
    waived: bool = False  # a blocker that became a warning because all its keys are waived

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        if self.findings:
            return (key for finding in self.findings for key in finding.iter_keys(row_keys))
        return (("preflight", self.check, subject) for subject in self.subjects or [""])

    def iter_matches(self) -> Iterator[tuple[Leak, LeakageMatch]]:
        return (pair for finding in self.findings for pair in finding.iter_matches())

    def format_message(self, manifest: Manifest) -> str:
        return format_preflight_issue(self)

    def format_fix(self, audit: "Audit") -> str | None:
        return self.findings[0].format_fix(audit) if self.findings else _FIX_BY_ISSUE_TYPE.get(self.check)

    def get_fix_key(self) -> Hashable:
        return self.check, self.subjects

    def get_causes(self) -> Sequence[Finding]:
        return self.findings


class Preflight(Struct, frozen=True, kw_only=True):
    blockers: tuple[PreflightIssue, ...]
    warnings: tuple[PreflightIssue, ...]
    not_checked: Annotated[Mapping[str, NotAssessed], Redaction.KEEP]
    # The user's reason to proceed despite the blockers.
    override: Annotated[str | None, Redaction.KEEP] = None

    @property
    def status(self) -> PreflightStatus:
        return self.compute_status(self.blockers)

    def compute_status(self, unsuppressed_blockers: Sequence[Finding]) -> PreflightStatus:
        """Return the status if only `unsuppressed_blockers` count. A crash always blocks."""
        has_crashed = any(blocker.check is PreflightIssueType.STAGE_FAILED for blocker in self.blockers)
        if has_crashed or (unsuppressed_blockers and not self.override):
            return PreflightStatus.BLOCKED
        if self.blockers or self.warnings:
            return PreflightStatus.READY_WITH_WARNINGS
        return PreflightStatus.READY


def format_reasons(item: ReviewItem, polarity: ReasonPolarity) -> list[str]:
    """Return the texts of the reasons of `item` that have `polarity`."""
    return [format_reason(reason) for reason in item.reasons if reason.spec.polarity is polarity]


def format_explanation(item: ReviewItem) -> str:
    """Return the recommended action of `item`, followed by all its reasons."""
    sentences = [f"{ADVICE_BY_ACTION[item.verdict]}."]
    for polarity, heading in _HEADING_BY_POLARITY.items():
        texts = format_reasons(item, polarity)
        if texts:
            sentences.append(f"{heading}: {'; '.join(texts)}.")
    return " ".join(sentences)


def verify_rewording(text: str, original_text: str) -> Rewording:
    """Wrap a plugin's `text`, and record the numbers in it that `original_text` does not contain."""
    original_numbers = set(map(float, _NUMBER.findall(original_text)))
    new_numbers = [number for number in _NUMBER.findall(text) if float(number) not in original_numbers]
    return Rewording(text, tuple(dict.fromkeys(new_numbers)))


def format_preflight_issue(issue: PreflightIssue) -> str:
    count, subjects = issue.amount, format_list(issue.subjects)
    rows, classes = format_count(count, "evaluation row"), format_count(count, "class", "classes")
    sentence = {
        PreflightIssueType.STAGE_FAILED: subjects,
        PreflightIssueType.UNREADABLE: f"{format_count(count, 'file')} cannot be read",
        PreflightIssueType.TOO_FEW_CLASSES: (
            f"there {'is' if count == 1 else 'are'} {classes}; classification needs two"
        ),
        PreflightIssueType.CLASS_NOT_IN_TRAINING: f"{classes} in evaluation but not in training: {subjects}",
        PreflightIssueType.EXACT_LEAKS: f"{rows} with an exact copy in an earlier split",
        PreflightIssueType.SHARED_GROUPS: (
            f"{format_count(count, f'{subjects} value')} in more than one split"
        ),
        PreflightIssueType.DECLARED_GAP: f"{rows} closer to an earlier split than the declared gap",
        PreflightIssueType.URGENT_CASES: (
            f"{format_count(count, 'unresolved case')} of leaks, copies or disputes: too many"
        ),
        PreflightIssueType.NO_EVALUATION: "there is no evaluation split",
        PreflightIssueType.CLASS_NOT_IN_EVALUATION: (
            f"{classes} in training but not in evaluation: {subjects}"
        ),
        PreflightIssueType.COPY_LEAKS: f"{rows} with an edited copy in an earlier split",
        PreflightIssueType.IMBALANCE: f"the largest class is {count:.1f} times the smallest",
        PreflightIssueType.SMALL_CLASSES: (
            f"{format_count(count, 'small class', 'small classes')}: {subjects}"
        ),
        PreflightIssueType.STRONG_SHORTCUTS: (
            f"{format_count(count, 'strong shortcut')}: {humanize_name(subjects)}"
        ),
        PreflightIssueType.COVERAGE_GAPS: format_count(count, "high-priority coverage gap"),
        PreflightIssueType.OPEN_CASES: format_count(count, "open case"),
        PreflightIssueType.PROVENANCE: f"{count:.0%} of rows have no source or license",
        PreflightIssueType.MIXED_ANNOTATION_VERSIONS: f"annotation versions are mixed: {subjects}",
        PreflightIssueType.ANNOTATION_FAULTS: format_count(count, "annotation fault"),
    }[issue.check]
    return f"{sentence} (waived)" if issue.waived else sentence


def format_blockers(preflight: Preflight) -> list[str]:
    lines = [f"  - {format_preflight_issue(blocker)}" for blocker in preflight.blockers]
    if preflight.override:
        lines.append(f"  Overridden: {preflight.override}")
    return lines


def format_not_checked(preflight: Preflight) -> list[str]:
    """Return one entry for each distinct reason in `preflight.not_checked`."""
    names_by_reason = defaultdict(list)
    for name, result in preflight.not_checked.items():
        names_by_reason[result.reason].append(name)
    return [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]


def _make_item_counter(
    predicate: Callable[[ReviewItem], bool],
) -> Callable[["Audit", Query], FindingAggregate]:
    def count_items(audit: "Audit", query: Query) -> FindingAggregate:
        return FindingAggregate(
            filter_by_splits(audit, query, [item for item in need(audit.cases) if predicate(item)])
        )

    return count_items


METRICS = (
    Metric(
        "unresolved_strong_review_cases",
        Kind.COUNT,
        "Cases with the verdict STRONG_REVIEW that no review decision has resolved.",
        _make_item_counter(
            lambda item: item.is_unresolved and item.verdict is RecommendedAction.STRONG_REVIEW
        ),
        ("splits", "scope"),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.CASES,),
    ),
    Metric(
        "unresolved_high_priority_cases",
        Kind.COUNT,
        "Unresolved cases of strong review, relabeling, removal or leakage, and disputed ones.",
        _make_item_counter(lambda item: item.is_urgent),
        ("splits", "scope"),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.CASES,),
    ),
    Metric(
        "disputed_cases",
        Kind.COUNT,
        "Cases on which reviewers disagree, or that one of them escalated.",
        _make_item_counter(lambda item: item.status is ReviewStatus.DISPUTED),
        ("splits",),
        evidence=EvidenceType.HUMAN_DECISION,
        requires=(Stage.CASES,),
    ),
    Metric(
        "debt_level",
        Kind.LEVEL,
        "Dataset debt over its seven scored dimensions.",
        lambda audit, query: need(audit.debt).level,
        levels=tuple(DebtLevel),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.DEBT,),
    ),
    Metric(
        "preflight_status",
        Kind.LEVEL,
        "Whether the dataset is ready for training.",
        lambda audit, query: FindingAggregate(audit.preflight.blockers, audit.preflight.compute_status),
        ("scope",),
        tuple(PreflightStatus),
        requires=(Stage.PREFLIGHT,),
    ),
)
