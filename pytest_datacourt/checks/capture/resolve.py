"""The capture time and position of each row, from the most reliable source that has a plausible value."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_datacourt.checks.capture.model import Captures
from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.core.partitions import NO_CODE, RowIndices, encode_values
from pytest_datacourt.core.text import format_count
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex, ImageInfo
from pytest_datacourt.manifest.model import Manifest, Position
from pytest_datacourt.ml.arrays import Codes, Mask

VERSION = "capture-v1"

Times = NDArray[np.float64]  # seconds since 1970; NaN is unknown

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# The epochs of file systems and camera clocks.
_EPOCHS = np.array(["1904", "1970", "1980", "2000"], "datetime64[s]").astype(float)
# Other cameras reset to January 1 of the year of manufacture.
_FACTORY_YEARS = np.arange("2001", "2020", dtype="datetime64[Y]").astype("datetime64[s]").astype(float)

# The number of frames that one timestamp can plausibly have, with and without an adjacent timestamp.
_MAX_ADJACENT_SECONDS = 10
_MAX_ISOLATED_FRAMES = 5
_MAX_BURST_FRAMES = 30
_MAX_RATIO_TO_ADJACENT_FRAMES = 4

# The literal precedes the lookbehind, so that the regex engine can skip ahead to each "20".
_FILE_NAME_TIMESTAMP = re.compile(
    r"""
    (?P<year>20(?<![0-9a-f]20)\d\d) (?P<dash>[-_.]?) (?P<month>\d\d) (?P=dash) (?P<day>\d\d)
    (?:[-_. T]|[-_ ]at[-_ ]|__|--)?
    (?P<hour>\d\d|\d(?=[-.])) (?P<colon>[-_.:]?) (?P<minute>\d\d) (?P=colon) (?P<second>\d\d)
    (?:\d{3})? (?![0-9a-f]) (?:[-_ \u202f]?(?P<meridiem>[AP]M)(?![A-Za-z]))?
    """,
    re.VERBOSE | re.ASCII,
)
# Messaging apps name an image after the time of sending, which is equal for a whole album.
_MESSENGER_FILE_NAME = re.compile(r"whatsapp|^signal-|^photo_\d{4}-", re.IGNORECASE)
# A small plain number is the elapsed time of a recording, not a date in 1970.
_ELAPSED_SECONDS = re.compile(r"\s*\d{1,5}([.,]\d+)?\s*")
# A GPS receiver writes this position before it has a fix.
_NO_FIX = Position(0.0, 0.0)


class _TimeSource(NamedTuple):
    name: str
    is_inferred: bool
    times: Times


def resolve_captures(manifest: Manifest, inventory: ImageIndex | None) -> Captures:
    """Take each row's time and position from the manifest, else from EXIF, else from its file name."""
    images = _get_row_images(inventory)
    times, coarse_times, time_notes = _resolve_times(manifest, images)
    positions, position_notes = _resolve_positions(manifest, images)
    return Captures(
        times=_convert_to_list(times),
        coarse_times=_convert_to_list(coarse_times),
        positions=positions,
        notes=(*time_notes, *position_notes),
    )


def label_bursts(times: Times, max_interval: float) -> Codes:
    """Label the runs of `times` with no interval above `max_interval` seconds, in time order.

    A row without a time gets NO_CODE.
    """
    order = np.argsort(times)[: np.count_nonzero(~np.isnan(times))]
    burst_by_row = np.full(len(times), NO_CODE, np.intp)
    burst_by_row[order] = np.cumsum(np.diff(times[order], prepend=times[order[:1]]) > max_interval)
    return burst_by_row


def get_file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _get_row_images(inventory: ImageIndex | None) -> list[ImageInfo | None]:
    if inventory is None:
        return []
    return [None if index == NO_IMAGE else inventory.pictures[index] for index in inventory.image_by_row]


def _convert_to_list(times: Times) -> list[float | None] | None:
    """Replace NaN by None. Return None if all `times` are NaN."""
    is_unknown = np.isnan(times)
    if is_unknown.all():
        return None
    values = times.astype(object)
    values[is_unknown] = None
    return list(values)


