"""Settings, results, finding and metric of the coverage check."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import CheckResult, EvidenceType, Finding, FindingKey, Stage, need
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import humanize_name
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

NO_REGION = -1

PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
MapSize = Annotated[int, Meta(ge=10, le=20_000)]


class CoverageSettings(Struct, frozen=True, kw_only=True):
    """Thresholds for coverage gaps. A region is a k-means cluster of the image embeddings."""

    min_images: Annotated[int, Meta(ge=10)] = 10
    """With fewer distinct images, coverage is not assessed."""
    max_regions: Annotated[int, Meta(ge=1, le=1000)] = 100
    """The maximum number of regions."""

    class_size: Count = 30
    """A class with fewer rows is a `small_class` gap."""
    class_median_share: PositiveFraction = 0.5
    """A class smaller than this fraction of the median class size is a `small_class` gap."""
    mode_share: PositiveFraction = 0.08
    """A region that holds less than this fraction of its majority class can be a `weak_mode` gap."""
    boundary_purity: PositiveFraction = 0.6
    """A region whose majority class has less than this fraction of its rows can be a `boundary` gap."""
    blind_spot_rows: Count = 15
    """A region with at least this many training rows and no evaluation row is a `blind_spot` gap."""
    sparse_density: PositiveFraction = 0.8
    """A region whose density is below this fraction of the median density is a `sparse_region` gap."""
    common_condition: PositiveFraction = 0.12
    """A `condition` gap needs the capture condition in at least this fraction of the other classes' rows."""
    rare_condition: Annotated[float, Meta(ge=0, le=1)] = 0.03
    """A `condition` gap needs the capture condition in at most this fraction of the class's own rows."""

    medium_priority: PositiveFraction = 0.5
    """The priority score (0 to 1) from which a gap has medium priority."""
    high_priority: PositiveFraction = 0.7
    """The priority score (0 to 1) from which a gap has high priority."""

    map_samples: MapSize = 1500
    """The number of images that t-SNE embeds for the map. The others are placed by their neighbors."""
    deep_map_samples: MapSize = 6000
    """Replaces `map_samples` in the `deep` profile."""


class GapKind(StrEnum):
    """The comment on each member defines the `value` and the `reference` of its gaps."""

    SMALL_CLASS = "small_class"  # the class size; the target size
    WEAK_MODE = "weak_mode"  # the fraction of the class in the region; the target fraction
    BOUNDARY = "boundary"  # the purity of the region; `boundary_purity`
    BLIND_SPOT = "blind_spot"  # the evaluation rows in the region (0); the count expected of a uniform split
    SPARSE_REGION = "sparse_region"  # the density of the region; the median density
    CONDITION = "condition"  # the condition's fraction in this class; its fraction in the other classes


class GapLevel(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


class CoverageGap(Finding, frozen=True, kw_only=True):
    """One recommendation of the collection plan. `rows` are a few examples.

    For a missing condition, they are rows of other classes that have it. Regions are recomputed in every
    run, so a gap is identified by its kind, labels and condition, and merges the regions with that key.
    """

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("coverage-gap",)
    stages = (Stage.COVERAGE,)

    kind: GapKind
    level: GapLevel
    priority: float  # 0 to 1
    quantity: tuple[int, int]  # the minimum and maximum number of images to collect
    # One class, two for a boundary, or none in an unlabeled dataset.
    labels: Annotated[tuple[str, ...], Redaction.LABEL]
    # For GapKind.CONDITION, such as "low_light" or "soft_focus".
    condition: Annotated[str, Redaction.KEEP] = ""
    regions: tuple[int, ...] = ()  # indices into `Coverage.regions`
    count: int  # the current number of rows in the class, condition or regions
    value: float
    reference: float

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "coverage-gap", self.kind, self.condition, *self.labels

    def format_message(self, manifest: Manifest) -> str:
        labels = " and ".join(f"'{label}'" for label in self.labels) or "the dataset"
        subject = {
            GapKind.SMALL_CLASS: f"of {labels}, which has only {self.count:,}",
            GapKind.WEAK_MODE: f"of {labels} in a region that holds only {self.value:.0%} of the class",
            GapKind.BOUNDARY: f"that distinguish {labels}, in a region where they mix",
            GapKind.BLIND_SPOT: f"of {labels} for evaluation, in a region that has only training rows",
            GapKind.SPARSE_REGION: f"of {labels} in a sparse region",
            GapKind.CONDITION: f"of {labels} in {humanize_name(self.condition)}: "
            f"{self.value:.0%} of it, {self.reference:.0%} of other classes",
        }[self.kind]
        min_count, max_count = self.quantity
        return f"collect {min_count:,} to {max_count:,} images {subject} ({self.level} priority)"

    def format_fix(self, audit: "Audit") -> str | None:
        """Return None: the message already says what to collect."""
        return None

    def get_location(self, manifest: Manifest) -> None:
        """Return None: the finding is about a class, not about its first row."""


class Region(Struct, frozen=True, kw_only=True):
    """A cluster of rows with similar embeddings."""

    size: int
    classes: Annotated[Mapping[str, int], Redaction.LABEL]  # in descending order; empty without labels
    splits: Annotated[Mapping[str, int], Redaction.PARTITION]
    purity: float | None  # the majority class's fraction of the labeled rows
    density: float  # the mean cosine between the members and their centroid
    examples: tuple[int, ...]  # the rows nearest to the centroid
    is_distinct: bool = True  # whether `density` exceeds the cosine to the nearest other centroid


class Coverage(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC
    per_row_fields = ("region_of_row",)

    regions: tuple[Region, ...]  # largest first
    region_of_row: tuple[int, ...]  # NO_REGION for an unreadable row
    gaps: tuple[CoverageGap, ...]  # the collection plan, by descending priority
    kinds_checked: tuple[GapKind, ...]  # the others need labels or splits that the manifest lacks
    # Each row's (x, y) from 0 to 1, or None for an unreadable row. None if no map was requested.
    map: tuple[tuple[float, float] | None, ...] | None = None


METRICS = (
    Metric(
        "coverage_gaps_high",
        Kind.COUNT,
        "High-priority gaps in the collection plan.",
        lambda audit, query: FindingAggregate(
            [gap for gap in need(audit.coverage).gaps if gap.level is GapLevel.HIGH]
        ),
        ("scope",),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.COVERAGE,),
    ),
)
