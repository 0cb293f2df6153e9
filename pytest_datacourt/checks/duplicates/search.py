"""Find candidate pairs of duplicates, each with an approximate affine transform.

The view descriptors (see `views`) are stored in an inverted index with a spherical k-means quantizer. Each
is assigned to several inverted lists, so that a query probes only one.

The index is written with NumPy, not faiss, because the verdict must be the same on every machine and for any
thread count. Descriptors and centroids are small integers, so every dot product here is exact and equal
scores resolve by position, whereas faiss trains floating-point centroids whose rounding depends on the CPU.
A query must also skip its own group, and a faiss `IDSelector` applies to a whole batch of queries.
"""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.checks.duplicates.alignment import EPSILON
from pytest_datacourt.checks.duplicates.model import DuplicateSettings
from pytest_datacourt.checks.duplicates.thumbnails import (
    Thumbnails,
    build_box_transforms,
    compute_color_distances,
    is_same_color,
)
from pytest_datacourt.checks.duplicates.views import (
    DESCRIPTOR_NORM,
    INDEX_VIEWS,
    QUERY_VIEWS,
    Descriptors,
    Spectra,
    describe_index_views,
    describe_query_views,
    refine_view_transforms,
)
from pytest_datacourt.ml.arrays import Codes, Floats, Mask, iter_row_blocks

_CentroidIds = NDArray[np.uint16]
_Ids = NDArray[np.int32]

# `transform` maps the content of the second image to the content of the first.
CANDIDATE_DTYPE = np.dtype([("pair", np.intp, 2), ("cosine", np.float32), ("transform", np.float32, (3, 3))])
CandidatePairs = NDArray[np.void]

# The quantizer.
_QUANTIZER_DIMENSION = 20  # the first coefficients, which change least between neighboring views
_SAMPLES_PER_CENTROID = 24
_KMEANS_ITERATIONS = 2
_MAX_EXHAUSTIVE_CENTROIDS = 512  # with more, the nearest centroid is searched in two levels
_LANDMARK_FACTOR, _NEIGHBORHOOD_FACTOR = 2, 5  # times the square root of the centroid count

# The inverted lists.
_SEARCH_DIMENSION = 27  # the first coefficients; finer ones help only after `refine_view_transforms`
_LISTS_PER_DESCRIPTOR = 4
_TARGET_LIST_LENGTH = 200  # before each descriptor is assigned to several lists
_MAX_LIST_COUNT = 2**16  # the range of _CentroidIds
_MAX_LIST_FACTOR = 8  # times the mean length; only near-identical images fill a list, and a subset suffices

# Candidate selection.
_MAX_BLANK_COEFFICIENT = 0.05  # gray levels; an image without a larger DCT coefficient is not indexed
_MAX_TRIMMED_EXTENT = 0.92  # of the frame's width or height; with smaller content, the frame is indexed too
_REFINEMENT_MARGIN = 0.18  # the cosine that `refine_view_transforms` is likely to add
_SHORTLIST_FACTOR = 6  # times the candidate count, before refinement
_DOCUMENT_FACTOR = 4  # times the candidate count, since documents with one template have similar thumbnails
_COLOR_NEIGHBOR_COUNT = 8

# The bit fields of the sort keys in `_select_top_matches`.
_DISTANCE_BITS, _CANDIDATE_BITS = 14, 24

_MAX_BLOCK_SCORES = 2**17  # so that a block of scores stays in the CPU cache
_MIN_BLOCK_ROWS = 128
_ASSIGNMENT_BATCH_SIZE = 8192
_DESCRIPTION_BATCH_SIZE = 64
_QUERY_BATCH_SIZE = 16_384
_REFINEMENT_BATCH_SIZE = 512
_SEARCH_TASK_COUNT = 32


class _InvertedIndex(Struct, frozen=True):
    centroids: Floats  # shape (list_count, _QUANTIZER_DIMENSION)
    lists: list[_Ids]  # for each centroid, indices into `vectors`
    vectors: Descriptors  # shape (descriptor_count, _SEARCH_DIMENSION), rescaled to DESCRIPTOR_NORM


class ViewIndex(Struct, frozen=True):
    """The searchable *entries*: the content of each image, and also its frame if it has wide margins.

    A duplicate may have been trimmed differently, and then matches only the frame.
    """

    image_indices: Codes  # by entry
    spectrum_indices: Codes  # by entry: 0 for the content, 1 for the frame
    descriptors: Descriptors  # shape (entry_count * len(INDEX_VIEWS), dimension)
    inverted_index: _InvertedIndex


