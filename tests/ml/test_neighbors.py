import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.ml.neighbors import center_and_normalize, find_nearest_neighbors


def make_random_vectors(vector_count, seed=0):
    return center_and_normalize(np.random.default_rng(seed).normal(size=(vector_count, 12)))


def test_unit_vectors_are_centered_without_modifying_input():
    embeddings = np.array([[1, 5], [3, 5], [2, 5]], np.float32)
    assert center_and_normalize(embeddings).tolist() == [[-1, 0], [1, 0], [0, 0]]
    assert embeddings.tolist() == [[1, 5], [3, 5], [2, 5]]


@given(database_size=st.integers(0, 30), query_count=st.integers(0, 30), neighbor_count=st.integers(1, 8))
def test_small_search_is_exact_and_padded(database_size, query_count, neighbor_count):
    database, queries = make_random_vectors(30)[:database_size], make_random_vectors(30, seed=1)[:query_count]
    similarities, indices = find_nearest_neighbors(database, queries, neighbor_count)
    all_similarities = queries @ database.T
    assert indices[:, :database_size].tolist() == np.argsort(-all_similarities)[:, :neighbor_count].tolist()
    assert similarities[:, :database_size] == pytest.approx(
        -np.sort(-all_similarities)[:, :neighbor_count], abs=1e-5
    )
    assert indices.shape == (query_count, neighbor_count)
    assert (indices[:, database_size:] == -1).all()
    assert (similarities[:, database_size:] == -1).all()


def test_large_search_has_high_recall_and_is_deterministic_and_silent(capfd):
    vectors = make_random_vectors(15_000)
    similarities, indices = find_nearest_neighbors(vectors, vectors, 5)
    _, exact_indices = find_nearest_neighbors(vectors, vectors[:500], 5)
    assert (indices[:500] == exact_indices).mean() > 0.95
    assert (np.diff(similarities) <= 0).all()
    assert np.array_equal(find_nearest_neighbors(vectors, vectors, 5)[1], indices)
    assert capfd.readouterr() == ("", "")


def test_search_among_identical_vectors_finds_neighbors():
    vectors = make_random_vectors(11_000)
    vectors[1000:] = vectors[0]
    similarities, _ = find_nearest_neighbors(vectors, vectors, 3)
    assert similarities[1000:] == pytest.approx(1, abs=1e-5)
