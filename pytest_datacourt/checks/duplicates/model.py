"""The settings, result, findings and metrics of duplicate detection."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.commands import format_review_command
from pytest_datacourt.core.findings import Finding, FindingKey, Stage, need
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, filter_by_splits
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_count, format_list
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

PositiveFraction = Annotated[float, Meta(gt=0, le=1)]

_MAX_LISTED_ROWS = 3


class DuplicateSettings(Struct, frozen=True, kw_only=True):
    """The extent of the duplicate search, and the thresholds at which two images are copies."""

    candidates: Annotated[int, Meta(ge=1, le=50)] = 3
    """The number of most similar images to verify for each image. Documents get four times as many."""
    least_likeness: PositiveFraction = 0.91
    """The minimum cosine similarity, up to 1, of a pair that is verified. Lower finds more and is slower."""
    least_overlap: PositiveFraction = 0.45
    """The minimum fraction of the smaller view that both images of a pair must contain."""
    least_texture: Annotated[int, Meta(ge=1)] = 500
    """The minimum area of matching texture, in pixels, for `least_match` to apply."""
    least_match: PositiveFraction = 0.96
    """The minimum correlation of aligned detail for a copy. It rises below twice `least_texture`."""
    smooth_match: PositiveFraction = 0.985
    """The minimum correlation for a copy among photos of smooth objects, which have little texture."""
    plain_match: PositiveFraction = 0.995
    """The minimum correlation for a copy among flat shapes, whose colors must match too."""
    most_conflict: PositiveFraction = 0.05
    """The maximum fraction of a copy's detail that may clearly differ, for example under a watermark."""
    word_match: PositiveFraction = 0.8
    """For documents: the minimum correlation in the word that differs most. It rises for blurry text."""


class DuplicateType(StrEnum):
    EXACT = "exact"  # equal bytes or equal pixels
    TRANSFORMED = "transformed"  # an identified edit, such as resizing, mirroring or cropping
    NEAR = "near"  # no identified edit, as after recompression


class DuplicateLink(Struct, frozen=True, kw_only=True, gc=False):
    """A match between two manifest rows. The field names are stored in audit.json."""

    row: int
    source: int  # the other row
    closeness: DuplicateType
    relation: Annotated[str, Redaction.KEEP]  # what `row` is of `source`, such as "a mirrored crop"
    match: float  # the correlation of the aligned detail; 1 for exact duplicates
    overlap: float  # the fraction of the larger view that both images contain


class DuplicateCluster(Finding, frozen=True, kw_only=True):
    """Rows whose images are duplicates of each other. The first is the root: the one with the most pixels."""

    key_kinds = ("duplicate",)
    stages = (Stage.DUPLICATES,)

    id: Annotated[str, Redaction.KEEP]
    lineage: tuple[DuplicateLink, ...]  # a spanning tree, with parents before their children
    conflicting_labels: Annotated[tuple[str, ...], Redaction.LABEL]  # empty if the labels agree
    is_chain: bool  # adjacent images match but the two ends do not, as in a slow pan

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (("duplicate", row_keys[row]) for row in self.rows)

    def format_message(self, manifest: Manifest) -> str:
        splits = {manifest.splits[row] for row in self.rows} if manifest.splits else set()
        file_count = format_count(len(self.rows), "file")
        parts = [
            self.id,
            f"{file_count} in a chain" if self.is_chain else file_count,
            ", ".join(split for split in manifest.split_order if split in splits),
            f"labels conflict ({format_list(self.conflicting_labels)})" if self.conflicting_labels else "",
            format_list((manifest.format_row(row) for row in self.rows), _MAX_LISTED_ROWS),
        ]
        return "  ".join(filter(None, parts))

    def format_fix(self, audit: "Audit") -> str | None:
        return "keep one file of each family"


class LabelConflict(Finding, frozen=True, kw_only=True):
    """A cluster whose labels differ. It has its own keys, so relabeling an old copy is a new finding."""

    key_kinds = ("label-conflict",)
    stages = (Stage.DUPLICATES,)

    family: DuplicateCluster

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (("label-conflict", row_keys[row]) for row in self.rows)

    def format_message(self, manifest: Manifest) -> str:
        return self.family.format_message(manifest)

    def format_fix(self, audit: "Audit") -> str | None:
        return format_review_command("review", audit)


def find_label_conflicts(families: Sequence[DuplicateCluster]) -> list[LabelConflict]:
    return [
        LabelConflict(rows=family.rows, family=family) for family in families if family.conflicting_labels
    ]


class DuplicateResult(Struct, frozen=True, kw_only=True):
    families: tuple[DuplicateCluster, ...]
    possible_copies: tuple[DuplicateLink, ...]  # pairs that correlate, but in too few pixels to be sure
    reopened_count: int  # the number of files that this run read a second time for verification


def _compute_duplicate_rate(audit: "Audit", query: Query) -> FindingAggregate:
    return FindingAggregate(
        need(audit.duplicates).families,
        lambda clusters: sum(len(cluster.rows) - 1 for cluster in clusters) / len(audit.manifest),
    )


METRICS = (
    Metric(
        "duplicate_families",
        Kind.COUNT,
        "The number of families: sets of rows whose images are exact or edited copies.",
        lambda audit, query: FindingAggregate(
            filter_by_splits(audit, query, need(audit.duplicates).families)
        ),
        ("splits", "scope"),
        requires=(Stage.DUPLICATES,),
    ),
    Metric(
        "duplicate_rate",
        Kind.FRACTION,
        "The fraction of rows that are family members other than the first.",
        _compute_duplicate_rate,
        ("scope",),
        requires=(Stage.DUPLICATES,),
    ),
    Metric(
        "duplicate_label_conflicts",
        Kind.COUNT,
        "The number of families whose members have different labels.",
        lambda audit, query: FindingAggregate(
            filter_by_splits(audit, query, find_label_conflicts(need(audit.duplicates).families))
        ),
        ("splits", "scope"),
        requires=(Stage.DUPLICATES,),
    ),
)
