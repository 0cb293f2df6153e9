"""check_split, GuardedSplitter and LeakFreeKFold."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    cross_val_score,
    train_test_split,
)

from pytest_datacourt import DatacourtError, GuardedSplitter, LeakageError, LeakFreeKFold, audit, check_split
from tests.datasets import draw_photo, write_csv
from tests.helpers import draw_photos, write_contract

pytestmark = pytest.mark.usefixtures("in_tmp_path")
MANIFEST_PROFILE = {"profile": "manifest"}
ROWS = np.arange(60)


@pytest.fixture
def table(in_tmp_path):
    """Twenty objects with three rows each, saved as labels.csv."""
    table = pd.DataFrame(
        {"path": [f"im/{row}.jpg" for row in ROWS], "object_id": ROWS // 3, "label": ROWS // 3 % 2}
    )
    table.to_csv("labels.csv", index=False)
    return table


def create_subset(dataset, indices):
    return SimpleNamespace(dataset=dataset, indices=list(indices))


ROW_SELECTORS = {
    "positions": lambda table, rows: rows,
    "list with repeats": lambda table, rows: [*rows.tolist(), int(rows[0])],
    "mask": lambda table, rows: pd.Series(np.isin(ROWS, rows)),
    "frame": lambda table, rows: table.iloc[rows].reset_index(drop=True),
    "paths": lambda table, rows: [Path(path).absolute() for path in table["path"][rows]],
    "nested subset": lambda table, rows: create_subset(create_subset(table, ROWS[::-1]), 59 - rows),
}


@pytest.mark.parametrize("select_rows", ROW_SELECTORS.values(), ids=ROW_SELECTORS)
def test_every_row_selector_gives_the_count_of_an_audit(table, select_rows):
    train, test = train_test_split(ROWS, random_state=0)
    expected = audit(
        table.assign(split=np.where(np.isin(ROWS, test), "test", "train")), **MANIFEST_PROFILE
    ).leakage.leaked
    assert (
        check_split(
            "labels.csv",
            select_rows(table, train),
            select_rows(table, test),
            raises=False,
            **MANIFEST_PROFILE,
        )
        == expected
        > 0
    )
    with pytest.raises(
        LeakageError, match=rf"(?s)^{expected} of 15 .*labels.csv:\d+ .* shares object_id"
    ) as error_info:
        check_split("labels.csv", select_rows(table, train), select_rows(table, test), **MANIFEST_PROFILE)
    assert pickle.loads(pickle.dumps(error_info.value)).count == expected


def test_validation_counts_against_training_and_test_against_both(table):
    assert (
        check_split(table, ROWS[:31], ROWS[46:], validation=ROWS[31:46], raises=False, **MANIFEST_PROFILE)
        == 4
    )


def test_index_labels_of_a_shuffled_frame_are_not_taken_for_positions(table):
    shuffled = table.sample(frac=1, random_state=0)
    is_test = shuffled["object_id"] < 5
    assert check_split(shuffled, shuffled.index[~is_test], shuffled.index[is_test], **MANIFEST_PROFILE) == 0


def test_a_row_in_both_partitions_leaks_without_any_id(table):
    assert (
        check_split(table.drop(columns="object_id"), ROWS[:40], ROWS[38:], raises=False, **MANIFEST_PROFILE)
        == 2
    )


def test_splitters_and_pairs_count_each_row_once(table):
    assert (
        check_split(
            table, StratifiedGroupKFold(4), y=table["label"], groups=table["object_id"], **MANIFEST_PROFILE
        )
        == 0
    )
    assert check_split(table, KFold(3), raises=False, **MANIFEST_PROFILE) == 6
    assert check_split(table, [*KFold(3).split(ROWS)] * 2, raises=False, **MANIFEST_PROFILE) == 6


def test_copies_leak_and_leak_free_folds_keep_them_together():
    rows = draw_photos()
    draw_photo(0, (160, 120)).resize((120, 90)).save("img/small.jpg")
    write_csv(Path("labels.csv"), [*rows, rows[0] | {"path": "img/small.jpg"}])
    with pytest.raises(LeakageError, match="edited copy: 1 row"):
        check_split("labels.csv", range(8), range(8, 13))
    folds = LeakFreeKFold("labels.csv", 6)
    assert all((0 in test) == (12 in test) for _, test in folds.split())


def test_a_gap_that_the_contract_declares_is_guarded(table):
    table = table.drop(columns="object_id").assign(timestamp=1_700_000_001 + ROWS // 6 * 1000 + ROWS)
    write_contract('metric: min_gap_seconds, op: ">=", value: 60')
    assert check_split(table, ROWS[:32], ROWS[32:], raises=False, **MANIFEST_PROFILE) == 4
    assert check_split(table, LeakFreeKFold(table, 5, **MANIFEST_PROFILE), **MANIFEST_PROFILE) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((ROWS[:9], []), "test has no rows"),
        ((ROWS[:9], ROWS < 0), "test has no rows"),
        ((ROWS[:9], [60]), "positions 0 to 59"),
        ((ROWS[:9], [-1]), "positions 0 to 59"),
        ((ROWS[:9], [True, False]), "mask of 2"),
        ((ROWS % 2, 1 - ROWS % 2), "give it as booleans"),
        ((ROWS[:9], [0.5]), "integer positions"),
        ((ROWS[:9], ["other.jpg"]), "does not list"),
        ((np.ones((9, 4)), np.ones((3, 4))), "Features cannot say"),
        ((ROWS[:9],), "`test` is required"),
        ((iter([]),), "no folds"),
    ],
)
def test_invalid_row_selectors_are_rejected(table, arguments, expected_message):
    with pytest.raises(DatacourtError, match=expected_message):
        check_split(table, *arguments, **MANIFEST_PROFILE)


def test_unmeasurable_leakage_raises_an_error(table):
    with pytest.raises(DatacourtError, match="copies cannot be looked for"):
        check_split(table, ROWS[:30], ROWS[30:])
    without_ids = table.drop(columns="object_id")
    with pytest.raises(DatacourtError, match="no route could be checked"):
        check_split(without_ids, ROWS[:30], ROWS[30:], **MANIFEST_PROFILE)
    with pytest.raises(DatacourtError, match="no route could be checked"):
        LeakFreeKFold(without_ids, **MANIFEST_PROFILE).split()


def test_redaction_hides_ids_and_paths(table):
    Path("datacourt.yaml").write_text("redact: true\n")
    with pytest.raises(LeakageError) as error_info:
        check_split(table, KFold(3), **MANIFEST_PROFILE)
    assert "im/" not in str(error_info.value)


def test_guarded_splitter_returns_clean_folds_and_raises_for_leaky_ones(table):
    arguments = DummyClassifier(), ROWS[:, None], table["label"]
    guarded = GuardedSplitter(GroupKFold(4), "labels.csv", **MANIFEST_PROFILE)
    expected = cross_val_score(*arguments, groups=table["object_id"], cv=GroupKFold(4))
    assert (cross_val_score(*arguments, groups=table["object_id"], cv=guarded) == expected).all()
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_score(*arguments, params={"groups": table["object_id"]}, cv=guarded)
        assert (routed == expected).all()
        assert len(cross_val_score(*arguments, cv=LeakFreeKFold(table, 3, **MANIFEST_PROFILE))) == 3
    with pytest.raises(LeakageError):
        cross_val_score(*arguments, groups=ROWS, cv=guarded)


@pytest.mark.parametrize("copy_search", [clone, lambda search: pickle.loads(pickle.dumps(search))])
def test_cloned_and_pickled_splitters_do_not_need_the_manifest_file(table, copy_search):
    def create_search(folds):
        return GridSearchCV(DummyClassifier(), {"strategy": ["prior", "uniform"]}, cv=folds)

    leaky_search, clean_search = (
        create_search(GuardedSplitter(KFold(3), "labels.csv", **MANIFEST_PROFILE)),
        create_search(LeakFreeKFold("labels.csv", 4, **MANIFEST_PROFILE)),
    )
    Path("labels.csv").unlink()
    assert copy_search(clean_search).fit(ROWS[:, None], table["label"]).n_splits_ == 4
    with pytest.raises(LeakageError, match="6 of 60"):
        copy_search(leaky_search).fit(ROWS[:, None], table["label"])


def test_a_subset_of_the_manifest_needs_rows_or_paths(table):
    selected_rows = np.random.default_rng(0).permutation(60)[:45]
    objects = table["object_id"].to_numpy()[selected_rows]
    with pytest.raises(DatacourtError, match="X has 45 rows, but DataFrame has 60"):
        LeakFreeKFold(table, **MANIFEST_PROFILE).split(selected_rows)
    for options, samples in [({"rows": selected_rows}, selected_rows), ({}, table.iloc[selected_rows])]:
        for train, test in LeakFreeKFold(table, **options, **MANIFEST_PROFILE).split(samples):
            assert set(objects[train]).isdisjoint(objects[test])
        guarded = GuardedSplitter(GroupKFold(3), table, **options, **MANIFEST_PROFILE)
        assert len(list(guarded.split(samples, groups=objects))) == 3
        with pytest.raises(LeakageError):
            guarded.split(samples, groups=ROWS[:45] // 3)


def test_leak_free_folds_cover_every_row_once_and_balance_the_classes(table):
    tests = [test for _, test in LeakFreeKFold(table, 5, **MANIFEST_PROFILE).split(table)]
    assert sorted(np.concatenate(tests)) == list(ROWS)
    assert [np.bincount(table["label"][test]).tolist() for test in tests] == [[6, 6]] * 5
    with pytest.raises(DatacourtError, match=r"cannot fill 21 folds.*20 components"):
        LeakFreeKFold(table, 21, **MANIFEST_PROFILE).split()
