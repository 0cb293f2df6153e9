"""Recording decisions with `datacourt review`, and their effect on the gate."""

from pathlib import Path

import pytest
from sklearn.metrics import cohen_kappa_score

import pytest_datacourt
from pytest_datacourt import Proposal
from tests.datasets import draw_photo, write_csv
from tests.helpers import add_copy
from tests.review.projects import (
    CROPPED,
    EXACT,
    LABELS,
    LEAKY,
    SAME_POT,
    append_settings,
    read_all_files,
    read_events,
    run_expecting_error,
    run_review,
    run_successfully,
)

IMAGE = "img/2.png"  # a cat
KEEP, REMOVE, UNSURE, ESCALATE = (
    [f"--{choice}", IMAGE] for choice in ("keep", "remove", "unsure", "escalate")
)
AS_DOG, AS_FOX = ["--relabel", IMAGE, "dog"], ["--relabel", IMAGE, "fox", "--new-class"]


def get_outcome():
    state = pytest_datacourt.review_state(LABELS)
    statuses = [history.status for history in state.dockets.values()]
    return statuses, set(state.amendments.removed), state.amendments.relabelled


def count_unresolved_cases():
    return pytest_datacourt.audit(LABELS).metrics["unresolved_high_priority_cases"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("ana", KEEP)], (["decided"], set(), {})),
        ([("ana", UNSURE)], (["open"], set(), {})),
        ([("ana", ESCALATE)], (["disputed"], set(), {})),
        ([("ana", REMOVE), ("bob", REMOVE)], (["decided"], {2}, {})),
        ([("ana", AS_DOG), ("bob", UNSURE)], (["decided"], set(), {2: "dog"})),
        ([("ana", REMOVE), ("bob", KEEP)], (["disputed"], set(), {})),
        ([("ana", AS_DOG), ("bob", AS_FOX)], (["disputed"], set(), {})),
        ([("ana", REMOVE), ("bob", ESCALATE)], (["disputed"], set(), {})),
        ([("ana", KEEP), ("ana", REMOVE)], (["decided"], {2}, {})),
        ([("ana", REMOVE), ("ana", ["--undo"])], ([], set(), {})),
        ([("ana", REMOVE), ("ana", KEEP), ("ana", ["--undo"])], (["decided"], {2}, {})),
        ([("ana", KEEP), ("bob", REMOVE), ("ana", ["--undo"])], (["decided"], {2}, {})),
        (
            [("ana", REMOVE), ("bob", KEEP), ("cy", [*AS_DOG, "--adjudicate"])],
            (["resolved"], set(), {2: "dog"}),
        ),
        ([("cy", [*KEEP, "--adjudicate"]), ("ana", REMOVE)], (["resolved"], set(), {})),
        ([("cy", [*KEEP, "--adjudicate"]), ("di", [*REMOVE, "--adjudicate"])], (["resolved"], {2}, {})),
        (
            [("ana", ESCALATE), ("cy", [*REMOVE, "--adjudicate"]), ("cy", ["--undo"])],
            (["disputed"], set(), {}),
        ),
    ],
)
def test_decision_sequences_yield_the_expected_status_and_edits(photos, steps, expected):
    for reviewer, arguments in steps:
        run_review(*arguments, by=reviewer)
    assert get_outcome() == expected
    assert len(read_events()) == len(steps)


def test_a_decision_can_be_undone_by_its_hash_only_once(photos):
    entry = run_review(*REMOVE, by="bob").split("[")[-1].strip("]\n")
    assert "ana has no decision to undo" in run_expecting_error("review", "--undo")
    assert "bob  decision  img/2.png: remove" in run_review("--undo", entry, "--note", "a slip")
    assert "that was not undone" in run_expecting_error("review", "--undo", entry)
    assert (get_outcome()[0], read_events()[-1].note) == ([], "a slip")


def test_a_decision_survives_a_rename_but_not_a_content_change(photos):
    run_review(*REMOVE)
    Path(IMAGE).rename("img/renamed.png")
    write_csv(Path(LABELS), [photos[2] | {"path": "img/renamed.png"}, *photos[3:], *photos[:2]])
    assert get_outcome() == (["decided"], {0}, {})
    draw_photo(99).save("img/renamed.png")
    assert get_outcome() == ([], set(), {})
    assert "changed since or not in this manifest: 1 image" in run_review("--status")


