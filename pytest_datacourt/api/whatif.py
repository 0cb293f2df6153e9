"""The public function `what_if`, and the steps that it shares with `datacourt whatif`."""

from collections.abc import Sequence
from typing import Unpack

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.api.review import (
    convert_not_assessed_error,
    format_ledger_path,
    get_reviewer_name,
    hash_audit_settings,
    load_ledger,
    run_review_audit,
)
from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.config.loading import find_root
from pytest_datacourt.config.options import Options
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import NotAssessed, need
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.read import ManifestSource
from pytest_datacourt.ml.arrays import Codes
from pytest_datacourt.pipeline.images import limit_library_threads
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.review.decisions import ImageRowIndex, build_review_histories
from pytest_datacourt.review.ledger import append_events
from pytest_datacourt.review.model import WhatIfEvent
from pytest_datacourt.whatif.experiment import (
    get_leaked_rows,
    rank_edit_estimates,
    resolve_changes,
    run_experiment,
)
from pytest_datacourt.whatif.model import ChangeSet, EditEstimate, EvaluationSet, Experiment


class WhatIfInputs(Struct, frozen=True):
    """An audit, and the examples that its baseline classifier was trained and evaluated on."""

    audit: Audit
    examples: Examples | NotAssessed


def what_if(
    manifest: "ManifestSource | None",
    changes: ChangeSet,
    *,
    replay: Sequence[str] = (),
    record: bool = True,
    reviewer: str | None = None,
    **options: Unpack[Options],
) -> Experiment:
    """Train the baseline classifier with and without `changes`, and compare the two. No data is modified.

    Args:
        manifest: A path or a DataFrame. None uses the manifest that the settings name.
        changes: The edits to try.
        replay: Evaluation images, by path, id, `row-N` or SHA-256, whose predictions are reported in
            `replays`. If `changes` is empty, the training rows that most harm them are removed.
        record: Whether to append the run to the ledger.
        reviewer: The name in the ledger entry. It has the same default as `--reviewer`.
        **options: The options of `audit`.

    Returns:
        A record whose `scores` maps `"original_eval"`, `"preserved_holdout"` and `"cleaned_eval"` to
        `macro_f1`, `accuracy` and `balanced_accuracy`, each with `before`, `after`, `difference`, `noise`
        and `within_noise`. A set without rows maps to `NotAssessed`. `interval` is the 95% interval of
        the macro-F1 difference on the preserved holdout, and `flips` lists the fixed and broken rows.

    Raises:
        DatacourtError: An image or a label is unknown, the manifest has no classes or no evaluation
            split, or the changes leave fewer than two training classes.
    """
    project = open_project(find_root(), options)
    reviewer_name = get_reviewer_name(project, reviewer) if record else None
    return run_whatif(project, load_whatif_inputs(project, manifest), changes, replay, reviewer_name)


def load_whatif_inputs(
    project: Project, source: "ManifestSource | None", progress: Progress | None = None
) -> WhatIfInputs:
    return WhatIfInputs(*run_review_audit(project, source, progress))


def run_whatif(
    project: Project, inputs: WhatIfInputs, changes: ChangeSet, replay: Sequence[str], reviewer: str | None
) -> Experiment:
    """Do the work of `what_if` in an open `project`. The run is recorded unless `reviewer` is None."""
    audit, settings = inputs.audit, project.settings
    with convert_not_assessed_error("no experiment can be made"):
        examples, row_index = _require_examples(inputs)
        replayed_rows = _resolve_rows(replay, row_index, examples.rows[examples.is_evaluation], "scores")
        if replayed_rows and not changes.get_actions():
            errors = [error for error in need(audit.influence).failures if error.row in replayed_rows]
            changes = replace(changes, remove=[example.row for error in errors for example in error.harmful])
        edits = resolve_changes(changes, audit, row_index, build_review_histories(load_ledger(project)))
        with limit_library_threads():
            experiment = run_experiment(
                examples, edits, get_leaked_rows(audit), replayed_rows, settings.whatif, settings.worker_count
            )
    if reviewer:
        append_events(
            load_ledger(project), [_build_ledger_event(project, audit, changes, experiment)], reviewer
        )
    return experiment


def estimate_edits(
    project: Project, inputs: WhatIfInputs, image_names: Sequence[str], max_count: int
) -> list[EditEstimate]:
    """Rank the edits of the named training images, or of all if `image_names` is empty."""
    with convert_not_assessed_error("no estimate can be made"):
        examples, row_index = _require_examples(inputs)
    rows = _resolve_rows(image_names, row_index, examples.rows[examples.is_training], "learns from")
    with limit_library_threads():
        return rank_edit_estimates(examples, rows, max_count, project.settings.learning)


def _require_examples(inputs: WhatIfInputs) -> tuple[Examples, ImageRowIndex]:
    """Raise NotAssessedError unless the baseline could be trained and evaluated."""
    audit = inputs.audit
    need(need(audit.baseline).evaluation)
    return need(inputs.examples), ImageRowIndex(audit.manifest, need(audit.inventory))


def _resolve_rows(
    image_names: Sequence[str], row_index: ImageRowIndex, valid_rows: Codes, usage: str
) -> list[int]:
    """Return the row of each image. `usage` says what the baseline does with `valid_rows`, for the error."""
    rows = [row_index.find_image_row(name) for name in image_names]
    valid_row_set = set(valid_rows.tolist())
    for name, row in zip(image_names, rows, strict=True):
        if row not in valid_row_set:
            raise DatacourtError(f"'{name}' is not among the rows that the baseline {usage}")
    return rows


def _build_ledger_event(
    project: Project, audit: Audit, changes: ChangeSet, experiment: Experiment
) -> WhatIfEvent:
    macro_f1_by_set = {
        name: scores.macro_f1
        for name, scores in experiment.scores.items()
        if not isinstance(scores, NotAssessed)
    }
    holdout_macro_f1 = macro_f1_by_set.get(EvaluationSet.PRESERVED)
    return WhatIfEvent(
        manifest=format_ledger_path(audit.manifest.name, project),
        manifest_sha256=audit.manifest.sha256,
        settings_sha256=hash_audit_settings(audit),
        actions=changes.get_actions(),
        removed=len(experiment.edits.removed),
        relabelled=len(experiment.edits.relabelled),
        dropped=len(experiment.edits.dropped),
        macro_f1={name: (change.before, change.after) for name, change in macro_f1_by_set.items()},
        within_noise=holdout_macro_f1.within_noise if holdout_macro_f1 else None,
    )
