"""Score each label with three classifiers, and combine them into one label error score.

Every scorer is out of fold: it is fitted without the example, its copies and its group. Unless stated
otherwise, an array has shape (n_examples,). The alternative of an example is its highest-scoring class
other than its label.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.labels.model import LabelSettings
from pytest_datacourt.ml.arrays import (
    Codes,
    Doubles,
    Floats,
    Logits,
    compute_percentile_ranks,
    group_indices_by_code,
    iter_row_blocks,
    normalize_rows,
    sample_balanced_indices,
)
from pytest_datacourt.ml.linear import (
    LogitEnsemble,
    combine_ensembles,
    cross_predict_kernel_ridge,
    fit_ensemble,
    fit_temperature,
)
from pytest_datacourt.ml.neighbors import find_nearest_neighbors

_WEIGHT_PRIOR_PRECISION = 10.0
_MIN_PROBABILITY = 1e-9
_MIN_CENTROID_DISTANCE = 1e-6

_MAX_REFERENCE_SAMPLES = 20_000  # neighbors are searched among this many, which keeps the time linear
_VOTE_TEMPERATURE = 0.1  # a neighbor whose cosine is lower by this much has 1 / e of the weight
_VOTER_FACTOR = 3  # the logits use this multiple of `labels.neighbours`, which ranks label errors better
_VOTE_SMOOTHING = 0.25  # additive smoothing, so that a class without a vote has a finite logit

# Systematic confusion. The confident examples of a class are this top fraction of its predictions.
_CONFIDENT_FRACTION = 0.25
_MIN_CONFIDENT_PRECISION = 0.6  # below this, the scorers do not recognize the class
# The confident examples that have the other label: their fraction, and their number of groups.
_MIN_CONFUSED_FRACTION = 0.04
_MIN_CONFUSED_GROUPS = 4
# Scorer errors become rarer among confident examples. Annotation errors keep this much of their rate.
_MIN_RATE_RATIO = 0.6
# A weak embedding spreads its errors over many labels. A systematic confusion has these fractions of them.
_MIN_FRACTION_OF_ERRORS = 0.35
_MIN_FRACTION_OF_CONFIDENT_ERRORS = 0.7

# Annotators confuse the same classes as the scorers, and the fitted noise rate misses those errors.
_ERROR_RATE_FACTOR = 2
_MAX_ERROR_RATE = 0.3  # below the review thresholds, so that the prior alone flags no row
# The rows of one object share a label, and those of one site do not. This agreement indicates objects.
_MIN_GROUP_AGREEMENT = 0.5


class ModelScores(Struct, frozen=True, kw_only=True):
    ensemble: LogitEnsemble
    predicted: Codes
    label_probability: Floats
    predicted_probability: Floats
    alternative: Codes
    alternative_probability: Floats
    margin: Floats  # the difference between the two highest probabilities


class NeighborScores(Struct, frozen=True, kw_only=True):
    ensemble: LogitEnsemble
    predicted: Codes
    label_fraction: Floats  # of the similarity-weighted votes
    alternative: Codes
    alternative_fraction: Floats
    density_percentile: Doubles  # 0 for the example that is farthest from its neighbors


class CentroidScores(Struct, frozen=True, kw_only=True):
    ensemble: LogitEnsemble
    predicted: Codes
    alternative: Codes
    distance_ratio: Floats  # cosine distance to the centroids: label / (label + alternative)


class ScorerOutputs(Struct, frozen=True):
    model: ModelScores
    neighbors: NeighborScores
    centroid: CentroidScores


def fit_builtin_model(baseline: LogitEnsemble, examples: Examples, folds: Codes) -> LogitEnsemble:
    """Combine the `baseline` with a kernel ridge classifier, which errs on different examples."""
    vectors, labels = normalize_rows(examples.features[:, :-1]), examples.labels
    kernel_ridge = fit_temperature(
        cross_predict_kernel_ridge(vectors, labels, folds, len(examples.classes)), labels
    )
    initial = combine_ensembles((baseline, kernel_ridge), (1, 1))
    return fit_ensemble(initial, labels, prior_precision=_WEIGHT_PRIOR_PRECISION)


def calibrate_probabilities(probabilities: NDArray[Any], examples: Examples) -> LogitEnsemble:
    """Calibrate the user's `probabilities`, of shape (n_manifest_rows, n_classes).

    The columns are in sorted class order, and include the classes that are not assessed.
    """
    all_classes = sorted([*examples.classes, *examples.classes_not_assessed])
    columns = [
        column for column, label in enumerate(all_classes) if label not in examples.classes_not_assessed
    ]
    logits = np.empty((len(examples.rows), len(columns)), np.float16)
    for block in iter_row_blocks(len(examples.rows), probabilities.shape[1]):
        selected = probabilities[examples.rows[block]][:, columns].astype(np.float32)
        logits[block] = np.log(selected + _MIN_PROBABILITY)
    return fit_temperature(logits, examples.labels)


def score_with_model(ensemble: LogitEnsemble, examples: Examples) -> ModelScores:
    labels = examples.labels
    alternative = np.empty_like(labels)
    label_probability, alternative_probability, second_highest = np.empty((3, len(labels)), np.float32)
    for block in iter_row_blocks(len(labels), len(examples.classes)):
        probabilities = ensemble.compute_probabilities(block)
        label_probability[block], alternative[block], alternative_probability[block] = _find_alternatives(
            probabilities, labels[block]
        )
        second_highest[block] = np.partition(probabilities, -2, axis=1)[:, -2]
    highest = np.maximum(label_probability, alternative_probability)
    return ModelScores(
        ensemble=ensemble,
        predicted=np.where(label_probability > alternative_probability, labels, alternative),
        label_probability=label_probability,
        predicted_probability=highest,
        alternative=alternative,
        alternative_probability=alternative_probability,
        margin=highest - second_highest,
    )


def score_with_neighbors(examples: Examples, folds: Codes, neighbor_count: int) -> NeighborScores:
    """Classify by similarity-weighted k-nearest neighbors, and estimate the density around each example."""
    features, labels, class_count = examples.features[:, :-1], examples.labels, len(examples.classes)
    logits: Logits = np.empty((len(labels), class_count), np.float16)
    alternative = np.empty_like(labels)
    label_fraction, alternative_fraction, mean_distances = np.empty((3, len(labels)), np.float32)
    vectors = normalize_rows(features)
    norms = examples.embedding_norms
    projected_norms = norms * np.linalg.norm(features, axis=1)
    for held_out in group_indices_by_code(folds):
        training = np.flatnonzero(folds != folds[held_out[0]])
        reference = training[sample_balanced_indices(labels[training], _MAX_REFERENCE_SAMPLES)]
        voter_count = min(_VOTER_FACTOR * neighbor_count, len(reference))
        voter_similarities, indices_in_reference = find_nearest_neighbors(
            vectors[reference], vectors[held_out], voter_count
        )
        voters = reference[indices_in_reference]
        neighbors, similarities = voters[:, :neighbor_count], voter_similarities[:, :neighbor_count]

        fractions = _compute_vote_fractions(similarities, labels[neighbors], class_count)
        label_fraction[held_out], alternative[held_out], alternative_fraction[held_out] = _find_alternatives(
            fractions, labels[held_out]
        )
        # Divide by the class priors, since a large class gets more votes by chance.
        priors = np.maximum(np.bincount(labels[reference], minlength=class_count), 1) / len(reference)
        voter_fractions = _compute_vote_fractions(voter_similarities, labels[voters], class_count)
        logits[held_out] = np.log(voter_fractions / priors + _VOTE_SMOOTHING)

        # Euclidean distance by the law of cosines. The PCA residuals of two images are assumed orthogonal.
        inner_products = projected_norms[held_out, None] * projected_norms[neighbors] * similarities
        squared_distances = norms[held_out, None] ** 2 + norms[neighbors] ** 2 - 2 * inner_products
        mean_distances[held_out] = np.sqrt(squared_distances.clip(0)).mean(axis=1)
    return NeighborScores(
        ensemble=fit_temperature(logits, labels),
        predicted=np.where(label_fraction > alternative_fraction, labels, alternative),
        label_fraction=label_fraction,
        alternative=alternative,
        alternative_fraction=alternative_fraction,
        density_percentile=compute_percentile_ranks(-mean_distances),
    )


def _compute_vote_fractions(similarities: Floats, neighbor_labels: Codes, class_count: int) -> Floats:
    """Return softmax-weighted votes of shape (n_queries, class_count), from (n_queries, k) inputs."""
    votes = np.zeros((len(neighbor_labels), class_count), np.float32)
    query_indices = np.arange(len(neighbor_labels))[:, None]
    np.add.at(votes, (query_indices, neighbor_labels), np.exp(similarities / _VOTE_TEMPERATURE))
    votes /= votes.sum(axis=1, keepdims=True)
    return votes


def score_with_centroids(examples: Examples, folds: Codes) -> CentroidScores:
    """Classify by the nearest class centroid, in cosine similarity."""
    vectors, labels, class_count = (
        normalize_rows(examples.features[:, :-1]),
        examples.labels,
        len(examples.classes),
    )

    def sum_by_class(indices: Codes | slice) -> Floats:
        sums = np.zeros((class_count, vectors.shape[1]))
        np.add.at(sums, labels[indices], vectors[indices].astype(np.float64))
        return sums.astype(np.float32)

    logits: Logits = np.empty((len(labels), class_count), np.float16)
    alternative = np.empty_like(labels)
    label_similarity, alternative_similarity = np.empty((2, len(labels)), np.float32)
    class_sums = sum_by_class(slice(None))
    for held_out in group_indices_by_code(folds):
        centroids = normalize_rows(class_sums - sum_by_class(held_out))
        similarities = vectors[held_out] @ centroids.T
        logits[held_out] = similarities
        label_similarity[held_out], alternative[held_out], alternative_similarity[held_out] = (
            _find_alternatives(similarities, labels[held_out])
        )
    label_distance = np.maximum(1 - label_similarity, _MIN_CENTROID_DISTANCE)
    alternative_distance = np.maximum(1 - alternative_similarity, _MIN_CENTROID_DISTANCE)
    return CentroidScores(
        ensemble=fit_temperature(logits, labels),
        predicted=np.where(label_similarity > alternative_similarity, labels, alternative),
        alternative=alternative,
        distance_ratio=label_distance / (label_distance + alternative_distance),
    )


def _find_alternatives(scores: Floats, labels: Codes) -> tuple[Floats, Codes, Floats]:
    """Return the label's score, the alternative class and its score. `scores` is (n_samples, n_classes)."""
    is_label = np.arange(scores.shape[1]) == labels[:, None]
    alternatives = np.where(is_label, -np.inf, scores).argmax(axis=1)
    indices = np.arange(len(labels))
    return scores[indices, labels], alternatives, scores[indices, alternatives]