@pytest.mark.parametrize(
    ("arguments", "removed"),
    [(["img/copy.png"], {12}), (["img/0.png"], {0}), (["img/0.png", "--all-copies"], {0, 12})],
)
def test_removing_one_of_two_identical_files_retains_the_other(photos, arguments, removed):
    run_review("--remove", *arguments)
    assert get_outcome()[1] == removed


def test_the_retained_file_is_identified_after_both_are_renamed(photos):
    rows = add_copy(photos, 2, "img/leak.png")
    write_csv(Path(LABELS), rows)
    run_review(*REMOVE)
    for row, name in ((2, "img/a.png"), (13, "img/z.png")):
        Path(rows[row]["path"]).rename(name)
        rows[row] = rows[row] | {"path": name}
    write_csv(Path(LABELS), rows)
    assert get_outcome()[1] == {2}


def test_remove_applies_to_all_box_rows_of_a_file(photos):
    boxes = [{"xmin": x, "ymin": 0, "xmax": x + 20, "ymax": 20} for x in (0, 40)]
    write_csv(Path(LABELS), [row | box for row in photos[:4] for box in boxes])
    run_review(*REMOVE)
    assert get_outcome()[1] == {4, 5}
    assert "one class for each image" in run_expecting_error("review", LABELS, *AS_DOG)


def test_a_decision_updates_counts_debt_and_preflight_without_decoding(photos):
    write_csv(Path(LABELS), add_copy(photos, 1, "img/duplicate.png", split="train"))

    def get_gate_state():
        audit = pytest_datacourt.audit(LABELS)
        assert audit.inventory.decoded_count == 0 or not read_events()
        return (
            audit.metrics["unresolved_high_priority_cases"],
            audit.debt.dimensions["review"].level,
            audit.preflight.status,
        )

    assert get_gate_state() == (2, "CRITICAL", "BLOCKED")
    run_review("--keep", "img/copy.png", "--remove", "img/duplicate.png")
    assert get_gate_state() == (0, "LOW", "READY_WITH_WARNINGS")
    run_review("--undo")
    assert get_gate_state()[0] == 1


def test_a_dispute_counts_as_unresolved_on_an_image_without_findings(photos):
    before = count_unresolved_cases()
    run_review(*ESCALATE)
    assert count_unresolved_cases() == before + 1
    assert IMAGE in run_review("--stack=disputed")


@pytest.mark.parametrize("choice", ["--keep", "--remove"])
def test_no_decision_clears_a_leak(pottery, choice):
    run_review(choice, EXACT, CROPPED, SAME_POT, manifest=LEAKY)
    audit = pytest_datacourt.audit(LEAKY)
    assert (audit.passed, audit.preflight.status, audit.metrics["leakage_eval_samples"]) == (
        False,
        "BLOCKED",
        3,
    )
    assert sum(case.is_unresolved for case in audit.cases if case.leaks) == 3
    advice = "does not clear its leak (3 rows)" if choice == "--keep" else "datacourt export leaky.csv"
    assert advice in run_review(manifest=LEAKY)


def test_kappa_matches_scikit_learn(photos):
    choices = {"ana": "kkkkrrrrkru", "bob": "kkrkrrkrkkk", "cy": "krrk"}
    for reviewer, letters in choices.items():
        names = {"k": "keep", "r": "remove", "u": "unsure"}
        proposals = [Proposal(row, names[letter]) for row, letter in enumerate(letters, 1)]
        pytest_datacourt.decide(LABELS, *proposals, reviewer=reviewer)
    state = pytest_datacourt.review_state(LABELS)
    assert [(*pair.reviewers, pair.comparisons) for pair in state.pairs] == [
        ("ana", "bob", 10),
        ("ana", "cy", 4),
        ("bob", "cy", 4),
    ]
    for pair in state.pairs:
        assert pair.kappa == pytest.approx(
            cohen_kappa_score(*(list(choices[name][: pair.comparisons]) for name in pair.reviewers))
        )
    # 12 of 18 agree, and the chance agreement of each pair is 0.5.
    assert state.pooled.kappa == pytest.approx((12 / 18 - 0.5) / 0.5)
    assert "Agreement: 67% of 18 comparisons, Cohen's kappa 0.33" in run_review("--status")


