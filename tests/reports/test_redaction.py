"""With `redact: true`, a marker in every path, id and free cell reaches no output."""

import importlib
import pkgutil
import shutil
import typing
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytest_datacourt
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import list_finding_types
from pytest_datacourt.core.redaction import Redaction, get_field_rules
from pytest_datacourt.history.model import Suppressions
from tests.datasets import draw_photo, write_csv
from tests.helpers import add_copy, draw_photos, read_saved_audit, run_command, write_contract

MARKER = "Zq7x"
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def _enable_annotations(_unset_github_variables, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step-summary.md")


def write_table(marker=MARKER, row_count=12):
    """Write a leaky dataset, its previous version and the settings. Return its rows."""
    rows = add_copy(draw_photos(row_count), 0, "img/copy.png")
    Path("img").rename(marker)
    for index, row in enumerate(rows):
        row["path"] = row["path"].replace("img", marker)
        row["patient_id"] = f"{marker}-{index % (row_count - 2)}"
        row["site"] = f"{marker}-{row['label']}"
        row["annotator"] = f"{marker} {index % 3}"
        row["annotation_version"] = f"{marker}{index % 2}"
        row["captured_at"] = f"2024-05-01 10:00:{index:02}"
    write_csv(Path("old.csv"), [*rows[1:], rows[0] | {"path": f"{marker}/removed.png"}])
    write_csv(Path("labels.csv"), [*rows, rows[3], rows[4] | {"path": f"{marker}/missing.png"}])
    write_csv(Path("predictions.csv"), [{"path": row["path"], "prediction": "cat"} for row in rows])
    Path("datacourt.yaml").write_text("redact: true\nholdout: {columns: [site]}\nreferences: [old.csv]\n")
    return rows


def write_tree(marker=MARKER, images_per_directory=2):
    """Write `data/split/patient/image`, in which the patient directories are read as classes."""
    paths = [
        Path("data", split, f"{marker}{patient}", f"{marker}-{index}.png")
        for split, patients in {"train": "AB", "test": "BC"}.items()
        for patient in patients
        for index in range(images_per_directory)
    ]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_photo(seed, (96, 72)).save(path, compress_level=1)
    shutil.copytree("data", "old")
    shutil.copy(paths[0], paths[-1])
    predictions = [
        {"path": path.relative_to("data").as_posix(), "prediction": path.parent.name} for path in paths
    ]
    write_csv(Path("predictions.csv"), predictions)
    Path("datacourt.yaml").write_text("redact: true\nreferences: [old]\n")


def write_yolo(marker):
    for seed, split in enumerate(("train", "val")):
        for kind in ("images", "labels"):
            Path(kind, split).mkdir(parents=True)
        draw_photo(seed, (96, 72)).save(f"images/{split}/{marker}.png")
        Path(f"labels/{split}/{marker}.txt").write_text("0 0.5 0.5 0.2 0.2\n7 0.5 0.5 3 0.2\n")
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat]\n")
    Path("datacourt.yaml").write_text("redact: true\n")


def read_outputs(*runs):
    paths = [
        *Path().glob("report/*"),
        *Path().glob("step-summary.md"),
        *Path().glob("datacourt-waivers.yaml"),
    ]
    return "\n".join([*(run.out + run.err for run in runs), *(path.read_text("utf-8") for path in paths)])


def assert_redacted(text):
    assert [line[:300] for line in text.splitlines() if MARKER.casefold() in line.casefold()] == []
    assert "data:image/jpeg" not in text
    assert "crashed" not in text


def inject_fault(fault, marker):
    images = sorted(path for path in Path().rglob("*.png") if "old" not in path.parts)
    if fault == "missing images":
        for path in images[1:]:
            path.unlink()
    elif fault == "damaged image":
        images[0].write_bytes(images[0].read_bytes()[:60])
    elif fault == "stray file":
        images[0].with_suffix(".doc").write_text(marker)
    elif fault == "bad line":
        for path in (
            *Path().glob("labels.csv"),
            *Path().glob("labels/*/*.txt"),
            *Path().glob("predictions.csv"),
        ):
            path.write_text(path.read_text() + f"{marker}," * 12 + "\n")
    elif fault.startswith("bad ") and Path("labels.csv").exists():
        old_cell = {"bad split": "train", "bad fold": "train", "bad time": "2024-05-01 10:00:03"}[fault]
        text = Path("labels.csv").read_text().replace(old_cell, marker, 1)
        Path("labels.csv").write_text(text.replace("split", "fold", 1) if fault == "bad fold" else text)


