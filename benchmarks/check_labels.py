"""Compare the ranking of label errors with cleanlab's, on the same embeddings.

    python benchmarks/check_labels.py MANIFEST --wrong TRUTH.csv    # lists the wrong rows by path
    python benchmarks/check_labels.py MANIFEST --seeds 3            # swaps 8% of the labels at random

MANIFEST is a CSV with the columns path and label. Needs cleanlab. Prints average precisions.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import pytest_datacourt
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import need
from pytest_datacourt.images.cache import open_cache
from pytest_datacourt.pipeline.content import select_embedder
from pytest_datacourt.pipeline.images import limit_library_threads, read_images

SWAPPED_FRACTION = 0.08
FIRST_SEED = 11


def iter_noisy_tables(table: pd.DataFrame, seeds: int) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    classes, codes = np.unique(table["label"], return_inverse=True)
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        rng = np.random.default_rng(seed)
        is_mislabeled = rng.random(len(table)) < SWAPPED_FRACTION
        shifts = rng.integers(1, len(classes), len(table)) * is_mislabeled
        yield table.assign(label=classes[(codes + shifts) % len(classes)]), is_mislabeled


def load_embeddings(audit: Audit) -> np.ndarray:
    """Return one embedding per row, from the cache that `audit` filled."""
    embedder = select_embedder(audit.settings)
    with limit_library_threads(), open_cache(Path(audit.settings.cache)) as cache:
        extraction = read_images(audit.manifest, [embedder], audit.settings, cache)
    return extraction.get_features(embedder)[list(extraction.inventory.image_by_row)].astype(np.float32)


def score_with_cleanlab(embeddings: np.ndarray, labels: pd.Series, inverse_penalty: float) -> np.ndarray:
    codes = np.unique(labels, return_inverse=True)[1]
    model = LogisticRegression(C=inverse_penalty)
    probabilities = cross_val_predict(model, embeddings, codes, cv=5, method="predict_proba")
    return 1 - get_label_quality_scores(codes, probabilities)


def compute_average_precisions(audit: Audit, labels: pd.Series, is_mislabeled: np.ndarray) -> list[float]:
    """Return the average precision of datacourt, then of cleanlab with C=1 and three stronger penalties."""
    embeddings = load_embeddings(audit)
    rankings = [
        [row.error_score if row else 0 for row in need(audit.labels).rows],
        score_with_cleanlab(embeddings, labels, 1),
        *(
            score_with_cleanlab(scale(embeddings), labels, inverse_penalty)
            for inverse_penalty in (0.1, 0.01, 0.001)
        ),
    ]
    return [average_precision_score(is_mislabeled, ranking) for ranking in rankings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--wrong", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--embedder", default="descriptor")
    parser.add_argument("--cache")
    arguments = parser.parse_args()

    table = pd.read_csv(arguments.manifest, dtype=str, keep_default_na=False)
    if arguments.wrong:
        trials = [(table, table["path"].isin(pd.read_csv(arguments.wrong)["path"]).to_numpy())]
    else:
        trials = list(iter_noisy_tables(table, arguments.seeds))
    options = {
        "embedder": arguments.embedder,
        "cache": arguments.cache,
        "image_root": arguments.manifest.parent,
    }
    results = [
        compute_average_precisions(
            pytest_datacourt.audit(noisy_table, **options), noisy_table["label"], is_mislabeled
        )
        for noisy_table, is_mislabeled in trials
    ]
    datacourt_precision, *cleanlab_precisions = np.mean(results, axis=0)
    print(
        f"datacourt {datacourt_precision:.3f}, cleanlab {cleanlab_precisions[0]:.3f}, "
        f"cleanlab at its best {max(cleanlab_precisions):.3f}"
    )


if __name__ == "__main__":
    main()
