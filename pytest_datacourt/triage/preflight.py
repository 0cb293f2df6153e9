"""Decides whether the dataset is ready for training, and lists what that decision could not check."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from pytest_datacourt.checks.coverage.model import GapLevel
from pytest_datacourt.checks.leakage.model import Route, combine_incomplete_routes, filter_leaks_by_route
from pytest_datacourt.checks.shortcuts.model import Strength
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import Cause, Finding, NotAssessed, get_result_or_none
from pytest_datacourt.manifest.model import Task
from pytest_datacourt.triage.model import (
    Preflight,
    PreflightIssue,
    PreflightIssueType,
    ReviewItem,
    ReviewStatus,
)

VERSION = "preflight-v1"

# The stages that the status depends on, with their names in `Preflight.not_checked`. A stage belongs here
# only if it produces a preflight issue or a review item. A crash of any stage blocks, listed or not.
_LABEL_BY_STAGE = {
    "inventory": "unreadable files",
    "duplicates": "copies",
    "leakage": "leakage",
    "suspects": "suspects",
    "quality": "quality",
    "labels": "labels",
    "shortcuts": "shortcuts",
    "coverage": "coverage",
}


def run_preflight(results: StageResults, items: Sequence[ReviewItem] | NotAssessed) -> Preflight:
    """Derive the blockers and warnings from the stage `results` and the review `items`."""
    not_assessed = results.not_assessed()
    if isinstance(items, NotAssessed):
        not_assessed["cases"] = items
    crash_reasons = {result.reason for result in not_assessed.values() if result.cause is Cause.FAILURE}
    issues = [
        PreflightIssue(check=PreflightIssueType.STAGE_FAILED, blocks=True, amount=1, subjects=(reason,))
        for reason in sorted(crash_reasons)
    ]
    issues += _check_leakage(results)
    issues += _check_unreadable_files(results)
    issues += _check_classes_by_split(results)
    issues += _check_class_sizes(results)
    issues += _check_shortcuts_and_coverage(results)
    issues += _check_review_items(results, get_result_or_none(items) or ())
    issues += _check_annotations(results)

    not_checked = {
        label: not_assessed[stage] for stage, label in _LABEL_BY_STAGE.items() if stage in not_assessed
    }
    not_checked.update(_iter_unchecked_leakage_types(results))
    return Preflight(
        blockers=tuple(issue for issue in issues if issue.blocks),
        warnings=tuple(issue for issue in issues if not issue.blocks),
        not_checked=not_checked,
        override=results.settings.preflight.override,
    )


def apply_waivers(preflight: Preflight, is_waived: Callable[[Finding], bool]) -> Preflight:
    """Turn each blocker that satisfies `is_waived` into a warning. A crash cannot be waived."""
    blockers, waived_issues = [], []
    for blocker in preflight.blockers:
        if blocker.check is not PreflightIssueType.STAGE_FAILED and is_waived(blocker):
            waived_issues.append(replace(blocker, blocks=False, waived=True))
        else:
            blockers.append(blocker)
    return replace(preflight, blockers=tuple(blockers), warnings=(*waived_issues, *preflight.warnings))


def _report_findings(
    check: PreflightIssueType,
    findings: Sequence[Finding],
    *,
    subjects: tuple[str, ...] = (),
    blocks: bool = False,
) -> Iterator[PreflightIssue]:
    """Yield one issue that counts `findings`, unless there are none."""
    if findings:
        yield PreflightIssue(
            check=check, blocks=blocks, amount=len(findings), subjects=subjects, findings=tuple(findings)
        )


def _report_subjects(
    check: PreflightIssueType, subjects: Sequence[str], *, blocks: bool = False
) -> Iterator[PreflightIssue]:
    """Yield one issue that counts `subjects`, unless there are none."""
    if subjects:
        yield PreflightIssue(check=check, blocks=blocks, amount=len(subjects), subjects=tuple(subjects))


def _check_leakage(results: StageResults) -> Iterator[PreflightIssue]:
    leakage = results.leakage
    if isinstance(leakage, NotAssessed):
        if leakage.cause is Cause.KIND:
            yield PreflightIssue(check=PreflightIssueType.NO_EVALUATION, amount=0)
        return
    block_exact_leaks = results.settings.preflight.block_exact_leaks
    yield from _report_findings(
        PreflightIssueType.EXACT_LEAKS, filter_leaks_by_route(leakage, Route.EXACT), blocks=block_exact_leaks
    )
    for column in results.manifest.groups:
        groups = [group for group in leakage.groups if group.column == column]
        yield from _report_findings(PreflightIssueType.SHARED_GROUPS, groups, subjects=(column,), blocks=True)
    yield from _report_findings(
        PreflightIssueType.DECLARED_GAP,
        filter_leaks_by_route(leakage, Route.TIME, Route.LOCATION),
        blocks=True,
    )
    yield from _report_findings(PreflightIssueType.COPY_LEAKS, filter_leaks_by_route(leakage, Route.COPY))


def _iter_unchecked_leakage_types(results: StageResults) -> Iterator[tuple[str, NotAssessed]]:
    """Yield the entries of `Preflight.not_checked` for a leakage stage that ran only in part."""
    leakage = get_result_or_none(results.leakage)
    if leakage is None:
        return
    if incomplete := combine_incomplete_routes(leakage.incomplete_routes):
        yield "part of the leakage count", incomplete
    if Route.GROUP not in leakage.routes_checked:
        if results.manifest.groups:
            yield "shared objects", NotAssessed(Cause.KIND, "there are no group ids on both sides")
        else:
            yield "shared objects", NotAssessed(Cause.KIND, "the manifest has no group ids")
    holdout = results.settings.holdout
    if holdout.gap_seconds is not None and Route.TIME not in leakage.routes_checked:
        yield "the declared gap in seconds", NotAssessed(Cause.KIND, "no capture times are known")
    if holdout.gap_metres is not None and Route.LOCATION not in leakage.routes_checked:
        yield "the declared gap in metres", NotAssessed(Cause.KIND, "no positions are known")


def _check_unreadable_files(results: StageResults) -> Iterator[PreflightIssue]:
    if inventory := get_result_or_none(results.inventory):
        unreadable_fraction = len(inventory.unreadable) / len(results.manifest)
        blocks = unreadable_fraction > results.settings.preflight.max_unreadable
        yield from _report_findings(PreflightIssueType.UNREADABLE, inventory.unreadable, blocks=blocks)


def _check_classes_by_split(results: StageResults) -> Iterator[PreflightIssue]:
    class_sizes, split_order = results.census.class_sizes, results.manifest.split_order
    is_classification = results.manifest.task is Task.CLASSIFICATION
    class_count = len(results.census.get_class_sizes())
    if is_classification and class_count < 2:
        yield PreflightIssue(check=PreflightIssueType.TOO_FEW_CLASSES, blocks=True, amount=class_count)
    training_classes = {label for split in split_order[:1] for label in class_sizes.get(split, ())}
    evaluation_classes = {label for split in split_order[1:] for label in class_sizes.get(split, ())}
    yield from _report_subjects(
        PreflightIssueType.CLASS_NOT_IN_TRAINING,
        sorted(evaluation_classes - training_classes),
        blocks=is_classification,
    )
    if evaluation_classes:
        yield from _report_subjects(
            PreflightIssueType.CLASS_NOT_IN_EVALUATION, sorted(training_classes - evaluation_classes)
        )


def _check_class_sizes(results: StageResults) -> Iterator[PreflightIssue]:
    statistics, settings = results.census, results.settings.preflight
    if statistics.imbalance > settings.max_imbalance:
        yield PreflightIssue(check=PreflightIssueType.IMBALANCE, amount=statistics.imbalance)
    small_classes = [
        size.label for size in statistics.get_class_sizes() if size.count < settings.min_class_size
    ]
    yield from _report_subjects(PreflightIssueType.SMALL_CLASSES, small_classes)


def _check_shortcuts_and_coverage(results: StageResults) -> Iterator[PreflightIssue]:
    if shortcuts := get_result_or_none(results.shortcuts):
        strong_cues = [cue.name for cue in shortcuts.cues if cue.strength is Strength.STRONG]
        yield from _report_subjects(PreflightIssueType.STRONG_SHORTCUTS, strong_cues)
    if coverage := get_result_or_none(results.coverage):
        urgent_gaps = [gap for gap in coverage.gaps if gap.level is GapLevel.HIGH]
        yield from _report_findings(PreflightIssueType.COVERAGE_GAPS, urgent_gaps)


def _check_review_items(results: StageResults, items: Sequence[ReviewItem]) -> Iterator[PreflightIssue]:
    """Only factual or disputed items can block. A model's prediction never does."""
    blocking_items = [
        item
        for item in items
        if item.is_urgent and (item.rests_on_fact or item.status is ReviewStatus.DISPUTED)
    ]
    if len(blocking_items) > results.settings.preflight.max_urgent_cases * len(results.manifest):
        yield from _report_findings(PreflightIssueType.URGENT_CASES, blocking_items, blocks=True)
    yield from _report_findings(PreflightIssueType.OPEN_CASES, [item for item in items if item.is_unresolved])


def _check_annotations(results: StageResults) -> Iterator[PreflightIssue]:
    statistics = results.census
    yield from _report_findings(
        PreflightIssueType.ANNOTATION_FAULTS, get_result_or_none(results.annotations) or ()
    )
    if len(statistics.annotation_versions) > 1:
        yield from _report_subjects(
            PreflightIssueType.MIXED_ANNOTATION_VERSIONS, list(statistics.annotation_versions)
        )
    unknown_fraction = statistics.unknown_provenance_fraction
    if unknown_fraction > results.settings.preflight.max_unknown_provenance:
        yield PreflightIssue(check=PreflightIssueType.PROVENANCE, amount=unknown_fraction)
