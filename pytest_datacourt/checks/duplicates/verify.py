"""Verify candidate pairs: align their thumbnails, compare their pixels, and classify each pair.

`pairs` has shape (pair_count, 2) and holds the source and target index into `thumbnails` and `image_sizes`.
`transforms` has shape (pair_count, 3, 3) and maps the target's content to the source's. `image_sizes` holds
the original width and height in pixels.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.alignment import (
    SIMILARITY_DTYPE,
    Similarities,
    match_histograms,
    measure_similarity,
    normalize_local_contrast,
    refine_transforms,
    register_pairs,
)
from pytest_datacourt.checks.duplicates.documents import DocumentComparison, compare_documents
from pytest_datacourt.checks.duplicates.model import DuplicateSettings
from pytest_datacourt.checks.duplicates.thumbnails import (
    THUMBNAIL_SIZE,
    Gray,
    Thumbnails,
    build_box_transforms,
    compute_content_sizes,
    is_same_color,
    is_same_hue,
    to_float_stack,
)
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, label_connected_components


class MatchType(IntEnum):
    """In ascending order of certainty."""

    DIFFERENT = 0
    POSSIBLE = 1  # the images correlate, but in too few pixels to be sure
    DUPLICATE_IF_BEST = 2  # one document is too blurry or incomplete to tell similar ones apart
    DUPLICATE = 3


# Cached as raw bytes.
VERIFICATION_DTYPE = np.dtype(
    [
        ("match_type", np.uint8),
        ("degraded_index", np.uint8),  # the blurry or incomplete document: 0 for the source, 1 for the target
        ("correlation", np.float32),
        ("transform", np.float32, (3, 3)),
    ]
)
Verifications = NDArray[np.void]
MATCH_DTYPE = np.dtype([("pair", np.int64, 2), *VERIFICATION_DTYPE.descr])
Matches = NDArray[np.void]

_BATCH_PIXELS = 2**17
_ALIGNMENT_SIZE = THUMBNAIL_SIZE // 2
_MIN_CORRELATION_BY_STEP = (0.62, 0.68, 0.7, 0.72, 0.72)  # below this, the alignment of a pair stops
_CONVERGENCE_TOLERANCE = 0.015  # the largest displacement of a step, in normalized coordinates
_MIN_AREA_RATIO = 0.01  # of the target to the source; a fit below it has diverged
_HISTOGRAM_MATCHING_RANGE = (0.83, 0.985)  # of the correlation

_SILHOUETTE_TEXTURE_WEIGHT = 0.2  # unrelated shapes of one kind, such as stars, have the same outline
_MIN_SMOOTH_TEXTURE_RATIO = 0.2  # the fraction of `least_texture` that a photo of a smooth object needs
_DOCUMENT_CORRELATION_MARGIN = 0.01  # small text correlates less in thumbnails, and is verified again later
_MAX_SHIFT_PIXELS, _MAX_SHIFT_FRACTION = 0.3, 0.003  # of the frame; the larger applies
_MAX_DEFORMATION = 0.025  # difference of the transform's linear part from the identity

# The fraction of `1 - word_match` that a window's mismatch may reach, by the documents' sharpness.
_SHARPNESS_KNOTS, _TOLERANCE_KNOTS = (42, 75, 100), (0.175, 0.45, 1)
_MIN_LEGIBLE_SHARPNESS = 95  # half cycles per image
# The mismatch of a window is also limited to this constant plus this factor times the overall mismatch.
_BASE_WINDOW_MISMATCH, _WINDOW_MISMATCH_FACTOR = 0.035, 8
_MIN_CORRELATION_LEAD = 0.002  # of a degraded document's best match over the next


def verify_pairs(
    pairs: Codes,
    transforms: Floats,
    thumbnails: Thumbnails,
    image_sizes: Floats,
    load_document: Callable[[int], Gray],
    settings: DuplicateSettings,
) -> Verifications:
    """Classify each pair, starting its alignment at `transforms`. `load_document` decodes an image again."""
    results = np.zeros(len(pairs), VERIFICATION_DTYPE)
    (eligible,) = np.nonzero(_can_match(thumbnails[pairs], image_sizes[pairs], settings))
    if not len(eligible):
        return results
    similarities, transforms = np.zeros(len(pairs), SIMILARITY_DTYPE), transforms.copy()
    similarities[eligible], transforms[eligible] = compare_thumbnails(
        pairs[eligible], transforms[eligible], thumbnails, image_sizes, settings.least_overlap
    )
    results["correlation"], results["transform"] = similarities["correlation"], transforms
    (similar,) = np.nonzero(
        similarities["correlation"] >= settings.least_match - _DOCUMENT_CORRELATION_MARGIN
    )
    thumbnail_pairs = thumbnails[pairs[similar]]
    match_types = _classify_thumbnails(
        similarities[similar], transforms[similar], thumbnail_pairs, image_sizes[pairs[similar]], settings
    )
    results["match_type"][similar] = match_types

    for index in similar[(match_types != MatchType.DIFFERENT) & thumbnail_pairs["is_document"].any(axis=1)]:
        source, target = map(load_document, pairs[index].tolist())
        comparison = compare_documents(source, target, thumbnails[pairs[index]], transforms[index])
        match_type, degraded_index = _classify_documents(comparison, settings.word_match)
        results["match_type"][index] = min(match_type, results["match_type"][index])
        results["degraded_index"][index] = degraded_index
        results["correlation"][index] = comparison.overall_correlation
    return results


def compare_thumbnails(
    pairs: Codes, transforms: Floats, thumbnails: Thumbnails, image_sizes: Floats, min_overlap: float
) -> tuple[Similarities, Floats]:
    """Align each pair, and return its similarity and refined transform.

    The similarity is zero if the alignment fails, or covers less than `min_overlap` of the target.
    """
    active, transforms = _align_pairs(pairs, transforms, thumbnails)
    similarities = np.zeros(len(pairs), SIMILARITY_DTYPE)
    content_sizes = compute_content_sizes(thumbnails["box"][pairs], image_sizes[pairs])
    # A second pass repeats the borderline pairs from the improved alignment, with matched histograms.
    for use_histogram_matching in (False, True):
        for batch in _split_batches(active, THUMBNAIL_SIZE):
            sources, targets = (
                to_float_stack(thumbnails["gray"][indices], THUMBNAIL_SIZE) for indices in pairs[batch].T
            )
            layers = register_pairs(sources, targets, transforms[batch])
            if use_histogram_matching:
                for index in range(len(batch)):
                    match_histograms(layers[:, index])
            spacings = _compute_sample_spacings(transforms[batch], content_sizes[batch])
            measured, updates = measure_similarity(layers, spacings)
            has_overlap = layers[2].mean(axis=(1, 2)) >= min_overlap
            is_improved = has_overlap & (measured["correlation"] > similarities["correlation"][batch])
            similarities[batch[is_improved]] = measured[is_improved]
            transforms[batch[is_improved]] @= updates[is_improved]
        correlations = similarities["correlation"][active]
        low, high = _HISTOGRAM_MATCHING_RANGE
        active = active[(correlations >= low) & (correlations < high)]
    return similarities, transforms


def _align_pairs(pairs: Codes, transforms: Floats, thumbnails: Thumbnails) -> tuple[Codes, Floats]:
    """Align iteratively with early stopping. Return the aligned pairs' indices, and all transforms."""
    image_indices, stack_indices = np.unique(pairs, return_inverse=True)
    stack = np.concatenate(
        [
            normalize_local_contrast(to_float_stack(thumbnails["gray"][batch], _ALIGNMENT_SIZE))
            for batch in _split_batches(image_indices, _ALIGNMENT_SIZE)
        ]
    )
    transforms, correlations = transforms.copy(), np.zeros(len(pairs), np.float32)
    active = np.arange(len(pairs))
    for min_correlation in _MIN_CORRELATION_BY_STEP:
        previous_transforms = transforms[active]
        for batch in _split_batches(active, _ALIGNMENT_SIZE):
            sources, targets = stack[stack_indices[batch].T]
            transforms[batch], correlations[batch] = refine_transforms(sources, targets, transforms[batch])
        displacements = np.abs(transforms[active] - previous_transforms).sum(axis=2).max(axis=1)
        active = active[(correlations[active] >= min_correlation) & (displacements > _CONVERGENCE_TOLERANCE)]
    is_plausible = np.abs(np.linalg.det(transforms)) > _MIN_AREA_RATIO
    return np.flatnonzero((correlations >= _MIN_CORRELATION_BY_STEP[-1]) & is_plausible), transforms


