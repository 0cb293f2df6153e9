"""Settings, results and metrics of the baseline, dynamics, influence and labels stages."""

from collections.abc import Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, ClassVar

from msgspec import Meta, Struct

from pytest_datacourt.core.findings import CheckResult, EvidenceType, NotAssessed, Stage, need
from pytest_datacourt.core.metrics import Kind, Metric
from pytest_datacourt.core.redaction import MappingRedaction, Redaction
from pytest_datacourt.core.rules import Query

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_PositiveFloat = Annotated[float, Meta(gt=0)]
_PositiveInt = Annotated[int, Meta(ge=1)]
_IntAboveOne = Annotated[int, Meta(ge=2)]


class LearningSettings(Struct, frozen=True, kw_only=True):
    """The baseline classifier, its training dynamics and its influence estimates."""

    min_images: _IntAboveOne = 20
    """Minimum number of distinct labeled images. The labels of a smaller dataset are not assessed."""
    min_class_images: _IntAboveOne = 5
    """Minimum number of distinct images in a class. The rows of a smaller class are not assessed."""

    dimensions: _PositiveInt = 192
    """Number of principal components of the embedding that the classifiers use."""
    penalty: _PositiveFloat = 1.0
    """L2 penalty of the baseline's logistic regression on unit vectors (scikit-learn's `1 / C`)."""
    folds: _IntAboveOne = 3
    """Number of cross-validation folds of the baseline."""
    deep_folds: _IntAboveOne = 5
    """Number of cross-validation folds of the baseline in the `deep` profile."""
    calibration_bins: _PositiveInt = 15
    """Number of equal-width confidence bins for the expected calibration error."""
    poor_calibration: _Fraction = 0.12
    """Expected calibration error (0 to 1), after temperature scaling, above which calibration is poor."""

    epochs: _IntAboveOne = 20
    """Number of SGD epochs from which training dynamics and influence are computed."""
    learning_rate: _PositiveFloat = 0.05
    """Initial SGD learning rate. It applies per image, not per batch."""
    hard_confidence: _Fraction = 0.3
    """A `hard` row has a mean probability of its label below this, and also meets `hard_correctness`."""
    hard_correctness: _Fraction = 0.3
    """A `hard` row is classified correctly in less than this fraction of the epochs."""
    forgotten_events: _PositiveInt = 2
    """A `forgotten` row changes from correct to misclassified between epochs at least this many times."""
    ambiguous_variability: _Fraction = 0.2
    """An `ambiguous` row has at least this standard deviation of its label's probability over the epochs."""
    easy_confidence: _Fraction = 0.6
    """An `easy` row has at least this mean probability of its label, and also meets `easy_correctness`."""
    easy_correctness: _Fraction = 0.8
    """An `easy` row is classified correctly in at least this fraction of the epochs."""

    failures: _PositiveInt = 500
    """Maximum number of evaluation errors for which harmful training rows are listed."""
    deep_failures: _PositiveInt = 2000
    """The value of `failures` in the `deep` profile."""
    blamed_per_failure: _PositiveInt = 5
    """Maximum number of harmful training rows that are listed for each evaluation error."""


