import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score

from pytest_datacourt.checks.labels.model import DynamicsCategory, Hypothesis, LabelAction, LabelScorer
from pytest_datacourt.triage.model import RecommendedAction
from tests.checks.labels.helpers import (
    get_error_scores,
    get_verdicts,
    make_clusters,
    run_audit,
    write_dataset,
)

TRUE_CODES = np.arange(150) % 3
CLASS_NAMES = np.array(["ant", "bee", "cat"])
SPLITS = ["train"] * 120 + ["test"] * 30
MISLABELED_ROWS = [0, 1, 2, 3, 120]
# The defaults of `labels.low_priority_review` and `labels.review`.
LOW_PRIORITY_THRESHOLD, REVIEW_THRESHOLD = 0.38, 0.55


def corrupt_labels(rows=MISLABELED_ROWS, true_codes=TRUE_CODES):
    """Return the class names of `true_codes`, with each of `rows` changed to the next class."""
    labels = true_codes.copy()
    labels[rows] = (labels[rows] + 1) % 3
    return CLASS_NAMES[labels]


def audit_embeddings(directory, embeddings, **dataset):
    return run_audit(write_dataset(directory, arrays={"embeddings": embeddings}, **dataset))


@pytest.fixture(scope="module")
def noisy_audit(tmp_path_factory):
    return audit_embeddings(
        tmp_path_factory.mktemp("noisy_audit"),
        make_clusters(TRUE_CODES),
        label=corrupt_labels(),
        split=SPLITS,
    )


def test_exactly_the_mislabeled_rows_are_flagged(noisy_audit):
    flagged = {
        row: label
        for row, label in enumerate(noisy_audit.labels.rows)
        if label.action is not LabelAction.KEEP
    }
    assert list(flagged) == MISLABELED_ROWS
    true_labels = CLASS_NAMES[TRUE_CODES[MISLABELED_ROWS]].tolist()
    assert [label.predicted for label in flagged.values()] == true_labels
    assert {label.diagnosis.winner for label in flagged.values()} == {Hypothesis.MISLABELED}
    assert {get_verdicts(noisy_audit)[row] for row in MISLABELED_ROWS} == {RecommendedAction.POSSIBLE_RELABEL}
    assert (noisy_audit.labels.is_weak, noisy_audit.labels.weak_witnesses) == (False, ())


def test_baseline_is_scored_on_evaluation_split(noisy_audit):
    y_true, y_pred = corrupt_labels()[120:], CLASS_NAMES[TRUE_CODES[120:]]
    evaluation = noisy_audit.baseline.evaluation
    assert (evaluation.row_count, evaluation.accuracy) == (30, pytest.approx(29 / 30))
    assert [score.precision for score in evaluation.classes] == pytest.approx(
        precision_score(y_true, y_pred, average=None)
    )
    assert [score.recall for score in evaluation.classes] == pytest.approx(
        recall_score(y_true, y_pred, average=None)
    )
    assert noisy_audit.baseline.accuracy == pytest.approx(145 / 150)


def test_mislabeled_training_rows_are_hard_with_highest_self_influence(noisy_audit):
    hard_rows = [
        row for row in range(120) if noisy_audit.dynamics.rows[row].category is DynamicsCategory.HARD
    ]
    assert hard_rows == MISLABELED_ROWS[:4]
    self_influences = [row.self_influence for row in noisy_audit.influence.rows[:120]]
    assert sorted(np.argsort(self_influences)[-4:]) == MISLABELED_ROWS[:4]
    assert set(noisy_audit.dynamics.rows[120:]) == set(noisy_audit.influence.rows[120:]) == {None}


def test_harmful_examples_are_the_mislabeled_rows_of_the_same_cluster(tmp_path):
    cluster_ids = TRUE_CODES.copy()
    cluster_ids[[0, 3, 6, 9, 120]] = 3  # a subcluster of ants whose training rows are labeled as bees
    result = audit_embeddings(
        tmp_path, make_clusters(cluster_ids), label=corrupt_labels([0, 3, 6, 9]), split=SPLITS
    )
    [failure] = result.influence.failures
    assert (failure.row, failure.predicted) == (120, "bee")
    assert {example.row for example in failure.harmful[:4]} == {0, 3, 6, 9}
    assert result.influence.rows[0].influenced_error_count == 1


