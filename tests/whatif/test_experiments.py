"""What-if experiments, replays of evaluation errors, and first-order estimates."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pytest_datacourt import ChangeSet, audit, what_if
from pytest_datacourt.api.whatif import load_whatif_inputs
from pytest_datacourt.checks.labels.baseline import CHECKPOINT_STRIDE, train_checkpoints
from pytest_datacourt.config.settings import WhatIfSettings
from pytest_datacourt.ml.linear import compute_gradients, compute_influence
from pytest_datacourt.pipeline.project import open_project
from tests.datasets import write_csv
from tests.review.projects import (
    CROPPED,
    EXACT,
    LABELS,
    LEAKY,
    SAME_POT,
    append_settings,
    read_all_files,
    read_csv,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
    skip_without_weights,
)

pytestmark = pytest.mark.usefixtures("pottery")

MATCHING_PENALTY_SETTING = f"learning: {{penalty: {WhatIfSettings().penalty}}}"
EVALUATION_SETS = ("original_eval", "preserved_holdout", "cleaned_eval")


def corrupt_labels(rows, fraction, seed=0):
    """Write noisy.csv with `fraction` of the training labels changed. Return their true labels by path."""
    rng, classes = np.random.default_rng(seed), sorted({row["label"] for row in rows})
    training = [row for row in rows if row["split"] == "train"]
    selected_rows = [
        training[index] for index in rng.permutation(len(training))[: round(fraction * len(training))]
    ]
    wrong_labels = {
        row["path"]: rng.choice([name for name in classes if name != row["label"]]) for row in selected_rows
    }
    write_csv(
        Path("noisy.csv"), [row | {"label": wrong_labels.get(row["path"], row["label"])} for row in rows]
    )
    return {row["path"]: row["label"] for row in selected_rows}


def write_embeddings(rows, dimensions=8, separation=8):
    """Write embeddings around scaled one-hot class centers, so that a test does not depend on an embedder."""
    _, codes = np.unique([row["label"] for row in rows], return_inverse=True)
    noise = np.random.default_rng(2).normal(size=(len(rows), dimensions))
    np.save("vectors.npy", noise + separation * np.eye(dimensions)[codes])
    append_settings("embedding: {embeddings: vectors.npy}")


def run_whatif_json(*arguments, manifest=LEAKY):
    return json.loads(run_successfully("whatif", manifest, "--json", *arguments))


def get_edits(*arguments):
    edits = run_whatif_json(*arguments)["edits"]
    return edits | {"relabelled": {entry["path"]: entry["label"] for entry in edits["relabelled"]}}


def test_empty_change_set_gives_zero_difference_and_audit_baseline():
    append_settings(MATCHING_PENALTY_SETTING)
    result, evaluation = what_if(LEAKY, ChangeSet()), audit(LEAKY).baseline.evaluation
    for scores in result.scores.values():
        for change in (scores.macro_f1, scores.accuracy, scores.balanced_accuracy):
            assert (change.difference, change.noise, change.within_noise) == (0, 0, True)
    assert (result.interval, result.flips) == ((0, 0), ())
    original = result.scores["original_eval"]
    assert (original.macro_f1.before, original.accuracy.before) == (evaluation.macro_f1, evaluation.accuracy)


def test_restoring_synthetic_labels_improves_beyond_noise():
    rng = np.random.default_rng(1)
    Path("tiles").mkdir()
    rows = [
        {"path": f"tiles/{index}.png", "label": "abc"[index % 3], "split": "train" if index < 150 else "test"}
        for index in range(300)
    ]
    for row in rows:
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(row["path"])
    write_embeddings(rows, dimensions=60, separation=3)
    result = what_if("noisy.csv", ChangeSet(relabel=corrupt_labels(rows, 0.3)))
    change = result.scores["preserved_holdout"].macro_f1
    assert change.difference > 2 * change.noise > 0
    assert 0 < result.interval[0] < change.difference < result.interval[1]
    assert "beyond noise" in run_successfully("ledger", "show")


@pytest.mark.parametrize("embedder", ["descriptor", "mobilenet"])
def test_restoring_real_labels_improves_beyond_noise(real_data, embedder):
    Path("datacourt.yaml").write_text("")  # use the defaults instead of the fixture's reduced settings
    skip_without_weights(embedder)
    for seed in range(10):
        true_labels = corrupt_labels(read_csv(real_data / "flowers/manifest.csv"), 0.3, seed)
        options = {"image_root": real_data / "flowers", "embedder": embedder}
        result = what_if("noisy.csv", ChangeSet(relabel=true_labels), **options)
        change = result.scores["preserved_holdout"].macro_f1
        print(f"{embedder}, seed {seed}: macro-F1 {change.difference:+.3f}, noise {change.noise:.3f}")
        assert change.difference > 2 * change.noise > 0


def test_edited_variant_matches_audit_of_edited_manifest():
    append_settings(MATCHING_PENALTY_SETTING)
    result = what_if("noisy.csv", ChangeSet(relabel=corrupt_labels(read_csv(LABELS), 0.3)))
    assert result.scores["original_eval"].macro_f1.after == audit(LABELS).baseline.evaluation.macro_f1


def test_removing_one_row_is_within_noise():
    scores = run_whatif_json("--remove", "images/pot-02a.jpg")["scores"]
    assert scores["preserved_holdout"]["macro_f1"]["within_noise"]


def test_evaluation_sets_have_expected_rows():
    result = run_whatif_json("--remove", "images/pot-36a.jpg", "--relabel", "images/pot-34a.jpg", "vase")
    scores = result["scores"]
    # Of 39 rows, three leak, one is dropped and one is relabeled.
    assert [scores[name]["row_count"] for name in EVALUATION_SETS] == [39, 34, 35]
    assert result["trained_before"] == result["trained_after"]
    correct_counts = [
        round(scores[name]["accuracy"]["after"] * scores[name]["row_count"]) for name in EVALUATION_SETS[1:]
    ]
    assert correct_counts[0] == correct_counts[1]  # no bowl is predicted as a vase


def test_results_are_independent_of_row_order_and_workers():
    arguments = ("--rebalance=1", "--relabel", "images/pot-07a.jpg", "bowl")
    first = run_whatif_json(*arguments, "--workers=1")
    write_csv(Path(LEAKY), read_csv(LEAKY)[::-1])
    second = run_whatif_json(*arguments, "--workers=3")
    assert (first["scores"], first["interval"]) == (second["scores"], second["interval"])
    assert set(first["edits"]["removed"]) == set(second["edits"]["removed"]) != set()


def test_leak_duplicate_and_quality_actions_select_expected_rows():
    assert set(get_edits("--drop-leaks")["dropped"]) == {EXACT, CROPPED, SAME_POT}
    assert get_edits("--remove-duplicates")["dropped"] == []
    write_csv(
        Path(LEAKY), [row | {"split": "train"} if "find" in row["path"] else row for row in read_csv(LEAKY)]
    )
    removed = get_edits("--remove-duplicates")["removed"]
    assert (len(removed), CROPPED in removed) == (2, True)
    for level, name in enumerate(("pot-10a", "pot-36a")):
        Image.new("RGB", (224, 224), (level,) * 3).save(f"images/{name}.jpg")
    edits = get_edits("--exclude-low-quality")
    assert (edits["removed"], edits["dropped"]) == (["images/pot-10a.jpg"], [])


def test_rebalance_counts_classes_after_other_actions():
    vases = [row["path"] for row in read_csv(LEAKY) if (row["label"], row["split"]) == ("vase", "train")]
    assert run_whatif_json("--rebalance=1.5", "--remove", *vases[10:])["trained_after"] == 10 + 15 + 15


def test_rare_rows_are_exempt_from_every_removal():
    append_settings(
        "labels: {rare_density: 0.2, rare_probability: 1, rare_other_share: 1, rare_centroid_ratio: 1}"
    )
    training = [row["path"] for row in read_csv(LEAKY)[3:60]]
    row_labels = audit(LEAKY).labels.rows[3:60]
    rare = {path for path, row_label in zip(training, row_labels, strict=True) if row_label.is_rare_like}
    edits = get_edits("--preserve-rare", "--rebalance=1", "--remove", *training)
    assert set(edits["preserved"]) >= rare > set()
    assert set(edits["removed"]) >= set(training) - set(edits["preserved"])
    assert rare.isdisjoint(edits["removed"])


def test_decisions_and_suggestions_apply_to_expected_rows():
    mislabeled_path = "images/pot-07a.jpg"
    write_embeddings(read_csv(LEAKY))
    write_csv(
        Path(LEAKY),
        [row | {"label": "bowl"} if row["path"] == mislabeled_path else row for row in read_csv(LEAKY)],
    )
    suggested = get_edits("--apply-suggestions")
    assert (suggested["relabelled"][mislabeled_path], len(suggested["dropped"])) == ("vase", 3)

    run_review(
        "--keep",
        mislabeled_path,
        "--remove",
        EXACT,
        "images/pot-02a.jpg",
        "--escalate",
        CROPPED,
        manifest=LEAKY,
    )
    run_review("--relabel", "images/pot-03a.jpg", "urn", "--new-class", manifest=LEAKY)
    suggested = get_edits("--apply-suggestions")
    assert (mislabeled_path in suggested["relabelled"], suggested["dropped"]) == (False, [SAME_POT])
    decided = {
        "removed": ["images/pot-02a.jpg"],
        "dropped": [EXACT],
        "relabelled": {"images/pot-03a.jpg": "urn"},
    }
    assert get_edits("--apply-decisions") == decided | {"preserved": []}
    assert get_edits("--apply-decisions", "--relabel", "images/pot-03a.jpg", "jar")["relabelled"] == {}


def test_replay_reports_prediction_and_removes_harmful_rows():
    true_labels = corrupt_labels(read_csv(LABELS), 0.4)
    fixed = next(flip for flip in what_if("noisy.csv", ChangeSet(relabel=true_labels)).flips if flip.is_fixed)
    path = read_csv(LABELS)[fixed.row]["path"]
    assert what_if("noisy.csv", ChangeSet(relabel=true_labels), replay=[path]).replays == (fixed,)
    output = run_successfully("whatif", "noisy.csv", "--drop-leaks", "--replay", path)
    assert "is still wrong" in output.split("Replay:")[1]

    output = run_successfully("whatif", "noisy.csv", "--failures", "--top=40")
    harmful_paths = [line.split()[1] for line in output.split(f"  {path} ")[1].splitlines()[1:6]]
    edits = run_whatif_json("--replay", path, manifest="noisy.csv")["edits"]
    assert set(edits["removed"]) == set(harmful_paths)


def test_estimates_equal_summed_tracin_influence():
    inputs = load_whatif_inputs(open_project(Path.cwd(), {}), LABELS)
    examples = inputs.examples
    checkpoints = train_checkpoints(examples, inputs.audit.settings.learning)[::CHECKPOINT_STRIDE]
    evaluation_gradients = compute_gradients(
        checkpoints, examples.features[examples.is_evaluation], examples.labels[examples.is_evaluation]
    )
    features = examples.features[examples.rows == 0]  # a jar
    influence_by_label = {
        name: compute_influence(
            evaluation_gradients, compute_gradients(checkpoints, features, np.array([code]))
        ).sum()
        for code, name in enumerate(examples.classes)
    }
    expected = {
        None: influence_by_label["jar"],
        "bowl": influence_by_label["jar"] - influence_by_label["bowl"],
        "vase": influence_by_label["jar"] - influence_by_label["vase"],
    }
    estimates = run_whatif_json("--estimate", "row-1", manifest=LABELS)["estimates"]
    loss_changes = {estimate["label"]: estimate["loss_change"] for estimate in estimates}
    assert loss_changes == pytest.approx(expected, abs=1e-5)
    assert [estimate["label"] for estimate in estimates] == sorted(expected, key=expected.get)


def test_top_estimates_restore_corrupted_labels():
    write_embeddings(read_csv(LABELS))
    true_labels = corrupt_labels(read_csv(LABELS), 0.2)
    best = run_whatif_json("--estimate", "--top=6", manifest="noisy.csv")["estimates"]
    assert sum(true_labels.get(estimate["path"], "") == estimate["label"] for estimate in best) == 6


def test_run_decodes_no_image_and_writes_only_ledger_entry(monkeypatch):
    audit(LEAKY)
    before = read_all_files()
    monkeypatch.setattr(Image, "open", lambda *arguments, **options: pytest.fail("an image was decoded"))
    run_whatif_json("--drop-leaks", "--no-record")
    assert read_all_files() == before
    assert "Experimental result on this evaluation setup" in run_successfully("whatif", LEAKY, "--drop-leaks")
    assert read_all_files() == before | read_all_files("datacourt-ledger")
    assert [(event.actions, event.dropped) for event in read_events()] == [(("drop_leaks",), 3)]


def test_fully_leaked_holdout_is_not_reported_as_within_noise():
    write_csv(
        Path(LEAKY),
        [row | {"split": "test" if row["path"].endswith("c.jpg") else "train"} for row in read_csv(LABELS)],
    )
    assert "there is no fair comparison" in run_successfully("whatif", LEAKY)
    assert read_events()[0].within_noise is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--remove", "none.jpg"], "has no image 'none.jpg'"),
        (["--relabel", "row-1", "vsae"], "Did you mean 'vase'?"),
        (["--rebalance=0"], "1 or more"),
        (["--replay", "row-1"], "not among the rows that the baseline scores"),
        (["--estimate", EXACT], "not among the rows that the baseline learns from"),
        (["--estimate", "--drop-leaks"], "take no action"),
        (["--remove", *(f"row-{number}" for number in range(3, 73))], "fewer than 2 classes"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    assert message in run_expecting_error("whatif", LEAKY, *arguments)
    assert read_events() == []


@pytest.mark.parametrize(
    ("missing_column", "message"),
    [("split", "no evaluation split"), ("label", "one class for each image")],
)
def test_manifest_without_split_or_label_is_rejected(missing_column, message):
    write_csv(
        Path(LABELS),
        [{name: cell for name, cell in row.items() if name != missing_column} for row in read_csv(LABELS)],
    )
    assert message in run_expecting_error("whatif", LABELS)
