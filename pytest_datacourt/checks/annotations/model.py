"""Metrics of the annotations. Their finding type is in `manifest.model`, because the readers create it."""

from typing import TYPE_CHECKING

from pytest_datacourt.core.findings import Cause, NotAssessedError, Stage, need
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, filter_by_splits
from pytest_datacourt.core.rules import Query

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


def _count_annotation_versions(audit: "Audit", query: Query) -> int:
    if not audit.census.annotation_versions:
        raise NotAssessedError(Cause.KIND, "the manifest has no annotation versions")
    return len(audit.census.annotation_versions)


METRICS = (
    Metric(
        "annotation_faults",
        Kind.COUNT,
        "Labels that differ only by case or spaces; boxes, class ids and mask values out of bounds.",
        lambda audit, query: FindingAggregate(filter_by_splits(audit, query, need(audit.annotations))),
        ("splits", "scope"),
        requires=(Stage.ANNOTATIONS,),
    ),
    Metric(
        "annotation_versions",
        Kind.COUNT,
        "The number of distinct values in the annotation version column.",
        _count_annotation_versions,
        requires=(Stage.CENSUS,),
    ),
)
