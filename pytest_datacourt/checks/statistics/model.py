"""Results, findings and metrics of the manifest statistics, and the dataset profile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from pytest_datacourt.core.commands import format_split_command
from pytest_datacourt.core.findings import (
    Cause,
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessedError,
    Stage,
)
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, count_rows_in_splits
from pytest_datacourt.core.redaction import MappingRedaction, Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_count
from pytest_datacourt.manifest.model import TRAIN, Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


class RepeatedId(Finding, frozen=True, kw_only=True):
    """An image id or a file that several rows list."""

    key_kinds = ("repeated-id",)
    stages = (Stage.CENSUS,)

    id: Annotated[str, Redaction.ID]

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        return (("repeated-id", row_keys[row]) for row in self.rows)

    def format_message(self, manifest: Manifest) -> str:
        return f"'{self.id}' is listed {len(self.rows):,} times ({manifest.format_lines(self.rows)})"

    def format_fix(self, audit: "Audit") -> str | None:
        return "keep one row for each id or file"


class ClassSize(Finding, frozen=True, kw_only=True):
    """The size of one class. It is a finding so that a rule on class sizes can be waived per class."""

    key_kinds = ("class-size",)
    stages = (Stage.CENSUS,)

    rows: tuple[int, ...] = ()
    label: Annotated[str, Redaction.LABEL]
    count: int

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "class-size", self.label

    def format_message(self, manifest: Manifest) -> str:
        return f"class '{self.label}' has {format_count(self.count, 'image')}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "collect more of these classes, or merge or drop them"


class ManifestStatistics(CheckResult, frozen=True, kw_only=True):
    """Counts over the manifest's cells."""

    evidence = EvidenceType.MEASURED

    split_sizes: Annotated[Mapping[str, int], Redaction.PARTITION]  # the key "" counts rows without a split
    # Row counts by split and then by class. Empty if the manifest has no classes.
    class_sizes: Annotated[
        Mapping[str, Mapping[str, int]], MappingRedaction(Redaction.PARTITION, Redaction.LABEL)
    ]
    repeated_ids: tuple[RepeatedId, ...]
    unknown_provenance: int  # rows with neither a source nor a license
    annotators: Annotated[Mapping[str, int], Redaction.ID]
    annotation_versions: Annotated[Mapping[str, int], Redaction.ID]

    @property
    def unknown_provenance_fraction(self) -> float:
        return self.unknown_provenance / sum(self.split_sizes.values())

    @property
    def imbalance(self) -> float:
        """The size of the largest class divided by that of the smallest, or 1 without classes."""
        sizes = self.get_class_sizes()
        return sizes[-1].count / sizes[0].count if sizes else 1.0

    def get_class_sizes(self, splits: Sequence[str] = ()) -> tuple[ClassSize, ...]:
        """Return every class of the manifest with its size in `splits` (default: all), smallest first."""
        selected_sizes = [self.class_sizes.get(split, {}) for split in splits or self.class_sizes]
        labels = {label for sizes in self.class_sizes.values() for label in sizes}
        totals = sorted((sum(sizes.get(label, 0) for sizes in selected_sizes), label) for label in labels)
        return tuple(ClassSize(label=label, count=count) for count, label in totals)


class DatasetProfile(Struct, frozen=True, kw_only=True):
    """The dataset profile, from which drift between versions is measured. It does not identify a dataset."""

    rows: int
    # For each measured attribute ("class", "split", "light", "file_format"...), the fraction of each value.
    mixes: Annotated[Mapping[str, Mapping[str, float]], Redaction.CLEAR]
    embedder: Annotated[str, Redaction.KEEP] = ""  # centroids of different embedders are not comparable
    dispersion: float | None = None  # 1 - the mean cosine between the embeddings and their centroid
    # The mean embedding of each class, and of all rows under the key "", projected to a fixed dimension.
    centroids: Annotated[Mapping[str, tuple[float, ...]], Redaction.CLEAR] = {}


class DriftLevel(StrEnum):
    NONE = "none"
    MODERATE = "moderate"
    STRONG = "strong"


