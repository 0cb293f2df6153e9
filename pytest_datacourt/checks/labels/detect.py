"""Assess each label: compute its error score, choose an action, and diagnose the flagged rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.labels.model import (
    Diagnosis,
    Dynamics,
    DynamicsCategory,
    Hypothesis,
    LabelAction,
    LabelAssessment,
    LabelScorer,
    LabelSettings,
    RowLabel,
)
from pytest_datacourt.checks.labels.scorers import (
    CentroidScores,
    ModelScores,
    NeighborScores,
    ScorerOutputs,
    calibrate_probabilities,
    compute_label_error_scores,
    fit_builtin_model,
    score_with_centroids,
    score_with_model,
    score_with_neighbors,
)
from pytest_datacourt.core.findings import NotAssessed
from pytest_datacourt.ml.arrays import Codes, Mask, group_indices_by_code
from pytest_datacourt.ml.linear import LogitEnsemble
from pytest_datacourt.ml.scores import assign_folds, compute_adjusted_balanced_accuracy

LABELS_VERSION = "label-forensics-v2"

ExampleScores = NDArray[np.floating[Any]]  # (n_examples,)

# The scorers need no refit for each fold, so many small folds are cheap.
_FOLD_COUNT = 60

# The ranges over which a quantity is rescaled linearly from 0 to 1 in the hypothesis scores.
_MISLABELED_CENTROID_RATIO_RANGE = (0.4, 0.7)
_RARE_CENTROID_RATIO_RANGE = (0.5, 0.7)
_RARE_ALTERNATIVE_FRACTION_RANGE = (0.4, 1)
_AMBIGUOUS_MARGIN_RANGE = (0, 0.4)
_DOMAIN_SHIFT_Z_RANGE = (2, 5)

_CONSENSUS_BONUS = 0.15  # for "mislabelled", if all scorers choose the same alternative
_AMBIGUOUS_DYNAMICS_BONUS = 0.15
_NEIGHBOR_SPLIT_WEIGHT = 0.3  # the part of "ambiguous" that requires the neighbors to be divided too
_CONFIDENT_PROBABILITY = 0.8
_CONFIDENT_RARE_FACTOR = 0.6  # for "rare_valid", if the model is confident in an alternative
_ISOLATION_DISCOUNT = 0.6  # far from all other images, even a confident scorer is extrapolating

# An attribute's standard deviation within a class is at least this fraction of its overall one.
# Otherwise a tiny difference in a nearly constant attribute would count as a domain shift.
_MIN_RELATIVE_STD = 0.25
_MIN_STD = 1e-9


def assess_labels(
    examples: Examples,
    baseline: LogitEnsemble,
    dynamics: Dynamics | NotAssessed,
    quality_severity: Sequence[float],
    attribute_vectors: NDArray[Any],
    probabilities: NDArray[Any] | None,
    settings: LabelSettings,
) -> LabelAssessment:
    """Assess the label of each of `examples`.

    `quality_severity` has one value from 0 to 1 per manifest row, and `attribute_vectors` has shape
    (n_images, n_attributes). The user's `probabilities`, of shape (n_manifest_rows, n_classes), replace
    the built-in model, which is otherwise derived from the out-of-fold `baseline`.
    """
    outputs = _run_scorers(examples, baseline, probabilities, settings.neighbours)
    output_by_scorer: dict[LabelScorer, ModelScores | NeighborScores | CentroidScores] = {
        LabelScorer.MODEL: outputs.model,
        LabelScorer.NEIGHBORS: outputs.neighbors,
        LabelScorer.CENTROID: outputs.centroid,
    }
    weight_by_scorer = {
        LabelScorer.MODEL: settings.model_weight,
        LabelScorer.NEIGHBORS: settings.neighbour_weight,
        LabelScorer.CENTROID: settings.centroid_weight,
    }
    reliabilities = {
        scorer: compute_adjusted_balanced_accuracy(examples.labels, output.predicted, len(examples.classes))
        for scorer, output in output_by_scorer.items()
    }
    clipped_reliabilities = {
        scorer: max(reliability, settings.reliability_floor) for scorer, reliability in reliabilities.items()
    }
    error_scores = compute_label_error_scores(
        [output.ensemble for output in output_by_scorer.values()],
        [weight_by_scorer[scorer] * clipped_reliabilities[scorer] for scorer in output_by_scorer],
        examples,
        settings,
    )

    severities = np.asarray(quality_severity, np.float64)[examples.rows]
    attributes = attribute_vectors[examples.image_indices].astype(np.float64)
    hypothesis_scores = _score_hypotheses(
        outputs,
        clipped_reliabilities,
        error_scores=error_scores,
        severities=severities,
        attribute_z_scores=_compute_max_z_scores(attributes, examples.labels),
        has_ambiguous_dynamics=_find_ambiguous_dynamics(examples, dynamics),
        rare_density=settings.rare_density,
    )
    is_rare = _find_rare_examples(outputs, severities, settings)
    row_labels = _iter_row_labels(
        examples.classes, outputs, error_scores, is_rare, hypothesis_scores, settings
    )
    return LabelAssessment(
        rows=examples.map_to_rows(row_labels),
        reliability=reliabilities,
        weak_witnesses=tuple(
            scorer for scorer, reliability in reliabilities.items() if reliability < settings.weak_witness
        ),
        is_weak=max(reliabilities.values()) < settings.weak_embedding,
        own_model=probabilities is not None,
        classes_not_assessed=examples.classes_not_assessed,
    )


def _run_scorers(
    examples: Examples, baseline: LogitEnsemble, probabilities: NDArray[Any] | None, neighbor_count: int
) -> ScorerOutputs:
    folds = assign_folds(examples.labels, examples.groups, _FOLD_COUNT)
    if probabilities is None:
        model = fit_builtin_model(baseline, examples, folds)
    else:
        model = calibrate_probabilities(probabilities, examples)
    return ScorerOutputs(
        score_with_model(model, examples),
        score_with_neighbors(examples, folds, neighbor_count),
        score_with_centroids(examples, folds),
    )


def _find_rare_examples(outputs: ScorerOutputs, severities: ExampleScores, settings: LabelSettings) -> Mask:
    """Mark isolated examples of acceptable quality that fit neither their label nor another class."""
    return (
        (outputs.model.label_probability <= settings.rare_probability)
        & (outputs.neighbors.alternative_fraction < settings.rare_other_share)
        & (outputs.neighbors.density_percentile <= settings.rare_density)
        & (outputs.centroid.distance_ratio < settings.rare_centroid_ratio)
        & (severities < settings.rare_quality_severity)
    )


def _find_ambiguous_dynamics(examples: Examples, dynamics: Dynamics | NotAssessed) -> Mask:
    if isinstance(dynamics, NotAssessed):
        return np.zeros(len(examples.rows), bool)
    is_ambiguous = [row is not None and row.category is DynamicsCategory.AMBIGUOUS for row in dynamics.rows]
    return np.array(is_ambiguous)[examples.rows]


def _compute_max_z_scores(attributes: NDArray[np.float64], labels: Codes) -> ExampleScores:
    """Return each example's largest absolute z-score in its class. `attributes` is (n_examples, n)."""
    max_z_scores = np.empty(len(labels))
    min_std = attributes.std(axis=0) * _MIN_RELATIVE_STD + _MIN_STD
    for indices in group_indices_by_code(labels):
        values = attributes[indices]
        z_scores = np.abs(values - values.mean(axis=0)) / np.maximum(values.std(axis=0), min_std)
        max_z_scores[indices] = z_scores.max(axis=1, initial=0)
    return max_z_scores


