"""Every worksheet is read or excluded, and a repair changes only the edited cells."""

import zipfile
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference

from tests.helpers import run_command
from tests.manifest.formats.samples import (
    HEADER,
    LEAKED_ROW,
    ROWS,
    apply_printed_setting,
    build_workbook,
    run_repair,
)

CLEAN_ROWS = [HEADER, *ROWS[:LEAKED_ROW], *ROWS[LEAKED_ROW + 1 :]]
WORKSHEET_PART = "xl/worksheets/sheet1.xml"


def read_parts(name):
    with zipfile.ZipFile(name) as archive:
        return {part: archive.read(part) for part in archive.namelist()}


def replace_xml(name, replacements):
    """Patch the first worksheet's XML, to create content that Excel saves and openpyxl cannot."""
    parts = read_parts(name)
    for old, new in replacements.items():
        assert old.encode() in parts[WORKSHEET_PART]
        parts[WORKSHEET_PART] = parts[WORKSHEET_PART].replace(old.encode(), new.encode())
    with zipfile.ZipFile(name, "w") as archive:
        for part, content in parts.items():
            archive.writestr(part, content)


def test_a_second_worksheet_with_splits_is_read():
    build_workbook(First=CLEAN_ROWS, Second=[HEADER, ROWS[LEAKED_ROW]]).save("labels.xlsx")
    assert "1 of 11 evaluation images leak" in run_command("audit", "labels.xlsx").out
    run_repair("labels.xlsx")
    assert openpyxl.load_workbook("labels.xlsx")["Second"]["C2"].value == "train"


@pytest.mark.parametrize(
    "rows",
    [[HEADER[:2], ("x", "p2")], [("photo", "who"), ("x.jpg", "p2")], [("x.jpg", "p2")], CLEAN_ROWS],
    ids=["no split", "unknown header", "no header", "copy"],
)
def test_a_worksheet_that_cannot_be_joined_stops_the_run_until_it_is_excluded(rows):
    build_workbook(Data=CLEAN_ROWS, **{"Batch (2)": rows}).save("labels.xlsx")
    run = run_command("audit", "labels.xlsx")
    assert (run.status, "'Batch (2)'" in run.err) == (2, True)
    apply_printed_setting(run.err, r"exclude: \[.*\]")
    assert run_command("audit", "labels.xlsx").status == 0


def test_worksheets_without_images_need_no_setting():
    build_workbook(
        Notes=[("About",), ("Each row names a file such as 1.jpg",), ("x", "x"), ("Ask the lab.",)],
        Classes=[("id", "label"), (0, "cat")],
        Data=CLEAN_ROWS,
    ).save("labels.xlsx")
    assert run_command("audit", "labels.xlsx").status == 0


@pytest.mark.parametrize("options", [["--in-place"], ["--output=new.xlsx"]])
def test_other_worksheets_formulas_and_number_formats_are_preserved(options):
    rows = [(*HEADER, "seen", "double"), *((*row, datetime(2024, 1, 2), "=1+1") for row in ROWS)]
    workbook = build_workbook(Data=rows, Summary=[("Tests", '=COUNTIF(Data!C:C,"test")')])
    workbook["Data"]["C4"].number_format = "@"
    workbook["Data"]["D4"].number_format = "dd.mm.yyyy"
    chart = BarChart()
    chart.add_data(Reference(workbook["Summary"], 2, 1))
    workbook["Summary"].add_chart(chart)
    workbook.save("labels.xlsx")
    replace_xml("labels.xlsx", {"<f>1+1</f><v />": "<f>1+1</f><v>2</v>"})
    old_parts, name = read_parts("labels.xlsx"), "labels.xlsx" if "--in-place" in options else "new.xlsx"

    run_repair("labels.xlsx", *options)
    new_parts = read_parts(name)
    assert {part for part in old_parts if new_parts[part] != old_parts[part]} <= {
        WORKSHEET_PART,
        "xl/workbook.xml",
    }
    assert ElementTree.fromstring(new_parts["xl/workbook.xml"]).find("{*}calcPr").get("fullCalcOnLoad") == "1"
    assert [(cell.value, cell.number_format) for cell in openpyxl.load_workbook(name)["Data"][4][2:]] == [
        ("train", "@"),
        (datetime(2024, 1, 2), "dd.mm.yyyy"),
        ("=1+1", "General"),
    ]
    assert openpyxl.load_workbook(name, data_only=True)["Data"]["E4"].value == 2


def test_a_dropped_row_is_removed_if_nothing_refers_to_rows():
    build_workbook(Data=[HEADER, *ROWS]).save("labels.xlsx")
    run_repair("labels.xlsx", "--drop", "--in-place")
    assert list(openpyxl.load_workbook("labels.xlsx")["Data"].values) == CLEAN_ROWS


def test_dropped_row_is_emptied_and_its_shared_formula_is_expanded():
    workbook = build_workbook(Data=[(*HEADER, "length"), *ROWS])
    workbook["Data"]["D4"], workbook["Data"]["D5"] = "=LEN(A4)", "=LEN(A5)"
    workbook.save("labels.xlsx")
    shared = {
        "<f>LEN(A4)</f>": '<f t="shared" ref="D4:D5" si="0">LEN(A4)</f>',
        "<f>LEN(A5)</f>": '<f t="shared" si="0"/>',
    }
    replace_xml("labels.xlsx", shared)
    run_repair("labels.xlsx", "--drop", "--in-place")
    rows = list(openpyxl.load_workbook("labels.xlsx")["Data"].values)
    assert rows[3:5] == [(None,) * 4, (*ROWS[3], "=LEN(A5)")]


def test_worksheets_named_after_splits_gain_a_split_column():
    rows_by_title = {
        split.title(): [HEADER[:2], *(row[:2] for row in ROWS if row[2] == split)]
        for split in ("train", "test")
    }
    build_workbook(**rows_by_title).save("labels.xlsx")
    assert "from the split column" in run_repair("labels.xlsx", "--output=new.xlsx").out
    workbook = openpyxl.load_workbook("new.xlsx")
    assert list(workbook["Test"].values)[:3] == [HEADER, ("2.jpg", "p2", "train"), ROWS[20]]
    assert list(workbook["Train"].values)[:2] == [HEADER, ROWS[0]]


def test_a_workbook_with_nothing_to_repair_is_untouched():
    build_workbook(Data=CLEAN_ROWS).save("labels.xlsx")
    content = Path("labels.xlsx").read_bytes()
    run_repair("labels.xlsx")
    assert Path("labels.xlsx").read_bytes() == content
