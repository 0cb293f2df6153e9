"""Array type aliases and vectorized helpers."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Codes = NDArray[np.intp]  # integer-encoded categories, or indices
Mask = NDArray[np.bool_]
Logits = NDArray[np.float16]  # (n_samples, n_classes); half precision, since both can be large

_BLOCK_ELEMENTS = 2**20  # a few megabytes
_MIN_NORM = 1e-12


def iter_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield consecutive row slices of a (row_count, column_count) array, of about 2**20 elements each."""
    block_rows = max(1, _BLOCK_ELEMENTS // column_count)
    return (slice(start, start + block_rows) for start in range(0, row_count, block_rows))


def group_indices_by_code(codes: Codes) -> list[Codes]:
    """Return the ascending indices of each distinct value in `codes`, ordered by value."""
    order = np.argsort(codes, kind="stable")
    starts = (np.flatnonzero(np.diff(codes[order])) + 1).tolist()
    return [order[start:end] for start, end in pairwise([0, *starts, len(order)])]


def sample_balanced_indices(labels: Codes, max_count: int) -> Codes:
    """Return up to `max_count` ascending indices, taken round-robin by class so that none is missed."""
    if len(labels) <= max_count:
        return np.arange(len(labels))
    order = np.argsort(labels, kind="stable")
    rank_in_class = np.empty_like(labels)
    rank_in_class[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return np.sort(np.argsort(rank_in_class, kind="stable")[:max_count])


def compute_balanced_weights(labels: Codes) -> Floats:
    """Return sample weights with mean 1 and an equal sum for each class, as `class_weight="balanced"`."""
    class_sizes = np.bincount(labels)
    weights: Floats = (len(labels) / (np.count_nonzero(class_sizes) * class_sizes[labels])).astype(np.float32)
    return weights


def compute_percentile_ranks(values: NDArray[Any]) -> Doubles:
    """Return, for each of `values`, the fraction of smaller values plus half the fraction of equal ones."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))


def normalize_rows(vectors: Floats) -> Floats:
    """Return `vectors` with each row scaled to unit L2 norm. A zero row stays zero."""
    normalized: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
    return normalized


def label_connected_components(node_count: int, sources: ArrayLike, targets: ArrayLike) -> Codes:
    """Label each node with the smallest node of its connected component; shape (node_count,).

    The undirected edges are `(sources[i], targets[i])`. This is union-find by hooking and pointer
    jumping, as in Shiloach-Vishkin: the number of rounds is logarithmic in `node_count`, even on a long
    path. `scipy.sparse.csgraph` is not used because the leakage profile must not import SciPy.
    """
    roots = np.arange(node_count, dtype=np.intp)
    source_roots, target_roots = np.asarray(sources, np.intp), np.asarray(targets, np.intp)
    while True:
        is_unmerged = source_roots != target_roots
        if not is_unmerged.any():
            return roots
        source_roots, target_roots = source_roots[is_unmerged], target_roots[is_unmerged]
        # Hook each root under its smallest adjacent root, then flatten the trees.
        np.minimum.at(roots, np.maximum(source_roots, target_roots), np.minimum(source_roots, target_roots))
        ancestors = roots[roots]
        while not np.array_equal(ancestors, roots):
            roots, ancestors = ancestors, ancestors[ancestors]
        source_roots, target_roots = roots[source_roots], roots[target_roots]
