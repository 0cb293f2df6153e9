"""The result records of a run, each extending the previous one: StageResults, Assessment and Audit.

The names of fields that can be `NotAssessed` are keys of `not_assessed` in audit.json.
"""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Struct

from pytest_datacourt.checks.capture.model import Captures, Holdout, Spacing
from pytest_datacourt.checks.code_scan.model import CodeScan
from pytest_datacourt.checks.contamination.model import Contamination
from pytest_datacourt.checks.coverage.model import Coverage
from pytest_datacourt.checks.duplicates.model import DuplicateResult
from pytest_datacourt.checks.groups.model import GroupCheckResult
from pytest_datacourt.checks.labels.model import Baseline, Dynamics, Influence, LabelAssessment
from pytest_datacourt.checks.leakage.model import CrossSplitGroup, Leakage, Suspects
from pytest_datacourt.checks.privacy.model import Privacy
from pytest_datacourt.checks.quality.model import Quality
from pytest_datacourt.checks.shortcuts.model import Shortcuts
from pytest_datacourt.checks.statistics.model import DatasetProfile, ManifestStatistics
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.core.redaction import MappingRedaction, Redaction
from pytest_datacourt.core.rules import Outcome, Status, Value
from pytest_datacourt.history.model import Comparison, Loosening, Snapshot, Suppressions, Waivers
from pytest_datacourt.images.model import ImageIndex
from pytest_datacourt.manifest.model import AnnotationIssue, Manifest
from pytest_datacourt.scoring.model import StaleStamp
from pytest_datacourt.triage.model import DebtSummary, Preflight, ReviewItem, Rewording

AUDIT_FORMAT_VERSION = 1

NO_PIXELS = NotAssessed(Cause.PROFILE, "the manifest profile opens no image")
NO_MODELS = NotAssessed(Cause.PROFILE, "only the fast and deep profiles assess this")
NO_BASE = NotAssessed(Cause.KIND, "there is no base to compare with; give one with --datacourt-base")
NO_DOCUMENTS = NotAssessed(Cause.KIND, "the settings name no `stamped` documents")
NO_REFERENCE = NotAssessed(Cause.KIND, "the settings name no `references` to compare with")


class StageResults(Struct, frozen=True, kw_only=True):
    """The result of each stage, or the reason why the stage has none.

    A default is the value in the profiles that do not run the stage.
    """

    manifest: Manifest
    settings: Settings
    timings: Annotated[Mapping[str, float], Redaction.KEEP]  # seconds, by stage name
    algorithms: Annotated[Mapping[str, str], Redaction.KEEP]  # algorithm versions, by stage name

    census: ManifestStatistics
    annotations: tuple[AnnotationIssue, ...] | NotAssessed
    captures: Captures | NotAssessed
    spacing: Spacing | NotAssessed
    holdout: Holdout | NotAssessed
    groups: GroupCheckResult | NotAssessed
    leakage: Leakage | NotAssessed
    # Leakage through each column that a rule names but that is not a group column. Not part of `leakage`.
    watched: Annotated[Mapping[str, Leakage | NotAssessed], Redaction.KEEP]
    suspects: Suspects | NotAssessed
    code: CodeScan | NotAssessed

    inventory: ImageIndex | NotAssessed = NO_PIXELS
    duplicates: DuplicateResult | NotAssessed = NO_PIXELS
    contamination: Contamination | NotAssessed = NO_PIXELS

    quality: Quality | NotAssessed = NO_MODELS
    baseline: Baseline | NotAssessed = NO_MODELS
    dynamics: Dynamics | NotAssessed = NO_MODELS
    influence: Influence | NotAssessed = NO_MODELS
    labels: LabelAssessment | NotAssessed = NO_MODELS
    shortcuts: Shortcuts | NotAssessed = NO_MODELS
    coverage: Coverage | NotAssessed = NO_MODELS
    privacy: Privacy | NotAssessed = NO_MODELS
    dna: DatasetProfile | NotAssessed = NO_MODELS

    @property
    def rule_column_crossings(self) -> list[CrossSplitGroup]:
        """The cross-split groups of the columns that only rules name."""
        leakages = [result for result in self.watched.values() if isinstance(result, Leakage)]
        return [group for leakage in leakages for group in leakage.groups]

    def not_assessed(self) -> dict[str, NotAssessed]:
        """Return the fields that have no result, by name."""
        results = {name: getattr(self, name) for name in self.__struct_fields__}
        return {name: result for name, result in results.items() if isinstance(result, NotAssessed)}


