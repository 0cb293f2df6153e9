"""Builds a review item for each row with a finding: its reason codes, action, uncertainty and priority."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from msgspec import Struct

from pytest_datacourt.checks.duplicates.model import DuplicateResult, DuplicateType
from pytest_datacourt.checks.labels.model import (
    DynamicsCategory,
    Hypothesis,
    LabelAction,
    LabelAssessment,
    LabelScorer,
    RowDynamics,
    RowInfluence,
    RowLabel,
)
from pytest_datacourt.checks.leakage.model import Leak, Leakage, Risk, Route
from pytest_datacourt.checks.quality.model import SEVERITY_BY_LEVEL, QualityLevel
from pytest_datacourt.config.settings import Profile, Settings
from pytest_datacourt.core.audit import StageResults, get_row_hashes
from pytest_datacourt.core.findings import Cause, NotAssessed, NotAssessedError, get_result_or_none, need
from pytest_datacourt.triage.model import (
    RecommendedAction,
    ReviewItem,
    ReviewStatus,
    TriageSettings,
    Uncertainty,
)
from pytest_datacourt.triage.reason_codes import Reason, ReasonCode, ReasonPolarity, ReasonTopic

_STRENGTH_BY_RISK = {Risk.LOW: 0.3, Risk.MEDIUM: 0.6, Risk.HIGH: 0.85, Risk.CRITICAL: 1.0}
_CODE_BY_QUALITY_LEVEL = {
    QualityLevel.LOW: ReasonCode.MINOR_QUALITY_ISSUE,
    QualityLevel.MEDIUM: ReasonCode.QUALITY_ISSUE,
    QualityLevel.HIGH: ReasonCode.SEVERE_QUALITY_ISSUE,
}
_CODE_BY_DYNAMICS_CATEGORY = {
    DynamicsCategory.HARD: ReasonCode.HARD_TO_LEARN,
    DynamicsCategory.EASY: ReasonCode.EASY_TO_LEARN,
}
_CODE_BY_HYPOTHESIS = {
    Hypothesis.MISLABELED: ReasonCode.LIKELY_MISLABELLED,
    Hypothesis.RARE_VALID: ReasonCode.RARE_BUT_VALID,
}

_RowReason = tuple[int, Reason]

VERSION = "jury-v1"

_MODEL_DISAGREEMENTS = {ReasonCode.HIGH_MODEL_DISAGREEMENT, ReasonCode.MODEL_DISAGREEMENT}
# A row has at most one of the two model codes, so each member that it has stands for one label scorer.
_SCORER_DISAGREEMENTS = _MODEL_DISAGREEMENTS | {
    ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT,
    ReasonCode.OUTSIDE_CLASS_CLUSTER,
}
_UNANIMOUS_DISAGREEMENT = {
    ReasonCode.HIGH_MODEL_DISAGREEMENT,
    ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT,
    ReasonCode.OUTSIDE_CLASS_CLUSTER,
    ReasonCode.CONSISTENT_ALTERNATIVE_LABEL,
}
_EMBEDDING_AGREEMENT = {ReasonCode.NEIGHBORS_AGREE, ReasonCode.INSIDE_CLASS_CLUSTER}
_REVIEW_SIGNALS = _SCORER_DISAGREEMENTS | {
    ReasonCode.LEAKAGE_SUSPECTED,
    ReasonCode.NEAR_DUPLICATE,
    ReasonCode.SEVERE_QUALITY_ISSUE,
    ReasonCode.QUALITY_ISSUE,
    ReasonCode.LABEL_SUSPICION,
}

# The priority is a weighted sum of the action's severity, the strength and the impact, each from 0 to 1.
_SEVERITY_WEIGHT = 0.45
_STRENGTH_WEIGHT = 0.40
_IMPACT_WEIGHT = 0.15
_SEVERITY_BY_ACTION = {
    RecommendedAction.LEAKAGE_ACTION_NEEDED: 0.9,
    RecommendedAction.POSSIBLE_RELABEL: 0.85,
    RecommendedAction.STRONG_REVIEW: 0.8,
    RecommendedAction.POSSIBLE_REMOVE: 0.6,
    RecommendedAction.REVIEW: 0.5,
    RecommendedAction.UNCERTAIN: 0.45,
    RecommendedAction.LIKELY_RARE: 0.35,
    RecommendedAction.KEEP: 0.1,
}
_QUALITY_STRENGTH_FACTOR = 0.8
_SELF_INFLUENCE_IMPACT_FACTOR = 0.5
_IMPACT_PER_INFLUENCED_ERROR = 0.25
_MAX_COUNTED_ERRORS = 2
_EVALUATION_IMPACT_FACTOR = 0.6
_IMPACT_PER_DUPLICATE = 0.15

# These compare the total weights of the negative and the positive reasons: the smaller with the larger.
_MIN_CONFLICT_WEIGHT = 0.5
_MIN_CONFLICT_RATIO = 0.6
_MIN_DECISIVE_WEIGHT = 1
_MAX_DECISIVE_RATIO = 0.2


def is_privacy_scan_enabled(settings: Settings) -> bool:
    """Return whether `settings` enable the scan. A rule on a privacy metric can also request it."""
    return settings.privacy.scan or settings.profile is Profile.DEEP


def collect_reasons(results: StageResults, extra_rows: Iterable[int] = ()) -> dict[int, list[Reason]]:
    """Return the reasons for each row that has a finding or is in `extra_rows`.

    The reasons from findings come first. Those from label scorers and training follow, and add no rows.
    """
    settings = results.settings.jury
    labels, baseline = get_result_or_none(results.labels), get_result_or_none(results.baseline)
    dynamics, influence = get_result_or_none(results.dynamics), get_result_or_none(results.influence)
    reasons_by_row: dict[int, list[Reason]] = defaultdict(list, {row: [] for row in extra_rows})
    for row, reason in _iter_finding_reasons(results):
        reasons_by_row[row].append(reason)
    for row, reasons in reasons_by_row.items():
        row_label = labels.rows[row] if labels else None
        if labels and row_label:
            manifest_label = results.manifest.labels[row] if results.manifest.labels else ""
            reasons += _iter_scorer_reasons(row_label, manifest_label, labels, settings)
            if baseline and baseline.calibration.is_poor and not labels.own_model:
                reasons.append(
                    Reason(ReasonCode.MODEL_POORLY_CALIBRATED, amount=baseline.calibration.error_after)
                )
        reasons += _iter_training_reasons(
            dynamics.rows[row] if dynamics else None, influence.rows[row] if influence else None, settings
        )
    return reasons_by_row


def _iter_finding_reasons(results: StageResults) -> Iterator[_RowReason]:
    if leakage := get_result_or_none(results.leakage):
        yield from _iter_leakage_reasons(leakage)
    if suspects := get_result_or_none(results.suspects):
        for suspect in suspects.rows:
            yield suspect.rows[0], Reason(ReasonCode.LEAKAGE_SUSPECTED, Risk.LOW, _STRENGTH_BY_RISK[Risk.LOW])
    if duplicates := get_result_or_none(results.duplicates):
        yield from _iter_duplicate_reasons(duplicates)
    if quality := get_result_or_none(results.quality):
        for finding in quality.findings:
            code = _CODE_BY_QUALITY_LEVEL[finding.level]
            yield finding.rows[0], Reason(code, finding.issue, SEVERITY_BY_LEVEL[finding.level])
    if labels := get_result_or_none(results.labels):
        for row, row_label in enumerate(labels.rows):
            if row_label and row_label.action is not LabelAction.KEEP:
                yield from ((row, reason) for reason in _iter_label_error_reasons(row_label))
    yield from _iter_context_reasons(results)


def _iter_context_reasons(results: StageResults) -> Iterator[_RowReason]:
    """Yield the reasons that create a review item but never affect its recommended action.

    The action therefore does not depend on whether the privacy scan ran.
    """
    if shortcuts := get_result_or_none(results.shortcuts):
        for shortcut in shortcuts.findings:
            reason = Reason(ReasonCode.SHORTCUT_CUE, shortcut.cue, shortcut.cramers_v)
            yield from ((row, reason) for row in shortcut.rows)
    privacy = get_result_or_none(results.privacy)
    # A scan that only a rule requested creates no items, or adding that rule would change other metrics.
    if privacy and is_privacy_scan_enabled(results.settings):
        for finding in privacy.findings:
            yield finding.rows[0], Reason(ReasonCode.PRIVACY_FLAG, finding.kind, finding.count)


def _iter_leakage_reasons(leakage: Leakage) -> Iterator[_RowReason]:
    risk_by_cluster = {cluster.value: cluster.risk for cluster in leakage.families}
    for leak in leakage.leaks:
        risks = [
            risk_by_cluster.get(match.value, Risk.HIGH)
            if match.route in (Route.EXACT, Route.COPY)
            else Risk.HIGH
            for match in leak.ties
        ]
        risk = max(risks, key=_STRENGTH_BY_RISK.__getitem__)
        yield leak.rows[0], Reason(ReasonCode.LEAKAGE, risk, _STRENGTH_BY_RISK[risk])


def _iter_duplicate_reasons(duplicates: DuplicateResult) -> Iterator[_RowReason]:
    for cluster in duplicates.families:
        size = len(cluster.rows)
        yield cluster.rows[0], Reason(ReasonCode.FAMILY_ROOT, cluster.id, size)
        for edge in cluster.lineage:
            code = (
                ReasonCode.EXACT_DUPLICATE
                if edge.closeness is DuplicateType.EXACT
                else ReasonCode.NEAR_DUPLICATE
            )
            yield edge.row, Reason(code, cluster.id, size)
        # A chain is typically a video, whose frames may legitimately have different labels.
        if cluster.conflicting_labels and not cluster.is_chain:
            reason = Reason(ReasonCode.DUPLICATE_LABEL_CONFLICT, ", ".join(cluster.conflicting_labels))
            yield from ((row, reason) for row in cluster.rows)


def _iter_label_error_reasons(row_label: RowLabel) -> Iterator[Reason]:
    yield Reason(ReasonCode.LABEL_SUSPICION, row_label.action, row_label.error_score)
    diagnosis = row_label.diagnosis
    hypothesis = diagnosis.winner if diagnosis else None
    if diagnosis and hypothesis:
        code = _CODE_BY_HYPOTHESIS.get(hypothesis, ReasonCode.OTHER_HYPOTHESIS)
        yield Reason(code, hypothesis, diagnosis.scores[hypothesis])
    if row_label.is_rare_like and hypothesis is not Hypothesis.RARE_VALID:
        yield Reason(ReasonCode.RARE_BUT_VALID, Hypothesis.RARE_VALID)


def _iter_scorer_reasons(
    row_label: RowLabel, manifest_label: str, labels: LabelAssessment, settings: TriageSettings
) -> Iterator[Reason]:
    """Yield at most one reason per label scorer. An unreliable scorer yields only its `*_WEAK` code."""
    scorer_results = [
        (
            LabelScorer.MODEL,
            ReasonCode.MODEL_WITNESS_WEAK,
            _get_model_reason(row_label, manifest_label, settings),
        ),
        (LabelScorer.NEIGHBORS, ReasonCode.NEIGHBOR_WITNESS_WEAK, _get_neighbor_reason(row_label, settings)),
        (LabelScorer.CENTROID, ReasonCode.EMBEDDING_WITNESS_WEAK, _get_centroid_reason(row_label, settings)),
    ]
    weak_scorers = labels.weak_witnesses
    for scorer, weak_code, reason in scorer_results:
        if scorer in weak_scorers:
            yield Reason(weak_code, amount=labels.reliability[scorer])
        elif reason:
            yield reason
    are_all_reliable = not any(scorer in weak_scorers for scorer, _, _ in scorer_results)
    is_unanimous = row_label.predicted == row_label.other_label == row_label.nearest_other_class
    if are_all_reliable and is_unanimous and row_label.predicted != manifest_label:
        yield Reason(ReasonCode.CONSISTENT_ALTERNATIVE_LABEL, row_label.predicted)
    if row_label.density_percentile <= settings.low_density:
        yield Reason(ReasonCode.LOW_DENSITY_REGION, amount=row_label.density_percentile)


def _get_model_reason(row_label: RowLabel, manifest_label: str, settings: TriageSettings) -> Reason | None:
    probability = row_label.given_probability
    if row_label.predicted != manifest_label and probability < settings.model_disagreement:
        is_high = probability < settings.high_model_disagreement
        code = ReasonCode.HIGH_MODEL_DISAGREEMENT if is_high else ReasonCode.MODEL_DISAGREEMENT
        return Reason(code, row_label.predicted, probability)
    if probability >= settings.model_agreement:
        return Reason(ReasonCode.MODEL_AGREES, amount=probability)
    return None


def _get_neighbor_reason(row_label: RowLabel, settings: TriageSettings) -> Reason | None:
    same_fraction, other_fraction = row_label.same_label_fraction, row_label.other_label_fraction
    if same_fraction < settings.neighbour_disagreement and other_fraction >= settings.neighbour_alternative:
        return Reason(ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT, row_label.other_label, other_fraction)
    if same_fraction >= settings.neighbour_agreement:
        return Reason(ReasonCode.NEIGHBORS_AGREE, amount=same_fraction)
    return None


def _get_centroid_reason(row_label: RowLabel, settings: TriageSettings) -> Reason | None:
    ratio = row_label.centroid_ratio
    if ratio >= settings.outside_cluster:
        return Reason(ReasonCode.OUTSIDE_CLASS_CLUSTER, row_label.nearest_other_class, ratio)
    if ratio < settings.inside_cluster:
        return Reason(ReasonCode.INSIDE_CLASS_CLUSTER, amount=ratio)
    return None


def _iter_training_reasons(
    dynamics: RowDynamics | None, influence: RowInfluence | None, settings: TriageSettings
) -> Iterator[Reason]:
    if dynamics:
        code = _CODE_BY_DYNAMICS_CATEGORY.get(dynamics.category, ReasonCode.UNSTEADY_IN_TRAINING)
        yield Reason(code, dynamics.category, dynamics.confidence)
    if influence and influence.percentile >= settings.high_self_influence:
        yield Reason(ReasonCode.HIGH_SELF_INFLUENCE, amount=influence.percentile)
    if influence and influence.influenced_error_count >= settings.harmed_failures:
        yield Reason(ReasonCode.HARMS_EVAL_FAILURES, amount=influence.influenced_error_count)


class TriageRule(Struct, frozen=True):
    """Recommends `action` for a row whose set of reason codes satisfies `matches`."""

    action: RecommendedAction
    description: str  # for the HTML report
    matches: Callable[[Set[ReasonCode]], bool]
    is_factual: bool = False  # it depends on a leak or a verified duplicate, and on no model


def _has_harmful_quality_issue(codes: Set[ReasonCode]) -> bool:
    affects_model = ReasonCode.HARD_TO_LEARN in codes or not codes.isdisjoint(_MODEL_DISAGREEMENTS)
    return (
        ReasonCode.SEVERE_QUALITY_ISSUE in codes and affects_model and ReasonCode.RARE_BUT_VALID not in codes
    )


# The first rule that matches decides. Reports store the rule numbers, so the order is fixed.
RULES = (
    TriageRule(
        RecommendedAction.LEAKAGE_ACTION_NEEDED,
        "a leak",
        lambda codes: ReasonCode.LEAKAGE in codes,
        is_factual=True,
    ),
    TriageRule(
        RecommendedAction.POSSIBLE_REMOVE,
        "an exact copy with the same label",
        lambda codes: (
            ReasonCode.EXACT_DUPLICATE in codes and ReasonCode.DUPLICATE_LABEL_CONFLICT not in codes
        ),
        is_factual=True,
    ),
    TriageRule(
        RecommendedAction.STRONG_REVIEW,
        "copies with different labels",
        lambda codes: ReasonCode.DUPLICATE_LABEL_CONFLICT in codes,
        is_factual=True,
    ),
    TriageRule(
        RecommendedAction.POSSIBLE_REMOVE,
        "a severe quality finding that affects the model",
        _has_harmful_quality_issue,
    ),
    TriageRule(
        RecommendedAction.POSSIBLE_RELABEL,
        "every label scorer predicts the same other label",
        lambda codes: codes >= _UNANIMOUS_DISAGREEMENT and ReasonCode.SEVERE_QUALITY_ISSUE not in codes,
    ),
    TriageRule(
        RecommendedAction.LIKELY_RARE,
        "rare, with no agreed other label",
        lambda codes: (
            ReasonCode.RARE_BUT_VALID in codes and ReasonCode.CONSISTENT_ALTERNATIVE_LABEL not in codes
        ),
    ),
    TriageRule(
        RecommendedAction.STRONG_REVIEW,
        "two label scorers disagree with the label",
        lambda codes: len(codes & _SCORER_DISAGREEMENTS) >= 2,
    ),
    TriageRule(
        RecommendedAction.UNCERTAIN,
        "only the model disagrees with the label",
        lambda codes: not codes.isdisjoint(_MODEL_DISAGREEMENTS) and codes >= _EMBEDDING_AGREEMENT,
    ),
    TriageRule(
        RecommendedAction.REVIEW, "at least one signal", lambda codes: not codes.isdisjoint(_REVIEW_SIGNALS)
    ),
    TriageRule(RecommendedAction.KEEP, "no negative reason", lambda codes: True),
)


def match_rules(codes: Set[ReasonCode]) -> tuple[int, ...]:
    """Return the 1-based numbers of the RULES that `codes` satisfy."""
    return tuple(number for number, rule in enumerate(RULES, 1) if rule.matches(codes))


def triage_rows(
    results: StageResults, status_by_hash: Mapping[str, ReviewStatus], extra_rows: Iterable[int] = ()
) -> tuple[ReviewItem, ...]:
    """Return the review items by descending priority.

    `status_by_hash` is keyed by the image's SHA-256. Disputed rows and `extra_rows` get an item even
    without a finding. Raise NotAssessedError if quality was not assessed, or if the duplicate or label
    stage crashed.
    """
    need(results.quality)
    for result in (results.duplicates, results.labels):
        if isinstance(result, NotAssessed) and result.cause is Cause.FAILURE:
            raise NotAssessedError(result.cause, result.reason)
    hashes = get_row_hashes(results)
    statuses = [status_by_hash.get(image_hash, ReviewStatus.OPEN) for image_hash in hashes]
    disputed_rows = [row for row, status in enumerate(statuses) if status is ReviewStatus.DISPUTED]
    leaks_by_row: dict[int, list[Leak]] = defaultdict(list)
    if leakage := get_result_or_none(results.leakage):
        for leak in leakage.leaks:
            leaks_by_row[leak.rows[0]].append(leak)
    items = [
        _build_review_item(row, reasons, leaks_by_row.get(row, ()), statuses[row], results)
        for row, reasons in collect_reasons(results, [*disputed_rows, *extra_rows]).items()
    ]
    locations = results.manifest.locations
    items.sort(key=lambda item: (-item.priority, hashes[item.rows[0]], locations[item.rows[0]]))
    return tuple(items)


def _build_review_item(
    row: int, reasons: Sequence[Reason], leaks: Sequence[Leak], status: ReviewStatus, results: StageResults
) -> ReviewItem:
    reason_by_code = {reason.code: reason for reason in reasons}
    rule_numbers = match_rules(reason_by_code.keys())
    rule = RULES[rule_numbers[0] - 1]
    strength = _compute_strength(row, reasons, results)
    impact = _compute_impact(row, reason_by_code, strength, results)
    severity = _SEVERITY_BY_ACTION[rule.action]
    priority = _SEVERITY_WEIGHT * severity + _STRENGTH_WEIGHT * strength + _IMPACT_WEIGHT * impact
    alternative = reason_by_code.get(ReasonCode.CONSISTENT_ALTERNATIVE_LABEL)
    return ReviewItem(
        rows=(row,),
        verdict=rule.action,
        trace=rule_numbers,
        reasons=tuple(reasons),
        uncertainty=_classify_uncertainty(
            rule, reasons, has_influence=get_result_or_none(results.influence) is not None
        ),
        strength=strength,
        impact=impact,
        priority=round(priority, 4),
        rests_on_fact=rule.is_factual,
        suggested_label=alternative.subject if alternative else "",
        leaks=tuple(leaks),
        status=status,
    )


def _compute_strength(row: int, reasons: Sequence[Reason], results: StageResults) -> float:
    """Return the largest of the label error score, the leakage risk and the quality severity (0 to 1)."""
    labels = get_result_or_none(results.labels)
    row_label = labels.rows[row] if labels else None
    strength = row_label.error_score if row_label else 0.0
    for reason in reasons:
        if reason.spec.topic is ReasonTopic.LEAKAGE:
            strength = max(strength, reason.amount)
        elif reason.spec.topic is ReasonTopic.QUALITY:
            strength = max(strength, _QUALITY_STRENGTH_FACTOR * reason.amount)
    return max(strength, 0.0)


def _compute_impact(
    row: int, reason_by_code: Mapping[ReasonCode, Reason], strength: float, results: StageResults
) -> float:
    """Return the row's largest effect on training, on the evaluation score or through duplicates (0 to 1)."""
    impacts = [0.0]
    influence = get_result_or_none(results.influence)
    row_influence = influence.rows[row] if influence else None
    if row_influence:
        error_count = min(row_influence.influenced_error_count, _MAX_COUNTED_ERRORS)
        impacts.append(
            _SELF_INFLUENCE_IMPACT_FACTOR * row_influence.percentile
            + _IMPACT_PER_INFLUENCED_ERROR * error_count
        )
    manifest = results.manifest
    if manifest.splits is not None and manifest.splits[row] in manifest.split_order[1:]:
        impacts.append(_EVALUATION_IMPACT_FACTOR * strength)
    duplicate_reason = reason_by_code.get(ReasonCode.EXACT_DUPLICATE) or reason_by_code.get(
        ReasonCode.NEAR_DUPLICATE
    )
    if duplicate_reason:
        cluster_size = duplicate_reason.amount
        impacts.append(min(1.0, _IMPACT_PER_DUPLICATE * cluster_size))
    return max(impacts)


