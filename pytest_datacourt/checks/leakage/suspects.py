"""Suspected leaks: evaluation rows that resemble a reference row without an established relation to it.

The manifest profile calls `collect_suspects`, so OpenCV and faiss are imported only inside the searches.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pytest_datacourt.checks.capture.model import NearestDistance
from pytest_datacourt.checks.duplicates.model import DuplicateCluster, DuplicateLink
from pytest_datacourt.checks.leakage.model import (
    Leak,
    LeakageMatch,
    MarginThreshold,
    Route,
    SimilarImageMatch,
    SimilarImages,
    Suspect,
    Suspects,
    SuspectSettings,
)
from pytest_datacourt.checks.leakage.relations import PairRelation
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.partitions import Distances, PartitionPair, RowIndices, select_pair_rows
from pytest_datacourt.images.model import NO_IMAGE

VERSION = "lookalikes-v1"

_SCENE_NEIGHBOR_COUNT = 5
_MIN_CLASS_SIZE = 10
_MIN_VECTOR_NORM = 1e-6
# When a split is created, the margin of a same-scene pair falls to this fraction of `same_scene_margin`.
_MIN_SPLIT_MARGIN_FRACTION = 0.5
# The bounds of the background rank.
_RANK_FRACTION = 0.03
_MIN_RANK, _MAX_RANK = 40, 256
_MAX_RANK_FRACTION_OF_DATASET = 0.25
_MAX_RANK_FRACTION_OF_CLASS = 0.6

_Candidate = tuple[str, int, LeakageMatch]  # the partition, the row and its match


def collect_suspects(
    partition_pairs: Sequence[PartitionPair],
    leaks: Sequence[Leak],
    lookalikes: SimilarImages | NotAssessed,
    possible_copies: Sequence[DuplicateLink],
    time_gaps: Sequence[NearestDistance],
    burst_seconds: float,
) -> Suspects | NotAssessed:
    """Combine the possible copies, bursts and similar images of the rows that are not among `leaks`."""
    candidates = list(_iter_possible_copies(partition_pairs, possible_copies))
    candidates += [
        (gap.partition, gap.rows[0], gap.to_match(Route.BURST))
        for gap in time_gaps
        if gap.distance <= burst_seconds
    ]
    checked_routes = [Route.BURST] if time_gaps else []
    if isinstance(lookalikes, SimilarImages):
        checked_routes += [Route.POSSIBLE_COPY, Route.LOOKALIKE]
        for lookalike in lookalikes.matches:
            match = LeakageMatch(
                route=Route.LOOKALIKE,
                against=lookalike.reference_partition,
                partners=(lookalike.partner,),
                amount=lookalike.similarity,
            )
            candidates.append((lookalike.partition, lookalike.row, match))
    elif lookalikes.cause is Cause.FAILURE or not (checked_routes or candidates):
        return lookalikes

    leaking_rows = {leak.rows[0] for leak in leaks}
    matches: dict[tuple[int, str], list[LeakageMatch]] = defaultdict(list)
    for partition, row, match in candidates:
        if row not in leaking_rows:
            matches[row, partition].append(match)
    return Suspects(
        routes_checked=tuple(checked_routes),
        rows=tuple(
            Suspect(rows=(row,), side=partition, ties=tuple(matches[row, partition]))
            for row, partition in sorted(matches)
        ),
    )


def _iter_possible_copies(
    partition_pairs: Sequence[PartitionPair], edges: Sequence[DuplicateLink]
) -> Iterator[_Candidate]:
    if not edges:
        return
    row_pairs = np.array([(edge.row, edge.source) for edge in edges], np.intp)
    relation = PairRelation(Route.POSSIBLE_COPY, "possible copies", row_pairs, [edge.match for edge in edges])
    for pair in partition_pairs:
        matches_by_row = relation.find_matches(pair)
        partitions = pair.get_partitions(np.fromiter(matches_by_row, np.intp))
        for partition, (row, matches) in zip(partitions, matches_by_row.items(), strict=True):
            yield from ((partition, row, match) for match in matches)


def find_similar_images(
    descriptors: NDArray[np.float16],
    image_by_row: Sequence[int],
    partition_pairs: Sequence[PartitionPair],
    families: Sequence[DuplicateCluster],
    labels: Sequence[str] | None,
    settings: SuspectSettings,
) -> SimilarImages | NotAssessed:
    """Find the evaluation rows whose nearest reference image is much nearer than their other neighbors.

    `descriptors` has shape (image_count, descriptor_size), and `image_by_row` indexes it.
    """
    if len(descriptors) < settings.min_pictures:
        return NotAssessed(
            Cause.DATA,
            f"the dataset is too small to tell a look-alike from chance: it has {len(descriptors)} "
            f"distinct images, and {settings.min_pictures} are needed",
        )
    images = np.asarray(image_by_row, np.intp)
    partition_pairs = select_pair_rows(partition_pairs, images != NO_IMAGE)
    if not partition_pairs:
        return NotAssessed(Cause.DATA, "no two splits or folds have readable images to compare")

    vectors = _compute_scene_vectors(descriptors)
    rank = _compute_background_rank(len(vectors), _compute_median_class_size(images, labels))
    family_codes = _encode_families(images, families)
    matches: list[SimilarImageMatch] = []
    thresholds: list[MarginThreshold] = []
    for pair in partition_pairs:
        # A row with a copy in the reference partition is already a leak.
        rows = pair.evaluated[~pair.match_shared_codes(family_codes)]
        candidates = _find_best_matches(replace(pair, evaluated=rows), images, vectors, rank, settings)
        threshold_by_partition = _compute_thresholds(pair, candidates, settings)
        matches += [
            match for match in candidates if match.margin >= threshold_by_partition[match.partition].margin
        ]
        thresholds += threshold_by_partition.values()
    return SimilarImages(matches=tuple(matches), thresholds=tuple(thresholds))


def find_same_scene_pairs(
    descriptors: NDArray[np.float16], image_by_row: Sequence[int], settings: SuspectSettings
) -> RowIndices:
    """Return the distinct row pairs, shape (pair_count, 2), that very probably show one object or scene.

    The first row of an image represents it, and is paired with each of its other rows.
    """
    from pytest_datacourt.ml.neighbors import compute_match_margins

    images = np.asarray(image_by_row, np.intp)
    rows = np.flatnonzero(images != NO_IMAGE)
    unique_images, first_indices, image_codes = np.unique(
        images[rows], return_index=True, return_inverse=True
    )
    first_rows = rows[first_indices]
    representatives = first_rows[image_codes]
    same_image_pairs: RowIndices = np.column_stack([representatives, rows])[representatives != rows]
    if len(unique_images) < settings.min_pictures:
        return same_image_pairs
    vectors = _compute_scene_vectors(descriptors[unique_images])
    neighbor_pairs, similarities = _find_neighbor_pairs(vectors)
    min_margin, rank = settings.same_scene_margin, _compute_background_rank(len(vectors))
    margins = compute_match_margins(vectors, neighbor_pairs, similarities, rank=rank, min_margin=min_margin)
    return np.concatenate([same_image_pairs, first_rows[neighbor_pairs[margins >= min_margin]]])


def find_relaxed_scene_pairs(
    descriptors: NDArray[np.float16], image_by_row: Sequence[int], settings: SuspectSettings
) -> RowIndices:
    """Return same-scene pairs for creating a split. The margin falls as more rows repeat a scene.

    A split separates rows exactly where a pair was missed, and no later search detects that leak. A false
    pair only constrains the assignment.
    """
    paired_rows = np.unique(find_same_scene_pairs(descriptors, image_by_row, settings))
    margin_fraction = max(_MIN_SPLIT_MARGIN_FRACTION, 1 - len(paired_rows) / len(image_by_row))
    relaxed_settings = replace(settings, same_scene_margin=settings.same_scene_margin * margin_fraction)
    return find_same_scene_pairs(descriptors, image_by_row, relaxed_settings)


def _compute_scene_vectors(descriptors: NDArray[np.float16]) -> NDArray[np.float32]:
    """Return unit vectors with the shape of `descriptors`, in which each part has a fixed weight.

    Without the weights, an unusual color palette alone would make two images similar.
    """
    from pytest_datacourt.images.descriptors import SCENE_BLOCKS
    from pytest_datacourt.ml.neighbors import center_and_normalize

    vectors = np.empty(descriptors.shape, np.float32)
    for part, weight in SCENE_BLOCKS:
        vectors[:, part] = weight * center_and_normalize(descriptors[:, part])
    vectors /= np.sqrt(np.vecdot(vectors, vectors)).clip(min=_MIN_VECTOR_NORM)[:, None]
    return vectors


def _compute_median_class_size(images: RowIndices, labels: Sequence[str] | None) -> float:
    """Return the median, over images, of the size of their class, or infinity if classes are too small."""
    if labels is None:
        return math.inf
    labeled_images = {(image, label) for image, label in zip(images.tolist(), labels, strict=True) if label}
    class_sizes = Counter(label for image, label in labeled_images if image != NO_IMAGE)
    median_size = statistics.median([class_sizes[label] for label in class_sizes.elements()] or [0])
    return median_size if median_size >= _MIN_CLASS_SIZE else math.inf


def _compute_background_rank(image_count: int, class_size: float = math.inf) -> float:
    """Return the rank of the neighbor whose distance is the baseline for the margin of a match.

    The rank exceeds the typical number of images of one scene, but the neighbor is still close. It stays
    inside the class; otherwise every member of a small, homogeneous class would have a large margin.
    """
    return min(
        max(_RANK_FRACTION * image_count, _MIN_RANK),
        _MAX_RANK,
        _MAX_RANK_FRACTION_OF_DATASET * image_count,
        _MAX_RANK_FRACTION_OF_CLASS * class_size,
    )


def _encode_families(images: RowIndices, families: Sequence[DuplicateCluster]) -> RowIndices:
    """Return a code for each row, equal for rows with one image or in one duplicate cluster."""
    code_by_image = np.append(np.arange(images.max() + 1), NO_IMAGE)
    for family in families:
        code_by_image[images[list(family.rows)]] = images[family.rows[0]]
    return code_by_image[images]


def _find_best_matches(
    partition_pair: PartitionPair,
    images: RowIndices,
    vectors: NDArray[np.float32],
    rank: float,
    settings: SuspectSettings,
) -> list[SimilarImageMatch]:
    """Return the most similar compared row of each evaluated row, by cosine similarity."""
    from pytest_datacourt.ml.neighbors import compute_match_margins, find_nearest_neighbors

    # Searching by image instead of by row makes the result independent of the row order.
    def search_rows(queries: RowIndices, reference: RowIndices) -> tuple[Distances, RowIndices]:
        query_images, query_indices = np.unique(images[queries], return_inverse=True)
        reference_images, first_indices = np.unique(images[reference], return_index=True)
        similarities, neighbors = find_nearest_neighbors(vectors[reference_images], vectors[query_images], 1)
        partners = reference[first_indices[neighbors[query_indices, 0]]]
        return -similarities[query_indices, 0].astype(np.float64), partners

    rows = partition_pair.evaluated
    distances, partners = partition_pair.find_nearest(search_rows)
    similarities = (-distances).astype(np.float32)
    image_pairs = np.column_stack([images[rows], images[partners]])
    min_margin = _compute_required_margin(1, settings)
    margins = compute_match_margins(vectors, image_pairs, similarities, rank=rank, min_margin=min_margin)
    return [
        SimilarImageMatch(
            row=int(rows[index]),
            partition=partition,
            reference_partition=partition_pair.reference_partition,
            partner=int(partners[index]),
            similarity=round(float(similarities[index]), 3),
            margin=float(margins[index]),
        )
        for index, partition in enumerate(partition_pair.get_partitions(rows))
    ]


def _compute_thresholds(
    partition_pair: PartitionPair, candidates: Sequence[SimilarImageMatch], settings: SuspectSettings
) -> dict[str, MarginThreshold]:
    """Return the threshold of each evaluated partition of `partition_pair`."""
    weak_counts = Counter(match.partition for match in candidates if match.margin < settings.strict_margin)
    return {
        partition: MarginThreshold(
            partition=partition,
            reference_partition=partition_pair.reference_partition,
            margin=_compute_required_margin((row_count - weak_counts[partition]) / row_count, settings),
            row_count=row_count,
            repeat_count=row_count - weak_counts[partition],
        )
        for partition, row_count in partition_pair.count_rows_by_partition().items()
    }


def _compute_required_margin(repeat_fraction: float, settings: SuspectSettings) -> float:
    """Return the margin in radians that a match needs, given the fraction of rows that are clear repeats.

    The more common clear repeats are, the more likely a moderate match is a repeat and not a coincidence.
    """
    relaxation = settings.relaxation * min(1, repeat_fraction / settings.common_share)
    return settings.strict_margin * (1 - relaxation)


def _find_neighbor_pairs(vectors: NDArray[np.float32]) -> tuple[RowIndices, NDArray[np.float32]]:
    """Return the undirected edges of the k-nearest-neighbor graph, shape (n, 2), and their similarities."""
    from pytest_datacourt.ml.neighbors import find_nearest_neighbors

    similarities, neighbors = find_nearest_neighbors(vectors, vectors, _SCENE_NEIGHBOR_COUNT + 1)
    images, ranks = np.nonzero(neighbors != np.arange(len(vectors))[:, None])
    edges = np.sort([images, neighbors[images, ranks]], axis=0).T
    unique_edges, first_indices = np.unique(edges, axis=0, return_index=True)
    return unique_edges, similarities[images, ranks][first_indices]
