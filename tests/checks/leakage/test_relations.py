"""Every relation type against a brute-force adjacency matrix, and the types of partitions."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from pytest_datacourt import audit
from pytest_datacourt.checks.capture.model import Captures, HoldoutSettings
from pytest_datacourt.checks.leakage.model import MAX_LISTED_PARTNERS, Route
from pytest_datacourt.checks.leakage.relations import (
    PairRelation,
    build_distance_relations,
    build_group_relations,
    find_components,
    find_partners,
)
from pytest_datacourt.core.partitions import Fold, Folds, Split, build_fold_pair, build_split_pairs
from pytest_datacourt.manifest.model import Position
from tests.datasets import write_csv

ROW_COUNT = 60
ROWS = np.arange(ROW_COUNT)
METERS_PER_DEGREE = 6_371_009 * np.pi / 180


def create_key_relation(rng):
    codes = rng.integers(-5, 30, ROW_COUNT)
    (relation,) = build_group_relations({"object_id": [f"o{code}" if code >= 0 else "" for code in codes]})
    return relation, (codes[:, None] == codes) & (codes >= 0)


def create_time_relation(rng):
    times = np.where(ROWS % 10, rng.integers(300, size=ROW_COUNT), np.nan)
    captures = Captures(times=times.tolist(), positions=None)
    (relation,) = build_distance_relations(captures, HoldoutSettings(gap_seconds=4))
    return relation, abs(times[:, None] - times) <= 4


def create_position_relation(rng):
    """The gap is 400 km, at which the chord is 66 m shorter than the great-circle distance."""
    meters = np.where(ROWS % 10, rng.integers(40, size=ROW_COUNT) * 400_000 + ROWS % 2 * 30, np.nan)
    positions = [None if np.isnan(value) else Position(0, value / METERS_PER_DEGREE) for value in meters]
    captures = Captures(times=None, positions=positions)
    (relation,) = build_distance_relations(captures, HoldoutSettings(gap_metres=400_000))
    return relation, abs(meters[:, None] - meters) <= 400_000


def create_pair_relation(rng):
    is_listed = np.triu(rng.random((ROW_COUNT, ROW_COUNT)) < 0.03, 1)
    pairs = np.argwhere(is_listed)
    return PairRelation(Route.POSSIBLE_COPY, "pairs", pairs, [1.0] * len(pairs)), is_listed | is_listed.T


@pytest.fixture(
    params=[create_key_relation, create_time_relation, create_position_relation, create_pair_relation]
)
def relation_and_adjacency(request):
    return request.param(np.random.default_rng(0))


def test_matches_and_partners_are_the_direct_edges(relation_and_adjacency):
    relation, adjacency = relation_and_adjacency
    train, test = ROWS[:40], ROWS[40:]
    edges = adjacency[np.ix_(test, train)]
    (pair,) = build_split_pairs({"train": train, "test": test})
    matches = relation.find_matches(pair)
    assert sorted(matches) == test[edges.any(axis=1)].tolist() != []
    assert all(adjacency[row, list(match.partners)].all() for row in matches for match in matches[row])
    assert (relation.match_rows(test, train) == edges.any(axis=1)).all()
    assert set().union(*relation.find_partners(test, train).values()) == set(train[edges.any(axis=0)])


def test_fold_matches_exclude_the_same_fold(relation_and_adjacency):
    relation, adjacency = relation_and_adjacency
    codes = ROWS % 3
    pair = build_fold_pair(Folds(codes, list(map(Fold.from_name, range(3)))))
    expected_rows = np.flatnonzero((adjacency & (codes[:, None] != codes)).any(axis=1))
    assert sorted(relation.find_matches(pair)) == expected_rows.tolist()


def test_components_are_the_transitive_closure_within_the_selected_rows(relation_and_adjacency):
    relation, adjacency = relation_and_adjacency
    is_selected = ROWS % 7 > 0
    _, expected_labels = connected_components(adjacency[np.ix_(is_selected, is_selected)], directed=False)
    assert find_components([relation], ROWS[is_selected]).tolist() == expected_labels.tolist()
    _, expected_labels = connected_components(adjacency & is_selected & is_selected[:, None], directed=False)
    assert find_components([relation.select_rows(is_selected)], ROWS).tolist() == expected_labels.tolist()


@pytest.mark.usefixtures("in_tmp_path")
def test_leaks_have_typed_partitions_and_untruncated_partners():
    train_count = MAX_LISTED_PARTNERS + 5
    cells = [("train", index % 2) for index in range(train_count)] + [("test", "")] * 2
    rows = [
        {"path": f"{index}.jpg", "object_id": "o1", "split": split, "fold": fold}
        for index, (split, fold) in enumerate(cells)
    ]
    result = audit(write_csv(Path("labels.csv"), rows), profile="manifest")
    matches = [match for leak in result.leakage.leaks for match in leak.iter_matches()]
    partitions = {pickle.loads(pickle.dumps(leak.side)) for leak, _ in matches}
    assert {partition: type(partition) for partition in partitions} == {
        "test": Split,
        "fold 0": Fold,
        "fold 1": Fold,
    }
    settings = result.settings
    partners = find_partners(matches, result.manifest, (), None, settings, settings.holdout)
    assert partners == [tuple(range(train_count))] * 2 + [()] * train_count
    assert partners[0] is partners[1]
