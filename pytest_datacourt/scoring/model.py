"""The records of `datacourt stamp` and `datacourt score`, and their text, Markdown and JSON forms."""

import json
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Struct

from pytest_datacourt.core.findings import Finding, FindingKey, Stage, need
from pytest_datacourt.core.metrics import FindingAggregate, Kind, Metric
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.text import escape_markdown, escape_terminal_text
from pytest_datacourt.manifest.model import Manifest

if TYPE_CHECKING:
    from pytest_datacourt.core.audit import Audit

STAMP_FORMAT_VERSION = 1
SCORES_FORMAT_VERSION = 1
SHORT_DIGEST_LENGTH = 16  # hexadecimal digits of a SHA-256 in text output
MIN_INTERVAL_GROUPS = 5

STALE_STAMP_FIX = "compute these results again, and head them with the output of `datacourt stamp`"
_LEGEND = (
    "In brackets: the 95% interval, from resampling whole groups. "
    f"It needs {MIN_INTERVAL_GROUPS} groups. n is the number of rows."
)
# A magnitude outside this range is printed with 3 significant digits instead of 3 decimals.
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 0.01, 1e6

_Table = Sequence[Sequence[str]]  # rows of cells, the header first


class OutputFormat(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    JSON = "json"


class Stamp(Struct, frozen=True, kw_only=True, rename={"format_version": "datacourt_stamp"}):
    """A manifest's leakage count and hash. `str(stamp)` is the line for the header of a document."""

    format_version: int = STAMP_FORMAT_VERSION
    leaked: int
    evaluated: int
    routes: Annotated[tuple[str, ...], Redaction.KEEP]  # the leakage types that were checked
    # Relative to the project root, and percent-encoded so that no document format interprets it.
    manifest: Annotated[str, Redaction.KEEP]
    manifest_sha256: Annotated[str, Redaction.KEEP]  # only a prefix, if parsed from a line of text

    def __str__(self) -> str:
        return (
            f"datacourt stamp v{self.format_version}: "
            f"{self.leaked} of {self.evaluated} evaluation images leak "
            f"(checked: {', '.join(self.routes) or 'none'}); "
            f"{self.manifest} sha256 {self.manifest_sha256[:SHORT_DIGEST_LENGTH]}"
        )


class StaleStamp(Finding, frozen=True, kw_only=True):
    """An outdated, malformed or missing stamp. It is in a document, so it has no manifest rows."""

    key_kinds = ("stale-stamp",)
    stages = (Stage.STALE_STAMPS,)

    rows: tuple[int, ...] = ()
    file: Annotated[str, Redaction.KEEP]
    line: int  # 0 if the document has no stamp
    found: Stamp | None  # None if the stamp is missing or malformed
    current: Stamp

    def iter_keys(self, row_keys: Sequence[str]) -> Iterator[FindingKey]:
        yield "stale-stamp", self.file, str(self.found)

    def format_message(self, manifest: Manifest) -> str:
        return format_stale_reason(self)

    def format_fix(self, audit: "Audit") -> str | None:
        return STALE_STAMP_FIX

    def get_location(self, manifest: Manifest) -> tuple[str, int]:
        return self.file, self.line


class MetricEstimate(Struct, frozen=True, kw_only=True):
    """The value of a metric on a set of rows."""

    rows: int
    groups: int  # connected components of related rows, which are the independent observations
    value: float | None  # None if there are no rows, or the metric is undefined on them
    interval: tuple[float, float] | None  # 95%; None with fewer than MIN_INTERVAL_GROUPS groups


class Breakdown(Struct, frozen=True, kw_only=True):
    """A metric on a named set of rows, and on its leaked and clean subsets."""

    name: str
    all: MetricEstimate
    leaked: MetricEstimate
    clean: MetricEstimate


class Slicing(Struct, frozen=True, kw_only=True):
    """A breakdown for each value of one variable."""

    by: str  # "class", a capture condition or a manifest column
    metric: str
    slices: tuple[Breakdown, ...]


class PartitionScore(Struct, frozen=True, kw_only=True):
    """The scores of one evaluation split, or of all folds together."""

    overall: Breakdown  # named after the split, or "folds"
    without_suspects: MetricEstimate | None  # the clean rows minus the suspects; None if none is a suspect
    slicings: tuple[Slicing, ...]


class Scores(Struct, frozen=True, kw_only=True):
    """The result of `score`."""

    format_version: int = SCORES_FORMAT_VERSION
    stamp: Stamp
    predictions: str  # the name of the predictions table
    predictions_sha256: str
    column: str  # the column of that table that was scored
    metric: str
    sides: tuple[PartitionScore, ...]  # one for each evaluation split, and one for all folds
    notes: tuple[str, ...]


METRICS = (
    Metric(
        "stale_stamps",
        Kind.COUNT,
        "Out-of-date or missing leakage stamps in the documents that the settings list under `stamped`.",
        lambda audit, query: FindingAggregate(need(audit.stale_stamps)),
        requires=(Stage.STALE_STAMPS,),
    ),
)


def format_stamp(stamp: Stamp, output_format: OutputFormat) -> str:
    if output_format is OutputFormat.JSON:
        return json.dumps(msgspec.to_builtins(stamp))
    return f"`{stamp}`" if output_format is OutputFormat.MARKDOWN else str(stamp)


def format_stale_reason(stale: StaleStamp) -> str:
    """Return why the stamp is stale. Unless `stale.line` is 0, the text is to follow `file:line`."""
    stamp, current = stale.found, stale.current
    if not stale.line:
        return f"{stale.file} has no stamp of {current.manifest}"
    if stamp is None:
        return "has a stamp that cannot be read"
    reasons = []
    if stamp.format_version != current.format_version:
        reasons.append("it has another format version")
    if stamp.manifest != current.manifest:
        reasons.append(f"it names {stamp.manifest}, not {current.manifest}")
    if not current.manifest_sha256.startswith(stamp.manifest_sha256):
        reasons.append("the manifest has changed since")
    if (stamp.leaked, stamp.evaluated) != (current.leaked, current.evaluated):
        reasons.append(
            f"{current.leaked} of {current.evaluated} leak, not {stamp.leaked} of {stamp.evaluated}"
        )
    if stamp.routes != current.routes:
        reasons.append(f"the routes checked are now {', '.join(current.routes)}")
    return f"has an old stamp: {'; '.join(reasons) or 'its hash is truncated'}"


def format_scores(scores: Scores, output_format: OutputFormat) -> str:
    """Return the report of `datacourt score`. It starts with the stamp, so a saved report can be checked."""
    if output_format is OutputFormat.JSON:
        return json.dumps(msgspec.to_builtins(scores), indent=2) + "\n"
    escape = escape_markdown if output_format is OutputFormat.MARKDOWN else escape_terminal_text
    format_table = _format_markdown_table if output_format is OutputFormat.MARKDOWN else _format_text_table
    digest = scores.predictions_sha256[:SHORT_DIGEST_LENGTH]
    paragraphs = [
        format_stamp(scores.stamp, output_format),
        escape(f"Predictions: {scores.predictions}, column {scores.column}, sha256 {digest}"),
    ]
    for partition_score in scores.sides:
        paragraphs += [format_table(table, escape) for table in _iter_tables(partition_score, scores.metric)]
    paragraphs += map(escape, (*scores.notes, _LEGEND))
    return "\n\n".join(paragraphs) + "\n"


def _iter_tables(partition_score: PartitionScore, metric_name: str) -> Iterator[_Table]:
    overall = partition_score.overall
    estimates = {"all": overall.all, "leaked": overall.leaked, "clean": overall.clean}
    if partition_score.without_suspects:
        estimates["clean, without suspects"] = partition_score.without_suspects
    rows = [
        (name, _format_estimate(estimate), f"{estimate.rows:,}", f"{estimate.groups:,}")
        for name, estimate in estimates.items()
    ]
    yield [(overall.name, metric_name, "rows", "groups"), *rows]
    for slicing in partition_score.slicings:
        header = (f"{overall.name} {slicing.metric} by {slicing.by}", "all", "leaked", "clean")
        yield [header, *map(_format_slice_row, slicing.slices)]


def _format_slice_row(breakdown: Breakdown) -> Sequence[str]:
    cells = [
        f"{_format_estimate(estimate)} n={estimate.rows}" if estimate.rows else "-"
        for estimate in (breakdown.all, breakdown.leaked, breakdown.clean)
    ]
    return [breakdown.name, *cells]


def _format_estimate(estimate: MetricEstimate) -> str:
    value = estimate.value
    if value is None:
        return "undefined" if estimate.rows else "-"
    spec = ".3f" if value == 0 or _MIN_FIXED_POINT <= abs(value) < _MAX_FIXED_POINT else ".3g"
    if estimate.interval is None:
        return f"{value:{spec}}"
    low, high = estimate.interval
    return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"


def _format_text_table(table: _Table, escape: Callable[[str], str]) -> str:
    rows = [list(map(escape, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_markdown_table(table: _Table, escape: Callable[[str], str]) -> str:
    header, *body = (f"| {' | '.join(map(escape, row))} |" for row in table)
    return "\n".join([header, "|" + "---|" * len(table[0]), *body])
