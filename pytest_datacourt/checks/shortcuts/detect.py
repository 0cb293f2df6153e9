"""Finds cues outside the image content that predict the label, and runs the masking test.

A cue is a categorical variable, such as the border color, the file format or a manifest column. A
contingency table has shape (cue_value_count, class_count).
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.labels.examples import Examples
from pytest_datacourt.checks.population import (
    Categorical,
    Population,
    bin_capture_attributes,
    bin_file_attributes,
    bin_values,
    build_population,
    encode_categorical,
)
from pytest_datacourt.checks.shortcuts.model import (
    Cue,
    MaskingResult,
    Shortcut,
    Shortcuts,
    ShortcutSettings,
    Strength,
)
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import NO_CODE
from pytest_datacourt.images.attributes import CORNERS, Attributes
from pytest_datacourt.images.model import ImageIndex, Measure, Pixels
from pytest_datacourt.manifest.model import Manifest, Task
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, iter_row_blocks, sample_balanced_indices
from pytest_datacourt.ml.linear import predict_classes
from pytest_datacourt.ml.scores import (
    Association,
    Counts,
    build_contingency_table,
    compute_association,
    compute_balanced_accuracy,
)

VERSION = "shortcut-detective-v1"
_MASKING_VERSION = "mask-v1"

_OTHER_VALUE = "(other)"  # replaces the rare and missing values of a cue
_MAX_CUE_VALUES = 256
_COLUMN_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CAPTURE_WORD = re.compile(
    "site|hospital|clinic|centre|center|institution|lab|laboratory|location|source|origin|batch|"
    "device|camera|scanner|sensor|machine|manufacturer|vendor|operator|lighting|background"
)
_LABEL_OR_ID_WORD = re.compile("labels?|class(es)?|category|target|pred(iction)?|u?id")

_BRIGHTNESS_EDGES = (60, 125, 195)  # intensity, 0 to 255
_BRIGHTNESS_NAMES = ("dark", "dim", "light", "bright")
_HUE_EDGES = (15, 42, 70, 160, 195, 260, 295, 340)  # degrees; hues above the last edge wrap to red
_HUE_NAMES = ("red", "orange", "yellow", "green", "cyan", "blue", "purple", "pink")
_GRAY_EDGES = (40, 225)  # HSV value, 0 to 255
_GRAY_NAMES = ("black", "grey", "white")
_MIN_CHROMA = 32  # a color with less chroma is named by its gray level instead of its hue

_MIN_FRAME_SCORE = 0.65
_MIN_OVERLAY_SCORE = 0.015

# Evaluation rows needed in a class, and outside it, to test whether a shortcut holds there.
_MIN_EVALUATION_ROWS = 3

_FOLD_COUNT = 3
_MAX_SCORED_ROWS_PER_FOLD = 3000
_PRIOR_EPSILON = 1e-3

_MIN_MASKED_IMAGES = 10
_BORDER_FRACTION = 0.125  # of the width or height, at each edge
_MASK_INTENSITY = 128


def find_shortcuts(
    manifest: Manifest, inventory: ImageIndex, attributes: Attributes, settings: ShortcutSettings
) -> Shortcuts | NotAssessed:
    """Measure each cue's association with the label, and list the cue values that predict a class."""
    if manifest.task is not Task.CLASSIFICATION:
        return NotAssessed(Cause.KIND, "shortcuts need one class for each image")
    population = build_population(manifest, inventory)
    classes = population.classes
    is_class_assessed = classes.select_items(population.is_training).count_by_code() >= settings.min_support
    assessed_class_count = int(is_class_assessed.sum())
    if assessed_class_count < 2:
        reason = f"too small: shortcuts need two classes with {settings.min_support} training images each"
        return NotAssessed(Cause.DATA, reason)
    is_row_assessed = np.isin(classes.codes, np.flatnonzero(is_class_assessed))
    is_training = population.is_training & is_row_assessed
    is_evaluation = population.is_evaluation & is_row_assessed

    cues = _extract_cues(manifest, inventory, attributes, population, settings.min_support)
    summaries, findings = [], []
    for name, cue in cues.items():
        training_table = _build_contingency_table(cue, classes, is_training)
        evaluation_table = _build_contingency_table(cue, classes, is_evaluation)
        shortcuts = list(
            _find_predictive_values(name, cue, population, training_table, evaluation_table, settings)
        )
        strongest_value = cue.names.index(shortcuts[0].value) if shortcuts else None
        summaries.append(_summarize_cue(name, training_table, evaluation_table, strongest_value, settings))
        findings += shortcuts
    return Shortcuts(
        cues=tuple(sorted(summaries, key=lambda summary: (not summary.beyond_chance, -summary.cramers_v))),
        findings=tuple(sorted(findings, key=lambda finding: (-finding.cramers_v, -finding.lift))),
        training_rows=int(is_training.sum()),
        cue_accuracy=_score_naive_bayes(
            [cue.select_items(is_training) for cue in cues.values()],
            classes.select_items(is_training),
            population.image_indices[is_training],
        ),
        chance=1 / assessed_class_count,
        skipped_classes=tuple(classes.names[code] for code in np.flatnonzero(~is_class_assessed).tolist()),
    )


