"""The findings are invariant to the layout of the manifest and to how the gate is run."""

import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from PIL import Image

from pytest_datacourt import audit
from tests.images.samples import encode_image
from tests.manifest.helpers import write_files
from tests.manifest.mutations import mutated_manifests
from tests.pipeline.helpers import (
    FILES,
    ROWS,
    read_report,
    run_audit,
    run_python,
    summarize_findings,
    write_dataset,
    write_leaky_dataset,
)

GATE_OPTIONS = (
    "--datacourt-manifest=labels.csv",
    "--datacourt-only",
    "--datacourt-profile=leakage",
    "--datacourt-report=report",
)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("plain")):
        report = run_audit(write_leaky_dataset(), "--workers=1").report
    assert sorted(summarize_findings(report)["leaks"]) == ["8.jpg", "exact.jpg", "smaller.jpg"]
    return report


@pytest.mark.parametrize("seed", range(12))
def test_findings_are_invariant_to_order_names_delimiter_and_workers(expected, seed):
    def shuffle_items(items):
        return random.Random(seed).sample(list(items), len(items))

    names = shuffle_items([f"directory {index % 3}/é{index}.jpg" for index in range(len(FILES))])
    new_name_by_old, old_name_by_new = (
        dict(zip(FILES, names, strict=True)),
        dict(zip(names, FILES, strict=True)),
    )
    columns, rows = (
        shuffle_items(ROWS[0]),
        [row | {"path": new_name_by_old[row["path"]]} for row in shuffle_items(ROWS)],
    )
    table = [columns, *([row[column] for column in columns] for row in rows)]
    write_files(Path(), {new_name_by_old[name]: content for name, content in FILES.items()})
    write_files(Path(), {"labels.csv": "\n".join(map(",;\t"[seed % 3].join, table))})
    report = run_audit("labels.csv", f"--workers={1 + seed % 4}").report
    assert summarize_findings(report, old_name_by_new.get) == summarize_findings(expected)
    changed_fingerprints = set(report["snapshot"]["facts"]) ^ set(expected["snapshot"]["facts"])
    # An unreadable file has no content hash, so its fingerprint depends on its path.
    assert all(fingerprint.startswith("unreadable") for fingerprint in changed_fingerprints)


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.parquet", "labels.xlsx", "directory of splits"])
def test_findings_are_invariant_to_manifest_format(expected, name):
    table = pd.DataFrame(ROWS)
    write_files(Path(), FILES)
    match Path(name).suffix:
        case ".jsonl":
            table.to_json(name, orient="records", lines=True)
        case ".parquet":
            table.to_parquet(name)
        case ".xlsx":
            table.to_excel(name, index=False)
        case _:
            for split, rows in table.groupby("split"):
                rows.drop(columns="split").to_csv(f"{split}.csv", index=False)
            name = "."
    assert summarize_findings(run_audit(name).report) == summarize_findings(expected)


def test_findings_are_invariant_to_hash_seed_and_cache_state():
    reports = []
    for seed, rows, workers in ((1, ROWS, 1), (2, ROWS[::-1], 4)):
        write_leaky_dataset(rows)
        arguments = ("audit", "labels.csv", "--report=report", f"--workers={workers}")
        run_python("-m", "pytest_datacourt", *arguments, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        reports.append(read_report())
    cold, warm = reports
    assert (cold["images_decoded"], warm["images_decoded"]) == (14, 0)
    assert (summarize_findings(warm), warm["snapshot"]["facts"]) == (
        summarize_findings(cold),
        cold["snapshot"]["facts"],
    )


UNGUARDED_SCRIPT = """
import multiprocessing, sys, threading
import pytest_datacourt

multiprocessing.set_start_method("spawn")
print("started")
pytest_datacourt.audit("labels.csv", profile="leakage", report="report")
print(len(multiprocessing.active_children()), threading.active_count())
print(sorted({"pandas", "scipy", "sklearn"} & set(sys.modules)))
"""


def test_script_without_main_guard_runs_once_leaks_no_worker_and_skips_heavy_imports(expected):
    write_leaky_dataset()
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    assert run_python("script.py").stdout.splitlines() == ["started", "0 1", "[]"]
    assert summarize_findings(read_report()) == summarize_findings(expected)


def test_xdist_run_matches_serial_findings(expected):
    write_leaky_dataset()
    assert run_python("-m", "pytest", *GATE_OPTIONS, "-n2").returncode == 1
    assert summarize_findings(read_report()) == summarize_findings(expected)


LENIENT_CONFTEST = """
from PIL import Image, ImageFile

ImageFile.LOAD_TRUNCATED_IMAGES = True
Image.MAX_IMAGE_PIXELS = 100


def pytest_unconfigure():
    print("flags", ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
"""


def test_pillow_flags_of_conftest_are_ignored_and_restored():
    write_dataset({"cut.jpg": FILES["0.jpg"][:2000], "1.jpg": FILES["1.jpg"]}, {"2.jpg": FILES["2.jpg"]})
    Path("conftest.py").write_text(LENIENT_CONFTEST)
    process = run_python("-m", "pytest", *GATE_OPTIONS)
    assert (process.returncode, summarize_findings(read_report())["unreadable"]) == (
        1,
        {"cut.jpg": "truncated file"},
    )
    assert "flags True 100" in process.stdout


def test_only_new_and_replaced_files_are_decoded():
    def encode_noise(seed):
        return encode_image(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16), np.uint8)))

    train, test = (
        {f"{seed}.png": encode_noise(seed) for seed in seeds} for seeds in (range(900), range(900, 1000))
    )
    assert audit(write_dataset(train, test), profile="leakage").inventory.decoded_count == 1000

    original_stat = Path("5.png").stat()
    write_dataset(
        train | {"5.png": encode_noise(1000)},
        test | {"copy.bmp": encode_image(Image.open("7.png").copy(), "BMP")},
    )
    os.utime("5.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    warm = run_audit().report
    shutil.rmtree(".datacourt_cache")
    assert (warm["images_decoded"], summarize_findings(warm)) == (2, summarize_findings(run_audit().report))
    assert [leak["path"] for leak in warm["leaks"]] == ["copy.bmp"]


@settings(max_examples=150)
@given(mutated_manifests())
def test_mutated_manifest_crashes_no_stage_or_report(tmp_path_factory, mutant):
    name, content = mutant
    with chdir(write_files(tmp_path_factory.getbasetemp() / "gate mutants", {name: content})):
        status, text, report = run_audit(name, profile="manifest")
    assert "crashed" not in text
    assert (status == 2) == ("error" in report)


MANIFEST_PROFILE_SCRIPT = """
import sys
import pytest_datacourt

pytest_datacourt.audit("labels.csv", profile="manifest")
print(sorted({"cv2", "faiss", "pandas", "PIL", "scipy", "sklearn"} & set(sys.modules)))
"""


def test_manifest_profile_imports_no_imaging_or_search_library():
    write_leaky_dataset()
    assert run_python("-c", MANIFEST_PROFILE_SCRIPT).stdout.splitlines() == ["[]"]
