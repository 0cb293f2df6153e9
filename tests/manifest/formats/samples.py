"""A manifest with one leak, and helpers for the tests that repair it."""

import re
from pathlib import Path

import openpyxl

from tests.helpers import run_command

HEADER = ("path", "patient_id", "split")
# A repair moves or drops the row at LEAKED_ROW, and no other.
ROWS = [
    (f"{index}.jpg", f"p{max(index, 2)}", "test" if index == 2 or index > 19 else "train")
    for index in range(30)
]
LEAKED_ROW = 2
CSV_TEXT = "".join(",".join(row) + "\n" for row in (HEADER, *ROWS))


def run_repair(name, *options):
    run = run_command("split", name, "--repair", *(options or ["--in-place"]))
    assert run.status == 0, run.err or run.out
    return run


def add_setting(line):
    with Path("datacourt.yaml").open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def apply_printed_setting(message, pattern):
    add_setting(re.search(pattern, message)[0])


def build_workbook(**rows_by_title):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_title.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    return workbook