def build_view_index(thumbnails: Thumbnails, pool: Executor) -> ViewIndex | None:
    """Return None if every image is blank."""
    spectra, boxes = thumbnails["spectra"], thumbnails["box"]
    is_trimmed = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) < _MAX_TRIMMED_EXTENT
    has_content = (np.abs(spectra[:, 0]) > _MAX_BLANK_COEFFICIENT).any(axis=1)
    image_indices, spectrum_indices = np.nonzero(np.stack([has_content, has_content & is_trimmed], axis=1))
    if not len(image_indices):
        return None
    descriptors = _describe_in_batches(describe_index_views, spectra[image_indices, spectrum_indices], pool)
    return ViewIndex(
        image_indices, spectrum_indices, _flatten_views(descriptors), _build_inverted_index(descriptors, pool)
    )


def find_view_candidates(
    index: ViewIndex,
    thumbnails: Thumbnails,
    is_query: Mask,
    groups: Codes,
    settings: DuplicateSettings,
    pool: Executor,
) -> CandidatePairs:
    """Return the best candidates of each query image: at most one per group, and none from its own.

    `is_query` and `groups` have one element per thumbnail.
    """
    (entries,) = np.nonzero(is_query[index.image_indices])
    max_counts = settings.candidates * np.where(thumbnails["is_document"], _DOCUMENT_FACTOR, 1)
    candidates = [np.empty(0, CANDIDATE_DTYPE)]
    for start in range(0, len(entries), _QUERY_BATCH_SIZE):
        batch = entries[start : start + _QUERY_BATCH_SIZE]
        candidates.append(
            _search_entries(index, thumbnails, batch, groups, max_counts, settings.least_likeness, pool)
        )
    return np.concatenate(candidates)


def find_color_candidates(thumbnails: Thumbnails) -> CandidatePairs:
    """Pair each image on a uniform background with its nearest neighbor by color map, if their colors match.

    View descriptors ignore color, position and size, which are all that distinguishes simple shapes. This is
    a sorted-neighborhood search, in the order of each channel's sum.
    """
    (image_indices,) = np.nonzero(thumbnails["has_uniform_background"])
    colors = thumbnails["colors"][image_indices]
    neighbors, min_distances = np.arange(len(image_indices)), np.full(len(image_indices), np.inf)
    for channel_sums in colors.sum(axis=(1, 2)).T:
        order = np.argsort(channel_sums, kind="stable")
        sorted_colors = colors[order]
        for offset in range(1, _COLOR_NEIGHBOR_COUNT + 1):
            distances = compute_color_distances(sorted_colors[:-offset], sorted_colors[offset:])
            earlier, later = order[:-offset], order[offset:]
            for queries, others in ((earlier, later), (later, earlier)):
                is_closer = distances < min_distances[queries]
                neighbors[queries[is_closer]] = others[is_closer]
                min_distances[queries[is_closer]] = distances[is_closer]

    (paired,) = np.nonzero(np.isfinite(min_distances) & is_same_color(colors, colors[neighbors]))
    candidates = np.empty(len(paired), CANDIDATE_DTYPE)
    candidates["pair"] = np.stack([image_indices[paired], image_indices[neighbors[paired]]], axis=1)
    candidates["cosine"] = 1
    # The frames are assumed to coincide.
    to_frame = build_box_transforms(thumbnails["box"][candidates["pair"]])
    candidates["transform"] = np.linalg.solve(to_frame[:, 0], to_frame[:, 1])
    return candidates