def _score_hypotheses(
    outputs: ScorerOutputs,
    weight_by_scorer: Mapping[LabelScorer, float],
    *,
    error_scores: ExampleScores,
    severities: ExampleScores,
    attribute_z_scores: ExampleScores,
    has_ambiguous_dynamics: Mask,
    rare_density: float,
) -> dict[Hypothesis, ExampleScores]:
    """Return a heuristic score from 0 to 1 for each hypothesis and example."""
    model, neighbors, centroid = outputs.model, outputs.neighbors, outputs.centroid
    isolation = 1 - _rescale_clipped(neighbors.density_percentile, (rare_density / 2, rare_density * 2))
    density_factor = 1 - isolation * _ISOLATION_DISCOUNT

    alternative_support = {
        LabelScorer.MODEL: model.alternative_probability,
        LabelScorer.NEIGHBORS: neighbors.alternative_fraction,
        LabelScorer.CENTROID: _rescale_clipped(centroid.distance_ratio, _MISLABELED_CENTROID_RATIO_RANGE),
    }
    weights = [weight_by_scorer[scorer] for scorer in alternative_support]
    mean_support = np.average(list(alternative_support.values()), axis=0, weights=weights)
    is_consensus = (model.alternative == neighbors.predicted) & (model.alternative == centroid.predicted)
    mislabeled = np.minimum(mean_support + _CONSENSUS_BONUS * is_consensus, error_scores)

    neighbor_fit = 1 - _rescale_clipped(neighbors.alternative_fraction, _RARE_ALTERNATIVE_FRACTION_RANGE)
    centroid_fit = 1 - _rescale_clipped(centroid.distance_ratio, _RARE_CENTROID_RATIO_RANGE)
    model_factor = np.where(
        model.alternative_probability >= _CONFIDENT_PROBABILITY, _CONFIDENT_RARE_FACTOR, 1
    )
    rare_valid = isolation * (neighbor_fit + centroid_fit) / 2 * (1 - severities) * model_factor

    # It is 1 if the neighbors are evenly divided between the label and the alternative.
    neighbor_split = 2 * np.minimum(neighbors.label_fraction, neighbors.alternative_fraction)
    neighbor_factor = 1 - _NEIGHBOR_SPLIT_WEIGHT + _NEIGHBOR_SPLIT_WEIGHT * neighbor_split
    model_uncertainty = 1 - _rescale_clipped(model.margin, _AMBIGUOUS_MARGIN_RANGE)
    ambiguous = model_uncertainty * neighbor_factor + _AMBIGUOUS_DYNAMICS_BONUS * has_ambiguous_dynamics
    return {
        Hypothesis.MISLABELED: mislabeled * density_factor,
        Hypothesis.RARE_VALID: rare_valid,
        Hypothesis.POOR_QUALITY: severities,
        Hypothesis.DOMAIN_SHIFT: isolation * _rescale_clipped(attribute_z_scores, _DOMAIN_SHIFT_Z_RANGE),
        Hypothesis.AMBIGUOUS: np.minimum(ambiguous, 1) * density_factor,
    }