class LabelSettings(Struct, frozen=True, kw_only=True):
    """The label error score, and the diagnosis of the rows that it flags."""

    neighbours: _PositiveInt = 10
    """Number of nearest neighbors whose labels are compared with a row's label."""
    prior_error_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    """Initial estimate of the fraction of wrong labels. The estimate is then fitted to the data."""
    least_error_rate: Annotated[float, Meta(gt=0, le=0.3)] = 0.03
    """Lower bound on the estimated fraction of wrong labels."""

    model_weight: _PositiveFloat = 0.35
    """Relative weight of the model scorer. Times its reliability, it initializes the fitted weight."""
    neighbour_weight: _PositiveFloat = 0.30
    """Relative weight of the nearest-neighbor scorer; see `model_weight`."""
    centroid_weight: _PositiveFloat = 0.15
    """Relative weight of the nearest-centroid scorer; see `model_weight`."""
    reliability_floor: Annotated[float, Meta(gt=0, le=1)] = 0.05
    """Lower bound on the reliability (balanced accuracy with chance at 0) by which a scorer is weighted."""
    weak_witness: _Fraction = 0.35
    """A scorer with a reliability (0 to 1) below this is reported as weak, and its evidence is not cited."""
    weak_embedding: _Fraction = 0.75
    """If no scorer reaches this reliability (0 to 1), the report recommends a stronger embedder."""

    review: _Fraction = 0.55
    """Minimum label error score (0 to 1) for the action `review`."""
    low_priority_review: _Fraction = 0.38
    """Minimum label error score (0 to 1) for the action `low_priority_review`."""

    rare_probability: _Fraction = 0.5
    """Maximum model probability of a `likely_rare` row's label. All five `rare_` conditions must hold."""
    rare_other_share: _Fraction = 0.5
    """Each other label has less than this fraction of a `likely_rare` row's neighbors."""
    rare_density: _Fraction = 0.08
    """Maximum density percentile (0 to 1, where 0 is the most isolated) of a `likely_rare` row."""
    rare_centroid_ratio: _Fraction = 0.55
    """A `likely_rare` row's centroid distance ratio, own / (own + nearest other class), is below this."""
    rare_quality_severity: _Fraction = 0.5
    """A `likely_rare` row's image quality severity (0 to 1) is below this."""

    winning_score: _Fraction = 0.5
    """Minimum score (0 to 1) for a hypothesis, such as `mislabelled`, to become a row's diagnosis."""
    winning_lead: _Fraction = 0.08
    """Minimum difference between the score of that hypothesis and the next highest."""


class Calibration(Struct, frozen=True, kw_only=True):
    """Expected calibration error of the out-of-fold probabilities, before and after temperature scaling."""

    temperature: float
    error_before: float
    error_after: float
    is_poor: bool  # `error_after` exceeds `learning.poor_calibration`


class ClassScore(Struct, frozen=True, kw_only=True, gc=False):
    label: Annotated[str, Redaction.LABEL]
    support: int  # number of evaluation rows with this label
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if `support` is 0


class Evaluation(Struct, frozen=True, kw_only=True):
    """Scores on the evaluation splits of a classifier that was fitted on the training split."""

    splits: Annotated[tuple[str, ...], Redaction.PARTITION]
    row_count: int
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    classes: tuple[ClassScore, ...]


class Baseline(CheckResult, frozen=True, kw_only=True):
    """The performance of a logistic regression on the frozen embeddings."""

    evidence = EvidenceType.MODEL_PREDICTION

    classes: Annotated[tuple[str, ...], Redaction.LABEL]  # the assessed classes, sorted
    folds: int
    accuracy: float  # out of fold, over all assessed rows
    balanced_accuracy: float
    calibration: Calibration
    evaluation: Evaluation | NotAssessed


class DynamicsCategory(StrEnum):
    """A region of the data map in dataset cartography. The first that applies is used."""

    HARD = "hard"
    FORGOTTEN = "forgotten"
    AMBIGUOUS = "ambiguous"
    EASY = "easy"
    UNSTABLE = "unstable"


class RowDynamics(Struct, frozen=True, kw_only=True, gc=False):
    category: DynamicsCategory
    confidence: float  # mean probability of the row's label over the epochs
    variability: float  # standard deviation of that probability
    correctness: float  # fraction of the epochs with a correct prediction
    forgetting: int  # number of changes from correct to misclassified


class Dynamics(CheckResult, frozen=True, kw_only=True):
    """How the prediction for each training row changes during SGD."""

    evidence = EvidenceType.MODEL_ESTIMATE
    per_row_fields = ("rows",)

    epochs: int
    rows: tuple[RowDynamics | None, ...]  # by manifest row; None for a row that was not trained on


class HarmfulExample(Struct, frozen=True, gc=False):
    """A training row that increased the loss of a misclassified evaluation row."""

    row: int
    influence: float  # negative, in nats


