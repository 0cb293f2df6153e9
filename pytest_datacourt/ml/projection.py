"""Reduce embeddings of any dimension and scale to classifier features, by PCA with partial whitening."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pytest_datacourt.ml.arrays import Floats, iter_row_blocks, normalize_rows

# The constant last feature, which acts as the intercept. It is small, so that the inner product of two
# feature vectors still measures their similarity.
_INTERCEPT_SCALING = 0.25

_POWER_ITERATIONS = 3
_OVERSAMPLES = 16
# Each component is divided by its variance to this power. At 0, a few components such as the background
# color dominate similarity. At 0.5 (full whitening), the weakest components add mostly noise.
_WHITENING_EXPONENT = 0.25
_MIN_VARIANCE_RATIO = 1e-3  # to the first component; it limits the amplification of weak components
_MIN_VARIANCE = 1e-12


class CenteredUnitVectors(Struct, frozen=True):
    """A lazy view of `embeddings` as centered unit vectors, since a full float32 copy can be large."""

    embeddings: NDArray[Any]  # (n_samples, n_dimensions)
    mean: Floats  # (n_dimensions,)

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: slice) -> Floats:
        return normalize_rows(self.embeddings[rows].astype(np.float32) - self.mean)

    def iter_blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield consecutive row slices with their unit vectors."""
        return ((block, self[block]) for block in iter_row_blocks(*self.embeddings.shape))


class Projection(Struct, frozen=True):
    """A fitted PCA of centered unit vectors."""

    mean: Floats  # (n_dimensions,)
    components: Floats  # (n_dimensions, n_components)
    whitening_scales: Floats  # (n_components,)

    def compute_features(self, embeddings: NDArray[Any]) -> Floats:
        """Return features of shape (n_samples, n_components + 1). The last column is constant.

        Whitening changes the direction of a projected vector but keeps its norm, which is the part of
        the embedding that the components explain.
        """
        features = np.full((len(embeddings), self.components.shape[1] + 1), _INTERCEPT_SCALING, np.float32)
        for block, vectors in CenteredUnitVectors(embeddings, self.mean).iter_blocks():
            projected = vectors @ self.components
            norms = np.linalg.norm(projected, axis=1, keepdims=True)
            features[block, :-1] = normalize_rows(projected * self.whitening_scales) * norms
        return features

    def compute_norms(self, embeddings: NDArray[Any]) -> Floats:
        """Return the Euclidean distance of each embedding from `mean`, of shape (n_samples,)."""
        norms = [
            np.linalg.norm(embeddings[block].astype(np.float32) - self.mean, axis=1)
            for block in iter_row_blocks(*embeddings.shape)
        ]
        return np.concatenate(norms)


def center_embeddings(embeddings: NDArray[Any]) -> CenteredUnitVectors:
    """Return a view of `embeddings` as unit vectors, centered on their own mean."""
    return CenteredUnitVectors(embeddings, embeddings.mean(axis=0, dtype=np.float64).astype(np.float32))


def fit_projection(embeddings: NDArray[Any], component_count: int) -> Projection:
    """Fit up to `component_count` principal components to `embeddings`, of shape (n_samples, n_dimensions).

    It uses seeded randomized subspace iteration (Halko et al., 2011), which is linear in n_dimensions.
    """
    centered = center_embeddings(embeddings)
    vectors = centered[:]
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((vectors.shape[1], component_count + _OVERSAMPLES), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(vectors.T @ (vectors @ basis)).Q
    reduced = vectors @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(reduced.T @ reduced)  # in ascending order
    variances = eigenvalues[::-1][:component_count]
    rotation = eigenvectors[:, ::-1][:, :component_count]
    variance_ratios = np.maximum(variances / max(variances[0], _MIN_VARIANCE), _MIN_VARIANCE_RATIO)
    return Projection(centered.mean, basis @ rotation, variance_ratios**-_WHITENING_EXPONENT)