def compute_label_error_scores(
    ensembles: Sequence[LogitEnsemble], weights: Sequence[float], examples: Examples, settings: LabelSettings
) -> Doubles:
    """Return each example's label error score, from 0 to 1, by Bayes' rule.

    The score's odds are the prior odds of a wrong label, times the likelihood ratio of the other classes
    to the label under the combined `ensembles`, whose fit starts from `weights`. Scorers at chance
    accuracy leave the prior unchanged, so a weak embedding flags few rows. The prior follows the fitted
    noise rate, so a clean dataset also has few flagged rows.
    """
    labels = examples.labels
    class_sizes = np.bincount(labels)
    class_count = len(class_sizes)
    initial = combine_ensembles(ensembles, weights, settings.prior_error_rate)
    ensemble = fit_ensemble(initial, labels, prior_precision=_WEIGHT_PRIOR_PRECISION)
    confusion_matrix = _estimate_confusion_matrix(ensemble, labels, examples.groups, class_count)
    if confusion_matrix is not None:
        ensemble = fit_ensemble(
            ensemble, labels, prior_precision=_WEIGHT_PRIOR_PRECISION, confusion_matrix=confusion_matrix
        )

    # Unnormalized likelihoods of the image if its label is correct, randomly wrong, or systematically wrong.
    correct_likelihood, random_likelihood, systematic_likelihood = np.zeros((3, len(labels)))
    for block in iter_row_blocks(len(labels), class_count):
        block_labels = labels[block]
        logits = ensemble.compute_logits(block).astype(np.float64)
        likelihoods = np.exp(logits - logits.max(axis=1, keepdims=True))
        label_entries = np.arange(len(block_labels)), block_labels
        correct_likelihood[block] = likelihoods[label_entries]
        likelihoods[label_entries] = 0
        random_likelihood[block] = likelihoods @ class_sizes / (len(labels) - class_sizes[block_labels])
        if confusion_matrix is not None:
            confused_likelihoods = likelihoods * confusion_matrix.T[block_labels]
            systematic_likelihood[block] = confused_likelihoods @ class_sizes / class_sizes[block_labels]

    fitted_error_rate = ensemble.noise_rate * (1 - 1 / class_count)  # a random label is sometimes correct
    error_rate = np.clip(_ERROR_RATE_FACTOR * fitted_error_rate, settings.least_error_rate, _MAX_ERROR_RATE)
    prior = np.maximum(error_rate, _compute_disagreement_prior(examples))
    wrong_posterior = prior * random_likelihood + systematic_likelihood
    correct_posterior = (1 - prior) * correct_likelihood
    scores: Doubles = wrong_posterior / (wrong_posterior + correct_posterior)
    return scores


