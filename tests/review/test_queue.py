"""The selection and the order of the review queue."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from pytest_datacourt import audit, review_queue
from tests.datasets import write_csv
from tests.helpers import run_command, write_contract
from tests.review.projects import (
    CROPPED,
    EXACT,
    LABELS,
    LEAKY,
    SAME_POT,
    append_settings,
    read_csv,
    run_expecting_error,
    run_review,
    run_successfully,
    skip_without_weights,
)

PLUGIN = """
from pytest_datacourt import hookimpl
from pytest_datacourt.images.descriptors import SCENE_DESCRIPTOR

@hookimpl
def datacourt_embedder(name):
    return SCENE_DESCRIPTOR
"""
LEAKS = {EXACT, CROPPED, SAME_POT}
DARK_IMAGE, MISLABELED_IMAGE = "images/pot-10a.jpg", "images/pot-07a.jpg"


@pytest.fixture
def corrupted_pottery(pottery):
    """leaky.csv, with a black image and a vase that is labeled as a bowl."""
    Image.new("RGB", (224, 224)).save(DARK_IMAGE)
    write_csv(
        Path(LEAKY),
        [row | {"label": "bowl"} if row["path"] == MISLABELED_IMAGE else row for row in read_csv(LEAKY)],
    )


def list_queue_paths(manifest=LEAKY, **options):
    return [item.path for item in review_queue(manifest, **options).items]


def test_each_objective_ranks_its_own_cases_first(corrupted_pottery):
    assert set(list_queue_paths(objective="leakage", items=3)) == LEAKS
    assert list_queue_paths(objective="quality", items=1) == [DARK_IMAGE]
    by_label = list_queue_paths(objective="label-errors")
    assert by_label.index(MISLABELED_IMAGE) < by_label.index(CROPPED)
    assert set(list_queue_paths(objective="balanced")) >= {DARK_IMAGE, MISLABELED_IMAGE, *LEAKS}
    impacts = [item.case.impact for item in review_queue(LEAKY, objective="model_impact").items]
    assert impacts[0] == pytest.approx(max(impacts), abs=0.2)
    assert impacts[0] > 2 * impacts[-1]


def test_a_queue_fills_its_budget_without_exceeding_it(corrupted_pottery):
    full_queue, item_limited, time_limited = (
        review_queue(LEAKY, **budget) for budget in ({}, {"items": 2}, {"minutes": 3})
    )
    assert (item_limited.items, full_queue.coverage) == (full_queue.items[:2], 1)
    assert item_limited.coverage == pytest.approx(
        sum(item.value for item in item_limited.items) / sum(item.value for item in full_queue.items)
    )
    assert (
        time_limited.minutes
        <= 3
        < time_limited.minutes
        + min(item.minutes for item in full_queue.items if item not in time_limited.items)
    )
    assert len(list_queue_paths(items=1, minutes=30)) == 1
    assert "No case fits" in run_review("--minutes=0.1", manifest=LEAKY)


def test_the_label_errors_objective_includes_rows_below_the_threshold(pottery):
    result = audit(LABELS)
    ranked_rows = sorted(range(len(result.manifest)), key=lambda row: -result.labels.rows[row].error_score)
    queued_paths = list_queue_paths(LABELS, objective="label-errors", items=20)
    assert len(result.cases) < len(queued_paths) == 20
    assert {result.manifest.paths[row] for row in ranked_rows[:15]} <= set(queued_paths)


def test_a_second_case_of_one_family_is_discounted(photos):
    rows = photos[:12]
    for number, source in enumerate((1, 1, 1, 3)):
        Image.open(rows[source]["path"]).save(f"img/{source}-{number}.jpg", quality=90 + number)
        rows.append(rows[source] | {"path": f"img/{source}-{number}.jpg"})
    write_csv(Path(LABELS), rows)
    assert {Path(path).name[0] for path in list_queue_paths(LABELS, items=2)} == {"1", "3"}
    append_settings("review: {family_discount: 1}")
    assert {Path(path).name[0] for path in list_queue_paths(LABELS, items=2)} == {"1"}


def test_identical_files_are_one_item_and_row_order_changes_nothing(corrupted_pottery):
    queued_paths = list_queue_paths()
    assert "images/pot-05a.jpg" not in queued_paths
    write_csv(Path(LEAKY), read_csv(LEAKY)[::-1])
    assert list_queue_paths() == queued_paths


def test_each_stack_filters_by_review_status(pottery):
    run_review("--remove", EXACT, "--unsure", CROPPED, "--escalate", SAME_POT, manifest=LEAKY)
    assert LEAKS.isdisjoint(list_queue_paths())
    assert LEAKS.intersection(list_queue_paths(reviewer="bob")) == {CROPPED, SAME_POT}
    assert (
        list_queue_paths(stack="second-opinion"),
        list_queue_paths(stack="second-opinion", reviewer="bob"),
    ) == ([], [EXACT])
    assert list_queue_paths(stack="disputed") == [SAME_POT]
    assert set(list_queue_paths(stack="all")) > LEAKS


def test_a_waived_leak_is_not_queued(pottery):
    run_successfully("waive", LEAKY, "--reason=known to the customer", "--owner=ana")
    assert SAME_POT not in list_queue_paths()


def test_the_queue_is_built_from_the_cache_in_any_profile(pottery, monkeypatch):
    audit(LEAKY)
    monkeypatch.setattr(Image, "open", lambda *arguments, **options: pytest.fail("an image was decoded"))
    output = json.loads(run_review("--json", "--profile=manifest", manifest=LEAKY))
    first = output["items"][0]
    assert (first["path"], first["line"], first["verdict"]) == (EXACT, 110, "LEAKAGE_ACTION_NEEDED")
    assert any("exact copy" in reason for reason in first["prosecution"])


def test_without_a_terminal_the_command_lists_the_queue(pottery):
    output = run_successfully("review", LEAKY)
    assert f"1. leaky.csv:110 {EXACT} is LEAKAGE_ACTION_NEEDED" in output
    assert "Add --serve" in output


def test_the_command_that_a_failure_suggests_opens_the_same_cases(photos):
    Path("flat.py").write_text(PLUGIN)
    append_settings("plugins: [flat.py]")
    write_contract('metric: unresolved_high_priority_cases, op: "==", value: 0')
    failure = run_command("audit", LABELS, "--embedder=flat").out
    assert "Fix: datacourt review labels.csv --embedder=flat\n" in failure
    assert "img/copy.png is POSSIBLE_REMOVE" in run_successfully("review", LABELS, "--embedder=flat")


def test_the_label_errors_objective_reports_unassessed_labels(photos):
    assert "Labels were not assessed: the data is too small" in run_review("--objective=label-errors")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--objective=leaks", "Did you mean 'leakage'?"),
        ("--stack=dispute", "Did you mean 'disputed'?"),
        ("--items=0", "above 0"),
        ("--minutes=nan", "above 0"),
    ],
)
def test_an_invalid_queue_option_is_rejected(option, message):
    assert message in run_expecting_error("review", LABELS, option)


def test_unreadable_images_are_an_error_instead_of_an_empty_queue(photos):
    shutil.rmtree("img")
    assert "there are no cases to review" in run_expecting_error("review", LABELS)


def test_the_queue_recalls_real_label_errors(real_data):
    skip_without_weights("mobilenet")
    mislabeled_paths = {row["path"] for row in read_csv(real_data / "flowers/noisy_truth.csv")}
    queued_paths = list_queue_paths(
        real_data / "flowers/noisy.csv", objective="label-errors", items=75, embedder="mobilenet"
    )
    recalled_count = len(mislabeled_paths.intersection(queued_paths))
    print(f"{recalled_count} of {len(mislabeled_paths)} label errors are among {len(queued_paths)} cases")
    assert len(queued_paths) == 75
    assert recalled_count >= 40
