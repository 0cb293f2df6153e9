"""Select and order the cases to review, to maximize their value within a budget."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_datacourt.config.settings import ReviewSettings
from pytest_datacourt.core.audit import Audit, get_row_hashes
from pytest_datacourt.core.findings import get_result_or_none, need
from pytest_datacourt.review.model import (
    Budget,
    Objective,
    QueueFilter,
    QueueItem,
    QueueRequest,
    ReviewHistories,
    ReviewHistory,
    ReviewQueue,
)
from pytest_datacourt.triage.model import RecommendedAction, ReviewItem, ReviewStatus, Uncertainty
from pytest_datacourt.triage.reason_codes import ReasonCode, ReasonTopic


class _Weights(NamedTuple):
    """The coefficients of the linear score that is a case's value."""

    risk: float
    impact: float
    uncertainty: float
    leakage: float
    label: float
    quality: float
    evaluation: float


_WEIGHTS = {
    Objective.BALANCED: _Weights(1, 0.6, 0.3, 0.6, 0.6, 0.3, 0.3),
    Objective.LEAKAGE: _Weights(0.5, 0.3, 0.1, 2, 0.2, 0.1, 0.1),
    Objective.LABEL_ERRORS: _Weights(0.8, 0.4, 0.2, 0.1, 2, 0.1, 0.2),
    Objective.MODEL_IMPACT: _Weights(0.5, 2, 0.2, 0.6, 0.5, 0.1, 0.2),
    Objective.QUALITY: _Weights(0.5, 0.2, 0.1, 0.1, 0.2, 2, 0.1),
}
_UNCERTAINTY_SCORES = {Uncertainty.LOW: 0.2, Uncertainty.MEDIUM: 0.5, Uncertainty.HIGH: 1.0}
_UNCERTAINTY_SCALE = 0.3
_EVALUATION_ROW_SCORE = 0.3
_LABEL_CONFLICT_SCORE = 0.5  # of two duplicates with different labels, one is wrong

_SLOW_VERDICTS = {
    RecommendedAction.POSSIBLE_RELABEL,
    RecommendedAction.STRONG_REVIEW,
    RecommendedAction.UNCERTAIN,
}
_SLOW_VERDICT_MINUTES = 0.5
_MINUTES_PER_DUPLICATE = 0.2
_MAX_DUPLICATE_MINUTES = 2
_MINUTES_TOLERANCE = 1e-9  # for the rounding error in the remaining budget

# A reason with one of these codes has the family's id as its subject, and its size as its amount.
_FAMILY_CODES = {ReasonCode.EXACT_DUPLICATE, ReasonCode.NEAR_DUPLICATE, ReasonCode.FAMILY_ROOT}
_MAX_CLASS_DISCOUNT_EXPONENT = 10


def select_extra_rows(audit: Audit, histories: ReviewHistories, request: QueueRequest) -> list[int]:
    """Return the rows that need a case for the queue, whether or not the audit has one.

    They are the reviewed rows and, for the objective LABEL_ERRORS, enough rows with the highest label
    error scores to fill the budget. The audit's threshold favors precision, and this objective recall.
    """
    hashes, labels, budget = get_row_hashes(audit), get_result_or_none(audit.labels), request.budget
    reviewed_rows = [row for row, image_sha256 in enumerate(hashes) if image_sha256 in histories]
    if request.objective is not Objective.LABEL_ERRORS or labels is None:
        return reviewed_rows
    scored_rows = (
        (label.error_score, hashes[row], row)  # the hash orders equal scores independently of the row order
        for row, label in enumerate(labels.rows)
        if label and hashes[row] not in histories
    )
    capacity = budget.items or math.ceil((budget.minutes or 0) / audit.settings.review.minutes_per_case)
    return [*reviewed_rows, *(row for _, _, row in heapq.nlargest(capacity, scored_rows))]


def build_queue(audit: Audit, histories: ReviewHistories, request: QueueRequest) -> ReviewQueue:
    hashes, settings = get_row_hashes(audit), audit.settings.review
    items = []
    for case in need(audit.cases):
        row = case.rows[0]
        if not _is_candidate(case, histories.get(hashes[row], ReviewHistory()), request):
            continue
        if request.stack is QueueFilter.OPEN and audit.suppressions.is_waived(case):
            continue
        items.append(
            QueueItem(
                case=case,
                path=audit.manifest.paths[row],
                image_sha256=hashes[row],
                value=_compute_value(case, audit, _WEIGHTS[request.objective]),
                minutes=_estimate_minutes(case, settings),
            )
        )
    # Identical files share one decision, so only the first case of each image, the most urgent, is kept.
    # It takes the position of the image's last case.
    item_by_image = {item.image_sha256: item for item in reversed(items)}
    candidates = list(reversed(item_by_image.values()))
    selected = tuple(_select_items(candidates, audit.manifest.labels, request.budget, settings))
    total_value = math.fsum(item.value for item in candidates)
    return ReviewQueue(
        objective=request.objective,
        stack=request.stack,
        items=selected,
        candidates=len(candidates),
        coverage=math.fsum(item.value for item in selected) / total_value if total_value else 1.0,
    )


