import json

import pytest

from pytest_datacourt.checks.code_scan.detect import find_unguarded_splits
from pytest_datacourt.checks.code_scan.model import CodeSettings
from pytest_datacourt.core.findings import NotAssessed

IMPORTS = """\
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score, train_test_split
from pytest_datacourt import GuardedSplitter, LeakFreeKFold, check_split
"""


@pytest.fixture
def scan_files(tmp_path):
    def write_and_scan(files, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return find_unguarded_splits(tmp_path, CodeSettings(**settings))

    return write_and_scan


def make_notebook(*cells, language="python"):
    return json.dumps(
        {
            "metadata": {"kernelspec": {"language": language}},
            "cells": [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells],
        }
    )


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("GroupKFold(5).split(X, y, groups=frames)", "GroupKFold"),
        ("from sklearn.model_selection import ShuffleSplit as Cut\nCut()", "ShuffleSplit"),
        ("import sklearn.model_selection as ms\nms.StratifiedKFold()", "StratifiedKFold"),
        ("import torch\ntorch.utils.data.random_split(data, [8, 2])", "random_split"),
        ("from sklearn.model_selection import *\nLeaveOneOut()", "LeaveOneOut"),
        ("Folds = KFold\nFolds(5)", "KFold"),
        ("load_dataset('x').train_test_split(0.2)", "train_test_split"),
        ("model.fit(X, y, validation_split=0.2)", "validation_split"),
        ("cross_val_score(model, X, y, cv=5)", "cross_val_score"),
        ("folds = 5\ncross_val_score(model, X, y, cv=folds)", "cross_val_score"),
        ("GridSearchCV(model, grid)", "GridSearchCV"),
        ("cross_val_score(model, X, y, cv=KFold())", "KFold"),
        ("cv = KFold()\nGuardedSplitter(cv, m)\ncross_val_score(model, X, cv=cv)", "cross_val_score"),
        ("check_split(m, a, b)\na, b = train_test_split(X)", "train_test_split"),
        ("a, b = train_test_split(X)\ncheck_split(m, a, b)\na, b = train_test_split(Y)", "train_test_split"),
        ("def f(a, b):\n    check_split(m, a, b)\na, b = train_test_split(X)", "train_test_split"),
    ],
)
def test_unguarded_split_is_reported_on_its_line(scan_files, code, call):
    text = IMPORTS + code
    (finding,) = scan_files({"src/train.py": text}).findings
    assert (finding.file, finding.line, finding.call) == ("src/train.py", text.count("\n") + 1, call)


@pytest.mark.parametrize(
    "code",
    [
        "a, b = train_test_split(X)\ncheck_split(m, a, b)",
        "a, b = train_test_split(X)\ncheck_split(m, train=a.index, test=b.index)",
        "check_split(m, *train_test_split(X))",
        "a, b = train_test_split(X)\na = sorted(a)\nb = sorted(b)\ncheck_split(m, a, b)",
        "cv = KFold()\ncheck_split(m, cv)\ncross_val_score(model, X, cv=cv)",
        "cv = KFold()\ncv = GuardedSplitter(cv, m)\ncross_val_score(model, X, cv=cv)",
        "GridSearchCV(model, grid, cv=GuardedSplitter(GroupKFold(), m))",
        "cross_val_score(model, X, cv=LeakFreeKFold(m, 5))",
        "for i, (a, b) in enumerate(KFold().split(X)):\n    check_split(m, a, b)",
        "[check_split(m, a, b) for a, b in KFold().split(X)]",
        "if grouped:\n    cv = GroupKFold()\nelse:\n    cv = KFold()\ncheck_split(m, cv)",
        "def make():\n    return KFold()\ndef main():\n    check_split(m, make())",
        "class T:\n    def a(self): self.cv = KFold()\n    def b(self): check_split(m, self.cv)",
        "import pytest_datacourt as dc\ndc.check_split(m, KFold())",
    ],
)
def test_guarded_split_is_not_reported(scan_files, code):
    result = scan_files({"train.py": IMPORTS + code})
    assert result.findings == ()
    assert result.guarded >= 1


@pytest.mark.parametrize("inner", ["train_test_split(rest)", "next(KFold().split(rest))"])
def test_guarding_an_inner_split_does_not_guard_the_outer(scan_files, inner):
    code = f"rest, test = train_test_split(X)\na, b = {inner}\ncheck_split(m, a, b)"
    assert [finding.code for finding in scan_files({"t.py": IMPORTS + code}).findings] == [
        "train_test_split(X)"
    ]


def test_strings_comments_and_project_functions_are_not_splits(scan_files):
    result = scan_files(
        {
            "safe.py": "def train_test_split(rows):\n    return rows.train, rows.test",
            "use.py": "from safe import train_test_split\ntrain_test_split(rows)\n'KFold() \\d'  # KFold()",
            "fit.py": "model.fit(X, validation_split=0)",
        }
    )
    assert (result.findings, result.files_scanned) == ((), 3)


def test_allow_comment_applies_to_one_call(scan_files):
    result = scan_files(
        {"t.py": IMPORTS + "KFold(\n    3,  # datacourt: allow-split (toy data)\n)\nKFold(4)"}
    )
    assert ([finding.code for finding in result.findings], result.allowed) == (["KFold(4)"], 1)


def test_keys_ignore_line_numbers_and_distinguish_repeated_calls(scan_files):
    def get_finding_keys(code):
        return [
            key for finding in scan_files({"t.py": IMPORTS + code}).findings for key in finding.iter_keys([])
        ]

    before, after = get_finding_keys("KFold(3)"), get_finding_keys("\n\nKFold( 3 )\nKFold(3)")
    assert after[0] == before[0] != after[1]


def test_notebook_cells_have_one_namespace_and_may_contain_magics(scan_files):
    cells = make_notebook(
        ("markdown", "KFold()"),
        ("code", "%matplotlib inline\n!pip install a \\\n  b\nfiles = !ls\nKFold?\n" + IMPORTS),
        ("code", "%%bash\necho KFold()"),
        ("code", "cv = KFold(2)"),
        ("code", "%%time\ncheck_split(m, cv)\n%time a, b = train_test_split(X)"),
    )
    result = scan_files(
        {"a.ipynb": cells, "r.ipynb": make_notebook(("code", "x <- KFold()$y"), language="R")}
    )
    assert [(finding.cell, finding.line, finding.call) for finding in result.findings] == [
        (5, 3, "train_test_split")
    ]


def test_environments_hidden_directories_and_exclusions_are_skipped(scan_files):
    names = ["env/lib/a.py", ".tox/a.py", "old/deep/a.py", "src/a.py", "src/a_test.py", "tools/a.py"]
    files = dict.fromkeys(names, "KFold()") | {"env/pyvenv.cfg": ""}
    exclude = ("old/", "*_test.py")
    assert [finding.file for finding in scan_files(files, exclude=exclude).findings] == [
        "src/a.py",
        "tools/a.py",
    ]
    assert [finding.file for finding in scan_files(files, include=("tools",)).findings] == ["tools/a.py"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"notes.txt": ""}, "no Python file"),
        ({"good.py": "", "old.py": "\nprint 'x'"}, "old.py:2: does not parse"),
        ({"nul.py": "\0"}, "nul.py"),
        ({"cut.ipynb": '{"cells": ['}, "cut.ipynb: cannot be read"),
        ({"a.ipynb": make_notebook(("code", "x = ("))}, "cell 1 does not parse"),
    ],
)
def test_unreadable_code_is_not_assessed(scan_files, files, reason):
    result = scan_files(files)
    assert isinstance(result, NotAssessed)
    assert reason in result.reason
