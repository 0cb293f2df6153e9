"""Terminal output: the summary that every run prints, and the progress bar."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import asdict

from pytest_datacourt.checks.contamination.model import format_contamination_summary
from pytest_datacourt.checks.groups.model import format_group_summaries
from pytest_datacourt.checks.leakage.model import ROUTE_NAMES, combine_incomplete_routes
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_headline, format_outcome_with_reason
from pytest_datacourt.core.rules import Outcome, Status
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.core.text import (
    escape_terminal_text,
    format_capped_lines,
    format_command,
    format_count,
    format_list,
)
from pytest_datacourt.history.model import Waiver, format_comparison, format_gate_warnings
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.triage.model import format_blockers, format_not_checked

MAX_EXAMPLES = 3  # of the findings of a warning, and of the waivers in one state
NOTHING_EVALUATED = "No contract rule was evaluated, so this run shows nothing about the dataset."
RESULT_NAMES = ("failed", "warned", "met", "left out")

_STRONGER_EMBEDDERS = {"descriptor": "mobilenet or dinov2", "mobilenet": "dinov2"}


def get_result_name(outcome: Outcome) -> str:
    """Return the element of `RESULT_NAMES` that describes `outcome`."""
    if outcome.fails:
        return "failed"
    return "warned" if outcome.warns else outcome.status


def format_summary(audit: Audit) -> list[str]:
    return [*map(escape_terminal_text, format_gate_warnings(audit)), *format_summary_body(audit)]


def format_summary_body(audit: Audit) -> list[str]:
    """Return the summary without the warnings about the gate, for outputs that show those separately."""
    lines = [
        *format_dataset_summary(audit),
        *_format_preflight(audit),
        *_format_history(audit),
        *_format_rules(audit),
    ]
    if audit.settings.report:
        lines.append(f"Report: {format_path(Path(audit.settings.report))}")
    return [*map(escape_terminal_text, lines), format_headline(audit)]


def format_dataset_summary(audit: Audit) -> Iterator[str]:
    """Yield what was read and inferred, and what could not be checked. The lines are not escaped."""
    manifest, split_sizes = audit.manifest, audit.census.split_sizes
    size_text = format_count(len(manifest), "row")
    if manifest.split_order:
        size_text += f" ({', '.join(f'{split} {split_sizes[split]:,}' for split in manifest.split_order)})"
    yield f"{manifest.name}: {size_text}, profile {audit.settings.profile}"
    yield _format_column_roles(manifest)
    yield from manifest.notes
    if captures := get_result_or_none(audit.captures):
        yield from captures.notes
    yield from audit.notes
    yield from _format_grouping(audit)
    yield from _format_leakage(audit)
    yield from _format_label_limitations(audit)


def _format_column_roles(manifest: Manifest) -> str:
    columns_by_role = {**asdict(manifest.columns), "group": tuple(manifest.groups)}
    return "Columns: " + ", ".join(
        f"{role}={columns if isinstance(columns, str) else '+'.join(columns)}"
        for role, columns in columns_by_role.items()
        if columns
    )


def _format_grouping(audit: Audit) -> Iterator[str]:
    manifest = audit.manifest
    if not manifest.groups:
        candidates = format_list(manifest.id_like_columns)
        hint = f" These look like ids: {candidates}. Name one with --datacourt-group." if candidates else ""
        yield f"There is no group column, so shared objects were not checked by id.{hint}"
    if groups := get_result_or_none(audit.groups):
        yield from format_group_summaries(groups)
    holdout = get_result_or_none(audit.holdout)
    if holdout and holdout.undeclared:
        finding = holdout.undeclared[0]
        yield f"Warning: {finding.format_with_location(manifest)}"
        yield from (f"    {line}" for line in finding.format_details(manifest))


def _format_leakage(audit: Audit) -> Iterator[str]:
    if leakage := get_result_or_none(audit.leakage):
        routes = ", ".join(ROUTE_NAMES[route] for route in leakage.routes_checked)
        yield f"Leakage routes checked: {routes or 'files listed twice'}. The count is a lower bound."
        if incomplete := combine_incomplete_routes(leakage.incomplete_routes):
            yield f"Not measurable: {incomplete.reason}"
    if suspect_count := audit.metrics.get("suspect_eval_samples"):
        yield f"Suspects, not in the count: {suspect_count}."
    inventory = get_result_or_none(audit.inventory)
    if inventory and inventory.unreadable:
        yield f"{format_count(len(inventory.unreadable), 'row')} could not be read, and went uncompared."
    if not isinstance(audit.contamination, NotAssessed):
        yield format_contamination_summary(audit.contamination)
    elif audit.contamination.cause in (Cause.DATA, Cause.FAILURE):
        yield f"Contamination: not measurable. {audit.contamination.reason}"


def _format_label_limitations(audit: Audit) -> Iterator[str]:
    labels = get_result_or_none(audit.labels)
    if labels and labels.classes_not_assessed:
        yield f"Classes too small, so not assessed: {format_list(sorted(labels.classes_not_assessed))}."
    if labels and labels.is_weak:
        embedders = _STRONGER_EMBEDDERS.get(audit.settings.embedder)
        advice = f"the {embedders} embedder" if embedders else "your own model's embeddings or probabilities"
        yield f"The label scorers are weak on this dataset. For label findings, use {advice}."


def is_preflight_partial(audit: Audit) -> bool:
    """Return whether a preflight check that applies to this type of manifest did not run."""
    return any(result.cause is not Cause.KIND for result in audit.preflight.not_checked.values())


def _format_preflight(audit: Audit) -> Iterator[str]:
    preflight = audit.preflight
    heading = f"Preflight {preflight.status}"
    if is_preflight_partial(audit):
        heading += " (partial)"
    if debt := get_result_or_none(audit.debt):
        heading += f", debt {debt.level}"
    yield heading
    yield from format_blockers(preflight)
    yield from (f"  warning: {warning.format_message(audit.manifest)}" for warning in preflight.warnings)
    yield from (f"  not checked: {line}" for line in format_not_checked(preflight))


def _format_history(audit: Audit) -> Iterator[str]:
    if comparison := get_result_or_none(audit.comparison):
        yield format_comparison(comparison)
    waivers = audit.waivers
    waivers_by_state = {"applied": waivers.applied, "stale": waivers.stale, "expired": waivers.expired}
    for state, state_waivers in waivers_by_state.items():
        if state_waivers:
            yield f"{format_count(len(state_waivers), 'waiver')} {state} ({waivers.file})"
            yield from format_capped_lines(state_waivers, MAX_EXAMPLES, _format_waiver)
    if waivers.unmigrated_count:
        migrate_command = format_command("waive", audit.manifest.name, "--migrate", *audit.options)
        yield (
            f"No partners are recorded in {format_count(waivers.unmigrated_count, 'waiver')} "
            f"of format version 1. To record them, run: {migrate_command}"
        )


def _format_waiver(waiver: Waiver) -> str:
    expiry = f", until {waiver.expires}" if waiver.expires else ""
    return f"{waiver.about or waiver.finding} [{waiver.owner}{expiry}: {waiver.reason}]"


def _format_rules(audit: Audit) -> Iterator[str]:
    result_counts = Counter(map(get_result_name, audit.outcomes))
    counts_text = ", ".join(f"{result_counts[name]} {name}" for name in RESULT_NAMES if result_counts[name])
    contract_files = dict.fromkeys(outcome.rule.file for outcome in audit.outcomes)
    yield f"Rules of {format_list(contract_files)}: {counts_text}"
    skipped_rules_by_reason = defaultdict(list)
    for outcome in audit.outcomes:
        if outcome.warns:
            yield f"  warning: {format_outcome_with_reason(outcome)}"
            yield from format_capped_lines(
                outcome.findings,
                MAX_EXAMPLES,
                lambda finding: finding.format_with_location(audit.manifest),
                indent="    ",
            )
        elif outcome.status is Status.LEFT_OUT and isinstance(outcome.value, NotAssessed):
            skipped_rules_by_reason[outcome.value.reason].append(outcome.rule.name)
        elif outcome.inherited and not outcome.fails:
            yield f"  {outcome.rule.name}: {format_count(outcome.inherited, 'old finding')} not counted"
    for reason, rule_names in skipped_rules_by_reason.items():
        yield f"  left out: {', '.join(rule_names)} ({reason})"
    if not audit.has_evaluated_rule:
        yield NOTHING_EVALUATED


@contextmanager
def show_progress_bar() -> Iterator[Progress | None]:
    """Yield a callback that draws a progress bar on stderr, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("datacourt: {task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        current_task, task_id = "starting", display.add_task("starting", total=None)

        def update_progress(task: str, completed_count: int, total_count: int | None) -> None:
            nonlocal current_task, task_id
            if task != current_task:
                display.remove_task(task_id)
                current_task, task_id = task, display.add_task(task, total=total_count)
            display.update(task_id, completed=completed_count, total=total_count)

        yield update_progress
