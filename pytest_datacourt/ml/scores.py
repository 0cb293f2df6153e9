"""Evaluation statistics: prediction metrics, association, grouped folds and bootstrap intervals.

A metric takes `y_true`, `y_pred` and `weights`, each of shape (n_samples,). The weights are integer
repeat counts, so a bootstrap resample needs no copy of the data. `groups` is a code for each sample, from
the connected components of `checks.leakage.relations`; a group counts as one observation.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.ml.arrays import Codes, group_indices_by_code

Targets = NDArray[Any]  # class codes or real numbers
Counts = NDArray[np.intp]
MetricFunction = Callable[[Targets, Targets, Counts], float]

Interval = tuple[float, float]

_INTERVAL_QUANTILES = (0.025, 0.975)
_Z_95 = 1.96
_MIN_FINITE_FRACTION = 0.9

# A larger set gets fewer resamples, since its interval is narrow anyway.
_MAX_RESAMPLED_ROWS = 10_000_000  # over all resamples
_MIN_RESAMPLES = 200
_MAX_RESAMPLES = 1000


class Association(Struct, frozen=True):
    cramers_v: float  # 0 to 1, with Bergsma's bias correction: independent variables score about 0
    z: float  # the chi-squared statistic as a standard normal deviate


def count_by_class(
    y_true: Codes, y_pred: Codes, weights: Counts | None = None, min_class_count: int = 0
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the support, the prediction count and the true positive count, each of shape (n_classes,)."""
    class_count = max(min_class_count, y_true.max() + 1, y_pred.max() + 1)
    is_correct = y_true == y_pred
    if weights is None:
        true_positives = np.bincount(y_true[is_correct], minlength=class_count)
    else:
        true_positives = np.bincount(y_true, weights * is_correct, class_count)
    supports = np.bincount(y_true, weights, class_count)
    return supports, np.bincount(y_pred, weights, class_count), true_positives


def compute_accuracy(y_true: Codes, y_pred: Codes, weights: Counts | None = None) -> float:
    if weights is None:
        return float(np.mean(y_true == y_pred))
    return float(weights[y_true == y_pred].sum() / weights.sum())


def compute_balanced_accuracy(y_true: Codes, y_pred: Codes, weights: Counts | None = None) -> float:
    """Return the mean recall over the classes in `y_true`."""
    supports, _, true_positives = count_by_class(y_true, y_pred, weights)
    is_present = supports > 0
    return float(np.mean(true_positives[is_present] / supports[is_present]))


def compute_adjusted_balanced_accuracy(y_true: Codes, y_pred: Codes, class_count: int) -> float:
    """Return balanced accuracy rescaled so that chance (1 / class_count) is 0, and clipped at 0."""
    chance = 1 / class_count
    return max(0.0, (compute_balanced_accuracy(y_true, y_pred) - chance) / (1 - chance))


def compute_macro_f1(y_true: Codes, y_pred: Codes, weights: Counts | None = None) -> float:
    """Return the mean F1 score over the classes in `y_true` or `y_pred`."""
    supports, prediction_counts, true_positives = count_by_class(y_true, y_pred, weights)
    denominators = supports + prediction_counts
    is_present = denominators > 0
    return float(np.mean(2 * true_positives[is_present] / denominators[is_present]))


def compute_mae(y_true: Targets, y_pred: Targets, weights: Counts) -> float:
    """Return the mean absolute error, in the unit of `y_true`."""
    return float(np.average(abs(y_true - y_pred), weights=weights))


def compute_rmse(y_true: Targets, y_pred: Targets, weights: Counts) -> float:
    """Return the root mean squared error, in the unit of `y_true`."""
    return float(np.sqrt(np.average((y_true - y_pred) ** 2, weights=weights)))


def compute_r2(y_true: Targets, y_pred: Targets, weights: Counts) -> float:
    """Return the coefficient of determination, or NaN if `y_true` is constant."""
    if np.ptp(y_true[weights > 0]) == 0:
        return np.nan
    std = compute_rmse(y_true, np.average(y_true, weights=weights), weights)
    return 1 - (compute_rmse(y_true, y_pred, weights) / std) ** 2


# The keys are the documented values of `--metric`. The first of each table is its default.
CLASSIFICATION_METRICS: dict[str, MetricFunction] = {
    "accuracy": compute_accuracy,
    "balanced_accuracy": compute_balanced_accuracy,
    "macro_f1": compute_macro_f1,
}
REGRESSION_METRICS: dict[str, MetricFunction] = {"mae": compute_mae, "rmse": compute_rmse, "r2": compute_r2}


