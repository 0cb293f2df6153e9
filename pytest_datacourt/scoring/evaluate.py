"""Score the user's predictions on each evaluation set: overall and by slice, on leaked and clean rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.leakage.model import Leak
from pytest_datacourt.checks.population import Categorical, bin_capture_attributes, encode_categorical
from pytest_datacourt.core.audit import StageResults
from pytest_datacourt.core.findings import NotAssessed, get_result_or_none, need
from pytest_datacourt.core.partitions import NO_CODE, Fold, RowIndices, Split, build_partition_pairs
from pytest_datacourt.core.text import format_count
from pytest_datacourt.errors import InputError
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.columns import filter_columns, find_path_column, require_column
from pytest_datacourt.manifest.model import Manifest, ManifestSettings
from pytest_datacourt.manifest.paths import normalize_paths
from pytest_datacourt.manifest.table import (
    RawTable,
    format_cell_list,
    quote_cell,
    read_numbers,
    strip_zero_fraction,
)
from pytest_datacourt.ml.arrays import Codes, Mask, group_indices_by_code
from pytest_datacourt.ml.scores import MetricFunction, Targets, compute_accuracy, estimate_metric_interval
from pytest_datacourt.scoring.model import (
    MIN_INTERVAL_GROUPS,
    Breakdown,
    MetricEstimate,
    PartitionScore,
    Slicing,
)

# It omits names such as "label": a ground truth column that is mistaken for predictions scores perfectly.
_PREDICTION_COLUMN_NAMES = (
    "prediction",
    "predictions",
    "predicted",
    "pred",
    "preds",
    "y_pred",
    "predicted_label",
    "pred_label",
    "predicted_class",
)
_NO_ENTRY = -1  # as an index, it selects the missing value that is appended to a column
_MAX_LISTED_LABELS = 3

_FOLDS_SET_NAME = "folds"  # the evaluation set that consists of all folds

_MAX_SLICES = 30
_MAX_UNBINNED_NUMBERS = 10  # a numeric column with more distinct values is sliced by quartile
_QUARTILE_EDGES = (0, 0.25, 0.5, 0.75, 1)
_BLANK_SLICE = "(blank)"
_OTHER_SLICE = "(others)"
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?")  # a leading zero, as in 007, marks an id


class Predictions(Struct, frozen=True, kw_only=True):
    """Ground truth and predictions. Each array has shape (n_manifest_rows,)."""

    column: str
    y_true: Targets
    y_pred: Targets
    has_truth: Mask
    has_prediction: Mask
    classes: Sequence[str] | None  # the name of each class code; None for a numeric target


def read_predictions(table: RawTable, manifest: Manifest, column: str | None) -> Predictions:
    """Read `column` of `table`, or the column with a conventional name if `column` is None."""
    if not table.lines:
        raise table.build_error("has no rows, so nothing was scored")
    column = require_column(table, column, "the prediction") if column else _find_prediction_column(table)
    entry_by_row = _match_entries(table, manifest)
    if manifest.targets is not None:
        targets = np.array(manifest.targets, np.float64)
        predicted_targets = np.array([*read_numbers(table, column), None], np.float64)[entry_by_row]
        return Predictions(
            column=column,
            y_true=targets,
            y_pred=predicted_targets,
            has_truth=~np.isnan(targets),
            has_prediction=~np.isnan(predicted_targets),
            classes=None,
        )
    labels = list(manifest.labels or ())
    predicted_labels = np.array([*_parse_labels(table, column, manifest), ""], object)[entry_by_row]
    encoded = encode_categorical([*labels, *predicted_labels])
    y_true, y_pred = encoded.codes[: len(labels)], encoded.codes[len(labels) :]
    return Predictions(
        column=column,
        y_true=y_true,
        y_pred=y_pred,
        has_truth=y_true != NO_CODE,
        has_prediction=y_pred != NO_CODE,
        classes=encoded.names,
    )


def _find_prediction_column(table: RawTable) -> str:
    columns = filter_columns(table.table, _PREDICTION_COLUMN_NAMES)
    if len(columns) != 1:
        raise table.build_error(
            f"has no single 'prediction' column among {format_cell_list(list(table.table))}. "
            "Name one with --column."
        )
    return columns[0]


def _parse_labels(table: RawTable, column: str, manifest: Manifest) -> list[str]:
    """Return the cells of `column`, normalized like the manifest's labels."""
    known_labels = set(manifest.labels or ()) - {""}

    def normalize_label(cell: str) -> str:
        if manifest.classes is not None:  # multi-label
            return "|".join(sorted({name.strip() for name in cell.split("|")} - {""}))
        return cell if cell in known_labels else strip_zero_fraction(cell)

    labels = table.parse_column(column, normalize_label)
    if known_labels.isdisjoint(labels):
        examples = format_cell_list(sorted(known_labels), _MAX_LISTED_LABELS)
        raise table.build_error(
            f"no value of {quote_cell(column)} is a label of {manifest.name}, such as {examples}"
        )
    return labels