def _select_drift_redaction(drift: "Drift") -> Redaction:
    match drift.trait:
        case "class" | "centroid":
            return Redaction.LABEL
        case "split":
            return Redaction.PARTITION
        case "resolution" | "aspect_ratio" | "file_format" | "light" | "contrast" | "focus" | "colour":
            return Redaction.KEEP
    return Redaction.HIDE


class Drift(Struct, frozen=True, kw_only=True):
    """The change of one attribute or centroid between two dataset profiles."""

    trait: Annotated[str, Redaction.KEEP]  # a key of `DatasetProfile.mixes`, or "centroid"
    # The value whose fraction changed the most, or the centroid's class ("" for all rows).
    subject: Annotated[str, _select_drift_redaction]
    amount: float  # Jensen-Shannon divergence in bits, or 10 x (1 - cosine) for a centroid
    level: DriftLevel


def _get_split_names(audit: "Audit", query: Query) -> tuple[str, ...]:
    manifest = audit.manifest
    has_folds = len(set(manifest.folds or ()) - {""}) > 1
    # Cross-validation trains on every fold in turn, so folds count as a training split.
    if has_folds and TRAIN not in manifest.split_order:
        return (TRAIN, *manifest.split_order)
    return manifest.split_order


def _get_class_sizes(audit: "Audit", query: Query) -> tuple[ClassSize, ...]:
    count_rows_in_splits(audit, query)  # raises NotAssessedError for a split without rows
    sizes = audit.census.get_class_sizes(query.splits)
    if not sizes:
        raise NotAssessedError(Cause.KIND, "the manifest has no class labels")
    return sizes


def _measure_min_class_size(audit: "Audit", query: Query) -> FindingAggregate:
    def compute_minimum(sizes: Sequence[ClassSize]) -> float:
        return min((size.count for size in sizes), default=math.inf)

    return FindingAggregate(_get_class_sizes(audit, query), compute_minimum, is_extreme=True)


def _measure_imbalance(audit: "Audit", query: Query) -> FindingAggregate:
    all_sizes = _get_class_sizes(audit, query)
    max_count = all_sizes[-1].count

    def compute_ratio(sizes: Sequence[ClassSize]) -> float:
        return max((max_count / size.count if size.count else math.inf for size in sizes), default=1.0)

    return FindingAggregate(all_sizes, compute_ratio, is_extreme=True)


METRICS = (
    Metric(
        "samples",
        Kind.COUNT,
        "The number of rows.",
        count_rows_in_splits,
        ("splits",),
        requires=(Stage.CENSUS,),
    ),
    Metric(
        "duplicate_image_ids",
        Kind.COUNT,
        "Image ids, or files, that are listed more than once.",
        lambda audit, query: FindingAggregate(audit.census.repeated_ids),
        ("scope",),
        requires=(Stage.CENSUS,),
    ),
    Metric(
        "required_splits",
        Kind.NAMES,
        "The splits that have rows. Folds count as `train`.",
        _get_split_names,
        format_fix=lambda audit: f"add a split column, or make one: {format_split_command(audit)}",
    ),
    Metric(
        "min_images_per_class",
        Kind.COUNT,
        "The size of the smallest class.",
        _measure_min_class_size,
        ("splits",),
        requires=(Stage.CENSUS,),
        is_minimum=True,
    ),
    Metric(
        "class_imbalance_ratio",
        Kind.NUMBER,
        "The size of the largest class divided by that of the smallest.",
        _measure_imbalance,
        ("splits",),
        requires=(Stage.CENSUS,),
    ),
    Metric(
        "provenance_unknown_fraction",
        Kind.FRACTION,
        "The fraction of rows with neither a source nor a license.",
        lambda audit, query: audit.census.unknown_provenance_fraction,
        requires=(Stage.CENSUS,),
    ),
    Metric(
        "manifest_sha256",
        Kind.TEXT,
        "The SHA-256 of the manifest, for pinning its contents.",
        lambda audit, query: audit.manifest.sha256,
    ),
)
