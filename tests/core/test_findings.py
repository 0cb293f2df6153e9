"""Every built-in finding type declares all of its behavior."""

from collections import Counter

import pytest

from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.findings import Finding, Stage, get_stages_by_key_kind, list_finding_types

BUILTIN_FINDING_TYPES = [
    finding_type
    for finding_type in list_finding_types()
    if finding_type.__module__.startswith("pytest_datacourt.")
]
ABSTRACT_MEMBERS = [
    name for name, member in vars(Finding).items() if getattr(member, "__isabstractmethod__", False)
]


@pytest.mark.parametrize("finding_type", BUILTIN_FINDING_TYPES, ids=lambda type_: type_.__name__)
def test_finding_type_overrides_every_abstract_member(finding_type):
    assert {"key_kinds", "stages", "format_message", "format_fix"} < set(ABSTRACT_MEMBERS)
    inherited_names = [
        name for name in ABSTRACT_MEMBERS if getattr(finding_type, name) is getattr(Finding, name)
    ]
    assert inherited_names == []
    # An annotation without ClassVar would turn these into fields, which audit.json dumps.
    assert {"key_kinds", "stages"}.isdisjoint(finding_type.__struct_fields__)


def test_each_key_kind_is_declared_by_one_finding_type():
    declaration_counts = Counter(
        kind for finding_type in BUILTIN_FINDING_TYPES for kind in vars(finding_type).get("key_kinds", ())
    )
    assert set(declaration_counts.values()) == {1}
    assert get_stages_by_key_kind()["copy-leak"] == (Stage.LEAKAGE,)


def test_each_stage_is_an_audit_field():
    assert set(Stage) <= set(Audit.__struct_fields__)