def _match_entries(table: RawTable, manifest: Manifest) -> Codes:
    """Return the index in `table` of each manifest row, or _NO_ENTRY. Repeated keys are matched in order."""
    entry_keys, row_keys = _get_join_keys(table, manifest)
    unmatched_rows_by_key = defaultdict(list)
    for row in reversed(range(len(manifest))):
        unmatched_rows_by_key[row_keys[row]].append(row)
    entry_by_row = np.full(len(manifest), _NO_ENTRY)
    for entry, key in enumerate(entry_keys):
        if key not in unmatched_rows_by_key:
            message = (
                f"{quote_cell(key)} is not in {manifest.name}, whose rows are like {quote_cell(row_keys[0])}"
            )
            raise table.build_error(message, entry)
        if not unmatched_rows_by_key[key]:
            message = f"{quote_cell(key)} has more predictions than it has rows in {manifest.name}"
            raise table.build_error(message, entry)
        entry_by_row[unmatched_rows_by_key[key].pop()] = entry
    return entry_by_row


def _get_join_keys(table: RawTable, manifest: Manifest) -> tuple[Sequence[str], Sequence[str]]:
    """Return the keys of `table` and of `manifest`: their ids if both have them, or else image locations."""
    id_columns = filter_columns(table.table, [manifest.columns.id]) if manifest.columns.id else []
    if id_columns:
        return [cell.strip() for cell in table.table[id_columns[0]]], manifest.ids
    path_columns = filter_columns(table.table, [manifest.columns.path]) if manifest.columns.path else []
    column = path_columns[0] if path_columns else find_path_column(table, ManifestSettings())
    return normalize_paths(table.table[column], manifest.image_root), manifest.locations


class NamedMetric(Struct, frozen=True):
    name: str
    function: MetricFunction


_CLASS_RECALL = NamedMetric("recall", compute_accuracy)  # the accuracy within one true class


def select_evaluation_sets(
    manifest: Manifest, predictions: Predictions, table_name: str
) -> dict[str, RowIndices]:
    """Return the labeled rows of each evaluation split, and of all folds together, if all have predictions.

    Raises InputError for a partly predicted set, because the omitted rows might be the difficult ones.
    """
    mask_by_set: dict[str, Mask] = {}
    for pair in build_partition_pairs(manifest):
        name = _FOLDS_SET_NAME if pair.compares_folds else str(pair.partition)
        mask_by_set.setdefault(name, np.zeros(len(manifest), bool))[pair.evaluated] = True

    complete_sets = {}
    is_unused = predictions.has_prediction.copy()  # predicted, but in no complete set
    for name, mask in mask_by_set.items():
        mask &= predictions.has_truth
        if mask.any() and predictions.has_prediction[mask].all():
            complete_sets[name] = np.flatnonzero(mask)
            is_unused[mask] = False
    for name, mask in mask_by_set.items():
        if (mask & is_unused).any():
            missing_rows = np.flatnonzero(mask & ~predictions.has_prediction)
            raise InputError(
                f"has no prediction for {len(missing_rows):,} of the {mask.sum():,} rows of {name}, "
                f"such as {manifest.format_location(missing_rows[0])}",
                table_name,
            )
    if not complete_sets:
        raise InputError(f"predicts no labeled evaluation row of {manifest.name}", table_name)
    return complete_sets


def score_evaluation_set(
    name: str,
    rows: RowIndices,
    groups: Codes,
    slices_by_variable: Mapping[str, Categorical],
    predictions: Predictions,
    metric: NamedMetric,
    results: StageResults,
) -> PartitionScore:
    """Score the manifest `rows` of one set. `groups` and each of the slicings have one code per row."""
    y_true, y_pred = predictions.y_true[rows], predictions.y_pred[rows]

    def mark_rows(leaks: Sequence[Leak]) -> Mask:
        # A manifest with splits and folds has leaks of both kinds, and only one kind concerns this set.
        partition_type = Fold if name == _FOLDS_SET_NAME else Split
        return np.isin(rows, [leak.rows[0] for leak in leaks if isinstance(leak.side, partition_type)])

    is_leaked = mark_rows(need(results.leakage).leaks)
    suspects = get_result_or_none(results.suspects)
    is_suspect = mark_rows(suspects.rows if suspects else ()) & ~is_leaked

    def estimate_subset(indices: Codes, subset_metric: NamedMetric) -> MetricEstimate:
        return _estimate_metric(subset_metric.function, y_true[indices], y_pred[indices], groups[indices])

    def build_breakdown(title: str, indices: Codes, subset_metric: NamedMetric) -> Breakdown:
        overall = estimate_subset(indices, subset_metric)
        leaked, clean = indices[is_leaked[indices]], indices[~is_leaked[indices]]
        return Breakdown(
            name=title,
            all=overall,
            leaked=estimate_subset(leaked, subset_metric) if len(clean) else overall,
            clean=estimate_subset(clean, subset_metric) if len(leaked) else overall,
        )

    def build_slicing(variable: str, slices: Categorical, slice_metric: NamedMetric) -> Slicing:
        breakdowns = []
        for indices in group_indices_by_code(slices.codes):
            code = slices.codes[indices[0]]
            if code != NO_CODE:
                breakdowns.append(build_breakdown(slices.names[code], indices, slice_metric))
        return Slicing(by=variable, metric=slice_metric.name, slices=tuple(breakdowns))

    overall = build_breakdown(name, np.arange(len(rows)), metric)
    without_suspects = None
    if is_suspect.any():
        without_suspects = estimate_subset(np.flatnonzero(~is_leaked & ~is_suspect), metric)
    slicings = []
    if predictions.classes is not None and results.manifest.classes is None:  # single-label classification
        slicings.append(build_slicing("class", Categorical(y_true, predictions.classes), _CLASS_RECALL))
    slicings += [build_slicing(variable, slices, metric) for variable, slices in slices_by_variable.items()]
    return PartitionScore(overall=overall, without_suspects=without_suspects, slicings=tuple(slicings))