FAULTS = (
    "none",
    "missing images",
    "damaged image",
    "stray file",
    "bad line",
    "bad split",
    "bad fold",
    "bad time",
)
DATASET_FORMATS = {
    "labels.csv": (write_table, "old.csv"),
    "data": (write_tree, "old"),
    "data.yaml": (write_yolo, "data.yaml"),
}
COMMANDS = (
    "diff {manifest} --base={base} --profile=leakage",
    "contamination {manifest} {base}",
    "waive {manifest} --reason=Known --owner=team --profile=leakage",
    "split {manifest} --repair",
    "split {manifest} --folds=2 --output=folds.csv",
    "score {manifest} predictions.csv",
    "stamp {manifest}",
    "review {manifest} --keep row-99",
    "export {manifest} --reviewer=reviewer",
    "init {manifest} --source=owner/repository@v1 --owner=team",
)


@settings(max_examples=15)
@given(
    manifest=st.sampled_from(list(DATASET_FORMATS)),
    fault=st.sampled_from(FAULTS),
    command=st.sampled_from(COMMANDS),
    affixes=st.tuples(*[st.sampled_from(["", "test set ", "12 rows ", "é", "'", "0", "-"])] * 2),
)
def test_marker_reaches_no_output(manifest, fault, command, affixes):
    marker = f"{affixes[0].lstrip('-')}{MARKER}{affixes[1].rstrip()}"
    write_dataset, base = DATASET_FORMATS[manifest]
    with TemporaryDirectory() as directory, chdir(directory):
        write_dataset(marker)
        inject_fault(fault, marker)
        other_run = run_command(*command.format(manifest=manifest, base=base).split())
        gate_run = run_command("audit", manifest, f"--base={base}", "--profile=leakage", "--report=report")
        assert_redacted(read_outputs(other_run, gate_run))


def test_table_keeps_line_numbers_and_labels():
    write_table(row_count=36)
    run = run_command("audit", "labels.csv", "--base=old.csv", "--report=report")
    assert run.status == 1
    assert "labels.csv:38 row-37 is an exact copy of row-1 (line 2)" in run.out
    assert read_saved_audit()["stages"]["baseline"]["classes"] == ["cat", "dog"]
    assert sorted(read_saved_audit()["stages"]["census"]["annotators"].values()) == [12, 13, 14]
    assert "2024-05-01" not in read_outputs(run)
    assert_redacted(read_outputs(run))


def test_tree_class_names_are_aliases_in_every_command():
    write_tree(images_per_directory=8)
    commands = [
        "audit data --base=old --report=report",
        "score data predictions.csv --by=label --format=json",
        "split data --repair",
        "review data --json",
        "review data --relabel row-1 class-1",
        "review data --status",
        "whatif data --apply-decisions --json",
        "whatif data --failures",
        "whatif data --estimate",
        "ledger record data",
        "ledger show --json",
        "export data --output=exported.csv",
    ]
    runs = [run_command(*command.split()) for command in commands]
    assert [run.err for run in runs if run.status == 2] == []
    assert "in evaluation but not in training: class-3" in runs[0].out
    assert "relabel as 'class-1'" in runs[4].out
    assert f"{MARKER}A" in Path("exported.csv").read_text().splitlines()[1]
    assert_redacted(read_outputs(*runs) + Path("exported.csv.export/relabelled.csv").read_text())


def test_score_slices_are_aliases():
    rows = write_table()
    write_csv(Path("labels.csv"), rows)
    run = run_command("score", "labels.csv", "predictions.csv", "--by=annotator", "--by=site")
    assert run.status == 0
    assert "id-1" in run.out
    assert_redacted(run.out)


def test_input_error_keeps_its_kind_and_line_and_the_hint_works():
    rows = write_table()
    rows[3]["captured_at"] = MARKER
    write_csv(Path("labels.csv"), rows)
    run = run_command("audit", "labels.csv", "--report=report")
    assert run.status == 2
    for expected_text in ("labels.csv:5: ", "is not a date and time", "set `redact: false`"):
        assert expected_text in run.err
    assert "::error file=labels.csv,line=5" in run.out
    assert_redacted(read_outputs(run))
    for call in (pytest_datacourt.audit, lambda path: pytest_datacourt.check_split(path, [0], [1])):
        with pytest.raises(pytest_datacourt.DatacourtError, match=r"labels\.csv:5: ") as raised:
            call("labels.csv")
        assert_redacted(str(raised.getrepr()))
    Path("datacourt.yaml").write_text("redact: false\n")
    assert MARKER in run_command("audit", "labels.csv").err


