"""Triage rules, debt and preflight, against values derived from the documented formulas."""

from pathlib import Path

import pytest
from PIL import Image

import pytest_datacourt
from pytest_datacourt.triage.cases import RULES, match_rules
from pytest_datacourt.triage.reason_codes import ReasonCode
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos

pytestmark = pytest.mark.usefixtures("in_tmp_path")

UNANIMOUS = (
    "HIGH_MODEL_DISAGREEMENT HIGH_NEIGHBOR_DISAGREEMENT OUTSIDE_CLASS_CLUSTER CONSISTENT_ALTERNATIVE_LABEL"
)


@pytest.mark.parametrize(
    ("codes", "expected_action"),
    [
        ("LEAKAGE EXACT_DUPLICATE", "LEAKAGE_ACTION_NEEDED"),
        ("EXACT_DUPLICATE MODEL_AGREES", "POSSIBLE_REMOVE"),
        ("EXACT_DUPLICATE DUPLICATE_LABEL_CONFLICT", "STRONG_REVIEW"),
        ("SEVERE_QUALITY_ISSUE HARD_TO_LEARN", "POSSIBLE_REMOVE"),
        ("SEVERE_QUALITY_ISSUE", "REVIEW"),
        ("SEVERE_QUALITY_ISSUE HARD_TO_LEARN RARE_BUT_VALID", "LIKELY_RARE"),
        (UNANIMOUS, "POSSIBLE_RELABEL"),
        (f"{UNANIMOUS} RARE_BUT_VALID SEVERE_QUALITY_ISSUE", "STRONG_REVIEW"),
        ("MODEL_DISAGREEMENT OUTSIDE_CLASS_CLUSTER RARE_BUT_VALID", "LIKELY_RARE"),
        ("MODEL_DISAGREEMENT OUTSIDE_CLASS_CLUSTER", "STRONG_REVIEW"),
        ("MODEL_DISAGREEMENT NEIGHBORS_AGREE INSIDE_CLASS_CLUSTER", "UNCERTAIN"),
        ("OUTSIDE_CLASS_CLUSTER", "REVIEW"),
        ("SHORTCUT_CUE PRIVACY_FLAG MODEL_AGREES", "KEEP"),
    ],
)
def test_first_matching_rule_selects_the_action(codes, expected_action):
    rule_numbers = match_rules(set(map(ReasonCode, codes.split())))
    assert RULES[rule_numbers[0] - 1].action == expected_action


def audit_without_labels(rows):
    """Audit `rows` without their labels, so that no model is trained and all values follow from counts."""
    return pytest_datacourt.audit(
        write_csv(Path("labels.csv"), [{"path": row["path"], "split": row["split"]} for row in rows])
    )


def test_priority_and_debt_follow_their_formulas():
    rows = add_copy(draw_photos(57), 0, "img/leak.png")
    rows = add_copy(add_copy(rows, 1, "img/copy-a.png", split="train"), 1, "img/copy-b.png", split="train")
    audit = audit_without_labels(rows)
    item_by_path = {audit.manifest.paths[item.rows[0]]: item for item in audit.cases}

    leak, duplicate = item_by_path["img/leak.png"], item_by_path["img/copy-b.png"]
    assert (leak.verdict, leak.uncertainty, leak.trace[0]) == ("LEAKAGE_ACTION_NEEDED", "low", 1)
    assert leak.priority == pytest.approx(0.45 * 0.9 + 0.40 * 1.0 + 0.15 * 0.6)
    assert duplicate.verdict == "POSSIBLE_REMOVE"
    assert duplicate.priority == pytest.approx(0.45 * 0.6 + 0.40 * 0 + 0.15 * (0.15 * 3))
    assert audit.cases[0] is leak

    debt = {
        name: (dimension.amount, dimension.level)
        for name, dimension in audit.debt.dimensions.items()
        if name not in ("shortcut", "coverage")
    }
    assert debt == {
        "label": (0, "LOW"),
        "leakage": (1 / 20, "CRITICAL"),
        "quality": (0, "LOW"),
        "duplication": (3 / 60, "HIGH"),
        "review": (3 / 60, "HIGH"),
        "provenance": (1, "CRITICAL"),
    }
    assert audit.debt.level == "CRITICAL"


