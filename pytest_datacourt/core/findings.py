"""The building blocks of stage results: the `Finding` protocol, fingerprints and `NotAssessed`."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import StrEnum
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, ClassVar, Self, TypeVar, cast

from msgspec import Struct

from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import format_list
from pytest_datacourt.errors import CrashError, DatacourtError

if TYPE_CHECKING:
    from pytest_datacourt.checks.leakage.model import Leak, LeakageMatch
    from pytest_datacourt.core.audit import Audit
    from pytest_datacourt.manifest.model import Manifest

# A kind, then the values that distinguish this key from others of that kind. Never a line number or a count.
FindingKey = tuple[str, ...]
Result = TypeVar("Result")

_FINGERPRINT_DIGEST_LENGTH = 12


class Stage(StrEnum):
    """A step of an audit. The value is the name of the `Audit` attribute that holds its result."""

    CENSUS = "census"
    ANNOTATIONS = "annotations"
    CAPTURES = "captures"
    SPACING = "spacing"
    HOLDOUT = "holdout"
    GROUPS = "groups"
    LEAKAGE = "leakage"
    WATCHED = "watched"
    SUSPECTS = "suspects"
    CODE = "code"
    INVENTORY = "inventory"
    DUPLICATES = "duplicates"
    CONTAMINATION = "contamination"
    QUALITY = "quality"
    BASELINE = "baseline"
    DYNAMICS = "dynamics"
    INFLUENCE = "influence"
    LABELS = "labels"
    SHORTCUTS = "shortcuts"
    COVERAGE = "coverage"
    PRIVACY = "privacy"
    DNA = "dna"
    CASES = "cases"
    DEBT = "debt"
    PREFLIGHT = "preflight"
    COMPARISON = "comparison"
    STALE_STAMPS = "stale_stamps"


class EvidenceType(StrEnum):
    """What a finding or a metric is based on."""

    MEASURED = "measured"
    HEURISTIC = "heuristic"
    MODEL_PREDICTION = "model prediction"
    MODEL_ESTIMATE = "model estimate"
    LLM_EXPLANATION = "LLM explanation"
    HUMAN_DECISION = "human decision"


class Finding(Struct, frozen=True, kw_only=True, gc=False):
    """Something that a rule can count. `rows` are manifest row indices, the most relevant one first.

    A subclass declares everything about its kind of finding: the abstract members below, and a
    `Redaction` in the annotation of each text field. mypy rejects a subclass that omits an abstract member.
    A Struct does not enforce them at run time, so a plugin's subclass falls back to their bodies.
    """

    evidence: ClassVar[EvidenceType] = EvidenceType.MEASURED

    rows: tuple[int, ...]

    @property
    @abstractmethod
    def key_kinds(self) -> tuple[str, ...]:
        """The kinds (first elements) of the keys that this type introduces. Set it as a class attribute."""
        return ()

    @property
    @abstractmethod
    def stages(self) -> tuple[Stage, ...]:
        """The stages that must have run to show that such a key is absent. Set it as a class attribute."""
        return ()

    @abstractmethod
    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        """Yield the keys that identify the finding. `row_keys` has a rename-stable key for each row.

        Waivers and the base suppress keys. A finding is suppressed once all of its keys are, so
        one that shrinks stays suppressed and one that grows does not.
        """
        raise NotImplementedError

    @abstractmethod
    def format_message(self, manifest: "Manifest") -> str:
        """Return one sentence. It contains the user's text unescaped: each output format escapes it."""
        return format_list(map(manifest.format_row, self.rows))

    @abstractmethod
    def format_fix(self, audit: "Audit") -> str | None:
        """Return the advice or the command that follows "Fix:", or None if there is none."""
        return None

    def get_location(self, manifest: "Manifest") -> tuple[str, int] | None:
        """Return the file and the line to look at: by default, the first row's. Line 0 means no line."""
        if not self.rows:
            return None
        return manifest.files[self.rows[0]], manifest.lines[self.rows[0]]

    def format_with_location(self, manifest: "Manifest") -> str:
        """Return the message, prefixed with a `file:line` that editors can open if there is a line."""
        file, line = self.get_location(manifest) or ("", 0)
        message = self.format_message(manifest)
        return f"{file}:{line} {message}" if line else message

    def format_details(self, manifest: "Manifest") -> list[str]:
        """Return the lines of evidence that are printed below the message."""
        return []

    def get_fix_key(self) -> Hashable:
        """Return a value that is equal for findings with the same fix, which is then formatted once."""
        return type(self)

    def get_causes(self) -> Sequence["Finding"]:
        """Return the findings that this one summarizes, if it is an aggregate."""
        return ()

    def iter_matches(self) -> Iterator[tuple["Leak", "LeakageMatch"]]:
        """Yield the leakage matches that the finding consists of. Their partners must be suppressed too."""
        return iter(())

    def drop_suppressed_parts(self, is_suppressed: "Callable[[Finding], bool]") -> Self:
        """Return the unsuppressed remainder of a finding whose parts are suppressed individually."""
        return self


