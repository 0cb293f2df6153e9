"""Run the command in the working directory, and write its input files."""

import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from pytest_datacourt.cli import main
from tests.datasets import draw_photo, write_csv


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments):
    """Run the `datacourt` command in this process."""
    stdout, stderr = StringIO(), StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = main(list(map(str, arguments)))
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def read_saved_audit(report_directory="report"):
    return json.loads(Path(report_directory, "audit.json").read_text(encoding="utf-8"))


def write_contract(*rules, name="main"):
    """Write contracts/NAME.yaml. Each rule is a YAML flow mapping without braces; the first is on line 3."""
    path = Path("contracts", f"{name}.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "datacourt: 1\nrules:\n" + "".join(f"  - {{{rule}}}\n" for rule in rules), encoding="utf-8"
    )
    return path


def write_object_manifest(*pairs, name="labels.csv"):
    """Write a manifest from (object id, split) pairs. No image file is created."""
    rows = [
        {"path": f"{row}.jpg", "object_id": object_id, "split": split}
        for row, (object_id, split) in enumerate(pairs)
    ]
    return write_csv(Path(name), rows)


def draw_photos(count=12, first_seed=0):
    """Write distinct images in two classes, the last third in the test split. Return the manifest rows."""
    Path("img").mkdir(exist_ok=True)
    rows = []
    for index in range(count):
        path = f"img/{first_seed + index}.png"
        draw_photo(first_seed + index, (160, 120)).save(path, compress_level=1)
        split = "test" if index >= 2 * count // 3 else "train"
        rows.append({"path": path, "label": ("cat", "dog")[index % 2], "split": split})
    return rows


def add_copy(rows, source, path, **cells):
    """Copy the file of row `source` to `path`. Return `rows` and a test row for it, updated with `cells`."""
    Path(path).write_bytes(Path(rows[source]["path"]).read_bytes())
    return [*rows, {**rows[source], "path": path, "split": "test", **cells}]
