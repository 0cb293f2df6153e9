import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.ml.arrays import sample_balanced_indices
from pytest_datacourt.ml.scores import assign_folds, bootstrap_interval


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1), st.integers(2, 5))
def test_groups_are_not_split_and_folds_are_not_needlessly_empty(rows, fold_count):
    labels, groups = np.array(rows).T
    folds = assign_folds(np.unique(labels, return_inverse=True)[1], groups, fold_count)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert len(set(folds)) == min(fold_count, len(set(groups)))


def test_folds_are_stratified():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [90, 30, 3]))
    folds = assign_folds(labels, np.arange(len(labels)), 3)
    assert [np.bincount(labels[folds == fold]).tolist() for fold in range(3)] == [[30, 10, 1]] * 3


def test_balanced_sample_includes_small_classes():
    labels = np.repeat([0, 1, 2], [90, 30, 3])
    assert np.bincount(labels[sample_balanced_indices(labels, 23)]).tolist() == [10, 10, 3]


def test_bootstrap_draws_whole_groups():
    groups = np.array([7, 3, 7, 9, 3])
    resamples = []

    def record_weights(weights):
        resamples.append(weights.tolist())
        return weights.sum()

    bootstrap_interval(record_weights, groups, 50)
    assert len(resamples) == 50
    for weights in resamples:
        assert (weights[0], weights[1]) == (weights[2], weights[4])
        assert weights[0] + weights[1] + weights[3] == 3


def test_bootstrap_has_no_interval_if_statistic_is_often_undefined():
    assert bootstrap_interval(lambda weights: 1.0 if weights[0] else np.nan, np.arange(20), 100) is None