def _resolve_times(manifest: Manifest, images: Sequence[ImageInfo | None]) -> tuple[Times, Times, list[str]]:
    """Return the `times` and the `coarse_times` of Captures, and notes on their sources."""
    times, coarse_times = np.full((2, len(manifest)), np.nan)
    notes = []
    for source in _iter_time_sources(manifest, images):
        is_candidate = np.isnan(times) & ~np.isnan(source.times)
        is_reset = _detect_clock_resets(source.times)
        if not source.is_inferred:
            is_reset[is_reset] = ~_detect_elapsed_times(manifest, np.flatnonzero(is_reset))
        is_batch = _detect_batch_timestamps(source.times, _encode_frames(manifest)) & ~is_reset
        is_accepted = is_candidate & ~is_reset & ~is_batch
        is_accepted_as_coarse = is_accepted | (np.isnan(coarse_times) & ~is_reset)
        times[is_accepted] = source.times[is_accepted]
        coarse_times[is_accepted_as_coarse] = source.times[is_accepted_as_coarse]

        if source.is_inferred and is_accepted.any():
            rows_text = format_count(int(is_accepted.sum()), "row")
            notes.append(f"Capture times of {rows_text} were inferred from {source.name}.")
        for is_rejected, reason in (
            (is_reset, "come from a reset clock"),
            (is_batch, "repeat one stamp over a batch"),
        ):
            if rejected_count := int(np.count_nonzero(is_candidate & is_rejected)):
                rows_text = format_count(rejected_count, "row")
                notes.append(f"Times in {source.name} link nothing for {rows_text}: they {reason}.")
        if not np.isnan(times).any():
            break
    if manifest.times is None and manifest.columns.time:
        dates = _parse_dates(manifest.table[manifest.columns.time])
        coarse_times = np.where(np.isnan(coarse_times), dates, coarse_times)
    return times, coarse_times, notes


def _iter_time_sources(manifest: Manifest, images: Sequence[ImageInfo | None]) -> Iterator[_TimeSource]:
    """Yield the available sources, the most reliable first."""
    if manifest.times is not None:
        yield _TimeSource("the manifest", False, np.array(manifest.times, float))
    if images:
        exif_times = [image.taken_at if image else None for image in images]
        yield _TimeSource("EXIF", True, np.array(exif_times, float))
    file_name_times = _parse_file_name_times(manifest.paths)
    if file_name_times is not None:
        yield _TimeSource("file names", True, file_name_times)


def _detect_clock_resets(times: Times) -> Mask:
    """Return a mask of the `times` that are close to a date that clocks reset to."""
    is_reset = np.zeros(len(times), bool)
    for epoch in _EPOCHS:
        is_reset |= np.abs(times - epoch) < _DAY  # a time zone can shift the epoch in either direction
    for year_start in _FACTORY_YEARS:
        is_reset |= (times >= year_start) & (times < year_start + _HOUR)
    return is_reset


def _detect_elapsed_times(manifest: Manifest, rows: RowIndices) -> Mask:
    """Return a mask over `rows`: the time cell holds the elapsed seconds of a recording."""
    cells = manifest.table.get(manifest.columns.time or "")
    if not cells:
        return np.zeros(len(rows), bool)
    return np.array([_ELAPSED_SECONDS.fullmatch(cells[row]) is not None for row in rows], bool)


def _detect_batch_timestamps(times: Times, frame_by_row: Codes) -> Mask:
    """Return a mask of the `times` that more frames share than a camera could have captured at once.

    Rows with one code in `frame_by_row` count once, because the crops of a frame share its time.
    """
    is_batch = np.zeros(len(times), bool)
    rows = np.flatnonzero(~np.isnan(times))
    if not rows.size:
        return is_batch
    timestamps, timestamp_codes = np.unique(times[rows], return_inverse=True)
    timestamp_frame_keys = timestamp_codes * (frame_by_row.max() + 1) + frame_by_row[rows]
    _, first_indices = np.unique(timestamp_frame_keys, return_index=True)
    frame_counts = np.bincount(timestamp_codes[first_indices])

    is_adjacent = np.diff(timestamps) <= _MAX_ADJACENT_SECONDS
    previous_counts = np.append(0, np.where(is_adjacent, frame_counts[:-1], 0))
    next_counts = np.append(np.where(is_adjacent, frame_counts[1:], 0), 0)
    adjacent_counts = np.maximum(previous_counts, next_counts)
    # An isolated timestamp is implausible if it is rounded to a minute, or if half of all frames have it.
    is_implausible = (timestamps % _MINUTE == 0) | (2 * frame_counts >= frame_counts.sum())
    max_counts = np.where(
        adjacent_counts > 0,
        np.maximum(_MAX_BURST_FRAMES, _MAX_RATIO_TO_ADJACENT_FRAMES * adjacent_counts),
        np.where(is_implausible, 1, _MAX_ISOLATED_FRAMES),
    )
    is_batch[rows] = (frame_counts > max_counts)[timestamp_codes]
    return is_batch


