"""Additional thumbnails for images with transparency or several frames, and the rules for matching them.

A *variant* is one frame on one background. An image with transparency has a variant for each background that
it may have been flattened on. A multi-frame image has a variant for each of a sample of its frames; these
form its *sequence*.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

import cv2
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.alignment import EPSILON, register_pairs, sum_products
from pytest_datacourt.checks.duplicates.thumbnails import (
    PADDING,
    THUMBNAIL,
    THUMBNAIL_DTYPE,
    THUMBNAIL_SIZE,
    Thumbnails,
    build_box_transforms,
    crop_to_box,
    to_float_stack,
)
from pytest_datacourt.checks.duplicates.verify import Matches, MatchType
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.decode import DECODER, ReducedFrame, iter_frames
from pytest_datacourt.images.model import ImageInfo
from pytest_datacourt.images.raster import (
    Background,
    choose_background,
    get_opacity,
    is_invisible,
    render_layers,
)
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, label_connected_components

VERSION = f"variants-v1 {THUMBNAIL.version}"
_CACHE_NAMESPACE = f"{VERSION} {DECODER}"

_MAX_SAMPLED_FRAMES = 32
_MAX_REPEAT_DIFFERENCE = 6  # gray levels, at any pixel of two thumbnails
_MIN_VISIBLE_OPACITY = 0.25  # relative to the frame's maximum
_MIN_MATCHING_FRAME_FRACTION = 0.75  # a common title frame and end frame must not make a duplicate
_MAX_COMPARED_FRAMES = 8
_MIN_FRAME_CORRELATION = 0.7  # only skips the verification of frames that clearly differ
_MIN_INTERIOR_CORRELATION = 0.85
_MAX_FLAT_DEVIATION = 4  # gray levels; the correlation of a flatter interior is not checked
_MIN_OVERLAP_PIXELS = 32

_ATTRIBUTES_DTYPE = np.dtype(
    [
        ("frame_index", np.int32),
        ("background", np.uint8),
        ("size", np.float32, 2),  # width and height at full size
        ("is_transparent", np.bool_),  # the frame has transparent or no-data pixels
        ("has_no_data", np.bool_),
        ("is_displayed_frame", np.bool_),
        ("is_searched", np.bool_),  # False for variants that only confirm a match
        ("in_sequence", np.bool_),  # one of the distinct frames by which multi-frame images are compared
        ("is_interior", np.bool_),  # only the visible pixels, with PADDING elsewhere
    ]
)
_VARIANT_DTYPE = np.dtype([("attributes", _ATTRIBUTES_DTYPE), ("thumbnail", THUMBNAIL_DTYPE)])
Variants = NDArray[np.void]
# Verifies pairs of variants, given their initial transforms.
VerifyPairs = Callable[[Codes, Floats], Matches]


class VariantTable(Struct, frozen=True, kw_only=True):
    """Row `i` is the displayed variant of image `i`. The other searched variants follow, then the rest."""

    image_indices: Codes
    attributes: NDArray[np.void]
    thumbnails: Thumbnails
    searched_count: int
    sequences: dict[int, list[int]]  # by image, the rows of its distinct frames if there are several
    interiors: dict[int, int]  # by image with transparency, the row of its interior variant


def _compute_variants(data: bytes, frame_count: int) -> Variants:
    """Return the variants of an image file. The first is the one that `decode_image` returns."""
    # A power of two, so that a duplicate without the last few frames usually has the same sample.
    stride = 2 ** ((frame_count - 1) // _MAX_SAMPLED_FRAMES).bit_length()
    displayed: list[Variants] = []
    sequence: list[Variants] = []
    for frame in iter_frames(data):
        is_first = not sequence and not frame.is_blank
        if is_first or not displayed:
            displayed = list(_iter_background_variants(frame))
        if frame_count == 1:
            continue
        if is_first or (frame.index % stride == 0 and not frame.is_blank):
            variant = _make_variant(frame, Background.INPAINTED if frame.layers.has_no_data else None)
            if not _is_repeat(variant, sequence):
                sequence.append(variant)
    if len(sequence) < 2:
        return np.concatenate(displayed)
    frames = np.concatenate(sequence)
    frames["attributes"]["in_sequence"] = True
    # The middle and the last frame are searched, in addition to the displayed one.
    frames["attributes"]["is_searched"][[len(frames) // 2, -1]] = True
    return np.concatenate([*displayed, frames])


def _iter_background_variants(frame: ReducedFrame) -> Iterator[Variants]:
    searched = [_make_variant(frame, None)]
    is_transparent = searched[0]["attributes"]["is_transparent"].item()
    backgrounds = list(Background) if is_transparent else []
    for background in backgrounds:
        if background is Background.INPAINTED and not frame.layers.has_no_data:
            continue
        variant = _make_variant(frame, background)
        is_blank = np.ptp(variant["thumbnail"]["gray"]) == 0
        if background is Background.INPAINTED or not (is_blank or _is_repeat(variant, searched)):
            searched.append(variant)
    for variant in searched:
        variant["attributes"]["is_displayed_frame"] = variant["attributes"]["is_searched"] = True
        yield variant
    if is_transparent:
        yield _make_interior_variant(frame)


def _make_interior_variant(frame: ReducedFrame) -> Variants:
    variant = _make_variant(frame, Background.INPAINTED)
    opacity = crop_to_box(get_opacity(frame.layers), variant["thumbnail"]["box"][0])
    coverage = cv2.resize(opacity, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    variant["thumbnail"]["gray"][0, coverage < _MIN_VISIBLE_OPACITY * coverage.max()] = PADDING
    variant["attributes"]["is_interior"] = True
    return variant


def _make_variant(frame: ReducedFrame, background: Background | None) -> Variants:
    """Return an array of one variant. `background` defaults to the one that `decode_image` uses."""
    variant = np.zeros(1, _VARIANT_DTYPE)
    variant["thumbnail"] = THUMBNAIL.compute([render_layers(frame.layers, background)])
    attributes = variant["attributes"]
    attributes["frame_index"], attributes["size"] = frame.index, frame.size
    attributes["background"] = choose_background(frame.layers) if background is None else background
    attributes["is_transparent"] = len(frame.layers.by_background) > 1 and not is_invisible(frame.layers)
    attributes["has_no_data"] = frame.layers.has_no_data
    return variant


def _is_repeat(variant: Variants, earlier_variants: list[Variants]) -> bool:
    thumbnail = variant["thumbnail"][0]
    return any(
        np.array_equal(thumbnail["box"], earlier["box"])
        and cv2.absdiff(thumbnail["gray"], earlier["gray"]).max() <= _MAX_REPEAT_DIFFERENCE
        for earlier in (other["thumbnail"][0] for other in earlier_variants)
    )


def build_variant_table(
    images: Sequence[ImageInfo],
    thumbnails: Thumbnails,
    read_file: Callable[[int], bytes],
    cache: Cache,
    pool: Executor,
) -> VariantTable:
    """Collect all variants. Only uncached images with transparency or several frames are read again."""

    def load_variants(index: int) -> NDArray[np.void]:
        digest = images[index].sha256
        data = cache.get(_CACHE_NAMESPACE, [digest]).get(digest)
        if data is None:
            data = _compute_variants(read_file(index), images[index].frame_count).tobytes()
            cache.put(_CACHE_NAMESPACE, {digest: data})
        return np.frombuffer(data, _VARIANT_DTYPE)

    attributes = np.zeros(len(images), _ATTRIBUTES_DTYPE)
    attributes["size"] = [(image.width, image.height) for image in images]
    attributes["is_displayed_frame"] = attributes["is_searched"] = True
    indices = [index for index, image in enumerate(images) if image.has_transparency or image.frame_count > 1]
    loaded = list(pool.map(load_variants, indices))
    for index, variants in zip(indices, loaded, strict=True):
        attributes[index] = variants["attributes"][0]
    additional = np.concatenate([np.empty(0, _VARIANT_DTYPE), *(variants[1:] for variants in loaded)])
    additional_images = np.repeat(np.array(indices, np.intp), [len(variants) - 1 for variants in loaded])
    order = np.argsort(~additional["attributes"]["is_searched"], kind="stable")
    image_indices = np.concatenate([np.arange(len(images)), additional_images[order]])
    attributes = np.concatenate([attributes, additional["attributes"][order]])

    sequences: dict[int, list[int]] = {}
    for row in sorted(np.flatnonzero(attributes["in_sequence"]).tolist(), key=attributes["frame_index"].item):
        sequences.setdefault(int(image_indices[row]), []).append(row)
    return VariantTable(
        image_indices=image_indices,
        attributes=attributes,
        thumbnails=np.concatenate([thumbnails, additional["thumbnail"][order]])
        if len(additional)
        else thumbnails,
        searched_count=int(attributes["is_searched"].sum()),
        sequences=sequences,
        interiors={int(image_indices[row]): int(row) for row in np.flatnonzero(attributes["is_interior"])},
    )


def find_comparable_pairs(table: VariantTable, pairs: Codes) -> Mask:
    """Return, for each pair of rows, whether a match between them would be evidence of a duplicate."""
    attributes = table.attributes[pairs]
    image_pairs = table.image_indices[pairs]
    # Colors under transparent pixels matter only in comparison with an opaque file, which shows them.
    uses_stored_colors = (attributes["background"] == Background.STORED).any(axis=1)
    compares_hidden = attributes["is_transparent"].all(axis=1) & uses_stored_colors
    # Unrelated tiles may have the same outline of a no-data region, which only inpainting removes.
    is_inpainted = (attributes["background"] == Background.INPAINTED).all(axis=1)
    compares_outline = attributes["has_no_data"].all(axis=1) & ~is_inpainted
    # A still image matches only the displayed frame, or all stills from one video would form a cluster.
    are_sequences = np.isin(image_pairs, list(table.sequences)).all(axis=1)
    has_comparable_frames = are_sequences | attributes["is_displayed_frame"].all(axis=1)
    are_distinct = image_pairs[:, 0] != image_pairs[:, 1]
    return np.asarray(are_distinct & has_comparable_frames & ~compares_hidden & ~compares_outline)


def confirm_matches(
    table: VariantTable, matches: Matches, verify_pairs: VerifyPairs, min_correlation: float
) -> Matches:
    """Convert `matches` between rows to matches between images, and drop those that other variants refute.

    Two sequences that share only their displayed frame are kept as a DIFFERENT match.
    """
    is_confirmed = np.ones(len(matches), bool)
    rows, image_pairs = matches["pair"].copy(), table.image_indices[matches["pair"]]
    for index, (source, target) in enumerate(image_pairs.tolist()):
        match = matches[index : index + 1]
        if source in table.sequences and target in table.sequences:
            sequences = table.sequences[source], table.sequences[target]
            is_confirmed[index] = _has_matching_frames(table, match, sequences, verify_pairs, min_correlation)
        elif source in table.interiors and target in table.interiors:
            interiors = np.array([[table.interiors[source], table.interiors[target]]])
            correlation, deviation = _correlate_variants(
                table, interiors, _convert_transforms(table, match, interiors)
            )
            is_confirmed[index] = (
                deviation[0] <= _MAX_FLAT_DEVIATION or correlation[0] >= _MIN_INTERIOR_CORRELATION
            )
    is_additional = (rows != image_pairs).any(axis=1)
    converted = matches.copy()
    converted["transform"][is_additional] = _convert_transforms(
        table, matches[is_additional], image_pairs[is_additional]
    )
    converted["pair"] = image_pairs
    converted["match_type"][~is_confirmed] = MatchType.DIFFERENT
    are_sequences = np.isin(image_pairs, list(table.sequences)).all(axis=1)
    has_same_first_frame = are_sequences & table.attributes["is_displayed_frame"][rows].all(axis=1)
    return np.compress(is_confirmed | has_same_first_frame, converted)


def downgrade_shared_frames(table: VariantTable, matches: Matches, image_count: int) -> Matches:
    """Downgrade to POSSIBLE the matches of a still that starts several unrelated sequences, such as a title.

    The DIFFERENT matches that `confirm_matches` kept for this purpose are left out of the result.
    """
    pairs, match_types = matches["pair"], matches["match_type"]
    sequence_counts = np.isin(pairs, list(table.sequences)).sum(axis=1)
    is_duplicate, is_different = match_types == MatchType.DUPLICATE, match_types == MatchType.DIFFERENT
    is_still_match = is_duplicate & (sequence_counts == 1)
    if is_still_match.any():
        sequences = list(table.sequences)
        by_frame = label_connected_components(image_count, *pairs[is_duplicate | is_different].T)
        by_sequence = label_connected_components(image_count, *pairs[is_duplicate & (sequence_counts == 2)].T)
        # One entry for each distinct sequence cluster that starts with a given frame.
        first_frames = np.unique([by_frame[sequences], by_sequence[sequences]], axis=1)[0]
        is_shared = np.bincount(first_frames, minlength=image_count)[by_frame[pairs[:, 0]]] > 1
        matches = matches.copy()
        matches["match_type"][is_still_match & is_shared] = MatchType.POSSIBLE
    return np.compress(~is_different, matches)


def _has_matching_frames(
    table: VariantTable,
    match: Matches,
    sequences: tuple[list[int], list[int]],
    verify_pairs: VerifyPairs,
    min_correlation: float,
) -> bool:
    """Return whether most frames of the shorter sequence are in the other, under the transform of `match`."""
    source_rows, target_rows = sequences
    is_target_shorter = len(target_rows) < len(source_rows)
    shorter, longer = (target_rows, source_rows) if is_target_shorter else (source_rows, target_rows)
    sampled = shorter[:: math.ceil(len(shorter) / _MAX_COMPARED_FRAMES)]
    required_count = _MIN_MATCHING_FRAME_FRACTION * len(sampled)
    closest = []
    for row in sampled:
        pairs = np.array([(other, row) if is_target_shorter else (row, other) for other in longer])
        correlations, _ = _correlate_variants(table, pairs, _convert_transforms(table, match, pairs))
        if correlations.max() >= _MIN_FRAME_CORRELATION:
            closest.append(pairs[correlations.argmax()])
    if len(closest) < required_count:
        return False
    results = verify_pairs(np.array(closest), _convert_transforms(table, match, np.array(closest)))
    # A frame with too little texture to be a duplicate counts if it correlates, unless it is a document.
    is_document = table.thumbnails["is_document"][results["pair"]].any(axis=1)
    is_matching = (results["match_type"] != MatchType.DIFFERENT) | (
        ~is_document & (results["correlation"] >= min_correlation)
    )
    return bool(is_matching.sum() >= required_count)


def _convert_transforms(table: VariantTable, matches: Matches, pairs: Codes) -> Floats:
    """Express the transforms of `matches` for `pairs`, which are other variants of the same images."""
    old, new = (build_box_transforms(table.thumbnails["box"][rows]) for rows in (matches["pair"], pairs))
    between_frames = old[:, 0] @ matches["transform"] @ np.linalg.inv(old[:, 1])
    return np.asarray(np.linalg.inv(new[:, 0]) @ between_frames @ new[:, 1], np.float32)


def _correlate_variants(table: VariantTable, pairs: Codes, transforms: Floats) -> tuple[Floats, Floats]:
    """Return the Pearson correlation in each pair's overlap, and the smaller standard deviation."""
    sources, targets = (to_float_stack(table.thumbnails["gray"][rows], THUMBNAIL_SIZE) for rows in pairs.T)
    layers = register_pairs(sources, targets, transforms)
    counts = layers[2].sum(axis=(1, 2))
    means = layers[:2].sum(axis=(2, 3)) / (counts + EPSILON)
    centered = (layers[:2] - means[..., None, None]) * layers[2]
    centered[:, counts < _MIN_OVERLAP_PIXELS] = 0
    norms = np.sqrt(sum_products(centered, centered))
    correlations = sum_products(centered[0], centered[1]) / (norms.prod(axis=0) + EPSILON)
    return correlations, norms.min(axis=0) / np.sqrt(counts + EPSILON)
