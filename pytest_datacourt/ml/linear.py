"""Linear classifiers on fixed features: their solvers, calibration and TracIn influence.

A head is the coefficient matrix of a multinomial logistic regression, of shape (n_features, n_classes).
It has no separate intercept, because the features include a constant column. Labels are class codes
of shape (n_samples,). In calibration, every class has the same total weight.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from pytest_datacourt.ml.arrays import (
    Codes,
    Doubles,
    Floats,
    Logits,
    Mask,
    compute_balanced_weights,
    group_indices_by_code,
    iter_row_blocks,
    sample_balanced_indices,
)

Objective = Callable[[Doubles], tuple[float, Doubles]]  # parameters -> (loss, gradient)

_LBFGS_HISTORY_SIZE = 10
_LBFGS_MAX_ITERATIONS = 300
_ARMIJO_CONSTANT = 1e-4
_BACKTRACKING_STEP_SIZES = 0.5 ** np.arange(12)

_LOGISTIC_TOLERANCE = 3e-4

_MAX_LANDMARKS = 1024  # the rank of the Nyström approximation, which makes the cost linear in n_samples
_KERNEL_SCALE = 1.0  # twice the `gamma` of scikit-learn's RBF kernel
_RIDGE_ALPHA = 0.4
_KERNEL_JITTER = 1e-3  # duplicate landmarks would otherwise make the system singular

_SGD_BATCH_SIZE = 64
_SGD_MOMENTUM = 0.9

_MAX_FIT_SAMPLES = 4000
_FIT_TOLERANCE = 1e-4
_MAX_LOG_FACTOR = 10.0  # bounds the log of the ratio between a fitted parameter and its initial value
_MIN_LIKELIHOOD = 1e-12
_NOISE_PRIOR_PRECISION = 1.0
_TEMPERATURE_PRIOR_PRECISION = 0.1


class Checkpoint(Struct, frozen=True):
    """The head after one SGD epoch, and the learning rate of that epoch."""

    head: Floats
    learning_rate: float


class Gradients(Struct, frozen=True):
    """Per-sample loss gradients at several checkpoints, in factored form.

    The gradient of one sample is the outer product of its features and its residual `p - y`. The inner
    product of two gradients is thus that of the residuals times that of the features, and no gradient
    is materialized.
    """

    residuals: Floats  # (n_samples, n_checkpoints * n_classes), scaled by sqrt(learning_rate)
    features: Floats  # (n_samples, n_features)


def minimize_lbfgs(objective: Objective, initial: Doubles, tolerance: float) -> Doubles:
    """Minimize a smooth `objective` by L-BFGS with a backtracking (Armijo) line search.

    Stop when the gradient's L2 norm is at most `tolerance`. The result has the shape of `initial`.

    `scipy.optimize.minimize` is not used, because an audit does not otherwise import SciPy. Importing
    `scipy.optimize` takes 0.44 s of CPU time. All fits of an audit of 525 images take 0.020 s here, and
    0.025 s with L-BFGS-B under the same stopping rule.
    """
    parameters = initial
    loss, gradient = objective(parameters)
    history: deque[tuple[Doubles, Doubles]] = deque(maxlen=_LBFGS_HISTORY_SIZE)
    for _ in range(_LBFGS_MAX_ITERATIONS):
        if np.linalg.norm(gradient) <= tolerance:
            break
        direction = _compute_search_direction(gradient, history)
        for step_size in _BACKTRACKING_STEP_SIZES:
            step = step_size * direction
            next_loss, next_gradient = objective(parameters + step)
            if next_loss < loss + _ARMIJO_CONSTANT * np.vdot(gradient, step):
                break
        else:
            break  # the remaining decrease is below rounding error
        gradient_change = next_gradient - gradient
        if np.vdot(step, gradient_change) > 0:  # the curvature condition
            history.append((step, gradient_change))
        parameters, loss, gradient = parameters + step, next_loss, next_gradient
    return parameters


def _compute_search_direction(gradient: Doubles, history: Sequence[tuple[Doubles, Doubles]]) -> Doubles:
    """Apply the L-BFGS two-loop recursion. `history` holds (step, gradient change) pairs, oldest first."""
    direction = -gradient
    alphas = []
    for step, change in reversed(history):
        alpha = np.vdot(step, direction) / np.vdot(step, change)
        direction -= alpha * change
        alphas.append(alpha)
    if history:
        step, change = history[-1]
        direction *= np.vdot(step, change) / np.vdot(change, change)
    for (step, change), alpha in zip(history, reversed(alphas), strict=True):
        beta = np.vdot(change, direction) / np.vdot(step, change)
        direction += (alpha - beta) * step
    return direction


def compute_softmax(logits: Floats) -> Floats:
    """Return the row-wise softmax of `logits`, of shape (n_samples, n_classes)."""
    probabilities: Floats = logits - logits.max(axis=1, keepdims=True)
    np.exp(probabilities, out=probabilities)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def _compute_cross_entropy(logits: Floats, labels: Codes) -> tuple[Floats, Floats]:
    """Return the losses in nats, of shape (n_samples,), and their gradients `p - y` in the `logits`."""
    label_entries = np.arange(len(labels)), labels
    residuals = compute_softmax(logits)
    losses = -np.log(np.maximum(residuals[label_entries], np.finfo(np.float32).tiny))
    residuals[label_entries] -= 1
    return losses, residuals


def fit_logistic_regression(
    features: Floats,
    labels: Codes,
    sample_weights: Floats,
    class_count: int,
    penalty: float,
    initial_head: Floats | None = None,
) -> Floats:
    """Fit an L2-regularized multinomial logistic regression by L-BFGS, and return its head.

    `features` has shape (n_samples, n_features). The objective is the weighted sum of cross-entropies
    plus `penalty / 2 * ||head||**2`, so `penalty` is scikit-learn's `1 / C`. The minimum is unique:
    `initial_head` affects only the run time. A sample of weight 0 has no effect.
    """
    total_weight = float(sample_weights.sum(dtype=np.float64))
    # Diagonal preconditioning. The features are principal components, so it cuts the iterations severalfold.
    curvatures = np.einsum("i,ij,ij->j", sample_weights, features, features) / class_count + penalty
    scales = np.sqrt(total_weight / curvatures, dtype=np.float64)[:, None]

    def compute_objective(parameters: Doubles) -> tuple[float, Doubles]:
        head = parameters * scales
        loss, gradient = penalty / 2 * float(np.vdot(head, head)), penalty * head
        for block in iter_row_blocks(len(labels), class_count):
            logits = features[block] @ head.astype(np.float32)
            losses, residuals = _compute_cross_entropy(logits, labels[block])
            loss += float(np.sum(sample_weights[block] * losses, dtype=np.float64))
            gradient += features[block].T @ (residuals * sample_weights[block, None])
        return loss / total_weight, gradient * scales / total_weight

    initial = np.zeros((features.shape[1], class_count)) if initial_head is None else initial_head / scales
    return np.asarray(minimize_lbfgs(compute_objective, initial, _LOGISTIC_TOLERANCE) * scales, np.float32)


def predict_classes(features: Floats, head: Floats) -> tuple[Codes, Floats]:
    """Return the most probable class of each sample and its probability, both of shape (n_samples,)."""
    classes, confidences = np.empty(len(features), np.intp), np.empty(len(features), np.float32)
    for block in iter_row_blocks(len(features), head.shape[1]):
        probabilities = compute_softmax(features[block] @ head)
        classes[block], confidences[block] = probabilities.argmax(axis=1), probabilities.max(axis=1)
    return classes, confidences


def cross_predict_kernel_ridge(vectors: Floats, labels: Codes, folds: Codes, class_count: int) -> Logits:
    """Return out-of-fold scores of shape (n_samples, class_count) from class-balanced kernel ridge.

    `vectors` has unit rows and shape (n_samples, n_features). The targets are centered one-hot labels,
    and the kernel is a Nyström approximation of the RBF kernel, which can model multimodal classes.
    Held-out predictions have a closed form, so many small `folds` cost little more than one fit.
    """
    landmarks = vectors[sample_balanced_indices(labels, _MAX_LANDMARKS)]
    landmark_count = len(landmarks)
    sqrt_weights = np.sqrt(compute_balanced_weights(labels), dtype=np.float64)[:, None]

    def build_system(indices: Codes) -> tuple[Doubles, Doubles]:
        """Return the weighted design matrix X and the weighted targets Y of these samples."""
        design = _compute_rbf_kernel(vectors[indices], landmarks)
        targets = (labels[indices, None] == np.arange(class_count)) - 1 / class_count
        return sqrt_weights[indices] * design, sqrt_weights[indices] * targets

    def build_normal_equations(indices: Codes) -> tuple[Doubles, Doubles]:
        """Return X.T @ X and X.T @ Y."""
        gram, moments = np.zeros((landmark_count, landmark_count)), np.zeros((landmark_count, class_count))
        for block in iter_row_blocks(len(indices), landmark_count):
            design, targets = build_system(indices[block])
            gram += design.T @ design
            moments += design.T @ targets
        return gram, moments

    gram, moments = build_normal_equations(np.arange(len(labels)))
    landmark_kernel = _compute_rbf_kernel(landmarks, landmarks)
    gram += _RIDGE_ALPHA * (landmark_kernel + _KERNEL_JITTER * np.eye(landmark_count))
    inverse_gram = np.linalg.inv(gram)
    coefficients = inverse_gram @ moments

    scores = np.empty((len(labels), class_count), np.float16)
    for held_out in group_indices_by_code(folds):
        if len(held_out) < landmark_count:
            # The Woodbury identity removes a small fold from the full fit.
            design, targets = build_system(held_out)
            hat_matrix = design @ inverse_gram @ design.T
            weighted_scores = np.linalg.solve(
                np.eye(len(held_out)) - hat_matrix, design @ coefficients - hat_matrix @ targets
            )
            scores[held_out] = weighted_scores / sqrt_weights[held_out]
        else:
            fold_gram, fold_moments = build_normal_equations(held_out)
            fold_coefficients = np.linalg.solve(gram - fold_gram, moments - fold_moments)
            for block in iter_row_blocks(len(held_out), landmark_count):
                indices = held_out[block]
                scores[indices] = _compute_rbf_kernel(vectors[indices], landmarks) @ fold_coefficients
    return scores


def _compute_rbf_kernel(vectors: Floats, landmarks: Floats) -> Doubles:
    """Return the Gaussian kernel, of shape (n_vectors, n_landmarks). Both inputs must have unit rows."""
    return np.exp(_KERNEL_SCALE * (vectors @ landmarks.T - 1)).astype(np.float64)


def train_sgd(
    features: Floats, labels: Codes, class_count: int, epochs: int, learning_rate: float
) -> list[Checkpoint]:
    """Train a class-balanced head by seeded minibatch SGD, and return one checkpoint per epoch.

    It uses momentum and cosine annealing. `learning_rate` applies to the sum of the gradients in a batch.
    Use this where the training trajectory matters, and `fit_logistic_regression` otherwise.
    """
    rng = np.random.default_rng(0)
    sample_weights = compute_balanced_weights(labels)[:, None]
    batch_count = math.ceil(len(labels) / _SGD_BATCH_SIZE)
    head = np.zeros((features.shape[1], class_count), np.float32)
    velocity = np.zeros_like(head)
    checkpoints = []
    for epoch in range(epochs):
        epoch_rate = learning_rate * (1 + math.cos(math.pi * epoch / epochs)) / 2
        for batch in np.array_split(rng.permutation(len(labels)), batch_count):
            _, residuals = _compute_cross_entropy(features[batch] @ head, labels[batch])
            velocity *= _SGD_MOMENTUM
            velocity += features[batch].T @ (residuals * sample_weights[batch])
            head -= epoch_rate * velocity
        checkpoints.append(Checkpoint(head.copy(), epoch_rate))
    return checkpoints


def compute_gradients(checkpoints: Sequence[Checkpoint], features: Floats, labels: Codes) -> Gradients:
    """Return the samples' gradients. Other `labels` than those trained on give the effect of relabeling."""
    scaled_residuals = []
    for checkpoint in checkpoints:
        _, residuals = _compute_cross_entropy(features @ checkpoint.head, labels)
        scaled_residuals.append(math.sqrt(checkpoint.learning_rate) * residuals)
    return Gradients(np.hstack(scaled_residuals), features)


