"""Write datasets to the working directory, and audit them with the command."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from pytest_datacourt.cli import main
from tests.datasets import draw_photo, write_csv
from tests.images.samples import encode_image
from tests.manifest.helpers import write_files

SIZE = (160, 120)


@cache
def encode_jpeg(seed):
    return encode_image(draw_photo(seed, SIZE), "JPEG", quality=90)


def encode_photos(count, first_seed=0):
    return {f"{seed}.jpg": encode_jpeg(seed) for seed in range(first_seed, first_seed + count)}


def build_rows(train, test=()):
    """Return manifest rows for the `train` and `test` paths, with two alternating labels."""
    return [
        {"path": path, "label": "ab"[index % 2], "split": split}
        for split, paths in (("train", train), ("test", test))
        for index, path in enumerate(paths)
    ]


def write_dataset(train, test, directory=Path()):
    """Write labels.csv and the files of `train` and `test`: bytes or images by name, or None for no file."""
    files = {name: content for name, content in (train | test).items() if content is not None}
    write_files(
        directory,
        {
            name: encode_image(content) if isinstance(content, Image.Image) else content
            for name, content in files.items()
        },
    )
    return write_csv(directory / "labels.csv", build_rows(train, test))


def _build_leaky_dataset():
    """Return files and rows with three leaks: an exact copy, a resized copy and a shared patient.

    The train split also has a duplicate and an unreadable file.
    """
    smaller = encode_image(draw_photo(1, SIZE).resize((120, 90)), "JPEG", quality=85)
    train = encode_photos(8) | {"again.jpg": encode_jpeg(2), "bad.jpg": b"text"}
    test = encode_photos(4, first_seed=8) | {"exact.jpg": encode_jpeg(0), "smaller.jpg": smaller}
    rows = [row | {"patient_id": f"p{index // 2}"} for index, row in enumerate(build_rows(train, test))]
    rows[10]["patient_id"] = "p3"
    return train | test, rows


FILES, ROWS = _build_leaky_dataset()


def write_leaky_dataset(rows=ROWS):
    write_files(Path(), FILES)
    return write_csv(Path("labels.csv"), rows)


def write_settings(**settings):
    Path("datacourt.yaml").write_text(json.dumps(settings))


def write_rules(*rules):
    """Write a contract from rules of the form (metric, operator, value)."""
    entries = [{"metric": metric, "op": op, "value": value} for metric, op, value in rules]
    write_files(Path(), {"contracts/own.yaml": json.dumps({"datacourt": 1, "name": "own", "rules": entries})})


class AuditResult(NamedTuple):
    status: int
    text: str
    report: dict


def run_audit(manifest="labels.csv", *options, profile="leakage"):
    """Run `datacourt audit` in this process."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = main(["audit", str(manifest), f"--profile={profile}", "--report=report", *options])
    return AuditResult(status, output.getvalue(), read_report())


def read_report(directory="report"):
    return json.loads(Path(directory, "audit.json").read_bytes())


def run_python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)


def summarize_findings(report, map_path=str):
    """Return the results on which two audits of one dataset must agree. `map_path` undoes a renaming."""
    return {
        "passed": report["passed"],
        "metrics": report["metrics"] | {"manifest_sha256": None},
        "families": {family["id"]: sorted(map(map_path, family["members"])) for family in report["families"]},
        "verdicts": sorted((case["verdict"], case["priority"]) for case in report["cases"]),
        "unreadable": {map_path(entry["path"]): entry["reason"] for entry in report["unreadable"]},
        **{
            kind: {
                map_path(entry["path"]): (entry["routes"], sorted(map(map_path, entry["with"])))
                for entry in report[kind]
            }
            for kind in ("leaks", "suspects")
        },
    }
