"""Manifests with unreadable rows, few rows or nothing to check."""

import csv
from pathlib import Path

import pytest

from pytest_datacourt import NotAssessed, audit
from tests.datasets import write_csv
from tests.manifest.helpers import write_files
from tests.pipeline.helpers import (
    build_rows,
    encode_jpeg,
    encode_photos,
    run_audit,
    summarize_findings,
    write_dataset,
    write_rules,
)

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 4321\n"


def test_unreadable_rows_are_reported_and_other_rows_are_audited():
    unreadable_files = {"cut.jpg": encode_jpeg(9)[:2000], "empty.jpg": b"", "gone.jpg": None}
    write_dataset(unreadable_files | encode_photos(5), {"5.jpg": encode_jpeg(5), "copy.jpg": encode_jpeg(0)})
    status, text, report = run_audit()
    assert (status, report["metrics"]["unreadable_fraction"]) == (1, 0.3)
    expected = [
        (2, "cut.jpg", "truncated file"),
        (3, "empty.jpg", "empty file"),
        (4, "gone.jpg", "file not found"),
    ]
    assert [(entry["line"], entry["path"], entry["reason"]) for entry in report["unreadable"]] == expected
    for line, path, reason in expected:
        assert any(
            f"labels.csv:{line} {path}" in output_line and reason in output_line
            for output_line in text.splitlines()
        )
    assert [leak["path"] for leak in report["leaks"]] == ["copy.jpg"]


@pytest.mark.parametrize("only_leaks", [False, True])
@pytest.mark.parametrize(("cause", "hint"), [("pointers", "git lfs pull"), ("root", "set `image_root`")])
def test_dataset_without_readable_images_fails_with_a_hint(cause, hint, only_leaks):
    names = list(encode_photos(6))
    if cause == "pointers":
        write_files(Path(), {name: LFS_POINTER.format(index) for index, name in enumerate(names)})
    else:
        write_files(Path("elsewhere"), encode_photos(6))
    write_csv(Path("labels.csv"), build_rows(names[:4], names[4:]))
    if only_leaks:
        write_rules(("leakage_eval_samples", "==", 0))
    status, text, report = run_audit()
    assert (status, report["metrics"]["leakage_eval_samples"]) == (1, None)
    assert hint in text


@pytest.mark.parametrize(
    ("train", "test", "leaks", "families"),
    [([0], [], None, 0), ([0], [1], 0, 0), ([0], [0], 1, 1), ([0, 1, 1], [0, 2], 1, 2)],
)
def test_tiny_dataset_has_exact_counts_and_no_statistics(train, test, leaks, families):
    files = (
        {f"{split}{index}.jpg": encode_jpeg(seed) for index, seed in enumerate(seeds)}
        for split, seeds in enumerate([train, test])
    )
    statistics = ("baseline_balanced_accuracy", "shortcut_max_cramers_v", "label_review_samples")
    write_rules(*((metric, "<=", 1) for metric in statistics))
    result = audit(write_dataset(*files))
    assert (result.metrics["leakage_eval_samples"], result.metrics["duplicate_families"]) == (leaks, families)
    assert not [
        stage_result for stage_result in result.not_assessed().values() if stage_result.cause == "failure"
    ]
    for outcome in result.outcomes:
        assert (outcome.fails, outcome.value.cause) == (True, "data")


def test_singleton_class_is_not_assessed_and_test_only_class_blocks():
    labels = ["a"] * 40 + ["b"] * 40 + ["single", "unseen", "unseen"]
    rows = [
        {
            "path": f"{index}.jpg",
            "label": label,
            "split": "test" if index % 5 == 4 or label == "unseen" else "train",
        }
        for index, label in enumerate(labels)
    ]
    write_files(Path(), encode_photos(len(rows)))
    status, text, report = run_audit(write_csv(Path("labels.csv"), rows), profile="fast")
    assert (status, report["preflight"]["status"]) == (1, "BLOCKED")
    assert ["unseen" in blocker for blocker in report["preflight"]["blockers"]] == [True]
    assert any("single" in line and "not assessed" in line for line in text.splitlines())


def test_paths_are_relative_to_the_manifest_in_any_working_directory(project, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(project))
    write_dataset(encode_photos(4), {"copy.jpg": encode_jpeg(0), "4.jpg": encode_jpeg(4)}, project / "d")
    write_files(project / "other", dict.fromkeys(encode_photos(4), "not an image"))
    expected = summarize_findings(run_audit("~/d/labels.csv").report)
    monkeypatch.chdir(project / "other")
    assert summarize_findings(run_audit("~/d/labels.csv").report) == expected
    assert (list(expected["leaks"]), expected["unreadable"]) == (["copy.jpg"], {})