def compute_influence(evaluation: Gradients, training: Gradients) -> Floats:
    """Return TracIn influence (Pruthi et al., 2020), of shape (n_evaluation, n_training), in nats.

    A positive entry means that training on that sample reduced the evaluation sample's loss.
    """
    residual_products = evaluation.residuals @ training.residuals.T
    influence: Floats = residual_products * (evaluation.features @ training.features.T)
    return influence


def compute_self_influence(training: Gradients) -> Floats:
    """Return the diagonal of `compute_influence(training, training)`."""
    influence: Floats = np.square(training.residuals).sum(axis=1) * np.square(training.features).sum(axis=1)
    return influence


class LogitEnsemble(Struct, frozen=True):
    """A weighted sum of logit arrays: a logarithmic opinion pool. A single weight is 1 / temperature."""

    member_logits: tuple[Logits, ...]
    weights: tuple[float, ...]
    noise_rate: float = 0.0  # the fraction of labels that are modeled as uniformly random

    def compute_logits(self, indices: slice | Codes) -> Floats:
        """Return the combined logits of the samples at `indices`, of shape (n_selected, n_classes)."""
        terms = [
            logits[indices].astype(np.float32) * weight
            for logits, weight in zip(self.member_logits, self.weights, strict=True)
        ]
        combined: Floats = np.sum(terms, axis=0)
        return combined

    def compute_probabilities(self, indices: slice | Codes) -> Floats:
        return compute_softmax(self.compute_logits(indices))