def _extract_cues(
    manifest: Manifest, inventory: ImageIndex, attributes: Attributes, population: Population, min_count: int
) -> dict[str, Categorical]:
    """Return each cue over `population`. Values with fewer than `min_count` training rows are merged."""
    image_cues = {
        **_bin_background_attributes(attributes),
        "greyscale": Categorical(bin_capture_attributes(attributes)["colour"].codes, ("greyscale", "colour")),
        **bin_file_attributes(inventory.pictures),
        "image_size": encode_categorical([f"{image.width}x{image.height}" for image in inventory.pictures]),
    }
    cues = {name: cue.select_items(population.image_indices) for name, cue in image_cues.items()}
    cues.update(_iter_column_cues(manifest, population))
    return {name: _merge_rare_values(cue, population.is_training, min_count) for name, cue in cues.items()}


def _bin_background_attributes(attributes: Attributes) -> dict[str, Categorical]:
    """Return the border, background, corner, frame and overlay attributes, each with one code per image."""
    binned = {}
    for region in ("border", "background"):
        colors = attributes[region]
        binned[f"{region}_colour"] = _bin_colors(colors)
        binned[f"{region}_brightness"] = bin_values(colors.mean(axis=1), _BRIGHTNESS_EDGES, _BRIGHTNESS_NAMES)
    border = binned["border_colour"]
    for corner_index, corner in enumerate(CORNERS):
        corner_codes = _bin_colors(attributes["corners"][:, corner_index]).codes
        # A corner that has the border's color adds no information.
        corner_codes = np.where(corner_codes == border.codes, NO_CODE, corner_codes)
        binned[f"{corner.replace(' ', '_')}_colour"] = Categorical(corner_codes, border.names)
    binned["frame"] = bin_values(attributes["frame"], (_MIN_FRAME_SCORE,), ("absent", "present"))
    binned["overlay"] = _locate_overlays(attributes["overlay"])
    return binned


def _bin_colors(colors: NDArray[np.float32]) -> Categorical:
    """Name each RGB color. `colors` has shape (image_count, 3), with values from 0 to 255."""
    hue, saturation, value = cv2.cvtColor(np.ascontiguousarray(colors[None]), cv2.COLOR_RGB2HSV)[0].T
    hue_codes = np.digitize(hue, _HUE_EDGES) % len(_HUE_NAMES)
    gray_codes = len(_HUE_NAMES) + np.digitize(value, _GRAY_EDGES)
    codes = np.where(saturation * value >= _MIN_CHROMA, hue_codes, gray_codes)
    return Categorical(codes, (*_HUE_NAMES, *_GRAY_NAMES))


