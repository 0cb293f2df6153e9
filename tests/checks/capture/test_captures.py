"""Resolving capture times and positions from the manifest, EXIF and file names."""

from datetime import UTC, datetime, timedelta

import pytest

from pytest_datacourt.checks.capture.resolve import resolve_captures
from pytest_datacourt.images.model import NO_IMAGE, ImageIndex, ImageInfo
from pytest_datacourt.manifest.model import Columns, ManifestSettings, Position
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv

NOON = datetime(2024, 1, 31, 12, 3, 27, tzinfo=UTC)


@pytest.fixture
def resolve_rows(tmp_path):
    def read_and_resolve(rows, inventory=None, **settings):
        manifest = read_manifest(write_csv(tmp_path / "labels.csv", rows), ManifestSettings(**settings))
        return resolve_captures(manifest, inventory)

    return read_and_resolve


def create_timed_rows(offsets, start=NOON):
    return [
        {"path": f"{index}.jpg", "time": start + timedelta(seconds=offset)}
        for index, offset in enumerate(offsets)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "IMG_20240131_120327.jpg",
        "IMG20240131120327.jpg",
        "a/DJI_20240131120327_0001_D.JPG",
        "PXL_20240131_120327123.MP.jpg",
        "Screenshot_2024-01-31-12-03-27-456_app.png",
        "Screenshot 2024-01-31 at 12.03.27\u202fPM.png",
        "2024-01-31 12.03.27.jpg",
        "20240131_120327_jpg.rf.2b105e0abdd2c81b5dc0aec30400b0da.jpg",
        "Screenshot-2024-01-31-at-12-03-27-PM_png.rf.2b105e0abdd2c81b5dc0aec30400b0da.jpg",
    ],
)
def test_a_timestamp_in_a_file_name_is_parsed_and_noted(resolve_rows, name):
    captures = resolve_rows([{"path": name}, {"path": "plain.jpg"}])
    assert captures.times == [NOON.timestamp(), None]
    assert captures.notes == ("Capture times of 1 row were inferred from file names.",)


@pytest.mark.parametrize(
    "names",
    [
        ["IMG_0001.jpg", "2024_000123.jpg", "IMG_20241331_120327.jpg"],
        ["ab20240131120327cd.jpg", "920240131120327.jpg"],
        ["20240131_120327/frame1.jpg"],
        ["WhatsApp Image 2024-01-31 at 12.03.27.jpeg"],
        [f"20240131_{index:06}.jpg" for index in range(1, 20)],
        [f"20240131_{index:06}.jpg" for index in range(140, 170)],
    ],
    ids=["no-timestamp", "hash", "directory", "messenger", "short-counter", "long-counter"],
)
def test_counters_hashes_and_messenger_names_are_not_timestamps(resolve_rows, names):
    assert resolve_rows([{"path": name} for name in names]).times is None


def test_every_row_uses_its_first_plausible_source(resolve_rows):
    def create_image(taken_at, position):
        return ImageInfo(
            sha256="", width=1, height=1, format="", file_size=1, taken_at=taken_at, position=position
        )

    rows = [
        {"path": f"IMG_20240131_12032{7 + index}.jpg", "time": "", "lat": 0, "lon": 0} for index in range(3)
    ]
    rows[0] |= {"time": NOON + timedelta(hours=1), "lat": 1, "lon": 2}
    exif_time, position = NOON.timestamp() + 7200, Position(3, 4)
    images = (
        create_image(exif_time + 5, position),
        create_image(exif_time, position),
        create_image(4.0, Position(0, 0)),
    )
    inventory = ImageIndex(pictures=images, image_by_row=(0, 1, 2, NO_IMAGE), unreadable=(), decoded_count=3)
    captures = resolve_rows([*rows, rows[1] | {"path": "gone.jpg"}], inventory)
    assert captures.times == [NOON.timestamp() + 3600, exif_time, NOON.timestamp() + 2, None]
    assert captures.positions == [Position(1, 2), position, None, None]


@pytest.mark.parametrize("year", [1970, 1980, 2000, 2012])
def test_times_from_a_reset_clock_are_rejected(resolve_rows, year):
    captures = resolve_rows(create_timed_rows([5, 7, 300], datetime(year, 1, 1)))
    assert captures.times is None
    assert "reset clock" in captures.notes[0]


def test_elapsed_seconds_are_not_taken_for_a_reset_clock(resolve_rows):
    rows = [{"path": f"{index}.jpg", "second": index * 1.5} for index in range(3)]
    assert resolve_rows(rows, columns=Columns(time="second")).times == [0, 1.5, 3]


@pytest.mark.parametrize(
    ("offsets", "expected_count"),
    [
        ([0] * 3, 0),
        ([0] * 12 + list(range(100, 2000, 100)), 19),
        ([33, 33, 500, 600, 700], 3),  # 12:04:00, a rounded time
        ([0] * 200 + [1], 1),
        ([0, 0, 0, 500, 600, 700, 800], 7),
        ([0] * 30 + [1] * 30 + [2], 61),
    ],
    ids=["all", "batch", "rounded", "batch-in-burst", "short-burst", "video"],
)
def test_a_batch_timestamp_is_rejected_and_a_burst_is_accepted(resolve_rows, offsets, expected_count):
    captures = resolve_rows(create_timed_rows(offsets))
    assert sum(time is not None for time in captures.times or ()) == expected_count
    assert None not in captures.coarse_times


def test_crops_of_one_frame_keep_their_common_time(resolve_rows):
    rows = [
        row | {"src": f"f{index // 10}"} for index, row in enumerate(create_timed_rows([0] * 10 + [600] * 10))
    ]
    assert None not in resolve_rows(rows).times


def test_times_are_parsed_from_the_file_names_of_a_roboflow_export(real_data):
    manifest = read_manifest(real_data / "roboflow_eggs", ManifestSettings())
    timed_rows = zip(resolve_captures(manifest, None).times, manifest.splits, strict=True)
    known_times = [(time, split) for time, split in timed_rows if time]
    train = [time for time, split in known_times if split == "train"]
    gaps = [min(abs(time - other) for other in train) for time, split in known_times if split != "train"]
    assert (len(gaps), sum(gap <= 10 for gap in gaps)) == (224, 106)
