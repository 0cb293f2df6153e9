import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.ml.arrays import label_connected_components

NODES = st.integers(0, 19)


@given(st.lists(st.tuples(NODES, NODES), max_size=30))
def test_node_label_is_smallest_node_of_its_component(edges):
    expected = list(range(20))
    for source, target in edges:
        low, high = sorted((expected[source], expected[target]))
        expected = [low if label == high else label for label in expected]

    labels = label_connected_components(20, [edge[0] for edge in edges], [edge[1] for edge in edges])

    assert labels.tolist() == expected


def test_long_shuffled_path_is_one_component():
    path = np.random.default_rng(0).permutation(100_000)
    assert not label_connected_components(len(path), path[:-1], path[1:]).any()
