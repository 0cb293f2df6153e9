"""For arrow_type format, a repair leaves every other cell equal in value and type."""

import csv
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.helpers import run_command
from tests.manifest.formats.samples import (
    CSV_TEXT,
    HEADER,
    LEAKED_ROW,
    ROWS,
    add_setting,
    build_workbook,
    run_repair,
)

# Each example overwrites the same file.
OVERWRITING_SETTINGS = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
TEXT = st.text(",;\t\n\"' =<&{}é猫a0", max_size=6)
FLOATS = st.floats(allow_nan=False)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXT,
    lambda values: (
        st.lists(values, max_size=2) | st.dictionaries(st.just("split") | TEXT, values, max_size=2)
    ),
    max_leaves=3,
)
ARROW_VALUES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint8(): st.integers(0, 255),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.large_string(): TEXT,
    pa.binary(): st.binary(max_size=4),
    pa.date32(): st.dates(),
    pa.timestamp("us", "UTC"): st.datetimes(datetime(1990, 1, 1), datetime(2090, 1, 1)),
    pa.decimal128(6, 2): st.decimals(-999, 999, places=2),
    pa.list_(pa.int16()): st.lists(st.integers(0, 9), max_size=2),
    pa.struct({"day": pa.date32()}): st.fixed_dictionaries({"day": st.dates()}),
}


def build_column(values):
    """Return a strategy for a column that has a value for arrow_type of ROWS."""
    return st.lists(values, min_size=3, max_size=4).map(lambda cycle: (cycle * len(ROWS))[: len(ROWS)])


def build_rows(notes):
    return [[note, *row] for note, row in zip(notes, ROWS, strict=True)]


def repair_and_get_expected_rows(name, rows, should_drop):
    """Repair the file, and return what `rows`, whose last cell is the split, must have become."""
    run_repair(name, "--in-place", *(["--drop"] if should_drop else []))
    moved_rows = [] if should_drop else [[*rows[LEAKED_ROW][:-1], "train"]]
    return [*rows[:LEAKED_ROW], *moved_rows, *rows[LEAKED_ROW + 1 :]]


@OVERWRITING_SETTINGS
@given(
    build_column(TEXT),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16-be", "utf-16"]),
    st.booleans(),
)
def test_delimited_text_keeps_every_other_byte(notes, separator, line_ending, quoting, encoding, should_drop):
    def serialize_rows(rows):
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=separator, lineterminator=line_ending, quoting=quoting)
        writer.writerows([["Licence: CC BY"], [], ["", *HEADER]])
        writer.writerows([*rows[:-5], [], ["", *HEADER], *rows[-5:]])
        byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""  # the other codecs add their own
        return (byte_order_mark + buffer.getvalue()).encode(encoding)

    rows = build_rows(notes)
    Path("labels.csv").write_bytes(serialize_rows(rows))
    expected_rows = repair_and_get_expected_rows("labels.csv", rows, should_drop)
    assert Path("labels.csv").read_bytes() == serialize_rows(expected_rows)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@OVERWRITING_SETTINGS
@given(build_column(JSON_VALUES), st.sampled_from([(",", ":"), (", ", ": ")]), st.booleans(), st.booleans())
def test_json_keeps_every_other_byte(suffix, notes, separators, ensure_ascii, should_drop):
    def serialize_rows(rows):
        records = [dict(zip(("note", *HEADER), row, strict=True)) for row in rows]
        options = {"separators": separators, "ensure_ascii": ensure_ascii}
        if suffix == "json":
            return json.dumps(records, indent=2, **options).encode()
        return "".join(json.dumps(record, **options) + "\r\n" for record in records).encode()

    path, rows = Path(f"labels.{suffix}"), build_rows(notes)
    path.write_bytes(serialize_rows(rows))
    expected_rows = repair_and_get_expected_rows(path, rows, should_drop)
    assert path.read_bytes() == serialize_rows(expected_rows)


@OVERWRITING_SETTINGS
@given(
    st.tuples(*(build_column(st.none() | values) for values in ARROW_VALUES.values())),
    st.sampled_from([pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())]),
    st.booleans(),
)
def test_parquet_keeps_values_types_and_metadata(columns, split_type, should_drop):
    fields = [
        pa.field(f"note{index}", arrow_type, metadata={"unit": "mm"})
        for index, arrow_type in enumerate(ARROW_VALUES)
    ]
    fields += map(pa.field, HEADER, [pa.string(), pa.string(), split_type], [False] * 3)
    schema = pa.schema(fields, metadata={"origin": "lab"})
    table = pa.table([*columns, *map(list, zip(*ROWS, strict=True))], schema=schema)
    parquet.write_table(table, "labels.parquet", compression="zstd", row_group_size=10)
    old_table = parquet.read_table("labels.parquet")
    rows = [list(record.values()) for record in old_table.to_pylist()]
    expected_rows = repair_and_get_expected_rows("labels.parquet", rows, should_drop)
    new_table = parquet.read_table("labels.parquet")
    assert new_table.schema.equals(old_table.schema, check_metadata=True)
    assert [list(record.values()) for record in new_table.to_pylist()] == expected_rows
    assert parquet.read_metadata("labels.parquet").row_group(2).column(0).compression == "ZSTD"


