"""The inputs and results of `datacourt whatif`, and their text and JSON forms.

The field names of the result records are the keys of `datacourt whatif --json`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Struct
from msgspec.structs import asdict

from pytest_datacourt.core.findings import EvidenceType, NotAssessed, get_result_or_none, need
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import format_capped_lines, format_count

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

WHATIF_FORMAT_VERSION = 1

_NOISE_STANDARD_DEVIATIONS = 2
_MAX_LISTED_FLIPS = 5
_CAVEAT = "Experimental result on this evaluation setup"
# The keys are fields of EvaluationScores.
_TITLE_BY_METRIC = {"macro_f1": "macro-F1", "accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}


class ChangeSet(Struct, frozen=True, kw_only=True):
    """The edits that `what_if` tries, in any combination.

    An image is named by its path in the manifest, its id, `row-N` or its SHA-256.

    Attributes:
        remove: Images to remove from training or evaluation. An integer is a zero-based row index.
        relabel: The new label of each of these images.
        remove_duplicates: Keep one image of each duplicate cluster in each split.
        exclude_low_quality: Remove the training rows with a medium or high quality finding.
        rebalance: Limit each training class to this multiple (1 or more) of the smallest class.
        preserve_rare: Exempt the training rows that are rare but valid from every removal.
        drop_leaks: Remove the leaked rows from evaluation.
        apply_decisions: Apply the consensus and adjudicated review decisions in the ledger.
        apply_suggestions: Apply the recommended action of each case that has no decision.
    """

    remove: Sequence[str | int] = ()
    relabel: Mapping[str, str] = {}
    remove_duplicates: bool = False
    exclude_low_quality: bool = False
    rebalance: float | None = None
    preserve_rare: bool = False
    drop_leaks: bool = False
    apply_decisions: bool = False
    apply_suggestions: bool = False

    def get_actions(self) -> tuple[str, ...]:
        """Return the names of the fields that are set."""
        return tuple(name for name in self.__struct_fields__ if getattr(self, name))


class Edits(Struct, frozen=True, kw_only=True):
    """A change set, resolved to manifest rows."""

    removed: frozenset[int]  # from training
    relabelled: Annotated[Mapping[int, str], Redaction.LABEL]  # in any split
    dropped: frozenset[int]  # from evaluation
    preserved: frozenset[int]  # rare rows that another action would have removed


class EvaluationSet(StrEnum):
    ORIGINAL = "original_eval"  # the manifest's evaluation rows and labels
    PRESERVED = "preserved_holdout"  # the rows that neither leak nor are edited: the least biased set
    CLEANED = "cleaned_eval"  # without leaked and dropped rows, and with the new labels


class MetricChange(Struct, frozen=True, kw_only=True):
    """One metric on the same rows, for the classifiers trained before and after the edits."""

    before: float
    after: float
    noise: float  # the standard deviation of the difference over paired refits

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def within_noise(self) -> bool:
        return abs(self.difference) <= _NOISE_STANDARD_DEVIATIONS * self.noise


class EvaluationScores(Struct, frozen=True, kw_only=True):
    row_count: int
    macro_f1: MetricChange
    accuracy: MetricChange
    balanced_accuracy: MetricChange


class Replay(Struct, frozen=True, kw_only=True, gc=False):
    """The predictions for one evaluation row before and after the edits."""

    row: int
    label: Annotated[str, Redaction.LABEL]  # the manifest's label
    before: Annotated[str, Redaction.LABEL]
    after: Annotated[str, Redaction.LABEL]
    # The fractions of the refits that predict `label`.
    right_before: float
    right_after: float

    @property
    def is_fixed(self) -> bool:
        return self.before != self.label and self.after == self.label

    @property
    def is_broken(self) -> bool:
        return self.before == self.label and self.after != self.label


class Experiment(Struct, frozen=True, kw_only=True):
    """The result of `what_if`."""

    evidence: ClassVar[EvidenceType] = EvidenceType.MODEL_ESTIMATE

    edits: Edits
    trained_before: int  # number of training rows
    trained_after: int
    unmodelled: int  # edited rows that the baseline does not use: unreadable, unlabeled or in a small class
    scores: Mapping[EvaluationSet, EvaluationScores | NotAssessed]
    interval: tuple[float, float] | None  # 95%, of the macro-F1 difference on the preserved holdout
    flips: tuple[Replay, ...]  # every evaluation row that is fixed or broken
    replays: tuple[Replay, ...]  # the rows that the user named


class EditEstimate(Struct, frozen=True, kw_only=True, gc=False):
    """The first-order effect of removing or relabeling one training row. An experiment can verify it."""

    evidence: ClassVar[EvidenceType] = EvidenceType.MODEL_ESTIMATE

    row: int
    label: Annotated[str | None, Redaction.LABEL]  # the new label; None removes the row
    loss_change: float  # of the summed evaluation cross-entropy, in nats; negative is an improvement


def format_experiment(experiment: Experiment, audit: "Audit") -> list[str]:
    edits, flips = experiment.edits, experiment.flips
    lines = [
        f"Changes: {format_count(len(edits.removed), 'training row')} removed, "
        f"{len(edits.relabelled):,} relabelled, {len(edits.dropped):,} dropped from evaluation. "
        f"Trained on {experiment.trained_before:,} rows, then on {experiment.trained_after:,}.",
    ]
    if edits.preserved:
        lines.append(f"Preserved as rare: {format_count(len(edits.preserved), 'row')}.")
    if experiment.unmodelled:
        lines.append(f"Unreadable, unlabeled or of too small a class to count: {experiment.unmodelled:,}.")
    lines += ["", f"{'':28}before   after  difference   noise"]
    for name, scores in experiment.scores.items():
        lines += _iter_score_lines(name, scores)
    fixed_count = sum(flip.is_fixed for flip in flips)
    lines += ["", f"Evaluation rows: {fixed_count:,} fixed, {len(flips) - fixed_count:,} broken."]
    lines += format_capped_lines(flips, _MAX_LISTED_FLIPS, lambda flip: _format_replay(flip, audit))
    lines += [f"Replay: {_format_replay(replay, audit)}" for replay in experiment.replays]
    return [*lines, f"{_CAVEAT}: {_format_conclusion(experiment)}."]


def _iter_score_lines(name: EvaluationSet, scores: EvaluationScores | NotAssessed) -> Iterator[str]:
    if isinstance(scores, NotAssessed):
        yield f"{name}: {scores.reason}"
        return
    yield f"{name}, {format_count(scores.row_count, 'row')}"
    for metric, title in _TITLE_BY_METRIC.items():
        change: MetricChange = getattr(scores, metric)
        values = f"{change.before:8.4f}{change.after:8.4f}{change.difference:+12.4f}{change.noise:8.4f}"
        suffix = "  within noise" if change.within_noise else ""
        yield f"  {title:24}{values}{suffix}"


def _format_replay(replay: Replay, audit: "Audit") -> str:
    if replay.after == replay.label:
        outcome = "fixed" if replay.is_fixed else "still right"
    else:
        outcome = "broken" if replay.is_broken else "still wrong"
    return (
        f"{audit.manifest.format_row(replay.row)}, labelled '{replay.label}', is {outcome}: "
        f"'{replay.before}', then '{replay.after}' "
        f"(right in {replay.right_before:.0%} of refits, then {replay.right_after:.0%})"
    )


def _format_conclusion(experiment: Experiment) -> str:
    scores = experiment.scores[EvaluationSet.PRESERVED]
    if isinstance(scores, NotAssessed):
        return "every evaluation row leaks or was edited, so there is no fair comparison"
    change = scores.macro_f1
    text = f"macro-F1 on the preserved holdout changes by {change.difference:+.4f}"
    interval_contains_zero = False
    if experiment.interval:
        low, high = experiment.interval
        text += f" (95% interval {low:+.4f} to {high:+.4f})"
        interval_contains_zero = low <= 0 <= high
    if change.within_noise:
        return f"{text}, within noise"
    text += ", better beyond noise" if change.difference > 0 else ", worse beyond noise"
    return f"{text}, but other evaluation rows might not show it" if interval_contains_zero else text


def format_evaluation_errors(audit: "Audit", max_count: int) -> list[str]:
    """Format up to `max_count` evaluation errors with their harmful training rows (the Blame Map)."""
    influence, manifest = need(audit.influence), audit.manifest
    cases = get_result_or_none(audit.cases) or ()
    verdict_by_row = {case.rows[0]: case.verdict for case in cases if case.is_unresolved}
    errors = influence.failures[:max_count]
    lines = [
        f"{len(errors):,} of {format_count(influence.failure_count, 'evaluation error')}, "
        "the most confident first, with the training rows that did most harm (a model's estimate):"
    ]
    for error in errors:
        label = manifest.labels[error.row] if manifest.labels else ""
        prediction = f"taken for '{error.predicted}' at {error.confidence:.0%}"
        lines.append(f"  {manifest.format_row(error.row)} is '{label}', {prediction}")
        for example in error.harmful:
            suffix = f", {verdict_by_row[example.row]}" if example.row in verdict_by_row else ""
            lines.append(f"    {example.influence:+.4f}  {manifest.format_row(example.row)}{suffix}")
    return lines


def format_estimates(estimates: Sequence[EditEstimate], audit: "Audit") -> list[str]:
    lines = ["Estimated change in the total evaluation loss, best first. Verify one with a what-if."]
    for estimate in estimates:
        name = audit.manifest.format_row(estimate.row)
        action = f"remove {name}" if estimate.label is None else f"relabel {name} as '{estimate.label}'"
        lines.append(f"  {estimate.loss_change:+9.4f}  {action}")
    return lines


def format_experiment_json(experiment: Experiment, audit: "Audit") -> str:
    paths, edits = audit.manifest.paths, experiment.edits

    def serialize_replay(replay: Replay) -> dict[str, Any]:
        return {
            "path": paths[replay.row],
            **asdict(replay),
            "fixed": replay.is_fixed,
            "broken": replay.is_broken,
        }

    return _dump_json(
        {
            **asdict(experiment),
            "caveat": _CAVEAT,
            "edits": {
                "removed": [paths[row] for row in sorted(edits.removed)],
                "dropped": [paths[row] for row in sorted(edits.dropped)],
                "preserved": [paths[row] for row in sorted(edits.preserved)],
                "relabelled": [
                    {"path": paths[row], "label": label} for row, label in edits.relabelled.items()
                ],
            },
            "scores": {name: _serialize_scores(scores) for name, scores in experiment.scores.items()},
            "flips": list(map(serialize_replay, experiment.flips)),
            "replays": list(map(serialize_replay, experiment.replays)),
        }
    )


def format_estimates_json(estimates: Sequence[EditEstimate], audit: "Audit") -> str:
    paths = audit.manifest.paths
    return _dump_json(
        {"estimates": [{"path": paths[estimate.row], **asdict(estimate)} for estimate in estimates]}
    )


def _serialize_scores(scores: EvaluationScores | NotAssessed) -> dict[str, Any] | None:
    if isinstance(scores, NotAssessed):
        return None
    document: dict[str, Any] = {"row_count": scores.row_count}
    for metric in _TITLE_BY_METRIC:
        change: MetricChange = getattr(scores, metric)
        document[metric] = {
            **asdict(change),
            "difference": change.difference,
            "within_noise": change.within_noise,
        }
    return document


def _dump_json(document: dict[str, Any]) -> str:
    return json.dumps({"format_version": WHATIF_FORMAT_VERSION, **document}, indent=1)