class Misclassification(Struct, frozen=True, kw_only=True, gc=False):
    """An evaluation row that the baseline misclassifies: one entry of the Blame Map."""

    row: int
    predicted: Annotated[str, Redaction.LABEL]
    confidence: float  # calibrated probability of the predicted class
    harmful: tuple[HarmfulExample, ...]  # by ascending influence


class RowInfluence(Struct, frozen=True, kw_only=True, gc=False):
    self_influence: float
    percentile: float  # of `self_influence` among the training rows, 0 to 1
    influenced_error_count: int  # number of evaluation errors that list the row as harmful


class Influence(CheckResult, frozen=True, kw_only=True):
    """The TracIn influence of the training rows on themselves and on the evaluation errors."""

    evidence = EvidenceType.MODEL_ESTIMATE
    per_row_fields = ("rows",)

    rows: tuple[RowInfluence | None, ...]  # by manifest row; None for a row that was not trained on
    failures: tuple[Misclassification, ...]  # by descending confidence, truncated to `learning.failures`
    failure_count: int  # before truncation; 0 without an evaluation split


class LabelScorer(StrEnum):
    """The three classifiers behind the label error score."""

    MODEL = "model"
    NEIGHBORS = "neighbours"
    CENTROID = "centroid"


class LabelAction(StrEnum):
    LIKELY_RARE = "likely_rare"
    REVIEW = "review"
    LOW_PRIORITY_REVIEW = "low_priority_review"
    KEEP = "keep"


class Hypothesis(StrEnum):
    """A possible reason why a row was flagged."""

    MISLABELED = "mislabelled"
    RARE_VALID = "rare_valid"  # protects the row from removal
    POOR_QUALITY = "poor_quality"
    DOMAIN_SHIFT = "domain_shift"
    AMBIGUOUS = "ambiguous"


class Diagnosis(Struct, frozen=True, kw_only=True, gc=False):
    """The scores of the competing hypotheses about one flagged row."""

    evidence: ClassVar[EvidenceType] = EvidenceType.HEURISTIC

    winner: Hypothesis | None  # None if none meets `labels.winning_score` and `labels.winning_lead`
    scores: Mapping[Hypothesis, float]  # 0 to 1


class RowLabel(Struct, frozen=True, kw_only=True, gc=False):
    """The assessment of one row's label."""

    error_score: float  # the label error score, 0 to 1: for ranking, and not a calibrated probability
    action: LabelAction

    given_probability: float  # of the manifest's label; calibrated and out of fold
    predicted: Annotated[str, Redaction.LABEL]
    predicted_probability: float

    same_label_fraction: float  # similarity-weighted fraction of the neighbors that have the row's label
    other_label: Annotated[str, Redaction.LABEL]  # the neighbors' top other label, or ""
    other_label_fraction: float

    centroid_ratio: float  # cosine distance to the class centroids: own / (own + nearest other)
    nearest_other_class: Annotated[str, Redaction.LABEL]

    density_percentile: float  # 0 for the most isolated row, 1 for the row in the densest region
    is_rare_like: bool
    diagnosis: Diagnosis | None  # None if `action` is KEEP


class LabelAssessment(CheckResult, frozen=True, kw_only=True):
    """The assessment of each row's label, and the reliability of the scorers behind it."""

    evidence = EvidenceType.MODEL_ESTIMATE
    per_row_fields = ("rows",)

    rows: tuple[RowLabel | None, ...]  # by manifest row; None for a row that was not assessed
    reliability: Mapping[LabelScorer, float]  # chance-adjusted balanced accuracy, 0 to 1
    weak_witnesses: tuple[LabelScorer, ...]  # the scorers below `labels.weak_witness`
    is_weak: bool  # every scorer is below `labels.weak_embedding`
    own_model: bool  # the model scorer uses the user's precomputed probabilities
    # Maps each skipped class to the reason.
    classes_not_assessed: Annotated[Mapping[str, str], MappingRedaction(Redaction.LABEL, Redaction.MESSAGE)]