def _estimate_confusion_matrix(
    ensemble: LogitEnsemble, labels: Codes, groups: Codes, class_count: int
) -> Floats | None:
    """Return P(label | true class) of shape (n_classes, n_classes), or None without systematic confusion.

    A classifier learns a systematic annotation error, so it does not flag the affected examples. The
    error shows among the most confident predictions of a class, which would otherwise all have its label.
    """
    predicted, confidences = np.empty_like(labels), np.empty(len(labels), np.float32)
    for block in iter_row_blocks(len(labels), class_count):
        probabilities = ensemble.compute_probabilities(block)
        predicted[block], confidences[block] = probabilities.argmax(axis=1), probabilities.max(axis=1)

    matrix = np.zeros((class_count, class_count), np.float32)
    for indices in group_indices_by_code(predicted):
        true_class = predicted[indices[0]]
        confident_count = ceil(_CONFIDENT_FRACTION * len(indices))
        confident = indices[np.argsort(-confidences[indices], kind="stable")[:confident_count]]
        # The label distributions of all and of the confident predictions of this class.
        overall_rates = np.bincount(labels[indices], minlength=class_count) / len(indices)
        confident_rates = np.bincount(labels[confident], minlength=class_count) / len(confident)
        if confident_rates[true_class] < _MIN_CONFIDENT_PRECISION:
            continue
        is_confused = (
            (confident_rates >= _MIN_CONFUSED_FRACTION)
            & (confident_rates >= _MIN_RATE_RATIO * overall_rates)
            & (overall_rates >= _MIN_FRACTION_OF_ERRORS * (1 - overall_rates[true_class]))
            & (confident_rates >= _MIN_FRACTION_OF_CONFIDENT_ERRORS * (1 - confident_rates[true_class]))
        )
        is_confused[true_class] = False
        for label in np.flatnonzero(is_confused):
            confused = confident[labels[confident] == label]
            if len(np.unique(groups[confused])) >= _MIN_CONFUSED_GROUPS:
                matrix[true_class, label] = min(confident_rates[label], overall_rates[label])
    if not matrix.any():
        return None
    np.fill_diagonal(matrix, 1 - matrix.sum(axis=1))
    return matrix


