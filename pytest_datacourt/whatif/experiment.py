"""Resolve a change set to row edits, and measure their effect on the baseline by refitting or by TracIn."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from msgspec import Struct

from pytest_datacourt.checks.labels.baseline import CHECKPOINT_STRIDE, train_checkpoints
from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.labels.model import LearningSettings
from pytest_datacourt.checks.quality.model import QualityLevel
from pytest_datacourt.config.settings import WhatIfSettings
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import Cause, NotAssessed, need
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, compute_balanced_weights, iter_row_blocks
from pytest_datacourt.ml.linear import Checkpoint, compute_gradients, fit_logistic_regression, predict_classes
from pytest_datacourt.ml.scores import (
    Interval,
    bootstrap_interval,
    compute_accuracy,
    compute_balanced_accuracy,
    compute_macro_f1,
)
from pytest_datacourt.review.decisions import ImageRowIndex
from pytest_datacourt.review.model import Choice, Proposal, ReviewHistories
from pytest_datacourt.triage.model import RecommendedAction, ReviewStatus
from pytest_datacourt.triage.reason_codes import ReasonCode
from pytest_datacourt.whatif.model import (
    ChangeSet,
    EditEstimate,
    Edits,
    EvaluationScores,
    EvaluationSet,
    Experiment,
    MetricChange,
    Replay,
)

_EMPTY_EVALUATION_SET = NotAssessed(Cause.DATA, "no evaluation row is left in it")


class _Variant(Struct, frozen=True):
    """The dataset before or after the edits. Both arrays have shape (n_examples,)."""

    is_training: Mask
    labels: Codes


def resolve_changes(
    changes: ChangeSet, audit: Audit, row_index: ImageRowIndex, review_histories: ReviewHistories
) -> Edits:
    """Resolve `changes` to manifest rows.

    A removal overrides a new label. A label in `changes.relabel` overrides a reviewer's decision, which
    overrides a suggestion.
    """
    training_split, *evaluation_splits = audit.manifest.split_order
    splits = audit.manifest.splits or ()
    training_rows = {row for row, split in enumerate(splits) if split == training_split}
    removed, new_labels = _collect_row_edits(changes, audit, row_index, review_histories)
    if changes.remove_duplicates:
        removed |= set(_iter_redundant_copies(audit, removed))
    if changes.exclude_low_quality:
        findings = need(audit.quality).findings
        removed |= {
            finding.rows[0] for finding in findings if finding.level is not QualityLevel.LOW
        } & training_rows
    if changes.drop_leaks:
        removed |= get_leaked_rows(audit)
    rare_rows = _get_rare_rows(audit) & training_rows if changes.preserve_rare else set()
    preserved = removed & rare_rows
    removed -= rare_rows
    if changes.rebalance is not None:
        removed |= _undersample_classes(
            training_rows - removed, rare_rows, new_labels, row_index, changes.rebalance
        )
    return Edits(
        removed=frozenset(removed & training_rows),
        relabelled={row: new_labels[row] for row in sorted(new_labels.keys() - removed)},
        dropped=frozenset(row for row in removed if splits[row] in evaluation_splits),
        preserved=frozenset(preserved),
    )


def get_leaked_rows(audit: Audit) -> set[int]:
    return {leak.rows[0] for leak in need(audit.leakage).leaks}


def _collect_row_edits(
    changes: ChangeSet, audit: Audit, row_index: ImageRowIndex, review_histories: ReviewHistories
) -> tuple[set[int], dict[int, str]]:
    """Return the removed rows and the new labels from suggestions, decisions and named images."""
    removed: set[int] = set()
    new_labels: dict[int, str] = {}
    if changes.apply_suggestions:
        open_cases = [case for case in need(audit.cases) if case.status is ReviewStatus.OPEN]
        for case in open_cases:
            if case.verdict in (RecommendedAction.POSSIBLE_REMOVE, RecommendedAction.LEAKAGE_ACTION_NEEDED):
                removed.add(case.rows[0])
            elif case.verdict is RecommendedAction.POSSIBLE_RELABEL:
                new_labels[case.rows[0]] = case.suggested_label
    if changes.apply_decisions:
        decided_edits = row_index.compute_manifest_edits(review_histories)
        removed |= decided_edits.removed
        new_labels |= decided_edits.relabelled
    removed.update(map(row_index.find_image_row, changes.remove))
    for name, label in changes.relabel.items():
        row = row_index.find_image_row(name)
        if label == row_index.get_copy_key(row).label:
            new_labels.pop(row, None)
        else:  # validate the label as a review decision would
            new_labels[row] = row_index.validate_proposal(row, Proposal(name, Choice.RELABEL, label)).label
    return removed, new_labels


def _iter_redundant_copies(audit: Audit, removed: Set[int]) -> Iterator[int]:
    """Yield all remaining rows of each duplicate cluster but the likeliest original in each split."""
    splits = audit.manifest.splits or ()
    for cluster in need(audit.duplicates).families:
        if cluster.is_chain:  # the ends of a chain are not copies of each other
            continue
        seen_splits = set()
        for row in cluster.rows:
            if row not in removed:
                if splits[row] in seen_splits:
                    yield row
                seen_splits.add(splits[row])


def _get_rare_rows(audit: Audit) -> set[int]:
    return {
        case.rows[0]
        for case in need(audit.cases)
        if any(reason.code is ReasonCode.RARE_BUT_VALID for reason in case.reasons)
    }


def _undersample_classes(
    rows: Set[int],
    rare_rows: Set[int],
    new_labels: Mapping[int, str],
    row_index: ImageRowIndex,
    max_ratio: float,
) -> set[int]:
    """Return the `rows` to remove so that no class exceeds `max_ratio` times the smallest.

    Rows are kept in hash order, which is pseudorandom and the same in every checkout. `rare_rows` stay.
    """
    if not 1 <= max_ratio < math.inf:
        raise DatacourtError(
            f"rebalance is the largest ratio between two class sizes and must be 1 or more, not {max_ratio:g}"
        )
    hashes, manifest = row_index.hashes, row_index.manifest
    rows_by_label: dict[str, list[int]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row not in rare_rows, hashes[row], manifest.get_sort_key(row))):
        label = new_labels.get(row, row_index.get_copy_key(row).label)
        if hashes[row] and label:
            rows_by_label[label].append(row)
    max_size = int(max_ratio * min(map(len, rows_by_label.values()), default=0))
    return {row for class_rows in rows_by_label.values() for row in class_rows[max_size:]} - rare_rows


def run_experiment(
    examples: Examples,
    edits: Edits,
    leaked_rows: Set[int],
    replayed_rows: Sequence[int],
    settings: WhatIfSettings,
    worker_count: int,
) -> Experiment:
    """Fit the baseline without and with `edits`, and compare the two on each evaluation set."""

    def mark_examples(rows: Collection[int]) -> Mask:
        return np.isin(examples.rows, list(rows))

    new_classes = sorted(set(edits.relabelled.values()) - set(examples.classes))
    classes = (*examples.classes, *new_classes)
    before = _Variant(examples.is_training, examples.labels)
    after = _Variant(
        examples.is_training & ~mark_examples(edits.removed), _apply_labels(examples, edits, classes)
    )
    if any(len(np.unique(variant.labels[variant.is_training])) < 2 for variant in (before, after)):
        raise DatacourtError("these changes leave fewer than 2 classes to train on")
    predictions = _predict_with_refits(examples, (before, after), settings, worker_count)

    # From here on, the masks and labels have shape (n_evaluation,).
    is_evaluation = examples.is_evaluation
    old_labels, new_labels = before.labels[is_evaluation], after.labels[is_evaluation]
    is_clean = ~mark_examples(leaked_rows | edits.dropped)[is_evaluation]
    is_preserved = is_clean & (old_labels == new_labels)
    replay_by_row = _build_replays(examples.rows[is_evaluation], old_labels, predictions, classes)
    edited_rows = edits.removed | edits.dropped | edits.relabelled.keys()
    return Experiment(
        edits=edits,
        trained_before=int(before.is_training.sum()),
        trained_after=int(after.is_training.sum()),
        unmodelled=len(edited_rows) - int(mark_examples(edited_rows).sum()),
        scores={
            EvaluationSet.ORIGINAL: _compare_variants(old_labels, predictions),
            EvaluationSet.PRESERVED: _compare_variants(
                old_labels[is_preserved], predictions[..., is_preserved]
            ),
            EvaluationSet.CLEANED: _compare_variants(new_labels[is_clean], predictions[..., is_clean]),
        },
        interval=_bootstrap_f1_difference(
            old_labels[is_preserved],
            predictions[0][:, is_preserved],
            examples.groups[is_evaluation][is_preserved],
            settings.resamples,
        ),
        flips=tuple(
            replay for _, replay in sorted(replay_by_row.items()) if replay.is_fixed or replay.is_broken
        ),
        replays=tuple(replay_by_row[row] for row in replayed_rows),
    )


def _apply_labels(examples: Examples, edits: Edits, classes: Sequence[str]) -> Codes:
    """Return the examples' labels after `edits`, as indices into `classes`."""
    code_by_label = {label: code for code, label in enumerate(classes)}
    new_code_by_row = {row: code_by_label[label] for row, label in edits.relabelled.items()}
    old_codes = zip(examples.rows.tolist(), examples.labels.tolist(), strict=True)
    return np.array([new_code_by_row.get(row, code) for row, code in old_codes], np.intp)


