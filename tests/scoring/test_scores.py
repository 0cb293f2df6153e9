import json
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

from pytest_datacourt import score
from tests.helpers import draw_photos, run_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")
MANIFEST_PROFILE = {"profile": "manifest"}


@pytest.fixture
def table(in_tmp_path):
    """Predictions are correct on the 20 leaked test rows, and random on the other 40."""
    rng, rows = np.random.default_rng(0), np.arange(70)
    object_ids = np.concatenate([rows[:10], rows[:60] // 2])
    table = pd.DataFrame(
        {
            "path": [f"{row}.jpg" for row in rows],
            "object_id": object_ids,
            "label": np.array(list("abc"))[object_ids % 3],
        }
    )
    table["split"], table["age"] = np.where(rows < 10, "train", "test"), rows
    table["y_pred"] = np.where(object_ids < 10, table["label"], rng.choice(list("abc"), 70))
    table.drop(columns="y_pred").to_csv("labels.csv", index=False)
    select_predictions(table).to_csv("predictions.csv", index=False)
    return table


def select_predictions(table):
    return table[["path", "y_pred"]].rename(columns={"y_pred": "prediction"})


def run_score(*options):
    return run_command("score", "labels.csv", "predictions.csv", "--profile=manifest", *options)


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (None, metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("macro_f1", lambda y_true, y_pred: metrics.f1_score(y_true, y_pred, average="macro")),
        (lambda y_true, y_pred: np.mean(y_pred == "a"), lambda y_true, y_pred: np.mean(y_pred == "a")),
    ],
)
def test_leaked_and_clean_rows_are_scored_separately(table, metric, reference):
    (partition_score,) = score(
        "labels.csv", select_predictions(table)[::-1], metric=metric, **MANIFEST_PROFILE
    ).sides
    for estimate, rows in [
        (partition_score.overall.all, table[10:]),
        (partition_score.overall.leaked, table[10:30]),
        (partition_score.overall.clean, table[30:]),
    ]:
        assert (estimate.rows, estimate.groups) == (len(rows), len(rows) / 2)
        assert estimate.value == pytest.approx(reference(rows["label"], rows["y_pred"]))
        assert estimate.interval[0] <= estimate.value <= estimate.interval[1]


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (None, metrics.mean_absolute_error),
        ("rmse", metrics.root_mean_squared_error),
        ("r2", metrics.r2_score),
    ],
)
def test_regression_metrics_match_scikit_learn(table, metric, reference):
    table = table.assign(label=table["object_id"] + 0.5, y_pred=table["age"] / 2)
    (partition_score,) = score(table, select_predictions(table), metric=metric, **MANIFEST_PROFILE).sides
    assert partition_score.overall.clean.value == pytest.approx(
        reference(table["label"][30:], table["y_pred"][30:])
    )


def test_more_rows_per_group_do_not_narrow_interval():
    def measure_interval_width(rows_per_group):
        object_ids = np.repeat(np.arange(101), rows_per_group)
        table = pd.DataFrame(
            {"object_id": object_ids, "label": "a", "split": np.where(object_ids, "test", "train")}
        )
        table = table.assign(path=table.index, y_pred=np.where(object_ids % 2, "a", "b"))
        low, high = score(table, select_predictions(table), **MANIFEST_PROFILE).sides[0].overall.all.interval
        return high - low

    assert measure_interval_width(1) == pytest.approx(2 * 1.96 * 0.05, abs=0.02)
    assert measure_interval_width(25) == pytest.approx(measure_interval_width(1), abs=0.025)


def test_perfect_accuracy_gets_wilson_interval(table):
    assert score("labels.csv", "predictions.csv", **MANIFEST_PROFILE).sides[0].overall.leaked.interval == (
        pytest.approx(0.722, abs=0.001),
        1,
    )


def test_slices_by_class_and_by_column(table):
    by_class, by_age = score("labels.csv", "predictions.csv", by="AGE", **MANIFEST_PROFILE).sides[0].slicings
    recalls = metrics.recall_score(table["label"][30:], table["y_pred"][30:], average=None)
    assert {breakdown.name: breakdown.clean.value for breakdown in by_class.slices} == pytest.approx(
        dict(zip("abc", recalls, strict=True))
    )
    assert [breakdown.name for breakdown in by_age.slices] == [
        "10 to under 25",
        "25 to under 40",
        "40 to under 54",
        "54 to 69",
    ]
    assert [breakdown.leaked.rows for breakdown in by_age.slices] == [15, 5, 0, 0]


def test_slices_by_capture_condition():
    table = pd.DataFrame(draw_photos())
    for path in table["path"][-2:]:
        with Image.open(path) as image:
            image.point(lambda level: level // 4).save(path)
    table["y_pred"] = [*table["label"][:-2], "dog", "cat"]
    slicings = {slicing.by: slicing for slicing in score(table, select_predictions(table)).sides[0].slicings}
    assert {breakdown.name: breakdown.all.value for breakdown in slicings["light"].slices} == {
        "low_light": 0,
        "usual": 1,
    }


def test_folds_are_scored_as_one_set(table):
    table = table.drop(columns="split").assign(fold=table["age"] // 10 % 2)
    (partition_score,) = score(table, select_predictions(table), **MANIFEST_PROFILE).sides
    overall = partition_score.overall
    assert (overall.name, overall.all.rows, overall.leaked.rows) == ("folds", 70, 15)


@pytest.mark.parametrize("output_format", ["text", "markdown", "json"])
def test_saved_report_has_both_hashes_and_passes_stamp_check(table, output_format):
    report = run_score(f"--format={output_format}").out
    for name in ("labels.csv", "predictions.csv"):
        assert sha256(Path(name).read_bytes()).hexdigest()[:16] in report
    if output_format == "json":
        assert json.loads(report)["sides"][0]["overall"]["leaked"]["value"] == 1
    Path("report").write_text(report)
    assert run_command("stamp", "labels.csv", "--profile=manifest", "--check", "report").status == 0


def test_cell_values_are_escaped_in_markdown(table):
    table.assign(site="<b>|x").to_csv("labels.csv", index=False)
    assert "| &#60;b&#62;&#124;x |" in run_score("--format=markdown", "--by=site").out


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda rows: rows[:-3], [], "no prediction for 3 of the 60 rows of test, such as labels.csv:69"),
        (lambda rows: rows[:10], [], "predicts no labeled evaluation row"),
        (lambda rows: pd.concat([rows, rows[-1:]]), [], "predictions.csv:72: '69.jpg' has more predictions"),
        (lambda rows: rows.assign(path="x/" + rows["path"]), [], "predictions.csv:2: 'x/0.jpg' is not in"),
        (lambda rows: rows.assign(prediction=0), [], "is a label of labels.csv, such as 'a'"),
        (lambda rows: rows.rename(columns={"prediction": "label"}), [], "Name one with --column"),
        (lambda rows: rows, ["--metric=mae"], "not a metric for classes"),
        (lambda rows: rows, ["--by=aeg"], "Did you mean 'age'?"),
    ],
)
def test_invalid_predictions_or_options_are_rejected(table, edit, options, message):
    edit(select_predictions(table)).to_csv("predictions.csv", index=False)
    result = run_score(*options)
    assert result.status == 2
    assert message in result.err
