"""The figures in docs/benchmarks.md. Run with -s to see them."""

import csv

import numpy as np
import pytest

from pytest_datacourt.checks.leakage.model import SuspectSettings
from pytest_datacourt.checks.leakage.suspects import find_same_scene_pairs, find_similar_images
from pytest_datacourt.core.partitions import PartitionPair, Split, build_partition_pairs
from pytest_datacourt.images.cache import Cache
from pytest_datacourt.images.descriptors import CLASS_DESCRIPTOR, SCENE_DESCRIPTOR
from pytest_datacourt.images.extract import extract_features
from pytest_datacourt.images.model import ImageSettings
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from pytest_datacourt.ml.neighbors import center_and_normalize


def load_descriptors(path, extractor=SCENE_DESCRIPTOR):
    manifest = read_manifest(path, ManifestSettings())
    extraction = extract_features(manifest, [extractor], Cache(None), ImageSettings(), workers=2)
    return manifest, extraction.get_features(extractor), extraction.inventory.image_by_row


def detect_suspects(manifest, descriptors, image_by_row, partition_pair):
    """Return a mask over the evaluated rows: the row has a similar reference image."""
    result = find_similar_images(
        descriptors, image_by_row, [partition_pair], (), manifest.labels, SuspectSettings()
    )
    return np.isin(partition_pair.evaluated, [match.row for match in result.matches])


def build_pair(is_test):
    return PartitionPair(Split("test"), Split("train"), np.flatnonzero(is_test), np.flatnonzero(~is_test))


@pytest.mark.parametrize(("name", "min_score"), [("frames", 0.95), ("signs", 0.80), ("cifar", 0.85)])
def test_known_leaks_are_found_without_ids(real_data, name, min_score):
    manifest, *features = load_descriptors(real_data / name / "manifest.csv")
    (partition_pair,) = build_partition_pairs(manifest)
    with (real_data / name / "leaks_truth.csv").open(newline="") as file:
        leak_paths = [row["path"] for row in csv.DictReader(file)]
    is_leak = np.isin(manifest.paths, leak_paths)[partition_pair.evaluated]
    is_flagged = detect_suspects(manifest, *features, partition_pair)
    print(
        name,
        f"recall {is_flagged[is_leak].mean():.3f}, false positive rate {is_flagged[~is_leak].mean():.3f}",
    )
    assert is_flagged[is_leak].mean() >= min_score
    assert is_flagged[~is_leak].mean() <= 0.05


@pytest.mark.parametrize(("name", "min_score"), [("frames", 0.95), ("signs", 0.80)])
def test_a_split_by_row_is_flagged_and_a_split_by_object_is_not(real_data, name, min_score):
    manifest, *features = load_descriptors(real_data / name / "with_ids.csv")
    _, objects = np.unique(manifest.groups["object_id"], return_inverse=True)
    by_row = detect_suspects(manifest, *features, build_pair(np.arange(len(objects)) % 3 == 0)).mean()
    by_object = detect_suspects(manifest, *features, build_pair(objects % 3 == 0)).mean()
    print(name, f"flagged when split by row {by_row:.3f}, by object {by_object:.3f}")
    assert by_row >= min_score
    assert by_object <= 0.02


@pytest.mark.parametrize("name", ["flowers", "digits"])
def test_distinct_images_are_rarely_suspects(real_data, name):
    manifest, *features = load_descriptors(real_data / name / "manifest.csv")
    (partition_pair,) = build_partition_pairs(manifest) or [build_pair(np.arange(len(manifest)) % 4 == 0)]
    suspect_fraction = detect_suspects(manifest, *features, partition_pair).mean()
    print(name, f"flagged {suspect_fraction:.3f}")
    assert suspect_fraction <= 0.02


@pytest.mark.parametrize("name", ["frames", "signs"])
def test_same_scene_pairs_have_equal_true_ids(real_data, name):
    manifest, *features = load_descriptors(real_data / name / "with_ids.csv")
    pairs = find_same_scene_pairs(*features, SuspectSettings())
    first, second = np.array(manifest.groups["object_id"])[pairs.T]
    precision, coverage = (first == second).mean(), len(np.unique(pairs)) / len(manifest)
    print(name, f"pairs with one id {precision:.4f}, rows in a pair {coverage:.3f}")
    assert precision >= 0.99
    assert coverage >= 0.75


@pytest.mark.parametrize(("name", "min_score"), [("flowers", 0.72), ("cifar", 0.62)])
def test_the_class_descriptor_separates_classes(real_data, name, min_score):
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import cross_val_score

    manifest, descriptors, image_by_row = load_descriptors(
        real_data / name / "manifest.csv", CLASS_DESCRIPTOR
    )
    vectors = center_and_normalize(descriptors)[list(image_by_row)]
    accuracy = cross_val_score(RidgeClassifier(), vectors, np.array(manifest.labels), cv=5).mean()
    print(name, f"accuracy {accuracy:.3f}")
    assert accuracy >= min_score
