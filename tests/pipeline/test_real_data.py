"""Known results on public datasets, as they are published."""

from pathlib import Path

from pytest_datacourt import audit
from tests.datasets import write_csv
from tests.helpers import run_command, write_contract
from tests.pipeline.helpers import run_audit, write_settings


def test_roboflow_bursts_leak_once_the_gap_is_declared(real_data):
    def select_rows_by_route(route, leaks):
        return {leak.rows[0] for leak in leaks if any(match.route == route for match in leak.ties)}

    def select_rows_near_train(gaps):
        return {gap.rows[0] for gap in gaps if gap.reference_partition == "train" and gap.distance <= 10}

    result = audit(real_data / "roboflow_eggs", profile="leakage")
    manifest, times = result.manifest, result.captures.times
    assert result.census.split_sizes == {"train": 429, "validation": 165, "test": 68}
    assert len(set(manifest.labels)) == 4
    assert (
        sum(split != "train" and time is not None for split, time in zip(manifest.splits, times, strict=True))
        == 224
    )

    close_rows = select_rows_near_train(result.spacing.seconds)
    leaking_rows = {leak.rows[0] for leak in result.leakage.leaks}
    assert (len(close_rows), select_rows_by_route("time", result.leakage.leaks)) == (106, set())
    assert close_rows - leaking_rows <= select_rows_by_route("burst", result.suspects.rows)

    write_settings(holdout={"gap_seconds": 10})
    assert close_rows <= select_rows_by_route(
        "time", audit(real_data / "roboflow_eggs", profile="leakage").leakage.leaks
    )


def test_every_format_is_read_and_exif_orientations_are_near_duplicates(real_data):
    paths = [path for path in (real_data / "formats").glob("*/*") if not path.name.startswith("LICENSE")]
    report = run_audit(write_csv(Path("labels.csv"), [{"path": path} for path in paths])).report
    assert (report["manifest"]["rows"], report["unreadable"]) == (197, [])
    landscapes = {str(path) for path in paths if path.name.startswith("Landscape_")}
    (family,) = (
        candidate for candidate in report["families"] if landscapes.intersection(candidate["members"])
    )
    assert (len(landscapes), set(family["members"])) == (9, landscapes)
    assert {link["closeness"] for link in family["lineage"]} == {"near"}


def test_trashnet_has_two_leaks_with_conflicting_labels(real_data):
    result = run_command("audit", real_data / "trashnet" / "manifest.csv", "--report=report")
    assert result.status == 1
    for text in (result.out, Path("report/junit.xml").read_text(encoding="utf-8")):
        assert "preflight BLOCKED" in text
        for name in ("plastic152", "plastic332"):
            line = next(line for line in text.splitlines() if f"{name}.jpg is an exact copy" in line)
            assert "labels conflict (plastic, glass)" in line


def test_dermamnist_has_its_published_leak(real_data):
    write_contract(
        'metric: groups_across_splits, splits: [train, test], op: "==", value: 0',
        'metric: leakage_eval_samples, splits: [train, test], op: "==", value: 0',
    )
    result = audit(real_data / "dermamnist" / "manifest.csv", profile="manifest")
    assert result.metrics["groups_across_splits"] == 1006
    assert (result.leakage.leaked, result.leakage.evaluated) == (1121, 3008)
    assert [outcome.value for outcome in result.outcomes] == [641, 693]