def _predict_with_refits(
    examples: Examples, variants: Sequence[_Variant], settings: WhatIfSettings, worker_count: int
) -> Codes:
    """Return predicted classes of shape (1 + n_refits, n_variants, n_evaluation).

    The first fit uses each training example once. The refits are a paired Poisson bootstrap: an example
    has the same weight in all `variants`, so shared variation cancels and equal variants differ by 0.
    """
    evaluation_features = examples.features[examples.is_evaluation]

    def fit_variant(variant: _Variant, counts: Floats, initial_head: Floats | None = None) -> Floats:
        labels = variant.labels[variant.is_training]
        weights = compute_balanced_weights(labels) * counts[variant.is_training]
        is_drawn = weights > 0
        features = examples.features[variant.is_training][is_drawn]
        class_count = max(len(examples.classes), int(labels.max()) + 1)  # a review may add a class
        return fit_logistic_regression(
            features, labels[is_drawn], weights[is_drawn], class_count, settings.penalty, initial_head
        )

    heads = [fit_variant(variant, np.ones(len(examples.rows), np.float32)) for variant in variants]

    def predict_refit(seed: int) -> list[Codes]:
        rng = np.random.default_rng(seed)
        counts = np.zeros(len(examples.rows), np.float32)
        # Draw again if a very small training set gets no example.
        while not all(counts[variant.is_training].any() for variant in variants):
            counts = rng.poisson(1, len(counts)).astype(np.float32)
        return [
            predict_classes(evaluation_features, fit_variant(variant, counts, head))[0]
            for variant, head in zip(variants, heads, strict=True)
        ]

    first_predictions = [predict_classes(evaluation_features, head)[0] for head in heads]
    with ThreadPoolExecutor(worker_count) as pool:
        return np.array([first_predictions, *pool.map(predict_refit, range(settings.refits))])


