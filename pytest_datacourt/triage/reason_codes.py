"""The reason codes of review items, with the polarity, topic, message and redaction of each."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import (
    EvidenceType,
)
from pytest_datacourt.core.redaction import Redaction

if TYPE_CHECKING:
    pass

Fraction = Annotated[float, Meta(ge=0, le=1)]
LevelThresholds = tuple[float, float, float]  # the lower bounds of MODERATE, HIGH and CRITICAL


class ReasonPolarity(StrEnum):
    """Whether a reason counts against a row, for it, or neither. `audit.json` stores the values."""

    NEGATIVE = "prosecution"
    POSITIVE = "defence"
    CONTEXT = "context"


class ReasonTopic(StrEnum):
    LEAKAGE = "leakage"
    DUPLICATE = "duplicate"
    LABEL = "label"
    QUALITY = "quality"
    OTHER = "other"


class ReasonCode(StrEnum):
    LEAKAGE = "LEAKAGE"
    LEAKAGE_SUSPECTED = "LEAKAGE_SUSPECTED"
    EXACT_DUPLICATE = "EXACT_DUPLICATE"
    NEAR_DUPLICATE = "NEAR_DUPLICATE"
    FAMILY_ROOT = "FAMILY_ROOT"
    DUPLICATE_LABEL_CONFLICT = "DUPLICATE_LABEL_CONFLICT"
    SEVERE_QUALITY_ISSUE = "SEVERE_QUALITY_ISSUE"
    QUALITY_ISSUE = "QUALITY_ISSUE"
    MINOR_QUALITY_ISSUE = "MINOR_QUALITY_ISSUE"
    HIGH_MODEL_DISAGREEMENT = "HIGH_MODEL_DISAGREEMENT"
    MODEL_DISAGREEMENT = "MODEL_DISAGREEMENT"
    MODEL_AGREES = "MODEL_AGREES"
    HIGH_NEIGHBOR_DISAGREEMENT = "HIGH_NEIGHBOR_DISAGREEMENT"
    NEIGHBORS_AGREE = "NEIGHBORS_AGREE"
    OUTSIDE_CLASS_CLUSTER = "OUTSIDE_CLASS_CLUSTER"
    INSIDE_CLASS_CLUSTER = "INSIDE_CLASS_CLUSTER"
    CONSISTENT_ALTERNATIVE_LABEL = "CONSISTENT_ALTERNATIVE_LABEL"
    LABEL_SUSPICION = "LABEL_SUSPICION"
    LIKELY_MISLABELLED = "LIKELY_MISLABELLED"
    RARE_BUT_VALID = "RARE_BUT_VALID"
    OTHER_HYPOTHESIS = "OTHER_HYPOTHESIS"
    LOW_DENSITY_REGION = "LOW_DENSITY_REGION"
    HARD_TO_LEARN = "HARD_TO_LEARN"
    EASY_TO_LEARN = "EASY_TO_LEARN"
    UNSTEADY_IN_TRAINING = "UNSTEADY_IN_TRAINING"
    HIGH_SELF_INFLUENCE = "HIGH_SELF_INFLUENCE"
    HARMS_EVAL_FAILURES = "HARMS_EVAL_FAILURES"
    MODEL_POORLY_CALIBRATED = "MODEL_POORLY_CALIBRATED"
    MODEL_WITNESS_WEAK = "MODEL_WITNESS_WEAK"
    NEIGHBOR_WITNESS_WEAK = "NEIGHBOR_WITNESS_WEAK"
    EMBEDDING_WITNESS_WEAK = "EMBEDDING_WITNESS_WEAK"
    SHORTCUT_CUE = "SHORTCUT_CUE"
    PRIVACY_FLAG = "PRIVACY_FLAG"


class ReasonSpec(Struct, frozen=True):
    """The fixed properties of a reason code. `weight`, from 0 to 1, determines an item's uncertainty."""

    polarity: ReasonPolarity
    weight: float
    topic: ReasonTopic
    evidence: EvidenceType


_NEGATIVE, _POSITIVE, _CONTEXT = ReasonPolarity
_MEASURED, _HEURISTIC = EvidenceType.MEASURED, EvidenceType.HEURISTIC
_PREDICTED, _ESTIMATED = EvidenceType.MODEL_PREDICTION, EvidenceType.MODEL_ESTIMATE

