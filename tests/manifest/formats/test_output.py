"""The output of `datacourt split`: which files it overwrites, its paths, and its reported leak count."""

import csv
import shutil
from pathlib import Path

import pytest

import pytest_datacourt
from pytest_datacourt.api import split as splitting
from tests.datasets import write_csv
from tests.helpers import draw_photos, run_command, write_contract
from tests.manifest.formats.samples import CSV_TEXT, HEADER, ROWS, run_repair


def read_rows(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "content",
    ["month,sales\n1,2\n", CSV_TEXT.replace("p9,", "corrected,"), CSV_TEXT.replace("\n", ",note\n")],
    ids=["other table", "edited cell", "extra column"],
)
def test_an_unrelated_file_is_replaced_only_with_force(content):
    Path("labels.csv").write_text(CSV_TEXT)
    Path("other.csv").write_text(content)
    run = run_command("split", "labels.csv", "--repair", "--output=other.csv")
    assert (run.status, "--force" in run.err, Path("other.csv").read_text()) == (2, True, content)
    run_repair("labels.csv", "--output=other.csv", "--force")
    assert Path("other.csv").read_text() == CSV_TEXT.replace("p2,test", "p2,train")


@pytest.mark.parametrize("output", ["new.csv", "other/new.parquet", "new.xlsx"])
def test_an_earlier_output_is_replaced(output):
    Path("labels.csv").write_text(CSV_TEXT)
    run_repair("labels.csv", f"--output={output}", "--drop")
    assert "0 of 10 evaluation images leak" in run_repair("labels.csv", f"--output={output}").out


@pytest.mark.parametrize("has_files", [False, True])
def test_every_path_column_is_rebased(has_files):
    cells = {"mask_path": "masks/a.png", "depth_path": "a.npy", "preview": "a.webp", "version": "v1.2a"}
    rows = [dict(zip(HEADER, row, strict=True)) | cells for row in ROWS]
    rows[1] |= {"mask_path": "N/A", "depth_path": "https://example.org/a.npy"}
    Path("data/masks").mkdir(parents=True)
    write_csv(Path("data/labels.csv"), rows)
    rebased_names = ["path", "mask_path", "depth_path"]
    if has_files:
        rebased_names.append("preview")  # only an existing file shows that this column holds paths
        for name in ("0.jpg", "masks/a.png", "a.npy", "a.webp"):
            Path("data", name).touch()
    run_repair("data/labels.csv", "--output=out/new.csv")
    first, second, *_ = read_rows("out/new.csv")
    assert first == rows[0] | {name: f"../data/{rows[0][name]}" for name in rebased_names}
    assert (second["mask_path"], second["depth_path"]) == ("N/A", "https://example.org/a.npy")


def test_paths_from_one_table_per_directory_are_rebased_from_their_own_table():
    for split in ("train", "test"):
        Path("data", split).mkdir(parents=True)
        rows = [{"path": row[0], "patient_id": row[1], "mask": "m.png"} for row in ROWS if row[2] == split]
        write_csv(Path("data", split, "metadata.csv"), rows)
    run_repair("data", "--output=new.csv")
    assert {(Path(row["path"]).parent.as_posix(), row["mask"]) for row in read_rows("new.csv")} == {
        ("data/train", "data/train/m.png"),
        ("data/test", "data/test/m.png"),
    }


def test_a_row_appended_during_a_repair_is_kept(monkeypatch):
    path, plan_split = Path("labels.csv"), splitting.plan_split
    path.write_text(CSV_TEXT)
    appended_text = CSV_TEXT + "new.jpg,p99,train\n"

    def append_row_and_plan(*arguments):
        path.write_text(appended_text)
        return plan_split(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(splitting, "plan_split", append_row_and_plan)
        run = run_command("split", path, "--repair", "--in-place")
    assert (run.status, "changed after it was read" in run.err, path.read_text()) == (2, True, appended_text)
    run_repair(path)
    assert path.read_text() == appended_text.replace("p2,test", "p2,train")


def test_formula_like_class_name_is_escaped_and_round_trips():
    labels = ["=1+1", "'=1+1", "@home", "-1", "-"]
    for label in labels:
        Path("data", label).mkdir(parents=True)
        for index in range(4):
            Path("data", label, f"{index}.jpg").touch()
    assert run_command("split", "data", "--output=data/new.csv").status == 0
    rows = read_rows("data/new.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "''=1+1", "'@home", "-1", "-"}
    assert not any(row["path"].startswith(("=", "@", "-")) for row in rows)
    manifest = pytest_datacourt.audit("data/new.csv").manifest
    assert set(zip(manifest.labels, manifest.locations, strict=True)) == {
        (label, f"{label}/{index}.jpg") for label in labels for index in range(4)
    }


@pytest.mark.parametrize("options", [["--repair", "--in-place"], ["--output=new.csv"], ["--repair"]])
def test_a_split_without_any_image_is_refused(options):
    Path("labels.csv").write_text(CSV_TEXT)
    run = run_command("split", "labels.csv", "--profile=leakage", *options)
    assert (run.status, "30 of 30 image files were not found" in run.err, run.out) == (2, True, "")
    assert (Path("labels.csv").read_text(), Path("new.csv").exists()) == (CSV_TEXT, False)
    assert "--profile=manifest" in run.err
    assert run_command("split", "labels.csv", "--profile=manifest", *options).status == 0


def test_split_with_unreadable_image_reports_no_leak_count():
    rows = draw_photos(6)
    write_csv(Path("labels.csv"), rows)
    shutil.move(rows[-1]["path"], "moved.png")
    arguments = ("split", "labels.csv", "--repair", "--in-place", "--profile=leakage")
    run = run_command(*arguments)
    assert (run.status, "0 of" in run.out) == (1, False)
    assert "leakage is unknown for 1 unreadable row" in run.out
    write_contract('metric: unreadable_fraction, op: "<=", value: 0.2')
    assert run_command(*arguments).status == 0


def test_a_repair_is_refused_if_every_test_id_is_blank():
    write_csv(
        Path("labels.csv"),
        [
            dict(zip(HEADER, (path, patient if split == "train" else "", split), strict=True))
            for path, patient, split in ROWS
        ],
    )
    run = run_command("split", "labels.csv", "--repair", "--in-place")
    assert (run.status, "0 of" in run.out) == (2, False)
