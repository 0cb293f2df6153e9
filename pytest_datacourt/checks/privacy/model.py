"""Settings, result, finding and metrics of the privacy scan. It identifies nobody and reads no text."""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import (
    Cause,
    CheckResult,
    EvidenceType,
    Finding,
    FindingKey,
    NotAssessedError,
    Stage,
    need,
)
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric, filter_by_splits
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import format_count
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


class PrivacySettings(Struct, frozen=True, kw_only=True):
    """The scan for faces, text and GPS tags."""

    scan: bool = False
    """Run the scan in the `fast` profile too. The `deep` profile always runs it."""
    min_face_share: Annotated[float, Meta(gt=0, le=1)] = 0.1
    """The smallest face, as a fraction of the image's shorter side. Halving it quadruples the search time."""
    face_stride: Annotated[int, Meta(ge=1, le=6)] = 3
    """The step of the face search, in 24ths of the face size. Halving it quadruples the search time."""
    min_face_votes: Annotated[int, Meta(ge=1, le=100)] = 8
    """The number of overlapping detections that confirm a face. A higher value reports fewer faces."""
    min_characters: Annotated[int, Meta(ge=2)] = 6
    """The number of aligned, character-like shapes that count as a line of text."""
    min_text_lines: Annotated[int, Meta(ge=1)] = 1
    """The number of lines of text from which an image is reported."""


class PrivacyKind(StrEnum):
    FACE = "face"
    TEXT = "text"
    GPS = "gps"


class PrivacyFinding(Finding, frozen=True, kw_only=True):
    """One kind of potential personal data in one row's image. It does not store GPS coordinates."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("privacy",)
    stages = (Stage.PRIVACY,)

    kind: PrivacyKind
    count: int  # potential faces or text-like lines; 1 for a GPS tag

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "privacy", self.kind.value, row_keys[self.rows[0]]

    def format_message(self, manifest: Manifest) -> str:
        return f"{manifest.paths[self.rows[0]]} {self.format_issue()}"

    def format_fix(self, audit: "Audit") -> str | None:
        return "look at these images, and blur, strip or remove what is personal"

    def format_issue(self) -> str:
        return {
            PrivacyKind.FACE: f"shows {format_count(self.count, 'potential face')}",
            PrivacyKind.TEXT: f"shows {format_count(self.count, 'text-like line')}",
            PrivacyKind.GPS: "carries a GPS position",
        }[self.kind]


class Privacy(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC

    findings: tuple[PrivacyFinding, ...]
    # Why faces were not detected, or None if they were. Text and GPS tags are always checked.
    faces_not_assessed: Annotated[str | None, Redaction.MESSAGE] = None


def _make_count_metric(name: str, description: str, kinds: Collection[PrivacyKind]) -> Metric:
    def count_findings(audit: "Audit", query: Query) -> FindingAggregate:
        privacy = need(audit.privacy)
        if privacy.faces_not_assessed and PrivacyKind.FACE in kinds:
            raise NotAssessedError(Cause.DATA, privacy.faces_not_assessed)
        return FindingAggregate(
            filter_by_splits(audit, query, [finding for finding in privacy.findings if finding.kind in kinds])
        )

    return Metric(
        name,
        Kind.COUNT,
        description,
        count_findings,
        ("splits", "scope"),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.PRIVACY,),
    )


METRICS = (
    _make_count_metric(
        "privacy_findings",
        "Potential faces, text and GPS tags: one for each row and kind.",
        list(PrivacyKind),
    ),
    _make_count_metric("privacy_faces", "Rows with a potential face.", [PrivacyKind.FACE]),
    _make_count_metric("privacy_gps_tags", "Rows whose file has a GPS position.", [PrivacyKind.GPS]),
)
