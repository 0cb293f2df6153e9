"""The options, the plan and the messages of `datacourt split`."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from msgspec import Struct

from pytest_datacourt.checks.capture.model import NearestDistance, TemporalOrderViolation
from pytest_datacourt.checks.leakage.model import (
    CrossSplitGroup,
    Leak,
    Leakage,
    Suspect,
    get_reportable_leakage,
)
from pytest_datacourt.core.audit import Audit, StageResults
from pytest_datacourt.core.findings import Cause, Finding, NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_leak_count, format_outcome
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.core.rules import Outcome
from pytest_datacourt.core.text import format_count, format_list
from pytest_datacourt.images.model import UnreadableRow
from pytest_datacourt.manifest.model import Manifest

_MAX_LISTED_RELATIONS = 10


class SplitOptions(Struct, frozen=True, kw_only=True):
    """The options of `datacourt split`. New splits are created unless `repair` or `folds` is set."""

    repair: bool = False
    """Keep the existing splits and folds, and change as few rows as possible."""
    ratios: tuple[float, ...] = (70, 15, 15)
    """The relative sizes of the new splits, the training split first."""
    folds: int | None = None
    """The number of cross-validation folds to create."""
    separate_suspects: bool = False
    """Also keep similar images, possible copies and bursts in one partition."""
    freeze_test: bool = False
    """Neither add rows to the test set nor remove any from it."""
    drop: bool = False
    """Remove rows instead of moving them."""
    tolerance: float = 0.2
    """The fraction of its rows that a split may lose before a repair refills it."""
    seed: int = 0
    """Selects another pseudorandom assignment."""


class LargestComponent(Struct, frozen=True, kw_only=True):
    """The largest set of rows that must stay in one partition."""

    row_count: int
    total_row_count: int  # in all components
    example_row: int
    relation_names: Annotated[tuple[str, ...], Redaction.KEEP]  # of the relations that connect its rows
    component_count: int


class PartitionChanges(Struct, frozen=True, kw_only=True):
    """The planned changes to the split column or the fold column."""

    is_folds: bool
    is_new: bool  # created, not repaired
    # The new partition of each changed row; "" is none.
    changes: Annotated[Mapping[int, str], Redaction.PARTITION]
    unassigned_count: int  # rows that were to be assigned, but are in no partition
    # The row counts before a repair, or those that the ratios request.
    target_sizes: Annotated[Mapping[str, float], Redaction.PARTITION]
    sizes: Annotated[Mapping[str, int], Redaction.PARTITION]
    # Partitions that miss their target size by more than the tolerance.
    undersized_partitions: Annotated[tuple[str, ...], Redaction.PARTITION]
    # Classes that are evaluated, but have no row in the first split.
    untrained_classes: Annotated[tuple[str, ...], Redaction.LABEL]
    largest_component: LargestComponent | None  # None if no row was left to assign

    @property
    def empty_partitions(self) -> list[str]:
        return [partition for partition, size in self.sizes.items() if not size]

    def format_partition(self, name: str) -> str:
        return f"fold {name}" if self.is_folds else name


class SplitPlan(Struct, frozen=True, kw_only=True):
    columns: tuple[PartitionChanges, ...]
    dropped_rows: frozenset[int]
    relation_names: Annotated[tuple[str, ...], Redaction.KEEP]  # of the relations that the plan satisfies

    @property
    def repaired_row_count(self) -> int:
        """The number of rows that a repair moves, leaves unassigned or drops."""
        return len(set[int]().union(*(column.changes for column in self.columns if not column.is_new)))


def is_verified(plan: SplitPlan, audit: Audit) -> bool:
    """Return whether the output satisfies the leakage rules, with no route that saw only part of it."""
    is_incomplete = get_result_or_none(audit.leakage) and not get_result_or_none(
        get_reportable_leakage(audit.leakage)
    )
    return not is_incomplete and not _find_failing_rules(plan, audit)


def _find_failing_rules(plan: SplitPlan, audit: Audit) -> list[Outcome]:
    """Return the failing rules about unreadable files, or about leakage in a column that `plan` covers."""

    def is_relevant(finding: Finding) -> bool:
        if isinstance(finding, UnreadableRow):
            return True
        if isinstance(finding, CrossSplitGroup):
            return any(map(is_relevant, finding.leaks))
        if isinstance(finding, Suspect) or not isinstance(
            finding, Leak | NearestDistance | TemporalOrderViolation
        ):
            return False
        partition = finding.side if isinstance(finding, Leak) else finding.partition
        is_fold = partition not in audit.manifest.split_order  # a redacted partition is a plain str
        return any(column.is_folds == is_fold for column in plan.columns)

    return [
        outcome for outcome in audit.outcomes if outcome.fails and any(map(is_relevant, outcome.findings))
    ]


def iter_plan_lines(plan: SplitPlan, results: StageResults, options: SplitOptions) -> Iterator[str]:
    """Yield the lines that describe `plan`. `results` are those of the input manifest."""
    manifest = results.manifest
    leakage = get_result_or_none(get_reportable_leakage(results.leakage)) if options.repair else None
    leakage_text = f"; {_describe_leakage(leakage, results)}" if leakage else ""
    yield f"{manifest.name}: {format_count(len(manifest), 'row')}{leakage_text}"
    encodings = {source.codec or "utf-8" for source in manifest.style.source_tables} - {"utf-8"}
    if encodings:
        yield f"The manifest's encoding is {format_list(sorted(encodings))}, not UTF-8."
    relations_text = format_list(plan.relation_names, _MAX_LISTED_RELATIONS)
    yield f"Kept together: {relations_text or 'nothing, since no rows are known to be related'}."
    yield from _iter_unchecked_lines(results)
    if options.separate_suspects and not manifest.groups:
        yield "Image similarity cannot prove that no object is in two splits. Only a group column can."
    if options.repair:
        yield _describe_repair(plan, options)
    for column in plan.columns:
        yield from _iter_size_lines(column)
        yield from _iter_warning_lines(column, manifest, options)


def iter_output_lines(plan: SplitPlan, audit: Audit, *, is_modified: bool) -> Iterator[str]:
    """Yield the lines that describe `audit`, the audit of the output file."""
    manifest, leakage = audit.manifest, get_reportable_leakage(audit.leakage)
    action = f"Wrote {manifest.name}" if is_modified else f"Left {manifest.name} unchanged"
    if isinstance(leakage, NotAssessed):
        yield f"{action}. Its leakage is not measurable: {leakage.reason}"
        return
    suspect_count = audit.metrics.get("suspect_eval_samples")
    suspects_text = f"; suspects: {suspect_count}" if suspect_count else ""
    yield f"{action}: {_describe_leakage(leakage, audit)}{suspects_text}."
    has_split_worksheets = any(source.worksheet and source.split for source in manifest.style.source_tables)
    if has_split_worksheets and any(column.changes for column in plan.columns if not column.is_folds):
        yield "Rows stay in their worksheets. Take each row's split from the split column, not the title."
    failing_rules = _find_failing_rules(plan, audit)
    yield from (f"Still broken: {format_outcome(outcome)}" for outcome in failing_rules)
    if leakage.leaked and not failing_rules:
        yield "Those leaks are in the column that was left as it was. --repair clears them."


def describe_empty_partitions(column: PartitionChanges, manifest: Manifest, options: SplitOptions) -> str:
    names = format_list(map(column.format_partition, column.empty_partitions))
    return (
        f"{names} would have no rows, so nothing was written. {_explain_deficit(column, manifest, options)}"
    )


def explain_imbalance(largest: LargestComponent, manifest: Manifest) -> str:
    if largest.row_count == 1:
        return f"There are only {format_count(largest.total_row_count, 'row')} to assign."
    components_text = format_count(largest.component_count, "component")
    return (
        f"A fair split is impossible: the rows form {components_text} that cannot be cut. "
        f"The largest holds {largest.row_count:,} of {largest.total_row_count:,} rows "
        f"({largest.row_count / largest.total_row_count:.0%}), "
        f"connected by {format_list(largest.relation_names)}; "
        f"see {manifest.format_location(largest.example_row)}."
    )


def _describe_leakage(leakage: Leakage, results: StageResults) -> str:
    """Return the leak count, which is only a lower bound if some images were not compared."""
    inventory = get_result_or_none(results.inventory)
    if not inventory or not inventory.unreadable:
        return format_leak_count(leakage)
    if leakage.leaked:
        return f"at least {format_leak_count(leakage)}"
    rows_text = format_count(len(inventory.unreadable), "unreadable row")
    return f"leakage is unknown for {rows_text}; none was found in the rest"


def _iter_unchecked_lines(results: StageResults) -> Iterator[str]:
    manifest, inventory = results.manifest, get_result_or_none(results.inventory)
    if isinstance(results.duplicates, NotAssessed):
        subject = "Copies" if results.duplicates.cause is Cause.PROFILE else "Warning: copies"
        yield f"{subject} were not looked for: {results.duplicates.reason}"
    elif inventory and inventory.unreadable:
        rows_text = format_count(len(inventory.unreadable), "row")
        yield f"Warning: {rows_text} could not be read, so their images were not compared."
    if not manifest.groups and manifest.id_like_columns:
        names = format_list(manifest.id_like_columns)
        yield f"There is no group column. These look like ids: {names}. Name one with --group."


def _describe_repair(plan: SplitPlan, options: SplitOptions) -> str:
    unassigned_count = 0 if options.drop else sum(column.unassigned_count for column in plan.columns)
    count_by_verb = {
        "moves": plan.repaired_row_count - unassigned_count - len(plan.dropped_rows),
        "sets aside": unassigned_count,
        "drops": len(plan.dropped_rows),
    }
    phrases = [f"{verb} {format_count(count, 'row')}" for verb, count in count_by_verb.items() if count]
    return f"The repair {' and '.join(phrases)}." if phrases else "There is nothing to repair."


def _iter_size_lines(column: PartitionChanges) -> Iterator[str]:
    total, target_total = max(sum(column.sizes.values()), 1), max(sum(column.target_sizes.values()), 1)
    width = max(len(column.format_partition(name)) for name in column.sizes)
    target_label = "target" if column.is_new else "was"
    for name, size in column.sizes.items():
        target_size = column.target_sizes[name]
        yield (
            f"  {column.format_partition(name):{width}}  {size:>9,} {size / total:6.1%}"
            f"   {target_label} {target_size:>9,.0f} {target_size / target_total:6.1%}"
        )


def _iter_warning_lines(column: PartitionChanges, manifest: Manifest, options: SplitOptions) -> Iterator[str]:
    excluded_count = len(manifest) - sum(column.sizes.values())
    if column.is_folds and column.is_new and excluded_count:
        yield f"In no fold, being in the test set or in no split: {format_count(excluded_count, 'row')}."
    if column.unassigned_count and not options.drop:
        yield (
            "Related to the frozen test set, and now with a blank split: "
            f"{format_count(column.unassigned_count, 'row')}. Do not train on those; --drop removes them."
        )
    if column.undersized_partitions:
        names = format_list(map(column.format_partition, column.undersized_partitions))
        yield f"Warning: {names} came out too small. {_explain_deficit(column, manifest, options)}"
    if column.untrained_classes:
        yield f"Warning: no training row is left for {format_list(column.untrained_classes)}."


def _explain_deficit(column: PartitionChanges, manifest: Manifest, options: SplitOptions) -> str:
    if options.freeze_test and column.unassigned_count:
        rows_text = format_count(column.unassigned_count, "row")
        return f"{rows_text} are related to the frozen test set. Leave out --freeze-test."
    if options.drop or column.largest_component is None:
        return "Dropping takes too many rows. Leave out --drop to move them instead."
    hint = "" if column.is_new else " With --drop, a chain is cut instead of kept whole."
    return explain_imbalance(column.largest_component, manifest) + hint
