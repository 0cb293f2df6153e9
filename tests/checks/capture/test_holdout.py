"""Holdout columns checked against capture bursts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.checks.capture.holdout import audit_holdout
from pytest_datacourt.checks.capture.resolve import resolve_captures
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.findings import Cause
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv


@pytest.fixture(scope="module")
def check_holdout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("holdout")

    def read_and_audit(rows, columns=("site",)):
        manifest = read_manifest(write_csv(directory / "labels.csv", rows), ManifestSettings())
        return audit_holdout(manifest, resolve_captures(manifest, None), columns, Settings())

    return read_and_audit


def create_rows(sites, seconds=None):
    return [
        {"path": f"{index}.jpg", "site": site.strip(), "split": "train" if site == "A" else "test"}
        | {"time": f"2024-05-14 12:03:{1 + second:02}"}
        for index, (site, second) in enumerate(zip(sites, seconds or range(len(sites)), strict=True))
    ]


def test_interleaved_values_are_reported_with_their_intervals(check_holdout):
    (finding,) = check_holdout(create_rows("ABAABC")).interleavings
    table = [(entry.value, entry.rows, entry.last - finding.start, entry.splits) for entry in finding.table]
    assert table == [("A", 3, 3, ("train",)), ("B", 2, 4, ("test",))]
    assert (finding.column, finding.rows, finding.end - finding.start) == ("site", (0, 1, 2, 3, 4), 4)


@pytest.mark.parametrize(
    ("sites", "seconds", "burst_count"),
    [("AAABBB", None, 1), ("ABAB", [0, 1, 1, 2], 1), ("ABA", [0, 20, 40], 0), ("A A", None, 1)],
    ids=["consecutive", "consecutive-within-a-second", "separate-visits", "blank"],
)
def test_disjoint_intervals_do_not_interleave(check_holdout, sites, seconds, burst_count):
    holdout = check_holdout(create_rows(sites, seconds))
    assert (holdout.interleavings, len(holdout.bursts)) == ((), burst_count)


@pytest.mark.parametrize(("degrees_apart", "expected_count"), [(1, 0), (0.0001, 1)])
def test_simultaneous_values_interleave_only_at_nearby_positions(
    check_holdout, degrees_apart, expected_count
):
    rows = [row | {"lat": 50 + degrees_apart * (row["site"] == "B"), "lon": 8} for row in create_rows("ABAB")]
    assert len(check_holdout(rows).interleavings) == expected_count


def test_an_undeclared_site_column_is_reported_separately(check_holdout):
    holdout = check_holdout(create_rows("ABAB"), columns=())
    assert (holdout.interleavings, [finding.column for finding in holdout.undeclared]) == ((), ["site"])


def test_a_holdout_without_times_or_values_is_not_assessed(check_holdout):
    assert check_holdout(create_rows("ABAB", [0] * 4)).cause is Cause.DATA
    assert check_holdout(create_rows("   ")).cause is Cause.DATA
    assert check_holdout(create_rows("ABAB", [0] * 4), columns=()).cause is Cause.KIND
    with pytest.raises(DatacourtError, match="Did you mean 'site'"):
        check_holdout(create_rows("AB"), columns=("sight",))


@given(st.text("ABCD", min_size=2, max_size=12), st.randoms())
def test_a_burst_interleaves_exactly_when_a_value_recurs(check_holdout, sites, random):
    rows = create_rows(sites)
    has_recurring_value = any(set(sites[sites.index(site) : sites.rindex(site)]) - {site} for site in sites)
    assert bool(check_holdout(random.sample(rows, len(rows))).interleavings) == has_recurring_value