_SPEC_BY_CODE = {
    ReasonCode.LEAKAGE: ReasonSpec(_NEGATIVE, 1.0, ReasonTopic.LEAKAGE, _MEASURED),
    ReasonCode.LEAKAGE_SUSPECTED: ReasonSpec(_NEGATIVE, 0.3, ReasonTopic.LEAKAGE, _HEURISTIC),
    ReasonCode.EXACT_DUPLICATE: ReasonSpec(_NEGATIVE, 1.0, ReasonTopic.DUPLICATE, _MEASURED),
    ReasonCode.NEAR_DUPLICATE: ReasonSpec(_NEGATIVE, 0.5, ReasonTopic.DUPLICATE, _MEASURED),
    ReasonCode.FAMILY_ROOT: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.DUPLICATE, _HEURISTIC),
    ReasonCode.DUPLICATE_LABEL_CONFLICT: ReasonSpec(_NEGATIVE, 1.0, ReasonTopic.LABEL, _MEASURED),
    ReasonCode.SEVERE_QUALITY_ISSUE: ReasonSpec(_NEGATIVE, 0.8, ReasonTopic.QUALITY, _HEURISTIC),
    ReasonCode.QUALITY_ISSUE: ReasonSpec(_NEGATIVE, 0.4, ReasonTopic.QUALITY, _HEURISTIC),
    ReasonCode.MINOR_QUALITY_ISSUE: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.QUALITY, _HEURISTIC),
    ReasonCode.HIGH_MODEL_DISAGREEMENT: ReasonSpec(_NEGATIVE, 0.8, ReasonTopic.LABEL, _PREDICTED),
    ReasonCode.MODEL_DISAGREEMENT: ReasonSpec(_NEGATIVE, 0.5, ReasonTopic.LABEL, _PREDICTED),
    ReasonCode.MODEL_AGREES: ReasonSpec(_POSITIVE, 0.7, ReasonTopic.LABEL, _PREDICTED),
    ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT: ReasonSpec(_NEGATIVE, 0.7, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.NEIGHBORS_AGREE: ReasonSpec(_POSITIVE, 0.6, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.OUTSIDE_CLASS_CLUSTER: ReasonSpec(_NEGATIVE, 0.4, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.INSIDE_CLASS_CLUSTER: ReasonSpec(_POSITIVE, 0.4, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.CONSISTENT_ALTERNATIVE_LABEL: ReasonSpec(_NEGATIVE, 0.5, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.LABEL_SUSPICION: ReasonSpec(_NEGATIVE, 0.2, ReasonTopic.LABEL, _ESTIMATED),
    ReasonCode.LIKELY_MISLABELLED: ReasonSpec(_NEGATIVE, 0.3, ReasonTopic.LABEL, _HEURISTIC),
    ReasonCode.RARE_BUT_VALID: ReasonSpec(_POSITIVE, 0.8, ReasonTopic.LABEL, _HEURISTIC),
    ReasonCode.OTHER_HYPOTHESIS: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.LABEL, _HEURISTIC),
    ReasonCode.LOW_DENSITY_REGION: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.HARD_TO_LEARN: ReasonSpec(_NEGATIVE, 0.3, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.EASY_TO_LEARN: ReasonSpec(_POSITIVE, 0.2, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.UNSTEADY_IN_TRAINING: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.HIGH_SELF_INFLUENCE: ReasonSpec(_NEGATIVE, 0.2, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.HARMS_EVAL_FAILURES: ReasonSpec(_NEGATIVE, 0.3, ReasonTopic.OTHER, _ESTIMATED),
    ReasonCode.MODEL_POORLY_CALIBRATED: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _MEASURED),
    ReasonCode.MODEL_WITNESS_WEAK: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _MEASURED),
    ReasonCode.NEIGHBOR_WITNESS_WEAK: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _MEASURED),
    ReasonCode.EMBEDDING_WITNESS_WEAK: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _MEASURED),
    ReasonCode.SHORTCUT_CUE: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _MEASURED),
    ReasonCode.PRIVACY_FLAG: ReasonSpec(_CONTEXT, 0.0, ReasonTopic.OTHER, _HEURISTIC),
}
# Each is formatted with the `subject` and `amount` of a `Reason`.
_TEMPLATE_BY_CODE = {
    ReasonCode.LEAKAGE: "it leaks from an earlier split, at {subject} risk",
    ReasonCode.LEAKAGE_SUSPECTED: "it may leak from an earlier split",
    ReasonCode.EXACT_DUPLICATE: "it is an exact copy, in family {subject} of {amount:.0f} files",
    ReasonCode.NEAR_DUPLICATE: "it is an edited copy, in family {subject} of {amount:.0f} files",
    ReasonCode.FAMILY_ROOT: "it is the likely original of the {amount:.0f} files in family {subject}",
    ReasonCode.DUPLICATE_LABEL_CONFLICT: "its copies have different labels ({subject})",
    ReasonCode.SEVERE_QUALITY_ISSUE: "it has a severe quality finding ({subject})",
    ReasonCode.QUALITY_ISSUE: "it has a quality finding ({subject})",
    ReasonCode.MINOR_QUALITY_ISSUE: "it has a minor quality finding ({subject})",
    ReasonCode.HIGH_MODEL_DISAGREEMENT: (
        "the model strongly prefers '{subject}', and gives its label {amount:.0%}"
    ),
    ReasonCode.MODEL_DISAGREEMENT: "the model prefers '{subject}', and gives its label {amount:.0%}",
    ReasonCode.MODEL_AGREES: "the model gives its label {amount:.0%}",
    ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT: "{amount:.0%} of its neighbors are '{subject}'",
    ReasonCode.NEIGHBORS_AGREE: "{amount:.0%} of its neighbors have its label",
    ReasonCode.OUTSIDE_CLASS_CLUSTER: (
        "it is nearer to the centroid of '{subject}' than to that of its own class"
    ),
    ReasonCode.INSIDE_CLASS_CLUSTER: "it is near the centroid of its class",
    ReasonCode.CONSISTENT_ALTERNATIVE_LABEL: "model, neighbors and class centroids all predict '{subject}'",
    ReasonCode.LABEL_SUSPICION: "its label error score is {amount:.2f}",
    ReasonCode.LIKELY_MISLABELLED: "a wrong label explains the evidence best",
    ReasonCode.RARE_BUT_VALID: "it looks rare but valid, so protect it from removal",
    ReasonCode.OTHER_HYPOTHESIS: "the best explanation is '{subject}'",
    ReasonCode.LOW_DENSITY_REGION: "few other images are similar to it",
    ReasonCode.HARD_TO_LEARN: "training never learns its label",
    ReasonCode.EASY_TO_LEARN: "training learns its label easily",
    ReasonCode.UNSTEADY_IN_TRAINING: "it is {subject} during training",
    ReasonCode.HIGH_SELF_INFLUENCE: "the model must memorize it to fit it",
    ReasonCode.HARMS_EVAL_FAILURES: "it pushes the model towards {amount:.0f} evaluation errors",
    ReasonCode.MODEL_POORLY_CALIBRATED: "the model is poorly calibrated (error {amount:.2f})",
    ReasonCode.MODEL_WITNESS_WEAK: "the model is ignored as unreliable (reliability {amount:.2f})",
    ReasonCode.NEIGHBOR_WITNESS_WEAK: "the neighbors are ignored as unreliable (reliability {amount:.2f})",
    ReasonCode.EMBEDDING_WITNESS_WEAK: (
        "the class centroids are ignored as unreliable (reliability {amount:.2f})"
    ),
    ReasonCode.SHORTCUT_CUE: "it has a cue that predicts its class ({subject})",
    ReasonCode.PRIVACY_FLAG: "it may hold personal data ({subject})",
}


def _select_reason_redaction(reason: "Reason") -> Redaction:
    match reason.code:
        case (
            ReasonCode.EXACT_DUPLICATE
            | ReasonCode.NEAR_DUPLICATE
            | ReasonCode.FAMILY_ROOT
            | ReasonCode.SHORTCUT_CUE
        ):
            return Redaction.KEEP
        case (
            ReasonCode.HIGH_MODEL_DISAGREEMENT
            | ReasonCode.MODEL_DISAGREEMENT
            | ReasonCode.HIGH_NEIGHBOR_DISAGREEMENT
            | ReasonCode.OUTSIDE_CLASS_CLUSTER
            | ReasonCode.CONSISTENT_ALTERNATIVE_LABEL
        ):
            return Redaction.LABEL
        case ReasonCode.DUPLICATE_LABEL_CONFLICT:
            return Redaction.LABEL_LIST
    return Redaction.HIDE


class Reason(Struct, frozen=True, gc=False):
    code: ReasonCode
    # Depending on `code`: another label, a duplicate cluster id, a quality issue or a risk level.
    subject: Annotated[str, _select_reason_redaction] = ""
    amount: float = 0.0  # the probability, fraction, ratio, severity or count that triggered it

    @property
    def spec(self) -> ReasonSpec:
        return _SPEC_BY_CODE[self.code]


def format_reason(reason: Reason) -> str:
    return _TEMPLATE_BY_CODE[reason.code].format(subject=reason.subject, amount=reason.amount)
