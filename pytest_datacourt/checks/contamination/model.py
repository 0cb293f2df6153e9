"""Settings, results, findings and metrics of the comparison with reference sets."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import (
    Cause,
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessed,
    Stage,
    need,
)
from pytest_datacourt.core.metrics import (
    FindingAggregate,
    Kind,
    Metric,
    count_distinct_rows,
    filter_by_splits,
)
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query, Value
from pytest_datacourt.core.text import format_capped_lines, format_count, format_list, humanize_name
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

Fraction = Annotated[float, Meta(ge=0, le=1)]

_MAX_LISTED_OVERLAPS = 20


class ContaminationSettings(Struct, frozen=True, kw_only=True):
    """The comparison with the datasets that `references` names."""

    minor_share: Fraction = 0.01
    """The largest overlap that counts as minor, as a fraction of the rows of the smaller set."""


class ContaminationLevel(StrEnum):
    CLEAN = "clean"
    MINOR_OVERLAP = "minor_overlap"
    CONTAMINATED = "contaminated"


class Overlap(Finding, frozen=True, kw_only=True):
    """A row whose image, or a near duplicate of it, is also in a reference set."""

    key_kinds = ("contamination",)
    stages = (Stage.CONTAMINATION,)

    reference: Annotated[str, Redaction.KEEP]  # the name of the reference manifest
    reference_path: Annotated[str, Redaction.HIDE]
    is_exact: bool

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "contamination", row_keys[self.rows[0]]

    def format_message(self, manifest: Manifest) -> str:
        kind = "exact" if self.is_exact else "edited"
        return (
            f"{manifest.paths[self.rows[0]]} is an {kind} copy of {self.reference_path} in {self.reference}"
        )

    def format_fix(self, audit: "Audit") -> str | None:
        return "remove these rows, or report no score on the reference set"


class Contamination(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.MEASURED

    references: Annotated[tuple[str, ...], Redaction.KEEP]
    reference_rows: int
    unreadable: int  # reference rows whose image could not be read
    rows: int  # of the audited dataset
    overlaps: tuple[Overlap, ...]
    minor_share: float

    def compute_level(self, overlaps: Sequence[Finding]) -> ContaminationLevel:
        """Rate `overlaps` against the smaller set, so that a benchmark inside a huge dataset is not minor."""
        if not overlaps:
            return ContaminationLevel.CLEAN
        is_minor = len(overlaps) <= self.minor_share * min(self.rows, self.reference_rows)
        return ContaminationLevel.MINOR_OVERLAP if is_minor else ContaminationLevel.CONTAMINATED

    @property
    def level(self) -> ContaminationLevel:
        return self.compute_level(self.overlaps)


def format_contamination_summary(contamination: Contamination) -> str:
    summary = (
        f"Contamination: {humanize_name(contamination.level)}. "
        f"{len(contamination.overlaps):,} of {contamination.rows:,} rows "
        f"are among the {contamination.reference_rows:,} of {format_list(contamination.references)}."
    )
    if contamination.unreadable:
        summary += f" {format_count(contamination.unreadable, 'reference file')} could not be read."
    return summary


def format_contamination_report(contamination: Contamination, audit: "Audit") -> list[str]:
    """Return the summary, followed by one line for each of the first overlaps."""

    def format_overlap(overlap: Overlap) -> str:
        return overlap.format_with_location(audit.manifest)

    return [
        format_contamination_summary(contamination),
        *format_capped_lines(contamination.overlaps, _MAX_LISTED_OVERLAPS, format_overlap),
    ]


def _aggregate_overlaps(
    audit: "Audit", query: Query, compute_value: Callable[[Sequence[Finding]], Value]
) -> FindingAggregate:
    """The result is only a lower bound if a file of the dataset or of a reference set was unreadable."""
    contamination = need(audit.contamination)
    unreadable_count = contamination.unreadable + len(
        filter_by_splits(audit, query, need(audit.inventory).unreadable)
    )
    reason = (
        f"{unreadable_count:,} of the images of the dataset and its references could not be read, "
        "so further overlaps cannot be ruled out. Repair or remove those rows."
    )
    return FindingAggregate(
        filter_by_splits(audit, query, contamination.overlaps),
        compute_value,
        incomplete=NotAssessed(Cause.DATA, reason) if unreadable_count else None,
    )


METRICS = (
    Metric(
        "contaminated_samples",
        Kind.COUNT,
        "Rows whose image, or a copy of it, is in one of the `references` sets.",
        lambda audit, query: _aggregate_overlaps(audit, query, count_distinct_rows),
        ("splits", "scope"),
        requires=(Stage.INVENTORY, Stage.CONTAMINATION),
    ),
    Metric(
        "contamination_level",
        Kind.LEVEL,
        "The overlap with the `references` sets. By default, at most 1% of the smaller set is minor.",
        lambda audit, query: _aggregate_overlaps(audit, query, need(audit.contamination).compute_level),
        ("splits", "scope"),
        tuple(ContaminationLevel),
        requires=(Stage.INVENTORY, Stage.CONTAMINATION),
    ),
)
