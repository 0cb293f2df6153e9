"""Settings, result, finding and metric of the code scan."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from pytest_datacourt.core.findings import CheckResult, EvidenceType, Finding, FindingKey, Stage, need
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit


class CodeSettings(Struct, frozen=True, kw_only=True):
    """The Python files and notebooks that `unguarded_splits` scans.

    Patterns are shell patterns relative to the project root. `*` also matches `/`, and a directory matches
    everything in it.
    """

    include: Annotated[tuple[str, ...], Redaction.KEEP] = ("*",)
    """Patterns of the paths to scan. Hidden directories and virtual environments are always skipped."""
    exclude: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Patterns of the paths to skip, even if they match `include`."""


class UnguardedSplit(Finding, frozen=True, kw_only=True):
    """A call that splits the dataset without the guard. It refers to source code, so it has no rows."""

    evidence = EvidenceType.HEURISTIC
    key_kinds = ("unguarded",)
    stages = (Stage.CODE,)

    rows: tuple[int, ...] = ()
    file: Annotated[str, Redaction.KEEP]  # relative to the scanned root, with forward slashes
    line: int  # 1-based; in a notebook, relative to the cell
    cell: int | None = None  # 1-based; None in a script
    call: Annotated[str, Redaction.KEEP]  # such as "GroupKFold"
    code: Annotated[str, Redaction.HIDE]  # the whole call, on one line
    occurrence: int = 0  # the index among the calls in this file that have the same `code`

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "unguarded", self.file, self.code, str(self.occurrence)

    def format_message(self, manifest: Manifest) -> str:
        prefix = f"{self.file}, cell {self.cell}, line {self.line}: " if self.cell else ""
        return f"{prefix}{self.code} builds its own split, which the manifest's checks never see"

    def format_fix(self, audit: "Audit") -> str | None:
        return "wrap the splitter in pytest_datacourt.GuardedSplitter, or pass the split to check_split"

    def get_location(self, manifest: Manifest) -> tuple[str, int]:
        # A line of a cell is not a line of the notebook file.
        return self.file, 0 if self.cell else self.line


class CodeScan(CheckResult, frozen=True, kw_only=True):
    evidence = EvidenceType.HEURISTIC

    findings: tuple[UnguardedSplit, ...]
    files_scanned: int
    guarded: int  # splits that are passed to the guard
    allowed: int  # splits with the comment `datacourt: allow-split`


METRICS = (
    Metric(
        "unguarded_splits",
        Kind.COUNT,
        "Calls in the project's Python files and notebooks that build a split without the guard.",
        lambda audit, query: FindingAggregate(need(audit.code).findings),
        ("scope",),
        evidence=EvidenceType.HEURISTIC,
        requires=(Stage.CODE,),
    ),
)