def _compute_sample_spacings(transforms: Floats, content_sizes: Floats) -> Floats:
    """Return the spacing of the lower-resolution image's pixels, in pixels of the target's thumbnail.

    `content_sizes` has shape (pair_count, 2, 2), and the result (pair_count, 2): along x and y.
    """
    spacings = np.maximum(1, THUMBNAIL_SIZE / content_sizes)
    source_spacings = np.linalg.norm(np.linalg.inv(transforms[:, :2, :2]) * spacings[:, None, 0], axis=2)
    return np.asarray(np.maximum(source_spacings, spacings[:, 1]))


def _split_batches(indices: Codes, image_size: int) -> list[Codes]:
    batch_size = _BATCH_PIXELS // image_size**2
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _can_match(thumbnail_pairs: Thumbnails, size_pairs: Floats, settings: DuplicateSettings) -> Mask:
    """Return whether a perfect similarity would make each pair a match. Most digits and shapes fail this."""
    perfect = np.zeros(len(thumbnail_pairs), SIMILARITY_DTYPE)
    perfect["correlation"] = 1
    content_sizes = compute_content_sizes(thumbnail_pairs["box"], size_pairs)
    perfect["texture_pixels"] = np.minimum(THUMBNAIL_SIZE, content_sizes).prod(axis=2).min(axis=1)
    identities = np.tile(np.eye(3, dtype=np.float32), (len(perfect), 1, 1))
    match_types = _classify_thumbnails(perfect, identities, thumbnail_pairs, size_pairs, settings)
    return np.asarray(match_types != MatchType.DIFFERENT)