def test_equivalent_paths_are_duplicate_ids_and_leak():
    write_dataset({"img/a.jpg": encode_jpeg(0), "img/b.jpg": encode_jpeg(1)}, {"./img/a.jpg": None})
    for profile in ("manifest", "leakage"):
        metrics = run_audit(profile=profile).report["metrics"]
        assert (metrics["duplicate_image_ids"], metrics["leakage_eval_samples"]) == (1, 1)
    assert run_audit("img").report["manifest"]["rows"] == 2


def test_counts_are_consistent_with_cold_and_warm_cache():
    copies = {f"copy{index}.jpg": encode_jpeg(0) for index in range(4)}
    write_dataset(encode_photos(7) | {"bad.jpg": b"text"}, copies)
    for decoded in (8, 0):
        report = run_audit().report
        assert ([len(family["members"]) for family in report["families"]], report["images_decoded"]) == (
            [5],
            decoded,
        )
        assert sum(report["stages"]["census"]["split_sizes"].values()) == report["metrics"]["samples"] == 12
        assert len(list(csv.DictReader(Path("report/samples.csv").read_text().splitlines()))) == 12
        fractions = {
            name: value for name, value in report["metrics"].items() if name.endswith(("_rate", "_fraction"))
        }
        assert (fractions["duplicate_rate"], fractions["unreadable_fraction"]) == pytest.approx(
            (4 / 12, 1 / 12)
        )
        assert max(filter(None, fractions.values())) <= 1


def test_header_only_manifest_is_an_error():
    Path("labels.csv").write_text("path,label,split\n")
    status, text, report = run_audit()
    assert (status, report["passed"]) == (2, False)
    assert "nothing was checked" in text


def test_rule_on_an_empty_split_is_not_measurable():
    write_dataset(encode_photos(2), encode_photos(2, first_seed=2))
    rule = "{metric: leakage_eval_samples, op: '==', value: 0, splits: [validation]}"
    write_files(Path(), {"contracts/own.yaml": f"datacourt: 1\nname: own\nrules: [{rule}]\n"})
    status, text, _ = run_audit()
    assert status == 1
    assert "nothing was checked" in text


def test_image_rule_is_never_met_in_the_manifest_profile():
    rows = [row | {"object_id": row["path"]} for row in build_rows("abcd", "ef")]
    write_csv(Path("labels.csv"), rows)
    status, text, report = run_audit(profile="manifest")
    statuses = {rule["metric"]: rule["status"] for rule in report["rules"]}
    assert (status, statuses["leakage_eval_samples"], statuses["unreadable_fraction"]) == (
        0,
        "met",
        "left out",
    )
    assert "partial" in text

    write_rules(("unreadable_fraction", "==", 0))
    result = audit("labels.csv", profile="manifest")
    assert not result.passed
    assert isinstance(result.outcomes[0].value, NotAssessed)


def test_frames_close_in_time_and_location_leak_despite_distinct_group_ids():
    rows = build_rows(encode_photos(6), encode_photos(2, first_seed=6))
    for index, row in enumerate(rows):
        # Row 6 is 2 s and 3 m from the last training frame.
        step, second, latitude_offset = (5, 2, 0.000027) if index == 6 else (index, 0, 0)
        row |= {"object_id": f"o{index}", "taken_at": f"2024-05-06 10:{step * 5:02}:{second:02}"}
        row |= {"latitude": f"{48 + step / 100 + latitude_offset:.6f}", "longitude": "11.5"}
    write_files(Path(), encode_photos(8))
    write_csv(Path("labels.csv"), rows)
    assert [(entry["path"], entry["with"]) for entry in run_audit().report["suspects"]] == [
        ("6.jpg", ["5.jpg"])
    ]

    write_rules(("min_gap_seconds", ">", 10), ("min_gap_metres", ">", 20))
    status, text, report = run_audit()
    assert (status, summarize_findings(report)["leaks"]) == (1, {"6.jpg": (["time", "place"], ["5.jpg"])})
    assert [
        {"o5", "o6"} == set(case["ids"])
        for entry in report["stages"]["groups"]["findings"]
        for case in entry["cases"]
    ] == [True]
    assert "object_id" in text