def get_row_hashes(results: StageResults) -> list[str]:
    """Return the SHA-256 of each row's image file, or "" if the file was not read."""
    if isinstance(results.inventory, NotAssessed):
        return [""] * len(results.manifest)
    return results.inventory.get_row_hashes()


class Assessment(StageResults, frozen=True, kw_only=True):
    """Everything that a metric can read: the stage results, the triage and the history.

    A default is the value in a run without waivers, a base or stamped documents.
    """

    root: Annotated[str, Redaction.KEEP]  # the project's root directory
    cases: tuple[ReviewItem, ...] | NotAssessed  # in descending priority
    debt: DebtSummary | NotAssessed
    preflight: Preflight
    suppressions: Suppressions = Suppressions()
    waivers: Waivers = Waivers()
    comparison: Comparison | NotAssessed = NO_BASE
    stale_stamps: tuple[StaleStamp, ...] | NotAssessed = NO_DOCUMENTS
    # Taken only if a report, a base or a waiver requires it.
    snapshot: Annotated[Snapshot | None, Redaction.CLEAR] = None
    # Empty while the metrics themselves are computed.
    metrics: Annotated[
        Mapping[str, Value | None], MappingRedaction(Redaction.KEEP, Redaction.METRIC_VALUE)
    ] = {}

    def __repr__(self) -> str:
        # The default repr runs to megabytes, and pytest prints it for every failed assertion.
        return (
            f"<Audit of {self.manifest.name}: {len(self.manifest)} rows, preflight {self.preflight.status}>"
        )


class Audit(Assessment, frozen=True, kw_only=True):
    """The immutable result of a run. `pytest_datacourt.audit` and the `datacourt` fixture return it.

    A stage's attribute, such as `leakage`, `duplicates` or `labels`, holds the result of the stage, or a
    `NotAssessed` with the reason why it has none. `need` returns the result or raises.

    Attributes:
        passed: Whether at least one rule was evaluated, no rule failed and no stage crashed.
        manifest: The audited manifest.
        settings: The settings of the run, after the options were applied.
        metrics: The value of each metric over the whole dataset, or None if it is not measurable.
            Findings that are waived or that the base has too are counted.
        outcomes: The outcome of each rule, in the order of the contracts.
        cases: The rows to review, in descending priority.
        preflight: Whether the dataset is ready for training, with the blockers and warnings.
        comparison: The changes since the base.
    """

    outcomes: tuple[Outcome, ...]
    loosened: tuple[Loosening, ...]  # relaxations of the settings, contracts and waivers since the base
    unchecked_leak_count: int  # leaking evaluation rows that no rule of severity `error` checks
    rewordings: Annotated[Mapping[int, Rewording], Redaction.CLEAR]  # by row
    rows_to_move: int | None  # by `datacourt split --repair`; None if it was not estimated
    # The command-line options that reproduce this run's view of the dataset.
    options: Annotated[tuple[str, ...], Redaction.OPTION]
    notes: Annotated[tuple[str, ...], Redaction.MESSAGE]  # about the run itself, such as ignored files

    @property
    def passed(self) -> bool:
        has_failed_rule = any(outcome.fails for outcome in self.outcomes)
        return self.has_evaluated_rule and not has_failed_rule and not self.has_crashed

    @property
    def has_crashed(self) -> bool:
        """Whether a stage or the metric of a rule raised an error. The exit status is then 2."""
        results = [*self.not_assessed().values(), *(outcome.value for outcome in self.outcomes)]
        return any(isinstance(result, NotAssessed) and result.cause is Cause.FAILURE for result in results)

    @property
    def has_evaluated_rule(self) -> bool:
        return any(outcome.status is not Status.LEFT_OUT for outcome in self.outcomes)