def _classify_thumbnails(
    similarities: Similarities,
    transforms: Floats,
    thumbnail_pairs: Thumbnails,
    size_pairs: Floats,
    settings: DuplicateSettings,
) -> Codes:
    """Return the `MatchType` of each pair.

    As `texture_pixels` falls, the required correlation rises, and color and position must agree too.
    """
    correlations, colors = similarities["correlation"], thumbnail_pairs["colors"]
    has_document = thumbnail_pairs["is_document"].any(axis=1)
    is_outline_only = thumbnail_pairs["is_silhouette"].any(axis=1)
    is_outline_only &= thumbnail_pairs["has_uniform_background"].all(axis=1)
    texture_ratios = similarities["texture_pixels"] / settings.least_texture
    texture_ratios[is_outline_only & ~has_document] *= _SILHOUETTE_TEXTURE_WEIGHT

    # The allowed error grows with the texture, up to `1 - least_match` at twice `least_texture`.
    min_correlations = 1 - (1 - settings.least_match) * np.minimum(1, texture_ratios / 2)
    min_correlations = min_correlations - np.where(has_document, _DOCUMENT_CORRELATION_MARGIN, 0.0)
    is_textured_match = (texture_ratios >= 1) & (correlations >= min_correlations)

    content_sizes = compute_content_sizes(thumbnail_pairs["box"], size_pairs)
    is_smooth_match = (
        (content_sizes.max(axis=2).min(axis=1) >= THUMBNAIL_SIZE)
        & ~is_outline_only
        & (texture_ratios >= _MIN_SMOOTH_TEXTURE_RATIO)
        & (correlations >= settings.smooth_match)
        & is_same_hue(colors)
    )

    # Any two disks align perfectly. Only their color, position and size distinguish them.
    is_same_shape = correlations >= settings.plain_match
    is_flat_match = is_same_shape & is_same_color(colors[:, 0], colors[:, 1])
    is_flat_match &= _is_same_position(transforms, thumbnail_pairs["box"], size_pairs)
    is_possible = is_same_shape & is_same_color(colors[:, 0], colors[:, 1], ignore_position=True)
    is_flat_match |= is_possible & (similarities["texture_pixels"] >= settings.least_texture)

    has_mismatch = similarities["mismatch_fraction"] > settings.most_conflict
    return np.select(
        [has_mismatch, is_textured_match | is_smooth_match | is_flat_match, is_possible],
        [MatchType.DIFFERENT, MatchType.DUPLICATE, MatchType.POSSIBLE],
        MatchType.DIFFERENT,
    )