def test_wrong_image_root_keeps_the_advice():
    write_table()
    Path("datacourt.yaml").write_text(f"redact: true\nimage_root: {MARKER}\n")
    run = run_command("audit", "labels.csv", "--report=report", f"--image-root={MARKER}")
    assert "image files were not found" in run.out
    assert "`image_root`" in run.out
    assert_redacted(read_outputs(run))


PLUGIN = """
import msgspec
from pytest_datacourt import Kind, Metric, hookimpl
from pytest_datacourt.core.metrics import FindingAggregate
from pytest_datacourt.core.findings import Finding

class Custom(Finding, frozen=True, kw_only=True):
    detail: dict

    def iter_keys(self, row_keys):
        yield "custom", row_keys[0]

def find_custom(audit, query):
    return FindingAggregate([Custom(rows=(0,), detail={audit.manifest.paths[0]: audit.manifest.paths[:2]})])

@hookimpl
def datacourt_metrics():
    return [
        Metric("custom", Kind.COUNT, "Findings.", find_custom),
        Metric("first", Kind.TEXT, "Text.", lambda audit, query: audit.manifest.paths[0]),
        Metric("failing", Kind.COUNT, "Raises.", lambda audit, query: {}[audit.manifest.paths[0]]),
    ]

@hookimpl
def datacourt_report(audit, folder):
    (folder / "dump.txt").write_text(repr(msgspec.structs.asdict(audit)))
"""


def test_undeclared_plugin_values_are_hidden_under_pytest(pytester):
    write_table()
    Path("conftest.py").write_text(PLUGIN)
    write_contract(*(f'metric: {name}, op: "==", value: 0' for name in ("custom", "first", "failing")))
    options = ["--datacourt-manifest=labels.csv", "--datacourt-profile=manifest", "--datacourt-report=report"]
    result = pytester.runpytest_inprocess(*options, "--junitxml=report/pytest.xml", "--showlocals")
    result.assert_outcomes(failed=3)
    assert "KeyError" in result.stdout.str()
    assert "Custom(rows=(0,), detail={" in Path("report/dump.txt").read_text()
    assert MARKER not in result.stdout.str() + read_outputs()


def test_redacted_waivers_contain_no_name_and_still_apply():
    write_table()
    run_command("waive", "labels.csv", "--reason=Known", "--owner=data team")
    run = run_command("audit", "labels.csv", "--report=report")
    assert run.status == 0
    assert {leak["waived"] for leak in read_saved_audit()["leaks"]} == {True}
    assert_redacted(read_outputs(run))


def iter_annotation_types(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from iter_annotation_types(argument)


def iter_record_types_with_rules():
    """Yield each Struct of the model modules that declares a redaction rule."""
    for module_info in pkgutil.walk_packages(pytest_datacourt.__path__, "pytest_datacourt."):
        if module_info.name.endswith(".model"):
            for value in vars(importlib.import_module(module_info.name)).values():
                if isinstance(value, type) and issubclass(value, msgspec.Struct) and get_field_rules(value):
                    yield value


def test_every_text_field_of_a_redacted_record_has_a_rule():
    """A field without a rule is hidden, which is safe but makes its message useless."""
    # `reports.redaction` replaces these fields itself.
    overridden_fields = {f"{Suppressions.__name__}.{name}" for name in ("row_keys", "waived", "inherited")}
    overridden_fields |= {
        f"Manifest.{name}" for name in ("paths", "ids", "locations", "files", "table", "notes")
    }
    pending_types = [Audit, *iter_record_types_with_rules(), *list_finding_types()]
    visited_types, undeclared_fields = set(), set()
    while pending_types:
        record_type = pending_types.pop()
        if record_type in visited_types or not record_type.__module__.startswith("pytest_datacourt"):
            continue
        visited_types.add(record_type)
        rules = get_field_rules(record_type)
        assert set(rules) <= set(record_type.__struct_fields__), record_type
        for field in msgspec.structs.fields(record_type):
            if rules.get(field.name) is Redaction.CLEAR:
                continue
            field_types = list(iter_annotation_types(field.type))
            pending_types += [
                field_type
                for field_type in field_types
                if isinstance(field_type, type) and issubclass(field_type, msgspec.Struct)
            ]
            if str in field_types and field.name not in rules:
                undeclared_fields.add(f"{record_type.__name__}.{field.name}")
    assert undeclared_fields - overridden_fields == set()
