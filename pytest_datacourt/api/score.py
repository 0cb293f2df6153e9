"""The public functions `stamp` and `score`, and the steps that they share with their commands."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from pytest_datacourt.config.loading import find_root, read_output_settings
from pytest_datacourt.config.options import Options
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import NotAssessedError, need
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.partitions import RowIndices
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import DatacourtError, InputError, suggest_closest_name
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.manifest.read import ManifestSource, read_raw_table
from pytest_datacourt.ml.scores import CLASSIFICATION_METRICS, REGRESSION_METRICS, wrap_custom_metric
from pytest_datacourt.pipeline.audit import (
    load_manifest,
    open_session,
    restrict_to_leakage,
    run_leakage_stages,
)
from pytest_datacourt.pipeline.gate import redact_errors
from pytest_datacourt.pipeline.plan import Intermediate
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.reports.redaction import redact_scores
from pytest_datacourt.scoring.evaluate import (
    NamedMetric,
    iter_notes,
    read_predictions,
    score_evaluation_set,
    select_evaluation_sets,
    slice_by_capture_conditions,
    slice_by_column,
)
from pytest_datacourt.scoring.model import PartitionScore, Scores, StaleStamp, Stamp
from pytest_datacourt.scoring.stamps import find_stale_stamps, make_stamp
from pytest_datacourt.splitting.components import (
    build_components,
    build_leakage_relations,
    build_stratification,
)

MetricArgument = str | Callable[[Any, Any], float] | None


def stamp(manifest: "ManifestSource | None" = None, **options: Unpack[Options]) -> Stamp:
    """Return the leakage count and the hash of a manifest, to be printed above a table of results.

    Args:
        manifest: A path or a DataFrame. None uses the manifest that the settings name.
        **options: The options of `audit`.

    Returns:
        A record with `leaked`, `evaluated`, `routes`, `manifest` and `manifest_sha256`. Its `str()` is
        the line that `datacourt stamp --check` verifies.

    Raises:
        DatacourtError: The manifest or the settings are invalid, or the leakage is not measurable.
    """
    with redact_errors(read_output_settings(options, [manifest])):
        return compute_stamp(open_project(find_root(), options), manifest)


def score(
    manifest: ManifestSource,
    predictions: ManifestSource,
    *,
    metric: MetricArgument = None,
    by: str | Sequence[str] = (),
    column: str | None = None,
    **options: Unpack[Options],
) -> Scores:
    """Score a model's predictions on all, leaked and clean evaluation rows.

    Args:
        manifest: A path or a DataFrame.
        predictions: A path or a DataFrame, with each image's path or id and its prediction.
        metric: For classes, `"accuracy"` (default), `"balanced_accuracy"` or `"macro_f1"`. For a numeric
            target, `"mae"` (default), `"rmse"` or `"r2"`. Or a function of `(y_true, y_pred)`.
        by: One or more manifest columns to slice the scores by.
        column: The column of `predictions` to score. By default, it has a name such as `prediction`.
        **options: The options of `audit`.

    Returns:
        A record whose `sides` has one entry per evaluation split, and one for all folds together. An
        entry's `overall.all`, `overall.leaked` and `overall.clean` each have `rows`, `groups`, `value`
        and `interval`, a 95% bootstrap interval over groups. Its `slicings` hold the same by slice.

    Raises:
        DatacourtError: An input is invalid, the predictions cover only part of an evaluation set, or the
            leakage is not measurable.
    """
    slice_columns = [by] if isinstance(by, str) else by
    with redact_errors(read_output_settings(options, [manifest, predictions])):
        project = open_project(find_root(), options)
        return score_predictions(project, manifest, predictions, metric, slice_columns, column)


def compute_stamp(
    project: Project, source: "ManifestSource | None", progress: Progress | None = None
) -> Stamp:
    return _require_stamp(_measure_leakage(project, source, progress), project)


def check_stamps(
    project: Project,
    source: "ManifestSource | None",
    document_patterns: Iterable[str],
    progress: Progress | None = None,
) -> tuple[StaleStamp, ...]:
    """Return the stale or missing stamps of the manifest `source` in the matching documents."""
    results = _measure_leakage(project, source, progress)
    current = _require_stamp(results, project)
    try:
        return find_stale_stamps(document_patterns, current, project.code_root, results.manifest)
    except NotAssessedError as error:
        raise DatacourtError(str(error)) from error


def score_predictions(
    project: Project,
    manifest_source: "ManifestSource | None",
    predictions_source: ManifestSource,
    metric: MetricArgument,
    slice_columns: Sequence[str],
    prediction_column: str | None,
    progress: Progress | None = None,
) -> Scores:
    """Do the work of `score` in an open `project`."""
    project = restrict_to_leakage(project)
    with open_session(project) as cache:
        manifest = load_manifest(project, manifest_source)
        if manifest.task in (Task.UNLABELLED, Task.DETECTION):
            raise InputError("has neither classes nor a numeric target to score against", manifest.name)
        table = read_raw_table(predictions_source, project.settings)
        predictions = read_predictions(table, manifest, prediction_column)
        named_metric = _resolve_metric(metric, predictions.classes)
        slice_columns = [_resolve_slice_column(name, manifest, project) for name in slice_columns]

        results, intermediates = run_leakage_stages(
            project, manifest, cache, progress, keep=[Intermediate.ATTRIBUTES]
        )
        manifest_stamp = _require_stamp(results, project)
        rows_by_set = select_evaluation_sets(manifest, predictions, table.name)
        relations, stratification = build_leakage_relations(results), build_stratification(manifest)

        def score_rows(name: str, rows: RowIndices) -> PartitionScore:
            slices_by_variable = {}
            if intermediates.attributes is not None:
                inventory = need(results.inventory)
                slices_by_variable = slice_by_capture_conditions(intermediates.attributes, inventory, rows)
            for column in slice_columns:
                cells = manifest.groups.get(column) or manifest.table[column]
                slices_by_variable[column] = slice_by_column(cells, rows)
            # These components are numbered by file name, so the bootstrap is independent of row order.
            groups = build_components(relations, rows, stratification, 0).component_by_row
            return score_evaluation_set(
                name, rows, groups, slices_by_variable, predictions, named_metric, results
            )

        scored_rows = np.unique(np.concatenate(list(rows_by_set.values())))
        scores = Scores(
            stamp=manifest_stamp,
            predictions=table.name,
            predictions_sha256=table.sha256,
            column=predictions.column,
            metric=named_metric.name,
            sides=tuple(score_rows(name, rows) for name, rows in rows_by_set.items()),
            notes=tuple(iter_notes(results, predictions, scored_rows)),
        )
        return redact_scores(scores, results, slice_columns)


def _measure_leakage(
    project: Project, source: "ManifestSource | None", progress: Progress | None
) -> StageResults:
    project = restrict_to_leakage(project)
    with open_session(project) as cache:
        results, _ = run_leakage_stages(project, load_manifest(project, source), cache, progress)
    return results


def _require_stamp(results: StageResults, project: Project) -> Stamp:
    try:
        return make_stamp(results, project.code_root)
    except NotAssessedError as error:
        raise InputError(f"its leakage is not measurable: {error}", results.manifest.name) from error


def _resolve_metric(metric: MetricArgument, classes: Sequence[str] | None) -> NamedMetric:
    """Resolve the `metric` argument. `classes` is None for a numeric target."""
    if callable(metric):
        class_names = None if classes is None else np.array(classes)
        title = getattr(metric, "__name__", "metric")  # only printed in the report
        return NamedMetric(title, wrap_custom_metric(metric, class_names))
    if classes is None:
        functions, target_type = REGRESSION_METRICS, "a numeric target"
    else:
        functions, target_type = CLASSIFICATION_METRICS, "classes"
    name = metric or next(iter(functions))
    if name not in functions:
        raise DatacourtError(
            f"'{name}' is not a metric for {target_type}. {suggest_closest_name(name, functions)}"
        )
    return NamedMetric(name, functions[name])


def _resolve_slice_column(name: str, manifest: Manifest, project: Project) -> str:
    column = match_column(name, manifest.table)
    if column is None:
        raise InputError(
            f"has no column '{name}'. {suggest_closest_name(name, manifest.table)}", manifest.name
        )
    if project.settings.redact and column in (*manifest.groups, manifest.columns.path, manifest.columns.id):
        raise DatacourtError(f"slices by '{column}' would show ids, which `redact` forbids")
    return column