def _is_same_position(transforms: Floats, box_pairs: Floats, size_pairs: Floats) -> Mask:
    """Return whether the content has the same position and size in both frames."""
    to_frame = build_box_transforms(box_pairs)
    shifts = np.abs(to_frame[:, 0] @ transforms - to_frame[:, 1])[:, :2, 2] / 2  # fractions of the frame
    max_shifts = np.maximum(_MAX_SHIFT_PIXELS / size_pairs.min(axis=1), _MAX_SHIFT_FRACTION)
    frame_transforms = to_frame[:, 0] @ transforms @ np.linalg.inv(to_frame[:, 1])
    deformations = np.abs(frame_transforms[:, :2, :2] - np.eye(2)).max(axis=(1, 2))
    return np.asarray((shifts <= max_shifts).all(axis=1) & (deformations <= _MAX_DEFORMATION))


def _classify_documents(comparison: DocumentComparison, min_word_correlation: float) -> tuple[MatchType, int]:
    """Return the match type, and the index of the degraded document."""
    tolerance_fraction = float(np.interp(comparison.sharpness, _SHARPNESS_KNOTS, _TOLERANCE_KNOTS))
    tolerance = (1 - min_word_correlation) * tolerance_fraction
    # If the rest is nearly identical, even a small local difference is a different word.
    relative_tolerance = _BASE_WINDOW_MISMATCH + _WINDOW_MISMATCH_FACTOR * (
        1 - comparison.overall_correlation
    )
    if 1 - comparison.min_correlation <= min(tolerance, relative_tolerance):
        is_legible = comparison.sharpness >= _MIN_LEGIBLE_SHARPNESS
        return (MatchType.DUPLICATE if is_legible else MatchType.DUPLICATE_IF_BEST), comparison.blurrier_index
    if (
        comparison.incomplete_index is not None
        and 1 - comparison.min_correlation_without_added_marks <= tolerance
    ):
        return MatchType.DUPLICATE_IF_BEST, comparison.incomplete_index
    return MatchType.DIFFERENT, 0


def resolve_conditional_matches(matches: Matches, image_count: int) -> Matches:
    """Return `matches` by descending correlation, with DUPLICATE_IF_BEST resolved to DUPLICATE or POSSIBLE.

    A degraded document is a duplicate of its best match only, so that it cannot connect two clusters. If it
    matches two different documents about equally, it is only a possible duplicate of both.
    """
    matches = matches[np.argsort(-matches["correlation"], kind="stable")]
    (conditional,) = np.nonzero(matches["match_type"] == MatchType.DUPLICATE_IF_BEST)
    if not len(conditional):
        return matches
    clusters = label_connected_components(
        image_count, *matches["pair"][matches["match_type"] == MatchType.DUPLICATE].T
    )
    columns, correlations = matches["degraded_index"][conditional], matches["correlation"][conditional]
    degraded, partners = matches["pair"][conditional, columns], matches["pair"][conditional, 1 - columns]
    # The matches are sorted, so the first one of each degraded document is its best.
    unique_degraded, best_by_document, document_by_match = np.unique(
        degraded, return_index=True, return_inverse=True
    )
    best = best_by_document[document_by_match]

    # Two partners are known to differ only if neither is itself a degraded document.
    is_legible = ~np.isin(partners, unique_degraded)
    is_competing = is_legible & is_legible[best] & (clusters[partners] != clusters[partners[best]])
    ambiguous = document_by_match[is_competing & (correlations[best] - correlations < _MIN_CORRELATION_LEAD)]
    matches["match_type"][conditional] = MatchType.POSSIBLE
    matches["match_type"][conditional[np.delete(best_by_document, ambiguous)]] = MatchType.DUPLICATE
    return matches