def fit_temperature(logits: Logits, labels: Codes) -> LogitEnsemble:
    """Calibrate `logits` by temperature scaling (Guo et al., 2017)."""
    uncalibrated = LogitEnsemble((logits,), (1.0,))
    return fit_ensemble(uncalibrated, labels, prior_precision=_TEMPERATURE_PRIOR_PRECISION)


def combine_ensembles(
    ensembles: Sequence[LogitEnsemble], weights: Sequence[float], noise_rate: float = 0.0
) -> LogitEnsemble:
    """Return the weighted geometric mean of the probabilities of `ensembles`. `weights` are relative."""
    member_logits = tuple(logits for ensemble in ensembles for logits in ensemble.member_logits)
    member_weights = tuple(
        member_weight * weight / sum(weights)
        for ensemble, weight in zip(ensembles, weights, strict=True)
        for member_weight in ensemble.weights
    )
    return LogitEnsemble(member_logits, member_weights, noise_rate)


def fit_ensemble(
    initial: LogitEnsemble, labels: Codes, *, prior_precision: float, confusion_matrix: Floats | None = None
) -> LogitEnsemble:
    """Return the maximum a posteriori estimate of the positive weights and the noise rate, given `labels`.

    The log of each weight has a normal prior with `prior_precision`, centered on its value in `initial`.
    An initial noise rate of 0 stays 0. `confusion_matrix[i, j]`, of shape (n_classes, n_classes), is the
    probability that true class i is labeled j before the uniform noise. It defaults to the identity.
    """
    indices = sample_balanced_indices(labels, _MAX_FIT_SAMPLES)
    labels = labels[indices]
    sample_weights = compute_balanced_weights(labels).astype(np.float64) / len(indices)
    member_logits = np.stack([logits[indices] for logits in initial.member_logits], dtype=np.float32)
    member_count, _, class_count = member_logits.shape
    chance = 1 / class_count
    # P(observed label | true class), of shape (n_samples, n_classes).
    if confusion_matrix is None:
        label_given_class = labels[:, None] == np.arange(class_count)
    else:
        label_given_class = confusion_matrix.T[labels]
    precisions = np.array([prior_precision] * member_count + [_NOISE_PRIOR_PRECISION]) / len(indices)

    def build_ensemble(log_factors: Doubles) -> LogitEnsemble:
        """Scale each initial weight by exp(log_factors[:-1]), and the noise odds by exp(log_factors[-1])."""
        factors = np.exp(log_factors.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        weights = tuple((factors[:-1] * initial.weights).tolist())
        noise_odds = float(factors[-1]) * initial.noise_rate / (1 - initial.noise_rate)
        return LogitEnsemble(initial.member_logits, weights, noise_odds / (1 + noise_odds))

    def compute_objective(log_factors: Doubles) -> tuple[float, Doubles]:
        """Return the negative log posterior per sample, and its gradient."""
        ensemble = build_ensemble(log_factors)
        weights, noise_rate = np.array(ensemble.weights, np.float32), ensemble.noise_rate
        probabilities = compute_softmax(np.tensordot(weights, member_logits, 1))
        noiseless_likelihoods = np.einsum("ic,ic->i", probabilities, label_given_class)
        likelihoods = (1 - noise_rate) * noiseless_likelihoods + noise_rate * chance + _MIN_LIKELIHOOD
        loss = precisions @ np.square(log_factors) / 2 - sample_weights @ np.log(likelihoods)

        logit_gradients = probabilities  # updated in place, since the array can be large
        logit_gradients *= noiseless_likelihoods[:, None] - label_given_class
        member_gradients = np.einsum("mic,ic->mi", member_logits, logit_gradients)
        weight_gradients = member_gradients @ (sample_weights / likelihoods)
        weight_gradients *= (1 - noise_rate) * weights
        noise_gradient = noise_rate * (1 - sample_weights @ (chance / likelihoods))
        return float(loss), precisions * log_factors + np.append(weight_gradients, noise_gradient)

    return build_ensemble(minimize_lbfgs(compute_objective, np.zeros(member_count + 1), _FIT_TOLERANCE))


def compute_calibration_error(confidences: Floats, is_correct: Mask, labels: Codes, bin_count: int) -> float:
    """Return the expected calibration error (ECE), from 0 to 1, over `bin_count` bins of equal width.

    `confidences` is the probability of the predicted class. Each array has shape (n_samples,).
    """
    bins = np.minimum((confidences * bin_count).astype(np.intp), bin_count - 1)
    gaps = np.bincount(bins, compute_balanced_weights(labels) * (is_correct - confidences))
    return float(np.abs(gaps).sum() / len(labels))