def _encode_frames(manifest: Manifest) -> Codes:
    """Return a code for each row's source frame. A row without a frame id gets a code of its own."""
    rows = np.arange(len(manifest))
    if manifest.columns.frame is None:
        return rows
    codes, frame_ids = encode_values(manifest.table[manifest.columns.frame])
    return np.where(codes == NO_CODE, len(frame_ids) + rows, codes)


def _parse_dates(cells: Sequence[str]) -> Times:
    """Return midnight of each ISO date, or NaN. A date relates no rows, but it orders them."""
    time_by_cell = {}
    for cell in get_distinct_values(cells):
        with suppress(ValueError):
            time_by_cell[cell] = datetime.fromisoformat(cell.strip()).replace(tzinfo=UTC).timestamp()
    return np.array(list(map(time_by_cell.get, cells)), float)


def _parse_file_name_times(paths: Sequence[str]) -> Times | None:
    """Return the time in each file name, or NaN. Return None if no path has a timestamp."""
    if not _FILE_NAME_TIMESTAMP.search("\n".join(paths)):
        return None
    dates, times_of_day = np.array([_parse_timestamp(path) for path in paths]).T
    # 20240131_000001 is a date and a counter. A counter either reaches an invalid time or stays below 60.
    dates_with_invalid_time = dates[np.isnan(times_of_day)]
    dates_past_first_minute = dates[times_of_day >= _MINUTE]
    is_time = np.isin(dates, dates_past_first_minute) & ~np.isin(dates, dates_with_invalid_time)
    return np.where(is_time, dates + times_of_day, np.nan)


def _parse_timestamp(path: str) -> tuple[float, float]:
    """Return midnight of the date in the file name, and the seconds since then. An invalid part is NaN."""
    name = get_file_name(path)
    match = _FILE_NAME_TIMESTAMP.search(name)
    if not match or _MESSENGER_FILE_NAME.search(name):
        return np.nan, np.nan
    year, month, day, hour, minute, second = map(
        int, match.group("year", "month", "day", "hour", "minute", "second")
    )
    try:
        midnight = datetime(year, month, day, tzinfo=UTC).timestamp()
    except ValueError:
        return np.nan, np.nan
    if hour > 23 or minute > 59 or second > 59:
        return midnight, np.nan
    if match["meridiem"]:
        hour = hour % 12 + (12 if match["meridiem"] == "PM" else 0)
    return midnight, hour * _HOUR + minute * _MINUTE + second


def _resolve_positions(
    manifest: Manifest, images: Sequence[ImageInfo | None]
) -> tuple[list[Position | None] | None, list[str]]:
    """Return the `positions` of Captures, and notes on their sources."""
    if manifest.positions is None and not images:
        return None, []
    no_positions = [None] * len(manifest)
    exif_positions = [image.position if image else None for image in images]
    positions: list[Position | None] = []
    inferred_count = no_fix_count = 0
    for manifest_position, exif_position in zip(
        manifest.positions or no_positions, exif_positions or no_positions, strict=True
    ):
        if manifest_position and manifest_position != _NO_FIX:
            positions.append(manifest_position)
        elif exif_position and exif_position != _NO_FIX:
            positions.append(exif_position)
            inferred_count += 1
        else:
            positions.append(None)
            if manifest_position or exif_position:
                no_fix_count += 1
    notes = []
    if inferred_count:
        notes.append(f"Positions of {format_count(inferred_count, 'row')} were inferred from EXIF.")
    if no_fix_count:
        notes.append(
            f"The position 0, 0 links nothing for {format_count(no_fix_count, 'row')}: it means no fix."
        )
    return positions if any(positions) else None, notes