def test_chance_level_scorers_are_weak_and_flag_no_row(tmp_path):
    manifest = write_dataset(tmp_path, label=CLASS_NAMES[TRUE_CODES])
    result = run_audit(manifest, report=tmp_path / "report")
    assert result.labels.is_weak
    assert set(result.labels.weak_witnesses) == set(LabelScorer)
    assert get_error_scores(result).max() < LOW_PRIORITY_THRESHOLD
    assert "mobilenet" in (tmp_path / "report" / "summary.md").read_text()


@pytest.mark.parametrize("relation_argument", ["image_seeds", "object_id"])
def test_related_rows_are_held_out_together(tmp_path, relation_argument):
    group_ids = np.arange(150) // 5
    result = audit_embeddings(
        tmp_path,
        make_clusters(group_ids, 0.01),
        label=CLASS_NAMES[group_ids % 3],
        **{relation_argument: group_ids.tolist()},
    )
    assert result.baseline.accuracy < 0.6
    assert max(result.labels.reliability.values()) < 0.4


@pytest.mark.parametrize("relation_argument", ["image_seeds", "object_id"])
def test_minority_label_among_related_rows_is_flagged(tmp_path, relation_argument):
    group_ids = np.arange(150) // 5
    labels = corrupt_labels([7], group_ids % 3)
    result = audit_embeddings(
        tmp_path, make_clusters(group_ids * 0), label=labels, **{relation_argument: group_ids.tolist()}
    )
    assert np.flatnonzero(get_error_scores(result) > REVIEW_THRESHOLD).tolist() == [7]


def test_groups_of_mixed_classes_do_not_raise_error_scores(tmp_path):
    result = audit_embeddings(
        tmp_path, make_clusters(TRUE_CODES * 0), label=CLASS_NAMES[TRUE_CODES], patient_id=np.arange(150) // 6
    )
    assert get_error_scores(result).max() < LOW_PRIORITY_THRESHOLD


def test_error_score_of_ambiguous_row_rises_with_noise_rate(tmp_path_factory):
    def compute_median_score(labels):
        embeddings = make_clusters(TRUE_CODES)
        embeddings[-12:] = embeddings[:3].mean(axis=0)  # equally near to all classes
        result = audit_embeddings(tmp_path_factory.mktemp("dataset"), embeddings, label=labels)
        return np.median(get_error_scores(result)[-12:])

    noisy_codes = np.concatenate([np.random.default_rng(0).integers(0, 3, 45), TRUE_CODES[45:]])
    assert compute_median_score(CLASS_NAMES[noisy_codes]) > 3 * compute_median_score(CLASS_NAMES[TRUE_CODES])


def test_systematic_confusion_is_detected(tmp_path):
    true_codes = np.repeat([0, 1, 2], [160, 60, 60])
    result = audit_embeddings(
        tmp_path, make_clusters(true_codes), label=corrupt_labels(np.arange(32), true_codes)
    )
    assert sorted(np.argsort(get_error_scores(result))[-32:]) == list(range(32))
    assert 24 <= np.count_nonzero(get_error_scores(result) > REVIEW_THRESHOLD) <= 32


def test_small_class_is_not_flagged(tmp_path):
    classes = np.repeat([0, 1, 2], [150, 40, 6])
    result = audit_embeddings(tmp_path, make_clusters(classes), label=CLASS_NAMES[classes])
    assert get_error_scores(result).max() < LOW_PRIORITY_THRESHOLD


def test_outliers_are_neither_relabeled_nor_removed(tmp_path):
    embeddings = make_clusters(TRUE_CODES, dimensions=256)
    embeddings[:6] = np.random.default_rng(1).normal(size=(6, 256))
    result = audit_embeddings(tmp_path, embeddings, label=CLASS_NAMES[TRUE_CODES])
    verdicts = {get_verdicts(result).get(row, RecommendedAction.KEEP) for row in range(6)}
    assert RecommendedAction.LIKELY_RARE in verdicts
    assert verdicts <= {RecommendedAction.LIKELY_RARE, RecommendedAction.REVIEW, RecommendedAction.KEEP}


def test_precomputed_probabilities_replace_builtin_model(tmp_path):
    labels = [*corrupt_labels()[:-1], "a class of one"]
    probabilities = np.eye(4)[TRUE_CODES + 1] * 0.9 + 0.025
    result = run_audit(write_dataset(tmp_path, arrays={"probabilities": probabilities}, label=labels))
    assert result.labels.own_model
    assert sorted(np.argsort(get_error_scores(result))[-5:]) == MISLABELED_ROWS
