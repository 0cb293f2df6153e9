"""Train the baseline, a class-balanced logistic regression on frozen embeddings, and analyze its training."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.labels.model import (
    Baseline,
    Calibration,
    ClassScore,
    Dynamics,
    DynamicsCategory,
    Evaluation,
    HarmfulExample,
    Influence,
    LearningSettings,
    Misclassification,
    RowDynamics,
    RowInfluence,
)
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.ml.arrays import (
    Codes,
    Floats,
    compute_balanced_weights,
    compute_percentile_ranks,
    group_indices_by_code,
    iter_row_blocks,
    sample_balanced_indices,
)
from pytest_datacourt.ml.linear import (
    Checkpoint,
    Gradients,
    LogitEnsemble,
    compute_calibration_error,
    compute_gradients,
    compute_influence,
    compute_self_influence,
    compute_softmax,
    fit_logistic_regression,
    fit_temperature,
    predict_classes,
    train_sgd,
)
from pytest_datacourt.ml.scores import (
    assign_folds,
    compute_accuracy,
    compute_balanced_accuracy,
    compute_macro_f1,
    count_by_class,
)

BASELINE_VERSION = "baseline-logreg-v2"
DYNAMICS_VERSION = "cartography-v1"
INFLUENCE_VERSION = "tracin-linear-v1"

# TracIn uses every fourth checkpoint: consecutive ones are similar, and each costs a pass over all pairs.
CHECKPOINT_STRIDE = 4
# L-BFGS needs more iterations for more samples, so this limit keeps cross-validation linear in time.
_MAX_FOLD_TRAINING_SAMPLES = 25_000


class BaselineFit(Struct, frozen=True, kw_only=True):
    out_of_fold: LogitEnsemble  # the temperature-scaled logits of every example
    fold_count: int
    head: Floats | NotAssessed  # (n_features, n_classes), fitted on the training split

    @property
    def temperature(self) -> float:
        return 1 / self.out_of_fold.weights[0]


def fit_baseline(examples: Examples, settings: LearningSettings, *, deep: bool) -> BaselineFit:
    """Cross-validate over all `examples` with grouped folds, and fit one head on the training split."""
    class_count = len(examples.classes)

    def fit_head(indices: Codes) -> Floats:
        features, labels = examples.features[indices], examples.labels[indices]
        weights = compute_balanced_weights(labels)
        return fit_logistic_regression(features, labels, weights, class_count, settings.penalty)

    folds = assign_folds(examples.labels, examples.groups, settings.deep_folds if deep else settings.folds)
    indices_by_fold = group_indices_by_code(folds)
    logits = np.empty((len(folds), class_count), np.float16)
    for held_out in indices_by_fold:
        training = np.flatnonzero(folds != folds[held_out[0]])
        fold_head = fit_head(
            training[sample_balanced_indices(examples.labels[training], _MAX_FOLD_TRAINING_SAMPLES)]
        )
        for block in iter_row_blocks(len(held_out), class_count):
            logits[held_out[block]] = examples.features[held_out[block]] @ fold_head

    head: Floats | NotAssessed
    if len(np.unique(examples.labels[examples.is_training])) >= 2:
        head = fit_head(np.flatnonzero(examples.is_training))
    else:
        head = NotAssessed(
            Cause.DATA, "the training split is too small: it has fewer than 2 assessed classes"
        )
    return BaselineFit(
        out_of_fold=fit_temperature(logits, examples.labels), fold_count=len(indices_by_fold), head=head
    )


def assess_baseline(examples: Examples, fit: BaselineFit, settings: LearningSettings) -> Baseline:
    """Score `fit` out of fold and on the evaluation splits."""
    (logits,) = fit.out_of_fold.member_logits
    labels, predicted = examples.labels, logits.argmax(axis=1)

    def measure_calibration_error(ensemble: LogitEnsemble) -> float:
        confidences = np.concatenate(
            [ensemble.compute_probabilities(block).max(axis=1) for block in iter_row_blocks(*logits.shape)]
        )
        return compute_calibration_error(confidences, predicted == labels, labels, settings.calibration_bins)

    calibrated_error = measure_calibration_error(fit.out_of_fold)
    return Baseline(
        classes=examples.classes,
        folds=fit.fold_count,
        accuracy=compute_accuracy(labels, predicted),
        balanced_accuracy=compute_balanced_accuracy(labels, predicted),
        calibration=Calibration(
            temperature=fit.temperature,
            error_before=measure_calibration_error(LogitEnsemble((logits,), (1.0,))),
            error_after=calibrated_error,
            is_poor=calibrated_error > settings.poor_calibration,
        ),
        evaluation=_evaluate_head(examples, fit.head),
    )


def _evaluate_head(examples: Examples, head: Floats | NotAssessed) -> Evaluation | NotAssessed:
    if not examples.evaluation_splits:
        return NotAssessed(Cause.KIND, "the manifest has no evaluation split")
    if isinstance(head, NotAssessed):
        return head
    if not examples.is_evaluation.any():
        return NotAssessed(Cause.DATA, "the evaluation split is too small: it has no assessed class")

    labels = examples.labels[examples.is_evaluation]
    predicted, _ = predict_classes(examples.features[examples.is_evaluation], head)
    counts = np.column_stack(
        count_by_class(labels, predicted, min_class_count=len(examples.classes))
    ).tolist()
    return Evaluation(
        splits=examples.evaluation_splits,
        row_count=len(labels),
        accuracy=compute_accuracy(labels, predicted),
        balanced_accuracy=compute_balanced_accuracy(labels, predicted),
        macro_f1=compute_macro_f1(labels, predicted),
        classes=tuple(
            ClassScore(
                label=label,
                support=support,
                precision=true_positives / prediction_count if prediction_count else None,
                recall=true_positives / support if support else None,
            )
            for label, (support, prediction_count, true_positives) in zip(
                examples.classes, counts, strict=True
            )
        ),
    )


def train_checkpoints(examples: Examples, settings: LearningSettings) -> list[Checkpoint]:
    """Train by SGD on the training split, and return one checkpoint per epoch."""
    features, labels = examples.features[examples.is_training], examples.labels[examples.is_training]
    return train_sgd(features, labels, len(examples.classes), settings.epochs, settings.learning_rate)


def assess_dynamics(
    examples: Examples, checkpoints: Sequence[Checkpoint], settings: LearningSettings
) -> Dynamics:
    """Compute dataset cartography (Swayamdipta et al., 2020) and forgetting events (Toneva et al., 2019)."""
    features, labels = examples.features[examples.is_training], examples.labels[examples.is_training]
    label_probabilities = np.empty((len(checkpoints), len(labels)))
    is_correct = np.empty(label_probabilities.shape, bool)
    for epoch, checkpoint in enumerate(checkpoints):
        for block in iter_row_blocks(len(labels), len(examples.classes)):
            probabilities = compute_softmax(features[block] @ checkpoint.head)
            label_probabilities[epoch, block] = probabilities[np.arange(len(probabilities)), labels[block]]
            is_correct[epoch, block] = probabilities.argmax(axis=1) == labels[block]

    statistics = zip(
        label_probabilities.mean(axis=0).tolist(),
        label_probabilities.std(axis=0).tolist(),
        is_correct.mean(axis=0).tolist(),
        (is_correct[:-1] & ~is_correct[1:]).sum(axis=0).tolist(),
        strict=True,
    )
    rows = (_classify_dynamics(*row_statistics, settings=settings) for row_statistics in statistics)
    return Dynamics(epochs=len(checkpoints), rows=examples.map_to_rows(rows, examples.is_training))


def _classify_dynamics(
    confidence: float, variability: float, correctness: float, forgetting: int, *, settings: LearningSettings
) -> RowDynamics:
    if confidence < settings.hard_confidence and correctness < settings.hard_correctness:
        category = DynamicsCategory.HARD
    elif forgetting >= settings.forgotten_events:
        category = DynamicsCategory.FORGOTTEN
    elif variability >= settings.ambiguous_variability:
        category = DynamicsCategory.AMBIGUOUS
    elif confidence >= settings.easy_confidence and correctness >= settings.easy_correctness:
        category = DynamicsCategory.EASY
    else:
        category = DynamicsCategory.UNSTABLE
    return RowDynamics(
        category=category,
        confidence=confidence,
        variability=variability,
        correctness=correctness,
        forgetting=forgetting,
    )


def assess_influence(
    examples: Examples,
    checkpoints: Sequence[Checkpoint],
    calibrated_head: Floats,
    settings: LearningSettings,
    *,
    deep: bool,
) -> Influence:
    """Compute TracIn self-influence, and the most harmful training rows for each evaluation error."""
    checkpoints = checkpoints[::CHECKPOINT_STRIDE]
    predicted, confidences = predict_classes(examples.features, calibrated_head)
    errors = np.flatnonzero(examples.is_evaluation & (predicted != examples.labels))
    max_error_count = settings.deep_failures if deep else settings.failures
    top_errors = errors[np.argsort(-confidences[errors], kind="stable")[:max_error_count]]

    harmful_by_error = _find_harmful_examples(
        compute_gradients(checkpoints, examples.features[top_errors], examples.labels[top_errors]),
        _iter_training_gradients(examples, checkpoints, max_error_count),
        settings.blamed_per_failure,
    )
    failures = tuple(
        Misclassification(
            row=int(examples.rows[index]),
            predicted=examples.classes[predicted[index]],
            confidence=float(confidences[index]),
            harmful=harmful,
        )
        for index, harmful in zip(top_errors, harmful_by_error, strict=True)
    )

    error_count_by_row = Counter(example.row for harmful in harmful_by_error for example in harmful)
    training_blocks = _iter_training_gradients(examples, checkpoints, max_error_count)
    self_influences = np.concatenate([compute_self_influence(gradients) for _, gradients in training_blocks])
    rows = (
        RowInfluence(
            self_influence=influence, percentile=percentile, influenced_error_count=error_count_by_row[row]
        )
        for row, influence, percentile in zip(
            examples.rows[examples.is_training].tolist(),
            self_influences.tolist(),
            compute_percentile_ranks(self_influences).tolist(),
            strict=True,
        )
    )
    return Influence(
        rows=examples.map_to_rows(rows, examples.is_training), failures=failures, failure_count=len(errors)
    )


def _iter_training_gradients(
    examples: Examples, checkpoints: Sequence[Checkpoint], max_error_count: int
) -> Iterator[tuple[Codes, Gradients]]:
    """Yield training rows and their gradients, in blocks that bound the size of an influence matrix."""
    training = np.flatnonzero(examples.is_training)
    for block in iter_row_blocks(
        len(training), max(max_error_count, len(checkpoints) * len(examples.classes))
    ):
        indices = training[block]
        gradients = compute_gradients(checkpoints, examples.features[indices], examples.labels[indices])
        yield examples.rows[indices], gradients


def _find_harmful_examples(
    error_gradients: Gradients, training_blocks: Iterator[tuple[Codes, Gradients]], max_count: int
) -> list[tuple[HarmfulExample, ...]]:
    """Return, for each error, up to `max_count` rows of negative influence, by ascending influence.

    Among rows of equal influence, the earlier example is kept.
    """
    error_indices = np.arange(len(error_gradients.features))
    harmful_by_error: list[list[HarmfulExample]] = [[] for _ in error_indices]
    for rows, training_gradients in training_blocks:
        influences = compute_influence(error_gradients, training_gradients)  # (n_errors, n_block_rows)
        for _ in range(max_count):
            columns = influences.argmin(axis=1)
            minima = influences[error_indices, columns].tolist()
            for harmful, row, influence in zip(harmful_by_error, rows[columns].tolist(), minima, strict=True):
                if influence < 0:
                    harmful.append(HarmfulExample(row, influence))
            influences[error_indices, columns] = 0  # excludes them from the next iteration
        harmful_by_error = [
            sorted(harmful, key=lambda example: example.influence)[:max_count] for harmful in harmful_by_error
        ]
    return [tuple(harmful) for harmful in harmful_by_error]