def _compute_disagreement_prior(examples: Examples) -> Doubles:
    """Return a prior probability of a wrong label, from the other labels among an example's copies or group.

    Agreement is no evidence of a correct label, since an object is often mislabeled in all its images.
    """
    disagreement = _compute_disagreement(examples.labels, examples.duplicate_clusters)
    if _compute_group_agreement(examples.labels, examples.groups) >= _MIN_GROUP_AGREEMENT:
        disagreement = np.maximum(disagreement, _compute_disagreement(examples.labels, examples.groups))
    # Square the odds: one label against many is more likely wrong than the fraction alone implies.
    return disagreement**2 / (disagreement**2 + (1 - disagreement) ** 2)


def _compute_disagreement(labels: Codes, groups: Codes) -> Doubles:
    """Return the fraction of each example's group that has a different label."""
    pair_codes = groups * (labels.max() + 1) + labels  # one code for each (group, label) pair
    _, inverse, pair_counts = np.unique(pair_codes, return_inverse=True, return_counts=True)
    return 1 - pair_counts[inverse] / np.bincount(groups)[groups]


def _compute_group_agreement(labels: Codes, groups: Codes) -> float:
    """Return the chance-corrected agreement of labels within `groups`, as in Fleiss' kappa. 0 is chance."""
    group_sizes = np.bincount(groups)[groups]
    is_grouped = group_sizes > 1
    if len(np.unique(labels[is_grouped])) < 2:
        return 0.0
    sizes = group_sizes[is_grouped]
    observed_disagreement = np.mean(_compute_disagreement(labels, groups)[is_grouped] * sizes / (sizes - 1))
    expected_disagreement = 1 - np.square(np.bincount(labels[is_grouped]) / is_grouped.sum()).sum()
    return float(1 - observed_disagreement / expected_disagreement)