class CheckResult(Struct, frozen=True, kw_only=True):
    """The result of a stage that `audit.json` lists under `stages`, with its field names as keys."""

    evidence: ClassVar[EvidenceType]
    per_row_fields: ClassVar[tuple[str, ...]] = ()  # omitted from `audit.json`


def list_finding_types(base_type: type[Finding] = Finding) -> list[type[Finding]]:
    """Return all imported subclasses of `base_type`. Importing `core.audit` imports the built-in ones."""
    finding_types = []
    for subclass in base_type.__subclasses__():
        finding_types += [subclass, *list_finding_types(subclass)]
    return finding_types


def get_stages_by_key_kind() -> dict[str, tuple[Stage, ...]]:
    """Map each declared kind of key to the stages that must have run to show that such a key is absent."""
    stages_by_kind = {}
    for finding_type in list_finding_types():
        for kind in vars(finding_type).get("key_kinds", ()):
            stages_by_kind[kind] = cast("tuple[Stage, ...]", finding_type.stages)
    return stages_by_kind


def compute_fingerprint(key: FindingKey) -> str:
    """Return the id under which waivers and snapshots store `key`: its kind and a truncated SHA-256."""
    digest = sha256("\0".join(key).encode(errors="backslashreplace")).hexdigest()
    return f"{key[0]}-{digest[:_FINGERPRINT_DIGEST_LENGTH]}"


class Cause(StrEnum):
    """Why a stage or a metric has no result."""

    PROFILE = "profile"  # the selected profile does not run it
    KIND = "kind"  # it does not apply to this type of manifest, such as one without labels or times
    DATA = "data"  # it applies, but there is too little data
    FAILURE = "failure"  # it raised an error


class NotAssessed(Struct, frozen=True):
    """The value of a stage or a metric that has no result, so that "not run" never reads as "none found".

    Attributes:
        cause: "profile" if the profile does not run the stage, "kind" if it does not apply to this type of
            manifest, "data" if there is too little data, or "failure" if it raised an error.
        reason: The explanation for the user.
    """

    cause: Cause
    reason: Annotated[str, Redaction.MESSAGE]


class NotAssessedError(Exception):
    """Propagates a `NotAssessed` from a missing input to `run_guarded`, which returns it as the result."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.result = NotAssessed(cause, reason)


def need(result: Result | NotAssessed) -> Result:
    """Return the result of a stage that a metric requires.

    Args:
        result: A stage attribute of an `Audit`, such as `audit.inventory`.

    Returns:
        `result`, if the stage has one.

    Raises:
        NotAssessedError: If `result` is a `NotAssessed`. Inside a metric, let it propagate: the metric
            is then not measurable, for the same reason as the stage.
    """
    if isinstance(result, NotAssessed):
        raise NotAssessedError(result.cause, result.reason)
    return result


def get_result_or_none(result: Result | NotAssessed) -> Result | None:
    return None if isinstance(result, NotAssessed) else result


def run_guarded(task_name: str, compute_result: Callable[[], Result | NotAssessed]) -> Result | NotAssessed:
    """Call `compute_result`, and convert any exception to a `NotAssessed`.

    A crash thus fails the rules that need the result, and the other rules are still evaluated.
    """
    try:
        return compute_result()
    except NotAssessedError as error:
        return error.result
    except DatacourtError as error:
        return NotAssessed(Cause.FAILURE, str(error))
    except Exception as error:  # noqa: BLE001
        return NotAssessed(Cause.FAILURE, str(CrashError.from_exception(error, task_name)))
