"""Parse and validate the coordinate columns: GPS positions and bounding boxes."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.manifest.columns import filter_columns
from pytest_datacourt.manifest.model import AnnotationIssue, AnnotationIssueType, Box, Columns, Position
from pytest_datacourt.manifest.table import RawTable, is_missing_value, parse_number, read_numbers

BOX_COORDINATE_COUNT = 4
BOX_TOLERANCE_PIXELS = 1.0  # how far rounding may move a box outside its image

_ANGLE = re.compile(
    r"(?P<degrees>[^\s°]+?)\s*(?:(?:°|deg)\s*"
    r"(?:(?P<minutes>[\d.,]+)\s*['\u2032]\s*(?:(?P<seconds>[\d.,]+)\s*[\"\u2033])?)?)?\s*"
    r"(?P<hemisphere>[NSEW])?"
)
_POSSIBLE_ANGLE = re.compile(r".{0,20}\d.{0,20}")
_POSSIBLE_BOX = re.compile(r"\s*[\[(]?[-+\d.,; ]+[\])]?\s*")
# These match normalized column names.
_WIDTH_NAME = re.compile(r"(b?box)?w|.*width")
_CENTER_NAME = re.compile(r"(b?box)?(cx|xc)|.*cent(er|re).*")


class ParsedBoxes(Struct, frozen=True):
    by_row: Sequence[Box | None] | None = None
    issues: tuple[AnnotationIssue, ...] = ()
    notes: tuple[str, ...] = ()


def drop_misdetected_columns(raw_table: RawTable, detected: Columns, declared: Columns) -> Columns:
    """Unset each undeclared coordinate role whose column has no number, such as `lat` for laterality."""

    def has_match(column: str | None, pattern: re.Pattern[str]) -> bool:
        return column is not None and any(map(pattern.fullmatch, raw_table.table[column]))

    position_columns = (detected.latitude, detected.longitude)
    if not declared.latitude and not all(has_match(column, _POSSIBLE_ANGLE) for column in position_columns):
        detected = replace(detected, latitude=None, longitude=None)
    if not declared.box and not all(has_match(column, _POSSIBLE_BOX) for column in detected.box):
        detected = replace(detected, box=())
    return detected


def read_positions(raw_table: RawTable, columns: Columns) -> Sequence[Position | None] | None:
    """Return the position of each row in degrees, or None if there are no position columns."""
    if not (columns.latitude and columns.longitude):
        return None
    latitudes = raw_table.parse_column(columns.latitude, partial(_parse_angle, max_degrees=90))
    longitudes = raw_table.parse_column(columns.longitude, partial(_parse_angle, max_degrees=360))
    return [
        None if latitude is None or longitude is None else Position(latitude, longitude)
        for latitude, longitude in zip(latitudes, longitudes, strict=True)
    ]


def _parse_angle(cell: str, max_degrees: int) -> float | None:
    """Convert decimal degrees, or degrees, minutes and seconds, to signed decimal degrees."""
    if is_missing_value(cell):
        return None
    match = _ANGLE.fullmatch(cell)
    if match is None:
        raise ValueError("is not an angle. Write it in degrees, as -33.8568")
    degrees, minutes, seconds = (
        parse_number((match[unit] or "0").replace(",", ".")) or 0.0
        for unit in ("degrees", "minutes", "seconds")
    )
    magnitude = abs(degrees) + minutes / 60 + seconds / 3600
    if magnitude > max_degrees:
        raise ValueError(f"is over {max_degrees} degrees")
    is_negative = degrees < 0 or cell.startswith("-") or match["hemisphere"] in ("S", "W")
    return -magnitude if is_negative else magnitude


def find_box_issue(
    box: Box, image_width: float | None, image_height: float | None, tolerance: float
) -> AnnotationIssueType | None:
    """Return the issue of a `box` that has no area or exceeds its image by more than `tolerance`.

    All arguments have the same unit. An image dimension that is None is not checked.
    """
    if not (box.right > box.left and box.bottom > box.top):
        return AnnotationIssueType.BOX_DEGENERATE
    overshoot = max(
        -box.left,
        -box.top,
        box.right - image_width if image_width else 0,
        box.bottom - image_height if image_height else 0,
    )
    return AnnotationIssueType.BOX_OUTSIDE if overshoot > tolerance else None


def format_box(box: Box) -> str:
    return f"({box.left:g}, {box.top:g}) to ({box.right:g}, {box.bottom:g})"


def build_box_from_corner(left: float, top: float, width: float, height: float) -> Box:
    return Box(left, top, left + width, top + height)


def build_box_from_center(center_x: float, center_y: float, width: float, height: float) -> Box:
    return build_box_from_corner(center_x - width / 2, center_y - height / 2, width, height)


def read_boxes(raw_table: RawTable, columns: Sequence[str]) -> ParsedBoxes:
    """Parse and validate a box for each row, from four `columns` or from one that has four numbers."""
    if not columns:
        return ParsedBoxes()
    notes: tuple[str, ...] = ()
    if len(columns) == 1:
        boxes, note = _read_single_box_column(raw_table, columns[0])
        notes = (note,)
    elif len(columns) == BOX_COORDINATE_COUNT:
        boxes = _read_coordinate_columns(raw_table, columns)
    else:
        raise raw_table.build_error(f"columns.box must name four columns or one, not {len(columns)}")
    return ParsedBoxes(boxes, _find_box_issues(raw_table, boxes, columns), notes)


def _read_single_box_column(raw_table: RawTable, column: str) -> tuple[list[Box | None], str]:
    """Return the boxes, and a note on the convention that was inferred from their values."""
    rows = raw_table.parse_column(column, _parse_coordinates)
    are_corners = all(right > left and bottom > top for left, top, right, bottom in filter(None, rows))
    build_box: Callable[..., Box] = Box if are_corners else build_box_from_corner
    note = f"{column} is read as left, top, {'right, bottom' if are_corners else 'width, height'}."
    return [build_box(*row) if row else None for row in rows], note


def _parse_coordinates(cell: str) -> tuple[float, ...] | None:
    fields = re.findall(r"[^\s,;()\[\]]+", cell)
    if is_missing_value(cell) or not fields:
        return None
    numbers = tuple(number for number in map(parse_number, fields) if number is not None)
    if len(numbers) != BOX_COORDINATE_COUNT:
        raise ValueError("is not four numbers")
    return numbers


def _read_coordinate_columns(raw_table: RawTable, columns: Sequence[str]) -> list[Box | None]:
    """Return the boxes, in the convention that the names of the four `columns` indicate."""
    build_box: Callable[..., Box] = Box
    if _CENTER_NAME.fullmatch(normalize_name(columns[0])):
        build_box = build_box_from_center
    elif _WIDTH_NAME.fullmatch(normalize_name(columns[2])):
        build_box = build_box_from_corner
    rows = zip(*(read_numbers(raw_table, column) for column in columns), strict=True)
    return [None if None in row else build_box(*row) for row in rows]


def _find_box_issues(
    raw_table: RawTable, boxes: Sequence[Box | None], box_columns: Sequence[str]
) -> tuple[AnnotationIssue, ...]:
    other_columns = [column for column in raw_table.table if column not in box_columns]
    unknown_sizes: Sequence[float | None] = [None] * len(boxes)

    def read_sizes(*names: str) -> Sequence[float | None]:
        matches = filter_columns(other_columns, names)
        return read_numbers(raw_table, matches[0]) if matches else unknown_sizes

    widths = read_sizes("width", "image_width", "img_width")
    heights = read_sizes("height", "image_height", "img_height")
    # These columns may give the size of each crop, not of the frame that its box refers to.
    if all(box and box.right - box.left == width for box, width in zip(boxes, widths, strict=True)):
        widths = heights = unknown_sizes
    issues = []
    for row, box in enumerate(boxes):
        if box is None:
            continue
        if kind := find_box_issue(box, widths[row], heights[row], BOX_TOLERANCE_PIXELS):
            issues.append(raw_table.build_annotation_issue(kind, format_box(box), [row]))
    return tuple(issues)