def _estimate_metric(
    metric: MetricFunction, y_true: Targets, y_pred: Targets, groups: Codes
) -> MetricEstimate:
    row_count, group_count = len(y_true), len(np.unique(groups))
    value = metric(y_true, y_pred, np.ones(row_count, np.intp)) if row_count else math.nan
    if not math.isfinite(value):
        return MetricEstimate(rows=row_count, groups=group_count, value=None, interval=None)
    interval = None
    if group_count >= MIN_INTERVAL_GROUPS:
        interval = estimate_metric_interval(metric, y_true, y_pred, groups)
    return MetricEstimate(rows=row_count, groups=group_count, value=value, interval=interval)


def iter_notes(results: StageResults, predictions: Predictions, scored_rows: RowIndices) -> Iterator[str]:
    """Yield the caveats of a report on the distinct `scored_rows`."""
    unscored_count = int(predictions.has_prediction.sum()) - len(scored_rows)
    if unscored_count:
        unscored = format_count(unscored_count, "prediction")
        yield f"Not scored, being unlabeled or in no evaluation set: {unscored}."
    if predictions.classes:
        unknown_count = int((~np.isin(predictions.y_pred[scored_rows], predictions.y_true)).sum())
        if unknown_count:
            yield f"Wrong, being no label of the manifest: {format_count(unknown_count, 'prediction')}."
    if isinstance(results.duplicates, NotAssessed):
        yield f"Copies and capture conditions were not assessed: {results.duplicates.reason}"
    if not results.manifest.groups:
        yield "There is no group column: clean rows may share objects, and the intervals may be too narrow."


def slice_by_capture_conditions(
    attributes: NDArray[Any], inventory: ImageIndex, rows: RowIndices
) -> dict[str, Categorical]:
    """Return the light, contrast, focus and color bins of `rows`, omitting those that do not vary.

    `attributes` has one entry per image of `inventory`. An unreadable row gets NO_CODE.
    """
    image_indices = np.array(inventory.image_by_row)[rows]
    slices_by_condition = {}
    for condition, bins in bin_capture_attributes(attributes).items():
        # An unreadable row has the image index -1, which selects the appended element.
        slices = Categorical(np.append(bins.codes, NO_CODE)[image_indices], bins.names)
        if np.count_nonzero(slices.count_by_code()) > 1:
            slices_by_condition[condition] = slices
    return slices_by_condition


def slice_by_column(cells: Sequence[str], rows: RowIndices) -> Categorical:
    """Assign each of `rows` to a slice by its value in `cells`, which is a whole manifest column.

    Many distinct numbers are binned by quartile. Of many other values, the rarest share one slice.
    """
    slices = encode_categorical([cells[row].strip() for row in rows.tolist()])
    if len(slices.names) > _MAX_UNBINNED_NUMBERS and all(map(_NUMBER.fullmatch, slices.names)):
        slices = _bin_by_quartile(slices)
    elif len(slices.names) > _MAX_SLICES:
        slices = _merge_rare_values(slices)
    blank_code = len(slices.names)
    return Categorical(
        np.where(slices.codes == NO_CODE, blank_code, slices.codes), [*slices.names, _BLANK_SLICE]
    )


def _bin_by_quartile(values: Categorical) -> Categorical:
    numbers = np.array([*map(float, values.names), np.nan])[values.codes]  # NO_CODE selects the NaN
    edges = np.unique(np.nanquantile(numbers, _QUARTILE_EDGES, method="nearest"))
    names = [
        f"{low:g} to under {high:g}" if high < edges[-1] else f"{low:g} to {high:g}"
        for low, high in pairwise(edges)
    ]
    return Categorical(np.where(np.isnan(numbers), NO_CODE, np.digitize(numbers, edges[1:-1])), names)


def _merge_rare_values(values: Categorical) -> Categorical:
    frequent_codes = np.sort(np.argsort(-values.count_by_code(), kind="stable")[:_MAX_SLICES])
    new_codes = np.full(len(values.names), _MAX_SLICES)
    new_codes[frequent_codes] = np.arange(_MAX_SLICES)
    names = [*(values.names[code] for code in frequent_codes), _OTHER_SLICE]
    return Categorical(np.append(new_codes, NO_CODE)[values.codes], names)