def _search_entries(
    index: ViewIndex,
    thumbnails: Thumbnails,
    entries: Codes,
    groups: Codes,
    max_counts: Codes,
    min_cosine: float,
    pool: Executor,
) -> CandidatePairs:
    """Search every query view of `entries`, refine a shortlist, and keep `max_counts` pairs per image."""
    spectra = thumbnails["spectra"][index.image_indices[entries], index.spectrum_indices[entries]]
    queries = _flatten_views(_describe_in_batches(describe_query_views, spectra, pool))
    entry_groups = groups[index.image_indices].astype(np.int32)
    descriptor_groups = entry_groups.repeat(len(INDEX_VIEWS))
    query_groups = entry_groups[entries].repeat(len(QUERY_VIEWS))
    nearest_ids, coarse_cosines = _search_index(
        index.inverted_index, descriptor_groups, queries, query_groups, pool
    )

    (query_ids,) = np.nonzero(coarse_cosines >= max(float(EPSILON), min_cosine - _REFINEMENT_MARGIN))
    neighbor_ids = nearest_ids[query_ids]
    query_images = index.image_indices[entries[query_ids // len(QUERY_VIEWS)]]
    shortlist = _select_top_matches(
        query_images, neighbor_ids, coarse_cosines[query_ids], _SHORTLIST_FACTOR * max_counts
    )
    if not len(shortlist):
        return np.empty(0, CANDIDATE_DTYPE)
    query_ids, neighbor_ids, query_images = (
        query_ids[shortlist],
        neighbor_ids[shortlist],
        query_images[shortlist],
    )

    def refine_batch(batch: Codes) -> tuple[Floats, Floats]:
        return refine_view_transforms(queries[query_ids[batch]], index.descriptors[neighbor_ids[batch]])

    batches = np.array_split(np.arange(len(shortlist)), len(shortlist) // _REFINEMENT_BATCH_SIZE + 1)
    updates, cosines = map(np.concatenate, zip(*pool.map(refine_batch, batches), strict=True))
    selected = _select_top_matches(query_images, descriptor_groups[neighbor_ids], cosines, max_counts)
    selected = selected[cosines[selected] >= min_cosine]

    batch_offsets, query_views = np.divmod(query_ids[selected], len(QUERY_VIEWS))
    neighbor_entries, index_views = np.divmod(neighbor_ids[selected], len(INDEX_VIEWS))
    to_query = _convert_to_content_views(QUERY_VIEWS[query_views], entries[batch_offsets], index, thumbnails)
    to_neighbor = _convert_to_content_views(
        INDEX_VIEWS[index_views] @ updates[selected], neighbor_entries, index, thumbnails
    )
    candidates = np.empty(len(selected), CANDIDATE_DTYPE)
    candidates["pair"] = np.stack([query_images[selected], index.image_indices[neighbor_entries]], axis=1)
    candidates["cosine"] = cosines[selected]
    candidates["transform"] = to_query @ np.linalg.inv(to_neighbor)
    return candidates


def _convert_to_content_views(
    views: Floats, entries: Codes, index: ViewIndex, thumbnails: Thumbnails
) -> Floats:
    """Convert the `views` of frame `entries` to content coordinates in place, and return all `views`."""
    is_frame = index.spectrum_indices[entries] == 1
    to_frame = build_box_transforms(thumbnails["box"][index.image_indices[entries[is_frame]]])
    views[is_frame] = np.linalg.solve(to_frame, views[is_frame])
    return views


def _select_top_matches(
    query_indices: Codes, candidate_indices: _Ids, cosines: Floats, max_counts: Codes
) -> Codes:
    """Return the positions of each query's best matches: one per candidate, up to `max_counts[query]`.

    Several columns are packed into one int64 key, so that a single sort orders by all. From the high bits
    to the low, it holds the query, the candidate and the cosine distance, quantized to `_DISTANCE_BITS`.
    """
    distances = ((1 - cosines).clip(0, 1) * (2**_DISTANCE_BITS - 1)).astype(np.int64)
    pair_keys = (query_indices << _CANDIDATE_BITS) | candidate_indices.astype(np.int64)
    order = np.argsort((pair_keys << _DISTANCE_BITS) | distances, kind="stable")
    best = order[np.diff(pair_keys[order], prepend=-1) != 0]  # the closest match of each pair
    best = best[np.argsort((query_indices[best] << _DISTANCE_BITS) | distances[best], kind="stable")]
    sorted_queries = query_indices[best]
    ranks = np.arange(len(best)) - np.searchsorted(sorted_queries, sorted_queries)
    return np.compress(ranks < max_counts[sorted_queries], best)


def _describe_in_batches(
    describe_views: Callable[[Spectra], Descriptors], spectra: Spectra, pool: Executor
) -> Descriptors:
    # This first call also builds the cached projections, which each thread would otherwise build again.
    entry_shape = describe_views(spectra[:1]).shape[1:]
    descriptors = np.empty((len(spectra), *entry_shape), np.int8)

    def describe_batch(start: int) -> None:
        batch = slice(start, start + _DESCRIPTION_BATCH_SIZE)
        descriptors[batch] = describe_views(spectra[batch])

    list(pool.map(describe_batch, range(0, len(spectra), _DESCRIPTION_BATCH_SIZE)))
    return descriptors


def _flatten_views(descriptors: Descriptors) -> Descriptors:
    return descriptors.reshape(-1, descriptors.shape[-1])


def _build_inverted_index(descriptors: Descriptors, pool: Executor) -> _InvertedIndex:
    """Index (entry_count, view_count, dimension) `descriptors` under the ids entry * view_count + view."""
    flat = _flatten_views(descriptors)
    vectors = flat[:, :_SEARCH_DIMENSION].copy()
    for block in iter_row_blocks(*vectors.shape):
        values = vectors[block].astype(np.float32)
        vectors[block] = np.rint(values * (DESCRIPTOR_NORM / _compute_norms(values))[:, None])

    # A power of two, so that the count stays the same while a dataset grows a little.
    ideal_count = max(2 * len(flat) ** 0.5, len(flat) / _TARGET_LIST_LENGTH)
    list_count = min(_MAX_LIST_COUNT, 2 ** round(np.log2(ideal_count)))
    if list_count > len(descriptors):
        all_ids = np.arange(len(flat), dtype=np.int32)
        return _InvertedIndex(_train_centroids(descriptors, 1, pool), [all_ids], vectors)
    centroids = _train_centroids(descriptors, list_count, pool)
    assignments = _assign_centroids(flat, centroids, _LISTS_PER_DESCRIPTOR, pool)
    max_length = _MAX_LIST_FACTOR * assignments.size // list_count
    # In the transpose, position is rank * len(flat) + id, so a full list keeps the first-rank assignments.
    lists = [
        (positions[:max_length] % len(flat)).astype(np.int32)
        for positions in _group_by_centroid(assignments.T.ravel(), list_count)
    ]
    return _InvertedIndex(centroids, lists, vectors)


def _search_index(
    index: _InvertedIndex, descriptor_groups: _Ids, queries: Descriptors, query_groups: _Ids, pool: Executor
) -> tuple[_Ids, Floats]:
    """Return each query's nearest descriptor outside its own group, and their cosine, or 0 if it has none."""
    probes = _assign_centroids(queries, index.centroids, 1, pool)[:, 0]
    queries_by_list = _group_by_centroid(probes, len(index.lists))
    nearest_ids, cosines = np.zeros(len(queries), np.int32), np.zeros(len(queries), np.float32)

    def search_lists(task: int) -> None:
        task_lists = slice(task, None, _SEARCH_TASK_COUNT)
        for query_ids, list_ids in zip(queries_by_list[task_lists], index.lists[task_lists], strict=True):
            if not len(query_ids) or not len(list_ids):
                continue
            list_vectors = index.vectors.take(list_ids, axis=0).astype(np.float32)
            query_vectors = queries.take(query_ids, axis=0)[:, :_SEARCH_DIMENSION].astype(np.float32)
            best, scores = _find_nearest_outside_group(
                query_vectors, list_vectors, query_groups[query_ids], descriptor_groups.take(list_ids)
            )
            nearest_ids[query_ids] = list_ids[best]
            cosines[query_ids] = scores / (DESCRIPTOR_NORM * _compute_norms(query_vectors))

    list(pool.map(search_lists, range(_SEARCH_TASK_COUNT)))
    return nearest_ids, cosines


def _find_nearest_outside_group(
    queries: Floats, vectors: Floats, query_groups: _Ids, vector_groups: _Ids
) -> tuple[Codes, Floats]:
    """Return the index and inner product of each query's best vector in another group (0 if none)."""
    transposed, best = np.ascontiguousarray(vectors.T), np.empty(len(queries), np.intp)
    for block in _split_score_blocks(len(queries), len(vectors)):
        scores = queries[block] @ transposed
        block_best = scores.argmax(axis=1, out=best[block])
        # Few queries hit their own group, so the scores are masked only for those.
        (own_group_rows,) = (vector_groups[block_best] == query_groups[block]).nonzero()
        if len(own_group_rows):
            is_other_group = vector_groups != query_groups[block][own_group_rows, None]
            block_best[own_group_rows] = (scores[own_group_rows] * is_other_group).argmax(axis=1)
    return best, np.vecdot(queries, vectors.take(best, axis=0)) * (vector_groups[best] != query_groups)


def _train_centroids(descriptors: Descriptors, centroid_count: int, pool: Executor) -> Floats:
    """Run spherical k-means on the first entries of (entry_count, view_count, dimension) `descriptors`.

    Entries are in hash order, so the first ones are a random sample that a few new images hardly change.
    """
    view_count = descriptors.shape[1]
    # The view of each seed depends on its content, so that one new image changes one seed, not all.
    seed_views = descriptors[:centroid_count].sum(axis=(1, 2)) % view_count
    seeds = descriptors[np.arange(centroid_count), seed_views]
    sample_entries = descriptors[: centroid_count * _SAMPLES_PER_CENTROID // view_count]
    sample = sample_entries[:, :, :_QUANTIZER_DIMENSION].reshape(-1, _QUANTIZER_DIMENSION)
    centroids = _normalize_centroids(seeds[:, :_QUANTIZER_DIMENSION].astype(np.float32))
    for _ in range(_KMEANS_ITERATIONS):
        labels = _assign_centroids(sample, centroids, 1, pool)[:, 0]
        cluster_sums = np.stack([np.bincount(labels, column, centroid_count) for column in sample.T], axis=1)
        centroids = _normalize_centroids(centroids + cluster_sums)
    return centroids


def _assign_centroids(
    descriptors: Descriptors, centroids: Floats, count: int, pool: Executor
) -> _CentroidIds:
    """Return the `count` nearest centroids of each descriptor, with shape (len(descriptors), count).

    With many centroids the result is approximate: the first few serve as landmarks, and a descriptor is
    compared only with the centroids near its nearest landmark.
    """
    if len(centroids) <= _MAX_EXHAUSTIVE_CENTROIDS:
        batches = np.array_split(descriptors, len(descriptors) // _ASSIGNMENT_BATCH_SIZE + 1)
        results = pool.map(lambda batch: _find_nearest_centroids(batch, centroids, count), batches)
        return np.concatenate(list(results))

    sqrt_count = round(len(centroids) ** 0.5)
    landmarks = centroids[: min(_LANDMARK_FACTOR * sqrt_count, _MAX_EXHAUSTIVE_CENTROIDS)]
    neighborhood_size = _NEIGHBORHOOD_FACTOR * sqrt_count
    nearest = np.empty((len(descriptors), count), np.uint16)

    def search_neighborhood(landmark: Floats, rows: Codes) -> None:
        nearby = np.sort(np.argpartition(centroids @ landmark, -neighborhood_size)[-neighborhood_size:])
        nearest[rows] = nearby[
            _find_nearest_centroids(descriptors.take(rows, axis=0), centroids[nearby], count)
        ]

    nearest_landmarks = _assign_centroids(descriptors, landmarks, 1, pool)[:, 0]
    list(pool.map(search_neighborhood, landmarks, _group_by_centroid(nearest_landmarks, len(landmarks))))
    return nearest


def _find_nearest_centroids(descriptors: Descriptors, centroids: Floats, count: int) -> _CentroidIds:
    nearest = np.empty((len(descriptors), count), np.uint16)
    vectors = descriptors[:, :_QUANTIZER_DIMENSION].astype(np.float32)
    transposed = np.ascontiguousarray(centroids.T)
    for block in _split_score_blocks(len(descriptors), len(centroids)):
        scores = vectors[block] @ transposed
        for rank in range(count):
            if rank:
                scores[np.arange(len(scores)), nearest[block, rank - 1]] = -np.inf
            nearest[block, rank] = scores.argmax(axis=1)
    return nearest


def _group_by_centroid(labels: _CentroidIds, centroid_count: int) -> list[Codes]:
    """Return, for each centroid, its positions in `labels` in ascending order."""
    boundaries = np.bincount(labels, minlength=centroid_count).cumsum()[:-1]
    return np.split(np.argsort(labels, kind="stable"), boundaries)


def _split_score_blocks(row_count: int, column_count: int) -> list[slice]:
    block_size = max(_MIN_BLOCK_ROWS, _MAX_BLOCK_SCORES // column_count)
    return [slice(start, start + block_size) for start in range(0, row_count, block_size)]


def _normalize_centroids(centroids: Floats) -> Floats:
    """Scale each row to about `DESCRIPTOR_NORM`, and round it to integers."""
    norms = np.linalg.norm(centroids, axis=1, keepdims=True) + 1
    return np.asarray(np.rint(DESCRIPTOR_NORM * centroids / norms), np.float32)


def _compute_norms(vectors: Floats) -> Floats:
    """Return the L2 norm of each row, regularized so that it is never 0."""
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors) + 1))
