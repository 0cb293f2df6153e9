"""The gate: run an audit so that the report directory always describes the latest run, even a failed one.

This module imports no heavy library, so that the previous report is invalidated before they load.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from pytest_datacourt.config.loading import OutputSettings, find_root, read_output_settings
from pytest_datacourt.config.options import Options
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.errors import CrashError, DatacourtError, LeakageError
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.reports.directory import (
    AUDIT_FILE,
    PRESERVED_BASE_FILE,
    check_inputs_not_overwritten,
    find_preserved_base,
    is_base_in_directory,
    remove_report,
    resolve_path,
    write_report,
)
from pytest_datacourt.reports.redaction import redact_error

if TYPE_CHECKING:
    from pytest_datacourt.manifest.read import ManifestSource


INCOMPLETE_RUN = "the audit has not finished: it is still running, or its process was terminated"
INTERRUPTED_RUN = "the audit was interrupted"


def invalidate_report(outputs: OutputSettings, message: str = INCOMPLETE_RUN) -> None:
    """Replace the report in `outputs.report`, if that is set, with an error report that holds `message`."""
    if not outputs.report:
        return
    report_directory = resolve_path(outputs.report)
    check_inputs_not_overwritten(report_directory, outputs.named_paths)
    remove_report(report_directory, outputs.base)
    # Imported after the removal, so that their import time does not delay it.
    from pytest_datacourt.reports.github import render_error_markdown
    from pytest_datacourt.reports.json import render_error_json
    from pytest_datacourt.reports.junit import render_junit_error

    write_report(
        report_directory,
        {
            "summary.md": render_error_markdown(message).encode(),
            "junit.xml": render_junit_error(message).encode(),
            AUDIT_FILE: render_error_json(message.encode(errors="backslashreplace").decode()),
        },
    )


def try_invalidate_report(outputs: OutputSettings, message: str) -> None:
    """Like `invalidate_report`, but a write error is ignored: it would mask the error in `message`."""
    with suppress(DatacourtError):
        invalidate_report(outputs, message)


def convert_error(error: BaseException, outputs: OutputSettings) -> DatacourtError:
    """Return `error` as a DatacourtError that may be printed under `outputs.redact`."""
    printable_error = error if isinstance(error, DatacourtError) else CrashError.from_exception(error)
    return redact_error(printable_error, outputs.named_paths) if outputs.redact else printable_error


@contextmanager
def redact_errors(outputs: OutputSettings) -> Iterator[None]:
    """Redact the errors of the block if `outputs.redact` is set. For functions that write no report."""
    try:
        yield
    except Exception as error:
        if not outputs.redact or isinstance(error, LeakageError):
            raise
        raise convert_error(error, outputs) from None


@contextmanager
def guard_run(outputs: OutputSettings) -> Iterator[None]:
    """Record a failure of the body in the report directory, and raise it as a printable DatacourtError.

    SystemExit counts as a crash, because `sys.exit(0)` in a plugin would otherwise pass the gate.
    """
    try:
        yield
    except KeyboardInterrupt:
        try_invalidate_report(outputs, INTERRUPTED_RUN)
        raise
    except (Exception, SystemExit) as error:
        printable_error = convert_error(error, outputs)
        try_invalidate_report(outputs, str(printable_error))
        if printable_error is error:
            raise
        raise printable_error from (None if outputs.redact else error)


def audit(manifest: "ManifestSource | None" = None, **options: Unpack[Options]) -> Audit:
    """Audit a manifest and evaluate the project's contracts.

    Args:
        manifest: The path of a table or a directory, a glob pattern, a sequence of paths, or a DataFrame.
            By default, the `manifest` of the settings.
        **options: The options of `datacourt audit`: `contracts`, `profile`, `group`, `embedder`, `base`,
            `report`, `cache`, `config`, `image_root` and `workers`. They take precedence over the settings
            file, except that `group` adds to it.

    Returns:
        The audit. A broken rule raises nothing, so check `Audit.passed`.

    Raises:
        DatacourtError: If the run cannot be completed, as with an invalid manifest, contract or option.
    """
    outputs = read_output_settings(options, manifest if isinstance(manifest, list | tuple) else [manifest])
    with guard_run(outputs):
        invalidate_report(outputs)
        return run_gate(open_project(find_root(), options), manifest)


def run_gate(
    project: Project,
    source: "ManifestSource | None",
    progress: Progress | None = None,
    *,
    updates_base: bool = True,
) -> Audit:
    """Audit `source`, evaluate every rule, and write the report if `project.settings.report` is set.

    The caller has called `invalidate_report`, and calls this inside `guard_run`.
    With `updates_base=False` the report never supersedes a preserved base.
    """
    # Imported here, so that `audit` invalidates the previous report before numpy is loaded.
    from pytest_datacourt.pipeline.audit import run_audit

    settings = project.settings
    if not settings.report:
        return run_audit(apply_preserved_base(project), source, progress)
    report_directory = resolve_path(settings.report)
    preserved_path = report_directory / PRESERVED_BASE_FILE
    overwrites_base = is_base_in_directory(settings.base, report_directory)
    if overwrites_base and not preserved_path.exists():
        raise DatacourtError(
            f"the base {settings.base} is the report directory, but it holds no saved audit. "
            "Create one with a run that has --report and no base."
        )
    completed_audit = run_audit(apply_preserved_base(project), source, progress)
    if progress:
        progress("writing the report", 0, None)
    from pytest_datacourt.reports.publish import publish_report

    publish_report(completed_audit, project.catalog, project.plugins, report_directory)
    # A redacted report has no snapshot, so it cannot be a base.
    if updates_base and not settings.redact and (completed_audit.passed or not overwrites_base):
        preserved_path.unlink(missing_ok=True)
    return completed_audit


def apply_preserved_base(project: Project) -> Project:
    """If the base is a report whose last run failed or did not finish, select the base of that run."""
    preserved_path = find_preserved_base(project.settings.base) if project.settings.base else None
    if preserved_path is None:
        return project
    return replace(project, settings=replace(project.settings, base=str(preserved_path)))
