"""The subcommands around the gate: `audit`, `diff`, `contamination`, `metrics` and `waive`."""

import json
from argparse import ArgumentParser, Namespace
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from pytest_datacourt.checks.contamination.model import format_contamination_report
from pytest_datacourt.cli.common import add_audit_options, add_manifest_argument, load_project, print_lines
from pytest_datacourt.config.settings import Profile
from pytest_datacourt.contracts.reference import (
    build_contract_schema,
    format_catalog_markdown,
    format_catalog_text,
)
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import NotAssessed
from pytest_datacourt.core.runtime import Progress, disable_gc
from pytest_datacourt.core.text import format_count
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history.model import format_diff, format_gate_warnings
from pytest_datacourt.pipeline.gate import run_gate
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.reports.failure import format_failure_messages
from pytest_datacourt.reports.github import emit_github_annotations
from pytest_datacourt.reports.redaction import redact_audit
from pytest_datacourt.reports.terminal import format_summary, show_progress_bar


def add_audit_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    add_audit_options(parser)


@disable_gc()
def run_audit_command(arguments: Namespace) -> int:
    with show_progress_bar() as progress:
        audit = redact_audit(run_gate(load_project(arguments), arguments.manifest, progress))
    for message in format_failure_messages([outcome for outcome in audit.outcomes if outcome.fails], audit):
        print(message, end="\n\n")
    print(*format_summary(audit), *emit_github_annotations(audit), sep="\n")
    if audit.has_crashed:
        return 2
    return 0 if audit.passed else 1


def add_diff_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    add_audit_options(parser)


def run_diff_command(arguments: Namespace) -> int:
    project = load_project(arguments)
    if not project.settings.base:
        raise DatacourtError("give --base: a git ref such as HEAD, another manifest or a saved audit.json")
    with show_progress_bar() as progress:
        audit = redact_audit(run_gate(project, arguments.manifest, progress))
    print_lines([*format_gate_warnings(audit), *format_diff(audit), *audit.notes])
    return 2 if audit.has_crashed else 0


def add_contamination_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("manifest", help="the dataset to check")
    parser.add_argument(
        "references",
        nargs="*",
        help="manifests or directories to compare it with (default: from the settings)",
    )
    add_audit_options(parser, exclude=("profile", "embedder", "base", "contracts"))


def run_contamination_command(arguments: Namespace) -> int:
    project = load_project(arguments)
    references = tuple(arguments.references) or project.settings.references
    if not references:
        raise DatacourtError("name a reference set: datacourt contamination MANIFEST REFERENCE")
    settings = replace(project.settings, references=references, profile=Profile.LEAKAGE, base=None)
    with show_progress_bar() as progress:
        audit = redact_audit(
            run_gate(replace(project, settings=settings), arguments.manifest, progress, updates_base=False)
        )
    if isinstance(audit.contamination, NotAssessed):
        raise DatacourtError(audit.contamination.reason)
    print_lines(format_contamination_report(audit.contamination, audit))
    return 1 if audit.contamination.overlaps else 0


def add_metrics_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("text", "markdown", "schema"),
        default="text",
        help="schema is the JSON Schema of a contract",
    )
    parser.add_argument("--config", metavar="PATH", help="the settings file, for the metrics of its plugins")


def run_metrics_command(arguments: Namespace) -> int:
    catalog = load_project(arguments).catalog
    if arguments.format == "schema":
        print(json.dumps(build_contract_schema(catalog), indent=2))
    elif arguments.format == "markdown":
        print(format_catalog_markdown(catalog))
    else:
        print(format_catalog_text(catalog))
    return 0


def add_waive_arguments(parser: ArgumentParser) -> None:
    add_manifest_argument(parser)
    parser.add_argument(
        "--reason", default="", help="why these findings are accepted (required to add waivers)"
    )
    parser.add_argument("--owner", default="", help="who is responsible for them (required to add waivers)")
    parser.add_argument(
        "--expires",
        type=date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="the last day on which the waivers apply",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--prune", action="store_true", help="remove stale and expired waivers, and add none")
    mode.add_argument(
        "--migrate", action="store_true", help="record the current partners in waivers of format version 1"
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="with --prune: also remove stale waivers that do not name this manifest",
    )
    add_audit_options(parser, exclude=("report",))


def run_waive_command(arguments: Namespace) -> int:
    if arguments.force and not arguments.prune:
        raise DatacourtError("--force requires --prune")
    project = load_project(arguments)
    with show_progress_bar() as progress:
        summary, note = _edit_waivers(project, arguments, progress)
    print_lines([f"{format_path(Path(project.settings.waivers))}: {summary}."])
    if note:
        print_lines([note])
    return 0


def _edit_waivers(project: Project, arguments: Namespace, progress: Progress | None) -> tuple[str, str]:
    """Return a summary of the edit, and a note on the waivers that were left unchanged, or ""."""
    from pytest_datacourt.api.waive import add_waivers, migrate_waivers, prune_waivers

    if arguments.migrate:
        migrated_count, grown_count = migrate_waivers(project, arguments.manifest, progress)
        note = (
            f"Not migrated, because the leak has grown since: {format_count(grown_count, 'waiver')}. "
            "If it only has identical partners that are already committed, add --base=HEAD."
        )
        return f"{format_count(migrated_count, 'waiver')} migrated", note if grown_count else ""
    if arguments.prune:
        removed_count, kept_count = prune_waivers(
            project, arguments.manifest, force=arguments.force, progress=progress
        )
        note = (
            f"Kept {format_count(kept_count, 'waiver')} that this manifest does not need, but another may. "
            "Add --force if no other manifest uses this file."
        )
        return f"0 waivers added, {removed_count} removed", note if kept_count else ""
    added_count, removed_count = add_waivers(
        project,
        arguments.manifest,
        reason=arguments.reason,
        owner=arguments.owner,
        expires=arguments.expires,
        progress=progress,
    )
    return f"{format_count(added_count, 'waiver')} added, {removed_count} removed", ""
