import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sklearn.metrics import average_precision_score

import pytest_datacourt
from pytest_datacourt.checks.labels.model import LabelAction
from pytest_datacourt.embedders.registry import RELEASES, download_weights
from pytest_datacourt.errors import DatacourtError
from tests.checks.labels.helpers import get_error_scores

RARE_TRANSFORMS = [
    lambda image: image.convert("L"),
    lambda image: ImageOps.colorize(image.convert("L"), "#302010", "#fff0d0"),
    lambda image: Image.merge("RGB", image.split()[::-1]),
    lambda image: image.filter(ImageFilter.CONTOUR),
    lambda image: ImageEnhance.Brightness(image).enhance(0.2),
    lambda image: ImageOps.expand(image, 200, "white"),
    lambda image: ImageOps.posterize(image, 1),
    ImageOps.invert,
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    ("dataset", "embedder", "min_average_precision"),
    [
        ("flowers", "descriptor", 0.5),
        ("flowers", "mobilenet", 0.85),
        ("flowers", "dinov2", 0.95),
        ("cifar", "descriptor", 0.45),
        ("cifar", "dinov2", 0.7),
    ],
)
def test_label_errors_rank_first(real_data, cache, dataset, embedder, min_average_precision):
    try:
        if embedder in RELEASES:
            download_weights(RELEASES[embedder])
    except DatacourtError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    result = pytest_datacourt.audit(real_data / dataset / "noisy.csv", embedder=embedder, cache=cache)
    is_mislabeled = pd.Series(result.manifest.paths).isin(
        pd.read_csv(real_data / dataset / "noisy_truth.csv")["path"]
    )
    assert average_precision_score(is_mislabeled, get_error_scores(result)) >= min_average_precision
    assert result.labels.is_weak == (embedder == "descriptor")


def test_few_correct_labels_are_flagged_for_review(real_data, cache):
    rows = pytest_datacourt.audit(real_data / "flowers" / "manifest.csv", cache=cache).labels.rows
    assert sum(row.action is LabelAction.REVIEW for row in rows) <= 0.01 * len(rows)


def test_rare_valid_images_are_not_marked_for_removal(real_data, cache, tmp_path):
    table = pd.read_csv(real_data / "flowers" / "manifest.csv")
    table["path"] = [str(real_data / "flowers" / path) for path in table["path"]]
    rare_rows = table.sample(5 * len(RARE_TRANSFORMS), random_state=0).index
    for row, transform in zip(rare_rows, RARE_TRANSFORMS * 5, strict=True):
        transform(Image.open(table.at[row, "path"]).convert("RGB")).save(tmp_path / f"{row}.jpg", quality=90)
        table.at[row, "path"] = str(tmp_path / f"{row}.jpg")
    table.to_csv(tmp_path / "labels.csv", index=False)
    pytest_datacourt.audit(tmp_path / "labels.csv", cache=cache, report=tmp_path / "report")
    verdicts = set(pd.read_csv(tmp_path / "report" / "samples.csv").loc[rare_rows, "verdict"])
    assert "POSSIBLE_REMOVE" not in verdicts
    assert "LIKELY_RARE" in verdicts
