"""Rates the dataset's debt: the known work that it still needs, in eight dimensions."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from pytest_datacourt.checks.coverage.model import GapLevel
from pytest_datacourt.checks.leakage.model import Route
from pytest_datacourt.checks.quality.model import QualityLevel
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import NotAssessed, need, run_guarded
from pytest_datacourt.triage.model import (
    DebtDimension,
    DebtLevel,
    DebtSummary,
    LevelThresholds,
    RecommendedAction,
    ReviewItem,
)
from pytest_datacourt.triage.reason_codes import ReasonCode

VERSION = "debt-v1"

_LEVELS = list(DebtLevel)  # ascending
# This many MODERATE dimensions make the overall level at least HIGH.
_MODERATE_COUNT_FOR_HIGH = 3
# A label that only needs a routine review counts as this fraction of a row.
_ROUTINE_REVIEW_WEIGHT = 0.5
_POINTS_BY_GAP_LEVEL = {GapLevel.HIGH: 2, GapLevel.MEDIUM: 1, GapLevel.LOW: 0}
_POINTS_BY_MIN_IMBALANCE = {10: 3, 4: 1}  # descending


def assess_debt(results: StageResults, items: Sequence[ReviewItem]) -> DebtSummary:
    """Rate each dimension. The overall level is the highest among those that are assessed and scored."""
    thresholds, row_count = results.settings.debt, len(results.manifest)
    assessors: dict[str, Callable[[], DebtDimension]] = {
        "label": lambda: _classify_amount(sum(map(_get_label_weight, items)) / row_count, thresholds.label),
        "leakage": lambda: _assess_leakage(results, thresholds.leakage),
        "quality": lambda: _classify_amount(_count_low_quality_rows(results) / row_count, thresholds.quality),
        "coverage": lambda: _classify_amount(_count_coverage_points(results), thresholds.coverage),
        "shortcut": lambda: _classify_amount(need(results.shortcuts).max_cramers_v, thresholds.shortcut),
        "duplication": lambda: _classify_amount(
            _count_redundant_rows(results) / row_count, thresholds.duplication
        ),
        "review": lambda: _classify_amount(
            sum(item.is_urgent for item in items) / row_count, thresholds.review
        ),
        "provenance": lambda: _classify_amount(
            results.census.unknown_provenance_fraction, thresholds.provenance, scored=False
        ),
    }
    dimensions = {name: run_guarded(name, assess_dimension) for name, assess_dimension in assessors.items()}
    levels = [
        dimension.level
        for dimension in dimensions.values()
        if not isinstance(dimension, NotAssessed) and dimension.scored
    ]
    if levels.count(DebtLevel.MODERATE) >= _MODERATE_COUNT_FOR_HIGH:
        levels.append(DebtLevel.HIGH)
    return DebtSummary(level=max(levels, key=_LEVELS.index), dimensions=dimensions)


def _classify_amount(amount: float, thresholds: LevelThresholds, *, scored: bool = True) -> DebtDimension:
    return DebtDimension(amount, _LEVELS[bisect_right(thresholds, amount)], scored)


def _assess_leakage(results: StageResults, thresholds: LevelThresholds) -> DebtDimension:
    """Rate the leaked fraction of the evaluation rows. Any exact duplicate makes the level at least HIGH."""
    leakage = need(results.leakage)
    dimension = _classify_amount(leakage.leaked / leakage.evaluated, thresholds)
    if Route.EXACT in leakage.routes_found:
        return DebtDimension(dimension.amount, max(dimension.level, DebtLevel.HIGH, key=_LEVELS.index))
    return dimension


def _get_label_weight(item: ReviewItem) -> float:
    """Return how much `item` adds to the count of rows with a doubtful label."""
    if not item.is_unresolved:
        return 0
    if item.verdict in (RecommendedAction.STRONG_REVIEW, RecommendedAction.POSSIBLE_RELABEL):
        return 1
    if item.verdict is RecommendedAction.REVIEW and any(
        reason.code is ReasonCode.LABEL_SUSPICION for reason in item.reasons
    ):
        return _ROUTINE_REVIEW_WEIGHT
    return 0


def _count_low_quality_rows(results: StageResults) -> int:
    findings = need(results.quality).findings
    return len({finding.rows[0] for finding in findings if finding.level is not QualityLevel.LOW})


def _count_redundant_rows(results: StageResults) -> int:
    return sum(len(cluster.rows) - 1 for cluster in need(results.duplicates).families)


def _count_coverage_points(results: StageResults) -> int:
    gap_points = sum(_POINTS_BY_GAP_LEVEL[gap.level] for gap in need(results.coverage).gaps)
    imbalance = results.census.imbalance
    for min_imbalance, imbalance_points in _POINTS_BY_MIN_IMBALANCE.items():
        if imbalance >= min_imbalance:
            return gap_points + imbalance_points
    return gap_points
