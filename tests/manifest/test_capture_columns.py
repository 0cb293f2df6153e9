"""Parsing of the time, position and bounding box columns."""

from datetime import UTC, datetime

import pytest

from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.model import AnnotationIssueType, Box, Position
from tests.manifest.helpers import read_column, read_manifest_text

EXPECTED_TIME = datetime(2024, 1, 31, 14, 5, 9, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "timestamp",
    [
        "2024-01-31T14:05:09Z",
        "2024-01-31 15:05:09+01:00",
        "2024:01:31 14:05:09",
        "2024/1/31 14:05:09",
        "31/01/2024 14:05:09",
        "31.01.24 14:05:09",
        "1/31/2024 2:05:09 PM",
        "Jan 31, 2024 14:05:09 UTC",
        "20240131_140509",
        "20240131140509",
        "2024-01-31 14.05.09",
        "1706709909",
        "1706709909000",
        "45322.58690972222",
    ],
)
def test_timestamp_formats_parse_to_the_same_unix_time(tmp_path, timestamp):
    assert list(read_column(tmp_path, "timestamp", [timestamp, "n/a"]).times) == [EXPECTED_TIME, None]


def test_date_column_is_combined_with_time_of_day_column(tmp_path):
    assert list(read_column(tmp_path, "date\ttime", ["31/01/2024\t14:05:09"]).times) == [EXPECTED_TIME]


def test_ambiguous_date_order_raises_only_if_it_changes_intervals(tmp_path):
    first, second = read_column(tmp_path, "time", ["01/02/2024 10:00", "01/02/2024 10:01"]).times
    assert second - first == 60
    cells = ["01/02/2024 10:00", "02/02/2024 10:00"]
    with pytest.raises(InputError, match=r":2: .*date_order"):
        read_column(tmp_path, "time", cells)
    first, second = read_column(tmp_path, "time", cells, date_order="day-first").times
    assert second - first == 86_400


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31"],
        ["01/02/2024", "02/03/2024"],
        ["20240131"],
        ["2024-01-31 00:00:00"],
        ["night"],
        ["3", "4"],
    ],
)
def test_column_without_time_of_day_gives_no_times(tmp_path, cells):
    manifest = read_column(tmp_path, "time", cells)
    assert manifest.times is None
    assert "links no rows" in manifest.notes[0]


def test_plain_numbers_are_seconds_in_a_declared_column(tmp_path):
    assert list(read_column(tmp_path, "t", ["0", "1,5"], columns={"time": "t"}).times) == [0, 1.5]


@pytest.mark.parametrize("invalid_time", ["soon", "2024-13-01 10:00:00", "01/31/2024 10:00"])
def test_invalid_time_raises_with_its_line(tmp_path, invalid_time):
    with pytest.raises(InputError, match=r":3: .*not a date"):
        read_column(tmp_path, "time", ["31/01/2024 10:00", invalid_time])


def test_positions_parse_from_decimal_and_sexagesimal_degrees(tmp_path):
    cells = ["48,125\t-11.5", "33°30'0\"S\t1.25 W", "\t3"]
    expected = [Position(48.125, -11.5), Position(-33.5, -1.25), None]
    assert list(read_column(tmp_path, "Lat\tLng", cells).positions) == expected
    assert read_column(tmp_path, "lat\tlong", ["left\tyes"]).positions is None
    with pytest.raises(InputError, match="over 90 degrees"):
        read_column(tmp_path, "lat\tlon", ["151\t33"])


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("xmin ymin xmax ymax", "30 20 40 60"),
        ("x y w h", "30 20 10 40"),
        ("bbox_x bbox_y bbox_width bbox_height", "30 20 10 40"),
        ("x_center y_center width height", "35 40 10 40"),
        ("bbox", "[30,20,10,40]"),
        ("bbox", "30,20,40,60"),
    ],
)
def test_box_conventions_parse_to_the_same_box(tmp_path, header, cell):
    manifest = read_column(tmp_path, header.replace(" ", "\t"), [cell.replace(" ", "\t")])
    assert list(manifest.boxes) == [Box(30, 20, 40, 60)]


def test_degenerate_and_out_of_bounds_boxes_are_annotation_issues(tmp_path):
    cells = ["0\t0\t50\t9\t50", "5\t0\t5\t9\t50", "0\t0\t60\t9\t50"]
    issues = read_column(tmp_path, "x1\ty1\tx2\ty2\twidth", cells).annotation_issues
    assert [(issue.kind, issue.line) for issue in issues] == [
        (AnnotationIssueType.BOX_DEGENERATE, 3),
        (AnnotationIssueType.BOX_OUTSIDE, 4),
    ]


@pytest.mark.parametrize(("left_cell", "expected_right"), [("0,5", 1300), ("0.5", 1.3)])
def test_decimal_mark_is_inferred_from_other_columns(tmp_path, left_cell, expected_right):
    assert (
        read_manifest_text(tmp_path, f"path;x1;y1;x2;y2\na;{left_cell};0;1.300;9\n").boxes[0].right
        == expected_right
    )
