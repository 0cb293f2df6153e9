"""Compare each numerical routine with an independent implementation."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.utils.class_weight import compute_sample_weight

from pytest_datacourt.ml import linear
from pytest_datacourt.ml.arrays import compute_balanced_weights, normalize_rows
from pytest_datacourt.ml.linear import (
    LogitEnsemble,
    compute_calibration_error,
    compute_gradients,
    compute_influence,
    compute_self_influence,
    cross_predict_kernel_ridge,
    fit_ensemble,
    fit_logistic_regression,
    fit_temperature,
    train_sgd,
)
from pytest_datacourt.ml.projection import fit_projection
from pytest_datacourt.ml.scores import (
    CLASSIFICATION_METRICS,
    compute_adjusted_balanced_accuracy,
    compute_balanced_accuracy,
    compute_macro_f1,
)


def make_blobs(class_sizes=(50, 30, 10), feature_count=6):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    points = rng.normal(size=(len(class_sizes), feature_count))[labels] + rng.normal(
        size=(len(labels), feature_count)
    )
    return normalize_rows(points.astype(np.float32)), labels


def test_tracin_matches_products_of_numerical_gradients():
    features, labels = make_blobs()
    checkpoints = train_sgd(features, labels, 3, epochs=4, learning_rate=0.02)

    def approximate_gradient(head, row):
        def compute_loss(flat_head):
            return -log_softmax(features[row] @ flat_head.reshape(head.shape))[labels[row]]

        return approx_fprime(head.ravel().astype(float), compute_loss)

    expected = np.zeros((8, 8))
    for checkpoint in checkpoints:
        numerical = np.array([approximate_gradient(checkpoint.head, row) for row in range(8)])
        expected += checkpoint.learning_rate * numerical @ numerical.T
    gradients = compute_gradients(checkpoints, features[:8], labels[:8])
    assert expected.min() < -1e-4
    np.testing.assert_allclose(compute_influence(gradients, gradients), expected, atol=1e-6)
    np.testing.assert_allclose(compute_self_influence(gradients), np.diag(expected), atol=1e-6)


def test_calibration_error_matches_weighted_bin_gaps():
    rng = np.random.default_rng(0)
    confidence = np.append(rng.uniform(0.2, 1, 499), 1).astype(np.float32)
    is_correct, labels = rng.random(500) < confidence**2, rng.choice(3, 500, p=[0.7, 0.2, 0.1])
    weights = compute_sample_weight("balanced", labels)
    expected = 0
    for bin_index in range(10):
        in_bin = (confidence >= bin_index / 10) & ((confidence < (bin_index + 1) / 10) | (bin_index == 9))
        if in_bin.any():
            accuracy, mean_confidence = (
                np.average(values[in_bin], weights=weights[in_bin]) for values in (is_correct, confidence)
            )
            expected += weights[in_bin].sum() / weights.sum() * abs(accuracy - mean_confidence)
    assert expected > 0.1
    assert compute_calibration_error(confidence, is_correct, labels, 10) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("temperature", [0.2, 1, 4])
def test_temperature_scaling_recovers_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 4))
    labels = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    ensemble = fit_temperature((logits * temperature).astype(np.float16), labels)
    assert 1 / ensemble.weights[0] == pytest.approx(temperature, rel=0.05)


@pytest.mark.parametrize("noise_rate", [0, 0.05, 0.3])
def test_ensemble_fit_recovers_noise_rate(noise_rate):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (4000, 4))
    labels = rng.multinomial(1, (1 - noise_rate) * softmax(logits, axis=1) + noise_rate / 4).argmax(axis=1)
    ensemble = fit_ensemble(
        LogitEnsemble((logits.astype(np.float16),), (0.5,), noise_rate=0.1), labels, prior_precision=0.1
    )
    assert ensemble.noise_rate == pytest.approx(noise_rate, abs=0.03)
    assert ensemble.weights[0] == pytest.approx(1, rel=0.1)


def test_logistic_regression_matches_scikit_learn():
    features, labels = make_blobs()
    reference = LogisticRegression(C=2, fit_intercept=False, class_weight="balanced", tol=1e-8)
    head = fit_logistic_regression(features, labels, compute_balanced_weights(labels), 3, penalty=0.5)
    np.testing.assert_allclose(head, reference.fit(features.astype(float), labels).coef_.T, atol=0.01)


def test_zero_weight_sample_has_no_effect():
    features, labels = make_blobs()
    weights = (np.arange(len(labels)) < 60).astype(np.float32)
    expected = fit_logistic_regression(features[:60], labels[:60], weights[:60], 3, 1.0)
    np.testing.assert_allclose(
        fit_logistic_regression(features, labels, weights, 3, 1.0, initial_head=-expected),
        expected,
        atol=0.01,
    )


def test_kernel_ridge_matches_scikit_learn_refit_per_fold():
    vectors, labels = make_blobs()
    folds, weights = np.arange(len(labels)) % 5, compute_sample_weight("balanced", labels)
    expected = np.empty((len(labels), 3))
    for fold in range(5):
        is_training = folds != fold
        model = KernelRidge(alpha=linear._RIDGE_ALPHA, kernel="rbf", gamma=linear._KERNEL_SCALE / 2)
        model.fit(
            vectors[is_training].astype(float), np.eye(3)[labels[is_training]] - 1 / 3, weights[is_training]
        )
        expected[~is_training] = model.predict(vectors[~is_training])
    np.testing.assert_allclose(cross_predict_kernel_ridge(vectors, labels, folds, 3), expected, atol=0.01)


@pytest.mark.parametrize("fold_size", [10, 30], ids=["woodbury update", "refit"])
def test_kernel_ridge_scores_do_not_depend_on_held_out_labels(monkeypatch, fold_size):
    monkeypatch.setattr(linear, "sample_balanced_indices", lambda labels, max_count: np.arange(20))
    vectors, labels = make_blobs()
    folds = np.arange(len(labels)) // fold_size
    rolled_labels = np.concatenate([np.roll(labels[:fold_size], 1), labels[fold_size:]])
    before, after = (cross_predict_kernel_ridge(vectors, y, folds, 3) for y in (labels, rolled_labels))
    np.testing.assert_allclose(before[:fold_size], after[:fold_size], atol=1e-3)
    assert np.abs(before - after).max() > 0.05


def test_projection_matches_scikit_learn_pca():
    embeddings = np.random.default_rng(0).normal(size=(300, 60)) * 0.7 ** np.arange(60) + 5
    reference = PCA(4).fit(normalize_rows(embeddings - embeddings.mean(axis=0))).components_
    np.testing.assert_allclose(
        np.abs(reference @ fit_projection(embeddings, 4).components), np.eye(4), atol=0.03
    )


@pytest.mark.parametrize(
    "embeddings",
    [np.ones((30, 8)), np.arange(30.0)[:, None], np.eye(3, 500)],
    ids=["identical", "one dimension", "three samples"],
)
def test_degenerate_embeddings_give_finite_features(embeddings):
    assert np.isfinite(fit_projection(embeddings, 16).compute_features(embeddings)).all()


def test_classification_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 200, p=[0.5, 0.3, 0.15, 0.05])
    predicted = np.where(rng.random(200) < 0.6, labels, rng.integers(0, 4, 200))
    expected = balanced_accuracy_score(labels, predicted)
    assert compute_balanced_accuracy(labels, predicted) == pytest.approx(expected)
    assert compute_macro_f1(labels, predicted) == pytest.approx(f1_score(labels, predicted, average="macro"))
    assert compute_adjusted_balanced_accuracy(labels, predicted, 4) == pytest.approx(
        balanced_accuracy_score(labels, predicted, adjusted=True)
    )


@pytest.mark.parametrize("metric", CLASSIFICATION_METRICS.values(), ids=CLASSIFICATION_METRICS)
def test_metric_weights_are_equivalent_to_repeated_samples(metric):
    y_true, y_pred = np.random.default_rng(0).integers(0, 5, (2, 40))
    weights = np.where((y_true == 4) | (y_pred == 4), 0, np.arange(40) % 3)  # class 4 is not drawn
    assert metric(y_true, y_pred, weights) == metric(y_true.repeat(weights), y_pred.repeat(weights))
