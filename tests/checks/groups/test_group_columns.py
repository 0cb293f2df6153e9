import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_datacourt.checks.capture.resolve import resolve_captures
from pytest_datacourt.checks.duplicates.model import DuplicateCluster
from pytest_datacourt.checks.groups.detect import audit_groups
from pytest_datacourt.checks.groups.model import GroupSettings
from pytest_datacourt.core.findings import Cause
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.manifest.read import read_manifest
from tests.datasets import write_csv


@pytest.fixture(scope="module")
def run_group_checks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("groups")

    def run_checks(rows, column="object_id", duplicate_clusters=(), scene_pairs=None, **settings):
        rows = [{column if name == "object_id" else name: cell for name, cell in row.items()} for row in rows]
        manifest_settings = ManifestSettings(group=(column,) if column in rows[0] else ())
        manifest = read_manifest(write_csv(directory / "labels.csv", rows), manifest_settings)
        captures = resolve_captures(manifest, None)
        return audit_groups(manifest, captures, duplicate_clusters, scene_pairs, GroupSettings(**settings))

    return run_checks


def make_object_rows(count=12, view_count=3):
    return [
        {
            "path": f"o{index}_{view}.jpg",
            "label": "abc"[index % 3],
            "split": "train",
            "object_id": f"o{index}",
        }
        for index in range(count)
        for view in range(view_count)
    ]


def make_burst_rows(get_id, frame_count=6, step=4):
    """Return rows of two objects, filmed at one frame per second, that move `step` pixels per frame."""
    rows = []
    for frame in range(frame_count):
        for slot in range(2):
            left = 300 * slot + step * frame
            rows.append(
                {
                    "path": f"f{frame}_{slot}.jpg",
                    "object_id": get_id(frame, slot),
                    "src": f"f{frame}",
                    "time": f"2024-05-14 12:03:{frame:02}",
                    "xmin": left,
                    "ymin": 0,
                    "xmax": left + 100,
                    "ymax": 100,
                }
            )
    return rows


def index_findings(result):
    return {finding.kind.value: finding for finding in result.findings}


def replace_cells(rows, column, cells):
    return [row | {column: cells[index]} if index in cells else row for index, row in enumerate(rows)]


def test_valid_column_has_statistics_and_no_finding(run_group_checks):
    result = run_group_checks([row | {"accession": "x" + row["object_id"]} for row in make_object_rows()])
    (column,) = result.columns
    assert result.findings == ()
    assert (column.groups, column.median_size, column.single_row_groups) == (12, 3, 0)
    assert (column.mirrored_columns, column.mirrors_file_names) == (("accession",), True)


def test_manifest_without_group_column_is_not_assessed(run_group_checks):
    assert run_group_checks([{"path": "a.jpg"}]).cause is Cause.KIND


def test_blank_and_placeholder_ids_are_reported_as_raw_values(run_group_checks):
    cells = {0: "", 4: "N/A", 8: "unknown", 9: "-1", 10: "-1", 11: "-2"}
    result = run_group_checks(replace_cells(make_object_rows(), "object_id", cells))
    by_kind = index_findings(result)
    assert set(by_kind) == {"missing_ids", "doubtful_ids"}
    assert by_kind["missing_ids"].rows == (0, 4, 8)
    assert [example.ids for example in by_kind["missing_ids"].cases] == [("",), ("N/A",), ("unknown",)]
    assert by_kind["doubtful_ids"].rows == (9, 10)


def test_empty_column_reports_only_missing_ids(run_group_checks):
    rows = [
        row | {"label": f"{index / 7:.2f}"}
        for index, row in enumerate(make_burst_rows(lambda frame, slot: ""))
    ]
    assert set(index_findings(run_group_checks(rows, scene_pairs=np.array([[0, 2]])))) == {"missing_ids"}


@pytest.mark.parametrize("variant", ["O0", "o0 ", "o 0"])
def test_case_and_whitespace_variants_are_reported(run_group_checks, variant):
    (finding,) = run_group_checks(replace_cells(make_object_rows(), "object_id", {1: variant})).findings
    assert (finding.kind, set(finding.ids), set(finding.rows)) == ("spelling", {"o0", variant}, {0, 1})


