"""The data that the HTML report displays: a representative selection of findings, and the coverage map.

The first findings of a long list are often alike, so lists are interleaved by type before they are cut.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from operator import attrgetter
from random import Random
from typing import NamedTuple, TypeVar

from pytest_datacourt.checks.coverage.model import CoverageGap
from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.leakage.model import (
    Leak,
    LeakageMatch,
    Route,
)
from pytest_datacourt.checks.quality.model import SEVERITY_BY_LEVEL, QualityFinding
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import EvidenceType, Finding, NotAssessed, get_result_or_none
from pytest_datacourt.core.partitions import format_fold
from pytest_datacourt.core.text import (
    humanize_name,
)
from pytest_datacourt.manifest.model import TEST, TRAIN, VALIDATION, Manifest
from pytest_datacourt.triage.model import RecommendedAction, ReviewItem
from pytest_datacourt.triage.reason_codes import ReasonPolarity, format_reason

Item = TypeVar("Item")
FindingType = TypeVar("FindingType", bound=Finding)
MapPositions = Sequence[tuple[float, float] | None]  # each row's x and y in [0, 1], or None if unreadable

MAP_SIZE = 1000  # the edge length of the map, in SVG user units
MAX_MAP_POINTS = 4000
_MAP_COLOR_COUNT = 9  # report.css defines color-0 to color-8, and color-other
_COLOR_CLASS_BY_SPLIT = {TRAIN: "color-0", TEST: "color-1", VALIDATION: "color-4"}  # as in image captions
# Routes are declared from the most to the least visually evident.
_RANK_BY_ROUTE = {route: rank for rank, route in enumerate(Route)}


class ContactSheet(NamedTuple):
    """The images of one group id."""

    id: str
    rows: Sequence[int]  # interleaved by partition
    cross_split_finding: Finding | None
    has_issue: bool  # a finding of the group column names the id


class MapLayer(NamedTuple):
    """The points of one class or split."""

    name: str
    color_class: str
    svg_path: str


def get_suppression_state(finding: Finding, audit: Audit) -> str:
    """Return "waived", "old" if the base has `finding` too, or "" if it is not suppressed."""
    if audit.suppressions.is_waived(finding):
        return "waived"
    return "old" if audit.suppressions.is_in_base(finding) else ""


def format_partitions(manifest: Manifest, row: int) -> str:
    """Return the split and the fold of `row`, such as "train, fold 3"."""
    partitions = []
    if manifest.splits and manifest.splits[row]:
        partitions.append(manifest.splits[row])
    if manifest.folds and manifest.folds[row]:
        partitions.append(format_fold(manifest.folds[row]))
    return ", ".join(partitions)


def interleave_by(items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[Item]:
    """Order `items` round-robin: the first item of each key, then the second of each, and so on."""
    count_by_key = Counter[Hashable]()

    def count_occurrence(item: Item) -> int:
        key = get_key(item)
        count_by_key[key] += 1
        return count_by_key[key]

    return sorted(items, key=count_occurrence)


def select_findings(findings: Sequence[FindingType], audit: Audit, max_count: int) -> list[FindingType]:
    """Return up to `max_count` findings. Suppressed ones come last, so they never displace a failing one."""
    unsuppressed = (finding for finding in findings if not get_suppression_state(finding, audit))
    selected = list(islice(unsuppressed, max_count))
    selected_ids = set(map(id, selected))
    remaining = (finding for finding in findings if id(finding) not in selected_ids)
    return [*selected, *islice(remaining, max_count - len(selected))]


def select_diverse_findings(
    findings: Sequence[FindingType], field_name: str, audit: Audit, max_count: int
) -> list[FindingType]:
    """Select findings with as many distinct values of the field `field_name` as possible."""
    return select_findings(interleave_by(findings, attrgetter(field_name)), audit, max_count)


def select_leaks(leaks: Sequence[Leak], audit: Audit, max_count: int) -> list[Leak]:
    """Select leaks of every route and of many ids, with copies and the most similar images first."""
    best_matches = {id(leak): sort_matches(leak)[0] for leak in leaks}

    def rank_leak(leak: Leak) -> tuple[int, float]:
        match = best_matches[id(leak)]
        is_similarity = match.route in (Route.LOOKALIKE, Route.POSSIBLE_COPY)
        return _RANK_BY_ROUTE[match.route], -match.amount if is_similarity else match.amount

    ordered_leaks = sorted(leaks, key=rank_leak)
    ordered_leaks = interleave_by(ordered_leaks, lambda leak: best_matches[id(leak)].value or leak.rows)
    ordered_leaks = interleave_by(ordered_leaks, lambda leak: best_matches[id(leak)].route)
    return select_findings(ordered_leaks, audit, max_count)


def sort_matches(leak: Leak) -> list[LeakageMatch]:
    """Put the most visually evident match first: a copy before another view of the same object."""
    return sorted(leak.ties, key=lambda match: _RANK_BY_ROUTE[match.route])


def select_families(
    families: Sequence[DuplicateCluster], audit: Audit, max_count: int
) -> list[DuplicateCluster]:
    """Select families with conflicting labels first, and then those that span partitions."""

    def rank_family(family: DuplicateCluster) -> tuple[bool, bool]:
        partitions = {format_partitions(audit.manifest, row) for row in family.rows}
        return not family.conflicting_labels, len(partitions) == 1

    return select_findings(sorted(families, key=rank_family), audit, max_count)


def select_cases(cases: Sequence[ReviewItem], audit: Audit, max_count: int) -> list[ReviewItem]:
    """Select the highest-priority cases of each verdict, except those that need no review."""
    reviewable_cases = [
        case for case in cases if case.verdict is not RecommendedAction.KEEP or case.is_unresolved
    ]
    return select_diverse_findings(reviewable_cases, "verdict", audit, max_count)


def group_reasons(case: ReviewItem) -> dict[ReasonPolarity, list[tuple[str, EvidenceType]]]:
    """Return the text and the evidence type of each reason of `case`, by polarity."""
    reasons_by_polarity: dict[ReasonPolarity, list[tuple[str, EvidenceType]]] = {
        polarity: [] for polarity in ReasonPolarity
    }
    for reason in case.reasons:
        reasons_by_polarity[reason.spec.polarity].append((format_reason(reason), reason.spec.evidence))
    return reasons_by_polarity


def sort_by_severity(findings: Sequence[QualityFinding]) -> list[QualityFinding]:
    return sorted(findings, key=lambda finding: -SEVERITY_BY_LEVEL[finding.level])


def build_contact_sheets(column: str, audit: Audit, max_count: int) -> list[ContactSheet]:
    """Alternate the cross-split ids of `column` with those that have an issue, then add the largest."""
    leakage, groups = get_result_or_none(audit.leakage), get_result_or_none(audit.groups)
    cross_split_groups = [group for group in leakage.groups if group.column == column] if leakage else []
    findings = [finding for finding in groups.findings if finding.column == column] if groups else []
    summaries = [summary for summary in groups.columns if summary.name == column] if groups else []

    cross_split_by_id = {group.value: group for group in cross_split_groups}
    cross_split_ids = [group.value for group in select_findings(cross_split_groups, audit, max_count)]
    issue_ids = dict.fromkeys(
        group_id for finding in findings for case in finding.cases for group_id in case.ids
    )
    flagged_ids = interleave_by(
        dict.fromkeys([*cross_split_ids, *issue_ids]), lambda group_id: group_id in cross_split_by_id
    )
    largest_ids = [group.id for summary in summaries for group in summary.largest]

    rows_by_id: dict[str, list[int]] = {group_id: [] for group_id in (*flagged_ids, *largest_ids) if group_id}
    for row, group_id in enumerate(audit.manifest.groups.get(column, ())):
        if group_id in rows_by_id:
            rows_by_id[group_id].append(row)
    selected_ids = [group_id for group_id, rows in rows_by_id.items() if rows][:max_count]
    return [
        ContactSheet(
            id=group_id,
            rows=interleave_by(rows_by_id[group_id], lambda row: format_partitions(audit.manifest, row)),
            cross_split_finding=cross_split_by_id.get(group_id),
            has_issue=group_id in issue_ids,
        )
        for group_id in selected_ids
    ]


def build_map_layers(positions: MapPositions, names: Sequence[str] | None) -> list[MapLayer]:
    """Group the points by `names`, each row's class or split. Rare names share one layer, drawn first.

    The other layers follow from the most to the least frequent, so that the small ones stay visible.
    """
    points = [(row, position) for row, position in enumerate(positions) if position]
    if len(points) > MAX_MAP_POINTS:
        # A random sample instead of every nth row, because manifests often cycle through their classes.
        points = Random(0).sample(points, MAX_MAP_POINTS)
    frequent_names = [name for name, _ in Counter(filter(None, names or ())).most_common(_MAP_COLOR_COUNT)]
    color_by_name = {name: f"color-{index}" for index, name in enumerate(frequent_names)}
    if color_by_name.keys() <= _COLOR_CLASS_BY_SPLIT.keys():
        color_by_name = {name: _COLOR_CLASS_BY_SPLIT[name] for name in color_by_name}

    segments_by_name: dict[str, list[str]] = defaultdict(list)
    for row, (x, y) in points:
        name = names[row] if names and names[row] in color_by_name else ""
        # A zero-length line with a round cap is the most compact SVG point.
        segments_by_name[name].append(f"M{x * MAP_SIZE:.0f} {y * MAP_SIZE:.0f}h0")
    default_name = "other" if color_by_name else "images"
    return [
        MapLayer(
            name or default_name, color_by_name.get(name, "color-other"), "".join(segments_by_name[name])
        )
        for name in ("", *frequent_names)
        if name in segments_by_name
    ]


def locate_gap_markers(positions: MapPositions, gaps: Sequence[CoverageGap]) -> list[tuple[int, int, int]]:
    """Return the 1-based number, x and y of each of `gaps` that lies in a region of the map."""
    markers = []
    for number, gap in enumerate(gaps, 1):
        position = positions[gap.rows[0]] if gap.regions and gap.rows else None
        if position:
            markers.append((number, round(position[0] * MAP_SIZE), round(position[1] * MAP_SIZE)))
    return markers


def group_not_assessed(audit: Audit) -> dict[str, list[str]]:
    """Return the stages, parts of stages and preflight checks that have no result, by reason."""
    results = {**audit.not_assessed(), **audit.preflight.not_checked}
    reasons = {humanize_name(name): result.reason for name, result in results.items()}
    if labels := get_result_or_none(audit.labels):
        reasons |= {f"labels of '{label}'": reason for label, reason in labels.classes_not_assessed.items()}
    if shortcuts := get_result_or_none(audit.shortcuts):
        reasons |= {f"shortcuts of '{label}'": "too few training rows" for label in shortcuts.skipped_classes}
        if isinstance(shortcuts.perturbation, NotAssessed):
            reasons["masked images"] = shortcuts.perturbation.reason
    baseline = get_result_or_none(audit.baseline)
    if baseline and isinstance(baseline.evaluation, NotAssessed):
        reasons["per-class scores"] = baseline.evaluation.reason
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    return names_by_reason