def _is_candidate(case: ReviewItem, history: ReviewHistory, request: QueueRequest) -> bool:
    is_new_to_reviewer = all(review.reviewer != request.reviewer for review in history.reviews)
    match request.stack:
        case QueueFilter.OPEN:
            is_relevant = case.is_unresolved or request.objective is Objective.LABEL_ERRORS
            return is_new_to_reviewer and is_relevant and not history.effective_reviews
        case QueueFilter.SECOND_OPINION:
            return is_new_to_reviewer and history.status is ReviewStatus.DECIDED
        case QueueFilter.DISPUTED:
            return history.status is ReviewStatus.DISPUTED
        case QueueFilter.ALL:
            return True


def _compute_value(case: ReviewItem, audit: Audit, weights: _Weights) -> float:
    """Return the weighted score of `case`. Each topic has its own term, so a leak is no label error."""
    row, manifest, labels = case.rows[0], audit.manifest, get_result_or_none(audit.labels)
    label = labels.rows[row] if labels else None
    label_score = label.error_score if label else 0.0
    if any(reason.code is ReasonCode.DUPLICATE_LABEL_CONFLICT for reason in case.reasons):
        label_score = max(label_score, _LABEL_CONFLICT_SCORE)
    value = (
        weights.risk * case.priority
        + weights.impact * case.impact
        + weights.uncertainty * _UNCERTAINTY_SCALE * _UNCERTAINTY_SCORES[case.uncertainty]
        + weights.leakage * _get_topic_score(case, ReasonTopic.LEAKAGE)
        + weights.label * label_score
        + weights.quality * _get_topic_score(case, ReasonTopic.QUALITY)
    )
    if manifest.splits is not None and manifest.splits[row] in manifest.split_order[1:]:
        value += weights.evaluation * _EVALUATION_ROW_SCORE
    if case.verdict is RecommendedAction.LIKELY_RARE:
        value *= audit.settings.review.rare_discount
    return value


def _get_topic_score(case: ReviewItem, topic: ReasonTopic) -> float:
    return max((reason.amount for reason in case.reasons if reason.spec.topic is topic), default=0)


def _estimate_minutes(case: ReviewItem, settings: ReviewSettings) -> float:
    minutes = settings.minutes_per_case
    if case.verdict in _SLOW_VERDICTS:
        minutes += _SLOW_VERDICT_MINUTES
    family_size = max((reason.amount for reason in case.reasons if reason.code in _FAMILY_CODES), default=0)
    return minutes + min(_MINUTES_PER_DUPLICATE * family_size, _MAX_DUPLICATE_MINUTES)


def _select_items(
    candidates: Sequence[QueueItem], labels: Sequence[str] | None, budget: Budget, settings: ReviewSettings
) -> Iterator[QueueItem]:
    """Yield the items in the order of lazy greedy selection, until `budget` is exhausted.

    An item's gain is its value, discounted for the selected items of its class and family, and divided by
    its minutes if `budget` limits time. Gains only decrease, so an outdated one is an upper bound.
    """
    selected_families: set[str] = set()
    selected_class_counts: Counter[str] = Counter()

    def get_label(item: QueueItem) -> str:
        return labels[item.case.rows[0]] if labels else ""

    def compute_gain(item: QueueItem) -> float:
        exponent = min(selected_class_counts[get_label(item)], _MAX_CLASS_DISCOUNT_EXPONENT)
        discount = settings.class_discount**exponent
        if not selected_families.isdisjoint(_list_family_ids(item.case)):
            discount *= settings.family_discount
        cost = item.minutes if budget.minutes else 1
        return item.value * discount / cost

    # heapq implements a min-heap, so the gains are negated.
    heap = sorted((-compute_gain(item), index) for index, item in enumerate(candidates))
    remaining_minutes = budget.minutes or math.inf
    while heap and selected_class_counts.total() != budget.items:
        negated_bound, index = heapq.heappop(heap)
        item = candidates[index]
        if item.minutes > remaining_minutes + _MINUTES_TOLERANCE:
            continue
        gain = compute_gain(item)
        if gain < -negated_bound:
            heapq.heappush(heap, (-gain, index))
            continue
        remaining_minutes -= item.minutes
        selected_families.update(_list_family_ids(item.case))
        selected_class_counts[get_label(item)] += 1
        yield item


def _list_family_ids(case: ReviewItem) -> list[str]:
    return [reason.subject for reason in case.reasons if reason.code in _FAMILY_CODES]
