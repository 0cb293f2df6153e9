"""The search for similar images across partitions, on synthetic scene_count."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.leakage.model import SuspectSettings
from pytest_datacourt.checks.leakage.suspects import find_same_scene_pairs, find_similar_images
from pytest_datacourt.core.findings import Cause
from pytest_datacourt.core.partitions import PartitionPair, Split
from pytest_datacourt.images.descriptors import SCENE_DESCRIPTOR
from pytest_datacourt.images.model import NO_IMAGE
from tests.datasets import draw_photo

SETTINGS = SuspectSettings()


@cache
def compute_descriptors(scene_count, views_per_scene, max_offset=12):
    """Return the shuffled descriptors of randomly shifted views of scene_count, and the scene indices."""
    rng = np.random.default_rng(0)
    views = [
        scene[top : top + 100, left : left + 140]
        for scene in (np.asarray(draw_photo(seed, (160, 120))) for seed in range(scene_count))
        for top, left in rng.integers(0, max_offset, (views_per_scene, 2))
    ]
    order = rng.permutation(len(views))
    return SCENE_DESCRIPTOR.compute(views)[order], order // views_per_scene


def find_matches(descriptors, is_test, image_by_row=None, families=(), labels=None):
    partition_pair = PartitionPair(
        Split("test"), Split("train"), np.flatnonzero(is_test), np.flatnonzero(~is_test)
    )
    image_by_row = range(len(is_test)) if image_by_row is None else image_by_row
    return find_similar_images(descriptors, image_by_row, [partition_pair], families, labels, SETTINGS)


def get_flagged_rows(result):
    return [match.row for match in result.matches]


def mask_every_third(count):
    return np.arange(count) % 3 == 0


@pytest.mark.parametrize("leaking_scene_count", [0, 2, 15, 29])
def test_leaking_rows_are_found_at_any_leak_fraction(leaking_scene_count):
    descriptors, scene = compute_descriptors(30, 8)
    is_test = np.where(scene < leaking_scene_count, mask_every_third(240), scene % 3 == 2)
    is_leak = is_test & np.isin(scene, scene[~is_test])
    result = find_matches(descriptors, is_test)
    assert get_flagged_rows(result) == np.flatnonzero(is_leak).tolist()
    assert all(scene[match.row] == scene[match.partner] for match in result.matches)
    assert not is_test[[match.partner for match in result.matches]].any()


def test_unrelated_photos_give_no_suspect_and_keep_the_strict_margin():
    result = find_matches(compute_descriptors(120, 1)[0], mask_every_third(120))
    assert result.matches == ()
    assert [
        (threshold.margin, threshold.row_count, threshold.repeat_count) for threshold in result.thresholds
    ] == [(0.67, 40, 0)]


def test_the_margin_drops_where_repeats_are_common():
    (threshold,) = find_matches(compute_descriptors(30, 8)[0], mask_every_third(240)).thresholds
    assert threshold.margin == pytest.approx(0.67 * 0.68)


def test_leaks_from_a_few_fixed_cameras_are_found():
    descriptors, scene = compute_descriptors(4, 120, max_offset=3)
    is_test = mask_every_third(480) | (scene == 0)
    assert (
        get_flagged_rows(find_matches(descriptors, is_test))
        == np.flatnonzero(is_test & (scene != 0)).tolist()
    )


def test_members_of_small_homogeneous_classes_are_not_suspects():
    rng = np.random.default_rng(0)
    label = rng.permutation(240) % 12
    descriptors = (rng.normal(size=(12, 428))[label] + rng.normal(size=(240, 428))).astype(np.float16)
    descriptors[3] = descriptors[4] + rng.normal(scale=0.2, size=428)
    assert get_flagged_rows(
        find_matches(descriptors, mask_every_third(240), labels=label.astype(str).tolist())
    ) == [3]


def test_unique_labels_do_not_affect_the_result():
    descriptors, _ = compute_descriptors(30, 8)
    captions = [f"caption {row}" for row in range(240)]
    assert find_matches(descriptors, mask_every_third(240), labels=captions) == find_matches(
        descriptors, mask_every_third(240)
    )


def test_copies_and_unreadable_rows_are_excluded():
    descriptors, _ = compute_descriptors(30, 8)
    all_rows = get_flagged_rows(find_matches(descriptors, mask_every_third(240)))
    copy, same_file, unreadable = all_rows[:3]
    image_by_row = list(range(240))
    image_by_row[same_file], image_by_row[unreadable] = 1, NO_IMAGE
    family = DuplicateCluster(rows=(2, copy), id="fam", lineage=(), conflicting_labels=(), is_chain=False)
    assert (
        get_flagged_rows(find_matches(descriptors, mask_every_third(240), image_by_row, [family]))
        == all_rows[3:]
    )


def test_a_partition_of_copies_has_no_matches():
    result = find_matches(compute_descriptors(30, 8)[0], np.arange(250) >= 240, [*range(240), *range(10)])
    assert result.matches == ()
    assert result.thresholds[0].repeat_count == 10


def test_identical_descriptors_give_no_suspect():
    assert find_matches(np.ones((30, 428), np.float16), mask_every_third(30)).matches == ()


@given(seed=st.integers(0, 1000))
def test_matches_are_independent_of_row_order(seed):
    descriptors, _ = compute_descriptors(30, 8)
    order = np.random.default_rng(seed).permutation(240)
    shuffled = find_matches(descriptors, mask_every_third(240)[order], order.tolist())
    assert {(order[match.row], order[match.partner], match.margin) for match in shuffled.matches} == {
        (match.row, match.partner, match.margin)
        for match in find_matches(descriptors, mask_every_third(240)).matches
    }


def test_too_few_images_are_not_assessed():
    result = find_matches(compute_descriptors(120, 1)[0][:19], mask_every_third(19))
    assert result.cause is Cause.DATA
    assert "too small" in result.reason


def test_an_unreadable_training_split_is_not_assessed():
    result = find_matches(
        compute_descriptors(120, 1)[0], np.arange(125) < 120, [*range(120), *[NO_IMAGE] * 5]
    )
    assert result.cause is Cause.DATA


def test_same_scene_pairs_cover_90_percent_of_rows_and_never_join_two_scenes():
    descriptors, scene = compute_descriptors(30, 8)
    pairs = find_same_scene_pairs(descriptors, range(240), SETTINGS)
    assert (scene[pairs[:, 0]] == scene[pairs[:, 1]]).all()
    assert len(np.unique(pairs)) > 0.9 * 240
    assert len({frozenset(pair) for pair in pairs.tolist()}) == len(pairs)


@pytest.mark.parametrize("count", [5, 120])
def test_only_rows_of_one_file_are_paired_among_unrelated_photos(count):
    image_by_row = [*range(count), 3, NO_IMAGE, NO_IMAGE]
    assert find_same_scene_pairs(compute_descriptors(120, 1)[0][:count], image_by_row, SETTINGS).tolist() == [
        [3, count]
    ]