def wrap_custom_metric(function: Callable[[Any, Any], float], class_names: Targets | None) -> MetricFunction:
    """Adapt the user's `function(y_true, y_pred)`. With `class_names`, it receives names instead of codes."""

    def compute_metric(y_true: Targets, y_pred: Targets, weights: Counts) -> float:
        y_true, y_pred = y_true.repeat(weights), y_pred.repeat(weights)
        if class_names is not None:
            y_true, y_pred = class_names[y_true], class_names[y_pred]
        return float(function(y_true, y_pred))

    return compute_metric


def build_contingency_table(row_codes: Codes, column_codes: Codes, shape: tuple[int, int]) -> Counts:
    """Return the contingency table of two code arrays of equal length."""
    flat_indices = row_codes * shape[1] + column_codes
    return np.bincount(flat_indices, minlength=shape[0] * shape[1]).reshape(shape)


def compute_association(table: Counts) -> Association:
    """Return the association in a contingency `table`. Rows and columns of zeros are ignored."""
    counts = table[table.any(axis=1)][:, table.any(axis=0)].astype(float)
    total = float(counts.sum())
    row_count, column_count = counts.shape
    if min(row_count, column_count) < 2 or total <= max(row_count, column_count):
        return Association(0.0, 0.0)
    marginal_products = np.outer(counts.sum(axis=1), counts.sum(axis=0))
    phi_squared = max(0.0, float((counts**2 / marginal_products).sum()) - 1)
    degrees_of_freedom = (row_count - 1) * (column_count - 1)
    corrected_phi_squared = max(0.0, phi_squared - degrees_of_freedom / (total - 1))
    max_phi_squared = min(size - 1 - (size - 1) ** 2 / (total - 1) for size in counts.shape)
    # Wilson-Hilferty transformation: the cube root of chi-squared is approximately normal.
    variance = 2 / (9 * degrees_of_freedom)
    z = ((phi_squared * total / degrees_of_freedom) ** (1 / 3) - 1 + variance) / sqrt(variance)
    return Association(min(1.0, sqrt(corrected_phi_squared / max_phi_squared)), z)


def assign_folds(labels: Codes, groups: Codes, fold_count: int) -> Codes:
    """Return the fold of each sample under greedy stratified group k-fold, of shape (n_samples,).

    Each group, largest first, goes to the fold with the lowest fraction of the group's classes, and to
    the smallest fold among equals. `splitting` uses another algorithm, which is seeded by the user and
    supports unequal sizes. The two give different folds, so merging them would change published results.
    """
    class_fraction_per_sample = 1 / np.bincount(labels)
    class_fractions = np.zeros((len(class_fraction_per_sample), fold_count))
    fold_sizes = np.zeros(fold_count)
    folds = np.empty_like(labels)
    for indices in sorted(group_indices_by_code(groups), key=len, reverse=True):
        group_labels = labels[indices]
        fold = np.lexsort((fold_sizes, class_fractions[group_labels].sum(axis=0)))[0]
        folds[indices] = fold
        np.add.at(class_fractions[:, fold], group_labels, class_fraction_per_sample[group_labels])
        fold_sizes[fold] += len(indices)
    return folds


def bootstrap_interval(
    statistic: Callable[[Codes], float], groups: Codes, resample_count: int
) -> Interval | None:
    """Return the 95% percentile interval of `statistic` under a seeded cluster bootstrap.

    Whole groups are resampled, because thirty frames of one object are one observation. `statistic`
    receives the number of times that each sample was drawn, of shape (n_samples,). Return None if it is
    not finite on more than 10% of the resamples.
    """
    distinct_groups, group_by_sample = np.unique(groups, return_inverse=True)
    group_count = len(distinct_groups)
    rng = np.random.default_rng(0)
    values = np.empty(resample_count)
    for resample in range(resample_count):
        draw_counts = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        values[resample] = statistic(draw_counts[group_by_sample])
    is_finite = np.isfinite(values)
    if is_finite.mean() < _MIN_FINITE_FRACTION:
        return None
    low, high = np.quantile(values[is_finite], _INTERVAL_QUANTILES).tolist()
    return low, high


def estimate_metric_interval(
    metric: MetricFunction, y_true: Targets, y_pred: Targets, groups: Codes
) -> Interval | None:
    """Return a 95% confidence interval of `metric` from `bootstrap_interval`.

    An accuracy of exactly 0 or 1 is the same in every resample. It gets the Wilson score interval
    instead, with the number of groups as the number of trials.
    """
    if metric is compute_accuracy:
        accuracy = compute_accuracy(y_true, y_pred)
        if accuracy in (0, 1):
            width = _Z_95**2 / (len(np.unique(groups)) + _Z_95**2)
            return (1 - width, 1.0) if accuracy == 1 else (0.0, width)
    resample_count = int(np.clip(_MAX_RESAMPLED_ROWS // len(y_true), _MIN_RESAMPLES, _MAX_RESAMPLES))
    return bootstrap_interval(lambda weights: metric(y_true, y_pred, weights), groups, resample_count)