def test_unknown_provenance_is_reported_but_not_scored():
    audit = audit_without_labels(draw_photos(30))
    assert (audit.debt.dimensions["provenance"].level, audit.debt.level) == ("CRITICAL", "LOW")


def test_three_moderate_dimensions_make_high_debt():
    rows = add_copy(draw_photos(48), 1, "img/copy.png", split="train")
    Image.new("RGB", (160, 120), "white").save("img/blank.png")
    audit = audit_without_labels([*rows, {"path": "img/blank.png", "split": "train"}])
    levels = {audit.debt.dimensions[name].level for name in ("quality", "duplication", "review")}
    assert levels == {"MODERATE"}
    assert audit.debt.level == "HIGH"


def get_issue_types(issues):
    return {issue.check for issue in issues}


def run_preflight_on(*rows, header="label,split"):
    lines = [f"path,object_id,{header}", *(f"{index}.jpg,o{index},{row}" for index, row in enumerate(rows))]
    Path("labels.csv").write_text("\n".join(lines))
    return pytest_datacourt.audit("labels.csv", profile="manifest").preflight


@pytest.mark.parametrize(
    ("rows", "blockers", "warnings"),
    [
        (["cat,train", "cat,test"], {"too_few_classes"}, {"small_classes"}),
        (
            ["cat,train", "dog,train", "cat,test", "dog,test", "fox,test"],
            {"class_not_in_training"},
            {"small_classes"},
        ),
        (["cat,train"] * 40 + ["dog,train"] * 40 + ["cat,test"], set(), {"class_not_in_evaluation"}),
        (["cat,train"] * 330 + ["dog,train"] * 30, set(), {"no_evaluation", "imbalance"}),
        (["0.5,train", "0.5,test"], set(), set()),
    ],
)
def test_preflight_reports_class_issues(rows, blockers, warnings):
    preflight = run_preflight_on(*rows)
    assert (get_issue_types(preflight.blockers), get_issue_types(preflight.warnings)) == (
        blockers,
        warnings | {"provenance"},
    )


def test_provenance_and_annotation_versions_come_from_their_columns():
    header = "split,source,license,annotator,annotation_version"
    assert run_preflight_on("train,lab,CC0,a,v1", "test,lab,CC0,b,v1", header=header).status == "READY"
    assert get_issue_types(
        run_preflight_on("train,lab,CC0,a,v1", "test,,CC0,b,v2", header=header).warnings
    ) == {"mixed_annotation_versions"}


@pytest.mark.parametrize(("missing_count", "blocks"), [(2, False), (3, True)])
def test_unreadable_fraction_above_limit_blocks(missing_count, blocks):
    rows = draw_photos(10)
    for row in rows[:missing_count]:
        Path(row["path"]).unlink()
    assert ("unreadable" in get_issue_types(audit_without_labels(rows).preflight.blockers)) is blocks


def test_duplicates_block_but_label_predictions_do_not():
    rows = draw_photos(36)  # the labels are independent of the images
    assert pytest_datacourt.audit(write_csv(Path("labels.csv"), rows)).passed
    for index in range(5):
        rows = add_copy(rows, index, f"img/copy{index}.png", split="train")
    assert get_issue_types(audit_without_labels(rows).preflight.blockers) == {"urgent_cases"}


def test_provenance_fraction_is_equal_in_metric_debt_and_preflight():
    rows = [row | {"source": "lab" if index < 3 else ""} for index, row in enumerate(draw_photos(12))]
    rows[0]["split"] = ""
    audit = pytest_datacourt.audit(write_csv(Path("labels.csv"), rows))
    (warning,) = (issue for issue in audit.preflight.warnings if issue.check == "provenance")
    assert audit.metrics["provenance_unknown_fraction"] == 0.75
    assert audit.debt.dimensions["provenance"].amount == warning.amount == 0.75