def _locate_overlays(corner_scores: NDArray[np.float32]) -> Categorical:
    """Name the corner that has an overlay, or "absent". `corner_scores` has shape (image_count, 4).

    A watermark or timestamp makes one corner much sharper than the others, whereas texture affects all.
    """
    thresholds = np.maximum(_MIN_OVERLAY_SCORE, 2 * np.median(corner_scores, axis=1))
    has_overlay = corner_scores.max(axis=1) > thresholds
    codes = np.where(has_overlay, corner_scores.argmax(axis=1), len(CORNERS))
    return Categorical(codes, (*CORNERS, "absent"))


def _iter_column_cues(manifest: Manifest, population: Population) -> Iterator[tuple[str, Categorical]]:
    """Yield the manifest columns that are neither ids nor another encoding of the label."""
    columns = manifest.columns
    excluded_columns = {columns.path, columns.id, columns.label, columns.split, columns.fold, columns.time}
    excluded_columns |= {columns.frame, columns.latitude, columns.longitude, *columns.box}
    id_columns = {*manifest.groups, *manifest.id_like_columns}
    for name in sorted(manifest.table.keys() - excluded_columns):
        words = {word.casefold() for word in _COLUMN_NAME_WORD.findall(name)}
        # If each site supplied one class, only the name distinguishes `site` from a recoded label.
        describes_capture = name == columns.source or any(map(_CAPTURE_WORD.fullmatch, words))
        is_label_or_id = name in id_columns or any(map(_LABEL_OR_ID_WORD.fullmatch, words))
        if is_label_or_id and not describes_capture:
            continue
        cue = encode_categorical(manifest.table[name]).select_items(population.rows)
        if describes_capture or not _is_label_equivalent(cue, population.classes):
            yield f"column:{name}", cue


def _is_label_equivalent(column: Categorical, classes: Categorical) -> bool:
    """Return whether `column` is a recoding, a superclass, a subclass or a second annotation of the label."""
    is_known = (column.codes != NO_CODE) & (classes.codes != NO_CODE)
    values, labels = column.codes[is_known], classes.codes[is_known]
    pair_count = len(np.unique(values * len(classes.names) + labels))
    is_nested = pair_count in (len(np.unique(values)), len(np.unique(labels)))
    return is_nested or set(column.names) == set(classes.names)


def _merge_rare_values(cue: Categorical, is_training: Mask, min_count: int) -> Categorical:
    counts = cue.select_items(is_training).count_by_code()
    kept_count = min(_MAX_CUE_VALUES, int(np.count_nonzero(counts >= min_count)))
    kept_codes = np.argsort(-counts, kind="stable")[:kept_count]
    new_codes = np.full(len(cue.names) + 1, kept_count)  # NO_CODE (-1) selects the extra element
    new_codes[kept_codes] = np.arange(kept_count)
    return Categorical(new_codes[cue.codes], [*(cue.names[code] for code in kept_codes), _OTHER_VALUE])


def _build_contingency_table(cue: Categorical, classes: Categorical, row_mask: Mask) -> Counts:
    return build_contingency_table(
        cue.codes[row_mask], classes.codes[row_mask], (len(cue.names), len(classes.names))
    )


def _build_one_vs_rest_table(table: Counts, value: int) -> Counts:
    """Collapse `table` to shape (2, class_count): the rows with `value`, and all other rows."""
    return np.stack([table[value], table.sum(axis=0) - table[value]])


