"""Settings, results, finding and metrics of the shortcut check. It measures association, not causation."""

from collections.abc import Iterator, Sequence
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
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Query
from pytest_datacourt.core.text import humanize_name
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
Count = Annotated[int, Meta(ge=2)]


class ShortcutSettings(Struct, frozen=True, kw_only=True):
    """Thresholds for shortcuts: cues, such as the border color or the file format, that predict the label."""

    moderate_v: PositiveFraction = 0.3
    """Cramér's V between a cue and the label from which the cue is a moderate shortcut."""
    strong_v: PositiveFraction = 0.5
    """Cramér's V from which the cue is a strong shortcut."""
    min_z: Annotated[float, Meta(ge=0)] = 3.3
    """The z-score that an association must reach. It is high because many cues are tested."""

    min_support: Count = 8
    """The training rows of a class that must have a cue value. Smaller classes are not assessed."""
    min_class_share: PositiveFraction = 0.5
    """The fraction of a class's training rows that must have the cue value."""
    min_lift: Annotated[float, Meta(gt=1)] = 1.8
    """How many times as frequent the cue value must be in the class as in the other classes."""

    perturbed_images: Count = 400
    """The maximum number of evaluation images in the masking test of the `deep` profile."""


class Strength(StrEnum):
    NONE = "none"
    MODERATE = "moderate"
    STRONG = "strong"


class Cue(Struct, frozen=True, kw_only=True):
    """The association between one cue and the label in the training rows."""

    # Such as "border_colour" or "file_format". The manifest column `site` is "column:site".
    name: Annotated[str, Redaction.KEEP]
    cramers_v: float  # bias-corrected; of the whole cue or of its strongest value, whichever is larger
    strength: Strength
    beyond_chance: bool = True  # whether the z-score reaches `min_z`; if not, too few rows support V
    evaluation_v: float | None  # V in the evaluation rows; None if there are too few


def _select_value_redaction(shortcut: "Shortcut") -> Redaction:
    """The value of a manifest column or of the camera cue is the user's text; any other is the package's."""
    return Redaction.ID if shortcut.cue.startswith(("column:", "camera")) else Redaction.KEEP


class Shortcut(Finding, frozen=True, kw_only=True):
    """A cue value that predicts a class. `rows` are the training rows that have both."""

    key_kinds = ("shortcut",)
    stages = (Stage.SHORTCUTS,)

    cue: Annotated[str, Redaction.KEEP]
    value: Annotated[str, _select_value_redaction]
    label: Annotated[str, Redaction.LABEL]
    cramers_v: float  # between the presence of this value and the label
    strength: Strength  # never NONE
    lift: float  # `class_share` divided by its mean over all classes
    class_share: float  # the fraction of the class's training rows that have the value
    other_share: float  # the fraction of all other training rows that have the value
    # If True, the evaluation score will not expose the shortcut. None with too few evaluation rows.
    holds_in_evaluation: bool | None

    @property
    def support(self) -> int:
        return len(self.rows)

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "shortcut", self.cue, self.value, self.label

    def format_message(self, manifest: Manifest) -> str:
        evaluation_note = {
            True: "it holds in evaluation too, so the score will not expose it",
            False: "it does not hold in evaluation",
            None: "there are too few evaluation rows to check it there",
        }[self.holds_in_evaluation]
        return (
            f"{self.strength} shortcut: {humanize_name(self.cue)} is '{self.value}' "
            f"in {self.class_share:.0%} of '{self.label}' "
            f"and {self.other_share:.0%} of other training rows "
            f"(Cramér's V {self.cramers_v:.2f}, lift {self.lift:.1f}); {evaluation_note}"
        )

    def format_fix(self, audit: "Audit") -> str | None:
        return "spread the cue over all classes, or remove it from the images"

    def get_location(self, manifest: Manifest) -> None:
        """Return None: the finding is about a class, not about its first row."""


class MaskingResult(Struct, frozen=True, kw_only=True):
    """The baseline's balanced accuracy on evaluation images: unmasked, border only and content only."""

    images: int  # the number of images that were scored
    chance: float  # the balanced accuracy of random guessing
    whole: float  # unmasked
    border_only: float
    content_only: float


class Shortcuts(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.MEASURED

    cues: tuple[Cue, ...]  # strongest first; never empty
    findings: tuple[Shortcut, ...]  # strongest first
    training_rows: int
    cue_accuracy: float  # cross-validated balanced accuracy of a classifier that sees only the cues
    chance: float
    skipped_classes: Annotated[tuple[str, ...], Redaction.LABEL] = ()  # too few training rows to be assessed
    perturbation: MaskingResult | NotAssessed = NotAssessed(
        Cause.PROFILE, "only the deep profile masks images"
    )

    @property
    def max_cramers_v(self) -> float:
        return max((cue.cramers_v for cue in self.cues if cue.beyond_chance), default=0.0)


def _measure_max_cramers_v(audit: "Audit", query: Query) -> FindingAggregate:
    shortcuts = need(audit.shortcuts)
    v_by_cue = {cue.name: cue.cramers_v for cue in shortcuts.cues}
    cues_with_findings = {finding.cue for finding in shortcuts.findings}
    # A cue without a predictive value has no finding that could be suppressed, so it always counts.
    lower_bound = max((v for cue, v in v_by_cue.items() if cue not in cues_with_findings), default=0.0)

    def compute_maximum(findings: Sequence[Shortcut]) -> float:
        return max([lower_bound, *(v_by_cue[finding.cue] for finding in findings)])

    return FindingAggregate(shortcuts.findings, compute_maximum, is_extreme=True)


METRICS = (
    Metric(
        "shortcut_max_cramers_v",
        Kind.FRACTION,
        "The largest Cramér's V between the label and a cue such as the border, file format or site.",
        _measure_max_cramers_v,
        ("scope",),
        requires=(Stage.SHORTCUTS,),
    ),
    Metric(
        "shortcut_cue_accuracy",
        Kind.FRACTION,
        "The balanced accuracy of a classifier that sees only cues such as the border, file format or site.",
        lambda audit, query: need(audit.shortcuts).cue_accuracy,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.SHORTCUTS,),
    ),
    Metric(
        "shortcut_border_accuracy",
        Kind.FRACTION,
        "The baseline's balanced accuracy with the content masked. Deep profile only.",
        lambda audit, query: need(need(audit.shortcuts).perturbation).border_only,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.SHORTCUTS,),
    ),
)