def test_unique_ids_are_reported_in_one_finding(run_group_checks):
    (finding,) = run_group_checks(make_object_rows(60, view_count=1)).findings
    assert (finding.kind, finding.count, len(finding.cases)) == ("nearly_unique", 60, 20)


def test_singletons_beside_larger_groups_are_not_reported(run_group_checks):
    rows = [
        row for index, row in enumerate(make_object_rows(40, view_count=2)) if index % 2 == 0 or index < 20
    ]
    assert run_group_checks(rows).findings == ()


def test_tracked_boxes_are_not_reported(run_group_checks):
    assert run_group_checks(make_burst_rows(lambda frame, slot: f"tank{slot}")).findings == ()


def test_ids_equivalent_to_frames_are_reported(run_group_checks):
    assert (
        index_findings(run_group_checks(make_burst_rows(lambda frame, slot: f"id{frame}")))[
            "mirrors_frame"
        ].count
        == 6
    )


def test_ids_equivalent_to_file_name_prefixes_are_reported(run_group_checks):
    rows = [
        {"path": f"{name}_{index}.jpg", "object_id": name[0]}
        for name in ("DJI", "yard")
        for index in range(4)
    ]
    (finding,) = run_group_checks(rows).findings
    assert (finding.kind, [example.values for example in finding.cases]) == (
        "mirrors_prefix",
        [("DJI",), ("yard",)],
    )


def test_one_id_on_two_boxes_of_a_frame_is_reported(run_group_checks):
    (finding,) = run_group_checks(make_burst_rows(lambda frame, slot: "scene")).findings
    assert (finding.kind, finding.rows, finding.cases[0].values) == ("shared_in_frame", (0, 1), ("f0",))


def test_nested_box_is_the_same_object(run_group_checks):
    rows = make_burst_rows(lambda frame, slot: f"tank{slot}")
    assert run_group_checks([*rows, rows[0] | {"path": "tight.jpg", "xmax": 40, "ymax": 40}]).findings == ()


@pytest.mark.parametrize(("step", "expected"), [(4, [("tank0", "tank0b")]), (70, [])])
def test_id_change_is_reported_only_for_a_stationary_box(run_group_checks, step, expected):
    rows = make_burst_rows(
        lambda frame, slot: "tank0b" if slot == 0 and frame > 2 else f"tank{slot}", 4, step
    )
    findings = [finding for finding in run_group_checks(rows).findings if finding.kind == "still_box"]
    assert [finding.ids for finding in findings] == expected


@pytest.mark.parametrize(
    ("column", "conflict_count", "is_reported"),
    [
        ("lesion_id", 8, True),
        ("parasite_id", 1, True),
        ("group", 1, True),
        ("group", 8, False),
        ("patient_id", 1, False),
        ("StudyInstanceUID", 1, False),
    ],
)
def test_label_conflicts_are_reported_only_for_object_ids(
    run_group_checks, column, conflict_count, is_reported
):
    rows = replace_cells(make_object_rows(), "label", {3 * index + 1: "z" for index in range(conflict_count)})
    findings = [
        (finding.kind, finding.count, finding.cases[0].values)
        for finding in run_group_checks(rows, column).findings
    ]
    assert findings == ([("conflicting_labels", conflict_count, ("a", "z"))] if is_reported else [])


def test_declared_collection_may_have_several_boxes_in_a_frame(run_group_checks):
    rows = make_burst_rows(lambda frame, slot: "crate")
    assert run_group_checks(rows, "crate", collections=("crate",)).findings == ()


def test_target_conflict_needs_a_span_above_the_noise(run_group_checks):
    rows = [
        row | {"label": f"{index // 3 / 12 + index % 3 / 100:.3f}"}
        for index, row in enumerate(make_object_rows())
    ]
    assert run_group_checks(rows).findings == ()
    (finding,) = run_group_checks(replace_cells(rows, "label", {2: "0.95"})).findings
    assert (finding.kind, finding.rows, finding.cases[0].values) == (
        "conflicting_targets",
        (0, 2),
        ("0", "0.95"),
    )