@OVERWRITING_SETTINGS
@given(
    build_column(
        st.none() | st.booleans() | st.integers(-99, 99) | st.floats(0, 1) | st.dates(date(1990, 1, 1)) | TEXT
    ),
    st.booleans(),
)
def test_a_worksheet_keeps_values_and_types(notes, should_drop):
    def read_rows():
        rows = openpyxl.load_workbook("labels.xlsx").active.iter_rows(min_row=3)
        return [
            [(row[0].data_type, row[0].number_format), *(cell.value for cell in row)]
            for row in rows
            if row[1].value
        ]

    build_workbook(Data=[["Licence: CC BY"], ["note", *HEADER], *build_rows(notes)]).save("labels.xlsx")
    expected_rows = repair_and_get_expected_rows("labels.xlsx", read_rows(), should_drop)
    assert read_rows() == expected_rows


@pytest.mark.parametrize(
    ("note", "setting"),
    [
        ("Иванов".encode("cp1251"), "encoding: cp1251"),
        (b"\xfb\xfc\x83|", "encoding: cp932"),
        (b"caf\xe9", ""),
    ],
)
def test_legacy_encoding_bytes_are_preserved(note, setting):
    add_setting(setting)
    content = CSV_TEXT.encode().replace(b",p2,", b"," + note + b",").removesuffix(b"\n")
    Path("labels.csv").write_bytes(content)
    assert "not UTF-8" in run_repair("labels.csv").out
    assert Path("labels.csv").read_bytes() == content.replace(note + b",test", note + b",train")


def test_a_file_with_nothing_to_repair_is_not_replaced():
    path = Path("labels.csv")
    path.write_text("Licence: CC BY\n" + CSV_TEXT.replace("p2,test", "p2,train"))
    old_status = path.stat()
    assert "Left labels.csv unchanged" in run_repair(path).out
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (old_status.st_ino, old_status.st_mtime_ns)


def test_a_new_column_is_appended_to_every_row_and_repeated_header():
    lines = ["Title", "path,patient_id,", 'a.jpg,"p\n1"', ",,", "path,patient_id,", "b.jpg,p2,,", "c.jpg,p3,"]
    Path("labels.csv").write_bytes("\r\n".join(lines).encode())
    assert run_command("split", "labels.csv", "--folds=3", "--in-place").status == 0
    text = Path("labels.csv").read_bytes().decode()
    assert text.replace(",0", ",N").replace(",1", ",N").replace(",2", ",N").split("\r\n") == [
        "Title",
        "path,patient_id,,fold",
        'a.jpg,"p\n1",,N',
        ",,",
        "path,patient_id,,fold",
        "b.jpg,p2,,N,",
        "c.jpg,p3,,N",
    ]


def test_changed_cells_take_the_type_of_their_column():
    frame = pd.DataFrame(ROWS, columns=HEADER, index=pd.Index(range(100, 130), name="key"))
    frame["split"] = pd.Categorical(frame["split"], ["validation", "train", "test"], ordered=True)
    frame["fold"] = pd.array(
        [index % 2 if row[2] == "train" else None for index, row in enumerate(ROWS)], "Int8"
    )
    frame.loc[101, "fold"] = 0
    frame.to_parquet("labels.parquet")
    run_repair("labels.parquet")
    frame.loc[102, ["split", "fold"]] = "train", 0
    pd.testing.assert_frame_equal(pd.read_parquet("labels.parquet"), frame)


def test_int96_timestamps_outside_nanosecond_range_are_preserved():
    expiry = datetime(9999, 12, 31)
    table = pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) | {"expiry": expiry} for row in ROWS])
    parquet.write_table(table, "labels.parquet", use_deprecated_int96_timestamps=True)
    run_repair("labels.parquet")
    assert (
        parquet.read_table("labels.parquet", coerce_int96_timestamp_unit="us")["expiry"][0].as_py() == expiry
    )


def test_conversion_keeps_the_types_that_the_target_has():
    values = {
        "count": 7,
        "code": "007",
        "flag": True,
        "price": Decimal("1.25"),
        "seen": datetime(2024, 1, 2, 3),
        "zoned": datetime(2024, 1, 2, tzinfo=UTC),
        "nothing": None,
    }
    for split in ("train", "test"):
        records = [dict(zip(HEADER[:2], row, strict=False)) | values for row in ROWS if row[2] == split]
        table = pa.Table.from_pylist(records)
        parquet.write_table(table.set_column(2, "count", table["count"].cast(pa.int8())), f"{split}.parquet")
    for suffix in ("parquet", "xlsx", "jsonl"):
        run_repair("t*.parquet", f"--output=new.{suffix}")
    new_table = parquet.read_table("new.parquet")
    assert (new_table.to_pylist()[0].items() >= values.items(), new_table["count"].type) == (True, pa.int8())
    row = [cell.value for cell in openpyxl.load_workbook("new.xlsx").active[2][2:9]]
    assert row == [7, "007", True, 1.25, values["seen"], "2024-01-02T00:00:00+00:00", None]
    record = json.loads(Path("new.jsonl").read_text().splitlines()[0])
    assert [record[name] for name in ("count", "code", "flag", "nothing")] == [7, "007", True, None]
