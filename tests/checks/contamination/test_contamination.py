from pathlib import Path

import pytest
from PIL import Image

import pytest_datacourt
from pytest_datacourt.core.rules import Status
from tests.datasets import write_csv
from tests.helpers import add_copy, draw_photos, run_command, write_contract


@pytest.fixture
def manifests(in_tmp_path):
    """Write two disjoint manifests, each with one internal duplicate, and return their rows by file name."""
    dataset_rows = add_copy(draw_photos(6), 0, "img/dataset-copy.png")
    reference_rows = add_copy(draw_photos(6, first_seed=100), 0, "img/reference-copy.png")
    write_csv(Path("ours.csv"), dataset_rows)
    write_csv(Path("benchmark.csv"), reference_rows)
    return {"ours.csv": dataset_rows, "benchmark.csv": reference_rows}


def add_resized_copy(reference_rows):
    Image.open("img/3.png").resize((120, 90)).save("img/shared.jpg")
    write_csv(Path("benchmark.csv"), [*reference_rows, reference_rows[1] | {"path": "img/shared.jpg"}])


def test_duplicates_within_one_set_are_not_contamination(manifests):
    run = run_command("contamination", "ours.csv", "benchmark.csv")
    assert run.status == 0
    assert run.out.startswith("Contamination: clean. 0 of 7 rows")


def test_resized_copy_in_reference_is_contamination(manifests):
    add_resized_copy(manifests["benchmark.csv"])
    run = run_command("contamination", "ours.csv", "benchmark.csv")
    assert run.status == 1
    assert run.out.startswith("Contamination: contaminated. 1 of 7 rows")
    assert "ours.csv:5 img/3.png is an edited copy of img/shared.jpg in benchmark.csv" in run.out


@pytest.mark.parametrize(("minor_fraction", "level"), [(0.01, "contaminated"), (0.2, "minor_overlap")])
def test_level_depends_on_minor_share(manifests, minor_fraction, level):
    add_resized_copy(manifests["benchmark.csv"])
    Path("datacourt.yaml").write_text(
        f"references: [benchmark.csv]\ncontamination: {{minor_share: {minor_fraction}}}\n"
    )
    write_contract('metric: contamination_level, op: "<=", value: minor overlap')
    (outcome,) = pytest_datacourt.audit("ours.csv", profile="leakage").outcomes
    assert (outcome.value, outcome.fails) == (level, level == "contaminated")


def test_unreadable_reference_is_an_error(manifests):
    write_csv(Path("benchmark.csv"), [{"path": "gone/1.png"}, {"path": "gone/2.png"}])
    run = run_command("contamination", "ours.csv", "benchmark.csv")
    assert run.status == 2
    assert "no image of benchmark.csv could be read" in run.err


def add_missing_rows(name, rows, count):
    write_csv(Path(name), [*rows, *(rows[0] | {"path": f"missing/{index}.png"} for index in range(count))])


@pytest.mark.parametrize("name", ["ours.csv", "benchmark.csv"])
def test_unreadable_files_make_contamination_not_measurable(manifests, name):
    add_missing_rows(name, manifests[name][:1], 15)
    run = run_command("contamination", "ours.csv", "benchmark.csv")
    assert run.status == 2
    assert f"15 of 16 images of {name} could not be read" in run.err

    Path("datacourt.yaml").write_text("references: [benchmark.csv]\n")
    write_contract('metric: contamination_level, op: "==", value: clean, if_applicable: true')
    (outcome,) = pytest_datacourt.audit("ours.csv", profile="leakage").outcomes
    assert (outcome.status, outcome.fails) == (Status.NOT_MEASURABLE, True)
    run = run_command("audit", "ours.csv", "--profile=leakage")
    assert run.status == 1
    assert "Contamination: not measurable" in run.out


@pytest.mark.parametrize("name", ["ours.csv", "benchmark.csv"])
def test_overlap_beside_unreadable_files_is_a_lower_bound(manifests, name):
    manifests["benchmark.csv"].append(manifests["ours.csv"][3])
    write_csv(Path("benchmark.csv"), manifests["benchmark.csv"])
    add_missing_rows(name, manifests[name], 1)
    assert run_command("contamination", "ours.csv", "benchmark.csv").status == 1

    Path("datacourt.yaml").write_text("references: [benchmark.csv]\n")
    write_contract(*(f'metric: contaminated_samples, op: "<=", value: {limit}' for limit in (0, 1)))
    outcomes = pytest_datacourt.audit("ours.csv", profile="leakage").outcomes
    assert [outcome.status for outcome in outcomes] == [Status.BROKEN, Status.NOT_MEASURABLE]
