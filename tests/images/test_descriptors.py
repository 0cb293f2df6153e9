"""The scene and class descriptors: determinism, range and invariances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.images.descriptors import CLASS_DESCRIPTOR, SCENE_BLOCKS, SCENE_DESCRIPTOR
from pytest_datacourt.ml.neighbors import center_and_normalize
from tests.datasets import draw_photo

parametrize_descriptors = pytest.mark.parametrize(
    "measure", [SCENE_DESCRIPTOR, CLASS_DESCRIPTOR], ids=lambda measure: measure.version
)


@pytest.fixture(scope="module")
def photos():
    return [draw_photo(seed) for seed in range(20)]


def compute_descriptors(measure, images):
    return measure.compute([np.asarray(image) for image in images])


def find_nearest_originals(measure, originals, edits):
    vectors = center_and_normalize(compute_descriptors(measure, originals + edits))
    return (vectors[len(originals) :] @ vectors[: len(originals)].T).argmax(axis=1).tolist()


@parametrize_descriptors
def test_descriptor_is_independent_of_its_batch(measure, photos):
    unbatched = np.concatenate([compute_descriptors(measure, [image]) for image in photos])
    assert np.array_equal(compute_descriptors(measure, photos), unbatched)


@parametrize_descriptors
@given(height=st.integers(1, 300), width=st.integers(1, 300), level=st.sampled_from([0, 128, 255, None]))
def test_any_image_gives_finite_float16_values(measure, height, width, level):
    shape = height, width, 3
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    descriptors = measure.compute([noise if level is None else np.full(shape, level, np.uint8)])
    assert descriptors.dtype == np.float16
    assert descriptors.shape[1] <= 1200
    assert np.isfinite(descriptors).all()


@parametrize_descriptors
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda image: image.resize((80, 60)), id="shrunk"),
        pytest.param(lambda image: image.crop((16, 10, 320, 240)), id="shifted"),
        pytest.param(lambda image: image.point(lambda value: value * 0.9), id="darker"),
    ],
)
def test_edited_image_is_nearest_to_its_original(measure, edit, photos):
    assert find_nearest_originals(measure, photos, [edit(image) for image in photos]) == list(
        range(len(photos))
    )


def test_class_descriptor_is_invariant_to_mirroring(photos):
    mirrored = [np.fliplr(image).copy() for image in photos]
    vectors = center_and_normalize(compute_descriptors(CLASS_DESCRIPTOR, photos + mirrored))
    assert np.vecdot(vectors[:20], vectors[20:]).min() > 0.99


def test_scene_block_slices_match_the_descriptor(photos):
    descriptors = compute_descriptors(SCENE_DESCRIPTOR, photos).astype(float)
    assert sum(descriptors[:, columns].shape[1] for columns, _ in SCENE_BLOCKS) == descriptors.shape[1]
    for columns, _ in SCENE_BLOCKS:
        # Only a complete block has the same norm in every image.
        assert np.ptp(np.linalg.norm(descriptors[:, columns], axis=1)) < 1e-3
