import msgspec
import numpy as np
import pytest
from scipy.spatial.distance import cosine, jensenshannon

from pytest_datacourt.checks.statistics.detect import compute_dataset_profile
from pytest_datacourt.checks.statistics.model import DatasetProfile
from pytest_datacourt.history.diff import measure_drift
from tests.checks.datasets import make_cluster, make_synthetic_dataset

CLASS_A, CLASS_B = make_cluster(0, "a", 60), make_cluster(1, "b", 20)


def compute_profile(rows, embedder_version="synthetic"):
    return compute_dataset_profile(*make_synthetic_dataset(rows), embedder_version)


def index_drift(before, after):
    """Return the drift signals by (attribute, subject)."""
    return {(signal.trait, signal.subject): signal for signal in measure_drift(before, after)}


def test_profile_survives_serialization_and_ignores_row_order():
    stored = msgspec.json.decode(msgspec.json.encode(compute_profile(CLASS_A + CLASS_B)), type=DatasetProfile)
    assert stored == compute_profile((CLASS_A + CLASS_B)[::-1])
    assert stored.mixes["class"] == {"a": 0.75, "b": 0.25}
    assert {(signal.amount, signal.level) for signal in measure_drift(stored, stored)} == {(0, "none")}


def test_distribution_drift_is_jensen_shannon_divergence_in_bits():
    signal = index_drift(
        compute_profile(CLASS_A + CLASS_B), compute_profile(CLASS_A + CLASS_B + make_cluster(2, "c", 20))
    )["class", "c"]
    expected = jensenshannon([60, 20, 0], [60, 20, 20], base=2) ** 2
    assert (signal.amount, signal.level) == (pytest.approx(expected, abs=1e-4), "moderate")


def test_brightness_shift_is_strong_drift():
    signals = measure_drift(
        compute_profile(CLASS_A), compute_profile(make_cluster(0, "a", 60, brightness=20))
    )
    assert (signals[0].trait, signals[0].amount, signals[0].level) == ("light", 1, "strong")


def test_only_changed_class_has_centroid_drift():
    extended_b = CLASS_B + make_cluster(2, "b", 10)
    signals = index_drift(compute_profile(CLASS_A + CLASS_B), compute_profile(CLASS_A + extended_b))
    means = [
        np.mean([row.embedding / np.linalg.norm(row.embedding) for row in rows], axis=0)
        for rows in (CLASS_B, extended_b)
    ]
    assert signals["centroid", "a"].amount == 0
    assert signals["centroid", "b"].amount == pytest.approx(10 * cosine(*means), rel=0.4)


def test_dispersion_grows_with_embedding_variance():
    assert compute_profile(make_cluster(0, "a", 20, spread=0)).dispersion == pytest.approx(0, abs=1e-4)
    assert 0 < compute_profile(CLASS_A).dispersion < compute_profile(CLASS_A + CLASS_B).dispersion


def test_drift_compares_only_attributes_in_both_profiles():
    manifest_only = compute_dataset_profile(
        make_synthetic_dataset(CLASS_A + CLASS_B).manifest, None, None, None
    )
    assert {signal.trait for signal in measure_drift(manifest_only, compute_profile(CLASS_A))} == {
        "class",
        "split",
    }
    assert "centroid" not in {
        signal.trait
        for signal in measure_drift(compute_profile(CLASS_A, "another"), compute_profile(CLASS_A))
    }