def _classify_uncertainty(rule: TriageRule, reasons: Sequence[Reason], *, has_influence: bool) -> Uncertainty:
    """Rate how one-sided `reasons` are. `has_influence` says whether the influence stage has a result."""
    if rule.is_factual:
        return Uncertainty.LOW
    smaller_weight, larger_weight = sorted(
        sum(reason.spec.weight for reason in reasons if reason.spec.polarity is polarity)
        for polarity in (ReasonPolarity.NEGATIVE, ReasonPolarity.POSITIVE)
    )
    if smaller_weight >= _MIN_CONFLICT_WEIGHT and smaller_weight >= _MIN_CONFLICT_RATIO * larger_weight:
        return Uncertainty.HIGH
    is_tentative = rule.action in (RecommendedAction.UNCERTAIN, RecommendedAction.LIKELY_RARE)
    is_poorly_calibrated = any(reason.code is ReasonCode.MODEL_POORLY_CALIBRATED for reason in reasons)
    if is_tentative or is_poorly_calibrated or not has_influence:
        return Uncertainty.MEDIUM
    if larger_weight >= _MIN_DECISIVE_WEIGHT and smaller_weight <= _MAX_DECISIVE_RATIO * larger_weight:
        return Uncertainty.LOW
    return Uncertainty.MEDIUM