def test_fold_with_low_target_variance_is_flagged(run_group_checks):
    targets = [0.1, 0.1, 0.9, 0.9, 0.5, 0.5, 0.5, 0.52]
    rows = [
        row | {"label": targets[index], "fold": index // 4}
        for index, row in enumerate(make_object_rows(4, view_count=2))
    ]
    result = run_group_checks(rows)
    assert {summary.side: summary.constant_wins for summary in result.target_spreads} == {
        "train": False,
        "fold 0": False,
        "fold 1": True,
    }
    assert result.target_variance == pytest.approx(np.var(targets))
    assert [group.target_variance for group in result.columns[0].largest] == pytest.approx([0, 0, 0, 1e-4])


def test_duplicates_with_two_ids_are_reported(run_group_checks):
    def make_cluster(*rows):
        return DuplicateCluster(rows=rows, id="fam", lineage=(), conflicting_labels=(), is_chain=False)

    (finding,) = run_group_checks(
        make_object_rows(), duplicate_clusters=[make_cluster(0, 9), make_cluster(3, 4)]
    ).findings
    assert (finding.kind, finding.rows, finding.ids) == ("split_picture", (0, 9), ("o0", "o3"))


def test_scene_matches_reveal_divided_ids_and_ignore_an_isolated_match(run_group_checks):
    rows = make_object_rows(30, view_count=6)
    scene_pairs = np.array([(index, index + 1) for index in range(len(rows)) if index % 6 < 5] + [(0, 18)])
    assert run_group_checks(rows, scene_pairs=scene_pairs).findings == ()
    halved_ids = [row | {"object_id": f"h{index // 3}"} for index, row in enumerate(rows)]
    assert (
        index_findings(run_group_checks(halved_ids, scene_pairs=scene_pairs[:-1]))["split_scene"].count == 30
    )
    one_divided_id = replace_cells(rows, "object_id", dict.fromkeys([7, 9, 11], "extra"))
    assert index_findings(run_group_checks(one_divided_id, scene_pairs=scene_pairs))["split_scene"].ids == (
        "extra",
        "o1",
    )


@pytest.mark.parametrize(
    ("split", "seconds", "meters", "is_reported"),
    [("test", 2, 3, True), ("train", 2, 3, False), ("test", 50, 3, False), ("test", 2, 300, False)],
)
def test_simultaneous_captures_are_reported_only_across_splits(
    run_group_checks, split, seconds, meters, is_reported
):
    first = {
        "path": "a.jpg",
        "split": "train",
        "object_id": "a",
        "time": "2024-05-14 12:03:01",
        "lat": 50,
        "lon": 8,
    }
    second = first | {"path": "b.jpg", "split": split, "object_id": "b", "lat": 50 + meters / 111_000}
    result = run_group_checks([first, second | {"time": f"2024-05-14 12:03:{1 + seconds:02}"}])
    assert set(index_findings(result)) == ({"split_moment"} if is_reported else set())


def test_equivalence_to_time_clusters_is_not_a_finding(run_group_checks):
    rows = [
        row | {"time": f"2024-05-14 {index // 3 + 1:02}:00:{index + 1:02}"}
        for index, row in enumerate(make_object_rows())
    ]
    result = run_group_checks(rows)
    assert (result.findings, result.columns[0].mirrors_time_clusters) == ((), True)


@pytest.mark.parametrize("group_count", [4, 3000])
def test_sampling_preserves_equivalent_columns(run_group_checks, group_count):
    rows = [
        {
            "path": f"{index}.jpg",
            "object_id": f"o{index % group_count}",
            "equivalent": index % group_count,
            "coarse": index % 2,
            "fine": index,
        }
        for index in range(9000)
    ]
    assert run_group_checks(rows).columns[0].mirrored_columns == ("equivalent",)


@given(st.lists(st.sampled_from(["a", "A", "b", "c", ""]), min_size=12, max_size=12), st.randoms())
def test_findings_are_independent_of_row_order(run_group_checks, ids, random):
    rows = make_burst_rows(lambda frame, slot: ids[2 * frame + slot])
    results = [run_group_checks(rows), run_group_checks(random.sample(rows, len(rows)))]
    first, second = (
        [(finding.kind, finding.count, finding.ids) for finding in result.findings] for result in results
    )
    assert first == second
    assert results[0].columns == results[1].columns