def _rescale_clipped(values: ExampleScores, value_range: tuple[float, float]) -> ExampleScores:
    """Map `value_range` linearly to [0, 1], and clip the `values` outside it."""
    return np.interp(values, value_range, (0, 1))


def _iter_row_labels(
    classes: Sequence[str],
    outputs: ScorerOutputs,
    error_scores: ExampleScores,
    is_rare: Mask,
    hypothesis_scores: Mapping[Hypothesis, ExampleScores],
    settings: LabelSettings,
) -> Iterator[RowLabel]:
    model, neighbors, centroid = outputs.model, outputs.neighbors, outputs.centroid
    for index, error_score in enumerate(error_scores.tolist()):
        is_rare_like = is_rare.item(index)
        action = LabelAction.LIKELY_RARE if is_rare_like else _choose_action(error_score, settings)
        diagnosis = None
        if action is not LabelAction.KEEP:
            scores = {hypothesis: values.item(index) for hypothesis, values in hypothesis_scores.items()}
            diagnosis = _choose_diagnosis(scores, settings)
        alternative_fraction = neighbors.alternative_fraction.item(index)
        yield RowLabel(
            error_score=error_score,
            action=action,
            given_probability=model.label_probability.item(index),
            predicted=classes[model.predicted[index]],
            predicted_probability=model.predicted_probability.item(index),
            same_label_fraction=neighbors.label_fraction.item(index),
            other_label=classes[neighbors.alternative[index]] if alternative_fraction else "",
            other_label_fraction=alternative_fraction,
            centroid_ratio=centroid.distance_ratio.item(index),
            nearest_other_class=classes[centroid.alternative[index]],
            density_percentile=neighbors.density_percentile.item(index),
            is_rare_like=is_rare_like,
            diagnosis=diagnosis,
        )


def _choose_action(error_score: float, settings: LabelSettings) -> LabelAction:
    if error_score >= settings.review:
        return LabelAction.REVIEW
    if error_score >= settings.low_priority_review:
        return LabelAction.LOW_PRIORITY_REVIEW
    return LabelAction.KEEP


def _choose_diagnosis(scores: Mapping[Hypothesis, float], settings: LabelSettings) -> Diagnosis:
    best, second_best, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    is_conclusive = scores[best] >= max(settings.winning_score, scores[second_best] + settings.winning_lead)
    return Diagnosis(winner=best if is_conclusive else None, scores=scores)
