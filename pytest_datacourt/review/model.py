"""The records of review: decisions, ledger entries and the queue.

The field names of the ledger's events, of EntryBody, ReviewDecision and CopyKey are hashed and stored. They
must not change.
"""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, ClassVar, get_args

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import EvidenceType
from pytest_datacourt.core.redaction import MappingRedaction, Redaction
from pytest_datacourt.core.rules import Value
from pytest_datacourt.triage.model import ReviewItem, ReviewStatus

LEDGER_FORMAT_VERSION = 1


class Choice(StrEnum):
    KEEP = "keep"
    RELABEL = "relabel"
    REMOVE = "remove"
    UNSURE = "unsure"
    ESCALATE = "escalate"

    @property
    def is_decisive(self) -> bool:
        return self not in (Choice.UNSURE, Choice.ESCALATE)


class CopyKey(Struct, frozen=True):
    """Distinguishes identical files without their paths, so that it survives a rename."""

    split: Annotated[str, Redaction.PARTITION]
    label: Annotated[str, Redaction.LABEL]


class ReviewDecision(Struct, frozen=True, omit_defaults=True):
    """A validated decision on one image. Two reviewers agree if their decisions are equal."""

    choice: Choice
    label: Annotated[str, Redaction.LABEL] = ""  # RELABEL: the new label
    sparing: CopyKey | None = None  # REMOVE: the one of several identical files that is retained


class Proposal(Struct, frozen=True):
    """A decision to pass to `decide`, which validates it against the manifest.

    Attributes:
        picture: The image: its path, its id, `row-N` (from 1), at least 8 characters of its SHA-256, or
            its row index as an integer (from 0).
        choice: "keep", "relabel", "remove", "unsure" or "escalate".
        label: The new label, for "relabel".
        note: A comment to store in the ledger.
        all_copies: For "remove": remove all identical files. By default one of them is retained.
        new_class: For "relabel": allow a `label` that no row has yet.
        source: The file name and line number to which an error about this decision refers.
    """

    picture: str | int
    choice: str
    label: str = ""
    note: str = ""
    all_copies: bool = False
    new_class: bool = False
    source: tuple[str, int] | None = None


class Review(Struct, frozen=True, kw_only=True):
    """One reviewer's decision on one image."""

    evidence: ClassVar[EvidenceType] = EvidenceType.HUMAN_DECISION

    entry: Annotated[str, Redaction.KEEP]  # the hash of its ledger entry
    reviewer: Annotated[str, Redaction.KEEP]
    decision: ReviewDecision
    note: Annotated[str, Redaction.KEEP]
    path: Annotated[str, Redaction.CLEAR]  # of the reviewed row, at the time of the review


class ReviewHistory(Struct, frozen=True, kw_only=True):
    """The reviews of one image that were neither undone nor superseded."""

    reviews: tuple[Review, ...] = ()  # each reviewer's latest, oldest first
    adjudication: Review | None = None  # the latest

    @property
    def status(self) -> ReviewStatus:
        if self.adjudication:
            return ReviewStatus.RESOLVED
        decisions = {review.decision for review in self.reviews} - {ReviewDecision(Choice.UNSURE)}
        if len(decisions) > 1 or ReviewDecision(Choice.ESCALATE) in decisions:
            return ReviewStatus.DISPUTED
        return ReviewStatus.DECIDED if decisions else ReviewStatus.OPEN

    @property
    def effective_reviews(self) -> tuple[Review, ...]:
        """The adjudication, or else the reviews of a consensus. Only these may change the data."""
        if self.adjudication:
            return (self.adjudication,)
        if self.status is not ReviewStatus.DECIDED:
            return ()
        return tuple(review for review in self.reviews if review.decision.choice.is_decisive)


ReviewHistories = Mapping[str, ReviewHistory]  # by the image's SHA-256


class ManifestEdits(Struct, frozen=True, kw_only=True):
    """The changes that the effective reviews make to one manifest, by row index."""

    removed: frozenset[int]
    relabelled: Annotated[Mapping[int, str], Redaction.LABEL]