def _compute_value_fractions(table: Counts) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return P(value | class) and P(value | any other class), both in the shape of `table`."""
    class_sizes = table.sum(axis=0)
    other_counts = table.sum(axis=1, keepdims=True) - table
    return table / np.maximum(class_sizes, 1), other_counts / np.maximum(class_sizes.sum() - class_sizes, 1)


def _classify_strength(result: Association, settings: ShortcutSettings) -> Strength:
    if result.z < settings.min_z or result.cramers_v < settings.moderate_v:
        return Strength.NONE
    return Strength.STRONG if result.cramers_v >= settings.strong_v else Strength.MODERATE


def _summarize_cue(
    name: str,
    training_table: Counts,
    evaluation_table: Counts,
    strongest_value: int | None,
    settings: ShortcutSettings,
) -> Cue:
    """Score the full table and the one-vs-rest table of `strongest_value`, and report the stronger.

    A value that predicts one class of ten has little effect on Cramér's V of the full table.
    """
    result = compute_association(training_table)
    if strongest_value is not None:
        value_result = compute_association(_build_one_vs_rest_table(training_table, strongest_value))
        value_rank = (value_result.z >= settings.min_z, value_result.cramers_v)
        if value_rank > (result.z >= settings.min_z, result.cramers_v):
            result = value_result
            evaluation_table = _build_one_vs_rest_table(evaluation_table, strongest_value)
    can_evaluate = np.count_nonzero(evaluation_table.sum(axis=0) >= _MIN_EVALUATION_ROWS) >= 2
    return Cue(
        name=name,
        cramers_v=result.cramers_v,
        strength=_classify_strength(result, settings),
        beyond_chance=result.z >= settings.min_z,
        evaluation_v=compute_association(evaluation_table).cramers_v if can_evaluate else None,
    )


def _find_predictive_values(
    name: str,
    cue: Categorical,
    population: Population,
    training_table: Counts,
    evaluation_table: Counts,
    settings: ShortcutSettings,
) -> Iterator[Shortcut]:
    """Yield a shortcut for each value of `cue` that predicts a class, by descending Cramér's V."""
    class_fractions, other_fractions = _compute_value_fractions(training_table)
    is_predictive = (
        (training_table >= settings.min_support)
        & (class_fractions >= settings.min_class_share)
        & (class_fractions >= settings.min_lift * other_fractions)
    )
    result_by_value = {
        value: compute_association(_build_one_vs_rest_table(training_table, value))
        for value in np.flatnonzero(is_predictive.any(axis=1)).tolist()
        if cue.names[value] != _OTHER_VALUE
    }
    # A shortcut holds if the evaluation rows retain half of the difference between the class and the rest.
    evaluation_differences = np.subtract(*_compute_value_fractions(evaluation_table))
    holds = evaluation_differences >= (class_fractions - other_fractions) / 2
    evaluation_sizes = evaluation_table.sum(axis=0)
    other_sizes = evaluation_sizes.sum() - evaluation_sizes
    can_evaluate = np.minimum(evaluation_sizes, other_sizes) >= _MIN_EVALUATION_ROWS

    for value, result in sorted(result_by_value.items(), key=lambda item: -item[1].cramers_v):
        strength = _classify_strength(result, settings)
        if strength is Strength.NONE:
            continue
        indices = np.flatnonzero(population.is_training & (cue.codes == value))
        mean_fraction = class_fractions[value, training_table.any(axis=0)].mean()
        for label in np.flatnonzero(is_predictive[value]).tolist():
            yield Shortcut(
                rows=tuple(population.rows[indices[population.classes.codes[indices] == label]].tolist()),
                cue=name,
                value=cue.names[value],
                label=population.classes.names[label],
                cramers_v=result.cramers_v,
                strength=strength,
                lift=float(class_fractions[value, label] / mean_fraction),
                class_share=float(class_fractions[value, label]),
                other_share=float(other_fractions[value, label]),
                holds_in_evaluation=bool(holds[value, label]) if can_evaluate[label] else None,
            )


def _score_naive_bayes(cues: Collection[Categorical], classes: Categorical, image_indices: Codes) -> float:
    """Return the cross-validated balanced accuracy of categorical naive Bayes on `cues`.

    Folds are assigned by `image_indices`, so the rows of one image are in the same fold.
    """
    y_true, class_count = classes.codes, len(classes.names)
    y_pred = np.full(len(y_true), NO_CODE)
    for fold in range(_FOLD_COUNT):
        is_held_out = image_indices % _FOLD_COUNT == fold
        tables = [
            _estimate_log_likelihoods(_build_contingency_table(cue, classes, ~is_held_out)) for cue in cues
        ]
        sample = sample_balanced_indices(y_true[is_held_out], _MAX_SCORED_ROWS_PER_FOLD)
        scored_indices = np.flatnonzero(is_held_out)[sample]
        for block in iter_row_blocks(len(scored_indices), class_count * len(cues)):
            indices = scored_indices[block]
            log_likelihoods = [table[cue.codes[indices]] for cue, table in zip(cues, tables, strict=True)]
            y_pred[indices] = np.sum(log_likelihoods, axis=0).argmax(axis=1)
    is_scored = y_pred != NO_CODE
    return compute_balanced_accuracy(y_true[is_scored], y_pred[is_scored])


