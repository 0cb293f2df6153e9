import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.embedders.precomputed import read_embeddings, read_probabilities
from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv

PATHS = ["a.jpg", "./b.jpg", "c.jpg"]
CLASSES = ["007", "cat"]
VALUES = np.array([[0.25, 0.75], [1, 0], [0.5, 0.5]])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("precomputed")


@pytest.fixture(scope="module")
def manifest(directory):
    manifest_path = write_csv(directory / "labels.csv", [{"path": path} for path in PATHS])
    return read_manifest(manifest_path, ManifestSettings())


@given(rows=st.permutations(range(3)), columns=st.permutations(range(2)))
def test_result_is_independent_of_row_and_class_order(directory, manifest, rows, columns):
    values = VALUES[rows][:, columns]
    paths, classes = np.array(PATHS)[rows], np.array(CLASSES)[columns]
    np.savez(directory / "p.npz", paths=paths, classes=classes, probabilities=values)
    records = [
        {"path": path, **dict(zip(classes, row, strict=True))}
        for path, row in zip(paths, values, strict=True)
    ]
    for file in (directory / "p.npz", write_csv(directory / "p.csv", records)):
        np.testing.assert_array_equal(read_probabilities(file, manifest, CLASSES), VALUES)


def test_npy_array_is_read_in_manifest_order(tmp_path, manifest):
    np.save(tmp_path / "e.npy", VALUES)
    np.testing.assert_array_equal(read_embeddings(tmp_path / "e.npy", manifest), VALUES)
    np.testing.assert_array_equal(read_probabilities(tmp_path / "e.npy", manifest, CLASSES), VALUES)


def test_extra_rows_are_ignored_and_normalized_paths_match(tmp_path, manifest):
    (tmp_path / "e.csv").write_text("path,x\nz.jpg,9\nc.jpg,3\n\nb.jpg,2\na.jpg,1\na.jpg,1\n")
    assert read_embeddings(tmp_path / "e.csv", manifest).tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,007,cat\n", "row of numbers for each image"),
        (
            "path,007,cat\na.jpg,1,0",
            r"lacks 2 of the manifest's rows; the first is './b.jpg' \(.*labels.csv:3\)",
        ),
        ("path,007,cat\na.jpg,1,0\na.jpg,0,1", r"p.csv:3: 'a.jpg' is listed twice"),
        ("path,007,cat\na.jpg,1", r"p.csv:2: has 2 cells, but the header has 3"),
        ("path,007,cat\na.jpg,1,", r"p.csv:2: every column after the path must hold numbers"),
        ("path,007,cat\n\na.jpg,nan,1", r"p.csv:3: 'a.jpg' has a value that is NaN"),
        ("path,007,cat\na.jpg,1e99,1", "NaN or infinite"),
        ("path,007,cat\na.jpg,2.5,-1.5", "are these logits"),
        ("path,007,cat\na.jpg,0.2,0.2", "add up to 1"),
        ("path,007,cats\na.jpg,1,0", "'cats' is not a class of the manifest. Did you mean 'cat'"),
        ("path,cat\na.jpg,1", "no column for the class '007'"),
        ("path,cat,cat\na.jpg,1,0", "names the class 'cat' twice"),
    ],
)
def test_invalid_csv_raises_input_error(tmp_path, manifest, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_probabilities(tmp_path / "p.csv", manifest, CLASSES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALUES[:2], r"has 2 rows, but .*labels.csv has 3"),
        (VALUES[:, 0], r"its shape is \(3,\)"),
        (np.eye(3), "has 3 columns for 2 classes"),
        (VALUES.astype(str), "not real numbers"),
        (VALUES.astype(object), "other than plain arrays"),
        ({"probabilities": VALUES}, "must hold arrays named 'paths' and 'probabilities'"),
        ({"probabilities": VALUES, "paths": PATHS[:2]}, "has 2 paths for 3 rows"),
        ({"probabilities": VALUES, "paths": np.array(PATHS, object)}, r"np.array\(paths, dtype=str\)"),
    ],
)
def test_invalid_array_raises_input_error(tmp_path, manifest, content, message):
    if isinstance(content, dict):
        file = tmp_path / "p.npz"
        np.savez(file, **content)
    else:
        file = tmp_path / "p.npy"
        np.save(file, content)
    with pytest.raises(InputError, match=message):
        read_probabilities(file, manifest, CLASSES)


@pytest.mark.parametrize(
    ("name", "content"),
    [("e.pkl", b""), ("e.npy", b""), ("e.npz", b"PK\x03\x04cut"), ("e.csv", b"\xff"), ("e.npy", None)],
)
def test_error_for_unreadable_file_names_it(tmp_path, manifest, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_embeddings(tmp_path / name, manifest)