def test_agreement_is_undefined_without_two_reviewers_or_variation(photos):
    run_review(*KEEP)
    assert "Agreement is not measurable" in run_review("--status")
    run_review(*KEEP, by="bob")
    assert "100% of 1 comparison, Cohen's kappa undefined" in run_review("--status")


def test_an_image_is_found_by_id_row_alias_or_hash_prefix(photos):
    write_csv(Path(LABELS), [row | {"image_id": f"id{index}"} for index, row in enumerate(photos)])
    run_review(*KEEP)
    for name in ("id2", "row-3", read_events()[0].picture[:8].upper()):
        assert run_review("--keep", name).startswith(f"{IMAGE} is decided")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "img/none.png"], "has no image 'img/none.png'"),
        (["--keep", "row-99"], "has no image"),
        (["--keep", "img/5.png"], "cannot be read"),
        (["--relabel", IMAGE, "dgo"], "Did you mean 'dog'?"),
        (["--relabel", IMAGE, "cat"], "already has the label 'cat'"),
        (["--relabel", IMAGE, " "], "requires the new label"),
        (["--relabel", IMAGE, "a|b", "--new-class"], "several classes"),
        ([*UNSURE, "--adjudicate"], "an adjudication is keep, relabel or remove"),
        (["--keep", "img/0.png", "--remove", "img/copy.png"], "with a different decision"),
        ([*KEEP, "--status"], "decisions cannot be combined with"),
        (["--decisions=none.csv"], "none.csv: cannot be read"),
    ],
)
def test_one_invalid_decision_records_none(photos, arguments, message):
    Path("img/5.png").write_text("not an image")
    assert message in run_expecting_error("review", LABELS, "--remove", "img/1.png", *arguments)
    assert read_events() == []


def test_decisions_are_read_from_a_csv_file(photos):
    csv_text = (
        "\ufeffPath;label;Decision;new_label;note\r\nimg/1.png;dog;Remove;;blurred\r\nimg/3.png;dog\r\n"
    )
    Path("sheet.csv").write_bytes(f"{csv_text}img/2.png;cat;relable;dog\r\n".encode())
    assert "sheet.csv:4: unknown decision 'relable'. Did you mean" in run_expecting_error(
        "review", LABELS, "--decisions=sheet.csv"
    )
    Path("sheet.csv").write_bytes(f"{csv_text}img/2.png;cat;relabel;dog\r\n".encode())
    run_review("--decisions=sheet.csv")
    assert get_outcome() == (["decided"] * 2, {1}, {2: "dog"})
    assert read_events()[0].note == "blurred"
    assert "needs the columns path and decision" in run_expecting_error(
        "review", LABELS, "--decisions", LABELS
    )


def test_redact_removes_file_names_from_every_output(pottery):
    run_review("--escalate", SAME_POT, manifest=LEAKY)
    existing_files = read_all_files("datacourt-ledger")
    append_settings("redact: true")
    commands = [
        ["review", LEAKY, "--remove", "row-109", "--relabel", "row-1", "vase"],
        *(["review", LEAKY, option] for option in ("--list", "--json", "--status")),
        ["whatif", LEAKY, "--apply-decisions", "--replay", "row-110"],
        ["whatif", LEAKY, "--apply-decisions", "--json"],
        *(["whatif", LEAKY, option] for option in ("--failures", "--estimate")),
        ["export", LEAKY],
        ["ledger", "record", LEAKY],
        ["ledger", "show"],
        ["ledger", "show", "--json"],
    ]
    outputs = [run_successfully(*command) for command in commands]
    output_files = read_all_files("datacourt-ledger") | read_all_files("leaky.v2.csv.export")
    outputs += [content.decode() for path, content in output_files.items() if path not in existing_files]
    assert [text for text in outputs if "pot-" in text or "find-" in text] == []
    assert "row-109" in Path("leaky.v2.csv.export/removed.csv").read_text()