class LabelStageResults(Struct, frozen=True, kw_only=True):
    """The results of the four stages that are trained on the labels."""

    baseline: Baseline | NotAssessed
    dynamics: Dynamics | NotAssessed
    influence: Influence | NotAssessed
    labels: LabelAssessment | NotAssessed


def _get_evaluated_classes(audit: "Audit") -> list[ClassScore]:
    return [score for score in need(need(audit.baseline).evaluation).classes if score.support]


def _get_min_precision(audit: "Audit", query: Query) -> float:
    """Return the lowest precision. A class that was never predicted counts as 0."""
    return min(score.precision or 0.0 for score in _get_evaluated_classes(audit))


def _get_min_recall(audit: "Audit", query: Query) -> float:
    return min(score.recall or 0.0 for score in _get_evaluated_classes(audit))


def _count_review_rows(audit: "Audit", query: Query) -> int:
    return sum(row.action is LabelAction.REVIEW for row in need(audit.labels).rows if row)


def _count_rare_valid_rows(audit: "Audit", query: Query) -> int:
    diagnoses = (row.diagnosis for row in need(audit.labels).rows if row and row.diagnosis)
    return sum(diagnosis.winner is Hypothesis.RARE_VALID for diagnosis in diagnoses)


def _compute_hard_fraction(audit: "Audit", query: Query) -> float:
    training_rows = [row for row in need(audit.dynamics).rows if row]
    return sum(row.category is DynamicsCategory.HARD for row in training_rows) / len(training_rows)


def _count_harmful_rows(audit: "Audit", query: Query) -> int:
    min_error_count = audit.settings.jury.harmed_failures
    return sum(row.influenced_error_count >= min_error_count for row in need(audit.influence).rows if row)


METRICS = (
    Metric(
        "baseline_balanced_accuracy",
        Kind.FRACTION,
        "Out-of-fold balanced accuracy of the baseline classifier.",
        lambda audit, query: need(audit.baseline).balanced_accuracy,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.BASELINE,),
    ),
    Metric(
        "baseline_calibration_error",
        Kind.FRACTION,
        "The baseline's expected calibration error, after temperature scaling.",
        lambda audit, query: need(audit.baseline).calibration.error_after,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.BASELINE,),
    ),
    Metric(
        "baseline_min_precision",
        Kind.FRACTION,
        "The baseline's lowest precision for any class, on the evaluation rows.",
        _get_min_precision,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.BASELINE,),
    ),
    Metric(
        "baseline_min_recall",
        Kind.FRACTION,
        "The baseline's lowest recall for any class, on the evaluation rows.",
        _get_min_recall,
        evidence=EvidenceType.MODEL_PREDICTION,
        requires=(Stage.BASELINE,),
    ),
    Metric(
        "label_review_samples",
        Kind.COUNT,
        "Rows whose label error score is at least `labels.review`, other than likely rare rows.",
        _count_review_rows,
        evidence=EvidenceType.MODEL_ESTIMATE,
        requires=(Stage.LABELS,),
    ),
    Metric(
        "rare_valid_samples",
        Kind.COUNT,
        "Flagged rows that are more likely rare than mislabeled.",
        _count_rare_valid_rows,
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.LABELS,),
    ),
    Metric(
        "hard_to_learn_fraction",
        Kind.FRACTION,
        "The fraction of training rows that stay misclassified throughout training.",
        _compute_hard_fraction,
        evidence=EvidenceType.MODEL_ESTIMATE,
        requires=(Stage.DYNAMICS,),
    ),
    Metric(
        "harmful_training_samples",
        Kind.COUNT,
        "Training rows listed as harmful for at least `jury.harmed_failures` evaluation errors (default 2).",
        _count_harmful_rows,
        evidence=EvidenceType.MODEL_ESTIMATE,
        requires=(Stage.INFLUENCE,),
    ),
)