def _compare_variants(labels: Codes, predictions: Codes) -> EvaluationScores | NotAssessed:
    """Score `predictions` of shape (1 + n_refits, 2, n_rows) against `labels`."""
    if not len(labels):
        return _EMPTY_EVALUATION_SET

    def measure_change(metric: Callable[[Codes, Codes], float]) -> MetricChange:
        (before, after), *refits = [[metric(labels, y_pred) for y_pred in pair] for pair in predictions]
        return MetricChange(before=before, after=after, noise=float(np.diff(refits).std(ddof=1)))

    return EvaluationScores(
        row_count=len(labels),
        macro_f1=measure_change(compute_macro_f1),
        accuracy=measure_change(compute_accuracy),
        balanced_accuracy=measure_change(compute_balanced_accuracy),
    )


def _bootstrap_f1_difference(
    labels: Codes, predictions: Codes, groups: Codes, resample_count: int
) -> Interval | None:
    """Return the 95% interval of the change in macro-F1. `predictions` has shape (2, n_rows)."""
    if len(np.unique(groups)) < 2:
        return None
    before, after = predictions

    def compute_difference(weights: Codes) -> float:
        return compute_macro_f1(labels, after, weights) - compute_macro_f1(labels, before, weights)

    return bootstrap_interval(compute_difference, groups, resample_count)


