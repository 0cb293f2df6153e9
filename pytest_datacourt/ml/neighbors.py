"""Nearest-neighbor search by cosine similarity, and the margin of a match over its neighborhood."""

import math
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
NeighborIndices = NDArray[np.int64]

_NO_NEIGHBOR = -1  # the index with which faiss pads its results

_MAX_EXACT_PAIRS = 100_000_000
_MEAN_LIST_SIZE = 300  # vectors per inverted list
# Only identical vectors fill a list to this size, and any of them is an equally near neighbor.
_MAX_LIST_SIZE = 10 * _MEAN_LIST_SIZE
_PROBE_COUNT = 16
_QUERY_BATCH_SIZE = 4096
_KMEANS_ITERATIONS = 6
_KMEANS_SAMPLES_PER_CENTROID = 64

_MAX_RANK_FRACTION = 0.75  # of all vectors: the farthest neighbor that a margin considers
_RANK_RATIO = 2.5  # between consecutive ranks
_SUBSAMPLED_RANK = 16
# Angles grow from one rank to the next in any dataset. Only growth beyond this factor counts as a gap.
_EXPECTED_ANGLE_GROWTH = 1.3


def center_and_normalize(embeddings: NDArray[Any]) -> Vectors:
    """Return mean-centered, L2-normalized rows of `embeddings`. A row equal to the mean stays zero."""
    vectors = np.array(embeddings, np.float32, order="C")
    if len(vectors):
        vectors -= vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        faiss.normalize_L2(vectors)
    return vectors


def find_nearest_neighbors(
    database: Vectors, queries: Vectors, neighbor_count: int
) -> tuple[Vectors, NeighborIndices]:
    """Return the cosine similarities and the indices of each query's nearest rows of `database`.

    Both inputs have unit rows. Both results have shape (n_queries, neighbor_count), are sorted by
    descending similarity, and are padded with -1. The search is exact up to 100 million pairs and
    approximate beyond, which keeps its time about linear in the number of vectors.
    """
    is_small = len(database) * len(queries) <= _MAX_EXACT_PAIRS
    would_probe_every_list = len(database) <= _PROBE_COUNT * _MEAN_LIST_SIZE
    search = _search_exact if is_small or would_probe_every_list else _search_inverted_index
    similarities, indices = search(database, queries, neighbor_count)
    similarities[indices == _NO_NEIGHBOR] = -1
    return similarities, indices


def _search_exact(
    database: Vectors, queries: Vectors, neighbor_count: int
) -> tuple[Vectors, NeighborIndices]:
    similarities, indices = faiss.knn(queries, database, neighbor_count, faiss.METRIC_INNER_PRODUCT)
    return similarities, indices


def _search_inverted_index(
    database: Vectors, queries: Vectors, neighbor_count: int
) -> tuple[Vectors, NeighborIndices]:
    """Search an inverted file index (IVF), with one matrix product per inverted list.

    `faiss.IndexIVFFlat` copies the vectors and scans them one query at a time. With the same centroids,
    a 16-neighbor self-search of 20,000 x 428 vectors takes it 12.9 s of CPU time on one thread, against
    2.5 s here. On 11,000 vectors of which 10,000 are identical, it takes 9.7 s against 0.4 s.
    """
    centroids = _fit_centroids(database)
    list_by_vector = _search_exact(centroids, database, 1)[1][:, 0]
    probed_lists = _search_exact(centroids, queries, _PROBE_COUNT)[1]  # (n_queries, _PROBE_COUNT)
    heap = faiss.ResultHeap(len(queries), neighbor_count, keep_max=True)
    for list_id in np.unique(list_by_vector):
        vector_indices = np.flatnonzero(list_by_vector == list_id)[:_MAX_LIST_SIZE]
        query_indices = np.flatnonzero(probed_lists == list_id) // _PROBE_COUNT
        for start in range(0, len(query_indices), _QUERY_BATCH_SIZE):
            batch = query_indices[start : start + _QUERY_BATCH_SIZE]
            similarities, indices_in_list = _search_exact(
                database[vector_indices], queries[batch], min(neighbor_count, len(vector_indices))
            )
            heap.add_result_subset(batch, similarities, vector_indices[indices_in_list])
    heap.finalize()
    return heap.D, heap.I


def _fit_centroids(database: Vectors) -> Vectors:
    """Return one centroid per inverted list, from seeded spherical k-means."""
    kmeans = faiss.Kmeans(
        database.shape[1],
        len(database) // _MEAN_LIST_SIZE,
        niter=_KMEANS_ITERATIONS,
        spherical=True,
        seed=0,
        max_points_per_centroid=_KMEANS_SAMPLES_PER_CENTROID,
    )
    kmeans.train(database)
    return np.asarray(kmeans.centroids)


def compute_match_margins(
    vectors: Vectors, pairs: NDArray[np.intp], similarities: Vectors, *, rank: float, min_margin: float
) -> Vectors:
    """Return the margin of each matched pair in radians, of shape (n_pairs,).

    `pairs` has shape (n_pairs, 2) and indexes `vectors`, and `similarities` are the pairs' cosines. The
    margin is the angle to the neighbor at `rank` minus the angle of the match. A scene may have more
    than `rank` images, so a wider gap between two farther ranks is used if there is one. A result below
    `min_margin` only means that the margin is below it. Each prefix of `vectors` must be an unbiased
    sample of all of them.

    A margin transfers between datasets, and a fixed similarity does not: two different road signs of one
    type are more similar than two frames of a fast video.
    """
    match_angles = _to_angles(similarities)
    max_rank = _MAX_RANK_FRACTION * len(vectors)
    ranks = np.geomspace(max_rank, rank, 1 + math.ceil(math.log(max_rank / rank, _RANK_RATIO)))
    outer_angles = _compute_neighbor_angles(vectors, pairs, ranks[0])
    max_gaps = np.zeros_like(match_angles)
    # Low ranks cost the most, so descend and drop each pair that can no longer reach the minimum margin.
    for inner_rank in ranks[1:]:
        is_candidate = outer_angles - match_angles >= min_margin
        inner_angles = _compute_neighbor_angles(vectors, pairs[is_candidate], inner_rank)
        expected_angles = _EXPECTED_ANGLE_GROWTH * np.maximum(inner_angles, match_angles[is_candidate])
        gaps = outer_angles[is_candidate] - expected_angles
        max_gaps[is_candidate] = np.maximum(max_gaps[is_candidate], gaps)
        outer_angles[is_candidate] = inner_angles
    margins: Vectors = np.maximum(outer_angles - match_angles, max_gaps)
    return margins


def _compute_neighbor_angles(vectors: Vectors, pairs: NDArray[np.intp], rank: float) -> Vectors:
    """Return the angle in radians to the neighbor at `rank`, averaged over the two vectors of each pair."""
    query_indices, inverse = np.unique(pairs.ravel(), return_inverse=True)
    # Rank 160 among all vectors is about rank 16 among a tenth of them, which is much cheaper to find.
    fraction = min(1, _SUBSAMPLED_RANK / rank)
    subsample = vectors[: round(fraction * len(vectors))]
    similarities, _ = find_nearest_neighbors(subsample, vectors[query_indices], round(fraction * rank))
    angles: Vectors = _to_angles(similarities[:, -1])[inverse].reshape(-1, 2).mean(axis=1)
    return angles


def _to_angles(similarities: Vectors) -> Vectors:
    return np.asarray(np.arccos(similarities.clip(-1, 1)), np.float32)
