"""The documented input limits, in a subprocess with limited memory and CPU time."""

import json
import os
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from openpyxl import Workbook
from PIL import Image
from pyarrow import parquet

from tests.images.samples import encode_image
from tests.pipeline.helpers import encode_photos, read_report, run_python, summarize_findings, write_dataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")

RESOURCE_LIMIT_SCRIPT = """
import resource, sys
from pytest_datacourt.cli import main

megabytes, profile, *manifests = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_DATA, (int(megabytes) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for manifest in manifests:
    print("status", main(["audit", manifest, f"--profile={profile}", "--report=report", "--workers=2"]))
"""


def run_with_limits(megabytes, profile, *manifests):
    # Numeric libraries reserve address space for each core as they load.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return run_python("-c", RESOURCE_LIMIT_SCRIPT, str(megabytes), profile, *manifests, env=environment)


def write_sparse_file(name, size):
    with Path(name).open("wb") as file:
        file.truncate(size)


def encode_png_with_declared_size(width, height):
    """Return an 8 x 8 PNG whose IHDR chunk declares `width` x `height` pixels."""
    png = encode_image(Image.new("RGB", (8, 8)))
    # IHDR spans bytes 12 to 33: type, width, height, five format bytes and CRC.
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_images_over_the_limits_are_unreadable_and_200_megapixels_are_read():
    largest_readable = encode_image(
        Image.linear_gradient("L").resize((16_320, 12_240), Image.Resampling.NEAREST), "JPEG"
    )
    large_files = {
        "200mp.jpg": largest_readable,
        "wide.png": encode_png_with_declared_size(1_000_001, 1),
        "vast.png": encode_png_with_declared_size(20_000, 15_001),
    }
    write_dataset(
        encode_photos(2) | large_files | {"huge.jpg": None, "pipe.jpg": None}, encode_photos(2, first_seed=2)
    )
    write_sparse_file("huge.jpg", 2**30 + 1)
    os.mkfifo("pipe.jpg")
    process = run_with_limits(500, "leakage", "labels.csv")
    assert (process.stdout.splitlines()[-1:], process.stderr) == (["status 1"], "")
    too_many_pixels = "over the limit of 300 megapixels, or of 1,000,000 pixels a side"
    assert summarize_findings(read_report())["unreadable"] == {
        "wide.png": too_many_pixels,
        "vast.png": too_many_pixels,
        "huge.jpg": "over the limit of 1,024 MB (images.max_file_megabytes)",
        "pipe.jpg": "not a regular file",
    }


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_out_of_memory_stops_the_run_and_marks_no_file_unreadable(kind):
    if kind == "PNG":
        oversized = encode_png_with_declared_size(17_000, 17_000)
    else:
        # The IFD entries ImageWidth and ImageLength: tag, type LONG, count 1, value 8.
        width_and_height = (struct.pack("<HHII", tag, 4, 1, 8) for tag in (256, 257))
        oversized = encode_image(Image.new("F", (8, 8)), "TIFF")
        for entry in width_and_height:
            oversized = oversized.replace(entry, entry[:-4] + struct.pack("<I", 17_000))
    write_dataset({"vast": oversized}, encode_photos(1))
    process = run_with_limits(500, "leakage", "labels.csv")
    assert process.stdout == "status 2\n"
    assert process.stderr.startswith("datacourt: ran out of memory")


def test_manifests_over_the_limits_are_rejected():
    Path("rows.csv").write_text("path\n" + "a\n" * 5_000_001)
    Path("cell.csv").write_text("path,note\na,b\nc," + "x" * 1_000_001)
    Path("columns.csv").write_text("path" + ",c" * 20_000 + "\na")
    Path("blanks.csv").write_text("path" + "," * 15_000 + "\n" + "a\n" * 15_000)
    Path("keys.jsonl").write_text(
        "\n".join(json.dumps({"path": "a", f"k{index}": 1}) for index in range(15_000))
    )
    Path("nested.json").write_text("[" * 100_000)
    write_sparse_file("bytes.csv", 2**30 + 1)
    os.mkfifo("pipe.csv")
    parquet.write_table(pa.table({"path": pa.nulls(5_000_001, pa.string())}), "rows.parquet")
    with zipfile.ZipFile("unzips.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
        archive.filelist[0].file_size = 2**30 + 1
    error_by_location = {
        "rows.csv": "more than 5,000,000 rows",
        "rows.parquet": "more than 5,000,000 rows",
        "cell.csv:3": "over 1,000,000 characters",
        "columns.csv": "more than 20,000 columns",
        "blanks.csv": "200,000,000 cells",
        "keys.jsonl": "200,000,000 cells",
        "nested.json:1": "nests too deeply",
        "bytes.csv": "1,073,741,824 bytes",
        "unzips.xlsx": "1,073,741,824 bytes",
        "pipe.csv": "not a regular file",
    }
    process = run_with_limits(
        500, "manifest", *(location.partition(":")[0] for location in error_by_location)
    )
    assert process.stdout.splitlines() == ["status 2"] * len(error_by_location)
    for (location, expected_text), message in zip(
        error_by_location.items(), process.stderr.splitlines(), strict=True
    ):
        assert message.startswith(f"datacourt: {location}: ")
        assert expected_text in message


def test_formatted_empty_cell_does_not_enlarge_the_worksheet():
    workbook = Workbook()
    for row in (["path", "split", "object_id"], ["a", "train", "1"], ["b", "test", "2"]):
        workbook.active.append(row)
    workbook.active["XFD100000"].number_format = "0.0"
    workbook.save("labels.xlsx")
    assert run_with_limits(500, "manifest", "labels.xlsx").stdout.splitlines()[-1:] == ["status 0"]