def _build_replays(
    rows: Codes, labels: Codes, predictions: Codes, classes: Sequence[str]
) -> dict[int, Replay]:
    """Return the replay of each of `rows`. `predictions` has shape (1 + n_refits, 2, n_rows)."""
    correct_fractions = (predictions[1:] == labels).mean(axis=0)
    columns = (column.tolist() for column in (rows, labels, *predictions[0], *correct_fractions))
    return {
        row: Replay(
            row=row,
            label=classes[label],
            before=classes[before],
            after=classes[after],
            right_before=fraction_before,
            right_after=fraction_after,
        )
        for row, label, before, after, fraction_before, fraction_after in zip(*columns, strict=True)
    }


def rank_edit_estimates(
    examples: Examples, rows: Sequence[int], max_count: int, settings: LearningSettings
) -> list[EditEstimate]:
    """Return up to `max_count` edits by ascending estimated loss change, without refitting.

    The candidates are all edits of the training `rows` or, if it is empty, the best edit of every row.
    """
    checkpoints = train_checkpoints(examples, settings)[::CHECKPOINT_STRIDE]
    is_candidate = examples.is_training & np.isin(examples.rows, rows) if rows else examples.is_training
    candidates = np.flatnonzero(is_candidate)
    loss_changes = _estimate_loss_changes(examples, candidates, checkpoints)
    if rows:
        indices, class_codes = np.indices(loss_changes.shape).reshape(2, -1)
    else:
        indices, class_codes = np.arange(len(candidates)), loss_changes.argmin(axis=1)
    order = np.argsort(loss_changes[indices, class_codes], kind="stable")[:max_count]
    return [
        EditEstimate(
            row=examples.rows.item(candidates[index]),
            label=None if code == examples.labels[candidates[index]] else examples.classes[code],
            loss_change=loss_changes.item(index, code),
        )
        for index, code in zip(indices[order], class_codes[order], strict=True)
    ]


def _estimate_loss_changes(
    examples: Examples, candidates: Codes, checkpoints: Sequence[Checkpoint]
) -> Floats:
    """Return TracIn estimates of the change in total evaluation loss, in nats: (n_candidates, n_classes).

    Entry (i, j) is the effect of relabeling candidate i as class j, or of removing it if j is its label.
    Influence is linear in the evaluation gradients, so they are summed first. A new label changes the
    residual by the difference of two one-hot vectors, so one product gives the effect for all classes.
    """
    column_count = len(checkpoints) * len(examples.classes)
    evaluation_gradient = np.zeros((examples.features.shape[1], column_count), np.float32)
    evaluation = np.flatnonzero(examples.is_evaluation)
    for block in iter_row_blocks(len(evaluation), column_count):
        indices = evaluation[block]
        gradients = compute_gradients(checkpoints, examples.features[indices], examples.labels[indices])
        evaluation_gradient += gradients.features.T @ gradients.residuals

    sqrt_rates = np.sqrt([checkpoint.learning_rate for checkpoint in checkpoints], dtype=np.float32)
    loss_changes = np.empty((len(candidates), len(examples.classes)), np.float32)
    for block in iter_row_blocks(len(candidates), column_count):
        features, labels = examples.features[candidates[block]], examples.labels[candidates[block]]
        label_entries = np.arange(len(labels)), labels
        # The influence per unit of residual, of shape (n_block, n_checkpoints * n_classes).
        sensitivities = features @ evaluation_gradient
        class_effects = sqrt_rates @ sensitivities.reshape(len(labels), len(checkpoints), -1)
        loss_changes[block] = class_effects - class_effects[label_entries][:, None]
        residuals = compute_gradients(checkpoints, features, labels).residuals
        loss_changes[block][label_entries] = (residuals * sensitivities).sum(axis=1)
    return loss_changes
