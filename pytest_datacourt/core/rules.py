"""The record types of contracts, their rules, and the outcome of each rule."""

from enum import StrEnum
from typing import Annotated

from msgspec import Struct

from pytest_datacourt.core.findings import Cause, Finding, NotAssessed
from pytest_datacourt.core.redaction import Redaction

Value = int | float | str | tuple[str, ...]


class Operator(StrEnum):
    LESS_EQUAL = "<="
    LESS = "<"
    GREATER_EQUAL = ">="
    GREATER = ">"
    EQUAL = "=="
    NOT_EQUAL = "!="
    INCLUDES = "includes"


class Severity(StrEnum):
    """Whether an unmet rule fails the run or only warns."""

    ERROR = "error"
    WARN = "warn"


class Scope(StrEnum):
    """Whether a rule counts all findings, or only those that the base does not have."""

    ALL = "all"
    NEW = "new"


class Query(Struct, frozen=True, kw_only=True):
    """The part of the dataset that a rule applies to. The default is the whole dataset."""

    column: Annotated[str | None, Redaction.KEEP] = None
    splits: Annotated[tuple[str, ...], Redaction.KEEP] = ()


class Rule(Struct, frozen=True, kw_only=True):
    """The requirement `metric op value`, declared at `file:line`."""

    name: Annotated[str, Redaction.KEEP]  # the name of the pytest item; unique in its contract
    metric: Annotated[str, Redaction.KEEP]
    op: Operator
    value: Annotated[Value, Redaction.KEEP]
    query: Query = Query()
    severity: Severity = Severity.ERROR
    scope: Scope = Scope.ALL
    if_applicable: bool = False  # skip the rule if the profile or the manifest type has no such metric
    file: Annotated[str, Redaction.KEEP]
    line: int


class Contract(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    file: str  # formatted for messages
    rules: tuple[Rule, ...]


class Status(StrEnum):
    MET = "met"
    BROKEN = "broken"
    NOT_MEASURABLE = "not measurable"
    LEFT_OUT = "left out"  # skipped because of `if_applicable`


class Outcome(Struct, frozen=True, kw_only=True):
    """The result of evaluating one rule."""

    rule: Rule
    status: Status
    value: Annotated[Value | NotAssessed, Redaction.METRIC_VALUE]
    findings: tuple[Finding, ...] = ()  # those that count against the rule
    waived: int = 0  # the number of findings that a waiver suppresses
    inherited: int = 0  # the number of other findings that the base suppresses

    @property
    def fails(self) -> bool:
        """Whether the outcome fails the run. A crash does, even if the rule's severity is `warn`."""
        has_crashed = isinstance(self.value, NotAssessed) and self.value.cause is Cause.FAILURE
        return has_crashed or (self._is_unmet and self.rule.severity is Severity.ERROR)

    @property
    def warns(self) -> bool:
        return self._is_unmet and not self.fails

    @property
    def _is_unmet(self) -> bool:
        return self.status in (Status.BROKEN, Status.NOT_MEASURABLE)


def list_filters(query: Query, scope: Scope) -> list[str]:
    """Return the column, the splits and "new", where set. They distinguish rules on the same metric."""
    filters = [query.column, *query.splits] if query.column else list(query.splits)
    if scope is Scope.NEW:
        filters.append("new")
    return filters