def _estimate_log_likelihoods(table: Counts) -> NDArray[np.float64]:
    """Return log P(value | class), smoothed with one pseudo-count per class.

    The pseudo-count follows the marginal distribution, so a constant cue favors no class.
    """
    marginal = (table.sum(axis=1, keepdims=True) + _PRIOR_EPSILON) / (table.sum() + _PRIOR_EPSILON)
    log_likelihoods: NDArray[np.float64] = np.log((table + marginal) / (table.sum(axis=0) + 1))
    return log_likelihoods


def select_rows_to_mask(
    manifest: Manifest, inventory: ImageIndex, settings: ShortcutSettings
) -> tuple[int, ...]:
    """Return a class-balanced sample of evaluation rows to mask, in the order of their image hashes."""
    population = build_population(manifest, inventory)
    labels = population.classes.codes
    is_eligible = population.is_evaluation & (labels != NO_CODE)
    sample = sample_balanced_indices(labels[is_eligible], settings.perturbed_images)
    return tuple(population.rows[is_eligible][sample].tolist())


def make_masked_embedder(embedder: Measure, keep: Literal["border", "content"]) -> Measure:
    """Wrap `embedder` so that everything outside the region `keep` is replaced by mid-gray."""

    def embed_masked_images(images: Sequence[Pixels]) -> NDArray[Any]:
        return embedder.compute([_mask_image(pixels, keep) for pixels in images])

    return Measure(f"{embedder.version}+{keep}-{_MASKING_VERSION}", embed_masked_images)


def _mask_image(pixels: Pixels, keep: Literal["border", "content"]) -> Pixels:
    height, width = pixels.shape[:2]
    margin_y, margin_x = round(height * _BORDER_FRACTION), round(width * _BORDER_FRACTION)
    content = np.s_[margin_y : height - margin_y, margin_x : width - margin_x]
    if keep == "border":
        masked_pixels = pixels.copy()
        masked_pixels[content] = _MASK_INTENSITY
    else:
        masked_pixels = np.full_like(pixels, _MASK_INTENSITY)
        masked_pixels[content] = pixels[content]
    return masked_pixels


def run_masking_test(
    examples: Examples,
    head: Floats | NotAssessed,
    rows: Sequence[int],
    border_embeddings: NDArray[Any],
    content_embeddings: NDArray[Any],
) -> MaskingResult | NotAssessed:
    """Compare the balanced accuracy of the baseline classifier `head` on unmasked and masked images.

    `examples` holds the features of the unmasked images. `border_embeddings` and `content_embeddings`
    have shape (len(rows), dimensions).
    """
    if not examples.evaluation_splits:
        return NotAssessed(Cause.KIND, "the manifest has no evaluation split")
    if isinstance(head, NotAssessed):
        return head
    _, example_indices, masked_indices = np.intersect1d(examples.rows, rows, return_indices=True)
    y_true = examples.labels[example_indices]
    class_count = len(np.unique(y_true))
    if len(y_true) < _MIN_MASKED_IMAGES or class_count < 2:
        reason = f"too small: the masking tests need {_MIN_MASKED_IMAGES} evaluation images in two classes"
        return NotAssessed(Cause.DATA, reason)

    def score_features(features: Floats) -> float:
        return compute_balanced_accuracy(y_true, predict_classes(features, head)[0])

    return MaskingResult(
        images=len(y_true),
        chance=1 / class_count,
        whole=score_features(examples.features[example_indices]),
        border_only=score_features(examples.projection.compute_features(border_embeddings[masked_indices])),
        content_only=score_features(examples.projection.compute_features(content_embeddings[masked_indices])),
    )
