"""The `Metric` type, and helpers for the functions that measure metrics."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import Struct

from pytest_datacourt.core.findings import Cause, EvidenceType, Finding, NotAssessed, NotAssessedError, Stage
from pytest_datacourt.core.names import match_column
from pytest_datacourt.core.rules import Query, Value
from pytest_datacourt.errors import suggest_closest_name

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Assessment, Audit

FindingType = TypeVar("FindingType", bound=Finding)


class Kind(StrEnum):
    """The type of a metric's value. It determines the operators and the values that a rule may use.

    Attributes:
        COUNT: A non-negative integer.
        FRACTION: A number from 0 to 1. A rule may write it as a percentage.
        NUMBER: Any number.
        LEVEL: One of the metric's ordered `levels`.
        NAMES: A set of names, for the operators `includes` and `==`.
        TEXT: A string, for the operators `==` and `!=`.
    """

    COUNT = "count"
    FRACTION = "fraction"
    NUMBER = "number"
    LEVEL = "level"
    NAMES = "names"
    TEXT = "text"


class FindingAggregate(Struct, frozen=True):
    """A metric value that is computed from findings, after the suppressed ones have been removed."""

    findings: Sequence[Finding]
    total: Callable[[Sequence[Any]], Value] = len  # computes the value from the remaining findings
    # Whether the value is a minimum or a maximum, so that each finding meets or breaks the rule by itself.
    is_extreme: bool = False
    # Set if only part of the data could be checked: `findings` can then break a rule, but not meet it.
    incomplete: NotAssessed | None = None


class Metric(Struct, frozen=True):
    """A named quantity that contract rules can test. A plugin returns metrics from `datacourt_metrics`.

    Attributes:
        name: The name that rules use, in lowercase.
        kind: The type of the value.
        description: One sentence for `datacourt metrics`, the JSON Schema and the HTML report.
        measure: A function `(audit, query)` that returns the value. `query.column` and `query.splits` are
            the rule's filters. Read stage results with `need`, which makes the metric not measurable if
            the stage did not run. Any other exception, or NaN, fails the metric's rules with exit status 2.
        accepts: The rule keys that the metric supports, from "column", "splits" and "scope".
        levels: The values of a `Kind.LEVEL` metric, from best to worst.
        evidence: What the value is based on: a measurement, a heuristic or a model.
        requires: The stages whose results `measure` reads. A rule on the metric enables the optional
            stages "code" and "privacy", and adds its `column` to the stages "watched" and "holdout".
        gap_unit: "seconds" or "metres" if a lower bound on the metric declares a minimum gap between
            splits, within which rows are leaks.
        is_minimum: Whether no part of the dataset can have a smaller value than the whole dataset.
        compares_splits: Whether one name in `splits` is compared with all earlier splits, and several
            names only with each other.
        format_fix: A function `(audit)` that returns the fix for a broken rule, if no finding supplies one.
    """

    name: str
    kind: Kind
    description: str
    measure: Callable[["Audit", Query], Value | FindingAggregate]
    accepts: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    evidence: EvidenceType = EvidenceType.MEASURED
    requires: tuple[Stage, ...] = ()
    gap_unit: str | None = None
    is_minimum: bool = False
    compares_splits: bool = False
    format_fix: Callable[["Audit"], str] | None = None

    def compute(self, assessment: "Assessment", query: Query) -> Value | FindingAggregate:
        """Call `measure`, which is annotated with the public `Audit` but runs before the outcomes exist."""
        return self.measure(cast("Audit", assessment), query)


def count_rows_in_splits(audit: "Audit", query: Query) -> int:
    """Count the rows that `query` covers. Raise NotAssessedError if one of its splits has no rows."""
    split_sizes, split_order = audit.census.split_sizes, audit.manifest.split_order
    for split in query.splits:
        if split not in split_sizes:
            hint = f" {suggest_closest_name(split, split_order)}" if split_order else ""
            raise NotAssessedError(Cause.DATA, f"split '{split}' has no rows, so nothing was checked.{hint}")
    return sum(split_sizes[split] for split in query.splits) or len(audit.manifest)


def filter_by_splits(audit: "Audit", query: Query, findings: Sequence[FindingType]) -> Sequence[FindingType]:
    """Return the `findings` that have a row in `query.splits`. Raise NotAssessedError for an empty split."""
    count_rows_in_splits(audit, query)
    splits = audit.manifest.splits
    if not query.splits or splits is None:
        return findings
    return [finding for finding in findings if any(splits[row] in query.splits for row in finding.rows)]


def count_distinct_rows(findings: Sequence[Finding]) -> int:
    """Count the distinct first rows of `findings`."""
    return len({finding.rows[0] for finding in findings})


def resolve_column(audit: "Audit", name: str) -> str:
    """Return the manifest's spelling of the column `name`. Raise NotAssessedError if there is none."""
    columns = {*audit.manifest.table, *audit.manifest.groups}
    column = match_column(name, columns)
    if column is None:
        hint = suggest_closest_name(name, columns)
        raise NotAssessedError(Cause.FAILURE, f"the manifest has no column '{name}'. {hint}")
    return column