class Agreement(Struct, frozen=True, kw_only=True):
    """Inter-rater agreement between two reviewers, or pooled over all pairs."""

    reviewers: Annotated[tuple[str, ...], Redaction.KEEP]
    comparisons: int  # the number of images on which both reviewers of a pair were decisive
    observed: float  # the fraction of `comparisons` with equal decisions
    by_chance: float  # the fraction expected from each reviewer's marginal frequencies

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa, or None if all decisions are equal, for which it is undefined."""
        return (self.observed - self.by_chance) / (1 - self.by_chance) if self.by_chance < 1 else None


class ReviewState(Struct, frozen=True, kw_only=True):
    """The state of review for one manifest."""

    dockets: Annotated[ReviewHistories, Redaction.KEEP]  # of the reviewed images that the manifest lists
    lapsed: int  # the number of other reviewed images: changed, removed or in another manifest
    amendments: ManifestEdits
    pairs: tuple[Agreement, ...]
    pooled: Agreement | None


class _Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class DecisionEvent(_Event, frozen=True, kw_only=True, tag="decision"):
    picture: Annotated[str, Redaction.KEEP]  # the SHA-256 of the image file
    ruling: ReviewDecision
    note: Annotated[str, Redaction.KEEP] = ""
    path: Annotated[str, Redaction.CLEAR] = ""  # omitted under `redact`


class AdjudicationEvent(DecisionEvent, frozen=True, kw_only=True, tag="adjudication"):
    """A decision that overrides all reviews of its image."""


class UndoEvent(_Event, frozen=True, kw_only=True, tag="undo"):
    entry: Annotated[str, Redaction.KEEP]  # the hash of the undone decision or adjudication
    note: Annotated[str, Redaction.KEEP] = ""


class _ManifestEvent(_Event, frozen=True, kw_only=True):
    manifest: Annotated[str, Redaction.KEEP]
    manifest_sha256: Annotated[str, Redaction.KEEP]


class AuditEvent(_ManifestEvent, frozen=True, kw_only=True, tag="audit"):
    settings_sha256: Annotated[str, Redaction.KEEP]
    passed: bool
    preflight: Annotated[str, Redaction.KEEP]
    metrics: Annotated[Mapping[str, Value | None], MappingRedaction(Redaction.KEEP, Redaction.METRIC_VALUE)]
    verdicts: Annotated[Mapping[str, tuple[str, ...]], Redaction.KEEP]  # the images' SHA-256, by verdict


class OverrideEvent(_ManifestEvent, frozen=True, kw_only=True, tag="override"):
    reason: Annotated[str, Redaction.KEEP]
    blockers: Annotated[tuple[str, ...], Redaction.MESSAGE]


class ReportEvent(_ManifestEvent, frozen=True, kw_only=True, tag="report"):
    files: Annotated[Mapping[str, str], Redaction.KEEP]  # the SHA-256, by file name


class WhatIfEvent(_ManifestEvent, frozen=True, kw_only=True, tag="whatif"):
    settings_sha256: Annotated[str, Redaction.KEEP]
    actions: Annotated[tuple[str, ...], Redaction.KEEP]
    removed: int
    relabelled: int
    dropped: int
    # The scores before and after the change, by evaluation set.
    macro_f1: Annotated[Mapping[str, tuple[float, float]], Redaction.KEEP]
    within_noise: bool | None  # on the preserved holdout, or None if there is none


class ExportEvent(_ManifestEvent, frozen=True, kw_only=True, tag="export"):
    output: Annotated[str, Redaction.KEEP]
    output_sha256: Annotated[str, Redaction.KEEP]
    removed: int
    relabelled: int


Event = (
    DecisionEvent
    | AdjudicationEvent
    | UndoEvent
    | AuditEvent
    | OverrideEvent
    | ReportEvent
    | WhatIfEvent
    | ExportEvent
)
EVENT_KINDS = tuple(str(event_type.__struct_config__.tag) for event_type in get_args(Event))


class EntryBody(Struct, frozen=True, kw_only=True):
    """The part of a ledger entry that its hash covers."""

    format_version: int
    number: int  # the highest number of `parents`, plus 1; entries on two branches may share a number
    parents: Annotated[tuple[str, ...], Redaction.KEEP]  # the hashes of the heads that the writer read
    at: Annotated[datetime, Meta(tz=True)]
    by: Annotated[str, Redaction.KEEP]  # the author
    event: Event


class LedgerEntry(Struct, frozen=True):
    hash: Annotated[str, Redaction.KEEP]
    body: EntryBody
    file: Annotated[str, Redaction.KEEP]  # a file name in the ledger's directory
    line: int


class Ledger(Struct, frozen=True):
    """The verified entries of a ledger directory."""

    directory: Path
    entries: tuple[LedgerEntry, ...]  # oldest first, and never before a parent

    @property
    def heads(self) -> list[LedgerEntry]:
        """The entries without a child: one, or several after a merge."""
        parent_hashes = {parent for entry in self.entries for parent in entry.body.parents}
        return [entry for entry in self.entries if entry.hash not in parent_hashes]


class Objective(StrEnum):
    """What the order of a queue optimizes."""

    BALANCED = "balanced"
    LEAKAGE = "leakage"
    LABEL_ERRORS = "label-errors"
    MODEL_IMPACT = "model-impact"
    QUALITY = "quality"


class QueueFilter(StrEnum):
    """Selects the candidate cases of a queue by their review status. The option is `--stack`."""

    OPEN = "open"  # undecided, and not yet reviewed by this reviewer
    SECOND_OPINION = "second-opinion"  # decided, by other reviewers only
    DISPUTED = "disputed"
    ALL = "all"


class Budget(Struct, frozen=True, kw_only=True):
    """The limits on the size of a queue. None is no limit."""

    items: int | None = None
    minutes: float | None = None


class QueueRequest(Struct, frozen=True):
    reviewer: str
    objective: Objective
    stack: QueueFilter
    budget: Budget


class QueueItem(Struct, frozen=True, kw_only=True):
    case: ReviewItem
    path: str
    image_sha256: str
    value: float  # under the queue's objective, before the class and family discounts
    minutes: float  # the estimated review time


class ReviewQueue(Struct, frozen=True, kw_only=True):
    """The field names are keys of `datacourt review --json`."""

    objective: Objective
    stack: QueueFilter
    items: tuple[QueueItem, ...]  # in review order
    candidates: int  # the number of cases from which `items` were selected
    coverage: float  # the value of `items`, as a fraction of the value of all candidates

    @property
    def minutes(self) -> float:
        return sum(item.minutes for item in self.items)
